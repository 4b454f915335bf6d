"""From a tool's schema to its normal form: merged, closed, and pruned of what has no value."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeAlias

from masking.schema import regular
from masking.schema.branches import (
    Branch,
    Clause,
    LazyArray,
    LazyObject,
    Terms,
    Union,
    conjunction,
    non_closing,
    relaxing,
)
from masking.schema.budget import Budget, spend
from masking.schema.document import (
    MAX_DEPTH,
    BadSchema,
    Schema,
    Subschema,
    explodes,
    too_costly,
    too_deep,
)
from masking.schema.expansion import Expander, is_writable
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

_STEPS = 30_000
# In the steps of a `Budget`. The largest real schemas that we know take 1,140,000 and 1,310,000.
_THOROUGH_WORK, _WORK = 1_200_000, 1_500_000
_FEW_NAMES, _MAX_REGIONS = 64, 24
_MAX_SMALLEST = 1_000_000

_Region: TypeAlias = tuple[Regular, Terms]
"""A language of undeclared keys, and the subschemas that their values must meet."""
_Sizes: TypeAlias = dict[Node, float]
"""About how many characters each node's smallest value has, which is infinite if it has none."""


class Normal(NamedTuple):
    """The normal form of a tool's arguments, and the keywords that it doesn't enforce."""

    root: Node
    """Objects only, and at least one."""
    relaxed: list[Relaxed]
    possible: bool
    """Whether any arguments are valid. If none are, `root` leaves out what can't be written."""


