"""The saved runs, against a scorer that shares no code with the product's parser."""

import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from benchmarks import hallucination
from benchmarks.hallucination.__main__ import study_rows
from benchmarks.hallucination.agreement import agreement
from masking import Report, evaluate
from tests.decoding.models import MASK

RESULTS = Path(hallucination.__file__).parent / "results" / "granite-4.0-350m"


def independently(case, text):
    """The outcome of a Hermes turn's first call."""
    (right,), allowed = case["expected"], case["choice"]["allow"]
    if "<tool_call>" not in text:
        return "declined" if right["name"] in allowed else "right"
    call = json.loads(text.split("<tool_call>")[1].split("</tool_call>")[0])
    schemas = {tool["name"]: tool["parameters"] for tool in case["tools"]}
    if call["name"] not in allowed:
        return "hallucinated"
    closed = schemas[call["name"]] | {"additionalProperties": False}
    if not Draft202012Validator(closed).is_valid(call["arguments"]):
        return "hallucinated"
    if right["name"] not in allowed:
        return "substituted"
    is_right = call["name"] == right["name"] and is_among(call["arguments"], right["accepted"])
    return "right" if is_right else "wrong"


def is_among(value, accepted):
    if isinstance(accepted, dict):
        return value.keys() <= accepted.keys() and all(
            any(is_among(value[key], each) for each in options) if key in value else "" in options
            for key, options in accepted.items()
        )
    if isinstance(accepted, list) and isinstance(value, list):
        return len(value) == len(accepted) and all(map(is_among, value, accepted))
    if isinstance(accepted, str) and isinstance(value, str):
        value, accepted = (re.sub(r"[ ,./_*^-]", "", text.lower()) for text in (value, accepted))
    return value == accepted


@pytest.fixture(scope="module")
def cases():
    return {row["id"]: row for row in study_rows()}


def test_the_saved_study_has_the_outcomes_of_an_independent_scorer(cases):
    report = Report.load(RESULTS / "study.jsonl.gz").where(arm=["unmasked", "removed", "classic"])
    assert len(report.rows) == 3 * len(cases)
    theirs = [independently(cases[row["case"]], row["output"]) for row in report.rows]
    assert [row["outcome"] for row in report.rows] == theirs


def test_todays_parser_gives_those_outcomes_too(cases):
    rows = Report.load(RESULTS / "study.jsonl.gz").where(arm="removed", catalog="test1").rows
    texts = {row["case"]: row["output"] for row in rows}
    arms = {"saved": lambda case: texts[case.id]}
    report = evaluate(None, [cases[name] for name in texts], mask=MASK, arms=arms)
    theirs = [independently(cases[name], text) for name, text in texts.items()]
    assert [row["outcome"] for row in report.rows] == theirs and len(set(theirs)) >= 4


def test_bfcl_is_scored_as_its_own_checker_scores_it():
    pairs = agreement("bfcl:parallel,live_simple,live_relevance", changes=12)
    assert pairs.keys() == {(True, True), (False, False)} and min(pairs.values()) > 300
