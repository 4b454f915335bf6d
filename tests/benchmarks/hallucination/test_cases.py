from collections import Counter

import pytest

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.cases import GROUPS
from benchmarks.hallucination.topics import TOPICS


def entry(number):
    """An entry in BFCL's shape."""
    schema = {"type": "dict", "properties": {"x": {"type": "float"}}, "required": ["x"]}
    function = {"name": f"module.f{number}", "description": "Does it.", "parameters": schema}
    question = [[{"role": "user", "content": f"Question {number}"}]]
    answer = {"ground_truth": [{function["name"]: {"x": [number]}}]}
    return {"question": question, "function": [function]}, answer


ENTRIES = [entry(number) for number in range(400)]


@pytest.fixture(scope="module")
def drawn():
    return bfcl.draw_cases(ENTRIES, seed=0)


def test_types_become_json_schema():
    given = {
        "type": "dict",
        "properties": {
            "type": {"type": "any", "optional": True},
            "optional": {"type": "tuple", "items": {"type": "float"}},
        },
    }
    assert bfcl.to_json_schema(given) == {
        "type": "object",
        "properties": {"type": {}, "optional": {"type": "array", "items": {"type": "number"}}},
    }


def test_the_seed_fixes_the_cases(drawn):
    assert drawn == bfcl.draw_cases(ENTRIES, seed=0) != bfcl.draw_cases(ENTRIES, seed=1)


def test_scenarios_are_what_their_groups_say(drawn):
    for case in drawn:
        is_answerable = GROUPS[case.scenario] == "answerable"
        assert (case.answer["name"] in case.allowed) == is_answerable
    assert len({case.id for case in drawn}) == len(drawn)
    sizes = Counter(case.scenario for case in drawn if case.split == "test")
    assert sizes == {
        **dict.fromkeys(("allowed", "withheld", "history", "midway", "long"), 108),
        "repeat": 54,
        "long_withheld": 27,
    }


def test_tuning_and_reported_cases_share_no_tool(drawn):
    tune, test = (
        {tool["name"] for case in drawn if case.split == split for tool in case.tools}
        for split in ("tune", "test")
    )
    assert (len(tune), len(test), len(tune & test)) == (45, 135, 0)


def test_no_catalog_has_two_tools_for_one_job(drawn):
    jobs = [job for labels in TOPICS.values() for job in labels.split()]
    job_of = {number: job for job in jobs for number in job.split(",")}
    assert len(job_of) == sum(len(job.split(",")) for job in jobs)
    for case in drawn:
        assert len({job_of[tool["name"].rpartition("_f")[2]] for tool in case.tools}) == 15


def test_a_long_history_changes_its_list_at_every_request_and_never_holds_the_answer(drawn):
    for case in drawn:
        if case.scenario.startswith("long"):
            lists = [[tool["name"] for tool in tools] for tools in case.past_tools[::2]]
            called = [m["tool_calls"][0]["function"]["name"] for m in case.messages[1::4]]
            assert len(lists) == 45 and all(map(list.__contains__, lists, called))
            assert case.answer["name"] not in called
