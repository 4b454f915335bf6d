"""The routes."""

from __future__ import annotations

import asyncio
import json
import time
import traceback
from collections.abc import AsyncIterator, Iterable

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from masking.backends.remote.transport import Refusal
from masking.endpoint.errors import ApiError
from masking.endpoint.gate import Gate, error_response, json_response, log, note_error
from masking.endpoint.reply import Json, Reply
from masking.endpoint.scheduler import Run, Scheduler
from masking.endpoint.service import Service
from masking.errors import MaskingError

MAX_BODY = 2**22
KEEP_ALIVE = 5.0  # The longest silence in a stream, in seconds.


def make_app(service: Service, scheduler: Scheduler, key: str | None) -> ASGIApp:
    # FastAPI's own pages of documentation would load scripts from the internet.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    model = {"id": service.name, "object": "model", "created": int(time.time())}
    model |= {"owned_by": "masking", "max_model_len": service.window}

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return json_response(model)  # As in a completion, any name means the one that we serve.

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        return await _Exchange(request, service).respond(scheduler)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"{error.detail}. This server has POST /v1/chat/completions, GET /v1/models and "
            "GET /health. End the base URL in /v1, and have the client use chat completions."
        )
        return error_response(ApiError(error.status_code, message), request.scope)

    return Gate(app, key)


class _Exchange:
    """One request for a completion, from its body to the end of its reply."""

    def __init__(self, request: Request, service: Service) -> None:
        self._request, self._service, self._log = request, service, request.scope["log"]

    async def respond(self, scheduler: Scheduler) -> Response:
        try:
            run = scheduler.start(self._service.prepare, await self._body())
            self._watcher = asyncio.create_task(self._stop_at_hang_up(run))
            job = await run.job()
            reply = Reply(job, self._service.name)
            self._log.update(prompt=reply.usage()["prompt_tokens"], ignored=job.request.ignored())
            if job.request.stream:
                headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
                return StreamingResponse(
                    self._stream(run, reply), 200, headers, "text/event-stream"
                )
            while piece := await run.piece():
                reply.add(piece)
            self._note_end(reply)
            return json_response(reply.whole())
        except Exception as error:
            return error_response(self._as_api_error(error), self._request.scope)

    async def _body(self) -> bytes:
        """A page can post a form or plain text to any address, but JSON only with CORS."""
        headers = self._request.headers
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            message = "Send the body as JSON, with the header Content-Type: application/json."
            raise ApiError(415, message, code="unsupported_media_type")
        message = f"The body is over the limit of {MAX_BODY:,} bytes. Send fewer messages or tools."
        too_large = ApiError(413, message, code="request_too_large")
        if int(headers.get("content-length", 0)) > MAX_BODY:
            raise too_large
        body = bytearray()
        async for chunk in self._request.stream():
            body += chunk
            if len(body) > MAX_BODY:
                raise too_large
        return bytes(body)

    async def _stop_at_hang_up(self, run: Run) -> None:
        """After the body, the only message left comes when the client goes or the reply ends."""
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        run.stop(_hung_up())

    async def _stream(self, run: Run, reply: Reply) -> AsyncIterator[str]:
        try:
            yield _events(reply.opening())
            while True:
                try:
                    async with asyncio.timeout(KEEP_ALIVE) as silence:
                        piece = await run.piece()
                except TimeoutError:
                    if not silence.expired():  # It is the work's own failure.
                        raise
                    yield ": keep-alive\n\n"
                    continue
                if piece is None:
                    break
                yield _events(reply.add(piece))
            self._note_end(reply)
            yield _events(reply.closing()) + "data: [DONE]\n\n"
        except asyncio.CancelledError:
            note_error(_hung_up(), self._request.scope)
            raise
        except Exception as error:
            failure = self._as_api_error(error)
            note_error(failure, self._request.scope)
            yield _events([failure.body()])

    def _note_end(self, reply: Reply) -> None:
        usage = reply.usage()
        self._log.update(
            cached=usage["prompt_tokens_details"]["cached_tokens"],
            completion=usage["completion_tokens"],
            finish=[turn.finish for turn in reply.turns],
        )
        if any(turn.usage and turn.usage.spliced for turn in reply.turns):
            self._log.update(cache="spliced")

    def _as_api_error(self, error: Exception) -> ApiError:
        match error:
            case ApiError():
                return error
            case ClientDisconnect():
                return _hung_up()
            case Refusal(status=400 | 413 | 422):  # After a 502, a client would try again in vain.
                return ApiError(400, str(error), code="upstream_refused")
            case MaskingError() if self._service.upstream:
                return ApiError(502, str(error), code="upstream_failed")
            case MaskingError():
                return ApiError(500, str(error), code="generation_failed")
        # The exception's own message may quote the request.
        kind = type(error).__name__
        log.error("%s at\n%s", kind, "".join(traceback.format_tb(error.__traceback__)).rstrip())
        return ApiError(
            500, f"The server failed with a {kind}. See its log.", code="internal_error"
        )


def _hung_up() -> ApiError:
    """Only the log sees it. The status is nginx's."""
    return ApiError(499, "The client hung up.", code="hung_up")


def _events(chunks: Iterable[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
