"""The shapes in which APIs, SDKs and registries write tools, and what is mistaken for them."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

MAPPING = (dict, Mapping)  # A dict is told apart several times as quickly on its own.
_AROUND_A_SCHEMA = {"schema", "jsonSchema", "json_schema", "parameters", "inputSchema"}


def json_schema(given: Any) -> Any:
    """A schema as it is given, out of a wrapper such as Bedrock's, or from a class or a list."""
    match given:
        case {"json": str(text)} if len(given) == 1 and text.lstrip().startswith("{"):
            with suppress(ValueError):  # Bedrock's streaming API takes the schema as text.
                return json.loads(text)
        case {"json": {**schema}} if len(given) == 1 and schema.get("type", "object") == "object":
            return schema
        case {**wrapper} if len(wrapper) == 1 and wrapper.keys() <= _AROUND_A_SCHEMA:
            (inner,) = wrapper.values()
            if isinstance(inner, MAPPING) and "properties" in inner:
                return inner
        case type():
            from masking.tools.signatures import describe  # pydantic is slow to import.

            return describe(given)["parameters"]
        case [_, *_]:
            return listed_arguments(given)
    return {} if given is True else given


def listed_arguments(given: Any) -> Any:
    """A schema from `[{"name", "type", ...}]` or `{name: {"type", ...}}`, or None.

    An argument is required unless it says otherwise.
    """
    if isinstance(given, MAPPING) and given.get("type") == "object":
        return given
    if isinstance(given, list) and all(_is_named(entry) for entry in given):
        given = {entry["name"]: {k: v for k, v in entry.items() if k != "name"} for entry in given}
    if not (given and isinstance(given, MAPPING)):
        return None
    if not all(isinstance(entry, MAPPING) for entry in given.values()):
        return None
    properties, required = {}, []
    for name, entry in given.items():
        properties[name] = schema = {_RESPELLED.get(k, k): v for k, v in entry.items() if v != ""}
        if schema.get("type") in ("image", "audio"):  # smolagents' models write a path or a name.
            schema["type"] = "string"
        needed = not (schema.pop("optional", False) or schema.get("nullable") or "default" in entry)
        if schema.pop("required") if isinstance(schema.get("required"), bool) else needed:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _is_named(entry: Any) -> bool:
    return isinstance(entry, MAPPING) and isinstance(entry.get("name"), str)


_RESPELLED = {"desc": "description"}


class Shape(NamedTuple):
    """Where one source puts things."""

    lists: tuple[str, ...] = ()
    """Keys that lead to its list of tools."""
    wrappers: tuple[str, ...] = ()
    """Keys that hold one tool's name, description and arguments."""
    arguments: tuple[str, ...] = ()
    """Keys, or attributes of an object, that hold a tool's arguments."""
    read: Callable[[Any], Any] = json_schema
    """What makes a JSON Schema of those."""


# If a tool has several of these keys, the earliest counts.
SHAPES = {
    "JSON-RPC": Shape(("result",)),
    "OpenAI": Shape(("tools", "functions"), ("function",), ("parameters",)),
    "Anthropic": Shape(arguments=("input_schema",)),
    "MCP": Shape(arguments=("inputSchema",)),
    "Bedrock": Shape(("toolConfig",), ("toolSpec",)),
    "Gemini": Shape(
        ("functionDeclarations", "function_declarations"),
        arguments=("parametersJsonSchema", "parameters_json_schema"),
    ),
    "LangChain": Shape(arguments=("tool_call_schema", "args_schema")),
    "OpenAI Agents": Shape(arguments=("params_json_schema",)),
    "Docker's MCP registry": Shape(arguments=("arguments",), read=listed_arguments),
    "smolagents": Shape(arguments=("inputs",), read=listed_arguments),
}
LISTS = tuple(key for shape in SHAPES.values() for key in shape.lists)
WRAPPERS = tuple(key for shape in SHAPES.values() for key in shape.wrappers)
ARGUMENTS = {key: shape.read for shape in SHAPES.values() for key in shape.arguments}
USUAL = ("parameters", "input_schema", "inputSchema")
"""The keys that only a tool has, and under which nothing but its arguments may stand."""

