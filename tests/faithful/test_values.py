"""Each way in which a schema can bend a value, and each spelling that is only repaired."""

import json

import pytest

from masking import Choice
from tests.faithful.models import Wants, made, mask_of, raw_call, reasons

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DATE, MOMENT = ({"type": "string", "format": name} for name in ("date", "date-time"))
CURRENCY, TICKET = {"enum": ["USD", "EUR"]}, {"type": "string", "pattern": "^T-[0-9]{4}$"}
STRINGS = {"type": "array", "items": STRING}
POINT = {"type": "object", "properties": {"x": {**INTEGER, "maximum": 9}, "y": INTEGER}}
PRICED = {"properties": {"max_price": INTEGER, "team_name": INTEGER}}
PRICED |= {"type": "object", "required": ["max_price", "team_name"]}

# The schema, what the model wants, what the classic mask makes of it, and a word of the error.
BENT = [
    ({**INTEGER, "maximum": 1000}, "5000", "500", "maximum of 1000"),
    ({**INTEGER, "minimum": 10}, "5", "50", "minimum of 10"),
    ({**INTEGER, "minimum": 0}, "-3", "3", "minimum of 0"),
    ({**INTEGER, "multipleOf": 5}, "12", "120", "multiple of 5"),
    ({"type": "number", "exclusiveMaximum": 0.1}, "0.5", "0.05", "maximum of 0.1"),
    (INTEGER, "2.5", "2", "integer"),
    (INTEGER, "1500*2", "1500", "integer"),
    (INTEGER, "all", "1", "integer"),
    (INTEGER, '"5 kg"', "5", "integer"),
    ({**INTEGER, "maximum": 99}, "1,000", "1", "maximum of 99"),
    ({"type": "number"}, "1,500", "1", "number"),
    ({"type": "boolean"}, '"maybe"', "true", "boolean"),
    (CURRENCY, '"CHF"', '"USD"', "not one of"),
    (CURRENCY, '"US"', '"USD"', "not one of"),
    ({"const": "safe"}, '"fast"', '"safe"', "safe"),
    (TICKET, '"T-123456"', '"T-1234"', "does not match"),
    (TICKET, '"T-12"', '"T-1200"', "does not match"),
    ({**STRING, "pattern": "^[TU]-[0-9]+$"}, '"4821"', '"T-4821"', "does not match"),
    ({**STRING, "pattern": "^-[0-9]+$"}, '"5"', '"-5"', "does not match"),
    ({**STRING, "pattern": "^/tmp/.*$"}, '"etc"', '"/tmp/etc"', "does not match"),
    (DATE, '"2027-02-30"', '"2027-02-28"', "date"),
    (DATE, '"06/09/2027"', '"0609-01-01"', "date"),
    (MOMENT, '"2027-06-09T10:00:00"', '"2027-06-09T10:00:00Z"', "date-time"),
    ({**STRING, "maxLength": 5}, '"Hello there"', '"Hello"', "too long"),
    ({**STRING, "maxLength": 2}, '"héé"', '"hé"', "too long"),
    ({**STRING, "minLength": 4}, '"ab"', '"abcd"', "too short"),
    (STRING, '"say "no" now"', '"say "', "JSON"),
    (STRING, "null", '"x"', "string"),
    (STRING, '["a", "b"]', '"a"', "string"),
    (STRINGS, '"a, b"', '["a"]', "array"),
    ({**STRINGS, "maxItems": 2}, '["a", "b", "c"]', '["a", "b"]', "too long"),
    ({**STRINGS, "minItems": 2}, '["a"]', '["a", "b"]', "too short"),
    ({**STRINGS, "uniqueItems": True}, '["a", "a"]', '["a", "ab"]', "non-unique"),
    (POINT, '{"x": 12}', '{"x": 1}', "at /a/x"),
    (POINT | {"required": ["x", "y"]}, '{"x": 1}', '{"x": 1, "y": 0}', "'y' is a required"),
    (POINT, '{"x": 1, "y": 2, "dry_run": true}', '{"x": 1, "y": 2}', "dry_run"),
    (PRICED, '{"price": 1, "team_name": 2}', '{"max_price": 1, "team_name": 2}', "max_price"),
    (POINT, '{"x": 1, "z": 5}', '{"x": 1, "y": 5}', "'z'"),
    (POINT, '{"x": 1, "x": 5}', '{"x": 1, "y": 5}', "more than once"),
]
# The schema, what the model wants, and the one valid reading.
SPELLED = [
    (INTEGER, '"5"', 5),
    (INTEGER, "5.0", 5),
    (INTEGER, "+5", 5),
    (INTEGER, "1,000", 1000),
    (INTEGER, "[5]", 5),
    (INTEGER, " 5 ", 5),
    ({"type": "number"}, ".5", 0.5),
    (STRING, "007", "007"),
    (STRING, "'it'", "it"),
    (STRING, '"a\nb"', "a\nb"),
    (STRING, r'"C:\Users"', r"C:\Users"),
    ({"type": "boolean"}, "True", True),
    ({"type": "boolean"}, '"false"', False),
    ({"type": ["integer", "null"]}, "None", None),
    (CURRENCY, '"usd"', "USD"),
    ({"enum": ["in_progress", "done"]}, '"In progress"', "in_progress"),
    ({"enum": [1, 2]}, '"2"', 2),
    (TICKET, '"4821"', "T-4821"),
    (TICKET, '"t-4821"', "T-4821"),
    (DATE, '"9 June 2027"', "2027-06-09"),
    (DATE, '"June 9th, 2027"', "2027-06-09"),
    (DATE, '"2027/6/9"', "2027-06-09"),
    (DATE, '"25.12.2027"', "2027-12-25"),
    (MOMENT, '"2027-06-09 10:00Z"', "2027-06-09T10:00:00Z"),
    ({**STRING, "pattern": "^[0-9]{2}:[0-9]{2}$"}, '"3 PM"', "15:00"),
    (MOMENT, '"2027-06-09T10:00-05:00"', "2027-06-09T10:00:00-05:00"),
    (MOMENT, '"2027-06-09 10:00:00-05:00"', "2027-06-09T10:00:00-05:00"),
    (STRINGS, '"a"', ["a"]),
    (STRINGS, '"[\\"a\\", \\"b\\"]"', ["a", "b"]),
    (STRINGS, '["a","b",]', ["a", "b"]),
    (POINT, "{x: 1, 'Y': 2}", {"x": 1, "y": 2}),
    (POINT, '{\n  "x": 1 // Left.\n}', {"x": 1}),
    (PRICED, '{"max_price": 1, "team": 2}', {"max_price": 1, "team_name": 2}),
    (POINT, '{"x": null, "y": 2}', {"y": 2}),
    (POINT, '{"x": undefined, "y": 2 /* Up. */}', {"y": 2}),
    (POINT, '{"x": 1, "x": 1}', {"x": 1}),
    ({"type": "array", "items": POINT}, '{"x": 1}', [{"x": 1}]),
    (POINT, '{"x": 1, "note": null}', {"x": 1}),
]


