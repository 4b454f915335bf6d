"""Every usual way to define a tool, read into a `Tool`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from masking.errors import MaskingError
from masking.schema.limits import BadSchema, serialised
from masking.tools.catalog import Tool, subject

MAX_NAME = 256

# OpenAI, Anthropic and the MCP SDK's objects, and MCP on the wire.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_ANY_SCHEMA_KEY = frozenset(_SCHEMA_KEYS)
# Templates write a name between quotes as it is, and the mask must be able to spell it.
_UNFIT_IN_NAME = re.compile(r'["\\<>\x00-\x1f\x7f-\x9f\ud800-\udfff]|[^\S ]|^ | $')
_MAPPING = (dict, Mapping)  # A dict is told apart several times as quickly on its own.
_SHAPES = "an OpenAI, Anthropic or MCP definition, a typed function or a pydantic model"


def as_tools(tools: Any, *, prefix: str = "", source: str | None = None) -> list[Tool]:
    """Read one definition, several, or a `tools/list` result. Nothing is shared with `tools`.

    Args:
        prefix: goes before each name.
        source: the file that the definitions came from, for errors.
    """
    read = []
    for i, definition in enumerate(_unwrap(tools, source)):
        where = f"{source}: tool {i + 1}" if source else f"Tool {i + 1}"
        tool = (
            _copy(definition) if isinstance(definition, Tool) else _read(definition, where, source)
        )
        read.append(replace(tool, name=prefix + tool.name) if prefix else tool)
        _check_name(read[-1].name, where)
    return read


def _unwrap(given: Any, source: str | None, in_list: bool = False) -> list[Any]:
    """The definitions in `given`, out of whatever holds them.

    A list may hold whole catalogs, such as the pages of a `tools/list`.
    """
    holder = source or "tools"
    match given:
        case dict() if _is_tool(given):  # The usual case, ahead of the slower patterns.
            return [given]
        case {"jsonrpc": _, "error": error} if error:
            raise MaskingError(
                f"{holder} holds a JSON-RPC error, not tools: {error!r:.200}. List them again."
            )
        case {"result": inner} | {"tools": inner} | {"functions": inner} if not _is_tool(given):
            return _unwrap(inner, source)
        case Mapping() | Tool():
            return [given]
        case _ if callable(given):
            return [given]
        case _ if hasattr(given, "model_dump"):
            return _unwrap(given.model_dump(by_alias=True), source)
        case [*items] if in_list and not any(isinstance(item, list | tuple) for item in items):
            return _unwrap(items, source)
        case _ if in_list:
            return [given]
        case Iterable() if not isinstance(given, str | bytes):
            return [tool for item in given for tool in _unwrap(item, source, in_list=True)]
    hint = "" if source else " To read a file, use load_tools(path)."
    raise MaskingError(f"{holder} holds {given!r:.60}, not a list of tools.{hint}")


def _is_tool(given: Mapping[str, Any]) -> bool:
    return not _ANY_SCHEMA_KEY.isdisjoint(given)


def _copy(tool: Tool) -> Tool:
    return replace(tool, document=_snapshot(tool.parameters, subject(tool.name, tool.source)))


def _read(definition: Any, where: str, source: str | None) -> Tool:
    if callable(definition):
        from masking.tools.signatures import describe  # pydantic is slow to import.

        definition = describe(definition)
    if not isinstance(definition, _MAPPING):
        raise MaskingError(f"{where} is {definition!r:.60}. A tool is {_SHAPES}.")
    fields = definition.get("function", definition)
    if not isinstance(fields, _MAPPING) or not isinstance(name := fields.get("name"), str):
        raise MaskingError(
            f"{where} has no 'name' that is a string: {definition!r:.80}. A tool is {_SHAPES}."
        )
    if not name:
        raise MaskingError(f"{where} has an empty name. Give it one.")
    where = subject(name, source)
    if not _is_tool(fields):
        _refuse_hidden_schema({**fields, **definition}, where)
    description = fields.get("description")
    if not isinstance(description, str | None):
        raise MaskingError(f"{where} has {description!r:.60} at /description. Write a string.")
    schema = _schema(fields, where)
    _warn_if_uncallable(schema, where)
    return Tool(name, name, description or "", _snapshot(schema, where), source)


def _schema(fields: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    for key in _SCHEMA_KEYS:
        if isinstance(schema := fields.get(key), _MAPPING):
            return schema
        if schema is True:
            return {}
        if schema is not None:
            raise MaskingError(
                f"{where} has {schema!r:.60} at /{key}. Write a JSON Schema of an object, "
                'such as {"type": "object", "properties": {...}}.'
            )
    return {"type": "object", "properties": {}}


def _snapshot(schema: Mapping[str, Any], where: str) -> str:
    try:
        return serialised(schema)
    except BadSchema as error:
        raise MaskingError(f"{where} has a schema that can't be used: {error}") from None


def _warn_if_uncallable(schema: Mapping[str, Any], where: str) -> None:
    """Catch the usual slip, a required key that the schema forbids, without reading it in full."""
    properties, required = schema.get("properties", {}), schema.get("required")
    if not isinstance(properties, _MAPPING) or not isinstance(required, (list, tuple)):
        return
    others = True if "patternProperties" in schema else schema.get("additionalProperties")
    for key in required:
        if isinstance(key, str) and properties.get(key, others) is False:
            warnings.warn(
                f"{where} requires {key!r}, which its schema forbids, so every call to it will be "
                "rejected. Declare it under /properties, or take it out of /required.",
                stacklevel=5,
            )


def _refuse_hidden_schema(fields: Mapping[str, Any], where: str) -> None:
    """A schema that is misplaced, or that a provider keeps, isn't the same as no arguments."""
    if (kind := fields.get("type")) not in (None, "function", "object"):
        raise MaskingError(
            f"{where} is of type {kind!r:.60}, and has no schema. Define it as a function."
        )
    for key, value in fields.items():
        holds_schema = isinstance(value, Mapping) and "properties" in value
        if key == "properties" or (holds_schema and "output" not in str(key).lower()):
            raise MaskingError(
                f"{where} has a schema at /{key}, where it would be ignored. "
                "Put it beside the name, as 'parameters', 'input_schema' or 'inputSchema'."
            )


def _check_name(name: str, where: str) -> None:
    if unfit := _UNFIT_IN_NAME.search(name):
        raise MaskingError(
            f"{where} has {unfit[0]!r} in its name, {name!r:.80}. Rename it: a name can't hold "
            "control characters, quotes, backslashes or angle brackets, or start or end in a space."
        )
    if len(name) > MAX_NAME:
        raise MaskingError(
            f"{where} has a name of {len(name):,} characters. Shorten it to {MAX_NAME} at most."
        )
