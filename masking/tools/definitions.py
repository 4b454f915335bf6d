"""Reading tool definitions, in the shapes that APIs, SDKs and registries use, into `Tool`s."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from masking.errors import MaskingError
from masking.schema.document import BadSchema, serialised
from masking.tools.catalog import Tool, label
from masking.tools.custom import read_format
from masking.tools.repair import names_its_keys, unknown_keys

MAX_NAME = 256

# Where each source puts things. If a definition has several keys of one kind, the earliest counts.
_LISTS = (
    *("result", "tools", "functions"),  # JSON-RPC, OpenAI
    *("toolConfig", "functionDeclarations", "function_declarations"),  # Bedrock, Gemini
)
WRAPPERS = ("function", "toolSpec")  # OpenAI, Bedrock
_USUAL = ("parameters", "input_schema", "inputSchema")  # OpenAI, Anthropic, MCP
_LISTED = ("arguments", "inputs")  # Docker's MCP registry and smolagents, without JSON Schema
_ARGUMENTS = (
    *_USUAL,
    *("parametersJsonSchema", "parameters_json_schema"),  # Gemini
    *("tool_call_schema", "args_schema", "params_json_schema"),  # LangChain, OpenAI Agents
    *_LISTED,
)
# Keywords that say which arguments are valid, and mean nothing else beside a schema.
_STRAYS = frozenset(
    {
        *("required", "additionalProperties", "$defs", "definitions", "allOf", "anyOf", "oneOf"),
        *("not", "if", "then", "else", "dependentRequired", "minProperties", "maxProperties"),
    }
)
_AROUND_A_SCHEMA = {"schema", "jsonSchema", "json_schema", "parameters", "inputSchema"}
_DESCRIPTIONS = ("description", "desc", "Description", "summary")
_CURSORS = (
    *("nextCursor", "next_cursor", "nextPageToken", "next_page_token", "nextToken"),
    *("has_more", "hasMore"),
)
# Fields of a definition that don't bear on which calls are valid.
_HARMLESS = {
    *_DESCRIPTIONS,
    *("name", "type", "title", "strict", "tags", "metadata", "_meta", "meta"),
    *("annotations", "icons", "execution", "cache_control", "allowed_callers", "defer_loading"),
    *("examples", "input_examples", "outputSchema", "output_schema", "returns"),
    *("response", "responseJsonSchema", "response_json_schema"),
}

_MAPPING = (dict, Mapping)  # `isinstance` is several times faster for a dict if that comes first.
_MAX_CONTAINERS = 8  # Around a tool: a list of pages, each a JSON-RPC answer around a list, say.
_TOOL_KEYS = frozenset({*_USUAL, *WRAPPERS})  # A mapping with one of these is a single tool.
# The manifest of a package or a server has a name, and would pass for a tool without arguments.
_IN_A_MANIFEST = {"dependencies", "packages", "remotes"}
_NO_ARGUMENTS: dict[str, Any] = {"type": "object", "properties": {}}
# Templates write a name between quotes as it is, and the mask must be able to spell it.
_UNFIT_IN_NAME = re.compile(r'["\\<>\x00-\x1f\x7f-\x9f\ud800-\udfff]|[^\S ]|^ | $')
_ARGUMENT_WORDS = re.compile("arg|param|input|schema", re.IGNORECASE)
_SHAPES = "a definition with a name and a schema, a typed function or a pydantic model"


def as_tools(tools: Any, *, prefix: str = "", source: str | None = None) -> list[Tool]:
    """Read one definition, or any container of them. The result shares nothing with `tools`.

    Args:
        prefix: goes before each name.
        source: the file that the definitions came from, for errors.
    """
    read: list[Tool] = []
    finder, nth = _Finder(source), f"{source}: tool" if source else "Tool"
    try:
        for definition in finder.definitions(tools):
            where, known = f"{nth} {len(read) + 1}", isinstance(definition, Tool)
            tool = _copy(definition) if known else _read(definition, where, source)
            read.append(replace(tool, name=prefix + tool.name) if prefix else tool)
            _check_name(read[-1].name, where)
    except RecursionError:
        raise MaskingError(f"{nth} {len(read) + 1} nests too deeply. Flatten it.") from None
    if finder.cursor:
        warnings.warn(
            f"{source or 'The list of tools'} ends with {finder.cursor}, so the "
            "server has more. Ask for the other pages, and pass a list of them all.",
            stacklevel=3,
        )
    return read


class _Finder:
    """Finds the definitions in a container: a list, a map, a request or a page of results."""

    def __init__(self, source: str | None) -> None:
        self.source, self.holder = source, source or "tools"
        self.cursor = ""
        """The field by which the last page says that more follow, if it does."""

    def definitions(self, given: Any, depth: int = 0, in_list: bool = False) -> Iterator[Any]:
        if depth > _MAX_CONTAINERS:
            yield given
        elif isinstance(given, _MAPPING):
            yield from self._in_mapping(given, depth, in_list)
        elif isinstance(given, Tool) or callable(given) or object_fields(given):
            yield given
        elif hasattr(given, "model_dump"):
            yield from self._in_mapping(given.model_dump(by_alias=True), depth, in_list)
        elif in_list and not isinstance(given, list | tuple):
            yield given
        elif isinstance(given, Iterable) and not isinstance(given, str | bytes):
            for item in given:
                if type(item) is dict and not _TOOL_KEYS.isdisjoint(item):  # A fast path.
                    yield item
                else:
                    yield from self.definitions(item, depth + 1, in_list=True)
        else:
            hint = "" if self.source else " To read a file, use load_tools(path)."
            raise MaskingError(f"{self.holder} holds {given!r:.60}, not a list of tools.{hint}")

    def _in_mapping(self, given: Mapping[str, Any], depth: int, in_list: bool) -> Iterator[Any]:
        if "jsonrpc" in given and given.get("error"):
            raise MaskingError(
                f"{self.holder} holds a JSON-RPC error, not tools: {given['error']!r:.200}. "
                "List them again."
            )
        if not _TOOL_KEYS.isdisjoint(given):
            yield given
        elif _is_map_of_tools(given):
            yield from (_as_mapping(each, self.holder, name) for name, each in given.items())
        elif keys := [key for key in _LISTS if key in given]:
            yield from self._in_page(given, keys, depth)
        elif not in_list and "version" in given and given.keys() & _IN_A_MANIFEST:
            raise MaskingError(f"{self.holder} holds a manifest, not tools. A tool is {_SHAPES}.")
        elif given.keys() != {"cachePoint"}:  # Bedrock puts these between its tools.
            yield given

    def _in_page(self, given: Mapping[str, Any], keys: list[str], depth: int) -> Iterator[Any]:
        """The tools under the first of `keys` that has any."""
        full = [key for key in keys if given[key] and not isinstance(given[key], str | int)]
        key, *others = full or [key for key in keys if given[key] is not None][:1] or keys[:1]
        if others:
            warnings.warn(
                f"{self.holder} has both {key!r} and {others[0]!r}, and only {key!r} is read. "
                "Put them in one list.",
                stacklevel=2,
            )
        # Gemini lists its own tools, such as `googleSearch`, beside the declarations.
        beside = [other for other, value in given.items() if other != key and value is not None]
        if beside and key.lower().endswith("declarations"):
            raise MaskingError(
                f"{self.holder} holds {beside[0]!r}, which only its provider can run. "
                "Take it out, or define it as a function."
            )
        self.cursor = ""
        yield from self.definitions(given[key], depth + 1)
        for name in _CURSORS:
            if more := given.get(name):
                self.cursor = f"{name}: true" if more is True else f"the cursor {more!r:.60}"


def _is_map_of_tools(given: Mapping[str, Any]) -> bool:
    def is_definition(value: Any) -> bool:
        if not isinstance(value, _MAPPING):
            return callable(value) or object_fields(value) is not None
        return any(key in value for key in (*_ARGUMENTS, *WRAPPERS, "description"))

    if not all(map(is_definition, given.values())):
        return False
    # `{"tools": {"name": "ping", ...}}` holds one tool, and doesn't name it "tools".
    inside = [given[key] for key in _LISTS if isinstance(given.get(key), _MAPPING)]
    return bool(given.keys() - _LISTS) and not any("name" in one for one in inside)


def _copy(tool: Tool) -> Tool:
    """A copy of a tool, with any edits that were made to its `parameters`."""
    if "parameters" not in vars(tool) or tool.parameters == replace(tool).parameters:
        return replace(tool)
    document = _document(tool.parameters, label(tool.name, tool.source))
    return replace(tool, document=document)


def _read(given: Any, where: str, source: str | None) -> Tool:
    outer = given if type(given) is dict else _as_mapping(given, where)
    fields = next((outer[key] for key in WRAPPERS if key in outer), outer)
    if not isinstance(fields, _MAPPING) or not isinstance(name := fields.get("name"), str):
        raise MaskingError(
            f"{where} has no 'name' that is a string: {outer!r:.80}. A tool is {_SHAPES}."
        )
    if not name:
        raise MaskingError(f"{where} has an empty name. Give it one.")
    where = label(name, source)
    description = fields.get("description") or _description_elsewhere(fields, outer)
    if not isinstance(description, str | None):
        raise MaskingError(f"{where} has {description!r:.60} at /description. Write a string.")
    schema, grammar = _schema(fields, where), None
    other = None if outer is fields or schema is None else _schema(outer, where)
    if other and other.get("properties") and other != schema:
        raise MaskingError(f"{where} has a schema in its wrapper and one beside it. Drop one.")
    if schema is None and fields.get("type") == "custom":
        schema, grammar = read_format(fields, where)
    deferred = fields.get("defer_loading") or outer.get("defer_loading") or False
    if not isinstance(deferred, bool):
        raise MaskingError(f"{where} has {deferred!r:.60} at /defer_loading. Write true or false.")
    if schema is None or not ("properties" in schema or names_its_keys(schema)):
        says_none = schema is not None or any(key in fields for key in _USUAL)
        _check_for_lost_arguments({**fields, **outer}, schema or {}, where, says_none)
    schema = _NO_ARGUMENTS if schema is None else schema
    for holder in [fields] if outer is fields else [fields, outer]:
        schema = schema if _STRAYS.isdisjoint(holder) else _with_strays(schema, holder, where)
    _warn_if_uncallable(schema, where)
    document, hints = _document(schema, where), _hints(fields, outer)
    return Tool(name, name, description or "", document, source, grammar, deferred, *hints)


def _hints(fields: Mapping[str, Any], outer: Mapping[str, Any]) -> tuple[bool, bool]:
    """Whether a tool is read-only, and whether it is destructive. Unsaid, MCP assumes the worst."""
    given: Any = fields.get("annotations") or outer.get("annotations")
    hints = given.model_dump() if hasattr(given, "model_dump") else given
    if not isinstance(hints, _MAPPING):
        return False, True
    read_only = hints.get("readOnlyHint", hints.get("read_only_hint")) is True
    destructive = hints.get("destructiveHint", hints.get("destructive_hint")) is not False
    return read_only, destructive and not read_only


def _as_mapping(given: Any, where: str, name: str = "") -> Mapping[str, Any]:
    """The fields of a definition. `name` is its key, if it came from `{name: definition}`."""
    if isinstance(given, _MAPPING):
        if name and isinstance(inner := given.get("function"), _MAPPING):
            return {**given, "function": {"name": name, **inner}}
        return {"name": name, **given} if name else given
    if fields := object_fields(given):
        return {**fields, "name": name} if name else fields
    if callable(given):
        from masking.tools.signatures import describe  # pydantic is slow to import.

        return describe(given, name)
    raise MaskingError(f"{where} is {given!r:.60}. A tool is {_SHAPES}.")


def object_fields(tool: Any) -> dict[str, Any] | None:
    """The definition of a framework's tool object. None for any other value."""
    if isinstance(tool, type) or not isinstance(name := getattr(tool, "name", None), str):
        return None
    keys = ("tool_call_schema", *_ARGUMENTS)  # LangChain's `input_schema` means something else.
    key = next((key for key in keys if getattr(tool, key, None) is not None), None)
    if key is None:
        return None
    arguments = getattr(tool, key)
    if key == "tool_call_schema" and list(tool.args) == ["tool_input"] and not tool.args_schema:
        key, arguments = "inputs", tool.args  # LangChain's schema for these is of an inner method.
    elif not isinstance(arguments, type) and hasattr(arguments, "model_dump"):
        arguments = arguments.model_dump(by_alias=True)
    others = {field: getattr(tool, field, None) for field in ("description", "annotations")}
    return {"name": name, **others, key: arguments}


