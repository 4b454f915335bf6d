"""A llama.cpp context, and the calls of its model on any number of chains."""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from masking.backends.llamacpp.cells import Cells, Chain, pointer
from masking.backends.llamacpp.file import ModelFile, created
from masking.errors import MaskingError

Logits: TypeAlias = npt.NDArray[np.float32]

_BATCH = 512  # Tokens in one call of llama.cpp. An interrupt is noticed between two calls.
_BATCH_ON_A_CPU = 128  # Attention then takes memory for this many tokens times the context.
_BFLOAT16 = 30  # GGML_TYPE_BF16
_NO_FREE_CELLS = 1  # A result of llama_decode.
# A recurrent state or a sliding window takes memory for each sequence id, used or not.
_SLOTS, _SLOTS_WITH_OWN_STATE = 64, 4
_LONG_CHUNK = 64  # On a CPU, so many tokens gain nothing from sharing a call with others.


class _Token(NamedTuple):
    chain: Chain
    id: int
    logits: Logits | None
    """Where the logits after it are to be written."""


class LlamaContext:
    """Any number of threads can share one.

    Attributes:
        croppable: whether a chain can lose any of its positions. With a recurrent state or a
            sliding window, it can only be copied whole, or `undo` its latest passes.
        cells: holds the chains.
        can_shift: whether llama.cpp offers to move a chain to other positions.
        most_chains: how many can run side by side, with sequence ids left for their trunks.
    """

    def __init__(self, file: ModelFile, cells: int, threads: int) -> None:
        self.file, self._api = file, (api := file.api)
        self.croppable = not (file.is_recurrent or file.sliding_window)
        slots = _SLOTS if self.croppable else _SLOTS_WITH_OWN_STATE
        self.most_chains = slots // 2 - 1 if self.croppable else slots
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = cells, slots
        # Under a sliding window, a call that llama.cpp has to split can give inexact logits.
        settings.n_batch = settings.n_ubatch = _BATCH if file.on_gpu else _BATCH_ON_A_CPU
        settings.n_threads = settings.n_threads_batch = threads
        settings.kv_unified = True  # Else copying a part of a sequence ends the process.
        settings.swa_full = False
        if not file.on_gpu:
            # On a CPU, flash attention has no fast kernel for the narrow passes that decode a turn.
            settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
            # Attention is faster in bfloat16, which rounds no more than such a model does already.
            features = api.llama_print_system_info() if file.is_coarse else b""
            if b"AVX2 = 1" in features:
                settings.type_k = _BFLOAT16
            if b"AVX512_BF16 = 1" in features:
                settings.type_v = _BFLOAT16
        self._context = created(
            lambda: api.llama_init_from_model(file.model, settings),
            f"Can't run {file.path!r} with a window of {cells:,} tokens",
            "If memory is short, pass a smaller window or fewer gpu_layers.",
        )
        weakref.finalize(self, _free, file, self._context).atexit = False
        if not (memory := api.llama_get_memory(self._context)):
            raise MaskingError(f"{file.path!r} doesn't generate text. Give a chat model.")
        self.can_shift = self.croppable and api.llama_memory_can_shift(memory)
        self._batch = api.llama_n_batch(self._context)
        self.cells = Cells(file, self._context, slots)

    def feed(self, rows: Sequence[tuple[Chain, Sequence[int], int]]) -> list[Logits]:
        """Extend each chain by its ids. Gives the logits after its last so many: [keep, width]."""
        logits = [np.empty((keep, self.file.width), np.float32) for _, _, keep in rows]
        for chain, _, _ in rows:
            if chain.commit and chain.commit.stop == chain.stop and chain.commit.state is None:
                # A window needs no copy, unless another chain may take the cells that leave it.
                chain.commit.saves = self.file.is_recurrent or len(rows) > 1
        # A long chunk goes on its own, so that it can be spared the cells of the others.
        calls: dict[Chain | None, list[_Token]] = defaultdict(list)
        for own, (chain, ids, keep) in zip(logits, rows, strict=True):
            calls[chain if len(ids) >= _LONG_CHUNK and not self.file.on_gpu else None] += (
                _Token(chain, token, own[column] if column >= 0 else None)
                for column, token in enumerate(ids, keep - len(ids))
            )
        for tokens in calls.values():
            for start in range(0, len(tokens), self._batch):
                with self.cells.lock:
                    self._decode(tokens[start : start + self._batch])
        return logits

    def shifted(self, chain: Chain, start: int, by: int) -> Chain:
        """A copy of the positions from `start` on, with its keys rotated to stand `by` later."""
        with self.cells.lock:
            part = self.cells.moved(chain, start, by)
            # Only the next call rotates the keys, and they must not be parked before that.
            stop = part.stop
            self._call_model([_Token(part, 0, None)])
        self.cells.crop(part, stop)
        return part

    def _decode(self, tokens: Sequence[_Token]) -> None:
        chains = list(dict.fromkeys(token.chain for token in tokens))
        if self.cells.make_room(chains, len(tokens), lambda: self._call_model(tokens)):
            return
        # The rows of a batch don't fit side by side, so they take turns.
        middle = next(at for at, t in enumerate(tokens) if t.chain is chains[len(chains) // 2])
        self._decode(tokens[:middle])
        self._decode(tokens[middle:])

    def _call_model(self, tokens: Sequence[_Token]) -> bool:
        """False if there are too few free cells, and then nothing has changed."""
        positions = {chain: itertools.count(chain.stop) for chain, _, _ in tokens}
        rows = [(id_, next(positions[chain]), 1, chain.slot) for chain, id_, _ in tokens]
        ids, at, ones, slots = np.array(rows, np.int32).T.copy()
        slot_addresses = slots.ctypes.data + slots.itemsize * np.arange(len(tokens), dtype=np.uintp)
        wanted = np.array([token.logits is not None for token in tokens], np.int8)
        batch = self._api.llama_batch(
            n_tokens=len(tokens),
            token=pointer(ids),
            pos=pointer(at),
            n_seq_id=pointer(ones),
            seq_id=pointer(slot_addresses, ctypes.POINTER(ctypes.c_int32)),
            logits=pointer(wanted, ctypes.c_int8),
        )
        result = self._api.llama_decode(self._context, batch)
        if result == _NO_FREE_CELLS:
            return False
        if result:
            raise MaskingError(
                f"llama.cpp failed to run {self.file.path!r} (error {result}). If memory is "
                "short, pass a smaller window or fewer gpu_layers."
            )
        for index, (chain, _, logits) in enumerate(tokens):
            chain.stop += 1
            if logits is not None:
                address = self._api.llama_get_logits_ith(self._context, index)
                ctypes.memmove(logits.ctypes.data, address, logits.nbytes)
        return True


def _free(file: ModelFile, context: int) -> None:
    """Holding `file` keeps the model alive until its context is gone."""
    file.api.llama_free(context)
