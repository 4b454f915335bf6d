"""Renders a tool's result as text. Equal values give equal text, in every process."""

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from datetime import date, time
from enum import Enum
from typing import Any, NamedTuple

from pydantic import BaseModel

from masking.errors import MaskingError
from masking.formats.workarounds import JsonText
from masking.prompt.exceptions import ADDRESS, describe

Keep = Callable[[bytes], str]
"""Puts binary data in a file, and returns the file's path."""

TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPES = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
_PAYLOAD_KEYS = {"data", "source", "base64", "file_id", *_MEDIA_TYPES}
# What the APIs put on a content block beside its content. A record with any other key is a
# tool's own data that happens to have a "type" too.
_BLOCK_KEYS = {"type", "annotations", "_meta", "meta", "cache_control", "citations", "logprobs"}
_MEDIA_KEYS = {*_BLOCK_KEYS, "url", "path", "detail", "mimeType", "mime_type", "id"}
_URL = re.compile(r"https?://\S{1,2000}", re.IGNORECASE)
_URL_KEYS = ("url", "uri", "source", "source_url", "link", "href")
_ONLY_IN_MCP = {"structuredContent", "structured_content", "isError", "is_error"}
_MCP_KEYS = {"content", "_meta", "meta", "resultType", "result_type", "data", *_ONLY_IN_MCP}


class Rendered(NamedTuple):
    text: str
    failed: bool
    source: str | None


def render(result: object, keep: Keep | None = None) -> Rendered:
    """A result's text, whether it reports a failure, and the URL that it says it came from."""
    if isinstance(result, BaseException):
        return Rendered(well_formed(describe(result)), True, None)
    try:
        value = _plain(result, keep)
        failed = _is_failure(value)
        if not _is_mcp_result(value):
            return Rendered(well_formed(_text(value)), failed, find_url(value))
        content = value.get("content") or ""
        structured = value.get("structuredContent", value.get("structured_content"))
        text = _text(content)
        # Servers are asked to repeat the data as text, but some give a summary, or nothing.
        if structured is not None and not _is_repeated(structured, content):
            text = f"{text}\n{_text(structured)}" if text.strip() else _text(structured)
        source = find_url(structured) or find_url(content)
        return Rendered(well_formed(text), _says_error(value), source)
    except (RecursionError, ValueError) as error:
        raise MaskingError(
            f"This {type(result).__name__} can't be written as JSON ({error}). Pass it as text."
        ) from None


def find_url(value: object) -> str | None:
    """The web address that a result or a call's arguments give for their subject."""
    match value:
        case {"resource": resource} if isinstance(resource, dict):
            return find_url(resource)
        case dict():
            candidates = (value.get(key) for key in _URL_KEYS)
            return next((c for c in candidates if isinstance(c, str) and _URL.fullmatch(c)), None)
        case [*blocks] if _are_blocks(blocks):
            return next(filter(None, map(find_url, blocks)), None)
    return None


def well_formed(text: str) -> str:
    """Spell out lone surrogates, which no tokenizer or UTF-8 file takes."""
    spelled = text.encode(errors="backslashreplace").decode()
    return JsonText(spelled) if isinstance(text, JsonText) else spelled


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    blocks = value if isinstance(value, list) else [value]
    if _are_blocks(blocks):
        return "\n".join(_block_text(block) or "" for block in blocks)
    return _json(value)


def _json(value: Any) -> str:
    return JsonText(json.dumps(value, ensure_ascii=False, sort_keys=True))


def _plain(value: Any, keep: Keep | None) -> Any:
    """`value` in JSON's types, with placeholders for what isn't text."""
    match value:
        case Enum():
            return _plain(value.value, keep)
        case None | str() | int() | float():
            return value
        case bytes() | bytearray() | memoryview():
            return _bytes_text(bytes(value), keep)
        case BaseModel():
            return _plain(value.model_dump(by_alias=True), keep)
        case Mapping():
            return _without_media(_record(value.items(), keep))
        case list():
            return [_plain(item, keep) for item in value]
        case _ if (names := _field_names(value)) is not None:
            return _record(zip(names, value, strict=False), keep)
        case Sequence() | Iterator() | MappingView():
            items = [_plain(item, keep) for item in value]  # type: ignore[union-attr]
            # A database's cursor knows the names of the columns that its plain tuples lack.
            columns = getattr(value, "description", None) if hasattr(value, "fetchall") else None
            names = [column[0] for column in columns or ()]
            return [
                _record(zip(names, row, strict=True), keep) if names and type(row) is list else row
                for row in items
            ]
        case Set():
            return sorted((_plain(item, keep) for item in value), key=_json)
        case date() | time():
            return value.isoformat()
        case BaseException():
            return describe(value)
    return _plain_object(value, keep)


def _record(fields: Iterable[tuple[Any, Any]], keep: Keep | None) -> dict[str, Any]:
    """Named values as a dict. A name that repeats, as after a join in SQL, gets a number."""
    record: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for name, value in fields:
        key = name = _text(_plain(name, keep))
        while key in record:
            seen[name] += 1
            key = f"{name} ({seen[name] + 1})"
        record[key] = _plain(value, keep)
    return record


