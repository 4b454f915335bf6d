"""The guard of orders: how far a choice overruled the model, and what the model wanted."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import torch

from masking.constraint import Constraint, State

Unmasked: TypeAlias = Callable[[list[int]], Iterator[int]]
"""Gives what the model writes after these first ids of a turn, greedy and without the mask."""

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


def pressure(
    logits: torch.Tensor, masked: torch.Tensor, within: torch.Tensor | None = None
) -> Pressure:
    """The pressure at one position, from its raw and its masked logits.

    With `within`, the logits under a wider mask, only the tokens that this allows are counted.
    """
    raw = logits.softmax(-1)
    if within is not None:
        raw = raw * ~within.isneginf()
    banned = raw * masked.isneginf()
    top, token = banned.max(-1)
    # fp32 holds every token id exactly, so one transfer brings all three.
    mass, wanted, first = torch.stack([banned.sum(), token.float(), top >= raw.max()]).tolist()
    return Pressure(min(1.0, mass), int(wanted), bool(first))


class Veto(NamedTuple):
    """Why a call is a substitution, and the name of the tool that the model wanted."""

    name: str | None
    message: str


class Guard:
    """Follows each call's name, and then its arguments under `narrow`.

    Attributes:
        mass: the largest masked mass of any of those so far.
    """

    def __init__(self, constraint: Constraint, limit: float | None) -> None:
        self.mass = 0.0
        self._constraint, self._limit = constraint, limit
        self._part: _Watched | None = None
        self._vetoed = False

    def follow(
        self, ids: list[int], before: State, after: State, at: Pressure | None, unmasked: Unmasked
    ) -> Veto | None:
        """Note the last of a turn's `ids`. If that ends a name or its arguments, judge them."""
        if before.in_name and not isinstance(self._part, _WatchedName):
            self._part, self._vetoed = _WatchedName(self._constraint), False
        part = self._part
        if part is None or not part.covers(before):
            return None
        part.add(ids[-1], at)
        self.mass = max(self.mass, part.mass)
        if part.covers(after):
            return None
        self._part = part.successor()
        if self._limit is None or part.mass <= self._limit or self._vetoed:
            return None
        earlier = ids[: -len(part.ids)]
        veto = part.judge(self._limit, lambda start: unmasked([*earlier, *start]))
        self._vetoed = veto is not None
        return veto

    def leave(self, mass: float) -> None:
        """Give up the open call, at a position with this masked mass."""
        self._part, self.mass = None, max(self.mass, mass)


class _Watched(ABC):
    """A part of a call while it is written, with the pressure at each of its positions."""

    def __init__(self, constraint: Constraint) -> None:
        self.ids: list[int] = []
        self._constraint = constraint
        self._pressures: dict[int, Pressure] = {}
        self._kept = 1.0

    def add(self, token: int, at: Pressure | None) -> None:
        self.ids.append(token)
        if at and at.mass and self._counts():
            self._pressures[len(self.ids) - 1] = at
            self._kept *= 1 - at.mass

    @property
    def mass(self) -> float:
        """1 - prod(1 - m) over the positions so far, where m is the banned tokens' probability."""
        return 1 - self._kept

    def judge(self, limit: float, unmasked: Unmasked) -> Veto | None:
        """A veto if the mass is over the limit, not counting mere differences of spelling."""
        pressures = dict(self._pressures)
        while (mass := min(1.0, sum((shares := _shares(pressures)).values()))) > limit:
            # Greedy decoding would leave at the first position where a banned token is on top.
            # If there is none, take the position where most of the mass was lost.
            at = max(shares, key=lambda at: 2.0 if pressures[at].first else shares[at])
            start = [*self.ids[:at], pressures.pop(at).token]
            wishes = accumulate(unmasked(start), lambda ids, token: [*ids, token], initial=start)
            if found := self._compare(at, wishes):
                figures = f"masked mass {mass:.2f}, over the limit of {limit:g}"
                return Veto(found.name, f"{found.message} ({figures}).")
        return None

    def successor(self) -> "_Watched | None":
        """The part of the call that is watched next."""
        return None

    def _counts(self) -> bool:
        """Whether the pressure at the last position adds to the mass."""
        return True

    @abstractmethod
    def covers(self, state: State) -> bool:
        """Whether the token after `state` belongs to this part."""

    @abstractmethod
    def _compare(self, at: int, wishes: Iterator[list[int]]) -> Veto | None:
        """Compare what was written with the model's unmasked continuation from position `at`.

        Each of `wishes` is one token longer than the last. Returns None if both spell the same.
        """


class _WatchedName(_Watched):
    """A tool's name, from the token that opens its quote."""

    def covers(self, state: State) -> bool:
        return state.in_name

    def successor(self) -> _Watched:
        return _WatchedArguments(self._constraint, self._constraint.name_tokens.read(self.ids).text)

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


class _WatchedArguments(_Watched):
    """A call's arguments under `narrow`. Only what the tool's own schema allows is counted."""

    def __init__(self, constraint: Constraint, tool: str) -> None:
        super().__init__(constraint)
        self._tool = tool

    def covers(self, state: State) -> bool:
        return self._constraint.allowed_without_narrow(state) is not None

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


def _shares(pressures: dict[int, Pressure]) -> dict[int, float]:
    """What each position adds to the mass."""
    shares, left = {}, 1.0
    for position, at in pressures.items():
        shares[position] = left * at.mass
        left -= shares[position]
    return shares
