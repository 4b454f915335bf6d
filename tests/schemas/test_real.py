"""Real catalogs, reported faults, and the JSON Schema Test Suite."""

import json
from functools import cache

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from benchmarks.conformance import run, suite, systems
from masking import Choice, ToolMask, load_tools
from tests import strategies, support
from tests.drive import passes, passes_ids, random_walk, turn_ids
from tests.support import DATA, needs_data

pytestmark = needs_data
CASES = json.loads((DATA / "cases.json").read_text("utf-8")) if DATA.is_dir() else []
CATALOGS = sorted(path.stem for path in DATA.glob("catalogs/*.json"))
HERMES = sorted(DATA.glob("chat_templates/*Hermes*")) + sorted(DATA.glob("chat_templates/Qwen-*"))


@cache
def tools(catalog):
    return load_tools(DATA / "catalogs" / f"{catalog}.json", prefix=f"{catalog}_")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reported_faults(case, tokenizer):
    mask, choice = ToolMask(tokenizer, case["tools"]), Choice.required()
    assert mask.check() == []
    for text in case["accept"]:
        assert passes(mask, tokenizer, choice, text), text
        prompt, ids = turn_ids(mask, tokenizer, text)
        turn = mask.parse(prompt + ids, choice)
        assert turn.calls and not turn.rejected, text
    assert [text for text in case["reject"] if passes(mask, tokenizer, choice, text)] == []


@pytest.mark.parametrize("template", HERMES, ids=lambda path: path.stem)
def test_all_tools_load_as_one_catalog(template):
    everything = [tool for catalog in CATALOGS for tool in tools(catalog)]
    tokenizer = support.tokenizer("bytes")
    mask = ToolMask(tokenizer, everything, template=template)
    prompt = tokenizer.decode(mask.prompt(support.ASK, "auto")["input_ids"][0])
    assert len(everything) == 405 and all(tool.name in prompt for tool in everything)


@pytest.mark.parametrize("catalog", CATALOGS)
def test_a_random_walk_finishes_a_valid_call_to_each_tool(catalog):
    for seed, tool in enumerate(tools(catalog)):
        mask = ToolMask(support.tokenizer("bytes"), [tool], strict=True)
        choice = Choice.required(max_calls=1)
        (call,) = mask.parse(random_walk(mask, choice, seed), choice).calls
        assert strategies.validator(tool.parameters).is_valid(call.arguments), tool.name


@pytest.mark.parametrize("catalog", CATALOGS)
def test_valid_arguments_pass_in_shuffled_order(catalog, granite):
    for tool in tools(catalog):
        _passes_valid_arguments(ToolMask(granite, [tool]), granite, tool)


def _passes_valid_arguments(mask, tokenizer, tool):
    @settings(max_examples=max(3, settings.default.max_examples // 16), phases=[Phase.generate])
    @given(st.data())
    def check(data):
        arguments = data.draw(strategies.arguments(tool.parameters))
        prompt, ids = turn_ids(mask, tokenizer, support.call(tool.name, arguments))
        assert passes_ids(mask, "required", prompt, ids), (tool.name, arguments)
        assert mask.parse(prompt + ids).calls[0].arguments == arguments

    check()


def test_the_json_schema_test_suite():
    groups = suite.load(DATA / "json-schema-test-suite")
    counts = run.score(systems.Ours(support.tokenizer("bytes")), groups)
    assert counts["invalid_handed_out"] == counts["invalid_unlisted"] == 0
    assert counts["valid_passed"] >= 0.98 * counts["valid"] > 0
    assert counts["invalid_masked"] >= 0.9 * counts["invalid"] > 0
