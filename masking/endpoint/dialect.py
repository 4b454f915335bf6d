"""What an API has to supply: it reads a body into a query, and writes events back."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple, NoReturn, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from masking.endpoint.errors import ApiError, invalid
from masking.endpoint.foreign import FOREIGN, refuse_unsupported
from masking.endpoint.reply import Reply
from masking.endpoint.store import Caller
from masking.engine.core import Request
from masking.errors import did_you_mean
from masking.tools.catalog import Tool
from masking.turn import ReasoningDelta, TextDelta, ToolCall

MAX_TOOLS = 1024


class Found(NamedTuple):
    """The result of a call to `Query.search`."""

    call: ToolCall
    tools: list[Tool]


Piece: TypeAlias = TextDelta | ReasoningDelta | ToolCall | Found | Reply
"""What a client is sent of a turn. A call comes once it is accepted, and the `Reply` comes last."""

Count = Annotated[int, Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Salt = Annotated[str, Field(min_length=1, max_length=128)]
Patterns = Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=MAX_TOOLS)]


class Fields(BaseModel):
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


class Extension(Fields):
    """The field `masking`, which holds our own options in every dialect."""

    allow: Patterns | None = None
    deny: Patterns = []
    max_calls: Count | None = None
    # `Choice` checks these. Our own check would put a tool's name in the path that is logged.
    narrow: dict[str, Any] = {}
    think: Any = None
    focus: bool = False
    faithful: bool | None = None
    max_masked_mass: Share | None = None
    cache_salt: Salt | None = None

    def refuse_unknown(self) -> None:
        for name in self.model_extra or ():
            near = did_you_mean(name, Extension.model_fields)
            raise invalid(f"masking.{name[:60]}", f"No such option. {near}", "unknown_parameter")


@dataclass(frozen=True)
class Query:
    """What a client asks for, in the library's terms.

    Attributes:
        tool_choice: as `as_choice` reads it.
        answer: the JSON Schema that a reply must follow.
        options: generation options, as for `ToolMask.generate`.
        max_tokens: the most tokens of each turn.
        copies: how many turns are wanted.
        conversation: a name for the conversation, by which a router can keep it on one worker.
        ignored: the names of the fields that mean nothing to us, for the log.
        left_out: what we can't honour, but serve without, since some client always sends it.
        search: the name of the tool search that the server is to run.
        effort: the level that `think` stands for, for a template that has levels of its own.
        sets_max_tokens: whether that limit is the client's. Ours leaves room for a thought.
    """

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    tool_choice: Any
    max_calls: int | None
    think: Any
    answer: dict[str, Any] | None
    masking: Extension
    options: dict[str, Any]
    max_tokens: int
    copies: int
    stream: bool
    conversation: str | None
    ignored: list[str]
    left_out: list[str] = field(default_factory=list)
    search: str | None = None
    effort: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    sets_max_tokens: bool = True


class Dialect(ABC):
    """One request to one API. It is made from the body, and raises `ApiError` for a bad one.

    Attributes:
        turns: those that have ended, by their index.
    """

    path: ClassVar[str]
    query: Query

    @abstractmethod
    def __init__(self, body: bytes, model: str, caller: Caller | None = None) -> None:
        self.turns: dict[int, Reply] = {}

    @abstractmethod
    def opening(self, request: Request) -> str:
        """What a stream starts with. It is called for a whole reply too, once the query is good."""

    @abstractmethod
    def event(self, index: int, piece: Piece) -> str:
        """What a stream sends for a piece of the turn with this index."""

    @abstractmethod
    def closing(self) -> str:
        """What a stream ends with."""

    @abstractmethod
    def whole(self) -> dict[str, Any]:
        """The reply, if it isn't streamed."""

    def keep_alive(self) -> str:
        """What a stream sends after a silence."""
        return ": keep-alive\n\n"

    def failure(self, error: ApiError) -> str:
        """What a stream ends with after an error."""
        return f"data: {json.dumps(self.error(error))}\n\n"

    @staticmethod
    def error(error: ApiError) -> dict[str, Any]:
        """The body of an error."""
        return error.body()


def named_event(kind: str, **fields: Any) -> str:
    """A server-sent event that has its type both as its name and in its data."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


_Model = TypeVar("_Model", bound=Fields)


def read_body(body: bytes, model: type[_Model]) -> _Model:
    """A body as this model. Another server's field that the model lacks is refused."""
    try:
        fields = json.loads(body, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        cause = "It is nested too deeply" if isinstance(error, RecursionError) else error
        raise ApiError(400, f"The body is no JSON: {cause}.", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    try:
        asked = model.model_validate(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])
        cause = first["msg"].removeprefix("Value error, ")
        raise invalid(path[1:] or "body", f"{cause}.") from None
    refuse_unsupported(asked.model_extra, FOREIGN)
    _refuse_misspelt(asked)
    return asked


def _refuse_misspelt(asked: Fields) -> None:
    """`toolChoice` or `maxTokens` asks for as much as the field that it stands for."""
    lacking = type(asked).model_fields.keys() - asked.model_fields_set - {"prompt_cache_key"}
    known = {_folded(name): name for name in (*FOREIGN, *lacking)}
    for name, value in (asked.model_extra or {}).items():
        if (meant := known.get(_folded(name))) in lacking:
            raise invalid(name[:60], f"Send it as {meant}.", "unknown_parameter")
        if meant and meant not in asked.model_fields_set:
            refuse_unsupported({meant: value}, FOREIGN)


def _folded(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is no JSON value")
