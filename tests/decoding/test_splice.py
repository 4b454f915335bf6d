"""Swapping the head of a cache, against a cold run of the same prompt."""

import itertools
import random

import pytest
import torch

from masking import Conversation, Local, ToolMask, Workspace
from tests.decoding.models import LONGEST_PASS, TOKENIZER, build, fed, watching, words
from tests.decoding.talk import (
    CALLS,
    FOCUSED,
    NAMES,
    cold,
    computed,
    head,
    listed,
    numbers,
    same,
    say,
    splices,
    started,
    step,
)
from tests.support import DEVICES, tool

ROPE = {"rope_theta": 1e4, "original_max_position_embeddings": 512}
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def worked(model, request=20):
    """A conversation that has read a request and a result. Gives the request's tokens too."""
    conversation = Conversation(model, FOCUSED)
    tokens = say(conversation, words("request", request))
    step(conversation, CALLS[0], words("result", 100))
    return conversation, tokens, step(conversation, CALLS[0])


def added(turn, number, last, last_number):
    """The history that is new since the turn `last`, whose final token was never fed."""
    before = last.usage.prompt_tokens + len(last.ids) - 1 - head(last_number)
    return turn.usage.prompt_tokens - head(number) - before


@pytest.mark.parametrize(
    ("kind", "layers", "sound"),
    [("full", 1, True), ("sliding", 1, True), ("hybrid", 2, False), ("gpt2", 2, False)],
)
@pytest.mark.parametrize("store", [False, True])
def test_any_run_of_changes_forks_and_compactions_gives_the_fresh_logits(
    kind, layers, sound, store, tmp_path
):
    """With one layer, keys and values don't depend on the head, so the splice has to be exact."""
    model, dice = build(kind, num_hidden_layers=layers), random.Random(store)
    workspace = Workspace(tmp_path)
    mask = ToolMask(TOKENIZER, [*map(tool, NAMES), *workspace.tools], focus=True)
    first = started(Local(model) if store else model, mask, words(0, 20), workspace=workspace)
    first.mark("earlier")
    runs, spliced = [(first, CALLS[0])], 0
    for number in range(30):
        conversation, choice = runs.pop(dice.randrange(len(runs)))
        action = dice.choice(["change", "change", "ask", "mark", "fork", "compact"])
        if action == "change":
            choice = dice.choice([other for other in CALLS if other != choice])
        elif action == "ask":
            conversation.add_user(words(number, 12))
        elif action == "mark":
            conversation.mark("earlier")
        elif action == "fork":
            runs.append((conversation, choice))
            conversation = conversation.fork(dice.choice([None, "earlier"]))
        else:
            conversation.compact(keep=dice.randrange(2))
        expected = cold(conversation, model, choice, mask)
        turn = step(conversation, choice, words(number, dice.choice([5, 5, 5, 220])))
        assert same(turn, expected), (number, action)
        spliced += turn.usage.spliced
        runs.append((conversation, choice))
    assert spliced > 5 if sound else not spliced


@pytest.mark.parametrize("device", DEVICES)
def test_a_deeper_model_is_exact_until_its_first_change_and_reads_the_request_again(device):
    model = build().to(device)
    conversation = Conversation(model, FOCUSED)
    for text in (words(0, 100), words(1, 20)):
        request = say(conversation, text)
        expected = cold(conversation, model, CALLS[0])
        last = step(conversation, CALLS[0])
        assert same(last, expected) and not last.usage.spliced
    expected = cold(conversation, model, CALLS[1])
    with watching(model) as passes:
        turn = step(conversation, CALLS[1])
    assert turn.usage.spliced and numbers(turn) != pytest.approx(numbers(expected), abs=2e-3)
    assert computed(turn) == listed(1) + request + added(turn, 1, last, 0)
    assert fed(passes) == computed(turn) + len(turn.ids) - 1


def test_the_request_is_read_again_in_its_place():
    """With two layers and the whole history read again, only a short rest can be kept."""
    model = build()
    conversation = started(model, text=words(0, 100))
    step(conversation, max_new_tokens=1)
    expected = cold(conversation, model, CALLS[3])
    turn = step(conversation, CALLS[3])
    assert same(turn, expected) and not turn.usage.spliced


def test_a_change_costs_a_head_once_and_never_the_history():
    (conversation, request, last), costs = worked(build()), []
    order = [0, *[1, 2, 0] * 4, 0]
    for before, number in itertools.pairwise(order):
        turn = step(conversation, CALLS[number], words(len(costs), 25))
        costs.append(computed(turn) - added(turn, number, last, before))
        last = turn
    assert costs[:2] == [listed(1) + request, listed(2) + request]
    for number, cost in zip(order[3:], costs[2:], strict=True):
        assert cost == request or (number, cost) == (0, 0)  # It was first read under that head.
    assert costs[-1] == 0


