"""One cache over many turns, against a cold run of each turn."""

import pytest

from masking import Choice, Conversation, Local, ToolMask, Workspace
from tests.decoding import talk
from tests.decoding.models import KINDS, MASK, TOKENIZER, build, fed, header, shared, watching
from tests.decoding.talk import CALLS, NAMES, computed, same
from tests.support import ASK, DEVICES, tool

CHOICES = [Choice.required(), Choice.specified("browser_*"), Choice.auto("shell_*"), Choice.none()]
START = header(ASK)
PLAIN = {"logprobs": False, "top_logprobs": None}
kinds = pytest.mark.parametrize("kind", KINDS)


def start(model):
    return talk.started(model, MASK, ASK[0]["content"])


def step(conversation, choice=CHOICES[0], **options):
    return talk.step(conversation, choice, **PLAIN | options)


def cold(conversation, model, choice=CHOICES[0], mask=MASK, **options):
    return talk.cold(conversation, model, choice, mask, **PLAIN | options)


@pytest.mark.parametrize(
    ("kind", "options"), [("full", {}), ("hybrid", {}), ("full", {"min_new_tokens": 1})], ids=str
)
def test_fifty_steps_compute_little_more_than_their_context(kind, options):
    conversation = start(shared(kind))
    with watching(shared(kind)) as passes:
        for number in range(50):
            conversation.add_user(f"result {number}")
            length = len(conversation.ids) + len(TOKENIZER.encode("\n<|im_start|>assistant\n"))
            turn = step(conversation, CHOICES[number % 4], max_new_tokens=12, **options)
            assert turn.usage.prompt_tokens == length
            assert turn.usage.completion_tokens == len(turn.ids)
    stats = conversation.stats
    again = stats.written if options else 0  # A turn of `model.generate` may be read once more.
    assert stats.computed < fed(passes) <= 1.3 * (length + len(turn.ids)) + again


@pytest.mark.parametrize("device", DEVICES)
@kinds
def test_a_kept_cache_equals_a_cold_run_whichever_loop_ran_before(kind, device):
    model = build(kind).to(device)
    conversation = start(model)
    loops = [{}, {"no_repeat_ngram_size": 4}, {"max_masked_mass": 0.1}, {"num_beams": 2}, {}]
    for number, options in enumerate(loops):
        expected = cold(conversation, model, CHOICES[number % 3], **options)
        turn = step(conversation, CHOICES[number % 3], **options)
        assert same(turn, expected)
        assert turn.usage.cached_tokens >= len(START) * bool(number)
        conversation.add_user("ok")


def test_an_option_that_needs_its_own_cache_is_billed_in_full():
    conversation = start(shared())
    step(conversation)
    expected = cold(conversation, shared())
    turn = step(conversation, prompt_lookup_num_tokens=3)
    assert same(turn, expected)
    assert (turn.usage.prompt_tokens, turn.usage.cached_tokens) == (computed(expected), 0)
    expected = cold(conversation, shared())
    turn = step(conversation)
    assert same(turn, expected)
    assert turn.usage.cached_tokens >= len(START)


@kinds
def test_a_rewritten_history_is_computed_from_the_last_mark_at_most(kind, tmp_path):
    model, workspace = shared(kind), Workspace(tmp_path)
    mask = ToolMask(TOKENIZER, [tool(NAMES[0]), *workspace.tools])
    conversation = talk.started(model, mask, "Take your time. " * 4, workspace=workspace)
    conversation.mark("asked")
    marked = len(conversation.ids)
    for result in ("a long result " * 20, "ok", "ok"):
        step(conversation, CALLS[0], result=result)
    assert conversation.compact().swapped == 1
    expected = cold(conversation, model, CALLS[0], mask)
    with watching(model) as passes:
        turn = step(conversation, CALLS[0])
    assert same(turn, expected)
    assert marked <= turn.usage.cached_tokens and fed(passes) < computed(turn) + 50


@kinds
def test_the_same_prompt_twice_gives_the_same_turn(kind):
    local = Local(shared(kind))
    first, second = (MASK.generate(local, ASK, "required", max_new_tokens=30) for _ in range(2))
    assert same(second, first) and second.usage.cached_tokens


@kinds
def test_forks_reuse_the_cache_and_leave_each_other_alone(kind):
    model = shared(kind)
    parent = start(model)
    step(parent)
    with watching(model) as passes:
        at_mark, at_end = parent.fork("system"), parent.fork()
    assert not passes
    for conversation, text, least in [
        (at_mark, "Open example.org now", len(at_mark.ids)),
        (at_end, "one", len(START)),
        (parent, "two", len(START)),
    ]:
        conversation.add_user(text)
        expected = cold(conversation, model)
        own = step(conversation)
        assert same(own, expected)
        assert own.usage.cached_tokens >= least


@kinds
def test_forks_of_what_is_not_computed_yet_compute_it_once(kind):
    parent = Conversation(shared(kind), MASK)
    opening, conversations = len(parent.ids), [parent.fork(), parent.fork(), parent]
    for conversation in conversations:
        conversation.add_user(ASK[0]["content"])
    expected = cold(parent, shared(kind))
    with watching(shared(kind)) as passes:
        turns = [step(conversation) for conversation in conversations]
    assert turns == [expected] * 3
    first, *later = (turn.usage.cached_tokens for turn in turns)
    assert first == 0 and min(later) >= opening
    assert fed(passes) < 1.5 * len(START)


@kinds
@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 1}], ids=str)
@pytest.mark.parametrize("passes_before", [0, 1])
def test_an_interrupt_between_two_layers_leaves_the_cache_right(kind, options, passes_before):
    model = build(kind)
    conversation, clean = start(model), start(model)
    step(conversation), step(clean)

    def interrupt(*_):
        if len(passes) > passes_before:
            raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with watching(model) as passes, hook, pytest.raises(KeyboardInterrupt):
        step(conversation, "none", max_new_tokens=30, **options)
    conversation.add_user("ok"), clean.add_user("ok")
    expected = cold(conversation, model)
    for each in (conversation.fork(), conversation):
        turn = step(each)
        assert same(turn, expected)
    assert computed(turn) <= computed(step(clean))


def test_a_stream_that_is_dropped_leaves_the_cache_right():
    conversation = start(shared("hybrid"))
    expected = cold(conversation, shared("hybrid"))
    next(conversation.stream("none"))
    assert same(step(conversation), expected)


def test_the_window_is_the_models():
    conversation = start(build(max_position_embeddings=9999))
    assert conversation.room + len(conversation.ids) == 9999
