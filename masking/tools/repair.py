"""Repairing common mistakes in the schemas that servers and SDKs send, if the intent is clear."""

import json
import re
from collections.abc import Mapping
from typing import Any

from masking.schema.keywords import KEYWORDS, TYPES, subschemas

_TYPE_NAMES = {
    **{name: name for name in TYPES},
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
_ANY_TYPE = ("any", "type_unspecified")
_SNAKE_CASE = {re.sub("[A-Z]", r"_\g<0>", name).lower(): name for name in KEYWORDS}
_BOUND = re.compile("(min|max)(imum|Items|Length|Properties)")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?")
_REFERENCE = re.compile(r'"\$ref": "([^"]*)"')
# Keys that schema generators add as annotations. Each could also be the name of an argument.
_ANNOTATIONS = frozenset(
    {
        *("default", "example", "examples", "contentSchema", "definitions", "defs", "returns"),
        *("annotations", "metadata", "meta", "_meta", "externalDocs", "discriminator", "xml"),
    }
)
# A schema that has one of these says which keys it takes.
_ABOUT_KEYS = (
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "allOf", "anyOf", "oneOf", "if", "$ref"),
)


def repair(schema: Any) -> Any:
    """Correct a tool's schema in place, and return it."""
    if isinstance(schema, dict):
        steps = {step for ref in _REFERENCE.findall(json.dumps(schema)) for step in ref.split("/")}
        _wrap_properties(schema)
        pending = [schema]
        while pending:
            _repair_one(each := pending.pop(), steps)
            pending += (inner for _, inner in subschemas(each))
    return schema


def names_its_keys(schema: Mapping[str, Any]) -> bool:
    """Whether a schema of arguments says anything of their names."""
    return any(
        _SNAKE_CASE.get(key, key) in _ABOUT_KEYS and value is not None and value is not False
        for key, value in schema.items()
    )


def unknown_keys(schema: Mapping[str, Any]) -> list[str]:
    """If a schema names no arguments, its keys that are no keywords and may be a mistake."""
    if "properties" in schema or names_its_keys(schema) or _bare_properties(schema):
        return []
    texts = ("title", "description", "id", "name", "contentEncoding", "contentMediaType")
    known = (*KEYWORDS, *_SNAKE_CASE, *_ANNOTATIONS, *texts)
    return [
        key
        for key, value in schema.items()
        if isinstance(value, str | list | Mapping)
        and value
        and key not in known
        and _could_be_name(key)
    ]


def _wrap_properties(schema: dict[str, Any]) -> None:
    """Read `{"city": {"type": "string"}}` as the properties that it was meant to be."""
    if loose := _bare_properties(schema):
        values = {key: schema.pop(key) for key in loose}
        schema["type"] = "object"
        schema["properties"] = {
            k: {"type": v} if isinstance(v, str) else v for k, v in values.items()
        }


def _bare_properties(schema: Mapping[str, Any]) -> list[str]:
    """The argument names, if `schema` is a bare map of properties in place of a schema."""
    if names_its_keys(schema):
        return []
    loose = [
        key for key, value in schema.items() if _could_be_name(key) and _is_argument(key, value)
    ]
    # `items` with a schema may be the keyword. `format` with a schema can only be an argument.
    sure = [key for key in loose if not (key in KEYWORDS and KEYWORDS[key].test(schema[key]))]
    if isinstance(schema.get("type"), str):
        sure = [key for key in sure if key not in _ANNOTATIONS]
    if not any(schema[key] and key not in ("default", "example", "contentSchema") for key in sure):
        return []
    return loose


def _could_be_name(key: object) -> bool:
    return isinstance(key, str) and not key.startswith(("$", "x-"))


def _is_argument(key: str, value: Any) -> bool:
    if isinstance(value, str):
        return key not in ("type", "title", "description") and value in _TYPE_NAMES
    signs = ("type", "description", "enum", "anyOf", "oneOf", "$ref")
    if not isinstance(value, Mapping):
        return False
    is_any_value = not value and key not in KEYWORDS and key not in _ANNOTATIONS
    return is_any_value or any(isinstance(value.get(sign), str | list) for sign in signs)


def _repair_one(schema: dict[str, Any], steps: set[str]) -> None:
    """Repair one subschema. `steps` are the keys in `$ref` paths, which must keep their names."""
    # A dumped SDK object has a null for each field that isn't set, `default` among them.
    if any(schema[key] is None and key != "const" for key in KEYWORDS.keys() & schema.keys()):
        for key in [key for key, value in schema.items() if value is None]:
            del schema[key]
    written = schema.get("type")
    if isinstance(written, str) and written.isupper():
        _repair_gemini(schema)
    names: list[Any] = (
        ["null" if n is None else n for n in written] if isinstance(written, list) else [written]
    )
    if all(isinstance(name, str) for name in names):
        names = [_TYPE_NAMES.get(name.lower(), name) for name in names]
        if any(name.lower() in _ANY_TYPE for name in names):
            del schema["type"]
        else:
            schema["type"] = names if isinstance(written, list) else names[0]
    for key in [key for key in schema if "_" in key and key in _SNAKE_CASE and key not in steps]:
        # `min_items` is an annotation, so any value is valid. Don't rename it into an error.
        name = _SNAKE_CASE[key]
        if name not in schema and KEYWORDS[name].test(_as_number(schema[key])):
            schema[name] = schema.pop(key)
    for key, value in schema.items():
        if isinstance(value, str) and _BOUND.fullmatch(key):
            schema[key] = _as_number(value)  # Protocol buffers write a 64-bit number as text.
    if schema.get("properties") == []:  # PHP and Lua can't tell an empty object from a list.
        schema["properties"] = {}
    if isinstance(schema.get("defs"), dict) and "defs" not in steps:
        schema.setdefault("$defs", schema.pop("defs"))
    if str(schema.get("ref")).startswith("#/defs/"):
        schema["$ref"] = schema.pop("ref").replace("defs", "$defs", 1)
    _lift_required(schema)


def _repair_gemini(schema: dict[str, Any]) -> None:
    """Gemini's `enum` holds only strings, whatever the type."""
    values = schema.get("enum")
    if schema["type"] in ("INTEGER", "NUMBER") and isinstance(values, list):
        schema["enum"] = [_as_number(value) for value in values]


def _as_number(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and _NUMBER.fullmatch(value) else value


def _lift_required(schema: dict[str, Any]) -> None:
    """Move a property's own `"required": true`, as in draft 3, into its object's list."""
    properties = schema.get("properties")
    for key, inner in properties.items() if isinstance(properties, dict) else ():
        if isinstance(inner, dict) and isinstance(inner.get("required"), bool):
            required = schema.get("required", [])
            if inner.pop("required") and isinstance(required, list) and key not in required:
                schema["required"] = [*required, key]
