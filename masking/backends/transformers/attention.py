"""Faster attention on a CPU, for a chunk on top of a long cache.

Under an explicit mask, transformers copies all cached keys and values for each head that shares
them, and torch converts the mask again in each layer. Here the heads that share keys become rows of
one head, the mask is converted once, and the last layer attends only where logits are read.

This takes the place of transformers' "sdpa", to which it leaves every call but those of our passes.
Where a program has put its own function there, before or since, that one gets our passes too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward as _sdpa
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_LARGEST_MASK = 2**25  # Elements, once it is repeated for each head of a group.


@dataclass
class Shortcuts:
    """What the layers of one pass share. The model hands it on to them, as `shortcuts`.

    Attributes:
        keep: how many of the last columns have their logits read.
        last: the config and index of the layer after which no token affects another, if known.
    """

    keep: int
    last: tuple[Any, int] | None
    _biases: dict[Any, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def bias(self, mask: torch.Tensor, rows: int, repeats: int, dtype: torch.dtype) -> torch.Tensor:
        """The mask's last rows, so many times over, as what is added to the scores."""
        key = id(mask), rows, repeats, dtype
        if key not in self._biases:
            bias = mask[:, :, -rows:]
            if bias.dtype == torch.bool:
                bias = torch.full_like(bias, -torch.inf, dtype=dtype).masked_fill_(bias, 0)
            # The mask is held, so that its id stays its own.
            self._biases[key] = mask, bias.repeat(1, 1, repeats, 1)
        return self._biases[key][1]

    def mask_of(self, mask: torch.Tensor, row: int, width: int, length: int) -> torch.Tensor:
        """One row's part of a batch's mask, without its padding."""
        key = id(mask), row, length
        if key not in self._biases:
            end = mask.shape[-1] - mask.shape[-2] + width
            own = mask[row % len(mask), None, :, :width, end - length : end]
            self._biases[key] = mask, own
        return self._biases[key][1]


class Ragged(torch.Tensor):
    """The keys or values of a batch, each row's where it lies. Attention reads them there.

    To all else it is the padded tensor, which is then made. Some models change what a cache gives.
    """

    rows: Sequence[torch.Tensor]
    widths: list[int]
    padded: Callable[[], torch.Tensor]

    @classmethod
    def of(cls, rows: Any, widths: list[int], pad: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        ragged = torch.empty(0).as_subclass(cls)
        ragged.rows, ragged.widths, ragged.padded = rows, widths, cache(partial(pad, rows))
        return ragged

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plain(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(plain, value))
            return value.padded() if isinstance(value, cls) else value

        return func(*plain(args), **{name: plain(one) for name, one in (kwargs or {}).items()})


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *args: Any,
    shortcuts: Shortcuts | None = None,
    **kwargs: Any,
) -> Any:
    mask, (batch, heads, width, size) = attention_mask, query.shape
    if (
        shortcuts is None
        or torch.compiler.is_compiling()
        or args
        or any(kwargs.get(name) is not None for name in ("position_bias", "softcap"))
    ):
        return _sdpa(module, query, key, value, mask, *args, **kwargs)
    if isinstance(key, Ragged) and isinstance(value, Ragged):
        whole = query.new_zeros(batch, width, heads, value.rows[0].shape[-1])
        for row, (k, v, n) in enumerate(zip(key.rows, value.rows, key.widths, strict=True)):
            # A layer that shares another's keys, as in Gemma 4, asks for the last columns alone.
            if (n := n - (max(key.widths) - width)) <= 0:
                continue
            own = None if mask is None else shortcuts.mask_of(mask, row, n, k.shape[2])
            asks = query[row, None, :, :n]
            whole[row, :n] = _attend(module, asks, k, v, own, shortcuts=shortcuts, **kwargs)[0][0]
        return whole, None
    is_usual = width == 1 if mask is None else mask.shape[1:] == (1, width, key.shape[2])
    if not is_usual or key.shape[1] != value.shape[1]:
        return _sdpa(module, query, key, value, mask, **kwargs)
    config, index = shortcuts.last or (None, -1)
    is_last = getattr(module, "layer_idx", None) == index and vars(module).get("config") is config
    rows, group = min(width, shortcuts.keep) if is_last else width, heads // key.shape[1]
    repeats = group if group * rows * batch * key.shape[2] <= _LARGEST_MASK else 1
    output = torch.nn.functional.scaled_dot_product_attention(
        query[:, :, -rows:].reshape(batch, -1, repeats * rows, size),
        key,
        value,
        attn_mask=None if mask is None else shortcuts.bias(mask, rows, repeats, query.dtype),
        dropout_p=kwargs.get("dropout", 0.0),
        scale=kwargs.get("scaling"),
        enable_gqa=repeats < group,
    )
    whole = output.new_zeros(batch, width, heads, value.shape[-1])
    whole[:, -rows:] = output.reshape(batch, heads, rows, -1).transpose(1, 2)
    return whole, None


def has_shortcuts() -> bool:
    """Whether a model that asks for "sdpa" gets ours."""
    return ALL_ATTENTION_FUNCTIONS["sdpa"] is _attend


if ALL_ATTENTION_FUNCTIONS["sdpa"] is _sdpa:
    AttentionInterface.register("sdpa", _attend)
