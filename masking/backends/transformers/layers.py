"""The layers of a transformers cache: one that grows in place, and cheap copies of any."""

from __future__ import annotations

import copy
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

_HEADROOM = 1 / 8


class GrowingLayer(DynamicLayer):
    """A `DynamicLayer` copies all its keys and values in every pass. This one writes the new ones.

    Its `keys` and `values` are views of larger buffers. A copy of it shares those views, and
    moves to buffers of its own once it is fed.
    """

    __slots__ = ("_buffers", "_shared")  # So that `vars` has just what a `DynamicLayer` has.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers: list[torch.Tensor] = []
        self._shared = 0  # How many columns of the buffers a copy may still read.

    def __copy__(self) -> GrowingLayer:
        twin = GrowingLayer()
        vars(twin).update(vars(self))
        self._shared = max(self._shared, self.get_seq_length())
        return twin

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not self._can_write(start, end):
            self._buffers = [
                _buffer(self.keys, key_states, start, end),
                _buffer(self.values, value_states, start, end),
            ]
            self._shared = 0
        keys, values = self._buffers
        keys[..., start:end, :], values[..., start:end, :] = key_states, value_states
        self.keys, self.values = keys[..., :end, :], values[..., :end, :]
        return self.keys, self.values

    def reset(self) -> None:
        super().reset()
        self._buffers = []

    def _can_write(self, start: int, end: int) -> bool:
        if not self._buffers or self.keys is None:
            return False
        buffer = self._buffers[0]
        # Reordering the rows, as a batch or beams do, replaces the views with other tensors.
        is_view = self.keys.data_ptr() == buffer.data_ptr() and len(self.keys) == len(buffer)
        return is_view and self._shared <= start and end <= buffer.shape[-2]


def _buffer(old: Any, new: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """One that starts with `old`, and has room for `new` and more."""
    with torch.inference_mode(False):  # It may be written to again outside of that mode.
        buffer = new.new_empty((*new.shape[:-2], end + int(end * _HEADROOM), new.shape[-1]))
    if start:
        buffer[..., :start, :] = old
    return buffer


def copy_past(past: Any) -> Any:
    """A transformers cache that can be fed without changing `past`."""
    twin = copy.copy(past)
    twin.layers = [copy_layer(layer) for layer in past.layers]
    return twin


def copy_layer(layer: Any) -> Any:
    """No layer overwrites keys and values that a copy has. Other states change in place."""
    if is_plain_layer(layer):
        return copy.copy(layer)
    shared = [getattr(layer, name, None) for name in ("keys", "values")]
    return copy.deepcopy(layer, {id(tensor): tensor for tensor in shared})


def is_plain(past: Any) -> bool:
    """Whether a transformers cache is nothing but every token's keys and values."""
    plain = type(past) is DynamicCache and not past.offloading
    return plain and all(map(is_plain_layer, past.layers))


def is_plain_layer(layer: Any) -> bool:
    return type(layer) in (DynamicLayer, GrowingLayer)
