"""A plain JSON Schema, rewritten for the way xgrammar reads one.

xgrammar matches a pattern against the whole string, and refuses a whole tag over one pattern or
bound that it can't compile. Under a pattern or a length limit it also bans every escape, so that
the string can hold no quote or line break. That suits a name but not a file's contents, so only
strings that look like names keep their limits. The others are validated afterwards.
"""

import math
from typing import Any

from masking.schema import regular
from masking.schema.patterns import pattern
from masking.schema.regular import Regular

_INT64 = 2**63
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LONGEST_NAME = 256
_MOST_REPEATS = 128  # xgrammar 0.2.8 fails on more.
_UNESCAPED = regular.outside(((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)))


def for_xgrammar(schema: Any) -> Any:
    """`schema`, less what xgrammar would fail on or get wrong."""
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for keyword in result.keys() & {"items", "additionalProperties"}:
        result[keyword] = for_xgrammar(schema[keyword])
    for keyword in result.keys() & {"anyOf", "prefixItems"}:
        result[keyword] = [for_xgrammar(item) for item in schema[keyword]]
    for keyword in result.keys() & {"properties", "$defs"}:
        result[keyword] = {name: for_xgrammar(item) for name, item in schema[keyword].items()}
    for keyword in result.keys() & _BOUNDS:
        if abs(schema[keyword]) >= _INT64:
            del result[keyword]
    return _string(result) if schema.get("type") == "string" else result


def _string(schema: dict[str, Any]) -> dict[str, Any]:
    source = schema.pop("pattern", "")
    if source.startswith("^") or source.endswith("$"):
        given = pattern(source).language
        language = _writable(given)
        if given is not regular.ANYTHING and language is not regular.NOTHING:
            return {"type": "string", "pattern": f"^{_regex(language)}$"}
    if schema.get("maxLength", math.inf) > _LONGEST_NAME:
        return {k: v for k, v in schema.items() if k not in ("minLength", "maxLength")}
    return schema


def _writable(language: Regular) -> Regular:
    """The strings of a plain language that need no escape, with long repeats left uncounted."""
    parts = [_writable(part) for part in language.parts]
    match language.op:
        case "chars":
            return regular.chars(regular.common(language.ranges, _UNESCAPED))
        case "seq":
            return regular.seq(*parts)
        case "alt":
            return regular.either(*parts)
    high = language.high if language.high <= _MOST_REPEATS else math.inf
    return regular.repeat(parts[0], min(language.low, _MOST_REPEATS), high)


def _regex(language: Regular) -> str:
    parts = [_regex(part) for part in language.parts]
    match language.op:
        case "chars":
            spans = (_char(a) if a == b else f"{_char(a)}-{_char(b)}" for a, b in language.ranges)
            text = "".join(spans)
            return text if len(text) == 1 else f"[{text}]"
        case "seq":
            return "".join(parts)
        case "alt":
            return f"({'|'.join(parts)})"
    low, high = language.low, "" if language.high == math.inf else int(language.high)
    count = {(0, ""): "*", (1, ""): "+", (0, 1): "?"}.get((low, high), f"{{{low},{high}}}")
    return f"({parts[0]}){count}"


def _char(code: int) -> str:
    return chr(code) if code > 127 or chr(code).isalnum() else rf"\u{code:04X}"
