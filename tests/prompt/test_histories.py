"""Histories in other APIs' shapes give the prompt of the same history in the Chat shape."""

import copy
from collections.abc import Iterable

import numpy as np
import pytest
from pydantic import BaseModel, TypeAdapter
from typing_extensions import TypedDict

from masking import Choice, MaskingError, ToolCall, ToolMask, Turn
from tests import support
from tests.agent.support import results, scripted
from tests.prompt.templates import says

pytestmark = pytest.mark.filterwarnings("error")

TOOLS = [{"name": "sky"}, {"name": "tide"}]
OSLO, CORK = {"city": "Oslo"}, {"city": "Cork"}
ASK = says("user", "Look.")


def prompt(messages):
    tokenizer = support.tokenizer("bytes")
    mask = ToolMask(tokenizer, TOOLS, template="hermes")  # This template shows past reasoning.
    return tokenizer.decode(mask.prompt(messages, "auto")["input_ids"][0])


def calling(*ids, **fields):
    named = zip(ids, ("sky", "tide"), (OSLO, CORK), strict=False)
    calls = [{"id": i, "function": {"name": n, "arguments": a}} for i, n, a in named]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(call_id, content, **fields):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **fields}


CHAT = [
    ASK,
    calling("a", "b", content="On it.", reasoning_content="Two things."),
    result("a", "grey"),
    result("b", "Error: no gauge"),
    says("user", "Thanks."),
]
SAME = {
    "anthropic": [
        ASK,
        says(
            "assistant",
            [
                {"type": "thinking", "thinking": "Two things.", "signature": "x"},
                {"type": "redacted_thinking", "data": "x"},
                {"type": "text", "text": "On it."},
                {"type": "tool_use", "id": "a", "name": "sky", "input": OSLO},
                {"type": "tool_use", "id": "b", "name": "tide", "input": CORK},
            ],
        ),
        says(
            "user",
            [
                {
                    "type": "tool_result",
                    "tool_use_id": "b",
                    "content": "no gauge",
                    "is_error": True,
                },
                {
                    "type": "tool_result",
                    "tool_use_id": "a",
                    "content": [{"type": "text", "text": "grey"}],
                },
                {"type": "text", "text": "Thanks."},
            ],
        ),
    ],
    "responses": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Look."}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Two things."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "id": "f1", "call_id": "a", "name": "sky", "arguments": OSLO},
        {"type": "function_call", "id": "f2", "call_id": "b", "name": "tide", "arguments": CORK},
        {"type": "function_call_output", "call_id": "b", "output": "Error: no gauge"},
        {"type": "function_call_output", "call_id": "a", "output": "grey"},
        says("user", "Thanks."),
    ],
    "gemini": [
        {"role": "user", "parts": [{"text": "Look.", "inline_data": None}]},
        {
            "role": "model",
            "parts": [
                {"text": "Two things.", "thought": True},
                {"text": "On it."},
                {"functionCall": {"name": "sky", "args": OSLO}},
                {"function_call": {"id": None, "name": "tide", "args": CORK}},
            ],
        },
        {
            "role": "user",
            "parts": [
                {"functionResponse": {"name": "tide", "response": "Error: no gauge"}},
                {"function_response": {"name": "sky", "response": "grey"}},
            ],
        },
        {"role": "user", "parts": ["Thanks."]},
    ],
    "bedrock": [
        says("user", [{"text": "Look."}, {"cachePoint": {"type": "default"}}]),
        says(
            "assistant",
            [
                {"reasoningContent": {"reasoningText": {"text": "Two things."}}},
                {"text": "On it."},
                {"toolUse": {"toolUseId": "a", "name": "sky", "input": OSLO}},
                {"toolUse": {"toolUseId": "b", "name": "tide", "input": CORK}},
            ],
        ),
        says(
            "user",
            [
                {"toolResult": {"toolUseId": "a", "content": [{"text": "grey"}]}},
                {
                    "toolResult": {
                        "toolUseId": "b",
                        "content": [{"text": "no gauge"}],
                        "status": "error",
                    }
                },
                {"text": "Thanks."},
            ],
        ),
    ],
    "langchain": [
        {"type": "human", "content": "Look.", "additional_kwargs": {}},
        {
            "type": "ai",
            "content": [
                {"type": "reasoning", "reasoning": "Two things."},
                "On it.",
                {"type": "tool_use", "id": "a", "name": "sky", "input": OSLO},
            ],
            "tool_calls": [
                {"name": "sky", "args": OSLO, "id": "a", "type": "tool_call"},
                {"name": "tide", "args": CORK, "id": "b", "type": "tool_call"},
            ],
            "invalid_tool_calls": [],
        },
        {"type": "tool", "content": "grey", "tool_call_id": "a", "status": "success"},
        {"type": "tool", "content": "no gauge", "tool_call_id": "b", "status": "error"},
        {"type": "human", "content": "Thanks."},
    ],
    "mcp results": [
        *CHAT[:2],
        result("b", {"content": [{"type": "text", "text": "no gauge"}], "isError": True}),
        result("a", {"content": [], "structuredContent": "grey"}),
        CHAT[-1],
    ],
}


