"""The dialect of OpenAI's chat completions. Each field is honoured, refused or harmless."""

from __future__ import annotations

import json
import time
from collections import Counter
from secrets import token_hex
from typing import Annotated, Any, Literal

from pydantic import Field

from masking.endpoint.dialect import (
    MAX_TOOLS,
    Count,
    Dialect,
    Fields,
    Found,
    Piece,
    Query,
    read_body,
)
from masking.endpoint.errors import invalid
from masking.endpoint.fields import (
    MAX_CHOICES,
    MAX_MESSAGES,
    Alternatives,
    Asked,
    Effort,
    NamedSchema,
    StreamOptions,
    is_object,
)
from masking.endpoint.foreign import Unsupported, refuse_unsupported
from masking.endpoint.reply import Reply, token_counts
from masking.endpoint.scored import ScoredDelta
from masking.endpoint.store import Caller
from masking.engine.core import Request
from masking.formats.workarounds import REASONING_KEYS
from masking.turn import ReasoningDelta, TextDelta, ToolCall

DEFAULT_MAX_TOKENS = 4096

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


class ChatRequest(Asked):
    """What a client asks for. Messages, tools and `tool_choice` are left to the library to read."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Effort | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: str | None = None

    def query(self) -> Query:
        ours, wanted = self.masking, self.response_format
        answer = {"type": "object"} if wanted.type == "json_object" else None
        if wanted.type == "json_schema" and wanted.json_schema:
            answer = wanted.json_schema.described
        # A named function is called once, and clients of structured output count on that.
        named = isinstance(self.tool_choice, dict) and self.tool_choice.get("type") == "function"
        in_messages = {key for message in self.messages for key in message} - _MESSAGE_FIELDS
        unknown = [*self.ignored(_UNSUPPORTED), *(f"messages[].{key}" for key in in_messages)]
        messages = [_with_readable_calls(message) for message in self.messages]
        if any(new is not old for new, old in zip(messages, self.messages, strict=True)):
            unknown.append("messages[].tool_calls[].function.arguments")
        logprobs = {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        return Query(
            messages=messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            max_calls=self.max_calls(parallel=self.parallel_tool_calls, named=named),
            **self.think(self.reasoning_effort),
            answer=answer,
            masking=ours,
            options=self.options(self.n) | logprobs,
            max_tokens=self.max_completion_tokens or self.max_tokens or DEFAULT_MAX_TOKENS,
            sets_max_tokens=bool(self.max_completion_tokens or self.max_tokens),
            copies=self.n,
            stream=self.stream,
            conversation=self.prompt_cache_key,
            ignored=sorted(unknown),
        )


class ChatCompletions(Dialect):
    path = "/v1/chat/completions"

    def __init__(self, body: bytes, model: str, caller: Caller | None = None) -> None:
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
        self._logprobs_sent: Counter[int] = Counter()

    def opening(self, request: Request) -> str:
        self._request = request
        return "".join(self._delta(n, {"role": "assistant"}) for n in range(self.query.copies))

    def event(self, index: int, piece: Piece) -> str:
        assert not isinstance(piece, Found)
        match piece:
            case ScoredDelta(text, tokens):
                self._logprobs_sent[index] += len(tokens)
                logprobs = {"content": tokens, "refusal": None}
                return self._delta(index, {"content": text}, logprobs=logprobs)
            case TextDelta(text):
                return self._delta(index, {"content": text})
            case ReasoningDelta(text):
                return self._delta(index, {"reasoning_content": text})
            case ToolCall(id=id, name=name, arguments=arguments):
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                call = {"index": self._calls_sent[index], "id": id, "type": "function"}
                self._calls_sent[index] += 1
                return self._delta(index, {"tool_calls": [{**call, "function": function}]})
        last = self._delta(index, {}, **_ending(piece, self._logprobs_sent[index]))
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


def _ending(reply: Reply, logprobs_sent: int = 0) -> dict[str, Any]:
    """Of OpenAI's reasons, `content_filter` is the one for output that the server held back."""
    unsent = reply.text_logprobs[logprobs_sent:]
    logprobs = {"content": unsent, "refusal": None, "other": reply.other_logprobs}
    return {
        "finish_reason": "content_filter" if reply.refusal else reply.finish,
        "logprobs": None if reply.logprobs is None else logprobs,
    }


def _refuse_unsupported(request: ChatRequest) -> None:
    refuse_unsupported(request.model_extra, _UNSUPPORTED)
    if request.response_format.lacks_its_schema:
        cause = "Write {'type': 'json_schema', 'json_schema': {'name': ..., 'schema': {...}}}."
        raise invalid("response_format.json_schema", cause)
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "It needs logprobs to be true.")


def _with_readable_calls(message: dict[str, Any]) -> dict[str, Any]:
    """With `{}` for a past call's arguments that are cut off. A client can't mend its past."""

    def readable(call: Any) -> Any:
        match call:
            case {"function": {"arguments": given} as function} if not is_object(given):
                return {**call, "function": {**function, "arguments": "{}"}}
        return call

    calls = message.get("tool_calls")
    if not isinstance(calls, list) or all(readable(call) is call for call in calls):
        return message
    return {**message, "tool_calls": [*map(readable, calls)]}
