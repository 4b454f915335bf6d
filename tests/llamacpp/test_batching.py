"""Turns side by side in llama.cpp's one context."""

from unittest.mock import patch

import pytest

from masking.backends.llamacpp.context import LlamaContext
from masking.engine.builder import build_requests
from masking.mask import parts_of
from tests.decoding.agents import TOOLS_FIRST, mask_with, run_agents
from tests.decoding.models import MASK, ask, fed, header, words
from tests.decoding.talk import CALLS, FOCUSED, cold, started, step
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


@pytest.mark.parametrize("window", [2048, 4096])
def test_agents_with_changing_lists_get_the_logits_that_each_would_alone(window):
    """With one layer a splice is exact. In the smaller window they also wait for each other."""
    model, fresh = build("one_layer", window=window, cache_bytes=2**30), build("one_layer")
    histories, spliced = [[{"role": "system", "content": words(9, 600)}] for _ in range(5)], 0
    for turn_number in range(3):
        for n, history in enumerate(histories):
            history += ask(words(10 * turn_number + n, 20 + 15 * n))
        asked = [(history, CALLS[(n + turn_number) % 2]) for n, history in enumerate(histories)]
        each = (build_requests(model, parts_of(FOCUSED), [one], OPTIONS)[0] for one in asked)
        turns = model.engine(short_steps=True).turns(enumerate(each))
        for turn, (history, choice) in zip(turns, asked, strict=True):
            alone = FOCUSED.generate(fresh, history, choice, **OPTIONS).logprobs[0]
            assert turn.logprobs[0].raw == pytest.approx(alone.raw, abs=ROUNDING)
            history.append({"role": "assistant", "content": words(turn_number, 30)})
            spliced += turn.usage.spliced
    assert spliced == 10


def test_a_parked_history_is_spliced_in_a_window_that_is_nearly_full():
    """Its system text lies in a trunk, whose old list has no room beside the new one."""
    model, mask = build("one_layer"), mask_with(TOOLS_FIRST)
    ours, other = (started(model, mask, system=words(n, 1845)) for n in range(2))
    step(ours, CALLS[0])
    step(other, CALLS[0])
    expected = cold(ours, build("one_layer"), CALLS[1], mask, max_new_tokens=1).logprobs[0]
    turn = step(ours, CALLS[1], max_new_tokens=1)
    assert turn.usage.spliced
    assert turn.logprobs[0].raw == pytest.approx(expected.raw, abs=ROUNDING)


def test_agents_in_a_context_that_is_short_of_cells_and_ids(tmp_path, monkeypatch):
    fresh = build("one_layer")
    monkeypatch.setattr("masking.backends.llamacpp.context._SLOTS", 6)
    model = build("one_layer", cache_bytes=2**19, cache_dir=tmp_path)
    turns = run_agents(model, fresh, FOCUSED, 0, rounds=3, rounding=2 * ROUNDING)
    assert any(turn.usage.spliced for turn in turns)


def test_a_larger_context_reads_no_smaller_ones_files(tmp_path):
    """Under LongRoPE, llama.cpp takes its rotation from the size of the context."""
    sizes = None, None, 2 * build().runner.nbytes(2048)
    models = (build(cache_dir=tmp_path, batch_bytes=size) for size in sizes)
    turns = [MASK.generate(model, ask("Hi"), "none", **OPTIONS) for model in models]
    assert [bool(turn.usage.cached_tokens) for turn in turns] == [False, True, False]
