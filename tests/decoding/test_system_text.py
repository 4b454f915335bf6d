"""A long system prompt is computed once, whatever tools are listed beside it."""

import random

import pytest
import torch

from masking import Conversation, Local, ToolMask
from tests.decoding.agents import TOOLS_FIRST, mask_with, run_agents
from tests.decoding.models import KINDS, TOKENIZER, build, fed, watching, words
from tests.decoding.talk import CALLS, FOCUSED, NAMES, cold, computed, same, started, step
from tests.support import DEVICES, tool

SYSTEM = words("system", 900)


def asking(text):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]


@pytest.mark.parametrize("template", [None, TOOLS_FIRST], ids=["system first", "tools first"])
def test_one_layer_gives_the_fresh_logits_after_any_changes(template):
    model, mask, dice = build(num_hidden_layers=1), mask_with(template), random.Random(0)
    conversation, turns = started(Local(model), mask, system=SYSTEM), []
    for number, choice in enumerate([*CALLS, *dice.choices(CALLS, k=3)]):
        if number % 3 == 2:
            conversation = conversation.fork()
            conversation.add_user(words(number, 12))
        expected = cold(conversation, model, choice, mask)
        turns.append(step(conversation, choice, words(number, 1200 if number == 3 else 30)))
        assert same(turns[-1], expected), number
    assert turns[1].usage.spliced
    del turns[4]  # It reads the long result.
    assert max(map(computed, turns[1:])) < 400 < len(SYSTEM) < computed(turns[0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_deeper_model_is_exact_for_each_first_list(kind):
    model = build(kind)
    local = Local(model)
    for number, choice in enumerate(CALLS[:3]):
        conversation = started(local, text=words(number, 20), system=SYSTEM)
        expected = cold(conversation, model, choice)
        turn = step(conversation, choice)
        assert same(turn, expected) and not turn.usage.spliced
        assert (turn.usage.cached_tokens > len(SYSTEM)) == (number > 0)


@pytest.mark.parametrize("kind", KINDS)
def test_masks_without_focus_share_it_too(kind):
    local = Local(build(kind))
    masks = (ToolMask(TOKENIZER, [tool(name)]) for name in NAMES[:2])
    _, second = (mask.generate(local, asking("Go."), "none", max_new_tokens=1) for mask in masks)
    assert second.usage.cached_tokens > len(SYSTEM)


def test_a_batch_computes_it_once_for_all_its_lists():
    model = build()
    with watching(model) as passes:
        FOCUSED.generate(model, [asking("Go.")] * 3, CALLS[:3], max_new_tokens=1)
    assert len(SYSTEM) < fed(passes) < 2 * len(SYSTEM)


def test_a_conversation_can_move_what_a_batch_computed():
    model = build(num_hidden_layers=1)
    FOCUSED.generate(local := Local(model), [asking("Go.")] * 2, CALLS[:2], max_new_tokens=1)
    turn, expected = after_a_change(model, local)
    assert same(turn, expected) and turn.usage.spliced


def test_no_other_list_overwrites_a_head_that_was_moved():
    runner, ids = Local(build(num_hidden_layers=1)).runner, list(range(200))
    assert runner.splices
    runner.score(system := runner.new_cache(170), ids[:160])
    runner.score(donor := runner.new_cache(5), ids[:30])
    runner.score(head := system.fork(), ids[160:170])  # It fits in the same buffer.
    expected = runner.score(head.fork(), [7])
    head.splice(head.align(donor), 20)
    runner.score(system.fork(), ids[:10])
    torch.testing.assert_close(runner.score(head.fork(170), [7]), expected)


@pytest.mark.parametrize(
    ("kind", "template", "ragged_from"),
    [("full", None, 10**6), ("sliding", TOOLS_FIRST, 0)],
    ids=["padded", "ragged"],
)
def test_agents_side_by_side_with_little_memory(kind, template, ragged_from, tmp_path, monkeypatch):
    monkeypatch.setattr("masking.backends.transformers.runner._LONG_PAST", ragged_from)
    model = build(kind, num_hidden_layers=1)
    local = Local(model, 600_000, cache_dir=tmp_path, batch_bytes=1_200_000)
    turns = run_agents(local, model, mask_with(template), 0, rounds=3, rounding=2e-3)
    assert any(turn.usage.spliced for turn in turns)


def test_text_after_the_tools_is_not_taken_from_another_conversation():
    model, mask = build(), mask_with(TOOLS_FIRST)
    local, options = Local(model), {"max_new_tokens": 3, "logprobs": True, "top_logprobs": 5}
    for number, choice in enumerate(CALLS[:2]):
        turns = [
            mask.generate(m, asking(words(number, 9)), choice, **options) for m in (local, model)
        ]
        assert same(*turns) and not turns[0].usage.spliced


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("cohere", {}),
        ("phi", {"partial_rotary_factor": 0.5}),
        ("smollm3", {"no_rope_layer_interval": 1}),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 8}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
        ("minicpm3", {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_way_to_rotate_keys_is_found(family, config):
    turn, expected = after_a_change(build(family, num_hidden_layers=1, **config))
    assert same(turn, expected) and turn.usage.spliced and computed(turn) < 400


def test_keys_that_cannot_be_rotated_are_still_spliced():
    model = build(num_hidden_layers=1)
    rotary = model.model.rotary_emb
    vars(rotary).update(rotary._buffers)
    rotary._buffers.clear()
    turn, expected = after_a_change(model)
    assert same(turn, expected) and turn.usage.spliced and computed(turn) > len(SYSTEM)


def after_a_change(model, local=None):
    conversation = started(local or model, system=SYSTEM)
    step(conversation, CALLS[0], words(0, 30))
    step(conversation, max_new_tokens=1)
    expected = cold(conversation, model, CALLS[1])
    return step(conversation, CALLS[1]), expected


@pytest.mark.parametrize("device", DEVICES)
def test_rounding_does_not_add_up_in_half_precision(device):
    """With no store, each head starts from the conversation's own cache, which has been moved."""
    local = Local(build(num_hidden_layers=1).to(device, torch.bfloat16), cache_bytes=0)
    conversation = Conversation(local, FOCUSED, system=SYSTEM, messages=asking("Go.")[1:])
    step(conversation, CALLS[0], words(0, 30))
    step(conversation, max_new_tokens=1)

    def keys():
        cache = conversation._pin.entry.cache
        return cache.fork(len(SYSTEM)).past.layers[0].keys

    before = keys()
    for choice in CALLS[1:]:
        assert step(conversation, choice).usage.spliced
    assert torch.equal(keys(), before)