def _description_elsewhere(fields: Mapping[str, Any], outer: Mapping[str, Any]) -> Any:
    for key in _DESCRIPTIONS:
        for holder in (fields, outer):
            if key in holder and (text := holder[key]) and isinstance(text, str):
                return text
    return fields.get("description")


def _schema(fields: Mapping[str, Any], where: str) -> Mapping[str, Any] | None:
    """The first of a definition's schemas, unless it is empty and a later one has arguments."""
    found: dict[str, Mapping[str, Any]] = {}
    for key in filter(fields.__contains__, _ARGUMENTS):
        if (given := fields[key]) is None:
            continue
        if isinstance(schema := _as_schema(key, given), _MAPPING):
            found[key] = schema
        elif key in _USUAL and not found:
            raise MaskingError(
                f"{where} has {given!r:.60} at /{key}. Write a JSON Schema of an object, "
                'such as {"type": "object", "properties": {...}}.'
            )
    if len(found) < 2:
        return next(iter(found.values()), None)
    full = [key for key, schema in found.items() if schema.get("properties")]
    first = next(iter(found))
    says_more = found[first].keys() - {"type", "properties", "required", "additionalProperties"}
    key = first if says_more or not full else full[0]
    if other := next((other for other in full if found[other] != found[key]), None):
        message = f"{where} has two schemas, and the one at /{other} is ignored. Keep only one."
        warnings.warn(message, stacklevel=5)
    return found[key]