def _field_names(row: Any) -> Sequence[Any] | None:
    """The names of a row's values: a named tuple's, a database row's, a pandas or NumPy row's."""
    if isinstance(row, type) or not hasattr(row, "__getitem__"):
        return None
    if isinstance(row, Sequence) and hasattr(row, "_fields"):
        return tuple(row._fields)
    if getattr(row, "shape", None) == ():
        return getattr(getattr(row, "dtype", None), "names", None)
    is_row = isinstance(row, Sequence) or getattr(row, "ndim", None) == 1
    names = list(row.keys()) if is_row and callable(getattr(row, "keys", None)) else None
    return None if names == list(range(len(names or ()))) else names  # Positions aren't names.


def _plain_object(value: Any, keep: Keep | None) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: _plain(getattr(value, f.name), keep) for f in dataclasses.fields(value)}
    if type(value).__module__.startswith("PIL."):
        return "[image]"
    if hasattr(value, "columns") and hasattr(value, "iterrows"):  # A table of pandas.
        numbered = value.index.names == [None] and value.index.dtype == int
        table = value if numbered else value.reset_index(allow_duplicates=True)
        rows = table.itertuples(index=False, name=None)
        return [_record(zip(table.columns, row, strict=True), keep) for row in rows]
    if getattr(getattr(value, "dtype", None), "names", None):  # `tolist` would drop the names.
        return [_plain(row, keep) for row in value]
    for method in "tolist", "to_dicts", "to_pylist":  # NumPy and torch, Polars, Arrow.
        if callable(getattr(value, method, None)):
            return _plain(getattr(value, method)(), keep)
    text = str(value)
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    public = {k: getattr(value, k) for k in names if k[:1] != "_" and hasattr(value, k)}
    if public and text == object.__repr__(value):
        return _plain(public, keep)
    return ADDRESS.sub("", text)


def _bytes_text(data: bytes, keep: Keep | None) -> str:
    try:
        if b"\0" not in data:
            return data.decode()
    except UnicodeDecodeError:
        pass
    return f"[binary data, {len(data)} bytes{f', in {keep(data)}' if keep else ''}]"


def _without_media(value: dict[str, Any]) -> dict[str, Any]:
    """Turn a content block of MCP, OpenAI or Anthropic that holds media into a text block."""
    match value:
        case {"type": str(kind)} if kind in _MEDIA_TYPES and _is_media(value):
            source = value.get("source")
            kind, media = _MEDIA_TYPES[kind], source if isinstance(source, dict) else value
        case {"type": "resource", "resource": {"blob": str()} as media}:
            kind = "resource"
        case _:
            return value
    keys = ("uri", "url", "path", "mimeType", "mime_type", "media_type")
    details = [media[k] for k in keys if media.get(k) and not str(media[k]).startswith("data:")]
    label = f"{kind}: {', '.join(map(str, details))}" if details else kind
    return {"type": "text", "text": f"[{label}]"}


def _is_media(block: dict[str, Any]) -> bool:
    """Whether a block holds media, and isn't a tool's own record with a "type" like "video"."""
    match block:
        case (
            {"type": "image" | "audio", "data": str()}
            | {"base64": str()}
            | {"source": {"type": "base64"}}
            | {"type": "image_url" | "input_image", "image_url": _}
        ):
            return True
        case {"data": dict() | list()} | {"source": str()}:
            return False
    others = block.keys() - _MEDIA_KEYS
    return others <= _PAYLOAD_KEYS if others else "id" not in block


def _is_mcp_result(value: Any) -> bool:
    if not isinstance(value, dict) or not value.keys() <= _MCP_KEYS:
        return False
    content = value.get("content")
    if value.keys() & _ONLY_IN_MCP:
        structured = value.get("structuredContent", value.get("structured_content"))
        # FastMCP's client repeats the structured content as "data".
        if structured is None and value.get("data") is not None:
            return False
        return isinstance(content, list | str) or (content is None and structured is not None)
    return "data" not in value and isinstance(content, list) and _are_blocks(content)


def _is_failure(value: Any) -> bool:
    """Whether a result is in one of the APIs' shapes for a call that failed."""
    match value:
        case {"jsonrpc": _, "error": dict()}:
            return True
        case {"jsonrpc": _, "result": inner}:
            return _is_failure(inner)
        case {"content": _, "status": "error"} if value.keys() & {"toolUseId", "tool_call_id"}:
            return True
    return isinstance(value, dict) and "content" in value and _says_error(value)


def _says_error(result: dict[str, Any]) -> bool:
    return bool(result.get("isError") or result.get("is_error"))


def _is_repeated(structured: Any, content: Any) -> bool:
    """Whether content blocks hold exactly this data: as one text, or a block for each item."""
    texts = [*map(_text, content if isinstance(content, list) else [content])]
    values = [*map(_parsed, texts)]
    readings = {*map(_json, (*texts, *values, texts, values))}
    # The SDKs put a value that is no object under this key, which says nothing of its own.
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    return _json(structured) in readings or (is_wrapped and _json(structured["result"]) in readings)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _are_blocks(values: list[Any]) -> bool:
    return bool(values) and all(_block_text(value) is not None for value in values)


def _block_text(block: object) -> str | None:
    """The text of a content block, or None for data that only looks a little like one."""
    match block:
        case {"type": str(kind), "text": str(text), **rest} if kind in TEXT_TYPES:
            is_langchains = str(rest.get("id")).startswith("lc_")
            return text if rest.keys() <= _BLOCK_KEYS or is_langchains else None
        case {"type": "resource", "resource": {"uri": uri, "text": str(text)}}:
            return f"[resource: {uri}]\n{text}"
        case {"type": "resource_link", "uri": uri, "name": name}:
            return f"[resource: {name}, {uri}]"
    return None
