"""A call whose markup is a little off is read as it was meant, or is not handed out."""

import pytest

from benchmarks.formats.slips import try_slips
from masking.constraint.overrun import Overruns
from tests.drive import Call, write_calls
from tests.faithful.models import Wants, made, reasons
from tests.formats.support import READABLE, tokenizer_for
from tests.formats.turns import Turns
from tests.support import tool

TEXT = {"type": "string"}
TOOLS = [
    tool("save", {"path": TEXT, "body": TEXT, "meta": {"type": "object"}}, []),
    tool("wipe", additionalProperties=True),
]
RAW = ["tagged", "key_value", "typed", "MiniMax-M2", "MiniCPM5", "Kimi-K3", "quote_tokens"]


def model_for(name, tools=TOOLS):
    model = Turns(tokenizer_for(name), tools)
    form = model.mask.format

    def text(*calls):
        written = write_calls(form, [Call(*call) for call in calls])
        return form.after_user.empty_think + written + form.end_of_calls

    return model, form, text


@pytest.mark.parametrize("name", [name for name in READABLE if name != "Llama-4-pythonic-vllm"])
def test_no_slip_in_a_calls_markup_hands_out_another_call(name):
    slips = try_slips(tokenizer_for(name), turns=6, each=20, seed=len(name))
    assert slips.corrupt == []
    assert slips.ambiguous < slips.tried / 10


def test_the_property_catches_a_value_that_swallows_the_next(monkeypatch):
    monkeypatch.setattr(Overruns, "problem", lambda *_: None)
    assert try_slips(tokenizer_for("tagged"), turns=6, each=20).corrupt


@pytest.mark.parametrize("name", RAW)
@pytest.mark.parametrize("closer", ["", "</path>"])
def test_a_value_without_its_closer_is_rejected_with_all_that_follows(name, closer):
    model, form, text = model_for(name)
    own = form.parameters.scalars.quote or form.parameters.string.after
    later = ("wipe", {"all": "yes"})
    for calls in [("save", {"path": "a", "body": "b"}), later], [("save", {"path": "a"}), later]:
        turn = model.parse(text(*calls).replace("a" + own, "a" + closer, 1))
        assert (turn.calls, turn.text, len(turn.rejected)) == ([], "", 1)


@pytest.mark.parametrize("name", RAW)
def test_the_turn_can_end_where_the_last_value_has_missed_its_closer(name):
    model, form, text = model_for(name)
    own = form.parameters.scalars.quote or form.parameters.string.after
    turn = text(("save", {"path": "a"})).replace("a" + own, "a</path>")
    assert model.blocked(turn) is None
    assert [each.reason for each in model.parse(turn).rejected] == ["cut_off"]
    assert model.blocked(turn.partition("</path>")[0] + form.end_of_calls)


@pytest.mark.parametrize("name", RAW)
def test_a_value_that_goes_on_past_its_closer_is_not_cut_there(name):
    model, form, text = model_for(name)
    own = form.parameters.scalars.quote or form.parameters.string.after
    cut = text(("save", {"path": "a"}))  # A real model closes the call fluently if it has to.
    for rest in " and so on", "\n</doc>":
        turn = Wants(model.mask, cut.replace("a" + own, "a" + own + rest + own), cut).generate()
        assert (made(turn), reasons(turn)) == ([], ["substitution"])


@pytest.mark.parametrize("name", ["tagged", "key_value", "MiniCPM5"])
def test_a_slip_after_the_last_value_is_repaired(name):
    model, form, text = model_for(name)
    call, end = text(("save", {"path": "a"})), form.after_arguments
    slipped = call.replace(end, end.replace("/", "/x", 1))
    assert made(Wants(model.mask, slipped, call).generate()) == [("save", {"path": "a"})]


def test_a_call_that_is_quoted_in_a_value_is_not_run():
    model, form, text = model_for("tagged")
    quoted = write_calls(form, [Call("wipe", {})])
    turn = model.parse(text(("save", {"body": f"One\n</parameter>\nand then\n{quoted}"})))
    assert (turn.calls, [each.name for each in turn.rejected]) == ([], ["save"])


