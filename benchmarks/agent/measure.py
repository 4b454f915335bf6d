"""Runs of one task by several arms, which take turns step by step."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias, TypedDict

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.agent.arms import Reply, Xgrammar, chat, ours
from benchmarks.agent.server import serving
from benchmarks.agent.workload import Step, Task
from masking import LlamaCpp, Local
from masking.backends.models import load_tokenizer

BACKENDS = ("llama.cpp", "transformers")
SERVER, XGRAMMAR = "llama-server", "transformers + xgrammar"
ARMS = (
    *("llama.cpp + focus", "llama.cpp + mask", SERVER),
    *("transformers + focus", "transformers + mask", XGRAMMAR),
)
# Run first and not counted, so that no arm pays for setting up its vocabulary or its kernels.
_SAY = {"name": "say", "description": "Say it.", "parameters": {"type": "object", "properties": {}}}
WARM_UP = Task([_SAY], [Step("Say hi", [_SAY], {}, "ok")])

Runs: TypeAlias = Callable[[Task], Iterator[Reply]]
Clock: TypeAlias = Callable[[], float]


class Run(TypedDict):
    """Each list has an entry for each step. `flags` are llama-server's."""

    seconds: list[float]
    right: list[int]
    computed: list[int]
    written: list[int]
    flags: str


@dataclass
class Bench:
    """The models, each loaded when it is first needed.

    Attributes:
        cpu_time: count the CPU time of this process and the server's, in place of wall time.
    """

    model: str
    gguf: Path
    server: str
    cpu_time: bool

    @property
    def clock(self) -> Clock:
        return time.process_time if self.cpu_time else time.perf_counter

    def unloaded(self) -> "Bench":
        """A copy to send to another process."""
        return replace(self)

    def load(self, backend: str, cache_dir: str | None = None) -> tuple[Any, Any]:
        """A model with an empty store, and its tokenizer."""
        if backend == "llama.cpp":
            return LlamaCpp(self.gguf, cache_dir=cache_dir), self._gguf_tokenizer
        model, tokenizer = self.transformers
        return Local(model, cache_dir=cache_dir), tokenizer

    def measure(self, arms: Sequence[tuple[str, str]], task: Task) -> list[Run]:
        """A run from cold caches for each arm and its flags.

        A shared machine's speed drifts from minute to minute. Taking turns slows all arms alike.
        """
        with ExitStack() as stack:
            going = []
            for arm, flags in arms:
                runs, clock = stack.enter_context(self._started(arm, flags))
                list(runs(WARM_UP))
                run = Run(seconds=[], right=[], computed=[], written=[], flags=flags)
                going.append((run, runs(task), clock))
            for number, step in enumerate(task.steps):
                first = number % len(going)
                for run, replies, clock in going[first:] + going[:first]:
                    began = clock()
                    reply = next(replies)
                    run["seconds"].append(round(clock() - began, 3))
                    run["right"].append(int(step.is_right(reply.call)))
                    run["computed"].append(reply.computed)
                    run["written"].append(reply.written)
        return [run for run, _, _ in going]

    @contextmanager
    def _started(self, arm: str, flags: str) -> Iterator[tuple[Runs, Clock]]:
        clock = self.clock
        if arm == SERVER:
            with serving(self.server, self.gguf, torch.get_num_threads(), flags) as (ask, host):
                yield partial(chat, ask), host.cpu_time if self.cpu_time else clock
        elif arm == XGRAMMAR:
            yield Xgrammar(*self.transformers).run, clock
        else:
            backend, way = arm.split(" + ")
            yield partial(ours, *self.load(backend), focus=way == "focus"), clock

    @cached_property
    def transformers(self) -> tuple[Any, Any]:
        model = AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)
        return model, AutoTokenizer.from_pretrained(self.model)

    @cached_property
    def _gguf_tokenizer(self) -> Any:
        return load_tokenizer(self.gguf)
