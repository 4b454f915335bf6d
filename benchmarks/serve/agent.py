"""An agent on OpenAI's Agents SDK, which prints the tokens of each of its requests as JSON.

It imports nothing of this project, so that it can run in an environment of its own:

    python agent.py URL STEPS same|new
"""

import json
import sys
from contextlib import suppress
from typing import Any

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelSettings,
    OpenAIChatCompletionsModel,
    RunHooks,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI


def main(url: str, steps: int, new_lists: bool) -> None:
    requests: list[dict[str, int]] = []
    page = 0

    class Count(RunHooks):  # type: ignore[misc]
        async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
            usage = response.usage
            cached = usage.input_tokens_details.cached_tokens
            requests.append({"prompt": usage.input_tokens, "cached": cached})

    def next_page() -> str:
        """Read the next page of the stock report."""
        nonlocal page
        page += 1
        return f"Page {page} of {steps}: aisle {page} holds {37 * page % 101} crates."

    def only_at(step: int) -> Any:
        name = f"read_page_{step + 1}"
        return function_tool(next_page, name_override=name, is_enabled=lambda *_: page == step)

    set_tracing_disabled(True)
    agent = Agent(
        name="Clerk",
        instructions="Read one page at a time.",
        model=OpenAIChatCompletionsModel("any", AsyncOpenAI(base_url=url, api_key="none")),
        tools=[*map(only_at, range(steps))] if new_lists else [function_tool(next_page)],
        model_settings=ModelSettings(tool_choice="required", parallel_tool_calls=False),
        reset_tool_choice=False,
    )
    with suppress(MaxTurnsExceeded):
        Runner.run_sync(agent, "Count the crates in stock.", max_turns=steps, hooks=Count())
    print(json.dumps(requests))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "new")