def normalise(schema: Subschema, narrow: Mapping[str, Subschema], *, extra_keys: bool) -> Normal:
    """The normal form of `schema`, where each argument in `narrow` also meets that schema."""
    narrowed = non_closing(Schema("", {"properties": narrow}), lists=False) if narrow else True
    terms = conjunction([schema, narrowed])
    try:
        with Budget(_WORK, too_costly):
            with suppress(BadSchema), Budget(_THOROUGH_WORK, too_costly):
                return _Builder(Expander(_STEPS, thorough=True), extra_keys).build(terms)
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
        """The depth of the node that is being built. Nodes are built breadth-first."""

    def build(self, terms: Terms) -> Normal:
        root = Node()
        for branch in self.branches(terms):
            if isinstance(branch, LazyObject):
                root.shapes += self.shapes(branch, top=True)
        for each, depth in self.pending:
            self.depth = depth
            shapes = [s for branch in self.branches(each) for s in self.shapes(branch)]
            self.nodes[each].shapes = _without_covered_strings(shapes)
        declared = {node: node.shapes for node in (root, *self.nodes.values())}
        _prune(list(declared))
        # An empty node is reported only if one subschema makes it so. Combining two often does.
        written = [root, *(node for terms, node in self.nodes.items() if len(terms) == 1)]
        relaxed = [r for node in written if not node.shapes for r in _unwritable(declared[node])]
        possible = bool(root.shapes)
        if not possible:
            root.shapes = [_salvaged(declared[root])]
            relaxed = relaxed or [(_culprit(terms), "allows no object, so no call is valid")]
        relaxed += [r for node in reachable(root) for s in node.shapes for r in s.origin.relaxed]
        return Normal(root, relaxed, possible)

    def branches(self, terms: Terms) -> Union:
        union = self.expander.expand(*terms)
        return union if self.extra_keys else self.expander.sharing_keys(union)

    def node(self, terms: Terms) -> Node:
        if terms not in self.nodes:
            spend(10)
            self.nodes[terms] = Node(free=not terms)
            self.pending.append((terms, self.depth + 1))
            if self.depth > MAX_DEPTH:
                raise too_deep()
        return self.nodes[terms]

    def shapes(self, branch: Branch, top: bool = False) -> list[Shape]:
        if isinstance(branch, LazyArray):
            return [self.array(branch)]
        if not isinstance(branch, LazyObject):
            return [branch]
        closes = (branch.closes or (top and branch.bare)) and not branch.opens
        # A `minProperties` above the number of listed keys implies other keys, so it stays open.
        if closes and not self.extra_keys and branch.low <= len(branch.listed):
            branch = branch.adding(Clause(dict.fromkeys(branch.listed, True), others=False))
        settled = self.expander.settle(branch) if branch.unless else [branch]
        return [self.object(each) for each in settled if isinstance(each, LazyObject)]

    def array(self, branch: LazyArray) -> Array:
        width = int(min(branch.width, branch.high))
        prefix = tuple(self.node(branch.terms(i)) for i in range(width))
        rest = branch.terms(width)
        wanted = None
        if branch.wanted and not width:
            term, count = branch.wanted[0]
            wanted = self.node(conjunction([*rest, term])), count
        if len(branch.wanted) > bool(wanted):
            why = "is enforced only once in an array, and not in a tuple"
            branch = relaxing(branch, *branch.origin.blame(why, "contains", "minContains"))
        unique = branch.unique and branch.high > 1
        return Array(
            prefix, self.node(rest), branch.low, branch.high, unique, wanted, branch.origin
        )

    def object(self, branch: LazyObject) -> Object:
        names, relaxed = self.names(branch.names)
        found, exact = _regions(names, branch.clauses)
        if not exact:
            why = "has patterns that the mask can't keep apart"
            keywords = ("patternProperties", "additionalProperties", "unevaluatedProperties")
            relaxed += branch.origin.blame(why, *keywords)
        keys, others = branch.keys(), []
        for language, terms in found:
            # The names of a pattern such as `^[xy]$` are declared, so that no comma is allowed
            # once all of them are written.
            if (few := regular.words(language, _FEW_NAMES)) is not None:
                keys += few
            else:
                others.append((language, self.node(terms)))
        self.expander.spend(len(keys) * len(branch.clauses) // 8)
        properties = {
            key: self.node(
                branch.terms(key) if is_writable(key) and regular.contains(names, key) else (False,)
            )
            for key in keys
        }
        origin = branch.origin.joined(Origin(relaxed=relaxed))
        required = frozenset(branch.required)
        return Object(properties, required, tuple(others), branch.low, branch.high, origin)

    def names(self, terms: Terms) -> tuple[Regular, tuple[Relaxed, ...]]:
        """The language of `propertyNames`, and what is relaxed in it."""
        if not terms:
            return ANYTHING, ()
        languages: list[Regular] = []
        relaxed: tuple[Relaxed, ...] = ()
        for branch in self.expander.expand(*terms):
            if isinstance(branch, String):
                languages.append(branch.language)
            elif isinstance(branch, Choices):
                languages += [regular.word(v) for v in branch.values if isinstance(v, str)]
            else:
                continue
            relaxed += branch.origin.relaxed
        return regular.either(*languages), relaxed


def _without_covered_strings(shapes: list[Shape]) -> list[Shape]:
    """Beside a shape for any string, other strings add nothing and only slow the mask down."""
    free = [s for s in shapes if isinstance(s, String) and s.language is ANYTHING]
    kept: list[Shape] = [*free[:1]]
    for shape in shapes if free else ():
        if isinstance(shape, Choices):
            values = tuple(value for value in shape.values if not isinstance(value, str))
            kept += [replace(shape, values=values)] if values else []
        elif not isinstance(shape, String):
            kept.append(shape)
    return kept or shapes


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
    """For an unsatisfiable schema, an object that the model can finish. It is then rejected."""
    first = next((shape for shape in shapes if isinstance(shape, Object)), None)
    if first is None:
        return Object({}, frozenset(), (), 0, math.inf, Origin())
    required = first.required.intersection(first.writable)
    others = tuple((names, node) for names, node in first.others if node.shapes)
    return replace(first, required=required, others=others, low=0, high=math.inf)


def _regions(names: Regular, clauses: tuple[Clause, ...]) -> tuple[list[_Region], bool]:
    """Partition `names` by the subschemas for their values, and say whether that is exact."""
    found: list[_Region] = [(names, ())]
    exact = True
    for clause in clauses:
        parts = _partition(clause)
        if parts is None or len(found) * len(parts) > _MAX_REGIONS:
            exact = False
            if len(found) > 1 and clause.patterns:
                continue
            parts = _overlapping(clause)
        crossed = [(regular.both(a, b), conjunction(s + t)) for a, s in found for b, t in parts]
        found = [(a, t) for a, t in crossed if t != (False,) and not regular.is_empty(a)]
    return found, exact


def _rest(clause: Clause) -> Terms:
    return () if clause.others is None else (clause.others,)


def _partition(clause: Clause) -> list[_Region] | None:
    """Split all names by which of the clause's patterns they match."""
    matched: list[_Region] = []
    unmatched = ANYTHING
    for pattern, term in clause.patterns:
        if not pattern.exact or len(matched) > _MAX_REGIONS:
            return None
        inside, outside = pattern.language, regular.other_than(pattern.language)
        split: list[_Region] = []
        fresh = inside
        for names, terms in matched:
            if regular.is_empty(shared := regular.both(names, inside)):
                split.append((names, terms))
            else:
                split += [(shared, (*terms, term)), (regular.both(names, outside), terms)]
                fresh = regular.both(unmatched, inside)
        matched = [part for part in [*split, (fresh, (term,))] if not regular.is_empty(part[0])]
        unmatched = regular.both(unmatched, outside)
    return [*matched, (unmatched, _rest(clause))]


def _overlapping(clause: Clause) -> list[_Region]:
    """Let a key take the schema of any one pattern that it may match."""
    outside = [regular.other_than(p.language) for p, _ in clause.patterns if p.exact]
    inside: list[_Region] = [(pattern.language, (term,)) for pattern, term in clause.patterns]
    return [*inside, (regular.both(*outside), _rest(clause))]


def _prune(nodes: list[Node]) -> None:
    """Drop the shapes that no finite value has, which would be dead ends. The root is first."""
    sizes: _Sizes = dict.fromkeys(nodes, math.inf)
    parents: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for child in node.children():
            parents[child].append(node)
    stale = dict.fromkeys(reversed(nodes))
    while stale:
        batch, stale = stale, {}
        for node in batch:
            spend(1 + len(parents[node]) // 8)
            stale.pop(node, None)
            size = min((_smallest(shape, sizes) for shape in node.shapes), default=math.inf)
            if size < sizes[node]:
                sizes[node] = size
                stale |= dict.fromkeys(parents[node])
    if sizes[nodes[0]] == _MAX_SMALLEST:
        raise BadSchema(
            "", "its expansion explodes: even its smallest value is over 1 MB. Require less."
        )
    kept = [
        [_trimmed(shape, sizes) for shape in node.shapes if _smallest(shape, sizes) < math.inf]
        for node in nodes
    ]
    for node, shapes in zip(nodes, kept, strict=True):
        node.shapes = shapes


def _smallest(shape: Shape, sizes: _Sizes) -> float:
    parts: list[float] = []
    match shape:
        case String():
            parts = [min(shape.low, _MAX_SMALLEST)]
        case Array():
            if shape.low > _longest(shape, sizes):
                return math.inf
            parts = [sizes[node] for node in shape.prefix[: shape.low]]
            if shape.low > len(shape.prefix):
                parts.append(sizes[shape.rest] * min(shape.low - len(shape.prefix), _MAX_SMALLEST))
            if shape.wanted:
                parts.append(sizes[shape.wanted[0]])
        case Object():
            parts = [sizes[shape.properties[key]] for key in shape.required]
            closed = shape.low and all(sizes[node] == math.inf for _, node in shape.others)
            if closed and shape.low > sum(sizes[n] < math.inf for n in shape.properties.values()):
                return math.inf
    size = 1 + sum(parts)
    return size if size == math.inf else min(size, _MAX_SMALLEST)


def _longest(shape: Array, sizes: _Sizes) -> float:
    for i, node in enumerate((*shape.prefix, shape.rest)):
        if sizes[node] == math.inf:
            return min(i, shape.high)
    if shape.unique and not shape.prefix and (values := shape.rest.scalars()):
        return min(len(values), shape.high)
    return shape.high


def _trimmed(shape: Shape, sizes: _Sizes) -> Shape:
    if isinstance(shape, Array):
        high = _longest(shape, sizes)
        prefix = shape.prefix[: int(min(high, len(shape.prefix)))]
        return replace(shape, prefix=prefix, high=high, unique=shape.unique and high > 1)
    if isinstance(shape, Object) and shape.others:
        return replace(shape, others=tuple(o for o in shape.others if sizes[o[1]] < math.inf))
    return shape
