"""Branches, the single-type alternatives of a schema, with intersection and difference.

A branch is a shape whose children are not built yet. They are still lists of subschemas, to be
expanded on demand, which is what lets recursive schemas be merged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from operator import and_, or_
from typing import Any, TypeAlias, TypeVar

from masking.schema import regular
from masking.schema.budget import spend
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
    distinct,
    union,
)


@dataclass(frozen=True)
class Not:
    """The values that fail at least one of `terms`."""

    terms: Terms
    place: Place


@dataclass(frozen=True)
class NonClosing:
    """A subschema that only tests an object, such as `then`, and so doesn't close it."""

    term: Term
    lists: bool
    """Whether the keys that it names may be written in an object that something else closes."""


Term: TypeAlias = Schema | bool | Not | NonClosing
Terms: TypeAlias = tuple[Term, ...]


def conjunction(terms: Iterable[Term]) -> Terms:
    """`terms` without repeats and empty schemas, so that equal conjunctions share a node."""
    kept = dict.fromkeys(terms)
    return (False,) if False in kept else tuple(t for t in kept if t and t is not True)


def non_closing(term: Term, lists: bool) -> Term:
    if isinstance(term, NonClosing):
        return NonClosing(term.term, lists and term.lists)
    return NonClosing(term, lists) if isinstance(term, Schema) and term else term


@dataclass(frozen=True, eq=False)
class Clause:
    """What one schema says about the children of a value: by key, or by index in an array."""

    named: Mapping[Any, Term]
    patterns: tuple[tuple[Pattern, Term], ...] = ()
    others: Term | None = None

    def terms(self, step: Any) -> list[Term]:
        spend(1)
        found = [self.named[step]] if step in self.named else []
        found += [term for pattern, term in self.patterns if pattern.search(step)]
        return found or ([] if self.others is None else [self.others])


@dataclass(frozen=True)
class Container:
    """An array or an object with from `low` to `high` children, which meet all of `clauses`."""

    clauses: tuple[Clause, ...] = ()
    low: int = 0
    high: float = math.inf
    origin: Origin = NOWHERE

    def terms(self, step: str | int) -> Terms:
        """What the child at this key or index must meet."""
        return conjunction(term for clause in self.clauses for term in clause.terms(step))

    def adding(self: _C, clause: Clause, **changes: Any) -> _C:
        return replace(self, clauses=(*self.clauses, clause), **changes)


@dataclass(frozen=True)
class LazyArray(Container):
    unique: bool = False
    wanted: tuple[tuple[Term, int], ...] = ()
    """For each `contains`, its schema and how many items must meet that."""

    @property
    def width(self) -> int:
        """How many leading items have schemas of their own."""
        return max((index + 1 for clause in self.clauses for index in clause.named), default=0)


@dataclass(frozen=True)
class LazyObject(Container):
    required: tuple[str, ...] = ()
    names: Terms = ()
    """What every key must meet, from `propertyNames`."""
    unless: tuple[Not, ...] = ()
    """What `not`, `oneOf` and `if` exclude. It is subtracted after the object is closed, when
    there is less to subtract: `{a}` and `{b}` overlap only while both allow other keys."""
    listed: tuple[str, ...] = ()
    """The keys that a closed object takes."""
    closes: bool = False
    """Whether it lists properties."""
    bare: bool = False
    """Whether it has `properties` with nothing in it, which closes only the top level."""
    opens: bool = False
    """Whether it says something about other keys."""

    def keys(self) -> list[str]:
        """Every key that it names, in schema order."""
        declared = [key for clause in self.clauses for key in clause.named]
        return list(dict.fromkeys([*self.listed, *declared, *self.required]))


Branch: TypeAlias = Choices | Number | String | LazyArray | LazyObject
Union: TypeAlias = Sequence[Branch]
_B = TypeVar("_B", bound=Branch)
_C = TypeVar("_C", bound=Container)