def test_a_long_message_is_read_again_only_at_its_ends():
    model = build(num_hidden_layers=1)
    conversation, _, last = worked(model, request=1200)
    expected = cold(conversation, model, CALLS[1])
    turn = step(conversation, CALLS[1])
    assert computed(turn) == listed(1) + 512 + added(turn, 1, last, 0)
    assert same(turn, expected)


def test_a_fork_reads_an_earlier_request_again_though_its_head_is_the_same():
    conversation, request, last = worked(build())
    conversation.mark("earlier")
    conversation.add_user("And now?")
    step(conversation, CALLS[0])
    step(conversation, CALLS[1])
    fork = conversation.fork("earlier")
    turn = step(fork, CALLS[1])
    assert request < computed(turn) <= request + added(turn, 1, last, 0)
    after = step(fork, CALLS[1])
    assert computed(after) == added(after, 1, turn, 1)


@pytest.mark.parametrize(("kind", "options"), [("hybrid", {}), ("full", {"num_beams": 2})], ids=str)
def test_the_fallback_keeps_an_exact_cache_for_each_list(kind, options):
    model = build(kind)
    conversation, turns = started(model, text=words(0, 100)), []
    for number in range(6):
        expected = cold(conversation, model, CALLS[number % 2], **options)
        turns.append(step(conversation, CALLS[number % 2], words(number, 20), **options))
        assert same(turns[-1], expected) and not turns[-1].usage.spliced
    for earlier, turn in zip(turns, turns[2:], strict=False):
        assert turn.usage.cached_tokens >= earlier.usage.prompt_tokens - 1


def test_a_step_that_is_handed_over_leaves_the_spliced_cache_for_the_next():
    conversation, request, last = worked(build())
    assert not step(conversation, CALLS[1], num_beams=2).usage.spliced
    turn = step(conversation, CALLS[1])
    assert computed(turn) <= listed(1) + request + added(turn, 1, last, 0)


@pytest.mark.parametrize("passes_before", range(3))
def test_an_interrupt_during_a_change_loses_no_history(passes_before):
    model = build(num_hidden_layers=1)
    conversation, request, last = worked(model)

    def interrupt(*_):
        if len(passes) > passes_before:
            raise KeyboardInterrupt

    hook = model.model.norm.register_forward_pre_hook(interrupt)
    with watching(model) as passes, hook, pytest.raises(KeyboardInterrupt):
        step(conversation, CALLS[1])
    expected = cold(conversation, model, CALLS[1])
    turn = step(conversation, CALLS[1])
    assert same(turn, expected) and computed(turn) <= listed(1) + request + added(turn, 1, last, 0)


def test_a_long_head_is_read_in_several_passes():
    model = build()
    with watching(model) as passes:
        step(started(model, system=words(0, 2 * LONGEST_PASS)), CALLS[0])
    assert max(width for _, width in passes) <= LONGEST_PASS


def rope(rope_type, **more):
    return {"rope_parameters": {"rope_type": rope_type, **ROPE, **more}}


@pytest.mark.parametrize("spread", [0.02, 0.5])
@pytest.mark.parametrize(
    ("family", "config", "sound"),
    [
        ("llama", {}, True),
        ("llama", {"max_position_embeddings": 131072}, True),
        ("llama", rope("yarn", factor=32.0), True),
        ("qwen3", {"head_dim": 8}, True),
        ("granite", {}, True),
        ("smollm3", {"no_rope_layer_interval": 2}, True),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 8, "sliding_window_pattern": 2}, True),
        ("llama", rope("dynamic", factor=2.0), False),
        ("phi3", rope("longrope", **FACTORS), False),
        ("ministral3", {"head_dim": 8}, False),
        ("gpt2", {}, False),
        ("gptj", {"rotary_dim": 4}, False),
        ("bloom", {}, False),
        ("hybrid", {}, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_soundness_is_found_out_by_running_the_model(family, config, sound, spread):
    assert splices(build(family, initializer_range=spread, **config)) == sound


def test_the_check_goes_by_no_name_allows_for_half_precision_and_runs_once():
    def scale_by_position(_, __, inputs, output):
        return output[0] * (1 + (inputs["position_ids"][..., None] > 9000) * 0.3), output[1]

    odd = build()
    odd.model.layers[0].self_attn.register_forward_hook(scale_by_position, with_kwargs=True)
    assert not splices(odd)
    model = build(initializer_range=0.1).to(torch.bfloat16)
    costs = []
    for each in (model, model, Local(model)):
        with watching(model) as passes:
            assert splices(each)
        costs.append(fed(passes))
    assert costs[0] - 5 * 16 == costs[1] >= costs[2]
