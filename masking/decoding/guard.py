"""How far the mask overruled the model on a name or on arguments, and what the model wanted."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch

from masking.constraint import Constraint, TokenSet
from masking.decoding.apply import apply_masks
from masking.decoding.runner import Runner

Branch: TypeAlias = Callable[[int], Runner]
"""Gives a cache of its own with at most that many of the first ids of the prompt and the turn."""

_LONGEST_WISH = 24  # In tokens. An invented name or value that runs on for longer is cut off.
_END_OF_VALUE = re.compile(rb'[^\s:"]["\n,}<]')


class Pressure(NamedTuple):
    """What the model would have done at one position without the mask."""

    mass: float
    """The raw probability of all banned tokens."""
    token: int
    """The likeliest of them."""
    first: bool
    """Whether it is likelier than every allowed token too."""


def pressure_table(
    logits: torch.Tensor, masked: torch.Tensor, within: torch.Tensor | None = None
) -> torch.Tensor:
    """Each row's `Pressure`, still on the device: [rows, 3]. `read_pressure` takes a row of it.

    With `within`, the logits under a wider mask, only the tokens that this allows are counted.
    """
    raw = logits.softmax(-1)
    if within is not None:
        raw = raw * ~within.isneginf()
    banned = raw * masked.isneginf()
    top, token = banned.max(-1)
    return torch.stack([banned.sum(-1), token.float(), (top >= raw.amax(-1)).float()], dim=1)


def read_pressure(row: Sequence[float]) -> Pressure:
    """A row of `pressure_table`."""
    return Pressure(min(1.0, row[0]), int(row[1]), bool(row[2]))


def measure(logits: torch.Tensor, allowed: Sequence[TokenSet]) -> list[Pressure]:
    """The pressure at each position, from its raw logits."""
    table = pressure_table(logits, apply_masks(logits, allowed))
    return [read_pressure(row) for row in table.tolist()]


class Veto(NamedTuple):
    """Why a call is a substitution, and the name of the tool that the model wanted."""

    name: str | None
    message: str


class Watched(ABC):
    """A part of a call while it is written, with the pressure at each of its positions."""

    def __init__(self, constraint: Constraint) -> None:
        self.ids: list[int] = []
        self._constraint = constraint
        self._pressures: dict[int, Pressure] = {}
        self._kept = 1.0

    def add(self, token: int, pressure: Pressure | None) -> None:
        """Note the next token, and the pressure at its position if there can be any."""
        self.ids.append(token)
        if pressure and pressure.mass and self._counts():
            self._pressures[len(self.ids) - 1] = pressure
            self._kept *= 1 - pressure.mass

    @property
    def mass(self) -> float:
        """1 - prod(1 - m) over the positions so far, where m is the banned tokens' probability."""
        return 1 - self._kept

    def judge(self, limit: float, before: Sequence[int], branch: Branch) -> Veto | None:
        """Whether it is a substitution. `before` is the context up to it.

        A position where the model only wanted other tokens for the same thing doesn't count.
        """
        pressures = dict(self._pressures)
        while (mass := min(1.0, sum((shares := _shares(pressures)).values()))) > limit:
            # Greedy decoding would leave at the first position where a banned token is on top.
            # If there is none, the model's second thought is where most of the mass was lost.
            at = max(shares, key=lambda at: 2.0 if pressures[at].first else shares[at])
            start = [*self.ids[:at], pressures.pop(at).token]
            if found := self._compare(at, _unmasked(start, before, branch)):
                figures = f"masked mass {mass:.2f}, over the limit of {limit:g}"
                return Veto(found.name, f"{found.message} ({figures}).")
        return None

    def _counts(self) -> bool:
        """Whether the last position does."""
        return True

    @abstractmethod
    def _compare(self, at: int, wishes: Iterator[list[int]]) -> Veto | None:
        """What differs, as the wish grows from position `at`. None if nothing does."""


class Name(Watched):
    """A tool's name, from the token that opens its quote."""

    def _counts(self) -> bool:
        # A model that wants another token for the quote alone hasn't chosen a tool.
        return self._constraint.name_tokens.read(self.ids).begun

    def _compare(self, at: int, wishes: Iterator[list[int]]) -> Veto | None:
        read = self._constraint.name_tokens.read
        for ids in wishes:
            wanted = read(ids)
            if wanted.over or (len(ids) >= at + _LONGEST_WISH and not wanted.known):
                break
        written = read(self.ids).text
        if wanted.text == written:
            return None
        instead = f"call {wanted.text!r}" if wanted.text else "write something else"
        steered = f"The model wanted to {instead}, and the mask steered it to {written!r}"
        return Veto(wanted.text or None, steered)


class Arguments(Watched):
    """A call's arguments under `narrow`. Only what the tool's own schema allows is counted."""

    def __init__(self, constraint: Constraint, tool: str) -> None:
        super().__init__(constraint)
        self._tool = tool

    def _compare(self, at: int, wishes: Iterator[list[int]]) -> Veto | None:
        vocabulary = self._constraint.compiled.vocabulary
        written = vocabulary.decode(self.ids[at:])
        boundaries = set(accumulate(len(vocabulary.decode([token])) for token in self.ids[at:]))
        for ids in wishes:
            wanted = vocabulary.decode(ids[at:])
            same = written.startswith(wanted)
            if same and len(wanted) in boundaries:
                return None
            over = ids[-1] in vocabulary.control or (not same and _END_OF_VALUE.search(wanted))
            if over or len(ids) >= at + _LONGEST_WISH:
                break
        lead = vocabulary.decode(self.ids[:at]).decode(errors="ignore")[-60:].lstrip()
        wish = lead + wanted.decode(errors="ignore").rstrip()
        steered = f"The model wanted to write {wish!r}, which is not allowed now, and the mask"
        return Veto(self._tool, f"{steered} steered it to other arguments")


def _unmasked(start: list[int], before: Sequence[int], branch: Branch) -> Iterator[list[int]]:
    """`start`, and then `start` with ever more of what the model writes, unmasked and greedy."""
    yield start
    ids, cache = start, branch(len(before) + len(start) - 1)
    while True:
        ids = [*ids, int(cache.score([*before, *ids][len(cache) :]).argmax())]
        yield ids


def _shares(pressures: dict[int, Pressure]) -> dict[int, float]:
    """What each position adds to the mass."""
    shares, left = {}, 1.0
    for position, pressure in pressures.items():
        shares[position] = left * pressure.mass
        left -= shares[position]
    return shares
