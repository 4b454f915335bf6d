"""Steps in the first calls of tools, with and without a prompt to read before them."""

import gc
import json
from collections import defaultdict
from collections.abc import Iterator
from random import Random
from statistics import fmean
from time import process_time, thread_time

import torch

from benchmarks.speed.contenders import CONTENDERS, Contender, Ours
from benchmarks.speed.measure import WORKING_SET, Bench
from benchmarks.speed.workload import Json

TOKENS_PER_SECOND = 5000  # How quickly the model is taken to read the list of tools.
_CATALOGS = {10: 12, 100: 4}  # How many of each size, for each case. No tool is used twice.
_ENGINES = ("tool-masking", "xgrammar", "llguidance")


def times() -> Iterator[Json]:
    """Mean seconds by size, measure and engine. The engines take turns on the same calls."""
    bench = Bench()
    spare, *unused = bench.workload.catalog(1 + 2 * sum(n * k for n, k in _CATALOGS.items()))
    contenders = {name: CONTENDERS[name](bench.tokenizer) for name in _ENGINES}
    for contender in contenders.values():
        contender.load([spare])
        bench.steps(contender, bench.rows([spare], 1, 0), 1)
    gc.freeze()
    yield {}
    for size, count in _CATALOGS.items():
        seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for seed in range(2 * count):
            tools, unused, reads = unused[:size], unused[size:], seed % 2
            called = Random(seed).sample(tools, min(size, WORKING_SET))
            rows = bench.rows(called, len(called) // 2, seed)
            for name, contender in contenders.items():
                began = process_time()
                contender.load(tools)
                loading = process_time() - began
                if reads:
                    seconds["before"][name].append(loading + _read(bench, contender, tools))
                steps = bench.steps(contender, rows, 1)
                seconds["after_prompt" if reads else "at_once"][name].append(fmean(steps))
        yield {str(size): {m: {e: fmean(s) for e, s in by.items()} for m, by in seconds.items()}}


def _read(bench: Bench, contender: Contender, tools: list[Json]) -> float:
    """Let the time of a prompt pass. Gives the seconds that the engine has worked in it.

    Ours starts its own thread. A peer has none, so we walk a row of calls to each tool through it.
    """
    reading = len(bench.encode(json.dumps(tools))) / TOKENS_PER_SECOND
    start, began = len(bench.prompt), (process_time(), thread_time())
    if not isinstance(contender, Ours):
        worked = 0.0
        for tool in tools:
            if worked < reading:
                worked += sum(bench.steps(contender, bench.rows([tool], 1, -1), 1))
        return worked
    processor, weights = contender.processor(start), torch.ones(512, 512)
    while thread_time() - began[1] < reading:
        weights @ weights
    processor(torch.tensor([bench.prompt]), torch.zeros(1, len(bench.tokenizer)))
    return (process_time() - began[0]) - (thread_time() - began[1])
