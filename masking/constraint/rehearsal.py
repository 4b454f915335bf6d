"""Compiling the allowed tools while the model reads its prompt, so that a first call is no slower.

A thread walks made-up calls through the constraint. That fills the same caches as a real call, so
it changes no mask, and can be stopped after any token.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from threading import Event, Lock, Thread, main_thread
from time import perf_counter
from typing import Any, ClassVar

from masking.choice import Choice
from masking.constraint.automaton import Constraint
from masking.constraint.engines.guidance import GuidanceEngine
from masking.constraint.state import OVER
from masking.errors import MaskingError
from masking.formats.writer import Call, write_calls
from masking.schema.budget import Budget
from masking.schema.shapes import Array, Choices, Node, Number, Object

_MOST_ALLOWED = 128  # Among more tools, none is likely.
_MOST_IN_ALL = 256  # For each catalog, so that tools in real use aren't pushed out of its cache.
_STEPS = 50_000  # Of a `Budget`. A costlier schema waits for its call.
_MOST_KEYS, _DEEPEST, _LONGEST = 12, 2, 256
# In seconds. A model that runs in Python needs the GIL between its operations.
_DELAY, _WORK, _REST = 5e-3, 3e-4, 1e-4


class _TooCostly(Exception):
    """A schema is over its budget."""


class Rehearsal:
    """Starts at once, and ends by itself or at `stop`. In a process, only one runs at a time."""

    _turn: ClassVar[Lock] = Lock()
    latest: ClassVar[Rehearsal | None] = None

    def __init__(self, constraints: Iterable[Constraint]) -> None:
        self._stopped, self._thread = Event(), None
        work = [_rehearse(c, tools) for c in dict.fromkeys(constraints) if (tools := _likely(c))]
        if work and self._turn.acquire(blocking=False):
            thread = Thread(target=self._run, args=[chain(*work)], name="masking-rehearsal")
            try:
                thread.start()
            except RuntimeError:  # Python is exiting, or the system has no more threads.
                self._turn.release()
            else:
                self._thread, Rehearsal.latest = thread, self

    def stop(self) -> None:
        """Wait for the token in hand, after which the thread is gone."""
        if thread := self._thread:
            self._stopped.set()
            thread.join()
            self._thread = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.stop()

    @classmethod
    def stop_any(cls) -> None:
        if cls.latest:
            cls.latest.stop()

    def _run(self, work: Iterator[None]) -> None:
        try:
            rest = _DELAY
            while not self._stopped.wait(rest) and main_thread().is_alive():
                rest, until = _REST, perf_counter() + _WORK
                if not any(perf_counter() > until for _ in work):
                    return
        finally:
            self._turn.release()


if hasattr(os, "register_at_fork"):  # A child would wait for ever for a lock that the thread holds.
    os.register_at_fork(before=Rehearsal.stop_any)


def _likely(constraint: Constraint) -> list[int]:
    """The tools to rehearse. Of very many, one still has the engine index the vocabulary."""
    compiled, narrow = constraint.compiled, constraint.choice.narrow
    tools, done = compiled.catalog.tools, compiled.rehearsed
    if not isinstance(compiled.engine, GuidanceEngine) or len(done) >= _MOST_IN_ALL:
        return []  # outlines takes seconds for a tool, and can't be stopped.
    allowed = constraint.flags.nonzero()[0]
    if len(allowed) > _MOST_ALLOWED:
        allowed = allowed[: not done]
    new = (n for n in allowed.tolist() if n not in done or tools[n].name in narrow)
    return [n for n in new if not tools[n].grammar]


def _rehearse(constraint: Constraint, tools: list[int]) -> Iterator[None]:
    """Yields between steps. Compiling saves the most, so all tools get that first."""
    compiled, choice, roots = constraint.compiled, constraint.choice, {}
    if choice.think:
        constraint = Constraint(compiled, Choice.required(think=False, narrow=choice.narrow))
    for tool in tools:
        # A fault in a schema is raised again at its tool's call, if that comes.
        with suppress(MaskingError, _TooCostly), Budget(_STEPS, _TooCostly):
            roots[tool] = constraint.arguments(tool).root
        if tool not in roots:
            compiled.rehearsed.add(tool)
        yield
    for tool, root in roots.items():
        least, most = (_sample(root, every_key, _DEEPEST) for every_key in (False, True))
        for arguments in [least] if least == most else [least, most]:
            if isinstance(arguments, dict):
                yield from _walk(constraint, Call(compiled.catalog.names[tool], arguments))
        compiled.rehearsed.add(tool)


def _walk(constraint: Constraint, call: Call) -> Iterator[None]:
    """As far as the call is valid."""
    vocabulary, state = constraint.compiled.vocabulary, constraint.start
    text = vocabulary.as_tokenized(write_calls(constraint.compiled.format, [call]))
    with suppress(MaskingError):
        ids = vocabulary.encode(text.encode(errors="replace"))
        for token in (*constraint.think_prefill, *ids[:_LONGEST]):
            constraint.allowed(state)
            if (state := constraint.step(state, token)) is OVER:
                return
            yield


def _sample(node: Node, every_key: bool, depth: int) -> Any:
    """A value that is likely to be valid, with all keys or only the required ones."""
    match node.shapes[0] if node.shapes and not node.free else None:
        case Choices(values=[first, *_]):
            return first
        case Number() as shape:
            usual = (10,) if shape.integer else (2.5, 10)
            return next(filter(shape.admits, (*usual, 1, shape.low[0], shape.high[0])), 0)
        case Array() as shape:
            items = range(int(min(shape.high, 2)) if depth else 0)
            return [_sample(shape.item(i), every_key, depth - 1) for i in items]
        case Object() as shape:
            keys = [key for key in shape.writable if every_key or key in shape.required]
            kept = keys[:_MOST_KEYS] if depth else []
            return {key: _sample(shape.properties[key], every_key, depth - 1) for key in kept}
    return "some text"
