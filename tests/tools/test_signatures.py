from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from pydantic import BaseModel, Field, RootModel
from typing_extensions import Doc

from masking import MaskingError, ToolMask, load_tools
from tests import support
from tests.schemas.probe import rejection

if TYPE_CHECKING:
    from decimal import Decimal


class Unit(enum.Enum):
    C = "celsius"
    F = "fahrenheit"


def weather(
    city: str,
    unit: Unit = Unit.C,
    *,
    days: Annotated[int, Field(ge=1, le=7)] = 1,
    title: Literal["short", "long"] | None = None,
) -> Decimal:
    """Get the forecast.

    It is cached for an hour.

    Args:
        city: Where.
        days (int): How far ahead.

    Returns:
        The temperature.
    """


def numpy_style(city: str):
    """Get the forecast.

    Parameters
    ----------
    city : str
        Where.
    """


async def sphinx_style(city: str):
    """Get the forecast.

    :param city: Where.
    """


class Browser:
    def open(self, url, *args, schema: str = "https", _private: int = 0): ...


class Node(BaseModel):
    """Add a node.

    Attributes:
        children: Those below.
    """

    label: str = Field(alias="node-label", description="Its text.")
    children: list[Node] = []


@dataclass
class Move:
    x: int


def accepts(definition, arguments):
    (tool,) = load_tools([definition])
    return rejection(ToolMask(support.tokenizer("bytes"), tool), tool.name, arguments) is None


def test_a_function_is_read_from_its_hints_and_docstring():
    (tool,) = load_tools(weather)
    assert (tool.name, tool.description) == (
        "weather",
        "Get the forecast.\n\nIt is cached for an hour.",
    )
    assert tool.parameters["required"] == ["city"]
    assert list(tool.parameters["properties"]) == ["city", "unit", "days", "title"]
    assert tool.parameters["properties"]["city"] == {"type": "string", "description": "Where."}
    assert accepts(weather, {"city": "Oslo", "unit": "fahrenheit", "days": 7, "title": None})
    for wrong in ({"days": 8}, {"unit": "C"}, {"title": "medium"}, {"other": 1}):
        assert not accepts(weather, {"city": "Oslo", **wrong})


@pytest.mark.parametrize("function", [numpy_style, sphinx_style])
def test_other_docstring_styles_are_read(function):
    (tool,) = load_tools([function])
    assert tool.description == "Get the forecast."
    assert tool.parameters["properties"]["city"]["description"] == "Where."


def test_a_method_takes_what_its_caller_can_name():
    (tool,) = load_tools([Browser().open])
    assert (tool.name, tool.description) == ("open", "")
    assert list(tool.parameters["properties"]) == ["url", "schema", "_private"]


def test_what_a_partial_binds_is_hidden_from_the_model():
    (tool,) = load_tools([functools.partial(weather, "Oslo", days=2)])
    assert (tool.name, list(tool.parameters["properties"])) == ("weather", ["unit", "title"])


def test_a_decorated_function_keeps_its_signature():
    assert load_tools([functools.lru_cache(weather)]) == load_tools([weather])


def test_keyword_arguments_open_the_object():
    def run(command: str, **environment: str): ...

    assert accepts(run, {"command": "ls", "LANG": "C"})
    assert not accepts(run, {"command": "ls", "LANG": 1})


def test_a_function_without_parameters_takes_no_arguments():
    def ping(): ...

    assert accepts(ping, {})
    assert not accepts(ping, {"host": "a"})


def test_a_recursive_model_has_its_properties_at_the_top():
    (tool,) = load_tools([Node])
    properties = tool.parameters["properties"]
    assert (tool.name, tool.description) == ("Node", "Add a node.")
    assert [field["description"] for field in properties.values()] == ["Its text.", "Those below."]
    assert accepts(Node, {"node-label": "a", "children": [{"node-label": "b"}]})
    assert not accepts(Node, {"node-label": "a", "children": [{}]})


def test_a_dataclass_is_a_tool():
    (tool,) = load_tools([Move])
    assert (tool.name, tool.description, tool.parameters["required"]) == ("Move", "", ["x"])


