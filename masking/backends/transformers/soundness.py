"""Whether a model's cache can be spliced, found out by running the model."""

from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import torch

from masking.backends.transformers.cache import KVCache
from masking.backends.transformers.traits import Traits

_TOKENS = 16
_verdicts: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
_checking = Lock()


def can_splice(model: Any, traits: Traits) -> bool:
    """Whether the same tokens give the same logits wherever they stand. It is checked once."""
    with _checking:
        if model not in _verdicts:
            # A table of positions isn't probed: on a GPU, an index outside it ends the process.
            probed = traits.rotary and not traits.reads_whole_input
            _verdicts[model] = probed and _sees_only_distances(model, traits)
        return _verdicts[model]


def _sees_only_distances(model: Any, traits: Traits) -> bool:
    if not KVCache(model, traits, first_position=0).ragged:
        return False  # It has a recurrent state, or takes no positions.

    def logits(first_position: int | None) -> torch.Tensor:
        cache = KVCache(model, traits, first_position)
        return cache.score([(n * 37 + 11) % min(cache.width, 251) for n in range(_TOKENS)], _TOKENS)

    # Past the window, dynamic RoPE and LongRoPE change their rotation. A short pass resets that.
    past_window = 2 * (traits.window or 2**16)
    try:
        next_to_far, far = logits(past_window + 1), logits(past_window)
        usual, across_zero = logits(None), logits(-_TOKENS // 2)
    except torch.OutOfMemoryError:
        raise
    except (IndexError, RuntimeError, ValueError):
        return False
    scale = usual.nan_to_num(neginf=0).std()

    def distance(a: torch.Tensor, b: torch.Tensor) -> float:
        """NaN if either has one, which fails every comparison."""
        return float(torch.where(a == b, 0, a - b).square().mean().sqrt() / scale)

    tolerance = max(5e-3, torch.finfo(model.dtype).eps ** 0.5)
    # Large angles are rounded coarsely, and a shift by one position shows by how much.
    rounding = distance(far, next_to_far) + distance(usual, across_zero) + 1e-6
    return distance(usual, across_zero) <= tolerance and distance(usual, far) <= 4 * rounding
