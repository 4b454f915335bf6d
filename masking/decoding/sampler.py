"""Choosing the tokens of many positions at once, as transformers would one by one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from masking.decoding.options import Options
from masking.errors import MaskingError


class Sampler:
    """The penalties, then temperature, top-k, top-p and min-p, by transformers' own processors.

    Attributes:
        reads_context: whether a penalty needs the ids before a position.
        reads_turn: whether one needs the turn's own ids.
    """

    def __init__(self, options: Options) -> None:
        if options.do_sample and options.temperature == 0:
            raise MaskingError("temperature must be above 0 to sample. For greedy, drop do_sample.")
        self._options = options
        self.reads_context = options.repetition_penalty not in (None, 1)
        self.reads_turn = bool(options.frequency_penalty or options.presence_penalty)
        warpers: list[tuple[Any, float | None, float]] = [
            (TemperatureLogitsWarper, options.temperature, 1),
            (TopKLogitsWarper, options.top_k, 0),
            (TopPLogitsWarper, options.top_p, 1),
            (MinPLogitsWarper, options.min_p, 0),
        ]
        self._warpers = [
            make(value)
            for make, value, off in warpers
            if options.do_sample and value not in (None, off)
        ]

    def choose(
        self,
        scores: torch.Tensor,
        context: torch.Tensor,
        turn: torch.Tensor,
        seeds: Sequence[tuple[int, int]],
    ) -> torch.Tensor:
        """A token for each row of masked `scores`.

        Args:
            context: each row's distinct earlier ids, padded with repeats.
            turn: each row's earlier ids in its turn, padded with -1.
            seeds: each row's seed and position in its turn. Without, torch's own state is used.
        """
        if self.reads_context:
            repetition: Any = RepetitionPenaltyLogitsProcessor
            scores = repetition(self._options.repetition_penalty)(context, scores)
        if self.reads_turn:
            scores = penalise(scores, turn, self._options)
        for warper in self._warpers:
            scores = warper(context, scores)
        if not self._options.do_sample:
            return scores.argmax(-1)
        if not seeds:
            return scores.softmax(-1).multinomial(1)[:, 0]
        # A position's noise depends on nothing but the seed and that position. So guesses, other
        # rows and other requests can't change a sample. This is `multinomial`'s own method.
        noise, generator = torch.empty_like(scores), torch.Generator(scores.device)
        for row, (seed, position) in enumerate(seeds):
            (mixed,) = np.random.SeedSequence([position, seed % 2**64]).generate_state(1).tolist()
            noise[row].exponential_(generator=generator.manual_seed(mixed))
        return (scores.softmax(-1) / noise).argmax(-1)


def penalise(scores: torch.Tensor, turn: torch.Tensor, options: Options) -> torch.Tensor:
    """OpenAI's frequency and presence penalties, for the ids in each row of `turn` but -1."""
    counts = torch.zeros_like(scores).scatter_add_(
        1, turn.clamp(min=0), (turn >= 0).type_as(scores)
    )
    frequency, presence = options.frequency_penalty or 0, options.presence_penalty or 0
    return scores - frequency * counts - presence * counts.clamp(max=1)
