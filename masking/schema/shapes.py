"""The normal form of a schema: a graph of nodes, each a union of shapes of one JSON type."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

from masking.schema import regular
from masking.schema.document import Schema
from masking.schema.regular import ANYTHING, Regular

_T = TypeVar("_T")
# `not: {minItems: 3}` is enforced as `maxItems: 2`, so dropping one of these may drop a `not`.
_NEGATED_INTO = {"maxLength", "maxItems", "maxProperties", "contains"}


def union(these: tuple[_T, ...], those: tuple[_T, ...]) -> tuple[_T, ...]:
    """The members of both, in order and each once."""
    return tuple(dict.fromkeys(these + those)) if these and those else these or those


class Place(NamedTuple):
    """The location of a keyword in the schema as it was given."""

    pointer: str
    keyword: str

    @classmethod
    def of(cls, schema: Schema, keyword: str) -> Place:
        spelled = schema.spelled.get(keyword, keyword)
        return cls(f"{schema.pointer}/{spelled}", spelled)


Relaxed: TypeAlias = tuple[Place, str]
"""A keyword that is not enforced, and why."""


class Origin(NamedTuple):
    """Where a shape comes from, so that what is relaxed can be reported."""

    schemas: tuple[Schema, ...] = ()
    unions: tuple[Place, ...] = ()
    """The `anyOf`, `oneOf` and like keywords of which it is a branch."""
    negations: tuple[Place, ...] = ()
    """The `not`, `oneOf` and `if` keywords that took values away."""
    relaxed: tuple[Relaxed, ...] = ()
    widened: bool = False
    """Whether it stands for several branches, whose schemas are not among `schemas`."""

    def joined(self, other: Origin) -> Origin:
        return Origin(
            union(self.schemas, other.schemas),
            union(self.unions, other.unions),
            union(self.negations, other.negations),
            union(self.relaxed, other.relaxed),
            self.widened or other.widened,
        )

    def blame(self, why: str, *keywords: str) -> tuple[Relaxed, ...]:
        """The keywords to report as not enforced when an engine drops this shape's `keywords`."""
        places = [
            Place.of(s, keyword) for s in self.schemas for keyword in keywords if keyword in s
        ]
        if not _NEGATED_INTO.isdisjoint(keywords):
            places += self.negations
        return tuple((place, why) for place in places)


NOWHERE = Origin()
Scalar: TypeAlias = bool | int | float | str | None
Path: TypeAlias = tuple[str | int, ...]
"""Where a value stands in the arguments: its keys and array indices from the top."""


def identity(value: Scalar) -> object:
    """A key under which 1 equals 1.0 but not true, as in JSON."""
    return (value, isinstance(value, bool))


def distinct(values: Iterable[Scalar]) -> tuple[Scalar, ...]:
    """`values` in order, each once."""
    return tuple({identity(value): value for value in values}.values())


@dataclass(frozen=True)
class Choices:
    """One of some scalars: an enum, a boolean or null."""

    values: tuple[Scalar, ...]
    integer: bool = False
    """Whether whole numbers are written without a fraction."""
    origin: Origin = NOWHERE

    def admits(self, value: Any) -> bool:
        return not isinstance(value, dict | list) and identity(value) in self._identities

    @cached_property
    def _identities(self) -> frozenset[object]:
        return frozenset(map(identity, self.values))


Bound: TypeAlias = tuple[float, int]
"""A number and an offset: `(5, 0)` is 5, `(5, 1)` just above it and `(5, -1)` just below it."""


def exact(number: float) -> Fraction:
    """The number as it is written, so that 0.07 is a multiple of 0.01."""
    return Fraction(number if isinstance(number, int) else repr(number))


def _limit(bound: float) -> Fraction:
    """A large float is compared with integers by its true value, not by its shortest text."""
    return exact(bound) if abs(bound) < 2**53 else Fraction(bound)


