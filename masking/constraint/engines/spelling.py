"""How a notation, such as JSON's, writes scalars, as languages over its text."""

import json
from functools import lru_cache

from masking.constraint.engines.numbers import fixed_width, spellings, split
from masking.formats.call_format import SLOT, SLOT_VALUES, Notation
from masking.formats.writer import write_value
from masking.schema import regular
from masking.schema.regular import ANYTHING, CHARACTER, UNICODE, Ranges, Regular, either, seq, word
from masking.schema.shapes import Choices, Scalar, String

JSON = Notation()
QUOTE = word('"')
_UNPRINTABLE = regular.outside(((0x20, 0x7E),))
_CONTROLS: Ranges = ((0, 0x1F),)
_SHORT = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))
_SHORT_IN_PYTHON = dict(zip("'\"\\\b\f\n\r\t", "'\"\\bfnrt", strict=True))


def literal(text: str) -> Regular:
    """A literal of a format, with any value in its slots."""
    parts = []
    for part in SLOT.split(text):
        if slot := SLOT_VALUES.get(part):
            one = regular.chars((ord(c), ord(c)) for c in slot.characters)
            parts.append(regular.repeat(one, slot.least, slot.most))
        else:
            parts.append(word(part))
    return seq(*parts)


def texts(value: Scalar, integer: bool, notation: Notation = JSON) -> list[str]:
    """The ways to write one scalar. They are few, so that the engine can force most of one.

    JSON's own spelling is among them, but for a string in a notation without escapes.
    """
    if not isinstance(value, bool | str) and value is not None:
        return spellings(value, integer)
    ways = [write_value(value, notation)]
    if isinstance(value, str) and notation.escapes == "none":
        closed_early = notation.quote and notation.quote in ways[0][len(notation.quote) : -1]
        return [] if closed_early else ways
    if isinstance(value, str) and notation.escapes == "python":
        ways.append(repr(value))
    return list(dict.fromkeys([*ways, json.dumps(value, ensure_ascii=False), json.dumps(value)]))


def choices(shape: Choices, notation: Notation = JSON) -> list[str]:
    """The texts of all the values of an enum."""
    return [text for value in shape.values for text in texts(value, shape.integer, notation)]


def key_texts(key: str, notation: Notation = JSON) -> list[str]:
    """A key and its colon. An unprintable one may be escaped, in case no token has its bytes."""
    ways = [key] if notation.bare_keys else texts(key, False, notation)
    if notation.escapes == "json" and key.isprintable():
        ways = ways[:1]
    return [text + notation.colon for text in ways]


def string(shape: String, notation: Notation = JSON) -> Regular:
    r"""A string in its quotes. Where its content is constrained, `a` is not also `\u0061`."""
    if notation.escapes == "none":
        return seq(word(notation.quote), closed_by(shape.language, notation.quote))
    escapable = UNICODE if shape.content is ANYTHING else _UNPRINTABLE
    if notation.escapes == "json":
        return seq(QUOTE, _spelled(shape.language, escapable), QUOTE)
    ways = (seq(word(q), _spelled(shape.language, escapable, q), word(q)) for q in "'\"")
    return either(*ways)


def closed_by(language: Regular, closer: str) -> Regular:
    """A raw string of the language and then `closer`, which may not occur any earlier."""
    if len(closer) == 1:
        return seq(without(language, [closer]), word(closer))
    early = seq(ANYTHING, word(closer), CHARACTER, ANYTHING)
    # To an engine, a complement also holds bytes that are no text at all.
    text = seq(ANYTHING, word(closer)) if not language.plain else ANYTHING
    return regular.both(seq(language, word(closer)), text, regular.other_than(early))


def without(language: Regular, parts: list[str]) -> Regular:
    """The language's strings that hold none of `parts`, of which one is a single character."""
    characters = regular.merged((ord(part), ord(part)) for part in parts if len(part) == 1)
    longer = seq(ANYTHING, either(*(word(part) for part in parts if part[1:])), ANYTHING)
    others = regular.repeat(regular.chars(regular.outside(characters)))
    return regular.both(language, others, regular.other_than(longer))


def bare_key(names: Regular, banned: list[str]) -> Regular:
    """The names that need no quotes: they start with no space or quote, and hold none of these."""
    first = regular.outside(((0, 0x20), (0x22, 0x22), (0x27, 0x27)))
    return regular.both(without(names, banned), seq(regular.chars(first), ANYTHING))


def terse_string(language: Regular, quote: str = '"', notation: Notation = JSON) -> Regular:
    r"""A string in its quotes, with `\u` only for control characters, for a smaller automaton."""
    python_quote = quote if notation.escapes == "python" else ""
    return seq(word(quote), _spelled(language, _CONTROLS, python_quote), word(quote))


def other_key(names: Regular, declared: list[str]) -> Regular:
    """The names that are not declared."""
    return regular.both(names, regular.other_than(either(*map(word, declared))))


@lru_cache(maxsize=1 << 12)
def _spelled(language: Regular, escapable: Ranges, python_quote: str = "") -> Regular:
    """The texts of the language's strings, in which `escapable` characters may be escaped."""
    if language.op == "chars":
        return _character(language.ranges, escapable, python_quote)
    parts = [_spelled(part, escapable, python_quote) for part in language.parts]
    spelled = regular.with_parts(language, parts)
    if language.op == "not":  # The complement of some texts also holds those that aren't strings.
        return regular.both(regular.repeat(_spelled(CHARACTER, escapable, python_quote)), spelled)
    return spelled


def _character(ranges: Ranges, escapable: Ranges, python_quote: str) -> Regular:
    def unit(low: int, high: int) -> Regular:
        return fixed_width(low, high, 4, 16)

    def pair(first: int, last: int, rest_low: int, rest_high: int) -> Regular:
        trailing = unit(0xDC00 + rest_low, 0xDC00 + rest_high)
        return seq(unit(0xD800 + first, 0xD800 + last), word("\\u"), trailing)

    escaped = regular.common(ranges, escapable)
    units = [unit(*span) for span in regular.common(escaped, ((0, 0xFFFF),))]
    for low, high in regular.common(escaped, ((0x10000, 0x10FFFF),)):
        units.append(split(low - 0x10000, high - 0x10000, 0x400, pair))
    table = _SHORT_IN_PYTHON if python_quote else _SHORT
    short = [ord(s) for c, s in table.items() if any(a <= ord(c) <= b for a, b in ranges)]
    escapes = [regular.chars((s, s) for s in short), seq(word("u"), either(*units))]
    plain = regular.UNESCAPED
    if python_quote:
        plain = regular.outside(regular.merged([(ord(c), ord(c)) for c in python_quote + "\\"]))
        for letter, width, span in (("x", 2, (0, 0xFF)), ("U", 8, (0x10000, 0x10FFFF))):
            codes = (fixed_width(a, b, width, 16) for a, b in regular.common(escaped, (span,)))
            escapes.append(seq(word(letter), either(*codes)))
    return either(regular.chars(regular.common(ranges, plain)), seq(word("\\"), either(*escapes)))
