"""The loop over Python callables, in its blocking and its async form."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

from masking.agent.context import Context
from masking.agent.stats import Compaction
from masking.errors import MaskingError
from masking.tools.toolbox import Toolbox, Tools
from masking.turn import Event, ToolCall, Turn


@dataclass(frozen=True)
class Observation:
    """A call has been run. `result` is what it returned, or the exception that it raised."""

    call: ToolCall
    result: object


@dataclass(frozen=True)
class Outcome:
    """How a run ended."""

    reason: Literal["reply", "final", "max_steps"]
    turn: Turn | None
    """The last turn, unless the run took no step."""
    steps: int

    @property
    def text(self) -> str:
        """The last turn's text."""
        return self.turn.text if self.turn else ""


RunEvent: TypeAlias = Event | Observation | Compaction
Callback: TypeAlias = Callable[[RunEvent], object] | None


class Run:
    """One call of `Conversation.run` or `arun`.

    Args:
        step: has the model take a turn in `context`, after a compaction if one is due.
    """

    def __init__(
        self,
        context: Context,
        step: Callable[[], Iterable[Event | Compaction]],
        tools: Tools,
        max_steps: int,
        on_event: Callback,
    ) -> None:
        workspace = context.observations.workspace
        file_tools = workspace.tools if workspace else ()
        self._toolbox = Toolbox(tools, context.mask.catalog.tools, file_tools)
        if type(max_steps) is not int or max_steps < 0:
            raise MaskingError(f"max_steps must be a whole number, 0 or more, not {max_steps!r}.")
        if on_event is not None and not callable(on_event):
            raise MaskingError(f"on_event must be a function of one event, not {on_event!r:.60}.")
        self._context, self._step, self._max_steps = context, step, max_steps
        self._on_event = on_event or (lambda event: None)

    def blocking(self) -> Outcome:
        def emit(event: RunEvent) -> None:
            _refuse_awaitable(self._on_event(event), "on_event")

        with closing(self._drive()) as items:
            while not isinstance(item := next(items), Outcome):
                if not isinstance(item, list):
                    emit(item)
                    continue
                for call, function in self._toolbox.bind(item):
                    result = _attempt(function)
                    _refuse_awaitable(result, f"The tool {call.name!r}")
                    emit(self._observe(call, result))
        return item

    async def in_threads(self, concurrent: bool) -> Outcome:
        async def answer(call: ToolCall, function: Callable[[], object]) -> None:
            try:
                result = await _settled(await asyncio.to_thread(_attempt, function))
            except Exception as error:
                result = error
            await _settled(self._on_event(self._observe(call, result)))

        items = self._drive()
        # One thread of its own: torch's modes belong to a thread, and `close` has to wait its turn.
        with ThreadPoolExecutor(1) as thread:
            submit = partial(asyncio.get_running_loop().run_in_executor, thread)
            try:
                while not isinstance(item := await submit(next, items), Outcome):
                    if not isinstance(item, list):
                        await _settled(self._on_event(item))
                    elif concurrent:
                        await _all([answer(*bound) for bound in self._toolbox.bind(item)])
                    else:
                        for bound in self._toolbox.bind(item):
                            await answer(*bound)
            finally:
                # After a cancellation, nothing may still be at work on the conversation.
                await asyncio.shield(submit(items.close))
        return item

    def _drive(self) -> Generator[RunEvent | list[ToolCall] | Outcome, None, None]:
        """The events, the calls that must be answered before it goes on, and last the outcome."""
        context, turn, steps = self._context, None, 0
        while True:
            if calls := context.transcript.pending:
                yield deepcopy(calls)
            final = context.state in context.policy.final
            if final or steps == self._max_steps:
                yield Outcome("final" if final else "max_steps", turn, steps)
                return
            goes_on = context.policy.after(context.state, "reply")
            for event in self._step():
                turn = event if isinstance(event, Turn) else turn
                yield event
            steps += 1
            if turn and not (turn.calls or turn.rejected or goes_on):
                yield Outcome("reply", turn, steps)
                return

    def _observe(self, call: ToolCall, result: object) -> Observation:
        try:
            self._context.observe(call, result)
        except Exception as error:
            # Left pending, the call would be run a second time.
            lost = MaskingError(f"The tool ran, but its result is lost. {error}")
            self._context.observe(call, lost)
        return Observation(call, result)


def _attempt(function: Callable[[], object]) -> object:
    """What a tool returns or raises. Raised through a future, a StopIteration would hang it."""
    try:
        return function()
    except Exception as error:
        return error


def _refuse_awaitable(value: object, subject: str) -> None:
    if inspect.isawaitable(value):
        getattr(value, "close", bool)()  # Or Python would warn that it was never awaited.
        raise MaskingError(f"{subject} is async. Use `await conversation.arun(...)`.")


async def _settled(value: object) -> object:
    return await value if inspect.isawaitable(value) else value


async def _all(coroutines: list[Any]) -> None:
    """Wait for all, even when one raises: the others' results mustn't arrive after the run."""
    for outcome in await asyncio.gather(*coroutines, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
