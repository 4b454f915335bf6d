"""The mask is sound and complete in formats that hypothesis draws, read from their templates."""

import random
import re

import jsonschema
import pytest
from hypothesis import Phase, assume, given, note, settings
from hypothesis import strategies as st

from masking import Choice, MaskingError
from tests import strategies
from tests.drive import (
    CallFormat,
    Notation,
    Parameters,
    TurnStart,
    ValueLiterals,
    constraint_of,
)
from tests.formats.drawn import call_formats, source_of, tokenizer_with, turn_text, unruly
from tests.formats.turns import Turns
from tests.test_properties import SEEDS, choices, schemas_of

WORDS = {"bytes": 0.5, "granite": 0.25}
"""A small vocabulary and a real one, with their share of the examples."""
STARTS = ["get", "get_all", "files.read"]


@st.composite
def catalogs(draw):
    """Names that a real vocabulary joins to what stands before them, and that share a start."""
    tools = draw(strategies.catalogs())
    for tool, name in zip(tools, draw(st.permutations(STARTS)), strict=False):
        tool["function"]["name"] = draw(st.sampled_from([tool["function"]["name"], name]))
    return tools


def model_for(words, form, tools, **options):
    note(turn_text(form, [("f", {"s": "hi", "o": {"k": [True]}}), ("g", {})]))
    try:
        return Turns(tokenizer_with(words), tools, template=source_of(form), **options)
    except MaskingError as error:
        assume("Rename the tool" not in str(error))
        raise


def drawn_calls(data, schemas, names, most):
    names = data.draw(st.lists(st.sampled_from(names), min_size=1, max_size=most))
    return [(name, data.draw(strategies.arguments(schemas[name]))) for name in names]


def can_write(form, value, top=True):
    """False where a key holds the format's punctuation, or a raw string its own closer."""
    if form.parameters is None:
        return True
    notation = form.notation
    if isinstance(value, dict):
        plain = all(key.isalnum() for key in value) or not (top or notation.bare_keys)
        return plain and all(can_write(form, item, top=False) for item in value.values())
    if isinstance(value, list):
        return all(can_write(form, item, top=False) for item in value)
    closer = form.parameters.string.after
    return not (isinstance(value, str) and closer and (value + closer).find(closer) < len(value))


def is_ambiguous(form, schema, value):
    """Whether a raw string could just as well be a value of another type."""
    parameters = form.parameters
    raw = parameters and not parameters.scalars.quote and parameters.string == parameters.other
    is_string = isinstance(schema, dict) and schema.get("type") == "string"
    return raw and isinstance(value, str) and not is_string


def check_complete(words, form, tools, data, **options):
    model, schemas = model_for(words, form, tools, **options), schemas_of(tools)
    choice, allowed = data.draw(choices(list(schemas)).filter(lambda pair: pair[1]))
    calls = drawn_calls(data, schemas, allowed, choice.max_calls or 2)
    assume(all(can_write(form, arguments) for _, arguments in calls))
    words_first = (
        data.draw(st.sampled_from(["", "Sure.", "So:\n"])) if choice.mode == "auto" else ""
    )
    text = turn_text(form, calls, words_first if model.mask.format.opener else "")
    note(text)
    parsed = model.calls(text, choice)
    assert [name for name, _ in parsed] == [name for name, _ in calls]
    for (name, written), (_, read) in zip(calls, parsed, strict=True):
        assert list(read) == list(written)
        for key, value in written.items():
            schema = schemas[name]["properties"].get(key)
            assert read[key] == value or is_ambiguous(form, schema, value)
    prompt, prefilled = model.prompt(choice), model.prompt(choice, prefill=True)
    if choice.mode != "auto" and not choice.think:
        assert (prompt + model.ids(text))[: len(prefilled)] == prefilled


