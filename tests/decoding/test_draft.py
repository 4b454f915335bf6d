"""Guesses: that they pay on calls of the usual kinds, and do no harm on any other."""

import json

import pytest

from masking import Choice, ToolMask, load_tools
from tests.decoding.models import (
    TOKENIZER,
    ask,
    encode,
    guess_everywhere,
    header,
    scripted,
)
from tests.drive import random_walk
from tests.formats.support import OWN, tokenizer_for
from tests.formats.test_tags import written
from tests.support import ASK, DATA, TOOLS, call, needs_data, tool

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


@pytest.fixture(autouse=True)
def every_guess(monkeypatch):
    guess_everywhere(monkeypatch)


def passes_of(mask, tok, messages, turn, choice, prefill=True):
    """Have a model write `turn`. Gives what each pass fed of it, as (position, ids)."""
    model = scripted(turn, messages, mask=mask, tok=tok, num_hidden_layers=1)
    start, passes = len(header(messages, mask)), []

    def note(_, __, inputs):
        first, ids = int(inputs["position_ids"][0, 0]) - start, inputs["input_ids"][0].tolist()
        if first + len(ids) >= 0:
            passes.append((max(first, 0), ids[max(-first, 0) :]))

    model.register_forward_pre_hook(note, with_kwargs=True)
    made = mask.generate(model, messages, choice, prefill=prefill, max_new_tokens=len(turn))
    assert made.ids[: len(turn)] == turn
    return passes


def misses(mask, tok, messages, turn, choice="required"):
    """The tokens of a turn that were neither forced nor guessed, and so began another pass."""
    later = passes_of(mask, tok, messages, turn, choice)[1:]
    return [turn[at] for at, _ in later if at < len(turn)]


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
    missed = misses(ToolMask(granite, CATALOG), granite, ask(request_), turn, Choice.auto())
    assert granite.decode(missed) == "\n" * (len(calls) - 1)


def test_a_long_text_is_copied_through_its_escapes(granite):
    text = call("file_write", {"path": "a.txt", "content": DOCUMENT * 3})
    turn = granite.encode(text)
    missed = misses(
        ToolMask(granite, CATALOG), granite, ask(f"Write to a.txt:\n{DOCUMENT * 3}"), turn
    )
    assert len(missed) < len(turn) / 8


def guess_along_random_turns(mask, name, seeds):
    """How many tokens were guessed inside the arguments. All that is fed must be legal."""
    choice, guesses = Choice.specified(name, max_calls=2), 0
    messages = ask("Is 'x' 3, or \\ud83d (-1.5e9)? Zoë")
    prompt = header(messages, mask)
    for seed in seeds:
        turn = random_walk(mask, choice, seed, limit=150)[len(header(ASK, mask)) :]
        for at, fed in passes_of(mask, TOKENIZER, messages, turn, choice, prefill=False):
            ids = turn[:at] + fed
            allowed = mask.allowed(prompt + ids, choice)
            assert allowed[range(len(ids)), ids].all()
            for n in range(at + 1, len(ids)):
                in_call = TOKENIZER.decode(ids[:n]).rpartition("tool_call>")[2]
                guesses += '"arguments":' in in_call and int(allowed[n].sum()) > 1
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
    mask = ToolMask(TOKENIZER, [tool("odd", {"a": schema, 'b"\\': schema}, ["a"])], engine=engine)
    assert guess_along_random_turns(mask, "odd", range(4))


@needs_data
def test_guesses_are_legal_under_real_schemas():
    guessed = []
    for path in sorted((DATA / "catalogs").glob("*.json")):
        for definition in load_tools(path)[::12]:
            mask = ToolMask(TOKENIZER, [definition])
            guessed.append(bool(guess_along_random_turns(mask, definition.name, [0])))
    assert sum(guessed) > len(guessed) / 2


@pytest.mark.parametrize("name", OWN)
def test_calls_are_guessed_in_every_family(name):
    tok = tokenizer_for(name)
    mask = ToolMask(tok, CATALOG)
    text = written(name, ("weather", {"city": "San Diego", "days": 5}))
    turn = encode(mask.format.after_user.empty_think + text, tok)
    messages = ask("The weather in San Diego for 5 days?")
    missed = tok.decode(misses(mask, tok, messages, turn, Choice.required(think=False)))
    assert len(missed.replace("call00000", "")) <= 3, missed  # A call's id can't be guessed.