EVERYTHING: Union = (Choices((None, True, False)), Number(), String(), LazyArray(), LazyObject())


def with_origin(branch: _B, origin: Origin) -> _B:
    return replace(branch, origin=branch.origin.joined(origin))


def relaxing(branch: _B, *relaxed: Relaxed) -> _B:
    return with_origin(branch, Origin(relaxed=relaxed))


def non_closing_branch(branch: Branch, lists: bool) -> Branch:
    """The branch, with no object in it closed at any depth. `lists` is as in `NonClosing`."""
    if not isinstance(branch, Container):
        return branch
    clauses = tuple(
        Clause(
            {step: non_closing(term, lists) for step, term in clause.named.items()},
            tuple((pattern, non_closing(term, lists)) for pattern, term in clause.patterns),
            clause.others and non_closing(clause.others, lists),
        )
        for clause in branch.clauses
    )
    if isinstance(branch, LazyArray):
        wanted = tuple((non_closing(term, lists), count) for term, count in branch.wanted)
        return replace(branch, clauses=clauses, wanted=wanted)
    listed, opens = (branch.listed, branch.opens) if lists else ((), False)
    return replace(branch, clauses=clauses, listed=listed, opens=opens, closes=False, bare=False)


def is_possible(branch: Branch) -> bool:
    """False if the branch has no value, as far as that shows without its children."""
    match branch:
        case Choices():
            return bool(branch.values)
        case Number():
            first, last = branch.multiples(branch.step) if branch.step else (0, 0)
            touching = branch.low[0] == branch.high[0] and (branch.low[1] or branch.high[1])
            return branch.low <= branch.high and first <= last and not touching
        case String():
            return branch.low <= branch.high and not regular.is_empty(branch.language)
        case LazyArray():
            return branch.low <= branch.high
        case LazyObject():
            return max(branch.low, len(branch.required)) <= branch.high


def common_step(a: Fraction | None, b: Fraction | None) -> Fraction | None:
    """The least common multiple."""
    if a is None or b is None:
        return a or b
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _shared(these: tuple[Any, ...], those: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(filter(set(those).__contains__, these))


# How each field of two branches of one type is combined: for the values that are in both, and for
# one branch that has at least the values that are in either.
_COMBINED: dict[str, tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]] = {
    "low": (max, min),
    "high": (min, max),
    "values": (lambda a, b: tuple(filter(Choices(b).admits, a)), lambda a, b: distinct(a + b)),
    "step": (common_step, lambda a, b: a if a == b else None),
    "content": (regular.both, lambda a, b: a if a is b else regular.ANYTHING),
    **dict.fromkeys(["integer", "unique", "closes"], (or_, and_)),
    **dict.fromkeys(["clauses", "wanted", "required", "names", "unless"], (union, _shared)),
    "listed": (union, union),
    "opens": (or_, or_),
    "bare": (or_, lambda *_: False),
    "origin": (Origin.joined, lambda a, b: Origin(_shared(a.schemas, b.schemas))),
}


def _combined(a: Branch, b: Branch, *, widen: bool) -> Branch:
    spend(20)
    names = (field.name for field in fields(a))
    return type(a)(**{k: _COMBINED[k][widen](getattr(a, k), getattr(b, k)) for k in names})


def intersection(a: Branch, b: Branch) -> Branch | None:
    """The values in both, or None if there plainly are none."""
    if isinstance(b, Choices) and not isinstance(a, Choices):
        a, b = b, a
    if isinstance(a, Choices) and isinstance(b, Choices | Number | String):
        spend(len(a.values) + len(getattr(b, "values", ())))
    if type(a) is type(b):
        met = _combined(a, b, widen=False)
    elif isinstance(a, Choices) and isinstance(b, Number | String):
        integer = a.integer or (isinstance(b, Number) and b.integer)
        met = Choices(tuple(filter(b.admits, a.values)), integer, a.origin.joined(b.origin))
    else:
        return None
    return met if is_possible(met) else None


