"""One sequence's cache in a transformers model: how it forks, is spliced, and undoes a draft."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from masking.backends.transformers.layers import (
    GrowingLayer,
    copy_layer,
    is_plain,
    is_window,
    new_buffer,
    record,
)
from masking.backends.transformers.saving import dump_layers, load_layers
from masking.backends.transformers.traits import Traits
from masking.engine.runner import KVCache


class TorchCache(KVCache):
    """A `DynamicCache`, which is `past`. With a head, its sliding windows keep every token.

    A splice rotates the head's keys, and a fork of the head gets the original ones back. So no key
    is rounded more than twice, however often the list changes.

    Attributes:
        start: the position of its first token.
    """

    def __init__(self, traits: Traits, head: int | None) -> None:
        self.past: Any = DynamicCache(config=traits.core.config)
        whole = {DynamicLayer} if head is None else {DynamicLayer, DynamicSlidingWindowLayer}
        self.past.layers = [GrowingLayer() if type(x) in whole else x for x in self.past.layers]
        self._traits = traits
        self._committed: tuple[int, dict[int, Any]] | None = None  # A length, and its snapshot.
        self.start = -head if head and traits.rotations is None else 0
        self._unrotated: list[GrowingLayer] = []  # The head's layers, before they were rotated.
        super().__init__(head, all(map(is_plain, self.past.layers)), self.start)

    @property
    def nbytes(self) -> int:
        saved = [layer for layers in self.checkpoints.values() for layer in layers.values()]
        tensors = _tensors([vars(layer) for layer in (*self.past.layers, *saved, *self._unrotated)])
        # A cropped tensor is a view, and keeps all of its storage alive.
        storages = [tensor.untyped_storage() for tensor in tensors]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def sizes(self) -> tuple[int, int]:
        """The bytes of its recurrent states, and those of one token's keys and values."""
        fixed = per_token = 0
        for layer in self.past.layers:
            for name, value in vars(layer).items():
                for tensor in _tensors(value):
                    if name in ("keys", "values") and tensor.numel():
                        per_token += tensor.nbytes // tensor.shape[-2]
                    else:
                        fixed += tensor.nbytes
        return fixed, per_token

    def reachable(self, length: int) -> int:
        length = super().reachable(length)
        return 0 if self._traits.rotation_changes(length, len(self)) else length

    def usable(self, shared: int, total: int) -> int:
        length, traits = super().usable(shared, total), self._traits
        fresh = traits.needs_fresh_cache(max(total, len(self)))
        return 0 if fresh or traits.rotation_changes(length, total) else length

    def align(self, donor: TorchCache) -> TorchCache:
        if by := donor.start + (donor.head or 0) - self.start - (self.head or 0):
            assert self._traits.rotations is not None
            # As copies, they keep other forks of their buffers from writing over them.
            self._unrotated = [copy.copy(layer) for layer in self.past.layers]
            whole = len(donor) - (donor.head or 0) + (self.head or 0)
            for layer in self.past.layers:
                if layer.is_initialized:
                    layer.move(new_buffer(layer.keys, whole), new_buffer(layer.values, whole))
            for (index, name), rotate in self._traits.rotations.items():
                old, new = self._unrotated[index], self.past.layers[index]
                rotate(getattr(old, name), by, getattr(new, name))
            self.start += by
        return donor

    def commit(self, *, undoable: bool) -> None:
        """A sliding window keeps the keys that leave it. Any other state is copied."""
        others = [x for x in self.past.layers if not is_plain(x) and type(x) is not DummyLayer]
        if only_windows := all(map(is_window, others)):
            for layer in others:
                record(layer, undoable)
        if not undoable or self.croppable:
            self._committed = None
        elif not self._committed or self._committed[0] != len(self):
            self._committed = len(self), {} if only_windows else self._snapshot()

    def detach(self, length: int) -> None:
        self._committed = None
        if not length:
            empty = TorchCache(self._traits, self.head)
            self.past, self.start, self._unrotated = empty.past, empty.start, []
            return
        saved = self.checkpoints[length] if length < len(self) and not self.croppable else {}
        layers = [saved.get(index, layer) for index, layer in enumerate(self.past.layers)]
        self.past = copy.copy(self.past)
        self.past.layers = [copy_layer(layer) for layer in layers]
        self._truncate(length)

    def dump(self) -> dict[str, torch.Tensor] | None:
        return dump_layers(self.past.layers)

    def load(self, length: int, state: Mapping[str, torch.Tensor]) -> bool:
        load_layers(self.past.layers, state)
        return True

    def extend(self, past: Any, row: int, columns: slice) -> None:
        """Append the keys and values that another transformers cache has in these columns."""
        for ours, theirs in zip(self.past.layers, past.layers, strict=True):
            if theirs.is_initialized:  # A layer that shares another's keys and values has none.
                rows = slice(row, row + 1)
                ours.update(theirs.keys[rows, :, columns], theirs.values[rows, :, columns])

    def _undo(self, length: int) -> int:
        if not self._committed or not 0 < self._committed[0] <= length:
            return 0
        (start, saved), layers = self._committed, self.past.layers
        if saved:
            length = start
            for index, layer in saved.items():
                layers[index] = copy_layer(layer)
        else:
            end = length - len(self)
            for layer in (one for one in layers if is_window(one) and one.is_initialized):
                layer.keys, layer.values = layer.keys[:, :, :end], layer.values[:, :, :end]
                layer.cumulative_length = length
        self._truncate(length)
        return length

    def _truncate(self, length: int) -> None:
        if self._unrotated and length <= self.exact:
            self.past.layers = [copy.copy(layer) for layer in self._unrotated]
            self.start, self._unrotated = 0, []
        for layer in filter(is_plain, self.past.layers):
            if layer.is_initialized:
                layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]

    def _snapshot(self) -> dict[int, Any]:
        layers = enumerate(self.past.layers)
        return {index: copy_layer(layer) for index, layer in layers if not is_plain(layer)}

    def _append_from(self, donor: TorchCache, start: int, count: int) -> None:
        self.extend(donor.past, 0, slice(start, start + count))


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
