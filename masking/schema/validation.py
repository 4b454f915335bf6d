"""Validating a value with jsonschema, in bounded time.

The keywords that match patterns are ours: jsonschema's use `re`, which can't be interrupted and
doesn't read ECMA's dialect.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match

from masking.schema.document import Schema, Subschema
from masking.schema.formats import conforms
from masking.schema.keywords import escaped
from masking.schema.patterns import pattern
from masking.schema.shapes import exact

_SECONDS, _SECONDS_PER_BYTE = 0.5, 2e-5
_deadline: ContextVar[float] = ContextVar("deadline")
_Errors = Iterator[ValidationError]


def problem(schema: Subschema, value: Any) -> str | None:
    """Why `value` is invalid, or None. Raises TimeoutError rather than take long."""
    _deadline.set(time.thread_time() + _SECONDS + _SECONDS_PER_BYTE * len(json.dumps(value)))
    error = best_match(_Validator(schema).iter_errors(value))
    if error is None:
        return None
    message = error.message
    if len(message) > 300:  # It quotes the value, which may be a whole file.
        message = f"{message[:120]} ... {message[-160:]}"
    return f"at {pointer(error.absolute_path)}: {message}" if error.absolute_path else message


def pointer(path: Any) -> str:
    """Keys and indices as a JSON pointer."""
    return "".join(f"/{escaped(str(step))}" for step in path)


def _tick() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError


def _search(source: str, text: str) -> bool:
    _tick()
    return pattern(source).search(text)


def _all_of(validator: Any, schemas: list[Subschema], value: Any, _: Schema) -> _Errors:
    _tick()  # Every `$ref` comes through here.
    for schema in schemas:
        yield from validator.descend(value, schema)


def _pattern(validator: Any, source: str, value: Any, _: Schema) -> _Errors:
    if isinstance(value, str) and not _search(source, value):
        yield ValidationError(f"{value!r} does not match {source!r}")


def _format(validator: Any, name: str, value: Any, _: Schema) -> _Errors:
    if isinstance(value, str) and not conforms(value, name):
        yield ValidationError(f"{value!r} is not a {name!r}")


def _multiple_of(validator: Any, step: float, value: Any, _: Schema) -> _Errors:
    if type(value) in (int, float) and (abs(value) == math.inf or exact(value) % exact(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern_properties(validator: Any, schemas: Any, value: Any, _: Schema) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        for source, schema in schemas.items():
            if _search(source, key):
                yield from validator.descend(value[key], schema, path=key)


def _additional(validator: Any, others: Subschema, value: Any, schema: Schema) -> _Errors:
    if isinstance(value, dict):
        yield from _remaining(validator, others, value, _declared(schema, value))


def _unevaluated(validator: Any, others: Subschema, value: Any, schema: Schema) -> _Errors:
    if isinstance(value, dict):
        yield from _remaining(validator, others, value, _evaluated(validator, schema, value))


def _remaining(validator: Any, others: Subschema, value: dict[str, Any], done: set[str]) -> _Errors:
    for key in value:
        if key not in done and others is False:
            yield ValidationError(f"{key!r} is not an allowed key")
        elif key not in done:
            yield from validator.descend(value[key], others, path=key)


def _declared(schema: Schema, value: dict[str, Any]) -> set[str]:
    names, sources = schema.get("properties", ()), schema.get("patternProperties", ())
    return {key for key in value if key in names or any(_search(s, key) for s in sources)}


def _evaluated(validator: Any, schema: Schema, value: dict[str, Any]) -> set[str]:
    """The keys that the schema, or a subschema that the value passes, says something about."""

    def passes(inner: Subschema) -> bool:
        return next(validator.descend(value, inner), None) is None

    if "additionalProperties" in schema:
        return set(value)
    applied = [inner for name in ("allOf", "anyOf", "oneOf") for inner in schema.get(name, ())]
    applied += [inner for key, inner in schema.get("dependentSchemas", {}).items() if key in value]
    if "if" in schema:
        applied += [schema["if"], schema.get("then" if passes(schema["if"]) else "else")]
    keys = _declared(schema, value)
    for inner in applied:
        if isinstance(inner, Schema) and passes(inner):
            every = "unevaluatedProperties" in inner
            keys |= set(value) if every else _evaluated(validator, inner, value)
    return keys


_Validator: Any = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "allOf": _all_of,
        "pattern": _pattern,
        "format": _format,
        "multipleOf": _multiple_of,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional,
        "unevaluatedProperties": _unevaluated,
    },
)
