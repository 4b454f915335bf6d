"""The sketches for what a schema says directly, without the subschemas that it applies."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from masking.schema import regular
from masking.schema.document import Schema
from masking.schema.formats import IRREGULAR, format_pattern
from masking.schema.keywords import TYPES
from masking.schema.patterns import pattern
from masking.schema.shapes import Choices, Number, Origin, Place, String, exact, identity
from masking.schema.sketches import (
    ArraySketch,
    Items,
    Keys,
    ObjectSketch,
    Sketch,
    aside,
    common_step,
    is_possible,
)

_ENDLESS = 1 << 24  # No turn is this long, so a greater upper bound never binds.
_ABOUT_OTHERS = ("additionalProperties", "patternProperties", "propertyNames")


def typed(schema: Schema) -> list[Sketch]:
    """One sketch for each type that the schema allows."""
    given = schema.get("type", TYPES)
    types = [given] if isinstance(given, str) else given
    origin = Origin((schema,))
    sketches: list[Sketch] = []
    if simple := (None,) * ("null" in types) + (True, False) * ("boolean" in types):
        sketches.append(Choices(simple, origin=origin))
    if "number" in types or "integer" in types:
        sketches.append(_number(schema, "number" not in types))
    for name, make in (("string", _string), ("array", _array), ("object", _object)):
        if name in types:
            sketches.append(make(schema))
    return [sketch for sketch in sketches if is_possible(sketch)]


def enumerated(schema: Schema, keyword: str) -> list[Sketch]:
    """The sketches for an `enum` or a `const`. The keys of an object in it come in any order."""

    def const(value: Any) -> Schema:
        return Schema(schema.pointer, {"const": value})

    sketches: list[Sketch] = []
    scalars = {}
    for value in schema["enum"] if keyword == "enum" else [schema["const"]]:
        if isinstance(value, list):
            items = Items(tuple(map(const, value)), False)
            sketches.append(ArraySketch((items,), len(value), len(value)))
        elif isinstance(value, dict):
            keys = Keys({key: const(each) for key, each in value.items()}, others=False)
            sketches.append(ObjectSketch((keys,), tuple(value), listed=tuple(value), opens=True))
        elif is_writable(value):
            scalars[identity(value)] = value
    return [Choices(tuple(scalars.values())), *sketches] if scalars else sketches


def is_writable(value: Any) -> bool:
    """Whether strict JSON in UTF-8 can hold the scalar: NaN and lone surrogates it can't."""
    if isinstance(value, str):
        return value.isascii() or value.encode(errors="ignore").decode() == value
    return not isinstance(value, float) or math.isfinite(value)


def _count(schema: Schema, noun: str) -> tuple[int, float]:
    high = schema.get(f"max{noun}", math.inf)
    return int(schema.get(f"min{noun}", 0)), int(high) if high < _ENDLESS else math.inf


def _number(schema: Schema, integer: bool) -> Number:
    low = max((schema.get("minimum", -math.inf), 0), (schema.get("exclusiveMinimum", -math.inf), 1))
    high = min((schema.get("maximum", math.inf), 0), (schema.get("exclusiveMaximum", math.inf), -1))
    step = exact(schema["multipleOf"]) if "multipleOf" in schema else None
    step = common_step(step, Fraction(1) if integer else None)
    return Number(low, high, step, integer, Origin((schema,)))


def _string(schema: Schema) -> String:
    languages, relaxed = [], []
    if "pattern" in schema:
        given = pattern(schema["pattern"])
        languages.append(given.language)
        if not given.exact:
            why = "has a part that the mask leaves out, such as a lookbehind or a back-reference"
            relaxed.append((Place.of(schema, "pattern"), why))
    if defined := format_pattern(schema.get("format", "")):
        languages.append(defined.language)
    if schema.get("format") in IRREGULAR:
        relaxed.append((Place.of(schema, "format"), "is not a regular language"))
    origin = Origin((schema,), relaxed=tuple(relaxed))
    return String(regular.both(*languages), *_count(schema, "Length"), origin)


def _array(schema: Schema) -> ArraySketch:
    items = Items(tuple(schema.get("prefixItems", ())), schema.get("items"))
    least = int(schema.get("minContains", 1)) if "contains" in schema else 0
    low, high = _count(schema, "Items")
    origin = Origin((schema,))
    if "contains" in schema:
        origin = origin._replace(relaxed=origin.blame("is not counted", "maxContains"))
    return ArraySketch(
        (items,) if items.prefix or items.rest is not None else (),
        max(low, least),
        high,
        schema.get("uniqueItems", False),
        ((aside(schema["contains"], lists=True), least),) if least else (),
        origin,
    )


def _object(schema: Schema) -> ObjectSketch:
    properties = schema.get("properties", {})
    patterns = tuple((pattern(p), term) for p, term in schema.get("patternProperties", {}).items())
    others = schema.get("additionalProperties")
    required = tuple(dict.fromkeys(schema.get("required", ())))
    return ObjectSketch(
        (Keys(properties, patterns, others),)
        if properties or patterns or others is not None
        else (),
        required,
        (schema["propertyNames"],) if "propertyNames" in schema else (),
        *_count(schema, "Properties"),
        listed=tuple(dict.fromkeys([*properties, *required])),
        closes=bool(properties),
        bare="properties" in schema,
        opens=any(name in schema for name in _ABOUT_OTHERS),
        origin=Origin((schema,)),
    )
