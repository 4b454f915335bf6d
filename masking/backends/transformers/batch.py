"""The caches of several sequences, which a transformers model sees as one padded batch.

    row 0   [ . . . past ][ chunk . . ]
    row 1   [ past        ][ chunk     ]

A past is padded on the left and a chunk on the right, so no row has a gap between its tokens.
"""

from typing import Any

import torch
from transformers import DynamicCache, cache_utils

from masking.backends.transformers.cache import GrowingLayer, copy_layer, new_buffer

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
    """

    def __init__(self, pasts: list[Any], widths: list[int]) -> None:
        vars(self).update(vars(pasts[0]))
        self._widths = widths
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
        grows = type(layers[0]) is GrowingLayer
        batch = _lined_up(layers, key_states, value_states) if grows else None
        new = zip(layers, self._widths, key_states.split(1), value_states.split(1), strict=True)
        rows = [layer.update(k[:, :, :n], v[:, :, :n], *args, **kwargs) for layer, n, k, v in new]
        keys, values = zip(*rows, strict=True)
        return batch or (self._padded(keys), self._padded(values))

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


def _lined_up(
    layers: tuple[GrowingLayer, ...], keys: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Make the layers rows of one pair of buffers, in which all end in the same column.

    While the same rows advance at the same pace, they are that already, and nothing is copied.
    Returns the buffers up to where the new `keys` and `values` will end.
    """
    past = layers[0].get_seq_length()
    end, starts = past + keys.shape[-2], [past - layer.get_seq_length() for layer in layers]
    batch = layers[0].buffers and layers[0].buffers.batch
    fits = batch and len(batch[0]) == len(layers) and end <= batch[0].shape[-2]
    if not (batch and fits) or any(
        layer.buffers is None or layer.buffers.keys.data_ptr() != batch[0][row, :, start].data_ptr()
        for row, (layer, start) in enumerate(zip(layers, starts, strict=True))
    ):
        batch = new_buffer(keys, end).zero_(), new_buffer(values, end).zero_()
        for row, (layer, start) in enumerate(zip(layers, starts, strict=True)):
            layer.move(
                batch[0][row : row + 1, :, start:], batch[1][row : row + 1, :, start:], batch
            )
    return batch[0][:, :, :end], batch[1][:, :, :end]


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
