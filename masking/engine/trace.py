"""Position by position, what the model wanted against what the mask allowed."""

import html
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile

import numpy as np
import torch

from masking.constraint import Constraint, TokenSet
from masking.engine.apply import apply_masks
from masking.engine.runner import Runner
from masking.errors import MaskingError
from masking.tokenizer.vocabulary import Vocabulary

_POSITIONS_PER_PASS = 128  # Bounds the logits in memory.
_COLUMNS = ("token", "allowed", "raw", "masked", "masked mass", "wanted instead")


@dataclass(frozen=True)
class Position:
    """One token of a turn. Log-probabilities are natural, and before any sampling option."""

    id: int
    token: str
    allowed: int
    """How many tokens the mask allowed here."""
    raw_logprob: float
    masked_logprob: float
    """Among the allowed tokens. -inf if this one wasn't among them."""
    masked_mass: float
    """The raw probability of all banned tokens."""
    wanted_id: int
    wanted: str
    """The model's likeliest token, mask or no mask."""
    wanted_logprob: float
    overruled: bool
    """Whether the mask banned `wanted`."""


class Trace(tuple[Position, ...]):
    """The positions of a turn. It prints as a table, and displays as one in Jupyter."""

    __slots__ = ()

    def __repr__(self) -> str:
        rows = [_COLUMNS, *map(_cells, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{side}{width}" for side, width in zip("<>>>><", widths, strict=True)]
        return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)

    def _repr_html_(self) -> str:
        head = "".join(f"<th>{column}</th>" for column in _COLUMNS)
        body = "".join(map(_html_row, self))
        # The classes keep MathJax from reading a model's dollar signs as formulas.
        return (
            '<table class="tex2jax_ignore mathjax_ignore" style="font-family: monospace">'
            f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        )


def trace(
    runner: Runner, ids: Sequence[int], constraint: Constraint, pad: int, window: int | None
) -> Trace:
    """The last turn of `ids`, which may be padded with `pad` on either side."""
    if strange := [token for token in ids if not 0 <= token < runner.width]:
        raise MaskingError(
            f"The model has no token {strange[0]}. Pass a sequence's input ids, and not its labels."
        )
    ids = list(dropwhile(lambda token: token == pad, ids))
    span = constraint.compiled.header.locate(np.array(ids, dtype=np.intp))
    state, masks = constraint.start_after(span.spill), []
    for token in ids[span.turn :]:
        if token == pad and token not in constraint.compiled.ends:
            break
        masks.append(constraint.allowed(state))
        state = constraint.step(state, token)
        if token in constraint.compiled.ends:
            break
    if window and (length := span.turn + len(masks)) > window:
        raise MaskingError(
            f"The sequence has {length:,} tokens, more than the model's window of {window:,}."
        )
    cache = runner.new_cache()
    positions: list[Position] = []
    for start in range(0, len(masks), _POSITIONS_PER_PASS):
        allowed = masks[start : start + _POSITIONS_PER_PASS]
        end = span.turn + start + len(allowed)
        logits = runner.score(cache, ids[len(cache) : end - 1], len(allowed))
        positions += _positions(
            logits, ids[end - len(allowed) : end], allowed, constraint.compiled.vocabulary
        )
    return Trace(positions)


def _positions(
    logits: torch.Tensor, ids: Sequence[int], allowed: Sequence[TokenSet], vocabulary: Vocabulary
) -> Iterator[Position]:
    raw, masked = logits.log_softmax(-1), apply_masks(logits, allowed).log_softmax(-1)
    rows = range(len(ids))
    top, wanted = raw.max(-1)
    mass = (raw.exp() * masked.isneginf()).sum(-1).clamp(max=1)
    columns = [part.tolist() for part in (raw[rows, ids], masked[rows, ids], mass, wanted, top)]

    def text(token: int) -> str:
        return vocabulary.decode([token]).decode(errors="backslashreplace")

    for token, tokens, values in zip(ids, allowed, zip(*columns, strict=True), strict=True):
        raw_logprob, masked_logprob, masked_mass, wanted_id, wanted_logprob = values
        yield Position(
            id=token,
            token=text(token),
            allowed=len(tokens),
            raw_logprob=raw_logprob,
            masked_logprob=masked_logprob,
            masked_mass=masked_mass,
            wanted_id=wanted_id,
            wanted=text(wanted_id),
            wanted_logprob=wanted_logprob,
            overruled=wanted_id not in tokens,
        )


def _cells(position: Position) -> tuple[str, ...]:
    """`repr` shows whitespace, and keeps a model's escape codes away from the terminal."""
    wanted = ""
    if position.wanted_id != position.id:
        banned = ", banned" if position.overruled else ""
        wanted = f"{position.wanted!r} ({math.exp(position.wanted_logprob):.0%}{banned})"
    numbers = (position.raw_logprob, position.masked_logprob, position.masked_mass)
    rounded = (f"{round(number, 2) + 0.0:.2f}" for number in numbers)  # The sum turns -0.0 to 0.0.
    return repr(position.token), f"{position.allowed:,}", *rounded, wanted


def _html_row(position: Position) -> str:
    cells = "".join(
        f'<td style="white-space: pre; text-align: {side}">{html.escape(cell)}</td>'
        for cell, side in zip(_cells(position), ("left", *["right"] * 4, "left"), strict=True)
    )
    return f'<tr style="background: rgba(220, 60, 40, {position.masked_mass / 2:.2f})">{cells}</tr>'
