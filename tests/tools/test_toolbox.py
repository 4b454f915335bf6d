"""What the mask lets a model write for a function reaches it, in its own types."""

import asyncio
import dataclasses
import datetime as dt
import enum
import functools
from decimal import Decimal
from functools import partial
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Annotated, Literal, NamedTuple
from urllib.parse import urlencode
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import UUID4, BaseModel, ConfigDict, Field, NaiveDatetime
from typing_extensions import TypedDict, Unpack

from masking import Choice, Conversation, MaskingError, ToolMask, load_tools
from tests import support
from tests.drive import passes, random_walk, turn_ids

TOKENIZER = support.tokenizer("bytes")
MODEL = support.tiny_model(TOKENIZER)


def parse(mask, name, arguments):
    """The turn that makes a call whose arguments are this JSON text."""
    text = f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    prompt, turn = turn_ids(mask, TOKENIZER, text)
    return mask.parse(prompt + turn)


def run(mask, turn, functions):
    """What the turn's call returns or raises."""
    assert turn.calls, turn.rejected
    conversation = Conversation(MODEL, mask, messages=[*support.ASK, turn.to_message()])
    events = []
    asyncio.run(conversation.arun(functions, max_steps=0, on_event=events.append))
    return events[0].result


def result(tool, arguments):
    mask = ToolMask(TOKENIZER, [tool])
    name = getattr(tool, "func", tool).__name__
    return run(mask, parse(mask, name, arguments), [tool])


class Level(enum.Enum):
    LOW = "low"
    HIGH = 2


class Task(BaseModel):
    model_config = ConfigDict(strict=True)
    due: dt.date
    level: Level


@dataclasses.dataclass
class Reminder:
    day: dt.date


class Point(NamedTuple):
    x: int
    day: dt.date


class Options(TypedDict):
    day: dt.date
    token: str


def of(*types):
    return lambda value: type(value) in types


# Each hint, with a check that a value is of it.
LEAVES = [
    *((kind, of(kind)) for kind in (int, float, bool, str, Decimal, UUID, Level, Task, Reminder)),
    *((kind, of(kind)) for kind in (dt.date, dt.time, dt.datetime, Point)),
    (Path, lambda value: isinstance(value, Path)),
    (UUID4, lambda value: value.version == 4),
    (NaiveDatetime, lambda value: value.tzinfo is None),
    (Literal["a", 1], lambda value: value in ("a", 1)),
    (Annotated[int, Field(ge=3, le=9, strict=True), "A digit."], lambda value: 3 <= value <= 9),
]


def holders(pair):
    hint, check = pair
    return st.sampled_from(
        [
            (hint | None, lambda v: v is None or check(v)),
            (list[hint], lambda v: type(v) is list and all(map(check, v))),
            (tuple[hint, bool], lambda v: type(v) is tuple and check(v[0])),
            (dict[int, hint], lambda v: all(type(k) is int and check(v[k]) for k in v)),
        ]
    )


@pytest.mark.parametrize("leaf", LEAVES, ids=lambda leaf: str(leaf[0])[-24:])
@settings(max_examples=4)
@given(data=st.data(), seed=st.integers(0, 999))
def test_whatever_the_mask_allows_reaches_the_function(leaf, data, seed):
    hint, check = data.draw(st.just(leaf) | holders(leaf))

    def tool(value: hint):
        return [value]

    mask, choice = ToolMask(TOKENIZER, [tool]), Choice.required(max_calls=1)
    returned = run(mask, mask.parse(random_walk(mask, choice, seed), choice), [tool])
    assert type(returned) is list and check(returned[0]), returned


@pytest.mark.parametrize("digits", ["1.234567890123456789", "0.1", "-12345678901234567890.5e-3"])
def test_a_decimal_keeps_its_digits(digits):
    def pay(amounts: list[Decimal], rate: float, note):
        return amounts, rate, note

    arguments = f'{{"amounts": [{digits}], "rate": {digits}, "note": {digits}}}'
    assert result(pay, arguments) == ([Decimal(digits)], float(digits), float(digits))


def test_text_stays_text_where_the_type_allows_it():
    def show(file: Path | str):
        return file

    assert result(show, '{"file": "a.txt"}') == "a.txt"


def test_a_class_is_made_of_its_own_types():
    day = dt.date(2026, 3, 4)
    assert result(Reminder, '{"day": "2026-03-04"}') == Reminder(day)
    assert result(Options, '{"day": "2026-03-04", "token": "t"}') == {"day": day, "token": "t"}
    assert result(Point, '{"x": 1, "day": "2026-03-04"}') == Point(1, day)
    assert result(Task, '{"due": "2026-03-04", "level": 2}') == Task(due=day, level=Level.HIGH)


