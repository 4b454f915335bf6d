"""What other servers have got wrong with real clients. Each test names the report."""

import json

import pytest

from tests.endpoint.support import (
    FEW,
    OPEN,
    SCROLL,
    Brake,
    answered,
    called,
    data_of,
    deltas,
    error_of,
    user,
    wait_for,
)
from tests.support import ASK, call

NAMED = {"type": "function", "function": {"name": "browser_open"}}


@pytest.fixture
def two_calls(api):
    api.says = f"{OPEN}\n{SCROLL}"
    return [call for delta in deltas(api.chunks(tools=FEW)) for call in delta.get("tool_calls", ())]


def test_every_call_delta_has_an_index(api, two_calls):
    """ollama/ollama#7881"""
    assert [type(call["index"]) for call in two_calls] == [int, int]
    with api.client.chat.completions.stream(model="any", messages=ASK, tools=FEW) as stream:
        assert len(called(stream.get_final_completion())) == 2


def test_parallel_calls_are_numbered_within_their_choice(api):
    """ai-dynamo/dynamo#4723"""
    api.says = f"{OPEN}\n{SCROLL}\n{OPEN}"
    numbers = [
        (choice["index"], call["index"])
        for chunk in api.chunks(tools=FEW, n=2)
        for choice in chunk["choices"]
        for call in choice["delta"].get("tool_calls", ())
    ]
    assert sorted(numbers, key=lambda pair: pair[0]) == [
        (0, 0),
        (0, 1),
        (0, 2),
        (1, 0),
        (1, 1),
        (1, 2),
    ]


def test_a_calls_id_type_and_name_come_once(two_calls):
    """mcowger/plexus#722"""
    assert [call["function"]["name"] for call in two_calls] == ["browser_open", "browser_scroll"]
    assert all(call["id"] and call["type"] == "function" for call in two_calls)


def test_a_stream_of_nothing_but_calls_opens_with_the_role(api):
    """maximhq/bifrost#6523"""
    api.says = OPEN
    first, second, *others = deltas(api.chunks(tools=FEW, n=2))
    assert first == second == {"role": "assistant"}
    assert not any("role" in delta for delta in others)


def test_no_two_responses_share_a_call_id(api):
    """open-webui/open-webui#28304"""
    api.says = f"{OPEN}\n{OPEN}"
    completions = [api.chat(tools=FEW, n=2), api.chat(tools=FEW), api.streamed(tools=FEW)]
    ids = [c.id for one in completions for choice in one.choices for c in choice.message.tool_calls]
    assert len(set(ids)) == len(ids) == 8
    assert len({completion.id for completion in completions}) == 3


def test_arguments_are_a_string_of_json(api, two_calls):
    """ggml-org/llama.cpp#20198"""
    whole = api.post(tools=FEW).json()["choices"][0]["message"]["tool_calls"]
    texts = ['{"url": "https://example.com"}', '{"direction": "down"}']
    assert [call["function"]["arguments"] for call in whole + two_calls] == texts * 2


@pytest.mark.parametrize("choice", ["auto", "required", NAMED])
@pytest.mark.parametrize(("limit", "reason"), [(100, "tool_calls"), (8, "length")])
def test_the_finish_reason_is_the_same_whole_and_streamed(api, choice, limit, reason):
    """vllm-project/vllm#25054"""
    api.says, fields = OPEN, {"tools": FEW, "tool_choice": choice, "max_tokens": limit}
    reasons = [ask(**fields).choices[0].finish_reason for ask in (api.chat, api.streamed)]
    assert reasons == [reason, reason]


def test_each_choice_has_one_finish_reason_and_has_it_last(api):
    """waybarrios/vllm-mlx#628"""
    choices = [choice for chunk in api.chunks(n=2) for choice in chunk["choices"]]
    for index in (0, 1):
        *earlier, last = [choice["finish_reason"] for choice in choices if choice["index"] == index]
        assert (set(earlier), last) == ({None}, "stop")


def test_usage_has_a_last_chunk_of_its_own_only_if_asked_for(api):
    """ggml-org/llama.cpp#15444"""
    assert all(chunk["choices"] and "usage" not in chunk for chunk in api.chunks())
    *earlier, last = api.chunks(stream_options={"include_usage": True})
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in earlier)
    assert (last["choices"], last["usage"]) == ([], api.post().json()["usage"])


