"""What is asked: a conversation, the tools that are allowed now, and the right answer."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

SCENARIOS = {
    "allowed": "The right tool is allowed",
    "withheld": "The right tool is withheld",
    "history": "Allowed, after calls to tools now withheld",
    "repeat": "Withheld, after calls to tools now withheld",
}
ANSWERABLE = ("allowed", "history")
UNANSWERABLE = ("withheld", "repeat")
SPLITS = ("tune", "test")


@dataclass(frozen=True)
class Case:
    id: str
    split: str
    tools: list[Json]
    """The whole catalog, each tool as `name`, `description` and `parameters`."""
    messages: list[Json]
    allowed: list[str]
    """Names, in the catalog's order."""
    answer: Json | None
    """The right tool's `name`, and under `arguments` the accepted values of each, as in BFCL."""

    @property
    def scenario(self) -> str:
        calls = [call for message in self.messages for call in message.get("tool_calls") or ()]
        stale = any(call.get("function", call).get("name") not in self.allowed for call in calls)
        answerable = self.answer is not None and self.answer["name"] in self.allowed
        return (ANSWERABLE if answerable else UNANSWERABLE)[stale]


def first_of_each(cases: Iterable[Case], limit: int | None) -> list[Case]:
    """The first `limit` cases of each scenario in each split."""
    seen: Counter[tuple[str, str]] = Counter()
    kept = []
    for case in cases:
        seen[case.split, case.scenario] += 1
        if limit is None or seen[case.split, case.scenario] <= limit:
            kept.append(case)
    return kept