@pytest.mark.parametrize("shape", SAME)
def test_another_apis_history_gives_the_same_prompt_and_conversation(shape):
    given = copy.deepcopy(SAME[shape])
    assert prompt(given) == prompt(CHAT)
    ours, theirs = (scripted("Hi", messages=history, ask=None) for history in (CHAT, given))
    assert theirs.ids == ours.ids and results(theirs) == ["grey", "Error: no gauge"]
    assert given == SAME[shape]


@pytest.mark.parametrize(
    ("given", "same"),
    [
        (
            [
                {"role": "assistant", "function_call": {"name": "sky", "arguments": OSLO}},
                {"role": "function", "name": "sky", "content": "grey"},
            ],
            [calling("a"), result("a", "grey")],
        ),
        ([{"role": "assistant", "content": None, "refusal": "No."}], [says("assistant", "No.")]),
        ([says("assistant", [{"type": "refusal", "refusal": "No."}])], [says("assistant", "No.")]),
        (
            [{"role": "assistant", "tool_calls": [{"name": "sky", "arguments": "null"}]}],
            [{"role": "assistant", "tool_calls": [{"name": "sky"}]}],
        ),
        (
            [calling("a", "b"), result("b", "low")],
            [calling("a", "b"), result("a", "Error: This call has no result."), result("b", "low")],
        ),
        (
            [
                *({**calling(), "tool_calls": [call]} for call in calling("a", "b")["tool_calls"]),
                *(result("b", "low"), result("a", "grey")),
            ],
            [calling("a", "b"), result("a", "grey"), result("b", "low")],
        ),
        (
            [calling("a", "b"), {**says("tool", "low"), "call_id": "b", "isError": True}],
            [calling("a", "b"), result("b", "Error: low")],
        ),
        (
            [{"type": "ai", "additional_kwargs": {"tool_calls": calling("a")["tool_calls"]}}],
            [calling("a")],
        ),
        (
            [{"type": "AIMessageChunk", "additional_kwargs": {"refusal": "No."}}],
            [says("assistant", "No.")],
        ),
        ([{**says("assistant", "It is"), "prefix": True}], [says("assistant", "It is")]),
        (
            [says("assistant", ["No.", {"reasoningContent": {"redactedContent": "x"}}])],
            [says("assistant", "No.")],
        ),
    ],
    ids=[
        *("function_call", "refusal", "refusal part", "null arguments", "a gap in the results"),
        *("a message for each call", "other keys for a result", "LangChain's other calls"),
        *("LangChain's refusal", "a prefix that is past", "redacted reasoning"),
    ],
)
def test_nothing_in_a_turn_is_lost(given, same):
    assert prompt([ASK, *given, ASK]) == prompt([ASK, *same, ASK])


def test_a_turn_in_openais_shape_has_its_arguments_as_text_and_reads_back_the_same():
    turn = Turn("", "Hm.", [ToolCall("a", "sky", "sky", {"city": "Åre"})], [], [], "tool_calls")
    function = {"name": "sky", "arguments": '{"city": "Åre"}'}
    assert turn.to_openai() == {
        "role": "assistant",
        "content": None,
        "reasoning_content": "Hm.",
        "tool_calls": [{"id": "a", "type": "function", "function": function}],
    }
    assert prompt([ASK, turn.to_openai()]) == prompt([ASK, turn.to_message()])


def test_the_answer_to_a_rejected_call_keeps_its_place():
    history = [ASK, calling("a", "b"), result("b", "two"), result("x", "one"), result("a", "zero")]
    assert results(scripted("Hi", messages=history, ask=None)) == ["zero", "one", "two"]
    assert sorted(["two", "one", "zero"], key=prompt(history).rindex) == ["zero", "one", "two"]


