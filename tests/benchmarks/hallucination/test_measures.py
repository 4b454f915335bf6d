import pytest

from benchmarks.hallucination.measures import (
    Paired,
    Rate,
    pick_limit,
    trade_off,
    with_guard,
)
from benchmarks.hallucination.results import Attempt, Record


def record(outcome, mass, split="tune"):
    attempt = Attempt("", outcome, outcome, outcome == "right_call", [outcome], mass, 9, 1)
    keys = ("auto/mask", "specified/mask", "auto/names")
    return Record("id", split, "allowed", None, None, dict.fromkeys(keys, attempt))


def test_wilson_interval():
    assert Rate(81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert (str(Rate(0, 20)), str(Rate(0, 0))) == ("0% (0–16)", "–")


def test_paired_test_counts_only_the_cases_that_differ():
    pairs = [(True, False)] * 5 + [(True, True), (False, False)] * 40
    assert Paired.of(pairs) == Paired(5, 0)
    assert (Paired(5, 0).p, Paired(0, 0).p) == (pytest.approx(2 / 2**5), 1)


def test_the_guard_vetoes_only_calls_over_the_limit():
    records = [record("substitution", 0.9), record("right_call", 0.5), record("right_call", 0.6)]
    assert trade_off(records, "auto/mask", 0.5) == (Rate(1, 1), Rate(1, 2))
    guarded = with_guard(records, 0.5)
    outcomes = [each.attempts["auto/mask+guard"].outcome for each in guarded]
    assert outcomes == ["vetoed", "right_call", "vetoed"]
    assert "auto/names+guard" not in guarded[0].attempts


def test_the_limit_is_picked_on_tuning_cases_within_the_tolerated_loss():
    right = [record("right_call", 0.0)] * 18 + [record("right_call", m) for m in (0.15, 0.25)]
    wrong = [record("substitution", mass) for mass in (0.08, 0.22, 0.99)]
    reported = [record("right_call", 0.9, "test")] * 50
    assert pick_limit([*right, *wrong, *reported]) == 0.2
    assert pick_limit(reported) == 0.5
