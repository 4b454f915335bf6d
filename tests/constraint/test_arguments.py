"""The graph of argument states against its slow twin: a new matcher for every text."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from llguidance import LLMatcher

from masking import Choice, ToolMask
from tests import support
from tests.drive import (
    accepts,
    cached_and_fresh_masks,
    passes,
    random_walk,
    turn_ids,
)
from tests.strategies import catalogs
from tests.support import TOOLS, call, tool

BYTES = support.tokenizer("bytes")
TEXT = {"type": "string"}


def variant(kind, value):
    properties = {"kind": kind, "value": value}
    return {"type": "object", "properties": properties, "required": [*properties]}


# Here what was written earlier decides what may come later, so forgetting it would show.
UNION = [variant({"const": "a"}, TEXT), variant(TEXT, {"type": "null"}), variant({"const": 1}, {})]
TRICKY = {
    "union": {"anyOf": UNION},
    "set": {"type": "array", "items": {"enum": ["a", "b", 1]}, "uniqueItems": True},
    "short": {"type": "string", "maxLength": 3},
    "between": {"type": "string", "minLength": 2, "maxLength": 40},
    "apart": {"anyOf": [{**TEXT, "maxLength": 2}, {**TEXT, "minLength": 5}]},
    "either": {"anyOf": [{"type": "array", "items": {"type": t}} for t in ("string", "integer")]},
    "exact": {"enum": [[1, "a"], [2, "b"], {"a": [1]}, {"a": [2], "b": 3}]},
}


@given(catalogs())
@example([tool(name, {name: schema, "after": TEXT}) for name, schema in TRICKY.items()])
def test_shared_states_allow_what_a_new_matcher_allows(tools):
    mask, choice = ToolMask(BYTES, tools), Choice.required(max_calls=1)
    seeds = range(3 * len(tools) + 20 * (len(tools) == len(TRICKY)))
    turns = (mask.parse(random_walk(mask, choice, seed, limit=120)).ids for seed in seeds)
    for written, cached, fresh in cached_and_fresh_masks(mask, turns):
        assert cached == fresh, BYTES.decode(written)


def calls_of(monkeypatch, method):
    """A list that gets the arguments of each call to a method of llguidance's matcher."""
    seen, original = [], getattr(LLMatcher, method)
    monkeypatch.setattr(LLMatcher, method, lambda m, *a: seen.append(a) or original(m, *a))
    return seen


@pytest.fixture
def asked(monkeypatch):
    """One entry for each time that the engine is asked for a mask."""
    return calls_of(monkeypatch, "compute_bitmask")


def test_a_new_choice_compiles_nothing_and_a_schema_is_compiled_once(granite, monkeypatch):
    twins = [tool(f"twin_{n}", {"text": TEXT}) for n in range(3)]
    mask = ToolMask(granite, [*TOOLS, *twins])
    used = calls_of(monkeypatch, "is_error")  # It is checked after each compilation and mask.
    for pattern in ("browser_*", "shell_*", "twin_*"):
        assert passes(
            mask, granite, Choice.specified(pattern), '<tool_call>\n{"name": "', end=False
        )
    assert used == []
    for n in range(3):
        assert passes(mask, granite, Choice.auto(f"twin_{n}"), call(f"twin_{n}", {"text": "x"}))
        assert bool(used) == (n == 0)
        used.clear()


def test_a_call_with_new_strings_needs_no_engine(granite, asked):
    mask = ToolMask(granite, TOOLS)
    assert passes(mask, granite, "required", call("shell_run", {"command": "ls\nthe é"}))
    asked.clear()
    assert passes(
        mask, granite, "required", call("shell_run", {"command": "cat a\nb " * 500 + "c"})
    )
    assert asked == []


def test_new_numbers_need_no_engine(granite, asked):
    mask = ToolMask(granite, [tool("move", {"x": {"type": "integer"}, "y": {"type": "number"}})])
    assert passes(mask, granite, "required", call("move", {"x": 2468, "y": 0.25}))
    asked.clear()
    for x, y in [(1000, 0.01), (9317, 0.99)]:
        assert passes(mask, granite, "required", call("move", {"x": x, "y": y}))
    assert asked == []


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "number"}, ["1.79e308", "2.79e307", "0.5", "20"], ["1.80e308", "2.79e308", "00"]),
        ({"type": "number"}, ["2.5e300", "25.5e30"], ["0.5e300", "25.5e300", "2.5.5", "25."]),
        ({"type": "integer"}, ["2" * 200, "-20"], ["3" * 201, "-0", "02", "2.5"]),
        ({"type": "integer", "maximum": 250}, ["249", "250"], ["251", "349"]),
        ({"type": "integer", "multipleOf": 7}, ["21", "700"], ["22", "701"]),
        ({"type": "integer", "multipleOf": 3}, ["9" * 15, "-" + "9" * 30], ["9" * 20 + "8"]),
        ({"type": "number", "multipleOf": 1}, ["21", "21.0"], ["21.5"]),
        ({"enum": [23, 45, "a"]}, ["23", "45"], ["25", "43"]),
        ({"enum": [[23, 1], [45, 2]]}, ["[23, 1]", "[45, 2]"], ["[23, 2]", "[45, 1]"]),
    ],
)
def test_digits_are_forgotten_only_where_they_do_not_matter(schema, good, bad):
    mask = ToolMask(BYTES, [tool("set", {"n": schema})])
    for number in good + bad:
        written = call("set", {"n": "?"}).replace('"?"', number)
        assert passes(mask, BYTES, "required", written) == (number in good), number


