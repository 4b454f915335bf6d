"""One request and one engine: what is the same on every path, and sequences beside each other."""

import warnings

import pytest
import torch
from transformers import GenerationConfig

from masking import Choice, Conversation, Local, MaskingError, ToolMask
from masking.engine.runner import Chunk
from tests.decoding.models import KINDS, MASK, TOKENIZER, ask, build, fed, header, watching, words
from tests.decoding.talk import CALLS, FOCUSED, computed, head
from tests.support import ASK, TOOLS


def by_generate(model, messages=ASK, **options):
    return MASK.generate(model, messages, "none", **options)


def by_stream(model, messages=ASK, **options):
    return list(MASK.stream(model, messages, "none", **options))[-1]


def by_step(model, messages=ASK, **options):
    return Conversation(model, MASK, messages=messages).step("none", **options)


def by_transformers(model, messages=ASK, **options):
    """The option is one that only `model.generate` has."""
    return by_generate(model, messages, min_new_tokens=1, **options)


WAYS = [by_generate, by_stream, by_step, by_transformers]


def texts(way, model, **options):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return {way(model, max_new_tokens=12, seed=seed, **options).text for seed in range(4)}


@pytest.mark.parametrize("way", WAYS)
def test_a_temperature_alone_samples(way):
    model = build()
    assert texts(way, model, temperature=3) == texts(way, model, temperature=3, do_sample=True)
    assert len(texts(way, model, temperature=3)) > 1


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_a_temperature_leaves_the_models_other_settings_as_they_are(way, setting):
    model = build()
    greedy = way(model, max_new_tokens=12).text
    assert texts(way, model, temperature=3, generation_config=GenerationConfig(**setting)) == {
        greedy
    }
    model.generation_config.update(**setting)
    assert texts(way, model, temperature=3) == {greedy}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cold", [{"temperature": 0}, {"temperature": 1e-9}, {"top_p": 0}])
def test_no_temperature_is_greedy_even_if_the_model_samples(way, cold):
    model = build()
    greedy = way(model, max_new_tokens=12).text
    model.generation_config.update(do_sample=True, temperature=3.0)
    assert texts(way, model, **cold) == texts(way, model, do_sample=True, **cold) == {greedy}


def test_do_sample_false_wins_over_a_temperature_and_says_so():
    model = build()
    with pytest.warns(UserWarning, match="greedy, so temperature"):
        assert by_generate(model, temperature=3, do_sample=False) == by_generate(model)


@pytest.mark.parametrize("way", WAYS)
def test_a_prompt_past_the_window_is_refused_before_any_pass(way):
    model = build(max_position_embeddings=len(header(ASK)) + 40)
    with watching(model) as passes, pytest.raises(MaskingError, match="window"):
        way(model, ask(words(0, 200)))
    assert not passes


@pytest.mark.parametrize("options", [{}, {"no_repeat_ngram_size": 9}])
def test_the_window_cuts_off_each_turn_of_a_batch_where_it_ends(options):
    batch, window = [ask(words(0, 20)), ask(words(0, 10))], len(header(ask(words(0, 20)))) + 6
    turns = MASK.generate(build(max_position_embeddings=window), batch, "required", **options)
    assert [turn.usage.prompt_tokens + len(turn.ids) for turn in turns] == [window] * 2
    assert [turn.finish for turn in turns] == ["length"] * 2


@pytest.mark.parametrize("kind", ["dynamic", "yarn"])
def test_a_scaled_rotation_widens_the_window(kind):
    length = len(header(ASK))
    scaled = {"rope_type": kind, "factor": 2.0, "rope_theta": 1e4}
    model = build(max_position_embeddings=length - 100, rope_parameters=scaled)
    assert by_generate(model, max_new_tokens=2).usage.prompt_tokens == length
    with pytest.raises(MaskingError, match=f"window of {2 * (length - 100):,}"):
        by_generate(model, ask(words(0, length)))


HISTORY = [*ask(words(0, 200)), {"role": "assistant", "content": words(1, 80)}, *ask("Go.")]


def test_generate_on_a_local_splices_as_a_conversation_does():
    model, options = build(), {"max_new_tokens": 4, "logprobs": True}
    local, conversation = Local(model), Conversation(model, FOCUSED, messages=HISTORY)
    FOCUSED.generate(local, HISTORY, CALLS[0], **options)
    next(e for e in conversation.stream(CALLS[0]) if hasattr(e, "name"))  # The turn isn't kept.
    ours = FOCUSED.generate(local, HISTORY, CALLS[1], **options)
    theirs = conversation.step(CALLS[1], **options)
    assert ours.usage.spliced and ours.usage.cached_tokens > 250
    assert (ours, ours.usage) == (theirs, theirs.usage)
    raw = [[token.raw for token in turn.logprobs] for turn in (ours, theirs)]
    assert raw[0] == pytest.approx(raw[1], abs=1e-3)


def test_generate_splices_no_history_of_another_salt_or_system_text_or_on_a_bare_model():
    def second(model, system, salt, **options):
        first, later = ([{"role": "system", "content": s}, *HISTORY] for s in ("Be brief.", system))
        FOCUSED.generate(model, first, CALLS[0], cache_salt="a")
        return FOCUSED.generate(model, later, CALLS[1], cache_salt=salt, **options).usage.spliced

    model = build()
    assert second(Local(model), "Be brief.", "a")
    assert not second(Local(model), "Be brief.", "b")
    assert not second(Local(model), "Be kind.", "a")
    assert not second(Local(model), "Be brief.", "a", template_kwargs={"documents": ["Other"]})
    assert not second(model, "Be brief.", "a")


