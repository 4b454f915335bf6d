"""One sequence's cache in a transformers model, with layers that grow in place and fork cheaply."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from threading import RLock
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from masking.backends.transformers.saving import dump_layers, load_layers
from masking.backends.transformers.traits import Traits
from masking.engine.runner import KVCache

_HEADROOM = 1 / 8
_claiming = RLock()  # Forks in two threads may both want the free columns of one buffer.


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
        if only_windows := all(map(_is_window, others)):
            for layer in others:
                _record(layer, undoable)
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
            for layer in (one for one in layers if _is_window(one) and one.is_initialized):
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


class Buffers(NamedTuple):
    """Room for a layer's keys and values, and the layers that are views of it."""

    keys: torch.Tensor
    values: torch.Tensor
    viewers: WeakSet[GrowingLayer]
    batch: tuple[torch.Tensor, torch.Tensor] | None = None
    """The larger buffers that these are the end of one row of."""


class GrowingLayer(DynamicLayer):
    """A `DynamicLayer` copies all its keys and values in every pass. This one writes the new ones.

    Its `keys` and `values` are views of larger buffers, which its copies share. Whichever of them
    is longest can append in place. Any other moves to buffers of its own once it is fed.
    """

    __slots__ = ("buffers",)  # So that `vars` has just what a `DynamicLayer` has.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers: Buffers | None = None
        self.keys: Any
        self.values: Any

    def __copy__(self) -> GrowingLayer:
        twin = GrowingLayer()
        with _claiming:
            vars(twin).update(vars(self))
            if self.buffers and self.buffers.batch:  # A view would keep all other rows alive.
                twin.keys, twin.values = self.keys.clone(), self.values.clone()
            elif buffers := self.buffers:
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
            buffers = self.buffers
            if not (buffers and self._can_write(buffers, start, end)):
                buffers = self.move(new_buffer(key_states, end), new_buffer(value_states, end))
            self.keys, self.values = buffers.keys[:, :, :end], buffers.values[:, :, :end]
        self.keys[:, :, start:], self.values[:, :, start:] = key_states, value_states
        return self.keys, self.values

    def move(
        self,
        keys: torch.Tensor,
        values: torch.Tensor,
        batch: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> Buffers:
        """Copy what it holds to the start of these buffers, and become a view of them."""
        if length := self.get_seq_length():
            keys[:, :, :length], values[:, :, :length] = self.keys, self.values
        if self.buffers:
            with _claiming:
                self.buffers.viewers.discard(self)
        self.keys, self.values = keys[:, :, :length], values[:, :, :length]
        self.buffers, self.is_initialized = Buffers(keys, values, WeakSet([self]), batch), True
        return self.buffers

    def _can_write(self, buffers: Buffers, start: int, end: int) -> bool:
        # Reordering the rows, as beams do, replaces the views with other tensors.
        keys, pairs = self.keys, ((self.keys, buffers.keys), (self.values, buffers.values))
        in_place = not start or all(a.data_ptr() == b.data_ptr() for a, b in pairs)
        is_view = in_place and len(keys) == len(buffers.keys)
        is_free = all(viewer.get_seq_length() <= start for viewer in buffers.viewers)
        return bool(is_view and is_free and end <= buffers.keys.shape[-2])


def new_buffer(like: torch.Tensor, length: int) -> torch.Tensor:
    """An empty one for these rows and heads, with room for more than `length` tokens."""
    with torch.inference_mode(False):  # It may be written to again outside of that mode.
        return like.new_empty((*like.shape[:-2], length + int(length * _HEADROOM), like.shape[-1]))


def copy_layer(layer: Any) -> Any:
    """No layer overwrites keys and values that a copy has. Other states change in place."""
    if is_plain(layer):
        return copy.copy(layer)
    shared = [getattr(layer, name, None) for name in ("keys", "values")]
    twin = copy.deepcopy(layer, {id(tensor): tensor for tensor in shared})
    if _is_window(twin):
        _record(twin, False)
    return twin


def _is_window(layer: Any) -> bool:
    return type(layer) is DynamicSlidingWindowLayer


def _record(window: Any, from_now_on: bool) -> None:
    """Drop the keys that have left a sliding window, and say whether it keeps the next that do."""
    if window.record_past and window.is_initialized:
        window.crop(0)
    window.record_past = from_now_on


def is_plain(layer: Any) -> bool:
    """Whether a layer is nothing but every token's keys and values."""
    return type(layer) in (DynamicLayer, GrowingLayer)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
