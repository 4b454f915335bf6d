"""What only the Responses API has."""

import json
import tracemalloc

import openai
import pytest

from masking.endpoint import store
from tests.endpoint.speakers import Responses, in_turn
from tests.endpoint.support import FEW, OPEN, error_of, user
from tests.support import PATCH, PATCH_TOOL, TOOLS, call, custom

OPENS, SCROLLS, _, RUNS, KILLS = map(Responses.tool, TOOLS)
LATE = RUNS | {"defer_loading": True}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": RUNS["parameters"]}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All of {name}.", "tools": [*tools]}


def allowed(*tools):
    return {"type": "allowed_tools", "mode": "auto", "tools": [*tools]}


def result(item, **fields):
    return {"type": f"{item.type}_output", "call_id": item.call_id, "output": "ok", **fields}


def given(response):
    return [item.model_dump(exclude_none=True) for item in response.output]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def create(request, api):
    return Responses(api, request.param).create


def test_a_previous_response_brings_its_history_but_not_its_instructions(create, api):
    in_turn(api, OPEN, "Done.", "Bye.")
    first = create(input="Go.", instructions="Be brief.", tools=[OPENS])
    assert "Be brief." in api.prompt
    second = create(input=[result(first.output[0])], previous_response_id=first.id, tools=[OPENS])
    third = create(input="Thanks", previous_response_id=second.id, tools=[OPENS])
    assert third.output_text == "Bye." and "Be brief." not in api.prompt
    assert all(text in api.prompt for text in ("Go.", OPEN, "ok", "Done.", "Thanks"))
    assert third.usage.input_tokens_details.cached_tokens >= second.usage.total_tokens - 2


def test_a_response_is_kept_only_if_wanted_for_its_tenant_and_for_a_while(api, monkeypatch):
    def is_kept(response, key="none"):
        try:
            return Responses(api, key=key).create(input="More", previous_response_id=response.id)
        except openai.BadRequestError as error:
            assert error.code == "previous_response_not_found"

    create = Responses(api).create
    kept = create(input="Hi")
    assert is_kept(kept) and not is_kept(kept, "other")
    assert not is_kept(create(input="Hi", store=False))
    bounded = store.Store()
    for number in range(17):
        assert bounded.put("", str(number), "x" * (store.MAX_BYTES // 16))
    assert bounded.get("", "0") is None and bounded.get("", "16")


def test_a_call_carries_its_namespace_and_two_may_share_a_name(create, api):
    tools = [namespace("web", OPENS), namespace("files", OPENS), namespace("functions", RUNS)]
    in_turn(api, call("files__browser_open", {"url": "a"}), "Done.")
    first = create(input="Go.", tools=tools)
    assert [(item.namespace, item.name) for item in first.output] == [("files", "browser_open")]
    assert "All of web." in api.prompt and '"shell_run"' in api.prompt
    second = create(input=[user("Go."), *given(first), result(first.output[0])], tools=tools)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 2


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "function", "name": "shell_kill"}, "sys__shell_kill"),
        ({"type": "custom", "name": "code"}, "code"),
        ({"type": "allowed_tools", "mode": "required", "tools": [SCROLLS]}, "browser_scroll"),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [namespace("sys")]},
            "sys__shell_kill",
        ),
    ],
)
def test_every_form_of_a_choice(api, choice, name):
    tools = [OPENS, SCROLLS, namespace("sys", KILLS), custom("code", "[0-9]", "regex")]
    Responses(api).create(input="Go.", tools=tools, tool_choice=choice, max_output_tokens=30)
    assert f'<tool_call>\n{{"name": "{name}' in api.passes[-1].rpartition("assistant\n")[2]


def test_a_custom_tool_gets_raw_text_that_follows_its_grammar(create, api):
    in_turn(api, call("apply_patch", {"input": PATCH}), "Done.")
    first = create(input="Go.", tools=[PATCH_TOOL], max_output_tokens=400)
    assert [(item.type, item.input) for item in first.output] == [("custom_tool_call", PATCH)]
    second = create(
        input=[result(first.output[0])], previous_response_id=first.id, tools=[PATCH_TOOL]
    )
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 2


