"""`masking call`: one request under one choice."""

import argparse
import json
from dataclasses import asdict, replace

from tqdm import tqdm

from masking.agent.retry import second_try
from masking.choice import Choice, Mode
from masking.cli.setup import describe, load_backend, load_mask, printable, progress, read_tools
from masking.engine.builder import build_requests, window_of
from masking.engine.core import Backend, Progress, Request
from masking.errors import MaskingError
from masking.mask import parts_of
from masking.prompt.messages import read_messages
from masking.turn import Turn

CUT_OFF, REJECTED = 3, 4  # Exit statuses. 1 is for bad input, and 2 for a bad flag.


def run(args: argparse.Namespace) -> int:
    choice = _choice(args)
    tools = read_tools(args.tools)
    mask = load_mask(args, tools, focus=args.focus or args.top is not None)
    # Whatever is wrong with the tools or the choice is said before the model loads.
    mask.check()
    if args.top is not None:
        allowed = set(parts_of(mask).bind(choice).names)
        best = [name for name in mask.search(args.request, len(tools)) if name in allowed]
        choice = _among(best[: args.top], choice)
        progress(printable(f"Focusing on {', '.join(choice.patterns) or 'no tool'}"))
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    messages = read_messages([*system, {"role": "user", "content": args.request}])
    parts_of(mask).bind(choice)  # It refuses a pattern that matches no tool.

    backend = load_backend(args)
    options = {"max_new_tokens": args.max_new_tokens, "max_masked_mass": args.max_masked_mass}
    (request,) = build_requests(
        backend, parts_of(mask), [(messages, choice)], options, window=args.window, single=True
    )
    progress(f"Reading a prompt of {len(request.prompt):,} tokens")
    turn = _answer(backend, request)
    rejected, window = turn.rejected, window_of(backend, args.window)
    if again := second_try(parts_of(mask), messages, request, turn, window=window):
        progress("Telling the model why its call was rejected")
        turn = _answer(backend, again)
        rejected = [] if turn.calls and not turn.rejected else rejected
        turn = replace(turn, rejected=[*rejected, *turn.rejected])
    print(json.dumps(asdict(turn)) if args.json else "\n".join(describe(turn)))
    return CUT_OFF if turn.finish == "length" else REJECTED if turn.rejected else 0


def _among(names: list[str], choice: Choice) -> Choice:
    if not names and choice.mode == "auto":
        return choice.without_calls()
    if not names:
        raise MaskingError(
            "No allowed tool shares a word with the request. Reword it, or drop --top or --mode."
        )
    mode: Mode = "auto" if choice.mode == "auto" else "specified"
    return replace(choice, mode=mode, patterns=tuple(names), deny=())


def _answer(backend: Backend, request: Request) -> Turn:
    """The turn. A terminal gets a bar if the prompt takes more than a few seconds."""
    with tqdm(unit=" tokens", delay=2, leave=False, disable=None) as bar:
        for _, event in backend.engine(short_steps=True).run([request]):
            if isinstance(event, Progress):
                bar.total = event.total
                bar.update(event.done - bar.n)
    assert isinstance(event, Turn)
    return event


def _choice(args: argparse.Namespace) -> Choice:
    if args.max_new_tokens is not None and args.max_new_tokens < 1:
        raise MaskingError(f"--max-new-tokens must be 1 or more, not {args.max_new_tokens}.")
    if args.top is not None and args.top < 1:
        raise MaskingError(f"--top must be 1 or more, not {args.top}.")
    keywords = {"deny": args.deny, "max_calls": args.max_calls, "think": args.think}
    if args.mode == "auto":
        return Choice.auto(*args.allow, **keywords)
    if args.mode == "none":
        if args.allow or args.deny or args.top:
            raise MaskingError(
                "--mode none allows no tool. Drop --allow, --deny and --top, or the mode."
            )
        return Choice.none(think=args.think)
    if args.allow:
        return Choice.specified(args.allow, **keywords)
    if args.mode == "specified":
        raise MaskingError("--mode specified needs --allow. For any tool, use --mode required.")
    return Choice.required(**keywords)
