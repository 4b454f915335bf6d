"""An engine in an event loop. Its steps run in a thread, and all else runs in the loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from masking.engine.core import Engine, Output, Progress, Request
from masking.turn import Event, Turn

Listener: TypeAlias = Callable[[Request, Event | Progress | Exception], None]


class AsyncEngine:
    """It steps for as long as there are requests, and hands each one's events to its listener."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._thread = engine, ThreadPoolExecutor(1)
        self._listeners: dict[Request, Listener] = {}
        self._stepping: asyncio.Task[None] | None = None

    def add(self, request: Request, listener: Listener) -> None:
        self._listeners[request] = listener
        self._engine.add(request)
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._run())

    def abort(self, request: Request) -> None:
        self._listeners.pop(request, None)
        self._engine.abort(request)

    async def _run(self) -> None:
        """The last step has no requests, and lets the engine free those that were aborted."""
        had_requests = True
        while had_requests or self._listeners:
            had_requests = bool(self._listeners)
            for request, event in await self._step():
                listener = self._listeners.get(request)
                if isinstance(event, Turn | Exception):
                    self.abort(request)
                if listener:
                    listener(request, event)

    async def _step(self) -> list[Output]:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._engine.step))
        except Exception as error:  # It is no request's own failure, and none may be left waiting.
            return [(request, error) for request in self._listeners]
