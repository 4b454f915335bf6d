"""`mcp_tools`: an MCP server's tools, each with the function that calls it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from masking.errors import MaskingError
from masking.tools.catalog import MAX_TOOLS, Tool
from masking.tools.files import load_tools

if TYPE_CHECKING:
    from mcp import Client, ClientSession


async def mcp_tools(client: Client | ClientSession, prefix: str = "") -> list[Tool]:
    """All tools of a connected client or session. Give them to `ToolMask`, and then to `arun`.

    `prefix` goes before each name, as in `load_tools`.
    """
    from mcp.types import PaginatedRequestParams

    if not hasattr(client, "call_tool"):
        raise MaskingError(f"mcp_tools takes an mcp.Client or ClientSession, not {client!r:.60}.")
    listed: list[Any] = []
    cursors: list[str | None] = [None]
    while True:
        params = PaginatedRequestParams(cursor=cursors[-1])
        page = await _session(client).list_tools(params=params)
        listed += page.tools
        if not page.next_cursor:
            break
        if page.next_cursor in cursors or max(len(listed), len(cursors)) > MAX_TOOLS:
            raise MaskingError(
                f"The MCP server's list of tools doesn't end: it goes on after {len(listed):,}, "
                f"with the cursor {page.next_cursor!r:.60}."
            )
        cursors.append(page.next_cursor)
    tools = load_tools(listed, prefix)
    return [replace(tool, function=_caller(client, tool.original_name)) for tool in tools]


def is_disconnection(error: object) -> bool:
    """Whether this is what the SDK raises once a server is gone, and will raise for every call."""
    kind = type(error)
    is_fatal = kind.__name__ in ("ConnectionClosedError", "SessionNotFoundError")
    return is_fatal and kind.__module__.startswith("mcp.")


def _caller(client: Client | ClientSession, name: str) -> Any:
    from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError
    from mcp.types import CONNECTION_CLOSED

    async def call(**arguments: Any) -> object:
        try:
            _session(client)
        except MaskingError as error:
            raise ConnectionClosedError(CONNECTION_CLOSED, str(error)) from None
        try:
            return await client.call_tool(name, arguments)
        except RequestTimeoutError as error:
            raise MaskingError(
                f"{error}. It may have run, so check before you repeat it."
            ) from None

    return call


def _session(client: Client | ClientSession) -> Any:
    try:
        return getattr(client, "session", client)
    except RuntimeError:
        raise MaskingError("The MCP client isn't connected. Use it inside `async with`.") from None
