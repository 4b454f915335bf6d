"""How far the mask overruled the model on a tool's name, and which name the model wanted."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from masking.constraint import Constraint, TokenSet
from masking.decoding.apply import apply_masks
from masking.decoding.runner import Runner

_LONGEST_NAME = 24  # In tokens. An invented name that runs on for longer is cut off.


class Pressure(NamedTuple):
    """What the model would have done at one position without the mask."""

    mass: float
    """The raw probability of all banned tokens."""
    token: int
    """The likeliest of them."""
    first: bool
    """Whether it is likelier than every allowed token too."""


def pressure_table(logits: torch.Tensor, masked: torch.Tensor) -> torch.Tensor:
    """Each row's `Pressure`, still on the device: [rows, 3]. `read_pressure` takes a row of it."""
    raw = logits.softmax(-1)
    banned = raw * masked.isneginf()
    top, token = banned.max(-1)
    # fp32 holds every token id exactly, so all three can come back in one tensor.
    return torch.stack([banned.sum(-1), token.float(), (top >= raw.amax(-1)).float()], dim=1)


def read_pressure(row: Sequence[float]) -> Pressure:
    """A row of `pressure_table`."""
    return Pressure(min(1.0, row[0]), int(row[1]), bool(row[2]))


def measure(logits: torch.Tensor, allowed: Sequence[TokenSet]) -> list[Pressure]:
    """The pressure at each position, from its raw logits."""
    table = pressure_table(logits, apply_masks(logits, allowed))
    return [read_pressure(row) for row in table.tolist()]


class Name:
    """One call's name while it is written, from the token that opens its quote."""

    def __init__(self, constraint: Constraint) -> None:
        self._read = constraint.read_name
        self._ids: list[int] = []
        self._pressures: dict[int, Pressure] = {}

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, token: int, pressure: Pressure) -> None:
        """Note the next token, and the pressure at its position."""
        self._ids.append(token)
        # A model that wants another token for the quote alone hasn't chosen a tool.
        if self._read(self._ids).begun:
            self._pressures[len(self._ids) - 1] = pressure

    def excuse(self, position: int) -> None:
        """Stop counting a position."""
        del self._pressures[position]

    @property
    def mass(self) -> float:
        """1 - prod(1 - m) over the positions so far, where m is the banned tokens' probability."""
        return min(1.0, sum(self._shares().values(), 0.0))

    @property
    def written(self) -> str:
        """The name that the mask led to."""
        return self._read(self._ids).text

    @property
    def detour(self) -> int:
        """The position at which the model was overruled."""
        # Greedy decoding would leave at the first position where a banned token is on top.
        # If there is none, the model's second thought is where most of the mass was lost.
        shares = self._shares()
        return max(shares, key=lambda at: 2.0 if self._pressures[at].first else shares[at])

    def wanted(self, cache: Runner, before: Sequence[int]) -> str | None:
        """The whole name that the model writes from the detour on, unmasked and greedy.

        `before` is the context up to the name, and `cache` holds a part of it, or more up to the
        detour. None if what the model writes is no name.
        """
        position = self.detour
        ids = [*self._ids[:position], self._pressures[position].token]
        while True:
            name = self._read(ids)
            if name.over or (len(ids) >= position + _LONGEST_NAME and not name.known):
                return name.text or None
            ids.append(int(cache.score([*before, *ids][len(cache.ids[0]) :]).argmax()))

    def _shares(self) -> dict[int, float]:
        """What each position adds to the mass."""
        shares, left = {}, 1.0
        for position, pressure in self._pressures.items():
            shares[position] = left * pressure.mass
            left -= shares[position]
        return shares