def test_a_grammar_is_an_order_and_no_substitution(api):
    api.says = call("code", {"input": "77x"})
    (item,) = Responses(api).create(input="Go.", tools=[custom("code", "77[12]", "regex")]).output
    assert item.input in ("771", "772")


def test_what_a_client_always_sends_is_left_out_and_logged_once(api, log):
    tools = [OPENS, {"type": "web_search"}, custom("broken", "start: nothing")]
    made = {"type": "function_call", "call_id": "a", "name": "view", "arguments": "{}"}
    image = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]
    items = [user("Go."), made, {"type": "function_call_output", "call_id": "a", "output": image}]
    for _ in range(2):
        assert Responses(api).create(input=items, tools=tools).output_text == "Hello."
    assert "image left out" in api.prompt and "broken" not in api.prompt
    notes = [line for line in log() if "without" in line]
    assert len(notes) == 3 and all(w in str(notes) for w in ("web_search", "tools[2]", "images"))
    reply = Responses(api).post(tools=tools, tool_choice={"type": "custom", "name": "broken"})
    assert "unknown name" in error_of(reply)["message"]


def test_a_search_of_the_clients_loads_tools_by_appending(create, api):
    in_turn(api, call("tool_search", {"command": "ls"}), call("sys__shell_kill", {"pid": 7}))
    first = create(input="Go.", tools=[OPENS, SEARCH])
    ((search,), before) = first.output, api.passes[-1]
    assert (search.execution, search.arguments) == ("client", {"command": "ls"})
    found = [namespace("sys", KILLS | {"defer_loading": True})]
    output = {"type": "tool_search_output", "call_id": search.call_id, "tools": found}
    second = create(input=[user("Go."), *given(first), output], tools=[OPENS, SEARCH])
    assert (second.output[0].namespace, second.output[0].arguments) == ("sys", '{"pid": 7}')
    assert api.prompt.startswith(before) and '"maximum": 99' in api.prompt.removeprefix(before)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 2


def test_additional_tools_are_listed_at_the_start_and_appended_later(api):
    def more(tool):
        return {"type": "additional_tools", "role": "developer", "tools": [tool]}

    in_turn(api, "Hello.", call("shell_run", {"command": "ls"}))
    create, items = Responses(api).create, [more(OPENS), user("Hi")]
    first, before = create(input=items), api.passes[-1]
    assert create(input="Hi", tools=[OPENS]).usage.input_tokens == first.usage.input_tokens
    second = create(input=[*items, *given(first), more(RUNS), user("Go.")])
    assert second.output[0].name == "shell_run" and api.prompt.startswith(before)


def test_a_history_that_loaded_tools_can_be_compacted_without_any(api):
    search = {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "run"}}
    found = {"type": "tool_search_output", "call_id": "a", "tools": [LATE]}
    reply = Responses(api).post(
        input=[user("Go."), {"role": "assistant", "content": None}, search, found, user("Sum up.")],
        tools=[],
    )
    assert reply.json().get("status") == "completed", reply.text


def test_a_namespace_that_comes_late_leaves_the_servers_search_as_it_was(api):
    create, tools = Responses(api).create, [{"type": "tool_search"}]
    first, before = create(input="Hi", tools=tools), api.passes[-1]
    more = {"type": "additional_tools", "role": "developer", "tools": [namespace("sys", LATE)]}
    create(input=[more, user("Go.")], tools=tools, previous_response_id=first.id)
    assert api.prompt.startswith(before) and "sys__shell_run" in api.prompt


def test_a_whole_namespace_can_be_deferred(api):
    tools = [{"type": "tool_search"}, namespace("sys", RUNS) | {"defer_loading": True}]
    Responses(api).create(input=[user("Hi") | {"type": None}], tools=tools)
    assert "All of sys." in api.prompt and "shell_run" not in api.prompt


