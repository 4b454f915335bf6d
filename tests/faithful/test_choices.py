"""Under `auto`, whether and what to call is the model's choice. An order is the caller's."""

import pytest

from masking import Choice, ToolMask
from tests.decoding.models import TOKENIZER
from tests.faithful.models import Wants, made, reasons
from tests.support import call, tool

NAMES = ("file_read", "file_delete", "unlock_door", "get_temperature", "convert_usd_to_eur")
MASK = ToolMask(TOKENIZER, [tool(name) for name in NAMES])
READ, DELETE = call("file_read", {}), call("file_delete", {})
CELSIUS = {"type": "object", "properties": {"c": {"type": "integer", "maximum": 50}}}


def test_a_withheld_tool_is_rejected_unless_the_caller_ordered_another():
    model, auto = Wants(MASK, READ, DELETE), Choice.auto("file_delete")
    (rejected,) = model.generate(auto).rejected
    assert (rejected.reason, rejected.name) == ("substitution", "file_read")
    assert rejected.text in READ and "not available" in rejected.message
    assert model.generate(auto).masked_mass > 0.99
    assert reasons(model.processed(auto)) == ["substitution"]
    for order in (Choice.specified("file_delete"), Choice.required(deny="file_read")):
        assert made(model.generate(order)) == made(model.processed(order)) == [("file_delete", {})]
        assert reasons(model.generate(order, max_masked_mass=0.5)) == ["substitution"]


@pytest.mark.parametrize(
    ("wish", "name", "is_repair"),
    [
        ("fileRead", "file_read", True),
        ("read_file", "file_read", True),
        ("functions.file_read", "file_read", True),
        ("file_file_read", "file_read", True),
        ("temperature", "get_temperature", True),
        ("get_temprature", "get_temperature", True),
        ("lock_door", "unlock_door", False),
        ("file_read_all", "file_read", False),
        ("file", "file_read", False),
        ("set_temperature", "get_temperature", False),
        ("convert_eur_to_usd", "convert_usd_to_eur", False),
    ],
)
def test_a_name_is_repaired_only_if_it_has_the_same_words(wish, name, is_repair):
    turn = Wants(MASK, call(wish, {}), call(name, {})).generate()
    assert made(turn) == [(name, {})] * is_repair
    assert reasons(turn) == ["substitution"] * (not is_repair)


@pytest.mark.parametrize(
    ("wish", "name"), [("get_refund", "refund"), ("delete_contacts", "delete_contracts")]
)
def test_a_near_name_that_does_something_else_is_rejected(wish, name):
    model = Wants(ToolMask(TOKENIZER, [tool(name)]), call(wish, {}), call(name, {}))
    assert reasons(model.generate()) == ["substitution"]


def test_a_misspelt_name_of_a_withheld_tool_is_rejected():
    turn = Wants(MASK, call("readFile", {}), DELETE).generate(Choice.auto("file_delete"))
    assert not turn.calls and "'file_read' is not available" in turn.rejected[0].message


def test_the_calls_around_a_rejected_one_survive():
    wish = "\n".join([READ, call("file_burn", {}), DELETE])
    turn = Wants(MASK, wish).generate()
    assert made(turn) == [("file_read", {}), ("file_delete", {})]
    assert [rejected.name for rejected in turn.rejected] == ["file_burn"]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("sequel", [" Done.", "\nDone."])
def test_a_wish_to_talk_after_a_call_makes_no_second_call(choice, sequel):
    texts = READ + sequel, f"{READ}\n{READ}"
    classic = ToolMask(TOKENIZER, [tool(name) for name in NAMES], faithful=False)
    assert len(Wants(classic, *texts).generate(choice).calls) == 2
    for turn in (Wants(MASK, *texts).generate(choice), Wants(MASK, *texts).processed(choice)):
        assert made(turn) == [("file_read", {})] and not turn.rejected


@pytest.mark.parametrize("wish", ["The answer is 17.", "```json", "", " It is 17."])
def test_a_wish_to_reply_leads_to_the_answer(wish):
    model, choice = Wants(MASK, wish, READ, '{"c": 17}'), Choice.auto(answer=CELSIUS)
    assert model.generate(choice).answer == {"c": 17}
    assert wish.startswith(" ") or model.processed(choice).answer == {"c": 17}
    assert made(Wants(MASK, READ, '{"c": 17}').generate(choice)) == [("file_read", {})]


@pytest.mark.parametrize(
    ("schema", "wish", "bent"),
    [
        (CELSIUS, '{"c": 170}', '{"c": 17}'),
        (
            CELSIUS | {"minProperties": 2, "additionalProperties": True},
            '{"c": 1}',
            '{"c": 1, "": 0}',
        ),
        ({"type": "integer", "maximum": 10}, "42", "4"),
        ({"type": "integer"}, "2.5", "2"),
        ({"type": "string", "maxLength": 3}, '"Oslo"', '"Osl"'),
    ],
)
def test_an_answer_is_not_bent(schema, wish, bent):
    for choice in (Choice.auto(answer=schema), Choice.none(answer=schema)):
        model = Wants(MASK, wish, bent)
        turn, processed = model.generate(choice), model.processed(choice)
        assert (turn.answer, reasons(turn), turn.rejected[0].text) == (None, ["substitution"], wish)
        assert (processed.answer, reasons(processed)) == (None, ["substitution"])


@pytest.mark.parametrize(
    ("schema", "wish", "steered", "answer"),
    [
        ({"enum": ["yes", "no"]}, '"maybe"', '"no"', "no"),
        ({"properties": {"a": {"enum": [1, 2]}}}, '{"a": 3}', '{"a": 2}', {"a": 2}),
        (CELSIUS, '{"celsius": 17}', '{"c": 17}', {"c": 17}),
        ({"type": "integer"}, "17 degrees", "17", 17),
    ],
)
def test_the_form_of_an_answer_is_an_order(schema, wish, steered, answer):
    model, choice = Wants(MASK, wish, steered), Choice.none(answer=schema)
    assert model.generate(choice).answer == model.processed(choice).answer == answer
