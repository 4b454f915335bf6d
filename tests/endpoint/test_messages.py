"""What only the Messages API has."""

import pytest

from tests.endpoint.speakers import Messages, events_of, in_turn
from tests.endpoint.support import FEW, OPEN, RUN, serving, user
from tests.support import TOOLS, call, tool

SEARCH = tool("ToolSearch", {"query": {"type": "string"}})


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def client(request, api):
    return Messages(api, request.param).say("Go.")


def text(words, **more):
    return {"type": "text", "text": words, **more}


def hosted_search(kind):
    return {"type": f"tool_search_tool_{kind}_20251119", "name": f"tool_search_tool_{kind}"}


def test_the_billing_line_and_cache_marks_change_no_prompt(client, api):
    billing = "x-anthropic-billing-header: cc_version=2.1.{}; cc_entrypoint=cli;"
    marked = text("Be brief.", cache_control={"type": "ephemeral"})
    prompts = set()
    for system in "Be brief.", [text(billing.format(1)), marked], f"{billing.format(2)}\nBe brief.":
        client.create(system=system, messages=client.history, max_tokens=9)
        prompts.add(api.prompt)
    assert len(prompts) == 1 and "Be brief." in api.prompt


def test_a_failed_result_and_an_image_are_put_into_words(client, api):
    in_turn(api, OPEN, "Sorry.")
    client.ask(FEW)
    image = {"type": "image", "source": {"type": "base64", "data": "QUJD"}}
    client.answer([text("Not found"), image], is_error=True)
    client.ask(FEW)
    assert "Error: Not found\n[image left out" in api.prompt and "QUJD" not in api.prompt


def test_a_reference_loads_a_tool_that_joins_the_list_only_then(client, api):
    in_turn(api, call("ToolSearch", {"query": "run"}), RUN)
    tools = [SEARCH, Messages.tool(TOOLS[0], defer_loading=True)]
    first, before = client.ask(tools), api.passes[-1]
    client.answer([{"type": "tool_reference", "tool_name": name} for name in ("shell_run", "gone")])
    second = client.ask([Messages.tool(TOOLS[3], defer_loading=True), *tools])
    assert second.calls == [("shell_run", {"command": "ls"})] and "browser_open" not in api.prompt
    assert api.prompt.startswith(before) and second.cached >= first.prompt + first.written - 2


def test_references_can_not_stand_for_a_huge_prompt(api):
    long = Messages.tool(TOOLS[3], defer_loading=True, description="Z" * 2**16)
    tools = [Messages.tool(SEARCH), long]
    found = {
        "type": "tool_result",
        "content": [{"type": "tool_reference", "tool_name": "shell_run"}],
    }
    reply = Messages(api).post(tools=tools, messages=[user([found] * 200)])
    assert reply.status_code == 400 and "Load fewer" in reply.text


def test_a_deferred_tool_is_masked_until_then(client, api):
    api.says = RUN
    tools = [SEARCH, Messages.tool(TOOLS[3], defer_loading=True)]
    assert "shell_run" not in [name for name, _ in client.ask(tools, limit=60).calls]


@pytest.mark.parametrize(
    ("changes", "is_rewrite"),
    [
        ({"all": False}, True),
        ({"command": "ls  \n"}, True),
        ({"command": "ls"}, True),
        ({"all": True}, False),
        ({"command": "rm"}, False),
    ],
)
def test_a_call_that_claude_code_rewrites_keeps_its_cache_and_an_edit_is_shown(
    api, changes, is_rewrite
):
    properties = {"command": {"type": "string"}, "all": {"type": "boolean", "default": False}}
    tools, made = [tool("Bash", properties, ["command"])], call("Bash", {"command": "cd /a && ls"})
    in_turn(api, made, "Done.")
    client = Messages(api).say(f"Go to /a {changes}.")
    first = client.ask(tools)
    client.history[-1]["content"][0]["input"] |= changes
    client.answer()
    assert (client.ask(tools).cached >= first.prompt + first.written - 2) == is_rewrite
    assert (made in api.prompt) == is_rewrite


