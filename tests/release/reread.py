"""Tools that release 1096a04 read otherwise. They stand for a user's code, so never edit them."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import UUID4, BaseModel, Field, NaiveDatetime
from typing_extensions import TypedDict, Unpack


def warned(path: str):
    """Purge.

    Args:
        path: Which.
        missing: It has no parameter.

    Warning:
        Ask first.
    """


def annotated(code: Annotated[str, "Three letters."]): ...


def aliased(sender: Annotated[str, Field(alias="from")]):
    """Find.

    Args:
        sender: Who.
    """


class Settings(TypedDict):
    copies: int


def unpacked(**settings: Unpack[Settings]): ...
def opened(shape: str, **style): ...
def bound(account: str, **filters: str): ...
def decimal(amount: Decimal): ...
def naive(at: NaiveDatetime): ...
def identified(key: UUID4): ...
def keyed(names: dict[int, str]): ...
def documented(city: str): ...


class Model(BaseModel):
    to: Annotated[str, "Where to."]


@dataclass
class Record:
    day: Annotated[date, "When."]


class Pair(NamedTuple):
    x: int


class StructuredTool(BaseModel):
    """What matters of LangChain's class."""

    name: str
    description: str
    args_schema: Any
    tool_call_schema: Any
    args: Any = None


local = partial(documented, city="Oslo")
local.__doc__ = "For Oslo."
TEXT = {"type": "string"}
SCHEMA = {"type": "object", "properties": {"a": TEXT}}

TOOLS = [
    *(warned, annotated, aliased, unpacked, opened, decimal, naive, identified, keyed),
    *(partial(bound, account="mine"), local, Model, Record, Pair),
    StructuredTool.model_construct(
        name="langchain", description="Find.", args_schema=Model, tool_call_schema=Model, args={}
    ),
    {"name": "docker", "arguments": [{"name": "a", **TEXT}]},
    {"name": "smolagents", "inputs": {"a": TEXT}},
    {"name": "bedrock", "inputSchema": {"json": SCHEMA}},
    {"name": "gemini", "parameters": {"type": "OBJECT", "properties": {"a": {"type": "STRING"}}}},
    {"name": "gemini_json", "parameters": None, "parametersJsonSchema": SCHEMA},
    {"name": "bare", "input_schema": {"a": TEXT}},
    {"name": "nulls", "inputSchema": {**SCHEMA, "required": None}},
    {"name": "required_outside", "parameters": SCHEMA, "required": ["a"]},
    {"description": "Outside.", "function": {"name": "described_outside", "parameters": SCHEMA}},
]
