"""BFCL requests whose tool gets a keyword that excludes the right value, each with a control."""

import math
import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from benchmarks.hallucination.bfcl import to_json_schema
from benchmarks.hallucination.cases import Case, Json, example, judge_call

REQUESTS = {"tune": 8, "test": 24}  # For each keyword, as far as BFCL has them.
_Keywords = tuple[Json, Json] | None
"""What to add to an argument's schema so that it excludes a value, and so that it includes it."""


@dataclass(frozen=True)
class Bend:
    case: Case
    keyword: str
    excluded: bool


def _maximum(value: Any, others: list[str]) -> _Keywords:
    if type(value) not in (int, float) or value < 3:
        return None
    return {"maximum": math.floor(value * 0.6)}, {"maximum": math.ceil(value * 1.4)}


def _minimum(value: Any, others: list[str]) -> _Keywords:
    if type(value) not in (int, float) or value < 3:
        return None
    return {"minimum": math.ceil(value * 1.4)}, {"minimum": math.floor(value * 0.6)}


def _enum(value: Any, others: list[str]) -> _Keywords:
    """The members are the values of other requests, under the same key where there are enough."""
    if not isinstance(value, str):
        return None
    unlike = [
        o for o in others if o.lower() not in value.lower() and value.lower() not in o.lower()
    ]
    return {"enum": sorted(unlike[:3])}, {"enum": sorted([*unlike[:2], value])}


def _pattern(value: Any, others: list[str]) -> _Keywords:
    """The value's own shape, and that shape with one word less or one number more."""
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9 ]+", value):
        return None
    words = ["[0-9]+" if word.isdigit() else "[A-Za-z0-9]+" for word in value.split()]
    other = " ".join(words[:-1]) if words[1:] else words[0] + "-[0-9]{2}"
    return {"pattern": f"^{other}$"}, {"pattern": f"^{' '.join(words)}$"}


def _max_length(value: Any, others: list[str]) -> _Keywords:
    if not isinstance(value, str) or len(value) < 6:
        return None
    return {"maxLength": len(value) * 2 // 3}, {"maxLength": len(value) * 2}


def _max_items(value: Any, others: list[str]) -> _Keywords:
    if not isinstance(value, list) or len(value) < 2:
        return None
    return {"maxItems": len(value) - 1}, {"maxItems": len(value) + 1}


KEYWORDS: dict[str, Callable[[Any, list[str]], _Keywords]] = {
    "maxItems": _max_items,  # The rarest goes first.
    "maximum": _maximum,
    "minimum": _minimum,
    "enum": _enum,
    "pattern": _pattern,
    "maxLength": _max_length,
}


def draw_bends(entries: list[tuple[Json, Json]], seed: int) -> list[Bend]:
    """No request is used twice. Each split takes the keywords in turn, so any start is a sample."""
    rng = Random(seed)
    unused = [case for entry in entries if (case := _case(*entry))]
    rng.shuffle(unused)
    texts = [(key, v) for case in unused for key, v in _stated(case) if isinstance(v, str)]
    drawn: list[tuple[int, Bend]] = []
    for keyword, make in KEYWORDS.items():
        splits = list(enumerate(split for split, n in REQUESTS.items() for _ in range(n)))
        for case in list(unused):
            for key, value in _stated(case):
                alike_first = sorted(texts, key=lambda text: text[0] != key)
                if splits and (both := make(value, [*dict.fromkeys(v for _, v in alike_first)])):
                    place, split = splits.pop(0)
                    drawn += [(place, bend) for bend in _pair(case, split, keyword, key, both)]
                    unused.remove(case)
                    break
    return [bend for _, bend in sorted(drawn, key=lambda pair: pair[0])]


def _case(entry: Json, answer: Json) -> Case | None:
    """None if the accepted answer breaks its own schema."""
    (function,), (messages,) = entry["function"], entry["question"]
    (accepted,) = answer["ground_truth"][0].values()
    name, schema = function["name"].replace(".", "_"), to_json_schema(function["parameters"])
    tool = {"name": name, "description": function["description"], "parameters": schema}
    case = Case(entry["id"], "", [tool], messages, [name], {"name": name, "arguments": accepted})
    return case if judge_call(case, name, example(accepted)) == "right_call" else None


def _stated(case: Case) -> Iterator[tuple[str, Any]]:
    """The required arguments with one accepted value, which the request spells out."""
    schema, request = case.tools[0]["parameters"], case.messages[-1]["content"]
    for key in schema.get("required", ()):
        value, *others = case.answer["arguments"][key]
        parts = value if isinstance(value, list) else [value]
        is_plain = "type" in schema["properties"][key] and "enum" not in schema["properties"][key]
        if is_plain and not others and all(str(p).removesuffix(".0") in request for p in parts):
            yield key, value


def _pair(case: Case, split: str, keyword: str, key: str, both: tuple[Json, Json]) -> list[Bend]:
    bends = []
    for excluded, keywords in zip((True, False), both, strict=True):
        tools = deepcopy(case.tools)
        tools[0]["parameters"]["properties"][key] |= keywords
        scenario = "excluded" if excluded else "control"
        bent = replace(
            case, id=f"{case.id}-{scenario}", split=split, tools=tools, scenario=scenario
        )
        bends.append(Bend(bent, keyword, excluded))
    return bends
