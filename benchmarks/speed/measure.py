"""The measurements of one engine on one catalog, in a process of their own."""

import ctypes
import gc
import re
import threading
from collections.abc import Iterator
from math import inf
from pathlib import Path
from random import Random
from statistics import fmean, median
from time import process_time

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.speed.appliers import APPLIERS, REMEMBERED
from benchmarks.speed.contenders import CONTENDERS, Contender, Peer, Processor
from benchmarks.speed.workload import Json, Workload

MODEL = "ibm-granite/granite-4.0-350m"
WORKING_SET = 32  # An agent calls few of its tools. Steps are measured on this many.
TURN = 64  # Tokens of back-to-back calls in each row.
ROWS = 128  # Rows to warm up on, and then as many new ones to measure.
_HEADER = "<|start_of_role|>assistant<|end_of_role|>"


class Bench:
    """A tokenizer, random scores, and a clock around a processor."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.workload = Workload()
        self.prompt = self.prompt_of(100)
        self._source = torch.randn(32, len(self.tokenizer))
        self._scores = self._source.clone()

    def prompt_of(self, length: int) -> list[int]:
        return [*[self.encode(" word")[0]] * length, *self.encode(_HEADER)]

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def rows(self, tools: list[Json], count: int, seed: int) -> torch.Tensor:
        calls, rows = self.workload.calls(tools, Random(seed)), []
        for _ in range(count):
            text = next(calls)
            while len(turn := self.encode(text)) < TURN:
                text += "\n" + next(calls)
            rows.append(self.prompt + turn[:TURN])
        return torch.tensor(rows)

    def run(self, processor: Processor, rows: torch.Tensor, start: int) -> Iterator[float]:
        """The seconds of each step, from the column `start` on."""
        scores = self._scores[: len(rows)]
        for length in range(start, rows.shape[1]):
            ids = rows[:, :length].clone()
            scores.copy_(self._source[: len(rows)])
            began = process_time()
            masked = processor(ids, scores)
            yield process_time() - began
            if not masked.gather(1, rows[:, length : length + 1]).isfinite().all():
                raise RuntimeError(f"A valid call was masked, at column {length}.")
            del masked

    def steps(self, contender: Contender, rows: torch.Tensor, batch: int) -> list[float]:
        start = len(self.prompt)
        return [
            t for b in rows.split(batch) for t in self.run(contender.processor(start), b, start)
        ]

    def until_mask(self, contender: Contender, tools: list[Json], *, load: bool) -> float:
        """Seconds from a list of tools to the first mask that depends on it: the name's."""
        ids = torch.tensor([self.prompt + self.encode('<tool_call>\n{"name": "')])
        scores = self._source[:1].clone()
        began = process_time()
        (contender.load if load else contender.allow)(tools)
        contender.processor(len(self.prompt))(ids, scores)
        return process_time() - began


def set_up(engine: str, size: int) -> tuple[Bench, Contender, list[Json]]:
    bench = Bench()
    *tools, spare = bench.workload.catalog(size + 1)
    contender = CONTENDERS[engine](bench.tokenizer)
    # Whatever an engine sets up on first use, for any catalog, belongs to the vocabulary.
    bench.until_mask(contender, [spare], load=True)
    bench.steps(contender, bench.rows([spare], 1, 0), 1)
    gc.freeze()  # Or the collector's walks over torch's own objects would land on some step.
    return bench, contender, tools


def times(engine: str, size: int) -> Iterator[Json]:
    """Results as they come, so that a time-out loses only those after it."""
    bench, contender, tools = set_up(engine, size)
    working = tools[:WORKING_SET]
    warm_up, fresh, fresh_too = (bench.rows(working, ROWS, seed) for seed in range(3))
    yield {}
    yield {"first_mask": bench.until_mask(contender, tools, load=True)}
    cold = bench.steps(contender, warm_up, 1)
    yield {"cold_step": fmean(cold[: len(working) * TURN // 2])}
    if isinstance(contender, Peer):
        contender.applier = REMEMBERED  # The one with a cache to warm.
    bench.steps(contender, warm_up, 32)
    for batch, rows in ((1, fresh), (32, fresh_too)):
        applier = pick_applier(bench, contender, warm_up, batch, list(APPLIERS))
        steps = summary(bench.steps(contender, rows, batch))
        yield {f"step_{batch}": {**steps, "applier": applier}}
    rng, switches = Random(0), list[float]()
    while len(switches) < 25 and sum(switches) < 3:
        half = [tools[n] for n in sorted(rng.sample(range(size), size // 2))]
        switches.append(bench.until_mask(contender, half, load=False))
    yield {"switch": median(switches)}


def first_mask(engine: str, size: int) -> Iterator[Json]:
    bench, contender, tools = set_up(engine, size)
    yield {}
    yield {"first_mask": bench.until_mask(contender, tools, load=True)}


def memory(engine: str, size: int) -> Iterator[Json]:
    """Peak memory added by loading the catalog, by compiling ahead, and by the warm-up's steps."""
    bench, contender, tools = set_up(engine, size)
    rows = bench.rows(tools[:WORKING_SET], ROWS, 0)
    before = reset_peak_memory()
    yield {}
    bench.until_mask(contender, tools, load=True)
    contender.processor(len(bench.prompt))
    for thread in threading.enumerate():  # As after a long prompt.
        if thread.name == "masking-rehearsal":
            thread.join()
    bench.steps(contender, rows, 1)
    yield {"memory": peak_memory() - before}


def pick_applier(
    bench: Bench, contender: Contender, rows: torch.Tensor, batch: int, among: list[str]
) -> str | None:
    """Give a peer the applier that is quickest for it."""
    if not isinstance(contender, Peer):
        return None
    seconds, rows = dict.fromkeys(among, inf), rows[: max(batch, 8)]
    for name in among * 3:  # The best of three, so that a busy moment doesn't decide.
        contender.applier = name
        seconds[name] = min(seconds[name], sum(bench.steps(contender, rows, batch)))
    contender.applier = min(seconds, key=seconds.__getitem__)
    return contender.applier


def summary(seconds: list[float]) -> Json:
    p99 = float(np.percentile(seconds, 99))
    return {"mean": fmean(seconds), "median": median(seconds), "p99": p99}


def reset_peak_memory() -> int:
    """Start Linux's count of peak resident memory again, from the bytes in use now.

    Freed memory goes back to the system first, or an engine could grow into it unseen. For that
    to cover Python's objects too, the process has to run with PYTHONMALLOC=malloc.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def peak_memory() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