@pytest.mark.parametrize("wrap", [Local, lambda model: model])
def test_a_batch_under_focus_computes_each_list_once(wrap):
    batch, choices = [ask(words(n, 30)) for n in range(6)], [CALLS[0], CALLS[1]] * 3
    turns = FOCUSED.generate(wrap(build()), batch, choices)
    assert sum(map(computed, turns)) < head(0) + head(1) + 6 * 60
    assert not any(turn.usage.spliced for turn in turns)


@pytest.mark.parametrize("kind", KINDS)
def test_sequences_share_passes_and_write_what_each_would_alone(kind):
    model, options = build(kind), {"max_new_tokens": 30, "logprobs": True}
    batch = [ask(words(n, 5 + 40 * n)) for n in range(4)]
    choices = [Choice.required(), Choice.none(), Choice.specified("shell_*"), Choice.auto()]
    alone = [MASK.generate(model, *one, **options) for one in zip(batch, choices, strict=True)]
    with watching(model) as passes:
        together = MASK.generate(model, batch, choices, **options)
    assert together == alone and max(rows for rows, _ in passes) > 2
    assert fed(passes) < 2 * len(header(batch[-1]))
    raw = [[token.raw for turn in turns for token in turn.logprobs] for turns in (together, alone)]
    assert raw[0] == pytest.approx(raw[1], abs=2e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_that_is_too_large_for_one_pass_goes_on_one_by_one(kind):
    def run_out(_, inputs):
        if len(inputs[0]) > 1:
            failed.append(True)
            raise MemoryError

    model, batch, failed = build(kind), [ask(words(n, 9)) for n in range(3)], []
    expected = by_generate(model, batch, max_new_tokens=9)
    with model.model.layers[1].register_forward_pre_hook(run_out):
        assert by_generate(model, batch, max_new_tokens=9) == expected and failed


def test_more_prompts_than_run_at_once_wait_their_turn():
    mask, model = ToolMask(TOKENIZER, TOOLS[:1]), build(num_hidden_layers=1)
    batch = [ask(words(n % 3, 4)) for n in range(300)]
    with watching(model) as passes:
        turns = mask.generate(model, batch, "none", max_new_tokens=2)
    assert [turn.ids for turn in turns] == [turn.ids for turn in turns[:3]] * 100
    assert 100 < max(rows for rows, _ in passes) <= 256


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.5}),
        ("llama4_text", {"floor_scale": 8, "no_rope_layers": [0, 1], "intermediate_size_mlp": 16}),
    ],
)
@pytest.mark.parametrize("delegated", [False, True])
def test_no_row_is_padded_where_the_model_would_notice(kind, config, delegated):
    model = build(kind, max_position_embeddings=2048, **config)
    model.generation_config.update(forced_eos_token_id=None, min_new_tokens=int(delegated))
    batch, options = [ask(words(0, 5)), ask(words(1, 40))], {"max_new_tokens": 4, "logprobs": True}
    together = by_generate(model, batch, **options)
    for turn, messages in zip(together, batch, strict=True):
        alone = [token.raw for token in by_generate(model, messages, **options).logprobs]
        assert [token.raw for token in turn.logprobs] == pytest.approx(alone, abs=1e-3)


def test_mamba1_reads_each_prompt_of_a_batch_in_one_pass():
    model, batch = build("mamba1_hybrid"), [ask(words(n, 100)) for n in range(3)]
    with watching(model) as passes:
        by_generate(model, batch, max_new_tokens=2)
    assert len(passes) < 10


def test_a_config_that_is_passed_counts_as_its_keywords():
    config = GenerationConfig(temperature=3.0, guidance_scale=1.0, renormalize_logits=False)
    model = build()
    assert texts(by_generate, model, generation_config=config) == texts(
        by_generate, model, temperature=3
    )


def test_ranking_writes_nothing_and_so_needs_no_room_under_max_length():
    model = build()
    model.generation_config.max_length = 20
    assert len(MASK.rank(model, ASK, "required")) == len(TOOLS)


def test_a_batch_leaves_only_its_shared_start_in_the_cache():
    local, batch = Local(build()), [ask(words(n, 100)) for n in range(3)]
    by_generate(local, batch, max_new_tokens=2)
    assert 100 <= computed(by_generate(local, batch[0], max_new_tokens=2)) < 130


def test_short_sequences_are_not_padded_to_a_very_long_one():
    model, batch = build(num_hidden_layers=1), [ask(words(n, 9)) for n in range(3)]
    model.set_attn_implementation("eager")  # Under "sdpa", a CPU pads no past.
    with watching(model) as passes:
        by_generate(model, [ask(words(9, 3000)), *batch], max_new_tokens=6)
    assert max(rows for rows, _ in passes) == 3


def test_rows_that_share_a_few_tokens_more_still_start_together():
    model, batch = build(), [ask("QQQQQA"), ask("ZZZZZZ"), ask("QQQQQB")]
    with watching(model) as passes:
        by_generate(model, batch, max_new_tokens=1)
    assert [rows for rows, _ in passes] == [1, 3]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("past", [[], [7, 8, 9]], ids=["all cold", "one warm"])
def test_a_cold_prompt_gets_its_own_logits_in_a_shared_pass(kind, past):
    """Two tenants' first requests share no prefix, so neither waits for the other."""
    model = build(kind)
    runner, prompts = Local(model).runner, [[*past, 3, 4, 5], [6, 7, 8]]
    caches = [runner.new_cache() for _ in prompts]
    if past:
        runner.forward([Chunk(caches[0], past, 0)])
    chunks = [Chunk(cache, ids[-3:], 1) for cache, ids in zip(caches, prompts, strict=True)]
    for ids, logits in zip(prompts, runner.forward(chunks), strict=True):
        assert torch.allclose(logits[0], model(torch.tensor([ids])).logits[0, -1], atol=1e-3)
