"""The layers of a transformers cache, which grow in place and are cheap to copy."""

from __future__ import annotations

import copy
from threading import RLock
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

_HEADROOM = 1 / 8
_claiming = RLock()  # Forks in two threads may both want the free columns of one buffer.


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
    if is_window(twin):
        record(twin, False)
    return twin


def is_window(layer: Any) -> bool:
    return type(layer) is DynamicSlidingWindowLayer


def record(window: Any, from_now_on: bool) -> None:
    """Drop the keys that have left a sliding window, and say whether it keeps the next that do."""
    if window.record_past and window.is_initialized:
        window.crop(0)
    window.record_past = from_now_on


def is_plain(layer: Any) -> bool:
    """Whether a layer is nothing but every token's keys and values."""
    return type(layer) in (DynamicLayer, GrowingLayer)
