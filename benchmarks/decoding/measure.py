"""One request, decoded in each way from the same cached prompt."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypedDict

import torch

from benchmarks.decoding.requests import Request
from masking import Choice, Local, ToolMask, Turn
from masking.engine.builder import build_requests
from masking.engine.core import CacheKey, DraftBudget
from masking.mask import parts_of
from masking.prompt.messages import read_messages

ARMS = ("no mask", "plain processor", "forced tokens only", "mask.generate")
CHOICE = Choice.required()
LIMIT = 192

Clock: TypeAlias = Callable[[], float]


class Cost(TypedDict):
    tokens: int
    passes: int
    fed: int
    seconds: float
    same: bool
    """Whether the ids are the plain processor's."""


class Row(TypedDict):
    id: str
    prompt_tokens: int
    prompt_seconds: float
    arms: dict[str, Cost]


def measure(model: Any, tokenizer: Any, request: Request, turn: int, clock: Clock) -> Row:
    """`turn` rotates the order of the arms. Each has a new mask, and pays for its compilations."""
    masks = {arm: ToolMask(tokenizer, request.tools, faithful=False) for arm in ARMS}
    prompt = masks[ARMS[0]].prompt(request.messages, CHOICE, prefill=False)["input_ids"][0].tolist()
    runner = Local(model).runner
    cache = runner.new_cache()
    with watch(model, clock) as reading:
        runner.score(cache, prompt[:-1]).argmax().tolist()
    runs = {}
    for arm in ARMS[turn % len(ARMS) :] + ARMS[: turn % len(ARMS)]:
        local = Local(model)
        local.prefixes.insert(cache, CacheKey(), len(prompt), [], save=False)
        with watch(model, clock) as seen:
            runs[arm] = _run(arm, masks[arm], model, local, request, prompt), seen
    arms = {
        arm: Cost(
            tokens=len(ids),
            passes=len(seen.widths),
            fed=sum(seen.widths),
            seconds=seen.seconds,
            same=ids == runs["plain processor"][0],
        )
        for arm in ARMS
        for ids, seen in [runs[arm]]
    }
    return Row(id=request.id, prompt_tokens=len(prompt), prompt_seconds=reading.seconds, arms=arms)


def _run(
    arm: str, mask: ToolMask, model: Any, local: Local, request: Request, prompt: list[int]
) -> list[int]:
    """The ids that an arm writes after the prefill. `local` has the prompt cached."""
    constraint = parts_of(mask).bind(CHOICE)
    keywords = {"max_new_tokens": LIMIT, "do_sample": False}
    if arm in ("no mask", "plain processor"):
        ids = torch.tensor([[*prompt, *constraint.prefill]], device=model.device)
        cache: Any = local.prefixes.match(prompt, CacheKey()).cache
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache=cache.past,
            logits_processor=[mask.processor(CHOICE)] if arm == "plain processor" else [],
            **keywords,
        )
        return list(output[0, ids.shape[1] :].tolist())
    # What `mask.generate` runs, with a switch for drafts.
    budget = DraftBudget(math.inf if arm == "mask.generate" else -math.inf)
    turns = [(read_messages(request.messages), CHOICE)]
    requests = build_requests(local, parts_of(mask), turns, keywords, draft_budget=budget)
    *_, (_, turn) = local.engine().run(requests)
    assert isinstance(turn, Turn)
    return turn.ids[len(constraint.prefill) :]


@dataclass
class Seen:
    widths: list[int] = field(default_factory=list)
    """The tokens in each forward pass."""
    seconds: float = 0


@contextmanager
def watch(model: Any, clock: Clock) -> Iterator[Seen]:
    seen, embedding = Seen(), model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, ids: seen.widths.append(ids[0].numel())):
        start = clock()
        yield seen
        seen.seconds = round(clock() - start, 4)
