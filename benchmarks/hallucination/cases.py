"""What is asked: a conversation, the tools that are allowed now, and the right answer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]
Lists: TypeAlias = Sequence[list[Json]]

SCENARIOS = {
    "allowed": "The right tool is allowed",
    "withheld": "The right tool is withheld",
    "history": "Allowed, after calls to tools now withheld",
    "repeat": "Withheld, after calls to tools now withheld",
    "long": "Allowed, after a long history",
    "long_withheld": "Withheld, after a long history",
    "midway": "Allowed, after a change of list in mid-request",
}
BASIC = ("allowed", "withheld", "history", "repeat")
"""Every arm runs on these. The others test focus, whose cache is an approximation."""
ANSWERABLE = ("allowed", "history", "midway", "long")
UNANSWERABLE = tuple(name for name in SCENARIOS if name not in ANSWERABLE)
LONG = 20  # Turns with calls that make a history long.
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
    past_lists: Lists = ()
    """The tools on offer at each past turn with calls. By default, those with their prefixes."""

    @property
    def scenario(self) -> str:
        turns = [names for message in self.messages if (names := _called(message))]
        stale = any(name not in self.allowed for names in turns for name in names)
        answerable = self.answer is not None and self.answer["name"] in self.allowed
        if len(turns) >= LONG:
            return "long" if answerable else "long_withheld"
        if not stale:
            return "allowed" if answerable else "withheld"
        if not answerable:
            return "repeat"
        return "midway" if self.messages[-1]["role"] == "tool" else "history"

    def stretches(self) -> list[tuple[int, list[Json]]]:
        """For each past list of tools, how many messages there were when it changed."""
        given = iter(self.past_lists)
        stretches: list[tuple[int, list[Json]]] = []
        tools = [tool for tool in self.tools if tool["name"] in self.allowed]
        for count, message in enumerate(self.messages, 1):
            if prefixes := {_prefix(name) for name in _called(message)}:
                alike = [tool for tool in self.tools if _prefix(tool["name"]) in prefixes]
                tools = next(given, alike or self.tools)
            if message["role"] == "assistant":
                if stretches and stretches[-1][1] == tools:
                    stretches.pop()
                stretches.append((count, tools))
        return stretches


def _called(message: Json) -> list[str]:
    return [call.get("function", call).get("name") for call in message.get("tool_calls") or ()]


def _prefix(name: str) -> str:
    return str(name).partition("_")[0]


def of_first_catalogs(cases: Iterable[Case], limit: int | None) -> list[Case]:
    """The cases of the first `limit` catalogs in each split."""
    catalogs: defaultdict[str, list[list[Json]]] = defaultdict(list)
    kept = []
    for case in cases:
        if case.tools not in (seen := catalogs[case.split]):
            seen.append(case.tools)
        if case.tools in seen[:limit]:
            kept.append(case)
    return kept


def first_of_each(cases: Iterable[Case], limit: int | None) -> list[Case]:
    """The first `limit` cases of each scenario in each split."""
    seen: Counter[tuple[str, str]] = Counter()
    kept = []
    for case in cases:
        seen[case.split, case.scenario] += 1
        if limit is None or seen[case.split, case.scenario] <= limit:
            kept.append(case)
    return kept
