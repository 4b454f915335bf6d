"""Expanding a conjunction of subschemas into a union of branches.

Whatever can't be expanded exactly is relaxed: the union gets more values, never fewer, and the
branches say which keyword that concerns.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from typing import Any

from masking.schema import regular
from masking.schema.branches import (
    EVERYTHING,
    Branch,
    Clause,
    Container,
    LazyArray,
    LazyObject,
    NonClosing,
    Not,
    Term,
    Terms,
    Union,
    common_step,
    conjunction,
    difference,
    intersection,
    is_possible,
    non_closing,
    non_closing_branch,
    relaxing,
    widened,
    with_origin,
)
from masking.schema.budget import spend
from masking.schema.document import Schema, explodes
from masking.schema.formats import IRREGULAR, format_pattern
from masking.schema.keywords import TYPES
from masking.schema.patterns import pattern
from masking.schema.shapes import Choices, Number, Origin, Place, Scalar, String, distinct, exact

_MAX_BRANCHES = 64
_MAX_PROBE = 3
_MAX_SHARING = 16
_STEP = 5  # One of an expander's steps, in those of a `Budget`.
_SEARCH_COST = 100  # The steps charged for testing whether two languages share a string.
_TOO_MANY = f"makes more than {_MAX_BRANCHES} combinations with the keywords around it"
_NO_COMPLEMENT = "excludes values that the mask can't tell apart"
_ENDLESS = 1 << 24  # No turn is this long, so a greater upper bound never binds.
_ABOUT_OTHERS = ("additionalProperties", "patternProperties", "propertyNames")


class Expander:
    """Expands the subschemas of one document, and caches the results.

    Args:
        budget: how many steps it may take before it raises.
        thorough: whether to multiply out unions and negations, instead of relaxing them.
    """

    def __init__(self, budget: int, thorough: bool) -> None:
        self._budget = budget
        self._thorough = thorough
        self._known: dict[Terms, Union] = {(): EVERYTHING, (True,): EVERYTHING, (False,): ()}
        self._probing = 0

    def spend(self, steps: int) -> None:
        spend(_STEP * steps)
        self._budget -= steps
        if self._budget < 0:
            raise explodes()

    def expand(self, *terms: Term) -> Union:
        """The values that meet all of `terms`."""
        if terms not in self._known:
            self.spend(1)
            self._known[terms] = self._term(terms[0]) if len(terms) == 1 else self._all(terms)
        return self._known[terms]

    def settle(self, branch: LazyObject) -> Union:
        """Subtract the negations that were deferred until the object was closed."""
        union: Union = [replace(branch, unless=())]
        for negation in branch.unless:
            union = self._subtract(union, negation)
        return union

    def sharing_keys(self, union: Union) -> Union:
        """`union`, where an object also lists the keys of the other branches of its `anyOf`.

        A value may meet several branches at once, unless they disagree on a key, as on a tag.
        """
        objects = [branch for branch in union if isinstance(branch, LazyObject)]
        if not self._thorough or not 1 < len(objects) <= _MAX_SHARING:
            return union
        return [self._borrowing(b, objects) if isinstance(b, LazyObject) else b for b in union]

    def _borrowing(self, branch: LazyObject, peers: list[LazyObject]) -> LazyObject:
        if branch.opens or not branch.closes:
            return branch
        places = {place for place in branch.origin.unions if place.keyword == "anyOf"}
        offers: dict[str, dict[Terms, None]] = {}
        for peer in peers:
            new = [key for key in peer.listed if key not in branch.listed]
            shared = [key for key in peer.listed if key in branch.listed]
            if (
                new
                and places.intersection(peer.origin.unions)
                and self._agree(branch, peer, shared)
            ):
                for key in new:
                    offers.setdefault(key, {})[peer.terms(key)] = None
        for key, (first, *others) in offers.items():
            ways = [Schema("", {"allOf": terms}) for terms in (first, *others)]
            for term in (Schema("", {"anyOf": ways}),) if others else first:
                branch = branch.adding(Clause({key: term}))
        return replace(branch, listed=(*branch.listed, *offers))

    def _agree(self, a: LazyObject, b: LazyObject, keys: list[str]) -> bool:
        differing = (key for key in keys if a.terms(key) != b.terms(key))
        return all(self._probe(conjunction(a.terms(key) + b.terms(key))) for key in differing)

    def _all(self, terms: Terms) -> Union:
        union = self.expand(terms[0])
        for term in terms[1:]:
            union = self._product(union, self.expand(term))
        return union

    def _term(self, term: Term) -> Union:
        if isinstance(term, NonClosing):
            return [non_closing_branch(branch, term.lists) for branch in self.expand(term.term)]
        if isinstance(term, Not):
            return self._excluding(EVERYTHING, term)
        assert isinstance(term, Schema)
        union: Union = _typed(term)
        for other in self._applied(term):
            union = self._product(union, other)
        if "not" in term:
            union = self._excluding(union, Not((term["not"],), Place.of(term, "not")))
        if "unevaluatedProperties" in term or "unevaluatedItems" in term:
            union = [_unevaluated(branch, union, term) for branch in union]
        return union

    def _applied(self, schema: Schema) -> Iterator[Union]:
        """A union for each `enum`, `allOf`, `anyOf` and like keyword. A value must be in all."""
        for keyword in ("enum", "const"):
            if keyword in schema:
                yield _alternatives(schema, keyword, [_enumerated(schema, keyword)])
        yield from map(self.expand, schema.get("allOf", ()))
        if "anyOf" in schema:
            yield _alternatives(schema, "anyOf", map(self.expand, schema["anyOf"]))
        if "oneOf" in schema:
            yield _alternatives(schema, "oneOf", self._exclusive(schema))
        if "if" in schema:
            yield _alternatives(schema, "if", self._conditional(schema))
        for keyword in ("dependentRequired", "dependentSchemas"):
            for key, needs in schema.get(keyword, {}).items():
                absent = Schema(schema.pointer, {"properties": {key: False}})
                present = Schema(schema.pointer, {"type": "object", "required": [key]})
                if isinstance(needs, list):
                    needs = Schema(schema.pointer, {"required": needs})
                without = self.expand(NonClosing(absent, lists=False))
                holding = self.expand(
                    NonClosing(present, lists=True), non_closing(needs, lists=True)
                )
                yield _alternatives(schema, keyword, [without, holding])

    def _exclusive(self, schema: Schema) -> Iterator[Union]:
        terms, place = schema["oneOf"], Place.of(schema, "oneOf")
        unions = [self.expand(term) for term in terms]
        if self._is_tagged(unions):  # No two branches overlap, so `oneOf` is `anyOf`.
            yield from unions
            return
        negations = [Not((term,), place) for term in terms]
        for i, union in enumerate(unions):
            # Unless thorough, negations are only reported, and one is enough to report `oneOf`.
            others = negations[:i] + negations[i + 1 :] if self._thorough else negations[1:2]
            yield self._excluding(union, *others)

    def _is_tagged(self, unions: list[Union]) -> bool:
        """Whether the branches are distinct constants, or objects with those under one key."""
        branches = list(chain.from_iterable(unions))
        objects = [branch for branch in branches if isinstance(branch, LazyObject)]
        if not objects or len(objects) < len(branches):
            return _are_distinct(branches)
        tags = (key for key in objects[0].required if all(key in s.required for s in objects))
        return any(
            _are_distinct([tag for branch in objects for tag in self._probe(branch.terms(key))])
            for key in tags
        )

    def _conditional(self, schema: Schema) -> list[Union]:
        test, then, otherwise = (
            non_closing(schema.get(keyword, True), lists=True) for keyword in ("if", "then", "else")
        )
        tested = [key for s in self.expand(test) if isinstance(s, LazyObject) for key in s.listed]
        # The keys that `if` looks at may be written where it fails, too.
        listing = [*EVERYTHING[:-1], LazyObject(listed=tuple(dict.fromkeys(tested)))]
        failing = self._product(self.expand(otherwise), listing)
        negation = Not((schema["if"],), Place.of(schema, "if"))
        return [self.expand(test, then), self._excluding(failing, negation)]

    def _product(self, these: Union, those: Union) -> Union:
        """The intersection of two unions."""
        limit = max(_MAX_BRANCHES * self._thorough, len(these), len(those)) + len(EVERYTHING)
        product = []
        for a in these:
            self.spend(1 + len(those) // 8)
            for b in those:
                # Outside a union, an object without a value is kept, so that it can be reported.
                choosing = self._probing or a.origin.unions or b.origin.unions
                if met := self._intersection(a, b) if choosing else intersection(a, b):
                    product.append(met)
            if len(product) > limit:
                return self._product(these, widened(those, _TOO_MANY))
        return product

    def _intersection(self, a: Branch, b: Branch) -> Branch | None:
        met = intersection(a, b)
        if isinstance(a, LazyObject) and isinstance(b, LazyObject) and met:
            assert isinstance(met, LazyObject)
            self.spend(1 + (len(met.clauses) + len(met.listed) + len(met.unless)) // 64)
            # `{"kind": "a"}` and `{"kind": "b"}` have no value in common. Seeing that now keeps
            # a product of tagged unions small.
            for key in met.required:
                ours, theirs = a.terms(key), b.terms(key)
                newly = (ours and key not in a.required) or (theirs and key not in b.required)
                if ((ours and theirs) or newly) and not self._probe(met.terms(key)):
                    return None
        return met

    def _probe(self, terms: Terms) -> Union:
        """Expand a child early, but only a few levels deep, as the schema may be recursive."""
        if self._probing >= _MAX_PROBE:
            return EVERYTHING
        self._probing += 1
        union = self.expand(*terms)
        self._probing -= 1
        return union

    def _excluding(self, union: Union, *negations: Not) -> Union:
        """`union`, less what `negations` exclude. For objects, that is deferred to `settle`."""
        objects = [s for s in union if isinstance(s, LazyObject)]
        rest: Union = [s for s in union if not isinstance(s, LazyObject)]
        for negation in negations if rest else ():
            rest = self._subtract(rest, negation)
        return [*rest, *(replace(s, unless=s.unless + negations) for s in objects)]

    def _subtract(self, union: Union, negation: Not) -> Union:
        place = negation.place
        if not self._thorough:
            return [relaxing(branch, (place, _TOO_MANY)) for branch in union]
        for taken in self.expand(*negation.terms):
            self.spend(1 + len(union) // 8)
            rest = [way for kept in union for way in self._difference(kept, taken, place)]
            if len(rest) > max(_MAX_BRANCHES // 2, len(union)):
                return [relaxing(branch, (place, _TOO_MANY)) for branch in union]
            union = rest
        return union

    def _difference(self, kept: Branch, taken: Branch, place: Place) -> Union:
        if isinstance(kept, String) and isinstance(taken, String):
            self.spend(_SEARCH_COST)
        if self._intersection(kept, taken) is None:
            return [kept]
        # Taking away a relaxed branch would take valid values with it.
        ways = None if taken.origin.relaxed else difference(kept, taken, place)
        if ways is None:
            return [relaxing(kept, (place, _NO_COMPLEMENT))]
        if isinstance(taken, LazyObject):
            for negation in taken.unless:
                spared = [non_closing_branch(s, lists=False) for s in self.expand(*negation.terms)]
                for way in self._product([kept], spared):
                    assert isinstance(way, LazyObject)
                    ways += self.settle(way)
        self.spend(len(ways))
        return [
            with_origin(way, Origin(negations=(place,))) for way in ways if self._is_live(way, kept)
        ]

    def _is_live(self, way: Branch, before: Branch) -> bool:
        """False if `way` requires a key that its new clauses leave no value for."""
        if not isinstance(way, LazyObject) or not isinstance(before, LazyObject):
            return True
        changed = [key for added in way.clauses[len(before.clauses) :] for key in added.named]
        return all(self._probe(way.terms(key)) for key in changed if key in way.required)


def _are_distinct(branches: Union) -> bool:
    choices = [branch for branch in branches if isinstance(branch, Choices)]
    values = [value for branch in choices for value in branch.values]
    return len(choices) == len(branches) and len(distinct(values)) == len(values)


def _alternatives(schema: Schema, keyword: str, unions: Iterable[Union]) -> Union:
    """The values in any of `unions`, which come from `keyword`."""
    origin = Origin(unions=(Place.of(schema, keyword),))
    rest: list[Branch] = []
    # Generators write an enum as a `oneOf` of titled constants. Those become one branch again.
    values: dict[bool, list[Scalar]] = {}
    for branch in chain.from_iterable(unions):
        if isinstance(branch, Choices) and not branch.origin.relaxed:
            values.setdefault(branch.integer, []).extend(branch.values)
        else:
            rest.append(with_origin(branch, origin))
    return [*(Choices(distinct(v), integer, origin) for integer, v in values.items()), *rest]


def _unevaluated(branch: Branch, union: Union, schema: Schema) -> Branch:
    """Apply `unevaluatedProperties` or `unevaluatedItems` to one branch of `schema`'s `union`."""
    keyword = "unevaluatedProperties" if isinstance(branch, LazyObject) else "unevaluatedItems"
    if keyword not in schema or not isinstance(branch, Container):
        return branch
    # Each branch of an `anyOf` that a value passes evaluates a part of it.
    peers = [peer for peer in union if type(peer) is type(branch)]
    shared = len(peers) > 1 and any(place.keyword == "anyOf" for place in branch.origin.unions)
    peers = peers if shared else [branch]
    sources = list(dict.fromkeys(source for peer in peers for source in peer.origin.schemas))
    unknown = any(peer.origin.widened for peer in peers)
    unknown |= isinstance(branch, LazyArray) and any("contains" in s for s in sources)
    if shared or unknown:
        why = "depends on which other subschemas the value passes"
        branch = relaxing(branch, (Place.of(schema, keyword), why))
    if isinstance(branch, LazyObject):
        branch = replace(branch, opens=True)
    rest = "additionalProperties" if isinstance(branch, LazyObject) else "items"
    if unknown or any(rest in s or (keyword in s and s is not schema) for s in sources):
        return branch
    if isinstance(branch, LazyArray):
        width = max(len(source.get("prefixItems", ())) for source in sources)
        return branch.adding(Clause(dict.fromkeys(range(width), True), others=schema[keyword]))
    named = {key: True for source in sources for key in source.get("properties", ())}
    patterns = tuple((pattern(p), True) for s in sources for p in s.get("patternProperties", ()))
    return branch.adding(Clause(named, patterns, schema[keyword]))