def call_with(value):
    return raw_call(f'{{"a": {value}}}')


@pytest.mark.parametrize(("schema", "wish", "bent", "error"), BENT, ids=[row[1] for row in BENT])
def test_a_value_that_the_classic_mask_bends_is_rejected(schema, wish, bent, error):
    texts = call_with(wish), call_with(bent)
    classic = Wants(mask_of({"a": schema}, faithful=False), *texts)
    assert made(classic.generate()) == made(classic.processed()) == [("f", {"a": json.loads(bent)})]

    model = Wants(mask_of({"a": schema}), *texts)
    turn, processed = model.generate(), model.processed()
    assert not turn.calls and reasons(turn) == ["substitution"]
    assert wish in turn.rejected[0].text and error in turn.rejected[0].message
    assert not processed.calls and reasons(processed) == ["substitution"]


@pytest.mark.parametrize(("schema", "wish", "value"), SPELLED, ids=[row[1] for row in SPELLED])
@pytest.mark.parametrize("after_the_ban", ["finds it", "is lost"])
def test_another_spelling_is_repaired(schema, wish, value, after_the_ban):
    fallback = [call_with(json.dumps(value))] if after_the_ban == "finds it" else []
    turn = Wants(mask_of({"a": schema}), call_with(wish), *fallback).generate()
    assert made(turn) == [("f", {"a": value})] and not turn.rejected
    assert type(turn.calls[0].arguments["a"]) is type(value)


