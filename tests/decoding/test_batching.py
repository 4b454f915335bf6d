"""Continuous batching: any number of prompts and threads, in bounded memory."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import copy
from functools import partial
from itertools import groupby
from unittest.mock import create_autospec
from weakref import WeakSet

import pytest
import torch

from masking import Local, MaskingError
from masking.backends.transformers.runner import TorchRunner
from masking.engine.builder import build_requests
from masking.engine.core import Request
from masking.engine.runner import KVCache, Runner
from masking.mask import parts_of
from tests.decoding.models import KINDS, MASK, ask, build, fed, header, shared, watching, words
from tests.decoding.talk import CALLS, FOCUSED, computed, head
from tests.support import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 3])
def test_later_waves_compute_no_list_again(kind, size, device):
    model, options = build(kind).to(device), {"max_new_tokens": 2}
    batch, choices = [ask(words(n, 20)) for n in range(10)], [CALLS[0], CALLS[1]] * 5
    with watching(model) as passes:
        turns = FOCUSED.generate(model, batch, choices, batch_size=size, **options)
    assert max(rows for rows, _ in passes) == size
    assert sum(map(computed, turns)) < head(0) + head(1) + 10 * 50
    alone = [FOCUSED.generate(model, *one, **options) for one in zip(batch, choices, strict=True)]
    assert turns == alone


def test_a_seed_gives_the_same_copies_at_any_batch_size():
    batch = [ask(words(n, 9)) for n in (2, 0, 1)]
    options = {"max_new_tokens": 6, "temperature": 2.0, "seed": 5, "num_return_sequences": 2}
    alone = [turn for one in batch for turn in MASK.generate(shared(), one, "none", **options)]
    for size in (1, 3, None):
        assert MASK.generate(shared(), batch, "none", batch_size=size, **options) == alone


def test_only_the_next_requests_of_a_batch_exist():
    def requests():
        return sum(type(thing) is Request for thing in gc.get_objects())

    def note(*_):
        if len(passes) == 8:
            alive.append(requests())

    model, batch, alive = build(), [ask(words(n, 4)) for n in range(40)], []
    before = requests()
    with watching(model) as passes, model.register_forward_hook(note):
        MASK.generate(model, batch, "none", max_new_tokens=1, batch_size=2)
    assert alive[0] - before < 8


def test_a_last_prompt_that_is_too_long_is_refused_before_any_pass():
    model = build(max_position_embeddings=len(header(ask("A"))) + 40)
    with watching(model) as passes, pytest.raises(MaskingError, match="window"):
        MASK.generate(Local(model), [*[ask("A")] * 9, ask("Z" * 99)], "none", batch_size=2)
    assert not passes


@pytest.mark.parametrize("size", [0, -1, 2.5, "8", True])
def test_a_batch_size_is_a_count(size):
    with pytest.raises(MaskingError, match="batch_size must be a whole number, 1 or more"):
        MASK.generate(shared(), [ask("A")], "none", batch_size=size)


def test_no_row_of_a_batch_takes_anothers_history():
    shots = [*ask(words(0, 60)), {"role": "assistant", "content": words(1, 60)}]
    batch, choices = [[*shots, *ask(words(n, 9))] for n in range(4)], [CALLS[0], CALLS[1]] * 2
    turns = FOCUSED.generate(Local(shared()), batch, choices, batch_size=1, max_new_tokens=2)
    assert not any(turn.usage.spliced for turn in turns)


ENDLESS = {"max_new_tokens": 12, "temperature": 5.0, "seed": 1}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_threads_get_the_turns_that_each_would_alone(kind, device):
    local, batch = Local(build(kind).to(device)), [ask(words(n, 9 * n + 1)) for n in range(6)]
    write = partial(MASK.generate, local, choice="none", **ENDLESS)
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(write, batch))
    assert together == [write(one) for one in batch]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", [None, KeyboardInterrupt, MemoryError])
def test_a_call_joins_a_stream_and_its_fault_is_its_own(kind, fault):
    def fail(_, inputs):
        if fault and len(inputs[0]) > 1:
            raise fault

    model, first, second = build(kind), ask("A"), ask("B")
    expected, local = MASK.generate(model, [first, second], "none", **ENDLESS), Local(model)
    with torch.inference_mode():
        next(stream := MASK.stream(local, first, "none", **ENDLESS))
    with watching(model) as passes, model.model.layers[1].register_forward_pre_hook(fail):
        with pytest.raises(fault) if fault is KeyboardInterrupt else nullcontext():
            assert MASK.generate(local, second, "none", **ENDLESS) == expected[1]
        assert max(rows for rows, _ in passes) == 2
    assert list(stream)[-1] == expected[0]


def test_a_logits_processor_can_call_the_same_model():
    def nested(_, scores):
        inner.append(MASK.generate(local, ask("B"), "none", max_new_tokens=1))
        return scores

    local, inner = Local(shared()), []
    MASK.generate(local, ask("A"), "none", max_new_tokens=1, logits_processor=[nested])
    assert len(inner) == 1


def test_a_logits_processor_can_read_a_stream_of_the_same_model():
    def nested(_, scores):
        events.extend(stream)
        return scores

    local, events = Local(shared()), []
    next(stream := MASK.stream(local, ask("B"), "none", **ENDLESS))
    MASK.generate(local, ask("A"), "none", max_new_tokens=1, logits_processor=[nested])
    assert events[-1] == MASK.generate(local, ask("B"), "none", **ENDLESS)


def test_cached_tokens_tell_nothing_of_another_tenants_prompt():
    def cached(secret):
        backend, text = Local(shared()), words(0, 40)
        asked = [(text + "A", "ours"), (text + "B", "ours"), (secret, "theirs")]
        requests = (
            build_requests(backend, parts_of(MASK), [(ask(one), "none")], keywords)[0]
            for one, salt in asked
            for keywords in [{"cache_salt": salt, "max_new_tokens": 1}]
        )
        return backend.engine().turns(enumerate(requests))[1].usage.cached_tokens

    assert cached(words(0, 40)[:30] + "!") == cached(words(0, 40)[:35] + "!")


def test_prompts_share_a_steps_tokens_and_the_shortest_goes_first(monkeypatch):
    monkeypatch.setattr(TorchRunner, "forward", spy := create_autospec(TorchRunner.forward))
    spy.side_effect = Runner.forward
    monkeypatch.setattr("masking.engine.local.LONGEST_CHUNK", 100)
    batch = [ask(words(n, length)) for n, length in enumerate([400, 400, 400, 30])]
    MASK.generate(shared(), batch, "none", **ENDLESS)
    steps = [[len(chunk.ids) for chunk in call.args[1]] for call in spy.call_args_list]
    assert max(map(sum, steps)) < 150
    assert any(min(step) == 1 and max(step) > 50 for step in steps)


def held(caches):
    """The bytes of these transformers caches' keys and values, with all that they keep alive."""
    layers = [layer for cache in caches for layer in cache.past.layers if layer.is_initialized]
    storages = [x.untyped_storage() for layer in layers for x in (layer.keys, layer.values)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_sixteen_prompts_that_fill_the_window_stay_within_the_budget(attention, monkeypatch):
    def noted(*arguments):
        caches.add(cache := fork(*arguments))
        return cache

    caches, fork, seen = WeakSet(), KVCache.fork, []
    monkeypatch.setattr(KVCache, "fork", noted)
    window = len(header(ask(words(0, 300)))) + 5
    model = build(num_hidden_layers=1, max_position_embeddings=window)
    model.set_attn_implementation(attention)
    batch, budget = [ask(words(n, 300)) for n in range(16)], 8 * window * 128  # 128 for a token.
    with model.register_forward_hook(lambda *_: seen.append(held(caches))):
        turns = MASK.generate(Local(model, 0, batch_bytes=budget), batch, "none")
    assert budget / 3 < max(seen) <= budget
    assert turns == MASK.generate(model, batch, "none")


@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_that_outgrows_the_memory_waits_and_goes_on(kind, monkeypatch):
    monkeypatch.setattr("masking.engine.scheduler._AHEAD", 4)
    model, batch = shared(kind), [ask("A"), ask("B")]
    expected, local = MASK.generate(model, batch, "none", **ENDLESS), Local(model, 0)
    local.runner.fits = lambda lengths: sum(lengths) <= 2 * len(header(batch[0])) + 8
    with watching(model) as passes:
        assert MASK.generate(local, batch, "none", **ENDLESS) == expected
    assert [rows for rows, _ in groupby(rows for rows, _ in passes)] == [1, 2, 1]
    assert fed(passes) > 2 * len(header(batch[0]))


def test_the_budget_holds_before_any_pass_has_shown_a_caches_size():
    model, batch = shared(), [ask(words(n, 9)) for n in range(6)]
    local = Local(model, batch_bytes=5 * len(header(batch[0])) * 256)  # 256 for a token.
    with watching(model) as passes:
        MASK.generate(local, batch, "none", max_new_tokens=2, no_repeat_ngram_size=9)
    assert max(rows for rows, _ in passes) == 2


def test_a_budget_is_a_size_and_a_copy_keeps_it():
    with pytest.raises(MaskingError, match="batch_bytes must be a number, 0 or more"):
        Local(shared(), batch_bytes="1G")
    with watching(shared()) as passes:
        MASK.generate(copy(Local(shared(), batch_bytes=0)), [ask("A"), ask("B")], "none", **ENDLESS)
    assert {rows for rows, _ in passes} == {1}
