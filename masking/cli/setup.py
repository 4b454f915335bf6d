"""What the subcommands share: loading a mask and a model, and printing a turn."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
import warnings
from typing import TYPE_CHECKING, Any

from masking.engine.options import is_extra, set_in
from masking.errors import MaskingError
from masking.loading import collector_paused
from masking.tools.catalog import Tool
from masking.tools.files import load_tools
from masking.turn import Turn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from masking.engine.core import Backend
    from masking.mask import ToolMask

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MEMORY = ("cache_dir", "cache_bytes", "batch_bytes")


def read_tools(specs: list[str]) -> list[Tool]:
    """The tools of each `FILE` or `PREFIX=FILE`."""
    tools = []
    for spec in specs:
        prefix, path = ("", spec) if "=" not in spec or os.path.exists(spec) else spec.split("=", 1)
        tools += load_tools(path, prefix=prefix)
    return tools


@collector_paused()
def load_mask(args: argparse.Namespace, tools: list[Any], *, focus: bool = False) -> ToolMask:
    from masking.mask import ToolMask

    engine = None if args.engine == "none" else args.engine
    return ToolMask.from_pretrained(
        args.tokenizer or args.model,
        tools,
        template=args.template,
        engine=engine,
        extra_keys=args.extra_keys,
        focus=focus,
        faithful=getattr(args, "faithful", True),
    )


@collector_paused()
def load_backend(args: argparse.Namespace, *, stepwise: bool = False) -> Backend:
    """`--model` on a server, in llama.cpp or in transformers, with those flags that were given.

    Args:
        stepwise: a turn must pause between its tokens, which it can't in `model.generate`.
    """
    from masking.backends.llamacpp.file import is_gguf

    def given(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(args, name, None)) is not None}

    if given("server"):
        from masking.backends.remote.server import Server

        for name in given(*_MEMORY):
            flag = "--" + name.replace("_", "-")
            raise MaskingError(f"{flag} is for a local model. Drop it or --server.")
        for name in given("device", "dtype"):
            warnings.warn(f"--{name} has no effect with --server.", stacklevel=1)
        return Server(args.server, args.model)
    if not is_gguf(args.model):
        from masking.backends import models
        from masking.backends.transformers.backend import Local
        from masking.backends.transformers.traits import Traits

        model = models.load_model(args.model, args.device, args.dtype, progress)
        if stepwise and (dropped := _drop_slow_defaults(model)):
            warnings.warn(
                f"Ignoring {', '.join(dropped)} in the model's generation config, under which a "
                "turn could be neither streamed nor stopped.",
                stacklevel=1,
            )
        local = Local(model, **given(*_MEMORY))
        if stepwise:  # Past this length, dynamic RoPE needs `model.generate` too.
            local.window = Traits(model).drifts_after or local.window
        return local
    from masking.backends.llamacpp.backend import LlamaCpp

    if args.device not in (None, "cpu"):
        raise MaskingError(
            "llama.cpp takes the GPU that it was built for by itself. Drop --device, or give cpu."
        )
    if args.dtype not in (None, "auto"):
        raise MaskingError("A GGUF file's weights keep the type that they have. Drop --dtype.")
    progress(f"Loading {args.model} in llama.cpp")
    layers = 0 if args.device else None
    return LlamaCpp(args.model, gpu_layers=layers, **given("window", *_MEMORY))


def _drop_slow_defaults(model: PreTrainedModel) -> list[str]:
    """Take out of its generation config, and name, what would hand each turn to `generate`."""
    config = model.generation_config
    dropped = [
        name
        for name, value in set_in(config).items()
        if is_extra(name, value) or (name == "num_return_sequences" and value != 1)
    ]
    for name in dropped:
        setattr(config, name, None)
    return dropped


def progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """`text` with whatever could steer a terminal written as an escape."""
    return _TERMINAL_CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def describe(turn: Turn) -> list[str]:
    """A turn as labelled lines."""
    lines = [("thought", turn.reasoning), ("text", turn.text)]
    for call in turn.calls:
        lines.append(("call", f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}"))
    for rejected in turn.rejected:
        lines.append(("rejected", f"{rejected.text}\n{rejected.reason}: {rejected.message}"))
    lines.append(("finish", turn.finish))
    return [labelled(label, text) for label, text in lines if text]


def labelled(label: str, text: str) -> str:
    return f"{label:<9}" + printable(text).replace("\n", "\n" + " " * 9)