DESCRIPTIONS = ("description", "desc", "Description", "summary")
CURSORS = (
    *("nextCursor", "next_cursor", "nextPageToken", "next_page_token", "nextToken"),
    *("has_more", "hasMore"),
)
"""The keys by which a list says that it has more pages."""

HARMLESS = frozenset(
    {
        *DESCRIPTIONS,
        *("name", "type", "title", "strict", "tags", "metadata", "_meta", "meta"),
        *("annotations", "icons", "execution", "cache_control", "allowed_callers"),
        *("examples", "input_examples", "outputSchema", "output_schema", "returns"),
        *("response", "responseJsonSchema", "response_json_schema"),
    }
)
"""Fields of a definition that don't bear on which calls are valid."""

_ASK_THE_SERVER = "Connect to the server, and pass its answer to tools/list."
_PASS_TOOLS = "Pass the tools' definitions instead."
_MISTAKES = [
    *(
        ({key}, f"an MCP client's settings, which list servers. {_ASK_THE_SERVER}")
        for key in ("mcpServers", "mcp_servers", "context_servers", "mcp")
    ),
    *(
        ({key}, "an OpenAPI document. Define a tool for each operation that the model may call.")
        for key in ("openapi", "swagger")
    ),
    ({"servers"}, f"a list of servers. {_ASK_THE_SERVER}"),
    ({"serverInfo"}, f"an MCP server's answer to initialize. {_ASK_THE_SERVER}"),
    ({"version", "packages"}, f"a server's manifest, or a lock file. {_ASK_THE_SERVER}"),
    ({"version", "remotes"}, f"a server's manifest. {_ASK_THE_SERVER}"),
    ({"version", "dependencies"}, f"a package's manifest. {_PASS_TOOLS}"),
    ({"prompts"}, f"a list of MCP prompts. {_ASK_THE_SERVER}"),
    ({"resources"}, f"a list of MCP resources. {_ASK_THE_SERVER}"),
    ({"parts", "ids"}, "a saved conversation. Open it with Conversation.load."),
    ({"messages"}, f"a chat request without tools. {_PASS_TOOLS}"),
    ({"role"}, f"a chat message. {_PASS_TOOLS}"),
    ({"choices"}, f"a model's response. {_PASS_TOOLS}"),
    ({"nbformat"}, f"a notebook. {_PASS_TOOLS}"),
    ({"model_type"}, f"a model's configuration. {_PASS_TOOLS}"),
    ({"tokenizer_class"}, f"a tokenizer's configuration. {_PASS_TOOLS}"),
    ({"info", "item"}, f"a Postman collection. {_PASS_TOOLS}"),
    ({"type", "properties"}, "a JSON Schema. Put it beside a 'name', as 'parameters'."),
]


def mistaken_for_tools(document: Mapping[str, Any]) -> str | None:
    """What a document without tools seems to be, and what to do about it."""
    named = isinstance(document.get("name"), str)
    for keys, advice in _MISTAKES:
        if keys <= document.keys() and (not named or "version" in keys):
            return advice
    return None


def object_fields(tool: Any) -> dict[str, Any] | None:
    """The definition of a framework's tool object. None for any other value."""
    if isinstance(tool, type) or not isinstance(name := getattr(tool, "name", None), str):
        return None
    keys = ("tool_call_schema", *ARGUMENTS)  # LangChain's `input_schema` means something else.
    key = next((key for key in keys if getattr(tool, key, None) is not None), None)
    if key is None:
        return None
    arguments = getattr(tool, key)
    if key == "tool_call_schema" and list(tool.args) == ["tool_input"] and not tool.args_schema:
        key, arguments = "inputs", tool.args  # LangChain's schema for these is of an inner method.
    elif not isinstance(arguments, type) and hasattr(arguments, "model_dump"):
        arguments = arguments.model_dump(by_alias=True)
    return {"name": name, "description": getattr(tool, "description", None), key: arguments}
