"""An engine in an event loop. Its steps run in a thread, and all else runs in the loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

from masking.engine.core import Engine, Progress, Request
from masking.turn import Event, Turn

Listener: TypeAlias = Callable[[Request, Event | Exception], None]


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
        while self._listeners:
            step = asyncio.get_running_loop().run_in_executor(self._thread, self._engine.step)
            for request, event in await step:
                listener = self._listeners.get(request)
                if isinstance(event, Turn | Exception):
                    self.abort(request)
                if listener and not isinstance(event, Progress):
                    listener(request, event)