def keyed(key):
    return {"type": "object", "properties": {key: INTEGER}, "required": [key]}


@pytest.mark.parametrize(
    ("schema", "wish"),
    [
        ({"type": "array", "items": INTEGER}, "[1,000, 2,000]"),
        (INTEGER, "7 // 2"),
        (INTEGER, "7 /* x */ + 2"),
        (STRING, "Apt #5"),
        (STRING, "undefined"),
        (STRING, r'"C:\Users\name"'),
        (STRING, r'"\x1b[0m"'),
        (STRINGS, '["a", ...]'),
        (STRINGS, '"a; b"'),
        (MOMENT, '"2027-06-09 10:00-11:00"'),
        ({"properties": {"ids": {**STRINGS, "minItems": 1}}}, '{"ids": []}'),
        ({"type": ["integer", "string"], "maximum": 1000}, "5000"),
        ({"maxLength": 3}, '"Hello"'),
        ({"properties": {"x": {"maximum": 9}}}, '{"x": 12}'),
        ({"minItems": 2}, "[5]"),
        (keyed("country"), '{"county": 1}'),
        (keyed("weight"), '{"weight_pounds": 1}'),
        (keyed("price"), '{"price<": 1}'),
        (keyed("side"), '{"side_a": 1}'),
    ],
)
def test_what_has_another_reading_is_not_repaired(schema, wish):
    turn = Wants(mask_of({"a": schema}), call_with(wish)).generate()
    assert not turn.calls and reasons(turn) == ["substitution"]


def test_a_list_that_ends_with_its_turn_after_a_comma_is_not_closed():
    wish = call_with('["a", "b"]').partition(' "b"')[0]
    assert reasons(Wants(mask_of({"a": STRINGS}), wish).generate()) == ["substitution"]


def test_a_key_that_comes_twice_does_not_become_another():
    texts = (raw_call(f'{{"to": "Ann", "{key}": "Bob"}}') for key in ("to", "cc"))
    turn = Wants(mask_of({"to": STRING, "cc": STRING}, ["to"]), *texts).generate()
    assert not turn.calls and "more than once" in turn.rejected[0].message


def test_the_guard_checks_a_const_in_a_wish_that_takes_the_place_of_its_call():
    fixed = Choice.auto(narrow={"f": {"a": {"const": "y"}}})
    for value, calls in (("x", 0), ("y", 1)):
        wish = raw_call(f'{{"b": "5", "a": "{value}"}}')
        model = Wants(mask_of({"a": STRING, "b": INTEGER}), wish)
        assert made(model.generate(fixed)) == [("f", {"b": 5, "a": "y"})]
        assert len(model.generate(fixed, max_masked_mass=0.5).calls) == calls


def test_a_repair_that_the_mask_gets_wrong_is_handed_out_as_it_was_meant():
    model = Wants(mask_of({"a": CURRENCY}), call_with('"usd"'), call_with('"EUR"'))
    assert made(model.generate()) == [("f", {"a": "USD"})]
    assert made(model.processed()) in ([], [("f", {"a": "USD"})])


@pytest.mark.parametrize(
    "wish",
    [
        raw_call(json.dumps('{"a": 5}')),
        raw_call('{"a":5}'),
        raw_call('{"A": 5}'),
        raw_call('{"a": 5}').replace("arguments", "parameters"),
        raw_call('{"a": 5}').removesuffix("\n</tool_call>"),
        '<tool_call>\n{"name": "f", "a": 5}\n</tool_call>',
    ],
)
def test_a_slip_in_the_call_around_the_values_is_repaired(wish):
    turn = Wants(mask_of({"a": INTEGER}), wish, call_with(5)).generate()
    assert made(turn) == [("f", {"a": 5})]
    assert turn.ids == Wants(mask_of({"a": INTEGER}), call_with(5)).generate().ids


def test_the_processor_repairs_what_one_token_shows_to_be_spelling():
    mask = mask_of({"a": CURRENCY, "b": INTEGER})
    right = '{"a": "USD", "b": 5}'
    for wish in (right.replace("D", "d"), right.replace(", ", ","), json.dumps(right)):
        model = Wants(mask, raw_call(wish), raw_call(right))
        assert made(model.processed()) == [("f", json.loads(right))], wish


