"""How far the engine drafts follows what a wider pass costs, and never changes a turn."""

import pytest

from masking import Local
from masking.engine import scheduler
from masking.engine.draft.cost import PassCost
from tests.decoding.models import MASK, ask, fed, scripted, watching
from tests.support import call

USUAL = 0.12
WIDTHS = [1, 3, 8, 20] * 4
MESSAGES = ask("Open example.com in tab 3, or else run `git status -s` and scroll down")


def break_even(cost):
    cost.fit()
    return cost.min_likelihood(1, repeatable=False)


def timed(fixed, each, cost=None):
    cost = cost or PassCost()
    for tokens in WIDTHS:
        cost.note(tokens, fixed + each * tokens)
    return cost


@pytest.mark.parametrize(
    ("fixed", "each", "likelihood"),
    [(20, 0, 0.03), (16, 1, 0.06), (3, 1, 0.25), (1, 1, 0.5), (0, 1, 0.5), (0, 0, USUAL)],
)
def test_a_draft_must_be_as_likely_as_a_token_is_costly(fixed, each, likelihood):
    assert break_even(timed(fixed, each)) == likelihood


@pytest.mark.parametrize("widths", [[], [1, 9], [4] * 40])
def test_too_few_passes_or_equal_ones_tell_nothing(widths):
    cost = PassCost()
    for tokens in widths:
        cost.note(tokens, tokens)
    assert break_even(cost) == USUAL


def test_a_pass_that_waited_is_ignored_and_old_ones_are_forgotten():
    cost = timed(20, 0)
    cost.note(20, 10_000)
    assert break_even(cost) == 0.03
    for _ in range(3):
        timed(1, 1, cost)
    assert break_even(cost) == 0.5


def test_the_engine_wastes_less_where_tokens_are_costly_unless_it_is_seeded(monkeypatch):
    def run(fixed, each, **options):
        """The last of some turns, under a clock that counts the model's passes and tokens."""
        model = scripted(call("shell_run", {"command": "git log; open tab 4"}), MESSAGES)
        local = Local(model)
        with watching(model) as shapes:
            monkeypatch.setattr(
                scheduler, "perf_counter", lambda: fixed * len(shapes) + each * fed(shapes)
            )
            for _ in range(8):
                before = fed(shapes)
                turn = MASK.generate(local, MESSAGES, "required", **options)
        return turn.ids, fed(shapes) - before

    (ids, cheap), (same_ids, costly) = run(1, 0), run(0, 1)
    assert ids == same_ids and costly < cheap
    seeded = {"do_sample": True, "seed": 0}
    assert run(1, 0, **seeded) == run(0, 1, **seeded)
