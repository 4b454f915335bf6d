"""Arguments that are written one by one, such as `<parameter=KEY>VALUE</parameter>`, in a tag.

xgrammar has styles for a few such formats, chosen by name. These are put together from a format's
literals instead, and only numbers and JSON are left to it.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from masking.constraint.tags import parts
from masking.constraint.tags.parts import Element, const, one_of, optional, quoted, repeat, sequence
from masking.formats.call_format import CallFormat, Notation, Parameters, ValueLiterals
from masking.formats.writer import value_literals, write_value
from masking.schema import regular
from masking.schema.export import Json, branches, pattern_without

_EXAMPLES: dict[str, Any] = {"string": "", "integer": 0, "number": 0, "array": [], "object": {}}
_KEY_CHARACTER = regular.chars(
    [(ord(first), ord(last)) for first, last in ("az", "AZ", "09", "__", "-.", "\xc0\uffef")]
)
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


class ParameterTags:
    """Writes the part of a tag for one tool's parameters.

    Args:
        schema: the tool's, without `$ref` unless the format's nested values are JSON.
        banned: the markers that no raw string may hold.
        spelled: gives a literal as the tokenizer has it.
    """

    def __init__(
        self, form: CallFormat, schema: Json, banned: Iterable[str], spelled: Callable[[str], str]
    ) -> None:
        assert form.parameters
        self._parameters: Parameters = form.parameters
        self._notation, self._schema = form.notation, schema
        self._banned, self._spelled = list(banned), spelled

    @property
    def may_be_none(self) -> bool:
        return any(not shape.get("required") for shape in self._branches(self._schema))

    def some(self) -> Element | None:
        """The element for one parameter or more. None if the tool takes none."""
        between = self._spelled(self._parameters.between)
        each = (_members(s, self._parameter, between) for s in self._branches(self._schema))
        ways = [_some(members, between) for members in each if members]
        return one_of(ways) if ways else None

    def _branches(self, schema: Json) -> list[Json]:
        return branches(schema, self._schema.get("$defs", {}))

    def _parameter(self, key: Element | str, schema: Json) -> Element:
        values = (
            sequence(self._spelled(around.before), value, self._spelled(around.after))
            for branch in self._branches(schema)
            for around, value in self._values(branch)
        )
        return sequence(self._spelled(self._parameters.before_key), key, one_of(values))

    def _values(self, schema: Json) -> Iterator[tuple[ValueLiterals, Element]]:
        """The ways to write a parameter of one type."""
        parameters, scalars = self._parameters, self._parameters.scalars
        for value in schema.get("enum", ()):
            yield value_literals(parameters, value), self._constant(value, scalars)
        if "enum" in schema:
            return
        around = value_literals(parameters, _EXAMPLES[schema["type"]])
        if schema["type"] != "string":
            yield around, self._nested(schema)
        elif scalars.quote:
            yield around, self._string(schema, scalars, scalars.quote)
        elif wrapped := parameters.wrapped_string:
            wrapper = wrapped.before.removeprefix(around.before)
            yield around, self._raw(schema, around.after, wrapper)
            yield wrapped, self._raw(schema, wrapped.after)
        else:
            yield around, self._raw(schema, around.after or parameters.between)

    def _nested(self, schema: Json) -> Element:
        """A value in the notation of arrays and objects."""
        notation = self._notation
        if is_json(notation) or schema.get("type") in ("integer", "number"):
            refers = '"$ref"' in json.dumps(schema) and "$defs" in self._schema
            return parts.json_value(
                {**schema, "$defs": self._schema["$defs"]} if refers else schema
            )
        match schema:
            case {"anyOf": options}:
                return one_of(map(self._nested, options))
            case {"enum": values}:
                return one_of(self._constant(value, notation) for value in values)
            case {"type": "string"}:
                return one_of(self._string(schema, notation, quote) for quote in _quotes(notation))
            case {"type": "array"}:
                return sequence("[", self._items(schema), "]")
            case {"type": "object"}:
                members = _members(schema, self._pair, notation.comma)
                inside = _some(members, notation.comma) if members else const("")
                return sequence("{", inside if schema.get("required") else optional(inside), "}")
        return parts.ebnf(_any_value(notation))

    def _pair(self, key: Element | str, schema: Json) -> Element:
        notation = self._notation
        if not notation.bare_keys:
            quote = self._spelled(notation.quote)
            key = (
                self._constant(key, notation)
                if isinstance(key, str)
                else sequence(quote, key, quote)
            )
        return sequence(key, notation.colon, self._nested(schema))

    def _items(self, schema: Json) -> Element:
        comma, rest = self._notation.comma, schema.get("items", {})
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        first = [*map(self._nested, schema.get("prefixItems", ()))][:high]
        items = const("")
        if rest is not False and high != len(first):
            item = self._nested(rest)
            first = first or [item]
            more = None if high is None else high - len(first)
            items = repeat(sequence(comma, item), max(low - len(first), 0), more)
        for at, item in reversed(list(enumerate(first))):
            items = (sequence if at < low else optional)(comma if at else "", item, items)
        return items

    def _constant(self, value: Any, notation: Notation) -> Element:
        """In the notation's spelling. True, false and null may have JSON's too."""
        texts = [write_value(value, notation)]
        if value is None or isinstance(value, bool):
            texts.append(json.dumps(value))
        elif isinstance(value, str) and notation.escapes == "python":
            texts.append(repr(value))
        return one_of(const(self._spelled(text)) for text in dict.fromkeys(texts))

    def _string(self, schema: Json, notation: Notation, quote: str) -> Element:
        if notation.escapes == "json" and quote == '"':
            return parts.json_value(schema)
        if notation.escapes == "none":
            return sequence(self._spelled(quote), self._raw(schema, quote), self._spelled(quote))
        if source := pattern_without(schema, quote):
            return sequence(quote, parts.regex(source), quote)
        return parts.ebnf(f"root ::= {_escaped(notation, quote)}")

    def _raw(self, schema: Json, *closers: str) -> Element:
        """Text without escapes. It ends only at the whole of a closer."""
        if source := pattern_without(schema, "".join(closer[:1] for closer in closers)):
            return parts.regex(source)
        longest = {"max_chars": schema["maxLength"]} if "maxLength" in schema else {}
        return parts.text_without([*self._banned, *closers]) | longest


def _members(
    schema: Json, write: Callable[[Element | str, Json], Element], between: str
) -> list[_Member]:
    """The declared members of an object, and then any others that it takes."""
    properties, others = schema.get("properties", {}), schema.get("additionalProperties", True)
    required = schema.get("required", ())
    members = [_Member(write(key, value), key in required) for key, value in properties.items()]
    if others is False:
        return members
    declared = regular.either(*map(regular.word, properties))
    keys = regular.both(regular.repeat(_KEY_CHARACTER, 1), regular.other_than(declared))
    other = write(parts.automaton(keys), {} if others is True else others)
    return [*members, _Member(sequence(other, repeat(sequence(between, other))), required=False)]


def _some(members: list[_Member], between: str) -> Element:
    """At least one of `members`, in order. Halving keeps the part small and shallow."""
    if len(members) == 1:
        return members[0].part
    left, right = members[: len(members) // 2], members[len(members) // 2 :]
    rest = ((sequence if required else optional)(between, part) for part, required in right)
    from_left = sequence(_some(left, between), *rest)
    if any(member.required for member in left):
        return from_left
    return one_of([from_left, _some(right, between)])


def _quotes(notation: Notation) -> list[str]:
    """Python's `repr` chooses a string's quotes by its content."""
    return ["'", '"'] if notation.escapes == "python" else [notation.quote]


def _escaped(notation: Notation, quote: str) -> str:
    """Any string with escapes, in EBNF."""
    plain = regular.outside(regular.merged((ord(c), ord(c)) for c in f"{quote}\\\n\r"))
    character = rf'{parts.characters(plain)} | "\\" ({_ESCAPES[notation.escapes]})'
    return f"{quoted(quote)} ({character})* {quoted(quote)}"


def _any_value(notation: Notation) -> str:
    """A grammar for all values in a notation."""
    quote, comma, colon = map(quoted, (notation.quote, notation.comma, notation.colon))
    if notation.escapes == "none":
        strings = f"{quote} raw {quote}\nraw ::= TagDispatch(excludes=({quote}))"
    else:
        strings = " | ".join(_escaped(notation, each) for each in _quotes(notation))
    words = dict.fromkeys([notation.true, notation.false, notation.null, "true", "false", "null"])
    key = parts.characters(_KEY_CHARACTER.ranges) + "+" if notation.bare_keys else "string"
    return f"""\
root ::= value
value ::= string | {_NUMBER} | {" | ".join(map(quoted, words))} | array | object
array ::= "[" (value ({comma} value)*)? "]"
object ::= "{{" (pair ({comma} pair)*)? "}}"
pair ::= {key} {colon} value
string ::= {strings}"""
