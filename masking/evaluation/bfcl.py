"""Compares calls with BFCL's accepted answers, by the rules of its own checker for Python.

Those rules have corners, such as how deep a string's case is ignored. They are kept, so that a
score means what it means on the leaderboard.
"""

import re
from collections.abc import Mapping
from typing import Any

from masking.evaluation.case import Json

_TYPES: dict[str, type] = {
    **dict.fromkeys(("string", "any"), str),
    **dict.fromkeys(("float", "number"), float),
    **dict.fromkeys(("array", "tuple"), list),
    **dict.fromkeys(("dict", "object"), dict),
    "integer": int,
    "boolean": bool,
}
_IGNORED = re.compile(r"[ ,./\-_*^]")


def is_accepted(arguments: Any, accepted: Mapping[str, list[Any]], schema: Json) -> bool:
    """Whether these are the arguments of a right call to a tool with this schema."""
    properties = schema.get("properties", {})
    needed = {*schema.get("required", ()), *(key for key in accepted if "" not in accepted[key])}
    return (
        isinstance(arguments, dict)
        and needed <= arguments.keys() <= accepted.keys() & (properties or accepted).keys()
        and all(
            _fits(value, accepted[key], properties.get(key, {})) for key, value in arguments.items()
        )
    )


def _fits(value: Any, options: list[Any], schema: Any) -> bool:
    kind: Any = _declared(schema) or type(value)
    item = _declared(schema.get("items")) if kind is list and isinstance(schema, dict) else None
    if kind is float and type(value) is int and value.bit_length() < 1024:
        value = float(value)
    written, answered = type(value), _type_among(options)
    if written is not kind:  # BFCL takes an answer of another type for a variable's name.
        return written is answered and value in options
    if item and not any(_has_items(value, item, each) for each in options):
        return False
    if answered not in (None, kind):
        return value in options
    if kind is dict:
        return any(_object_fits(value, option) for option in options)
    if kind is not list:
        return folded(value) in map(folded, options)
    alike = [
        option for option in options if isinstance(option, list | str) and len(option) == len(value)
    ]
    if item is dict:
        return any(all(map(_object_fits, value, option)) for option in alike)
    return any([*map(folded, value)] == [*map(folded, option)] for option in alike)


def _has_items(value: list[Any], kind: type, option: Any) -> bool:
    return not isinstance(option, list) or {*map(type, value)} <= {kind, _type_among(option)}


def _object_fits(value: Any, accepted: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(accepted, dict)):
        return False
    options = {k: each if isinstance(each, list) else [each] for k, each in accepted.items()}
    return value.keys() <= options.keys() and all(
        folded(value[key]) in map(folded, each) if key in value else "" in each
        for key, each in options.items()
    )


def _declared(schema: Any) -> type | None:
    return _TYPES.get(str(schema.get("type"))) if isinstance(schema, dict) else None


def _type_among(options: list[Any]) -> type | None:
    return next((type(option) for option in options if option != ""), None)


def folded(value: Any) -> Any:
    """A string without its case, its spaces and some punctuation."""
    return _IGNORED.sub("", value).lower().replace("'", '"') if isinstance(value, str) else value
