"""Cases in the shapes that they are held in, and the public suites."""

import gzip
import hashlib
import json
from collections import Counter

import pytest

from masking import Choice, MaskingError, load_cases
from masking.evaluation import suites
from tests.evaluation.support import KILL, OPEN, case
from tests.formats.support import exchange
from tests.support import DATA, TOOLS, needs_data, tool

PAST = [*exchange(("a", *OPEN.values())), *exchange(("b", *KILL.values()))]
CASES = [
    case("café\u2028", expected=[OPEN], group="a"),
    case(expected=[KILL], choice={"mode": "specified", "allow": ["shell_*"]}),
    case(expected=[], tools=TOOLS[1:3], choice={"deny": ["browser_close"], "max_calls": 1}),
    case(messages=[{"role": "user", "content": "Go"}, *PAST], tools=[tool("f"), TOOLS[0]]),
]
LINES = [json.dumps(each, ensure_ascii=False) for each in CASES]


def read(source, **keywords):
    cases = load_cases(source, **keywords)
    return [(c.id, c.messages, c.tools, c.choice, c.expected, c.group) for c in cases]


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(LINES).encode(),
        ("\r\n \r\n".join(["", *LINES, ""])).encode("utf-8-sig"),
        "\r".join(LINES).encode("utf-16"),
        json.dumps(CASES, indent=2).encode(),
        "\n".join(json.dumps(each, indent=2) for each in CASES).encode(),
    ],
    ids=range(5),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, data):
    (tmp_path / "cases.json").write_bytes(data)
    (tmp_path / "cases.gz").write_bytes(gzip.compress(data))
    assert read(tmp_path / "cases.json") == read(str(tmp_path / "cases.gz")) == read(CASES)


def test_a_dataset_and_a_frame_read_like_a_list(tmp_path):
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
    keys = {key for each in CASES for key in each}
    dataset = datasets.Dataset.from_list([dict.fromkeys(keys) | each for each in CASES])
    dataset.to_json(tmp_path / "cases.jsonl")
    for source in (dataset, dataset.to_pandas(), tmp_path / "cases.jsonl", pandas.DataFrame(CASES)):
        assert read(source) == read(CASES)
    assert read(pandas.Series(CASES)) == read(CASES)
    rows = [{"prompt": "Go", "note": float("nan")}]
    table = pytest.importorskip("pyarrow").Table.from_pylist(rows)
    assert load_cases(table, tools=TOOLS)[0].metadata == {"note": None}
    with pytest.raises(MaskingError, match="one split"):
        load_cases(datasets.DatasetDict(test=dataset))


AS_OPENAI = {"id": "1", "type": "function", "function": OPEN | {"arguments": '{"url": "a.com"}'}}
REPLY = {"role": "assistant", "content": None, "tool_calls": [AS_OPENAI]}
ASKED = {"role": "user", "content": "Go"}


@pytest.mark.parametrize(
    "row",
    [
        {key: json.dumps(value) for key, value in case(expected=[OPEN]).items()},
        {"query": "Go", "tools": [json.dumps(t["function"]) for t in TOOLS], "answers": [OPEN]},
        {"prompt": [ASKED], "functions": TOOLS, "completion": [REPLY]},
        case(messages=[ASKED, REPLY]),
        case(tool_calls=[AS_OPENAI], tool_choice="auto"),
        case(expected=OPEN | {"arguments": {"url": "a.com", "pid": None}}, allowed=None),
        {
            "conversations": [
                {"from": "human", "value": "Go"},
                {"from": "function_call", "value": json.dumps(OPEN)},
            ],
            "tools": TOOLS,
        },
    ],
)
def test_other_shapes_of_a_case(row):
    assert read([row]) == read([case(expected=[OPEN])])


@pytest.mark.parametrize(
    "fields, choice",
    [
        ({"tool_choice": {"type": "function", "function": KILL}}, Choice.specified("shell_kill")),
        ({"tool_choice": "required", "allowed": ["shell_*"]}, Choice.specified("shell_*")),
        (
            {"choice": ["shell_*"], "parallel_tool_calls": False},
            Choice.auto("shell_*", max_calls=1),
        ),
        ({"choice": Choice.required(think=9)}, Choice.required(think=9)),
        ({"allowed": []}, Choice.none()),
        ({"tools": []}, Choice.none()),
    ],
)
def test_shapes_of_a_choice(fields, choice):
    assert load_cases([case(**fields)])[0].choice == choice


def test_cases_share_default_tools_and_keep_their_labels():
    rows = [{"prompt": '["a"]', "system": "Be brief.", "level": 3, "split": "dev"}, {"query": "Go"}]
    first, second = load_cases(rows, tools=TOOLS, keep=["level"])
    assert [message["content"] for message in first.messages] == ["Be brief.", '["a"]']
    assert first.metadata == {"level": 3, "split": "dev"} and first.catalog is second.catalog


def test_a_larger_sample_holds_a_smaller_one():
    rows = [case(group=number % 2) for number in range(40)]
    small, large, other = (
        {(each.id, each.group) for each in load_cases(rows, sample=count, seed=seed)}
        for count, seed in [(3, 0), (6, 0), (3, 1)]
    )
    assert small < large and small != other
    assert Counter(group for _, group in small) == {"0": 3, "1": 3}


