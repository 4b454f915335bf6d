"""What the local engine needs of a runtime: a cache for each sequence, and a forward pass."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from masking.engine.core import Request
from masking.engine.memory import memory_beside
from masking.errors import MaskingError

# A pass on top of a cache takes an attention mask of its own length times the cache's.
LONGEST_CHUNK = 2048
SHORT_CHUNK = 256  # A CPU reads this many tokens in a few seconds.
PROBE_TOKENS = 16


class KVCache(ABC):
    """The keys and values of one sequence. A runtime supplies the tensors, and this the records.

    After a pass that failed or was interrupted, a cache is in an unknown state and is dropped.

    Args:
        start: the position of its first token. If the model's keys can't be moved, every head
            has to be computed to end at the same position.

    Attributes:
        ids: the tokens that it holds.
        croppable: whether it can drop its last tokens. One with a sliding window or a recurrent
            state can only go back to a checkpoint, or undo what it was fed since a `commit`.
        head: the length of the prompt's head, if the cache may be spliced.
        layout: only caches with the same one can take a prefix from each other.
        stale: the spans, in order, that were computed under another head.
        checkpoints: the runtime's snapshots, by length.
    """

    def __init__(self, head: int | None, croppable: bool, start: int) -> None:
        self.ids: list[int] = []
        self.head, self.croppable, self.layout = head, croppable, (start, croppable)
        self.stale: list[range] = []
        self.checkpoints: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self.ids)

    def __bool__(self) -> bool:
        return True

    @property
    def exact(self) -> int:
        """How many of its first tokens are as a fresh pass would compute them."""
        return self.stale[0].start if self.stale else len(self)

    def reachable(self, length: int) -> int:
        """How many tokens `fork(length)` keeps."""
        if self.croppable or length >= len(self):
            return min(length, len(self))
        return max((at for at in self.checkpoints if at <= length), default=0)

    def usable(self, shared: int, total: int) -> int:
        """How many tokens can serve a prompt of `total` that starts with its first `shared`."""
        # A cache holds no logits, so the prompt's last token is fed in any case.
        return self.reachable(min(shared, total - 1))

    def fork(self, length: int | None = None) -> Self:
        """An independent cache of all tokens, or of as many of the first `length` as can be had."""
        length = len(self) if length is None else self.reachable(length)
        twin = copy.copy(self)
        twin.detach(length)
        twin.forget(length)
        return twin

    def crop(self, length: int) -> None:
        """Drop all after the first `length` tokens, and as many of those as it has to."""
        if length >= len(self):
            return
        if self.croppable:
            self._truncate(kept := self.reachable(length))
        elif not (kept := self._undo(length)):
            self.detach(kept := self.reachable(length))
        self.forget(kept)

    def commit(self, *, undoable: bool) -> None:  # noqa: B027
        """Its tokens are final. With `undoable`, keep what `crop` needs to drop the next ones."""

    def checkpoint(self) -> None:
        """Let `fork` come back to here."""
        if not self.croppable and self.ids:
            self.checkpoints[len(self)] = self._snapshot()

    def branch(self, length: int) -> None:  # noqa: B027
        """Learn that many caches may come to share the first `length` tokens."""

    def splice(self, donor: Self, count: int) -> None:
        """Append the next `count` tokens of an aligned donor's history, without a pass."""
        start = len(self) - (self.head or 0) + (donor.head or 0)
        self._append_from(donor, start, count)
        self.stale.append(range(len(self), len(self) + count))
        self.ids += donor.ids[start : start + count]

    def forget(self, length: int) -> None:
        """Cut the records to `length`, in new containers."""
        self.ids = self.ids[:length]
        self.stale = [range(s.start, min(s.stop, length)) for s in self.stale if s.start < length]
        self.checkpoints = {at: kept for at, kept in self.checkpoints.items() if at <= length}

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that it keeps alive, checkpoints included."""

    @abstractmethod
    def align(self, donor: Self) -> Self:
        """Move its own keys or a copy of the donor's, so that both heads end at one position.

        Returns the donor to `splice` from.
        """

    @abstractmethod
    def detach(self, length: int) -> None:
        """Give a shallow copy tensors of its own, for a length that is `reachable`."""

    @abstractmethod
    def dump(self) -> dict[str, torch.Tensor] | None:
        """Its state as tensors on the CPU, if it can be put so."""

    @abstractmethod
    def load(self, length: int, state: Mapping[str, torch.Tensor]) -> bool:
        """Fill an empty cache with what `dump` gave at this length. False if it doesn't fit."""

    def _undo(self, length: int) -> int:
        """Go back to `length`, or else to the last commit. Returns which, or 0 for neither."""
        return 0

    @abstractmethod
    def _truncate(self, length: int) -> None: ...

    @abstractmethod
    def _snapshot(self) -> Any:
        """What `detach` needs to come back to this length."""

    @abstractmethod
    def _append_from(self, donor: Self, start: int, count: int) -> None: ...


