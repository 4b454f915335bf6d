"""Faults that users of other parsers and grammars report, each in the family where it occurs."""

import json
import re
from itertools import permutations

import pytest

from masking import Choice
from tests.formats.support import exchange, tokenizer_for
from tests.formats.turns import Turns
from tests.support import ASK, tool

TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
NULL = {"type": "null"}


def turns(template, properties=None, required=(), name="f", **schema):
    """Over a tool with these properties, and a second one to withhold."""
    tools = [tool(name, properties, list(required), **schema), tool("wipe")]
    return Turns(tokenizer_for(template), tools)


def tagged(*pairs, name="f"):
    """A turn in the tagged format, with each value's text as it is given."""
    inside = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in pairs)
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>\n<|im_end|>"


def same(calls, arguments, name="f"):
    """Equal in type too: to Python, 1 equals True."""
    return json.dumps(calls) == json.dumps([(name, arguments)])


def test_the_schema_says_whether_digits_are_a_string_or_a_number():
    model = turns("tagged", {"zip": TEXT, "count": WHOLE})
    calls = model.calls(tagged(("zip", "10115"), ("count", "10115")))
    assert same(calls, {"zip": "10115", "count": 10115})
    assert model.blocked(tagged(("count", "ten")))


@pytest.mark.parametrize(("is_string", "value"), [("true", "123"), ("false", 123)])
def test_a_type_attribute_decides_where_the_schema_takes_both(is_string, value):
    turn = (
        '\n\n<｜ML｜ calls>\n<｜ML｜ invoke name="f">\n'
        f'<｜ML｜ parameter name="id" string="{is_string}">123</｜ML｜ parameter>\n'
        "</｜ML｜ invoke>\n</｜ML｜ calls><｜eos｜>"
    )
    assert same(turns("typed", {"id": {"type": ["string", "integer"]}}).calls(turn), {"id": value})


def test_a_union_is_not_taken_for_a_string():
    properties = {
        "limit": {"anyOf": [WHOLE, NULL]},
        "place": {"anyOf": [{"$ref": "#/$defs/place"}, NULL]},
        "id": {"anyOf": [TEXT, {**WHOLE, "minimum": 10}]},
    }
    model = turns("tagged", properties, **{"$defs": {"place": {"properties": {"line": WHOLE}}}})
    calls = model.calls(tagged(("limit", "5"), ("place", '{"line": 2}'), ("id", "a1")))
    assert same(calls, {"limit": 5, "place": {"line": 2}, "id": "a1"})
    assert model.blocked(tagged(("limit", "five")))
    assert same(model.calls(tagged(("id", "12"))), {"id": 12})
    assert same(model.calls(tagged(("id", "3"))), {"id": "3"})


@pytest.mark.parametrize(
    "text", ["a</parameter>b", "a\n</parameter>b", "a</parameter>\nb", "a\n</function>\nb"]
)
def test_only_the_whole_closer_ends_a_value(text):
    assert same(turns("tagged", {"s": TEXT}).calls(tagged(("s", text))), {"s": text})


def test_a_value_that_would_hold_its_closer_is_masked_and_not_cut_short():
    model = turns("end_opens_next", {"s": TEXT})
    start = model.ids("<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>")
    end = model.ids("</arg_value></tool_call><|observation|>")
    assert model.blocked(start + model.spelled_out("a</arg_value>b") + end).endswith(
        "a</arg_value>"
    )
    near = "a</arg_values></tool_call>b"
    assert same(model.calls(start + model.spelled_out(near) + end), {"s": near})


@pytest.mark.parametrize("text", ["    return 1\n", "\n\n\tx \n\n", " ", "\n", ""])
def test_a_value_keeps_its_whitespace(text):
    assert same(turns("tagged", {"old": TEXT}).calls(tagged(("old", text))), {"old": text})


@pytest.mark.parametrize(("yes", "nothing"), [("True", "None"), ("true", "null")])
def test_pythons_spelling_and_jsons_are_both_read(yes, nothing):
    model = turns("tagged", {"all": FLAG, "limit": {"anyOf": [WHOLE, NULL]}, "s": TEXT})
    calls = model.calls(tagged(("all", yes), ("limit", nothing), ("s", nothing)))
    assert same(calls, {"all": True, "limit": None, "s": nothing})


def test_single_quotes_are_read():
    calls = turns("pythonic", {"s": TEXT}).calls(r"<|calls|>[f(s='it\'s \\')]<|/calls|><|im_end|>")
    assert same(calls, {"s": "it's \\"})


def test_keys_come_in_any_order_each_once_and_the_required_ones_all():
    model = turns("tagged", dict.fromkeys("abc", TEXT), required="b")
    for keys in permutations("abc"):
        assert same(model.calls(tagged(*zip(keys, keys, strict=True))), {k: k for k in keys})
    assert model.blocked(tagged(("a", "1"), ("b", "2"), ("a", "3")))
    assert model.blocked(tagged(("a", "1"), ("c", "3")))


def test_sorted_keys_pass_where_the_schema_has_another_order():
    model = turns("quote_tokens", {"z": WHOLE, "a": WHOLE}, required="z")
    assert same(model.calls("<|call>call:f{a:1,z:2}<call|><|result>"), {"a": 1, "z": 2})


def history(model, *messages):
    return model.tokenizer.decode(model.prompt(messages=[*ASK, *messages]))


def test_any_id_becomes_nine_characters_in_the_call_and_its_result():
    model = turns("json_with_ids")
    text = history(model, *exchange(("call_0_1", "f", {}), ("toolu_01A09q90qw90lq9178", "f", {})))
    ids = re.findall(r'"id": "([A-Za-z0-9]{9})"', text)
    assert ids == re.findall(r"\[RESULT\](\w+):", text) and len(set(ids)) == 2


