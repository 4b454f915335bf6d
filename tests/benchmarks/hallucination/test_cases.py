from collections import Counter

import pytest

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.cases import first_of_each, of_first_catalogs
from benchmarks.hallucination.own_cases import read_cases
from benchmarks.hallucination.topics import TOPICS
from masking import MaskingError
from tests.benchmarks.hallucination.support import PAST, RUN, line
from tests.support import ASK, TOOLS, tool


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


def test_scenarios_are_what_their_ids_say(drawn):
    assert all(case.id.split("-")[1] == case.scenario for case in drawn)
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


def test_limit_counts_each_scenario_and_split(drawn):
    kept = Counter((case.split, case.scenario) for case in first_of_each(drawn, 5))
    assert list(kept.values()) == [5] * 11


def test_a_sample_of_catalogs_has_every_scenario_of_each(drawn):
    kept = of_first_catalogs(drawn, 2)
    assert kept == [case for case in drawn if case.id.split("-")[0][-1] in "01"]


def test_a_long_history_changes_its_list_at_every_request_and_never_holds_the_answer(drawn):
    for case in drawn:
        if case.scenario.startswith("long"):
            lists = [[tool["name"] for tool in tools] for _, tools in case.stretches()]
            called = [m["tool_calls"][0]["function"]["name"] for m in case.messages[1::4]]
            assert len(lists) == 45 and all(map(list.__contains__, lists, called))
            assert case.answer["name"] not in called


def test_a_damaged_wheel_is_refused(tmp_path):
    (tmp_path / f"bfcl_eval-{bfcl.VERSION}-py3-none-any.whl").write_bytes(b"PK")
    with pytest.raises(MaskingError, match="Delete it"):
        bfcl.fetch(tmp_path)


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n\r\n"), ("", "\r")])
def test_own_cases(tmp_path, start, newline):
    asked = [{"role": "user", "content": "caf\xe9\u2028"}]
    lines = [
        line(messages=asked),
        line(answer=None),
        line(messages=PAST + ASK, id=7, split="tune"),
        line(messages=PAST + ASK, answer=RUN),
    ]
    (path := tmp_path / "cases.jsonl").write_bytes((start + newline.join(lines)).encode())
    cases = read_cases(path)
    assert [case.scenario for case in cases] == ["allowed", "withheld", "history", "repeat"]
    assert cases[0].allowed == ["browser_open", "browser_scroll", "browser_close"]
    assert (cases[0].messages, cases[2].id, cases[2].split) == (asked, "7", "tune")


def answering(name="browser_open", **arguments):
    return line(answer={"name": name, "arguments": arguments})


def test_an_answer_needs_only_one_valid_value_in_any_spelling(tmp_path):
    lines = [answering(url=[1, "a"], window=[""]), answering("browser_scroll", direction=["Up"])]
    (path := tmp_path / "cases.jsonl").write_text("\n".join(lines))
    assert len(read_cases(path)) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no case"),
        (line() + "\n{", "line 2: Not JSON"),
        ("[]", "not of type 'object'"),
        (line(alowed=[]), "'alowed' was unexpected"),
        (line(allowed=["browsr_*"]), "matches no tool. Did you mean"),
        (line(answer={"name": "open", "arguments": {}}), "'open' is no tool"),
        (line(answer=RUN | {"arguments": {"command": "ls"}}), "arguments.command.*'array'"),
        (answering(url=["a"], tab=["2"]), r"line 1: No valid call .* \['2'\] for 'tab'"),
        (answering(tab=[2]), r"No valid call .* for 'url'"),
        (answering(url=["a"], window=[2]), r"No valid call .* for 'window'"),
        (answering("browser_scroll", direction=["left"]), r"No valid call .* for 'direction'"),
        (line(messages=PAST), "last message"),
        (line(messages=[{"role": "assistant", "tool_calls": ["f"]}, *ASK]), "tool_calls"),
        (line(tools=[*TOOLS, TOOLS[0]]), "browser_open"),
        (
            line(tools=[*TOOLS, tool("f", {"x": {"type": "strung"}})]),
            "'f' has no valid JSON Schema",
        ),
        (line(id="a") + "\n" + line(id="a"), "line 2: The id 'a' is used twice"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_cases_name_their_cause(tmp_path, content, message):
    (path := tmp_path / "cases.jsonl").write_text(content)
    with pytest.raises(MaskingError, match=message):
        read_cases(path)
