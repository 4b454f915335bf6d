"""Forward passes for the same calls, with each kind of cache.

A model writes one turn for each of the benchmark's requests. Tiny random models of other families
run with their own caches, and their logits are replaced by ones that write the same turns. Passes
are counted from a prompt that is cached but for its last token, and depend on no timing.
"""

import argparse
import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.decoding.measure import CHOICE, LIMIT
from benchmarks.decoding.requests import Request, draw
from benchmarks.hallucination.bfcl import fetch
from masking import Local, ToolMask, Turn
from masking.engine.builder import build_requests
from masking.engine.core import DraftBudget
from masking.engine.runner import Chunk
from masking.mask import parts_of
from masking.prompt.messages import read_messages

_WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama (full attention)": ("llama", {}),
    "Gemma 3 (sliding window)": ("gemma3_text", _WINDOW),
    "gpt-oss (sliding window)": ("gpt_oss", _WINDOW | {"num_local_experts": 4}),
    "Qwen3.5 (linear attention)": ("qwen3_5_text", _LINEAR | _DELTA),
    "LFM2 (convolutions)": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "Granite-H (Mamba-2)": ("granitemoehybrid", _LINEAR | _MAMBA | {"num_local_experts": 0}),
}
_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
# Under a seed, the length of a draft doesn't follow the clock.
_SEEDED: dict[str, Any] = {"max_new_tokens": LIMIT, "do_sample": True, "seed": 0}


class Count(NamedTuple):
    passes: int
    fed: int


def tiny(family: str, width: int) -> Any:
    kind, own = FAMILIES[family]
    config = AutoConfig.for_model(
        kind, vocab_size=width, max_position_embeddings=2**17, **_SIZES, **_HEADS, **own
    )
    return AutoModelForCausalLM.from_config(config).eval()


def count(model: Any, mask: ToolMask, request: Request, turn: Turn, budget: float) -> Count:
    """What it takes a model to write this turn, if so many tokens may be drafted in vain."""
    assert turn.usage
    local, widths = Local(model), list[int]()
    forward, start = local.runner.forward, turn.usage.prompt_tokens

    def steered(chunks: list[Chunk]) -> list[torch.Tensor]:
        ((cache, ids, keep),), (logits,) = chunks, forward(chunks)
        if len(cache) >= start:
            widths.append(min(len(ids), len(cache) - start + 1))
        for row, token in zip(logits, turn.ids[len(cache) - keep + 1 - start :], strict=False):
            row[token] = 1000
        return [logits]

    asked = [(read_messages(request.messages), CHOICE)]
    with patch.object(local.runner, "forward", steered):
        for _ in range(2):  # The first caches the prompt.
            widths.clear()
            drafts = DraftBudget(budget)
            requests = build_requests(local, parts_of(mask), asked, _SEEDED, draft_budget=drafts)
            *_, (_, again) = local.engine().run(requests)
    if not isinstance(again, Turn) or again.ids != turn.ids:
        raise RuntimeError(f"{type(model).__name__} wrote another turn for {request.id}.")
    return Count(len(widths), sum(widths))


def table(counts: dict[str, Sequence[Count]]) -> str:
    """Totals over all requests, against those of the first row."""
    totals = {name: Count(*map(sum, zip(*rows, strict=True))) for name, rows in counts.items()}
    first = next(iter(totals.values()))
    lines = ["| | passes | against full attention | tokens fed |", "|---|--:|--:|--:|"]
    for name, (passes, fed) in totals.items():
        lines.append(f"| {name} | {passes:,} | {passes / first.passes:.2f}× | {fed:,} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.decoding.passes", description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--limit", type=int, default=18, help="how many requests")
    args = parser.parse_args()
    if args.limit < 1:
        parser.error("--limit must be 1 or more")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    writer: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    arms = {name: (tiny(name, writer.config.vocab_size), math.inf) for name in FAMILIES}
    arms["Any of them, without drafts"] = next(iter(arms.values()))[0], -math.inf
    counts: dict[str, Any] = {name: [] for name in arms}
    for request in tqdm(draw(fetch(), "test", args.limit)):
        mask = ToolMask(tokenizer, request.tools)
        turn = mask.generate(
            writer, request.messages, CHOICE, max_new_tokens=LIMIT, do_sample=False
        )
        for name, (model, budget) in arms.items():
            counts[name].append(count(model, mask, request, turn, budget))
    print(table(counts))


if __name__ == "__main__":
    main()
