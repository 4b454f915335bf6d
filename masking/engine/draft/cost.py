"""How likely a draft has to be to pay, from what a wider pass costs on this device.

A pass takes a fixed time, and some more for each token. A wrong draft wastes a token's time, and a
right one saves the fixed time. They break even where the likelihood is the token's share of both.
"""

import numpy as np

_ON_A_CPU = 0.12  # In fp32. It is assumed until enough passes have been timed.
_IN_A_BATCH = 0.6  # A batch spreads the fixed time over its sequences, so drafts pay less there.
# Few and far apart: the widths of passes affect rounding, so they shouldn't follow every jitter.
_LEVELS = np.array([0.03, 0.06, _ON_A_CPU, 0.25, 0.5])
_FEWEST, _LATEST = 12, 48  # A token costs more in a long context, so old passes are forgotten.


class PassCost:
    """The times of one model's latest passes. Any number of threads can share one."""

    def __init__(self) -> None:
        self._passes: tuple[tuple[int, float], ...] = ()
        self._break_even = _ON_A_CPU

    def note(self, tokens: int, seconds: float) -> None:
        self._passes = (*self._passes[1 - _LATEST :], (tokens, seconds))

    def min_likelihood(self, sequences: int, *, repeatable: bool) -> float:
        """The likelihood below which a draft doesn't pay, in a pass of so many sequences.

        Args:
            repeatable: ignore the timings, since what a seed gives must not depend on the clock.
        """
        return min((_ON_A_CPU if repeatable else self._break_even) * sequences, _IN_A_BATCH)

    def fit(self) -> None:
        """Work the break-even point out again, if the passes so far show it."""
        if len(passes := self._passes) < _FEWEST:
            return
        tokens, seconds = np.array(passes).T
        wider, slower = tokens[:, None] - tokens, seconds[:, None] - seconds
        if not (pairs := wider > 0).any():
            return
        # Theil and Sen's line, which a pass that waited or compiled a grammar doesn't move.
        each = max(0, np.median(slower[pairs] / wider[pairs]))
        fixed = max(0, np.median(seconds - each * tokens))
        if fixed + each:
            share = max(_LEVELS[0], each / (fixed + each))
            self._break_even = float(_LEVELS[abs(np.log(_LEVELS / share)).argmin()])
