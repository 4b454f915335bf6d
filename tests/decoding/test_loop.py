"""The fast loop against its slow twin, `model.generate` with the processor."""

import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from masking import ArgumentsDelta, CallEnd, Choice, MaskingError, TextDelta, ToolMask, Turn
from tests.decoding.models import (
    CLASSIC,
    KINDS,
    MASK,
    TOKENIZER,
    ask,
    build,
    fed,
    forbid_generate,
    guess_everywhere,
    header,
    plain,
    scripted,
    shared,
    watching,
)
from tests.support import ASK, DEVICES, TOOLS, call, tool

CHOICES = [
    Choice.auto(),
    Choice.required(),
    Choice.specified("browser_*", max_calls=2),
    Choice.specified("shell_kill", think=4),
    Choice.none(),
]
BATCH = [ask("Scroll up"), ask("Please kill 42, and then open 'example.com' in tab 2"), ask("Hi")]
OPEN = call("browser_open", {"url": "example.com"})


@pytest.fixture(autouse=True)
def only_the_fast_loop(monkeypatch):
    forbid_generate(monkeypatch)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("choice", CHOICES, ids=repr)
def test_greedy_output_equals_the_plain_processors(kind, choice, device):
    model = build(kind, seed=CHOICES.index(choice)).to(device)
    turn = MASK.generate(model, BATCH[1], choice, max_new_tokens=50)
    assert [turn] == plain(model, BATCH[1], choice, max_new_tokens=50)


def test_greedy_output_is_equal_for_each_kind_of_tokenizer(tokenizer):
    mask, choice = ToolMask(tokenizer, TOOLS), Choice.specified("shell_*")
    model = build(tok=tokenizer, vocab_size=len(tokenizer) + 7)
    turn = mask.generate(model, BATCH[1], choice, max_new_tokens=30)
    assert [turn] == plain(model, BATCH[1], choice, mask, max_new_tokens=30)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("penalty", [1.0, 1.8])
def test_a_batch_with_a_choice_per_prompt_equals_the_plain_processors(kind, penalty, device):
    model, choices = build(kind).to(device), CHOICES[:3]
    options = {"max_new_tokens": 45, "repetition_penalty": penalty}
    turns = MASK.generate(model, BATCH, choices, **options)
    assert turns == plain(model, BATCH, choices, **options)


def test_rows_that_refuse_guesses_leave_no_trace_in_a_batch(monkeypatch):
    guess_everywhere(monkeypatch)
    for seed in range(3):
        model, options = shared(seed=seed), {"max_new_tokens": 60, "repetition_penalty": 1.3}
        turns = MASK.generate(model, BATCH, "required", **options)
        assert turns == plain(model, BATCH, "required", **options)


def test_the_repetition_penalty_sees_tokens_that_are_fed_in_the_same_pass():
    messages = ask("Run `QQQQ`")
    model = scripted(call("shell_run", {"command": "QQQQ"}), messages, strength=9.0)
    turns = [
        (
            CLASSIC.generate(model, messages, "required", max_new_tokens=50, repetition_penalty=p),
            *plain(model, messages, "required", CLASSIC, max_new_tokens=50, repetition_penalty=p),
        )
        for p in (0.5, 1.2, 3.0)
    ]
    assert all(fast == slow for fast, slow in turns)
    assert turns[0][0] != turns[-1][0]


def test_every_limit_cuts_the_turn_where_the_plain_processor_does():
    model, choice = scripted(OPEN, ASK), Choice.specified("browser_*")
    whole = MASK.generate(model, ASK, choice)
    for prefill in (True, False):
        given = MASK.prompt(ASK, choice, prefill=prefill)["input_ids"].shape[1] - len(header(ASK))
        for limit in range(1, len(whole.ids) - given + 1):
            turn = MASK.generate(model, ASK, choice, prefill=prefill, max_new_tokens=limit)
            assert turn.ids == whole.ids[: given + limit]
            assert turn.finish == ("tool_calls" if turn.ids == whole.ids else "length")
            assert bool(turn.calls) == ("</tool_call>" in TOKENIZER.decode(turn.ids))


