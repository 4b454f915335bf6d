"""Moves cached keys to other positions, by turning them further as rotary embeddings do.

Families differ in which columns they turn, in which pairs and how fast, even from layer to layer.
So each layer's way is found by comparing the same tokens at two positions.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch

_TOLERANCE = 0.3  # Of a column's size, for rounding. One that is turned wrongly is off by about 1.


class Rotation(NamedTuple):
    """Each position turns the pairs of columns `first[i]` and `second[i]` by `angles[i]`."""

    angles: torch.Tensor
    first: slice
    second: slice

    def __call__(self, states: torch.Tensor, by: int, out: torch.Tensor) -> torch.Tensor:
        """Write to `out` what `states` would be, `by` positions later."""
        angles = self.angles * by
        cos, sin = (x.float().to(states.device) for x in (angles.cos(), angles.sin()))
        a, b = states[..., self.first], states[..., self.second]
        if a.shape[-1] * 2 < states.shape[-1]:
            out.copy_(states)
        out[..., self.first] = (a * cos).addcmul_(b, -sin)
        out[..., self.second] = (b * cos).addcmul_(a, sin)
        return out


Rotations: TypeAlias = dict[tuple[int, str], Rotation]
"""By a layer's index, and "keys" or "values": latent attention keeps its turned part as those."""


def find_rotations(model: Any, here: Any, there: Any, by: int) -> Rotations | None:
    """What makes the cache `here` into `there`, which is `by` positions later. None if nothing."""
    buffers = (one for name, one in model.named_buffers() if name.endswith("inv_freq"))
    speeds = {tuple(one.flatten().tolist()) for one in buffers if not one.is_meta}
    found: Rotations = {}
    for index, layers in enumerate(zip(here.layers, there.layers, strict=True)):
        for name in ("keys", "values") if layers[0].is_initialized else ():
            ours, theirs = (getattr(layer, name).float().cpu() for layer in layers)
            guesses = [None, *_guesses(speeds, ours.shape[-1])]
            moved = (one(ours, by, torch.empty_like(ours)) if one else ours for one in guesses)
            errors = torch.stack([_error(one, theirs) for one in moved])
            if not errors.min() <= _TOLERANCE:
                return None
            if best := guesses[int(errors.argmin())]:
                found[index, name] = best
    return found


def _guesses(speeds: set[tuple[float, ...]], columns: int) -> Iterator[Rotation]:
    for speed in speeds:
        angles, pairs = torch.tensor(speed, dtype=torch.float64), len(speed)
        for start in {0, columns - 2 * pairs} if 2 * pairs <= columns else ():
            middle, stop = start + pairs, start + 2 * pairs
            yield Rotation(angles, slice(start, middle), slice(middle, stop))
            yield Rotation(angles, slice(start, stop, 2), slice(start + 1, stop, 2))


def _error(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """That of the worst column. A few that hardly turn are often far the largest."""
    error, size = (x.flatten(0, -2).norm(dim=0) for x in (ours - theirs, theirs))
    return torch.max(error / size.clamp(min=1e-12))
