"""The logits processor."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from transformers import LogitsProcessor

from masking.backends.transformers.faithful import keep_faithful
from masking.constraint import OVER, Constraint, Ids, Rehearsal, Span, State
from masking.engine.apply import apply_masks
from masking.engine.overruling import Fluency
from masking.errors import MaskingError

_ID = np.dtype(np.int64).itemsize
_Trail: TypeAlias = "tuple[State, _Trail | None]"  # A row's states, from the last one back.


class _Row(NamedTuple):
    """A row as it was last seen."""

    constraint: Constraint
    span: Span
    tail: bytes
    """Its ids from the header on. A step compares these, and never reads the prompt."""
    trail: _Trail
    fluency: Fluency = Fluency()

    def turn(self) -> list[int]:
        ids: list[int] = np.frombuffer(self.tail, np.int64).tolist()
        return ids[self.span.turn - self.span.header :]


class MaskProcessor(LogitsProcessor):
    """Sets the score of every token that may not come next to -inf, in a new tensor.

    A row's state is a function of its ids since the last assistant header. The rows of the last
    call are kept only as a shortcut, so beams, drafts, padding and reuse need no special cases.
    """

    def __init__(
        self, constraints: Sequence[Constraint], *, per_prompt: bool = False, faithful: bool = False
    ) -> None:
        if not constraints:
            raise MaskingError("The list of choices is empty. Pass one choice for each prompt.")
        self._constraints, self._faithful = constraints, faithful
        self._per_prompt = per_prompt or len(constraints) > 1
        compiled = constraints[0].compiled
        self._width, self._anchors = compiled.width, compiled.header.anchors
        self._rows: list[_Row] = []
        self._shape = (0, 0)
        self._first_header = 0
        self._rehearsal = Rehearsal(constraints)  # The prompt is read before our first call.

    def reset(self) -> None:
        """Forget the last rows. Nothing needs this, but `outlines.Generator` calls it."""
        self._rows, self._shape = [], (0, 0)

    def __deepcopy__(self, memo: object) -> MaskProcessor:
        return copy(self)  # Its rows are replaced and never edited, and the rest is shared anyway.

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.FloatTensor:
        count, length = input_ids.shape
        if scores.shape[-1] < self._width:
            raise MaskingError(
                f"The scores cover {scores.shape[-1]} tokens, but the mask's tokenizer has "
                f"{self._width}. Give the mask the model's own tokenizer. An assistant "
                "model needs that same tokenizer too."
            )
        rows = self._extend(input_ids) if (count, length - 1) == self._shape else None
        if rows is None:
            rows = self._locate(_on_host(input_ids))
        self._rows, self._shape = rows, (count, length)
        allowed = [row.constraint.allowed(row.trail[0]) for row in rows]
        masked = apply_masks(scores, allowed)
        for index, row in enumerate(rows if self._faithful else ()):
            given = row.constraint, row.trail[0], row.turn, row.fluency
            rows[index] = row._replace(fluency=keep_faithful(*given, scores[index], masked[index]))
        return masked  # type: ignore[return-value]

    def _extend(self, input_ids: torch.Tensor) -> list[_Row] | None:
        """The new rows, if each is one of the last with one more token."""
        skipped = 0 if input_ids.is_cpu else self._first_header
        ids = _on_host(input_ids[:, skipped:] if skipped else input_ids)
        rows = []
        for index, last in enumerate(self._rows):
            tail = ids[index, last.span.header - skipped :].tobytes()
            if not tail.startswith(last.tail):
                beam = self._parent(tail, last)
                if beam is None:
                    return None
                last = beam
            constraint, span, _, trail, fluency = last
            if trail[0] is OVER and not self._anchors.isdisjoint(
                np.frombuffer(tail, np.int64)[1:].tolist()
            ):
                return None  # A new header may have come.
            state = constraint.step(trail[0], ids.item(index, -1))
            rows.append(_Row(constraint, span, tail, (state, trail), fluency))
        return rows

    def _parent(self, tail: bytes, like: _Row) -> _Row | None:
        for row in self._rows:
            if row[:2] == like[:2] and tail.startswith(row.tail):
                return row
        return None

    def _locate(self, ids: Ids) -> list[_Row]:
        """The rows of a new run, or of one that has jumped, as it does after a draft."""
        self._rehearsal.stop()
        copies, odd = divmod(len(ids), len(self._constraints))
        if odd:
            raise self._miscount(f"{len(ids)} rows")
        rows = []
        for index, sequence in enumerate(ids):
            span = self._constraints[0].compiled.header.locate(sequence)
            if self._per_prompt:
                first = ids[index - index % copies]
                if not np.array_equal(first[: span.turn], sequence[: span.turn]):
                    raise self._miscount("more prompts than that")
            rows.append(self._replay(self._constraints[index // copies], sequence, span, index))
        self._first_header = min(row.span.header for row in rows)
        return rows

    def _replay(self, constraint: Constraint, ids: Ids, span: Span, index: int) -> _Row:
        tail, turn = ids[span.header :].tobytes(), ids[span.turn :]
        trail: _Trail = (constraint.start_after(span.spill), None)
        known = 0
        if index < len(self._rows) and (last := self._rows[index])[:2] == (constraint, span):
            before = np.frombuffer(last.tail, np.int64)[span.turn - span.header :]
            shorter = min(len(before), len(turn))
            known = int(np.append(before[:shorter] != turn[:shorter], True).argmax())
            trail = last.trail
            for _ in range(len(before) - known):
                trail = trail[1] or trail
        for token in turn[known:].tolist():
            trail = (constraint.step(trail[0], token), trail)
        continues = any(row.tail in (tail, tail[:-_ID]) for row in self._rows)
        if trail[0] is OVER and not continues:
            _check_start(constraint, turn.tolist(), span.spill)
        return _Row(constraint, span, tail, trail)

    def _miscount(self, found: str) -> MaskingError:
        return MaskingError(
            f"The processor has {len(self._constraints)} choice(s), but the batch has {found}. "
            "Pass one choice for all prompts, or a list with one for each."
        )


def _check_start(constraint: Constraint, turn: Sequence[int], spill: bytes) -> None:
    """Refuse a turn that starts off the grammar. One that is finished is fine."""
    header, vocabulary = constraint.compiled.header, constraint.compiled.vocabulary
    if not (header.anchors & vocabulary.control).isdisjoint(turn):
        raise header.missing()  # The header that we found is an earlier turn's.
    state = constraint.start_after(spill)
    for at, token in enumerate(turn):
        if token not in constraint.allowed(state):
            if token in vocabulary.control:
                raise MaskingError(
                    "The prompt has padding or an end of turn after its assistant header, so "
                    "no call can follow. Pad on the left (padding_side='left'), or build the "
                    "prompt with mask.prompt(messages, choice)."
                )
            written, bad = (
                vocabulary.decode(ids).decode(errors="replace") for ids in (turn[:at], [token])
            )
            raise MaskingError(
                f"The prompt is already off the grammar: under {constraint.choice!r}, the token "
                f"{bad!r} can't follow {written[-60:]!r}. A hand-written prefill may split a "
                "token, or be for another choice. Let mask.prompt(messages, choice) add the "
                "prefill, which ends on a token boundary."
            )
        if token in constraint.compiled.ends:
            return
        state = constraint.step(state, token)


def _on_host(ids: torch.Tensor) -> Ids:
    return (ids if ids.is_cpu and ids.dtype is torch.int64 else ids.cpu().long()).numpy()
