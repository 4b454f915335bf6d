"""Codex and Claude Code, started by the commands that `masking serve` prints, on a scripted model.

Each test skips unless its program is on the PATH:

    npm install -g @openai/codex @anthropic-ai/claude-code
"""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from itertools import pairwise

import pytest

from benchmarks.cache.scripted import Script
from benchmarks.serve.running import running
from masking import Local
from masking.endpoint.server import HttpServer
from masking.endpoint.settings import settings
from tests.endpoint.support import plain_mask, service
from tests.support import call, tiny_model

WINDOW = 65_536
OFFLINE = dict.fromkeys(
    ("DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING"), "1"
)
CODEX_OFFLINE = """\
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = { plugins = false, apps = false }
"""


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture
def work(tmp_path):
    (tmp_path / "home/.codex").mkdir(parents=True)
    (tmp_path / "home/.codex/config.toml").write_text(CODEX_OFFLINE)
    (folder := tmp_path / "work").mkdir()
    (folder / "a.txt").write_text("marmalade\n")
    return folder


@pytest.fixture
def agent(granite, work, log):
    """Gives a function that runs a program with arguments, while the model writes `turns`."""

    @contextmanager
    def start(program, *turns):
        model = tiny_model(granite, num_hidden_layers=1, max_position_embeddings=WINDOW)
        served = service(Local(model), plain := plain_mask(granite))
        script, prepare = Script(model, plain, turns), served.prepare

        def follow(query, tenant):
            job = prepare(query, tenant)
            script.turn = sum(message["role"] == "assistant" for message in job.messages)
            run.prompt = granite.decode(job.requests[0].prompt)
            return job

        def run(*arguments):
            paragraphs = settings(url, served.window, needs_key=True).split("\n\n")
            (command,) = (one.strip() for one in paragraphs if f"\n{program} --" in one)
            clean = {"HOME": str(work.parent / "home"), "PATH": os.environ["PATH"], **OFFLINE}
            done = subprocess.run(
                ["sh", "-c", f'{command} "$@"', "sh", *arguments],
                env=clean | {"MASKING_SERVE_KEY": "dummy"},
                cwd=work,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=300,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout.strip()

        served.prepare = follow
        with running(HttpServer(served, "dummy")) as url:
            yield run
        counts = re.findall(r" 200 prompt=(\d+) cached=(\d+) completion=(\d+)", "\n".join(log()))
        assert len(counts) == len(turns) == len(log()), log()
        for (prompt, _, written), (_, cached, _) in pairwise(counts):
            assert int(cached) >= int(prompt) + int(written) - 2, log()

    return start


@needs("codex")
def test_codex_runs_a_command_and_takes_a_second_turn(agent):
    with agent("codex", call("exec_command", {"cmd": "cat a.txt"}), "Read.", "Bye.") as codex:
        assert codex("exec", "--skip-git-repo-check", "Read a.txt") == "Read."
        assert codex("exec", "--skip-git-repo-check", "resume", "--last", "Thanks") == "Bye."
        assert "marmalade" in codex.prompt


@needs("codex")
def test_codex_applies_a_patch_and_calls_a_tool_that_it_found(agent, work):
    patch = '*** Begin Patch\n*** Add File: b.py\n+print("hi")\n*** End Patch\n'
    turns = [call("apply_patch", {"input": patch}), call("tool_search", {"query": "get goal"})]
    with agent("codex", *turns, call("goals__get_goal", {}), "Done.") as codex:
        flags = "--skip-git-repo-check", "--model", "gpt-5.5", "--sandbox", "workspace-write"
        assert codex("exec", *flags, "Write b.py") == "Done."
        assert '"goal":null' in codex.prompt
    assert (work / "b.py").read_text() == 'print("hi")\n'


@needs("claude")
def test_claude_code_edits_a_file_loads_a_tool_and_takes_a_second_turn(agent, work):
    """It sends each of the first four calls back in another form."""
    file = str(work / "a.txt")
    turns = [
        call("Bash", {"command": f"cd {work} && cat a.txt"}),
        call("Write", {"file_path": str(work / "b.txt"), "content": "toast  \n"}),
        call("Read", {"offset": 1, "file_path": file}),
        call("Edit", {"file_path": file, "old_string": "marmalade", "new_string": "jam"}),
        call("ToolSearch", {"query": "select:CronList", "max_results": 1}),
        call("CronList", {}),
    ]
    with agent("claude", *turns, "Edited.", "Bye.") as claude:
        assert claude("-p", "Edit a.txt", "--allowedTools", "Read,Edit,Write,Bash") == "Edited."
        assert claude("-p", "Thanks", "--continue") == "Bye."
        assert "No scheduled jobs" in claude.prompt
    assert (work / "a.txt").read_text() == "jam\n"