def check_sound(words, form, tools, seed, data, walk_under=None, **options):
    model, schemas = model_for(words, form, tools, **options), schemas_of(tools)
    choice, allowed = data.draw(choices(list(schemas)))
    calls = drawn_calls(data, schemas, list(schemas), 2)
    bad = [(calls[0][0], {"invented": 1}), ("invented", {}), (calls[-1][0], {})]
    turns = [calls, *([call] for call in bad)]
    rng, constraint = random.Random(seed), constraint_of(model.mask, walk_under or choice)
    relaxed = {gap.tool for gap in model.mask.check()}
    for _ in range(4):
        texts = [turn_text(form, each) for each in rng.sample(turns, len(turns))]
        ids = walk(constraint, rng, model.ids("".join(texts) + "<think>Hm.</think>"))
        note(repr(model.tokenizer.decode(ids)))
        if ids[-1] not in constraint.compiled.ends:
            continue  # Chance may never spell what a pattern asks for.
        turn = model.parse(ids, choice)
        for each in turn.rejected:  # A raw string may hold anything, even what spoils its call.
            overrun = form.parameters and re.search("own markup|was cut off", each.message)
            assert overrun or (each.reason == "invalid_arguments" and each.name in relaxed)
        made = len(turn.calls) + len(turn.rejected)
        assert made <= (choice.max_calls or made)
        assert choice.mode in ("auto", "none") or (made and not turn.text)
        opener = model.mask.format.opener
        assert not opener or opener not in turn.text + (turn.reasoning or "")
        for call in turn.calls:
            assert call.name in allowed
            jsonschema.validate(call.arguments, schemas[call.name])


def walk(constraint, rng, wanted):
    state, ids = constraint.start, []

    def allowed():
        return constraint.allowed(state).to_array(constraint.compiled.vocabulary.size)

    for token in unruly(rng, wanted, allowed):
        ids.append(token)
        if token in constraint.compiled.ends:
            break
        state = constraint.step(state, token)
    return ids


def examples(share):
    """Nothing is shrunk: each try reads a template anew, so that would take many minutes."""
    return settings(max_examples=int(settings().max_examples * share), phases=[Phase.generate])


@pytest.mark.parametrize("words", WORDS)
def test_every_valid_turn_passes_and_is_read_back(words):
    @examples(WORDS[words])
    @given(call_formats(), catalogs(), st.data())
    def check(form, tools, data):
        check_complete(words, form, tools, data)

    check()


@pytest.mark.parametrize("words", WORDS)
def test_every_walk_ends_in_a_sound_turn_and_meets_no_dead_end(words):
    @examples(WORDS[words] / 2)
    @given(call_formats(), catalogs(), SEEDS, st.data())
    def check(form, tools, seed, data):
        check_sound(words, form, tools, seed, data)

    check()


BROKEN = {
    "keys in one order": lambda form, tools, seed, data: check_complete(
        "bytes", form, tools, data, key_order="schema"
    ),
    "any arguments": lambda *drawn: check_sound("bytes", *drawn, engine=None),
    "any name": lambda *drawn: check_sound("bytes", *drawn, walk_under=Choice.required()),
}


@pytest.mark.parametrize("broken", BROKEN.values(), ids=BROKEN)
def test_the_properties_catch_a_broken_mask(broken):
    @settings(phases=[Phase.generate], max_examples=200, report_multiple_bugs=False)
    @given(call_formats(), catalogs(), SEEDS, st.data())
    def check(form, tools, seed, data):
        broken(form, tools, seed, data)

    with pytest.raises(AssertionError):
        check()


def test_a_later_call_in_a_list_keeps_its_arguments():
    """It starts as a call without the opener does, and only the closer ends its arguments."""
    start, equals = TurnStart("<|role|>assistant\n"), ValueLiterals("=", "")
    form = CallFormat(
        after_user=start,
        after_results=start,
        end="<|end|>",
        end_of_calls="<|wait|>",
        before_calls="<calls>\n",
        between_calls="",
        after_calls="\n</calls>",
        before_name="<fn=",
        after_name=">\n",
        after_arguments="\n</fn>",
        parameters=Parameters("", "; ", equals, equals, Notation()),
        no_arguments=">\n\n</fn>",
    )
    calls = [("go", {"n": 1}), ("go", {"n": 2}), ("go", {})]
    tools = [{"name": "go", "parameters": {"properties": {"n": {"type": "integer"}}}}]
    model = Turns(tokenizer_with("bytes"), tools, template=source_of(form))
    assert model.calls(turn_text(form, calls)) == calls
