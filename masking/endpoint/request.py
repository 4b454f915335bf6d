"""The body of a request. Each field is honoured, refused or known to be harmless."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NoReturn

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from masking.endpoint.errors import ApiError, invalid
from masking.errors import did_you_mean

MAX_TOOLS = 1024
MAX_MESSAGES = 4096
MAX_CHOICES = 8
DEFAULT_MAX_TOKENS = 4096

# Bookkeeping and hints about speed, which change no completion.
_HARMLESS = {
    *("user", "safety_identifier", "metadata", "service_tier", "prediction"),
    *("prompt_cache_retention", "prompt_cache_options"),
}
# OpenAI's fields that we can't honour: the values that ask for nothing, and the way out.
_UNSUPPORTED: dict[str, tuple[list[Any], str]] = {
    "functions": ([[]], "Send them as tools."),
    "function_call": ([], "Send it as tool_choice."),
    "logit_bias": ([{}], "To steer a call, use tool_choice or masking.narrow."),
    "modalities": ([["text"], []], "The model writes text only."),
    "audio": ([], "The model writes text only."),
    "store": ([False], "Completions aren't kept, so leave it out."),
    "verbosity": (["medium"], "Ask for a length in the system prompt."),
    "moderation": ([], "Run a moderation model beside this one."),
    "web_search_options": ([], "Offer a search tool of your own."),
}
_MESSAGE_FIELDS = {
    *("role", "content", "name", "tool_calls", "tool_call_id", "function_call", "refusal"),
    *("audio", "annotations", "parsed", "reasoning_content", "reasoning"),
}
_THINKING_BUDGETS: dict[str, bool | int] = {
    "none": False,
    "minimal": 64,
    "low": 256,
    "medium": 1024,
    **dict.fromkeys(("high", "xhigh", "max"), True),
}

Count = Annotated[int, Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Salt = Annotated[str, Field(min_length=1, max_length=128)]
Patterns = Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=MAX_TOOLS)]


class _Object(BaseModel):
    """A JSON object, in which a null field is an absent one."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("Input should be an object")
        return {key: value for key, value in given.items() if value is not None}

    @field_validator("stop", "allow", "deny", mode="before", check_fields=False)
    @classmethod
    def _one_or_many(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given


class Extension(_Object):
    """The field `masking`, which holds our own options."""

    allow: Patterns | None = None
    deny: Patterns = []
    max_calls: Count | None = None
    # `Choice` checks these. Our own check would put a tool's name in the path that is logged.
    narrow: dict[str, Any] = {}
    think: Any = None
    focus: bool = False
    max_masked_mass: Share | None = None
    cache_salt: Salt | None = None


class StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: bool = False


class AnswerSchema(_Object):
    name: str = ""
    description: str = ""
    strict: bool = False
    document: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: AnswerSchema | None = None

    @property
    def lacks_its_schema(self) -> bool:
        """A schema in the wrong place would be ignored, and any object would pass for an answer."""
        inner = self.json_schema
        if self.type != "json_schema":
            return self.type == "json_object" and bool(
                inner or "schema" in (self.model_extra or ())
            )
        return inner is None or bool(inner.model_extra and "document" not in inner.model_fields_set)


class ChatRequest(_Object):
    """What a client asks for. Messages, tools and `tool_choice` are left to the library to read."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MAX_MESSAGES)]
    model: str = ""
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] = []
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
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16)] = []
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

    @property
    def salt(self) -> str | None:
        return self.masking.cache_salt or self.cache_salt

    @property
    def limit(self) -> int:
        return self.max_completion_tokens or self.max_tokens or DEFAULT_MAX_TOKENS

    @property
    def think(self) -> Any:
        own = self.masking.think
        return _THINKING_BUDGETS[self.reasoning_effort] if own is None else own

    @property
    def answer(self) -> dict[str, Any] | None:
        """The JSON Schema that a reply must follow."""
        wanted = self.response_format
        if wanted.type == "json_schema" and wanted.json_schema:
            return wanted.json_schema.document
        return {"type": "object"} if wanted.type == "json_object" else None

    def history(self) -> list[dict[str, Any]]:
        """The messages, less their unknown fields."""
        return [
            {
                key: _readable_calls(value) if key == "tool_calls" else value
                for key, value in message.items()
                if key in _MESSAGE_FIELDS
            }
            for message in self.messages
        ]

    def ignored(self) -> list[str]:
        """The names of the fields that mean nothing to us."""
        in_messages = {key for message in self.messages for key in message} - _MESSAGE_FIELDS
        names = {*_unknown(self), *(f"messages[].{key}" for key in in_messages)}
        return sorted(names - _HARMLESS - _UNSUPPORTED.keys())

    def options(self) -> dict[str, Any]:
        """The library's keywords for one turn, but for its limit and its seed."""
        options = {
            "frequency_penalty": self.frequency_penalty or None,
            "presence_penalty": self.presence_penalty or None,
            "repetition_penalty": self.repetition_penalty,
            "stop": [text for text in self.stop if text] or None,
            "logprobs": self.logprobs or None,
            "top_logprobs": self.top_logprobs or None,
            "max_masked_mass": self.masking.max_masked_mass,
            "cache_salt": self.salt,
            **self._sampling(),
        }
        return {name: value for name, value in options.items() if value is not None}

    def _sampling(self) -> dict[str, Any]:
        """Unless a field asks for sampling, the model's own configuration decides on it."""
        if self.top_p == 0 or (self.temperature is not None and self.temperature < 1e-5):
            return {"do_sample": False}
        top_k = max(self.top_k or 0, 0)  # Both 0 and -1 mean no limit.
        given = {"temperature": self.temperature, "top_p": self.top_p, "min_p": self.min_p}
        if self.temperature or top_k or self.min_p or (self.top_p or 1) < 1 or self.n > 1:
            return {**given, "top_k": top_k, "do_sample": True}
        return {**given, "top_k": self.top_k}


def read_request(body: bytes) -> ChatRequest:
    try:
        fields = json.loads(body, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        cause = "It is nested too deeply" if isinstance(error, RecursionError) else error
        raise ApiError(400, f"The body is no JSON: {cause}.", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object with messages.", code="invalid_json")
    try:
        request = ChatRequest.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])
        cause = first["msg"].removeprefix("Value error, ")
        raise invalid(path[1:] or "body", f"{cause}.") from None
    _refuse_unsupported(request)
    return request


def _refuse_unsupported(request: ChatRequest) -> None:
    for name, value in (request.model_extra or {}).items():
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name][0]:
            cause = f"This server can't honour it. {_UNSUPPORTED[name][1]}"
            raise invalid(name, cause, "unsupported_parameter")
    for name in request.masking.model_extra or ():
        near = did_you_mean(name, Extension.model_fields)
        raise invalid(f"masking.{name[:60]}", f"No such option. {near}", "unknown_parameter")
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


def _readable_calls(calls: Any) -> Any:
    """Past calls, with `{}` for arguments that are cut off. A client can't mend its past."""

    def readable(call: Any) -> Any:
        match call:
            case {"function": {"arguments": given} as function} if not _is_object(given):
                return {**call, "function": {**function, "arguments": "{}"}}
        return call

    return [readable(call) for call in calls] if isinstance(calls, list) else calls


def _is_object(given: Any) -> bool:
    try:
        return isinstance(json.loads(given) if isinstance(given, str) else given, dict)
    except (ValueError, RecursionError):
        return False


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON value")
