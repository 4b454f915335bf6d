"""A conversation's decoding against the plain processor's, from the same cache at every step."""

from collections.abc import Callable
from typing import Any, TypedDict

import torch

from benchmarks.agent.arms import LIMIT, choice_of
from benchmarks.agent.workload import SYSTEM, Task
from benchmarks.decoding.measure import watch
from masking import Conversation, Local, ToolMask
from masking.engine.core import CacheKey
from masking.engine.sequence import EARNED
from masking.mask import parts_of

OURS, PLAIN = "Conversation", "plain processor"


class Cost(TypedDict):
    seconds: float
    passes: int
    fed: int


class Decoding(TypedDict):
    steps: list[dict[str, Cost]]
    same: int
    """In how many steps both wrote the same ids."""
    fed: int
    """All tokens that the conversation's model computed, prompts and refused drafts included."""
    context: int


def compare(model: Any, tokenizer: Any, task: Task, clock: Callable[[], float]) -> Decoding:
    """Each has a mask of its own, and so pays for its own compilations."""
    mask, plain_mask = (ToolMask(tokenizer, task.catalog) for _ in range(2))
    local = Local(model, cache_bytes=0)
    conversation = Conversation(local, mask, system=SYSTEM)
    key = CacheKey(pin=(pin := conversation._pin))
    result = Decoding(steps=[], same=0, fed=0, context=0)
    keywords: dict[str, Any] = {"max_new_tokens": LIMIT, "do_sample": False}
    for step in task.steps:
        conversation.add_user(step.request)
        choice, prompt = choice_of(step), conversation._context.transcript.prompt()
        # The prompt is read beforehand. The step's budget for drafts stays what it would be.
        cache: Any = local.prefixes.match(prompt, key).cache
        unread = prompt[len(cache) : -1]
        local.runner.score(cache, unread).argmax().item()
        local.prefixes.insert(cache, key, len(prompt), [pin], save=False)
        conversation._draft_budget.tokens += EARNED * len(unread)
        result["fed"] += len(unread)
        ids = torch.tensor(
            [[*prompt, *parts_of(plain_mask).bind(choice).prefill]], device=model.device
        )
        with watch(model, clock) as plain:
            (output,) = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                cache=cache.fork().past,
                logits_processor=[plain_mask.processor(choice)],
                **keywords,
            ).tolist()
        with watch(model, clock) as ours:
            turn = conversation.step(choice, **keywords)
        for call in turn.calls:
            conversation.observe(call, step.result)
        result["steps"].append(
            {
                name: Cost(seconds=seen.seconds, passes=len(seen.widths), fed=sum(seen.widths))
                for name, seen in [(PLAIN, plain), (OURS, ours)]
            }
        )
        result["same"] += turn.ids == output[len(prompt) :]
        result["fed"] += sum(ours.widths)
        result["context"] = len(prompt) + len(turn.ids)
    return result
