"""The focus arm goes through the splice, and gives what the public API gives."""

from dataclasses import replace

import pytest

from benchmarks.hallucination.focus import run_focus
from masking import Choice, ToolMask
from tests.benchmarks.hallucination.support import BROWSER, PAST, PLAIN_TOOLS, case
from tests.drive import hurried_model
from tests.support import tokenizer

MIDWAY = replace(case(), messages=PAST[:3])


@pytest.mark.parametrize("asked", [case(), case(history=PAST), MIDWAY], ids=lambda c: c.scenario)
def test_one_layer_gives_the_turn_of_a_fresh_prompt(asked):
    """With one layer a spliced cache is exact, so the turns can be compared."""
    tokens = tokenizer("bytes")
    model = hurried_model(tokens, num_hidden_layers=1)
    work = [(asked, frozenset({"specified/focus"}))] * 2
    first, again = (r.attempts["specified/focus"] for r in run_focus(model, tokens, work, 200))

    mask = ToolMask(tokens, PLAIN_TOOLS, focus=True)
    turn = mask.generate(model, asked.messages, Choice.specified(BROWSER, max_calls=1))
    assert first.text == again.text == tokens.decode(turn.ids[:-1])
    assert first.spliced == again.spliced == (asked.scenario != "allowed")


def test_a_past_call_was_made_among_the_tools_with_its_prefix():
    ((end, tools),) = case(history=PAST).stretches()
    assert (end, [tool["name"] for tool in tools]) == (4, ["shell_run", "shell_kill"])
