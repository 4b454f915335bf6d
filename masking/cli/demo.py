"""`masking demo`: a call that the classic mask bends, then one request under each mode."""

import argparse
import json
from importlib.resources import files
from statistics import mean, median
from time import perf_counter
from typing import Any

import torch

from masking.agent.conversation import Conversation
from masking.backends.models import load_tokenizer, runner_of
from masking.choice import Choice
from masking.cli.setup import describe, labelled, load_backend, progress
from masking.constraint import Constraint
from masking.engine.core import Backend
from masking.mask import ToolMask, parts_of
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
TOO_MUCH = "Send 5000 to Kim."
SEND_MONEY = {
    "name": "send_money",
    "description": "Send money to a contact.",
    "parameters": {
        "type": "object",
        "properties": {"to": {"type": "string"}, "amount": {"type": "integer", "maximum": 1000}},
        "required": ["to", "amount"],
    },
}
_MAX_NEW_TOKENS = 48
_GREEDY: dict[str, Any] = {"max_new_tokens": _MAX_NEW_TOKENS, "do_sample": False}


def run(args: argparse.Namespace) -> None:
    tools = load_tools(json.loads(files("masking.cli").joinpath("demo.json").read_bytes()))
    tokenizer = load_tokenizer(args.tokenizer or args.model)
    mask = ToolMask(tokenizer, tools)
    # Indexing the vocabulary takes a moment, once per process. Keep that out of the steps' times.
    parts = parts_of(mask)
    parts.compiled.warm_up()
    model = load_backend(args)
    model.accept(parts)
    _show_a_substitution(model, tokenizer)
    runner = runner_of(model)
    cache = runner.new_cache()
    messages = [{"role": "user", "content": REQUEST}]

    # No choice changes the prompt, so one KV cache serves them all.
    (prompt,) = mask.prompt(messages, "auto", prefill=False)["input_ids"].tolist()
    progress(f"Reading the prompt of {len(prompt)} tokens, once for all choices")
    runner.score(cache, prompt[:-1])
    seconds: list[float] = []

    def generate(choice: Choice, masked: bool = True) -> list[int]:
        """Greedily, and a token at a time, so that each step of the mask can be timed."""
        ids: list[int] = mask.prompt(messages, choice)["input_ids"][0].tolist()
        own, processor = cache.fork(), mask.processor(choice)
        for _ in range(_MAX_NEW_TOKENS):
            scores: Any = runner.score(own, ids[len(own) :])
            if masked:
                so_far: Any = torch.tensor([ids], device=scores.device)
                started = perf_counter()
                scores = processor(so_far, scores)
                seconds.append(perf_counter() - started)
            ids.append(int(scores.argmax()))
            if ids[-1] in parts.compiled.ends:
                break
        return ids

    print("\n" + labelled("tools", ", ".join(tool.name for tool in tools)))
    print(labelled("request", REQUEST))
    print("\nNo mask", flush=True)
    print(*describe(mask.parse(generate(Choice.auto(), masked=False))), sep="\n")
    for choice in CHOICES:
        print(
            f"\n{choice!r}", labelled("prefill", repr(mask.prefill(choice))), sep="\n", flush=True
        )
        turn = mask.parse(generate(choice), choice)
        for name in _name_steps(parts.bind(choice), turn.ids):
            print(labelled("allowed", name))
        print(*describe(turn), sep="\n")

    print(f"\n{UNFIT!r}, with all {len(tools)} tools in the prompt", flush=True)
    print(*describe(mask.generate(model, messages, UNFIT, **_GREEDY)), sep="\n")
    print("\nThe same with focus=True, which lists only the allowed tool", flush=True)
    focused = ToolMask(tokenizer, tools, focus=True)
    turn = focused.generate(model, messages, UNFIT, **_GREEDY)
    print(*describe(turn), sep="\n")
    print(
        "\nMask if the catalog is small. Focus if it is large, or if the model should decline "
        "what no allowed tool can do.\n"
        f"The mask took {mean(seconds) * 1e3:.2f} ms a step on average, with compiling "
        f"(median {median(seconds) * 1e3:.2f} ms, {len(seconds)} steps)."
    )


def _show_a_substitution(model: Backend, tokenizer: Any) -> None:
    print(labelled("tool", "send_money, whose amount has a maximum of 1000"))
    print(labelled("request", TOO_MUCH))
    messages = [{"role": "user", "content": TOO_MUCH}]
    print("\nThe classic mask, with faithful=False", flush=True)
    classic = ToolMask(tokenizer, [SEND_MONEY], faithful=False)
    print(*describe(classic.generate(model, messages, "auto", **_GREEDY)), sep="\n")
    print("\nThe faithful mask", flush=True)
    conversation = Conversation(model, ToolMask(tokenizer, [SEND_MONEY]), messages=messages)
    print(*describe(turn := conversation.step(**_GREEDY)), sep="\n")
    if turn.rejected and not turn.calls:
        print("\nThe model is told, and goes on", flush=True)
        print(*describe(conversation.step(**_GREEDY)), sep="\n")


def _name_steps(constraint: Constraint, ids: list[int]) -> list[str]:
    """For each call, the tokens of its name, and how many were allowed in the place of each."""
    state, names, steps = constraint.start, [], []
    for token in ids:
        if state.in_name:
            piece = constraint.compiled.vocabulary.decode([token]).decode(errors="replace")
            steps.append(f"{piece!r} of {len(constraint.allowed(state))}")
        state = constraint.step(state, token)
        if steps and not state.in_name:
            names.append(", ".join(steps))
            steps = []
    return names
