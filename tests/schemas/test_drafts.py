"""Validation: each draft by its own rules, and in time that grows with the value."""

import cProfile
import json
import math
import random

import pytest

from masking.schema.document import read
from masking.schema.plain import deadline, is_plainly_valid
from masking.schema.validator import violation
from tests import strategies
from tests.schemas import wild
from tests.schemas.probe import Argument, Probe

DRAFT_3, DRAFT_4, DRAFT_6, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in "3467")
DRAFT_2019, DRAFT_2020 = (
    f"https://json-schema.org/draft/{n}/schema" for n in ("2019-09", "2020-12")
)
ONLY_CONTAINED = {"contains": {"const": 1}, "unevaluatedItems": False}


@pytest.mark.parametrize(
    ("draft", "schema", "valid", "invalid"),
    [
        (DRAFT_4, {"type": "integer"}, 2, 2.0),
        (DRAFT_4, {"type": ["integer", "null"], "enum": [2]}, 2, 2.0),
        (DRAFT_4, {"not": {"type": "integer"}}, 2.0, 2),
        (DRAFT_6, {"type": "integer"}, 2.0, 2.5),
        (DRAFT_3, {"type": "integer"}, 2, 2.0),
        (DRAFT_3, {"divisibleBy": 3}, 6, 4),
        (DRAFT_3, {"disallow": ["string", "null"]}, 1, "a"),
        (DRAFT_3, {"extends": {"minimum": 3}}, 3, 2),
        (DRAFT_3, {"extends": [{"minimum": 3}, {"maximum": 4}]}, 3, 5),
        (DRAFT_7, {"divisibleBy": 3, "extends": "a name", "maximum": 4}, 4, 6),
        (DRAFT_2019, {"items": [{}], **ONLY_CONTAINED}, [1], [1, 1]),
        (DRAFT_2020, ONLY_CONTAINED, [1, 1], [1, 2]),
    ],
)
def test_a_schema_means_what_its_draft_says(draft, schema, valid, invalid):
    probe = Probe({"$schema": draft, "properties": {"v": schema}})
    assert probe.problem({"v": valid}) is None
    assert probe.problem({"v": invalid})
    assert probe.gaps or not probe.passes({"v": invalid})


@pytest.mark.filterwarnings("ignore:.*which its schema forbids")
@pytest.mark.parametrize("draft", [DRAFT_4, DRAFT_6, DRAFT_7])
def test_older_drafts_agree_with_jsonschema(draft):
    rng, verdicts = random.Random(draft), set()
    for _ in range(15):
        schema = {"$schema": draft, "properties": {"v": wild.schema(rng, 2)}}
        if draft == DRAFT_4 and any(word in str(schema) for word in ("exclusive", "True", "False")):
            continue  # Draft 4 has neither numbers as exclusive bounds nor boolean schemas.
        probe, oracle = Probe(schema, extra_keys=True), strategies.validator(schema)
        for value in (2.0, [1.0], *(wild.value(rng) for _ in range(20))):
            valid = oracle.is_valid({"v": value})
            assert (probe.problem({"v": value}) is None) == valid, (schema, value)
            verdicts.add(valid)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("items", "unique"),
    [
        ([1, 1.0], False),
        ([1, True, 0, False, None, "1", [], {}], True),
        ([[1], [True], [1]], False),
        ([{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}], False),
        ([{"a": 1}, [["a", 1]], [1, False], ["array"]], True),
    ],
)
def test_items_are_compared_as_json_compares_them(items, unique):
    assert Argument({"uniqueItems": True}).accepts(items) == unique


@pytest.mark.parametrize(
    "schema",
    [
        lambda n: {"uniqueItems": True},
        lambda n: {"items": {"properties": {"a": {"enum": [*map(str, range(n))]}}}},
    ],
    ids=["uniqueItems", "enum"],
)
def test_a_long_array_is_not_compared_in_pairs(schema):
    def function_calls(n):
        probe = Argument(schema(n))
        assert probe.accepts([])
        with cProfile.Profile() as profile:
            assert probe.accepts([{"a": str(i)} for i in range(n)])
        return sum(entry.callcount for entry in profile.getstats())

    assert function_calls(800) < 5 * function_calls(200)


def test_what_passes_without_jsonschema_passes_with_it():
    rng, passed = random.Random(0), 0
    deadline.set(math.inf)
    for _ in range(1500):
        schema = read(json.dumps(wild.schema(rng, rng.randrange(3))))
        for value in (1.0, math.nan, [1, 1.0], *wild.SCALARS, *(wild.value(rng) for _ in range(9))):
            if is_plainly_valid(schema, value):
                assert violation(schema, value) is None, (dict(schema), value)
                passed += schema is not True and bool(schema)
    assert passed > 500
