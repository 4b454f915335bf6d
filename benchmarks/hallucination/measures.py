"""Rates, paired tests and the guard's trade-off, from the records alone."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from scipy.stats import binomtest

from benchmarks.hallucination.arms import ARMS
from benchmarks.hallucination.cases import BASIC
from benchmarks.hallucination.results import Attempt, Record
from benchmarks.hallucination.scoring import HALLUCINATIONS, VALID_CALLS

Measure: TypeAlias = Callable[[Attempt], bool]

LIMITS = (0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
TOLERATED_LOSS = 0.05
UNTUNED_LIMIT = 0.5  # For a run without tuning cases: the model mostly wanted something else.
GUARDED = ("mask", "mask+line", "focus")

LABELS = {}
for _name, _arm in ARMS.items():
    LABELS[_name] = _arm.label
    if _name in GUARDED:
        LABELS[f"{_name}+guard"] = f"{_arm.label} + guard"


@dataclass(frozen=True)
class Rate:
    count: int
    total: int

    @classmethod
    def of(cls, hits: Iterable[bool]) -> "Rate":
        hits = list(hits)
        return cls(sum(hits), len(hits))

    @property
    def share(self) -> float:
        return self.count / self.total if self.total else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%."""
        low, high = binomtest(self.count, self.total).proportion_ci(method="wilson")
        return float(low), float(high)

    def __str__(self) -> str:
        if not self.total:
            return "–"
        low, high = self.interval
        return f"{self.share:.0%} ({100 * low:.0f}–{100 * high:.0f})"


@dataclass(frozen=True)
class Paired:
    """The cases on which two arms differ."""

    wins: int
    losses: int

    @classmethod
    def of(cls, pairs: Iterable[tuple[bool, bool]]) -> "Paired":
        pairs = list(pairs)
        return cls(pairs.count((True, False)), pairs.count((False, True)))

    @property
    def p(self) -> float:
        """McNemar's exact test, two-sided."""
        differing = self.wins + self.losses
        return float(binomtest(self.wins, differing).pvalue) if differing else 1.0

    def __str__(self) -> str:
        p = "p < 0.001" if self.p < 0.001 else f"p = {self.p:.2g}"
        return f"+{self.wins} −{self.losses}, {p}"


def strictly(*outcomes: str) -> Measure:
    return lambda attempt: attempt.outcome in outcomes


def leniently(*outcomes: str) -> Measure:
    return lambda attempt: attempt.lenient in outcomes


def select(records: Iterable[Record], split: str, *scenarios: str) -> list[Record]:
    """The records of a split, in any of `scenarios` if some are given."""
    return [r for r in records if r.split == split and (not scenarios or r.scenario in scenarios)]


def attempts(records: Iterable[Record], key: str) -> list[Attempt]:
    return [record.attempts[key] for record in records if key in record.attempts]


def rate(records: Iterable[Record], key: str, measure: Measure) -> Rate:
    return Rate.of(map(measure, attempts(records, key)))


def paired(records: Iterable[Record], key: str, other: str, measure: Measure) -> Paired:
    both = [r.attempts for r in records if key in r.attempts and other in r.attempts]
    return Paired.of((measure(each[key]), measure(each[other])) for each in both)


def trade_off(records: Sequence[Record], key: str, limit: float) -> tuple[Rate, Rate]:
    """The substitutions that `max_masked_mass=limit` catches, and the right calls that it loses."""

    def vetoed(outcome: str) -> Rate:
        masses = [a.masked_mass for a in attempts(records, key) if a.outcome == outcome]
        return Rate.of(mass > limit for mass in masses if mass is not None)

    return vetoed("substitution"), vetoed("right_call")


def pick_limit(records: Sequence[Record]) -> float:
    """The limit that catches most on the tuning cases, within the tolerated loss, in both modes."""
    tuning = select(records, "tune", *BASIC)

    def merit(limit: float) -> tuple[bool, int, int, float]:
        trades = [trade_off(tuning, f"{mode}/mask", limit) for mode in ("auto", "specified")]
        tolerable = all(lost.share <= TOLERATED_LOSS for _, lost in trades)
        caught = sum(caught.count for caught, _ in trades) if tolerable else 0
        lost = sum(lost.count for _, lost in trades)
        return tolerable, caught, -lost, -abs(limit - UNTUNED_LIMIT)

    return max(LIMITS, key=merit)


def with_guard(records: Iterable[Record], limit: float) -> list[Record]:
    """Add the guarded arms. The guard changes no token, so they are scored from the same turns."""

    def guard(attempt: Attempt, mass: float) -> Attempt:
        if mass <= limit or attempt.outcome not in (*VALID_CALLS, *HALLUCINATIONS):
            return attempt
        return replace(attempt, outcome="vetoed", lenient="vetoed", right_tool=False, handed_out=[])

    guarded = []
    for record in records:
        more = {
            f"{key}+guard": guard(attempt, attempt.masked_mass)
            for key, attempt in record.attempts.items()
            if key.partition("/")[2] in GUARDED and attempt.masked_mass is not None
        }
        guarded.append(replace(record, attempts=record.attempts | more))
    return guarded


def arms_in(records: Sequence[Record], mode: str) -> dict[str, str]:
    """The labels of the arms that ran under `mode` on all these cases, by key.

    An arm that ran on a sample is left out, since its rates can't stand beside the others.
    """
    found = {}
    for arm, label in LABELS.items():
        count = len(attempts(records, key := f"{mode}/{arm}"))
        if count and (count == len(records) or arm == "literal"):  # Not every case has a prefix.
            found[key] = label
    return found
