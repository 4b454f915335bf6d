"""Whether our cost grows with the prompt, with a string, or with the number of turns."""

from collections.abc import Iterator
from random import Random
from statistics import fmean, median
from time import process_time

import numpy as np
import torch

from benchmarks.speed.contenders import Ours
from benchmarks.speed.measure import WORKING_SET, Bench, peak_memory, reset_peak_memory
from benchmarks.speed.workload import Json

_STRINGS: Json = {"free": {"type": "string"}, "bounded": {"type": "string", "maxLength": 100_000}}


def times() -> Iterator[Json]:
    bench = Bench()
    yield {}
    yield {"floor": _floor(len(bench.tokenizer))}
    yield {"prompt": _by_prompt(bench)}
    yield {"string": {kind: _by_string(bench, schema) for kind, schema in _STRINGS.items()}}


def memory() -> Iterator[Json]:
    bench = Bench()
    yield {}
    yield {"turns": _by_turns(bench)}


def _floor(width: int) -> Json:
    """The median seconds to write a new tensor of scores and do nothing else."""
    floors = {}
    for batch in (1, 32):
        seconds = []
        for _ in range(200):
            began = process_time()
            np.empty((batch, width), np.float32).fill(-np.inf)
            seconds.append(process_time() - began)
        floors[str(batch)] = median(seconds)
    return floors


def _by_prompt(bench: Bench) -> Json:
    """The mean step over the same turns, in turns with each prompt so that noise hits both."""
    ours, tools = Ours(bench.tokenizer), bench.workload.catalog(WORKING_SET)
    ours.load(tools)
    rows = bench.rows(tools, 64, 0)
    bench.steps(ours, rows, 1)
    seconds: dict[int, list[float]] = {100: [], 32_000: []}
    for turn in rows[:, len(bench.prompt) :].tolist():
        for length, steps in seconds.items():
            prompt = bench.prompt_of(length)
            steps += bench.run(ours.processor(0), torch.tensor([prompt + turn]), len(prompt))
    return {str(length): fmean(steps) for length, steps in seconds.items()}


def _by_string(bench: Bench, schema: Json) -> Json:
    """The median of 100 steps that far into a string of prose."""
    ours = Ours(bench.tokenizer)
    ours.load([{"name": "write", "parameters": {"properties": {"text": schema}}}])
    words = Random(0).choices(["the", "mask", "keeps", "a", "cache", "warm,", "here.\\n"], k=4200)
    start = bench.prompt + bench.encode('<tool_call>\n{"name": "write", "arguments": {"text": "')
    ids = torch.tensor([start + bench.encode(" ".join(words))[:4100]])
    steps = list(bench.run(ours.processor(0), ids, len(start)))
    return {str(depth): median(steps[depth : depth + 100]) for depth in (100, 4000)}


def _by_turns(bench: Bench) -> Json:
    """Peak memory added after so many turns, each with a new choice and new values."""
    ours, tools, rng = Ours(bench.tokenizer), bench.workload.catalog(800), Random(0)
    ours.load(tools)
    bench.steps(ours, bench.rows(tools[:1], 1, 0), 1)  # The vocabulary's set-up.
    before, added = reset_peak_memory(), {}
    for turn in range(1, 10_001):
        tool = rng.choice(tools[:WORKING_SET])
        ours.allow([tool, *rng.sample(tools, 100)])
        ids = torch.tensor([bench.prompt + bench.encode(next(bench.workload.calls([tool], rng)))])
        list(bench.run(ours.processor(0), ids, ids.shape[1] - 1))
        if turn % 2000 == 0:
            added[str(turn)] = peak_memory() - before
    return added
