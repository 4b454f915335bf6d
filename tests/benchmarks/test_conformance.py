"""The conformance benchmark's inputs, and how it counts."""

import json

import pytest
from jsonschema import Draft202012Validator

from benchmarks.conformance import run, suite, systems, wild
from tests import support

SCHEMA = {
    "type": "object",
    "properties": {
        # A property may be named like a keyword whose value is data.
        "default": {"$ref": "#/$defs/port"},
        "id": {"type": "string", "pattern": "^[a-z]{2}-\\d+$"},
        "pairs": {"type": "array", "items": {"type": "array"}, "uniqueItems": True},
    },
    "required": ["default", "id"],
    "additionalProperties": False,
    "$defs": {"port": {"type": "integer", "minimum": 1, "maximum": 80}},
}


def test_generated_instances_are_labelled_as_the_wrapped_schema_judges_them():
    (group,) = wild.groups({"config": SCHEMA})
    validator = Draft202012Validator(group.schema)
    assert all(validator.is_valid(json.loads(text)) == valid for text, valid in group.cases)
    assert {valid for _, valid in group.cases} == {True, False}
    assert [group] == list(wild.groups({"config": SCHEMA}))


@pytest.mark.parametrize("schema", [{"$ref": "other.json"}, {"type": "text"}, {"not": {}}], ids=str)
def test_a_schema_that_cannot_be_labelled_is_left_out(schema):
    assert list(wild.groups({"config": schema})) == []


def test_masked_rejected_and_refused_inputs_are_counted_apart():
    good = {"default": 1, "id": "ab-1"}
    values = [(good, True), ({**good, "default": 81}, False), ({**good, "pairs": [[], []]}, False)]
    cases = [(suite.as_arguments(value), valid) for value, valid in values]
    groups = [suite.Group(suite.wrapped(s), cases) for s in (SCHEMA, {"$ref": "#/nowhere"})]
    assert +run.score(systems.Ours(support.tokenizer("bytes")), groups) == {
        "schemas": 2,
        "refused": 1,
        "valid": 2,
        "valid_passed": 1,
        "invalid": 4,
        "invalid_masked": 1,
    }
