"""Models on which a kept cache, or several tokens in a pass, could differ from `generate`."""

import pytest
import torch

from masking import Choice, Conversation, MaskingError
from tests.decoding.models import (
    LONGEST_PASS,
    MASK,
    ask,
    build,
    fed,
    header,
    plain,
    reference_mass,
    scripted,
    shared,
    watching,
    words,
)
from tests.decoding.talk import cold, same, started, step
from tests.decoding.test_splice import FACTORS, rope
from tests.support import ASK

LENGTH = len(header(ASK))
CHOICE = Choice.specified("browser_*")


@pytest.mark.parametrize("kind", ["sliding", "hybrid", "mamba1_hybrid", "bloom"])
def test_equally_long_prompts_with_different_prefills_leave_no_gap(kind):
    model, choices = build(kind), [Choice.none(), Choice.specified("shell_kill")]
    turns = MASK.generate(model, [ASK, ASK], choices, max_new_tokens=6)
    assert turns == [plain(model, ASK, choice, max_new_tokens=6)[0] for choice in choices]


def long_rope(length, **config):
    parameters = rope("longrope", **FACTORS, original_max_position_embeddings=length)
    return build("phi3", original_max_position_embeddings=length, **parameters, **config)


@pytest.mark.parametrize("beyond", [-5, 0, 3, 20])
def test_a_turn_that_crosses_longropes_length_equals_the_plain_processors(beyond):
    model, options = long_rope(LENGTH + beyond), {"max_new_tokens": 25}
    assert [MASK.generate(model, ASK, CHOICE, **options)] == plain(model, ASK, CHOICE, **options)
    batch = [ASK, ask("Hi")]
    alone = [plain(model, messages, CHOICE, **options)[0] for messages in batch]
    assert MASK.generate(model, batch, CHOICE, **options) == alone


@pytest.mark.parametrize("window", [None, 9999])
def test_a_kept_cache_is_dropped_whenever_longrope_changes_its_rotation(window):
    model, reused = long_rope(LENGTH + 100, sliding_window=window), []

    def go_on(conversation, length):
        conversation.add_user(words(length, length))
        expected = cold(conversation, model, mask=MASK)
        turn = step(conversation)
        assert same(turn, expected)
        reused.append(turn.usage.cached_tokens > 0)

    conversation = started(model, MASK)
    conversation.mark("short")
    for length in (10, 15, 90, 50):
        go_on(conversation, length)
    go_on(conversation.fork("short"), 20)
    assert reused[:4] == [False, True, False, True]


@pytest.mark.parametrize("room", [20, 200])
def test_dynamic_rope_near_its_length_gives_the_plain_processors_tokens(room):
    def model():
        return build(max_position_embeddings=LENGTH + room, **rope("dynamic", factor=8.0))

    ids = MASK.generate(model(), ASK, CHOICE, max_new_tokens=30).ids
    (expected,) = plain(model(), ASK, CHOICE, max_new_tokens=30)
    assert ids in (expected.ids, expected.ids[:room])


@pytest.mark.parametrize("adapter", ["prompt", "prefix", "activated", "lora"])
def test_an_adapter_acts_as_it_does_in_generate(adapter):
    peft = pytest.importorskip("peft")
    task, lora = {"task_type": "CAUSAL_LM"}, {"init_lora_weights": False, "lora_alpha": 64}
    config = {
        "prompt": lambda: peft.PromptTuningConfig(**task, num_virtual_tokens=200),
        "prefix": lambda: peft.PrefixTuningConfig(**task, num_virtual_tokens=200),
        "activated": lambda: peft.LoraConfig(
            **task, **lora, alora_invocation_tokens=header(ASK)[-3:]
        ),
        "lora": lambda: peft.LoraConfig(**task, **lora),
    }[adapter]()
    model = peft.get_peft_model(build(), config).eval()
    turn = MASK.generate(model, ASK, CHOICE, max_new_tokens=20)
    assert [turn] == plain(model, ASK, CHOICE, max_new_tokens=20)
    kept = 1 - reference_mass(model, header(ASK), turn.ids, CHOICE)
    assert 1 - turn.masked_mass == pytest.approx(kept, rel=1e-2, abs=1e-6)
    conversation = Conversation(model, MASK, messages=ASK)
    assert conversation.step(CHOICE, max_new_tokens=20) == turn


