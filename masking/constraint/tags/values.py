"""A value in a tag, in any notation.

A schema is left to xgrammar where that reads it exactly. Around the places where it doesn't, and in
notations other than JSON's, arrays and objects are put together here.
"""

import json
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from masking.constraint.engines import numbers, spelling
from masking.constraint.tags import parts
from masking.constraint.tags.parts import Element, const, one_of, optional, quoted, repeat, sequence
from masking.formats.call_format import Notation
from masking.formats.writer import write_value
from masking.schema import regular
from masking.schema.export import Json, expression, pattern_without
from masking.schema.patterns import pattern
from masking.schema.shapes import Number

_BOUNDS = {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}
_NUMBER = r'"-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?'
_HEX = "[0-9a-fA-F] [0-9a-fA-F]"
_ESCAPES = {
    "json": rf'["\\/bfnrt] | "u" {_HEX} {_HEX}',
    "python": rf"""["'\\nrt] | "x" {_HEX} | "u" {_HEX} {_HEX} | "U000" [0-9a-f] {_HEX} {_HEX}""",
}


class _Member(NamedTuple):
    """A key with its value."""

    part: Element
    required: bool


def is_json(notation: Notation) -> bool:
    return notation == Notation(comma=notation.comma, colon=notation.colon)


def is_misread(schema: Json) -> bool:
    """Whether xgrammar would ban some of a plain schema's values, and so make a model alter them.

    It ends a bounded number after six decimals, rounds a long integer in an enum, and bans every
    escape in a string that has a pattern or a length.
    """
    if schema.get("type") == "number" and _BOUNDS & schema.keys():
        return True
    if "pattern" in schema:
        escaped = regular.chars(regular.outside(regular.UNESCAPED))
        holding = regular.seq(regular.ANYTHING, escaped, regular.ANYTHING)
        return not regular.is_empty(regular.both(pattern(schema["pattern"]).language, holding))
    if "maxLength" in schema:
        return "format" not in schema
    if any(type(value) is int and abs(value) >= 2**63 for value in schema.get("enum", ())):
        return True
    inner = [schema.get("items"), schema.get("additionalProperties")]
    inner += [*schema.get("anyOf", ()), *schema.get("prefixItems", ())]
    inner += [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    return any(is_misread(each) for each in inner if isinstance(each, dict))


class ValueTags:
    """Writes the part of a tag for the values of a plain schema.

    Args:
        definitions: its `$defs`, which only JSON that xgrammar doesn't misread may have.
        banned: the markers that no raw string may hold.
        spelled: gives a literal as the tokenizer has it.
    """

    def __init__(
        self,
        notation: Notation,
        definitions: Json,
        banned: Iterable[str] = (),
        spelled: Callable[[str], str] = str,
    ) -> None:
        self._notation, self._definitions = notation, definitions
        self._banned, self._spelled = list(banned), spelled

    def value(self, schema: Json) -> Element:
        """Any value of the schema, in the notation."""
        notation = self._notation
        is_known = is_json(notation) or schema.get("type") in ("integer", "number")
        if is_known and not is_misread(schema):
            refers = self._definitions and '"$ref"' in json.dumps(schema)
            return parts.json_value({**schema, "$defs": self._definitions} if refers else schema)
        match schema:
            case {"type": "number"}:
                return parts.regex(expression(numbers.within_bounds(_bounds(schema))))
            case {"anyOf": options}:
                return one_of(map(self.value, options))
            case {"enum": values}:
                return one_of(self.constant(value, notation) for value in values)
            case {"type": "string"}:
                return one_of(self.string(schema, notation, quote) for quote in _quotes(notation))
            case {"type": "array"}:
                return sequence("[", self._items(schema), "]")
            case {"type": "object"}:
                ends = _bare_key_ends(notation) if notation.bare_keys else [notation.quote]
                members = members_of(schema, self._pair, notation.comma, ends)
                inside = some_of(members, notation.comma) if members else const("")
                return sequence("{", inside if schema.get("required") else optional(inside), "}")
        return parts.ebnf(_any_value(notation))

    def _pair(self, key: Element | str, schema: Json) -> Element:
        notation = self._notation
        if not notation.bare_keys:
            quote = self._spelled(notation.quote)
            key = (
                self.constant(key, notation)
                if isinstance(key, str)
                else sequence(quote, key, quote)
            )
        return sequence(key, notation.colon, self.value(schema))

    def _items(self, schema: Json) -> Element:
        comma, rest = self._notation.comma, schema.get("items", {})
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        first = [*map(self.value, schema.get("prefixItems", ()))][:high]
        items = const("")
        if rest is not False and high != len(first):
            item = self.value(rest)
            first = first or [item]
            more = None if high is None else high - len(first)
            items = repeat(sequence(comma, item), max(low - len(first), 0), more)
        for at, item in reversed(list(enumerate(first))):
            items = (sequence if at < low else optional)(comma if at else "", item, items)
        return items

    def constant(self, value: Any, notation: Notation) -> Element:
        """In the notation's spelling. True, false and null may have JSON's too."""
        texts = [write_value(value, notation)]
        if value is None or isinstance(value, bool):
            texts.append(json.dumps(value))
        elif isinstance(value, str) and notation.escapes == "python":
            texts.append(repr(value))
        return one_of(const(self._spelled(text)) for text in dict.fromkeys(texts))

    def string(self, schema: Json, notation: Notation, quote: str) -> Element:
        """A string between two of `quote`."""
        if notation.escapes == "json" and quote == '"' and not is_misread(schema):
            return parts.json_value(schema)
        if notation.escapes == "none":
            return sequence(self._spelled(quote), self.raw(schema, quote), self._spelled(quote))
        if "pattern" in schema:
            language = pattern(schema["pattern"]).language
            return parts.regex(expression(spelling.terse_string(language, quote, notation)))
        limited = "maxLength" in schema and "format" not in schema
        times = f"{{{schema.get('minLength', 0)},{schema['maxLength']}}}" if limited else "*"
        text = f"root ::= {quoted(quote)} character{times} {quoted(quote)}"
        return parts.ebnf(f"{text}\ncharacter ::= {_character(notation, quote)}")

    def raw(self, schema: Json, *closers: str) -> Element:
        """Text without escapes. It ends only at the whole of a closer."""
        if source := pattern_without(schema, "".join(closer[:1] for closer in closers)):
            return parts.regex(source)
        longest = {"max_chars": schema["maxLength"]} if "maxLength" in schema else {}
        return parts.text_without([*self._banned, *closers]) | longest


def members_of(
    schema: Json, write: Callable[[Element | str, Json], Element], between: str, ends: list[str]
) -> list[_Member]:
    """The declared members of an object, and then any others, whose keys hold none of `ends`."""
    properties, others = schema.get("properties", {}), schema.get("additionalProperties", True)
    required = schema.get("required", ())
    members = [_Member(write(key, value), key in required) for key, value in properties.items()]
    if others is False:
        return members
    declared = regular.either(*map(regular.word, properties))
    keys = regular.both(
        regular.repeat(regular.chars(regular.UNESCAPED), 1), regular.other_than(declared)
    )
    keys = spelling.bare_key(keys, ["\n", *ends])
    other = write(parts.automaton(keys), {} if others is True else others)
    return [*members, _Member(sequence(other, repeat(sequence(between, other))), required=False)]


def some_of(members: list[_Member], between: str) -> Element:
    """At least one of `members`, in order. Halving keeps the part small and shallow."""
    if len(members) == 1:
        return members[0].part
    left, right = members[: len(members) // 2], members[len(members) // 2 :]
    rest = ((sequence if required else optional)(between, part) for part, required in right)
    from_left = sequence(some_of(left, between), *rest)
    if any(member.required for member in left):
        return from_left
    return one_of([from_left, some_of(right, between)])


def _bare_key_ends(notation: Notation) -> list[str]:
    return [notation.colon[0], notation.quote[0], ",", "}"]


def _quotes(notation: Notation) -> list[str]:
    """Python's `repr` chooses a string's quotes by its content."""
    return ["'", '"'] if notation.escapes == "python" else [notation.quote]


def _bounds(schema: Json) -> Number:
    low = max((schema.get("minimum", -math.inf), 0), (schema.get("exclusiveMinimum", -math.inf), 1))
    high = min((schema.get("maximum", math.inf), 0), (schema.get("exclusiveMaximum", math.inf), -1))
    return Number(low, high)


def _character(notation: Notation, quote: str) -> str:
    """One character of a string with escapes, in EBNF."""
    escaped = [(ord(c), ord(c)) for c in f"{quote}\\\n\r"]
    escaped += [(0, 0x1F)] if notation.escapes == "json" else []
    plain = parts.characters(regular.outside(regular.merged(escaped)))
    return rf'{plain} | "\\" ({_ESCAPES[notation.escapes]})'


def _any_value(notation: Notation) -> str:
    """A grammar for all values in a notation."""
    quote, comma, colon = map(quoted, (notation.quote, notation.comma, notation.colon))
    if notation.escapes == "none":
        strings = f"{quote} raw {quote}\nraw ::= TagDispatch(excludes=({quote}))"
    else:
        strings = " | ".join(
            f"{quoted(q)} ({_character(notation, q)})* {quoted(q)}" for q in _quotes(notation)
        )
    words = dict.fromkeys([notation.true, notation.false, notation.null, "true", "false", "null"])
    ends = regular.merged((ord(c), ord(c)) for c in "\n" + "".join(_bare_key_ends(notation)))
    key = parts.characters(regular.outside(ends)) + "+ | " if notation.bare_keys else ""
    return f"""\
root ::= value
value ::= string | {_NUMBER} | {" | ".join(map(quoted, words))} | array | object
array ::= "[" (value ({comma} value)*)? "]"
object ::= "{{" (pair ({comma} pair)*)? "}}"
pair ::= ({key}string) {colon} value
string ::= {strings}"""