class Lazy(TypedDict):
    role: str
    content: str | Iterable[dict]


class LazyModel(BaseModel):
    role: str
    content: Iterable[dict]


def test_parts_that_pydantic_made_an_iterator_of_are_read_at_every_step():
    parts = [{"type": "text", "text": "grey"}]
    history = [ASK, calling("a"), TypeAdapter(Lazy).validate_python(says("tool", parts))]
    assert prompt(history) == prompt(history) == prompt([*history[:2], says("tool", "grey")])
    once = [LazyModel(role="user", content=parts)]
    assert "grey" in prompt(once)
    with pytest.raises(MaskingError, match="used up as its 'content'"):
        prompt(once)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "text": "Hi"}], "has 'text' and no 'content'"),
        ([{**ASK, "images": ["QUJD"]}], "has 'images', but only text"),
        ([{"role": "user", "parts": [{"inline_data": {"data": "x"}}]}], "type 'inline_data'"),
        ([{"role": "assistant", "content": "It is", "prefix": True}], "can't be continued"),
        ([{"type": "web_search_call", "id": "w"}], "the type 'web_search_call'"),
        ([{**calling("a"), "role": "user"}], "under the role 'user'"),
        ([{"role": "assistant", "tool_calls": [{"name": "sky", "params": OSLO}]}], "'params'"),
        ([calling("a"), ASK, calling("b"), result("a", "late")], "'a' comes after a later turn"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_name(messages, cause):
    with pytest.raises(MaskingError, match=cause):
        prompt([ASK, *messages])


@pytest.mark.parametrize(
    "extra", [{"created": 5}, {"vector": np.ones(2)}, {"content": "", "audio": {"id": "a"}}]
)
def test_a_key_that_holds_no_text_gets_only_a_warning(extra):
    with pytest.warns(UserWarning, match=repr([*extra][-1])):
        given = prompt([ASK, {"role": "assistant", **extra}, ASK])
    assert given == prompt([ASK, says("assistant", ""), ASK])


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"type": "image", "source": "camera 3", "seen": "a cat"}, '"seen": "a cat"'),
        ({"type": "video", "id": "7", "url": "https://a.example"}, '"id": "7"'),
        ([{"type": "text", "text": "grey", "id": "lc_1"}], "\ngrey\n"),
        ({"type": "video", "data": {"views": 5}}, '"views": 5'),
        ({"type": "image", "url": "https://a.example"}, "[image: https://a.example]"),
        ({"type": "image", "url": "data:image/png;base64,QUJD"}, "[image]"),
        ({"jsonrpc": "2.0", "error": {"code": 1}}, 'Error: {"error"'),
        ({"jsonrpc": "2.0", "result": {"content": [], "isError": True}}, 'Error: {"jsonrpc"'),
        ({"toolUseId": "a", "content": [], "status": "error"}, 'Error: {"content"'),
    ],
)
def test_a_result_keeps_its_data_and_its_failure(value, shown):
    assert shown in prompt([ASK, calling("a"), result("a", value)])


def test_an_unknown_key_beside_the_content_gets_a_warning():
    with pytest.warns(UserWarning, match="'attachments'"):
        assert prompt([{**ASK, "attachments": ["a.pdf"]}]) == prompt([ASK])


@pytest.mark.parametrize("way", ["generate", "batch", "stream"])
def test_a_new_call_never_gets_an_id_that_its_history_has(way):
    tokenizer = support.tokenizer("bytes")
    mask, model = ToolMask(tokenizer, TOOLS), support.tiny_model(tokenizer)
    choice = Choice.specified("sky", max_calls=1)

    def new_ids(past):
        history = [ASK, calling(past), result(past, "grey")]
        if way == "stream":
            *events, turn = mask.stream(model, history, choice)
            return {getattr(event, "call", event).id for event in events} | {turn.calls[0].id}
        if way == "batch":
            turns = mask.generate(model, [[ASK], history], choice, **twice)[2:]
            return {turn.calls[0].id for turn in turns}
        return {mask.generate(model, history, choice).calls[0].id}

    twice = {"num_return_sequences": 2, "do_sample": True, "top_k": 1}
    (taken,) = new_ids("any")
    (second,) = new_ids(taken)
    assert second == f"{taken}_2"
