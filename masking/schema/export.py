"""The normal form as a plain JSON Schema, for xgrammar on a server.

Nothing in it needs merging, and every object has `additionalProperties`. Negations, `contains` and
key patterns are left out, as is any pattern or bound over which xgrammar would refuse a whole tag.

xgrammar is slow to count, so only strings that look like names keep their length limits. Whatever
is left out is validated afterwards.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from masking.schema import regular
from masking.schema.formats import format_pattern
from masking.schema.patterns import pattern
from masking.schema.regular import ANYTHING, NOTHING, Ranges, Regular
from masking.schema.shapes import Array, Choices, Node, Number, Object, Shape, String, reachable

Json = dict[str, Any]

_INT64 = 2**63
_LONGEST_NAME = 256
_MOST_COPIES = 100
_MOST_REPEATS = 128  # xgrammar 0.2.8 fails on more.


def plain_schema(
    root: Node, *, sort_key: Callable[[str], str] | None = None, inline: bool = False
) -> Json:
    """The schema of the values of `root`.

    Args:
        sort_key: sorts each object's properties.
        inline: write no `$ref`. A cycle, or one copy too many, then allows any value.
    """
    uses = Counter(child for node in reachable(root) if not node.free for child in node.children())
    # A container that is used twice, as the entry to a cycle is, goes into `$defs`.
    shared = [node for node in uses if uses[node] > 1 and node.children() and not node.free]
    names = {node: f"d{i}" for i, node in enumerate(shared)}
    copies = count()

    def refer(node: Node, path: tuple[Node, ...]) -> Json:
        if node not in names:
            return define(node, path)
        if not inline:
            return {"$ref": f"#/$defs/{names[node]}"}
        return {} if node in path or next(copies) >= _MOST_COPIES else define(node, (*path, node))

    def define(node: Node, path: tuple[Node, ...] = ()) -> Json:
        child = partial(refer, path=path)
        return {} if node.free else _any_of([write(shape, child) for shape in node.shapes])

    def write(shape: Shape, refer: Callable[[Node], Json]) -> Json:
        match shape:
            case Choices():
                return {"enum": list(shape.values)}
            case Number():
                return _number(shape)
            case String():
                return {"type": "string", **_string(shape)}
            case Array():
                prefix = {"prefixItems": [*map(refer, shape.prefix)]} if shape.prefix else {}
                rest = refer(shape.rest) if shape.high > len(shape.prefix) else False
                return {"type": "array", **prefix, "items": rest, **_counts(shape, "Items")}
            case Object():
                keys = sorted(shape.writable, key=sort_key) if sort_key else shape.writable
                properties = {key: refer(shape.properties[key]) for key in keys}
                others = [refer(node) for _, node in shape.others]
                return {
                    "type": "object",
                    "properties": properties,
                    "required": [key for key in shape.properties if key in shape.required],
                    "additionalProperties": bool(others) and ({} in others or _any_of(others)),
                    **_counts(shape, "Properties"),
                }

    definitions = {} if inline else {name: define(node) for node, name in names.items()}
    return {**define(root), "$defs": definitions} if definitions else define(root)


def branches(schema: Json, definitions: Json) -> list[Json]:
    """A plain schema as alternatives that each have a `type` or an `enum`."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if not schema:
        kinds = ("string", "number", "array", "object")
        return [*({"type": kind} for kind in kinds), {"enum": [True, False, None]}]
    options: list[Json] = schema.get("anyOf", [])
    return [leaf for option in options for leaf in branches(option, definitions)] or [schema]


def without_limits(schema: Any) -> Any:
    """A plain schema with only its structure and its enums, so that it bends no number or text."""
    if isinstance(schema, list):
        return [*map(without_limits, schema)]
    if not isinstance(schema, dict):
        return schema
    kept = {key: schema[key] for key in ("$ref", "enum", "required", "type") if key in schema}
    for key in schema.keys() & {"anyOf", "items", "prefixItems", "additionalProperties"}:
        kept[key] = without_limits(schema[key])
    for key in schema.keys() & {"properties", "$defs"}:
        kept[key] = {name: without_limits(each) for name, each in schema[key].items()}
    return dict(sorted(kept.items())) | (
        {"type": "number"} if kept.get("type") == "integer" else {}
    )


def pattern_without(schema: Json, banned: str) -> str | None:
    """A plain schema's pattern, if it has one that can do without the `banned` characters."""
    if "pattern" not in schema:
        return None
    others = regular.outside(regular.merged((ord(c), ord(c)) for c in banned))
    language = _within(pattern(schema["pattern"]).language, others)
    return None if language is NOTHING else expression(language) or None


def expression(language: Regular) -> str:
    """A plain language as a regular expression that xgrammar reads."""
    return regular.source(language, _escape)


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
    schema |= {keyword: value for keyword, value in bounds if abs(value) < _INT64}
    if shape.step and shape.stepped:
        schema["multipleOf"] = int(shape.step) if shape.step % 1 == 0 else float(shape.step)
    return schema


def _string(shape: String) -> Json:
    """The first format, or the first pattern that has an anchor and needs no lookahead."""
    lengths = _counts(shape, "Length") if shape.high <= _LONGEST_NAME else {}
    for schema in shape.origin.schemas if shape.content is not ANYTHING else ():
        given = pattern(schema.get("pattern", ""))
        anchored = given.source.startswith("^") or given.source.endswith("$")
        usable = anchored and given.exact and given.language.plain
        if usable and given.language is not ANYTHING:
            language = _within(given.language, regular.UNICODE)
            if language is not NOTHING:  # xgrammar matches a pattern against the whole string.
                return {"pattern": f"^{expression(language)}$"}
        if format_pattern(schema.get("format", "")):
            return {"format": schema["format"], **lengths}
    return lengths


def _within(language: Regular, alphabet: Ranges) -> Regular:
    """The strings of a plain language over `alphabet`, with long repeats left uncounted."""
    parts = [_within(part, alphabet) for part in language.parts]
    if language.op == "chars":
        return regular.chars(regular.common(language.ranges, alphabet))
    if language.op == "repeat" and language.high > _MOST_REPEATS:
        return regular.repeat(parts[0], min(language.low, _MOST_REPEATS))
    return regular.with_parts(language, parts)


def _escape(code: int) -> str:
    return chr(code) if code > 127 or chr(code).isalnum() else rf"\u{code:04X}"
