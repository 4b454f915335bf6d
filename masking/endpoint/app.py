"""The routes, and each request's way from its body to the end of its reply."""

from __future__ import annotations

import asyncio
import sys
import time
import traceback
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from masking.backends.remote.server import Server
from masking.backends.remote.transport import Refusal
from masking.endpoint.async_engine import AsyncEngine
from masking.endpoint.chat import ChatCompletions
from masking.endpoint.completions import Completions
from masking.endpoint.dialect import Dialect, Piece
from masking.endpoint.errors import ApiError
from masking.endpoint.gate import error_response, json_response, log, note_error
from masking.endpoint.limits import metered
from masking.endpoint.messages import CountTokens, Messages
from masking.endpoint.reply import Reply, token_counts
from masking.endpoint.responses import Responses
from masking.endpoint.search import Searches, Sequel
from masking.endpoint.service import Job, Service
from masking.endpoint.store import Caller, Store
from masking.engine.core import Progress, Request
from masking.errors import MaskingError
from masking.schema.budget import Budget
from masking.turn import Event

DIALECTS: list[type[Dialect]] = [ChatCompletions, Responses, Messages, Completions]
MAX_BODY = 2**22
# To read a body of megabytes takes seconds of Python and hundreds of megabytes. So bodies over
# this size are read one at a time, and the others don't wait for them.
LARGE_BODY = 2**18
MAX_RUNNING, MAX_RUNNING_UPSTREAM, MAX_WAITING = 16, 256, 64
KEEP_ALIVE = 5.0  # The longest silence in a stream, in seconds.


class App:
    """The routes over one service and one engine. `asgi` is the application."""

    def __init__(self, service: Service) -> None:
        self.service, self.upstream = service, isinstance(service.backend, Server)
        running = MAX_RUNNING_UPSTREAM if self.upstream else MAX_RUNNING
        self.engine = AsyncEngine(service.backend.engine(max_running=running, short_steps=True))
        self.at_work: set[_Exchange] = set()
        self.store = Store()
        self.note_once = lru_cache(64)(partial(log.warning, "Serving requests without %s."))
        self._most, self._closed = running + MAX_WAITING, False
        self._readers = ThreadPoolExecutor(self._most), ThreadPoolExecutor(1)
        model = {"id": service.name, "object": "model", "created": int(time.time())}
        model |= {"owned_by": "masking", "max_model_len": service.window}
        routes = [
            Route("/health", partial(_constant, {"status": "ok"})),
            Route("/v1/models", partial(_constant, {"object": "list", "data": [model]})),
            # As in a completion, any name means the one that we serve.
            Route("/v1/models/{name:path}", partial(_constant, model)),
            *(Route(one.path, partial(self._respond, one), methods=["POST"]) for one in DIALECTS),
            Route(CountTokens.path, self._count, methods=["POST"]),
        ]
        self.asgi = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
        self.asgi.router.redirect_slashes = False

    def admit(self, exchange: _Exchange, size: int) -> ThreadPoolExecutor:
        """Count a request as at work, and give the threads that are to read its body."""
        if self._closed:
            raise _shutting_down()
        if len(self.at_work) >= self._most:
            message = f"The server has {self._most} requests already. Try again shortly."
            raise ApiError(429, message, code="rate_limit_exceeded")
        self.at_work.add(exchange)
        return self._readers[size > LARGE_BODY]

    async def close(self, grace: float) -> None:
        """Give the requests so many seconds to finish, and then fail the rest."""
        self._closed = True
        if self.at_work:
            await asyncio.wait([exchange.ended for exchange in self.at_work], timeout=grace)
        for exchange in list(self.at_work):
            exchange.end(_shutting_down())

    async def _respond(self, dialect: type[Dialect], http: HttpRequest) -> Response:
        return await _Exchange(self, http, dialect).respond()

    async def _count(self, http: HttpRequest) -> Response:
        return await _Count(self, http, CountTokens).respond()


