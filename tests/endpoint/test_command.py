"""`masking serve` as a user starts and stops it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest

from masking.cli import main, serve
from masking.endpoint.server import HttpServer
from masking.endpoint.service import Piece
from masking.turn import Progress
from tests.decoding.models import TOKENIZER, build
from tests.endpoint.support import FEW, called
from tests.support import ASK


@pytest.fixture
def fails(capsys, monkeypatch):
    def run(*arguments):
        assert main(["serve", "--port", "0", *arguments]) == 1
        return capsys.readouterr().err

    monkeypatch.delenv("MASKING_SERVE_KEY", raising=False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return run


def test_it_serves_with_its_key_and_ends_cleanly_on_sigterm(tmp_path):
    build().save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    command = [sys.executable, "-m", "masking", "serve", "--model", str(tmp_path), "--port", "0"]
    command += ["--exact", "--window", "2000", "--cache-bytes", "0", "--device", "cpu"]
    environment = os.environ | {"MASKING_SERVE_KEY": "sesame", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            started = next(line for line in process.stderr if "Serving" in line)
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", started)[0]
            client = openai.OpenAI(base_url=url, api_key="sesame", max_retries=0)
            assert client.models.list().data[0].max_model_len == 2000
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
            scroll = {"type": "function", "function": {"name": "browser_scroll"}}
            fields = {"tools": FEW, "tool_choice": scroll, "parallel_tool_calls": False}
            completion = client.chat.completions.create(model="any", messages=ASK, **fields)
            assert [name for name, _ in called(completion)] == ["browser_scroll"]
        finally:
            process.terminate()
        lines = process.stderr.read().splitlines()
    assert process.returncode == 0 and "computes the history again" in started
    assert [line.split()[4] for line in lines] == ["200", "401", "200"]


def test_a_generation_config_never_keeps_a_turn_from_pausing(tmp_path, monkeypatch, capsys):
    def run(server, sockets):
        work = list(served[0].prepare(body).work)
        text = [at for at, item in enumerate(work) if isinstance(item, Piece)]
        assert any(isinstance(item, Progress) for item in work[text[0] :])
        assert list(served[0].prepare(body).work)[-1].content.usage.cached_tokens

    model, served = build(), []
    model.generation_config.update(use_cache=False, no_repeat_ngram_size=3, repetition_penalty=1.1)
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    body = json.dumps(
        {"messages": ASK, "response_format": {"type": "json_object"}, "max_tokens": 6}
    )
    monkeypatch.setattr(HttpServer, "__init__", lambda _, service, key: served.append(service))
    monkeypatch.setattr(HttpServer, "run", run)
    for module, name in (signal, "signal"), (sys, "setswitchinterval"), (serve, "_start_log"):
        monkeypatch.setattr(module, name, lambda *_: None)
    monkeypatch.setattr(os, "environ", {})
    assert main(["serve", "--model", str(tmp_path), "--port", "0", "--device", "cpu"]) == 0
    assert served and "Ignoring use_cache, no_repeat_ngram_size in" in capsys.readouterr().err


def test_a_port_in_use_is_found_before_the_model_loads(fails):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = fails("--port", str(taken.getsockname()[1]), "--model", "/absent")
    assert "already in use. Give another --host or --port" in said


def test_the_missing_extra_is_named(fails, monkeypatch):
    monkeypatch.delitem(sys.modules, "masking.endpoint.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn. In a checkout of tool-masking, run pip install '.[serve]'" in fails()


def test_a_key_that_no_header_can_hold(fails, monkeypatch):
    monkeypatch.setenv("MASKING_SERVE_KEY", "sésame")
    assert "printable ASCII" in fails()
