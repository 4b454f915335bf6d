"""A small MCP server for `masking chat` and mcp_agent.py to talk to."""

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("stock", log_level="CRITICAL")
READ_ONLY = ToolAnnotations(read_only_hint=True)
STOCK = {"bolts": 412, "nuts": 97, "washers": 0}


@server.tool(annotations=READ_ONLY)
def count(item: str) -> str:
    """Say how many of an item are in stock."""
    if item not in STOCK:
        raise ToolError(f"There is no {item!r}. The items are {', '.join(STOCK)}.")
    return f"{STOCK[item]} {item} are in stock."


@server.tool()
def take(item: str, amount: int) -> str:
    """Take some of an item out of the stock."""
    if not 0 < amount <= STOCK.get(item, 0):
        raise ToolError(f"Can't take {amount}. {count(item)}")
    STOCK[item] -= amount
    return f"{STOCK[item]} {item} are left."


@server.tool(annotations=READ_ONLY)
def label(item: str) -> Image:
    """Make a shelf label for an item, as a picture."""
    bars = " ".join(f"{byte:08b}" for byte in item.encode())
    return Image(data=f"P1 {8 * len(item.encode())} 1 {bars}".encode(), format="x-portable-bitmap")


if __name__ == "__main__":
    server.run()
