"""Every usual way to define a tool, read into a `Tool`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from masking.errors import MaskingError
from masking.schema.document import BadSchema, serialised
from masking.tools.catalog import Tool, subject
from masking.tools.repair import names_its_keys, unread_keys
from masking.tools.sources import (
    ARGUMENTS,
    CURSORS,
    DESCRIPTIONS,
    HARMLESS,
    LISTS,
    MAPPING,
    USUAL,
    WRAPPERS,
    mistaken_for_tools,
    object_fields,
)

MAX_NAME = 256

_MAX_HOLDERS = 8  # Such as a list of pages, each a JSON-RPC answer around a list.
_SIGNS_OF_A_TOOL = frozenset({*USUAL, *WRAPPERS})
_NO_ARGUMENTS: dict[str, Any] = {"type": "object", "properties": {}}
# Templates write a name between quotes as it is, and the mask must be able to spell it.
_UNFIT_IN_NAME = re.compile(r'["\\<>\x00-\x1f\x7f-\x9f\ud800-\udfff]|[^\S ]|^ | $')
_ARGUMENT_WORDS = re.compile("arg|param|input|schema", re.IGNORECASE)
_SHAPES = "a definition with a name and a schema, a typed function or a pydantic model"


def as_tools(tools: Any, *, prefix: str = "", source: str | None = None) -> list[Tool]:
    """Read one definition, several, or whatever holds them. Nothing is shared with `tools`.

    Args:
        prefix: goes before each name.
        source: the file that the definitions came from, for errors.
    """
    read, finder = [], _Finder(source)
    for i, definition in enumerate(finder.definitions(tools)):
        where = f"{source}: tool {i + 1}" if source else f"Tool {i + 1}"
        try:
            known = isinstance(definition, Tool)
            tool = _copy(definition) if known else _read(definition, where, source)
        except RecursionError:
            raise MaskingError(f"{where} nests too deeply to be read. Flatten it.") from None
        read.append(replace(tool, name=prefix + tool.name) if prefix else tool)
        _check_name(read[-1].name, where)
    if finder.cursor:
        warnings.warn(
            f"{source or 'The list of tools'} ends with {finder.cursor}, so the "
            "server has more. Ask for the other pages, and pass a list of them all.",
            stacklevel=3,
        )
    return read


@dataclass
class _Named:
    """An entry of a map of names to definitions."""

    name: str
    definition: Any


class _Finder:
    """Finds the definitions in whatever holds them."""

    def __init__(self, source: str | None) -> None:
        self.source, self.holder = source, source or "tools"
        self.cursor = ""
        """How the last page that was found says that more follow."""

    def definitions(self, given: Any, depth: int = 0, in_list: bool = False) -> Iterator[Any]:
        if depth > _MAX_HOLDERS:
            yield given
        elif isinstance(given, MAPPING):
            yield from self._in_mapping(given, depth, in_list)
        elif isinstance(given, Tool) or callable(given) or object_fields(given):
            yield given
        elif hasattr(given, "model_dump"):
            yield from self._in_mapping(given.model_dump(by_alias=True), depth, in_list)
        elif in_list and not isinstance(given, list | tuple):
            yield given
        elif isinstance(given, Iterable) and not isinstance(given, str | bytes):
            for item in given:
                if type(item) is dict and not _SIGNS_OF_A_TOOL.isdisjoint(item):  # The quick way.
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
        if not _SIGNS_OF_A_TOOL.isdisjoint(given):
            yield given
        elif _is_map_of_tools(given):
            yield from (_Named(name, definition) for name, definition in given.items())
        elif keys := [key for key in LISTS if key in given]:
            yield from self._in_page(given, keys, depth)
        elif not (in_list and "name" in given) and (seems := mistaken_for_tools(given)):
            raise MaskingError(f"{self.holder} holds no tools. It seems to be {seems}")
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
        self._refuse_built_in(given, key)
        self.cursor = ""
        yield from self.definitions(given[key], depth + 1)
        for name in CURSORS:
            if more := given.get(name):
                self.cursor = f"{name}: true" if more is True else f"the cursor {more!r:.60}"

    def _refuse_built_in(self, given: Mapping[str, Any], key: str) -> None:
        """Gemini lists its own tools, such as `googleSearch`, beside the declarations."""
        others = [other for other, value in given.items() if other != key and value is not None]
        if others and key.lower().endswith("declarations"):
            raise MaskingError(
                f"{self.holder} holds {others[0]!r}, which only its provider can run. "
                "Take it out, or define it as a function."
            )


def _is_map_of_tools(given: Mapping[str, Any]) -> bool:
    def is_definition(value: Any) -> bool:
        if not isinstance(value, MAPPING):
            return callable(value) or object_fields(value) is not None
        return any(key in value for key in (*ARGUMENTS, *WRAPPERS, "description"))

    if not all(map(is_definition, given.values())):
        return False
    # `{"tools": {"name": "ping", ...}}` holds one tool, and doesn't name it "tools".
    inside = [given[key] for key in LISTS if isinstance(given.get(key), MAPPING)]
    return bool(given.keys() - LISTS) and not any("name" in one for one in inside)


def _copy(tool: Tool) -> Tool:
    """`Tool.parameters` may have been edited since it was read."""
    if "parameters" not in vars(tool) or tool.parameters == replace(tool).parameters:
        return replace(tool)
    document = _snapshot(tool.parameters, subject(tool.name, tool.source))
    return replace(tool, document=document)


def _read(given: Any, where: str, source: str | None) -> Tool:
    outer = given if type(given) is dict else _as_mapping(given, where)
    fields = next((outer[key] for key in WRAPPERS if key in outer), outer)
    if not isinstance(fields, MAPPING) or not isinstance(name := fields.get("name"), str):
        raise MaskingError(
            f"{where} has no 'name' that is a string: {outer!r:.80}. A tool is {_SHAPES}."
        )
    if not name:
        raise MaskingError(f"{where} has an empty name. Give it one.")
    where = subject(name, source)
    description = fields.get("description") or _description_elsewhere(fields, outer)
    if not isinstance(description, str | None):
        raise MaskingError(f"{where} has {description!r:.60} at /description. Write a string.")
    schema = _schema(fields, where)
    if schema is None or not ("properties" in schema or names_its_keys(schema)):
        says_none = schema is not None or any(key in fields for key in USUAL)
        _check_for_lost_arguments({**fields, **outer}, schema or {}, where, says_none)
    schema = _NO_ARGUMENTS if schema is None else schema
    if isinstance(required := fields.get("required"), list) and required:
        schema = _with_required(schema, required, where)
    _warn_if_uncallable(schema, where)
    return Tool(name, name, description or "", _snapshot(schema, where), source)


def _as_mapping(given: Any, where: str, name: str = "") -> Mapping[str, Any]:
    """The fields of a definition. `name` is its key in a map, which its own name may not be."""
    if isinstance(given, _Named):
        return _as_mapping(given.definition, where, given.name)
    if isinstance(given, MAPPING):
        if name and isinstance(inner := given.get("function"), MAPPING):
            return {**given, "function": {"name": name, **inner}}
        return {"name": name, **given} if name else given
    if fields := object_fields(given):
        return {**fields, "name": name} if name else fields
    if callable(given):
        from masking.tools.signatures import describe  # pydantic is slow to import.

        return describe(given, name)
    raise MaskingError(f"{where} is {given!r:.60}. A tool is {_SHAPES}.")


def _description_elsewhere(fields: Mapping[str, Any], outer: Mapping[str, Any]) -> Any:
    for key in DESCRIPTIONS:
        for holder in (fields, outer):
            if key in holder and (text := holder[key]) and isinstance(text, str):
                return text
    return fields.get("description")


def _schema(fields: Mapping[str, Any], where: str) -> Mapping[str, Any] | None:
    """The first of a definition's schemas, unless it is empty and a later one has arguments."""
    found: dict[str, Mapping[str, Any]] = {}
    for key in filter(fields.__contains__, ARGUMENTS):
        if (given := fields[key]) is None:
            continue
        if isinstance(schema := ARGUMENTS[key](given), MAPPING):
            found[key] = schema
        elif key in USUAL and not found:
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


