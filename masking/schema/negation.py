"""The values of one sketch that are not in another, for `not`, `oneOf` and `if`."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

from masking.schema import regular
from masking.schema.shapes import Choices, Number, Place, String, identity
from masking.schema.sketches import (
    ArraySketch,
    Items,
    Keys,
    Not,
    ObjectSketch,
    Sketch,
    Terms,
    is_possible,
)


def minus(kept: Sketch, taken: Sketch, place: Place) -> list[Sketch] | None:
    """One sketch for each way in which a value of `kept` can fail `taken`.

    The two overlap. None means that sketches can't express the difference.
    """
    ways: list[Sketch] | None
    match kept, taken:
        case Choices(), Choices():
            gone = set(map(identity, taken.values))
            ways = [replace(kept, values=tuple(v for v in kept.values if identity(v) not in gone))]
        case Choices(), Number() | String():
            ways = [replace(kept, values=tuple(v for v in kept.values if not taken.admits(v)))]
        case String(), Choices():
            words = [regular.word(value) for value in taken.values if isinstance(value, str)]
            ways = [_without(kept, regular.either(*words))]
        case String(), String():
            ways = [*_other_lengths(kept, taken), _without(kept, taken.content)]
        case Number(), Choices():
            holes = sorted(v for v in taken.values if isinstance(v, int | float) and kept.admits(v))
            spans = pairwise([-math.inf, *holes, math.inf])
            ways = [
                replace(kept, low=max(kept.low, (a, 1)), high=min(kept.high, (b, -1)))
                for a, b in spans
            ]
        case Number(), Number():
            ways = _numbers(kept, taken)
        case ArraySketch(), ArraySketch():
            ways = _arrays(kept, taken, place)
        case ObjectSketch(), ObjectSketch():
            ways = _objects(kept, taken, place)
        case _:
            ways = None
    return ways and [way for way in ways if is_possible(way)]


def _without(kept: String, language: regular.Regular) -> String:
    return replace(kept, content=regular.both(kept.content, regular.other_than(language)))


def _other_lengths(
    kept: String | ArraySketch | ObjectSketch, taken: String | ArraySketch | ObjectSketch
) -> list[Sketch]:
    ways: list[Sketch] = [replace(kept, high=min(kept.high, taken.low - 1))] if taken.low else []
    if taken.high < kept.high:
        ways.append(replace(kept, low=max(kept.low, int(taken.high) + 1)))
    return ways


def _numbers(kept: Number, taken: Number) -> list[Sketch] | None:
    if taken.step and (kept.step is None or kept.step % taken.step):
        return None
    below = (taken.low[0], taken.low[1] - 1)
    above = (taken.high[0], taken.high[1] + 1)
    return [replace(kept, high=min(kept.high, below)), replace(kept, low=max(kept.low, above))]


def _failing(ours: Terms, theirs: Terms, place: Place) -> Not | None:
    """The term for a child that meets `ours` and fails `theirs`, unless none can."""
    extra = tuple(term for term in theirs if term not in ours)
    return Not(extra, place) if extra and ours != (False,) else None


def _arrays(kept: ArraySketch, taken: ArraySketch, place: Place) -> list[Sketch] | None:
    if (taken.unique and not kept.unique) or any(count > 1 for _, count in taken.wanted):
        return None
    ways = _other_lengths(kept, taken)
    width = max(kept.width, taken.width)
    for i in range(width):
        if failing := _failing(kept.terms(i), taken.terms(i), place):
            clause = Items((True,) * i + (failing,), None)
            ways.append(replace(kept, clauses=(*kept.clauses, clause), low=max(kept.low, i + 1)))
    if kept.high > width and (failing := _failing(kept.terms(width), taken.terms(width), place)):
        if width:
            return None
        ways.append(replace(kept, wanted=(*kept.wanted, (failing, 1)), low=max(kept.low, 1)))
    for term, _ in taken.wanted:
        ways.append(replace(kept, clauses=(*kept.clauses, Items((), Not((term,), place)))))
    return ways


def _objects(kept: ObjectSketch, taken: ObjectSketch, place: Place) -> list[Sketch] | None:
    closed = any(clause.others is False and not clause.patterns for clause in kept.clauses)
    about_others = any(
        (clause.patterns or clause.others not in (None, True)) and clause not in kept.clauses
        for clause in taken.clauses
    )
    if (about_others and not closed) or not set(taken.names) <= set(kept.names):
        return None
    ways = _other_lengths(kept, taken)
    for key in taken.required:
        if kept.terms(key) == (False,):
            return [kept]
        if key not in kept.required:
            ways.append(replace(kept, clauses=(*kept.clauses, Keys({key: False}))))
    for key in dict.fromkeys(taken.keys() + (kept.keys() if about_others else [])):
        if failing := _failing(kept.terms(key), taken.terms(key), place):
            required = tuple(dict.fromkeys([*kept.required, key]))
            clauses = (*kept.clauses, Keys({key: failing}))
            ways.append(replace(kept, clauses=clauses, required=required))
    return ways
