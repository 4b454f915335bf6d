"""One cache over many turns, against a cold run of each turn."""

import pytest

from masking import Choice
from masking.backends.session import Request
from tests.decoding.models import KINDS, MASK, TOKENIZER, build, fed, header, shared, watching
from tests.support import ASK, DEVICES

CHOICES = [Choice.required(), Choice.specified("browser_*"), Choice.auto("shell_*"), Choice.none()]
START = header(ASK)
OPENING = START[:-20]
kinds = pytest.mark.parametrize("kind", KINDS)


def start(model):
    return MASK._session(model, "key")


def step(session, prompt, choice=CHOICES[0], **options):
    request = Request(prompt, MASK._bind(choice))
    *_, turn = session.stream(request, **{"max_new_tokens": 30} | options)
    return turn


def cold(model, prompt, choice=CHOICES[0], **options):
    return step(MASK._session(model, None), prompt, choice, **options)


def after(prompt, turn, text="ok"):
    rest = f"\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    return prompt + turn.ids + TOKENIZER.encode(rest)


def same(turn, expected):
    return turn == expected and turn.masked_mass == pytest.approx(expected.masked_mass, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"), [("full", {}), ("hybrid", {}), ("full", {"min_new_tokens": 1})], ids=str
)
def test_fifty_steps_compute_little_more_than_their_context(kind, options):
    session, prompt, computed = start(shared(kind)), START, 0
    with watching(shared(kind)) as passes:
        for number in range(50):
            turn = step(session, prompt, CHOICES[number % 4], max_new_tokens=12, **options)
            assert turn.usage.prompt_tokens == len(prompt)
            assert turn.usage.completion_tokens == len(turn.ids)
            computed += len(prompt) - turn.usage.cached_tokens
            context, prompt = prompt + turn.ids, after(prompt, turn, f"result {number}")
    assert computed < fed(passes) <= 1.3 * len(context)


@pytest.mark.parametrize("device", DEVICES)
@kinds
def test_a_kept_cache_equals_a_cold_run_whichever_loop_ran_before(kind, device):
    model = build(kind).to(device)
    session, prompt = start(model), START
    loops = [{}, {"no_repeat_ngram_size": 4}, {"max_masked_mass": 0.1}, {"num_beams": 2}, {}]
    for number, options in enumerate(loops):
        turn = step(session, prompt, CHOICES[number % 3], **options)
        assert same(turn, cold(model, prompt, CHOICES[number % 3], **options))
        assert turn.usage.cached_tokens >= len(START) * bool(number)
        prompt = after(prompt, turn)


def test_an_option_that_needs_its_own_cache_is_billed_in_full():
    session = start(shared())
    prompt = after(START, step(session, START))
    turn = step(session, prompt, prompt_lookup_num_tokens=3)
    assert same(turn, cold(shared(), prompt))
    assert (turn.usage.prompt_tokens, turn.usage.cached_tokens) == (len(prompt), 0)
    turn = step(session, prompt)
    assert same(turn, cold(shared(), prompt))
    assert turn.usage.cached_tokens >= len(START)


@kinds
def test_a_rewritten_history_is_computed_from_the_last_mark_at_most(kind):
    session = start(shared(kind))
    session.mark(OPENING)
    first = step(session, START)
    prompt = after(START, first, "a long result " * 9)
    for _ in range(2):
        prompt = after(prompt, step(session, prompt))
    rewritten = after(START, first, "a reference")
    with watching(shared(kind)) as passes:
        turn = step(session, rewritten)
    assert same(turn, cold(shared(kind), rewritten))
    assert len(OPENING) <= turn.usage.cached_tokens and fed(passes) < 200


@kinds
def test_the_same_prompt_twice_gives_the_same_turn(kind):
    session = start(shared(kind))
    assert step(session, START) == step(session, START)


@kinds
def test_forks_reuse_the_cache_and_leave_each_other_alone(kind):
    model = shared(kind)
    parent = start(model)
    parent.mark(OPENING)
    turn = step(parent, START)
    with watching(model) as passes:
        at_mark, at_end = parent.fork(OPENING, "a"), parent.fork(START + turn.ids, "b")
    assert not passes
    other = header([{"role": "user", "content": "Open example.org now"}])
    for session, prompt, least in [
        (at_mark, other, len(OPENING)),
        (at_end, after(START, turn, "one"), len(START)),
        (parent, after(START, turn, "two"), len(START)),
    ]:
        own = step(session, prompt)
        assert same(own, cold(model, prompt))
        assert own.usage.cached_tokens >= least


@kinds
def test_forks_of_what_is_not_computed_yet_compute_it_once(kind):
    parent = start(shared(kind))
    sessions = [parent.fork(OPENING, "a"), parent.fork(OPENING, "b"), parent]
    with watching(shared(kind)) as passes:
        turns = [step(session, START) for session in sessions]
    assert turns == [cold(shared(kind), START)] * 3
    assert [turn.usage.cached_tokens for turn in turns] == [0, len(OPENING), len(OPENING)]
    assert fed(passes) < 1.3 * len(START)


@kinds
@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 1}], ids=str)
@pytest.mark.parametrize("passes_before", [0, 1])
def test_an_interrupt_between_two_layers_leaves_the_cache_right(kind, options, passes_before):
    model = build(kind)
    session, clean = start(model), start(model)
    first = step(session, START)
    prompt = after(START, step(clean, START))

    def interrupt(*_):
        if len(passes) > passes_before:
            raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with watching(model) as passes, hook, pytest.raises(KeyboardInterrupt):
        step(session, after(START, first, "lost"), **options)
    for each in (session.fork(prompt, "a"), session):
        turn = step(each, prompt)
        assert same(turn, cold(model, prompt))
    assert turn.usage == step(clean, prompt).usage


def test_a_stream_that_is_dropped_leaves_the_cache_right():
    session = start(shared("hybrid"))
    next(session.stream(Request(START, MASK._bind("none"))))
    assert same(step(session, START), cold(shared("hybrid"), START))


def test_the_window_is_the_models():
    assert start(build(max_position_embeddings=999)).window == 999
