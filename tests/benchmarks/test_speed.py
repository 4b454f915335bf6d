"""The speed benchmark's engines do the same job, and its report reads their results right."""

import pytest
import torch

from benchmarks.speed import report
from benchmarks.speed.appliers import APPLIERS
from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.isolation import Refused, isolated
from tests.benchmarks.jobs import never_ends, refuses
from tests.support import call

COUNT = {
    "type": "object",
    "properties": {"n": {"type": "integer"}},
    "required": ["n"],
    "additionalProperties": False,
}
TOOLS = [{"name": name, "parameters": COUNT} for name in ("page.scroll", "shell_kill")]


@pytest.mark.parametrize("engine", CONTENDERS)
def test_every_engine_passes_and_masks_the_same_turns(engine, granite):
    contender = CONTENDERS[engine](granite)
    prompt = granite.encode("<|start_of_role|>assistant<|end_of_role|>")

    def passes(*calls):
        ids, processor = prompt + granite.encode("\n".join(calls)), contender.processor(len(prompt))
        return all(
            processor(torch.tensor([ids[:at]]), torch.zeros(1, len(granite)))[0, ids[at]] == 0
            for at in range(len(prompt), len(ids))
        )

    scroll, kill = (call(tool["name"], {"n": 3}) for tool in TOOLS)
    contender.load(TOOLS)
    assert passes(scroll, kill)
    assert not passes(call("shell_kill", {"n": "3"}))
    contender.allow(TOOLS[:1])
    assert passes(scroll, scroll)
    assert not passes(scroll, kill)


@pytest.mark.parametrize("applier", APPLIERS)
def test_every_applier_keeps_just_the_flagged_scores(applier):
    bits = torch.zeros(2, 300, dtype=torch.int32)
    bits[0, 2], bits[1] = 0b101, ~0b1
    scores, expected = torch.ones(2, 9600), torch.full((2, 9600), -torch.inf)
    expected[0, [64, 66]] = 1
    expected[1].view(-1, 32)[:, 1:] = 1
    APPLIERS[applier](scores, bits)
    assert torch.equal(scores, expected)


def test_a_ratio_is_against_the_best_peer_that_finished():
    firsts = {"tool-masking": 0.002, "xgrammar": 0.5, "llguidance": 0.03}
    engines = {name: {"800": {"first_mask": seconds}} for name, seconds in firsts.items()}
    engines["outlines"] = {"800": {"stopped": "timed out"}}
    tables = report.tables({"engines": engines, "scaling": {}})
    assert "| First mask, ms | 800 | 2.0 | 500 | 30 | timed out | 15× |" in tables


def test_steps_in_turns_are_shown_against_ours():
    table = report.lockstep({"1": {"tool-masking": 5e-5, "xgrammar": 1e-4}})
    assert "| xgrammar | 100 (2.0×) |" in table


def test_first_calls_are_shown_with_the_work_before_them():
    steps = {"tool-masking": 5e-5, "xgrammar": 2e-4, "llguidance": 1e-4}
    before = {"tool-masking": 0.1, "xgrammar": 0.2, "llguidance": 0.05}
    table = report.first_calls({"10": {"after_prompt": steps, "at_once": steps, "before": before}})
    assert "| Step after a prompt, µs | 10 | 50 | 200 | 100 | 2.00× |" in table
    assert "| Work before the first step, ms | 10 | 100 | 200 | 50 | 0.50× |" in table


def test_a_refusal_is_a_result_and_is_shown_as_one():
    result = isolated(60, refuses)
    assert result == {"stopped": "refused", "why": "too many rules"}
    engines = {"tool-masking": {"10": {"first_mask": 0.002}}, "llguidance": {"10": result}}
    assert "| 10 | 2.0 | refused |" in report.tables({"engines": engines, "scaling": {}})


def test_a_grammar_that_llguidance_rejects_is_not_timed(granite):
    with pytest.raises(Refused):
        CONTENDERS["llguidance"](granite).load([{"name": "a", "parameters": {"type": "nothing"}}])


def test_a_time_out_keeps_the_results_before_it():
    assert isolated(0.1, never_ends) == {"before": 1, "stopped": "timed out"}
