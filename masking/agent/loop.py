"""The loop over Python callables, in its blocking and its async form."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from masking.agent.compaction import compact_if_due
from masking.agent.stats import Compaction
from masking.agent.step import take_step
from masking.errors import MaskingError
from masking.tools.toolbox import Toolbox, Tools
from masking.turn import Event, ToolCall, Turn

if TYPE_CHECKING:
    from masking.agent.conversation import Conversation

__all__ = ["Observation", "Outcome", "RunEvent", "Tools", "arun", "run"]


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


def run(
    conversation: Conversation,
    tools: Tools,
    max_steps: int,
    on_event: Callback,
    options: dict[str, Any],
) -> Outcome:
    toolbox = _toolbox(conversation, tools)
    _check(max_steps, on_event)

    def emit(event: RunEvent) -> None:
        if on_event is not None:
            _refuse_awaitable(on_event(event), "on_event")

    with closing(_drive(conversation, max_steps, options)) as items:
        while not isinstance(item := next(items), Outcome):
            if not isinstance(item, list):
                emit(item)
                continue
            for call, function in toolbox.bind(item):
                result = _attempt(function)
                _refuse_awaitable(result, f"The tool {call.name!r}")
                emit(_observe(conversation, call, result))
    return item


async def arun(
    conversation: Conversation,
    tools: Tools,
    max_steps: int,
    on_event: Callback,
    concurrent: bool,
    options: dict[str, Any],
) -> Outcome:
    toolbox = _toolbox(conversation, tools)
    _check(max_steps, on_event)

    async def emit(event: RunEvent) -> None:
        if on_event is not None:
            await _settled(on_event(event))

    async def answer(call: ToolCall, function: Callable[[], object]) -> None:
        try:
            result = await _settled(await asyncio.to_thread(_attempt, function))
        except Exception as error:
            result = error
        await emit(_observe(conversation, call, result))

    items = _drive(conversation, max_steps, options)
    # One thread of its own: torch's modes belong to a thread, and `close` has to wait its turn.
    with ThreadPoolExecutor(1) as thread:
        submit = partial(asyncio.get_running_loop().run_in_executor, thread)
        try:
            while not isinstance(item := await submit(next, items), Outcome):
                if not isinstance(item, list):
                    await emit(item)
                elif concurrent:
                    await _all([answer(*bound) for bound in toolbox.bind(item)])
                else:
                    for bound in toolbox.bind(item):
                        await answer(*bound)
        finally:
            # After a cancellation, nothing may still be at work on the conversation.
            await asyncio.shield(submit(items.close))
    return item


def _toolbox(conversation: Conversation, tools: Tools) -> Toolbox:
    workspace = conversation.workspace
    return Toolbox(tools, conversation._mask._catalog.tools, workspace.tools if workspace else ())


def _check(max_steps: int, on_event: Callback) -> None:
    if type(max_steps) is not int or max_steps < 0:
        raise MaskingError(f"max_steps must be a whole number, 0 or more, not {max_steps!r}.")
    if on_event is not None and not callable(on_event):
        raise MaskingError(f"on_event must be a function of one event, not {on_event!r:.60}.")


def _drive(
    conversation: Conversation, max_steps: int, options: dict[str, Any]
) -> Generator[RunEvent | list[ToolCall] | Outcome, None, None]:
    """The events, the calls that must be answered before it goes on, and last the outcome."""
    policy, turn, steps = conversation._policy, None, 0
    while True:
        if calls := conversation.pending:
            yield calls
        final = conversation.state in policy._final
        if final or steps == max_steps:
            yield Outcome("final" if final else "max_steps", turn, steps)
            return
        if compaction := compact_if_due(conversation):
            yield compaction
        goes_on = policy._after(conversation.state, "reply")
        for event in take_step(conversation, **options):
            turn = event if isinstance(event, Turn) else turn
            yield event
        steps += 1
        if turn and not (turn.calls or turn.rejected or goes_on):
            yield Outcome("reply", turn, steps)
            return


def _attempt(function: Callable[[], object]) -> object:
    """What a tool returns or raises. Raised through a future, a StopIteration would hang it."""
    try:
        return function()
    except Exception as error:
        return error


def _observe(conversation: Conversation, call: ToolCall, result: object) -> Observation:
    try:
        conversation.observe(call, result)
    except Exception as error:
        # Left pending, the call would be run a second time.
        conversation.observe(call, MaskingError(f"The tool ran, but its result is lost. {error}"))
    return Observation(call, result)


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
