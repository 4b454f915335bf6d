"""Where the mask overrules a model: it bans a token that the model definitely wants."""

from math import inf
from typing import NamedTuple, TypeAlias

import torch

from masking.constraint import Stake, TokenSet

Likely: TypeAlias = dict[int, float]
"""The tokens that aren't unlikely at one position, with their probabilities, likeliest first."""

UNLIKELY = 0.05
"""A token under this probability is no wish."""
SURE = 0.9
"""A model that is overruled more often than not has a wish only where it is this sure."""
_MEMORY = 3


def likely_tokens(logits: torch.Tensor) -> list[Likely]:
    """For each row of raw logits."""
    top, tokens = logits.topk(min(int(1 / UNLIKELY), logits.shape[-1]))
    shares = (top - logits.logsumexp(-1, keepdim=True)).exp()
    # fp32 holds every token id exactly, so one transfer brings both.
    rows = zip(*torch.stack([tokens.float(), shares]).tolist(), strict=True)
    return [{int(t): p for t, p in zip(*row, strict=True) if p >= UNLIKELY} for row in rows]


class Fluency(NamedTuple):
    """Tells a model that means something from one that babbles, as a random one does.

    Where the mask allows few tokens, the first mostly picks one of them by itself, and the second
    hardly ever.
    """

    score: int = 0
    """Its recent hits, less its misses."""

    def threshold(self, stake: Stake) -> float:
        """The probability from which a banned token is a wish."""
        if self.score == -_MEMORY:
            return inf
        return UNLIKELY if self.score >= 0 or stake is Stake.CALL else SURE

    def after(self, likeliest: int | None, allowed: TokenSet) -> "Fluency":
        if allowed.inverted:
            return self
        hit = likeliest is not None and likeliest in allowed
        return Fluency(max(-_MEMORY, min(_MEMORY, self.score + (1 if hit else -1))))
