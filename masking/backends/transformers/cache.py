"""The runner of a transformers model."""

from __future__ import annotations

import copy
import inspect
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from masking.backends.transformers.layers import GrowingLayer, copy_layer, copy_past, is_plain_layer
from masking.backends.transformers.saving import dump_layers, load_layers
from masking.backends.transformers.traits import Traits
from masking.decoding.runner import Flags, Ints, Runner

_BRIEF_ON_A_CPU = 256


class KVCache(Runner):
    """A model with a `DynamicCache`, and a record of which ids that holds.

    Args:
        first_position: makes it one that can be spliced, whose sliding windows keep every token.
    """

    def __init__(self, model: Any, traits: Traits, first_position: int | None = None) -> None:
        core = traits.core
        self.model, self.first_position = model, first_position or 0
        self.past: Any = DynamicCache(config=core.config)
        whole = (
            {DynamicLayer} if first_position is None else {DynamicLayer, DynamicSlidingWindowLayer}
        )
        self.past.layers = [
            GrowingLayer() if type(old) in whole else old for old in self.past.layers
        ]
        self.capacity = traits.capacity
        if self.device.type == "cpu":
            self.brief_pass = _BRIEF_ON_A_CPU
        # Under LongRoPE a cache has the long rotation exactly if it holds more ids than this.
        self._long_after: int = traits.long_after or sys.maxsize
        self.ids = [[]]
        self._takes = set(inspect.signature(core.forward).parameters)
        self.width = core.config.get_text_config().vocab_size
        self.croppable = all(map(is_plain_layer, self.past.layers))
        self.ragged = (
            self.croppable and "position_ids" in self._takes and core.is_backend_compatible()
        )
        attention = core.config.get_text_config()._attn_implementation
        any_mask = attention in ("sdpa", "eager")
        self.takes_trees = self.ragged and any_mask and not traits.long_after
        # transformers' Mamba-1 scan silently drops the cached state when given several tokens.
        self._stepwise = not self.croppable and any(hasattr(m, "dt_proj") for m in core.modules())
        self._held = np.ones((1, 0), dtype=bool)  # [row, column]: False in padding and gaps.
        self._checkpoints: dict[int, dict[int, Any]] = {}
        self._torn = False  # A pass was interrupted, so the layers may disagree.
        self.checkpoint()

    @property
    def device(self) -> torch.device:
        """Where inputs go. A model with offloaded weights fetches them from the CPU itself."""
        device: torch.device = self.model.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def nbytes(self) -> int:
        saved = [layer for layers in self._checkpoints.values() for layer in layers.values()]
        tensors = _tensors([vars(layer) for layer in (*self.past.layers, *saved)])
        # A cropped tensor is a view, and keeps all of its storage alive.
        storages = [tensor.untyped_storage() for tensor in tensors]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def usable(self, shared: int, total: int) -> int:
        length = self._reachable(super().usable(shared, total))
        return 0 if length <= self._long_after < total else length

    def next_length(self, total: int, most: int) -> int:
        if self._stepwise and not len(self):
            return total
        length = super().next_length(total, most)
        return max(length, self._long_after + 1) if total > self._long_after else length

    def feed(
        self, chunks: Sequence[Sequence[int]], keep: int, extras: Sequence[Ints] = ()
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        self.check_length(max(len(a) + len(b) for a, b in zip(self.ids, chunks, strict=True)))
        if len(chunks) == 1 and len(self) <= self._long_after < len(self) + len(chunks[0]):
            return self._feed_past_short_rotation(chunks[0], keep, extras)
        if self._stepwise and self._held.size and max(map(len, chunks)) > 1:
            return self._feed_stepwise(chunks, keep, extras)
        return self._feed(chunks, keep, extras)

    def _feed(
        self, chunks: Sequence[Sequence[int]], keep: int, extras: Sequence[Ints]
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        shape = (len(chunks), max(map(len, chunks)))
        ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        real = np.zeros(shape, dtype=bool)
        for row, (chunk, before) in enumerate(zip(chunks, self.ids, strict=True)):
            columns = slice(shape[1] - len(chunk), None)
            ids[row, columns], real[row, columns] = chunk, True
            positions[row, columns] = np.arange(len(before), len(before) + len(chunk))
        held = np.concatenate([self._held, real], axis=1)
        inputs = {"input_ids": ids, "position_ids": positions + self.first_position}
        # A model without attention needs to know of padding only while it is fed that padding.
        if not (real if all(self.past.is_linear) else held).all():
            inputs["attention_mask"] = held.astype(np.int64)
        sent = _upload([*inputs.values(), *extras], self.device)
        self._torn = True
        logits = self._forward(dict(zip(inputs, sent, strict=False)), keep)
        self._held = held
        for before, chunk in zip(self.ids, chunks, strict=True):
            before.extend(chunk)
        self._torn = False
        return logits, sent[len(inputs) :]

    def score_tree(self, ids: Sequence[int], sees: Flags, keep: int) -> torch.Tensor:
        self.check_length(len(self) + int(sees.sum(axis=1).max()))
        length, dtype = len(self), self.model.dtype
        hidden = torch.from_numpy(np.pad(~sees, ((0, 0), (length, 0))))
        inputs = {
            "input_ids": torch.tensor([ids]),
            "position_ids": torch.from_numpy(length + sees.sum(axis=1) - 1)[None],
            "attention_mask": hidden[None, None].to(dtype) * torch.finfo(dtype).min,
        }
        logits = self._forward({name: t.to(self.device) for name, t in inputs.items()}, keep)
        self.rewind(length)
        return logits[0]

    @torch.no_grad()
    def _forward(self, inputs: dict[str, torch.Tensor], keep: int) -> torch.Tensor:
        """Call the model, and leave the record of what the cache holds to the caller."""
        keywords: dict[str, Any] = {**inputs, "logits_to_keep": keep}
        for name in {"position_ids", "logits_to_keep"} - self._takes:
            del keywords[name]
        logits: torch.Tensor = self.model(**keywords, cache=self.past, use_cache=True).logits
        # A model that is spread over devices may answer from another one than it is fed on.
        return logits[:, -keep:].to(self.device)

    def select(self, rows: Sequence[int]) -> None:
        if self._held.size:
            self.past.reorder_cache(torch.tensor(rows, device=self.device))
        self.ids = [list(self.ids[row]) for row in rows]
        self._held = self._held[list(rows)]

    def take_back(self, lengths: Sequence[int]) -> None:
        if all(len(ids) <= length for ids, length in zip(self.ids, lengths, strict=True)):
            return
        if len(self.ids) == 1 and self._held.all():
            self.rewind(lengths[0])
            return
        for held, ids, length in zip(self._held, self.ids, lengths, strict=True):
            del ids[length:]
            held[np.flatnonzero(held)[length:]] = False
        self._crop(int(np.flatnonzero(self._held.any(axis=0))[-1]) + 1)

    def rewind(self, length: int) -> None:
        length = self._reachable(length)
        if not self.croppable and (self._torn or length < len(self)):
            self._torn = True
            self._checkpoints = {at: kept for at, kept in self._checkpoints.items() if at <= length}
            for index, layer in self._checkpoints[length].items():
                self.past.layers[index] = copy_layer(layer)
        del self.ids[0][length:]
        self._held = np.ones((1, length), dtype=bool)
        self._crop(length)
        self._torn = False

    def checkpoint(self, keeping: set[int] | None = None) -> None:
        older = {
            at: c for at, c in self._checkpoints.items() if keeping is None or at in {0, *keeping}
        }
        layers = enumerate(self.past.layers)
        kept = {index: copy_layer(layer) for index, layer in layers if not is_plain_layer(layer)}
        self._checkpoints = {**older, len(self.ids[0]): kept}  # A new dict: branches share the old.

    def branch(self, length: int, row: int = 0) -> KVCache:
        alone = len(self.ids) == 1 and self._held.all()
        if not alone and not self.croppable:
            length = 0
        twin = copy.copy(self)
        twin.past, twin.ids = copy_past(self.past), [self.ids[row][:]]
        if length and not alone:
            columns = torch.from_numpy(np.flatnonzero(self._held[row]))
            for layer in (layer for layer in twin.past.layers if layer.is_initialized):
                layer.keys = layer.keys[row : row + 1, :, columns]
                layer.values = layer.values[row : row + 1, :, columns]
        twin.rewind(length)
        return twin

    def dump(self) -> dict[str, torch.Tensor] | None:
        return dump_layers(self.past.layers)

    def load(self, ids: Sequence[int], state: Mapping[str, torch.Tensor]) -> bool:
        load_layers(self.past.layers, state)
        self.ids, self._held = [list(ids)], np.ones((1, len(ids)), dtype=bool)
        self.checkpoint()
        return True

    def splice(self, other: Runner, count: int) -> None:
        assert isinstance(other, KVCache)
        start = self.first_position + len(self) - other.first_position
        columns = slice(start, start + count)
        for ours, theirs in zip(self.past.layers, other.past.layers, strict=True):
            if theirs.is_initialized:  # A layer that shares another's keys and values has none.
                ours.update(theirs.keys[..., columns, :], theirs.values[..., columns, :])
        self.ids[0] += other.ids[0][columns]
        self._held = np.ones((1, len(self)), dtype=bool)

    def adopt(self, past: Any, ids: list[list[int]], held: Flags) -> None:
        """Take over a cache that `model.generate` has filled with `ids`, in the `held` columns."""
        self._torn = True
        self.past = past
        self.ids, self._held = ids, held
        self._torn = False

    def _reachable(self, length: int) -> int:
        """Where `rewind` gets to."""
        length = min(length, len(self))
        if not self.croppable and (self._torn or length < len(self)):
            length = max(at for at in self._checkpoints if at <= length)
        return 0 if length <= self._long_after < len(self) else length

    def _feed_past_short_rotation(
        self, chunk: Sequence[int], keep: int, extras: Sequence[Ints]
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """As Phi-3's `generate` does, compute all again at the first token past the length."""
        whole = [*self.ids[0], *chunk]
        long, short = min(keep, len(whole) - self._long_after), []
        if long < keep:
            short = [self._feed([whole[len(self) : self._long_after]], keep - long, ())[0]]
        self.rewind(0)
        logits, sent = self._feed([whole], long, extras)
        return torch.cat([*short, logits], dim=1), sent

    def _feed_stepwise(
        self, chunks: Sequence[Sequence[int]], keep: int, extras: Sequence[Ints]
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        kept: deque[torch.Tensor] = deque(maxlen=keep)
        for column in zip(*chunks, strict=True):
            logits, sent = self.feed([[token] for token in column], 1, extras)
            kept.append(logits)
        return torch.cat(list(kept), dim=1), sent

    def _crop(self, columns: int) -> None:
        # Not `layer.crop`, which counts from the end: after an interrupt, the layers' ends differ.
        self._held = self._held[:, :columns]
        for layer in filter(is_plain_layer, self.past.layers):
            if not columns:
                layer.reset()
            elif layer.is_initialized:
                layer.keys = layer.keys[..., :columns, :]
                layer.values = layer.values[..., :columns, :]


class Uncached(KVCache):
    """For a model that has to see its whole input in every pass. It feeds a single row."""

    def __init__(self, model: Any, traits: Traits) -> None:
        super().__init__(model, traits)
        self.takes_trees = False

    def next_length(self, total: int, most: int) -> int:
        return total

    @torch.no_grad()
    def feed(
        self, chunks: Sequence[Sequence[int]], keep: int, extras: Sequence[Ints] = ()
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        whole = np.array([[*self.ids[0], *chunks[0]]], np.int64)
        ids, attended, *sent = _upload([whole, np.ones_like(whole), *extras], self.device)
        last = {"logits_to_keep": keep} if "logits_to_keep" in self._takes else {}
        logits = self.model(input_ids=ids, attention_mask=attended, **last).logits
        self.ids[0] += chunks[0]
        return logits[:, -keep:].to(self.device), sent


def _upload(arrays: Sequence[Ints], device: torch.device) -> list[torch.Tensor]:
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays])).to(device)
    parts = joined.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
