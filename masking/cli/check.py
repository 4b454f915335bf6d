"""`masking check`: the call format, what is moved or not enforced, and the prompt's size."""

import argparse
import glob
import json
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from masking.cli.setup import load_mask, printable, read_tools
from masking.tools.catalog import Gap, Tool

# A name's first word, through its separator or up to the capital that starts the second.
_FIRST_WORD = re.compile(r"_*[^\W_]+[\W_]+|[A-Z]?[a-z0-9]+(?=[A-Z])")
_EMPTY_REQUEST = [{"role": "user", "content": ""}]


def run(args: argparse.Namespace) -> None:
    tools = read_tools(args.tools)  # Before the slow imports, so that a bad file fails at once.
    mask = load_mask(args, tools)
    from masking.mask import parts_of
    from masking.prompt.chat import Chat

    def length(listed: Sequence[Tool]) -> int:
        return len(Chat(parts_of(mask).tokenizer, listed, args.template).encode(_EMPTY_REQUEST))

    gaps = mask.check()
    report = {
        "model": args.model,
        "template": mask.format.origin,
        "sample_call": mask.format.sample,
        "moved": parts_of(mask).chat.moves(),
        "tools": len(tools),
        "prompt_tokens": length(tools),
        # A template has no rendering for no tools, so a group is measured beside one more.
        "groups": _groups(tools, lambda group: length([*group, Tool("t", "t", "", "{}")])),
        "gaps": [asdict(gap) for gap in gaps],
    }
    print(json.dumps(report) if args.json else printable("\n".join(_lines(report, gaps))))


def _groups(catalog: list[Tool], length: Callable[[list[Tool]], int]) -> list[dict[str, Any]]:
    """The prefixes that several tools share, largest first, and last the tools that share none."""
    by_prefix: dict[str, list[Tool]] = {}
    for tool in catalog:
        by_prefix.setdefault(_prefix(tool), []).append(tool)
    shared = {prefix: tools for prefix, tools in by_prefix.items() if prefix and len(tools) > 1}
    groups: list[tuple[str | None, list[Tool]]] = [
        (glob.escape(prefix) + "*", shared[prefix])
        for prefix in sorted(shared, key=lambda prefix: (-len(shared[prefix]), prefix))
    ]
    if alone := [tool for tool in catalog if _prefix(tool) not in shared]:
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
    yield ""
    yield f"Template: {report['template']}. A call:"
    yield textwrap.indent(report["sample_call"], "  ")
    if report["moved"]:
        yield ""
        yield "Where the template has no place for something:"
        yield from (f"  {move}" for move in report["moved"])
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
