"""An MCP server that lists one tool a page. Its tools tell its environment, wait, or kill it."""

import os

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

HINTS = {"look": {"readOnlyHint": True}, "add": {"destructiveHint": False}, "die": {}, "wait": {}}
TOOLS = [
    types.Tool(name=name, input_schema={"type": "object", "properties": {}}, annotations=hints)
    for name, hints in HINTS.items()
]


async def list_tools(_, params):
    page = int((params and params.cursor) or 0)
    more = str(page + 1) if TOOLS[page + 1 :] else None
    return types.ListToolsResult(tools=[TOOLS[page]], next_cursor=more)


async def call_tool(_, params):
    if params.name == "die":
        os._exit(1)
    if params.name == "wait":
        await anyio.sleep_forever()
    text = f"{params.name} ran in {os.environ.get('SHOP', 'no shop')}"
    return types.CallToolResult(content=[types.TextContent(text=text)])


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main)
