"""The positions of one turn that one forward pass decides."""

from masking.decoding.draft import Drafter
from masking.decoding.readings import Step
from masking.decoding.writer import Writer

_LONGEST = 64  # A plan is walked before anything is verified, so its cost needs a bound.


def plan(writer: Writer, drafter: Drafter | None, risk: float) -> list[Step]:
    """The next positions of a turn, through forced tokens and guesses, up to an open question.

    All tokens but the last step's are fed. At most `risk` of them come at or after a guess.
    """
    steps: list[Step] = []
    state, guessed = writer.state, 0
    if drafter:
        drafter.start(writer.ids)
    while True:
        step = writer.step_at(state, len(writer.ids) + len(steps))
        if drafter and not step.certain:
            step = step._replace(token=drafter.guess(state, step.allowed))
        steps.append(step)
        guessed += bool(guessed or not step.certain)
        if step.token is None or guessed > max(risk, 0) or len(steps) == _LONGEST:
            break
        if writer.ends_with(step.token, len(writer.ids) + len(steps)):
            break
        if drafter:
            drafter.add(step.token)
        state = writer.constraint.step(state, step.token)
    while not steps[-1].needs_logits:
        steps.pop()
    return steps
