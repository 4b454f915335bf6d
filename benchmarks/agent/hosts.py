"""Servers that a benchmark starts on a free local port, and their clocks."""

import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from typing import NamedTuple

import httpx
import psutil

from masking.errors import MaskingError


class Host(NamedTuple):
    client: httpx.Client
    pid: int

    def cpu_time(self) -> float:
        """That of this process and the server's."""
        return time.process_time() + float(sum(psutil.Process(self.pid).cpu_times()[:2]))


def masking_serve(model: str, device: str | None) -> list[str]:
    command = [sys.executable, "-m", "masking", "serve", "--model", model]
    return [*command, *(["--device", device] if device else [])]


@contextmanager
def hosting(command: list[str]) -> Iterator[Host]:
    """Run a server that takes `--host` and `--port`, from when it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with (
        TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        try:
            while not _is_ready(client):
                if process.poll() is not None:
                    log.seek(0)
                    said = log.read()[-1000:]
                    raise MaskingError(f"{shlex.join(command)} ended before it served:\n{said}")
                time.sleep(0.1)
            yield Host(client, process.pid)
        finally:
            process.terminate()


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
