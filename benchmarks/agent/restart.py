"""The first step of two processes in a row, which share a `cache_dir`."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import TypedDict

from benchmarks.agent.arms import ours
from benchmarks.agent.measure import Bench
from benchmarks.agent.workload import Task

TOOLS = 72


class Start(TypedDict):
    step: float
    """From the loaded model and tokenizer to the call, making the mask included."""
    process: float
    """Wall time with the start of Python, imports and loading."""
    computed: int
    right: int


def restart(bench: Bench, backend: str, task: Task, later: int) -> list[Start]:
    """The first process, and then some later ones. Each has another request."""
    starts = []
    with TemporaryDirectory() as folder:
        for step in task.steps[: 1 + later]:
            began = time.perf_counter()
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                one = Task(task.catalog, [step])
                start = pool.submit(_first_step, bench.unloaded(), backend, one, folder).result()
                start["process"] = round(time.perf_counter() - began, 3)
            starts.append(start)
    return starts


def _first_step(bench: Bench, backend: str, task: Task, folder: str) -> Start:
    model, tokenizer = bench.load(backend, cache_dir=folder)
    began = bench.clock()
    (reply,) = ours(model, tokenizer, task, focus=False)
    seconds, right = round(bench.clock() - began, 3), task.steps[0].is_right(reply.call)
    return Start(step=seconds, process=0, computed=reply.computed, right=int(right))
