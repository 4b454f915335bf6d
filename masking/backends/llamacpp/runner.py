"""The runner of a GGUF model."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from masking.backends.llamacpp.context import Chain, LlamaContext
from masking.backends.llamacpp.file import ModelFile
from masking.engine.runner import Chunk, KVCache, Runner, probe_ids
from masking.errors import MaskingError


class LlamaCache(KVCache):
    """A chain in the runner's shared context."""

    def __init__(self, runner: LlamaRunner, head: int | None) -> None:
        super().__init__(head, runner.context.croppable)
        # llama.cpp has no negative positions, so heads end at the window's size in place of 0.
        start = 0 if head is None else runner.capacity - head
        self.chain, self._runner, self._context = Chain(start, start), runner, runner.context

    @property
    def nbytes(self) -> int:
        fixed, per_token = self._runner.sizes
        return sum(fixed + per_token * len(c) for c in (self.chain, *self.checkpoints.values()))

    def detach(self, length: int) -> None:
        source = self.checkpoints.get(length, self.chain)
        self.chain = self._context.copy(source, source.start, source.start + length)

    def dump(self) -> dict[str, torch.Tensor]:
        return {"state": torch.from_numpy(self._context.state(self.chain))}

    def load(self, length: int, state: Mapping[str, torch.Tensor]) -> bool:
        self.chain = Chain(
            self.chain.start, self.chain.start + length, parked=state["state"].numpy()
        )
        return self._context.restore(self.chain)

    def _truncate(self, length: int) -> None:
        self._context.crop(self.chain, self.chain.start + length)

    def _snapshot(self) -> Chain:
        return self._context.copy(self.chain, self.chain.start, self.chain.stop)

    def _append_from(self, donor: LlamaCache, start: int, count: int) -> None:
        self._context.splice(self.chain, donor.chain, count)


class LlamaRunner(Runner):
    """llama.cpp takes the tokens of many sequences in one batch, with no padding.

    Attributes:
        sizes: the bytes that a chain takes for a recurrent state, and for each token.
    """

    capacity: int

    def __init__(self, file: ModelFile, window: int, threads: int) -> None:
        self.context, self._file = LlamaContext(file, window, threads), file
        self.width, self.capacity = file.width, window
        # This also shows that the model runs, and brings its weights into memory.
        chain, sizes = Chain(0, 0), []
        for _ in range(2):
            (logits,) = self.context.feed([(chain, [0], 1)])
            sizes.append(len(self.context.state(chain)))
        if torch.from_numpy(logits).isnan().any():
            raise MaskingError(f"{file.path!r} is damaged: its logits are not numbers.")
        self.sizes = 2 * sizes[0] - sizes[1], sizes[1] - sizes[0]

    def new_cache(self, head: int | None = None) -> LlamaCache:
        return LlamaCache(self, head)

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