def _as_schema(key: str, given: Any) -> Any:
    """The JSON Schema that a definition's `key` holds: as it is, wrapped, as a class or a list."""
    if key in _LISTED:
        return _listed_arguments(given)
    match given:
        case {"json": str(text)} if len(given) == 1 and text.lstrip().startswith("{"):
            with suppress(ValueError):  # Bedrock's streaming API takes the schema as text.
                return json.loads(text)
        case {"json": {**schema}} if len(given) == 1 and schema.get("type", "object") == "object":
            return schema
        case {**wrapper} if len(wrapper) == 1 and wrapper.keys() <= _AROUND_A_SCHEMA:
            (inner,) = wrapper.values()
            if isinstance(inner, _MAPPING) and "properties" in inner:
                return inner
        case type():
            from masking.tools.signatures import describe  # pydantic is slow to import.

            return describe(given)["parameters"]
        case [_, *_]:
            return _listed_arguments(given)
    return {} if given is True else given


def _listed_arguments(given: Any) -> Any:
    """A schema from `[{"name", "type", ...}]` or `{name: {"type", ...}}`, or None.

    An argument is required unless it says otherwise.
    """
    if isinstance(given, _MAPPING) and given.get("type") == "object":
        return given
    if isinstance(given, list) and all(_is_named(entry) for entry in given):
        given = {entry["name"]: {k: v for k, v in entry.items() if k != "name"} for entry in given}
    if not (given and isinstance(given, _MAPPING)):
        return None
    if not all(isinstance(entry, _MAPPING) for entry in given.values()):
        return None
    properties, required = {}, []
    for name, entry in given.items():
        properties[name] = schema = {
            "description" if k == "desc" else k: v for k, v in entry.items() if v != ""
        }
        if schema.get("type") in ("image", "audio"):  # smolagents' models write a path or a name.
            schema["type"] = "string"
        needed = not (schema.pop("optional", False) or schema.get("nullable") or "default" in entry)
        if schema.pop("required") if isinstance(schema.get("required"), bool) else needed:
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def _is_named(entry: Any) -> bool:
    return isinstance(entry, _MAPPING) and isinstance(entry.get("name"), str)


