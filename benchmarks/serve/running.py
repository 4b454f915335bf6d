"""The real server, on loopback, in a thread of this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from masking.endpoint.server import HttpServer, base_url, listen
from masking.endpoint.service import Service


@contextmanager
def running(service: Service, key: str | None = None) -> Iterator[str]:
    """Gives the base URL."""
    server, listener = HttpServer(service, key), listen("127.0.0.1", 0, key)
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield base_url(listener)
    finally:
        server.should_exit = True
        thread.join()