def test_letter_case_is_no_repair_if_two_values_match():
    model = Wants(mask_of({"a": {"enum": ["ab", "AB"]}}), call_with('"Ab"'), call_with('"AB"'))
    assert reasons(model.generate()) == ["substitution"]


def test_a_copy_of_the_schema_is_no_wish():
    model = Wants(mask_of({"a": INTEGER}), call_with(json.dumps(INTEGER)), call_with(5))
    assert made(model.generate()) == [("f", {"a": 5})]


def test_a_required_key_is_filled_in_only_if_that_invents_nothing():
    for schema, value in (({"const": 1}, 1), ({"type": ["string", "null"]}, None)):
        turn = Wants(mask_of({"a": INTEGER, "b": schema}), call_with(5)).generate()
        assert made(turn) == [("f", {"a": 5, "b": value})]


@pytest.mark.parametrize(
    ("value", "is_stated"),
    [('"Ann Lee"', True), ("20", True), ("2", False), ("50", False), ("true", False)],
)
def test_a_required_value_that_the_user_stated_is_not_invented(value, is_stated):
    messages = [{"role": "user", "content": "It is true: send 50 to ann lee, in 20 days."}]
    whole = f'{{"a": 50, "b": {value}}}'
    model = Wants(
        mask_of({"a": INTEGER, "b": {"not": {"type": "null"}}}),
        call_with(50),
        raw_call(whole),
        messages=messages,
    )
    assert made(model.generate()) == [("f", json.loads(whole))] * is_stated


@pytest.mark.parametrize(
    ("draft", "rewrite", "result"),
    [
        ({"a": 1, "c": True}, {"a": 1}, {"a": 1, "c": True}),
        ({"a": 1, "b": 500}, {"a": 1, "b": 5}, None),
        ({"b": 1}, {"a": 7}, {"a": 7}),
        ({"b": 1}, {"a": 8}, None),
        ({"c": True}, {"a": 7}, None),
    ],
)
def test_arguments_in_a_string_keep_their_meaning_when_they_are_rewritten(draft, rewrite, result):
    mask = mask_of({"a": INTEGER, "b": {**INTEGER, "maximum": 9}, "c": {"type": "boolean"}}, ["a"])
    texts = raw_call(json.dumps(json.dumps(draft))), raw_call(json.dumps(rewrite))
    turn = Wants(mask, *texts, messages=[{"role": "user", "content": "Take 7."}]).generate()
    assert made(turn) == ([("f", result)] if result else [])


def test_narrow_orders_a_const_and_only_allows_an_enum():
    mask, texts = mask_of({"a": STRING}), (call_with('"notes.txt"'), call_with('"Notes.txt"'))
    fixed, listed = (
        Choice.auto(narrow={"f": {"a": schema}})
        for schema in ({"const": "Notes.txt"}, {"enum": ["Notes.txt"]})
    )
    model = Wants(mask, *texts)
    assert (
        made(model.generate(fixed)) == made(model.processed(fixed)) == [("f", {"a": "Notes.txt"})]
    )
    assert made(Wants(mask, raw_call("{}")).generate(fixed)) == [("f", {"a": "Notes.txt"})]
    assert reasons(model.generate(listed)) == reasons(model.processed(listed)) == ["substitution"]
    assert "narrowed" in model.generate(listed).rejected[0].message
    assert reasons(model.generate(fixed, max_masked_mass=0.5)) == ["substitution"]


@pytest.mark.parametrize("engine", ["llguidance", "outlines"])
def test_a_valid_call_that_the_mask_cannot_write_is_handed_out(engine):
    mask = mask_of({"a": INTEGER, "b": INTEGER}, ["b"], engine=engine, key_order="schema")
    turn = Wants(mask, raw_call('{"b": 1, "a": 2}'), raw_call('{"b": 1}')).generate()
    assert made(turn) == [("f", {"b": 1, "a": 2})]
    bounded = mask_of({"a": {**INTEGER, "maximum": 1000}}, engine=engine)
    assert reasons(Wants(bounded, call_with(5000), call_with(500)).generate()) == ["substitution"]
