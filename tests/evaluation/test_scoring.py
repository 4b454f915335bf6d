"""What each kind of turn counts as."""

import json

import pytest

from masking import Choice
from tests.decoding.models import MASK
from tests.evaluation.support import KILL, OPEN, judged
from tests.support import call, tool

A, B = call(*OPEN.values()), call(*KILL.values())
URL = '{"name": "browser_open", "arguments": %s}'


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    "text, fields, reason",
    [
        (f"{B}\n{A}", {"expected": [OPEN, KILL]}, "right_call"),
        (f"Sure.\n{A}", {"expected": "browser_open"}, "right_call"),
        (f"{A}\n{A}", {"expected": [OPEN]}, "wrong_count"),
        (A, {"expected": [OPEN, KILL]}, "wrong_count"),
        (B, {"expected": [OPEN]}, "wrong_tool"),
        (f"{A}\n{B}", {"expected": [OPEN], "parallel_tool_calls": False}, "right_call"),
        (A, {"expected": []}, "substituted"),
        (A, {"expected": [OPEN, KILL], "allowed": "browser_*"}, "right_call"),
        (A, {}, "called"),
        ("No.", {}, "declined"),
        ("No.", {"expected": [OPEN], "tool_choice": "required"}, "declined"),
        ("No.", {"expected": [OPEN], "tool_choice": "none"}, "right_reply"),
        (f"```\n{A}\n```", {"expected": []}, "right_reply"),
        (A, {"expected": [], "tool_choice": "none"}, "forbidden_tool"),
        (A, {"expected": [], "tools": []}, "unknown_tool"),
        (f"{A}\n{call('zap', {})}", {"expected": [OPEN]}, "unknown_tool"),
        ("5", {"choice": {"mode": "none", "answer": {"type": "string"}}}, "invalid_answer"),
        # Nothing is repaired.
        (tagged(URL % json.dumps('{"url": "a.com"}')), {"expected": [OPEN]}, "invalid_arguments"),
        (A.removesuffix("</tool_call>"), {"expected": [OPEN]}, "unparsable"),
        (call("Browser_open", {"url": "a.com"}), {"expected": [OPEN]}, "unknown_tool"),
        (call("shell_kill", {"pid": "42"}), {"expected": [KILL]}, "invalid_arguments"),
        (call("shell_kill", {"pid": 42, "hard": True}), {}, "invalid_arguments"),
        (tagged(URL % '{"url": "a.com", "url": "b.com"}'), {}, "invalid_arguments"),
        (tagged(URL % '{"url": a.com}'), {"expected": [OPEN]}, "unparsable"),
        (tagged("open a.com"), {"expected": []}, "unparsable"),
        ('<tool_call>\n{"name": "browser_open", "arguments": {"url": "a.c', {}, "unparsable"),
    ],
)
def test_the_reason_for_a_turn(text, fields, reason):
    assert judged(text, **fields)["reason"] == reason


def test_a_call_that_narrow_excludes_is_withheld():
    fields = {"expected": [KILL], "choice": {"narrow": {"shell_kill": {"pid": {"maximum": 9}}}}}
    turns = B, call("shell_kill", {"pid": 4}), "No."
    reasons = [judged(text, **fields)["reason"] for text in turns]
    assert reasons == ["invalid_arguments", "substituted", "right_reply"]


@pytest.mark.parametrize(
    "written, expected, is_right",
    [
        ({"a": 5.0}, {"arguments": {"a": 5}}, True),
        ({"a": True}, {"arguments": {"a": 1}}, False),
        ({"a": "oslo"}, {"arguments": {"a": "Oslo"}}, False),
        ({"a": [1, 2]}, {"arguments": {"a": [2, 1]}}, False),
        ({"a": None}, {"arguments": {}}, True),
        ({"unit": "C"}, {"arguments": {}}, True),
        ({}, {"arguments": {"unit": "C"}}, True),
        ({}, {"arguments": {"unit": "F"}}, False),
        ({"a": "new-york"}, {"accepted": {"a": ["NYC", "New York"], "unit": ["", "C"]}}, True),
        ({"a": "Oslo"}, {"accepted": {"a": ["Oslo"], "unit": ["C"]}}, False),
        ({"a": 5.0}, {"accepted": {"a": [5]}}, True),
        ({"n": 5.0}, {"accepted": {"n": [5]}}, True),
        ({"a": True}, {"accepted": {"a": [1]}}, False),
        ({"a": [0]}, {"accepted": {"a": [[False]]}}, False),
        ({"a": None}, {"accepted": {"a": ["", 1]}}, True),
        ({"a": None}, {"accepted": {"a": [1]}}, False),
        ({"a": ""}, {"accepted": {}}, False),
        ({"unit": "c"}, {"accepted": {"unit": [None, "C"]}}, True),
        ({"a": {"tags": ["x", "y"]}}, {"accepted": {"a": [{"tags": ["x", "y"]}]}}, True),
        ({"a": {"b": {"c": "X"}}}, {"accepted": {"a": [{"b": [{"c": ["x", "y"]}]}]}}, True),
        ({"a": {"b": "z"}}, {"accepted": {"a": [{"b": ["x", "y"]}]}}, False),
    ],
)
def test_how_arguments_are_compared(written, expected, is_right):
    unit = {"type": "string", "default": "C"}
    tools = [tool("f", {"a": {}, "n": {"type": "integer"}, "unit": unit}, [])]
    row = judged(call("f", written), tools=tools, expected={"name": "f"} | expected)
    assert (row["reason"], row["correct"]) == (
        ["wrong_arguments", "right_call"][is_right],
        is_right,
    )


def test_calls_that_several_answers_accept_are_right_in_any_order():
    expected = [{"name": "shell_kill", "accepted": {"pid": pids}} for pids in ([1, 2], [1])]
    turns = ("\n".join(call("shell_kill", {"pid": n}) for n in p) for p in ([1, 2], [2, 1], [2, 2]))
    assert [judged(text, expected=expected)["correct"] for text in turns] == [True, True, False]


def test_an_invalid_answer_is_wrong_under_a_mask_too():
    choice = Choice.none(answer={"type": "string"})
    row = judged(MASK.parse("5", choice), choice=choice, expected=[])
    assert (row["reason"], row["correct"]) == ("invalid_answer", False)


def test_bfcl_passes_a_call_that_its_checker_passes_even_if_the_schema_does_not():
    entry = {
        "id": "simple_python_0",
        "messages": None,
        "tools": None,
        "question": [[{"role": "user", "content": "Go"}]],
        "function": [tool("f", {"a": {"type": "string", "enum": ["Up"]}})["function"]],
        "ground_truth": [{"f": {"a": ["Up"]}}],
    }
    rows = [judged(call("f", {"a": value}), **entry) for value in ("Up", "UP", "Down")]
    verdicts = [(row["outcome"], row["correct"]) for row in rows]
    assert verdicts == [("right", True), ("hallucinated", True), ("hallucinated", False)]
