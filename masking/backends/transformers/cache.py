"""One sequence's cache in a transformers model, with layers that grow in place and fork cheaply."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from masking.backends.transformers.saving import dump_layers, load_layers
from masking.backends.transformers.traits import Traits
from masking.engine.runner import KVCache

_HEADROOM = 1 / 8
_claiming = Lock()  # Forks in two threads may both want the free columns of one buffer.


class TorchCache(KVCache):
    """A `DynamicCache`, which is `past`. With a head, its sliding windows keep every token."""

    def __init__(self, traits: Traits, head: int | None) -> None:
        self.past: Any = DynamicCache(config=traits.core.config)
        whole = {DynamicLayer} if head is None else {DynamicLayer, DynamicSlidingWindowLayer}
        self.past.layers = [GrowingLayer() if type(x) in whole else x for x in self.past.layers]
        self._traits = traits
        super().__init__(head, croppable=all(map(is_plain, self.past.layers)))

    @property
    def nbytes(self) -> int:
        saved = [layer for layers in self.checkpoints.values() for layer in layers.values()]
        tensors = _tensors([vars(layer) for layer in (*self.past.layers, *saved)])
        # A cropped tensor is a view, and keeps all of its storage alive.
        storages = [tensor.untyped_storage() for tensor in tensors]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def reachable(self, length: int) -> int:
        length = super().reachable(length)
        return 0 if self._traits.rotation_changes(length, len(self)) else length

    def usable(self, shared: int, total: int) -> int:
        length, traits = super().usable(shared, total), self._traits
        fresh = traits.needs_fresh_cache(max(total, len(self)))
        return 0 if fresh or traits.rotation_changes(length, total) else length

    def detach(self, length: int) -> None:
        if not length:
            self.past = TorchCache(self._traits, self.head).past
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

    def _truncate(self, length: int) -> None:
        for layer in filter(is_plain, self.past.layers):
            if layer.is_initialized:
                layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]

    def _snapshot(self) -> dict[int, Any]:
        layers = enumerate(self.past.layers)
        return {index: copy_layer(layer) for index, layer in layers if not is_plain(layer)}

    def _append_from(self, donor: TorchCache, start: int, count: int) -> None:
        self.extend(donor.past, 0, slice(start, start + count))


class _Buffers(NamedTuple):
    keys: torch.Tensor
    values: torch.Tensor
    viewers: WeakSet[GrowingLayer]


class GrowingLayer(DynamicLayer):
    """A `DynamicLayer` copies all its keys and values in every pass. This one writes the new ones.

    Its `keys` and `values` are views of larger buffers, which its copies share. Whichever of them
    is longest can append in place. Any other moves to buffers of its own once it is fed.
    """

    __slots__ = ("buffers",)  # So that `vars` has just what a `DynamicLayer` has.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers: _Buffers | None = None

    def __copy__(self) -> GrowingLayer:
        twin = GrowingLayer()
        with _claiming:
            vars(twin).update(vars(self))
            if buffers := self.buffers:
                twin.buffers = buffers
                buffers.viewers.add(twin)
        return twin

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        with _claiming:
            if not (self.buffers and self._can_write(self.buffers, start, end)):
                keys = _buffer(self.keys, key_states, start, end)
                values = _buffer(self.values, value_states, start, end)
                if self.buffers:
                    self.buffers.viewers.discard(self)
                self.buffers = _Buffers(keys, values, WeakSet([self]))
            self.keys, self.values = self.buffers.keys[:, :, :end], self.buffers.values[:, :, :end]
        self.keys[:, :, start:], self.values[:, :, start:] = key_states, value_states
        return self.keys, self.values

    def _can_write(self, buffers: _Buffers, start: int, end: int) -> bool:
        # Reordering the rows, as beams do, replaces the views with other tensors.
        keys: Any = self.keys
        is_view = keys.data_ptr() == buffers.keys.data_ptr() and len(keys) == len(buffers.keys)
        is_free = all(viewer.get_seq_length() <= start for viewer in buffers.viewers)
        return bool(is_view and is_free and end <= buffers.keys.shape[-2])


def _buffer(old: Any, new: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """One that starts with `old`, and has room for `new` and more."""
    with torch.inference_mode(False):  # It may be written to again outside of that mode.
        buffer = new.new_empty((*new.shape[:-2], end + int(end * _HEADROOM), new.shape[-1]))
    if start:
        buffer[..., :start, :] = old
    return buffer


def copy_layer(layer: Any) -> Any:
    """No layer overwrites keys and values that a copy has. Other states change in place."""
    if is_plain(layer):
        return copy.copy(layer)
    shared = [getattr(layer, name, None) for name in ("keys", "values")]
    return copy.deepcopy(layer, {id(tensor): tensor for tensor in shared})


def is_plain(layer: Any) -> bool:
    """Whether a layer is nothing but every token's keys and values."""
    return type(layer) in (DynamicLayer, GrowingLayer)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
