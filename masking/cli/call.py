"""`masking call`: one request under one choice."""

import argparse
import json
import warnings
from dataclasses import asdict

from masking.backends.models import Model
from masking.choice import Choice
from masking.cli.setup import describe, load_mask, load_model, progress, read_tools
from masking.errors import MaskingError


def run(args: argparse.Namespace) -> None:
    choice = _choice(args)
    mask = load_mask(args, read_tools(args.tools))
    messages = [{"role": "user", "content": args.request}]
    if args.system is not None:
        messages.insert(0, {"role": "system", "content": args.system})
    # Whatever is wrong with the tools or the choice is said before the model loads.
    mask.check()
    mask.prefill(choice)
    length = len(mask._chat.encode(messages))
    if args.server is not None:
        from masking.backends.remote.server import Server

        model: Model = Server(args.server, args.model)
    else:
        model = load_model(args.model, args.device)
    progress(f"Reading a prompt of {length:,} tokens")
    options = {"max_new_tokens": args.max_new_tokens, "max_masked_mass": args.max_masked_mass}
    turn = mask.generate(model, messages, choice, **options)
    print(json.dumps(asdict(turn)) if args.json else "\n".join(describe(turn)))


def _choice(args: argparse.Namespace) -> Choice:
    if args.max_new_tokens < 1:
        raise MaskingError(f"--max-new-tokens must be 1 or more, not {args.max_new_tokens}.")
    keywords = {"deny": args.deny, "max_calls": args.max_calls, "think": args.think}
    if args.mode == "auto":
        return Choice.auto(*args.allow, **keywords)
    if args.mode == "none":
        if args.allow or args.deny:
            raise MaskingError("--mode none allows no tool. Drop --allow and --deny, or the mode.")
        return Choice.none(think=args.think)
    if args.allow:
        return Choice.specified(args.allow, **keywords)
    if args.mode == "specified":
        warnings.warn("--mode specified without --allow allows every tool.", stacklevel=1)
        return Choice.specified("*", **keywords)
    return Choice.required(**keywords)
