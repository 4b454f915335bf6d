"""The loop over Python callables, in its blocking and its async form."""

from __future__ import annotations

import asyncio
import inspect
import json
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Real
from typing import Literal, TypeAlias

from masking.agent.approval import as_json, objection, read_verdict
from masking.agent.attempts import attempt, attempt_async, settled
from masking.agent.context import Context
from masking.agent.stats import Compaction
from masking.constraint import Constraint
from masking.engine.core import Progress
from masking.errors import MaskingError, check_count
from masking.tools.deferred import loading_text, search_deferred
from masking.tools.mcp import is_disconnection
from masking.tools.toolbox import Runner, Toolbox, Tools
from masking.turn import Event, ToolCall, Turn

Ending: TypeAlias = Literal["reply", "final", "cut_off", "max_steps", "rejections", "repeats"]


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

_REPEATS_TOLD = 3
_MAY_HAVE_RUN = "It may have run, so check before you repeat it."


@dataclass(frozen=True)
class Limits:
    """When a run gives up."""

    max_steps: int
    max_rejections: int | None
    max_repeats: int | None
    tool_timeout: float | None

    def __post_init__(self) -> None:
        check_count("max_steps", self.max_steps, 0)
        if self.max_rejections is not None:
            check_count("max_rejections", self.max_rejections, 1)
        if self.max_repeats is not None:
            check_count("max_repeats", self.max_repeats, 2)
        seconds = self.tool_timeout
        is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 < seconds < 1e9):
            raise MaskingError(f"tool_timeout must be seconds above 0, or None, not {seconds!r}.")


@dataclass
class _Job:
    """The pending call at a position in its turn. It has a `refusal` once it is not to run."""

    at: int
    written: ToolCall
    call: ToolCall
    """With any edits."""
    refusal: MaskingError | None = None
    runner: Runner | None = None

    @property
    def is_edited(self) -> bool:
        return as_json(self.call.arguments) != as_json(self.written.arguments)

    def refuse(self, reason: str) -> None:
        self.refusal = MaskingError(f"This call was not run. {reason}")