def _typed(schema: Schema) -> list[Branch]:
    """One branch for each type that the schema allows, without the subschemas that it applies."""
    given = schema.get("type", TYPES)
    types = [given] if isinstance(given, str) else given
    spend(4 * len(types))
    origin = Origin((schema,))
    branches: list[Branch] = []
    if simple := (None,) * ("null" in types) + (True, False) * ("boolean" in types):
        branches.append(Choices(simple, origin=origin))
    if "number" in types or "integer" in types:
        branches.append(_number(schema, "number" not in types))
    for name, make in (("string", _string), ("array", _array), ("object", _object)):
        if name in types:
            branches.append(make(schema))
    return [branch for branch in branches if is_possible(branch)]


def _enumerated(schema: Schema, keyword: str) -> list[Branch]:
    """The branches for an `enum` or a `const`. The keys of an object in it come in any order."""

    def only(children: Iterable[tuple[Any, Any]]) -> tuple[Clause]:
        named = {step: Schema(schema.pointer, {"const": child}) for step, child in children}
        return (Clause(named, others=False),)

    values = schema["enum"] if keyword == "enum" else [schema["const"]]
    spend(sum(200 if isinstance(value, list | dict) else 2 for value in values))
    scalars = distinct(v for v in values if not isinstance(v, list | dict) and is_writable(v))
    branches: list[Branch] = [Choices(scalars)] if scalars else []
    for value in values:
        if isinstance(value, list):
            branches.append(LazyArray(only(enumerate(value)), len(value), len(value)))
        elif isinstance(value, dict):
            keys = tuple(value)
            branches.append(LazyObject(only(value.items()), required=keys, listed=keys, opens=True))
    return branches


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
    if "format" in schema and (defined := format_pattern(schema["format"])):
        languages.append(defined.language)
    if schema.get("format") in IRREGULAR:
        relaxed.append((Place.of(schema, "format"), "is not a regular language"))
    origin = Origin((schema,), relaxed=tuple(relaxed))
    return String(regular.both(*languages), *_count(schema, "Length"), origin)


