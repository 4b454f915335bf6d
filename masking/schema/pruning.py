"""Removing the shapes that no finite value has, so that a grammar has no dead end."""

import math
from dataclasses import replace

from masking.schema.limits import BadSchema
from masking.schema.shapes import (
    Array,
    Node,
    Object,
    Shape,
    String,
)

_MAX_SMALLEST = 1_000_000

_Sizes = dict[Node, float]
"""About how many characters each node's smallest value has, which is infinite if it has none."""


def prune(nodes: list[Node]) -> None:
    """Keep only the shapes that can be finished. The first node is the root."""
    sizes: _Sizes = dict.fromkeys(nodes, math.inf)
    parents: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for child in node.children():
            parents[child].append(node)
    stale = dict.fromkeys(reversed(nodes))
    while stale:
        batch, stale = stale, {}
        for node in batch:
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
