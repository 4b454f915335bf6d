"""The dialect of OpenAI's Responses API. `items` reads its tools and its input."""

from __future__ import annotations

import json
import time
from itertools import count
from secrets import token_hex
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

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
from masking.endpoint.errors import ApiError, invalid
from masking.endpoint.fields import (
    MAX_MESSAGES,
    Alternatives,
    Asked,
    Effort,
    NamedSchema,
)
from masking.endpoint.foreign import Unsupported, refuse_unsupported
from masking.endpoint.items import Item, Toolset
from masking.endpoint.reply import Reply, token_counts
from masking.endpoint.scored import ScoredDelta
from masking.endpoint.store import Caller
from masking.engine.core import Request
from masking.tools.custom import INPUT
from masking.turn import ReasoningDelta, TextDelta, ToolCall

DEFAULT_MAX_TOKENS = 32_768  # Codex sends no limit, and ends its run at a turn that is cut off.
_HARMLESS = {
    *("client_metadata", "stream_options", "text.verbosity", "storage_routing"),
    *("reasoning.generate_summary", "reasoning.context"),
}
_UNSUPPORTED: Unsupported = {
    "background": ((False,), "Stream the response, or wait for it."),
    "moderation": ((), "Run a moderation model beside this one."),
    "truncation": (("disabled",), "A prompt is never cut. Shorten it."),
    "context_management": (([],), "Have the client compact its history."),
    "messages": ((), "Send them as input."),
    "n": ((1,), "Send a request for each."),
    "logprobs": ((False,), "Send top_logprobs."),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), ((), "Send max_output_tokens.")),
}
_NAMES = {"messages": "input", "response_format": "text.format"}
_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
    "tool_search_output": "tso",
}
# For each kind of text: its item, the list in that item, and the events for a part and its text.
_PROSE = {
    "output_text": ("message", "content", "content_part", "output_text"),
    "reasoning_text": ("reasoning", "content", "content_part", "reasoning_text"),
    "summary_text": ("reasoning", "summary", "reasoning_summary_part", "reasoning_summary_text"),
}


class Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]

    def answer(self) -> dict[str, Any] | None:
        """A schema in the wrong place would be ignored, and any object would pass for an answer."""
        if ("document" in self.model_fields_set) != (self.type == "json_schema"):
            cause = "Write {'type': 'json_schema', 'name': ..., 'schema': {...}}."
            raise invalid("text.format", cause)
        return None if self.type == "text" else self.described


class Text(Fields):
    format: Format = Format.model_validate({"type": "text"})


class Reasoning(Fields):
    effort: Effort | None = None
    summary: str | None = None


