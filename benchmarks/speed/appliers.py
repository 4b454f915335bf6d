"""Ways to put a peer's bitmask on CPU scores, in place. Each peer gets the quickest for it."""

from collections.abc import Callable
from functools import lru_cache
from math import inf

import numpy as np
import torch
from numpy.typing import NDArray
from xgrammar.kernels.apply_token_bitmask_inplace_cpu import apply_token_bitmask_inplace_cpu


def _unpacked(scores: torch.Tensor, bits: torch.Tensor) -> None:
    banned = np.unpackbits(~bits.numpy().view(np.uint8), axis=1, bitorder="little")
    np.putmask(scores.numpy(), banned[:, : scores.shape[1]].view(np.bool_), -inf)


def _sparse_or_kernel(scores: torch.Tensor, bits: torch.Tensor) -> None:
    """Our own trick, lent to the peers: where few tokens are allowed, fill and put them back."""
    dense = []
    for index, (row, words) in enumerate(zip(scores.numpy(), bits.numpy(), strict=True)):
        used = (words != 0).nonzero()[0]
        if len(used) > 256:
            dense.append(index)
            continue
        blocks = row.reshape(-1, 32)
        keep = np.unpackbits(words[used].view(np.uint8), bitorder="little").reshape(-1, 32)
        kept = np.where(keep, blocks[used], np.float32(-inf))
        row.fill(-inf)
        blocks[used] = kept
    if dense:
        apply_token_bitmask_inplace_cpu(scores, bits, indices=dense)


def _remembered(scores: torch.Tensor, bits: torch.Tensor) -> None:
    """Our other trick: decode each bitmask once, to the shorter of its two lists of tokens."""
    for row, words in zip(scores.numpy(), bits.numpy(), strict=True):
        allowed, ids = _decoded(words.tobytes(), len(row))
        if allowed:
            kept = row[ids]
            row.fill(-inf)
            row[ids] = kept
        else:
            row[ids] = -inf


@lru_cache(maxsize=4096)
def _decoded(bitmask: bytes, width: int) -> tuple[bool, NDArray[np.intp]]:
    flags = np.unpackbits(np.frombuffer(bitmask, np.uint8), count=width, bitorder="little")
    allowed = bool(np.count_nonzero(flags) < width // 2)
    return allowed, np.flatnonzero(flags == allowed)


REMEMBERED = "remembered"
APPLIERS: dict[str, Callable[[torch.Tensor, torch.Tensor], None]] = {
    "sparse rows, else xgrammar's kernel": _sparse_or_kernel,
    "xgrammar's kernel": apply_token_bitmask_inplace_cpu,
    "numpy": _unpacked,
    REMEMBERED: _remembered,
}
