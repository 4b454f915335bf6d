"""The logits processor, through the real `generate` on tiny random models."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from transformers import DynamicCache, StoppingCriteria, pipeline

from masking import Choice, MaskingError, ToolMask
from tests import support
from tests.drive import hurried_model, random_walk, turn_ids
from tests.support import ASK, DEVICES, call, tiny_model

# A random model's beams can go on in a number or a string without end.
BOUNDED = {"url": {"type": "string", "maxLength": 20}, "tab": {"enum": [1, 2]}}
TOOLS = [support.tool("browser_open", BOUNDED, ["url"]), *support.TOOLS[1:]]
BROWSE = Choice.specified("browser_*", max_calls=2)
SHELL = Choice.specified("shell_*", max_calls=1)
LONGER = [{"role": "user", "content": "Please list all the files in the home folder, and say why."}]
OPEN = call("browser_open", {"url": "example.com"})


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tokenizer(request):
    return support.tokenizer(request.param)


@pytest.fixture(scope="module")
def mask(tokenizer):
    """The classic mask, since a hurried model definitely wants to close every call at once."""
    return ToolMask(tokenizer, TOOLS, faithful=False)


@pytest.fixture(scope="module")
def model(tokenizer):
    return hurried_model(tokenizer)


def run(mask, model, choice=BROWSE, messages=ASK, prefill=True, processor=None, **options):
    inputs = mask.prompt(messages, choice, prefill=prefill).to(model.device)
    torch.manual_seed(0)
    processors = [processor or mask.processor(choice)]
    return model.generate(**inputs, logits_processor=processors, max_new_tokens=200, **options)


def assert_only_calls(mask, rows, prefix="browser_"):
    for row in rows:
        turn = mask.parse(row)
        assert (turn.finish, turn.text, turn.rejected) == ("tool_calls", "", [])
        assert all(c.name.startswith(prefix) for c in turn.calls)


@pytest.mark.parametrize("prefill", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "temperature": 1.5, "top_k": 5, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 3, "do_sample": True, "length_penalty": 0.0},
        {"prompt_lookup_num_tokens": 4},
        {"min_new_tokens": 190},
        {"no_repeat_ngram_size": 2},
        {"no_repeat_ngram_size": 2, "do_sample": True},
        {"repetition_penalty": 1.3},
        {"remove_invalid_values": True, "min_new_tokens": 190, "do_sample": True},
    ],
    ids=str,
)
def test_every_way_to_generate_gives_allowed_calls(mask, model, options, prefill):
    assert_only_calls(mask, run(mask, model, prefill=prefill, **options))


def test_real_tokenizers(granite, smol):
    for tokenizer in (granite, smol):
        mask = ToolMask(tokenizer, TOOLS[1:3])
        assert_only_calls(mask, run(mask, hurried_model(tokenizer), num_beams=2))


def test_drafts_change_nothing(mask, model, tokenizer):
    plain = run(mask, model)
    assert torch.equal(run(mask, model, prompt_lookup_num_tokens=5), plain)
    assert torch.equal(run(mask, model, assistant_model=hurried_model(tokenizer, seed=1)), plain)


def test_an_assistant_with_another_tokenizer_is_refused(mask, model, tokenizer, smol):
    with pytest.raises(MaskingError, match="same tokenizer"):
        run(
            mask,
            model,
            assistant_model=tiny_model(smol),
            tokenizer=tokenizer,
            assistant_tokenizer=smol,
        )


@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "num_return_sequences": 2}], ids=str)
def test_a_left_padded_batch_with_a_choice_per_prompt(mask, model, options):
    out = run(mask, model, [BROWSE, SHELL], [ASK, LONGER], **options)
    first, second = out.chunk(2)
    assert_only_calls(mask, first)
    assert_only_calls(mask, second, "shell_")
    assert mask.parse(first[0]) == mask.parse(run(mask, model, **options)[0])


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_wrong_number_of_choices_is_refused(mask, model, count):
    batch = [ASK, LONGER, LONGER, ASK]
    with pytest.raises(MaskingError, match="one for each"):
        run(mask, model, BROWSE, batch, processor=mask.processor([BROWSE] * count))
    with pytest.raises(MaskingError, match="one for each"):
        mask.prompt(batch, [BROWSE] * count)


def test_one_processor_serves_many_runs(mask, model):
    processor = mask.processor(BROWSE)
    for messages, options in [(ASK, {}), ([LONGER, ASK], {}), (ASK, {"num_beams": 2}), (ASK, {})]:
        fresh = run(mask, model, messages=messages, **options)
        assert torch.equal(
            run(mask, model, messages=messages, processor=processor, **options), fresh
        )


def test_a_reused_kv_cache(mask, model):
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(**mask.prompt(ASK, "auto"), cache=cache)
    assert torch.equal(run(mask, model, cache=cache), run(mask, model))


def test_a_pipeline(mask, model, tokenizer):
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    (result,) = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")(
        prompt, logits_processor=[mask.processor(BROWSE)], max_new_tokens=200, return_tensors=True
    )
    assert_only_calls(mask, [result["generated_token_ids"]])


def test_logits_wider_than_the_tokenizer(mask, tokenizer):
    model = hurried_model(tokenizer, extra_logits=64)
    model.lm_head.register_forward_hook(
        lambda _, __, logits: logits + 99 * (torch.arange(logits.shape[-1]) >= len(tokenizer))
    )
    assert_only_calls(mask, run(mask, model))
    assert run(mask, model, Choice.none()).max() < len(tokenizer)


def test_several_ends(tokenizer):
    ends = [tokenizer.eos_token_id, tokenizer.vocab["<|endoftext|>"]]
    mask, model = (
        ToolMask(tokenizer, TOOLS, eos_token_id=ends, faithful=False),
        hurried_model(tokenizer),
    )
    out = run(mask, model, eos_token_id=ends, sequence_bias=[[ends[1:], 99.0]])
    assert out[0, -1] == ends[1]
    assert_only_calls(mask, out)


def test_a_row_that_a_criterion_stops_is_padded_and_reads_as_cut_off(mask, model):
    class StopTheFirstRow(StoppingCriteria):
        def __call__(self, input_ids, scores):
            return torch.tensor([True, False])

    out = run(mask, model, messages=[ASK, ASK], stopping_criteria=[StopTheFirstRow()])
    turn = mask.parse(out[0])
    assert (turn.finish, [r.reason for r in turn.rejected]) == ("length", ["cut_off"])
    assert "<|pad|>" not in turn.rejected[0].text
    assert_only_calls(mask, out[1:])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_types_and_devices(mask, tokenizer, dtype, device):
    assert_only_calls(mask, run(mask, hurried_model(tokenizer).to(device, dtype)))
    prompt, turn = turn_ids(mask, tokenizer, f"Sure.\n{OPEN}")
    processor, expected = mask.processor("auto"), mask.allowed(prompt + turn, "auto").to(device)
    scores = torch.randn(1, len(tokenizer) + 3).to(device, dtype)
    before = scores.clone()
    for n, keep in enumerate(torch.nn.functional.pad(expected, (0, 3))):
        out = processor(torch.tensor([prompt + turn[:n]], device=device), scores)
        assert (out.dtype, out.device) == (dtype, scores.device)
        assert torch.equal(out, before.masked_fill(~keep, -torch.inf))
    assert torch.equal(scores, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan, "min"])
@pytest.mark.parametrize("choice", [Choice.auto(), BROWSE], ids=repr)
def test_legality_wins_when_no_legal_token_has_a_score(mask, tokenizer, choice, value, dtype):
    value = torch.finfo(dtype).min if value == "min" else value
    ids = mask.prompt(ASK, choice)["input_ids"]
    out = mask.processor(choice)(ids, torch.full((1, len(tokenizer)), value, dtype=dtype))
    legal = mask.allowed([*ids[0].tolist(), 0], choice)[-1]
    assert torch.equal(out[0], torch.zeros(len(legal), dtype=dtype).masked_fill(~legal, -torch.inf))


def next_tokens(processor, ids, width):
    return (
        processor(torch.tensor([ids]), torch.zeros(1, width))[0].isfinite().nonzero()[:, 0].tolist()
    )


def test_a_row_that_is_over_may_only_end_until_a_new_header_comes(mask, tokenizer):
    prompt, turn = turn_ids(mask, tokenizer, OPEN)
    processor, width, end = mask.processor(BROWSE), len(tokenizer), [tokenizer.eos_token_id]
    start = next_tokens(processor, prompt, width)
    assert next_tokens(processor, [*prompt, tokenizer.vocab["z"]], width) == end
    assert next_tokens(mask.processor(BROWSE), [*prompt, *turn, 7, 7], width) == end
    ids = prompt + turn
    next_tokens(processor, ids, width)
    header = tokenizer.encode("<|im_start|>assistant\n")
    seen = [next_tokens(processor, ids + header[: n + 1], width) for n in range(len(header))]
    assert seen == [*[end] * (len(header) - 1), start]


def test_the_order_of_calls_to_a_processor_makes_no_difference(mask, tokenizer):
    walks = [random_walk(mask, BROWSE, seed) for seed in range(3)]
    start = mask.prompt(ASK, "auto")["input_ids"].shape[1]
    cuts = [(walk, n) for walk in walks for n in range(start, len(walk))]
    processor, generator = mask.processor(BROWSE), torch.Generator().manual_seed(0)
    for pick in torch.randperm(len(cuts), generator=generator):
        walk, n = cuts[pick]
        expected = mask.allowed(walk[: n + 1], BROWSE)[-1].nonzero()[:, 0].tolist()
        assert next_tokens(processor, walk[:n], len(tokenizer)) == expected


def test_a_prefill_that_splits_a_token_is_refused_also_by_a_used_processor(granite):
    mask, model = ToolMask(granite, TOOLS[1:3]), hurried_model(granite)
    processor = mask.processor(BROWSE)
    prompt, literal = turn_ids(mask, granite, '<tool_call>\n{"name": "browser_', end=False)
    for _ in range(2):
        with pytest.raises(
            MaskingError, match=r"off the grammar.*'_' can't follow.*token boundary"
        ):
            next_tokens(processor, prompt + literal, len(granite))
        run(mask, model, processor=processor)


@pytest.mark.parametrize("history", [[], [{"role": "assistant", "content": "Hi"}, *ASK]])
def test_a_prompt_without_an_open_turn_is_refused(mask, tokenizer, history):
    ids = tokenizer.apply_chat_template([*ASK, *history], return_dict=False)
    with pytest.raises(MaskingError, match="no assistant header"):
        next_tokens(mask.processor("auto"), ids, len(tokenizer))


def test_padding_on_the_right_is_named_as_the_cause(mask, tokenizer):
    prompt, _ = turn_ids(mask, tokenizer, "")
    with pytest.raises(MaskingError, match="padding_side='left'"):
        next_tokens(mask.processor(BROWSE), [*prompt, tokenizer.pad_token_id], len(tokenizer))


def test_a_processor_can_be_deep_copied(mask, model):
    processor = mask.processor(BROWSE)
    first = run(mask, model, processor=processor)
    assert torch.equal(run(mask, model, processor=deepcopy(processor)), first)


def test_a_pickle_holds_the_template_and_not_its_path(tokenizer, tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_text(support.TEMPLATE_WITH_EMPTY_THINK)
    pickled = pickle.dumps(ToolMask(tokenizer, TOOLS, template=path))
    path.unlink()
    assert pickle.loads(pickled).prefill("none").startswith("<think>")


def test_a_mask_can_be_pickled_and_shared_between_threads(mask, tokenizer):
    before = tokenizer.backend_tokenizer.to_str()
    expected = [random_walk(mask, Choice.required(), seed) for seed in range(24)]
    copy = pickle.loads(pickle.dumps(mask))
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(lambda s: random_walk(copy, Choice.required(), s), range(24))] == expected
    assert tokenizer.backend_tokenizer.to_str() == before
