"""Putting masks on scores."""

from collections.abc import Sequence
from math import inf

import numpy as np
import torch
from numpy.typing import NDArray

from masking.constraint import TokenSet

_LOWEST = float(np.finfo(np.float32).min)  # Some processors ban with this instead of -inf.


def apply_masks(scores: torch.Tensor, allowed: Sequence[TokenSet]) -> torch.Tensor:
    """A copy of `scores` (rows, width) with -inf for every token that its row doesn't allow.

    Each row keeps a finite score: where nothing allowed has one, all that is allowed gets 0.
    """
    if scores.is_cpu and scores.dtype is torch.float32 and not scores.requires_grad:
        source = scores.numpy()
        masked = np.empty(source.shape, np.float32)
        for row, tokens in enumerate(allowed):
            _mask_row(source[row], tokens, masked[row])
        return torch.from_numpy(masked)
    return _mask_on_device(scores, allowed)


def _mask_row(scores: NDArray[np.float32], tokens: TokenSet, out: NDArray[np.float32]) -> None:
    """One pass over the row. On a CPU, torch's overhead for each operation would double that."""
    if tokens.inverted:
        out[:] = scores
        out[tokens.size :] = -inf
        out[tokens.ids if len(out) >= tokens.size else tokens.ids[tokens.ids < len(out)]] = -inf
    else:
        out.fill(-inf)
        kept = tokens.ids if tokens.only is None else tokens.only
        out[kept] = scores[kept]
    # One finite score is enough, and the first that we try nearly always is.
    if not _LOWEST < out.item(tokens.some) < inf and not ((out > _LOWEST) & (out < inf)).any():
        out[tokens.to_array(len(out))] = 0


def _mask_on_device(scores: torch.Tensor, allowed: Sequence[TokenSet]) -> torch.Tensor:
    """For any device and type, in one transfer and with nothing that waits for the device."""
    rows, width = scores.shape
    # How many tokens each row starts out with, and then the flat indices to flip.
    counts = np.array([tokens.size if tokens.inverted else 0 for tokens in allowed], np.intp)
    flips = [tokens.ids[tokens.ids < width] + row * width for row, tokens in enumerate(allowed)]
    packed = torch.from_numpy(np.concatenate([counts, *flips])).to(scores.device, non_blocking=True)
    keep = torch.arange(width, device=scores.device) < packed[:rows, None]  # (rows, width)
    keep.view(-1)[packed[rows:]] ^= True
    usable = keep & (scores > torch.finfo(scores.dtype).min) & (scores < inf)
    return scores.masked_fill(~usable.any(-1, keepdim=True), 0).masked_fill_(~keep, -inf)
