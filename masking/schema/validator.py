"""The validator for every keyword, which also says what is wrong with a value.

jsonschema does most of it. We replace the keywords that match patterns, since `re` can't be
interrupted and doesn't read ECMA's dialect, those that it checks in quadratic time, and those whose
meaning depends on the draft.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match

from masking.schema.budget import cached
from masking.schema.document import Schema, Subschema
from masking.schema.formats import conforms
from masking.schema.patterns import pattern
from masking.schema.plain import check_deadline, hashable, repeats
from masking.schema.shapes import exact

_Errors = Iterator[ValidationError]


def violation(schema: Subschema, value: Any) -> ValidationError | None:
    """The error that best says why `value` is invalid, if it is."""
    error: ValidationError | None = best_match(_Validator(schema).iter_errors(value))
    return error


def _search(source: str, text: str) -> bool:
    check_deadline()
    return pattern(source).search(text)


def _all_of(validator: Any, schemas: list[Subschema], value: Any, _: Schema) -> _Errors:
    check_deadline()  # Every `$ref` comes through here.
    for schema in schemas:
        yield from validator.descend(value, schema)


def _type(validator: Any, types: str | list[str], value: Any, schema: Schema) -> _Errors:
    names = [types] if isinstance(types, str) else types
    # Up to draft 4, an integer is written without a fraction: 2.0 is none.
    fraction = schema.draft <= 4 and isinstance(value, float)
    if not any(validator.is_type(value, n) and not (fraction and n == "integer") for n in names):
        yield ValidationError(f"{value!r} is not of type {', '.join(map(repr, names))}")


def _unique(validator: Any, unique: bool, value: Any, _: Schema) -> _Errors:
    if unique and isinstance(value, list) and repeats(value):
        yield ValidationError(f"{value!r} has non-unique elements")


@cached(256)
def _enumerated(schema: Schema) -> frozenset[Hashable]:
    return frozenset(map(hashable, schema["enum"]))


def _enum(validator: Any, values: list[Any], value: Any, schema: Schema) -> _Errors:
    if hashable(value) not in _enumerated(schema):
        yield ValidationError(f"{value!r} is not one of {values!r}")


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


def _unevaluated(
    kind: type, validator: Any, others: Subschema, value: Any, schema: Schema
) -> _Errors:
    if isinstance(value, kind):
        yield from _remaining(validator, others, value, _evaluated(validator, schema, value))


def _steps(value: Any) -> Any:
    """The keys of an object, or the indices of an array."""
    return value if isinstance(value, dict) else range(len(value))


def _remaining(validator: Any, others: Subschema, value: Any, done: set[Any]) -> _Errors:
    for step in _steps(value):
        if step not in done and others is False:
            keyed = isinstance(step, str)
            yield ValidationError(f"{step!r} is not an allowed {'key' if keyed else 'index'}")
        elif step not in done:
            yield from validator.descend(value[step], others, path=step)


def _declared(schema: Schema, value: dict[str, Any]) -> set[str]:
    names, sources = schema.get("properties", ()), schema.get("patternProperties", ())
    return {key for key in value if key in names or any(_search(s, key) for s in sources)}


def _evaluated(validator: Any, schema: Schema, value: Any) -> set[Any]:
    """The keys or indices that count as evaluated for `unevaluatedProperties` or `-Items`."""

    def passes(inner: Subschema, tested: Any = value) -> bool:
        return next(validator.descend(tested, inner), None) is None

    keyed = isinstance(value, dict)
    if ("additionalProperties" if keyed else "items") in schema:
        return set(_steps(value))
    applied = [inner for name in ("allOf", "anyOf", "oneOf") for inner in schema.get(name, ())]
    if "if" in schema:
        applied += [schema["if"], schema.get("then" if passes(schema["if"]) else "else")]
    steps: set[Any] = set(range(len(schema.get("prefixItems", ()))))
    if keyed:
        steps = _declared(schema, value)
        applied += [s for key, s in schema.get("dependentSchemas", {}).items() if key in value]
    elif "contains" in schema and schema.draft >= 20:
        steps |= {i for i, item in enumerate(value) if passes(schema["contains"], item)}
    for inner in applied:
        if isinstance(inner, Schema) and passes(inner):
            every = ("unevaluatedProperties" if keyed else "unevaluatedItems") in inner
            steps |= set(_steps(value)) if every else _evaluated(validator, inner, value)
    return steps


_Validator: Any = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "allOf": _all_of,
        "type": _type,
        "enum": _enum,
        "uniqueItems": _unique,
        "unevaluatedItems": partial(_unevaluated, list),
        "pattern": _pattern,
        "format": _format,
        "multipleOf": _multiple_of,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional,
        "unevaluatedProperties": partial(_unevaluated, dict),
    },
)
