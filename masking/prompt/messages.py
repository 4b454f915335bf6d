"""Chat messages in the many shapes that people write, brought to the one that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from masking.errors import MaskingError

Message: TypeAlias = dict[str, Any]

_ROLES = {"developer": "system", **{role: role for role in ("system", "user", "assistant", "tool")}}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
_PAYLOAD_KEYS = {"data", "source", "base64", "file_id", *_MEDIA_PARTS}
# A record with other keys than these is a tool's own data, which merely has a "type" too.
_PART_KEYS = {
    *("type", "text", "url", "path", "detail", "mimeType", "mime_type", "id"),
    *("annotations", "_meta", "meta", "cache_control", "citations", "logprobs"),
}
_MCP_RESULT_KEYS = {
    *("content", "structuredContent", "structured_content", "isError", "is_error"),
    *("_meta", "meta", "resultType", "result_type"),
}


def normalise(messages: Sequence[Any]) -> list[Message]:
    """New messages, each with a known role, `content` as a string and `arguments` as a dict."""
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise MaskingError(
            "messages must be a list of one or more messages, such as "
            f"[{{'role': 'user', 'content': 'Hello'}}], not {messages!r:.60}."
        )
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _message(given: object, where: str) -> Message:
    fields = _plain(given)
    if not isinstance(fields, Mapping):
        raise MaskingError(f"{where} is {given!r:.60}. Pass a dict with a 'role' and 'content'.")
    message = {key: value for key, value in fields.items() if value is not None}
    role = _ROLES.get(message["role"]) if isinstance(message.get("role"), str) else None
    if role is None:
        raise MaskingError(
            f"{where} has the role {message.get('role')!r}. Use system, user, assistant or tool."
        )
    content = message.get("content", "")
    message["role"] = role
    message["content"] = _result(content, where) if role == "tool" else _text(content, where)
    # Some templates take any `tool_calls`, even an empty list, as a reason to drop the text.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise MaskingError(f"{where} has tool_calls={calls!r:.60}. Pass a list of calls.")
        message["tool_calls"] = [_call(call, where) for call in calls]
    if reasoning := next(filter(None, map(message.get, _REASONING_KEYS)), None):
        message["reasoning_content"] = _text(reasoning, where)
    return message


def _plain(value: Any) -> Any:
    """A dict for an SDK's object, and anything else as it is."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _text(content: object, where: str) -> str:
    texts = []
    for part in map(_plain, content if isinstance(content, list | tuple) else [content]):
        text = part if isinstance(part, str) else _part_text(part)
        if text is None:
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise MaskingError(
                f"{where} has content of type {kind!r}, but only text can go in the prompt. "
                "Remove it, or describe it in words."
            )
        texts.append(text)
    return "\n".join(texts)


def _part_text(part: object) -> str | None:
    match part:
        case {"text": str(text), **rest} if rest.get("type", "text") in _TEXT_PARTS:
            return text
    return None


def _result(content: object, where: str) -> str:
    """A tool's result: its text parts with a placeholder for each image, or else its JSON."""
    if isinstance(content, str):
        return content
    parts = [_plain(part) for part in (content if isinstance(content, list | tuple) else [content])]
    match parts:
        case [{"content": [*inner]} as whole] if whole.keys() <= _MCP_RESULT_KEYS:
            parts = [_plain(part) for part in inner]
    if not any(_result_part(part) is not None for part in parts):
        return _json(content, where)
    texts = [part if isinstance(part, str) else _result_part(part) for part in parts]
    return "\n".join(_json(p, where) if t is None else t for p, t in zip(parts, texts, strict=True))


def _result_part(part: object) -> str | None:
    match part:
        case {"type": "resource", "resource": {"blob": str()}}:
            return "[resource]"
        case {"type": str(kind), **rest} if kind in _MEDIA_PARTS:
            if rest.keys() & _PAYLOAD_KEYS or rest.keys() <= _PART_KEYS:
                return f"[{_MEDIA_PARTS[kind]}]"
        case {"type": str(), **rest} if rest.keys() <= _PART_KEYS:
            return _part_text(part)
    return None


def _call(given: object, where: str) -> dict[str, Any]:
    call = _plain(given)
    match call:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            arguments = _arguments(function.get("arguments"), f"The call to {name!r} in {where}")
            known = {"id": call["id"]} if call.get("id") else {}
            return {**known, "type": "function", "function": {"name": name, "arguments": arguments}}
    raise MaskingError(
        f"{where} has a tool call without a name: {given!r:.60}. "
        "Write {'type': 'function', 'function': {'name': ..., 'arguments': {...}}}."
    )


def _arguments(given: object, where: str) -> dict[str, Any]:
    text = given if isinstance(given, str) else _json({} if given is None else given, where)
    try:
        arguments = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise MaskingError(
            f"{where} has the arguments {text!r:.60}. Pass a dict, or the JSON text of an object."
        )
    return arguments


def _json(value: object, where: str) -> str:
    def convert(inner: object) -> object:
        if isinstance(inner, Mapping):
            return dict(inner)
        return str(inner) if (plain := _plain(inner)) is inner else plain

    try:
        return json.dumps(value, ensure_ascii=False, default=convert)
    except (TypeError, ValueError, RecursionError) as error:
        raise MaskingError(f"{where} can't be written as JSON: {error}. Pass it as text.") from None
