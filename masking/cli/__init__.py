"""The `masking` command. Nothing heavy is imported until a subcommand runs."""

import argparse
import io
import json
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from masking import __version__
from masking.errors import MaskingError
from masking.loading import collector_paused

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack what a model writes.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            with collector_paused():
                command = import_module(f"masking.cli.{args.command}")
            return command.run(args) or 0
    except MaskingError as error:
        print(f"masking: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """One line, without the place in our source that Python would add."""
    print(f"masking: warning: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="masking", description="Constrained decoding of tool calls: mask, don't remove."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="show each mode on a real model")
    _add_model(demo, runs=True)

    call = commands.add_parser(
        "call",
        help="answer one request under a mask",
        epilog="The status is 3 if the turn was cut off, and else 4 if a call was rejected.",
    )
    call.add_argument("request", help="the user's message")
    call.add_argument("--tools", action="append", required=True, **_FILES)
    call.add_argument(
        "--allow", action="append", default=[], **_patterns("to allow (default: all)")
    )
    call.add_argument("--deny", action="append", default=[], **_patterns("to take out again"))
    call.add_argument(
        "--mode",
        choices=["auto", "required", "specified", "none"],
        default="auto",
        help="default: auto, in which the model may reply instead",
    )
    call.add_argument("--focus", action="store_true", help="show the model only the allowed tools")
    call.add_argument(
        "--top",
        type=int,
        metavar="K",
        help="focus on up to K allowed tools that best match the request",
    )
    call.add_argument("--max-calls", type=int, metavar="N", help="the most calls in the turn")
    call.add_argument("--think", type=int, metavar="N", help="a budget for thinking")
    call.add_argument("--max-new-tokens", type=int, metavar="N")
    call.add_argument(
        "--max-masked-mass",
        type=_share,
        metavar="P",
        help="reject a call where the mask overruled more of the model's probability, such as 0.5",
    )
    call.add_argument("--system", metavar="TEXT", help="a system prompt")
    _add_model(call, runs=True)
    call.add_argument("--server", metavar="URL", help="run --model on a vLLM or SGLang server")
    call.add_argument("--window", type=int, metavar="N", help="the most tokens in the context")
    _add_mask(call)

    chat = commands.add_parser("chat", help="chat with a model that can use MCP servers")
    _add_chat(chat)

    check = commands.add_parser("check", help="list what the mask can't enforce in a catalog")
    check.add_argument("tools", nargs="+", **_FILES)
    _add_model(check, runs=False)
    _add_mask(check)

    evaluate = commands.add_parser("eval", help="measure right and made-up actions on cases")
    _add_eval(evaluate)

    for scripted in (call, check, evaluate):
        scripted.add_argument("--json", action="store_true", help="print JSON, for scripts")
    serve = commands.add_parser("serve", help="serve OpenAI's and Anthropic's APIs under the mask")
    _add_serve(serve)
    for caching in (call, chat, serve):
        caching.add_argument(
            "--no-faithful",
            dest="faithful",
            action="store_false",
            help="steer to the nearest valid call, even if the model meant another",
        )
        caching.add_argument(
            "--cache-dir", metavar="FOLDER", help="keep computed prompts for later runs"
        )
    return parser


_FILES: dict[str, Any] = {
    "metavar": "[PREFIX=]FILE",
    "help": "a JSON or JSON Lines file of tools, and a prefix for their names",
}


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, not {text!r}")


def _object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")


def _patterns(purpose: str) -> dict[str, Any]:
    return {"metavar": "PATTERN", "help": f"a tool name or glob {purpose}; may be repeated"}


def _add_model(parser: argparse.ArgumentParser, *, runs: bool) -> None:
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a Hub name, a folder or a GGUF file (default: %(default)s)",
    )
    parser.add_argument("--tokenizer", metavar="NAME", help="default: that of --model")
    if runs:
        parser.add_argument("--device", help="default: the accelerator if there is one, else cpu")
        parser.add_argument(
            "--dtype",
            choices=["auto", "float32", "bfloat16", "float16"],
            help="default: float32 on the CPU, else auto, which is the checkpoint's own",
        )


def _add_mask(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--template", metavar="FILE", help="a chat template, or 'hermes'")
    parser.add_argument(
        "--engine", choices=["llguidance", "outlines", "none"], default="llguidance"
    )
    parser.add_argument("--extra-keys", action="store_true", help="allow keys that aren't listed")


def _add_chat(chat: argparse.ArgumentParser) -> None:
    chat.add_argument(
        "--mcp",
        action="append",
        default=[],
        metavar="[PREFIX=]SERVER",
        help="an MCP server's command, in quotes, or its URL; may be repeated",
    )
    chat.add_argument(
        "--mcp-config", metavar="FILE", help="a JSON file with mcpServers, as other clients have"
    )
    chat.add_argument("--save", metavar="FILE", help="keep the conversation here, and resume it")
    chat.add_argument(
        "--ask",
        choices=["all", "writes", "destructive", "never"],
        default="writes",
        help="which calls need approval (default: those to tools that aren't marked read-only)",
    )
    chat.add_argument("--allow", action="append", **_patterns("to allow (default: all)"))
    chat.add_argument("--deny", action="append", default=[], **_patterns("to take out again"))
    chat.add_argument("--read-only", action="store_true", help="allow only tools marked read-only")
    chat.add_argument("--focus", action="store_true", help="show the model only the allowed tools")
    chat.add_argument("--system", metavar="TEXT", help="a system prompt")
    chat.add_argument(
        "--workspace", metavar="FOLDER", help="a folder for large results, with file tools"
    )
    chat.add_argument("--think", type=int, metavar="N", help="a budget for thinking")
    chat.add_argument("--max-new-tokens", type=int, metavar="N", help="for each turn")
    chat.add_argument("--max-steps", type=int, default=50, metavar="N", help="for each message")
    chat.add_argument("--tool-timeout", type=float, metavar="SECONDS")
    _add_model(chat, runs=True)
    chat.add_argument("--server", metavar="URL", help="run --model on a vLLM or SGLang server")
    chat.add_argument("--window", type=int, metavar="N", help="the most tokens in the context")
    _add_mask(chat)


def _add_eval(evaluate: argparse.ArgumentParser) -> None:
    add = evaluate.add_argument
    add("cases", metavar="CASES", help="a JSON Lines file, bfcl, bfcl:SET,SET or when2call")
    add(
        "--arms",
        default="unmasked,removed,mask,focus",
        help="default: %(default)s; there are also classic and classic-focus",
    )
    add("--tools", action="append", metavar=_FILES["metavar"], help="for cases that have none")
    add("--keep", action="append", default=[], metavar="FIELD", help="one that goes into the rows")
    add("--sample", type=int, metavar="N", help="run N cases of each group")
    add("--seed", type=int, default=0, help="for --sample and --temperature (default: 0)")
    add("--temperature", type=float, help="default: greedy")
    add("--max-new-tokens", type=int, metavar="N", help="for each turn (default: 1024)")
    add("--template-kwargs", type=_object, metavar="JSON", help="variables of the chat template")
    add("--batch-size", type=int, metavar="N", help="the most turns at once (default: 32)")
    add(
        "--out",
        metavar="FILE",
        help="save each case here, and resume from it (default: eval-CASES-MODEL.jsonl)",
    )
    add("--report", action="store_true", help="run nothing: CASES is a saved run")
    add("--plot", metavar="FILE", help="draw the outcomes, as PNG, SVG or PDF")
    _add_model(evaluate, runs=True)
    add("--server", metavar="URL", help="run --model on a vLLM or SGLang server")
    add("--window", type=int, metavar="N", help="the most tokens in the context")
    _add_mask(evaluate)


def _add_serve(serve: argparse.ArgumentParser) -> None:
    _add_model(serve, runs=True)
    serve.add_argument("--server", metavar="URL", help="run --model on a vLLM or SGLang server")
    serve.add_argument(
        "--host", default="127.0.0.1", help="default: %(default)s; others need MASKING_SERVE_KEY"
    )
    serve.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    serve.add_argument(
        "--exact", action="store_true", help="never let an answer depend on what was cached"
    )
    serve.add_argument(
        "--window", type=int, metavar="N", help="the most tokens of a prompt and its completion"
    )
    serve.add_argument(
        "--cache-bytes",
        type=int,
        metavar="N",
        help="memory for computed prefixes (default: a quarter of what the weights leave)",
    )
    serve.add_argument(
        "--batch-bytes",
        type=int,
        metavar="N",
        help="memory for the caches of running requests; one that finds no room waits",
    )
    _add_mask(serve)
