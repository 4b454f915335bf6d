"""The dialect of OpenAI's chat completions. Each field is honoured, refused or harmless."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Iterator
from secrets import token_hex
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from masking.endpoint.dialect import (
    MAX_TOOLS,
    Count,
    Dialect,
    Extension,
    Fields,
    Piece,
    Query,
    Salt,
    Share,
    read_body,
)
from masking.endpoint.errors import invalid
from masking.endpoint.foreign import FOREIGN, Unsupported, refuse_unsupported
from masking.endpoint.reply import Reply, token_counts
from masking.engine.core import Request
from masking.formats.template import REASONING_KEYS
from masking.turn import ReasoningDelta, TextDelta, ToolCall

MAX_MESSAGES = 4096
MAX_CHOICES = 8
DEFAULT_MAX_TOKENS = 4096

# Bookkeeping and hints about speed, which change no completion.
_HARMLESS = {
    *("user", "safety_identifier", "metadata", "service_tier", "prediction"),
    *("prompt_cache_retention", "prompt_cache_options"),
}
_UNSUPPORTED: Unsupported = {
    "functions": (([],), "Send them as tools."),
    "function_call": ((), "Send it as tool_choice."),
    "modalities": ((["text"], []), "The model writes text only."),
    "audio": ((), "The model writes text only."),
    "store": ((False,), "Completions aren't kept, so leave it out."),
    "verbosity": (("medium",), "Ask for a length in the system prompt."),
    "moderation": ((), "Run a moderation model beside this one."),
    "web_search_options": ((), "Offer a search tool of your own."),
}
# The library reads a message, and refuses or warns of its other keys. The log names those too.
_MESSAGE_FIELDS = {
    *("role", "content", "parts", "name", "tool_calls", "tool_call_id", "function_call"),
    *("refusal", "audio", "annotations", "parsed", "is_error", *REASONING_KEYS),
}
_AS_THEY_ARE = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "logprobs", "top_logprobs"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
}
_THINKING_BUDGETS: dict[str, bool | int] = {
    "none": False,
    "minimal": 64,
    "low": 256,
    "medium": 1024,
    **dict.fromkeys(("high", "xhigh", "max"), True),
}

Penalty = Annotated[float, Field(ge=-2, le=2)]


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    strict: bool = False
    document: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def lacks_its_schema(self) -> bool:
        """A schema in the wrong place would be ignored, and any object would pass for an answer."""
        inner = self.json_schema
        beside = any(isinstance(value, dict) for value in (self.model_extra or {}).values())
        if self.type != "json_schema":
            return bool(inner or beside)
        return inner is None or bool(inner.model_extra and "document" not in inner.model_fields_set)


class ChatRequest(Fields):
    """What a client asks for. Messages, tools and `tool_choice` are left to the library to read."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    model: str = ""
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] = "none"
    masking: Extension = Extension()

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16)] = Field([])
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: str | None = None

    # Not OpenAI's, but clients of other local servers send them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    cache_salt: Salt | None = None

    def query(self) -> Query:
        ours, wanted = self.masking, self.response_format
        answer = {"type": "object"} if wanted.type == "json_object" else None
        if wanted.type == "json_schema" and wanted.json_schema:
            answer, about = wanted.json_schema.document, wanted.json_schema.description
            if about and about != answer.get("description"):
                answer = {
                    **answer,
                    "description": f"{about}\n{answer.get('description', '')}".strip(),
                }
        # A named function is called once, and clients of structured output count on that.
        named = isinstance(self.tool_choice, dict) and self.tool_choice.get("type") == "function"
        in_messages = {key for message in self.messages for key in message} - _MESSAGE_FIELDS
        unknown = {*_unknown(self), *(f"messages[].{key}" for key in in_messages)}
        messages = [_with_readable_calls(message) for message in self.messages]
        if any(new is not old for new, old in zip(messages, self.messages, strict=True)):
            unknown.add("messages[].tool_calls[].function.arguments")
        return Query(
            messages=messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            max_calls=(ours.max_calls or (1 if named else None)) if self.parallel_tool_calls else 1,
            think=_THINKING_BUDGETS[self.reasoning_effort] if ours.think is None else ours.think,
            answer=answer,
            masking=ours,
            options=self._options(),
            max_tokens=self.max_completion_tokens or self.max_tokens or DEFAULT_MAX_TOKENS,
            copies=self.n,
            stream=self.stream,
            conversation=self.prompt_cache_key,
            ignored=sorted(unknown - _HARMLESS - _UNSUPPORTED.keys() - FOREIGN.keys()),
        )

    def _options(self) -> dict[str, Any]:
        options = self.model_dump(include=_AS_THEY_ARE) | {
            "stop": [text for text in self.stop if text],
            "max_masked_mass": self.masking.max_masked_mass,
            "cache_salt": "/".join(filter(None, (self.masking.cache_salt, self.cache_salt)))
            or None,
        }
        # OpenAI's API samples by default, so a client that shapes the sampling expects some.
        if (self.top_k or 0) > 0 or self.min_p or self.top_p not in (None, 1) or self.n > 1:
            options["do_sample"] = True
        return {name: value for name, value in options.items() if value is not None}


