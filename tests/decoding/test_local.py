"""`Local`: one store of prefixes for all who are given it."""

import gc
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from masking import Choice, Conversation, Local, MaskingError, ToolMask
from tests.decoding.models import (
    KINDS,
    LONGEST_PASS,
    MASK,
    TOKENIZER,
    ask,
    build,
    fed,
    header,
    shared,
    watching,
    words,
)
from tests.decoding.talk import (
    CALLS,
    FOCUSED,
    NAMES,
    SMALL,
    WHOLE,
    cached,
    cold,
    computed,
    reopened,
    same,
    started,
    step,
)
from tests.support import ASK, TOOLS, tiny_model, tool

BYTES_PER_TOKEN = 2 * 2 * 16 * 4  # Layers, keys and values, the hidden size, and fp32.


def used(local):
    return int(re.search(r"with ([\d,]+) of", repr(local))[1].replace(",", ""))


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_call_computes_only_what_is_new_and_gives_the_same_turn(kind):
    model, options = shared(kind), {"max_new_tokens": 8}
    local = Local(model)
    first = MASK.generate(local, ASK, "none", **options)
    longer = [*ASK, {"role": "assistant", "content": "Which one?"}, *ask("Any")]
    with watching(model) as passes:
        turns = [MASK.generate(local, one, "required", **options) for one in (ASK, longer)]
    assert turns == [MASK.generate(model, one, "required", **options) for one in (ASK, longer)]
    assert first.usage.cached_tokens == 0 and fed(passes) < 200
    assert all(turn.usage.cached_tokens >= len(header(ASK)) - 1 for turn in turns)


def test_a_bare_model_keeps_nothing():
    assert [cached(shared(), 1), cached(shared(), 1)] == [0, 0]


@pytest.mark.parametrize("kind", ["full", "hybrid"])
def test_conversations_share_their_system_prompt(kind):
    local, reused = Local(shared(kind)), []
    for text in ("Hello", "Something else"):
        conversation = Conversation(local, MASK, system="Be brief.")
        opening = len(conversation.ids)
        conversation.add_user(text)
        conversation.step("none", max_new_tokens=2)
        reused.append(conversation.stats.reused)
    assert reused[0] == 0 and reused[1] >= opening


def test_a_batch_and_its_copies_take_their_shared_start_from_the_store():
    local, batch = Local(shared()), [ask("One"), ask("Two, and more")]
    options = {"max_new_tokens": 5, "do_sample": True, "num_return_sequences": 2, "seed": 1}
    first, second = (MASK.generate(local, batch, "none", **options) for _ in range(2))
    assert first == second == MASK.generate(shared(), batch, "none", **options)
    assert first[0].usage.cached_tokens == 0 and second[3].usage.cached_tokens > 700


def test_a_salt_separates_tenants():
    local = Local(shared())
    salts = ["a", "b", None, "a", "b", None]
    assert [cached(local, 1, cache_salt=salt) for salt in salts] == [0] * 3 + [WHOLE] * 3


def test_the_least_recently_used_is_dropped_first():
    local = Local(shared(), cache_bytes=2.5 * WHOLE * (BYTES_PER_TOKEN + 48))
    hits = [cached(local, seed, cache_salt=str(seed)) == WHOLE for seed in (1, 2, 1, 3, 1, 2)]
    assert hits == [False, False, True, False, True, False]


def test_what_is_larger_than_the_store_leaves_it_alone():
    local = Local(shared(), cache_bytes=1.5 * WHOLE * BYTES_PER_TOKEN)
    cached(local, 1)
    cached(local, 2, count=3 * WHOLE)
    assert cached(local, 1) == WHOLE


def test_a_growing_conversation_takes_one_entry():
    local, messages = Local(shared()), []
    for number in range(7):
        messages += ask(words(number, 50))
        length = SMALL.generate(local, messages, "none", max_new_tokens=3).usage.prompt_tokens
        messages.append({"role": "assistant", "content": "Go on."})
    assert length * BYTES_PER_TOKEN <= used(local) < 2 * length * BYTES_PER_TOKEN


