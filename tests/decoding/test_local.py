"""`Local`: one store of prefixes for all who are given it."""

import gc
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from masking import Conversation, Local, MaskingError
from masking.backends.session import Request
from masking.turn import Progress, Turn
from tests.decoding.models import KINDS, MASK, TOKENIZER, ask, build, fed, header, shared, watching
from tests.decoding.test_splice import HEADS, computed, is_fresh, step, words
from tests.support import ASK, TOOLS, tiny_model

BYTES_PER_TOKEN = 2 * 2 * 16 * 4  # Layers, keys and values, the hidden size, and fp32.


def used(local):
    return int(re.search(r"with ([\d,]+) of", repr(local))[1].replace(",", ""))


def alone(local, head, history, reread=range(0), **options):
    """A request with a session of its own, as an endpoint makes it."""
    return step(MASK._session(local, None), head, history, reread, **options)


def cached(local, seed, **options):
    return alone(local, words(seed, 50), words(0, 50), focus=False, **options).usage.cached_tokens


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
    assert [cached(local, 1, cache_salt=salt) for salt in salts] == [0, 0, 0, 99, 99, 99]


def test_the_least_recently_used_is_dropped_first():
    local = Local(shared(), cache_bytes=250 * (BYTES_PER_TOKEN + 48))
    hits = [cached(local, seed) == 99 for seed in (1, 2, 1, 3, 1, 2)]
    assert hits == [False, False, True, False, True, False]


def test_what_is_larger_than_the_store_leaves_it_alone():
    local = Local(shared(), cache_bytes=150 * BYTES_PER_TOKEN)
    cached(local, 1)
    alone(local, words(2, 400), words(0, 50), focus=False)
    assert cached(local, 1) == 99


def test_a_growing_conversation_takes_one_entry():
    local, history = Local(shared()), words(0, 400)
    for length in range(100, 401, 50):
        alone(local, HEADS[0], history[:length], focus=False)
    assert 430 * BYTES_PER_TOKEN <= used(local) < 2 * 430 * BYTES_PER_TOKEN


def test_a_history_is_found_under_another_head_only_with_its_salt_and_system_text():
    model, history = build(num_hidden_layers=1), words(0, 300)

    def second(**keywords):
        local = Local(model)
        alone(local, HEADS[0], history[:280], system="Be brief.", cache_salt="a")
        turn = alone(local, HEADS[1], history, range(250, 260), **keywords)
        assert is_fresh(turn, model, HEADS[1], history)
        return computed(turn), turn.usage.spliced

    assert second(system="Be brief.", cache_salt="a") == (45 + 10 + 20, True)
    for other in [
        {"system": "Be brief.", "cache_salt": "b"},
        {"system": "Be kind.", "cache_salt": "a"},
        {"system": None, "cache_salt": "a"},
    ]:
        assert second(**other) == (45 + 300, False)


def test_a_request_that_asks_for_no_splice_never_gets_one():
    model, history = shared(), words(0, 300)
    local = Local(model)
    alone(local, HEADS[0], history[:280], system="")
    assert alone(local, HEADS[1], history, system="").usage.spliced
    for keywords in ({"focus": False}, {"system": None}):
        assert is_fresh(alone(local, HEADS[1], history, **keywords), model, HEADS[1], history)


def test_memory_is_flat_under_ever_new_heads():
    def alive():
        gc.collect()
        tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.dim() == 4]
        return sum({t.data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())

    budget, history = 1000 * BYTES_PER_TOKEN, words(0, 200)
    local, before = Local(shared(), cache_bytes=budget), alive()
    for number in range(40):
        turn = alone(local, words(number, 60), history, range(180, 190), system="")
        assert computed(turn) <= (60 + 10 + 1 if number else 260) and used(local) <= budget
    assert budget / 2 < alive() - before <= budget


def test_work_can_be_closed_between_passes_and_what_it_read_is_kept():
    model, prompt = shared(), words(0, 700)
    local, request = Local(model), Request(prompt, MASK._bind("none"))
    work = MASK._session(local, None).work(request)
    with watching(model) as passes:
        assert [next(work), next(work)] == [Progress(256, 700), Progress(512, 700)]
        work.close()
        assert fed(passes) == 512
        timeline = [
            (e, len(passes)) for e in MASK._session(local, None).work(request, max_new_tokens=9)
        ]
    turn = timeline[-1][0]
    assert isinstance(turn, Turn) and turn.usage.cached_tokens == 512
    assert [at for e, at in timeline if isinstance(e, Progress)] == [*range(2, len(passes))]


def test_threads_that_share_a_small_store_get_what_they_would_get_alone():
    model = shared()
    local = Local(model, cache_bytes=500 * BYTES_PER_TOKEN)

    def talk(number):
        head, history = HEADS[number % 2], words(number % 4, 120)
        turns = {n: alone(local, head, history[:n]) for n in (40, 80, 120)}
        return all(is_fresh(turn, model, head, history[:n]) for n, turn in turns.items())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(talk, range(8)))
    assert 0 < used(local) <= 500 * BYTES_PER_TOKEN


def test_it_ranks_and_traces_like_its_model():
    local = Local(shared())
    assert MASK.rank(local, ASK, "required") == MASK.rank(shared(), ASK, "required")
    assert len(MASK.rank(local, ASK, "required")) == len(TOOLS)
    ids = header(ASK) + words(0, 3)
    assert MASK.trace(local, ids, "none") == MASK.trace(shared(), ids, "none")


def test_a_pickle_leaves_the_store_behind():
    local = Local(tiny_model(TOKENIZER), cache_bytes=10**6)
    cached(local, 1)
    assert used(local) > 0 and "with 0 of 1,000,000" in repr(pickle.loads(pickle.dumps(local)))


@pytest.mark.parametrize("size", [-1, "1GB", None, float("nan")])
def test_bad_input_is_refused(size):
    with pytest.raises(MaskingError, match="cache_bytes must be"):
        Local(shared(), cache_bytes=size)
    with pytest.raises(MaskingError, match="AutoModelForCausalLM"):
        Local("granite")
