"""From a tool's schema to its normal form: merged, closed, and pruned of what has no value."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from masking.schema import regular
from masking.schema.direct import is_writable
from masking.schema.document import Schema, Subschema
from masking.schema.expansion import Expander
from masking.schema.keynames import regions
from masking.schema.limits import MAX_DEPTH, BadSchema, explodes, too_deep
from masking.schema.pruning import prune
from masking.schema.regular import ANYTHING, Regular
from masking.schema.shapes import (
    Array,
    Choices,
    Node,
    Object,
    Origin,
    Place,
    Relaxed,
    Shape,
    String,
    reachable,
)
from masking.schema.sketches import (
    ArraySketch,
    Keys,
    ObjectSketch,
    Sketch,
    Terms,
    aside,
    conjunction,
    relaxing,
)

_STEPS = 30_000
_FEW_NAMES = 64


class Normal(NamedTuple):
    """The arguments of one tool."""

    root: Node
    """Objects only, and at least one."""
    relaxed: list[Relaxed]
    possible: bool
    """Whether any arguments are valid. If none are, `root` leaves out what can't be written."""


def normalise(schema: Subschema, narrow: Mapping[str, Subschema], *, extra_keys: bool) -> Normal:
    """The normal form of `schema`, where each argument in `narrow` also meets that schema."""
    terms = conjunction([schema, aside(Schema("", {"properties": narrow}), lists=False)])
    terms = terms if narrow else conjunction([schema])
    try:
        try:
            return _Builder(Expander(_STEPS, thorough=True), extra_keys).build(terms)
        except BadSchema:
            return _Builder(Expander(2 * _STEPS, thorough=False), extra_keys).build(terms)
    except (RecursionError, TimeoutError):
        raise explodes() from None


@cache
def any_object() -> Node:
    """The normal form of a schema that takes any arguments."""
    return normalise(True, {}, extra_keys=True).root