def _clauses(named: dict[Any, Term], others: Term | None, patterns: Any = ()) -> tuple[Clause, ...]:
    return (Clause(named, patterns, others),) if named or patterns or others is not None else ()


def _array(schema: Schema) -> LazyArray:
    clauses = _clauses(dict(enumerate(schema.get("prefixItems", ()))), schema.get("items"))
    low, high = _count(schema, "Items")
    origin, least = Origin((schema,)), 0
    if "contains" in schema:
        origin = Origin((schema,), relaxed=origin.blame("is not counted", "maxContains"))
        least = int(schema.get("minContains", 1))
    wanted = ((non_closing(schema["contains"], lists=True), least),) if least else ()
    unique = schema.get("uniqueItems", False)
    return LazyArray(clauses, max(low, least), high, origin, unique, wanted)


def _object(schema: Schema) -> LazyObject:
    properties = schema.get("properties", {})
    patterns = tuple((pattern(p), term) for p, term in schema.get("patternProperties", {}).items())
    required = tuple(dict.fromkeys(schema.get("required", ())))
    return LazyObject(
        _clauses(properties, schema.get("additionalProperties"), patterns),
        *_count(schema, "Properties"),
        Origin((schema,)),
        required,
        names=(schema["propertyNames"],) if "propertyNames" in schema else (),
        listed=tuple(dict.fromkeys([*properties, *required])),
        closes=bool(properties),
        bare="properties" in schema,
        opens=any(name in schema for name in _ABOUT_OTHERS),
    )
