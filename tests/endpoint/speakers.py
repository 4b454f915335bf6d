"""One way to hold a conversation in each dialect, through that API's own client."""

import json
from dataclasses import dataclass, field
from typing import Any

import anthropic
import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.endpoint.support import data_of

_EVENTS = {
    "responses": TypeAdapter(ResponseStreamEvent),
    "messages": TypeAdapter(anthropic.types.RawMessageStreamEvent),
}


@dataclass
class Heard:
    """A reply in no dialect. `ending` is stop, calls, length or rejected."""

    text: str
    thought: str
    calls: list[tuple[str, dict]]
    ending: str
    prompt: int
    cached: int
    written: int
    raw: Any = field(repr=False)


class Speaker:
    """`ask` takes chat's tools, and a choice that is a mode or a name. The history grows."""

    def __init__(self, api, streams=False, key="none"):
        self.api, self.streams, self.key, self.history, self._open = api, streams, key, [], []
        self.openai = api.client.with_options(api_key=key)

    def say(self, text, role="user"):
        self.history.append({"role": role, "content": text})
        return self

    def post(self, **fields):
        body = {"model": "any", **self.least, **fields}
        return self.api.http.post(self.api.root + self.path, json=body)


class Chat(Speaker):
    path, least = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}

    def ask(
        self, tools=(), choice="auto", *, limit=200, one=False, think=False, schema=None, **ours
    ):
        named = {"type": "function", "function": {"name": choice}}
        fields = {"model": "any", "messages": self.history, "max_tokens": limit}
        fields |= {"tools": tools, "tool_choice": choice if choice in MODES else named}
        fields |= {"parallel_tool_calls": not one, "reasoning_effort": "low" if think else "none"}
        if schema:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        create = self.openai.chat.completions.create
        fields["extra_body"] = {"masking": ours}
        if self.streams:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in create(**fields, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
        raw = state.current_completion_snapshot if self.streams else create(**fields)
        message, usage = raw.choices[0].message, raw.usage
        self.history.append(message.model_dump(include={"role", "content", "tool_calls"}))
        self._open = [call.id for call in message.tool_calls or ()]
        endings = {"tool_calls": "calls", "content_filter": "rejected"}
        return Heard(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()],
            endings.get(raw.choices[0].finish_reason, raw.choices[0].finish_reason),
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
            usage.completion_tokens,
            raw,
        )

    def answer(self, text="ok"):
        self.history += [{"role": "tool", "tool_call_id": id, "content": text} for id in self._open]


class Responses(Speaker):
    path, least = "/v1/responses", {"input": "Hi"}

    def ask(
        self, tools=(), choice="auto", *, limit=200, one=False, think=False, schema=None, **ours
    ):
        named = {"type": "function", "name": choice}
        fields = {"tools": [self.tool(tool) for tool in tools], "max_output_tokens": limit}
        fields |= {"tool_choice": choice if choice in MODES else named, "input": self.history}
        fields |= {
            "parallel_tool_calls": not one,
            "reasoning": {"effort": "low" if think else None},
        }
        if schema:
            fields["text"] = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
        raw = self.create(**fields, store=False, extra_body={"masking": ours})
        self.history += [item.model_dump(exclude_none=True) for item in raw.output]
        calls = [item for item in raw.output if item.type == "function_call"]
        self._open, usage = [call.call_id for call in calls], raw.usage
        endings = {"max_output_tokens": "length", "content_filter": "rejected"}
        cut = raw.incomplete_details and endings[raw.incomplete_details.reason]
        assert raw.status == ("incomplete" if cut else "completed")
        return Heard(
            raw.output_text,
            "".join(item.content[0].text for item in raw.output if item.type == "reasoning"),
            [(call.name, json.loads(call.arguments)) for call in calls],
            cut or ("calls" if calls else "stop"),
            usage.input_tokens,
            usage.input_tokens_details.cached_tokens,
            usage.output_tokens,
            raw,
        )

    def create(self, **fields):
        """The response, checked against the client's types. Its events must add up to it."""
        create = self.openai.responses.with_raw_response.create
        reply = create(model="any", stream=self.streams, **fields).http_response
        reply.read()
        if not self.streams:
            return Response.model_validate_json(reply.text, strict=True)
        events = events_of(reply, "responses")
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        response = Response.model_validate(events[-1]["response"])
        assert done == events[-1]["response"]["output"]
        deltas = [e["delta"] for e in events if e["type"] == "response.output_text.delta"]
        assert "".join(deltas) == response.output_text
        return response

    def answer(self, text="ok"):
        kind = "function_call_output"
        self.history += [{"type": kind, "call_id": id, "output": text} for id in self._open]

    @staticmethod
    def tool(tool, **more):
        is_chats = "function" in tool
        return {"type": "function", **tool["function"], **more} if is_chats else tool