def test_a_small_body_can_not_stand_for_a_huge_prompt(api):
    long = {"description": "Z" * 2**16}
    many = [{"type": "function", "name": f"f{n}", "defer_loading": True} for n in range(200)]
    found = {"type": "tool_search_output", "tools": [{"type": "function", "name": "shell_run"}]}
    for fields in (
        {"tools": [OPENS, namespace("a", *many) | long]},
        {"tools": [RUNS | long], "input": [user("Go."), *[found] * 200]},
    ):
        assert "Load fewer" in error_of(Responses(api).post(**fields))["message"]


def test_the_store_keeps_no_long_key_beside_its_limit():
    kept = store.Store()
    tracemalloc.start()
    try:
        assert all(kept.put(f"{number:060000}", "id", []) for number in range(50))
        assert tracemalloc.get_traced_memory()[0] < 2**20
    finally:
        tracemalloc.stop()
    assert kept.get(f"{7:060000}", "id") == [] and kept.get("7", "id") is None


def test_a_thought_is_a_summary_if_one_is_asked_for_and_logprobs_spell_the_text(create, api):
    api.says = "<think>\nHmm.\n</think>\n\nHello."
    fields = {"reasoning": {"effort": "low", "summary": "auto"}, "top_logprobs": 2}
    response = create(input="Hi", **fields)
    thought, message = response.output
    assert (
        thought.summary[0].text == "Hmm." and response.usage.output_tokens_details.reasoning_tokens
    )
    assert "".join(entry.token for entry in message.content[0].logprobs) == "Hello."


def test_each_delta_has_its_own_logprobs(api):
    events = api.client.responses.create(model="any", input="Hi", top_logprobs=1, stream=True)
    said = [event for event in events if event.type == "response.output_text.delta"]
    spelled = ["".join(entry.token for entry in event.logprobs) for event in said]
    assert spelled == [event.delta for event in said] and "".join(spelled) == "Hello."


def test_the_clients_own_helper_reads_a_stream(api):
    api.says = f"Sure.\n{OPEN}"
    with api.client.responses.stream(model="any", input="Go.", tools=[OPENS]) as stream:
        response = stream.get_final_response()
    assert response.output_text == "Sure."
    assert json.loads(response.output[1].arguments) == {"url": "https://example.com"}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [{"type": "file_search"}]}, "tools[0].type", "file_search"),
        ({"tools": [FEW[0]]}, "tools[0]", "Write"),
        ({"tools": [FEW[0] | {"name": "a"}]}, "tools[0]", "Write"),
        ({"tools": [OPENS | {"type": "custom"}]}, "tools[0]", "is a function"),
        ({"tools": [SEARCH | {"execution": "local"}]}, "tools[0].execution", "client"),
        ({"tool_choice": allowed(namespace("web"))}, "tool_choice", "'web'"),
        ({"tool_choice": allowed(*[{"type": "tool_search"}] * 1025)}, "tool_choice", "1,024"),
        ({"input": [{"role": "user", "text": "Hi"}]}, "input[0].content", "text"),
        ({"input": [user("Hi") | {"tool_calls": [{}]}]}, "input[0].tool_calls", "chat"),
        (
            {"input": [{"type": "function_call_output", "content": "a"}]},
            "input[0].output",
            "result",
        ),
        ({"tools": [OPENS, OPENS]}, "tools[1]", "already"),
        ({"tools": [{**namespace("a"), "tools": 3}]}, "tools[0].tools", "list"),
        ({"tools": [custom("a", "b", "ebnf")]}, "tools[0]", "lark"),
        (
            {"tools": [custom(f"a{n}", str(n), "regex") for n in range(65)]},
            "tools[64]",
            "64 grammars",
        ),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "item_reference"),
        ({"input": [{"role": "boss", "content": "Hi"}]}, "input[0]", "boss"),
        ({"input": []}, "input", "text"),
        ({"model": None}, "model", "required"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "text.format",
            "type",
        ),
        ({"background": True}, "background", "can't"),
        ({"truncation": "auto"}, "truncation", "can't"),
        ({"conversation": "conv_1"}, "conversation", "can't"),
        ({"max_tokens": 5}, "max_tokens", "max_output_tokens"),
    ],
)
def test_what_can_not_be_honoured_is_named(api, fields, param, words):
    error = error_of(Responses(api).post(**fields))
    assert error["param"] == param and words in error["message"]