def test_xml_that_ends_inside_an_element_with_the_closers_name_is_rejected():
    model, _, text = model_for("tagged")
    turn = model.parse(text(("save", {"body": "<job>\n<parameter>\nretries"})))
    assert "own markup" in turn.rejected[0].message


@pytest.mark.parametrize("name", ["tagged", "typed", "MiniCPM5", "quote_tokens"])
@pytest.mark.parametrize(
    "value",
    [
        "usage: run <parameter> <param>",
        "<a><parameter>1</parameter></a>",
        'END = "</function>", "</tool_call>"',
        "one,path: two,other:",
        "<title>Hi</body>",
    ],
)
def test_a_value_that_only_resembles_markup_is_whole(name, value):
    model, _, text = model_for(name)
    assert model.calls(text(("save", {"body": value}))) == [("save", {"body": value})]


@pytest.mark.parametrize("name", ["addressed", "name_then_json", "json_bare"])
def test_a_bracket_too_many_does_not_cut_the_arguments_short(name):
    model, form, text = model_for(name)
    whole = text(("save", {"meta": {}, "path": "a"}))
    assert model.parse(whole.replace("{}", "{}}}"[: 3 + (name == "json_bare")])).calls == []
    turn = model.parse(whole.replace(form.end_of_calls, "\nDone." + form.end_of_calls))
    assert (len(turn.calls), turn.text) == (1, "Done.")


@pytest.mark.parametrize("quote", ['<|"|>', '"', "'"])
def test_a_key_in_quotes_is_read_without_them(quote):
    model, _, text = model_for("quote_tokens")
    call = ("wipe", {"top": {"a": 1, "Deep Well: 2, b": {"c": 2}}})
    written = text(call)
    for key in ("top", "Deep Well: 2, b"):
        written = written.replace(key, quote + key + quote)
    assert [(c.name, c.arguments) for c in model.parse(written).calls] == [call]


def test_a_nested_key_may_take_the_formats_quotes_and_still_comes_once():
    declared = {"properties": {"10:30": TEXT}}
    model, _, text = model_for("quote_tokens", [tool("f", {"at": declared, "any": {}}, [])])
    call = ("f", {"at": {"10:30": "x"}, "any": {"k": 1, "a,b": 2}})
    written = text(call).replace("10:30", '<|"|>10:30<|"|>').replace("a,b", '<|"|>a,b<|"|>')
    assert model.calls(written) == [call]
    assert model.mask.check() == []
    assert model.blocked(written.replace("a,b", "k"))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3.1", 3.1),
        ({"type": ["string", "integer"]}, "-0", "-0"),
        ({}, "1e3", "1e3"),
        ({}, "0.12345678901234567890123", "0.12345678901234567890123"),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"anyOf": [{"const": "auto"}, {"type": "number"}]}, "3.10", 3.1),
    ],
)
def test_raw_text_stays_text_where_another_type_would_lose_some(schema, text, value):
    model, _, written = model_for("key_value", [tool("f", {"v": schema})])
    assert repr(model.calls(written(("f", {"v": text})))) == repr([("f", {"v": value})])


@pytest.mark.parametrize("name", ["json_list", "tagged", "pythonic"])
def test_a_long_number_is_whole_and_an_endless_one_ends_the_turn(name):
    model, form, text = model_for(name, [tool("f", {"n": {"type": "integer", "minimum": 0}})])
    assert model.calls(text(("f", {"n": 2**512}))) == [("f", {"n": 2**512})]
    start = text(("f", {"n": 7})).partition("7")[0] + "7" * 201
    assert form.end_of_calls in model.next_tokens(start)
    assert all(token.startswith("<") for token in model.next_tokens(start))
    assert [each.reason for each in model.parse(start + form.end_of_calls).rejected] == ["cut_off"]
