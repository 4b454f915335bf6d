"""One request, decoded in each way from the same cached prompt."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypedDict

import torch

from benchmarks.decoding.requests import Request
from masking import Choice, ToolMask
from masking.backends.local.store import Cache
from masking.backends.session import Request as Ask
from masking.backends.transformers.backend import Transformers
from masking.backends.transformers.cache import KVCache
from masking.backends.transformers.layers import copy_past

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
    masks = {arm: ToolMask(tokenizer, request.tools) for arm in ARMS}
    prompt = masks[ARMS[0]].prompt(request.messages, CHOICE, prefill=False)["input_ids"][0].tolist()
    cache = Transformers(model, tokenizer).runner()
    with watch(model, clock) as reading:
        cache.score(prompt[:-1]).argmax().tolist()
    runs = {}
    for arm in ARMS[turn % len(ARMS) :] + ARMS[: turn % len(ARMS)]:
        with watch(model, clock) as seen:
            runs[arm] = _run(arm, masks[arm], cache, prompt), seen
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


def _run(arm: str, mask: ToolMask, cache: KVCache, prompt: list[int]) -> list[int]:
    """The ids that an arm writes after the prefill."""
    model, constraint = cache.model, mask._bind(CHOICE)
    keywords = {"max_new_tokens": LIMIT, "do_sample": False}
    if arm in ("no mask", "plain processor"):
        ids = torch.tensor([[*prompt, *constraint.prefill]], device=model.device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            cache=copy_past(cache.past),
            logits_processor=[mask.processor(CHOICE)] if arm == "plain processor" else [],
            **keywords,
        )
        return list(output[0, ids.shape[1] :].tolist())
    # What `mask.generate` runs, but on the cache that the other arms start from.
    session = Transformers(model, None).session(None, None, None)
    session.exact.cache = Cache(cache.branch(len(prompt)))
    session.spare = math.inf if arm == "mask.generate" else -math.inf
    (turn,) = session.generate([Ask(prompt, constraint)], **keywords)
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