def test_foreign_ids_are_rewritten_with_the_name_and_counted_over_the_conversation():
    model = turns("id_as_name")
    text = history(model, *exchange(("call_x", "f", {})), *exchange(("call_y", "wipe", {})))
    assert re.findall(r"functions\.\w+:\d", text) == [
        *["functions.f:0"] * 2,
        *["functions.wipe:1"] * 2,
    ]
    turn = "<|calls|><|call|>{}<|args|>{{}}<|/call|><|/calls|><|end|>".format
    assert model.calls(turn("functions.f:2")) == [("f", {})]
    assert model.blocked(turn("call_x"))


@pytest.mark.parametrize("tag", ["", "<|python_tag|>"])
def test_a_call_without_an_opener_is_a_call(tag):
    model, turn = turns("json_bare"), tag + '{"name": "wipe", "parameters": {}}<|eot_id|>'
    assert model.calls(turn) == [("wipe", {})] and not model.parse(turn).text
    assert model.blocked(turn, Choice.auto(deny="wipe")) and model.blocked(turn, "none")


@pytest.mark.parametrize(
    "text", ['{"city": "Oslo"}', '{"names": []}', '{"by": {"name": "f"}}', 'So: {"name": "f"}', "{"]
)
def test_an_answer_in_json_is_no_call(text):
    model = turns("json_bare")
    assert model.calls(text + "<|eot_id|>") == []
    assert model.parse(text + "<|eot_id|>").text == text


ADDRESSED = [
    " to=functions.wipe<|channel|>commentary json<|message|>{}<|call|>",
    "<|channel|>commentary to=functions.wipe <|constrain|>json<|message|>{}<|call|>",
]


@pytest.mark.parametrize("turn", ADDRESSED, ids=["before the channel", "after the channel"])
def test_a_recipient_is_masked_on_either_side_of_the_channel(turn):
    model = turns("addressed")
    assert model.calls(turn) == [("wipe", {})] and not model.parse(turn).text
    assert model.blocked(turn, Choice.auto(deny="wipe"))


def test_the_header_of_a_message_is_constrained():
    model, choice = turns("addressed"), Choice.auto(think=True)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    parsed = model.parse(turn := thought + "<|channel|>final<|message|>Hi.<|return|>", choice)
    assert model.calls(turn, choice) == [] and (parsed.reasoning, parsed.text) == ("Hm.", "Hi.")
    assert model.blocked("<|channel|>analysis to=functions.wipe<|message|>{}<|call|>", choice)
    assert model.blocked("<|channel|>commentary<|message|>Let me see.<|return|>", choice)


def test_a_call_that_leaves_out_its_opener_is_masked_all_the_same():
    model = turns("tagged")
    turn = "Sure.\n" + tagged(name="wipe").removeprefix("<tool_call>\n")
    assert model.calls(turn) == [("wipe", {})] and model.parse(turn).text == "Sure."
    assert model.blocked(turn, Choice.auto(deny="wipe")) and model.blocked(turn, "none")


def test_text_that_only_starts_like_an_opener_stays_text():
    model, text = turns("tagged"), "Use <functional> or <function>."
    assert model.calls(text + "<|im_end|>") == []
    assert model.parse(text + "<|im_end|>").text == text


def test_no_call_starts_in_a_thought():
    model, choice, thought = turns("tagged"), Choice.auto(think=True), "<think>\nHm.\n"
    assert model.calls(f"{thought}</think>{tagged()}", choice) == [("f", {})]
    assert model.blocked(thought + tagged(), choice).endswith("<tool_call>")
    assert model.blocked(model.ids(thought) + model.spelled_out("<tool_call>"), choice)
    assert not model.parse(thought + tagged(), choice).calls


@pytest.mark.parametrize(
    ("rest", "arguments"),
    [("", {}), ("\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>", {"n": 1})],
)
def test_a_name_ends_in_two_ways(rest, arguments):
    model, turn = (
        turns("end_opens_next", {"n": WHOLE}),
        f"<tool_call>f{rest}</tool_call><|observation|>",
    )
    assert same(model.calls(turn), arguments)
    assert bool(turns("end_opens_next", {"n": WHOLE}, required="n").blocked(turn)) == (not rest)


def test_the_opening_quote_token_is_forced():
    model = turns("quote_tokens", {"s": TEXT})
    assert model.next_tokens("<|call>call:f{s:") == {'<|"|>'}


def test_a_turn_stops_at_the_opener_of_its_result():
    model, call = turns("quote_tokens"), "<|call>call:f{}<call|>"
    after = model.next_tokens(call)
    assert {"<|call>", "<|result>"} <= after and all(re.fullmatch("<.+>", text) for text in after)
    parsed = model.parse(call + '<|result>f{value:<|"|>Made up.')
    assert (parsed.finish, parsed.text, len(parsed.calls)) == ("tool_calls", "", 1)


def test_python_calls_need_not_be_valid_python():
    properties = {"from": WHOLE, "dry-run": FLAG, "s": TEXT}
    model = turns("pythonic", properties, name="mail.send")
    turn = "<|calls|>[mail.send(from=1, dry-run=true, s='a\nb')]<|/calls|><|im_end|>"
    parsed = [(call.name, call.arguments) for call in model.parse(turn).calls]
    assert same(parsed, {"from": 1, "dry-run": True, "s": "a\nb"}, "mail.send")
    assert model.calls(turn.replace("\n", "\\n")) == parsed
