"""Chat messages in the many shapes that people write, brought to the one that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from masking.errors import MaskingError
from masking.prompt.results import TEXT_TYPES, render

Message: TypeAlias = dict[str, Any]

_ROLES = {"developer": "system", **{role: role for role in ("system", "user", "assistant", "tool")}}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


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
    message |= _result(content, where) if role == "tool" else {"content": _text(content, where)}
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
        case {"text": str(text), **rest} if rest.get("type", "text") in TEXT_TYPES:
            return text
    return None


def _result(content: object, where: str) -> Message:
    """The fields of a tool's message, worded as `Conversation.observe` words them."""
    if isinstance(content, str):
        return {"content": content}
    try:
        text, failed, _ = render(content)
    except MaskingError as error:
        raise MaskingError(f"{where}: {error}") from None
    return {"content": f"Error: {text}", "is_error": True} if failed else {"content": text}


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
