"""Options that go through `model.generate`, and options that are refused."""

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, StoppingCriteria

from masking import Choice, MaskingError, ToolMask
from tests.decoding.models import (
    CLASSIC,
    KINDS,
    MASK,
    TOKENIZER,
    ask,
    build,
    fed,
    header,
    plain,
    reference_mass,
    scripted,
    shared,
    watching,
)
from tests.support import ASK, DEVICES, TOOLS, call, tokenizer

CHOICE = Choice.specified("browser_*")
BATCH = [ask("Scroll up, please"), ask("Hi")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (ASK, {"num_beams": 3}),
        (ASK, {"no_repeat_ngram_size": 2}),
        (ASK, {"min_new_tokens": 39}),
        (ASK, {"prompt_lookup_num_tokens": 4}),
        (ASK, {"use_cache": False}),
        (ASK, {"cache_implementation": "static", "disable_compile": True}),
        (ASK, {"do_sample": True, "min_p": 0.2, "min_new_tokens": 1}),
        (BATCH, {"num_beams": 3, "num_return_sequences": 2}),
        (BATCH, {"do_sample": True, "typical_p": 0.5, "num_return_sequences": 2}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else len(value),
)
def test_other_options_mean_what_they_mean_to_transformers(messages, options, device):
    model = build().to(device)
    torch.manual_seed(0)
    turns = CLASSIC.generate(model, messages, CHOICE, max_new_tokens=40, **options)
    turns = turns if isinstance(turns, list) else [turns]
    torch.manual_seed(0)
    assert turns == plain(model, messages, CHOICE, CLASSIC, max_new_tokens=40, **options)
    prompts = [header(one) for one in (BATCH if messages is BATCH else [ASK])]
    for index, turn in enumerate(turns):
        prompt = prompts[index * len(prompts) // len(turns)]
        kept = 1 - reference_mass(model, prompt, turn.ids, CHOICE)
        assert 1 - turn.masked_mass == pytest.approx(kept, rel=1e-2, abs=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"no_repeat_ngram_size": 3}], ids=str)
def test_each_kind_of_cache_computes_the_prompt_once(kind, options):
    with watching(shared(kind)) as passes:
        turn = MASK.generate(shared(kind), ASK, CHOICE, max_new_tokens=30, **options)
    assert [turn] == plain(shared(kind), ASK, CHOICE, max_new_tokens=30, **options)
    assert fed(passes) < 1.2 * len(header(ASK))


def test_an_option_in_the_models_generation_config_is_not_ignored():
    model = scripted("yes", ASK)
    assert MASK.generate(model, ASK, "none").text == "yes"
    model.generation_config.suppress_tokens = TOKENIZER.encode("y")
    assert not MASK.generate(model, ASK, "none", max_new_tokens=5).text.startswith("y")
    config = GenerationConfig(min_new_tokens=9, max_new_tokens=9)
    assert len(MASK.generate(model, ASK, "none", generation_config=config).ids) == 9


def test_a_users_processor_steers_but_cannot_lift_a_ban():
    def only(word):
        token = TOKENIZER.encode(word)[:1]
        return lambda _, scores: scores.index_fill(1, torch.tensor(token), 1e4)

    choice = Choice.specified("browser_close", "shell_kill", max_calls=1)
    for word, name in [("browser", "browser_close"), ("shell", "shell_kill")]:
        turn = MASK.generate(shared(), ASK, choice, logits_processor=[only(word)])
        assert [one.name for one in turn.calls] == [name]


def test_a_stopping_criterion_stops_one_row_without_leaving_padding_in_it():
    class FirstRow(StoppingCriteria):
        def __call__(self, ids, scores):
            return torch.tensor([True, False])

    model = scripted(call("browser_close", {}), ASK)
    stopped, whole = MASK.generate(model, [ASK, ASK], "required", stopping_criteria=[FirstRow()])
    assert stopped.ids == whole.ids[:2] and not stopped.calls
    assert (stopped.finish, stopped.rejected[0].reason) == ("stop", "cut_off")
    assert whole.finish == "tool_calls"


def test_stop_strings_and_a_streamer_work_in_a_stream():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append("end")

    streamer, model = Streamer(), scripted("Yes! No!", ASK)
    *_, turn = MASK.stream(model, ASK, "none", stop_strings="!", streamer=streamer)
    assert (turn.text, turn.finish) == ("Yes!", "stop")
    assert [int(token) for token in streamer[1:-1]] == turn.ids


def test_a_callers_cache_is_used_and_left_as_generate_leaves_it():
    model, cache = shared(), DynamicCache()
    prompt = header(ASK)
    model(input_ids=torch.tensor([prompt[:-9]]), cache=cache)
    with watching(model) as passes:
        turn = MASK.generate(model, ASK, CHOICE, cache=cache, max_new_tokens=30)
    assert turn == MASK.generate(model, ASK, CHOICE, max_new_tokens=30)
    assert fed(passes) < 70 + len(turn.ids)
    assert cache.get_seq_length() == len(prompt) + len(turn.ids) - 1


def test_an_assistant_changes_nothing():
    turn = MASK.generate(shared(), ASK, CHOICE, assistant_model=shared(seed=1), max_new_tokens=30)
    assert turn == MASK.generate(shared(), ASK, CHOICE, max_new_tokens=30)


def test_an_assistant_with_another_tokenizer_is_refused():
    other = tokenizer("sentencepiece")
    for extra in ({}, {"assistant_tokenizer": other, "tokenizer": TOKENIZER}):
        with pytest.raises(MaskingError, match="another tokenizer"):
            MASK.generate(shared(), ASK, CHOICE, assistant_model=shared(tok=other), **extra)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_implementation": "paged"}, "Continuous batching"),
        ({"continuous_batching_config": object()}, "Continuous batching"),
        ({"generation_config": {"do_sample": True}}, "as keywords"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be"),
        ({"num_return_sequences": 2}, "do_sample=True"),
        ({"max_masked_mass": 50}, "from 0 to 1"),
        ({"max_masked_mass": float("nan")}, "from 0 to 1"),
        ({"temperature": -1}, "temperature"),
        ({"do_sample": True, "top_p": 1.5}, "top_p"),
        ({"input_ids": torch.zeros(1, 2)}, "made from the messages"),
        ({"temprature": 0.5}, "Did you mean 'temperature'"),
    ],
)
def test_bad_options_are_refused_before_the_model_runs(options, message):
    with watching(shared()) as passes, pytest.raises(MaskingError, match=message):
        MASK.generate(shared(), ASK, CHOICE, **options)
    assert not passes


def test_a_paged_cache_in_the_models_config_is_refused():
    model = build()
    model.generation_config.cache_implementation = "paged"
    with pytest.raises(MaskingError, match="Continuous batching"):
        MASK.generate(model, ASK, CHOICE)


def test_a_stream_is_one_turn():
    with pytest.raises(MaskingError, match=r"use mask\.generate"):
        MASK.stream(shared(), ASK, CHOICE, do_sample=True, num_return_sequences=2)


@pytest.mark.parametrize("method", ["generate", "rank"])
def test_what_is_not_the_masks_model_is_refused(method):
    for model in ("granite", shared().model):
        with pytest.raises(MaskingError, match="AutoModelForCausalLM"):
            getattr(MASK, method)(model, ASK, CHOICE)
    with pytest.raises(MaskingError, match="the model's own tokenizer"):
        getattr(ToolMask(tokenizer("sentencepiece"), TOOLS), method)(shared(), ASK, CHOICE)
