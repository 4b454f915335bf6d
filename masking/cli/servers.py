"""The MCP servers of `masking chat`: reading which are wanted, and connecting to them."""

from __future__ import annotations

import asyncio
import logging
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx2
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel, ConfigDict, ValidationError

from masking.backends.remote.transport import avoids_proxy
from masking.cli.setup import printable, progress
from masking.errors import MaskingError
from masking.tools.catalog import Tool
from masking.tools.files import read_json
from masking.tools.mcp import mcp_tools

_START_SECONDS = 120  # `npx` and `uvx` may first download the server.
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class Entry(BaseModel):
    """One server, with the fields that MCP clients have in their configuration files."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""
    description: str = ""
    disabled: bool = False

    @property
    def label(self) -> str:
        """Its name in messages. Arguments and a URL's other parts may hold a key."""
        return printable(self.command or urlsplit(self.url).netloc.rpartition("@")[2])


def read_servers(specs: list[str], config: str | None) -> list[tuple[str, Entry]]:
    """Each server, with the prefix for its tools."""
    servers = [] if config is None else _read_config(config)
    for spec in specs:
        named = re.match(r"([\w.-]+)=", spec)
        prefix, text = (named[1], spec[named.end() :]) if named else ("", spec)
        try:
            command, *args = shlex.split(text, posix=os.name != "nt")
        except ValueError:
            raise MaskingError("--mcp takes a URL, or a command with its quotes closed.") from None
        is_url = re.match("https?://", text)
        servers.append((prefix, Entry(url=text) if is_url else Entry(command=command, args=args)))
    return servers


def _read_config(path: str) -> list[tuple[str, Entry]]:
    body = read_json(path, quote=False)
    listed = body.get("mcpServers", body.get("servers")) if isinstance(body, dict) else None
    if not isinstance(listed, dict):
        raise MaskingError(f'{path} lists no servers. Write {{"mcpServers": {{name: server}}}}.')
    entries = {}
    for name, given in listed.items():
        where = f"{path}: server {name!r}"
        if isinstance(given, dict) and given.get("disabled") is True:
            continue
        try:
            entries[name] = entry = Entry.model_validate(_expanded(given, where))
        except ValidationError as error:
            first = error.errors()[0]
            place = "/".join(map(str, first["loc"]))
            raise MaskingError(f"{where} can't be read at /{place}: {first['msg']}.") from None
        if bool(entry.command) == bool(entry.url):
            raise MaskingError(f"{where} needs either a command or a url.")
    return [(f"{name}_" if len(entries) > 1 else "", entry) for name, entry in entries.items()]


def _expanded(value: Any, where: str) -> Any:
    """`value` with each `${NAME}` or `${NAME:-default}` taken from the environment."""

    def look_up(found: re.Match[str]) -> str:
        if (text := os.environ.get(found[1], found[2])) is None:
            raise MaskingError(f"{where} needs the environment variable {found[1]}. Set it.")
        return text

    if isinstance(value, dict):
        return {key: _expanded(inner, where) for key, inner in value.items()}
    if isinstance(value, list):
        return [_expanded(inner, where) for inner in value]
    return _VARIABLE.sub(look_up, value) if isinstance(value, str) else value


class _OneLine(logging.Handler):
    """Shows what the SDK logs, such as a server's stray output, without the traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"masking: warning: {printable(record.getMessage())}", file=sys.stderr)


@contextmanager
def connected(servers: list[tuple[str, Entry]]) -> Iterator[list[Tool]]:
    """Their tools, with blocking functions, so that the main thread is left to take Ctrl-C."""
    with start_blocking_portal() as portal, ExitStack() as stack:
        tools, log, handler = [], logging.getLogger("mcp"), _OneLine(logging.WARNING)
        log.addHandler(handler)
        stack.callback(log.removeHandler, handler)
        for prefix, entry in servers:
            progress(f"Connecting to {entry.label}")
            connection = portal.wrap_async_context_manager(_connect(prefix, entry))
            try:
                tools += connection.__enter__()
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                said = str(error).partition(" for url ")[0]  # The URL may hold a key.
                cause = printable(said or type(error).__name__).rstrip(".")
                raise MaskingError(f"Can't use the MCP server {entry.label}: {cause}.") from None
            # Our own errors mustn't pass through the SDK's task groups, which would wrap them.
            stack.callback(connection.__exit__, None, None, None)
        yield [replace(t, function=_blocking(portal, t.function)) for t in tools]


@asynccontextmanager
async def _connect(prefix: str, entry: Entry) -> AsyncIterator[list[Tool]]:
    async with AsyncExitStack() as stack:
        server: Any
        if entry.command:
            fields = entry.model_dump(include={"command", "args", "env", "cwd"})
            server = StdioServerParameters(**fields)
        elif entry.type == "sse":
            server = sse_client(entry.url, httpx_client_factory=lambda *_, **__: _http(entry))
        else:
            http = await stack.enter_async_context(_http(entry))
            server = streamable_http_client(
                entry.url, http_client=http, keep_open_on_network_error=True
            )
        async with asyncio.timeout(_START_SECONDS):
            tools = await mcp_tools(await stack.enter_async_context(Client(server)), prefix)
        yield tools


def _http(entry: Entry) -> httpx2.AsyncClient:
    direct = avoids_proxy(entry.url, has_secret=True)  # Some servers take their key in the path.
    return httpx2.AsyncClient(
        headers=entry.headers,
        timeout=httpx2.Timeout(30, read=None),
        transport=httpx2.AsyncHTTPTransport() if direct else None,
    )


def _blocking(portal: BlockingPortal, function: Any) -> Callable[..., object]:
    def call(**arguments: Any) -> object:
        future = portal.start_task_soon(partial(function, **arguments))
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, this tells the server to stop.

    return call
