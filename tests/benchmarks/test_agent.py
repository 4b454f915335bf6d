import json
import re
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace

from benchmarks.agent import __main__ as command
from benchmarks.agent import clients, prose
from benchmarks.agent.arms import Reply, ours
from benchmarks.agent.decoding import OURS, PLAIN, compare
from benchmarks.agent.measure import SERVER, Bench, Run
from benchmarks.agent.report import tables
from benchmarks.agent.workload import SYSTEM, Step, Task
from tests.decoding.models import TOKENIZER, scripted
from tests.support import TOOLS, call

CATALOG = [tool["function"] for tool in TOOLS]
MESSAGES = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Open example.com"}]


def test_only_the_right_call_counts_and_both_ways_of_decoding_write_it():
    model = scripted(call("browser_open", {"url": "example.com"}), MESSAGES)
    right, wrong = (
        Step(
            MESSAGES[1]["content"],
            CATALOG,
            {"name": "browser_open", "arguments": {"url": [url]}},
            "ok",
        )
        for url in ("example.com", "example.org")
    )
    task = Task(CATALOG, [right])
    (reply,) = ours(model, TOKENIZER, task, focus=False)
    assert right.is_right(reply.call) and not wrong.is_right(reply.call)
    assert not right.is_right(None)
    decoding = compare(model, TOKENIZER, task, count().__next__)
    (step,) = decoding["steps"]
    assert decoding["same"] == 1 and step[OURS]["passes"] == 1 < step[PLAIN]["passes"]


def test_the_server_gets_its_best_flags_and_a_study_resumes(monkeypatch):
    def run_of(arm, flags):
        seconds = 8 - 2 * ("--cache-reuse" in flags) + ("--flash" in flags) if arm == SERVER else 2
        return Run(seconds=[seconds], right=[1], computed=[9], written=[1], flags=flags)

    def measure(pairs, task):
        measured.append([arm for arm, _ in pairs])
        return [run_of(*pair) for pair in pairs]

    monkeypatch.setattr(command, "draw", lambda *_: Task([], []))
    measured, arms = [], ["llama.cpp + mask", SERVER]
    args = command._parser().parse_args(["a.gguf", "--workloads", "fixed", "--arms", *arms])
    results = {"tuning": {}, "runs": {}, "decoding": [], "restart": {}}
    study = command.Study(args, results, [], SimpleNamespace(measure=measure))
    list(study.tuning())
    measured.clear()
    list(study.tuning())
    next(study.runs())
    list(study.runs())
    assert measured == [arms] * 3
    assert {run["flags"] for run in results["runs"]["fixed"][SERVER]} == {"--cache-reuse 64"}
    assert "| llama.cpp + mask | 3 | 2.0 | 3.00× | 3 of 3 | 9 |" in tables(results)


def test_the_arms_take_turns_and_each_is_charged_for_its_own_steps(monkeypatch):
    def started(bench, arm, flags):
        def runs(task):
            for step in task.steps:
                order.append(arm if step in steps else arm.upper())
                now[0] += {"a": 1, "b": 10}[arm]
                yield Reply(None, 5, 2)

        return nullcontext((runs, lambda: now[0]))

    monkeypatch.setattr(Bench, "_started", started)
    order, now, steps = [], [0], [Step(str(n), [], {}, "") for n in range(3)]
    runs = Bench("", None, "", False).measure([("a", ""), ("b", "")], Task([], steps))
    assert "".join(order) == "AB" + "ab" + "ba" + "ab"
    assert [run["seconds"] for run in runs] == [[1] * 3, [10] * 3]


def test_flags_are_chosen_for_the_whole_run_and_not_for_its_first_step():
    args = command._parser().parse_args(["a.gguf"])
    tried = {"": {"seconds": [30, 4, 4]}, "--flash-attn off": {"seconds": [40, 2, 2]}}
    study = command.Study(args, {"tuning": {"fixed": tried}}, [], None)
    assert study._flags("fixed") == "--flash-attn off"


def test_every_row_of_figures_in_the_docs_follows_from_the_committed_results():
    root = Path(__file__).parents[2]
    agent, many, writers = (
        json.loads((root / f"benchmarks/agent/results/{name}.json").read_bytes())
        for name in ("granite-q8-wall", "clients", "prose")
    )
    printed = [tables(agent), clients.table(many["runs"], 8), prose.table(writers["models"], 8)]
    page = (root / "docs/benchmarks/speed.md").read_text("utf-8")
    titles = "coding|subsets|fixed|8 clients|Tokens a second|72 tools|Decoding"
    found = re.findall(rf"^\| (?:{titles}) \|.*?\n\n", page, re.M | re.S)
    rows = {row for table in found for row in table.strip().splitlines()}
    assert len(found) == 7 and rows <= set("\n".join(printed).splitlines())
