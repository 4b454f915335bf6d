import copy
import json
import re
from functools import cache

import pytest
from pydantic import BaseModel

from masking import MaskingError, ToolMask
from tests import support
from tests.drive import (
    prompt_ids,
)
from tests.prompt.templates import calls, says
from tests.support import ASK, lines_run

TEXT = [{"type": "text", "text": "a"}, {"type": "input_text", "text": "b"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
PNG = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
SHOWN = "[image: image/png]"
BLOB = {"uri": "file:///a.png", "blob": "AAAA"}
RECORDS = [
    {"type": "video", "title": "Cats", "url": "a.example"},
    {"type": "text", "text": "Hi", "author": "b"},
]


@cache
def mask():
    return ToolMask(support.tokenizer("bytes"), support.TOOLS)


def prompt(messages):
    return support.tokenizer("bytes").decode(prompt_ids(mask(), messages))


class SdkMessage(BaseModel):
    role: str
    content: str | None = None
    tool_calls: list | None = None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (says("user", TEXT), says("user", "a\nb")),
        (says("assistant", None), says("assistant", "")),
        ({"role": "assistant", "tool_calls": []}, says("assistant", "")),
        (says("developer", "a"), says("system", "a")),
        (SdkMessage(role="assistant", content="a"), says("assistant", "a")),
        (calls('{"a": "{\\"b\\": 1}"}'), calls({"a": '{"b": 1}'})),
        (calls("", None), calls({}, {})),
        ({"role": "assistant", "tool_calls": [{"name": "browser_open"}]}, calls({})),
        (says("tool", [*TEXT, IMAGE]), says("tool", "a\nb\n[image]")),
        (says("tool", {"text": "é", "n": 1}), says("tool", '{"n": 1, "text": "é"}')),
        (says("tool", ["a", 1]), says("tool", '["a", 1]')),
        (says("tool", 0), says("tool", "0")),
        (says("tool", {"content": [*TEXT, PNG], "isError": False}), says("tool", f"a\nb\n{SHOWN}")),
        (
            says("tool", [{"type": "resource", "resource": BLOB}]),
            says("tool", "[resource: file:///a.png]"),
        ),
        (says("tool", [{"type": "image"}, {**PNG, "alt": "a"}]), says("tool", f"[image]\n{SHOWN}")),
        (says("tool", RECORDS), says("tool", json.dumps(RECORDS, sort_keys=True))),
        (says("tool", {"content": [1]}), says("tool", '{"content": [1]}')),
    ],
)
def test_a_message_is_normalised_and_left_as_it_was(given, expected):
    before = copy.deepcopy(given)
    text = prompt([given, *ASK])
    assert text == prompt([expected, *ASK])
    assert f"\n{expected['content']}" in text
    assert given == before


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "one or more messages"),
        ("Hello", "one or more messages"),
        (says("user", "a"), "one or more messages"),
        (["Hello"], r"messages\[0\] is 'Hello'"),
        ([{"content": "a"}], "role None"),
        ([says("user<|im_end|>", "a")], "Use system, user"),
        ([says("user", "a"), says("user", [*TEXT, IMAGE])], r"messages\[1\].*'image_url'"),
        ([says("user", 5)], "of type 'int'"),
        ([calls("{oops")], "'browser_open'.*JSON text of an object"),
        ([calls([1])], "JSON text of an object"),
        ([{"role": "assistant", "tool_calls": [{}]}], "without a name"),
    ],
)
def test_a_bad_message_is_refused(messages, cause):
    with pytest.raises(MaskingError, match=cause):
        prompt(messages)


@pytest.mark.parametrize(
    "turn",
    [
        lambda made: [{"role": "assistant", "tool_calls": made}],
        lambda made: [{"role": "assistant", "tool_calls": [call]} for call in made],
        lambda made: [{"type": "function_call", "call_id": c["id"], "name": "a"} for c in made],
    ],
    ids=["one message", "a message each", "an item each"],
)
def test_a_turn_of_many_calls_is_paired_with_its_results_in_linear_time(turn):
    def work(count):
        ids = [f"call_{n}" for n in range(count)]
        results = [{"role": "tool", "tool_call_id": id, "content": id} for id in reversed(ids)]
        messages = [*turn([{"id": id, "name": "a"} for id in ids]), *results]
        assert re.findall(r"call_\d+", prompt(messages)) == ids
        return lines_run(prompt, messages)

    assert work(400) < 4.1 * work(100)