@pytest.mark.parametrize("bounds", [{"minLength": 3}, {"minLength": 1, "maxLength": 9000}])
def test_a_string_far_from_its_bounds_needs_no_engine(granite, asked, bounds):
    mask = ToolMask(granite, [tool("write", {"text": {**TEXT, **bounds}})])
    assert passes(mask, granite, "required", call("write", {"text": "cat a\nb " * 2 + "c"}))
    asked.clear()
    assert passes(mask, granite, "required", call("write", {"text": "cat a\nb " * 500 + "c"}))
    assert asked == []


@pytest.mark.parametrize("unit", ["a", "word ", "é", "🙂", "\n", '"', "\x01", "-" * 64])
def test_a_long_string_is_counted_to_the_character(granite, unit):
    mask = ToolMask(granite, [tool("write", {"text": {**TEXT, "minLength": 9, "maxLength": 400}})])
    for length in (400, 401, 8, 9, 399, 402, 200):
        written = call("write", {"text": (unit * 402)[:length]})
        assert passes(mask, granite, "required", written) == (9 <= length <= 400), length


def test_the_states_of_a_grammar_are_kept_only_up_to_a_limit(asked):
    mask = ToolMask(BYTES, [tool("focus", {"tab": {"type": "integer", "maximum": 5000}})])

    def needs_engine(tab):
        asked.clear()
        assert accepts(mask, "required", BYTES.encode(call("focus", {"tab": tab})))
        return bool(asked)

    assert needs_engine(1000) and not needs_engine(1000)
    assert all(map(needs_engine, range(1001, 2200)))
    assert needs_engine(1000)


def test_rows_far_apart_in_one_tool_do_not_replay_each_other(monkeypatch):
    mask = ToolMask(BYTES, [tool("write", {"text": {**TEXT, "pattern": "^[a-z]*$"}})])
    turns = [turn_ids(mask, BYTES, call("write", {"text": letter * 400})) for letter in "xz"]
    rows, processor = torch.tensor([p + turn for p, turn in turns]), mask.processor("required")
    consumed, undone = calls_of(monkeypatch, "consume_tokens"), calls_of(monkeypatch, "rollback")
    for length in range(len(turns[0][0]), rows.shape[1]):
        if length == rows.shape[1] - 200:
            consumed.clear()
            undone.clear()
        scores = processor(rows[:, :length], torch.zeros(2, len(BYTES)))
        assert (scores[[0, 1], rows[:, length]] == 0).all()
    assert {len(tokens) for (tokens,) in consumed} == {1}
    assert undone == []


def test_when_the_engine_gives_up_the_turn_ends_and_the_call_is_rejected(asked, monkeypatch):
    monkeypatch.setattr(LLMatcher, "is_error", lambda _: bool(asked))
    mask = ToolMask(BYTES, TOOLS)
    turn = mask.parse(random_walk(mask, Choice.required(), 0))
    assert (turn.calls, [r.reason for r in turn.rejected]) == ([], ["cut_off"])


STEMS = [
    "occurr",
    "inter",
    "trans",
    "https://example.com/occurr",
    "re",
    "==",
    "-",
    "_",
    "caf",
    "茶",
    " ",
]
ENDINGS = [
    "",
    "ence",
    "ing",
    "ed",
    "s",
    "al",
    "est",
    "action",
    "late",
    "=",
    ">",
    "/",
    "é",
    "を",
    " a",
    "1",
]


@given(
    kind=st.sampled_from(["granite", "smol", "sentencepiece"]),
    stem=st.lists(st.sampled_from(STEMS + ENDINGS), min_size=1, max_size=3).map("".join),
    endings=st.lists(st.sampled_from(ENDINGS), min_size=1, max_size=3, unique=True),
)
@example(kind="granite", stem="occurr", endings=["ence", "ing"])
@example(kind="granite", stem="==", endings=[""])
def test_words_that_share_a_stem_pass_as_the_tokenizer_splits_them(kind, stem, endings):
    tokenizer, words = support.tokenizer(kind), [stem + ending for ending in endings]
    tools = [
        tool("values", {"x": {"enum": words}, "n": {"type": "integer"}}, ["x"]),
        tool("keys", {word: {"type": "integer"} for word in words}, []),
    ]
    mask = ToolMask(tokenizer, tools)
    for word in words:
        calls = [("values", {"x": word}), ("values", {"x": word, "n": 1}), ("keys", {word: 1})]
        assert passes(mask, tokenizer, "required", "\n".join(call(*one) for one in calls)), word


def test_forced_brackets_pass_however_they_go_on(granite):
    empty = {"type": "object", "additionalProperties": False}
    mask = ToolMask(granite, [tool("t", {"x": {"type": "array", "minItems": 1, "items": empty}})])
    for count in (1, 2):
        assert passes(mask, granite, "required", call("t", {"x": [{}] * count}))
