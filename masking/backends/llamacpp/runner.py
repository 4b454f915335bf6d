"""The runner of a GGUF model."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property
from math import inf

import torch

from masking.backends.llamacpp.cells import SHORTEST_TRUNK, Chain, Commit
from masking.backends.llamacpp.context import LlamaContext
from masking.backends.llamacpp.file import ModelFile
from masking.engine.memory import memory_beside
from masking.engine.runner import Chunk, KVCache, Runner, probe_ids
from masking.errors import MaskingError

_SHIFT = 1000  # Far enough for a wrong rotation to show.


class LlamaCache(KVCache):
    """A chain in the runner's shared context."""

    def __init__(self, runner: LlamaRunner, head: int | None) -> None:
        # llama.cpp has no negative positions, so a head that may move needs room before it.
        start = 0 if head is None else runner.capacity - (0 if runner.shifts else head)
        super().__init__(head, runner.context.croppable, start)
        self.chain, self._runner, self._context = Chain(start, start), runner, runner.context
        self._cells = runner.context.cells
        self._unmoved: Chain | None = None  # Its head, before `align` moved that.

    @property
    def nbytes(self) -> int:
        chains = filter(None, (self.chain, self._unmoved, *self.checkpoints.values()))
        return sum(self._runner.nbytes(len(chain)) for chain in chains)

    def commit(self, *, undoable: bool) -> None:
        chain = self.chain
        if not undoable or self.croppable or not self.ids:
            chain.commit = None
        elif not chain.commit or chain.commit.stop != chain.stop:
            chain.commit = Commit(chain.stop)

    def branch(self, length: int) -> None:
        self._cells.branch(self.chain, self.chain.start + length)

    def align(self, donor: LlamaCache) -> LlamaCache:
        """The shorter of the two moves, as a copy.

        A long head may share its cells with other conversations. A long history has seen many
        lists, and to move it for each would add up the rounding of its keys.
        """
        ours, theirs = (one.chain.start + (one.head or 0) for one in (self, donor))
        if ours == theirs:
            return donor
        if len(self) <= donor.chain.stop - theirs:
            moved = self._context.shifted(self.chain, self.chain.start, theirs - ours)
            self.chain, self._unmoved = moved, self.chain
            return donor
        history = copy.copy(donor)
        history.chain = self._context.shifted(donor.chain, theirs, ours - theirs)
        history.ids, history.head = donor.ids[donor.head :], 0
        return history

    def detach(self, length: int) -> None:
        source = self.checkpoints.get(length, self.chain)
        if self._unmoved and length <= self.exact:
            source, self._unmoved = self._unmoved, None
        self.chain = self._cells.copy(source, source.start, source.start + length)

    def dump(self) -> dict[str, torch.Tensor]:
        return {"state": torch.from_numpy(self._cells.state(self.chain))}

    def load(self, length: int, state: Mapping[str, torch.Tensor]) -> bool:
        self.chain = Chain(
            self.chain.start, self.chain.start + length, parked=state["state"].numpy()
        )
        return self._cells.restore(self.chain)

    def _undo(self, length: int) -> int:
        return len(self.chain) if self._cells.undo(self.chain, self.chain.start + length) else 0

    def _truncate(self, length: int) -> None:
        self._cells.crop(self.chain, self.chain.start + length)

    def _snapshot(self) -> Chain:
        return self._cells.copy(self.chain, self.chain.start, self.chain.stop)

    def _append_from(self, donor: LlamaCache, start: int, count: int) -> None:
        self._cells.splice(self.chain, donor.chain, count)


