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
from time import perf_counter
from typing import Protocol, TypeAlias

import numpy as np
import torch

from masking.decoding.apply import apply_packed, pack_masks
from masking.decoding.draft import Drafter
from masking.decoding.options import Options
from masking.decoding.pace import USUAL, Pace
from masking.decoding.plan import plan
from masking.decoding.readings import Reading, Step, read_logits
from masking.decoding.runner import LONGEST_PASS, Ints, Runner, shared_length
from masking.decoding.sampler import Sampler
from masking.decoding.writer import Writer
from masking.turn import Event, Progress

Happening: TypeAlias = tuple[int, Event | Progress]
"""An event, with the index of its writer."""

# A batch spreads the fixed cost of a pass over its rows, so there a guess must be likelier to pay.
_WORTHWHILE_IN_BATCH = 0.6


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
        return self.unfed + self.planned(-1)

    def planned(self, steps: int) -> list[int]:
        return [step.token for step in self.steps[:steps] if step.token is not None]

    def shorten(self, width: int) -> None:
        self.steps = self.steps[: max(0, width - len(self.unfed) + 1)]
        self.unfed = self.unfed[:width]


class Decoder(Protocol):
    """What writes the turns of one call: `Loop`, or a runtime's own for options that it lacks."""

    options: Options
    takes_spliced: bool
    """Whether its cache may count positions from the end of the head."""

    def start(self, cache: Runner, prompts: Sequence[Sequence[int]]) -> int | None:
        """How many ids of the prompts a cache like this may bring along. None for an empty one."""

    def run(
        self, cache: Runner, writers: Sequence[Writer], allowance: Allowance
    ) -> Iterator[Happening]:
        """Write every turn to its end. `cache` has one row, of at most `start` ids."""


class Loop:
    """The `Decoder` of every local backend."""

    takes_spliced = True

    def __init__(self, options: Options, pace: Pace) -> None:
        self.options, self._sampler, self._pace = options, Sampler(options), pace

    def start(self, cache: Runner, prompts: Sequence[Sequence[int]]) -> int | None:
        """What all prompts start with, which includes the tools, is computed once for a batch."""
        # Padding would come after the shared part, and not every model can look past a gap.
        if not cache.ragged and len(set(map(len, prompts))) > 1:
            return None
        return min(shared_length(prompts[0][:-1], prompt[:-1]) for prompt in prompts)

    def run(
        self, cache: Runner, writers: Sequence[Writer], allowance: Allowance
    ) -> Iterator[Happening]:
        drafts = cache.croppable and (cache.ragged or len(writers) == 1)
        # Rounding depends on the widths of passes, and what a seed gives must not follow the clock.
        alone = self._pace.worthwhile() if self.options.seed is None else USUAL
        worthwhile = min(alone * len(writers), _WORTHWHILE_IN_BATCH)
        rows = [
            _Row(
                index,
                writer,
                Drafter(writer.prompt, writer.constraint, worthwhile) if drafts else None,
                set(writer.prompt) if self._sampler.reads_context else set(),
            )
            for index, writer in enumerate(writers)
        ]
        if len(rows) > 1:
            cache.select([0] * len(rows))
        while True:
            for at, row in enumerate(rows):
                yield from ((row.index, event) for event in _write_forced(row.writer, cache, at))
            going = [at for at, row in enumerate(rows) if not row.writer.done]
            if not going:
                return
            if len(going) < len(rows):
                cache.select(going)
                rows = [rows[at] for at in going]
            total = len(rows[0].writer.prompt)
            yield rows[0].index, Progress(min(len(cache), total), total)
            started, decodes = perf_counter(), len(rows) == 1 and len(cache) >= total
            _plan_pass(rows, cache, allowance)
            readings = self._ask_model(rows, cache)
            if decodes:
                self._pace.note(len(rows[0].chunk), perf_counter() - started)
            yield from _write_pass(rows, cache, readings, allowance)

    def _ask_model(self, rows: Sequence[_Row], cache: Runner) -> dict[tuple[int, int], Reading]:
        """The token, and what else was asked for, at each (row, step) that needs logits."""
        asked = [
            (at, offset)
            for at, row in enumerate(rows)
            for offset, step in enumerate(row.steps)
            if step.needs_logits
        ]
        chunks, sampler = [row.chunk for row in rows], self._sampler
        if not asked:
            cache.feed(chunks, 1)
            return {}
        steps = [rows[at].steps[offset] for at, offset in asked]
        columns = [offset - len(rows[at].steps) for at, offset in asked]  # From the end.
        unnarrowed = [(i, s.unnarrowed) for i, s in enumerate(steps) if s.unnarrowed is not None]
        # No mask reaches past `width`, so masks can be packed before the logits' width is known.
        width, nothing = rows[0].writer.constraint.compiled.width, np.zeros(0, np.int64)
        extras = [
            pack_masks([step.allowed for step in steps] + [mask for _, mask in unnarrowed], width),
            np.array([step.token if step.certain else -1 for step in steps], np.int64),
            _context(rows, asked) if sampler.reads_context else nothing,
            _turn(rows, asked) if sampler.reads_turn else nothing,
        ]
        output, (masks, given, context, turn) = cache.feed(chunks, -min(columns), extras)
        picked = [output[at, column] for (at, _), column in zip(asked, columns, strict=True)]
        logits = torch.stack(picked + [picked[i] for i, _ in unnarrowed]).float()
        masked = torch.full_like(logits, -math.inf)
        masked[:, :width] = apply_packed(logits[:, :width], masks)
        count = len(steps)
        seeds = [
            (seed, len(rows[at].writer.ids) + offset)
            for at, offset in asked
            if (seed := rows[at].writer.seed) is not None
        ]
        tokens = torch.where(given < 0, sampler.choose(masked[:count], context, turn, seeds), given)
        own = (masked[i] for i in range(count, count + len(unnarrowed)))
        readings = read_logits(steps, tokens, logits[:count], masked[:count], own, self.options)
        return dict(zip(asked, readings, strict=True))