def test_a_class_with_its_own_generate_gets_to_run_it():
    model = scripted("yes", ASK)

    class Terse(type(model)):
        def generate(self, **keywords):
            return super().generate(**keywords | {"max_new_tokens": 1})

    model.__class__ = Terse
    assert len(MASK.generate(model, ASK, "none").ids) == 1


def test_a_hybrid_cache_in_the_config_is_read_as_unset():
    model = build()
    model.generation_config.cache_implementation = "hybrid"
    conversation = Conversation(model, MASK)
    for _ in range(2):
        conversation.add_user("Hello")
        conversation.step("none", max_new_tokens=2)
    assert conversation.stats.hit_rate > 0.45


@pytest.mark.parametrize(
    ("family", "config"), [("gpt2", {}), ("opt", {"ffn_dim": 8}), ("gptj", {"rotary_dim": 4})]
)
def test_a_table_of_positions_ends_a_turn_and_refuses_a_longer_prompt(family, config):
    model = build(family, max_position_embeddings=LENGTH + 6, **config)
    for options in ({}, {"num_beams": 2}):
        turn = MASK.generate(model, ASK, "required", **options)
        assert (len(turn.ids), turn.finish) == (6, "length")
    long = ask("word " * 30)
    for method, given in [("generate", long), ("rank", long), ("trace", [*header(long), 5, 5])]:
        with pytest.raises(MaskingError, match=f"{LENGTH + 6}|{LENGTH + 6:,}"):
            getattr(MASK, method)(model, given, "required")


@pytest.mark.parametrize(
    ("kind", "options"), [("full", {}), ("hybrid", {}), ("full", {"num_beams": 2})], ids=str
)
def test_a_long_prompt_is_fed_in_chunks_with_the_same_result(kind, options):
    model, messages = shared(kind), ask("Qz" * LONGEST_PASS)
    with watching(model) as passes:
        turn = MASK.generate(model, messages, "none", max_new_tokens=3, **options)
    assert [turn] == plain(model, messages, "none", max_new_tokens=3, **options)
    assert max(width for _, width in passes) <= LONGEST_PASS + 3
    assert fed(passes) < len(header(messages)) + 10 + len(turn.ids) * bool(options)


def test_a_batch_and_a_trace_feed_long_prompts_in_chunks_too():
    model, batch = shared(), [ask("Hi"), ask("Qz" * LONGEST_PASS), ask("Ho")]
    with watching(model) as passes:
        turns = MASK.generate(model, batch, "none", max_new_tokens=3)
        trace = MASK.trace(model, header(batch[1]) + turns[1].ids, "none")
    assert turns == [MASK.generate(model, one, "none", max_new_tokens=3) for one in batch]
    assert max(width for _, width in passes) <= LONGEST_PASS + 3 and len(passes) < 30
    assert [position.wanted_id for position in trace] == turns[1].ids


@pytest.mark.parametrize("strange", [-100, 10**6])
def test_a_trace_of_ids_that_the_model_lacks_is_refused(strange):
    with pytest.raises(MaskingError, match=f"no token {strange}"):
        MASK.trace(shared(), torch.tensor([*header(ASK), strange, 5]), "auto")


def test_guesses_across_longropes_length_give_each_position_its_own_rotation():
    model = long_rope(LENGTH + 12)
    turn = MASK.generate(model, ASK, CHOICE, max_new_tokens=20, logprobs=True)
    for at in (11, 12, 13, 14):
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([header(ASK) + turn.ids[:at]])).logits[0, -1]
        expected = logits.log_softmax(0)[turn.ids[at]].item()
        assert turn.logprobs[at].raw == pytest.approx(expected, abs=2e-3)
