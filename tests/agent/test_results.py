"""Results as text, and their structured variation."""

import dataclasses
import datetime
import enum
from pathlib import PurePosixPath

import numpy as np
import pytest
from mcp import types
from pydantic import BaseModel

from masking import MaskingError
from masking.prompt.results import render
from tests.agent.support import OPEN, SCROLL, act, results, scripted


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
    assert render(result)[:2] == (text, False)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (KeyError("page"), "KeyError: 'page'"),
        ({"content": [{"type": "new"}], "isError": True}, '[{"type": "new"}]'),
        (TimeoutError(), "TimeoutError"),
        (ValueError(object()), "ValueError: <object object>"),
        (MaskingError("No such file."), "No such file."),
        (types.CallToolResult(content=[TEXT], is_error=True), "Hello"),
    ],
)
def test_a_failure_says_what_went_wrong(result, text):
    assert render(result)[:2] == (text, True)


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
    shown = results(varied(8, 0, variation_templates=templates))
    assert sorted(shown[2:5]) == sorted(shown[5:8]) == ["a same", "b same", "c same"]


@pytest.mark.parametrize("templates", [["{{ result"], ["{{ name }}"], ["{{ nope }}"], "x", []])
def test_unfit_templates_are_refused(templates):
    with pytest.raises(MaskingError, match="template"):
        scripted("", variation=0, variation_templates=templates)
