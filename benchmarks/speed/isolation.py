"""Running a measurement in its own process, which has its own memory and can be timed out."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any


class Refused(Exception):
    """An engine can't take the workload. That is a result, and the run goes on."""


def isolated(
    timeout: float, job: Callable[..., Iterator[dict[str, Any]]], *args: Any, malloc: bool = False
) -> dict[str, Any]:
    """What `job` yields in a new process, until one result takes longer than `timeout`."""
    context: Any = multiprocessing.get_context("spawn" if malloc else "forkserver")
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(theirs, job, *args), daemon=True)
    os.environ["PYTHONMALLOC"] = "malloc" if malloc else "default"
    process.start()
    theirs.close()
    try:
        results: dict[str, Any] = ours.recv()  # Its set-up is over, and the clock starts.
        while ours.poll(timeout):
            if (result := ours.recv()) is None:
                return results
            results |= result
        return results | {"stopped": "timed out"}
    finally:
        process.kill()
        process.join()


def _work(pipe: Connection, job: Callable[..., Iterator[dict[str, Any]]], *args: Any) -> None:
    try:
        for result in job(*args):
            pipe.send(result)
    except Refused as refusal:
        pipe.send({"stopped": "refused", "why": str(refusal)})
    pipe.send(None)