def test_a_conversation_takes_only_exact_prefixes_from_another():
    model = build(num_hidden_layers=1)
    history = [*ask(words(0, 200)), {"role": "assistant", "content": words(1, 80)}, *ask("Go.")]

    def second(system, cache_salt):
        local = Local(model)
        first = Conversation(local, FOCUSED, system="Be brief.", messages=history, cache_salt="a")
        step(first, CALLS[0])
        other = Conversation(local, FOCUSED, system=system, messages=history, cache_salt=cache_salt)
        expected = cold(other, model, CALLS[1])
        turn = step(other, CALLS[1])
        assert same(turn, expected)
        return turn.usage

    assert not second("Be brief.", "a").spliced  # A conversation splices only its own history.
    assert second("Be brief.", "b").cached_tokens == 0
    for usage in (second("Be kind.", "a"), second(None, "a")):
        assert usage.cached_tokens < 10 and not usage.spliced


def test_without_focus_the_same_ids_never_get_a_spliced_history():
    model, whole = shared(), ToolMask(TOKENIZER, [tool(name) for name in NAMES])
    local, choice = Local(model), Choice.required(max_calls=1)
    conversation = started(local)
    step(conversation, CALLS[0], words(0, 200))
    step(conversation)
    before = conversation.fork()
    spliced = step(conversation, choice)
    turn = step(reopened(before, local, whole), choice)
    assert spliced.usage.spliced and turn.usage.prompt_tokens == spliced.usage.prompt_tokens
    assert same(turn, cold(before, model, choice, whole)) and not turn.usage.spliced


def test_memory_is_flat_under_ever_new_heads():
    def alive():
        gc.collect()
        tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.dim() == 4]
        return sum({t.data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())

    names, budget = [words(number, 9) for number in range(40)], 5000 * BYTES_PER_TOKEN
    mask = ToolMask(TOKENIZER, [tool(name) for name in names], focus=True)
    local, before = Local(shared(), cache_bytes=budget), alive()
    conversation = started(local, mask)
    for name in names:
        turn = step(conversation, Choice.specified(name, max_calls=1))
        assert computed(turn) <= conversation.stats.steps[0].computed + 50 and used(local) <= budget
    del conversation
    assert budget / 2 < alive() - before <= budget


def test_what_was_read_of_a_long_prompt_before_an_interrupt_is_kept():
    model, messages = build(), ask(words(0, 2 * LONGEST_PASS))
    local = Local(model)

    def interrupt(*_):
        if fed(passes) >= LONGEST_PASS:
            raise KeyboardInterrupt

    hook = model.register_forward_pre_hook(interrupt)
    with watching(model) as passes, hook, pytest.raises(KeyboardInterrupt):
        SMALL.generate(local, messages, "none")
    turn = SMALL.generate(local, messages, "none", max_new_tokens=9)
    assert turn.usage.cached_tokens == fed(passes)
    assert turn == SMALL.generate(model, messages, "none", max_new_tokens=9)


def test_threads_that_share_a_small_store_get_what_they_would_get_alone():
    model, budget = shared(), 4 * WHOLE * BYTES_PER_TOKEN
    local = Local(model, cache_bytes=budget)

    def talk(number):
        choice, options = CALLS[number % 2], {"logprobs": True, "top_logprobs": 5}
        asked = [ask(words(number % 4, n)) for n in (40, 80, 120)]
        asked = [[{"role": "system", "content": str(number % 2)}, *one] for one in asked]
        return all(
            same(*(FOCUSED.generate(each, one, choice, **options) for each in (local, model)))
            for one in asked
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(talk, range(8)))
    assert 0 < used(local) <= budget


def test_it_ranks_and_traces_like_its_model():
    local = Local(shared())
    assert MASK.rank(local, ASK, "required") == MASK.rank(shared(), ASK, "required")
    assert len(MASK.rank(local, ASK, "required")) == len(TOOLS)
    ids = header(ASK) + TOKENIZER.encode("ABC")
    assert MASK.trace(local, ids, "none") == MASK.trace(shared(), ids, "none")


def test_a_pickle_leaves_the_store_behind():
    local = Local(tiny_model(TOKENIZER), cache_bytes=10**6)
    cached(local, 1)
    assert used(local) > 0 and "with 0 of 1,000,000" in repr(pickle.loads(pickle.dumps(local)))


@pytest.mark.parametrize("size", [-1, "1GB", float("nan")])
def test_bad_input_is_refused(size):
    with pytest.raises(MaskingError, match="cache_bytes must be"):
        Local(shared(), cache_bytes=size)
    with pytest.raises(MaskingError, match="AutoModelForCausalLM"):
        Local("granite")
