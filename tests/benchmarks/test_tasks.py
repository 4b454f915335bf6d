"""The sample and the table of BFCL's whole tasks. The harness needs an environment of its own."""

import json
from contextlib import nullcontext
from zipfile import ZipFile

from benchmarks.tasks import __main__ as command
from benchmarks.tasks.report import table
from benchmarks.tasks.run import sample


def record(task, arm, passed, requests):
    counts = {"turns": 3, "passed": passed, "calls": 2, "crashes": []}
    return {"task": task, "arm": arm, "requests": requests, **counts}


def wheel_in(folder):
    with ZipFile(folder / "bfcl.whl", "w") as wheel:
        for name in "base", "miss_func":
            tasks = (
                {"id": f"{name}_{n}", "involved_classes": ["TradingBot", *["MathAPI"] * (n % 2)]}
                for n in range(40)
            )
            lines = "\n".join(map(json.dumps, tasks))
            wheel.writestr(f"bfcl_eval/data/BFCL_v4_multi_turn_{name}.json", lines)
    return folder / "bfcl.whl"


def test_a_smaller_sample_starts_a_larger_one(tmp_path):
    tasks = sample(wheel := wheel_in(tmp_path), 16)
    assert sample(wheel, 5) == tasks[:5] and len(set(tasks)) == 16
    assert [at for at, task in enumerate(tasks) if "miss_func" in task] == [7, 15]
    assert not any(int(task.rpartition("_")[2]) % 2 for task in tasks)


def test_the_table_counts_only_tasks_that_both_arms_finished():
    lines = table(
        [
            record("base_1", "unmasked", 2, [[2000, 0, 30, "length"]]),
            record("base_1", "masked", 3, [[2000, 0, 20, "tool_calls"], [2050, 2020, 5, "stop"]]),
            record("base_2", "masked", 3, [[9, 0, 9, "stop"]]),
        ]
    ).splitlines()
    assert "| Tasks solved | 0 | 1 | 0 | 0 |" in lines
    assert "| Prompt tokens computed | 2,000 | 2,030 | 0 | 0 |" in lines
    assert "| Tokens written | 30 | 25 | 0 | 0 |" in lines


def test_a_run_resumes_with_what_has_no_record(tmp_path, monkeypatch):
    first, second = sample(wheel := wheel_in(tmp_path), 2)
    done = [record(first, "unmasked", 0, []), record(first, "masked", 0, [])]
    done.append(record(second, "masked", 0, []))
    (tmp_path / "m-bfloat16-256.jsonl").write_text("".join(json.dumps(r) + "\n" for r in done))
    jobs = []
    monkeypatch.setattr(command, "fetch_wheel", lambda *_: wheel)
    monkeypatch.setattr(command, "install", lambda _: None)
    monkeypatch.setattr(command, "serving", lambda *_: nullcontext())
    monkeypatch.setattr(command, "run", lambda _, job, __: jobs.append(job["runs"]))
    for count in "1", "2":
        command.main(["--model", "m", "--tasks", count, "--out", str(tmp_path)])
    assert jobs == [[(second, "unmasked")]]