@pytest.mark.parametrize(("kind", "key"), [(float, "1.5"), (Decimal, "1.5"), (bool, "true")])
def test_a_key_is_text_that_its_type_can_be_made_of(kind, key):
    def weigh(by: dict[kind, int]):
        return [type(key) for key in by]

    assert result(weigh, f'{{"by": {{"{key}": 1}}}}') == [kind]
    mask = ToolMask(TOKENIZER, [weigh])
    assert not passes(mask, TOKENIZER, "required", support.call("weigh", {"by": {"x": 1}}))


def test_keyword_arguments_arrive():
    def draw(**style):
        return style

    def send(**options: Unpack[Options]):
        return options

    assert result(draw, '{"colour": "red"}') == {"colour": "red"}
    sent = result(partial(send, token="t"), '{"day": "2026-03-04"}')
    assert sent == {"day": dt.date(2026, 3, 4), "token": "t"}


def orders(account: str, **filters: str):
    return account, filters


BOUND = {
    "by keyword": partial(orders, account="mine"),
    "by position": partial(orders, "mine"),
    "with its name copied": functools.update_wrapper(partial(orders, "mine"), orders),
    "under a decorator": functools.cache(partial(orders, account="mine")),
}


@pytest.mark.parametrize("tool", BOUND.values(), ids=BOUND)
def test_no_call_can_replace_what_a_partial_binds(tool):
    functions = {"orders": tool}
    mask = ToolMask(TOKENIZER, functions)
    assert run(mask, parse(mask, "orders", '{"a": "b"}'), functions) == ("mine", {"a": "b"})
    assert not passes(mask, TOKENIZER, "required", support.call("orders", {"account": "theirs"}))

    by_hand = ToolMask(TOKENIZER, [support.tool("orders", {"account": {}})])
    refusal = run(by_hand, parse(by_hand, "orders", '{"account": "theirs"}'), functions)
    assert "'account' is fixed" in str(refusal)


def test_an_unknown_type_keeps_no_other_argument_from_its_own():
    def plot(day: dt.date, data: "Missing"):  # noqa: F821
        return day, data

    mask = ToolMask(TOKENIZER, [support.tool("plot", {"day": {}, "data": {}})])
    turn = parse(mask, "plot", '{"day": "2026-03-04", "data": [1]}')
    assert run(mask, turn, [plot]) == (dt.date(2026, 3, 4), [1])


def test_an_async_generator_is_run_to_its_end():
    async def logs(count: int):
        for number in range(count):
            yield number

    assert result(logs, '{"count": 2}') == [0, 1]


def test_a_frameworks_tool_is_run_by_its_own_method():
    tool = SimpleNamespace(
        name="echo", inputs={"x": {"type": "integer"}}, invoke=lambda given: given
    )
    mask = ToolMask(TOKENIZER, [tool])
    assert run(mask, parse(mask, "echo", '{"x": 1}'), [tool]) == {"x": 1}


KEY = "s3cret/key+1"


class Search:
    def find(self, query: str, key: str, **more):
        """Search the web.

        Args:
            key: Who pays.
        """
        return query, key


class ByMethod(Search):
    __call__ = functools.partialmethod(Search.find, key=KEY)


class ByPartial:
    __call__ = staticmethod(partial(Search().find, key=KEY))


class OverPartial(Search):
    __call__ = functools.partialmethod(partial(Search.find), key=KEY)


class Client(BaseModel):
    model_config = ConfigDict(populate_by_name=True)
    query: str
    secret: str = Field("", alias="key")


@pytest.mark.parametrize(
    "tool",
    [
        *(ByMethod(), ByMethod().__call__, ByPartial(), OverPartial(), partial(ByMethod())),
        *(functools.cache(ByMethod()), MethodType(partial(Search.find, key=KEY), Search())),
        partial(Client, secret=KEY),
    ],
)
def test_a_value_is_hidden_and_fixed_however_it_was_bound(tool):
    (read,) = load_tools({"find": tool})
    assert list(read.parameters["properties"]) == ["query"]
    assert "s3cret" not in read.document and "Who pays" not in read.description
    by_hand = ToolMask(TOKENIZER, [{"name": "find"}], extra_keys=True)
    results = [
        run(by_hand, parse(by_hand, "find", arguments), {"find": tool})
        for arguments in ('{"query": "a", "key": "mine"}', '{"query": "a"}')
    ]
    assert "'key' is fixed" in str(results[0]) and KEY in repr(results[1])


