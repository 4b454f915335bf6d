"""A custom tool's own grammar, enforced on the string that is its input.

That grammar is over the string's characters, but a model writes them in its format's notation:
with escapes, or before a closing tag. So a second matcher follows the characters. Most tokens mean
just what they spell, and its mask decides them. The others are transcribed one by one.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from enum import Enum, auto
from functools import cache, lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np
from llguidance import LLMatcher

from masking.constraint.engine import Grammar, Matcher
from masking.constraint.engines.guidance import tokenizer_of
from masking.constraint.tokens import Flags, token_tables
from masking.constraint.transcriber import Phase, SyntaxState, Transcriber
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.custom import start_matcher

_OPENED = re.compile(rb'[^:]*:\s*"')
_ESCAPE = rb"\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u\w{4}"
_WHOLE = re.compile(rb'(?:[^"\\]++|%b)*+' % _ESCAPE)
_ESCAPES = re.compile(_ESCAPE)
# An escape may begin if the rest of one of these can finish it.
_SAMPLES = (
    *(b"\\%c" % letter for letter in b"n\"\\trbf'"),
    *(rb"\u00e9", rb"\u0100", rb"\u0001", rb"\ud83d\ude00", rb"\x01", rb"\U0001f600"),
)

_Ways: TypeAlias = list[list[int]]
"""Texts as tokens of one byte each. A token is allowed if the grammar allows one of its ways."""


class _Stage(Enum):
    BEFORE = auto()
    INSIDE = auto()
    AFTER = auto()


class _Place(NamedTuple):
    """A position in the arguments, without the characters of the input so far."""

    syntax: SyntaxState = SyntaxState()
    stage: _Stage = _Stage.BEFORE
    unread: bytes = b""
    """JSON that is no character yet: what stands before the string, or the start of an escape."""

    @property
    def escape(self) -> bytes:
        """The start of the escape that is open, if one is."""
        syntax = self.syntax
        is_open = syntax.phase is Phase.STRING and syntax.held.startswith(b"\\")
        return self.unread + syntax.held * is_open


def with_input_grammar(
    arguments: Grammar, grammar: str, transcriber: Transcriber, vocabulary: Vocabulary
) -> Grammar:
    """`arguments`, whose one string also has to follow `grammar`."""
    both = copy(arguments)
    reader, start = (
        _Reader(transcriber, vocabulary),
        start_matcher(grammar, tokenizer_of(vocabulary)),
    )
    both.matcher = lambda: _InputMatcher(arguments.matcher(), start, reader)
    # Now two strings of the same length are not the same state.
    both.at = lru_cache(None)(lambda path: arguments.at(path)._replace(lengths=None))
    return both


class _Reader:
    """Says which characters a token adds to the input."""

    def __init__(self, transcriber: Transcriber, vocabulary: Vocabulary) -> None:
        self._transcriber, self.vocabulary = transcriber, vocabulary
        self.ways_at = lru_cache(32)(lambda place: cache(partial(self._ways, place)))

    def read(self, place: _Place, data: bytes) -> tuple[_Place, bytes]:
        """The place after `data`, and the characters that it completes."""
        if place.stage is _Stage.AFTER:
            return place, b""
        syntax, written = self._transcriber.read(place.syntax, data)
        unread = place.unread + written
        if place.stage is _Stage.BEFORE:
            if not (opened := _OPENED.match(unread)):
                return _Place(syntax, _Stage.BEFORE, unread), b""
            unread = unread[opened.end() :]
        end = whole.end() if (whole := _WHOLE.match(unread)) else 0
        stage = _Stage.AFTER if unread.startswith(b'"', end) else _Stage.INSIDE
        return _Place(syntax, stage, unread[end:]), _ESCAPES.sub(_character, unread[:end])

    def literal(self, place: _Place) -> Flags:
        """Flag the tokens that add just their own text here, after any that is held back."""
        tables, closer, held = token_tables(self.vocabulary), place.syntax.closer, place.syntax.held
        if place.stage is _Stage.BEFORE or place.escape:
            return np.zeros_like(tables.usable)
        plain = np.frombuffer(tables.plain_before(closer[:1]), np.bool_)
        if place.syntax.phase is Phase.RAW:  # There a quote or a backslash is just text.
            plain = tables.usable & ~tables.containing(closer[:1])
        going_on = closer[len(held) : len(held) + 1] or closer[:1]
        return plain & ~tables.containing(going_on, at_start=True)

    def bytewise(self, text: bytes) -> list[int]:
        """Raises KeyError for a byte that the vocabulary lacks."""
        return [self.vocabulary.byte_tokens[byte] for byte in text]

    def _ways(self, place: _Place, token: int) -> _Ways:
        then, text = self.read(place, self.vocabulary.pieces[token])
        end = self.vocabulary.size  # To llguidance, the end of the text.
        ways: _Ways = []
        with suppress(KeyError):
            if then.stage is _Stage.BEFORE:
                return [[]]
            if then.stage is _Stage.AFTER:
                return [[*self.bytewise(text), end]]
            if not (escape := then.escape):
                held = then.syntax.held  # It is the start of the closer, or else text.
                closing = bool(held) and then.syntax.closer.startswith(held)
                return [self.bytewise(text + held), *[[*self.bytewise(text), end]] * closing]
            for sample in _SAMPLES:
                finished, character = self.read(then, sample[len(escape) :])
                if character and not finished.escape and finished.stage is _Stage.INSIDE:
                    with suppress(KeyError):
                        ways.append(self.bytewise(text + character))
        return ways


def _character(escape: re.Match[bytes]) -> bytes:
    try:
        return str(json.loads(b'"%b"' % escape[0])).encode()
    except ValueError:
        return b"\xff"  # No grammar has it.


class _InputMatcher:
    """Allows the tokens that both the arguments' matcher and the input's grammar allow."""

    def __init__(self, arguments: Matcher, start: LLMatcher, reader: _Reader) -> None:
        self._arguments, self._start, self._reader = arguments, start, reader
        self._trail = [(_Place(), b"")]  # For each token, the place after it and its characters.
        self._inner, self._consumed = start.deep_copy(), b""

    def consume(self, tokens: Sequence[int]) -> None:
        self._arguments.consume(tokens)
        for token in tokens:
            piece = self._reader.vocabulary.pieces[token]
            self._trail.append(self._reader.read(self._trail[-1][0], piece))

    def rollback(self, count: int) -> None:
        self._arguments.rollback(count)
        del self._trail[len(self._trail) - count :]

    def bitmask(self) -> bytes | None:
        bitmask, place = self._arguments.bitmask(), self._trail[-1][0]
        if bitmask is None or place.stage is _Stage.AFTER:
            return bitmask
        literal = self._reader.literal(place)
        allowed = _flags(bitmask, len(literal))
        text, ways = b"".join(text for _, text in self._trail), self._reader.ways_at(place)
        self._move_to(text)
        others = (allowed & ~literal).nonzero()[0].tolist()
        fitting = [token for token in others if any(map(self._allows, ways(token)))]
        allowed &= literal
        if allowed.any():
            goes_on = self._move_to(text + place.syntax.held)
            allowed &= goes_on and _flags(self._inner.compute_bitmask(), len(literal))
        allowed[fitting] = True
        return None if self._inner.is_error() else np.packbits(allowed, bitorder="little").tobytes()

    def _allows(self, way: list[int]) -> bool:
        if self._inner.is_stopped():  # It then validates nothing, not even the end.
            return way in ([], [self._reader.vocabulary.size])
        return self._inner.validate_tokens(way) == len(way)

    def _move_to(self, text: bytes) -> bool:
        """Follow a text as far as the grammar allows, and say whether that is all of it."""
        if not text.startswith(self._consumed):  # A rollback could leave a stale mask.
            self._inner, self._consumed = self._start.deep_copy(), b""
        new = self._reader.bytewise(text[len(self._consumed) :])
        taken = self._inner.try_consume_tokens(new)
        self._consumed = text[: len(self._consumed) + taken]
        return taken == len(new)


def _flags(bitmask: bytes, count: int) -> Flags:
    bits = np.unpackbits(np.frombuffer(bitmask, np.uint8), count=count, bitorder="little")
    return bits.view(np.bool_)