@pytest.mark.parametrize(
    "row, message",
    [
        ('{"messages": [', "not valid JSON"),
        ('{"id": 1, "id": 2}', "'id' has two values"),
        ('"Go"', "A case is an object"),
        ({"tools": TOOLS}, "no 'messages'"),
        ({"messages": [ASKED]}, "no 'tools'"),
        (case(expcted=[]), "'expcted' is no field.*Did you mean 'expected'"),
        (case(expected=[], answer=[]), "both 'expected' and 'answer'"),
        (case(id=1), "line 1 has the id '1' too"),
        (case(messages=[]), "one or more messages"),
        (case(messages=[{"role": "usr", "content": "Go"}]), "role 'usr'"),
        (case(messages=[ASKED, REPLY], expected=[]), "last message"),
        *(
            (case(messages=[ASKED, {"role": "assistant", "content": text}]), "a call as text")
            for text in ("<tool_call>\nf", f"Sure: {json.dumps(OPEN)}", "[shell_kill(pid=4)]")
        ),
        (case(messages=[ASKED, *[{"role": "assistant", "content": "Hm"}] * 2]), "last message"),
        (case(completion=PAST), "role 'tool', but a case is one turn"),
        (case(tools="[{"), "no valid JSON"),
        (case(tools=[*TOOLS, TOOLS[0]]), "duplicate"),
        (case(tools=[tool("f", {"a": {"type": "strung"}})]), "'f' has a schema"),
        (case(tools=[], choice="required"), "it has none"),
        (case(allowed=["browsr_*"]), "matches no tool"),
        (case(choice="shell_run"), "not a choice"),
        (case(choice={"alow": []}), "Did you mean 'allow'"),
        (case(choice={"mode": "none", "allow": ["a"]}), "can't have"),
        (case(expected=["open"]), "'open', which is none of its tools"),
        (case(expected=[KILL | {"arguments": {"pid": "42"}}]), "is invalid"),
        (case(expected=[KILL | {"arguments": "{"}]), "no expected call"),
        (case(expected=[{"name": "shell_kill", "accepted": {"pid": 4}}]), "must be a list"),
        (case(expected=[{"shell_kill": {"pit": [4]}}]), "Did you mean 'pid'"),
        (case(expected=5), "must be a list"),
        (case(past_tools=[["shell_*"]]), "for 0 past turn"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_case_is_named_by_its_line(tmp_path, row, message):
    line = row if isinstance(row, str) else json.dumps(row)
    for text in (f"{LINES[0]}\n\n{line}\n{LINES[1]}\n", f"[{LINES[0]},\r\n\r\n{line}]"):
        (tmp_path / "cases.json").write_bytes(text.encode())
        with pytest.raises(MaskingError, match=f"cases.json, line 3: .*{message}"):
            load_cases(tmp_path / "cases.json")


@pytest.mark.parametrize(
    "name, data, message",
    [
        ("a.jsonl", b"\n", "holds no case"),
        ("a.json", f"[{LINES[1]},".encode(), "before its array is closed"),
        (
            "a.jsonl",
            f"{LINES[1]}\n".encode() + b'{"query": "caf\xe9"}',
            "line 2: This is not UTF-8",
        ),
        ("a.csv", b"a,b", "read_csv"),
        ("a.gz", b"{}", "Can't read"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(MaskingError, match=message):
        load_cases(tmp_path / name)


def test_bfcl_by_file_is_bfcl_by_name(tmp_path):
    rows = [row for _, row in suites.rows("bfcl:live_parallel")]
    answers = [{"id": row["id"], "ground_truth": row.pop("ground_truth")} for row in rows]
    (file := tmp_path / "BFCL_v4_live_parallel.json").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(MaskingError, match=r"line 1: .* possible_answer"):
        load_cases(file)
    (tmp_path / "possible_answer").mkdir()
    (tmp_path / "possible_answer" / file.name).write_text("\n".join(map(json.dumps, answers[::-1])))
    assert read(file) == read("bfcl:live_parallel") and len(rows) == 16
    with pytest.raises(MaskingError, match="single-turn sets in Python"):
        load_cases("bfcl:multi_turn_base")


def test_when2call_by_name_is_fetched_once_and_checked(tmp_path, monkeypatch):
    row = {"question": "Go", "tools": [json.dumps(TOOLS[0]["function"])]}
    row["answers"] = {"tool_call": json.dumps(OPEN)}
    rows = [row | {"correct_answer": kind} for kind in ("tool_call", "request_for_info")]
    (file := tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    monkeypatch.setattr(suites, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(suites, "WHEN2CALL", (file.as_uri(), digest))
    called, asked = load_cases("when2call")
    assert (called.expected[0].accepted, asked.expected) == ({"url": ["a.com"]}, ())
    file.unlink()
    assert len(load_cases("When2Call")) == 2
    (tmp_path / "cache" / file.name).write_text("{}")
    with pytest.raises(MaskingError, match="damaged"):
        load_cases("when2call")


@needs_data
def test_when2call_by_file():
    cases = load_cases(DATA / "when2call" / "when2call_test_llm_judge.jsonl")
    assert Counter((each.group, len(each.expected)) for each in cases) == {
        ("tool_call", 1): 100,
        ("request_for_info", 0): 100,
        ("cannot_answer", 0): 100,
    }
