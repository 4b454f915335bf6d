"""Wishes that reach past one value: a whole draft, or what follows the end."""

import json

import pytest

from masking import Choice
from tests.faithful.models import Wants, made, mask_of, raw_call

TEXT = {"type": "string"}
MASK = mask_of({"a": TEXT, "b": {**TEXT, "maxLength": 2}, "c": TEXT}, ["a"])


@pytest.mark.parametrize(
    ("draft", "rewrite", "stands"),
    [
        ({"a": "x", "b": "long"}, {"a": "y", "c": "z"}, True),
        ({"a": "x", "b": "long"}, {"a": "x", "b": "lo"}, False),
        ({"a": "x", "note": "hi"}, {"a": "x"}, True),
        ({"a": "x", "dry_run": True}, {"a": "x"}, False),
    ],
)
def test_an_invalid_draft_in_a_string_gives_way_to_the_models_own_rewrite(draft, rewrite, stands):
    model = Wants(MASK, raw_call(json.dumps(json.dumps(draft))), raw_call(json.dumps(rewrite)))
    assert made(model.generate()) == [("f", rewrite)] * stands


def test_an_answers_enum_is_an_order_even_if_the_model_has_no_second_choice():
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    turn = Wants(MASK, '{"city": "Paris"}').generate(Choice.none(answer=schema))
    assert turn.answer == {"city": "Oslo"}


@pytest.mark.parametrize(
    ("late", "result"),
    [('"c": "y"', {"a": "x", "c": "y"}), ('"id": 7', {"a": "x"}), ('"dry_run": true', None)],
)
def test_a_key_after_the_closing_bracket_is_not_dropped(late, result):
    turn = Wants(MASK, raw_call(f'{{"a": "x"}}, {late}'), raw_call('{"a": "x"}')).generate()
    assert made(turn) == ([("f", result)] if result else [])


@pytest.mark.parametrize(("wish", "answer"), [("5 million", None), ("5 000", None), ("5 kg.", 5)])
def test_words_after_a_number_may_be_part_of_it(wish, answer):
    assert Wants(MASK, wish, "5").generate(Choice.none(answer={"type": "integer"})).answer == answer
