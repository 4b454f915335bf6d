import json

import pytest

from benchmarks.hallucination.__main__ import main
from benchmarks.hallucination.arms import ARMS
from benchmarks.hallucination.results import Run
from tests.benchmarks.hallucination.support import RUN, line
from tests.drive import hurried_model
from tests.serving import fake
from tests.support import call, tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokens = tmp_path_factory.mktemp("tiny"), tokenizer("bytes")
    hurried_model(tokens).save_pretrained(folder)
    tokens.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def command(model, tmp_path):
    lines = [line(id="a"), line(id="b", answer=RUN), line(id="c")]
    (cases := tmp_path / "cases.jsonl").write_text("\n".join(lines))
    options = ["--model", model, "--cases", str(cases), "--out", str(tmp_path / "out")]
    return lambda *more: main([*options, "--dtype", "float32", "--max-new-tokens", "24", *more])


def test_a_killed_run_resumes_and_keeps_what_it_had(command, tmp_path, capsys):
    run = Run(tmp_path / "out")
    assert command("--limit", "1") == 0
    before = run.records()
    assert sorted(record.id for record in before) == ["a", "b"]

    (run.folder / "journal.jsonl").write_text('{"id":"c","spl')
    assert command() == 0
    assert run.records()[:2] == before and [r.id for r in run.records()[2:]] == ["c"]
    written = {
        "run.json",
        "records.jsonl.gz",
        "report.md",
        "auto.png",
        "specified.png",
        "guard.png",
    }
    assert {path.name for path in run.folder.iterdir()} == written
    assert "The right tool is allowed (2 cases)" in capsys.readouterr().out

    assert command("--max-new-tokens", "25") == 1
    assert "max_new_tokens=24, not 25. Pass another --out" in capsys.readouterr().err
    assert len(run.records()) == 3


def test_arms_that_are_run_later_join_the_same_records(command, tmp_path, capsys):
    assert command("--only", "*/auto/removed", "--only", "*/auto/mask") == 0
    assert command("--only", "allowed/auto/*") == 0
    attempts = {record.id: len(record.attempts) for record in Run(tmp_path / "out").records()}
    assert attempts == {"a": 11, "b": 2, "c": 11}
    assert "Focus against removing" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--report"], "holds no results"),
        (["--cases", "absent.jsonl"], "Can't read absent.jsonl"),
        (["--model", "./absent/folder/model"], "Can't load"),
        (["--only", "focus"], "--only matches nothing"),
        (["--split", "tune"], "No case is in the split 'tune'"),
    ],
)
def test_a_run_that_cannot_start_leaves_nothing(command, tmp_path, capsys, options, message):
    assert command(*options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_server_runs_every_arm_but_the_guard(command, model, tmp_path, monkeypatch):
    monkeypatch.setattr(fake, "MODEL", model)
    tokens = tokenizer("bytes")

    def reply(request):
        if "response_format" in request:
            return fake.Reply(call("browser_open", {"url": "example.com"}))
        prefill = tokens.decode(request["prompt"]).rpartition("assistant\n")[2]
        return fake.Reply(call("browser_fly", {}).removeprefix(prefill))

    with fake.FakeServer(tokens) as server:
        server.default = reply
        assert command("--server", server.url, "--limit", "1", "--max-new-tokens", "99") == 0
    assert len(server.bodies) == 36
    assert all(body["temperature"] == 0 for body in server.bodies)

    attempts = Run(tmp_path / "out").records()[0].attempts
    for key, attempt in attempts.items():
        constrained = ARMS[key.partition("/")[2]].constraint
        assert attempt.outcome == ("right_call" if constrained else "unknown_tool"), key
    assert attempts["auto/mask"].handed_out == ["right_call"]
    assert "+ guard" not in (tmp_path / "out" / "report.md").read_text("utf-8")
    assert json.loads((tmp_path / "out" / "run.json").read_text())["device"] == "server"