def _write_forced(writer: Writer, cache: Runner, row: int) -> Iterator[Event]:
    while not writer.done:
        step = writer.step_at(writer.state, len(writer.ids))
        if step.token is None or step.needs_logits:
            return
        yield from writer.write(Reading(step.token), partial(cache.branch, row=row))


def _plan_pass(rows: Sequence[_Row], cache: Runner, allowance: Allowance) -> None:
    for row, held in zip(rows, cache.ids, strict=True):
        row.unfed = row.writer.since(len(held))
        row.steps = plan(row.writer, row.drafter, allowance.tokens)
    if len(rows) == 1:
        return
    widths = [len(row.chunk) for row in rows]
    if not cache.ragged:
        # Only an empty cache takes padding. After that, all go at the pace of the slowest.
        width = min(widths) if len(cache) else max(widths)
    elif any(len(held) < len(row.writer.prompt) for row, held in zip(rows, cache.ids, strict=True)):
        width = min(max(widths), LONGEST_PASS)
    else:
        # Padding is paid for like any token, so the longer half of the rows feed only a part.
        width = median_high(widths)
    for row in rows:
        row.shorten(width)


def _write_pass(
    rows: Sequence[_Row],
    cache: Runner,
    readings: dict[tuple[int, int], Reading],
    allowance: Allowance,
) -> list[Happening]:
    events: list[Happening] = []
    for at, row in enumerate(rows):
        for offset, step in enumerate(row.steps):
            reading = readings.get((at, offset)) or Reading(step.token or 0)
            written = row.writer.write(reading, partial(cache.branch, row=at))
            events += [(row.index, event) for event in written]
            if reading.token != step.token or row.writer.done:
                allowance.tokens -= len(row.steps) - 1 - offset
                break
    cache.take_back([len(row.writer) - 1 for row in rows])
    return events


def _context(rows: Sequence[_Row], asked: Sequence[tuple[int, int]]) -> Ints:
    """The distinct ids before each asked position, padded with repeats: [positions, ids]."""
    for row in rows:
        row.seen.update(row.writer.ids)
    sets = [[*rows[at].seen, *rows[at].planned(offset)] for at, offset in asked]
    width = max(map(len, sets))
    return np.array([ids + ids[:1] * (width - len(ids)) for ids in sets], np.int64)


def _turn(rows: Sequence[_Row], asked: Sequence[tuple[int, int]]) -> Ints:
    """The turn's ids before each asked position, padded with -1: [positions, ids]."""
    turns = [[*rows[at].writer.ids, *rows[at].planned(offset)] for at, offset in asked]
    width = max(map(len, turns)) + 1
    return np.array([ids + [-1] * (width - len(ids)) for ids in turns], np.int64)
