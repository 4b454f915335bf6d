"""What every HTTP request passes: the check of who may ask, and the line in the log."""

import json
import logging
import time
from collections.abc import Sequence
from hmac import compare_digest
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from masking.backends.remote.transport import is_loopback
from masking.endpoint.errors import ApiError
from masking.endpoint.messages import Messages

log = logging.getLogger("masking.serve")

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Gate:
    """ASGI middleware. A route adds to the line in the log through the dict `scope["log"]`.

    The key that a client sends, as a bearer token or as `x-api-key`, is its `scope["tenant"]`.

    Args:
        keys: a client must send one of these. With none, any key will do, but only a request that
            is addressed to loopback gets in. A web page can point its own name at 127.0.0.1, but
            its requests then still carry that name as their `Host`.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._keys = app, [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500
        facts = scope["log"] = {}

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            headers = Headers(scope=scope)
            scope["tenant"] = self._tenant(headers)
            refusal = self._refusal(headers, scope["path"], scope["tenant"])
            app = error_response(refusal, scope) if refusal else self._app
            await app(scope, receive, send_and_note)
        finally:
            if scope["path"] != "/health" or status != 200:
                words = [f"{name}={_word(value)}" for name, value in facts.items() if value != []]
                seconds = f"seconds={time.perf_counter() - start:.2f}"
                line = [scope["method"], _word(scope["path"]), str(status), *words, seconds]
                log.info(" ".join(line))

    def _tenant(self, headers: Headers) -> str:
        """Empty if it sends no key, or none of ours."""
        login = headers.get("authorization", "")
        scheme, _, token = login.partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        other = headers.get("x-api-key", "")
        if not self._keys:  # Either may be the one that tells two clients apart.
            return "\n".join(dict.fromkeys(filter(None, (bearer or login, other))))
        for sent in bearer, other:
            if any(compare_digest(sent.encode(), key) for key in self._keys):
                return sent
        return ""

    def _refusal(self, headers: Headers, path: str, tenant: str) -> ApiError | None:
        if not self._keys:
            host = headers.get("host", "")
            name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            message = (
                "Without a key, this server answers only to localhost. Use that in the URL, or "
                "start it with MASKING_SERVE_KEY."
            )
            return None if is_loopback(name) else ApiError(403, message, code="invalid_host")
        if tenant or path == "/health":
            return None
        message = "The API key is wrong or missing. Send one of the server's MASKING_SERVE_KEY."
        return ApiError(401, message, code="invalid_api_key")


def json_response(body: Any, status: int = 200) -> Response:
    """In ASCII, since an error may quote half a surrogate pair, which UTF-8 can't hold."""
    return Response(json.dumps(body), status, _HEADERS.get(status), "application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    note_error(error, scope)
    is_anthropics = scope["path"].startswith(Messages.path)
    return json_response(Messages.error(error) if is_anthropics else error.body(), error.status)


def note_error(error: ApiError, scope: Scope) -> None:
    """An error's message may quote the request, so it stays out of the log."""
    scope["log"].update(error=error.code or [], param=error.param or [])


def _word(value: object) -> str:
    """A value that a client may have chosen, kept short and on one line."""
    if isinstance(value, list):
        return ",".join(map(_word, value[:10])) + (",..." if value[10:] else "")
    return ascii(str(value)[:60])[1:-1].replace(" ", r"\x20")
