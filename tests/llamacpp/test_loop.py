"""The loop on llama.cpp, against llama-cpp-python's own class fed one token at a time."""

import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from masking import Choice, Conversation, MaskingError, ToolMask
from tests.decoding.models import KINDS, MASK, TOKENIZER, ask, encode, header, words
from tests.decoding.talk import SMALL, numbers, splices, started, step
from tests.decoding.test_loop import BATCH, CHOICES
from tests.llamacpp.models import ROUNDING, build, next_logits, one_at_a_time, shared, watching
from tests.support import ASK, TOOLS


def through_name(name):
    """A call's ids, through the one that closes its name."""
    start = f'<tool_call>\n{{"name": "{name}"'
    ids = encode(f'{start}, "arguments": {{}}}}')
    while TOKENIZER.decode(ids[:-1]).startswith(start):
        ids.pop()
    return ids


def prompt_of(conversation, turn):
    return conversation.ids[: turn.usage.prompt_tokens]


def logprob(prompt, ids, kind="full"):
    rows = [next_logits([*prompt, *ids[:at]], kind).log_softmax(-1) for at in range(len(ids))]
    return [float(row[token]) for row, token in zip(rows, ids, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("choice", CHOICES, ids=repr)
def test_a_greedy_turn_is_that_of_one_token_at_a_time(kind, choice):
    turn = MASK.generate(shared(kind), BATCH[1], choice, max_new_tokens=40)
    assert turn == one_at_a_time(BATCH[1], choice, 40, kind)


def test_forced_tokens_and_guesses_share_passes():
    model = shared()
    with watching() as passes:
        turn = MASK.generate(model, ASK, Choice.specified("browser_scroll", max_calls=1))
    totals = itertools.accumulate(width for _, width in passes)
    assert (
        turn.calls and sum(total >= len(header(ASK)) for total in totals) <= 3 < len(turn.ids) / 4
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_is_its_rows_even_where_they_dont_fit_the_window_together(kind):
    batch = [ask(f"{n} " * 150) for n in range(6)]
    model = build(kind, window=len(header(batch[0])) + 30)
    turns = MASK.generate(model, batch, "required", max_new_tokens=10)
    assert turns == [one_at_a_time(one, "required", 10, kind) for one in batch]


@pytest.mark.parametrize("kind", KINDS)
def test_rank_and_logprobs_are_the_models_own(kind):
    prompt, names = header(ASK), [one["function"]["name"] for one in TOOLS]
    scores = [sum(logprob(prompt, through_name(name), kind)) for name in names]
    expected = dict(zip(names, torch.tensor(scores).softmax(0).tolist(), strict=True))
    assert dict(MASK.rank(shared(kind), ASK, "required")) == pytest.approx(expected, rel=0.1)
    turn = MASK.generate(shared(kind), ASK, "none", max_new_tokens=4, logprobs=True)
    raw = [token.raw for token in turn.logprobs]
    assert raw == pytest.approx(logprob(prompt, turn.ids, kind), abs=ROUNDING)


def test_trace_and_the_guard_see_what_the_mask_took_away():
    choice = Choice.specified("browser_close", max_calls=1)
    turn = MASK.generate(shared(), ASK, choice, max_masked_mass=0.5)
    assert not turn.calls and turn.rejected and turn.masked_mass > 0.5
    trace = MASK.trace(shared(), header(ASK) + turn.ids, choice)
    assert [entry.id for entry in trace] == turn.ids


def test_a_change_of_tools_costs_a_head_and_never_the_history():
    model = build(cache_bytes=2**24)
    conversation = Conversation(model, ToolMask(TOKENIZER, TOOLS, focus=True))
    for number, name in enumerate(["browser_close", "browser_scroll"] * 2):
        conversation.add_user(f"Request {number}")
        (call,) = conversation.step(Choice.specified(name, max_calls=1)).calls
        conversation.observe(call, "x" * 100)
    assert conversation.stats.focus == "splice" and conversation.stats.steps[-1].computed < 200


def test_more_conversations_than_the_context_holds_each_keep_their_cache():
    model = build(window=1024)
    conversations = [started(model, SMALL, system=words(n, 60)) for n in range(70)]
    before = [step(one).usage.prompt_tokens for one in conversations]
    for number, one in enumerate(conversations):
        one.add_user(words(number, 10))
    turns = [step(one) for one in conversations]
    assert all(t.usage.cached_tokens >= length for t, length in zip(turns, before, strict=True))
    for number in (0, 35, 69):
        turn = turns[number]
        expected = logprob(prompt_of(conversations[number], turn), turn.ids)
        assert [token.raw for token in turn.logprobs] == pytest.approx(expected, abs=ROUNDING)


def test_threads_get_what_they_would_get_alone():
    model = build(window=1024, cache_bytes=4 * 10**5)

    def talk(number):
        conversation, values = Conversation(model, SMALL, system=words(number, 20)), []
        for n in range(3):
            conversation.add_user(words(n, 40))
            values += numbers(step(conversation))
        return values

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(talk, range(8)))
    assert together == [pytest.approx(talk(number), abs=ROUNDING) for number in range(8)]


@pytest.mark.parametrize("kind", KINDS)
def test_an_interrupt_between_two_parts_of_a_pass_leaves_the_cache_right(kind):
    conversation = started(build(kind), SMALL)
    step(conversation)
    conversation.add_user(words(0, 800))

    def interrupt():
        raise KeyboardInterrupt

    with watching(after=interrupt), pytest.raises(KeyboardInterrupt):
        step(conversation)
    turn = step(conversation)
    expected = logprob(prompt_of(conversation, turn), turn.ids, kind)
    assert [token.raw for token in turn.logprobs] == pytest.approx(expected, abs=ROUNDING)


def test_a_full_context_is_an_error_and_a_nearly_full_one_cuts_the_turn_off():
    length = len(header(ASK))
    with pytest.raises(MaskingError, match=r"window.* 256"):
        MASK.generate(build(window=256), ASK, "none")
    model = build(window=length + 5)
    turn = MASK.generate(model, ASK, "required", prefill=False)
    assert turn.finish == "length" and len(turn.ids) == 5 and not turn.calls
    conversation = Conversation(model, MASK, messages=ASK)
    with pytest.raises(MaskingError, match="window"):
        conversation.step("required")


@pytest.mark.parametrize(
    "option", [{"num_beams": 2}, {"min_new_tokens": 3}, {"streamer": print}, {"temprature": 1}]
)
def test_what_only_generate_can_do_is_refused_by_name(option):
    with pytest.raises(MaskingError, match=f"no option '{next(iter(option))}'"):
        MASK.generate(shared(), ASK, "none", **option)


def test_a_seed_fixes_a_sample_and_a_pickle_loads_the_file_again():
    model, options = shared(), {"do_sample": True, "max_new_tokens": 12}
    twin = pickle.loads(pickle.dumps(model))
    first, again, other = (
        MASK.generate(one, ASK, "none", seed=seed, **options)
        for one, seed in [(model, 1), (twin, 1), (model, 2)]
    )
    assert first == again != other and repr(twin) == repr(model)


@pytest.mark.parametrize(
    ("kind", "sound"),
    [("full", True), ("sliding", False), ("hybrid", False), ("learned", False), ("scaled", False)],
)
def test_only_a_model_that_sees_distances_is_spliced(kind, sound):
    assert splices(shared(kind)) == sound
