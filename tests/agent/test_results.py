"""Results as text, and their structured variation."""

import dataclasses
import datetime
import enum
import io
import sqlite3
import subprocess
from functools import cache
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.error import HTTPError

import httpx
import numpy as np
import pytest
from mcp import types
from pydantic import BaseModel

from masking import MaskingError
from tests.agent.support import OPEN, SCROLL, act, results, scripted
from tests.prompt.templates import calls, says


class Colour(enum.Enum):
    RED = "red"


class Page(BaseModel):
    title: str
    seen: datetime.date
    tags: set[str]


@dataclasses.dataclass
class Point:
    y: int
    x: Colour


class Plain:
    def __init__(self):
        self.size, self._secret = 1, 2


class Slotted:
    __slots__ = ("_secret", "size")

    def __init__(self):
        self.size, self._secret = 1, 2


class Stock(NamedTuple):
    sold: int
    left: int


@cache
def waiting():
    return scripted("", messages=[says("user", "Go"), calls({"url": "a"})], ask=None)


def shown(result):
    """The text that the model gets for a result, and whether it is marked as an error."""
    conversation = waiting().fork()
    conversation.observe(conversation.pending[0], result)
    message = conversation.messages[-1]
    return message["content"], message.get("is_error", False)


def mcp(texts, structured):
    blocks = [{"type": "text", "text": text} for text in texts]
    return {"content": blocks, "structuredContent": structured}


TEXT = types.TextContent(type="text", text="Hello")
IMAGE = types.ImageContent(type="image", data="QUJD", mime_type="image/png")
LINK = types.ResourceLink(type="resource_link", name="notes", uri="https://a.example/n")
BLOB = types.EmbeddedResource(
    type="resource", resource=types.BlobResourceContents(uri="file:///a.pdf", blob="QUJD")
)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ("café\r\n", "café\r\n"),
        ("", ""),
        ("a\ud800", "a\\ud800"),
        (None, "null"),
        ([], "[]"),
        ({"b": (1, 2.5), "a": "é", 3: None}, '{"3": null, "a": "é", "b": [1, 2.5]}'),
        ({"pear", "fig", "apple"}, '["apple", "fig", "pear"]'),
        ("é".encode(), "é"),
        (b"\x89PNG\0", "[binary data, 5 bytes]"),
        (
            Page(title="T", seen=datetime.date(2020, 1, 2), tags={"b", "a"}),
            '{"seen": "2020-01-02", "tags": ["a", "b"], "title": "T"}',
        ),
        (Point(1, Colour.RED), '{"x": "red", "y": 1}'),
        ({"n": np.int64(2), "a": np.eye(1)}, '{"a": [[1.0]], "n": 2}'),
        (PurePosixPath("a/b"), "a/b"),
        ({"a": 1}.keys(), '["a"]'),
        (Plain(), '{"size": 1}'),
        (Slotted(), '{"size": 1}'),
        ([Stock(3, 9)], '[{"left": 9, "sold": 3}]'),
        (np.array([(3, 9)], [("sold", int), ("left", int)]), '[{"left": 9, "sold": 3}]'),
        ({1: "a", "1": "b"}, '{"1": "a", "1 (2)": "b"}'),
        (mcp([" "], {"order": 47}), '{"order": 47}'),
        (mcp(["Ordered."], {"order": 47}), 'Ordered.\n{"order": 47}'),
        (mcp(['{"a": "x\\ny", "b": true}'], {"a": "x\ny", "b": True}), '{"a": "x\\ny", "b": true}'),
        (mcp(["fig", "pear"], {"result": ["fig", "pear"]}), "fig\npear"),
        ({**mcp(["7"], {"result": 7}), "data": 7, "is_error": False}, "7"),
        ([object()], '["<object object>"]'),
        (types.CallToolResult(content=[TEXT, IMAGE]), "Hello\n[image: image/png]"),
        (types.CallToolResult(content=[], structured_content={"n": 1}), '{"n": 1}'),
        (types.CallToolResult(content=[]), ""),
        ([LINK, BLOB], "[resource: notes, https://a.example/n]\n[resource: file:///a.pdf]"),
        (IMAGE, "[image: image/png]"),
        ({"content": [{"type": "text", "text": "Hello"}]}, "Hello"),
        ([{"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}], "[image]"),
        (["Look:", IMAGE], '["Look:", {"text": "[image: image/png]", "type": "text"}]'),
        ({"content": [], "meta": 1}, '{"content": [], "meta": 1}'),
        ({"content": ["a"], "id": 1}, '{"content": ["a"], "id": 1}'),
        ({"type": "text", "text": "a", "id": 1}, '{"id": 1, "text": "a", "type": "text"}'),
    ],
)
def test_a_result_becomes_text(result, text):
    assert shown(result) == (text, False)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (KeyError("page"), "KeyError: 'page'"),
        ({"content": [{"type": "new"}], "isError": True}, '[{"type": "new"}]'),
        ({"content": "No.", "isError": True}, "No."),
        (
            {"content": [], "isError": True, "code": 5},
            '{"code": 5, "content": [], "isError": true}',
        ),
        (TimeoutError(), "TimeoutError"),
        (ValueError(object()), "ValueError: <object object>"),
        (MaskingError("No such file."), "No such file."),
        (types.CallToolResult(content=[TEXT], is_error=True), "Hello"),
    ],
)
def test_a_failure_says_what_went_wrong(result, text):
    assert shown(result) == (f"Error: {text}", True)


