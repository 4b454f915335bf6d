"""Shapes in the making, and the intersection of two.

The children of a sketch are still conjunctions of subschemas. They are expanded only on demand,
which is what lets recursive schemas be merged.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeAlias, TypeVar

from masking.schema import regular
from masking.schema.document import Schema
from masking.schema.patterns import Pattern
from masking.schema.shapes import (
    NOWHERE,
    Choices,
    Number,
    Origin,
    Place,
    Relaxed,
    String,
    identity,
    union,
)


@dataclass(frozen=True)
class Not:
    """The values that fail at least one of `terms`."""

    terms: Terms
    place: Place


@dataclass(frozen=True)
class Aside:
    """A subschema that only tests an object, such as `then`, and so doesn't close it."""

    term: Term
    lists: bool
    """Whether the keys that it names may be written in an object that something else closes."""


Term: TypeAlias = Schema | bool | Not | Aside
Terms: TypeAlias = tuple[Term, ...]


def conjunction(terms: Iterable[Term]) -> Terms:
    """`terms` in the form that nodes are shared by."""
    kept = tuple(term for term in dict.fromkeys(terms) if not _is_trivial(term))
    return (False,) if False in kept else kept


def _is_trivial(term: Term) -> bool:
    return term is True or (isinstance(term, Schema) and not term)


def aside(term: Term, lists: bool) -> Term:
    if isinstance(term, Aside):
        return Aside(term.term, lists and term.lists)
    return Aside(term, lists) if isinstance(term, Schema) and term else term


@dataclass(frozen=True, eq=False)
class Items:
    """What one schema says about the items of an array."""

    prefix: Terms
    rest: Term | None


@dataclass(frozen=True)
class ArraySketch:
    clauses: tuple[Items, ...] = ()
    low: int = 0
    high: float = math.inf
    unique: bool = False
    wanted: tuple[tuple[Term, int], ...] = ()
    origin: Origin = NOWHERE

    @property
    def width(self) -> int:
        """How many leading items have schemas of their own."""
        return max((len(clause.prefix) for clause in self.clauses), default=0)

    def terms(self, index: int) -> Terms:
        found = (c.prefix[index] if index < len(c.prefix) else c.rest for c in self.clauses)
        return conjunction(term for term in found if term is not None)


@dataclass(frozen=True, eq=False)
class Keys:
    """What one schema says about the keys of an object."""

    properties: Mapping[str, Term]
    patterns: tuple[tuple[Pattern, Term], ...] = ()
    others: Term | None = None

    def terms(self, key: str) -> list[Term]:
        found = [self.properties[key]] if key in self.properties else []
        found += [term for pattern, term in self.patterns if pattern.search(key)]
        return found or ([] if self.others is None else [self.others])


@dataclass(frozen=True)
class ObjectSketch:
    clauses: tuple[Keys, ...] = ()
    required: tuple[str, ...] = ()
    names: Terms = ()
    low: int = 0
    high: float = math.inf
    unless: tuple[Not, ...] = ()
    """Negations wait until the object is closed, when most turn out to take nothing away."""
    listed: tuple[str, ...] = ()
    """The keys that a closed object takes."""
    closes: bool = False
    """Whether it lists properties."""
    bare: bool = False
    """Whether it has `properties` with nothing in it, which closes only the top level."""
    opens: bool = False
    """Whether it says something about other keys."""
    origin: Origin = NOWHERE

    def terms(self, key: str) -> Terms:
        return conjunction(term for clause in self.clauses for term in clause.terms(key))

    def keys(self) -> list[str]:
        """Every key that it names, in schema order."""
        declared = [key for clause in self.clauses for key in clause.properties]
        return list(dict.fromkeys([*self.listed, *declared, *self.required]))


Sketch: TypeAlias = Choices | Number | String | ArraySketch | ObjectSketch
S = TypeVar("S", bound=Sketch)

EVERYTHING: tuple[Sketch, ...] = (
    Choices((None, True, False)),
    Number(),
    String(),
    ArraySketch(),
    ObjectSketch(),
)


