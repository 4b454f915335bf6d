"""The engine of a model in this process: all running sequences share each forward pass."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Mapping
from threading import Condition, get_ident
from typing import Any
from weakref import WeakSet

import torch

from masking.engine.core import Backend, Engine, MaskParts, Output, Request
from masking.engine.disk import Disk
from masking.engine.draft.cost import PassCost
from masking.engine.prefix_cache import PrefixCache
from masking.engine.runner import LONGEST_CHUNK, Runner
from masking.engine.scheduler import Job, Scheduler
from masking.errors import Fixed, MaskingError
from masking.turn import Turn

_MAX_RUNNING = 256


class LocalEngine(Engine):
    """One caller's requests. They share each pass with those of the back end's other engines.

    Args:
        chunk: the most tokens of prompts that a step reads.
    """

    def __init__(self, peers: _Peers, max_running: int, chunk: int) -> None:
        super().__init__(max_running)
        self.outputs: deque[Output] = deque()
        self._peers, self._chunk = peers, chunk

    def add(self, request: Request) -> None:
        self.requests.setdefault(request, Job(request, self.outputs, self._chunk))

    def step(self) -> list[Output]:
        self._peers.step(self)
        outputs = [self.outputs.popleft() for _ in range(len(self.outputs))]
        outputs = [output for output in outputs if output[0] in self.requests]
        for request, event in outputs:
            if isinstance(event, Turn | Exception):
                self.abort(request)
        return outputs

    def line(self) -> tuple[list[Job], int]:
        return [job for job in list(self.requests.values()) if not job.ended], self.max_running


class _Peers:
    """The engines of one back end. Whichever thread is free takes the next step for them all.

    Attributes:
        stepping: the thread that is taking one now.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.stepping: int | None = None
        self._engines: WeakSet[LocalEngine] = WeakSet()
        self._turn = Condition()

    def step(self, engine: LocalEngine) -> None:
        """Take a step, unless another thread's step gives `engine` something to read first."""
        if self.stepping == get_ident():  # A call from a logits processor can't wait for its step.
            return self._run([engine.line()])
        try:
            with self._turn:
                self._engines.add(engine)
                self._turn.wait_for(lambda: engine.outputs or self.stepping is None)
                if engine.outputs:
                    return
                self.stepping, lines = get_ident(), [one.line() for one in self._engines]
            self._run(lines)
        finally:
            if self.stepping == get_ident():
                with self._turn:
                    self.stepping = None
                    self._turn.notify_all()

    def _run(self, lines: list[tuple[list[Job], int]]) -> None:
        # What one thread made in inference mode, the next could not change in place.
        with torch.inference_mode(False), torch.no_grad():
            self._scheduler.step(lines)


class LocalBackend(Backend, Fixed):
    """A runner, with the prefix cache that all its engines share.

    Args:
        identity: gives text that differs wherever the same ids could give another cache.
    """

    runner: Runner
    prefixes: PrefixCache
    keeps_prefixes: bool

    def __init__(
        self,
        runner: Runner,
        identity: Callable[[], str],
        cache_bytes: int | None,
        cache_dir: str | os.PathLike[str] | None,
        cache_dir_bytes: int,
    ) -> None:
        if cache_bytes is None:  # The rest is for running sequences, and for other programs.
            budget = runner.spare_bytes() // 4
        else:
            budget = read_size("cache_bytes", cache_bytes)
        on_disk = read_size("cache_dir_bytes", cache_dir_bytes)
        disk = None if cache_dir is None else Disk(cache_dir, on_disk, identity())
        self._identity = identity
        self.runner, self.keeps_prefixes = runner, bool(budget or disk)
        self.prefixes = PrefixCache(runner, budget, disk)
        self._peers = _Peers(Scheduler(runner, self.prefixes, PassCost()))
        self._cache_keywords: dict[str, Any] = {
            "cache_bytes": cache_bytes,
            "cache_dir": disk and disk.folder,
            "cache_dir_bytes": on_disk,
        }

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {"top_k": 50}  # As in transformers.

    def identity(self) -> str:
        try:
            return self._identity()
        except MaskingError:  # Its weights are offloaded or packed.
            return self.name

    def accept(self, mask: MaskParts) -> None:
        if self.runner.width < mask.compiled.width:
            raise MaskingError(
                f"The model has {self.runner.width} tokens, but the mask's tokenizer has "
                f"{mask.compiled.width}. Give the mask the model's own tokenizer."
            )

    def engine(self, *, max_running: int | None = None, short_steps: bool = False) -> LocalEngine:
        chunk = self.runner.short_chunk if short_steps else LONGEST_CHUNK
        return LocalEngine(self._peers, max_running or _MAX_RUNNING, chunk)

    def can_splice(self) -> bool:
        return self.runner.splices


def read_size(name: str, value: object) -> int:
    if not isinstance(value, int | float) or not 0 <= value < 2**63:
        raise MaskingError(f"{name} must be a number, 0 or more, not {value!r:.60}.")
    return int(value)
