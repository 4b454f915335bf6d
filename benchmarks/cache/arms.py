"""Four ways to drive the same run. Each has one KV cache, and reuses all of it that still fits."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from benchmarks.cache.workload import SYSTEM, TASK, TOOLS, Step
from masking import Choice, Conversation, Local, ToolMask, Turn
from masking.agent import Tokens
from masking.engine.builder import build_requests
from masking.engine.core import CacheKey, DraftBudget, Pin
from masking.mask import parts_of
from masking.prompt.messages import read_messages

Arm = Callable[[Any, Any, Sequence[Step]], Iterator[tuple[Tokens, list[int], Turn]]]
"""Takes a model, its tokenizer and the steps. Gives each step's counts, prompt and turn."""


def _conversation(
    model: Any, tokenizer: Any, steps: Sequence[Step], *, focus: bool
) -> Iterator[tuple[Tokens, list[int], Turn]]:
    """A choice masks the tools that aren't allowed. Under focus they aren't listed either."""
    conversation = Conversation(model, ToolMask(tokenizer, TOOLS, focus=focus), system=SYSTEM)
    conversation.add_user(TASK)
    for step in steps:
        turn = conversation.step(Choice.specified(*step.allowed), do_sample=False)
        yield conversation.stats.steps[-1], conversation.ids[: -len(turn.ids)], turn
        conversation.observe(turn.calls[0], step.result)


def _rendered_anew(
    model: Any, tokenizer: Any, steps: Sequence[Step], *, remove: bool
) -> Iterator[tuple[Tokens, list[int], Turn]]:
    """The prompt lists only the allowed tools, or else it starts with the time."""

    @cache
    def mask_of(names: tuple[str, ...] | None) -> ToolMask:
        return ToolMask(tokenizer, [t for t in TOOLS if names is None or t["name"] in names])

    # As in a conversation: one cache, and a budget for drafts.
    local, key, budget = Local(model, cache_bytes=0), CacheKey(pin=Pin()), DraftBudget(32)
    messages: list[dict[str, Any]] = [{"role": "user", "content": TASK}]
    for n, step in enumerate(steps):
        mask = mask_of(step.allowed if remove else None)
        minutes, seconds = divmod(7 * n, 60)
        system = SYSTEM if remove else f"The time is 09:{minutes:02}:{seconds:02}. {SYSTEM}"
        history = read_messages([{"role": "system", "content": system}, *messages])
        turns, greedy = [(history, Choice.specified(*step.allowed))], {"do_sample": False}
        requests = build_requests(
            local, parts_of(mask), turns, greedy, key=key, draft_budget=budget
        )
        *_, (request, turn) = local.engine().run(requests)
        prompt = request.prompt
        assert isinstance(turn, Turn) and turn.usage
        reused = turn.usage.cached_tokens
        yield Tokens(len(prompt) - reused, reused, len(turn.ids)), prompt, turn
        messages += [turn.to_message(), {"role": "tool", "content": step.result}]


ARMS: dict[str, Arm] = {
    "mask": partial(_conversation, focus=False),
    "focus": partial(_conversation, focus=True),
    "remove": partial(_rendered_anew, remove=True),
    "timestamp": partial(_rendered_anew, remove=False),
}
