"""A position in a call's JSON that keeps only what affects the tokens that may follow.

Engines don't say when two texts have brought them to the same state, so on their own they
compute every mask afresh. But after `{"url": "a"` and after `{"url": "b"` the same tokens may
follow. Two texts with equal cursors are one state, and share one mask.
"""

from __future__ import annotations

import json
import re
from hashlib import blake2b
from math import inf
from typing import NamedTuple

from masking.constraint.engine import Grammar, Lengths
from masking.schema.regular import Regular
from masking.schema.shapes import Path

_WHOLE_CHARACTERS = re.compile(
    rb"(?:[^\\\x80-\xff]+|\\[^u]|\\u(?!d[89ab])....|\\u....\\u...."
    rb"|[\xc0-\xdf].|[\xe0-\xef]..|[\xf0-\xf7]...)*",
    re.IGNORECASE | re.DOTALL,
)
# The digits of 1.797... stay, since they decide whether e308 may follow. A lone 0 takes no more.
_MANTISSA = re.compile(rb"([:, ]*-?(?:0\.|(?=[2-9#]|1\d)))([\d#.]+)")
_HIDE_DIGITS = bytes.maketrans(b"0123456789", b"#" * 10)
MAX_NUMBER = 200
"""The most characters in a number. A model that writes more is stuck, and its turn is ended."""
_QUOTE, _COMMA, _OPEN_OBJECT, _OPEN_ARRAY = b'",{['


class _Level(NamedTuple):
    """An open object or array."""

    at: str | int | None  # The key or index whose value comes next. None before a key.
    distinct: Regular | None  # See `Grammar.distinct`.
    keys: frozenset[str] = frozenset()  # Or an array's strings, if they are `distinct`.
    memory: bytes = b""  # A digest of the values so far on which the future depends.


class Cursor(NamedTuple):
    """A position in JSON. It only reads text that the engine has allowed, so it checks nothing."""

    levels: tuple[_Level, ...] = ()
    quoted: bool = False
    text: bytes = b""
    """What was read since the last bracket, quote or value, and isn't yet in `past`.

    A digit is a # where any other would do as well.
    """
    past: bytes | int = 0
    """An open string's whole characters: their digest, or their number if only that matters."""
    repeats: bool = False
    """Whether the last `read` closed a key, or a string in a set, that was there before."""

    @property
    def path(self) -> Path:
        return tuple(level.at for level in self.levels if level.at is not None)

    @property
    def unique(self) -> tuple[Regular, frozenset[str]] | None:
        """If the open or next string must be unique: its language, and the strings used so far."""
        if not self.levels:
            return None
        at, distinct, keys, _ = self.levels[-1]
        return (distinct, keys) if distinct and keys and not isinstance(at, str) else None

    @property
    def begun(self) -> tuple[str, bytes]:
        """The whole characters so far of a string that must be `unique`, and any bytes left."""
        end = whole.end() if (whole := _WHOLE_CHARACTERS.match(self.text)) else 0
        return _decoded(self.text[:end]), self.text[end:]

    @property
    def in_free_number(self) -> bool:
        return not self.quoted and b"#" in self.text

    @property
    def in_endless_number(self) -> bool:
        return not self.quoted and len(self.text.lstrip(b":, ")) > MAX_NUMBER

    def room(self, grammar: Grammar) -> float:
        """How many more characters the open string takes. 0 unless it is free to end or go on."""
        lengths = grammar.at(self.path).lengths if self.in_value_string else None
        if lengths and isinstance(self.past, int) and self.past >= lengths.low:
            return lengths.high - self.past
        return 0

    def without_length(self) -> Cursor:
        return self._replace(past=0)

    def read_to_end_of_value(self, data: bytes, grammar: Grammar) -> Cursor:
        """`read`, where `data` completes a value. Only a comma shows that a number is over."""
        levels, quoted, _, past, repeats = self.read(data + b",", grammar)
        return Cursor(levels, quoted, b"", past, repeats)

    def read(self, data: bytes, grammar: Grammar) -> Cursor:
        cursor, start = self._replace(repeats=False) if self.repeats else self, 0
        for end, byte in enumerate(data):
            if byte in b'",{}[]':
                cursor = cursor.after_punctuation(cursor.text + data[start:end], byte, grammar)
                start = end + 1
        text, past = cursor.text + data[start:], cursor.past
        if cursor.in_value_string and (whole := _WHOLE_CHARACTERS.match(text)) and whole.end():
            past = _extend(past, whole[0], grammar.at(cursor.path).lengths)
            text = text[whole.end() :]
        number = None if cursor.quoted else _MANTISSA.fullmatch(text)
        if number and grammar.at(cursor.path).any_digits:
            text = number[1] + number[2].translate(_HIDE_DIGITS)
        return Cursor(cursor.levels, cursor.quoted, text, past, cursor.repeats)

    @property
    def in_value_string(self) -> bool:
        """Whether the open string need not be unique, so that its text can be dropped."""
        if not self.quoted:
            return False
        at, distinct, _, _ = self.levels[-1]
        return isinstance(at, str) or (at is not None and not distinct)

    def after_punctuation(self, text: bytes, byte: int, grammar: Grammar) -> Cursor:
        levels, quoted, _, past, repeats = self
        if quoted:
            escaped = (len(text) - len(text.rstrip(b"\\"))) % 2
            if byte != _QUOTE or escaped:
                return Cursor(levels, True, text + bytes([byte]), past, repeats)
            if not self.in_value_string:
                key, (at, distinct, keys, memory) = _decoded(text), levels[-1]
                top = _Level(key if at is None else at, distinct, keys | {key}, memory)
                levels, repeats = (*levels[:-1], top), repeats or key in keys
                if at is None:
                    return Cursor(levels, repeats=repeats)
            levels = _settle(levels, b'"' + _digest(past, text), grammar)
            return Cursor(levels, repeats=repeats)
        if byte == _QUOTE:
            return Cursor(levels, True, repeats=repeats)
        if byte in (_OPEN_OBJECT, _OPEN_ARRAY):
            array = byte == _OPEN_ARRAY
            top = _Level(0 if array else None, grammar.distinct(self.path, array))
            return Cursor((*levels, top), repeats=repeats)
        if scalar := text.strip(b":, "):
            levels = _settle(levels, scalar, grammar)
        if byte == _COMMA:
            return Cursor(levels, text=b",", repeats=repeats)
        (at, _, keys, memory), levels = levels[-1], levels[:-1]
        if not levels:
            return Cursor(repeats=repeats)
        value = repr((at, sorted(keys), memory)).encode()
        return Cursor(_settle(levels, value, grammar), repeats=repeats)


def _settle(levels: tuple[_Level, ...], value: bytes, grammar: Grammar) -> tuple[_Level, ...]:
    """Move past a finished value, and remember it only if the future depends on it."""
    at, distinct, keys, memory = levels[-1]
    if not grammar.at(Cursor(levels).path).independent:
        memory = _digest(memory, repr(at).encode() + value)
    return (*levels[:-1], _Level(at + 1 if isinstance(at, int) else None, distinct, keys, memory))


def _extend(past: bytes | int, characters: bytes, lengths: Lengths | None) -> bytes | int:
    if lengths is None or isinstance(past, bytes):
        return _digest(past, characters)
    count = past + len(_decoded(characters))
    return count if lengths.high < inf else min(count, lengths.low)


def _decoded(text: bytes) -> str:
    return str(json.loads(f'"{text.decode()}"'))


def _digest(previous: bytes | int, data: bytes) -> bytes:
    return blake2b(b"%r %b" % (previous, data), digest_size=16).digest()
