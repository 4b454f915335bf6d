"""Choices, and how they pick tools from a catalog."""

import dataclasses
import pickle
from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from masking import Choice, MaskingError, Policy, ToolMask
from tests import support
from tests.support import TOOLS


def test_a_choice_is_a_frozen_hashable_value():
    paths = ["a.txt"]
    choice = Choice.auto("a*", deny="ab", narrow={"read": {"path": {"enum": paths}}})
    paths.append("b.txt")
    same = Choice.auto("a*", deny=["ab"], narrow={"read": {"path": {"enum": ["a.txt"]}}})
    assert {choice, same, pickle.loads(pickle.dumps(choice)), eval(repr(choice))} == {same}
    assert Choice.auto(think=True) != Choice.auto(think=1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        choice.mode = "none"


@pytest.mark.parametrize("mode", [Choice.auto, Choice.specified])
def test_names_may_come_in_a_list(mode):
    assert mode(["a", "b"]) == mode({"b", "a"}) == mode("a", [], iter("b")) == mode("a", "b")


@pytest.mark.parametrize(
    "make", [Choice.specified, lambda: Choice.specified(*[], deny="b"), lambda: Choice("specified")]
)
def test_specified_without_a_pattern_is_refused(make):
    with pytest.raises(MaskingError, match=r"needs a tool's name.*Choice.required\(\)"):
        make()


CHAT, RESPONSES = {"type": "function", "function": {"name": "a"}}, {"type": "function", "name": "a"}


@pytest.mark.parametrize(
    ("value", "choice"),
    [
        ("auto", Choice.auto()),
        ("required", Choice.required()),
        ("none", Choice.none()),
        (CHAT, Choice.specified("a")),
        (RESPONSES, Choice.specified("a")),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CHAT]}},
            Choice.auto("a"),
        ),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [RESPONSES]},
            Choice.specified("a"),
        ),
        ({"type": "allowed_tools", "mode": "auto", "tools": []}, Choice.none()),
    ],
)
def test_openai_tool_choice_values(value, choice):
    assert Policy({"work": value}).choices == {"work": choice}


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: "browser_*", "not a choice"),
        (lambda: "specified", "not a choice"),
        (lambda: {"type": "function"}, "names no function"),
        (lambda: {"type": "allowed_tools", "mode": "required", "tools": []}, "lists no tool"),
        (lambda: {"type": "function", "name": "shell_*"}, "matches no tool"),
        (lambda: Choice.required("shell_*"), "Use Choice.specified"),
        (lambda: Choice.specified([["a", "b"]]), "tool name or a glob"),
        (lambda: Choice.specified([]), "empty list"),
        (lambda: Choice.auto(name for name in ()), "empty list"),
        (lambda: Choice.auto(max_calls=0), r"Choice.none\(\)"),
        (lambda: Choice.auto(think=-1), "think must be"),
        (lambda: Choice.auto(narrow={"shell_run": ["ls"]}), "narrow must look like"),
        (lambda: Choice.auto(narrow={"shell_rum": {}}), "Did you mean 'shell_run'"),
        (lambda: Choice.auto("browsr_*"), "matches no tool. Did you mean 'browser_"),
        (lambda: Choice.auto("Shell_Run"), "Did you mean 'shell_run'"),
        (lambda: Choice.auto("shell_"), r"write 'shell_\*'"),
        (lambda: Choice.auto(deny="file_*"), "matches no tool"),
        (lambda: Choice.specified("shell_*", deny="s*"), "leaves no tool"),
        (list, "list of choices is empty"),
    ],
)
def test_a_bad_choice_names_its_cause(make, says):
    with pytest.raises(MaskingError, match=says):
        ToolMask(support.tokenizer("bytes"), TOOLS).processor(make())


@given(
    names=st.lists(st.text("ab_é", min_size=1, max_size=4), min_size=1, unique=True),
    pattern=st.lists(st.sampled_from([*"ab_é*?", "[ab]", "[!a]"]), max_size=4).map("".join),
)
def test_selection_agrees_with_fnmatch(names, pattern):
    mask = ToolMask(support.tokenizer("bytes"), [{"name": name} for name in names], engine=None)
    if expected := [name for name in names if fnmatchcase(name, pattern)]:
        choice = mask.tool_choice(Choice.auto(pattern))
        listed = [] if choice == "auto" else choice["allowed_tools"]["tools"]
        assert ([tool["function"]["name"] for tool in listed] or names) == expected
    else:
        with pytest.raises(MaskingError):
            mask.tool_choice(Choice.auto(pattern))
