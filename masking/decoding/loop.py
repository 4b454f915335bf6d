"""The fast loop: forced tokens ride along with their neighbours, and guesses are verified.

A guess never changes what is generated. Each position's token is chosen from that position's own
masked logits, as in a plain loop, and the positions after a guess count only if the choice turns
out to be the guess. So greedy output is the same, and sampling keeps its distribution.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import median_high
from typing import Protocol

import numpy as np
import torch

from masking.decoding.apply import apply_packed, pack_masks
from masking.decoding.draft import Drafter
from masking.decoding.guard import Pressure
from masking.decoding.options import Options
from masking.decoding.plan import Step, plan, step_at
from masking.decoding.runner import Ints, Runner, shared_length
from masking.decoding.sampler import Sampler
from masking.decoding.writer import Writer
from masking.turn import Event

# One more token in a pass costs about an eighth of what getting it right saves. A batch already
# spreads the fixed cost of a pass over its rows, so there a guess has to be likelier to pay.
_WORTHWHILE, _WORTHWHILE_IN_BATCH = 0.12, 0.6


@dataclass
class Allowance:
    """How many more tokens may be computed in vain, after guesses that the model refuses."""

    tokens: float = math.inf


@dataclass
class _Row:
    index: int
    writer: Writer
    drafter: Drafter | None
    seen: set[int]
    """The ids that the repetition penalty applies to, if there is one."""
    unfed: list[int] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    @property
    def chunk(self) -> list[int]:
        return self.unfed + [step.token for step in self.steps[:-1] if step.token is not None]

    def shorten(self, width: int) -> None:
        self.steps = self.steps[: max(0, width - len(self.unfed) + 1)]
        self.unfed = self.unfed[:width]


class Decoder(Protocol):
    """What writes the turns of one call: `Loop`, or a runtime's own for options that it lacks."""

    options: Options
    resumes: bool
    """Whether it can start from a filled cache."""

    def run(
        self, cache: Runner, writers: Sequence[Writer], allowance: Allowance
    ) -> Iterator[tuple[int, Event]]:
        """Write every turn to its end, and yield the events with the index of their writer.

        `cache` has one row, which holds the start of all prompts but none of them whole.
        """


@dataclass
class Loop:
    """The `Decoder` of every local backend."""

    options: Options
    resumes: bool = True

    def run(
        self, cache: Runner, writers: Sequence[Writer], allowance: Allowance
    ) -> Iterator[tuple[int, Event]]:
        sampler = Sampler(self.options)
        drafts = cache.croppable and (cache.ragged or len(writers) == 1)
        worthwhile = min(_WORTHWHILE * len(writers), _WORTHWHILE_IN_BATCH)
        rows = [
            _Row(
                index,
                writer,
                Drafter(writer.prompt, writer.constraint, worthwhile) if drafts else None,
                set(writer.prompt) if sampler.penalises else set(),
            )
            for index, writer in enumerate(writers)
        ]
        if len(rows) > 1:
            _fan_out(cache, [writer.prompt for writer in writers])
        first = True
        while True:
            for at, row in enumerate(rows):
                yield from ((row.index, event) for event in _write_forced(row.writer, cache, at))
            going = [at for at, row in enumerate(rows) if not row.writer.done]
            if not going:
                return
            if len(going) < len(rows):
                cache.select(going)
                rows = [rows[at] for at in going]
            _plan_pass(rows, cache, allowance, first)
            yield from _run_pass(rows, cache, sampler, allowance)
            first = False


def _fan_out(cache: Runner, prompts: Sequence[Sequence[int]]) -> None:
    """Compute what all prompts start with, which includes the tools, once for the whole batch."""
    shared = min(shared_length(prompts[0][:-1], prompt[:-1]) for prompt in prompts)
    # Padding would come after the shared part, and not every model can look past a gap.
    if shared and (cache.ragged or len(set(map(len, prompts))) == 1):
        cache.score(prompts[0][:shared])
    cache.select([0] * len(prompts))


def _write_forced(writer: Writer, cache: Runner, row: int) -> Iterator[Event]:
    while not writer.done:
        step = step_at(writer, writer.state, len(writer.ids))
        if step.token is None or step.needs_logits:
            return
        yield from writer.write(step.token, None, partial(cache.branch, row=row))


def _plan_pass(rows: Sequence[_Row], cache: Runner, allowance: Allowance, first: bool) -> None:
    for row, held in zip(rows, cache.ids, strict=True):
        row.unfed = row.writer.since(len(held))
        row.steps = plan(row.writer, row.drafter, allowance.tokens)
    if not first:
        # Padding is paid for like any token, so the longer half of the rows feed only a part.
        # Where there can be no gaps, all go at the pace of the slowest.
        widths = [len(row.chunk) for row in rows]
        width = median_high(widths) if cache.ragged else min(widths)
        for row in rows:
            row.shorten(width)


def _run_pass(
    rows: Sequence[_Row], cache: Runner, sampler: Sampler, allowance: Allowance
) -> list[tuple[int, Event]]:
    tokens, pressures = _ask_model(rows, cache, sampler)
    events = []
    for at, row in enumerate(rows):
        for offset, step in enumerate(row.steps):
            token = step.token if step.certain and step.token is not None else tokens[at, offset]
            pressure = pressures.get((at, offset))
            written = row.writer.write(token, pressure, partial(cache.branch, row=at))
            events += [(row.index, event) for event in written]
            if token != step.token:
                allowance.tokens -= len(row.steps) - 1 - offset
                break
    cache.take_back([len(row.writer) - 1 for row in rows])
    return events


def _ask_model(
    rows: Sequence[_Row], cache: Runner, sampler: Sampler
) -> tuple[dict[tuple[int, int], int], dict[tuple[int, int], Pressure]]:
    """The token chosen at each (row, step) that needs logits, and the pressure in names."""
    asked = [
        (at, offset)
        for at, row in enumerate(rows)
        for offset, step in enumerate(row.steps)
        if step.needs_logits
    ]
    steps = [rows[at].steps[offset] for at, offset in asked]
    columns = [offset - len(rows[at].steps) for at, offset in asked]  # From the end.
    # No mask reaches past `width`, so the masks can be packed before the logits' width is known.
    width = rows[0].writer.constraint.width
    extras = [
        pack_masks([step.allowed for step in steps], width),
        _seen(rows, asked) if sampler.penalises else np.zeros(0, np.int64),
    ]
    output, (masks, seen) = cache.feed([row.chunk for row in rows], -min(columns), extras)
    logits = torch.stack([output[at, c] for (at, _), c in zip(asked, columns, strict=True)]).float()
    masked = torch.full_like(logits, -math.inf)
    masked[:, :width] = apply_packed(logits[:, :width], masks)
    names = [i for i, step in enumerate(steps) if step.in_name]
    tokens, pressures = sampler.choose(logits, masked, seen, names)
    in_names = [asked[i] for i in names]
    return dict(zip(asked, tokens, strict=True)), dict(zip(in_names, pressures, strict=True))


def _seen(rows: Sequence[_Row], asked: Sequence[tuple[int, int]]) -> Ints:
    """The distinct ids before each asked position, padded with repeats: [positions, ids]."""
    for row in rows:
        row.seen.update(row.writer.ids)
    sets = [
        [*rows[at].seen, *(step.token for step in rows[at].steps[:offset])] for at, offset in asked
    ]
    width = max(map(len, sets))
    return np.array([ids + ids[:1] * (width - len(ids)) for ids in sets], dtype=np.int64)
