"""Drive any MCP server over stdio. It needs the official SDK: pip install '.[mcp]'

python examples/mcp_agent.py "How many bolts are in stock?" python examples/stock_server.py
"""

import argparse
import asyncio
from collections.abc import Sequence
from typing import Any

from mcp import Client, StdioServerParameters
from transformers import AutoModelForCausalLM, AutoTokenizer

from masking import Conversation, ToolCall, ToolMask, mcp_tools
from masking.agent import Observation


async def work(model: Any, tokenizer: Any, task: str, command: Sequence[str]) -> Conversation:
    async with Client(StdioServerParameters(command=command[0], args=[*command[1:]])) as client:
        # Under a prefix, one pattern selects this server's tools: Choice.auto("mcp_*").
        tools = await mcp_tools(client, prefix="mcp_")
        safe = {tool.name for tool in tools if not tool.destructive}

        def approve(call: ToolCall) -> bool | str:
            return call.name in safe or input(f"Run {call.name}({call.arguments})? [y/n] ")

        conversation = Conversation(model, ToolMask(tokenizer, tools))
        conversation.add_user(task)
        outcome = await conversation.arun(tools, max_steps=10, approve=approve, on_event=show)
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
