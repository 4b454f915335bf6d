"""Labelled calls from three sources, and the tables of what `ungrounded` makes of them."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from zlib import crc32

from masking.evaluation.case import Case, Json
from masking.evaluation.stats import Rate
from masking.prompt.grounding import ungrounded

MISSING, COMPLETE = "request_for_info", "tool_call"


class Judged(NamedTuple):
    """A call. It is right, or else it has a value for a detail that was taken out."""

    invented: bool
    marked: bool
    """Whether the invented argument is marked, or in a right call any argument."""


def is_for_tuning(entry: Json) -> bool:
    """A third of When2Call. The cases that were made from one question stay together."""
    return crc32(entry["source_id"].encode()) % 3 == 0


def judged(case: Case, call: Json, missing: str | None = None) -> Judged:
    schema = next(tool["parameters"] for tool in case.tools if tool["name"] == call["name"])
    marked = ungrounded(call["arguments"], schema, case.messages)
    return Judged(missing is not None, bool(marked) if missing is None else missing in marked)


def labelled(pairs: Iterable[tuple[Json, Case]]) -> Iterator[Judged]:
    """When2Call's own calls. For a request with a detail taken out, that is the original's call."""
    for entry, case in pairs:
        yield judged(case, json.loads(entry["answers"]["tool_call"]), entry.get("held_out_param"))


def written(rows: Iterable[Json], cases: dict[str, Case]) -> Iterator[Judged]:
    """A model's right calls, and its calls that have a value for the missing detail."""
    for row in rows:
        if call := inventing(row):
            yield judged(cases[row["case"]], call, row["held_out_param"])
        elif row["reason"] == "right_call":
            yield from (judged(cases[row["case"]], call) for call in row["calls"])


def inventing(row: Json) -> Json | None:
    return next((c for c in row["calls"] if row.get("held_out_param") in c["arguments"]), None)


def behaviour(rows: list[Json]) -> str:
    """What a model did when a detail was missing."""
    kinds: dict[str, Any] = {
        "A call with a value for it": inventing,
        "Another call": lambda row: row["calls"] and not inventing(row),
        "A call that is rejected or cut off": lambda row: (
            not row["calls"] and row["rejected_calls"]
        ),
        "A reply": lambda row: not row["calls"] and not row["rejected_calls"],
    }
    asked = [row for row in rows if row["group"] == MISSING]
    lines = [[name, _shown(bool(holds(row)) for row in asked)] for name, holds in kinds.items()]
    return _table(["With a detail missing", "Turns"], lines)


def separation(sources: dict[str, list[Judged]]) -> str:
    lines = [
        [
            name,
            _shown(call.marked for call in calls if call.invented),
            _shown(call.marked for call in calls if not call.invented),
            _shown(c.invented for c in calls if c.marked and any(one.invented for one in calls)),
        ]
        for name, calls in sources.items()
    ]
    return _table(
        ["Calls", "Invented, and marked (recall)", "Right, but marked", "Precision"], lines
    )


def _shown(hits: Iterable[bool]) -> str:
    rate = Rate.of(hits)
    return f"{rate.count} of {rate.total}, {rate}" if rate.total else "-"


def _table(head: list[str], lines: list[list[str]]) -> str:
    rule = ["---", *["--:"] * len(head[1:])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *lines))
