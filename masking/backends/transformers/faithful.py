"""The faithful mask in a logits processor, which sees just one token of what the model wants.

So it goes on only with a token that spells the same, and otherwise ends the turn, before the call
can close.
"""

import re
from collections.abc import Callable
from math import inf

import torch

from masking.constraint import Constraint, Stake, State
from masking.constraint.transcriber import Phase
from masking.engine.apply import apply_masks
from masking.engine.overruling import Fluency
from masking.engine.wish import LONGEST, Verdict, Wish
from masking.repair.values import is_const

DEFINITE = 0.5
"""The probability from which the likeliest token is a wish. There is nothing else to go by."""
_CANDIDATES = 16
_CLOSED = "\0"
_IN_STRING = re.compile(r'(?:[^"\\]|\\.?)*', re.DOTALL)
_IN_NAME = re.compile(r"[\w./-]*")


def keep_faithful(
    constraint: Constraint,
    state: State,
    turn: Callable[[], list[int]],
    fluency: Fluency,
    raw: torch.Tensor,
    masked: torch.Tensor,
) -> Fluency:
    """Narrow one row of `masked` scores in place, if its mask bans the model's likeliest token."""
    if (stake := constraint.stake(state)) is None:
        return fluency
    wanted, allowed = int(raw.argmax()), constraint.allowed(state)
    is_order = stake is Stake.SYNTAX or (state.in_name and constraint.choice.mode != "auto")
    if wanted not in allowed and not is_order:
        least = max(fluency.threshold(stake), 0 if stake is Stake.CALL else DEFINITE)
        if raw.float().softmax(-1)[wanted] >= least:
            _follow(constraint, state, turn(), wanted, raw, masked)
    return fluency.after(wanted, allowed)


def _follow(
    constraint: Constraint,
    state: State,
    ids: list[int],
    wanted: int,
    raw: torch.Tensor,
    masked: torch.Tensor,
) -> None:
    compiled, stake, allowed = (
        constraint.compiled,
        constraint.stake(state),
        constraint.allowed(state),
    )
    wish = Wish(constraint, state, ids, len(ids) + LONGEST, compiled.ends)
    wish.add(wanted)
    verdict = wish.verdict
    if verdict is None and stake is Stake.CALL:  # Prose may start with a space, and no call does.
        verdict = Verdict.REPLY if compiled.vocabulary.decode([wanted]) == b" " else Verdict.STEER
    if verdict is Verdict.REPLY:
        replying, state, length = constraint.without_calls(state, ids)
        if length < len(ids):
            return _keep(masked, compiled.end, raw[wanted])
        masked[:] = apply_masks(masked[None], [replying.allowed(state)])[0]
        if replying.stake(state) is Stake.ANSWER:
            _follow(replying, state, ids, wanted, raw, masked)
        return
    if verdict is Verdict.STEER or (verdict is not Verdict.ADOPT and _is_form(constraint, state)):
        return
    if verdict is not Verdict.ADOPT:
        scores, tokens = masked.topk(min(_CANDIDATES, len(masked)))
        meant, forced = _meaning(constraint, state, wanted), allowed.only is not None
        for token in tokens[scores > -inf].tolist():
            if _alike(meant, _meaning(constraint, state, token), forced=forced):
                return _keep(masked, token, raw[wanted])
    # A number is a whole answer wherever it stops. With the token that it lacks, it is invalid.
    is_whole = compiled.end in allowed and compiled.may_be_in_call(wanted)
    _keep(masked, wanted if is_whole else compiled.end, raw[wanted])


def _keep(masked: torch.Tensor, token: int, score: torch.Tensor) -> None:
    """It gets the wish's score, or beam search would prefer a beam with another value."""
    masked.fill_(-inf)[token] = score


def _is_form(constraint: Constraint, state: State) -> bool:
    """Whether the next token leads up to the arguments, or is part of an order."""
    if state.in_name or not (position := constraint.position(state)):
        return not state.in_name
    levels, path = position.cursor.levels, position.cursor.path
    if position.tool:
        narrow = constraint.choice.narrow.get(position.tool.name, {})
        is_json = constraint.compiled.format.parameters is None
        return any(is_const(narrow.get(str(key))) for key in path[:1]) or (is_json and not levels)
    return position.is_forced_choice and (position.cursor.quoted or len(path) == len(levels))


def _meaning(constraint: Constraint, state: State, token: int) -> str:
    """What a token adds to a name or to the arguments, without what is only spelling."""
    piece = constraint.compiled.vocabulary.decode([token])
    text, position = piece.decode(errors="replace"), constraint.position(state)
    if state.in_name or not position:
        name = _IN_NAME.match(text)
        assert name
        return name[0].lower() + _CLOSED * (name.end() < len(text))
    syntax, data = position.transcriber.read(position.syntax, piece)
    inside, outside = "", data.decode(errors="replace")
    if position.cursor.quoted and (found := _IN_STRING.match(outside)):
        inside, outside = found[0], outside[found.end() + 1 :]
        inside += _CLOSED * bool(found.end() < len(data) or syntax.held.strip(b"\\"))
    elif not data or syntax.held:  # Markup, in which a line break may announce a parameter.
        return text if position.syntax.phase is Phase.GAP else text.strip()
    meaning = inside + re.sub(r"\s", "", outside)
    return meaning if constraint.allowed_without_narrow(state) else meaning.lower()


def _alike(wanted: str, other: str, *, forced: bool) -> bool:
    """Whether they differ only in how far they reach, into punctuation or a forced word."""
    short, long = sorted((wanted, other), key=len)
    rest = long[len(short) :]
    is_split = forced and short.isalpha() and rest.isalpha()
    # To stop short of a comma or a closing bracket would leave that choice open again.
    may_close = long is other or short.endswith(("}", "]"))
    is_punctuation = not rest.strip(':{["' + (_CLOSED + ",}]") * may_close) and (
        short or not wanted
    )
    return long.startswith(short) and bool(is_split or is_punctuation)
