"""Converts the message formats of the common APIs to the one that chat templates expect.

That one is OpenAI's Chat shape, with `content` as a string and a call's `arguments` as a dict.
What a message holds is used, or is listed here as harmless, or is refused or warned of by name.
"""

import json
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from masking.errors import MaskingError
from masking.formats.roles import NO_RESULT
from masking.formats.roles import Message as Message
from masking.formats.workarounds import REASONING_KEYS
from masking.prompt.results import TEXT_TYPES, render

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "model", "ai", "AIMessageChunk"), "assistant"),
    **dict.fromkeys(("tool", "function"), "tool"),
}
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_ID_KEYS = ("tool_call_id", "toolCallId", "call_id", "tool_use_id", "toolUseId", "id")
# Left in the message, for a template to read.
_KEPT = {"role", "content", "tool_calls", "tool_call_id", "name", "is_error", *REASONING_KEYS}
# An API's bookkeeping, which no model would have read.
_HARMLESS = {
    *("type", "id", "status", "phase", "annotations", "cache_control", "metadata", "parsed"),
    *("model", "usage", "stop_reason", "stop_sequence", "tool_name", "provider_specific_fields"),
    *("additional_kwargs", "response_metadata", "usage_metadata", "artifact", "example"),
    *("tool_call_chunks", "chunk_position", "finish_reason", "isError", *_ID_KEYS),
    *("reasoning_details", "thinking_blocks"),  # Signed copies of the reasoning.
}
_MEDIA_KEYS = ("audio", "images")
_PREFILL_KEYS = ("prefix", "partial")


class Paired(NamedTuple):
    call: int | None
    """The call's index in its turn. None if the result answers none, as after a rejected call."""
    result: Message | None
    """None if the call has none."""


def normalise(messages: Sequence[Any]) -> list[Message]:
    """What a template is given: `read_messages`, with each turn's results in its calls' order.

    Most templates write no ids, so only its position ties a result to its call.
    """
    ordered: list[Message] = []
    for message, pairs in with_results(read_messages(messages)):
        calls = message.get("tool_calls", []) if message else []
        ordered += [message] if message else []
        while pairs and not pairs[-1].result:
            pairs.pop()
        gaps_matter = all(call is not None for call, _ in pairs)
        for call, result in pairs:
            if result:
                ordered.append(result)
            elif call is not None and gaps_matter:  # Or the next result would take its place.
                function = calls[call]["function"]
                ordered.append(_result(NO_RESULT, calls[call].get("id"), function["name"], True))
    return ordered


def as_list(given: Any) -> Any:
    """Any sequence, array or column of a table as a list. All else stays as it is."""
    if isinstance(given, Sequence) and not isinstance(given, str | bytes):
        return list(given)
    names = ("tolist", "to_list", "to_pylist")  # numpy and pandas, polars, Arrow
    return next((getattr(given, name)() for name in names if hasattr(given, name)), given)


def read_messages(messages: Sequence[Any]) -> list[Message]:
    """New messages in the Chat shape."""
    if not isinstance(messages := as_list(messages), list) or not messages:
        raise MaskingError(
            "messages must be a list of one or more messages, such as "
            f"[{{'role': 'user', 'content': 'Hello'}}], not {messages!r:.60}."
        )
    read: list[list[Message]] = []  # The parts of each message.
    after_reasoning = False
    for i, given in enumerate(messages):
        try:
            fields = _fields(given)
            new = _messages(fields, is_last=i == len(messages) - 1)
        except _Unfit as error:
            raise MaskingError(f"messages[{i}] {error}") from None
        except RecursionError:
            raise MaskingError(f"messages[{i}] is nested too deeply. Pass it as text.") from None
        # The Responses API spreads one turn over several items: reasoning, text, then each call.
        goes_on = after_reasoning or fields.get("type") == "function_call"
        if goes_on and read and read[-1][0]["role"] == new[0]["role"] == "assistant":
            read[-1].append(new.pop(0))
        read += ([message] for message in new)
        after_reasoning = fields.get("type") == "reasoning"
    for first, *rest in read:
        if rest:
            _merge(first, *rest)
    return _with_turns_joined([first for first, *_ in read])


