"""The three measurements: tokens and cost, time to first token, and our own time per step."""

import platform
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from tqdm import tqdm
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.cache.arms import ARMS
from benchmarks.cache.scripted import Script
from benchmarks.cache.workload import SYSTEM, TASK, TOOLS, Step
from masking import Choice, Conversation, ToolMask, Turn
from masking.agent import Tokens
from masking.agent.stats import total
from masking.tokenizer.vocabulary import shared_length


def tokens(tokenizer: Any, steps: Sequence[Step], names: Iterable[str] = ARMS) -> dict[str, Any]:
    """Each arm's token counts. They don't depend on the weights, so a tiny model stands in."""
    arms = {}
    for name in names:
        model, counts, ideal = _stand_in(tokenizer), [], []
        past: list[list[int]] = []
        with _scripted(model, tokenizer, steps) as script:
            run = _run(name, model, tokenizer, steps, script)
            for step, (count, prompt, turn) in zip(steps, run, strict=True):
                if tokenizer.decode(turn.ids[:-1]) != step.turn:
                    raise RuntimeError(f"The model left the script in the arm {name!r}.")
                # A server can keep every earlier context, not just the last one.
                held = max((shared_length(prompt, p) for p in past), default=0)
                ideal.append(Tokens(len(prompt) - held, held, count.written))
                past.append(prompt + turn.ids[:-1])
                counts.append(count)
        arms[name] = {
            **_summary(counts),
            "context": len(past[-1]) + 1,
            "fed": script.fed,
            "keeping_every_prefix": _summary(ideal),
            "steps": [[count.computed, count.reused, count.written] for count in counts],
        }
    changes = sum(a.allowed != b.allowed for a, b in pairwise(steps))
    return {"subset_changes": changes, "arms": arms}


def latency(model: Any, tokenizer: Any, steps: Sequence[Step]) -> dict[str, Any]:
    """Seconds from asking for each step until the logits of its first token are there."""
    passes: list[tuple[int, float]] = []  # The cache's length after each pass, and the time.

    def clock(_: Any, __: Any, kwargs: dict[str, Any], output: Any) -> None:
        output.logits[0, -1, 0].item()  # Waits for an accelerator.
        passes.append((kwargs["cache"].get_seq_length(), time.perf_counter()))

    with torch.no_grad():
        model(torch.arange(64, device=model.device)[None])  # Pages the weights in.
    tokens(tokenizer, steps[:1])  # Builds what all masks over a tokenizer share.
    seconds: dict[str, list[float]] = {name: [] for name in ARMS}
    timed = model.register_forward_hook(clock, with_kwargs=True)
    with _scripted(model, tokenizer, steps) as script, timed:
        for name in ARMS:
            started = time.perf_counter()
            for _, prompt, _ in _run(name, model, tokenizer, steps, script):
                first = next(at for length, at in passes if length >= len(prompt))
                seconds[name].append(round(first - started, 3))
                passes.clear()
                started = time.perf_counter()
    return {"seconds": seconds, **_conditions()}


def overhead(tokenizer: Any, steps: Sequence[Step]) -> dict[str, Any]:
    """The CPU time of `step` and `observe`, less the forward passes, in each tenth of a run."""
    model, own, outside = _stand_in(tokenizer), [], [0.0]

    def pause(*_: Any) -> None:
        outside[0] -= time.process_time()

    def resume(*_: Any) -> None:
        outside[0] += time.process_time()

    conversation = Conversation(model, ToolMask(tokenizer, TOOLS), system=SYSTEM)
    conversation.add_user(TASK)
    with _scripted(model, tokenizer, steps):
        model.register_forward_pre_hook(pause)
        model.register_forward_hook(resume)
        for step in tqdm(steps, "overhead", disable=None):
            started = time.process_time() - outside[0]
            turn = conversation.step(Choice.specified(*step.allowed))
            conversation.observe(turn.calls[0], step.result)
            own.append(time.process_time() - outside[0] - started)
    tenth = max(1, len(own) // 10)
    medians = [round(median(own[at : at + tenth]) * 1e3, 2) for at in range(0, len(own), tenth)]
    return {"steps": len(own), "context": len(conversation.ids), "ms": medians, **_conditions()}


def _run(
    name: str, model: Any, tokenizer: Any, steps: Sequence[Step], script: Script
) -> Iterator[tuple[Tokens, list[int], Turn]]:
    arm = ARMS[name](model, tokenizer, steps)
    for n in tqdm(range(len(steps)), name, disable=None):
        script.turn = n
        yield next(arm)


def _summary(counts: Sequence[Tokens]) -> dict[str, float]:
    stats = total(tuple(counts))
    sums = {"computed": stats.computed, "reused": stats.reused, "written": stats.written}
    return {**sums, "hit_rate": round(stats.hit_rate, 4), "cost": round(stats.cost(), 5)}


def _stand_in(tokenizer: Any) -> Any:
    torch.manual_seed(0)
    settings: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 10**6,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    return LlamaForCausalLM(LlamaConfig(**settings)).eval()


@contextmanager
def _scripted(model: Any, tokenizer: Any, steps: Sequence[Step]) -> Iterator[Script]:
    script = Script(model, ToolMask(tokenizer, TOOLS), [step.turn for step in steps])
    try:
        yield script
    finally:
        script.remove()


def _conditions() -> dict[str, Any]:
    versions = {name: version(name) for name in ("torch", "transformers")}
    return {"threads": torch.get_num_threads(), "python": platform.python_version(), **versions}
