"""A small MCP server for mcp_agent.py to talk to."""

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("stock", log_level="CRITICAL")
STOCK = {"bolts": 412, "nuts": 97, "washers": 0}


@server.tool()
def count(item: str) -> str:
    """Say how many of an item are in stock."""
    if item not in STOCK:
        raise ToolError(f"There is no {item!r}. The items are {', '.join(STOCK)}.")
    return f"{STOCK[item]} {item} are in stock."


@server.tool()
def label(item: str) -> Image:
    """Make a shelf label for an item, as a picture."""
    bars = " ".join(f"{byte:08b}" for byte in item.encode())
    return Image(data=f"P1 {8 * len(item.encode())} 1 {bars}".encode(), format="x-portable-bitmap")


if __name__ == "__main__":
    server.run()