class _Builder:
    def __init__(self, expander: Expander, extra_keys: bool) -> None:
        self.expander, self.extra_keys = expander, extra_keys
        self.nodes: dict[Terms, Node] = {}
        self.pending: list[tuple[Terms, int]] = []
        self.depth = 0
        """Of the node that is being built. Nodes are built level by level."""

    def build(self, terms: Terms) -> Normal:
        root = Node()
        for sketch in self.expander.expand(*terms):
            if isinstance(sketch, ObjectSketch):
                root.shapes += self.shapes(sketch, top=True)
        for each, depth in self.pending:
            self.depth = depth
            sketches = self.expander.expand(*each)
            self.nodes[each].shapes = _tidy([s for sketch in sketches for s in self.shapes(sketch)])
        declared = {node: node.shapes for node in (root, *self.nodes.values())}
        prune(list(declared))
        # Where subschemas are combined, a branch without a value is nobody's mistake.
        written = [root, *(node for terms, node in self.nodes.items() if len(terms) == 1)]
        relaxed = [r for node in written if not node.shapes for r in _unwritable(declared[node])]
        possible = bool(root.shapes)
        if not possible:
            root.shapes = [_salvaged(declared[root])]
            relaxed = relaxed or [(_culprit(terms), "allows no object, so no call is valid")]
        relaxed += [r for node in reachable(root) for s in node.shapes for r in s.origin.relaxed]
        return Normal(root, relaxed, possible)

    def node(self, terms: Terms) -> Node:
        if terms not in self.nodes:
            self.nodes[terms] = Node(free=not terms)
            self.pending.append((terms, self.depth + 1))
            if self.depth > MAX_DEPTH:
                raise too_deep()
        return self.nodes[terms]

    def shapes(self, sketch: Sketch, top: bool = False) -> list[Shape]:
        if isinstance(sketch, ArraySketch):
            return [self.array(sketch)]
        if not isinstance(sketch, ObjectSketch):
            return [sketch]
        closes = (sketch.closes or (top and sketch.bare)) and not sketch.opens
        # A `minProperties` above the number of listed keys speaks of others, too.
        if closes and not self.extra_keys and sketch.low <= len(sketch.listed):
            closure = Keys(dict.fromkeys(sketch.listed, True), others=False)
            sketch = replace(sketch, clauses=(*sketch.clauses, closure))
        settled = self.expander.settle(sketch) if sketch.unless else [sketch]
        return [self.object(each) for each in settled if isinstance(each, ObjectSketch)]

    def array(self, sketch: ArraySketch) -> Array:
        width = int(min(sketch.width, sketch.high))
        prefix = tuple(self.node(sketch.terms(i)) for i in range(width))
        rest = sketch.terms(width)
        wanted = None
        if sketch.wanted and not width:
            term, count = sketch.wanted[0]
            wanted = self.node(conjunction([*rest, term])), count
        if len(sketch.wanted) > bool(wanted):
            why = "is enforced only once in an array, and not in a tuple"
            sketch = relaxing(sketch, *sketch.origin.blame(why, "contains", "minContains"))
        unique = sketch.unique and sketch.high > 1
        return Array(
            prefix, self.node(rest), sketch.low, sketch.high, unique, wanted, sketch.origin
        )

    def object(self, sketch: ObjectSketch) -> Object:
        names, relaxed = self.names(sketch.names)
        found, exact = regions(names, sketch.clauses)
        if not exact:
            why = "has patterns that the mask can't keep apart"
            keywords = ("patternProperties", "additionalProperties", "unevaluatedProperties")
            relaxed += sketch.origin.blame(why, *keywords)
        keys, others = sketch.keys(), []
        for language, terms in found:
            # Names that could all be used up are declared, so that the mask knows when they are.
            if (few := regular.words(language, _FEW_NAMES)) is not None:
                keys += few
            else:
                others.append((language, self.node(terms)))
        self.expander.spend(len(keys) * len(sketch.clauses) // 8)
        properties = {
            key: self.node(
                sketch.terms(key) if is_writable(key) and regular.contains(names, key) else (False,)
            )
            for key in keys
        }
        origin = sketch.origin.joined(Origin(relaxed=relaxed))
        required = frozenset(sketch.required)
        return Object(properties, required, tuple(others), sketch.low, sketch.high, origin)

    def names(self, terms: Terms) -> tuple[Regular, tuple[Relaxed, ...]]:
        """The language of `propertyNames`, and what is relaxed in it."""
        if not terms:
            return ANYTHING, ()
        languages: list[Regular] = []
        relaxed: tuple[Relaxed, ...] = ()
        for sketch in self.expander.expand(*terms):
            if isinstance(sketch, String):
                languages.append(sketch.language)
            elif isinstance(sketch, Choices):
                languages += [regular.word(v) for v in sketch.values if isinstance(v, str)]
            else:
                continue
            relaxed += sketch.origin.relaxed
        return regular.either(*languages), relaxed


def _tidy(shapes: list[Shape]) -> list[Shape]:
    """Drop the strings that a branch for any string takes anyway, which keeps masks in it fast."""
    for free in shapes if len(shapes) > 1 else ():
        if isinstance(free, String) and free.language is ANYTHING:
            rest = [
                replace(s, values=tuple(v for v in s.values if not isinstance(v, str)))
                if isinstance(s, Choices)
                else s
                for s in shapes
                if not isinstance(s, String)
            ]
            return [free, *(s for s in rest if not isinstance(s, Choices) or s.values)]
    return shapes


def _unwritable(shapes: list[Shape]) -> list[Relaxed]:
    """The required keys that leave objects without a value."""
    return [
        (Place.of(schema, "required"), f"names {key!r}, which can never be written")
        for shape in shapes
        if isinstance(shape, Object)
        for schema in shape.origin.schemas
        for key in schema.get("required", ())
        if not shape.properties[key].shapes
    ]


def _culprit(terms: Terms) -> Place:
    """The keyword to report when the root has no object to begin with."""
    root = terms[0]
    if not isinstance(root, Schema):
        return Place("", "false")
    suspects = ("allOf", "oneOf", "anyOf", "not", "enum", "const", "maxProperties")
    return Place.of(root, next((name for name in suspects if name in root), "type"))


def _salvaged(shapes: list[Shape]) -> Object:
    """Arguments that can at least be finished, so that the call is rejected with its reason."""
    first = next((shape for shape in shapes if isinstance(shape, Object)), None)
    if first is None:
        return Object({}, frozenset(), (), 0, math.inf, Origin())
    required = first.required.intersection(first.writable)
    others = tuple((names, node) for names, node in first.others if node.shapes)
    return replace(first, required=required, others=others, low=0, high=math.inf)