class ChatCompletions(Dialect):
    path = "/v1/chat/completions"

    def __init__(self, body: bytes, model: str) -> None:
        super().__init__(body, model)
        asked = read_body(body, ChatRequest)
        _refuse_unsupported(asked)
        self.query, self._with_usage = asked.query(), asked.stream_options.include_usage
        self._head = {
            "id": f"chatcmpl-{token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._calls_sent: Counter[int] = Counter()

    def opening(self, request: Request) -> str:
        self._request = request
        return "".join(self._delta(n, {"role": "assistant"}) for n in range(self.query.copies))

    def event(self, index: int, piece: Piece) -> str:
        match piece:
            case TextDelta(text):
                return self._delta(index, {"content": text})
            case ReasoningDelta(text):
                return self._delta(index, {"reasoning_content": text})
            case ToolCall(id=id, name=name, arguments=arguments):
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                call = {"index": self._calls_sent[index], "id": id, "type": "function"}
                self._calls_sent[index] += 1
                return self._delta(index, {"tool_calls": [{**call, "function": function}]})
        last = self._delta(index, {}, **_ending(piece))
        return self._delta(index, {"refusal": piece.refusal}) + last if piece.refusal else last

    def closing(self) -> str:
        usage = self._chunk(choices=[], usage=self._usage()) if self._with_usage else ""
        return usage + "data: [DONE]\n\n"

    def whole(self) -> dict[str, Any]:
        choices = [
            {"index": index, "message": {**reply.to_openai(), "refusal": reply.refusal}}
            | _ending(reply)
            for index, reply in sorted(self.turns.items())
        ]
        return self._head | {
            "object": "chat.completion",
            "choices": choices,
            "usage": self._usage(),
        }

    def _usage(self) -> dict[str, Any]:
        prompt, cached, written, thought = token_counts(self._request, self.turns)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }

    def _chunk(self, **fields: Any) -> str:
        usage = {"usage": None} if self._with_usage else {}
        chunk = self._head | {"object": "chat.completion.chunk"} | usage | fields
        return f"data: {json.dumps(chunk)}\n\n"

    def _delta(self, index: int, delta: dict[str, Any], **last: Any) -> str:
        choice = {"index": index, "delta": delta, "finish_reason": None, "logprobs": None}
        return self._chunk(choices=[choice | last])


def _ending(reply: Reply) -> dict[str, Any]:
    """Of OpenAI's reasons, `content_filter` is the one for output that the server held back."""
    logprobs = {"content": reply.text_logprobs, "refusal": None, "other": reply.other_logprobs}
    return {
        "finish_reason": "content_filter" if reply.refusal else reply.finish,
        "logprobs": None if reply.logprobs is None else logprobs,
    }


def _refuse_unsupported(request: ChatRequest) -> None:
    refuse_unsupported(request.model_extra, _UNSUPPORTED)
    request.masking.refuse_unknown()
    if request.response_format.lacks_its_schema:
        cause = "Write {'type': 'json_schema', 'json_schema': {'name': ..., 'schema': {...}}}."
        raise invalid("response_format.json_schema", cause)
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "It needs logprobs to be true.")


def _unknown(fields: BaseModel, path: str = "") -> Iterator[str]:
    yield from (path + name for name in fields.model_extra or ())
    for name in type(fields).model_fields:
        if isinstance(inner := getattr(fields, name), BaseModel):
            yield from _unknown(inner, f"{path}{name}.")


def _with_readable_calls(message: dict[str, Any]) -> dict[str, Any]:
    """With `{}` for a past call's arguments that are cut off. A client can't mend its past."""

    def readable(call: Any) -> Any:
        match call:
            case {"function": {"arguments": given} as function} if not _is_object(given):
                return {**call, "function": {**function, "arguments": "{}"}}
        return call

    calls = message.get("tool_calls")
    if not isinstance(calls, list) or all(readable(call) is call for call in calls):
        return message
    return {**message, "tool_calls": [*map(readable, calls)]}


def _is_object(given: Any) -> bool:
    try:
        return isinstance(json.loads(given) if isinstance(given, str) else given, dict)
    except (ValueError, RecursionError):
        return False
