"""Repeated keys, and repeated strings in a set, which are banned on top of the engine."""

import pytest

from masking import Choice, ToolMask
from tests import support
from tests.drive import passes, random_walk
from tests.support import call, tool

TEXT = {"type": "string"}
CODE = {"type": "string", "pattern": "^[A-Z]{2}$"}
ID = "123e4567-e89b-12d3-a456-42661417400"


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def mask_for(schema, tokenizer):
    return ToolMask(tokenizer, [tool("f", {"v": schema}, ["v"])])


def takes(mask, tokenizer, text):
    return passes(mask, tokenizer, "required", call("f", {"v": 0}).replace("0", text))


@pytest.mark.parametrize(
    "schema, valid, repeated",
    [
        (set_of(TEXT), '["a", "ab", "", "A", "a,"]', '["a", "b", "a"]'),
        (set_of(TEXT), '["é", "\\u00e8"]', '["é", "\\u00e9"]'),
        (set_of(TEXT), '["\\"", "\\\\"]', '["", ""]'),
        (set_of(CODE), '["US", "UK"]', '["US", "UK", "US"]'),
        (set_of({**TEXT, "maxLength": 2}), '["a", "aé", "aè"]', '["aé", "a\\u00e9"]'),
        (set_of({**TEXT, "format": "uuid"}), f'["{ID}0", "{ID}1"]', f'["{ID}0", "{ID}0"]'),
        (set_of({"enum": [f"x{i}y" for i in range(99)]}), '["x1y", "x11y"]', '["x1y", "x1y"]'),
        (set_of({}), '["a", ["a", "a"], {"a": "a"}]', '["a", 1, "a"]'),
        ({"items": set_of(TEXT)}, '[["a"], ["a"]]', '[["a"], ["b", "b"]]'),
        ({"propertyNames": CODE}, '{"US": 1, "UK": 1}', '{"US": 1, "US": 1}'),
        ({"propertyNames": {"maxLength": 1}}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}'),
    ],
)
def test_a_repeat_is_masked(schema, valid, repeated, tokenizer):
    mask = mask_for(schema, tokenizer)
    assert takes(mask, tokenizer, valid)
    assert not takes(mask, tokenizer, repeated)


def test_a_branch_that_allows_repeats_keeps_them(granite):
    mask = mask_for({"anyOf": [set_of(TEXT), {"items": CODE}]}, granite)
    assert takes(mask, granite, '["US", "US"]')


@pytest.mark.parametrize(
    "schema, listed",
    [
        (set_of({**TEXT, "minLength": 1}), False),
        ({"anyOf": [set_of(TEXT), TEXT, {"type": "null"}]}, False),
        (set_of(CODE), True),
        (set_of({"type": ["string", "null"]}), True),
        ({"anyOf": [set_of(TEXT), {"type": "array", "items": CODE}]}, True),
        ({"anyOf": [{"properties": {"a": s}} for s in (set_of(TEXT), {"items": CODE})]}, True),
    ],
)
def test_a_set_is_listed_unless_no_repeat_can_pass(schema, listed):
    gaps = mask_for(schema, support.tokenizer("bytes")).check()
    assert [gap.keyword for gap in gaps] == ["uniqueItems"] * listed


@pytest.mark.parametrize(
    "schema",
    [
        set_of(TEXT, minItems=8),
        set_of({**TEXT, "pattern": "^[ab]{1,3}$"}, minItems=14, maxItems=14),
        {
            "type": "object",
            "propertyNames": {"pattern": "^[0-9]{2}$"},
            "additionalProperties": {"const": 1},
            "minProperties": 60,
            "maxProperties": 60,
        },
    ],
)
def test_a_walk_through_crowded_strings_repeats_none(schema):
    mask, choice = mask_for(schema, support.tokenizer("bytes")), Choice.required(max_calls=1)
    for seed in range(4):
        turn = mask.parse(random_walk(mask, choice, seed), choice)
        assert turn.calls, turn.rejected


def test_a_set_that_runs_out_of_strings_is_rejected_and_no_dead_end():
    mask = mask_for(set_of({**TEXT, "pattern": "^[ab]$"}, minItems=4), support.tokenizer("bytes"))
    choice = Choice.required(max_calls=1)
    (rejected,) = mask.parse(random_walk(mask, choice, 0), choice).rejected
    assert rejected.reason == "invalid_arguments"