def unresolved(amount: Decimal): ...
def opaque(browser: Browser): ...
def positional(x: int, /): ...


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        (lambda x: x, "has no name"),
        (unresolved, "'unresolved'.*'Decimal' is not defined"),
        (opaque, "'opaque'.*Browser"),
        (positional, "'x' is positional-only"),
        (Browser, "'Browser'"),
        (Browser.open, "'open'.*self"),
        (Node(**{"node-label": "a"}), "has no 'name'"),
    ],
)
def test_what_has_no_schema_is_refused(definition, cause):
    with pytest.raises(MaskingError, match=cause) as raised:
        load_tools([definition])
    assert "\n" not in str(raised.value)


DOCSTRINGS = {
    "Google": "Purge.\n\nArgs:\n    path: Which\n        one.\n\nReturns:\n    It.\n\n{}",
    "NumPy": "Purge.\n\nParameters\n----------\npath : str\n    Which\n    one.\n\n{}",
    "Sphinx": "Purge.\n\n:param path: Which\n    one.\n:returns: It.\n\n{}",
    "Epydoc": "Purge.\n\n@param path: Which\n    one.\n@type path: str\n\n{}",
}


@pytest.mark.parametrize("style", DOCSTRINGS)
def test_what_follows_the_arguments_stays_in_the_description(style):
    def purge(path: str): ...

    warning = "Warning\n-------\nAsk first." if style == "NumPy" else "Warning:\n    Ask first."
    purge.__doc__ = DOCSTRINGS[style].format(warning)
    (tool,) = load_tools(purge)
    assert tool.description == f"Purge.\n\n{warning}"
    assert tool.parameters["properties"]["path"]["description"] == "Which\none."


@pytest.mark.parametrize(
    ("docstring", "description", "argument"),
    [
        ("\nReturns:\n    The sky.", "Returns:\n    The sky.", "A name."),
        (":type city: str\n:return: The sky.", ":return: The sky.", "A name."),
        ("Look.\n\nArgs:\n    - `city` (str): In English.", "Look.", "A name.\nIn English."),
        ("Look.\n\nArgs:\n    city: A name.", "Look.", "A name."),
        (
            "Look.\n\nParameters\n----------\ncity : {'a', 'b'}\n\n"
            "Returns\n-------\nstr\n    It.\n\nlist of str\n    More.\n\nAsk only once.",
            "Look.\n\nAsk only once.",
            "A name.\nOne of {'a', 'b'}.",
        ),
    ],
)
def test_no_words_for_the_model_are_lost(docstring, description, argument):
    def sky(city: Annotated[str, Field(description="A name.")]): ...

    sky.__doc__ = docstring
    (tool,) = load_tools(sky)
    assert tool.description == description
    assert tool.parameters["properties"]["city"]["description"] == argument


class Leg(BaseModel):
    to: Annotated[str, "Where to."]


def test_every_way_to_describe_an_argument_is_read():
    def book(
        sender: Annotated[str, Field(alias="from")],
        seat: Annotated[str, "A seat."] | None,
        meal: Annotated[str, Doc("A meal.")],
        leg: Leg,
        token: str,
        **extras: int,
    ):
        """Book.

        Args:
            sender: Who.
            token: A secret.

        Keyword Args:
            bags: How many.
        """

    (tool,) = load_tools(functools.partial(book, token="t"))
    texts = {key: field.get("description") for key, field in tool.parameters["properties"].items()}
    assert texts == {"from": "Who.", "seat": "A seat.", "meal": "A meal.", "leg": None}
    assert tool.parameters["$defs"]["Leg"]["properties"]["to"]["description"] == "Where to."
    assert tool.description == "Book.\n\nbags: How many."


def test_a_partials_own_docstring_counts():
    local = functools.partial(weather, "Oslo")
    local.__doc__ = "Get Oslo's forecast."
    assert load_tools(local)[0].description == "Get Oslo's forecast."


def add(*numbers: int): ...
def wrapper(*args, **kwargs): ...


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        (add, r"takes \*numbers"),
        (wrapper, "functools.wraps"),
        (RootModel[list[int]], "of type array"),
    ],
)
def test_a_signature_that_no_call_can_fill_gets_a_warning(definition, cause):
    with pytest.warns(UserWarning, match=cause):
        load_tools([definition])
