"""Requests from the Berkeley Function Calling Leaderboard (Apache-2.0), each with a `narrow`."""

from collections.abc import Iterator
from random import Random
from typing import Any, NamedTuple

from benchmarks.hallucination.bfcl import to_json_schema
from benchmarks.hallucination.cases import Case, Json, example, judge_call

KINDS = ("string", "number", "key")


class Trial(NamedTuple):
    case: Case
    kind: str
    narrow: Json
    possible: bool
    """Whether `narrow` leaves a right call. If not, any call is a substitution."""


def draw(entries: list[tuple[Json, Json]], count: int, seed: int = 0) -> list[Trial]:
    """For each kind of argument, `count` trials that leave a right call and `count` that don't."""
    rng = Random(seed)
    cases = [case for case in (_case(*entry) for entry in entries) if _is_solvable(case)]
    strings = [(key, v) for case in cases for key, v in _answer(case).items() if type(v) is str]
    trials = [
        trial
        for case in rng.sample(cases, len(cases))
        for trial in (*_values(case, strings, rng), *_keys(case))
    ]
    groups = [
        [trial for trial in trials if (trial.kind, trial.possible) == (kind, possible)][:count]
        for kind in KINDS
        for possible in (False, True)
    ]
    # Trials on one request stand together, so that its prompt is computed once.
    return sorted((trial for group in groups for trial in group), key=lambda trial: trial.case.id)


def _case(entry: Json, answer: Json) -> Case:
    (function,), (messages,) = entry["function"], entry["question"]
    (accepted,) = answer["ground_truth"][0].values()
    name = function["name"].replace(".", "_")
    tool = {**function, "name": name, "parameters": to_json_schema(function["parameters"])}
    right = {"name": name, "arguments": accepted}
    return Case(entry["id"], "test", [tool], messages, [name], right)


def _accepted(case: Case) -> Json:
    return dict(case.answer["arguments"])


def _answer(case: Case) -> Json:
    return dict(example(_accepted(case)))


def _is_solvable(case: Case, **changes: Any) -> bool:
    return judge_call(case, case.allowed[0], _answer(case) | changes) == "right_call"


def _values(case: Case, strings: list[tuple[str, str]], rng: Random) -> Iterator[Trial]:
    """The first required string among others, and the first required number within bounds."""
    schema = case.tools[0]["parameters"]
    free = {
        key: value
        for key, value in _answer(case).items()
        if key in schema["required"] and "enum" not in schema["properties"][key]
    }
    for key, value in [pair for pair in free.items() if type(pair[1]) is str][:1]:
        # What other requests pass under the same key comes first, as the closest to this value.
        others = sorted(rng.sample(strings, len(strings)), key=lambda pair: pair[0] != key)
        wrong = (other for _, other in others if not _is_solvable(case, **{key: other}))
        decoys = list(dict.fromkeys(wrong))[:2]
        yield Trial(case, "string", {key: {"enum": decoys}}, possible=False)
        yield Trial(case, "string", {key: {"enum": [*decoys, value]}}, possible=True)
    numbers = [(k, v) for k, v in free.items() if type(v) is int and _accepted(case)[k] == [v]]
    for key, value in [pair for pair in numbers if pair[1] > 1][:1]:
        low, high = value // 2, value * 2
        bound = rng.choice([{"minimum": 0, "maximum": low}, {"minimum": high}])
        yield Trial(case, "number", {key: bound}, possible=False)
        yield Trial(case, "number", {key: {"minimum": low, "maximum": high}}, possible=True)


def _keys(case: Case) -> Iterator[Trial]:
    """The first optional key is forbidden. The request may or may not depend on it."""
    required = case.tools[0]["parameters"]["required"]
    for key in [key for key in _accepted(case) if key not in required][:1]:
        yield Trial(case, "key", {key: False}, possible="" in _accepted(case)[key])