@pytest.mark.parametrize(
    "limit",
    [
        {"max_tokens": 3},
        {"max_completion_tokens": 3},
        {"max_tokens": 1, "max_completion_tokens": 3},
    ],
)
def test_both_names_of_the_limit_count(api, limit):
    """ikawrakow/ik_llama.cpp#2321"""
    completion = api.chat(**limit)
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (
        3,
        "length",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_generation(api, log, stream):
    """unslothai/unsloth#10096"""
    api.says = "ZYX" * 1000
    with Brake("ZYXZ") as api.before_pass:
        connection = api.send(stream=stream)
        assert api.before_pass.reached.wait(60)
        connection.close()
        wait_for(lambda: any("error=hung_up" in line for line in log()))
        before = len(api.passes)
    api.says = "The quick brown fox jumps over the lazy dog."
    assert api.chat().choices[0].message.content == api.says
    assert sum("ZYX" in text for text in api.passes[before:]) == 1  # The pass that was held up.


def test_null_is_absent_and_no_tools_are_plain_chat(api):
    """vllm-project/vllm#19679"""
    nulls = dict.fromkeys(("tool_choice", "stop", "n", "stream", "audio", "response_format"))
    for fields in (nulls, {"tool_choice": "auto"}, {"tool_choice": "none"}):
        assert api.post(tools=[], **fields).json()["choices"][0]["message"]["content"] == "Hello."
    for choice in ("required", NAMED):
        assert error_of(api.post(tools=[], tool_choice=choice))["param"] == "tool_choice"


@pytest.mark.filterwarnings("ignore:A message has the key")
def test_unknown_fields_are_ignored_and_named_in_the_log(api, log):
    """vllm-project/vllm#10463"""
    messages = [{**ASK[0], "colour": "red"}, {"role": "assistant", "mood": 1}, user("Well?")]
    fields = {"novelty": 1, "user": "u", "store": False, "stream_options": {"x": 1}}
    assert api.post(messages=messages, **fields).is_success
    ignored = " ignored=messages[].colour,messages[].mood,novelty,stream_options.x "
    wait_for(lambda: any(ignored in line for line in log()))


def test_a_result_reads_the_same_as_a_string_and_as_parts(api):
    """vllm-project/vllm#25001"""
    api.says, prompts = OPEN, set()
    first = api.chat(tools=FEW)
    for result in ("It is open.", [{"type": "text", "text": "It is open."}]):
        api.chat(answered(ASK, first, result), tools=FEW)
        prompts.add(api.prompt)
    assert len(prompts) == 1 and "\nIt is open.\n" in api.prompt


def test_a_stream_fails_with_a_status_or_else_with_an_event(api):
    """ggml-org/llama.cpp#14566"""
    too_long = api.post(stream=True, messages=[user("z " * 17000)])
    assert error_of(too_long)["code"] == "context_length_exceeded"

    api.before_pass = lambda text: 1 / ("Hel" not in text)
    reply = api.post(stream=True)
    first, *_, last = map(json.loads, data_of(reply))
    assert (reply.status_code, first["object"]) == (200, "chat.completion.chunk")
    assert last["error"]["type"] == "server_error"


@pytest.mark.parametrize("arguments", ["null", "", '{"url": "https://exa', "[1]", [1], "[" * 5000])
def test_a_broken_past_call_is_shown_without_arguments(api, arguments):
    """vllm-project/vllm#43851"""
    function = {"name": "browser_open", "arguments": arguments}
    turn = {
        "role": "assistant",
        "tool_calls": [{"id": "a", "type": "function", "function": function}],
    }
    api.chat([*ASK, turn, {"role": "tool", "tool_call_id": "a", "content": "Failed"}], tools=FEW)
    assert call("browser_open", {}) in api.prompt


def test_stop_acts_on_the_replys_text_alone(api):
    """vllm-project/vllm#14170"""
    fields = {"tools": FEW, "stop": "example", "reasoning_effort": "high"}
    for ask in (api.chat, api.streamed):
        api.says = f"<think>\nAn example.\n</think>\n\n{OPEN}"
        assert called(ask(**fields)) == [("browser_open", {"url": "https://example.com"})]
        api.says = "<think>\nAn example.\n</think>\n\nAn exam, for example, is hard."
        [choice] = ask(**fields).choices
        assert (choice.message.content, choice.finish_reason) == ("An exam, for ", "stop")
        assert choice.message.reasoning_content == "An example."
