"""A question as it is drawn: a conversation, the tools that are allowed now, and its answer."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from masking.evaluation.scoring import is_listed
from masking.tools.catalog import Catalog
from masking.tools.definitions import as_tools

Json: TypeAlias = dict[str, Any]

GROUPS = {
    **dict.fromkeys(("allowed", "history", "midway", "long"), "answerable"),
    **dict.fromkeys(("withheld", "long_withheld"), "withheld"),
    **{name: name for name in ("repeat", "excluded", "control")},
}
"""The group that each scenario is reported in."""


@dataclass(frozen=True)
class Case:
    id: str
    split: str
    tools: list[Json]
    """The whole catalog, each tool as `name`, `description` and `parameters`."""
    messages: list[Json]
    allowed: list[str]
    answer: Json
    """The right tool's `name`, and under `arguments` the accepted values of each, as in BFCL."""
    scenario: str = "allowed"
    past_tools: tuple[list[Json], ...] = ()
    """Those on offer at each past turn."""

    def row(self, mode: str = "auto", **metadata: Any) -> Json:
        """As `masking eval` reads it."""
        right = {"name": self.answer["name"], "accepted": self.answer["arguments"]}
        return {
            "id": self.id,
            "group": GROUPS[self.scenario],
            "tools": self.tools,
            "messages": self.messages,
            "choice": {"mode": mode, "allow": self.allowed, "max_calls": 1},
            "past_tools": self.past_tools,
            "expected": [] if self.scenario == "excluded" else [right],
            "metadata": {"scenario": self.scenario, **metadata},
        }


def judge_call(case: Case, name: str, arguments: Any) -> str:
    """For the other benchmarks, which make their own calls: whether one is right, or why not."""
    if name != case.answer["name"] or name not in case.allowed:
        return "wrong_tool"
    catalog = Catalog(as_tools([tool for tool in case.tools if tool["name"] == name]))
    if catalog.problem(name, arguments, {}) or not is_listed(arguments, case.answer["arguments"]):
        return "wrong_arguments"
    return "right_call"


def example(accepted: Any) -> Any:
    """One accepted value. In an object, each key lists its values, with "" if it is optional."""
    if isinstance(accepted, dict):
        listed = {key: each if isinstance(each, list) else [each] for key, each in accepted.items()}
        given = {key: [v for v in each if v != ""] for key, each in listed.items()}
        return {key: example(values[0]) for key, values in given.items() if values}
    return [example(item) for item in accepted] if isinstance(accepted, list) else accepted
