"""Every usual way to define a tool, read into a `Tool`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from masking.errors import MaskingError
from masking.schema.limits import BadSchema, serialised
from masking.tools.catalog import Tool, subject
from masking.tools.former import former_reading
from masking.tools.sources import (
    ARGUMENTS,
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
            f"{source or 'The list of tools'} ends with the cursor {finder.cursor!r:.60}, so the "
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
        self.cursor: object = None
        """Where the last page that was found goes on."""

    def definitions(self, given: Any, depth: int = 0, in_list: bool = False) -> Iterator[Any]:
        if depth > _MAX_HOLDERS:
            yield given
        elif isinstance(given, MAPPING):
            yield from self._in_mapping(given, depth)
        elif isinstance(given, Tool) or callable(given) or object_fields(given):
            yield given
        elif hasattr(given, "model_dump"):
            yield from self._in_mapping(given.model_dump(by_alias=True), depth)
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

    def _in_mapping(self, given: Mapping[str, Any], depth: int) -> Iterator[Any]:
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
            self.cursor = given.get("nextCursor") or given.get("next_cursor")
            key = next((key for key in keys if given[key] is not None), keys[0])
            self._refuse_built_in(given, key)
            yield from self.definitions(given[key], depth + 1)
        elif seems := mistaken_for_tools(given):
            raise MaskingError(f"{self.holder} holds no tools. It seems to be {seems}")
        elif given.keys() != {"cachePoint"}:  # Bedrock puts these between its tools.
            yield given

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

    return bool(given.keys() - LISTS) and all(map(is_definition, given.values()))


def _copy(tool: Tool) -> Tool:
    """`Tool.parameters` may have been edited since it was read."""
    if "parameters" not in vars(tool) or tool.parameters == replace(tool).parameters:
        return replace(tool)
    document = _snapshot(tool.parameters, subject(tool.name, tool.source))
    return replace(tool, document=document, former=None)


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
    description = fields.get("description") or outer.get("description")
    if not isinstance(description, str | None):
        raise MaskingError(f"{where} has {description!r:.60} at /description. Write a string.")
    schema = _schema(fields, where)
    if schema is None:
        schema = _NO_ARGUMENTS
        _check_for_lost_arguments({**fields, **outer}, where, any(key in fields for key in USUAL))
    if isinstance(required := fields.get("required"), list):  # It belongs one level down.
        schema = {**schema, "required": schema.get("required") or required}
    _warn_if_uncallable(schema, where)
    as_given = (outer is given and description is fields.get("description")) and any(
        schema is fields.get(key) for key in USUAL
    )
    former = None if as_given else former_reading(given)
    return Tool(name, name, description or "", _snapshot(schema, where), source, former)


def _as_mapping(given: Any, where: str, name: str = "") -> Mapping[str, Any]:
    """The fields of a definition. `name` is its key in a map, which its own name may not be."""
    if isinstance(given, _Named):
        return _as_mapping(given.definition, where, given.name)
    if isinstance(given, MAPPING):
        return {"name": name, **given} if name else given
    if fields := object_fields(given):
        return {**fields, "name": name} if name else fields
    if callable(given):
        from masking.tools.signatures import describe  # pydantic is slow to import.

        return describe(given, name)
    raise MaskingError(f"{where} is {given!r:.60}. A tool is {_SHAPES}.")


def _schema(fields: Mapping[str, Any], where: str) -> Mapping[str, Any] | None:
    for key, read in ARGUMENTS.items():
        if (given := fields.get(key)) is None:
            continue
        if isinstance(schema := read(given), MAPPING):
            return schema
        if key in USUAL:
            raise MaskingError(
                f"{where} has {given!r:.60} at /{key}. Write a JSON Schema of an object, "
                'such as {"type": "object", "properties": {...}}.'
            )
    return None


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


def _check_for_lost_arguments(fields: Mapping[str, Any], where: str, says_none: bool) -> None:
    """A schema that is misplaced, or that a provider keeps, isn't the same as no arguments."""
    if not says_none and (kind := fields.get("type")) not in (None, "function", "object"):
        raise MaskingError(
            f"{where} is of type {kind!r:.60}, and has no schema. Define it as a function."
        )
    advice = "Put a JSON Schema beside the name, as 'parameters', 'input_schema' or 'inputSchema'."
    for key, value in fields.items():
        if key in HARMLESS or key in WRAPPERS or "output" in str(key).lower():
            continue
        is_schema = key == "properties" or (isinstance(value, MAPPING) and "properties" in value)
        if is_schema and not says_none:
            raise MaskingError(f"{where} has a schema at /{key}, where it would be lost. {advice}")
        if value and (isinstance(value, Mapping | list | type) or _ARGUMENT_WORDS.search(str(key))):
            message = f"{where} is read as taking no arguments, and {key!r} is ignored. {advice}"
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