class _Exchange:
    """One HTTP request. What is to be sent waits in a queue, so a slow reader holds up nobody."""

    def __init__(self, app: App, http: HttpRequest, dialect: type[Dialect]) -> None:
        self.ended = asyncio.get_running_loop().create_future()
        self._app, self._http, self._speaks, self._log = app, http, dialect, http.scope["log"]
        self._outbox: asyncio.Queue[str | Exception | None] = asyncio.Queue()  # None ends it.
        self._requests: list[Request] = []
        self._wanted = Budget(sys.maxsize, ClientDisconnect)  # It stops our threads.

    async def respond(self) -> Response:
        try:
            body = await self._body()
            self._readers = self._app.admit(self, len(body))
            self._in_thread(partial(self._read, body), self._start)
            self._watcher = asyncio.create_task(self._end_at_hang_up())
            opening = await self._take()
            if self._dialect.query.stream:
                headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
                return StreamingResponse(self._stream(opening), 200, headers, "text/event-stream")
            while await self._take() is not None:
                pass
            return json_response(self._dialect.whole())
        except Exception as error:
            failure = self._failure(error)
            return json_response(self._speaks.error(failure), failure.status)

    def end(self, error: Exception | None = None) -> None:
        """Give up its place and whatever still runs, and send this last."""
        if not self.ended.done():
            self.ended.set_result(None)
            self._app.at_work.discard(self)
            self._reading.cancel()
            self._wanted.cancel()
            for request in self._requests:
                self._app.engine.abort(request)
            self._outbox.put_nowait(error)

    def _in_thread(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """Do slow work beside the loop, and go on with its result unless the request has ended."""

        def while_wanted() -> Any:
            with self._wanted:
                return work()

        def go_on(reading: asyncio.Future[Any]) -> None:
            try:
                if not self.ended.done():
                    then(reading.result())
            except Exception as error:
                self.end(error)

        self._reading = asyncio.wrap_future(self._readers.submit(while_wanted))
        self._reading.add_done_callback(go_on)

    def _read(self, body: bytes) -> Job | None:
        service, tenant = self._app.service, self._http.scope["tenant"]
        self._dialect = self._speaks(body, service.name, Caller(tenant, self._app.store))
        self._searches = Searches(service, self._dialect.query, tenant)
        return service.prepare(self._dialect.query, tenant)

    def _start(self, job: Job) -> None:
        query, first = self._dialect.query, job.requests[0]
        self._log.update(prompt=token_counts(first, {})[0], ignored=query.ignored)
        for part in query.left_out:
            self._app.note_once(part)
        self._outbox.put_nowait(self._dialect.opening(first))
        for request in job.requests:
            self._run(job, request)

    def _run(self, job: Job, request: Request) -> None:
        self._requests.append(request := metered(request))
        self._app.engine.add(request, partial(self._hear, job))

    def _hear(self, job: Job, request: Request, event: Event | Progress | Exception) -> None:
        try:
            if isinstance(event, Exception):
                raise event
            pieces = self._app.service.pieces(job, request, event)
            if isinstance(pieces, Request):
                self._log.update(tries=2)
                return self._run(job, pieces)
            for piece in pieces:
                if isinstance(piece, Reply) and self._searches.are_in(piece):
                    search = partial(self._searches.answer, piece)
                    self._in_thread(search, partial(self._after_search, request, piece))
                else:
                    self._send(request, piece)
        except Exception as error:
            self.end(error)

    def _after_search(self, request: Request, reply: Reply, sequel: Sequel) -> None:
        for found in sequel.found:
            self._send(request, found)
        if sequel.job:
            self._run(sequel.job, *sequel.job.requests)
        else:
            self._send(request, reply)

    def _send(self, request: Request, piece: Piece) -> None:
        dialect = self._dialect
        if isinstance(piece, Reply):
            piece = dialect.turns[request.copy] = self._searches.total(piece)
        self._outbox.put_nowait(dialect.event(request.copy, piece))
        if len(dialect.turns) == dialect.query.copies:
            self._note_end(request)
            self._outbox.put_nowait(dialect.closing())
            self.end()

    async def _take(self) -> str | None:
        item = await self._outbox.get()
        if isinstance(item, Exception):
            raise item
        return item

    async def _body(self) -> bytes:
        """A page can post a form or plain text to any address, but JSON only with CORS."""
        headers = self._http.headers
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            message = "Send the body as JSON, with the header Content-Type: application/json."
            raise ApiError(415, message, code="unsupported_media_type")
        message = f"The body is over the limit of {MAX_BODY:,} bytes. Send fewer messages or tools."
        too_large = ApiError(413, message, code="request_too_large")
        if int(headers.get("content-length", 0)) > MAX_BODY:
            raise too_large
        body = bytearray()
        async for chunk in self._http.stream():
            body += chunk
            if len(body) > MAX_BODY:
                raise too_large
        return bytes(body)

    async def _end_at_hang_up(self) -> None:
        """After the body, the only message left comes when the client goes or the reply ends."""
        while (await self._http.receive())["type"] != "http.disconnect":
            pass
        self.end(ClientDisconnect())

    async def _stream(self, text: str | None) -> AsyncIterator[str]:
        try:
            while text is not None:
                yield text
                try:
                    async with asyncio.timeout(KEEP_ALIVE) as silence:
                        text = await self._take()
                except TimeoutError:
                    if not silence.expired():  # It is the turn's own failure.
                        raise
                    self._outbox.put_nowait(self._dialect.keep_alive())  # Events have an order.
                    text = await self._take()
        except asyncio.CancelledError:
            self._failure(ClientDisconnect())
            raise
        except Exception as error:
            yield self._dialect.failure(self._failure(error))

    def _note_end(self, request: Request) -> None:
        turns = [turn for _, turn in sorted(self._dialect.turns.items())]
        counts = token_counts(request, self._dialect.turns)
        finish = ["rejected" if turn.refusal else turn.finish for turn in turns]
        self._log.update(cached=counts.cached, completion=counts.written, finish=finish)
        if rejected := [call.reason for turn in turns for call in turn.rejected]:
            self._log.update(rejected=rejected)
        if any(turn.usage and turn.usage.spliced for turn in turns):
            self._log.update(cache="spliced")

    def _failure(self, error: Exception) -> ApiError:
        """What the client is told of an exception. It is noted in the log."""
        match error:
            case ApiError():
                failure = error
            case ClientDisconnect():  # Only the log sees it. The status is nginx's.
                failure = ApiError(499, "The client hung up.", code="hung_up")
            case Refusal(status=400 | 413 | 422):  # After a 502, a client would try again in vain.
                failure = ApiError(400, str(error), code="upstream_refused")
            case MaskingError() if self._app.upstream:
                failure = ApiError(502, str(error), code="upstream_failed")
            case MaskingError():
                failure = ApiError(500, str(error), code="generation_failed")
            case _:  # The exception's own message may quote the request.
                kind, trace = type(error).__name__, traceback.format_tb(error.__traceback__)
                log.error("%s at\n%s", kind, "".join(trace).rstrip())
                message = f"The server failed with a {kind}. See its log."
                failure = ApiError(500, message, code="internal_error")
        note_error(failure, self._http.scope)
        return failure


class _Count(_Exchange):
    """A request for the length of its prompt."""

    def _read(self, body: bytes) -> None:
        service, tenant = self._app.service, self._http.scope["tenant"]
        self._dialect = counting = CountTokens(body, service.name, Caller(tenant, self._app.store))
        counting.tokens = service.count(counting.query, tenant)

    def _start(self, _: Any) -> None:
        self._outbox.put_nowait("")
        self.end()


async def _constant(body: object, _: HttpRequest) -> Response:
    return json_response(body)


async def _no_route(http: HttpRequest, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    paths = ", ".join(one.path for one in DIALECTS)
    message = (
        f"{error.detail}. This server has POST {paths}, GET /v1/models and GET /health. End the "
        "base URL in /v1 for OpenAI's clients, and before it for Anthropic's."
    )
    return error_response(ApiError(error.status_code, message), http.scope)


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Try again later.", code="shutting_down")