def _with_turns_joined(messages: list[Message]) -> list[Message]:
    """Merge consecutive assistant messages, from the first one whose call a result answers."""
    runs = [list(run) for _, run in groupby(messages, itemgetter("role"))]
    for said, results in pairwise(runs):
        if (said[0]["role"], results[0]["role"]) != ("assistant", "tool"):
            continue
        maker = {
            str(call["id"]): at
            for at, message in enumerate(said)
            for call in message.get("tool_calls", ())
            if "id" in call
        }
        answered = {str(result["tool_call_id"]) for result in results if "tool_call_id" in result}
        if places := [maker[call_id] for call_id in answered & maker.keys()]:
            _merge(*said[min(places) :])
            del said[min(places) + 1 :]
    return [message for run in runs for message in run]


def with_results(messages: Sequence[Message]) -> Iterator[tuple[Message | None, list[Paired]]]:
    """Each message that is no result, with the results after it. None leads any at the start."""
    starts = [i for i, message in enumerate(messages) if message["role"] != "tool"]
    if leading := messages[: starts[0] if starts else None]:
        yield None, _pair([], leading, set())
    earlier: set[str] = set()
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        calls = messages[start].get("tool_calls", [])
        yield messages[start], _pair(calls, messages[start + 1 : end], earlier)
        earlier.update(str(call["id"]) for call in calls if "id" in call)


def _pair(calls: list[Message], results: Sequence[Message], earlier: set[str]) -> list[Paired]:
    """Match results to calls: by id, or else by the tool's name, or else by position."""
    # Each way to match is a key, so that a turn of thousands of calls takes no quadratic time.
    waiting: dict[tuple[object, ...], deque[int]] = defaultdict(deque)
    for at, call in enumerate(calls):
        if "id" in call:
            waiting["id", str(call["id"])].append(at)
        for quoted in (False,) if "id" in call else (False, True):
            waiting["name", quoted, call["function"]["name"]].append(at)
            waiting["place", quoted].append(at)

    def keys(result: Message) -> list[tuple[object, ...]]:
        call_id, name = result.get("tool_call_id"), result.get("name")
        by_name = "name", bool(call_id), isinstance(name, str) and name
        return [("id", str(call_id)), by_name, ("place", bool(call_id))]

    pairs, strays = [Paired(at, None) for at in range(len(calls))], dict(enumerate(results))
    for way in zip(*map(keys, results), strict=True):
        for n in list(strays):
            fitting = waiting[way[n]]
            while fitting and n in strays:
                if not pairs[at := fitting.popleft()].result:
                    pairs[at] = Paired(at, strays.pop(n))
    for n, result in strays.items():
        if calls and (late := str(result.get("tool_call_id"))) in earlier:
            raise MaskingError(
                f"The result for {late!r} comes after a later turn's calls, and would be read as "
                "theirs. Move it to just after the turn that made its call."
            )
        pairs.insert(n, Paired(None, result))
    return pairs


class _Unfit(MaskingError):
    """An error in one message. Its text continues a sentence that starts with `messages[i]`."""


def _fields(given: object) -> dict[str, Any]:
    """A dict or an SDK's object as a new dict, without its empty fields."""
    fields = given.model_dump() if hasattr(given, "model_dump") else given
    if not isinstance(fields, Mapping):
        raise _Unfit(f"is {given!r:.60}. Pass a dict with a 'role' and 'content'.")
    # Pydantic validates an `Iterable` field, as OpenAI's types have, into a one-time iterator.
    lists = {key: list(value) for key, value in fields.items() if isinstance(value, Iterator)}
    if isinstance(given, MutableMapping):
        given.update(lists)  # So that the history still holds them at the next step.
    elif used := [key for key, items in lists.items() if not items]:
        raise _Unfit(f"has an iterator that is used up as its {used[0]!r}. Make that a list.")
    # pandas holds a list of calls or parts as an array of objects.
    lists |= {k: as_list(v) for k, v in fields.items() if str(getattr(v, "dtype", "")) == "object"}
    return {key: value for key, value in {**fields, **lists}.items() if value is not None}


