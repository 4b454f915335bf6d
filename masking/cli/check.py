"""`masking check`: what the mask can't enforce, how the names group, and what the prompt costs."""

from __future__ import annotations

import argparse
import glob
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from masking.cli.setup import load_mask, printable
from masking.tools.catalog import Gap, Tool

if TYPE_CHECKING:
    from masking.mask import ToolMask

# A name's first word, through its separator or up to the capital that starts the second.
_FIRST_WORD = re.compile(r"_*[^\W_]+[\W_]+|[A-Z]?[a-z0-9]+(?=[A-Z])")
_EMPTY_REQUEST = [{"role": "user", "content": ""}]


def run(args: argparse.Namespace) -> None:
    mask = load_mask(args)
    gaps = mask.check()
    report = {
        "model": args.model,
        "tools": len(mask._catalog.tools),
        "prompt_tokens": len(mask._chat.encode(_EMPTY_REQUEST)),
        "groups": _groups(mask, args.template),
        "gaps": [asdict(gap) for gap in gaps],
    }
    print(json.dumps(report) if args.json else printable("\n".join(_lines(report, gaps))))


def _groups(mask: ToolMask, template: str | None) -> list[dict[str, Any]]:
    """The prefixes that several tools share, largest first, and last the tools that share none."""
    from masking.prompt.chat import Chat

    def length(tools: Sequence[Tool]) -> int:
        # A template has no rendering for no tools, so there is always one more.
        chat = Chat(mask._tokenizer, [*tools, Tool("t", "t", "", "{}")], template)
        return len(chat.encode(_EMPTY_REQUEST))

    by_prefix: dict[str, list[Tool]] = {}
    for tool in mask._catalog.tools:
        by_prefix.setdefault(_prefix(tool), []).append(tool)
    shared = {prefix: tools for prefix, tools in by_prefix.items() if prefix and len(tools) > 1}
    groups: list[tuple[str | None, list[Tool]]] = [
        (glob.escape(prefix) + "*", shared[prefix])
        for prefix in sorted(shared, key=lambda prefix: (-len(shared[prefix]), prefix))
    ]
    if alone := [tool for tool in mask._catalog.tools if _prefix(tool) not in shared]:
        groups.append((None, alone))
    base = length([])
    return [
        {"pattern": pattern, "tools": [t.name for t in tools], "tokens": length(tools) - base}
        for pattern, tools in groups
    ]


def _prefix(tool: Tool) -> str:
    word = _FIRST_WORD.match(tool.name)
    return tool.name.removesuffix(tool.original_name) or (word[0] if word else "")


def _lines(report: dict[str, Any], gaps: list[Gap]) -> Iterator[str]:
    yield "{tools:,} tools, {prompt_tokens:,} prompt tokens ({model})".format(**report)
    rows = [
        (
            group["pattern"] or "(no shared prefix)",
            f"{len(group['tools']):,}",
            f"{group['tokens']:,}",
        )
        for group in report["groups"]
    ]
    width = max(len("group"), *(len(pattern) for pattern, _, _ in rows))
    yield ""
    for pattern, tools, tokens in [("group", "tools", "tokens"), *rows]:
        yield f"{pattern:<{width}}  {tools:>6}  {tokens:>9}"
    yield ""
    if gaps:
        yield f"Not enforced by the mask, so validated after generation ({len(gaps):,}):"
        yield from (f"  {gap}" for gap in gaps)
    else:
        yield "The mask enforces every keyword."
