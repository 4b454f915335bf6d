"""Choosing the tokens of many positions at once, as transformers would one by one."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from masking.decoding.guard import Pressure, pressure_table, read_pressure
from masking.decoding.options import Options
from masking.errors import MaskingError


class Sampler:
    """The repetition penalty, temperature, top-k and top-p, by transformers' own processors."""

    def __init__(self, options: Options) -> None:
        self._samples = options.do_sample
        steps: list[tuple[Any, float | None, float]] = [
            (RepetitionPenaltyLogitsProcessor, options.repetition_penalty, 1)
        ]
        if self._samples:
            steps += [
                (TemperatureLogitsWarper, options.temperature, 1),
                (TopKLogitsWarper, options.top_k, 0),
                (TopPLogitsWarper, options.top_p, 1),
            ]
        self.penalises = options.repetition_penalty not in (None, 1)
        try:
            self._processors = [
                make(value) for make, value, off in steps if value not in (None, off)
            ]
        except ValueError as error:
            raise MaskingError(f"A sampling option is out of range: {error}") from None

    def choose(
        self, logits: torch.Tensor, masked: torch.Tensor, seen: torch.Tensor, names: Sequence[int]
    ) -> tuple[list[int], list[Pressure]]:
        """A token for each row of `masked`, and the pressure at the rows that are in `names`.

        `seen` holds the ids that each row's penalty applies to. All comes back in one transfer.
        """
        scores = masked
        for processor in self._processors:
            scores = processor(seen, scores)
        tokens = scores.softmax(-1).multinomial(1) if self._samples else scores.argmax(-1)
        tables = [pressure_table(logits[i : i + 1], masked[i : i + 1]) for i in names]
        values = torch.cat([part.flatten().float() for part in (tokens, *tables)]).tolist()
        rows = range(len(tokens), len(values), len(Pressure._fields))
        return [int(v) for v in values[: len(tokens)]], [read_pressure(values[i:]) for i in rows]