def test_a_thread_keeps_the_system_text_the_tools_and_the_history_for_its_tenant(client, api):
    in_turn(api, OPEN, "Done.")
    fields = {"system": "Be brief.", "tools": [Messages.tool(FEW[0])], "messages": client.history}
    first = client.create(**fields, max_tokens=99, extra_body={"thread": {"type": "create"}})
    before = api.passes[-1]
    result = user([{"type": "tool_result", "tool_use_id": first.content[0].id, "content": "ok"}])
    thread = {"thread": {"type": "continue", "previous_message_id": first.id}}
    second = client.create(messages=[result], max_tokens=99, extra_body=thread)
    assert second.content[0].text == "Done." and api.prompt.startswith(before)
    body, other = client.least | thread, {"authorization": "Bearer other"}
    reply = api.http.post(api.root + client.path, json=body, headers=other)
    assert reply.status_code == 404
    assert reply.json()["error"]["details"] == {"error_code": "thread_not_found"}


def test_the_stop_sequence_is_reported(client, api):
    api.says = "One, two. Three."
    fields = {"messages": client.history, "max_tokens": 50}
    message = client.create(**fields, stop_sequences=["Three", "two", "zebra"])
    assert (message.content[0].text, message.stop_reason) == ("One, ", "stop_sequence")
    assert message.stop_sequence == "two"
    both = client.create(**fields, stop_sequences=["zebra"], extra_body={"stop": "two"})
    assert both.stop_sequence == "two"
    assert client.create(**fields, stop_sequences=["zebra"]).stop_reason == "end_turn"


def test_effort_alone_turns_no_thinking_on(client, api):
    api.says = "<think>\nHmm.\n</think>\n\nHello."
    fields = {"messages": client.history, "max_tokens": 50, "output_config": {"effort": "high"}}
    assert [block.type for block in client.create(**fields).content] == ["text"]
    message = client.create(**fields, thinking={"type": "adaptive"})
    assert [block.type for block in message.content] == ["thinking", "text"]


def test_the_events_come_in_order(api):
    api.says = f"A\n{OPEN}"
    reply = Messages(api).post(stream=True, tools=[Messages.tool(FEW[0])])
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    order = ["message_start", *block, *block, "message_delta", "message_stop"]
    assert [
        event["type"] for event in events_of(reply, "messages") if event["type"] != "ping"
    ] == order


def test_tokens_are_counted_without_the_model_and_past_the_window():
    with serving(window=1500) as api, Messages(api).client() as client:
        fields = {"model": "any", "system": "Be brief.", "tools": [Messages.tool(FEW[0])]}
        short, long = (
            client.messages.count_tokens(**fields, messages=[user("Z" * size)]).input_tokens
            for size in (1, 2001)
        )
        assert long == short + 2000 and not api.passes
        api.says = "Z" * 1500
        message = client.messages.create(
            **fields, messages=[user("Z" * (1490 - short))], max_tokens=99
        )
        assert message.usage.input_tokens == 1489
        assert message.stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"tools": [{"type": "web_search_20250305", "name": "web"}]}, "web_search_20250305"),
        ({"tools": [{"name": "a"}]}, "input_schema"),
        ({"tools": [hosted_search("bm25"), hosted_search("regex")]}, "only one"),
        ({"messages": [user("Hi") | {"tool_calls": [{}]}]}, "messages[0].tool_calls"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice: "),
        ({"messages": [user("Hi"), {"role": "assistant", "content": "{"}]}, "continued"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [user([{"type": "document"}])]}, "document"),
        ({"system": [{"type": "image"}]}, "system: "),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"container": "a"}, "container"),
    ],
)
def test_what_can_not_be_honoured_is_named(api, fields, words):
    reply = Messages(api).post(**fields)
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    error = reply.json()["error"]
    assert error["type"] == "invalid_request_error" and words in error["message"]
