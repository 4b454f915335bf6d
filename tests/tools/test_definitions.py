import copy
import json
import warnings
from contextlib import suppress
from functools import reduce
from types import MappingProxyType, SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp import types

from masking import MaskingError, ToolMask, load_tools
from tests import support

SCHEMA = {"type": "object", "properties": {"url": {"type": "string"}}, "required": ["url"]}
NAMED = {"name": "open", "description": "Opens."}
(OPEN,) = load_tools({**NAMED, "parameters": SCHEMA})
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
    "Bedrock": {"toolSpec": {**NAMED, "inputSchema": {"json": SCHEMA}}},
    "Gemini": {**NAMED, "parameters": None, "parametersJsonSchema": SCHEMA},
    "Docker": {**NAMED, "arguments": [{"name": "url", "type": "string", "desc": ""}]},
    "smolagents": SimpleNamespace(**NAMED, inputs={"url": {"type": "string"}}),
    "LangChain": SimpleNamespace(
        **NAMED, input_schema=int, tool_call_schema=SCHEMA, args={"url": 0}
    ),
    "OpenAI Agents": SimpleNamespace(**NAMED, params_json_schema=SCHEMA),
    "a list as parameters": {**NAMED, "parameters": [{"name": "url", "type": "string"}]},
    "required outside": {
        **NAMED,
        "parameters": {"type": "object", "properties": SCHEMA["properties"]},
        "required": ["url"],
    },
    "an empty schema first": {**NAMED, "parameters": {}, "inputSchema": SCHEMA},
    "the same schema twice": {**NAMED, "parameters": SCHEMA, "inputSchema": SCHEMA},
    "a wrapped schema": {**NAMED, "parameters": {"jsonSchema": SCHEMA}},
    "Bedrock's schema as text": {**NAMED, "inputSchema": {"json": json.dumps(SCHEMA)}},
    "desc": {"name": "open", "desc": "Opens.", "parameters": SCHEMA},
    "description outside": {
        "description": "Opens.",
        "function": {"name": "open", "parameters": SCHEMA},
    },
}
HOLDERS = {
    "tools/list": {"tools": [MCP], "nextCursor": None},
    "JSON-RPC": {"jsonrpc": "2.0", "id": 1, "result": {"tools": [MCP]}},
    "SDK result": types.ListToolsResult(tools=[SDK]),
    "pages": [{"tools": []}, types.ListToolsResult(tools=[]), {"tools": [MCP]}],
    "a request": {"model": "m", "messages": [], "tools": [MCP]},
    "pages to the end": [{"tools": [MCP], "nextCursor": "2"}, {"tools": []}],
    "Gemini": {"tools": [{"functionDeclarations": [MCP], "googleSearch": None}]},
    "Bedrock": {"toolConfig": {"tools": [DEFINITIONS["Bedrock"], {"cachePoint": {}}]}},
    "a map": {"open": {"description": "Opens.", "parameters": SCHEMA}},
    "a map of Chat's shape": {
        "open": {"function": {"description": "Opens.", "parameters": SCHEMA}}
    },
    "an empty list first": {"tools": [], "functions": [MCP]},
    "a status beside the list": {"result": "ok", "tools": [MCP]},
    "one tool beside a note": {"tools": MCP, "info": {"description": "A server."}},
    "a tuple": (MCP,),
    "dict values": {"open": MCP}.values(),
}


pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("definition", DEFINITIONS.values(), ids=DEFINITIONS)
def test_every_shape_gives_the_same_tool(definition):
    assert load_tools([definition]) == load_tools(definition) == [OPEN]
    assert (OPEN.name, OPEN.description, OPEN.parameters) == ("open", "Opens.", SCHEMA)


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_tools_are_taken_out_of_what_holds_them(holder):
    assert load_tools(holder) == [OPEN]


@pytest.mark.parametrize("rest", [{}, {"parameters": None, "description": None}])
def test_a_bare_name_is_a_tool_without_arguments(rest):
    empty = {"type": "object", "properties": {}}
    (tool,) = load_tools([{"name": "ping", **rest}])
    assert (tool.name, tool.description, tool.parameters) == ("ping", "", empty)


def test_listed_arguments_are_required_unless_they_say_otherwise():
    arguments = [
        {"name": "a", "type": "array", "items": {"type": "string"}, "desc": "Some."},
        {"name": "b", "type": "", "optional": True},
        {"name": "c", "type": "image", "nullable": True},
        {"name": "d", "default": 1},
        {"name": "e", "required": False},
    ]
    (tool,) = load_tools({"name": "t", "arguments": arguments})
    assert tool.parameters["required"] == ["a"]
    assert tool.parameters["properties"] == {
        "a": {"type": "array", "items": {"type": "string"}, "description": "Some."},
        "b": {},
        "c": {"type": "string", "nullable": True},
        "d": {"default": 1},
        "e": {},
    }


def test_a_map_gives_names_to_functions():
    (tool,) = load_tools({"double": lambda x: 2 * x})
    assert (tool.name, tool.parameters["required"]) == ("double", ["x"])


