"""Which objects are closed. The mask and validation must agree."""

import pytest

from tests.schemas.probe import Probe

A, B = {"properties": {"a": {}}}, {"properties": {"b": {}}}
TESTS_A = {"properties": {"a": {"const": 1}}}


def below(schema):
    return {"properties": {"v": schema}}


CASES = {
    "listed properties close": (A, {"a": 1}, {"z": 1}),
    "at every depth": (below({"items": A}), {"v": [{"a": 1}]}, {"v": [{"z": 1}]}),
    "once, after allOf": ({"allOf": [A, B]}, {"b": 1, "a": 1}, {"z": 1}),
    "once, after $ref": ({"$ref": "#/$defs/a", "$defs": {"a": A}, **B}, {"a": 1, "b": 1}, {"z": 1}),
    "children too": ({"allOf": [below(A), below(B)]}, {"v": {"a": 1, "b": 1}}, {"v": {"z": 1}}),
    "siblings join a branch": ({**A, "anyOf": [B, below({})]}, {"a": 1, "b": 1}, {"b": 1, "z": 1}),
    "branches that agree share their keys": (
        below({"anyOf": [{**A, "required": ["a"]}, {**B, "required": ["b"]}]}),
        {"v": {"a": 1, "b": 1}},
        {"v": {"a": 1, "z": 1}},
    ),
    "a shared key keeps its schemas": (
        {"anyOf": [A, below({"type": "null"}), below({"type": "integer"})]},
        {"a": 1, "v": 1},
        {"a": 1, "v": "text"},
    ),
    "branches with different tags don't": (
        {"anyOf": [TESTS_A, {"properties": {"a": {"const": 2}, "b": {}}}]},
        {"a": 2, "b": 1},
        {"a": 1, "b": 1},
    ),
    "required counts as listed": ({**A, "required": ["r"]}, {"r": [1]}, {"r": 1, "z": 1}),
    "a dependency counts as listed": (
        {**A, "dependentRequired": {"a": ["r"]}},
        {"a": 1, "r": 1},
        {"z": 1},
    ),
    "then adds keys": ({**A, "if": TESTS_A, "then": B}, {"a": 1, "b": 1}, {"a": 2, "b": 1}),
    "contains adds keys": (
        below({"items": A, "contains": {**B, "required": ["b"]}}),
        {"v": [{"a": 1}, {"a": 1, "b": 1}]},
        {"v": [{"b": 1, "z": 1}]},
    ),
    "not adds none": ({**A, "not": {"required": ["a", "b"]}}, {"a": 1}, {"b": 1}),
    "empty properties at the top": ({"properties": {}}, {}, {"z": 1}),
    "empty properties below": (below({"properties": {}}), {"v": {"z": 1}}, {"z": 1}),
    "no properties": ({"type": "object", "required": ["r"]}, {"z": 1, "r": 1}, None),
    "a test doesn't close": (
        {"if": below(TESTS_A), "then": B},
        {"v": {"a": 1, "z": 1}, "y": 1},
        None,
    ),
    "additionalProperties": ({"allOf": [A, {"additionalProperties": True}]}, {"z": 1}, None),
    "patternProperties": ({**A, "patternProperties": {"^x": {}}}, {"x1": 1, "z": 1}, None),
    "minProperties beyond the list": ({**A, "minProperties": 2}, {"a": 1, "z": 1}, None),
}


@pytest.mark.parametrize("name", CASES)
def test_closing(name):
    schema, listed, invented = CASES[name]
    closed, standard = Probe(schema), Probe(schema, extra_keys=True)
    assert closed.passes(listed) and closed.problem(listed) is None
    if invented:
        assert not closed.passes(invented) and closed.problem(invented)
        assert standard.passes(invented) and standard.problem(invented) is None


def test_the_problem_names_the_key_and_its_place():
    probe = Probe(below({"items": {"anyOf": [A, {"type": "null"}]}}))
    assert (
        probe.problem({"v": [None, {"z": 1}]}) == "at /v/1: 'z' is not a key that the schema lists"
    )


def test_a_key_of_the_other_branch_is_invented():
    def branch(tag, key):
        return {"properties": {"t": {"const": tag}, key: {}}, "required": ["t"]}

    probe = Probe({"oneOf": [branch(1, "a"), branch(2, "b")]})
    assert probe.problem({"t": 2, "b": 0}) is None and probe.problem({"t": 1, "b": 0})


def test_validating_a_call_leaves_other_schemas_usable():
    negated = {"type": "object", "properties": {"x": {"type": "string"}}, "required": ["x"]}
    assert Probe(below({"not": negated})).problem({"v": {"x": None}}) is None
    other = {"type": "object", "properties": {"y": {"type": "null"}}}
    assert Probe(below({"not": other})).problem({"v": 1}) is None
