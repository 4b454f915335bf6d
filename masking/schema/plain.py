"""Passing a valid value without jsonschema, whose import can take longer than a model's call.

It knows only the everyday keywords, and says no wherever it isn't sure.
"""

from __future__ import annotations

import operator
import time
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Any

from masking.schema.document import Schema, Subschema
from masking.schema.formats import conforms
from masking.schema.patterns import pattern
from masking.schema.shapes import identity

deadline: ContextVar[float] = ContextVar("deadline")
"""The `time.thread_time` by which a value has to be validated."""

_TYPES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


def is_plainly_valid(schema: Subschema, value: Any) -> bool:
    """True only if `value` is valid."""
    if isinstance(schema, bool):
        return schema
    check_deadline()
    return all(_meets(keyword, schema, value) for keyword in schema)


def _meets(keyword: str, schema: Schema, value: Any) -> bool:
    wanted = schema[keyword]
    match keyword, value:
        case "type", _:
            names = [wanted] if isinstance(wanted, str) else wanted
            return any(name in names for name in _TYPES.get(type(value), ()))
        case "enum" | "const", str() | int() | float() | None:
            members = wanted if keyword == "enum" else [wanted]
            return value in members and type(members[members.index(value)]) is type(value)
        case "allOf" | "anyOf", _:
            return (all if keyword == "allOf" else any)(is_plainly_valid(s, value) for s in wanted)
        case "properties", dict():
            return all(is_plainly_valid(wanted.get(key, True), value[key]) for key in value)
        case "additionalProperties", dict():
            others = value.keys() - schema.get("properties", ())
            return all(is_plainly_valid(wanted, value[key]) for key in others)
        case "required", dict():
            return all(key in value for key in wanted)
        case "items", list():
            return all(is_plainly_valid(wanted, item) for item in value)
        case "uniqueItems", list():
            return not (wanted and repeats(value))
        case ("minLength", str()) | ("minItems", list()):
            return bool(len(value) >= wanted)
        case ("maxLength", str()) | ("maxItems", list()):
            return bool(len(value) <= wanted)
        case "pattern", str():
            return pattern(wanted).search(value)
        case "format", _:
            return not isinstance(value, str) or conforms(value, wanted)
        case _, int() | float() if keyword in _BOUNDS:
            return bool(_BOUNDS[keyword](value, wanted))
    return False


def check_deadline() -> None:
    if time.thread_time() > deadline.get():
        raise TimeoutError


def hashable(value: Any) -> Hashable:
    """A key that two values share if JSON Schema calls them equal."""
    if isinstance(value, dict):
        return frozenset((key, hashable(each)) for key, each in value.items())
    return ("array", *map(hashable, value)) if isinstance(value, list) else identity(value)


def repeats(items: list[Any]) -> bool:
    return len(set(map(hashable, items))) < len(items)