class LlamaRunner(Runner):
    """llama.cpp takes the tokens of many sequences in one batch, with no padding.

    Args:
        batch_bytes: for the running sequences, if that isn't what one window takes.

    Attributes:
        size: how many tokens its context holds.
    """

    capacity: int

    def __init__(
        self, file: ModelFile, window: int, threads: int, batch_bytes: int | None = None
    ) -> None:
        self.context, self._file = LlamaContext(file, window, threads), file
        self.width, self.capacity = file.width, window
        self.shares_from = SHORTEST_TRUNK if self.context.croppable else None
        # This also shows that the model runs, and brings its weights into memory.
        chain, sizes = Chain(0, 0), []
        for _ in range(2):
            (logits,) = self.context.feed([(chain, [0], 1)])
            sizes.append(self.context.cells.sizes(chain))
        if torch.from_numpy(logits).isnan().any():
            raise MaskingError(f"{file.path!r} is damaged: its logits are not numbers.")
        (one, own_of_one), (two, own_of_two) = sizes
        self._sizes = 2 * one - two, two - one, own_of_two - own_of_one
        self.size, self._batch_bytes = window, inf if batch_bytes is None else batch_bytes
        if batch_bytes and (windows := batch_bytes / self.nbytes(window)) > 1:
            self.size = int(window * min(windows, self.context.most_chains))
            del self.context  # Its memory is free before the larger one takes its own.
            self.context = LlamaContext(file, self.size, threads)

    def fits(self, lengths: list[int]) -> bool:
        has_room = len(lengths) <= self.context.most_chains and sum(lengths) <= self.size
        return has_room and sum(map(self.nbytes, lengths)) <= self._batch_bytes

    def nbytes(self, length: int) -> int:
        """What a chain of this length takes. Sliding layers hold no more than their window."""
        fixed, per_token, in_windows = self._sizes
        return fixed + per_token * length - in_windows * max(0, length - self._file.sliding_window)

    def spare_bytes(self) -> int:
        file = self._file  # Chains are parked in ordinary memory, also from a GPU.
        return memory_beside(0 if file.on_gpu else file.api.llama_model_size(file.model))

    def new_cache(self, head: int | None = None) -> LlamaCache:
        return LlamaCache(self, head)

    @cached_property
    def shifts(self) -> bool:
        """Whether llama.cpp can move this model's keys to other positions, and does it right."""
        if not self.context.can_shift:
            return False
        ids, chains = probe_ids(self.width), [Chain(first, first) for first in (0, 1)]
        first, second = ids[: len(ids) // 2], ids[len(ids) // 2 :]
        self.context.feed([(chain, first, 0) for chain in chains])
        chains.append(self.context.shifted(chains[0], 0, _SHIFT))
        rows = self.context.feed([(chain, second, len(second)) for chain in chains])
        usual, next_to_usual, moved = map(torch.from_numpy, rows)
        rounding = torch.dist(usual, next_to_usual)
        return bool(torch.dist(usual, moved) <= 4 * rounding + 1e-6 * usual.norm())

    def _forward(self, chunks: list[Chunk]) -> list[torch.Tensor]:
        rows = [(cache.chain, ids, keep) for cache, ids, keep in chunks]
        return [torch.from_numpy(logits) for logits in self.context.feed(rows)]

    def _sees_only_distances(self) -> bool:
        api, file = self._file.api, self._file
        # A table of positions isn't probed: an index outside it ends the process.
        rotary = api.llama_model_rope_type(file.model) != api.LLAMA_ROPE_TYPE_NONE
        family = file.metadata("general.architecture")
        scale = float(file.metadata(f"{family}.attention.temperature_scale") or 0)
        if not self.context.croppable or not rotary or scale:
            return False
        ids = probe_ids(self.width)
        usual, shifted, far, next_to_far = (
            torch.from_numpy(self.context.feed([(Chain(first, first), ids, len(ids))])[0])
            for first in (0, 1, 2 * self.capacity, 2 * self.capacity + 1)
        )
        # Keys and activations are rounded, and a shift by one position shows by how much.
        rounding = torch.dist(usual, shifted) + torch.dist(far, next_to_far)
        return bool(torch.dist(usual, far) <= 4 * rounding + 1e-6 * usual.norm())
