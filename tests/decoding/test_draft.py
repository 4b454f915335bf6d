"""Guesses: that they pay on calls of the usual kinds, and do no harm on any other."""

import json

import numpy as np
import pytest

from masking import Choice, ToolMask, load_tools
from masking.decoding.draft import Drafter
from masking.formats.writer import Call, write_calls
from tests.decoding.models import MASK, ask, header
from tests.drive import random_walk
from tests.formats.support import OWN, tokenizer_for
from tests.support import DATA, TOOLS, call, needs_data, tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DOCUMENT = (
    'Dear Ana,\n\nthe "blue" folder is on the shelf, under the stairs. ' * 2 + "Bring it today."
)
CATALOG = [
    *TOOLS,
    tool("file_write", {"path": STRING, "content": STRING}),
    tool("weather", {"city": STRING, "days": INTEGER}),
    tool("plot", {"xs": {"type": "array", "items": INTEGER}}),
    tool(
        "resize",
        {"size": {"anyOf": [{"$ref": "#/$defs/Size"}, {"type": "null"}]}},
        **{"$defs": {"Size": tool("", {"w": INTEGER, "h": INTEGER})["function"]["parameters"]}},
    ),
]


def misses(mask, messages, turn, choice="required", guesses=None, prefilled=0):
    """The positions of a turn that are neither forced nor guessed, were each to start a pass."""
    constraint, missed = mask._bind(choice), []
    drafter, state = Drafter(header(messages, mask), constraint, 0.1), constraint.start
    for position, token in enumerate(turn):
        drafter.start(turn[:position])
        allowed = constraint.allowed(state)
        if allowed.only is None and position >= prefilled:
            guess = drafter.guess(state, allowed)
            assert guess is None or guess in allowed
            if guess is not None and guesses is not None and constraint.position(state):
                guesses.append(guess)
            missed += [token] * (guess != token)
        state = constraint.step(state, token)
    return missed


@pytest.mark.parametrize(
    ("request_", "calls"),
    [
        (
            "Open https://example.com/a?b=c, please",
            [("browser_open", {"url": "https://example.com/a?b=c"})],
        ),
        ("Open example.com in tab 3", [("browser_open", {"url": "example.com", "tab": 3})]),
        ("Scroll down", [("browser_scroll", {"direction": "down"})]),
        ("Run `git status -s`", [("shell_run", {"command": "git status -s"})]),
        ("Plot 4, 18, 2468013 and 1,500", [("plot", {"xs": [4, 18, 2468013, 1500]})]),
        ("Resize to 640 by 480", [("resize", {"size": {"w": 640, "h": 480}})]),
        (
            "The weather in San Diego and in Oslo for 5 days?",
            [("weather", {"city": city, "days": 5}) for city in ("San Diego", "Oslo")],
        ),
    ],
)
def test_a_call_that_follows_from_the_request_is_guessed_whole(granite, request_, calls):
    turn = granite.encode("\n".join(call(*one) for one in calls))
    missed = misses(ToolMask(granite, CATALOG), ask(request_), turn, Choice.auto())
    assert granite.decode(missed) == "\n" * (len(calls) - 1)


def test_a_long_text_is_copied_through_its_escapes(granite):
    text = call("file_write", {"path": "a.txt", "content": DOCUMENT * 3})
    turn = granite.encode(text)
    missed = misses(ToolMask(granite, CATALOG), ask(f"Write to a.txt:\n{DOCUMENT * 3}"), turn)
    assert len(missed) < len(turn) / 8


def guess_along_random_turns(mask, name, seeds):
    """The guesses made inside the arguments, each of which `misses` has found legal."""
    choice, guesses = Choice.specified(name, max_calls=2), []
    for seed in seeds:
        ids = random_walk(mask, choice, seed, limit=150)
        start = mask._bind(choice).compiled.header.locate(np.array(ids)).turn
        misses(mask, ask("Is 'x' 3, or \\ud83d (-1.5e9)? Zoë"), ids[start:], choice, guesses)
    return guesses


@pytest.mark.parametrize("engine", ["llguidance", None])
@pytest.mark.parametrize(
    "schema",
    [
        True,
        {"type": ["null", "array"], "prefixItems": [STRING], "items": False},
        {"enum": [None, 1.5, "", {"a": []}, [[]]], "default": {"a": []}},
        {"anyOf": [False, {"$ref": "#"}, INTEGER]},
        {"type": "object", "properties": {"type": STRING, "properties": True, "": INTEGER}},
        {"type": "object", "additionalProperties": {"type": "array"}},
    ],
    ids=json.dumps,
)
def test_guesses_are_legal_under_unusual_schemas(schema, engine):
    mask = ToolMask(
        MASK._tokenizer, [tool("odd", {"a": schema, 'b"\\': schema}, ["a"])], engine=engine
    )
    assert guess_along_random_turns(mask, "odd", range(4))


@needs_data
def test_guesses_are_legal_under_real_schemas():
    guessed = []
    for path in sorted((DATA / "catalogs").glob("*.json")):
        for definition in load_tools(path)[::12]:
            mask = ToolMask(MASK._tokenizer, [definition])
            guessed.append(bool(guess_along_random_turns(mask, definition.name, [0])))
    assert sum(guessed) > len(guessed) / 2


@pytest.mark.parametrize("name", OWN)
def test_calls_are_guessed_in_every_family(name):
    mask = ToolMask(tokenizer_for(name), CATALOG)
    form, vocabulary = mask.format, mask._vocabulary
    text = write_calls(form, [Call("weather", {"city": "San Diego", "days": 5})])
    turn = vocabulary.encode((form.after_user.empty_think + text).encode())
    request, guesses = ask("The weather in San Diego for 5 days?"), []
    missed = misses(mask, request, turn, "required", guesses, len(mask._bind("required").prefill))
    missed = vocabulary.decode(missed).decode()
    assert len(guesses) >= 5
    assert len(missed.strip("0")) <= 3, missed  # A call's id can't be guessed.