def test_the_default_limit_is_1024_new_tokens():
    model = build(num_hidden_layers=1)
    letter = TOKENIZER.convert_tokens_to_ids("z")
    model.lm_head.register_forward_hook(lambda *io: io[2].index_fill(2, torch.tensor(letter), 99))
    with watching(model) as passes:
        turn = MASK.generate(model, ASK, "none")
    assert (turn.text, turn.finish) == ("z" * 1024, "length")
    assert len(passes) < 200  # Text that repeats itself is guessed.


def test_max_length_counts_the_prompt():
    limit = len(header(ASK)) + 7
    assert len(MASK.generate(scripted(OPEN, ASK), ASK, "required", max_length=limit).ids) == 7
    with pytest.raises(MaskingError, match="the prompt alone"):
        MASK.generate(shared(), ASK, "required", max_length=20)


def test_the_models_own_eos_ids_end_a_turn():
    model = scripted("Done! And more", ASK)
    model.generation_config.eos_token_id = [TOKENIZER.convert_tokens_to_ids("!")]
    assert (turn := MASK.generate(model, ASK, "none")).text == "Done!"
    assert turn.finish == "stop"
    assert MASK.generate(model, ASK, "none", eos_token_id=None).text == "Done! And more"


def test_options_come_from_the_keywords_then_a_config_then_the_model():
    model = scripted("One two three", ASK)
    model.generation_config.update(max_new_tokens=2, num_beams=1, min_p=0.0, length_penalty=1.0)
    config = GenerationConfig(max_new_tokens=3)
    given = [{}, {"generation_config": config}, {"generation_config": config, "max_new_tokens": 4}]
    assert [len(MASK.generate(model, ASK, "none", **options).ids) for options in given] == [2, 3, 4]


def test_a_call_that_the_request_spells_out_takes_one_pass():
    model = scripted(OPEN, ASK)
    with watching(model) as passes:
        turn = MASK.generate(model, ASK, Choice.auto())
    assert turn.calls[0].arguments == {"url": "example.com"}
    assert len(passes) == 1


def test_logits_are_not_computed_for_the_prompt():
    model, widths = scripted(OPEN, ASK), []
    model.lm_head.register_forward_hook(lambda *io: widths.append(io[2].shape[1]))
    turn = MASK.generate(model, ASK, "required")
    assert sum(widths) < 2 * len(turn.ids) < len(header(ASK)) / 5


def test_a_batch_computes_the_tools_once_and_drops_rows_that_are_done():
    model = scripted(OPEN, ASK)
    with watching(model) as passes:
        MASK.generate(model, [ASK] * 4, ["required"] * 3 + ["none"], max_new_tokens=60)
    assert fed(passes) < 1.5 * len(header(ASK))
    assert passes[-1][0] < max(rows for rows, _ in passes) <= 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 3.0, "top_k": 0},
        {"temperature": 4.0, "top_k": 3, "top_p": 0.8, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_sampling_keeps_its_distribution(options, device, monkeypatch):
    guess_everywhere(monkeypatch)
    colours = {"enum": ["red", "green", "blue", "pink"]}
    tools = [tool("paint", {"a": colours, "b": {"type": "boolean"}}), tool("wash", {"a": colours})]
    mask, choice = ToolMask(TOKENIZER, tools, key_order="schema"), Choice.required(max_calls=1)
    model, messages = build().to(device), ask("Paint it green")
    torch.manual_seed(0)
    turns = mask.generate(
        model, messages, choice, do_sample=True, num_return_sequences=400, **options
    )
    counts = Counter(tuple(turn.ids) for turn in turns)
    expected = {ids: chance(model, mask, messages, choice, ids, options) for ids in counts}
    assert len(counts) > 3 and min(expected.values()) > 0 and sum(expected.values()) > 0.98
    scale = len(turns) / sum(expected.values())
    assert chisquare(list(counts.values()), [p * scale for p in expected.values()]).pvalue > 0.001


def chance(model, mask, messages, choice, ids, options):
    """The probability that `model.generate` samples exactly this turn."""
    inputs = mask.prompt(messages, choice, prefill=False).to(model.device)
    start = inputs["input_ids"].shape[1]
    processors = LogitsProcessorList(
        [
            RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0)),
            mask.processor(choice),
            TemperatureLogitsWarper(options["temperature"]),
            TopKLogitsWarper(options["top_k"] or len(TOKENIZER)),
            TopPLogitsWarper(options.get("top_p", 1.0)),
        ]
    )
    whole = torch.cat([inputs["input_ids"], torch.tensor([ids], device=model.device)], dim=1)
    with torch.no_grad():
        logits = model(input_ids=whole).logits
    total = 1.0
    for end in range(start, whole.shape[1]):
        total *= processors(whole[:, :end], logits[:, end - 1]).softmax(-1)[0, whole[0, end]].item()
    return total


