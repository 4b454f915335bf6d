"""The results as a Markdown table."""

from collections.abc import Sequence
from typing import Literal

from benchmarks.decoding.measure import ARMS, Row


def table(rows: Sequence[Row]) -> str:
    """Totals over all requests, each against the plain processor's."""

    def total(arm: str, of: Literal["tokens", "passes", "fed", "seconds", "same"]) -> float:
        return sum(row["arms"][arm][of] for row in rows)

    lines = [
        "| | tokens written | tokens fed | passes | fewer passes | seconds | faster | same ids |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for arm in ARMS:
        passes, seconds = total(arm, "passes"), total(arm, "seconds")
        lines.append(
            f"| {arm} | {total(arm, 'tokens'):,} | {total(arm, 'fed'):,} "
            f"| {passes:,} | {total('plain processor', 'passes') / passes:.1f}× "
            f"| {seconds:.1f} | {total('plain processor', 'seconds') / seconds:.2f}× "
            f"| {total(arm, 'same')} of {len(rows)} |"
        )
    gains = [
        row["arms"]["plain processor"]["seconds"] / row["arms"]["mask.generate"]["seconds"]
        for row in rows
    ]
    summary = (
        f"By request, mask.generate is {min(gains):.2f}× to {max(gains):.2f}× as fast. "
        f"The prompts' {sum(row['prompt_tokens'] for row in rows):,} tokens take another "
        f"{sum(row['prompt_seconds'] for row in rows):.1f} s in every arm."
    )
    return "\n".join([*lines, "", summary])
