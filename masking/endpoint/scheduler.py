"""Which request has the model. All of this runs in the event loop, and the work in threads."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, closing

from anyio import CancelScope, CapacityLimiter, to_thread

from masking.endpoint.errors import ApiError
from masking.endpoint.service import Job, Piece, Work

MAX_RUNNING, MAX_RUNNING_UPSTREAM, MAX_WAITING = 16, 256, 64
# A step can't be interrupted. If one takes more seconds than this, as a huge schema's grammar
# might, the other requests go on beside it.
PATIENCE = 2.0
# To read a body of megabytes takes seconds of Python and hundreds of megabytes. So bodies over
# this size are read one at a time, and the others don't wait for them.
LARGE_BODY = 2**18


class Run:
    """One request's place in the scheduler. Its pieces wait here for a slow reader."""

    def __init__(self) -> None:
        self.scope = CancelScope()
        self.outbox: asyncio.Queue[Job | Piece | Exception | None] = asyncio.Queue()

    async def job(self) -> Job:
        """The request, once it is found good."""
        job = await self._take()
        assert isinstance(job, Job)
        return job

    async def piece(self) -> Piece | None:
        """The next piece, or None after the last."""
        piece = await self._take()
        assert not isinstance(piece, Job)
        return piece

    def stop(self, reason: ApiError) -> None:
        """Fail its reader now, and end the work after the step that it is in."""
        self.outbox.put_nowait(reason)
        self.scope.cancel()

    async def _take(self) -> Job | Piece | None:
        item = await self.outbox.get()
        if isinstance(item, Exception):
            raise item
        return item


class Scheduler:
    """Running requests take one step each in turn: a forward pass, or a chunk of a prompt.

    Args:
        upstream: the model runs on a server that batches, so there are no turns to take.
    """

    def __init__(self, upstream: bool) -> None:
        running = MAX_RUNNING_UPSTREAM if upstream else MAX_RUNNING
        self._most = running + MAX_WAITING
        self._places = asyncio.Semaphore(running)
        self._model = asyncio.Semaphore(running if upstream else 1)  # First come, first served.
        self._threads = CapacityLimiter(self._most)
        self._thread_for_large = CapacityLimiter(1)
        self._runs: dict[Run, asyncio.Task[None]] = {}
        self._closed = False

    def start(self, prepare: Callable[[bytes], Job], body: bytes) -> Run:
        if self._closed:
            raise _shutting_down()
        if len(self._runs) >= self._most:
            message = f"The server has {self._most} requests already. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")
        run = Run()
        self._runs[run] = asyncio.create_task(self._drive(run, prepare, body))
        return run

    async def close(self, grace: float) -> None:
        """Give the requests so many seconds to finish, and then as many to end their steps."""
        self._closed = True
        await self._wait(grace)
        for run in self._runs:
            run.stop(_shutting_down())
        await self._wait(grace)

    async def _wait(self, seconds: float) -> None:
        if self._runs:
            await asyncio.wait(self._runs.values(), timeout=seconds)

    async def _drive(self, run: Run, prepare: Callable[[bytes], Job], body: bytes) -> None:
        try:
            with run.scope:
                threads = self._thread_for_large if len(body) > LARGE_BODY else self._threads
                job = await to_thread.run_sync(prepare, body, limiter=threads)
                run.outbox.put_nowait(job)
                async with self._places:
                    await self._finish(job.work, run)
        except Exception as error:
            run.outbox.put_nowait(error)
        finally:
            del self._runs[run]

    async def _finish(self, work: Work, run: Run) -> None:
        with closing(work):
            while True:
                for piece in await self._take_turn(work):
                    run.outbox.put_nowait(piece)
                    if piece is None:
                        return

    async def _take_turn(self, work: Work) -> list[Piece | None]:
        await self._model.acquire()
        with ExitStack() as turn:
            turn.callback(self._model.release)
            turn.callback(asyncio.get_running_loop().call_later(PATIENCE, turn.close).cancel)
            # A cancelled scope waits for the step, so work is never closed while it runs.
            return await to_thread.run_sync(_step, work, limiter=self._threads)


def _step(work: Work) -> list[Piece | None]:
    """The pieces up to the next pause, and None after them if the work is done."""
    pieces: list[Piece | None] = []
    for item in work:
        if not isinstance(item, Piece):
            return pieces
        pieces.append(item)
    return [*pieces, None]


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Try again later.", code="shutting_down")
