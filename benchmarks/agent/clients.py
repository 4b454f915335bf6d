"""Eight coding agents at once over HTTP: `masking serve` against llama-server with eight slots.

Each agent has a `coding` task of its own, and all have the same system prompt. In a round they all
send their next request at once, and the round ends with the last reply. The servers start cold and
take turns round by round. The first round reads the system prompt, so it is also given apart.

llama-server's slots each have their own cells. It isn't tuned here: give `--flags` those that the
agent run found for `coding`.
"""

import argparse
import json
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.agent.arms import Ask, chat
from benchmarks.agent.hosts import hosting, masking_serve
from benchmarks.agent.measure import SERVER, WARM_UP, Clock, Run
from benchmarks.agent.server import ask, llama_server
from benchmarks.agent.workload import Task, draw
from benchmarks.hallucination.bfcl import fetch, read_entries
from masking.errors import MaskingError

OURS = "masking serve"
_TOOLS = 30
_SLOT = 8192  # Each of llama-server's slots has cells of its own, so it attends to no other's.


def measure(arms: Mapping[str, tuple[Ask, Clock]], tasks: Sequence[Task]) -> dict[str, Run]:
    """A run for each arm, with an entry for each round. Calls and tokens are summed over agents."""
    going, runs = [], {}
    for arm, (asks, clock) in arms.items():
        list(chat(asks, WARM_UP))
        runs[arm] = Run(seconds=[], right=[], computed=[], written=[], flags="")
        going.append((runs[arm], [chat(asks, task) for task in tasks], clock))
    with ThreadPoolExecutor(len(tasks)) as pool:
        for number, steps in enumerate(zip(*(task.steps for task in tasks), strict=True)):
            first = number % len(going)
            for run, agents, clock in going[first:] + going[:first]:
                began = clock()
                replies = list(pool.map(next, agents))
                run["seconds"].append(round(clock() - began, 3))
                calls = zip(steps, (reply.call for reply in replies), strict=True)
                run["right"].append(sum(step.is_right(call) for step, call in calls))
                run["computed"].append(sum(reply.computed for reply in replies))
                run["written"].append(sum(reply.written for reply in replies))
    return runs


def table(runs: Mapping[str, Run], clients: int) -> str:
    lines = [
        f"| {clients} clients | First round | Later rounds | Seconds | Faster than {SERVER} "
        "| In later rounds | Right calls | Tokens read |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    theirs = runs[SERVER]["seconds"] if SERVER in runs else []
    for arm, run in runs.items():
        own = run["seconds"]
        gains = [f"{sum(theirs[n:]) / sum(own[n:]):.2f}×" if theirs[n:] else "" for n in (0, 1)]
        lines.append(
            f"| {arm} | {own[0]:.1f} | {sum(own[1:]):.1f} | {sum(own):.1f} | {' | '.join(gains)} "
            f"| {sum(run['right'])} of {clients * len(own)} | {sum(run['computed']):,} |"
        )
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.clients < 1 or not 1 <= args.rounds <= _TOOLS:
        parser.error(f"--clients is 1 or more, and --rounds is from 1 to {_TOOLS}.")
    threads, commands = torch.get_num_threads(), {OURS: masking_serve(args.model, args.device)}
    slots = f"-np {args.clients} -c {args.clients * _SLOT} --no-kv-unified {args.flags}".strip()
    if args.llama_server:
        commands[SERVER] = [*llama_server(args.llama_server, args.model, threads)]
        commands[SERVER] += shlex.split(slots)
    try:
        entries = read_entries(fetch())
        whole = (draw(entries, "coding", _TOOLS, seed) for seed in range(args.clients))
        tasks = [replace(task, steps=task.steps[: args.rounds]) for task in whole]
        with ExitStack() as stack:
            arms = {}
            for arm, command in commands.items():
                host = stack.enter_context(hosting(command))
                clock = host.cpu_time if args.clock == "cpu" else time.perf_counter
                arms[arm] = partial(ask, host.client), clock
            runs = measure(arms, tasks)
    except (MaskingError, OSError) as error:
        sys.exit(str(error))
    if SERVER in runs:
        runs[SERVER]["flags"] = slots
    print(table(runs, args.clients))
    if args.out:
        setup = {"model": Path(args.model).name, "device": args.device, "clients": args.clients}
        setup |= {"clock": args.clock, "threads": threads}
        args.out.write_text(json.dumps({"setup": setup, "runs": runs}) + "\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.agent.clients", description=__doc__)
    add = parser.add_argument
    add("model", help="a GGUF file, or without --llama-server any model of masking serve")
    add("--llama-server", metavar="PROGRAM", help="without it, only masking serve is measured")
    add("--flags", default="", help="more for llama-server, as --flags='--flash-attn off'")
    add("--device", help="for masking serve")
    add("--clients", type=int, default=8)
    add("--rounds", type=int, default=3)
    add("--clock", default="wall", choices=["wall", "cpu"], help="cpu needs OMP_NUM_THREADS=1")
    add("--out", type=Path, help="a JSON file for the results")
    return parser


if __name__ == "__main__":
    main()
