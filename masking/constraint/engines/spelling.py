"""How JSON writes scalars, as languages over its text."""

import json
from functools import lru_cache

from masking.constraint.engines.numbers import fixed_width, spellings, split
from masking.schema import regular
from masking.schema.regular import CHARACTER, UNICODE, Ranges, Regular, either, seq, word
from masking.schema.shapes import Choices, Scalar, String

QUOTE = word('"')
_UNPRINTABLE = regular.outside(((0x20, 0x7E),))
_CONTROLS: Ranges = ((0, 0x1F),)
_SHORT = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))


def texts(value: Scalar, integer: bool) -> list[str]:
    """The ways to write one scalar. They are few, so that the engine can force most of one."""
    if isinstance(value, bool | str) or value is None:
        return list(dict.fromkeys([json.dumps(value, ensure_ascii=False), json.dumps(value)]))
    return spellings(value, integer)


def choices(shape: Choices) -> list[str]:
    """The texts of all the values of an enum."""
    return [text for value in shape.values for text in texts(value, shape.integer)]


def key_texts(key: str) -> list[str]:
    """A key and its colon. An unprintable one may be escaped, in case no token has its bytes."""
    return [f"{text}: " for text in texts(key, False)[: 1 if key.isprintable() else 2]]


def string(shape: String) -> Regular:
    r"""A string in its quotes. Where its content is constrained, `a` is not also `\u0061`."""
    escapable = UNICODE if shape.content is regular.ANYTHING else _UNPRINTABLE
    return seq(QUOTE, _spelled(shape.language, escapable), QUOTE)


def terse_string(language: Regular) -> Regular:
    r"""A string in its quotes, with `\u` only for control characters, for a smaller automaton."""
    return seq(QUOTE, _spelled(language, _CONTROLS), QUOTE)


def other_key(names: Regular, declared: list[str]) -> Regular:
    """The names that are not declared."""
    return regular.both(names, regular.other_than(either(*map(word, declared))))


@lru_cache(maxsize=1 << 12)
def _spelled(language: Regular, escapable: Ranges) -> Regular:
    """The texts of the language's strings, in which `escapable` characters may be escaped."""
    if language.op == "chars":
        return _character(language.ranges, escapable)
    spelled = regular.with_parts(language, [_spelled(part, escapable) for part in language.parts])
    if language.op == "not":  # The complement of some texts also holds those that aren't JSON.
        return regular.both(regular.repeat(_spelled(CHARACTER, escapable)), spelled)
    return spelled


def _character(ranges: Ranges, escapable: Ranges) -> Regular:
    def unit(low: int, high: int) -> Regular:
        return fixed_width(low, high, 4, 16)

    def pair(first: int, last: int, rest_low: int, rest_high: int) -> Regular:
        trailing = unit(0xDC00 + rest_low, 0xDC00 + rest_high)
        return seq(unit(0xD800 + first, 0xD800 + last), word("\\u"), trailing)

    escaped = regular.common(ranges, escapable)
    units = [unit(*span) for span in regular.common(escaped, ((0, 0xFFFF),))]
    for low, high in regular.common(escaped, ((0x10000, 0x10FFFF),)):
        units.append(split(low - 0x10000, high - 0x10000, 0x400, pair))
    short = [ord(s) for c, s in _SHORT.items() if any(a <= ord(c) <= b for a, b in ranges)]
    escapes = either(regular.chars((s, s) for s in short), seq(word("u"), either(*units)))
    return either(
        regular.chars(regular.common(ranges, regular.UNESCAPED)), seq(word("\\"), escapes)
    )
