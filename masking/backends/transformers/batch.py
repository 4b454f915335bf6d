"""The caches of several sequences, which a transformers model sees as one padded batch.

    row 0   [ . . . past ][ chunk . . ]
    row 1   [ past        ][ chunk     ]

A past is padded on the left and a chunk on the right, so no row has a gap between its tokens.
On a CPU, where that copy costs more than a call for each row, long pasts stay where they are.
"""

from functools import partial
from typing import Any

import torch
from transformers import DynamicCache, cache_utils

from masking.backends.transformers.attention import Ragged
from masking.backends.transformers.layers import GrowingLayer, copy_layer, new_buffer

_ATTENTION = (GrowingLayer, cache_utils.DynamicSlidingWindowLayer, cache_utils.DummyLayer)
_RECURRENT = (
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)
_STATES = ("conv_states", "recurrent_states")


def can_batch(past: Any) -> bool:
    return all(type(layer) in _ATTENTION + _RECURRENT for layer in past.layers)


def is_recurrent(past: Any) -> bool:
    """A recurrent state would take padding in, so such rows need chunks of one width."""
    return any(type(layer) in _RECURRENT for layer in past.layers)


class BatchCache(DynamicCache):
    """It serves one pass. Each row's keys and values go to that row's own cache as they come.

    Args:
        pasts: the rows' caches, the longest first. That one gives the sizes of the masks.
        widths: how many tokens of each row's chunk are no padding.
        ragged: whether attention takes each row's keys and values on their own.
    """

    def __init__(self, pasts: list[Any], widths: list[int], *, ragged: bool) -> None:
        vars(self).update(vars(pasts[0]))
        self._widths, self._ragged = widths, ragged
        self._by_layer = list(zip(*(past.layers for past in pasts), strict=True))
        self.layers = [_stacked(layers) for layers in self._by_layer]

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layers = self._by_layer[layer_idx]
        ragged = self._ragged and not torch.compiler.is_compiling()
        if type(layers[0]) is GrowingLayer and not ragged:
            return _appended(layers, self._widths, key_states, value_states)
        new = zip(layers, self._widths, key_states.split(1), value_states.split(1), strict=True)
        rows = [layer.update(k[:, :, :n], v[:, :, :n], *args, **kwargs) for layer, n, k, v in new]
        keys, values = zip(*rows, strict=True)
        join = partial(Ragged.of, widths=self._widths, pad=self._padded) if ragged else self._padded
        return join(keys), join(values)

    def hand_back(self) -> None:
        """After the pass, give each row its own recurrent states."""
        for stacked, layers in zip(self.layers, self._by_layer, strict=True):
            for row, layer in enumerate(layers if type(stacked) in _RECURRENT else ()):
                layer.cumulative_length_linear = layer.cumulative_length_linear + self._widths[row]
                for name in _STATES:
                    states = getattr(stacked, name).items()
                    setattr(layer, name, {n: s if s is None else s[[row]] for n, s in states})

    def _padded(self, rows: tuple[torch.Tensor, ...]) -> torch.Tensor:
        _, heads, length, size = rows[0].shape
        past = length - self._widths[0]
        batch = rows[0].new_empty((len(rows), heads, past + max(self._widths), size))
        for padded, row, width in zip(batch, rows, self._widths, strict=True):
            end = past + width
            start = end - row.shape[-2]
            padded[:, :start], padded[:, start:end], padded[:, end:] = 0, row[0], 0
        return batch


def _appended(
    layers: tuple[GrowingLayer, ...], widths: list[int], keys: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Append to the layers as rows of one pair of buffers, in which all end in the same column.

    While the same rows advance at the same pace, they are that already, and nothing is copied.
    Returns the buffers up to the end of the new `keys` and `values`.
    """
    lengths = [layer.get_seq_length() for layer in layers]
    past, end = lengths[0], lengths[0] + keys.shape[-2]
    starts = [past - length for length in lengths]
    batch = layers[0].buffers and layers[0].buffers.batch
    if not (
        batch
        and end <= batch[0].shape[-2]
        and _are_rows([layer.keys for layer in layers], batch[0], starts)
        and _are_rows([layer.values for layer in layers], batch[1], starts)
    ):
        batch = new_buffer(keys, end).zero_(), new_buffer(values, end).zero_()
        for row, (layer, start) in enumerate(zip(layers, starts, strict=True)):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.move(
                batch[0][row : row + 1, :, start:], batch[1][row : row + 1, :, start:], batch
            )
    batch[0][:, :, past:end], batch[1][:, :, past:end] = keys, values
    for layer, length, width in zip(layers, lengths, widths, strict=True):
        assert layer.buffers
        layer.keys = layer.buffers.keys.narrow(2, 0, length + width)
        layer.values = layer.buffers.values.narrow(2, 0, length + width)
    return batch[0][:, :, :end], batch[1][:, :, :end]


def _are_rows(views: list[Any], batch: torch.Tensor, starts: list[int]) -> bool:
    """Whether these are the rows of `batch`, each from its start. It makes no tensor."""
    first, size, (row, _, column, _) = batch.data_ptr(), batch.element_size(), batch.stride()
    places = [first + size * (at * row + start * column) for at, start in enumerate(starts)]
    return len(batch) == len(views) and places == [v is not None and v.data_ptr() for v in views]


def _stacked(layers: tuple[Any, ...]) -> Any:
    """The first row's layer, with the recurrent states of all rows if it has any."""
    if type(layers[0]) not in _RECURRENT:
        return layers[0]
    stacked = copy_layer(layers[0])
    for name in _STATES:
        for index, state in getattr(layers[0], name).items():
            if state is not None:
                getattr(stacked, name)[index] = torch.cat([getattr(x, name)[index] for x in layers])
    return stacked
