"""The normal form as a plain JSON Schema, for an engine on a server."""

from __future__ import annotations

import math
from typing import Any

from masking.schema.formats import format_pattern
from masking.schema.patterns import pattern
from masking.schema.regular import ANYTHING
from masking.schema.shapes import (
    Array,
    Choices,
    Node,
    Number,
    Object,
    Shape,
    String,
    reachable,
)

Json = dict[str, Any]


def plain_schema(root: Node) -> Json:
    """A schema with no keyword to merge, and with `additionalProperties` on every object.

    It takes every value that `root` takes. Negations, `contains` and key patterns are left out.
    """
    writer = _Writer(root)
    schema = writer.body(root)
    definitions = {name: writer.body(node) for node, name in writer.names.items()}
    return {**schema, "$defs": definitions} if definitions else schema


class _Writer:
    def __init__(self, root: Node) -> None:
        seen: set[Node] = set()
        self.names: dict[Node, str] = {}
        """Containers that are referred to twice, as the entry to a cycle is."""
        for node in reachable(root):
            for child in () if node.free else _children(node):
                if child in seen and not child.free and _children(child):
                    self.names.setdefault(child, f"d{len(self.names)}")
                seen.add(child)

    def schema(self, node: Node) -> Json:
        return {"$ref": f"#/$defs/{self.names[node]}"} if node in self.names else self.body(node)

    def body(self, node: Node) -> Json:
        return {} if node.free else _any_of([self.shape(shape) for shape in node.shapes])

    def shape(self, shape: Shape) -> Json:
        match shape:
            case Choices():
                return {"enum": list(shape.values)}
            case Number():
                return _number(shape)
            case String():
                return {"type": "string", **_content(shape), **_counts(shape, "Length")}
            case Array():
                prefix = {"prefixItems": [*map(self.schema, shape.prefix)]} if shape.prefix else {}
                rest = self.schema(shape.rest) if shape.high > len(shape.prefix) else False
                return {"type": "array", **prefix, "items": rest, **_counts(shape, "Items")}
            case Object():
                others = [self.schema(node) for _, node in shape.others]
                return {
                    "type": "object",
                    "properties": {key: self.schema(node) for key, node in shape.writable.items()},
                    "required": [key for key in shape.properties if key in shape.required],
                    "additionalProperties": bool(others) and ({} in others or _any_of(others)),
                    **_counts(shape, "Properties"),
                }


def _children(node: Node) -> list[Node]:
    return [
        c for shape in node.shapes if isinstance(shape, Array | Object) for c in shape.children()
    ]


def _any_of(schemas: list[Json]) -> Json:
    return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}


def _counts(shape: String | Array | Object, noun: str) -> Json:
    low = {f"min{noun}": shape.low} if shape.low else {}
    return low if shape.high == math.inf else {**low, f"max{noun}": int(shape.high)}


def _number(shape: Number) -> Json:
    schema: Json = {"type": "integer" if shape.integer else "number"}
    if shape.integer and shape.step:
        first, last = shape.multiples(shape.step)
        bounds = [("minimum", first * int(shape.step)), ("maximum", last * int(shape.step))]
    else:
        bounds = [
            ("exclusiveMinimum" if shape.low[1] else "minimum", shape.low[0]),
            ("exclusiveMaximum" if shape.high[1] else "maximum", shape.high[0]),
        ]
    schema |= {keyword: value for keyword, value in bounds if abs(value) != math.inf}
    if shape.step and not (shape.integer and shape.step == 1):
        schema["multipleOf"] = int(shape.step) if shape.step % 1 == 0 else float(shape.step)
    return schema


def _content(shape: String) -> Json:
    """The first pattern or format that needs no lookahead, which other engines refuse."""
    for schema in shape.origin.schemas if shape.content is not ANYTHING else ():
        if (
            "pattern" in schema
            and (given := pattern(schema["pattern"])).exact
            and given.language.plain
        ):
            return {"pattern": given.source}
        if format_pattern(schema.get("format", "")):
            return {"format": schema["format"]}
    return {}
