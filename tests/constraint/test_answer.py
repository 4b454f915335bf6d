"""`Choice(answer=)`: a reply in a schema."""

import json

import pytest
from pydantic import BaseModel, field_validator

from masking import Choice, MaskingError, TextDelta, ToolMask
from tests import support
from tests.constraint.test_families import GET, every_family, made_in, model
from tests.drive import hurried_model, passes

CITY = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
BYTES = support.tokenizer("bytes")
MASK = ToolMask(BYTES, support.TOOLS)


class City(BaseModel):
    name: str

    @field_validator("name")
    @classmethod
    def is_capitalised(cls, name):
        assert name.istitle(), "a name starts with a capital"
        return name


@every_family
def test_the_model_calls_a_tool_or_answers_in_the_schema(name):
    one, value = model(name), {"name": f"Oslo {model(name).form.opener[:-1]}"}
    either, answer = Choice.auto(answer=CITY), one.answer(json.dumps(value, ensure_ascii=False))
    for choice in (either, Choice.none(answer=CITY)):
        assert one.passes(answer, choice)
        turn = one.parse(answer, choice)
        assert (turn.answer, json.loads(turn.text), turn.rejected) == (value, value, [])
        for bad in ("Oslo", "{}", '{"name": 1}', '{"name": "a", "b": 1}', '{"name": "a"', ""):
            assert not one.passes(one.answer(bad), choice)
    assert one.passes(one.calls(GET), either)
    assert not one.passes(one.calls(GET), Choice.none(answer=CITY))
    turn = one.parse(one.calls(GET), either)
    assert (turn.answer, made_in(turn), turn.rejected) == (None, [GET[:2]], [])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "maximum": 120}, ["1", "12", "120"], ["121", "-", "1 "]),
        ({"enum": ["yes", "no"]}, ['"no"'], ["no", '"n"']),
        ({"type": "array", "items": {"$ref": "#"}}, ["[[], [[]]]"], ["[1]", "[[]"]),
        ({"type": "object"}, ['{"a": {"b": "<tool_call>"}}'], ["[]", '{"a": 1, "a": 2}']),
        ({}, ["null", '"a"', "[1]"], ["a"]),
    ],
)
def test_an_answer_may_be_any_json_value(schema, good, bad):
    one, choice = model("tagged"), Choice.none(answer=schema)
    assert [text for text in good + bad if one.passes(one.answer(text), choice)] == good
    assert [one.parse(one.answer(text), choice).answer for text in good] == [*map(json.loads, good)]
    assert all(one.parse(one.answer(text), choice).rejected for text in bad if text != "1 ")


def test_a_pydantic_model_gives_an_instance_or_says_why_not():
    one, choice = model("tagged"), Choice.auto(answer=City)
    assert one.parse(one.answer('{"name": "Oslo"}'), choice).answer == City(name="Oslo")
    turn = one.parse(one.answer('{"name": "oslo"}'), choice)
    assert (turn.answer, [r.reason for r in turn.rejected]) == (None, ["invalid_answer"])
    assert "starts with a capital" in turn.rejected[0].message
    cut = one.parse('{"name": "Os', choice)
    assert (cut.answer, cut.rejected, cut.finish) == (None, [], "length")
    assert repr(choice) == "Choice.auto(answer=City)"


def test_an_answer_follows_a_thought_and_streams_as_text():
    choice = Choice.none(answer=CITY, think=True)
    assert passes(MASK, BYTES, choice, '<think>\nHm.\n</think>\n\n{"name": "a"}')
    choice = Choice.none(answer=CITY)
    *events, turn = MASK.stream(hurried_model(BYTES), support.ASK, choice, max_new_tokens=200)
    assert turn.answer == json.loads("".join(e.text for e in events if isinstance(e, TextDelta)))
    assert list(turn.answer) == ["name"]


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        ("json", "takes a JSON Schema"),
        ({"const": float("nan")}, "plain JSON"),
        ({"type": "integr"}, "integr"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value"),
    ],
)
def test_a_schema_that_cannot_be_used_is_refused_before_any_step(answer, says):
    with pytest.raises(MaskingError, match=says):
        MASK.prefill(Choice.auto(answer=answer))