def _messages(fields: dict[str, Any], is_last: bool) -> list[Message]:
    """Convert one message. It becomes several if it holds results, as Anthropic's do."""
    match fields:
        case {"type": "function_call"}:
            return [{"role": "assistant", "content": "", "tool_calls": [_call(fields)]}]
        case {"type": "function_call_output"}:
            return [_result(fields.get("output", ""), fields.get("call_id"))]
        case {"type": "reasoning"}:
            thought = _text(fields.get("content") or fields.get("summary", ""))
            return [{"role": "assistant", "content": "", "reasoning_content": thought}]
    named = fields.get("role", fields.get("type"))  # LangChain has the role under "type".
    role = _ROLES.get(named) if isinstance(named, str) else None
    if role is None:
        what = "role" if "role" in fields or named in (None, "message") else "type"
        raise _Unfit(f"has the {what} {fields.get(what)!r}. Use system, user, assistant or tool.")
    message = {**_from_langchain(fields), "role": role}
    if not is_last:  # A turn that others follow is over, however it began.
        message = {key: value for key, value in message.items() if key not in _PREFILL_KEYS}
    if role == "tool" and "parts" not in message:
        _check_keys(message)
        failed = any(map(message.get, ("is_error", "isError"))) or message.get("status") == "error"
        name = message.get("name", message.get("tool_name"))
        return [message | _result(message.get("content", ""), _answered(message), name, failed)]
    body = [message.pop(key) for key in ("content", "parts", "refusal") if key in message]
    calls = message.pop("tool_calls", None) or []
    if not isinstance(calls, list | tuple):
        raise _Unfit(f"has tool_calls={calls!r:.60}. Pass a list of calls.")
    calls = [
        _call(call) for call in (*calls, message.pop("function_call", None)) if call is not None
    ]
    _check_keys(message, is_empty=not body and not calls)
    message["content"] = ""
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message["reasoning_content"] = _text(reasoning)
    parts = [_part(part) for given in body if given != "" for part in _listed(given)]
    results = [part for part in parts if part.get("role") == "tool"]
    said = [part for part in parts if part.get("role") != "tool"]
    # LangChain repeats, under tool_calls, the calls that its content has as blocks.
    said = [part for part in said if part.get("tool_calls", [None])[0] not in calls]
    _merge(message, *said, {"tool_calls": calls})
    if "tool_calls" in message and role != "assistant":
        raise _Unfit(f"has a tool call under the role {named!r}. Give it the role 'assistant'.")
    return (
        [*results, message]
        if message["content"] or "tool_calls" in message or not results
        else results
    )


