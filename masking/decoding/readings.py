"""What is read off a position's logits beside its token: the mask's pressure, and logprobs."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch

from masking.constraint import TokenSet
from masking.decoding.guard import Pressure, pressure_table, read_pressure
from masking.decoding.options import Options


class Step(NamedTuple):
    """One position of a turn, and what is known of it without the model."""

    allowed: TokenSet
    token: int | None
    """What is fed here. The last step of a plan may have no token."""
    certain: bool
    """Whether the token is forced or prefilled. If not, it is a guess that the model may refuse."""
    in_name: bool
    """From the opening quote on. `Name` decides which of these positions count."""
    unnarrowed: TokenSet | None
    """What the tool's own schema allows, where `narrow` may allow less."""
    logged: bool
    """Whether its log-probabilities are wanted."""

    @property
    def watched(self) -> bool:
        """Whether its logits are read even if they decide nothing."""
        return self.in_name or self.logged or self.unnarrowed is not None

    @property
    def needs_logits(self) -> bool:
        return self.watched or not self.certain


class Reading(NamedTuple):
    """The token at one position, and what its `Step` asked to be measured."""

    token: int
    pressure: Pressure | None = None
    logprobs: Sequence[tuple[int, float, float]] = ()
    """The id, raw and masked log-probability of the token, and then of the likeliest allowed."""


def read_logits(
    steps: Sequence[Step],
    tokens: torch.Tensor,
    logits: torch.Tensor,
    masked: torch.Tensor,
    unnarrowed: Iterator[torch.Tensor],
    options: Options,
) -> list[Reading]:
    """A reading for each step, from its row of each tensor. All come back in one transfer.

    `unnarrowed` gives the logits under that mask, for just the steps that have one.
    """
    # fp32 holds every token id exactly, so ids and numbers can share a tensor.
    parts = [tokens]
    for row, step in enumerate(steps):
        if step.in_name or step.unnarrowed is not None:
            within = None if step.in_name else next(unnarrowed)
            parts.append(pressure_table(logits[row : row + 1], masked[row : row + 1], within))
    listed = 0
    if options.logprobs:
        top = masked.topk(min(options.top_logprobs, masked.shape[1])).indices
        ids = torch.cat([tokens[:, None], top], dim=1)
        columns = [scores.log_softmax(-1).gather(1, ids) for scores in (logits, masked)]
        parts.append(torch.stack([ids.float(), *columns], dim=-1))
        listed = ids.shape[1]
    values = iter(torch.cat([part.flatten().float() for part in parts]).tolist())
    chosen = [int(token) for token in islice(values, len(steps))]
    pressures = [
        read_pressure([*islice(values, 3)]) if step.in_name or step.unnarrowed is not None else None
        for step in steps
    ]
    return [
        Reading(*pair, [(int(next(values)), next(values), next(values)) for _ in range(listed)])
        for pair in zip(chosen, pressures, strict=True)
    ]
