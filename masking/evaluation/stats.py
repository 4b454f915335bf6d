"""A rate with its interval, and the comparison of two arms on the same cases."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import comb, sqrt

_Z = 1.959963984540054  # For 95%.


@dataclass(frozen=True)
class Rate:
    """So many turns of a total. It prints as a percentage, with its interval."""

    count: int
    total: int

    @classmethod
    def of(cls, hits: Iterable[bool]) -> Rate:
        hits = list(hits)
        return cls(sum(hits), len(hits))

    @property
    def share(self) -> float:
        return self.count / self.total if self.total else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%."""
        middle, scale = self.count + _Z**2 / 2, self.total + _Z**2
        half = _Z * sqrt(self.count * (1 - self.share) + _Z**2 / 4)
        return max(0.0, (middle - half) / scale), min(1.0, (middle + half) / scale)

    def __str__(self) -> str:
        low, high = self.interval
        share = f"{self.share:.0%}"
        if 0 < self.count < self.total:  # Rounding must not turn some into none, or into all.
            share = {"0%": "<1%", "100%": ">99%"}.get(share, share)
        return f"{share} ({100 * low:.0f}-{100 * high:.0f})" if self.total else "-"


@dataclass(frozen=True)
class Comparison:
    """Of a total of cases, those that count for one arm alone, and those for the other alone."""

    wins: int
    losses: int
    total: int

    @classmethod
    def of(cls, pairs: Iterable[tuple[bool, bool]]) -> Comparison:
        pairs = list(pairs)
        return cls(pairs.count((True, False)), pairs.count((False, True)), len(pairs))

    @property
    def difference(self) -> float:
        """The first arm's share, less the other's."""
        return (self.wins - self.losses) / self.total if self.total else 0.0

    @property
    def p(self) -> float:
        """McNemar's exact test, two-sided."""
        differing = self.wins + self.losses
        tail = sum(comb(differing, k) for k in range(min(self.wins, self.losses) + 1))
        return min(1.0, 2 * tail / (1 << differing))

    def __str__(self) -> str:
        p = "p < 0.001" if self.p < 0.001 else f"p = {self.p:.2g}"
        return f"+{self.wins} -{self.losses}, {p}"
