import copy
from types import MappingProxyType

import pytest
from mcp import types

from masking.errors import MaskingError
from masking.schema.limits import serialised
from masking.tools.catalog import Tool
from masking.tools.definitions import as_tools

SCHEMA = {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]}
OPEN = Tool("open", "open", "Opens.", serialised(SCHEMA))
NAMED = {"name": "open", "description": "Opens."}
MCP = {**NAMED, "inputSchema": SCHEMA, "outputSchema": {"type": "object", "properties": {}}}
SDK = types.Tool.model_validate(MCP)
DEFINITIONS = {
    "OpenAI Chat": {"type": "function", "function": {**NAMED, "parameters": SCHEMA}},
    "OpenAI Responses": {"type": "function", **NAMED, "parameters": SCHEMA, "strict": True},
    "Anthropic": {**NAMED, "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}},
    "MCP": MCP,
    "MCP SDK": SDK,
    "a read-only mapping": MappingProxyType({**NAMED, "parameters": MappingProxyType(SCHEMA)}),
    "a Tool": OPEN,
}
HOLDERS = {
    "tools/list": {"tools": [MCP], "nextCursor": None},
    "JSON-RPC": {"jsonrpc": "2.0", "id": 1, "result": {"tools": [MCP]}},
    "SDK result": types.ListToolsResult(tools=[SDK]),
    "pages": [{"tools": []}, types.ListToolsResult(tools=[]), {"tools": [MCP]}],
    "a request": {"model": "m", "messages": [], "tools": [MCP]},
    "a tuple": (MCP,),
    "dict values": {"open": MCP}.values(),
}


@pytest.mark.parametrize("definition", DEFINITIONS.values(), ids=DEFINITIONS)
def test_every_shape_gives_the_same_tool(definition):
    assert as_tools([definition]) == as_tools(definition) == [OPEN]


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_tools_are_taken_out_of_what_holds_them(holder):
    assert as_tools(holder) == [OPEN]


@pytest.mark.parametrize("rest", [{}, {"parameters": None, "description": None}])
def test_a_bare_name_is_a_tool_without_arguments(rest):
    empty = {"type": "object", "properties": {}}
    assert as_tools([{"name": "ping", **rest}]) == [Tool("ping", "ping", "", serialised(empty))]


def test_later_edits_do_not_reach_a_tool():
    definition = copy.deepcopy(MCP)
    tools = as_tools([definition])
    again = as_tools(tools)
    definition["inputSchema"]["required"].clear()
    assert tools == [OPEN]
    tools[0].parameters["required"].clear()
    assert again[0].parameters == SCHEMA
    assert as_tools(tools)[0].parameters["required"] == []


@pytest.mark.parametrize(
    "name", ["天气", "météo.get", "API-get-user", "fs/read", "a: b", "x[0]", "🙂"]
)
def test_unusual_names_are_taken(name):
    assert as_tools({"name": name})[0].name == name


@pytest.mark.parametrize("name", ['a"b', "a\\b", "a\n", "a\0", "<tool_call>", "\ud800", " a", "a "])
def test_a_name_that_cannot_be_written_as_it_is_is_refused(name):
    with pytest.raises(MaskingError, match=r"Tool 2 has .* in its name") as raised:
        as_tools([MCP, {"name": name}])
    assert str(raised.value).isprintable()


def cyclic():
    schema = {"type": "object"}
    schema["properties"] = {"self": schema}
    return schema


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ("tools.json", r"use load_tools\(path\)"),
        (None, "not a list of tools"),
        ([MCP, "open"], "Tool 2 is 'open'"),
        ([{"type": "web_search"}], "Tool 1 has no 'name'"),
        ([{"type": "bash_20250124", "name": "bash"}], "is of type 'bash_20250124'"),
        ([{"name": ""}], "empty name"),
        ([{"name": "x" * 300}], "300 characters"),
        ([{"name": "t", "description": 5}], "Tool 't' has 5 at /description"),
        ([{"name": "t", "inputSchema": "{}"}], "Tool 't' has '{}' at /inputSchema"),
        ([{"name": "t", "paramaters": SCHEMA}], "schema at /paramaters"),
        ([{"function": {"name": "t"}, "parameters": SCHEMA}], "schema at /parameters"),
        ([{"name": "t", "parameters": {"enum": {1}}}], "isn't JSON: it holds {1}"),
        ([{"name": "t", "parameters": cyclic()}], "holds itself"),
        ({"jsonrpc": "2.0", "error": {"message": "Denied"}}, "JSON-RPC error.*Denied"),
    ],
)
def test_a_bad_definition_is_refused(tools, cause):
    with pytest.raises(MaskingError, match=cause):
        as_tools(tools)
