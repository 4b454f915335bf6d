"""`masking serve` as a user starts and stops it."""

import os
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest

from masking.cli import main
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
    model = build()  # With these options, its turns could be neither streamed nor stopped.
    model.generation_config.update(use_cache=False, no_repeat_ngram_size=3, repetition_penalty=1.1)
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    command = [sys.executable, "-m", "masking", "serve", "--model", str(tmp_path), "--port", "0"]
    command += ["--exact", "--window", "2000", "--cache-bytes", "0", "--device", "cpu"]
    environment = os.environ | {"MASKING_SERVE_KEY": "sesame", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            warned = next(line for line in process.stderr if "Ignoring" in line)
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
            odd = [{"type": "function", "function": {"name": "tide", "args_spec": {"a": "str"}}}]
            client.chat.completions.create(model="any", messages=ASK, tools=odd, max_tokens=1)
        finally:
            process.terminate()
        lines, settings = process.stderr.read().splitlines(), process.stdout.read()
    assert f'base_url = "{url}"' in settings and "TOKENS=2000" in settings
    assert "sesame" not in settings
    assert process.returncode == 0 and "computes the history again" in started
    assert "Ignoring use_cache, no_repeat_ngram_size in" in warned
    assert "warning: Tool 'tide'" in lines[3] and "'args_spec' is ignored" in lines.pop(3)
    assert [line.split()[4] for line in lines] == ["200", "401", "200", "200"]


def test_the_window_ends_where_dynamic_rope_would_stop_a_stream(tmp_path):
    scaled = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    build(max_position_embeddings=2048, rope_parameters=scaled).save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    command = [sys.executable, "-m", "masking", "serve", "--model", str(tmp_path), "--port", "0"]
    environment = os.environ | {"MASKING_SERVE_KEY": "", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            started = next(line for line in process.stderr if "Serving" in line)
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", started)[0]
            (card,) = openai.OpenAI(base_url=url, api_key="none").models.list().data
        finally:
            process.terminate()
    assert card.max_model_len == 2048


def test_a_port_in_use_is_found_before_the_model_loads(fails):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = fails("--port", str(taken.getsockname()[1]), "--model", "/absent")
    assert "already in use. Give another --host or --port" in said


def test_the_missing_extra_is_named(fails, monkeypatch):
    monkeypatch.delitem(sys.modules, "masking.endpoint.server", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn. In a checkout of tool-masking, run pip install '.[serve]'" in fails()


def test_a_key_that_no_header_can_hold(fails, monkeypatch):
    monkeypatch.setenv("MASKING_SERVE_KEY", "sésame")
    assert "printable ASCII" in fails()
