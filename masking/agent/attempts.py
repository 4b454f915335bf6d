"""Calling a function once, within a time limit. What it raises becomes its result."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import copy_context

from masking.errors import MaskingError


def attempt(function: Callable[[], object], timeout: float | None = None) -> object:
    """Without a timeout, it runs in this thread."""
    if timeout is not None:
        done, _ = wait([_start(function)], timeout)
        return done.pop().result() if done else _too_slow(timeout)
    try:
        return function()
    except Exception as error:  # Raised through a future, a StopIteration would hang it.
        return error


async def attempt_async(function: Callable[[], object], timeout: float | None = None) -> object:
    """It runs in a thread, and an awaitable that it returns is awaited in this task."""
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            return await settled(await asyncio.wrap_future(_start(function)))
    except Exception as error:
        return _too_slow(timeout or 0) if limit.expired() else error


async def settled(value: object) -> object:
    return await value if inspect.isawaitable(value) else value


def _start(function: Callable[[], object]) -> Future[object]:
    """A thread can't be stopped, and a pool's would keep the process from exiting."""
    future: Future[object] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(attempt(function))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
    return future


def _too_slow(timeout: float) -> MaskingError:
    return MaskingError(
        f"This call timed out after {timeout:g} s. It may have run, or may still be running, so "
        "check before you repeat it."
    )
