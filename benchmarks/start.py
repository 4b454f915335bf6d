"""A later process's time to its first call, side by side with another checkout of the project.

The clock runs from the start of Python until the call is printed, or until the endpoint's answer
has come. Each process has another request, and finds the list of tools in its `cache_dir`: one
that has to compute the list isn't counted. The checkouts take turns, and the Hub isn't asked.
"""

import argparse
import compileall
import json
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from itertools import count, product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import psutil

HERE = Path(__file__).parents[1]
WAYS = ("python", "call", "serve")
_THINGS = ("order", "invoice", "ticket")
TOOLS = [
    {
        "name": f"{verb}_{thing}",
        "description": f"{verb.title()} the {thing} that has this number.",
        "parameters": {
            "type": "object",
            "properties": {"number": {"type": "integer"}, "note": {"type": "string"}},
            "required": ["number"],
        },
    }
    for thing, verb in product(_THINGS, ("show", "cancel"))
]
_PROGRAM = """
import dataclasses, json, sys
name, tools, folder, request = sys.argv[1:]
if name.endswith(".gguf"):
    from masking import Choice, LlamaCpp, ToolMask, load_tools
    model = LlamaCpp(name, cache_dir=folder)
else:
    from masking import Choice, Local, ToolMask, load_tools
    from transformers import AutoModelForCausalLM
    model = Local(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), cache_dir=folder)
mask = ToolMask.from_pretrained(name, load_tools(tools))
turn = mask.generate(model, [{"role": "user", "content": request}], Choice.required(max_calls=1))
print(json.dumps(dataclasses.asdict(turn)))
"""


def first_call(checkout: Path, way: str, model: str, folder: Path, request: str) -> Any:
    """A new process's seconds by each clock, its number of calls, and its cached tokens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    tools, cache = str(folder.parent / "tools.json"), str(folder)
    flags = ["--model", model, "--cache-dir", cache]
    one_call = ["--tools", tools, "--mode", "required", "--max-calls", "1", "--json"]
    arguments = {
        "python": ["-c", _PROGRAM, model, tools, cache, request],
        "call": ["-m", "masking", "call", request, *flags, *one_call],
        "serve": ["-m", "masking", "serve", *flags, "--port", str(port)],
    }[way]
    variables = os.environ | {"PYTHONPATH": str(checkout), "HF_HUB_OFFLINE": "1"}
    with (folder.parent / "log").open("w+") as log:
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=checkout,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=log,
        ) as process:
            try:
                answer = _asked(process, port, request) if way == "serve" else _printed(process)
                wall = time.perf_counter() - began
                if not answer:
                    sys.exit(f"{way} failed in {checkout}:\n{Path(log.name).read_text()[-2000:]}")
                cpu = sum(psutil.Process(process.pid).cpu_times()[:2])
            finally:
                process.kill()
    return {"wall": wall, "cpu": cpu}, *answer


def _printed(process: subprocess.Popen[bytes]) -> tuple[int, int] | None:
    if not (line := process.stdout and process.stdout.readline()):
        return None
    turn = json.loads(line)
    return len(turn["calls"]), turn["usage"]["cached_tokens"]


def _asked(process: subprocess.Popen[bytes], port: int, request: str) -> tuple[int, int] | None:
    body = {
        "model": "any",
        "messages": [{"role": "user", "content": request}],
        "tools": [{"type": "function", "function": tool} for tool in TOOLS],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
    }
    with httpx.Client(timeout=600, trust_env=False) as client:
        while process.poll() is None:
            with suppress(httpx.TransportError):  # It isn't listening yet.
                reply = client.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body)
                answer = reply.raise_for_status().json()
                cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
                return len(answer["choices"][0]["message"].get("tool_calls", ())), cached
            time.sleep(0.05)
    return None


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    add = parser.add_argument
    add("other", type=Path, help="the checkout to compare with")
    add("models", nargs="+", help="GGUF files, or names of transformers models that are on disk")
    add("--ways", nargs="+", default=WAYS, choices=WAYS)
    add("--repeats", type=int, default=1)
    add("--clock", default="wall", choices=["wall", "cpu"])
    args = parser.parse_args()
    if not (args.other / "masking").is_dir():
        parser.error(f"{args.other} has no folder 'masking'. Give a checkout of this project.")
    checkouts, numbers = {"other": args.other.resolve(), "this": HERE}, count(101)
    for checkout in checkouts.values():
        compileall.compile_dir(checkout / "masking", quiet=1)  # As pip does.
    print("| Model | Way | Other, s | This, s | This ÷ other |\n|---|---|--:|--:|--:|")
    with TemporaryDirectory() as temporary:
        Path(temporary, "tools.json").write_text(json.dumps(TOOLS))
        for model, way in product(args.models, args.ways):
            name = os.path.abspath(model) if os.path.exists(model) else model
            seconds = defaultdict(list)
            for _, (side, checkout) in product(range(args.repeats), checkouts.items()):
                for _ in range(2):  # The first may have to fill the cache.
                    request, folder = f"Show order {next(numbers)}.", Path(temporary, side)
                    clocks, calls, cached = first_call(checkout, way, name, folder, request)
                    if cached:
                        break
                if calls != 1 or not cached:
                    sys.exit(f"{way} in {checkout} made {calls} calls from {cached} cached tokens.")
                seconds[side].append(clocks[args.clock])
            other, this = (median(seconds[side]) for side in checkouts)
            row = f"{Path(model).name} | {way} | {other:.1f} | {this:.1f} | {this / other:.2f}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