def _with_required(schema: Mapping[str, Any], names: list[Any], where: str) -> Mapping[str, Any]:
    """`required` beside a schema belongs in it, if it names the schema's own keys."""
    properties = schema.get("properties", schema)
    if isinstance(properties, MAPPING) and all(n in [*properties] for n in names):
        return {**schema, "required": schema.get("required") or names}
    message = (
        f"{where} has 'required' beside its schema, with keys that aren't in it. It is ignored."
    )
    warnings.warn(message, stacklevel=5)
    return schema


def _snapshot(schema: Mapping[str, Any], where: str) -> str:
    try:
        return serialised(schema)
    except BadSchema as error:
        raise MaskingError(f"{where} has a schema that can't be used: {error}") from None


def _warn_if_uncallable(schema: Mapping[str, Any], where: str) -> None:
    """Catch the usual slip, a required key that the schema forbids, without reading it in full."""
    properties, required = schema.get("properties", {}), schema.get("required")
    if not isinstance(properties, MAPPING) or not isinstance(required, (list, tuple)):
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
    """A schema that is misplaced, or that a provider keeps, isn't the same as no arguments."""
    if not says_none and (kind := fields.get("type")) not in (None, "function", "object"):
        raise MaskingError(
            f"{where} is of type {kind!r:.60}, and has no schema. Define it as a function."
        )
    if unread := unread_keys(schema):
        warnings.warn(
            f"{where} has a schema that names no arguments, and {unread[0]!r} in it is no keyword. "
            'Write {"type": "object", "properties": {name: schema}}.',
            stacklevel=5,
        )
    advice = "Put a JSON Schema beside the name, as 'parameters', 'input_schema' or 'inputSchema'."
    for key, value in fields.items():
        if key in HARMLESS or key in WRAPPERS or key == "required" or "output" in str(key).lower():
            continue
        read = ARGUMENTS[key](value) if says_none and key in ARGUMENTS else None
        if isinstance(read, MAPPING) and (read == schema or not read.get("properties")):
            continue
        is_schema = key == "properties" or (isinstance(value, MAPPING) and "properties" in value)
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