def _from_langchain(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields, with those that LangChain leaves among its `additional_kwargs`."""
    extra = fields.get("additional_kwargs")
    if not isinstance(extra, Mapping):
        return fields
    calls = () if fields.get("tool_calls") else ("tool_calls", "function_call")
    keys = [key for key in (*calls, "refusal", "reasoning_content") if not fields.get(key)]
    lifted = {key: extra[key] for key in keys if extra.get(key)}
    return fields | lifted | {"additional_kwargs": {k: extra[k] for k in extra if k not in lifted}}


def _answered(result: Message) -> Any:
    """The id of a result's call. Its `id` is the message's own."""
    return _id({**result, "id": None})


def _check_keys(message: Message, is_empty: bool = False) -> None:
    for key, value in message.items():
        holds_text = isinstance(value, str | list | tuple | Mapping)
        is_unset = not value if holds_text or isinstance(value, int | float) else False
        if key in _KEPT or key in _HARMLESS or is_unset:
            continue
        # An assistant's `audio` is the spoken form of its text.
        if key in _MEDIA_KEYS and (is_empty or key != "audio" or message["role"] != "assistant"):
            raise _Unfit(f"has {key!r}, but only text can go in the prompt. Describe it in words.")
        if key in _PREFILL_KEYS:
            raise _Unfit(
                f"has {key}={value!r:.20}, but a turn can't be continued: each starts with its "
                "choice's prefill. Remove the message, and ask for that start in a user's."
            )
        if is_empty and holds_text:
            raise _Unfit(f"has {key!r} and no 'content'. Put its text under 'content'.")
        warnings.warn(
            f"A message has the key {key!r}, which the model sees only if the chat template "
            "writes it. Put what it should read under 'content'.",
            stacklevel=2,
        )


def _merge(message: Message, *parts: Message) -> None:
    """Add the text, reasoning and calls of `parts` to a message's own."""
    for key in "content", "reasoning_content":
        if texts := [part[key] for part in (message, *parts) if part.get(key)]:
            message[key] = "\n".join(texts)
    # Some templates take any `tool_calls`, even an empty list, as a reason to drop the text.
    if calls := [call for part in (message, *parts) for call in part.get("tool_calls", ())]:
        message["tool_calls"] = calls


def _part(given: object) -> Message:
    """One part of a message's content, as the fields that it adds, or as a result's message."""
    is_record = isinstance(given, Mapping) or hasattr(given, "model_dump")
    part: Any = _fields(given) if is_record else given
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return {"content": text}
        case (
            {"type": "thinking", "thinking": thought}
            | {"type": "reasoning", "reasoning": thought}
            | {"type": "reasoning" | "reasoning_text" | "summary_text", "text": thought}
            | {"thought": True, "text": thought}
            | {"reasoningContent": {"reasoningText": {"text": thought}}}
        ):
            return {"reasoning_content": _text(thought)}
        case {"text": str(text), **rest} if rest.get("type", "text") in TEXT_TYPES:
            return {"content": text}
        case (  # Only their own API reads these.
            {"type": "redacted_thinking"}
            | {"cachePoint": _}
            | {"reasoningContent": {"redactedContent": _}}
        ):
            return {}
        case {"thoughtSignature": _} | {"thought_signature": _} if len(part) == 1:
            return {}
        case (
            ({"type": "tool_use" | "tool_call"} as call)
            | {"functionCall": call}
            | {"function_call": call}
            | {"toolUse": call}
        ):
            return {"tool_calls": [_call(call)]}
        case {"type": "tool_result"}:
            return _result(part.get("content") or "", _id(part), None, bool(part.get("is_error")))
        case {"toolResult": dict(result)}:
            blocks = [_bedrock_block(block) for block in _listed(result.get("content", []))]
            return _result(blocks or "", _id(result), None, result.get("status") == "error")
        case {"functionResponse": dict(result)} | {"function_response": dict(result)}:
            response = result.get("response", "")
            failed = isinstance(response, Mapping) and response.keys() == {"error"}
            return _result(response, _id(result), result.get("name"), failed)
    kind = part.get("type", next(iter(part), None)) if is_record else type(part).__name__
    raise _Unfit(
        f"has content of type {kind!r}, but only text can go in the prompt. "
        "Remove it, or describe it in words."
    )


def _bedrock_block(block: object) -> object:
    match block:
        case {"text": value} | {"json": value}:
            return {"type": "text", "text": render(value).text}
        case {"image": _}:
            return {"type": "image"}
    return block


def _listed(content: object) -> Sequence[object]:
    return content if isinstance(content, list | tuple) else [content]


def _text(content: object) -> str:
    return "\n".join(text for part in _listed(content) for text in map(str, _part(part).values()))


def _id(fields: Mapping[str, Any]) -> Any:
    return next(filter(None, map(fields.get, _ID_KEYS)), None)


def _result(content: object, call_id: Any, name: Any = None, failed: bool = False) -> Message:
    """A tool's message, worded as `Conversation.observe` words it."""
    text = content
    if not isinstance(text, str):
        try:
            text, reported, _ = render(content)
        except MaskingError as error:
            raise _Unfit(f"has a result that can't be shown. {error}") from None
        text, failed = f"Error: {text}" if reported else text, failed or reported
    if failed and not text.lower().startswith("error"):
        text = f"Error: {text}"
    known = {"tool_call_id": call_id, "name": name, "is_error": failed}
    return {
        "role": "tool",
        **{key: value for key, value in known.items() if value},
        "content": text,
    }


def _call(given: object) -> Message:
    call = _fields(given) if isinstance(given, Mapping) or hasattr(given, "model_dump") else {}
    match call:
        case {"function": {"name": str(name)} as function} | ({"name": str(name)} as function):
            values = (function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None)
            other = function.keys() - {*_ARGUMENT_KEYS, *_ID_KEYS, *_HARMLESS, "name", "index"}
            if (arguments := next(values, None)) is None and (
                lost := sorted(str(key) for key in other if _may_be_arguments(function[key]))
            ):
                raise _Unfit(f"calls {name!r} with {lost[0]!r}. Put the arguments in 'arguments'.")
            known = {"id": call_id} if (call_id := _id(call)) else {}
            function = {"name": name, "arguments": _arguments(arguments, name)}
            return {**known, "type": "function", "function": function}
    raise _Unfit(
        f"has a tool call without a name: {given!r:.60}. "
        "Write {'type': 'function', 'function': {'name': ..., 'arguments': {...}}}."
    )


def _may_be_arguments(value: object) -> bool:
    return not isinstance(value, int | float) and bool(value)


def _arguments(given: object, name: str) -> dict[str, Any]:
    def plain(value: Any) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        if (listed := as_list(value)) is not value:
            return listed
        return value.model_dump() if hasattr(value, "model_dump") else str(value)

    try:
        text = given if isinstance(given, str) else json.dumps(given, default=plain)
        arguments = json.loads("{}" if text.strip() in ("", "null") else text)
    except (TypeError, ValueError):
        arguments = None
    if not isinstance(arguments, dict):
        raise _Unfit(
            f"calls {name!r} with the arguments {given!r:.60}. "
            "Pass a dict, or the JSON text of an object."
        )
    return arguments
