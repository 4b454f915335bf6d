"""llama-server, started on a free local port and asked through its chat endpoint."""

import json
import shlex
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.agent.arms import LIMIT, Ask, Reply
from benchmarks.agent.workload import Step, as_function
from benchmarks.hallucination.cases import Json
from masking.errors import MaskingError

_NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8"
_NO_FLASH = "--flash-attn off --ubatch-size 128"  # Without it, a large batch only costs memory.
# What its users would try. Its prompt cache and flash attention are on without a flag.
FLAGS = ("", "--cache-reuse 64", "--cache-ram 0", _NGRAMS, _NO_FLASH, f"{_NO_FLASH} {_NGRAMS}")


@contextmanager
def serving(program: str, gguf: Path, threads: int, flags: str) -> Iterator[tuple[Ask, int]]:
    """A way to ask a new server, and the id of its process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    fixed = f"--host 127.0.0.1 --port {port} --offline --jinja -c 16384 -np 1 -t {threads}"
    command = [program, "-m", str(gguf), *shlex.split(f"{fixed} {flags}")]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        try:
            while not _is_ready(client):
                if process.poll() is not None:
                    raise MaskingError(f"This ended before it served: {shlex.join(command)}")
                time.sleep(0.1)
            yield (lambda messages, step: _ask(client, messages, step)), process.pid
        finally:
            process.terminate()


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def _ask(client: httpx.Client, messages: list[Json], step: Step) -> Reply:
    body = {
        "messages": messages,
        "tools": list(map(as_function, step.tools)),
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": LIMIT,
    }
    reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    call = None
    for made in reply["choices"][0]["message"].get("tool_calls", [])[:1]:
        with suppress(ValueError):  # The limit has cut it off.
            call = {**made["function"], "arguments": json.loads(made["function"]["arguments"])}
    return Reply(call, reply["timings"]["prompt_n"], reply["timings"]["predicted_n"])
