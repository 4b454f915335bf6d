"""The JSON Schema Test Suite, with each schema as the one argument of a tool."""

import json
from pathlib import Path
from typing import Any, NamedTuple

# These expect a bad format to pass, which is the standard's default and no engine's here.
_ANNOTATION_ONLY = "only an annotation by default"
_OPAQUE = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "definitions", "$defs")


class Group(NamedTuple):
    """One tool's schema, and its arguments as text with whether they are valid."""

    schema: dict[str, Any]
    cases: list[tuple[str, bool]]


def load(folder: Path) -> list[Group]:
    groups = []
    for path in sorted(folder.glob("*.json")):
        for group in json.loads(path.read_text(encoding="utf-8")):
            cases = [
                (as_arguments(test["data"]), test["valid"])
                for test in group["tests"]
                if _ANNOTATION_ONLY not in test["description"]
            ]
            groups.append(Group(wrapped(group["schema"]), cases))
    return groups


def as_arguments(value: Any) -> str:
    return json.dumps({"value": value}, ensure_ascii=False)


def wrapped(schema: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {"value": _moved(schema)},
        "required": ["value"],
        "additionalProperties": False,
    }


def _moved(schema: Any) -> Any:
    """Point references from the new root. Below an `$id` they have a root of their own."""
    if isinstance(schema, list):
        return [_moved(item) for item in schema]
    if not isinstance(schema, dict) or str(schema.get("$id", "")).partition("#")[0]:
        return schema
    moved = {key: v if key in _OPAQUE + _BY_NAME else _moved(v) for key, v in schema.items()}
    for key in _BY_NAME:
        if isinstance(schema.get(key), dict):
            moved[key] = {name: _moved(inner) for name, inner in schema[key].items()}
    for keyword in ("$ref", "$dynamicRef"):
        reference = schema.get(keyword)
        if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
            moved[keyword] = "#/properties/value" + reference[1:]
    return moved