@pytest.mark.parametrize("field", [{"params": ["url"]}, {"argsSchema": "{}"}, {"inputs": ["url"]}])
def test_a_field_that_may_hold_the_arguments_is_named(field):
    with pytest.warns(UserWarning, match=f"no arguments, and {next(iter(field))!r} is ignored"):
        assert load_tools({**NAMED, **field})[0].parameters["properties"] == {}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({**MCP, "parameters": {"properties": {"a": {}}}}, "/inputSchema is ignored"),
        ({**NAMED, "parameters": {"type": "object"}, "properties": {"a": {}}}, "'properties'"),
        ({**NAMED, "parameters": {"Properties": {"a": {}}}}, "'Properties' in it is no keyword"),
        ({**NAMED, "parameters": {"url": "The page."}}, "'url' in it is no keyword"),
        ({**MCP, "required": ["oauth"]}, "'required' beside its schema"),
        ({**NAMED, "version": "1", "dependencies": ["a"]}, "'dependencies' is ignored"),
        ({"tools": [MCP], "functions": [{"name": "other"}]}, "only 'tools' is read"),
        ({"tools": [MCP], "has_more": True}, "has_more: true"),
    ],
)
def test_what_is_not_read_gets_a_warning_and_the_tool_still_loads(given, cause):
    with pytest.warns(UserWarning, match=cause):
        (tool,) = load_tools([given])
    assert tool.name == "open" and "oauth" not in tool.document


@pytest.mark.parametrize(
    "page",
    [
        {"tools": [MCP], "nextCursor": "2"},
        {"result": {"tools": [MCP]}, "nextPageToken": "2"},
        types.ListToolsResult(tools=[SDK], nextCursor="2"),
    ],
)
def test_a_list_that_has_more_pages_gets_a_warning(page):
    with pytest.warns(UserWarning, match="cursor '2'"):
        assert load_tools([page]) == [OPEN]


def test_later_edits_do_not_reach_a_tool():
    definition = copy.deepcopy(MCP)
    tools = load_tools([definition])
    again = load_tools(tools)
    definition["inputSchema"]["required"].clear()
    assert tools == [OPEN]
    tools[0].parameters["required"].clear()
    assert again[0].parameters == SCHEMA
    assert load_tools(tools)[0].parameters["required"] == []


@pytest.mark.parametrize(
    "name", ["天气", "météo.get", "API-get-user", "fs/read", "a: b", "x[0]", "🙂"]
)
def test_unusual_names_are_taken(name):
    assert load_tools({"name": name})[0].name == name


@pytest.mark.parametrize("name", ['a"b', "a\\b", "a\n", "a\0", "<tool_call>", "\ud800", " a", "a "])
def test_a_name_that_cannot_be_written_as_it_is_is_refused(name):
    with pytest.raises(MaskingError, match=r"Tool 2 has .* in its name") as raised:
        load_tools([MCP, {"name": name}])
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
        ([{"functionDeclarations": [MCP], "googleSearch": {}}], "'googleSearch'"),
        ([{"name": reduce(lambda inner, _: [inner], range(5000), [])}], "Tool 1 nests too deeply"),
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
        ToolMask(support.tokenizer("bytes"), tools)


WORDS = st.sampled_from(
    [
        *("parameters", "input_schema", "inputSchema", "parametersJsonSchema", "args_schema"),
        *("parameters_json_schema", "tool_call_schema", "params_json_schema", "arguments"),
        *("inputs", "result", "tools", "functions", "toolConfig", "functionDeclarations"),
        *("function_declarations", "function", "toolSpec"),
        *("name", "type", "properties", "required", "enum", "INTEGER"),
    ]
)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers(0, 1) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=150)
@given(DATA, WORDS)
def test_any_data_is_read_or_refused_with_our_error(data, key):
    for tools in (data, {"name": "t", key: data}, {"name": "t", "parameters": {key: data}}):
        with suppress(MaskingError), warnings.catch_warnings(action="ignore"):
            ToolMask(support.tokenizer("bytes"), tools, engine=None).check()


@pytest.mark.parametrize("place", ["function", "wrapper"])
def test_keywords_beside_a_schema_are_moved_into_it(place):
    schema = {"properties": {"to": {"$ref": "#/$defs/id"}, "sum": {}}, "required": ["sum"]}
    strays = {"required": ["to"], "additionalProperties": False, "$defs": {"id": {"const": 1}}}
    inner, outer = (strays, {}) if place == "function" else ({}, strays)
    (read,) = load_tools([{"function": {"name": "pay", "parameters": schema, **inner}, **outer}])
    assert read.parameters == {**schema, **strays, "required": ["sum", "to"]}


@pytest.mark.parametrize(
    "beside", [{"additionalProperties": False}, {"parameters": {"properties": {"other": {}}}}]
)
def test_a_part_that_contradicts_the_schema_is_refused(beside):
    function = {"name": "go", "parameters": {**SCHEMA, "additionalProperties": True}}
    with pytest.raises(MaskingError, match="Drop one"):
        load_tools([{"function": function, **beside}])


@pytest.mark.parametrize(
    ("annotations", "read_only", "destructive"),
    [
        (None, False, True),
        ({"readOnlyHint": True, "destructiveHint": True}, True, False),
        ({"destructiveHint": False}, False, False),
        ({"readOnlyHint": "false", "destructiveHint": None}, False, True),
    ],
)
def test_mcps_hints_are_kept_and_the_worst_is_assumed(annotations, read_only, destructive):
    (read,) = load_tools(load_tools([{**MCP, "annotations": annotations}]), prefix="a_")
    assert (read.read_only, read.destructive) == (read_only, destructive)
