"""llama-server, started on a free local port and asked through its chat endpoint."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import torch

from benchmarks.agent.arms import LIMIT, Ask, Reply
from benchmarks.agent.hosts import Host, hosting
from benchmarks.agent.workload import Step, as_function
from benchmarks.hallucination.cases import Json

_NGRAMS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8"
_NO_FLASH = "--flash-attn off --ubatch-size 128"  # Without it, a large batch only costs memory.
_VALUES = " -ctv bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else ""
_BFLOAT16 = f"{_NO_FLASH} -ctk bf16{_VALUES}"  # As `LlamaCpp` runs.
# What its users would try. Its prompt cache and flash attention are on without a flag.
FLAGS = ("", "--cache-reuse 64", _BFLOAT16, f"{_BFLOAT16} {_NGRAMS}")


def llama_server(program: str, gguf: Path | str, threads: int) -> list[str]:
    return [program, "-m", str(gguf), "--offline", "--jinja", "-t", str(threads)]


@contextmanager
def serving(program: str, gguf: Path, threads: int, flags: str) -> Iterator[tuple[Ask, Host]]:
    """A way to ask a new server with one slot."""
    one_slot = shlex.split(f"-c 16384 -np 1 {flags}")
    with hosting([*llama_server(program, gguf, threads), *one_slot]) as host:
        yield partial(ask, host.client), host


def ask(client: httpx.Client, messages: list[Json], step: Step) -> Reply:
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
    usage = reply["usage"]
    computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return Reply(call, computed, usage["completion_tokens"])
