"""/v1/completions, for clients that render their own prompts."""

import pytest
import torch
from openai.types import Completion

from masking import Local, ToolMask
from tests.decoding.models import TOKENIZER, build, probabilities
from tests.endpoint.support import FEW, OPEN, RUN, error_of, serving
from tests.support import ASK, TOOLS

HEADER = "<|im_start|>assistant\n"
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of the route.
MODEL = build(num_hidden_layers=1)


@pytest.fixture(scope="module")
def unscripted():
    with serving(Local(MODEL), window=400) as endpoint:
        yield endpoint


def complete(api, prompt, extra=None, **fields):
    """A completion, which must be the same when it is streamed."""
    fields |= {"model": "any", "prompt": prompt, "extra_body": extra}
    reply = api.client.completions.with_raw_response.create(**fields)
    chunks = [*api.client.completions.create(**fields, stream=True)]
    for choice in reply.parse().choices:
        own = [one for chunk in chunks for one in chunk.choices if one.index == choice.index]
        assert "".join(one.text for one in own) == choice.text
        assert own[-1].finish_reason == choice.finish_reason
    return reply.parse() if fields.get("echo") else Completion.model_validate_json(reply.text)


def test_without_tools_it_writes_what_transformers_writes(unscripted):
    prompts = ["The quick brown", "<|im_start|>user\nls", "0123"]
    ids = [TOKENIZER.encode(prompt) for prompt in prompts]
    outputs = [MODEL.generate(torch.tensor([one]), max_new_tokens=12)[0].tolist() for one in ids]
    written = [output[len(one) :] for output, one in zip(outputs, ids, strict=True)]
    texts = [TOKENIZER.decode(one).removesuffix(TOKENIZER.eos_token) for one in written]
    for given in prompts, ids:
        completion = complete(unscripted, given, max_tokens=12)
        assert [choice.text for choice in completion.choices] == texts
        assert completion.usage.prompt_tokens == sum(map(len, ids))
        assert completion.usage.completion_tokens == sum(map(len, written))


def test_markup_and_broken_calls_pass_and_a_stop_string_ends_it(api):
    api.says = '<think> <tool_call>\n{"name": 7<|im_start|> é. More'
    (choice,) = complete(api, HEADER, max_tokens=99, stop=" More", logprobs=1).choices
    assert (choice.text, choice.finish_reason) == (api.says.removesuffix(" More"), "stop")
    assert choice.logprobs.tokens[0] == "<think>" and choice.logprobs.tokens[-1] == "."


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_the_logprobs_of_the_prompt(unscripted, max_tokens):
    text = "The quick brown fox<|im_end|> JUMPS " * 9
    ids = TOKENIZER.encode(text)
    completion = complete(unscripted, text, echo=True, logprobs=2, max_tokens=max_tokens)
    logprobs = completion.choices[0].logprobs
    expected = probabilities(MODEL, ids[:1], ids[1:]).log()[range(len(ids) - 1), ids[1:]]
    assert logprobs.token_logprobs[0] is None and "".join(logprobs.tokens[: len(ids)]) == text
    assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(expected.tolist(), abs=1e-3)
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(ids), max_tokens)


def test_with_tools_the_turn_is_masked_and_comes_as_it_was_written(api):
    prompt = ToolMask(TOKENIZER, FEW).prompt(ASK, "auto")["input_ids"][0].tolist()
    api.says = OPEN
    extra = {"tools": FEW, "tool_choice": "required"}
    assert complete(api, prompt, extra, max_tokens=99).choices[0].text == OPEN
    api.says = RUN
    extra = {"tools": TOOLS, "masking": {"allow": "browser_close", "max_masked_mass": 0.5}}
    (choice,) = complete(api, prompt, extra, max_tokens=99).choices
    assert choice.finish_reason == "content_filter" and "<tool_call>" not in choice.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": [10**9]}, "prompt"),
        ({"prompt": [["a"]]}, "prompt"),
        ({"prompt": ["a"] * 65}, "prompt"),
        ({"prompt": "Z" * 400}, "prompt"),
        ({"prompt": "No header", "tools": FEW}, "prompt"),
        ({"suffix": "b"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_bad_field_is_named(unscripted, fields, param):
    reply = unscripted.http.post(f"{unscripted.url}/completions", json={"prompt": "a"} | fields)
    assert error_of(reply)["param"] == param


def test_thinking_is_refused_where_nothing_is_masked(api):
    reply = api.http.post(f"{api.url}/completions", json={"prompt": "A", "masking": {"think": 9}})
    assert reply.status_code == 400 and reply.json()["error"]["param"] == "masking.think"
