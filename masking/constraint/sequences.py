"""Parses the last turn of a whole sequence, which `model.generate` gave."""

from dataclasses import replace

from masking.constraint.automaton import Constraint
from masking.constraint.state import Stake
from masking.constraint.tokens import Ids
from masking.turn import Turn

_ENDED = "The mask ended the turn here, since the model wanted what isn't allowed."


def parse_turn(constraint: Constraint, ids: Ids, pad: int, *, faithful: bool) -> Turn:
    """The last assistant turn of a sequence that may be padded on either side."""
    span = constraint.compiled.header.locate(ids)
    unpadded = (ids != pad).nonzero()[0]
    parser = constraint.parser(span.turn - int(unpadded[0]), span.spill)
    # A stopping criterion pads a row without ending it, unless the pad is an end itself.
    stop = None if pad in constraint.compiled.ends else unpadded[-1] + 1
    parser.feed(ids[span.turn : stop].tolist())
    turn = parser.close()[-1]
    assert isinstance(turn, Turn)
    if faithful and turn.rejected and _was_overruled(constraint, turn, span.spill):
        turn.rejected[-1] = replace(turn.rejected[-1], reason="substitution", message=_ENDED)
    return turn


def _was_overruled(constraint: Constraint, turn: Turn, spill: bytes) -> bool:
    """Whether it keeps to the mask up to its end, which is inside a name or a value."""
    if turn.finish == "length" or turn.rejected[-1].reason not in ("cut_off", "invalid_answer"):
        return False
    state = constraint.start_after(spill)
    for at, token in enumerate(turn.ids):
        if token not in constraint.allowed(state):
            stake = constraint.stake(state)
            last = len(turn.ids) - 1 - (stake is Stake.ANSWER)
            return at >= last and stake not in (None, Stake.SYNTAX)
        state = constraint.step(state, token)
    return False
