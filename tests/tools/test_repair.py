"""Schemas as real servers and SDKs send them."""

import json

import pytest

from masking import ToolMask, load_tools
from tests import support
from tests.drive import passes

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def repaired(schema):
    return load_tools({"name": "t", "parameters": schema})[0].parameters


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"type": "STRING"}, TEXT),
        ({"type": ["int", None]}, {"type": ["integer", "null"]}),
        ({"type": "tuple", "items": {"type": "str"}}, {"type": "array", "items": TEXT}),
        ({"type": "any", "description": "Any."}, {"description": "Any."}),
        ({"type": "string", "enum": None, "default": None}, TEXT),
        ({"type": "ARRAY", "min_items": "2"}, {"type": "array", "minItems": 2}),
        ({"minimum": "-0.5"}, {"minimum": -0.5}),
        ({"any_of": [{"type": "STRING"}]}, {"anyOf": [TEXT]}),
        ({"type": "INTEGER", "enum": ["101", "-2"]}, {**WHOLE, "enum": [101, -2]}),
        ({"properties": []}, {"properties": {}}),
        ({"ref": "#/defs/a", "defs": {"a": {}}}, {"$ref": "#/$defs/a", "$defs": {"a": {}}}),
        (
            {"properties": {"a": {"required": True}, "b": {"required": False}}},
            {"properties": {"a": {}, "b": {}}, "required": ["a"]},
        ),
    ],
)
def test_a_common_mistake_is_read_as_it_was_meant(given, meant):
    assert repaired({"properties": {"v": given}}) == {"properties": {"v": meant}}


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"v": {"const": None, "default": None, "description": None}}},
        {"properties": {"type": {"enum": [{"type": "STRING", "items": None}]}, "min_items": {}}},
        {"type": "object", "additionalProperties": TEXT, "x-origin": {"type": "a"}},
        {"title": "string", "not": {"type": "array"}},
        {"type": "object", "returns": TEXT},
        {"anyOf": [{"properties": {"a": TEXT}}], "docs": {"description": "More."}},
        {"properties": {"v": {"$ref": "#/defs/a"}}, "defs": {"a": TEXT}},
        {"properties": {"v": {"max_length": "none", "min_length": None, "min_items": -1}}},
        {"properties": {"v": {"max_length": 3, "maxLength": 5}}},
    ],
)
def test_a_valid_schema_is_left_as_it_is(schema):
    assert json.dumps(repaired(schema)) == json.dumps(schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"topic": TEXT, "type": WHOLE},
        {"topic": "str", "type": {"type": "INTEGER", "enum": None}},
    ],
)
def test_a_bare_map_of_properties_is_enforced(schema):
    tokenizer = support.tokenizer("bytes")
    mask = ToolMask(tokenizer, {"name": "t", "input_schema": schema})
    calls = [{"topic": "a", "type": 1}, {"topic": 1}, {"other": "a"}]
    allowed = [passes(mask, tokenizer, "required", support.call("t", each)) for each in calls]
    assert allowed == [True, False, False]


@pytest.mark.parametrize(
    "arguments",
    [
        {"format": TEXT, "pattern": TEXT},
        {"a": TEXT, "items": TEXT, "b": {}, "userProperties": TEXT},
    ],
)
def test_a_bare_map_keeps_every_argument_whatever_its_name(arguments):
    assert repaired(arguments) == {"type": "object", "properties": arguments}


@support.needs_data
def test_the_schemas_of_the_test_suite_are_left_as_they_are():
    files = (support.DATA / "json-schema-test-suite").glob("*.json")
    schemas = [group["schema"] for path in files for group in json.loads(path.read_bytes())]
    assert len(schemas) > 300
    assert [s for s in schemas if isinstance(s, dict) and repaired(s) != s] == []
