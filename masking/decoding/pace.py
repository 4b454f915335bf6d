"""How likely a guess has to be, from what a wider pass costs on this device.

A pass takes a fixed time, and some more for each token. A wrong guess wastes a token's time, and a
right one saves the fixed time. They break even where the likelihood is the token's share of both.
"""

import numpy as np

USUAL = 0.12
"""As on a CPU in fp32. It holds until enough passes have been timed."""
# Few and far apart: the widths of passes affect rounding, so they shouldn't follow every jitter.
_LEVELS = np.array([0.03, 0.06, USUAL, 0.25, 0.5])
_FEWEST, _LATEST = 12, 48  # A token costs more in a long context, so old passes are forgotten.


class Pace:
    """The times of one model's latest passes. Any number of threads can share one."""

    def __init__(self) -> None:
        self._passes: tuple[tuple[int, float], ...] = ()

    def note(self, tokens: int, seconds: float) -> None:
        self._passes = (*self._passes[1 - _LATEST :], (tokens, seconds))

    def worthwhile(self) -> float:
        """The likelihood below which a guess doesn't pay."""
        if len(passes := self._passes) < _FEWEST:
            return USUAL
        tokens, seconds = np.array(passes).T
        wider, slower = tokens[:, None] - tokens, seconds[:, None] - seconds
        if not (pairs := wider > 0).any():
            return USUAL
        # Theil and Sen's line, which a pass that waited or compiled a grammar doesn't move.
        each = max(0, np.median(slower[pairs] / wider[pairs]))
        fixed = max(0, np.median(seconds - each * tokens))
        if not fixed + each:
            return USUAL
        share = max(_LEVELS[0], each / (fixed + each))
        return float(_LEVELS[abs(np.log(_LEVELS / share)).argmin()])