class ResponsesRequest(Asked):
    model: str
    input: Annotated[list[Item], Field(max_length=MAX_MESSAGES)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: Annotated[list[Item], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    max_output_tokens: Count | None = None
    top_logprobs: Alternatives = 0
    include: list[str] = Field([])
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] = Field({})

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def query(self, toolset: Toolset, items: list[tuple[str, Item]]) -> Query:
        refuse_unsupported(self.model_extra, _UNSUPPORTED)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := [*system, *toolset.messages(items)]):
            raise invalid("input", "Send a text, or a list of items.")
        choice = toolset.choice(self.tool_choice)
        named = isinstance(choice, dict) and choice["type"] == "function"
        logprobs = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        return Query(
            messages=messages,
            tools=toolset.definitions,
            tool_choice=choice,
            max_calls=self.max_calls(parallel=self.parallel_tool_calls, named=named),
            **self.think(self.reasoning.effort),
            answer=self.text.format.answer(),
            masking=self.masking,
            options=self.options() | {"logprobs": logprobs, "top_logprobs": self.top_logprobs},
            max_tokens=self.max_output_tokens or DEFAULT_MAX_TOKENS,
            copies=1,
            stream=self.stream,
            conversation=self.prompt_cache_key,
            ignored=self.ignored([*_HARMLESS, *_UNSUPPORTED]),
            left_out=toolset.left_out,
            search=toolset.search,
        )

    def echo(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        same = {"instructions", "previous_response_id", "store", "parallel_tool_calls", "reasoning"}
        same |= {"tool_choice", "max_output_tokens", "top_logprobs", "prompt_cache_key", "metadata"}
        unset = dict.fromkeys(("description", "parameters", "strict"))
        return self.model_dump(include=same) | {
            "tools": [unset | tool if tool["type"] == "function" else tool for tool in self.tools],
            "text": {"format": self.text.format.model_dump(by_alias=True, exclude_unset=True)},
            "temperature": 1 if self.temperature is None else self.temperature,
            "top_p": 1 if self.top_p is None else self.top_p,
            "frequency_penalty": self.frequency_penalty or 0,
            "presence_penalty": self.presence_penalty or 0,
            "truncation": "disabled",
            "service_tier": "default",
            "background": False,
            **dict.fromkeys(("max_tool_calls", "safety_identifier")),
        }


class Responses(Dialect):
    """The response grows with each event, so that a stream and a whole reply can't differ."""

    path = "/v1/responses"

    def __init__(self, body: bytes, model: str, caller: Caller | None = None) -> None:
        super().__init__(body, model)
        asked, self._caller = read_body(body, ResponsesRequest), caller
        past = self._past(asked.previous_response_id)
        self._input = [*past, *asked.input]
        if len(self._input) > MAX_MESSAGES:
            raise invalid("input", f"With the earlier ones, it has over {MAX_MESSAGES:,} items.")
        items = [("previous_response_id", item) for item in past]
        items += [(f"input[{at}]", item) for at, item in enumerate(asked.input)]
        self._toolset = Toolset(asked.tools, items)
        self.query = asked.query(self._toolset, items)
        self._thought = "summary_text" if asked.reasoning.summary else "reasoning_text"
        self._output: list[Item] = []
        self._part: Item | None = None  # The text that is being written.
        self._numbers = count()
        self._response: dict[str, Any] = asked.echo() | {
            "id": f"resp_{token_hex(24)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage")),
        }

    def opening(self, request: Request) -> str:
        self._request = request
        return self._event("created", response=self._response) + self.keep_alive()

    def keep_alive(self) -> str:
        """Codex doesn't count a comment as a sign of life."""
        return self._event("in_progress", response=self._response)

    def event(self, index: int, piece: Piece) -> str:
        match piece:
            case ScoredDelta(text, tokens):
                return self._write("output_text", text, tokens)
            case TextDelta(text):
                return self._write("output_text", text)
            case ReasoningDelta(text):
                return self._write(self._thought, text)
            case ToolCall():
                return self._end_text() + self._call(piece)
            case Found(call, tools):
                found = self._toolset.as_given([tool.name for tool in tools])
                fields = {"call_id": call.id, "execution": "server", "tools": found}
                return self._end_text() + self._add("tool_search_output", **fields) + self._done()
        return self._end(piece)

    def closing(self) -> str:
        return self._event(self._response["status"], response=self._response)

    def whole(self) -> dict[str, Any]:
        return self._response

    def failure(self, error: ApiError) -> str:
        """Codex asks again after a `server_error`, and compacts after a full window."""
        ours = "server_error" if error.status >= 500 else "invalid_prompt"
        code = error.code if error.code == "context_length_exceeded" else ours
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self._response | failed)

    @staticmethod
    def error(error: ApiError) -> dict[str, Any]:
        return error.renamed(_NAMES).body()

    def _past(self, id: str | None) -> list[Item]:
        if id is None:
            return []
        past = self._caller and self._caller.store.get(self._caller.tenant, id)
        if not isinstance(past, list):
            cause = "No such response is kept for this key, or no longer. Send the whole history."
            raise invalid("previous_response_id", cause, "previous_response_not_found")
        return past

    def _write(self, kind: str, text: str, tokens: list[Item] | None = None) -> str:
        events, (item, field, of_part, of_text) = "", _PROSE[kind]
        logprobs: Item = {"logprobs": []} if item == "message" else {}
        if not self._part or self._part["type"] != kind:
            fields: Item = {"role": "assistant"} if item == "message" else {"summary": []}
            events = self._end_text() + self._add(item, **fields, content=[])
            self._part = {
                "type": kind,
                "text": "",
                **(logprobs and {"annotations": []}),
                **logprobs,
            }
            self._output[-1][field].append(self._part)
            events += self._in_item(f"{of_part}.added", field, part=self._part)
        self._part["text"] += text
        scored = {"logprobs": tokens} if tokens else logprobs
        return events + self._in_item(f"{of_text}.delta", field, delta=text, **scored)

    def _end_text(self, status: str = "completed") -> str:
        if not (part := self._part):
            return ""
        self._part, (_, field, of_part, of_text) = None, _PROSE[part["type"]]
        whole = {key: part[key] for key in ("text", "logprobs") if key in part}
        events = self._in_item(f"{of_text}.done", field, **whole)
        return events + self._in_item(f"{of_part}.done", field, part=part) + self._done(status)

    def _call(self, call: ToolCall) -> str:
        given, namespace, _ = self._toolset.offered[call.name]
        if given["type"] == "tool_search":
            fields = {"execution": given.get("execution") or "server", "arguments": call.arguments}
            return self._add("tool_search_call", call_id=call.id, **fields) + self._done()
        kind, field, text = (
            ("custom_tool_call", "input", call.arguments[INPUT])
            if given["type"] == "custom"
            else ("function_call", "arguments", json.dumps(call.arguments, ensure_ascii=False))
        )
        names = {"name": given["name"]} | ({"namespace": namespace["name"]} if namespace else {})
        events = self._add(kind, call_id=call.id, **names, **{field: ""})
        self._output[-1][field] = text
        events += self._in_item(f"{kind}_{field}.delta", delta=text)
        return events + self._in_item(f"{kind}_{field}.done", **{field: text}) + self._done()

    def _end(self, reply: Reply) -> str:
        """Of OpenAI's reasons, `content_filter` is the one for output that the server held back."""
        cut = "max_output_tokens" if reply.finish == "length" else None
        reason = "content_filter" if reply.refusal else cut
        events = "" if self._output else self._write("output_text", "")
        if reply.text and (said := [one for one in self._output if one["type"] == "message"]):
            said[-1]["content"][0]["logprobs"] = reply.text_logprobs
        events += self._end_text("incomplete" if cut else "completed")
        prompt, cached, written, thought = token_counts(self._request, {0: reply})
        self._response |= {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "completed_at": None if reason else int(time.time()),
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": thought},
                "total_tokens": prompt + written,
            },
        }
        if self._response["store"] and (caller := self._caller):
            items = [*self._input, *self._output]
            self._response["store"] = caller.store.put(caller.tenant, self._response["id"], items)
        return events

    def _add(self, kind: str, **fields: Any) -> str:
        prefix = _PREFIXES[kind]
        item = {"id": f"{prefix}_{token_hex(12)}", "type": kind, "status": "in_progress", **fields}
        self._output.append(item)
        return self._event("output_item.added", output_index=len(self._output) - 1, item=item)

    def _done(self, status: str = "completed") -> str:
        item = self._output[-1]
        item["status"] = status
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _in_item(self, kind: str, field: str = "", /, **fields: Any) -> str:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(kind, **place, **({f"{field}_index": 0} if field else {}), **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)
