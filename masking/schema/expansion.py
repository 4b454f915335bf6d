"""Expanding a conjunction of subschemas into a union of sketches.

Whatever can't be expanded exactly is relaxed: the union gets more values, never fewer, and the
sketches say which keyword that concerns.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from masking.schema import direct, unevaluated
from masking.schema.document import Schema
from masking.schema.hull import hulls
from masking.schema.limits import explodes
from masking.schema.negation import minus
from masking.schema.shapes import Choices, Origin, Place, Scalar, String, identity
from masking.schema.sketches import (
    EVERYTHING,
    Aside,
    Not,
    ObjectSketch,
    Sketch,
    Term,
    Terms,
    aside,
    meet,
    noted,
    relaxing,
    set_aside,
)

_MAX_BRANCHES = 64
_MAX_PROBE = 3
_SEARCH_COST = 100  # Of finding whether two languages share a string, in steps.
_TOO_MANY = f"makes more than {_MAX_BRANCHES} combinations with the keywords around it"
_NO_COMPLEMENT = "excludes values that the mask can't tell apart"

Union = Sequence[Sketch]


class Expander:
    """The expansions of one document's subschemas, each made once.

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
        self._budget -= steps
        if self._budget < 0:
            raise explodes()

    def expand(self, *terms: Term) -> Union:
        """The values that meet all of `terms`."""
        if terms not in self._known:
            self.spend(1)
            self._known[terms] = self._term(terms[0]) if len(terms) == 1 else self._all(terms)
        return self._known[terms]

    def settle(self, sketch: ObjectSketch) -> Union:
        """Apply the negations that an object has put off."""
        union: Union = [replace(sketch, unless=())]
        for negation in sketch.unless:
            union = self._subtract(union, negation)
        return union

    def _all(self, terms: Terms) -> Union:
        union = self.expand(terms[0])
        for term in terms[1:]:
            union = self._product(union, self.expand(term))
        return union

    def _term(self, term: Term) -> Union:
        if isinstance(term, Aside):
            return [set_aside(sketch, term.lists) for sketch in self.expand(term.term)]
        if isinstance(term, Not):
            return self._excluding(EVERYTHING, term)
        assert isinstance(term, Schema)
        union: Union = direct.typed(term)
        for other in self._applied(term):
            union = self._product(union, other)
        if "not" in term:
            union = self._excluding(union, Not((term["not"],), Place.of(term, "not")))
        if "unevaluatedProperties" in term or "unevaluatedItems" in term:
            union = [unevaluated.apply(sketch, union, term) for sketch in union]
        return union

    def _applied(self, schema: Schema) -> Iterator[Union]:
        """The unions that a value must also be in."""
        for keyword in ("enum", "const"):
            if keyword in schema:
                yield _branches(schema, keyword, [direct.enumerated(schema, keyword)])
        yield from map(self.expand, schema.get("allOf", ()))
        if "anyOf" in schema:
            yield _branches(schema, "anyOf", map(self.expand, schema["anyOf"]))
        if "oneOf" in schema:
            yield _branches(schema, "oneOf", self._exclusive(schema))
        if "if" in schema:
            yield _branches(schema, "if", self._conditional(schema))
        for keyword in ("dependentRequired", "dependentSchemas"):
            for key, needs in schema.get(keyword, {}).items():
                absent = Schema(schema.pointer, {"properties": {key: False}})
                present = Schema(schema.pointer, {"type": "object", "required": [key]})
                if isinstance(needs, list):
                    needs = Schema(schema.pointer, {"required": needs})
                without = self.expand(Aside(absent, lists=False))
                holding = self.expand(Aside(present, lists=True), aside(needs, lists=True))
                yield _branches(schema, keyword, [without, holding])

    def _exclusive(self, schema: Schema) -> Iterator[Union]:
        terms, place = schema["oneOf"], Place.of(schema, "oneOf")
        unions = [self.expand(term) for term in terms]
        if self._is_tagged(unions):  # Then a long list needs no comparing in pairs.
            yield from unions
            return
        negations = [Not((term,), place) for term in terms]
        for i, union in enumerate(unions):
            # One negation that is relaxed says as much as all of them.
            others = negations[:i] + negations[i + 1 :] if self._thorough else negations[1:2]
            yield self._excluding(union, *others)

    def _is_tagged(self, unions: list[Union]) -> bool:
        """Whether the branches are distinct constants, or objects with those under one key."""
        sketches = list(chain.from_iterable(unions))
        objects = [sketch for sketch in sketches if isinstance(sketch, ObjectSketch)]
        if not objects or len(objects) < len(sketches):
            return _are_distinct(sketches)
        tags = (key for key in objects[0].required if all(key in s.required for s in objects))
        return any(
            _are_distinct([tag for sketch in objects for tag in self._probe(sketch.terms(key))])
            for key in tags
        )

    def _conditional(self, schema: Schema) -> list[Union]:
        test, then, otherwise = (
            aside(schema.get(keyword, True), lists=True) for keyword in ("if", "then", "else")
        )
        tested = [key for s in self.expand(test) if isinstance(s, ObjectSketch) for key in s.listed]
        failing = self._product(self.expand(otherwise), _anything(listed=tuple(tested)))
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
                if met := self._meet(a, b) if choosing else meet(a, b):
                    product.append(met)
            if len(product) > limit:
                return self._product(these, hulls(those, _TOO_MANY))
        return product

    def _meet(self, a: Sketch, b: Sketch) -> Sketch | None:
        met = meet(a, b)
        if isinstance(a, ObjectSketch) and isinstance(b, ObjectSketch) and met:
            assert isinstance(met, ObjectSketch)
            self.spend(1 + (len(met.clauses) + len(met.listed) + len(met.unless)) // 64)
            # A tag that two branches disagree on rules out their combination early.
            for key in met.required:
                ours, theirs = a.terms(key), b.terms(key)
                newly = (ours and key not in a.required) or (theirs and key not in b.required)
                if ((ours and theirs) or newly) and not self._probe(met.terms(key)):
                    return None
        return met

    def _probe(self, terms: Terms) -> Union:
        """Look at a child ahead of its turn, but only so deep, as it may be its own parent."""
        if self._probing >= _MAX_PROBE:
            return EVERYTHING
        self._probing += 1
        union = self.expand(*terms)
        self._probing -= 1
        return union

    def _excluding(self, union: Union, *negations: Not) -> Union:
        objects = [s for s in union if isinstance(s, ObjectSketch)]
        rest: Union = [s for s in union if not isinstance(s, ObjectSketch)]
        for negation in negations if rest else ():
            rest = self._subtract(rest, negation)
        return [*rest, *(replace(s, unless=s.unless + negations) for s in objects)]

    def _subtract(self, union: Union, negation: Not) -> Union:
        place = negation.place
        if not self._thorough:
            return [relaxing(sketch, (place, _TOO_MANY)) for sketch in union]
        for taken in self.expand(*negation.terms):
            self.spend(1 + len(union) // 8)
            rest = [way for kept in union for way in self._minus(kept, taken, place)]
            if len(rest) > max(_MAX_BRANCHES // 2, len(union)):
                return [relaxing(sketch, (place, _TOO_MANY)) for sketch in union]
            union = rest
        return union

    def _minus(self, kept: Sketch, taken: Sketch, place: Place) -> Union:
        if isinstance(kept, String) and isinstance(taken, String):
            self.spend(_SEARCH_COST)
        if self._meet(kept, taken) is None:
            return [kept]
        # Taking away a relaxed sketch would take valid values with it.
        ways = None if taken.origin.relaxed else minus(kept, taken, place)
        if ways is None:
            return [relaxing(kept, (place, _NO_COMPLEMENT))]
        if isinstance(taken, ObjectSketch):
            for negation in taken.unless:
                spared = [set_aside(s, lists=False) for s in self.expand(*negation.terms)]
                for way in self._product([kept], spared):
                    assert isinstance(way, ObjectSketch)
                    ways += self.settle(way)
        self.spend(len(ways))
        return [noted(way, Origin(negations=(place,))) for way in ways if self._is_live(way, kept)]

    def _is_live(self, way: Sketch, before: Sketch) -> bool:
        if not isinstance(way, ObjectSketch) or not isinstance(before, ObjectSketch):
            return True
        changed = [key for keys in way.clauses[len(before.clauses) :] for key in keys.properties]
        return all(self._probe(way.terms(key)) for key in changed if key in way.required)


def _are_distinct(sketches: Union) -> bool:
    choices = [sketch for sketch in sketches if isinstance(sketch, Choices)]
    values = [identity(value) for sketch in choices for value in sketch.values]
    return len(choices) == len(sketches) and len(set(values)) == len(values)


def _anything(listed: tuple[str, ...]) -> Union:
    return [*EVERYTHING[:-1], ObjectSketch(listed=tuple(dict.fromkeys(listed)))]


def _branches(schema: Schema, keyword: str, unions: Iterable[Union]) -> Union:
    origin = Origin(unions=(Place.of(schema, keyword),))
    rest: list[Sketch] = []
    # Hundreds of titled constants are one enum.
    values: dict[bool, dict[object, Scalar]] = {}
    for sketch in chain.from_iterable(unions):
        if isinstance(sketch, Choices) and not sketch.origin.relaxed:
            values.setdefault(sketch.integer, {}).update({identity(v): v for v in sketch.values})
        else:
            rest.append(noted(sketch, origin))
    return [*(Choices(tuple(v.values()), integer, origin) for integer, v in values.items()), *rest]