def test_samples_are_seeded_and_come_grouped_by_prompt():
    def sample():
        torch.manual_seed(1)
        choices = [Choice.specified("shell_kill"), Choice.specified("browser_scroll")]
        options = {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 60}
        return MASK.generate(shared(), BATCH[:2], choices, **options)

    turns = sample()
    assert [turn.calls[0].name for turn in turns] == ["shell_kill"] * 3 + ["browser_scroll"] * 3
    assert turns == sample()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models_write_valid_calls(dtype):
    choice = Choice.specified("shell_kill", "browser_scroll", max_calls=1)
    turns = MASK.generate(build().to(dtype), BATCH, choice, do_sample=True)
    assert all(len(turn.calls) == 1 and 0 <= turn.masked_mass <= 1 for turn in turns)


def test_a_model_that_rules_out_every_legal_token_still_writes_a_valid_call():
    model = build()
    ordinary = torch.arange(len(TOKENIZER)) != TOKENIZER.pad_token_id
    model.lm_head.register_forward_hook(lambda *io: io[2].masked_fill(ordinary, -torch.inf))
    choice = Choice.specified("browser_scroll", max_calls=1)
    turn = MASK.generate(model, ASK, choice, do_sample=True, temperature=0.5)
    assert len(turn.calls) == 1 and turn.masked_mass == 1


def test_a_stream_is_live_and_adds_up_to_the_turn():
    model = scripted(f"Let me see.\n{OPEN}", ASK)
    with watching(model) as passes:
        timeline = [(event, len(passes)) for event in MASK.stream(model, ASK, "auto")]
    events = [event for event, _ in timeline]
    turn = events[-1]
    assert turn == MASK.generate(model, ASK, "auto") and isinstance(turn, Turn)
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == "Let me see."
    arguments = "".join(e.text for e in events if isinstance(e, ArgumentsDelta))
    assert arguments == '{"url": "example.com"}'
    assert [e.call for e in events if isinstance(e, CallEnd)] == turn.calls
    assert timeline[0][1] == 1 < timeline[-1][1]


def test_streams_can_be_interleaved_and_leave_gradients_on():
    streams = [MASK.stream(shared(), one, "required", max_new_tokens=40) for one in BATCH]
    last = [None] * len(BATCH)
    for events in itertools.zip_longest(*streams):
        assert torch.is_grad_enabled()
        last = [new or old for new, old in zip(events, last, strict=True)]
    assert last == MASK.generate(shared(), BATCH, "required", max_new_tokens=40)


def test_a_subclass_that_hides_the_forward_signature_works():
    model = build()

    class Wrapped(type(model)):
        def forward(self, input_ids=None, attention_mask=None, **keywords):
            return super().forward(input_ids, attention_mask, **keywords)

    expected = MASK.generate(model, ASK, "required", max_new_tokens=40)
    model.__class__ = Wrapped
    assert MASK.generate(model, [ASK, ASK], "required", max_new_tokens=40) == [expected] * 2