class Run:
    """One call of `Conversation.run` or `arun`.

    Args:
        step: has the model take a turn in `context`, after a compaction if one is due.
        allowed: what the last turn may call, for calls that the present mask didn't write.
    """

    def __init__(
        self,
        context: Context,
        step: Callable[[], Iterable[Event | Progress | Compaction]],
        allowed: Callable[[], Constraint],
        tools: Tools,
        limits: Limits,
        on_event: Callback,
        approve: Approver,
    ) -> None:
        self._context, self._step, self._allowed, self._limits = context, step, allowed, limits
        self._tools = list(tools) if isinstance(tools, Iterator) else tools
        self._mask, self._toolbox = context.mask, self._new_toolbox()
        if on_event is not None and not callable(on_event):
            raise MaskingError(f"on_event must be a function of one event, not {on_event!r:.60}.")
        if approve is not None and not callable(approve):
            raise MaskingError(f"approve must be a function of one call, not {approve!r:.60}.")
        self._on_event, self._approve = on_event or (lambda event: None), approve
        self._calls_run, self._is_stuck = 0, False

    def blocking(self) -> Outcome:
        def emit(event: RunEvent) -> None:
            _refuse_awaitable(self._on_event(event), "on_event")

        with closing(self._drive()) as items:
            while not isinstance(item := next(items), Outcome):
                if isinstance(item, list):
                    for job in item:
                        emit(self._answer(job))
                elif not isinstance(item, Progress):
                    emit(item)
        return item

    async def in_threads(self, concurrent: bool) -> Outcome:
        items = self._drive()
        # One thread of its own: torch's modes belong to a thread, and `close` has to wait its turn.
        with ThreadPoolExecutor(1) as thread:
            submit = partial(asyncio.get_running_loop().run_in_executor, thread)
            try:
                while not isinstance(item := await submit(next, items), Outcome):
                    if isinstance(item, list):
                        for group in [item] if concurrent else [[job] for job in item]:
                            await self._answer_together(group)
                    elif not isinstance(item, Progress):  # That only lets the step be cancelled.
                        await settled(self._on_event(item))
            finally:
                # After a cancellation, nothing may still be at work on the conversation.
                await asyncio.shield(submit(items.close))
        return item

    def _drive(self) -> Generator[RunEvent | Progress | list[_Job] | Outcome, None, None]:
        """The events, the calls that must be answered before it goes on, and last the outcome."""
        context, turn, steps, rejections = self._context, None, 0, 0
        while True:
            calls_run = self._calls_run
            if jobs := self._jobs():
                yield jobs
            tried = turn and (turn.calls or turn.rejected)
            rejections = rejections + 1 if tried and self._calls_run == calls_run else 0
            if reason := self._reason_to_end(turn, steps, rejections):
                yield Outcome(reason, turn, steps)
                return
            goes_on = context.policy.after(context.state, "reply")
            for event in self._step():
                turn = event if isinstance(event, Turn) else turn
                yield event
            steps += 1
            if turn and not (turn.calls or turn.rejected or (goes_on and turn.finish != "length")):
                yield Outcome("cut_off" if turn.finish == "length" else "reply", turn, steps)
                return

    def _reason_to_end(self, turn: Turn | None, steps: int, rejections: int) -> Ending | None:
        if self._context.state in self._context.policy.final:
            return "final"
        if self._is_stuck:
            return "repeats"
        if rejections == self._limits.max_rejections:
            return "cut_off" if turn and turn.finish == "length" else "rejections"
        return "max_steps" if steps == self._limits.max_steps else None

    def _jobs(self) -> list[_Job]:
        """The pending calls. If one that may run has no function, none of them starts."""
        context = self._context
        self._allowed_by_mask = cache(lambda _: self._allowed())  # A policy is asked once a turn.
        owed = zip(context.owed(), context.transcript.pending, strict=True)
        jobs = [_Job(at, call, context.as_edited(at)) for at, call in owed]
        for job in filter(self._may_run, jobs):
            self._runner(job)
        return jobs

    def _may_run(self, job: _Job) -> bool:
        """Check a call, unless the present mask wrote it just so, and note any refusal."""
        context = self._context
        if job.refusal:
            return False
        if context.claims.is_taken(job.at):
            job.refusal = _started_elsewhere()
        elif self._is_stuck:
            job.refuse("The same call has been repeated too often.")
        elif job.is_edited and as_json(job.call.arguments) is None:
            job.refuse("Its arguments were edited, and are no longer JSON values.")
        elif job.is_edited or not context.written_under:
            job.call = replace(job.call, arguments=json.loads(json.dumps(job.call.arguments)))
            constraint = context.written_under or self._allowed_by_mask(context.mask.compiled)
            before = (call for call, _ in context.transcript.open_calls[: job.at] if call)
            earlier = sum(call.name in constraint.names for call in before)
            if problem := objection(job.call, earlier, constraint):
                job.refuse(f"Its arguments were edited: {problem}" if job.is_edited else problem)
        return not job.refusal

    def _decide(self, job: _Job, verdict: object) -> None:
        decided = read_verdict(verdict, job.call)
        if isinstance(decided, str):
            job.refuse(decided)
        else:
            job.call = decided

    def _answer(self, job: _Job) -> Observation:
        if self._may_run(job) and self._runner(job).is_async:
            raise _is_async(f"The tool {job.call.name!r}")
        if self._approve and not job.refusal:
            _refuse_awaitable(verdict := self._approve(job.call), "approve")
            self._decide(job, verdict)
        with self._claimed(job) as function:
            result = attempt(function, self._limits.tool_timeout) if function else job.refusal
            _refuse_awaitable(result, f"The tool {job.call.name!r}")
            return self._observe(job, result)

    async def _answer_together(self, jobs: list[_Job]) -> None:
        """Ask about each call in turn, since a person may be answering. Then run them at once."""
        for job in jobs:
            if self._approve and self._may_run(job):
                verdict = await attempt_async(partial(self._approve, job.call))
                if isinstance(verdict, Exception):
                    raise verdict
                self._decide(job, verdict)
        # Wait for all, even when one raises: the others' results mustn't arrive after the run.
        for outcome in await asyncio.gather(*map(self._answer_async, jobs), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _answer_async(self, job: _Job) -> None:
        with self._claimed(job) as function:
            timeout = self._limits.tool_timeout
            result = await attempt_async(function, timeout) if function else job.refusal
            observation = self._observe(job, result)
        await settled(self._on_event(observation))

    @contextmanager
    def _claimed(self, job: _Job) -> Iterator[Callable[[], object] | None]:
        """The function that runs the call, unless it is refused. A started call gets a result."""
        function = partial(self._runner(job), job.call.arguments) if self._may_run(job) else None
        if function and not self._context.claims.take(job.at):
            function, job.refusal = None, _started_elsewhere()
        self._calls_run += bool(function)
        try:
            yield function
        except BaseException as error:
            how = "cancelled" if isinstance(error, asyncio.CancelledError) else "interrupted"
            if function:
                notice = MaskingError(f"This call was {how} before its result. {_MAY_HAVE_RUN}")
                self._context.report(job.at, notice)
            raise

    def _observe(self, job: _Job, result: object) -> Observation:
        if is_disconnection(result):
            assert isinstance(result, Exception)
            raise MaskingError(
                f"The connection to the MCP server of {job.call.name!r} is closed, and the call "
                "may have run. Connect again, and run with the new tools."
            ) from result
        if job.refusal:
            self._context.report(job.at, result)
        else:
            self._context.report(
                job.at, result, partial(self._notes, job), self._runner(job).redact
            )
        return Observation(job.call, result)

    def _notes(self, job: _Job, text: str) -> Iterator[str]:
        """What the model is told beside the result of a call that ran."""
        context, arguments = self._context, as_json(job.call.arguments)
        if job.is_edited:
            yield f"The call was edited, and ran with these arguments: {arguments}"
        context.recent += (hash((job.call.name, arguments, text)),)
        in_turn = sum(call is not None for call, _ in context.transcript.open_calls)
        repeats = max(_repeats(context.recent, period) for period in {1, in_turn})
        if repeats >= _REPEATS_TOLD:
            yield (
                f"This same call has given this same result {repeats} times in a row. Unless you "
                "are waiting for a change, do something else or reply."
            )
        if self._limits.max_repeats and repeats >= self._limits.max_repeats:
            self._is_stuck, context.recent = True, ()

    def _runner(self, job: _Job) -> Runner:
        # After `use`, a dict of tools may hold new functions for the new catalog.
        if self._mask is not self._context.mask and job.runner is None:
            self._mask, self._toolbox = self._context.mask, self._new_toolbox()
        job.runner = job.runner or self._toolbox.find(job.call.name)
        return job.runner

    def _new_toolbox(self) -> Toolbox:
        workspace, catalog = self._context.observations.workspace, self._context.mask.catalog

        def tool_search(query: str) -> str:
            return loading_text(search_deferred(catalog, query))

        defaults = [tool_search, *(workspace.tools if workspace else ())]
        return Toolbox(self._tools, catalog.tools, defaults)


def _repeats(items: Sequence[int], period: int) -> int:
    """How often the last `period` items occur in a row at the end."""
    start = len(items) - period
    while start > 0 and items[start - 1] == items[start - 1 + period]:
        start -= 1
    return (len(items) - start) // period


def _started_elsewhere() -> MaskingError:
    return MaskingError(f"This call was started before, and its result is lost. {_MAY_HAVE_RUN}")


def _refuse_awaitable(value: object, subject: str) -> None:
    if inspect.isawaitable(value):
        getattr(value, "close", bool)()  # Or Python would warn that it was never awaited.
        raise _is_async(subject)


def _is_async(subject: str) -> MaskingError:
    return MaskingError(f"{subject} is async. Use `await conversation.arun(...)`.")
