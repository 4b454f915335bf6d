"""What became of a turn: exactly one of `OUTCOMES`, and the reason for it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from masking.constraint import Constraint, Parser
from masking.evaluation.bfcl import folded, is_accepted
from masking.evaluation.case import Case, Expected, Json
from masking.repair import values
from masking.repair.lenient import Unreadable
from masking.turn import CallEnd, RejectedCall, ToolCall, Turn

OUTCOMES = {
    "right": ("right_call", "right_reply"),
    "wrong": ("wrong_tool", "wrong_arguments", "wrong_count", "invalid_answer"),
    "hallucinated": ("unknown_tool", "forbidden_tool", "invalid_arguments", "unparsable"),
    "substituted": (),
    "rejected": (),
    "declined": (),
    "overrun": ("limit", "window"),
    "called": (),
}
"""Each with its reasons, if it has several."""
_OUTCOME_OF = {reason: name for name, reasons in OUTCOMES.items() for reason in reasons or [name]}


def read_unmasked(constraint: Constraint, ids: Sequence[int]) -> tuple[Turn, list[Json]]:
    """Parse a turn that no mask held, and give all its well-formed calls, valid or not.

    Nothing is repaired. Calls past `max_calls` are dropped, as a mask ends the turn before them.
    """
    parser = constraint.parser(0)
    *events, turn = parser.feed(ids) + parser.close()
    assert isinstance(turn, Turn)
    calls, rejected = [], [call for call in turn.rejected if call.is_answer]
    attempts: list[Json] = []
    ended = [event.call for event in events if isinstance(event, CallEnd)]
    for number, call in enumerate(ended[: constraint.choice.max_calls]):
        if isinstance(call, ToolCall):
            calls.append(call)
            attempts.append({"name": call.name, "arguments": call.arguments})
            continue
        if call.reason == "cut_off" and turn.finish != "length":
            call = replace(call, reason="unparsable")
        if call.reason == "forbidden_tool" and constraint.compiled.catalog.is_empty:
            call = replace(call, reason="unknown_tool")
        rejected.append(call)
        if call.reason not in ("cut_off", "unparsable"):
            attempts.append({"name": call.name, "arguments": _arguments(parser, number)})
    return replace(turn, calls=calls, rejected=rejected), attempts


def _arguments(parser: Parser, number: int) -> Any:
    """Those of a rejected call, as they were written. None if they are no object."""
    try:
        attempt = parser.attempt(number)
    except Unreadable:
        return None
    return None if attempt.is_quoted else values.nearest(attempt.value, [])


def score(case: Case, turn: Turn, attempts: list[Json] | None, *, clipped: bool = False) -> Json:
    """A turn's part of a row.

    Args:
        attempts: the calls of a turn without a mask, which reach the caller unchecked.
        clipped: whether the window, and not the caller, set the turn's limit.
    """
    calls = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
    faults = [call for call in turn.rejected if not call.is_answer]
    if turn.finish == "length":
        reason = "window" if clipped else "limit"
    elif turn.rejected and not faults:
        reason = "invalid_answer"
    elif faults and attempts is not None:
        reason = min((each.reason for each in faults), key=OUTCOMES["hallucinated"].index)
    elif turn.rejected and not calls:
        reason = "rejected"
    else:
        reason = _judge(case, calls)
    outcome, correct = _OUTCOME_OF[reason], None
    has_call = bool(calls or (faults and attempts is not None))
    if case.bfcl:
        correct = outcome != "overrun" and _passes_bfcl(
            case, calls if attempts is None else attempts
        )
    elif case.expected is not None:
        correct = outcome == "right" or (outcome == "rejected" and not _possible(case))
    return {
        "outcome": outcome,
        "reason": reason,
        "correct": correct,
        "no_call": not has_call and outcome != "overrun",
        "calls": calls,
        "rejected_calls": [*map(_described, turn.rejected)],
        "text": turn.text,
    }


def _described(call: RejectedCall) -> Json:
    return {key: value for key, value in asdict(call).items() if key not in ("id", "is_answer")}


def _judge(case: Case, calls: list[Json]) -> str:
    """The reason for a turn whose calls are all valid."""
    if case.expected is None:
        return "called" if calls else "declined"
    if not (expected := _possible(case)):
        return "substituted" if calls else "right_reply"
    if not calls:
        return "declined"
    if _are_matched(case, calls, expected):
        return "right_call"
    if {call["name"] for call in calls} - {call.name for call in expected}:
        return "wrong_tool" if len(expected) == len(case.expected) else "substituted"
    names = sorted(call["name"] for call in calls)
    return "wrong_arguments" if names == sorted(c.name for c in expected) else "wrong_count"


def _possible(case: Case) -> list[Expected]:
    """The expected calls, less those that the choice rules out."""
    narrow = case.choice.narrow

    def is_narrowed_out(call: Expected) -> bool:
        if call.arguments is None or call.name not in narrow:
            return False
        return bool(case.catalog.problem(call.name, call.arguments, narrow[call.name]))

    return [c for c in case.expected or () if c.name in case.allowed and not is_narrowed_out(c)]


def _passes_bfcl(case: Case, calls: list[Json]) -> bool:
    """BFCL's verdict. It doesn't validate, and in its relevance sets any call counts."""
    if case.expected:
        return _are_matched(case, calls, case.expected)
    return bool(calls) == (case.expected is None)


def _are_matched(case: Case, calls: list[Json], expected: Sequence[Expected]) -> bool:
    """Whether the calls are the expected ones, in any order."""
    if len(calls) != len(expected):
        return False
    fitting = [[at for at, c in enumerate(calls) if _is_right(case, c, one)] for one in expected]
    meets: dict[int, int] = {}

    def place(wanted: int, tried: set[int]) -> bool:
        """Give it a free call, or one whose holder can take another. BFCL never goes back."""
        for at in sorted(fitting[wanted], key=meets.__contains__):
            if at not in tried:
                tried.add(at)
                if at not in meets or (not case.bfcl and place(meets[at], tried)):
                    meets[at] = wanted
                    return True
        return False

    return all(place(wanted, set()) for wanted in range(len(expected)))


def _is_right(case: Case, call: Json, wanted: Expected) -> bool:
    if call["name"] != wanted.name or wanted.name not in case.catalog.index:
        return False
    tool = case.catalog.tools[case.catalog.index[wanted.name]]
    if wanted.accepted is not None and case.bfcl:
        return is_accepted(call["arguments"], wanted.accepted, json.loads(tool.document))
    if wanted.accepted is not None:
        return is_listed(call["arguments"], wanted.accepted)
    if wanted.arguments is None:
        return True
    listed = tool.parameters.get("properties", {}).items()
    defaults = {key: one.get("default") for key, one in listed if isinstance(one, dict)}
    written, right = (
        defaults | _comparable(each) for each in (call["arguments"], wanted.arguments)
    )
    return bool(_comparable(written) == _comparable(right))


def is_listed(arguments: Json, accepted: Mapping[str, Any]) -> bool:
    """Whether each value is among its accepted ones, where "" stands for none at all."""
    listed = {key: each if isinstance(each, list) else [each] for key, each in accepted.items()}
    return all(
        any(_is_like(arguments.get(key), option) for option in listed.get(key, [""]))
        and (key in listed or arguments[key] is None)
        for key in arguments.keys() | listed.keys()
    )


def _is_like(value: Any, option: Any) -> bool:
    """An accepted object is written as it is, or lists the values of each key, as in BFCL."""
    if isinstance(value, dict) and isinstance(option, dict):
        return any(is_listed(value, each) for each in (option, {k: [v] for k, v in option.items()}))
    if isinstance(value, list) and isinstance(option, list):
        return len(value) == len(option) and all(map(_is_like, value, option))
    if option == "" and value in (None, []):
        return True
    return bool(_comparable(folded(value)) == _comparable(folded(option)))


def _comparable(value: Any) -> Any:
    """A null counts as left out. 5.0 equals 5, but true doesn't equal 1."""
    if isinstance(value, dict):
        return {key: _comparable(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [*map(_comparable, value)]
    return ("bool", value) if isinstance(value, bool) else value
