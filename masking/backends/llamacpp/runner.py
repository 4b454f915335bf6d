"""The runner of a GGUF model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from masking.backends.llamacpp.context import Chain, Context
from masking.decoding.runner import Ints, Runner
from masking.errors import MaskingError

_BRIEF_PASS = 256


@dataclass(frozen=True)
class Sizes:
    """The bytes that a chain takes: some for each token, and some for a recurrent state."""

    per_token: int
    fixed: int


class LlamaRunner(Runner):
    """A chain in a shared context for each row. Rows are independent, so none needs padding."""

    ragged = True
    brief_pass = _BRIEF_PASS

    def __init__(self, context: Context, window: int, sizes: Sizes, first_position: int) -> None:
        self.context, self.sizes, self.first_position = context, sizes, first_position
        self.width, self.window, self.capacity = context.file.width, window, window
        self.croppable = context.croppable
        self.ids, self.chains = [[]], [Chain(first_position, first_position)]
        self.checkpoints: dict[int, Chain] = {}
        self._torn = False  # A pass was interrupted, so a chain may be ahead of `ids`.

    @property
    def nbytes(self) -> int:
        chains = [*self.chains, *self.checkpoints.values()]
        return sum(self.sizes.fixed + self.sizes.per_token * len(chain) for chain in chains)

    def usable(self, shared: int, total: int) -> int:
        return self._reachable(super().usable(shared, total))

    def check_length(self, length: int) -> None:
        if length > self.window:
            raise MaskingError(
                f"This takes {length:,} tokens, and the window holds {self.window:,}. Shorten "
                "the messages, list fewer tools, or give LlamaCpp a larger window (--window)."
            )

    def feed(
        self, chunks: Sequence[Sequence[int]], keep: int, extras: Sequence[Ints] = ()
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        self.check_length(max(len(a) + len(b) for a, b in zip(self.ids, chunks, strict=True)))
        self._torn = True
        logits = self.context.feed(self.chains, chunks, keep)
        for before, chunk in zip(self.ids, chunks, strict=True):
            before.extend(chunk)
        self._torn = False
        return torch.from_numpy(logits), [torch.from_numpy(extra) for extra in extras]

    def select(self, rows: Sequence[int]) -> None:
        self.chains = [self._copy(row, len(self.ids[row])) for row in rows]
        self.ids = [list(self.ids[row]) for row in rows]

    def take_back(self, lengths: Sequence[int]) -> None:
        for row, length in enumerate(lengths):
            if self._torn or length < len(self.ids[row]):
                self._shorten(row, self._reachable(length, row))

    def rewind(self, length: int) -> None:
        self.take_back([length])

    def checkpoint(self, keeping: set[int] | None = None) -> None:
        if not self.croppable:
            older = self.checkpoints.items()
            kept = {at: chain for at, chain in older if keeping is None or at in keeping}
            self.checkpoints = {**kept, len(self): self._copy(0, len(self))}

    def branch(self, length: int, row: int = 0) -> LlamaRunner:
        length = self._reachable(length, row)
        twin = LlamaRunner(self.context, self.window, self.sizes, self.first_position)
        twin.ids, twin.chains = [self.ids[row][:length]], [self._start_of(row, length)]
        twin.checkpoints = {at: kept for at, kept in self.checkpoints.items() if at <= length}
        return twin

    def dump(self) -> dict[str, torch.Tensor]:
        return {"state": torch.from_numpy(self.context.state(self.chains[0]))}

    def load(self, ids: Sequence[int], state: Mapping[str, torch.Tensor]) -> bool:
        start = self.first_position
        chain = self.context.from_state(state["state"].numpy(), start, start + len(ids))
        if chain is not None:
            self.ids, self.chains = [list(ids)], [chain]
            self.checkpoint()
        return chain is not None

    def splice(self, other: Runner, count: int) -> None:
        assert isinstance(other, LlamaRunner)
        start = self.first_position + len(self) - other.first_position
        self._torn = True
        self.context.splice(self.chains[0], other.chains[0], count)
        self.ids[0] += other.ids[0][start : start + count]
        self._torn = False

    def _shorten(self, row: int, length: int) -> None:
        self._torn = True
        if self.croppable:
            self.context.crop(self.chains[row], self.first_position + length)
        else:
            self.chains[row] = self._start_of(row, length)
        del self.ids[row][length:]
        self.checkpoints = {at: kept for at, kept in self.checkpoints.items() if at <= length}
        self._torn = False

    def _reachable(self, length: int, row: int = 0) -> int:
        """Where `rewind` gets to."""
        length = min(length, len(self.ids[row]))
        if self.croppable or (length == len(self.ids[row]) and not self._torn):
            return length
        return max((at for at in self.checkpoints if at <= length), default=0)

    def _start_of(self, row: int, length: int) -> Chain:
        """A new chain with a row's first ids. `length` is reachable."""
        if kept := self.checkpoints.get(length):
            return self.context.copy(kept, kept.start, kept.stop)
        return self._copy(row, length)

    def _copy(self, row: int, length: int) -> Chain:
        start = self.first_position
        return self.context.copy(self.chains[row], start, start + length)
