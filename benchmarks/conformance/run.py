"""Counting what a system lets through."""

import warnings
from collections import Counter
from collections.abc import Iterable

from benchmarks.conformance.suite import Group
from benchmarks.conformance.systems import System


def score(system: System, groups: Iterable[Group]) -> Counter[str]:
    """A refused schema passes no valid input, and masks no invalid one, since there is no mask."""
    counts: Counter[str] = Counter()
    for group in groups:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Some schemas have no valid value, on purpose.
            judge = system.compile(group.schema)
        counts["schemas"] += 1
        counts["refused"] += judge is None
        for text, valid in group.cases:
            counts["valid" if valid else "invalid"] += 1
            if judge is None:
                continue
            verdict = judge(text)
            if valid:
                counts["valid_passed"] += verdict.handed_out
            else:
                counts["invalid_masked"] += not verdict.passed
                counts["invalid_handed_out"] += verdict.handed_out
                counts["invalid_unlisted"] += verdict.passed and not verdict.listed
    return counts


def table(heading: str, results: dict[str, Counter[str]]) -> str:
    """The results as Markdown."""

    def share(counts: Counter[str], part: str, whole: str) -> str:
        return f"{counts[part]} of {counts[whole]} ({counts[part] / counts[whole]:.1%})"

    lines = [
        f"| {heading} | schemas refused | valid passed | invalid masked | invalid handed out |",
        "|---|---|---|---|---|",
    ]
    for name, counts in results.items():
        lines.append(
            f"| {name} | {counts['refused']} of {counts['schemas']} "
            f"| {share(counts, 'valid_passed', 'valid')} "
            f"| {share(counts, 'invalid_masked', 'invalid')} | {counts['invalid_handed_out']} |"
        )
    return "\n".join(lines)
