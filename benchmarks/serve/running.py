"""The real server, on loopback, in a thread of this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

from masking.endpoint.server import HttpServer, base_url, listen


@contextmanager
def running(server: HttpServer) -> Iterator[str]:
    """Gives the base URL."""
    listener = listen("127.0.0.1", 0, None)
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield base_url(listener)
    finally:
        server.should_exit = True
        thread.join()