class Chunk(NamedTuple):
    """One sequence's part of a forward pass."""

    cache: Any
    """A `KVCache` of the runner that is given the chunk."""
    ids: list[int]
    keep: int
    """After how many of the last ids the logits are wanted."""


class Runner(ABC):
    """A model in this process.

    Attributes:
        width: how many logits it gives for a position.
        capacity: the most tokens that a cache can hold, if the model fails on more.
        short_chunk: how many tokens make a pass that is short enough to wait for.
        generates_batches: whether `generate` gives a prompt the same turn among others as alone.
        stepwise: whether it needs a pass for each token, once a cache isn't empty.
        takes_trees: whether it has `score_tree`.
        shares_from: the length from which running forks share the memory of their common start.
    """

    width: int
    capacity: int | None = None
    short_chunk = SHORT_CHUNK
    generates_batches = True
    stepwise = False
    takes_trees = False
    shares_from: int | None = None

    @abstractmethod
    def new_cache(self, head: int | None = None) -> KVCache:
        """An empty cache. With `head`, one that can be spliced, if the model `splices`."""

    @abstractmethod
    def _forward(self, chunks: list[Chunk]) -> list[torch.Tensor]:
        """`forward`, which leaves the caches' `ids` as they are."""

    def _sees_only_distances(self) -> bool:
        """Whether the same tokens give the same logits wherever they stand."""
        return False

    @cached_property
    def splices(self) -> bool:
        return self._sees_only_distances()

    def layout(self, head: int | None) -> Hashable:
        """That of the cache for a request with this head."""
        return self.new_cache(head if head is not None and self.splices else None).layout

    def forward(self, chunks: list[Chunk]) -> list[torch.Tensor]:
        """Append each chunk to its cache, in one pass. Gives each one's logits: [keep, width]."""
        self.check_length(max(len(cache) + len(ids) for cache, ids, _ in chunks))
        logits = self._forward(chunks)
        for cache, ids, _ in chunks:
            cache.ids += ids
        return logits

    def score(self, cache: KVCache, ids: list[int], keep: int = 1) -> torch.Tensor:
        """Feed any number of ids to one cache. Gives the logits after the last `keep`."""
        whole = cache.ids + ids
        while (end := self.reach(cache, len(whole), LONGEST_CHUNK)) < len(whole) - keep:
            self.forward([Chunk(cache, whole[len(cache) : end], 0)])
        return self.forward([Chunk(cache, whole[len(cache) :], keep)])[0].float()

    def check_length(self, length: int) -> None:
        """Refuse a position that the model lacks. On a GPU or in C, that would end the process."""
        if self.capacity and length > self.capacity:
            raise MaskingError(
                f"This takes {length:,} tokens, and the model has only {self.capacity:,} "
                "positions. Shorten the messages, or list fewer tools."
            )

    def reach(self, cache: KVCache, total: int, most: int) -> int:
        """The length that one pass of about `most` tokens should get to, on the way to `total`."""
        return min(total, len(cache) + most)

    def spare_bytes(self) -> int:
        """The memory that its weights leave, where its idle caches are."""
        return memory_beside(0)

    def fits(self, lengths: list[int]) -> bool:
        """Whether there is memory for caches of these lengths to run side by side."""
        return True

    def shared_width(self, widths: list[int]) -> int:
        """The most tokens that a decoding sequence should feed, given what each would like to."""
        return max(widths)

    def delegates(self, request: Request) -> bool:
        """Whether the runtime's own loop has to choose this request's tokens, in `generate`."""
        return False

    def generate(self, requests: list[Request], caches: list[Any]) -> tuple[list[list[int]], bool]:
        """Each turn's ids, for requests of one call, and whether it went on from their caches.

        It may extend those, short of each prompt's last token.
        """
        raise NotImplementedError

    def score_tree(
        self, cache: Any, ids: list[int], sees: npt.NDArray[np.bool_], keep: int
    ) -> torch.Tensor:
        """Like `score`, but id i follows just the ids j with `sees[i, j]`, and none is kept."""
        raise NotImplementedError


def probe_ids(width: int) -> list[int]:
    """Some ids with which to find out whether a model sees only distances."""
    return [(n * 37 + 11) % min(width, 251) for n in range(PROBE_TOKENS)]
