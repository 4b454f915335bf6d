"""The dialect of Anthropic's Messages API. `blocks` reads its tools and its history."""

from __future__ import annotations

import json
from secrets import token_hex
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from masking.endpoint.blocks import Block, Conversion
from masking.endpoint.dialect import (
    MAX_TOOLS,
    Count,
    Dialect,
    Fields,
    Found,
    Piece,
    Query,
    named_event,
    read_body,
)
from masking.endpoint.errors import ApiError, TooLong, invalid
from masking.endpoint.fields import MAX_MESSAGES, THINKING_BUDGETS, Asked, Effort, Stops
from masking.endpoint.foreign import Unsupported, refuse_unsupported
from masking.endpoint.reply import Reply, token_counts
from masking.endpoint.store import Caller
from masking.engine.core import Request
from masking.turn import ReasoningDelta, TextDelta, ToolCall

# Claude Code asks for adaptive thinking and this effort at every step, however small.
_BUDGETS = THINKING_BUDGETS | {"high": 4096}
_HARMLESS = {
    *("cache_control", "context_management", "speed", "inference_geo", "diagnostics"),
    *("thinking.display", "thinking.block_binding"),
}
_UNSUPPORTED: Unsupported = {
    "container": ((), "Offer a tool of your own."),
    "compaction": ((), "Have the client compact its history."),
    "n": ((1,), "Send a request for each."),
}
_THREAD_NOT_FOUND = "thread_not_found"
_NAMES = {"response_format": "output_config.format"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_openai(self) -> str | dict[str, Any]:
        if (self.type == "tool") != (self.name is not None):
            raise invalid("tool_choice", "To name a tool, write {'type': 'tool', 'name': ...}.")
        if self.type == "tool":
            return {"type": "function", "name": self.name}
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class Format(Fields):
    type: Literal["json_schema"]
    document: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort = "high"
    format: Format | None = None


class Thread(Fields):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class CountRequest(Asked):
    messages: Annotated[list[Block], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Any = ""
    tools: Annotated[list[Block], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    stop_sequences: Stops = Field([])
    max_tokens: Count = 1
    metadata: dict[str, Any] = Field({})
    thread: Thread | None = None

    def with_past(self, caller: Caller | None) -> Self:
        """A request that continues a thread brings only its new messages."""
        if not self.thread or self.thread.type == "create":
            return self
        past = caller and caller.store.get(caller.tenant, self.thread.previous_message_id)
        if not isinstance(past, dict):
            message = "thread: No such message is kept for this key, or no longer. Start anew."
            raise ApiError(404, message, "thread", _THREAD_NOT_FOUND)
        if len(messages := [*past.pop("messages"), *self.messages]) > MAX_MESSAGES:
            raise invalid("messages", f"With the thread's, there are over {MAX_MESSAGES:,}.")
        kept = {name: value for name, value in past.items() if name not in self.model_fields_set}
        return self.model_copy(update={**kept, "messages": messages})

    def query(self) -> Query:
        refuse_unsupported(self.model_extra, _UNSUPPORTED)
        read, choice, wanted = Conversion(self.tools), self.tool_choice, self.output_config
        parallel, options = not choice.disable_parallel_tool_use, self.options()
        return Query(
            messages=read.messages(self.system, self.messages),
            tools=read.definitions,
            tool_choice=choice.as_openai(),
            max_calls=self.max_calls(parallel=parallel, named=choice.type == "tool"),
            **self._thinking(),
            answer=wanted.format.document if wanted.format else None,
            masking=self.masking,
            options=options | {"stop": [*filter(None, self.stop_sequences), *options["stop"]]},
            max_tokens=self.max_tokens,
            copies=1,
            stream=self.stream,
            conversation=str(self.metadata.get("user_id") or "") or None,
            ignored=self.ignored([*_HARMLESS, *_UNSUPPORTED]),
            left_out=read.left_out,
            search=read.search,
        )

    def _thinking(self) -> dict[str, Any]:
        if not self.thinking or self.thinking.type == "disabled":
            return self.think("none" if self.thinking else None)
        budget, effort = self.thinking.budget_tokens, self.output_config.effort
        return self.think(None, budget) if budget else self.think(effort, _BUDGETS[effort])


class MessagesRequest(CountRequest):
    max_tokens: Count


class Messages(Dialect):
    """The message grows with each event, so that a stream and a whole reply can't differ."""

    path = "/v1/messages"

    def __init__(self, body: bytes, model: str, caller: Caller | None = None) -> None:
        super().__init__(body, model)
        self._asked, self._caller = read_body(body, MessagesRequest).with_past(caller), caller
        self.query = self._asked.query()
        if self.query.messages[-1]["role"] == "assistant":
            cause = "A turn can't be continued. End with a user's message that asks for its start."
            raise invalid("messages", cause, "unsupported_value")
        self._content: list[Block] = []
        self._open = ""  # The kind of text that is being written.
        self._message: dict[str, Any] = {
            "id": f"msg_{token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._content,
            **dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container")),
        }

    def opening(self, request: Request) -> str:
        self._request = request
        return named_event("message_start", message=self.whole())

    def keep_alive(self) -> str:
        return named_event("ping")

    def event(self, index: int, piece: Piece) -> str:
        match piece:
            case TextDelta(text):
                return self._write("text", text, citations=None)
            case ReasoningDelta(text):
                return self._write("thinking", text, signature="")
            case ToolCall(id=id, name=name, arguments=arguments):
                kind = "server_tool_use" if name == self.query.search else "tool_use"
                events = self._start(kind, id=id, name=name, input={}, caller={"type": "direct"})
                self._content[-1]["input"] = arguments
                text = json.dumps(arguments, ensure_ascii=False)
                return events + self._delta("input_json", partial_json=text) + self._stop()
            case Found(call, tools):
                references = [{"type": "tool_reference", "tool_name": tool.name} for tool in tools]
                result = {"type": "tool_search_tool_search_result", "tool_references": references}
                fields = {"tool_use_id": call.id, "content": result}
                return self._start("tool_search_tool_result", **fields) + self._stop()
        self._message |= self._ending(piece)
        if self._asked.thread and (caller := self._caller):
            messages = [*self._asked.messages, {"role": "assistant", "content": self._content}]
            kept = {"system": self._asked.system, "tools": self._asked.tools, "messages": messages}
            caller.store.put(caller.tenant, self._message["id"], kept)
        return self._end_text()

    def closing(self) -> str:
        keys = "stop_reason", "stop_sequence", "stop_details", "container"
        delta = {key: self._message[key] for key in keys}
        last = named_event("message_delta", delta=delta, usage=self._usage())
        return last + named_event("message_stop")

    def whole(self) -> dict[str, Any]:
        unknown = dict.fromkeys(("cache_creation", "inference_geo", "service_tier"))
        return self._message | {"usage": self._usage() | unknown}

    def failure(self, error: ApiError) -> str:
        return named_event("error", error=self.error(error)["error"])

    @staticmethod
    def error(error: ApiError) -> dict[str, Any]:
        kind = _ERRORS.get(error.status, "api_error" if error.status >= 500 else "")
        message = str(error.renamed(_NAMES))
        if isinstance(error, TooLong):  # Clients know it by these words, and compact.
            message = (
                f"prompt is too long: {error.length} tokens > {(error.window or 1) - 1} maximum"
            )
        fields: dict[str, Any] = {"type": kind or "invalid_request_error", "message": message}
        if error.code == _THREAD_NOT_FOUND:  # The SDK then sends its whole history.
            fields["details"] = {"error_code": error.code}
        return {"type": "error", "error": fields, "request_id": None}

    def _usage(self) -> dict[str, Any]:
        """Here the cached tokens are no part of `input_tokens`."""
        prompt, cached, written, thought = token_counts(self._request, self.turns)
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": written,
            "output_tokens_details": {"thinking_tokens": thought},
            "server_tool_use": None,
        }

    def _ending(self, reply: Reply) -> dict[str, Any]:
        if reply.refusal:
            details = {"type": "refusal", "category": None, "explanation": reply.refusal}
            return {"stop_reason": "refusal", "stop_details": details}
        if reply.finish == "length":
            is_full = self._request.clipped
            return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens"}
        if reply.calls:
            only_searched = all(call.name == self.query.search for call in reply.calls)
            return {"stop_reason": "pause_turn" if only_searched else "tool_use"}
        # The turn's ids go on into the stop string, and its text ends before it.
        said = self._request.constraint.compiled.vocabulary.decode(reply.ids).decode(
            errors="ignore"
        )
        rest = said[said.rfind(reply.text) + len(reply.text) :] if reply.text else said
        found = [stop for stop in self._request.options.stop if stop in rest]
        if found and self.query.answer is None and reply.ids[-1] not in self._request.ends:
            return {"stop_reason": "stop_sequence", "stop_sequence": min(found, key=rest.index)}
        return {"stop_reason": "end_turn"}

    def _write(self, kind: str, text: str, **fields: Any) -> str:
        events = "" if self._open == kind else self._start(kind, **{kind: ""}, **fields)
        self._open = kind
        self._content[-1][kind] += text
        return events + self._delta(kind, **{kind: text})

    def _end_text(self) -> str:
        was_open, self._open = self._open, ""
        return self._stop() if was_open else ""

    def _start(self, kind: str, **fields: Any) -> str:
        events, block = self._end_text(), {"type": kind, **fields}
        self._content.append(block)
        return events + self._in_block("start", content_block=block)

    def _delta(self, kind: str, **fields: Any) -> str:
        return self._in_block("delta", delta={"type": f"{kind}_delta", **fields})

    def _stop(self) -> str:
        return self._in_block("stop")

    def _in_block(self, kind: str, **fields: Any) -> str:
        return named_event(f"content_block_{kind}", index=len(self._content) - 1, **fields)


class CountTokens(Messages):
    """A body like a message's, for which no turn is written.

    Attributes:
        tokens: those of its prompt, once they are counted.
    """

    path = "/v1/messages/count_tokens"

    def __init__(self, body: bytes, model: str, caller: Caller | None = None) -> None:
        asked = read_body(body, CountRequest).with_past(caller)
        self.query, self.tokens = asked.model_copy(update={"stream": False}).query(), 0

    def whole(self) -> dict[str, Any]:
        return {"input_tokens": self.tokens}
