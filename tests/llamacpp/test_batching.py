"""Turns side by side in llama.cpp's one context."""

from unittest.mock import patch

import pytest

from masking.backends.llamacpp.context import LlamaContext
from tests.decoding.models import MASK, ask, fed, header, words
from tests.llamacpp.models import ROUNDING, build, watching

OPTIONS = {"max_new_tokens": 6, "logprobs": True}


def run(model, batch):
    """The turns, the tokens that were computed, and the most turns in one call of llama.cpp."""
    call = LlamaContext._call_model
    with watching() as passes, patch.object(LlamaContext, "_call_model", autospec=True) as spy:
        spy.side_effect = call
        turns = MASK.generate(model, batch, "none", **OPTIONS)
    rows = (len({token.chain for token in one.args[1]}) for one in spy.call_args_list)
    return turns, fed(passes), max(rows)


def test_eight_turns_behind_one_long_start_fit_in_one_window():
    model, batch = build(), [ask(words(9, 300) + words(n, 70)) for n in range(8)]
    turns, computed, rows = run(model, batch)
    assert rows == 8 and computed < len(header(batch[0])) + 8 * 100
    for turn, messages in zip(turns[::3], batch[::3], strict=True):
        alone = MASK.generate(model, messages, "none", **OPTIONS)
        assert turn.logprobs[0].raw == pytest.approx(alone.logprobs[0].raw, abs=ROUNDING)


@pytest.mark.parametrize(("windows", "most"), [(None, 1), (2.5, 3)])
def test_turns_wait_for_cells_and_batch_bytes_adds_more(windows, most):
    size = windows and windows * build().runner.nbytes(2048)
    batch = [[{"role": "system", "content": words(n, 500)}, *ask("Hi")] for n in range(4)]
    turns, _, rows = run(build(batch_bytes=size), batch)
    assert rows == most and len(turns) == 4
