"""One sketch that holds several, for a union that is too large to multiply out."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from masking.schema import regular
from masking.schema.shapes import Choices, Number, Origin, String, identity
from masking.schema.sketches import EVERYTHING, ArraySketch, ObjectSketch, Sketch

_T = TypeVar("_T")


def hulls(union: Sequence[Sketch], why: str) -> list[Sketch]:
    """One sketch for each type. It keeps what all branches share, and relaxes the choice."""
    by_type = ([s for s in union if type(s) is type(plain)] for plain in EVERYTHING)
    return [alike[0] if len(alike) == 1 else _hull(alike, why) for alike in by_type if alike]


def _shared(groups: Iterable[tuple[_T, ...]]) -> tuple[_T, ...]:
    first, *rest = groups
    kept = set(first).intersection(*rest)
    return tuple(member for member in first if member in kept)


def _hull(alike: list[Any], why: str) -> Sketch:
    origins: list[Origin] = [sketch.origin for sketch in alike]
    relaxed = [(place, why) for o in origins for place in (*o.unions, *o.negations)]
    relaxed += [(negation.place, why) for s in alike for negation in getattr(s, "unless", ())]
    relaxed += [each for origin in origins for each in origin.relaxed]
    schemas = _shared(origin.schemas for origin in origins)
    origin = Origin(schemas, relaxed=tuple(dict.fromkeys(relaxed)), blurred=True)
    first = alike[0]
    if isinstance(first, Choices):
        values = {identity(value): value for sketch in alike for value in sketch.values}
        return Choices(tuple(values.values()), all(sketch.integer for sketch in alike), origin)
    low, high = min(sketch.low for sketch in alike), max(sketch.high for sketch in alike)
    if isinstance(first, Number):
        step = first.step if all(sketch.step == first.step for sketch in alike) else None
        return Number(low, high, step, bool(step) and all(s.integer for s in alike), origin)
    if isinstance(first, String):
        same = all(sketch.content is first.content for sketch in alike)
        return String(first.content if same else regular.ANYTHING, low, high, origin)
    clauses = _shared(sketch.clauses for sketch in alike)
    if isinstance(first, ArraySketch):
        unique, wanted = all(s.unique for s in alike), _shared(s.wanted for s in alike)
        return ArraySketch(clauses, low, high, unique, wanted, origin)
    return ObjectSketch(
        clauses,
        _shared(sketch.required for sketch in alike),
        _shared(sketch.names for sketch in alike),
        low,
        high,
        _shared(sketch.unless for sketch in alike),
        tuple(dict.fromkeys(key for sketch in alike for key in sketch.listed)),
        closes=all(sketch.closes for sketch in alike),
        opens=any(sketch.opens for sketch in alike),
        origin=origin,
    )