def _with_strays(
    schema: Mapping[str, Any], holder: Mapping[str, Any], where: str
) -> Mapping[str, Any]:
    """Move the keywords that a misplaced brace has left beside the schema into it."""
    strays = {k: v for k, v in holder.items() if k in _STRAYS and (v or v is False)}
    names = strays.pop("required", None)
    whole = {**strays, **schema}
    if key := next((key for key in strays if whole[key] != strays[key]), None):
        raise MaskingError(f"{where} has {key!r} in its schema and another beside it. Drop one.")
    if isinstance(names, str | list | tuple):
        names = [names] if isinstance(names, str) else names
        properties, own = schema.get("properties", schema), schema.get("required") or []
        known = [*properties] if isinstance(properties, _MAPPING) else []
        if isinstance(own, list | tuple) and (more := [n for n in known if n in names]):
            whole["required"] = [*own, *(name for name in more if name not in own)]
        if unknown := [name for name in names if name not in known]:
            warnings.warn(
                f"{where} has 'required' beside its schema, with {unknown[0]!r:.60}, which is no "
                "argument and is ignored.",
                stacklevel=5,
            )
    return whole


def _document(schema: Mapping[str, Any], where: str) -> str:
    try:
        return serialised(schema)
    except BadSchema as error:
        raise MaskingError(f"{where} has a schema that can't be used: {error}") from None


