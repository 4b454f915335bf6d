"""`masking demo`: one request, without a mask, under each mode, and with focus."""

import argparse
import json
from copy import deepcopy
from importlib.resources import files
from statistics import mean, median
from time import perf_counter
from typing import Any

from transformers import DynamicCache, LogitsProcessor

from masking.choice import Choice
from masking.cli.setup import describe, labelled, load_model, progress
from masking.mask import ToolMask
from masking.tools.files import load_tools

REQUEST = "Fetch the page at https://example.com."
CHOICES = [
    Choice.auto(),
    Choice.required(),
    Choice.specified("browser_*"),
    Choice.specified("shell_*"),
    Choice.none(),
]
UNFIT = Choice.auto("shell_kill", max_calls=1)
"""It allows no tool that suits the request, so the best turn makes no call."""
_MAX_NEW_TOKENS = 48


def run(args: argparse.Namespace) -> None:
    tools = load_tools(json.loads(files("masking.cli").joinpath("demo.json").read_bytes()))
    mask = ToolMask.from_pretrained(args.model, tools)
    # Indexing the vocabulary takes a moment, once per process. Keep that out of the steps' times.
    mask._constraints.warm_up()
    model = load_model(args.model, args.device).requires_grad_(False)
    messages = [{"role": "user", "content": REQUEST}]

    # No choice changes the prompt, so one KV cache serves them all.
    prompt = mask.prompt(messages, "auto", prefill=False)["input_ids"].to(model.device)
    progress(f"Reading the prompt of {prompt.shape[1]} tokens, once for all choices")
    cache = DynamicCache(config=model.config)
    model(input_ids=prompt[:, :-1], cache=cache, logits_to_keep=1)

    def generate(choice: Choice, processors: list[LogitsProcessor]) -> list[int]:
        inputs = mask.prompt(messages, choice).to(model.device)
        options = {"max_new_tokens": _MAX_NEW_TOKENS, "do_sample": False, "cache": deepcopy(cache)}
        out = model.generate(**inputs, logits_processor=processors, **options)  # type: ignore[operator]
        return list(out[0].tolist())

    print(labelled("tools", ", ".join(tool.name for tool in tools)))
    print(labelled("request", REQUEST))
    print("\nNo mask", flush=True)
    print(*describe(mask.parse(generate(Choice.auto(), []))), sep="\n")
    seconds: list[float] = []
    for choice in CHOICES:
        print(
            f"\n{choice!r}", labelled("prefill", repr(mask.prefill(choice))), sep="\n", flush=True
        )
        ids = generate(choice, [_Timed(mask.processor(choice), seconds)])
        for name in _name_steps(mask, ids, choice):
            print(labelled("allowed", name))
        print(*describe(mask.parse(ids, choice)), sep="\n")

    print(f"\n{UNFIT!r}, with all {len(tools)} tools in the prompt", flush=True)
    print(*describe(mask.parse(generate(UNFIT, [mask.processor(UNFIT)]), UNFIT)), sep="\n")
    print("\nThe same with focus=True, which lists only the allowed tool", flush=True)
    focused = ToolMask(mask._tokenizer, tools, focus=True)
    turn = focused.generate(model, messages, UNFIT, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False)
    print(*describe(turn), sep="\n")
    print(
        "\nMask if the catalog is small. Focus if it is large, or if the model should decline "
        "what no allowed tool can do.\n"
        f"The mask took {mean(seconds) * 1e3:.2f} ms a step on average, with compiling "
        f"(median {median(seconds) * 1e3:.2f} ms, {len(seconds)} steps)."
    )


def _name_steps(mask: ToolMask, ids: list[int], choice: Choice) -> list[str]:
    """For each call, the tokens of its name, and how many were allowed in the place of each."""
    constraint = mask._bind(choice)
    state, names, steps = constraint.start, [], []
    for token in mask.parse(ids, choice).ids:
        if constraint.in_name(state):
            piece = constraint.vocabulary.decode([token]).decode(errors="replace")
            steps.append(f"{piece!r} of {len(constraint.allowed(state))}")
        state = constraint.step(state, token)
        if steps and not constraint.in_name(state):
            names.append(", ".join(steps))
            steps = []
    return names


class _Timed(LogitsProcessor):
    def __init__(self, processor: LogitsProcessor, seconds: list[float]) -> None:
        self._processor, self._seconds = processor, seconds

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        started = perf_counter()
        masked = self._processor(input_ids, scores)
        self._seconds.append(perf_counter() - started)
        return masked
