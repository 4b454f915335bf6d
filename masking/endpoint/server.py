"""The app on a socket, and its orderly end."""

from __future__ import annotations

import asyncio
import socket

import uvicorn

from masking.backends.remote.transport import is_loopback
from masking.endpoint.app import App
from masking.endpoint.gate import Gate
from masking.endpoint.service import Service
from masking.errors import MaskingError

GRACE = 4.0  # The seconds that requests get to finish after SIGTERM.


def listen(host: str, port: int, key: str | None) -> socket.socket:
    """A socket that queues connections from now on, while the model loads."""
    if key is None and not is_loopback(host):
        raise MaskingError(
            f"On {host!r}, other machines could use the model. Set MASKING_SERVE_KEY to a secret "
            "that clients must send as their API key, or leave --host out."
        )
    if not all(one and one.isascii() and one.isprintable() for one in _keys(key)):
        raise MaskingError(
            "MASKING_SERVE_KEY is a key, or several with commas between them. Each must be "
            "printable ASCII, to fit in an HTTP header, and none may be empty."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        cause = str(error).partition(" (while")[0].rstrip(".")
        raise MaskingError(
            f"Can't listen on {host}, port {port}: {cause}. Give another --host or --port."
        ) from None
    # asyncio does this only for sockets of its own. Without it, each reply waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _keys(key: str | None) -> list[str]:
    return [] if key is None else [one.strip() for one in key.split(",")]


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


class HttpServer(uvicorn.Server):
    """`run([listener])` serves until a signal comes, or until `should_exit` is set."""

    def __init__(self, service: Service, key: str | None) -> None:
        self._app = App(service)
        config = uvicorn.Config(
            Gate(self._app.asgi, _keys(key)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            # Clients drop an idle connection after 5 s, as uvicorn would, and the two would race.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=int(GRACE) + 2,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(self._app.close(GRACE), super().shutdown(sockets))