@pytest.mark.parametrize("factory", [None, sqlite3.Row])
def test_a_databases_rows_keep_the_names_of_their_columns(factory):
    database = sqlite3.connect(":memory:")
    database.row_factory = factory
    rows = database.execute("select 1 as id, 2 as id, 9 as stocked")
    assert shown(rows.fetchall() if factory else rows)[0] == (
        '[{"id": 1, "id (2)": 2, "stocked": 9}]'
    )
    database.close()


def test_a_table_of_pandas_is_shown_whole_and_with_its_labels():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"city": ["Oslo", "Cork"], "n": [1, 2]})
    assert shown(table)[0] == '[{"city": "Oslo", "n": 1}, {"city": "Cork", "n": 2}]'
    assert shown(table.set_index("city"))[0] == shown(table)[0]
    assert shown(table.set_index("city")["n"])[0] == '{"Cork": 2, "Oslo": 1}'
    assert shown(table["n"])[0] == "[1, 2]"


def varied(steps, seed, **options):
    conversation = scripted(OPEN, SCROLL, variation=seed, **options)
    for _ in range(steps):
        before = conversation.ids
        act(conversation, "same")
        assert conversation.ids[: len(before)] == before
    return conversation


def test_variation_is_off_by_default_and_otherwise_follows_its_seed():
    assert results(varied(4, None)) == ["same"] * 4
    assert varied(7, 0).ids == varied(7, 0).ids != varied(7, 1).ids


def test_every_template_has_its_turn_in_each_round():
    templates = ["a {{ result }}", "b {{ result }}", "c {{ result }}"]
    worded = results(varied(8, 0, variation_templates=templates))
    assert sorted(worded[2:5]) == sorted(worded[5:8]) == ["a same", "b same", "c same"]


@pytest.mark.parametrize(
    "templates", [["{{ result"], ["{{ name }}"], ["{{ nope }}"], ["{{ 1 / 0 }}"], "x", [], 5]
)
def test_unfit_templates_are_refused(templates):
    with pytest.raises(MaskingError, match="template"):
        scripted("", variation=0, variation_templates=templates)


def with_history(error, note=None, cause=None):
    error.__cause__ = cause
    if note:
        error.add_note(note)
    return error


LOG = b"first problem\n" + b"noise\n" * 9000 + b"last problem"
REQUEST = httpx.Request("GET", "https://shop.example")


@pytest.mark.parametrize(
    ("error", "helps"),
    [
        (subprocess.CalledProcessError(1, "cc", "built a.o", LOG), "stderr: first problem"),
        (subprocess.CalledProcessError(1, "cc", "built a.o", LOG), "problem\nstdout: built a.o"),
        (subprocess.TimeoutExpired("ssh", 5, b"Password:"), "stdout: Password:"),
        (HTTPError("/", 422, "No", {}, io.BytesIO(b"zip is missing")), "response: zip is missing"),
        (
            httpx.HTTPStatusError("400", request=REQUEST, response=httpx.Response(400, text="zip")),
            "response: zip",
        ),
        (with_history(KeyError("zip"), note="Try postcode."), "'zip'\nTry postcode."),
        (with_history(OSError("failed"), cause=KeyError("zip")), "Caused by KeyError: 'zip'"),
        (ExceptionGroup("all", [subprocess.CalledProcessError(1, "cc", "", "no")]), "stderr: no"),
    ],
)
def test_an_error_comes_with_the_part_that_helps(error, helps):
    conversation = scripted(OPEN)
    act(conversation, error)
    (text,) = results(conversation)
    assert helps in text and len(text) < 2300
