"""A position in a call's JSON, with everything forgotten that can't matter any more.

Engines don't say when two texts have brought them to the same state, so on their own they
compute every mask afresh. But after `{"url": "a"` and after `{"url": "b"` the same tokens may
follow. Two texts with equal cursors are one state, and share one mask.
"""

from __future__ import annotations

import json
import re
from hashlib import blake2b
from typing import NamedTuple

from masking.grammar.engine import Grammar, Path

_WHOLE_CHARACTERS = re.compile(
    rb"(?:[^\\\x80-\xff]+|\\[^u]|\\u(?!d[89ab])....|\\u....\\u...."
    rb"|[\xc0-\xdf].|[\xe0-\xef]..|[\xf0-\xf7]...)*",
    re.IGNORECASE | re.DOTALL,
)
_QUOTE, _COMMA, _OPEN_OBJECT, _OPEN_ARRAY = b'",{['
_CLOSED = b"}"


class _Level(NamedTuple):
    """An open object or array."""

    at: str | int | None  # The key or index whose value comes next. None before a key.
    keys: frozenset[str] = frozenset()
    memory: bytes = b""  # A digest of the values so far on which the future depends.


class Cursor(NamedTuple):
    """It only ever reads text that the engine has allowed, so it checks nothing."""

    levels: tuple[_Level, ...] = ()
    quoted: bool = False
    text: bytes = b""
    """What was read since the last bracket, quote or value, and isn't yet in `digest`."""
    digest: bytes = b""
    """The whole characters so far of a string whose content matters."""
    repeats_key: bool = False

    @property
    def path(self) -> Path:
        return tuple(level.at for level in self.levels if level.at is not None)

    @property
    def before_later_key(self) -> bool:
        """Whether a key that is being written, or comes next, could repeat an earlier one."""
        return bool(self.levels and self.levels[-1].at is None and self.levels[-1].keys)

    def in_free_string(self, grammar: Grammar) -> bool:
        """Whether more characters would leave the cursor as it is."""
        return self._in_value_string and not self.text and grammar.free_string(self.path)

    def read(self, data: bytes, grammar: Grammar) -> Cursor:
        cursor, start = self, 0
        for end, byte in enumerate(data):
            if byte in b'",{}[]':
                cursor = cursor._punctuate(cursor.text + data[start:end], byte, grammar)
                start = end + 1
        text, digest = cursor.text + data[start:], cursor.digest
        if cursor._in_value_string and (whole := _WHOLE_CHARACTERS.match(text)) and whole.end():
            digest = b"" if grammar.free_string(cursor.path) else _digest(digest, whole[0])
            text = text[whole.end() :]
        return Cursor(cursor.levels, cursor.quoted, text, digest, cursor.repeats_key)

    @property
    def _in_value_string(self) -> bool:
        return self.quoted and self.levels[-1].at is not None

    def _punctuate(self, text: bytes, byte: int, grammar: Grammar) -> Cursor:
        levels, quoted, _, digest, repeats = self
        if quoted:
            escaped = (len(text) - len(text.rstrip(b"\\"))) % 2
            if byte != _QUOTE or escaped:
                return Cursor(levels, True, text + bytes([byte]), digest, repeats)
            if levels[-1].at is None:
                key, (_, keys, memory) = json.loads('"' + text.decode() + '"'), levels[-1]
                top = _Level(key, keys | {key}, memory)
                return Cursor((*levels[:-1], top), repeats_key=repeats or key in keys)
            levels = _settle(levels, b'"' + _digest(digest, text), grammar)
            return Cursor(levels, repeats_key=repeats)
        if not levels and (byte != _OPEN_OBJECT or text.startswith(_CLOSED)):
            return Cursor(text=text + bytes([byte]))  # The frame around the arguments.
        if byte == _QUOTE:
            return Cursor(levels, True, repeats_key=repeats)
        if byte in (_OPEN_OBJECT, _OPEN_ARRAY):
            return Cursor(
                (*levels, _Level(0 if byte == _OPEN_ARRAY else None)), repeats_key=repeats
            )
        if scalar := text.strip(b":, "):
            levels = _settle(levels, scalar, grammar)
        if byte == _COMMA:
            return Cursor(levels, text=b",", repeats_key=repeats)
        (at, keys, memory), levels = levels[-1], levels[:-1]
        if not levels:
            return Cursor(text=_CLOSED)
        value = repr((at, sorted(keys), memory)).encode()
        return Cursor(_settle(levels, value, grammar), repeats_key=repeats)


def _settle(levels: tuple[_Level, ...], value: bytes, grammar: Grammar) -> tuple[_Level, ...]:
    """Move past a finished value, and remember it only if the future depends on it."""
    at, keys, memory = levels[-1]
    if not grammar.independent(Cursor(levels).path):
        memory = _digest(memory, repr(at).encode() + value)
    return (*levels[:-1], _Level(at + 1 if isinstance(at, int) else None, keys, memory))


def _digest(previous: bytes, data: bytes) -> bytes:
    return blake2b(data, digest_size=16, key=previous).digest()
