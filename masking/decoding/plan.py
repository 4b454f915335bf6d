"""The positions of one turn that one forward pass decides."""

from typing import NamedTuple

from masking.constraint import State, TokenSet
from masking.decoding.draft import Drafter
from masking.decoding.writer import Writer

_LONGEST = 64  # A plan is walked before anything is verified, so its cost needs a bound.


class Step(NamedTuple):
    """One position of a plan."""

    allowed: TokenSet
    token: int | None
    """What is fed here. The last step may have no token."""
    certain: bool
    """Whether the token is forced or prefilled. If not, it is a guess that the model may refuse."""
    in_name: bool
    """From the opening quote on. `Name` decides which of these positions count."""

    @property
    def needs_logits(self) -> bool:
        """A name's logits are read even where they decide nothing, for the masked mass."""
        return self.in_name or not self.certain


def step_at(writer: Writer, state: State, position: int) -> Step:
    """What is known of a position without the model."""
    constraint = writer.constraint
    allowed = constraint.allowed(state)
    token = writer.prefill[position] if position < len(writer.prefill) else allowed.only
    return Step(allowed, token, token is not None, constraint.in_name(state))


def plan(writer: Writer, drafter: Drafter | None, risk: float) -> list[Step]:
    """The next positions of a turn, through forced tokens and guesses, up to an open question.

    All tokens but the last step's are fed. At most `risk` of them come at or after a guess.
    """
    steps: list[Step] = []
    state, guessed = writer.state, 0
    if drafter:
        drafter.start(writer.ids)
    while True:
        step = step_at(writer, state, len(writer.ids) + len(steps))
        if drafter and not step.certain:
            step = step._replace(token=drafter.guess(state, step.allowed))
        steps.append(step)
        guessed += bool(guessed or not step.certain)
        if step.token is None or guessed > risk or len(steps) == _LONGEST:
            break
        if writer.ends_with(step.token, len(writer.ids) + len(steps)):
            break
        if drafter:
            drafter.add(step.token)
        state = writer.constraint.step(state, step.token)
    while not steps[-1].needs_logits:
        steps.pop()
    return steps
