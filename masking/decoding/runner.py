"""What the loop needs of a local model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from masking.errors import MaskingError
from masking.turn import Progress

Ints: TypeAlias = npt.NDArray[np.int64]
Flags: TypeAlias = npt.NDArray[np.bool_]

# A pass on top of a cache takes an attention mask of its own length times the cache's.
LONGEST_PASS = 2048


class Runner(ABC):
    """A model with a KV cache. It feeds ids, one list for each row, and takes them back again.

    Only full-attention layers can drop their last tokens. A sliding window or a recurrent state
    has to go back to a copy, which `checkpoint` makes.

    Attributes:
        ids: what each row holds. A new runner has one empty row.
        width: how many logits the model gives for a position.
        croppable: whether any number of tokens can be taken back.
        ragged: whether rows can move at their own pace, with masked gaps between their tokens.
        takes_trees: whether it has `score_tree`.
        capacity: the most ids that a row can hold, if the model fails on more.
        brief_pass: how many tokens make a pass that is short enough to wait for.
    """

    ids: list[list[int]]
    width: int
    croppable: bool
    ragged = False
    takes_trees = False
    capacity: int | None = None
    brief_pass = LONGEST_PASS

    def __len__(self) -> int:
        """How many ids the first row holds."""
        return len(self.ids[0])

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that its cache and checkpoints keep alive."""

    @abstractmethod
    def feed(
        self, chunks: Sequence[Sequence[int]], keep: int, extras: Sequence[Ints] = ()
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """One forward pass, with the chunks padded on the left.

        Returns the logits of the last `keep` columns, and `extras` on the same device. They
        travel with the inputs, so that a step makes one transfer.
        """

    @abstractmethod
    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order. A row may be named more than once."""

    @abstractmethod
    def take_back(self, lengths: Sequence[int]) -> None:
        """Shorten each row of a croppable cache to at most its length."""

    @abstractmethod
    def rewind(self, length: int) -> None:
        """Shorten the only row to `length`, or to the last checkpoint before it if it must be.

        This also mends what an interrupted pass left behind.
        """

    @abstractmethod
    def checkpoint(self, keeping: set[int] | None = None) -> None:
        """Let `rewind` come back to here. `keeping` frees the checkpoints at other lengths."""

    @abstractmethod
    def branch(self, length: int, row: int = 0) -> Runner:
        """An independent runner with as much of this row's first `length` ids as can be had."""

    @abstractmethod
    def dump(self) -> dict[str, torch.Tensor] | None:
        """The only row's cache as tensors on the CPU, if it can be put so."""

    @abstractmethod
    def load(self, ids: Sequence[int], state: Mapping[str, torch.Tensor]) -> bool:
        """Fill an empty runner with what `dump` gave for these ids. False if it doesn't fit."""

    def splice(self, other: Runner, count: int) -> None:
        """Take over what `other` holds at this row's next `count` positions, without a pass."""
        raise NotImplementedError

    def usable(self, shared: int, total: int) -> int:
        """How many ids can serve a prompt of `total` that starts with its first `shared`."""
        return min(shared, total - 1)  # A cache holds no logits, so the last token is fed again.

    def next_length(self, total: int, most: int) -> int:
        """How far one pass of about `most` tokens should get, on the way to a length of `total`."""
        return min(total, len(self) + most)

    def read(
        self, prompt: Sequence[int], end: int, most: int, *, whole: bool = True
    ) -> Iterator[Progress]:
        """Feed the only row up to `prompt[:end]`. Unless `whole`, the last pass is left undone."""
        while len(self) < end and ((stop := self.next_length(end, most)) < end or whole):
            self.feed([prompt[len(self) : stop]], 1)
            yield Progress(stop, len(prompt))

    def score(self, ids: Sequence[int], keep: int = 1) -> torch.Tensor:
        """Feed the only row, and give the logits after its last `keep` ids: [keep, width]."""
        start = len(self)
        if len(ids) > LONGEST_PASS:
            whole = [*self.ids[0], *ids]
            for _ in self.read(whole, len(whole) - keep, LONGEST_PASS, whole=False):
                pass
        return self.feed([ids[len(self) - start :]], keep)[0][0].float()

    def score_tree(self, ids: Sequence[int], sees: Flags, keep: int) -> torch.Tensor:
        """Like `score`, but id i follows just the ids j with `sees[i, j]`, and none is kept."""
        raise NotImplementedError

    def check_width(self, width: int) -> None:
        """Refuse a mask whose tokens go up to `width`, if the model's don't."""
        if self.width < width:
            raise MaskingError(
                f"The model has {self.width} tokens, but the mask's tokenizer has {width}. "
                "Give the mask the model's own tokenizer."
            )

    def check_length(self, length: int) -> None:
        """Refuse more tokens than the model has positions for."""
        if self.capacity and length > self.capacity:
            raise MaskingError(
                f"This takes {length:,} tokens, and the model has only {self.capacity:,} "
                "positions. Shorten the messages, or list fewer tools."
            )


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many ids two sequences start with in common."""
    length = min(len(a), len(b))
    a, b = (a, b[:length]) if len(a) == length else (a[:length], b)
    if a == b:
        return length
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=True)) if x != y), length)