@dataclass(frozen=True)
class Number:
    low: Bound = (-math.inf, 1)
    high: Bound = (math.inf, -1)
    step: Fraction | None = None
    """Its `multipleOf`. For an integer, that is a whole number."""
    integer: bool = False
    origin: Origin = NOWHERE

    @property
    def bounded(self) -> bool:
        return (self.low[0], self.high[0]) != (-math.inf, math.inf)

    @property
    def stepped(self) -> bool:
        """Whether `step` says more than that it is an integer."""
        return self.step is not None and not (self.integer and self.step == 1)

    def admits(self, value: Any) -> bool:
        if type(value) not in (int, float) or not self.low <= (value, 0) <= self.high:
            return False
        return self.step is None or exact(value) % self.step == 0

    def multiples(self, step: Fraction) -> tuple[float, float]:
        """The least and the greatest n for which n times `step` is within the bounds."""
        (low, above), (high, below) = self.low, self.high
        if abs(low) != math.inf:
            low = math.floor(_limit(low) / step) + 1 if above else math.ceil(_limit(low) / step)
        if abs(high) != math.inf:
            high = math.ceil(_limit(high) / step) - 1 if below else math.floor(_limit(high) / step)
        return low, high


@dataclass(frozen=True)
class String:
    content: Regular = ANYTHING
    low: int = 0
    high: float = math.inf
    origin: Origin = NOWHERE

    @property
    def language(self) -> Regular:
        """The content, within the bounds on its length."""
        if self.low <= self.content.shortest and self.content.longest <= self.high:
            return self.content
        return regular.both(self.content, regular.repeat(regular.CHARACTER, self.low, self.high))

    def admits(self, value: Any) -> bool:
        fits = isinstance(value, str) and self.low <= len(value) <= self.high
        return fits and regular.contains(self.content, value)


@dataclass(frozen=True)
class Array:
    prefix: tuple[Node, ...]
    rest: Node
    low: int
    high: float
    unique: bool
    wanted: tuple[Node, int] | None
    """The schema of `contains`, and `minContains`. Only an array without a prefix has them."""
    origin: Origin

    def item(self, index: int) -> Node:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def children(self) -> Iterator[Node]:
        yield from self.prefix
        if self.high > len(self.prefix):
            yield self.rest
        if self.wanted:
            yield self.wanted[0]


@dataclass(frozen=True)
class Object:
    properties: Mapping[str, Node]
    """The declared keys in schema order. One that may not be written has an empty node."""
    required: frozenset[str]
    others: tuple[tuple[Regular, Node], ...]
    """The names and values of keys that are not declared. A closed object has none."""
    low: int
    high: float
    origin: Origin

    @property
    def writable(self) -> dict[str, Node]:
        return {key: node for key, node in self.properties.items() if node.shapes}

    def values(self, key: str) -> list[Node]:
        """The nodes of which the value at `key` must fit one."""
        if key in self.properties:
            return [self.properties[key]]
        return [node for names, node in self.others if regular.contains(names, key)]

    def children(self) -> Iterator[Node]:
        yield from self.properties.values()
        yield from (node for _, node in self.others)


Shape: TypeAlias = Choices | Number | String | Array | Object


@dataclass(eq=False, repr=False)
class Node:
    """A schema in normal form: the union of its shapes. With no shape, no value is valid."""

    shapes: list[Shape] = field(default_factory=list)
    free: bool = False
    """Whether it is any JSON value at all."""

    def children(self) -> list[Node]:
        """The nodes of its items and of its keys' values."""
        return [c for s in self.shapes if isinstance(s, Array | Object) for c in s.children()]

    def at(self, step: str | int) -> list[Node]:
        """The nodes of the value under a key or an index, from each of its shapes."""
        if isinstance(step, int):
            return [s.item(step) for s in self.shapes if isinstance(s, Array)]
        return [node for s in self.shapes if isinstance(s, Object) for node in s.values(step)]

    def scalars(self) -> list[Scalar] | None:
        """All its values, if it has only enumerated scalars."""
        choices = [shape for shape in self.shapes if isinstance(shape, Choices)]
        values = distinct(value for shape in choices for value in shape.values)
        return list(values) if len(choices) == len(self.shapes) else None


def reachable(root: Node) -> list[Node]:
    """`root` and every node below it, each once."""
    nodes, seen = [root], {root}
    for node in nodes:
        for child in node.children():
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes
