"""Each keyword, with values that must pass and values that must be masked and rejected."""

import itertools
import json

import pytest

from tests.schemas.probe import Argument, Probe

INT, TEXT = {"type": "integer"}, {"type": "string"}
DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
TREE = {"type": "object", "properties": {"n": INT, "kids": {"items": {"$ref": "#"}}}}


def kind(name, **properties):
    properties = {"kind": {"const": name}, **properties}
    return {"type": "object", "properties": properties, "required": list(properties)}


ENFORCED = {
    "nullable": ({"enum": ["a"], **TEXT, "nullable": True}, [None, "a"], ["b", 1]),
    "enum of containers": ({"enum": [{"a": 1, "b": [2]}]}, [{"b": [2], "a": 1}], [{"a": 1}, {}]),
    "true is not 1": ({"enum": [1, False]}, [1, 1.0, False], [True, 0]),
    "enum under its siblings": ({"enum": [1, 9, "a"], **INT, "maximum": 5}, [1], [9, "a"]),
    "draft 4 bounds": ({**DRAFT4, "minimum": 0, "exclusiveMinimum": True}, [1e-9], [0, -0.0]),
    "draft 4 has no const": ({**DRAFT4, "const": 1, **INT}, [1, 2], ["a"]),
    "old tuple": ({"items": [TEXT], "additionalItems": INT}, [[], ["a", 1, 2]], [[1], ["a", "b"]]),
    "closed tuple": ({"prefixItems": [TEXT, False, INT]}, [["a"]], [["a", 1]]),
    "long array": ({"minItems": 30, "maxItems": 31}, [[0] * 30, [0] * 31], [[0] * 29, [0] * 32]),
    "unique enum": (
        {"items": {"enum": ["s", "m", 1]}, "uniqueItems": True, "minItems": 2},
        [["m", "s"], [1, "s", "m"]],
        [["s"], ["s", "m", "s"], [1, 1.0]],
    ),
    "contains": ({"contains": INT, "minContains": 2, "maxItems": 3}, [["a", 1, 2]], [[1, "a"]]),
    "length in characters": ({"minLength": 2, "maxLength": 2}, ["😀\n", "\x01é"], ["😀", "abc"]),
    "huge length": ({"minLength": 1, "maxLength": 2**63}, ["a" * 300], [""]),
    "unanchored pattern": ({"pattern": "b+c"}, ["abbcd", '"bc\n'], ["ac"]),
    "pattern and length": ({"pattern": "^a*$", "maxLength": 2}, ["", "aa"], ["aaa", "b"]),
    "lookaheads": ({"pattern": "^(?!-)(?!.*--)(?=.*1)[a1-]+$"}, ["a-1"], ["-1", "a--1", "aa"]),
    "recursion": (TREE, [{"kids": [{"kids": [{"n": 1}], "n": 2}]}], [{"kids": [{"n": "a"}]}]),
    "$ref and siblings": ({"$defs": {"n": INT}, "$ref": "#/$defs/n", "minimum": 1}, [1], [0, "a"]),
    "draft 7 hides siblings": (
        {"definitions": {"n": INT}, "items": {"$ref": "#/definitions/n", "minimum": 1}, **DRAFT7},
        [[0]],
        [["a"]],
    ),
    "a pasted draft 7 document": (
        {"$ref": "#/definitions/n", "definitions": {"n": INT}, **DRAFT7},
        [1],
        ["a"],
    ),
    "escaped pointer": ({"$defs": {"a/b c": INT}, "$ref": "#/$defs/a~1b%20c"}, [1], ["a"]),
    "ids everywhere": (
        {
            "$ref": "#/$defs/a",
            "$defs": {"a": {"$anchor": "a", "type": "array", "items": {"$ref": "#a"}}},
        },
        [[[], [[]]]],
        [[1]],
    ),
    "tagged oneOf": (
        {"oneOf": [kind("a", x=INT), kind("b", x=TEXT)]},
        [{"x": 1, "kind": "a"}, {"kind": "b", "x": "s"}],
        [{"x": 1, "kind": "b"}],
    ),
    "overlapping oneOf": ({"oneOf": [{"minimum": 2}, {"maximum": 5}], **INT}, [1, 6], [2, 5]),
    "one key or the other": (
        {"properties": {"a": INT, "b": INT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf arrays": ({"oneOf": [{"items": INT}, {"items": TEXT}]}, [[1], ["a"]], [[], [1, "a"]]),
    "not": ({"not": {"enum": ["rm", 3]}}, ["r", "rmdir", 3.5, [3]], ["rm", 3, 3.0]),
    "if": (
        {
            "properties": {"unit": TEXT, "n": INT},
            "if": {"properties": {"unit": {"const": "%"}}, "required": ["unit"]},
            "then": {"properties": {"n": {"maximum": 100}}},
            "else": {"required": ["n"]},
        },
        [{"n": 100, "unit": "%"}, {"unit": "%"}, {"n": 101}],
        [{"n": 101, "unit": "%"}, {"unit": "m"}],
    ),
    "forty ifs": (
        {
            "properties": {"t": INT, "x": INT},
            "required": ["t"],
            "allOf": [
                {
                    "if": {"properties": {"t": {"const": i}}},
                    "then": {"properties": {"x": {"const": i}}},
                }
                for i in range(40)
            ],
        },
        [{"x": 39, "t": 39}, {"t": 77, "x": 1}],
        [{"x": 38, "t": 39}],
    ),
    "dependencies": (
        {**DRAFT7, "dependencies": {"a": ["b"], "c": {"maxProperties": 1}}},
        [{"b": 1, "a": 1}, {"b": 1}, {"c": 1}],
        [{"a": 1}, {"c": 1, "b": 1}],
    ),
    "declared beside others": (
        {"properties": {"a": INT, "no": False}, "additionalProperties": TEXT},
        [{"z": "s", "a": 1, "ab": "s"}],
        [{"a": "s"}, {"z": 1}, {"no": "s"}],
    ),
    "patternProperties": (
        {"patternProperties": {"^x": INT, "y$": {"minimum": 5}}, "additionalProperties": False},
        [{"x": 1, "xy": 5, "y": "s"}],
        [{"xy": 4}, {"xy": "s"}, {"z": 1}],
    ),
    "propertyNames": ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "counted keys": (
        {
            "properties": dict.fromkeys("abcd", INT),
            "required": ["d"],
            "minProperties": 2,
            "maxProperties": 2,
        },
        [{"a": 1, "d": 1}],
        [{"d": 1}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "d": 1}],
    ),
    "unevaluatedProperties": (
        {"allOf": [{"properties": {"a": INT}}], "unevaluatedProperties": TEXT},
        [{"z": "s", "a": 1}],
        [{"z": 1}],
    ),
}

RELAXED = {
    "uniqueItems": ({"items": INT, "uniqueItems": True}, [1, 2], [1, 1], ["a"]),
    "maxContains": ({"contains": INT, "maxContains": 1}, [1], [1, 2], ["a"]),
    "pattern": ({"pattern": r"^([ab])\1(?<!b)$"}, "aa", "ab", "c"),
    "format": ({**TEXT, "format": "regex"}, "a+", "(", 1),
    "multipleOf": ({"multipleOf": 1048576, "minimum": 0}, 2097152, 5, -1048576),
    "not": ({**INT, "not": {"multipleOf": 2}}, 1, 2, "a"),
    "oneOf": ({"oneOf": [{"type": "number"}, INT]}, 1.5, 1, "a"),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_enforced(name):
    schema, valid, invalid = ENFORCED[name]
    probe = Argument(schema)
    assert probe.gaps == []
    assert [v for v in valid if not (probe.takes(v) and probe.accepts(v))] == []
    assert [v for v in invalid if probe.takes(v) or probe.accepts(v)] == []


@pytest.mark.parametrize("keyword", RELAXED)
def test_relaxed_is_listed_and_validated_and_the_rest_holds(keyword):
    schema, valid, unmasked, masked = RELAXED[keyword]
    probe = Argument(schema)
    assert [(gap.path, gap.keyword) for gap in probe.gaps] == [
        (f"/properties/v/{keyword}", keyword)
    ]
    assert probe.takes(valid) and probe.accepts(valid)
    assert probe.takes(unmasked) and not probe.accepts(unmasked)
    assert not probe.takes(masked)


def test_a_gap_points_into_the_definition_and_an_unused_one_has_none():
    unique = {"type": "array", "uniqueItems": True}
    schema = {
        "properties": {"a": {"$ref": "#/$defs/a~1b"}},
        "$defs": {"a/b": unique, "idle": unique},
    }
    assert [gap.path for gap in Probe(schema).gaps] == ["/$defs/a~1b/uniqueItems"]


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_nullable_holds_only_where_no_draft_is_declared(draft):
    probe = Argument({**draft, **TEXT, "nullable": True})
    assert probe.takes(None) == probe.accepts(None) == (not draft)


@pytest.mark.parametrize(
    ("branch", "valid"),
    [
        (lambda i: {**TEXT, "pattern": f"^a{i}-.*b"}, "a7-b"),
        (lambda i: {"type": "object", "required": [f"k{i}"]}, {"k7": 1}),
    ],
)
def test_a_one_of_with_too_many_pairs_is_relaxed_and_not_refused(branch, valid):
    probe = Argument({"oneOf": [branch(i) for i in range(400)]})
    assert [gap.keyword for gap in probe.gaps] == ["oneOf"]
    assert probe.takes(valid) and probe.accepts(valid) and not probe.takes(1)


def test_too_many_combinations_relax_the_unions_and_keep_what_branches_share():
    def pair(i):
        either = [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]
        return {"properties": {f"a{i}": INT, f"b{i}": INT}, "anyOf": either}

    probe = Probe({"allOf": [pair(i) for i in range(20)]})
    valid = {f"a{i}": 1 for i in range(20)}
    assert {gap.keyword for gap in probe.gaps} == {"anyOf"}
    assert probe.passes(valid) and probe.problem(valid) is None
    assert not probe.passes({**valid, "b19": "s"}) and not probe.passes({**valid, "z": 1})
    del valid["a19"]
    assert probe.problem(valid)


@pytest.mark.parametrize("key_order", ["any", "schema"])
@pytest.mark.parametrize(("low", "high"), [(0, 9), (2, 3), (4, 4)])
@pytest.mark.parametrize("others", [False, INT])
def test_every_short_sequence_of_keys(key_order, low, high, others):
    inner = {
        "properties": dict.fromkeys("abcd", INT),
        "required": ["b"],
        "additionalProperties": others,
    }
    schema = {
        "type": "array",
        "items": inner | {"type": "object", "minProperties": low, "maxProperties": high},
    }
    probe = Argument(schema, key_order=key_order)
    sequences = [keys for n in range(5) for keys in itertools.product("abcdz", repeat=n)]
    for keys in (keys for keys in sequences if keys.count("z") < 2):
        valid = "b" in keys and len(set(keys)) == len(keys) and low <= len(keys) <= high
        valid &= (bool(others) or "z" not in keys) and (
            key_order == "any" or list(keys) == sorted(keys)
        )
        assert probe.takes_text("[{" + ", ".join(f'"{key}": 1' for key in keys) + "}]") == valid, (
            keys
        )
    for seed in range(5):
        probe.walk(seed)


@pytest.mark.parametrize(("count", "required"), [(64, 64), (65, 1), (100, 70)])
def test_many_keys_come_in_any_order(count, required):
    keys = [f"k{i}" for i in range(count)]
    probe = Probe({"properties": dict.fromkeys(keys, INT), "required": keys[-required:]})
    assert [gap.path for gap in probe.gaps] == ["/properties"] * (count > 64)
    assert probe.passes(dict.fromkeys(reversed(keys), 1))
    assert not probe.passes(dict.fromkeys(keys[:-1], 1))
    assert not probe.passes({**dict.fromkeys(keys, 1), "k3": "s"})


def test_an_escaped_key_is_no_way_around_its_schema():
    probe = Probe({"properties": {"a": INT, "é": INT}, "additionalProperties": TEXT})
    assert probe.passes_text(r'{"\u00e8": "s"}')
    assert not probe.passes_text(r'{"\u0061": "s"}') and not probe.passes_text(r'{"\u00e9": "s"}')


def test_branches_without_a_value_are_pruned_so_that_no_walk_gets_stuck():
    hopeless = [
        {**TEXT, "pattern": "^a{3}$", "maxLength": 2},
        {**INT, "minimum": 1, "maximum": 5, "multipleOf": 6},
        {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "minItems": 3},
        {"type": "object", "propertyNames": {"pattern": "^[ab]$"}, "minProperties": 3},
        {"type": "object", "properties": {"next": {"$ref": "#/anyOf/4"}}, "required": ["next"]},
        {"type": "number", "exclusiveMinimum": 1, "exclusiveMaximum": 1},
    ]
    probe = Argument({"anyOf": [*hopeless, {"type": "null"}]})
    assert {json.dumps(probe.sample(seed)) for seed in range(10)} == {"null"}


def test_without_an_engine_any_object_passes_and_the_gap_says_so():
    probe = Probe({"properties": {"a": INT}, "required": ["a"]}, engine=None)
    assert [(gap.path, gap.keyword) for gap in probe.gaps] == [("", "*")]
    assert probe.passes({"z": [{"y": None}]}) and probe.problem({"z": 1})
    assert not probe.passes_text("[]") and not probe.passes_text('{"a":  1}')
