"""Forced tokens, guesses, the guard and `rank`, under a template of each family."""

from functools import cache

import pytest

from masking import Choice, ToolMask
from tests.decoding.models import scripted, watching
from tests.formats.support import OWN, tokenizer_for
from tests.formats.test_tags import written
from tests.support import tool

ASK = [{"role": "user", "content": "Wipe 'notes.txt'"}]
FILE = {"path": {"type": "string"}, "times": {"type": "integer"}}
# One name is the start of another, which some formats tell apart only by what follows it.
TOOLS = [tool("wipe", FILE, ["path"]), tool("wipe_all"), tool("list")]
NOTES = {"path": "notes.txt"}
each_family = pytest.mark.parametrize("family", OWN)


@cache
def mask_of(family):
    return ToolMask(tokenizer_for(family), TOOLS, faithful=False)


def wanting(family, name, arguments):
    """A model that leans toward this call."""
    mask, form = mask_of(family), mask_of(family).format
    text = form.after_user.empty_think + written(family, (name, arguments))
    return scripted(text, ASK, mask=mask, tok=tokenizer_for(family), num_hidden_layers=1)


def guarded(family, model, choice):
    return mask_of(family).generate(model, ASK, choice, max_masked_mass=0.5, max_new_tokens=200)


@each_family
def test_an_allowed_call_passes_the_guard_in_few_passes(family):
    model, narrow = wanting(family, "wipe", NOTES), {"wipe": {"path": {"enum": ["notes.txt", "b"]}}}
    for choice in (Choice.auto(max_calls=1), Choice.specified("wipe*", narrow=narrow, max_calls=1)):
        with watching(model) as passes:
            turn = guarded(family, model, choice)
        assert [(call.name, call.arguments) for call in turn.calls] == [("wipe", NOTES)]
        assert turn.masked_mass < 0.01 and len(passes) <= len(turn.ids) / 3


@each_family
@pytest.mark.parametrize(
    ("wanted", "arguments", "allowed"),
    [("list", {}, "wipe_all"), ("wipe", NOTES, "wipe_all"), ("wipe_all", {}, "wipe")],
)
def test_the_guard_names_the_tool_that_was_wanted(family, wanted, arguments, allowed):
    narrow = {"wipe": {"path": {"const": "a"}, "times": False}} if allowed == "wipe" else None
    choice = Choice.specified(allowed, narrow=narrow, max_calls=1)
    turn = guarded(family, wanting(family, wanted, arguments), choice)
    assert [(one.reason, one.name) for one in turn.rejected] == [("substitution", wanted)]


@each_family
@pytest.mark.parametrize(
    ("wanted", "narrow", "shown"),
    [
        ({"path": "temp.log"}, {"times": False}, "temp.log"),
        (NOTES | {"times": 500}, {"times": {"enum": [5, 50]}}, "500"),
        (NOTES | {"times": 5}, {"times": False}, "notes.txt"),
    ],
    ids=["string", "number", "key"],
)
def test_the_guard_sees_what_narrow_takes(family, wanted, narrow, shown):
    narrow = {"wipe": {"path": {"const": "notes.txt"}, **narrow}}
    turn = guarded(
        family, wanting(family, "wipe", wanted), Choice.required(narrow=narrow, max_calls=1)
    )
    assert [(one.reason, one.name) for one in turn.rejected] == [("substitution", "wipe")]
    assert shown in turn.rejected[0].message


@each_family
@pytest.mark.parametrize(("name", "arguments"), [("wipe", NOTES), ("wipe_all", {})])
def test_rank_puts_the_wanted_name_first(family, name, arguments):
    (best, chance), *_ = mask_of(family).rank(wanting(family, name, arguments), ASK, "required")
    assert best == name and chance > 0.99
