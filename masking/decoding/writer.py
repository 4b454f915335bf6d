"""One turn while it is being written."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from masking.constraint import Constraint
from masking.decoding.guard import Name, Pressure
from masking.decoding.options import Options
from masking.decoding.runner import Runner
from masking.turn import Event

Branch: TypeAlias = Callable[[int], "Runner"]
"""Gives a cache of its own with at most that many of the writer's first ids."""


class Writer:
    """Takes a turn's tokens one at a time, from whichever loop chose them.

    Attributes:
        prompt: the context, through the assistant header.
        prefill: what the turn is known to start with.
        ids: the turn so far, prefill included.
        most: the length of `ids` at which the turn is cut off.
        ends: the tokens that end it.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        constraint: Constraint,
        prefill: Sequence[int],
        limit: int,
        options: Options,
    ) -> None:
        self.prompt = prompt
        self.constraint = constraint
        self.prefill = prefill
        self.ids: list[int] = []
        self.most = len(prefill) + limit
        self.ends = constraint.ends | set(options.eos_token_id)
        self.state = constraint.start
        self.done = False
        self._max_masked_mass = options.max_masked_mass
        self._parser = constraint.parser(len(prompt))
        self._name: Name | None = None
        self._mass = 0.0

    def __len__(self) -> int:
        return len(self.prompt) + len(self.ids)

    def since(self, position: int) -> list[int]:
        """The ids of the prompt and the turn, from this position on."""
        return [*self.prompt[position:], *self.ids[max(0, position - len(self.prompt)) :]]

    def ends_with(self, token: int, length: int) -> bool:
        """Whether the turn is over if this token makes it `length` long."""
        return length >= self.most or (token in self.ends and length > len(self.prefill))

    def write(self, token: int, pressure: Pressure | None, branch: Branch) -> list[Event]:
        """Add a token. One that is part of a name comes with the pressure at its position."""
        self.state = self.constraint.step(self.state, token)
        self.ids.append(token)
        events = self._parser.feed([token])
        if pressure is not None:
            self._follow_name(token, pressure, branch)
        if self.ends_with(token, len(self.ids)):
            events += self.close(stopped=token in self.ends)
        return events

    def close(self, *, stopped: bool) -> list[Event]:
        """End the turn here. The last event is the `Turn`."""
        self.done = True
        return self._parser.close(stopped=stopped, masked_mass=self._mass)

    def _follow_name(self, token: int, pressure: Pressure, branch: Branch) -> None:
        name = self._name = self._name or Name(self.constraint)
        name.add(token, pressure)
        self._mass = max(self._mass, name.mass)
        if not self.constraint.in_name(self.state):
            self._name = None
            if self._max_masked_mass is not None:
                self._guard(name, self._max_masked_mass, branch)

    def _guard(self, name: Name, limit: float, branch: Branch) -> None:
        while name.mass > limit:
            before = self.since(0)[: -len(name)]
            wanted = name.wanted(branch(len(before) + name.detour), before)
            if wanted == name.written:  # It only wanted other tokens or punctuation for this name.
                name.excuse(name.detour)
                continue
            instead = f"call {wanted!r}" if wanted else "write something else"
            self._parser.veto(
                wanted,
                f"The model wanted to {instead}, and the mask steered it to {name.written!r} "
                f"(masked mass {name.mass:.2f}, over the limit of {limit:g}).",
            )
            return