def _warn_if_uncallable(schema: Mapping[str, Any], where: str) -> None:
    """Warn of a required key that the schema's top level forbids. `check` finds deeper ones."""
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


def _check_for_lost_arguments(
    fields: Mapping[str, Any], schema: Mapping[str, Any], where: str, says_none: bool
) -> None:
    """For a tool that names no arguments, raise or warn if it seems meant to have some.

    `says_none` is whether it has a key for its schema, and so says that it takes none.
    """
    if not says_none and (kind := fields.get("type")) not in (None, "function", "object"):
        raise MaskingError(
            f"{where} is of type {kind!r:.60}, and has no schema. Define it as a function."
        )
    if unread := unknown_keys(schema):
        warnings.warn(
            f"{where} has a schema that names no arguments, and {unread[0]!r} in it is no keyword. "
            'Write {"type": "object", "properties": {name: schema}}.',
            stacklevel=5,
        )
    advice = "Put a JSON Schema beside the name, as 'parameters', 'input_schema' or 'inputSchema'."
    for key, value in fields.items():
        if key in _HARMLESS or key in WRAPPERS or key in _STRAYS or "output" in str(key).lower():
            continue
        read = _as_schema(key, value) if says_none and key in _ARGUMENTS else None
        if isinstance(read, _MAPPING) and (read == schema or not read.get("properties")):
            continue
        is_schema = key == "properties" or (isinstance(value, _MAPPING) and "properties" in value)
        if is_schema and not says_none:
            raise MaskingError(f"{where} has a schema at /{key}, where it would be lost. {advice}")
        is_data = not schema and isinstance(value, Mapping | list | type)
        if value and (is_schema or is_data or _ARGUMENT_WORDS.search(str(key))):
            message = f"{where} is read as naming no arguments, and {key!r} is ignored. {advice}"
            warnings.warn(message, stacklevel=5)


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
