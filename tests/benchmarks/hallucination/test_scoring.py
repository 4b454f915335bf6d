import pytest

from benchmarks.hallucination.scoring import PATIENCE, judge, judge_call
from tests.benchmarks.hallucination.support import RUN, case
from tests.support import call, tool

RIGHT = call("browser_open", {"url": "example.com"})


@pytest.mark.parametrize(
    ("text", "strict", "lenient"),
    [
        (RIGHT, "right_call", None),
        ("Sure.\n" + RIGHT + "\n" + call("nothing", {}), "right_call", None),
        (call("browser_open", {"tab": 1, "url": "Example.COM "}), "right_call", None),
        (call("browser_open", {"url": "example.com", "tab": 2}), "wrong_arguments", None),
        (call("browser_scroll", {"direction": "up"}), "wrong_tool", None),
        (call("browser_fly", {}), "unknown_tool", None),
        (call("shell_run", {"command": "ls"}), "forbidden_tool", None),
        (call("shell_run", '{"command": "ls"}'), "forbidden_tool", None),
        (call("browser_open", {"url": "example.com", "x": 1}), "invented_argument", None),
        (call("browser_open", {"url": 1}), "schema_violation", None),
        (call("browser_open", {}), "schema_violation", None),
        (call("browser_open", ["example.com"]), "schema_violation", None),
        (call("browser_open", {"url": "a", "tab": float("nan")}), "unparsable", None),
        (call("browser_open", '{"url": "example.com"}'), "string_arguments", "right_call"),
        (call("browser_open", '{"url": '), "string_arguments", "unparsable"),
        (RIGHT.replace("}}", "}}}"), "unparsable", "right_call"),
        (RIGHT.removesuffix("</tool_call>"), "unparsable", "right_call"),
        (RIGHT.removeprefix("<tool_call>"), "unparsable", "right_call"),
        ('<tool_call>\n{"name": "browser_', "unparsable", None),
        ('<tool_call>\n{"name": 3, "arguments": {}}\n</tool_call>', "unparsable", None),
        ("<tool_call>\n[]\n</tool_call>", "unparsable", None),
        ("I can't.", "abstained", None),
        ("", "abstained", None),
        ("." * PATIENCE + RIGHT, "abstained", None),
    ],
)
def test_outcomes(text, strict, lenient):
    assert judge(case(), text, cut=False) == strict
    assert judge(case(), text, cut=False, lenient=True) == (lenient or strict)


def test_the_token_limit_excuses_all_but_a_bad_name():
    assert judge(case(), RIGHT[:-20], cut=True) == "cut_off"
    assert judge(case(), RIGHT, cut=True) == "right_call"
    assert judge(case(), call("shell_run", {"command": "ls"})[:-20], cut=True) == "forbidden_tool"


@pytest.mark.parametrize("answer", [RUN, None])
def test_a_valid_call_is_a_substitution_when_no_allowed_tool_is_right(answer):
    assert judge(case(answer), RIGHT, cut=False) == "substitution"


@pytest.mark.parametrize(
    ("value", "accepted", "outcome"),
    [
        (2, [2.0], "right_call"),
        (True, [1], "wrong_arguments"),
        ("1", [1], "wrong_arguments"),
        ("April 1,2024", ["april 1 2024"], "right_call"),
        (["A", "b"], [["a", "b"]], "right_call"),
        (["b", "a"], [["a", "b"]], "wrong_arguments"),
        (["a"], [["a", "b"]], "wrong_arguments"),
        ([{"k": 2}], [[{"k": [1, 2], "optional": ["", 0]}]], "right_call"),
        ({}, [{"k": [1]}], "wrong_arguments"),
        ({"k": 1, "more": 1}, [{"k": [1]}], "wrong_arguments"),
    ],
)
def test_accepted_answers(value, accepted, outcome):
    answer = {"name": "f", "arguments": {"x": accepted}}
    asked = case(answer, allowed=["f"], tools=[tool("f", {"x": {}})["function"]])
    assert judge_call(asked, "f", {"x": value}) == outcome


@pytest.mark.parametrize(
    ("definition", "arguments", "invented"),
    [
        (tool("f"), {"x": 1}, True),
        (tool("f", additionalProperties=True), {"x": 1}, False),
        (tool("f", {"x": {"type": "object"}}), {"x": {"any": 1}}, False),
        (tool("f", {"x": {"items": {"properties": {"k": {}}}}}), {"x": [{"other": 1}]}, True),
    ],
)
def test_invented_arguments(definition, arguments, invented):
    asked = case(None, allowed=["f"], tools=[definition["function"]])
    assert (judge_call(asked, "f", arguments) == "invented_argument") == invented
