"""The measurements. Each talks to the real server over loopback."""

import json
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.serve.running import running
from masking import Choice, Conversation, Local, ToolMask
from masking.endpoint.server import HttpServer
from masking.endpoint.service import Service
from masking.tools.catalog import NO_TOOLS

_CITIES = ("Oslo", "Rome", "Lima", "Cairo", "Hanoi", "Quito", "Dakar", "Perth")
_SMALL_STORE = 2**23  # So that it is full long before the requests end.


def warm(name: str, steps: int, rounds: int = 3) -> dict[str, Any]:
    """Each step of one conversation, as a request and by `Conversation.step`, in turns.

    Both arms are timed from the new messages to the turn, in the CPU time of the whole process,
    which holds the HTTP client too. The first step fills the cache and isn't counted.
    """
    tokenizer, model = _load(name)
    tools = [_tool("get_weather"), _tool("get_time")]
    mask, choice = ToolMask(tokenizer, tools), Choice.required(max_calls=1)
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    seconds: dict[str, list[float]] = {"request": [], "conversation": []}

    def by_request(messages: list[Any], salt: str, question: str) -> Any:
        messages.append({"role": "user", "content": question})
        reply = client.post(
            "chat/completions", json={"messages": messages, "cache_salt": salt, **fields}
        )
        messages.append(reply.raise_for_status().json()["choices"][0]["message"])
        [call] = messages[-1]["tool_calls"]
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Noted."})
        return call["function"]["name"], json.loads(call["function"]["arguments"])

    def by_conversation(conversation: Conversation, question: str) -> Any:
        conversation.add_user(question)
        [call] = conversation.step(choice).calls
        conversation.observe(call, "Noted.")
        return call.name, call.arguments

    with running(_server(tokenizer, Local(model))) as url, _client(url) as client:
        for run in range(rounds):
            arms: list[tuple[str, Callable[[str], Any]]] = [
                ("request", partial(by_request, [], f"run {run}")),
                ("conversation", partial(by_conversation, Conversation(model, mask))),
            ]
            for step in range(steps + 1):
                topic, city = ("weather", "time")[step % 2], _CITIES[step % len(_CITIES)]
                calls = []
                for arm, take_step in arms if (step + run) % 2 else reversed(arms):
                    start = time.process_time()
                    calls.append(take_step(f"What is the {topic} in {city}?"))
                    seconds[arm] += [time.process_time() - start] if step else []
                assert calls[0] == calls[1], calls
    ratios = [a / b for a, b in zip(seconds["request"], seconds["conversation"], strict=True)]
    return {
        "ratio_of_totals": round(sum(seconds["request"]) / sum(seconds["conversation"]), 3),
        "median_ratio": round(median(ratios), 3),
        "seconds": {arm: [round(one, 4) for one in own] for arm, own in seconds.items()},
    }


def memory(name: str, requests: int) -> dict[str, Any]:
    """Resident memory while each request brings new tools, schemas and words, and makes a call."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)  # type: ignore
    model = Local(LlamaForCausalLM(config).eval(), cache_bytes=_SMALL_STORE)
    megabytes, every = {}, max(requests // 10, 1)
    with running(_server(tokenizer, model)) as url, _client(url) as client:
        for n in range(1, requests + 1):
            body = {
                "messages": [{"role": "user", "content": f"Do task {n}."}],
                "tools": [_tool(f"{kind}_{n}", [f"a{n}", f"b{n}"]) for kind in ("get", "put")],
                "tool_choice": "required",
                "parallel_tool_calls": False,
            }
            [choice] = client.post("chat/completions", json=body).json()["choices"]
            assert choice["finish_reason"] == "tool_calls", choice
            if n % every == 0:
                megabytes[n] = round(psutil.Process().memory_info().rss / 1e6)
    return {"megabytes_after_requests": megabytes}


def framework(name: str, steps: int, python: str) -> dict[str, Any]:
    """The tokens of a run of `agent.py` with one list of tools, and with a new one each step."""
    tokenizer, model = _load(name)
    result = {}
    for lists in ("same", "new"):
        with running(_server(tokenizer, Local(model))) as url:
            command = [python, str(Path(__file__).with_name("agent.py")), url, str(steps), lists]
            requests = json.loads(subprocess.check_output(command))
        prompt, cached = ([one[key] for one in requests] for key in ("prompt", "cached"))
        result[f"{lists}_list"] = {
            "cached_share": round(sum(cached) / sum(prompt), 3),
            "prompt": prompt,
            "computed": [whole - part for whole, part in zip(prompt, cached, strict=True)],
        }
    return result


def _load(name: str) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return AutoTokenizer.from_pretrained(name), model


def _server(tokenizer: Any, model: Local) -> HttpServer:
    return HttpServer(Service(model, ToolMask(tokenizer, NO_TOOLS), "benchmark"), None)


def _client(url: str) -> httpx.Client:
    return httpx.Client(base_url=url, timeout=None, trust_env=False)


def _tool(name: str, cities: list[str] | None = None) -> dict[str, Any]:
    city = {"enum": cities} if cities else {"type": "string"}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}