def widened(branches: Union, why: str) -> list[Branch]:
    """Merge the branches of each type into one that covers them, and mark the union as relaxed."""
    by_type = ([b for b in branches if type(b) is type(plain)] for plain in EVERYTHING)
    return [_widened(alike, why) if alike[1:] else alike[0] for alike in by_type if alike]


def _widened(alike: Union, why: str) -> Branch:
    relaxed = [(place, why) for b in alike for place in (*b.origin.unions, *b.origin.negations)]
    relaxed += [(negation.place, why) for b in alike for negation in getattr(b, "unless", ())]
    relaxed += [each for b in alike for each in b.origin.relaxed]
    wide = reduce(lambda a, b: _combined(a, b, widen=True), alike)
    if isinstance(wide, Number) and not wide.step:  # Only its step keeps an integer whole.
        wide = replace(wide, integer=False)
    return with_origin(wide, Origin(relaxed=tuple(dict.fromkeys(relaxed)), widened=True))


def difference(kept: Branch, taken: Branch, place: Place) -> list[Branch] | None:
    """One branch for each way in which a value of `kept` can fail `taken`.

    The two must overlap. None means that branches can't express the difference.
    """
    ways: list[Branch] | None
    match kept, taken:
        case Choices(), Choices() | Number() | String():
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
        case LazyArray(), LazyArray():
            ways = _arrays(kept, taken, place)
        case LazyObject(), LazyObject():
            ways = _objects(kept, taken, place)
        case _:
            ways = None
    return ways and [way for way in ways if is_possible(way)]


def _without(kept: String, language: regular.Regular) -> String:
    return replace(kept, content=regular.both(kept.content, regular.other_than(language)))


def _other_lengths(
    kept: String | LazyArray | LazyObject, taken: String | Container
) -> list[Branch]:
    ways: list[Branch] = [replace(kept, high=min(kept.high, taken.low - 1))] if taken.low else []
    if taken.high < kept.high:
        ways.append(replace(kept, low=max(kept.low, int(taken.high) + 1)))
    return ways


def _numbers(kept: Number, taken: Number) -> list[Branch] | None:
    if taken.step and (kept.step is None or kept.step % taken.step):
        return None
    below = (taken.low[0], taken.low[1] - 1)
    above = (taken.high[0], taken.high[1] + 1)
    return [replace(kept, high=min(kept.high, below)), replace(kept, low=max(kept.low, above))]


def _failing(ours: Terms, theirs: Terms, place: Place) -> Not | None:
    """The term that makes a child under `ours` fail `theirs`, or None if it can't fail."""
    extra = tuple(term for term in theirs if term not in ours)
    return Not(extra, place) if extra and ours != (False,) else None


def _arrays(kept: LazyArray, taken: LazyArray, place: Place) -> list[Branch] | None:
    if (taken.unique and not kept.unique) or any(count > 1 for _, count in taken.wanted):
        return None
    ways = _other_lengths(kept, taken)
    width = max(kept.width, taken.width)
    for i in range(width):
        if failing := _failing(kept.terms(i), taken.terms(i), place):
            ways.append(kept.adding(Clause({i: failing}), low=max(kept.low, i + 1)))
    if kept.high > width and (failing := _failing(kept.terms(width), taken.terms(width), place)):
        if width:
            return None
        ways.append(replace(kept, wanted=(*kept.wanted, (failing, 1)), low=max(kept.low, 1)))
    for term, _ in taken.wanted:
        ways.append(kept.adding(Clause({}, others=Not((term,), place))))
    return ways


def _objects(kept: LazyObject, taken: LazyObject, place: Place) -> list[Branch] | None:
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
            ways.append(kept.adding(Clause({key: False})))
    for key in dict.fromkeys(taken.keys() + (kept.keys() if about_others else [])):
        if failing := _failing(kept.terms(key), taken.terms(key), place):
            ways.append(kept.adding(Clause({key: failing}), required=union(kept.required, (key,))))
    return ways
