"""Tables over a vocabulary, made once so that no step has to loop over it."""

from __future__ import annotations

import re
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from masking.constraint.tokens import Flags, TokenSet
from masking.tokenizer.vocabulary import Vocabulary

_SHARED: WeakKeyDictionary[Vocabulary, Lexicon] = WeakKeyDictionary()
_STRING_TEXT = re.compile(r'[^"\\\x00-\x1f\udc80-\udcff]+')


class Lexicon:
    """Which tokens can matter where.

    Attributes:
        longest: the most bytes in one token.
        usable: flags all but the control tokens.
        quoting: flags the tokens that hold a quote.
        closing: flags the tokens that could finish a tag.
        plain_in_string: whole characters that need no escape, which leave a JSON string as it was.
        plain_in_prose: tokens that can't begin a marker, which leave text as it was.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pieces = vocabulary.pieces
        self._text = b"".join(self._pieces)
        self._ends = np.cumsum([len(piece) for piece in self._pieces])
        self._starts = np.concatenate([[0], self._ends[:-1]])
        self.longest = int((self._ends - self._starts).max())
        self._sets: WeakValueDictionary[int, TokenSet] = WeakValueDictionary()
        self.usable = np.ones(vocabulary.size, np.bool_)
        self.usable[[i for i in vocabulary.control if i < vocabulary.size]] = False
        self.quoting = self.containing(b'"')
        self.closing = self.containing(b">")
        self.plain_in_prose = (self.usable & ~self.containing(b"<")).tobytes()
        texts = (piece.decode(errors="surrogateescape") for piece in self._pieces)
        plain = np.array([_STRING_TEXT.fullmatch(text) is not None for text in texts])
        self.plain_in_string = (self.usable & plain).tobytes()

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> Lexicon:
        if vocabulary not in _SHARED:
            _SHARED[vocabulary] = cls(vocabulary)
        return _SHARED[vocabulary]

    def containing(self, text: bytes, *, at_start: bool = False) -> Flags:
        """Flag the usable tokens that hold `text`."""
        haystack = np.frombuffer(self._text, np.uint8)
        found = (haystack[: len(haystack) - len(text) + 1] == text[0]).nonzero()[0]
        for offset, byte in enumerate(text[1:], 1):
            found = found[haystack[found + offset] == byte]
        tokens = self._ends.searchsorted(found, side="right")
        inside = found + len(text) <= self._ends[tokens]
        if at_start:
            inside &= found == self._starts[tokens]
        flags = np.zeros_like(self.usable)
        flags[tokens[inside]] = True
        return flags & self.usable

    def token_set(self, bitmask: bytes) -> TokenSet:
        """The usable tokens in an engine's bitmask. Equal bitmasks share one set."""
        # A keyed 64-bit hash stands for the bitmask, which is often far larger than its set.
        key = hash(bitmask)
        tokens = self._sets.get(key)
        if tokens is None:
            bits = np.frombuffer(bitmask, np.uint8)
            flags = np.unpackbits(bits, count=len(self.usable), bitorder="little").view(np.bool_)
            tokens = self._sets[key] = TokenSet.from_flags(flags & self.usable)
        return tokens