class Messages(Speaker):
    path = "/v1/messages"
    least = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200}  # noqa: RUF012

    def ask(
        self, tools=(), choice="auto", *, limit=200, one=False, think=False, schema=None, **ours
    ):
        mode = {"type": {"required": "any"}.get(choice, choice)}
        wanted = mode if choice in MODES else {"type": "tool", "name": choice}
        fields = {"tools": [self.tool(tool) for tool in tools], "max_tokens": limit}
        fields["tool_choice"] = wanted | ({"disable_parallel_tool_use": True} if one else {})
        if think:
            fields["thinking"] = {"type": "enabled", "budget_tokens": 100}
        if schema:
            fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        raw = self.create(**fields, messages=self.history, extra_body={"masking": ours})
        blocks = [block.model_dump(exclude_none=True) for block in raw.content]
        self.history.append({"role": "assistant", "content": blocks})
        calls = [block for block in raw.content if block.type == "tool_use"]
        self._open, usage = [call.id for call in calls], raw.usage
        endings = {"end_turn": "stop", "tool_use": "calls", "max_tokens": "length"}
        return Heard(
            "".join(block.text for block in raw.content if block.type == "text"),
            "".join(block.thinking for block in raw.content if block.type == "thinking"),
            [(call.name, call.input) for call in calls],
            (endings | {"refusal": "rejected"}).get(raw.stop_reason, raw.stop_reason),
            usage.input_tokens + usage.cache_read_input_tokens,
            usage.cache_read_input_tokens,
            usage.output_tokens,
            raw,
        )

    def create(self, **fields):
        with self.client() as client:
            if self.streams:
                with client.messages.stream(model="any", **fields) as stream:
                    return stream.get_final_message()
            reply = client.messages.with_raw_response.create(model="any", **fields)
            return anthropic.types.Message.model_validate_json(
                reply.http_response.text, strict=True
            )

    def client(self):
        plain = anthropic.DefaultHttpxClient(verify=False, trust_env=False)  # TLS is slow to load.
        fields = {"api_key": self.key, "max_retries": 0, "http_client": plain}
        return anthropic.Anthropic(base_url=self.api.root, **fields)

    def answer(self, content="ok", **more):
        result = {"type": "tool_result", "content": content, **more}
        self.say([result | {"tool_use_id": id} for id in self._open])

    @staticmethod
    def tool(tool, **more):
        if "function" not in tool:
            return tool
        name, description, schema = tool["function"].values()
        return {"name": name, "description": description, "input_schema": schema, **more}


MODES = ("auto", "required", "none")
SPEAKERS = (Chat, Responses, Messages)
API_ERROR = (openai.APIStatusError, anthropic.APIStatusError)


def events_of(reply, dialect):
    """A stream's events, each checked against its name and the client's own types."""
    names = [line[7:] for line in reply.text.splitlines() if line.startswith("event: ")]
    events = [json.loads(data) for data in data_of(reply)]
    assert names == [event["type"] for event in events]
    for event in events:
        if event["type"] not in ("ping", "error"):
            _EVENTS[dialect].validate_json(json.dumps(event), strict=True)
    return events


def in_turn(api, *turns):
    """Have the model write these turns, each by the number of turns before it."""

    def choose(text):
        api.says = turns[min(text.count("<|im_start|>assistant"), len(turns)) - 1]

    api.before_pass = choose
