"""Choosing the tokens of several positions at once, as transformers would one by one."""

from typing import Any

import numpy as np
import torch

from masking.engine.core import Request
from masking.engine.options import Options


class Sampler:
    """The penalties, then temperature, top-k, top-p and min-p, by transformers' own processors."""

    def __init__(self, request: Request) -> None:
        import transformers  # Late, so that it can be imported while llama.cpp reads a file.

        options = self._options = request.options
        self._seed = request.seed
        self._repetition: Any = None
        if (penalty := options.repetition_penalty or 1) != 1:
            self._repetition = transformers.RepetitionPenaltyLogitsProcessor(penalty)
            self._in_prompt = list(set(request.prompt))
        warpers: list[tuple[Any, float | None, float]] = [
            (transformers.TemperatureLogitsWarper, options.temperature, 1),
            (transformers.TopKLogitsWarper, options.top_k, 0),
            (transformers.TopPLogitsWarper, options.top_p, 1),
            (transformers.MinPLogitsWarper, options.min_p, 0),
        ]
        self._warpers = [
            make(value)
            for make, value, off in warpers
            if options.do_sample and value not in (None, off)
        ]

    def choose(self, scores: torch.Tensor, turn: list[int], positions: list[int]) -> list[int]:
        """A token for each row of masked `scores`, which stands at its position of `turn`."""
        options = self._options
        if self._repetition or options.frequency_penalty or options.presence_penalty:
            rows = zip(scores.split(1), positions, strict=True)
            scores = torch.cat([self._penalised(row, turn[:at]) for row, at in rows])
        for warper in self._warpers:
            if scores.is_cpu and hasattr(warper, "top_p"):
                # It sorts, which for a whole vocabulary takes as long as a small model's pass.
                left = torch.from_numpy(np.flatnonzero((scores.numpy() > -np.inf).any(0)))
                scores = scores.index_copy(1, left, warper(None, scores[:, left]))
            else:
                scores = warper(None, scores)
        if not options.do_sample:
            return scores.argmax(-1).tolist()
        if self._seed is None:
            return scores.softmax(-1).multinomial(1)[:, 0].tolist()
        # A position's noise depends on nothing but the seed and that position. So drafts and
        # other sequences can't change a sample. This is `multinomial`'s own method.
        noise, generator = torch.empty_like(scores), torch.Generator(scores.device)
        for row, position in zip(noise, positions, strict=True):
            (mixed,) = np.random.SeedSequence([position, self._seed % 2**64]).generate_state(1)
            row.exponential_(generator=generator.manual_seed(int(mixed)))
        return (scores.softmax(-1) / noise).argmax(-1).tolist()

    def _penalised(self, scores: torch.Tensor, before: list[int]) -> torch.Tensor:
        if self._repetition:
            seen = torch.tensor([self._in_prompt + before], device=scores.device)
            scores = self._repetition(seen, scores)
        return penalise(scores, torch.tensor([[-1, *before]], device=scores.device), self._options)


def penalise(scores: torch.Tensor, turn: torch.Tensor, options: Options) -> torch.Tensor:
    """OpenAI's frequency and presence penalties, for the ids in each row of `turn` but -1."""
    counts = torch.zeros_like(scores).scatter_add_(
        1, turn.clamp(min=0), (turn >= 0).type_as(scores)
    )
    frequency, presence = options.frequency_penalty or 0, options.presence_penalty or 0
    return scores - frequency * counts - presence * counts.clamp(max=1)
