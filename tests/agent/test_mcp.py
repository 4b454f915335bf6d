"""`mcp_tools`, against the official SDK's servers."""

import asyncio
import pickle
import sys

import pytest
from mcp import Client, StdioServerParameters, types
from mcp.server import Server

from masking import MaskingError, ToolMask, load_tools, mcp_tools
from tests import support
from tests.agent import mcp_server
from tests.agent.support import results, scripted
from tests.support import call


def asking(tools, *names):
    mask = ToolMask(support.tokenizer("bytes"), tools)
    return scripted("\n".join(call(name, {}) for name in names), "Done.", mask=mask)


@pytest.mark.parametrize("session", [False, True])
def test_all_pages_come_with_their_hints_and_functions(session):
    async def main():
        async with Client(mcp_server.server) as client:
            tools = await mcp_tools(client.session if session else client, prefix="b_")
            tools = load_tools(tools, prefix="a_")
            conversation = asking(tools, "a_b_look", "a_b_add")
            await conversation.arun(tools)
            return tools, conversation

    tools, conversation = asyncio.run(main())
    assert [(tool.name, tool.read_only, tool.destructive) for tool in tools] == [
        *(("a_b_look", True, False), ("a_b_add", False, False)),
        *(("a_b_die", False, True), ("a_b_wait", False, True)),
    ]
    assert results(conversation) == ["look ran in no shop", "add ran in no shop"]
    assert pickle.loads(pickle.dumps(tools)) == tools
    with pytest.raises(MaskingError, match="is closed"):
        asyncio.run(asking(tools, "a_b_look").arun(tools))


def test_a_server_that_dies_ends_the_run_with_an_error():
    async def main():
        command = StdioServerParameters(command=sys.executable, args=[mcp_server.__file__])
        async with Client(command) as client:
            tools = await mcp_tools(client)
            conversation = asking(tools, "die", "look")
            for name in "die", "look":
                with pytest.raises(MaskingError, match=f"server of '{name}' is closed"):
                    await conversation.arun(tools)
            return conversation

    assert "may have run" in results(asyncio.run(main()))[0]


def test_a_list_without_an_end_is_refused():
    async def endless(*_):
        return types.ListToolsResult(tools=[], next_cursor="again")

    async def main():
        async with Client(Server("endless", on_list_tools=endless)) as client:
            with pytest.raises(MaskingError, match="doesn't end"):
                await mcp_tools(client)
        with pytest.raises(MaskingError, match="async with"):
            await mcp_tools(client)

    asyncio.run(main())