def noted(sketch: S, origin: Origin) -> S:
    return replace(sketch, origin=sketch.origin.joined(origin))


def relaxing(sketch: S, *relaxed: Relaxed) -> S:
    return noted(sketch, Origin(relaxed=relaxed))


def set_aside(sketch: Sketch, lists: bool) -> Sketch:
    """The sketch as an `Aside`, at every depth."""

    def soft(term: Term | None) -> Term | None:
        return None if term is None else aside(term, lists)

    if isinstance(sketch, ArraySketch):
        items = (
            Items(tuple(aside(t, lists) for t in c.prefix), soft(c.rest)) for c in sketch.clauses
        )
        wanted = tuple((aside(term, lists), count) for term, count in sketch.wanted)
        return replace(sketch, clauses=tuple(items), wanted=wanted)
    if not isinstance(sketch, ObjectSketch):
        return sketch
    clauses = tuple(
        Keys(
            {key: aside(term, lists) for key, term in clause.properties.items()},
            tuple((pattern, aside(term, lists)) for pattern, term in clause.patterns),
            soft(clause.others),
        )
        for clause in sketch.clauses
    )
    listed, opens = (sketch.listed, sketch.opens) if lists else ((), False)
    return replace(sketch, clauses=clauses, listed=listed, opens=opens, closes=False, bare=False)


def meet(a: Sketch, b: Sketch) -> Sketch | None:
    """The values in both, or None if there plainly are none."""
    if isinstance(b, Choices):
        a, b = (a, b) if isinstance(a, Choices) else (b, a)
    if not isinstance(a, Choices) and type(a) is not type(b):
        return None
    origin = a.origin.joined(b.origin)
    met: Sketch
    match a, b:
        case Choices(), Choices():
            theirs = set(map(identity, b.values))
            values = tuple(value for value in a.values if identity(value) in theirs)
            met = Choices(values, a.integer or b.integer, origin)
        case Choices(), Number() | String():
            integer = a.integer or (isinstance(b, Number) and b.integer)
            met = Choices(tuple(filter(b.admits, a.values)), integer, origin)
        case Number(), Number():
            low, high = max(a.low, b.low), min(a.high, b.high)
            met = Number(low, high, common_step(a.step, b.step), a.integer or b.integer, origin)
        case String(), String():
            content = regular.both(a.content, b.content)
            met = String(content, max(a.low, b.low), min(a.high, b.high), origin)
        case ArraySketch(), ArraySketch():
            met = ArraySketch(
                union(a.clauses, b.clauses),
                max(a.low, b.low),
                min(a.high, b.high),
                a.unique or b.unique,
                union(a.wanted, b.wanted),
                origin,
            )
        case ObjectSketch(), ObjectSketch():
            met = ObjectSketch(
                union(a.clauses, b.clauses),
                union(a.required, b.required),
                union(a.names, b.names),
                max(a.low, b.low),
                min(a.high, b.high),
                union(a.unless, b.unless),
                union(a.listed, b.listed),
                a.closes or b.closes,
                a.bare or b.bare,
                a.opens or b.opens,
                origin,
            )
        case _:
            return None
    return met if is_possible(met) else None


def is_possible(sketch: Sketch) -> bool:
    """False if the sketch has no value, as far as that shows without its children."""
    match sketch:
        case Choices():
            return bool(sketch.values)
        case Number():
            first, last = sketch.multiples(sketch.step) if sketch.step else (0, 0)
            touching = sketch.low[0] == sketch.high[0] and (sketch.low[1] or sketch.high[1])
            return sketch.low <= sketch.high and first <= last and not touching
        case String():
            return sketch.low <= sketch.high and not regular.is_empty(sketch.language)
        case ArraySketch():
            return sketch.low <= sketch.high
        case ObjectSketch():
            return max(sketch.low, len(sketch.required)) <= sketch.high


def common_step(a: Fraction | None, b: Fraction | None) -> Fraction | None:
    """The least common multiple."""
    if a is None or b is None:
        return a or b
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))
