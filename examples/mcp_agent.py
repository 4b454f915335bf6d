"""Drive any MCP server over stdio. It needs the official SDK: pip install mcp

python examples/mcp_agent.py "How many bolts are in stock?" python examples/stock_server.py
"""

import argparse
import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from mcp import Client, StdioServerParameters
from mcp.types import CallToolResult, Tool
from transformers import AutoModelForCausalLM, AutoTokenizer

from masking import Conversation, ToolMask, load_tools
from masking.agent import Observation


async def list_tools(client: Client) -> list[Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def remote(client: Client, name: str) -> Callable[..., Awaitable[CallToolResult]]:
    return lambda **arguments: client.call_tool(name, arguments)


async def work(model: Any, tokenizer: Any, task: str, command: Sequence[str]) -> Conversation:
    async with Client(StdioServerParameters(command=command[0], args=[*command[1:]])) as client:
        # Under a prefix, one pattern selects this server's tools: Choice.auto("mcp_*").
        tools = load_tools(await list_tools(client), prefix="mcp_")
        functions = {tool.name: remote(client, tool.original_name) for tool in tools}
        conversation = Conversation(model, ToolMask(tokenizer, tools))
        conversation.add_user(task)
        outcome = await conversation.arun(functions, max_steps=10, on_event=show)
    print(f"answer  {outcome.text}\nended   {outcome.reason}\n{conversation.stats}")
    return conversation


def show(event: object) -> None:
    if isinstance(event, Observation):
        print(f"called  {event.call.name}({event.call.arguments})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("task")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="starts the server")
    args = parser.parse_args()
    if not args.command:
        parser.error("give the command that starts the server")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    asyncio.run(work(model, AutoTokenizer.from_pretrained(args.model), args.task, args.command))
