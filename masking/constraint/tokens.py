"""Sets of tokens, and the tables over a vocabulary that they are made from."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from string import ascii_letters
from typing import TypeAlias
from weakref import WeakValueDictionary, proxy

import numpy as np
from numpy.typing import NDArray

from masking.tokenizer.vocabulary import Vocabulary, once_per_vocabulary

Ids: TypeAlias = NDArray[np.intp]
Flags: TypeAlias = NDArray[np.bool_]
_ASCII = bytes(range(128))
_UNESCAPED = bytes(byte for byte in range(32, 256) if byte not in b'"\\')


class TokenSet:
    """An immutable set of tokens, stored as its members or as the rest, whichever are fewer.

    Most steps allow a handful of tokens, and text and strings ban a few thousand. Either way a
    mask is one fill or copy of the logits, and one short scatter.

    Attributes:
        ids: sorted. The members or, if `inverted`, the rest of the vocabulary.
        size: the vocabulary's size. No id past it is a member.
        only: the member, if there is just one.
        some: the lowest member.
    """

    __slots__ = ("__weakref__", "_sorted", "ids", "inverted", "only", "size", "some")

    def __init__(self, ids: Ids, size: int, inverted: bool = False) -> None:
        self.ids = ids
        self.size = size
        self.inverted = inverted
        self.only = int(ids[0]) if len(ids) == 1 and not inverted else None
        if inverted:
            self.some = int(np.append(ids != np.arange(len(ids)), True).argmax())
        else:
            self.some = int(ids[0]) if len(ids) else -1
        self._sorted = ids.data  # Bisecting the buffer is several times quicker than searchsorted.

    @classmethod
    def of(cls, members: Iterable[int], size: int) -> TokenSet:
        return cls(np.array(sorted(set(members)), np.intp), size)

    @classmethod
    def from_flags(cls, flags: Flags) -> TokenSet:
        inverted = bool(np.count_nonzero(flags) > len(flags) // 2 + 1)
        return cls((~flags if inverted else flags).nonzero()[0], len(flags), inverted)

    @classmethod
    def union(cls, *sets: TokenSet) -> TokenSet:
        size = sets[0].size
        if any(each.inverted for each in sets):
            return cls.from_flags(np.logical_or.reduce([each.to_array(size) for each in sets]))
        return cls(np.unique(np.concatenate([each.ids for each in sets])), size)

    def __len__(self) -> int:
        return self.size - len(self.ids) if self.inverted else len(self.ids)

    def __contains__(self, token: int) -> bool:
        at = bisect_left(self._sorted, token)
        listed = at < len(self._sorted) and self._sorted[at] == token
        return listed != self.inverted and 0 <= token < self.size

    def among(self, candidates: Flags) -> list[int]:
        """The members that are flagged in `candidates`."""
        if self.inverted:
            return (self.to_array(self.size) & candidates).nonzero()[0].tolist()
        return self.ids[candidates[self.ids]].tolist()  # type: ignore[no-any-return]

    def without(self, tokens: list[int]) -> TokenSet:
        if not tokens:
            return self
        flags = self.to_array(self.size)
        flags[tokens] = False
        return TokenSet.from_flags(flags)

    def to_array(self, width: int) -> Flags:
        """One flag for each of `width` logits."""
        flags = np.zeros(max(width, self.size), np.bool_)
        flags[: self.size] = self.inverted
        flags[self.ids] = not self.inverted
        return flags[:width]


class TokenTables:
    """Searches over all tokens of a vocabulary, precomputed so that no step loops over them.

    Attributes:
        longest: the most bytes in one token.
        usable: flags all but the control tokens.
        plain_before: for the first bytes of the markers in a string, flags the tokens that can't
            begin one or start an escape.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pieces = vocabulary.pieces
        self._text = b"".join(self._pieces)
        self._ends = np.fromiter(map(len, self._pieces), np.intp).cumsum()
        self._starts = np.concatenate([[0], self._ends[:-1]])
        self.longest = int((self._ends - self._starts).max())
        self._sets: WeakValueDictionary[int, TokenSet] = WeakValueDictionary()
        self.usable = np.ones(vocabulary.size, np.bool_)
        self.usable[[i for i in vocabulary.control if i < vocabulary.size]] = False
        self.containing = lru_cache(256)(self._containing)
        self._vocabulary = proxy(vocabulary)  # Or the cache would keep its own key alive.
        self._joined = self._pairs_in_tokens(vocabulary)
        self._word_end = self._word_ends(vocabulary)
        plain = self.made_of(_UNESCAPED, self.longest)
        for token in (plain & ~self.made_of(_ASCII, self.longest)).nonzero()[0].tolist():
            piece = self._pieces[token]  # It has to be whole characters.
            plain[token] = piece.decode(errors="ignore").encode() == piece
        plain[list(vocabulary.tags.values())] = False
        self._plain = plain
        self.plain_before = cache(self._plain_before)
        self.containing_any = cache(self._containing_any)

    def _plain_before(self, marks: bytes) -> bytes:
        flags: Flags = self._plain & ~self.containing_any(*(bytes([mark]) for mark in marks))
        return flags.tobytes()

    def _containing_any(self, *texts: bytes) -> Flags:
        flags: Flags = np.logical_or.reduce([*map(self.containing, texts)])
        return flags

    def _containing(self, text: bytes, *, at_start: bool = False) -> Flags:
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

    def completing(self, marker: bytes, before: bytes) -> Flags:
        """Flag the usable tokens that complete `marker` when they follow the text `before`."""
        flags = self.containing(marker)
        for length in range(1, len(marker)):
            if before.endswith(marker[:length]):
                flags = flags | self.containing(marker[length:], at_start=True)
        return flags

    def made_of(self, characters: bytes, most: int) -> Flags:
        """Flag the usable tokens that are up to `most` of these bytes."""
        foreign = ~np.isin(np.frombuffer(self._text, np.uint8), list(characters))
        count = np.concatenate([[0], foreign.cumsum()])
        pure: Flags = count[self._ends] == count[self._starts]
        short: Flags = self._ends - self._starts <= most
        return pure & short & self.usable

    def joins(self, left: int, right: int) -> bool:
        """Whether an ordinary token holds these bytes in a row. If not, one ends between them."""
        return bool(self._joined[left << 8 | right])

    def is_one_run(self, text: bytes) -> bool:
        """Whether `text` has no certain token boundary, so that what follows can change its split.

        `occurr` is split `occ|urr` before `ence`, but `oc|curr` before `ing`.
        """
        return all(map(self.joins, text, text[1:]))

    def first_token(self, before: bytes, text: bytes) -> int:
        """The token that the tokenizer starts `text` with, after a token that ends in `before`."""
        encode, pieces = self._vocabulary.encode, self._pieces
        left = len(before)
        for token in encode(before + text):
            if left == 0:
                return int(token)
            left -= len(pieces[token])
        return int(encode(text)[0])

    def first_words(self, lead: str, names: Sequence[str]) -> list[list[int]]:
        """For each name, the tokens of `lead` and its first word, or none if it has no second.

        What follows can't change them, since no token reaches from a word into its separator.
        """
        search = self._word_end.search
        words = [name[: found.end()] if (found := search(name)) else "" for name in names]
        distinct = list({*words} - {""})
        paths = self._vocabulary.encode_all([lead + word for word in distinct])
        tokens = {word: path[:-1] for word, path in zip(distinct, paths, strict=True)}
        return [tokens.get(word, []) for word in words]

    def token_set(self, bitmask: bytes) -> TokenSet:
        """The usable tokens in an engine's bitmask. Equal bitmasks share one set."""
        # A keyed 64-bit hash stands for the bitmask, which is often far larger than its set.
        key = hash(bitmask)
        tokens = self._sets.get(key)
        if tokens is None:
            tokens = self._sets[key] = self._decoded(np.frombuffer(bitmask, np.uint8))
        return tokens

    def _decoded(self, bits: NDArray[np.uint8]) -> TokenSet:
        size = len(self.usable)
        filled = bits.astype(np.bool_).nonzero()[0]
        if len(filled) > size // 256:
            flags = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
            return TokenSet.from_flags(flags & self.usable)
        # Most masks are nearly empty, and only their few bytes with a bit need unpacking.
        found = np.unpackbits(bits[filled], bitorder="little").nonzero()[0]
        ids = filled[found >> 3] << 3 | found & 7
        ids = ids[ids < size]
        return TokenSet(ids[self.usable[ids]], size)

    def _word_ends(self, vocabulary: Vocabulary) -> re.Pattern[str]:
        """Matches a letter and a separator that no token and no tag holds in a row."""
        tags, classes = " ".join(vocabulary.tags), []
        for mark in "_.-":
            free = (c for c in ascii_letters if not self.joins(ord(c), ord(mark)))
            if letters := "".join(c for c in free if c + mark not in tags):
                classes.append(f"[{letters}][{mark}]")
        return re.compile("|".join(classes) or "(?!)")

    def _pairs_in_tokens(self, vocabulary: Vocabulary) -> bytes:
        ordinary = self.usable.copy()
        ordinary[list(vocabulary.tags.values())] = False
        inside = np.repeat(ordinary, self._ends - self._starts)
        inside[self._ends - 1] = False
        text, pairs = np.frombuffer(self._text, np.uint8), np.zeros(1 << 16, np.bool_)
        at = inside.nonzero()[0]
        pairs[text[at].astype(np.intp) << 8 | text[at + 1]] = True
        return pairs.tobytes()


token_tables = once_per_vocabulary(TokenTables)
