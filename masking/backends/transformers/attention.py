"""Faster attention on a CPU, for a chunk on top of a long cache.

Under an explicit mask, transformers copies all cached keys and values for each head that shares
them, and torch converts the mask again in each layer. Here the heads that share keys become rows of
one head, the mask is converted once, and the last layer attends only where logits are read.

This takes the place of transformers' "sdpa", to which it leaves every call but those of our passes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AttentionInterface

_LARGEST_MASK = 2**25  # Elements, once it is repeated for each head of a group.
_sdpa = AttentionInterface()["sdpa"]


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
            self._biases[key] = (
                mask,
                bias.repeat(1, 1, repeats, 1),
            )  # Held, so its id stays its own.
        return self._biases[key][1]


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
        or mask is None
        or mask.shape[1:] != (1, width, key.shape[2])
        or key.shape[1] != value.shape[1]
        or args
        or any(kwargs.get(name) is not None for name in ("position_bias", "softcap"))
    ):
        return _sdpa(module, query, key, value, attention_mask, *args, **kwargs)
    config, index = shortcuts.last or (None, -1)
    is_last = getattr(module, "layer_idx", None) == index and vars(module).get("config") is config
    rows, group = min(width, shortcuts.keep) if is_last else width, heads // key.shape[1]
    repeats = group if group * rows * len(mask) * key.shape[2] <= _LARGEST_MASK else 1
    output = torch.nn.functional.scaled_dot_product_attention(
        query[:, :, -rows:].reshape(batch, -1, repeats * rows, size),
        key,
        value,
        attn_mask=shortcuts.bias(mask, rows, repeats, query.dtype),
        dropout_p=kwargs.get("dropout", 0.0),
        scale=kwargs.get("scaling"),
        enable_gqa=repeats < group,
    )
    whole = output.new_zeros(batch, width, heads, value.shape[-1])
    whole[:, -rows:] = output.reshape(batch, heads, rows, -1).transpose(1, 2)
    return whole, None


AttentionInterface.register("sdpa", _attend)
