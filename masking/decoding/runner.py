"""What the loop needs of a local model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from masking.errors import MaskingError

Ints: TypeAlias = npt.NDArray[np.int64]
Flags: TypeAlias = npt.NDArray[np.bool_]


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
    """

    ids: list[list[int]]
    width: int
    croppable: bool
    ragged = False
    takes_trees = False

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

    def score(self, ids: Sequence[int], keep: int = 1) -> torch.Tensor:
        """Feed the only row, and give the logits after its last `keep` ids: [keep, width]."""
        return self.feed([ids], keep)[0][0].float()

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


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many ids two sequences start with in common."""
    length = min(len(a), len(b))
    a, b = (a, b[:length]) if len(a) == length else (a[:length], b)
    if a == b:
        return length
    return next((at for at, (x, y) in enumerate(zip(a, b, strict=True)) if x != y), length)
