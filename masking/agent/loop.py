"""The loop over Python callables, in its blocking and its async form."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

from masking.agent.context import Context
from masking.agent.stats import Compaction
from masking.engine.core import Progress
from masking.errors import MaskingError, check_count
from masking.tools.deferred import loading_text, search_deferred
from masking.tools.toolbox import Toolbox, Tools
from masking.turn import Event, ToolCall, Turn

Ending: TypeAlias = Literal["reply", "final", "max_steps", "rejections"]


@dataclass(frozen=True)
class Observation:
    """A call has its result: what it returned or raised, or a `MaskingError` if it was refused."""

    call: ToolCall
    result: object


@dataclass(frozen=True)
class Outcome:
    """How a run ended."""

    reason: Ending
    turn: Turn | None
    """The last turn, unless the run took no step."""
    steps: int

    @property
    def text(self) -> str:
        """The last turn's text."""
        return self.turn.text if self.turn else ""


RunEvent: TypeAlias = Event | Observation | Compaction
Callback: TypeAlias = Callable[[RunEvent], object] | None
Approver: TypeAlias = Callable[[ToolCall], object] | None
_Bound: TypeAlias = tuple[ToolCall, Callable[[], object]]

_LEFT_RUNNING = "The run was cancelled while the tool ran. It goes on, but its result is lost."


class Run:
    """One call of `Conversation.run` or `arun`.

    Args:
        step: has the model take a turn in `context`, after a compaction if one is due.
    """

    def __init__(
        self,
        context: Context,
        step: Callable[[], Iterable[Event | Progress | Compaction]],
        tools: Tools,
        max_steps: int,
        max_rejections: int | None,
        on_event: Callback,
        approve: Approver,
    ) -> None:
        self._context, self._step = context, step
        self._tools = list(tools) if isinstance(tools, Iterator) else tools
        self._mask, self._toolbox = context.mask, self._new_toolbox()
        check_count("max_steps", max_steps, 0)
        if max_rejections is not None:
            check_count("max_rejections", max_rejections, 1)
        if on_event is not None and not callable(on_event):
            raise MaskingError(f"on_event must be a function of one event, not {on_event!r:.60}.")
        if approve is not None and not callable(approve):
            raise MaskingError(f"approve must be a function of one call, not {approve!r:.60}.")
        self._max_steps, self._max_rejections = max_steps, max_rejections
        self._on_event = on_event or (lambda event: None)
        self._approve = approve
        self._calls_run = 0

    def blocking(self) -> Outcome:
        def emit(event: RunEvent) -> None:
            _refuse_awaitable(self._on_event(event), "on_event")

        with closing(self._drive()) as items:
            while not isinstance(item := next(items), Outcome):
                if isinstance(item, Progress):
                    continue
                if not isinstance(item, list):
                    emit(item)
                    continue
                for call, function in self._bind(item):
                    verdict = self._approve(deepcopy(call)) if self._approve else True
                    _refuse_awaitable(verdict, "approve")
                    result = self._refusal(verdict) or _attempt(function)
                    _refuse_awaitable(result, f"The tool {call.name!r}")
                    emit(self._observe(call, result))
        return item

    async def in_threads(self, concurrent: bool) -> Outcome:
        items = self._drive()
        # One thread of its own: torch's modes belong to a thread, and `close` has to wait its turn.
        with ThreadPoolExecutor(1) as thread:
            submit = partial(asyncio.get_running_loop().run_in_executor, thread)
            try:
                while not isinstance(item := await submit(next, items), Outcome):
                    if isinstance(item, Progress):  # A point at which the step can be cancelled.
                        continue
                    if not isinstance(item, list):
                        await _settled(self._on_event(item))
                        continue
                    bound = self._bind(item)
                    for group in [bound] if concurrent else [[one] for one in bound]:
                        await self._answer_together(group)
            finally:
                # After a cancellation, nothing may still be at work on the conversation.
                await asyncio.shield(submit(items.close))
        return item

    async def _answer_together(self, bound: list[_Bound]) -> None:
        """Ask about each call in turn, since a person may be answering. Then run them at once."""
        approve, refusals = self._approve, []
        for call, _ in bound:
            verdict = await asyncio.to_thread(approve, deepcopy(call)) if approve else True
            refusals.append(self._refusal(await _settled(verdict)))
        answers = [
            self._answer(*one, refusal) for one, refusal in zip(bound, refusals, strict=True)
        ]
        # Wait for all, even when one raises: the others' results mustn't arrive after the run.
        for outcome in await asyncio.gather(*answers, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _answer(
        self, call: ToolCall, function: Callable[[], object], refusal: MaskingError | None
    ) -> None:
        result = refusal or await self._in_thread(call, function)
        try:
            result = await _settled(result)
        except Exception as error:
            result = error
        await _settled(self._on_event(self._observe(call, result)))

    async def _in_thread(self, call: ToolCall, function: Callable[[], object]) -> object:
        started = threading.Event()

        def attempt() -> object:
            started.set()
            return _attempt(function)

        try:
            return await asyncio.to_thread(attempt)
        except asyncio.CancelledError:
            # A thread can't be stopped. Left pending, its call would be run a second time.
            if started.is_set():
                self._observe(call, MaskingError(_LEFT_RUNNING))
            raise

    def _drive(self) -> Generator[RunEvent | Progress | list[ToolCall] | Outcome, None, None]:
        """The events, the calls that must be answered before it goes on, and last the outcome."""
        context, turn, steps, rejections = self._context, None, 0, 0
        while True:
            calls_run = self._calls_run
            if calls := context.transcript.pending:
                yield deepcopy(calls)
            tried = turn and (turn.calls or turn.rejected)
            rejections = rejections + 1 if tried and self._calls_run == calls_run else 0
            if reason := self._reason_to_end(steps, rejections):
                yield Outcome(reason, turn, steps)
                return
            goes_on = context.policy.after(context.state, "reply")
            for event in self._step():
                turn = event if isinstance(event, Turn) else turn
                yield event
            steps += 1
            if turn and not (turn.calls or turn.rejected or (goes_on and turn.finish != "length")):
                yield Outcome("reply", turn, steps)
                return

    def _bind(self, calls: list[ToolCall]) -> list[_Bound]:
        # After `use`, a dict of tools may hold new functions for the new catalog.
        if self._mask is not self._context.mask:
            self._mask, self._toolbox = self._context.mask, self._new_toolbox()
        return self._toolbox.bind(calls)

    def _new_toolbox(self) -> Toolbox:
        workspace, catalog = self._context.observations.workspace, self._context.mask.catalog

        def tool_search(query: str) -> str:
            return loading_text(search_deferred(catalog, query))

        defaults = [tool_search, *(workspace.tools if workspace else ())]
        return Toolbox(self._tools, catalog.tools, defaults)

    def _reason_to_end(self, steps: int, rejections: int) -> Ending | None:
        if self._context.state in self._context.policy.final:
            return "final"
        if rejections == self._max_rejections:
            return "rejections"
        return "max_steps" if steps == self._max_steps else None

    def _refusal(self, verdict: object) -> MaskingError | None:
        """What the model is told, unless `approve` let the call run. A string is a reason."""
        if verdict and not isinstance(verdict, str):
            self._calls_run += 1
            return None
        reason = verdict if verdict else "It was not approved."
        return MaskingError(f"This call was not run. {reason}")

    def _observe(self, call: ToolCall, result: object) -> Observation:
        self._context.observe_or_explain(call, result)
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
