"""The normal form of a schema as one regular expression, for outlines.

outlines walks the whole vocabulary from every state of the automaton, so the size of that is
rationed. What doesn't fit, or isn't regular, is relaxed.
"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import lru_cache
from itertools import permutations
from typing import NamedTuple

from masking.constraint.engines import numbers, spelling
from masking.schema import regular
from masking.schema.regular import ANYTHING, EMPTY, NOTHING, Regular, either, optional, seq, word
from masking.schema.shapes import (
    Array,
    Choices,
    Node,
    Number,
    Object,
    Place,
    Relaxed,
    Shape,
    String,
)

# Indexing a state that takes most characters costs as much as indexing 25 that take few.
_WIDE = 25
_MAX_STRING, _MAX_NAMES, _MAX_SIZE = 600, 2_000, 100_000
_MAX_ITEMS, _MAX_KEYS = 8, 100
_NUMBER = 40  # About the most states that a number's digits take.
_COMMA = word(", ")
_TOO_LARGE = "would make outlines' automaton too large"
_IRREGULAR = "is beyond the regular expression that outlines takes"


class Effort(NamedTuple):
    """How exact an expression tries to be."""

    permuted: int
    """The most keys that an object may have and still take them in any order."""
    depth: int
    """How often a recursive or free-form value may hold itself."""
    budget: int
    """About how many states the automaton may have. Each takes a few milliseconds to index."""


class TooLarge(Exception):
    """The expression is over budget at this effort."""


def expression(root: Node, key_order: str) -> Expression | None:
    """The most exact expression for `root` that is within its budget, if any is."""
    for effort in ((3, 3, 700), (3, 2, 1200), (2, 2, 1200), (1, 2, 2500), (1, 1, 8000)):
        with suppress(TooLarge, RecursionError):
            return Expression(root, key_order, Effort(*effort))
    return None


class Expression:
    """The expression for `root`. Raises TooLarge.

    Attributes:
        language: the arguments' texts.
        relaxed: what it doesn't enforce, beyond what the normal form itself leaves out.
    """

    def __init__(self, root: Node, key_order: str, effort: Effort) -> None:
        self.relaxed: list[Relaxed] = []
        self._ordered, self._effort = key_order == "schema", effort
        self._open: list[Node] = []
        self._cost = 0
        self.language = self._node(root, Place("/additionalProperties", "additionalProperties"))

    def _spend(self, cost: int) -> None:
        self._cost += cost
        if self._cost > self._effort.budget:
            raise TooLarge

    def _node(self, node: Node, where: Place) -> Regular:
        shapes = node.shapes
        if self._open.count(node) >= self._effort.depth:
            shapes = [shape for shape in shapes if not isinstance(shape, Array | Object)]
            why = f"can hold a recursive or free-form value only {self._effort.depth} levels deep"
            self.relaxed.append((where, why))
        self._open.append(node)
        language = either(*(self._shape(shape, where) for shape in shapes))
        self._open.pop()
        if language.size > _MAX_SIZE:
            raise TooLarge
        return language

    def _shape(self, shape: Shape, where: Place) -> Regular:
        self._spend(1)
        match shape:
            case Choices():
                self._spend(len(shape.values))
                return either(*map(word, spelling.choices(shape)))
            case Number():
                return self._number(shape)
            case String():
                return self._string(shape)
            case Array():
                return self._array(shape, _inside(shape, "items", where))
            case Object():
                return self._object(shape, _inside(shape, "properties", where))

    def _number(self, shape: Number) -> Regular:
        language = numbers.few_multiples(shape)
        if shape.stepped and not language:
            self.relaxed += shape.origin.blame(_IRREGULAR, "multipleOf")
        if not shape.integer and not shape.bounded:
            language = numbers.any_number()
        language = language or numbers.within_bounds(shape)
        self._spend(int(min(language.longest, _NUMBER)) + language.size // 2)
        return language

    def _string(self, shape: String) -> Regular:
        attempts = [
            (shape, ()),
            (String(shape.content, shape.low), ("maxLength",)),
            (String(shape.content), ("minLength", "maxLength")),
            (String(), ("minLength", "maxLength", "pattern", "format")),
        ]
        for attempt, dropped in attempts:
            if found := _affordable(attempt.language):
                self.relaxed += shape.origin.blame(_TOO_LARGE, *dropped) if dropped else ()
                break
        assert found
        self._spend(found[1])
        free = attempt.content is ANYTHING
        return spelling.string(attempt) if free else spelling.terse_string(found[0])

    def _array(self, shape: Array, where: Place) -> Regular:
        if shape.unique or shape.wanted:
            self.relaxed += shape.origin.blame(_IRREGULAR, "uniqueItems", "contains", "minContains")
        before, width = self._cost, min(len(shape.prefix), _MAX_KEYS)
        if width < len(shape.prefix):
            raise TooLarge
        item = self._node(shape.rest, where) if shape.high > width else NOTHING
        each = self._cost - before
        low, high = max(shape.low - width, 0), shape.high - width
        affordable = max(1, min(_MAX_ITEMS, _MAX_STRING // max(each, 1)))
        if low > affordable or affordable < high < math.inf:
            keywords = ["maxItems", "minItems"] if low > affordable else ["maxItems"]
            self.relaxed += shape.origin.blame(_TOO_LARGE, *keywords)
            low, high = min(low, affordable), math.inf
        self._spend(each * int(max(low if high == math.inf else high, 1) - 1))
        items = _listed(item, low, high)
        for i in reversed(range(width)):
            rest = seq(_COMMA, items) if i + 1 < shape.low else optional(_COMMA, items)
            items = seq(self._node(shape.prefix[i], where), rest)
        return seq(word("["), items if shape.low else optional(items), word("]"))

    def _object(self, shape: Object, where: Place) -> Regular:
        if shape.low > len(shape.required) or shape.high < math.inf:
            self.relaxed += shape.origin.blame(_IRREGULAR, "minProperties", "maxProperties")
        if len(shape.writable) > _MAX_KEYS:
            raise TooLarge
        before = self._cost
        pairs = []
        for key, node in shape.writable.items():
            keys = either(*map(word, spelling.key_texts(key)))
            pairs.append((seq(keys, self._node(node, where)), key in shape.required))
        self._spend(sum(map(len, shape.writable)) // 2)
        others = either(*(self._other(shape, names, node, where) for names, node in shape.others))
        orders = [pairs]
        if not self._ordered and len(pairs) + bool(shape.others) > 1:
            if len(pairs) <= self._effort.permuted and not shape.others:
                orders = [list(order) for order in permutations(pairs)]
                self._spend((self._cost - before) * (len(orders) - 1))
            else:
                why = "takes its keys in a fixed order, the schema's, under outlines"
                keywords = ("properties", "required", "propertyNames", "enum", "const")
                self.relaxed += shape.origin.blame(why, *keywords)[:1] or [(where, why)]
        members = either(*(_in_order(order, _listed(others, 1, math.inf)) for order in orders))
        return seq(word("{"), members if shape.required else optional(members), word("}"))

    def _other(self, shape: Object, names: Regular, node: Node, where: Place) -> Regular:
        undeclared = spelling.other_key(names, list(shape.properties))
        found = _affordable(undeclared, _MAX_NAMES)
        if found is None:
            keywords = ("properties", "patternProperties", "propertyNames", "additionalProperties")
            self.relaxed += shape.origin.blame(_TOO_LARGE, *keywords) or [(where, _TOO_LARGE)]
        language, cost = found or (ANYTHING, _WIDE)
        self._spend(cost)
        return seq(spelling.terse_string(language), word(": "), self._node(node, where))


def _inside(shape: Array | Object, keyword: str, outer: Place) -> Place:
    """The keyword to name when a child of `shape` is cut short."""
    schemas = shape.origin.schemas
    return Place.of(schemas[0], keyword if keyword in schemas[0] else "type") if schemas else outer


def _listed(item: Regular, low: int, high: float) -> Regular:
    """At least one item, as `(item, )*item`. Its automaton holds `item` only once."""
    return seq(regular.repeat(seq(item, _COMMA), max(low - 1, 0), high - 1), item)


def _in_order(pairs: list[tuple[Regular, bool]], others: Regular) -> Regular:
    """At least one member, with those that are required."""
    rest, may_end = others, True
    for pair, required in reversed(pairs):
        going_on = seq(regular.repeat(seq(pair, _COMMA), int(required), 1), rest)
        rest = either(going_on, pair) if may_end else going_on
        may_end &= not required
    return rest


@lru_cache(maxsize=256)
def _affordable(language: Regular, budget: int = _MAX_STRING) -> tuple[Regular, int] | None:
    """The language as a plain expression and what its automaton costs, if that is in budget."""
    states, cost = [language], 0
    moves: dict[Regular, dict[Regular, regular.Ranges]] = {language: {}}
    for state in states:
        moves[state] = regular.moves(state)
        width = sum(b - a + 1 for ranges in moves[state].values() for a, b in ranges)
        cost += _WIDE if width > 1000 else 2 if width > 40 else 1
        if cost > budget:
            return None
        states += [rest for rest in moves[state] if rest not in moves]
        moves |= {rest: {} for rest in moves[state] if rest not in moves}
    plain = _flattened(language, moves, {})
    return (plain, cost) if plain and plain is not NOTHING else None


def _flattened(
    state: Regular,
    moves: dict[Regular, dict[Regular, regular.Ranges]],
    known: dict[Regular, Regular | None],
    depth: int = 0,
) -> Regular | None:
    """Write out intersections and complements, which works unless their automaton has cycles."""
    if state.plain or depth > _MAX_KEYS:
        return state if state.plain else None
    if state not in known:
        known[state] = None
        options = [EMPTY] if state.nullable else []
        for rest, ranges in moves[state].items():
            if rest is not state:
                flat = _flattened(rest, moves, known, depth + 1)
                if flat is None or flat.size > _MAX_NAMES:
                    return None
                options.append(seq(regular.chars(ranges), flat))
        known[state] = seq(
            regular.repeat(regular.chars(moves[state].get(state, ()))), either(*options)
        )
    return known[state]
