"""Eight clients that write prose at once, against the same requests one at a time.

Each is greedy, has a short request of its own and no tools, and is cut off at the same length. The
two ways take turns, after an uncounted start. Every request has its own salt, so none finds its
prompt cached.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import TypeAlias
from uuid import uuid4

from benchmarks.agent.hosts import hosting, masking_serve
from masking.cli.setup import load_backend
from masking.errors import MaskingError
from masking.mask import ToolMask
from masking.tools.catalog import NO_TOOLS

ALONE, TOGETHER = "one at a time", "at once"
_TOPICS = (
    *("lighthouses", "the invention of printing", "how bees live", "the planet Mars"),
    *("baking bread", "the first railways", "coral reefs", "learning a language"),
)
Write: TypeAlias = Callable[[list[dict[str, str]], int], int]
"""Takes messages and a limit, and gives how many tokens were written."""
Rates: TypeAlias = dict[str, list[float]]
"""For each way, the tokens a second in each repeat."""


def measure(
    write: Write, clock: Callable[[], float], clients: int, tokens: int, repeats: int
) -> Rates:
    batch = [
        [{"role": "user", "content": f"Write a long essay about {topic}."}]
        for topic in islice(cycle(_TOPICS), clients)
    ]
    rates: Rates = {ALONE: [], TOGETHER: []}
    with ThreadPoolExecutor(1) as alone, ThreadPoolExecutor(clients) as together:
        alone.submit(write, batch[0], 4).result()
        list(together.map(write, batch, [4] * clients))
        for _ in range(repeats):
            for way, pool in [(ALONE, alone), (TOGETHER, together)]:
                began = clock()
                written = sum(pool.map(write, batch, [tokens] * clients))
                rates[way].append(round(written / (clock() - began), 2))
    return rates


def table(models: Mapping[str, Rates], clients: int) -> str:
    lines = [
        f"| Tokens a second | One at a time | {clients} at once | Faster |",
        "|---|--:|--:|--:|",
    ]
    for model, rates in models.items():
        gain = median(b / a for a, b in zip(rates[ALONE], rates[TOGETHER], strict=True))
        alone, together = median(rates[ALONE]), median(rates[TOGETHER])
        lines.append(f"| {model} | {alone:,.1f} | {together:,.1f} | {gain:.2f}× |")
    return "\n".join(lines)


@contextmanager
def _served(model: str, args: argparse.Namespace) -> Iterator[tuple[Write, Callable[[], float]]]:
    def write(messages: list[dict[str, str]], limit: int) -> int:
        body = {"messages": messages, "max_tokens": limit, "temperature": 0}
        reply = host.client.post("/v1/chat/completions", json=body | {"cache_salt": uuid4().hex})
        return int(reply.raise_for_status().json()["usage"]["completion_tokens"])

    with hosting(masking_serve(model, args.device)) as host:
        yield write, host.cpu_time


@contextmanager
def _loaded(model: str, args: argparse.Namespace) -> Iterator[tuple[Write, Callable[[], float]]]:
    def write(messages: list[dict[str, str]], limit: int) -> int:
        turn = mask.generate(
            backend, messages, "none", max_new_tokens=limit, do_sample=False, cache_salt=uuid4().hex
        )
        return len(turn.ids)

    mask = ToolMask.from_pretrained(model, NO_TOOLS)
    backend = load_backend(argparse.Namespace(model=model, device=args.device, dtype=None))
    yield write, time.process_time


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if min(args.clients, args.tokens, args.repeats) < 1:
        parser.error("Clients, tokens and repeats must be 1 or more.")
    models = {}
    try:
        for model in args.models:
            with (_loaded if args.in_process else _served)(model, args) as (write, cpu_time):
                clock = cpu_time if args.clock == "cpu" else time.perf_counter
                rates = measure(write, clock, args.clients, args.tokens, args.repeats)
            models[Path(model).name] = rates
    except MaskingError as error:
        sys.exit(str(error))
    print(table(models, args.clients))
    if args.out:
        setup = {name: value for name, value in vars(args).items() if name not in ("models", "out")}
        args.out.write_text(json.dumps({"setup": setup, "models": models}) + "\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.agent.prose", description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", metavar="model", help="a GGUF file, or a transformers model")
    add("--device", help="such as cuda")
    add("--in-process", action="store_true", help="threads call mask.generate, with no HTTP")
    add("--clients", type=int, default=8)
    add("--tokens", type=int, default=96, help="of each reply")
    add("--repeats", type=int, default=2)
    add("--clock", default="wall", choices=["wall", "cpu"], help="cpu needs OMP_NUM_THREADS=1")
    add("--out", type=Path, help="a JSON file for the results")
    return parser


if __name__ == "__main__":
    main()
