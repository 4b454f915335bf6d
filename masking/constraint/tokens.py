"""Sets of token ids, in the form that is quickest to apply to logits."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = NDArray[np.intp]
Flags: TypeAlias = NDArray[np.bool_]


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