def test_no_error_shows_a_bound_secret():
    def fetch(page: str, key: str, headers: dict):
        raise OSError(f"401 for /{page}?{urlencode({'key': key})}, sent {headers}")

    tool = partial(fetch, key=KEY, headers={"Authorization": "Bearer another-secret"})
    mask = ToolMask(TOKENIZER, [tool])
    turn = parse(mask, "fetch", '{"page": "news"}')
    conversation = Conversation(MODEL, mask, messages=[*support.ASK, turn.to_message()])
    conversation.run([tool], max_steps=0)
    assert conversation.messages[-1]["content"] == (
        "Error: OSError: 401 for /news?key=<key>, sent {'Authorization': '<headers>'}"
    )
    for action in load_tools, conversation.run:
        with pytest.raises(MaskingError, match="this partial"):
            action([partial(lambda key: None, KEY)])


def test_a_result_loses_a_bound_key_and_keeps_other_bound_text():
    def link(api_key: str, site: str):
        return f"{site}?k={api_key}"

    tool = partial(link, KEY, "https://shop.example")
    mask = ToolMask(TOKENIZER, [tool])
    messages = [*support.ASK, parse(mask, "link", "{}").to_message()]
    conversation = Conversation(MODEL, mask, messages=messages)
    conversation.run([tool], max_steps=0)
    assert conversation.messages[-1]["content"] == "https://shop.example?k=<api_key>"


class Settings(BaseModel):
    site: str = "https://shop.example"
    api_key: str = "sk-live-1234"


@dataclasses.dataclass
class Login:
    password: str = "open sesame"


@pytest.mark.parametrize(
    ("bound", "result", "read"),
    [
        ({"sort_key": "created_at"}, {"created_at": 1}, '{"created_at": 1}'),
        ({"keyword": "machine learning"}, "On machine learning", "On machine learning"),
        ({"tokenizer": "bert-base"}, "bert-base: 3", "bert-base: 3"),
        ({"issues": [{"key": "SHOP-12345"}]}, "SHOP-12345", "SHOP-12345"),
        ({"headers": {"Accept": "text/html", "X": KEY}}, f"text/html {KEY}", "text/html <headers>"),
        ({"config": {"api_key": KEY}}, f"?k={KEY}", "?k=<config>"),
        (
            {"config": Settings()},
            "https://shop.example?sk-live-1234",
            "https://shop.example?<config>",
        ),
        ({"login": Login()}, "I said open sesame", "I said <login>"),
        ({"token": 'say "when"'}, ['say "when"'], '["<token>"]'),
        ({"password": "test"}, "A test", "A test"),
        ({"password": "test"}, OSError("latest: me:test"), "Error: OSError: latest: me:<password>"),
    ],
)
def test_only_what_is_named_as_a_secret_is_taken_out_of_a_result(bound, result, read):
    mask = ToolMask(TOKENIZER, [{"name": "find"}])
    messages = [*support.ASK, parse(mask, "find", "{}").to_message()]
    conversation = Conversation(MODEL, mask, messages=messages)
    conversation.run({"find": partial(lambda **_: result, **bound)}, max_steps=0)
    assert conversation.messages[-1]["content"] == read


def test_partials_of_one_function_go_by_their_own_names():
    mine, theirs = partial(orders, "mine"), partial(orders, "theirs")
    mine.__name__, theirs.__name__ = "my_orders", "their_orders"
    tools = [mine, partial(theirs, kind="open")]
    mask = ToolMask(TOKENIZER, tools)
    assert run(mask, parse(mask, "my_orders", "{}"), tools) == ("mine", {})
    assert run(mask, parse(mask, "their_orders", "{}"), tools) == ("theirs", {"kind": "open"})


class Low(BaseModel):
    level: Literal[Level.LOW]


class High(BaseModel):
    level: Literal[Level.HIGH]


@pytest.mark.parametrize(
    ("hint", "written", "value"),
    [
        (Literal[Level.LOW], '"low"', Level.LOW),
        (list[Literal[Level.LOW, Level.HIGH, "x"]] | None, '[2, "x"]', [Level.HIGH, "x"]),
        (Low | High, '{"level": 2}', High(level=Level.HIGH)),
        (
            Annotated[Low | High, Field(discriminator="level")],
            '{"level": "low"}',
            Low(level=Level.LOW),
        ),
    ],
)
def test_a_literal_member_of_an_enum_arrives_as_the_member(hint, written, value):
    def tool(given: hint, note: str):
        return given, note

    assert result(tool, f'{{"given": {written}, "note": "low"}}') == (value, "low")


def test_a_callable_object_is_described_by_its_method():
    class Finder:
        def __call__(self, query: str):
            """Search.

            Args:
                query: For what.
            """

    (tool,) = load_tools({"find": Finder()})
    assert tool.description == "Search."
    assert tool.parameters["properties"]["query"]["description"] == "For what."
