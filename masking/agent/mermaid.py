"""A policy, drawn."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from masking.agent.policy import Policy

_PLAIN = re.compile(
    r"(?!state|note|class|style|scale|hide|default|direction|click|href|acc|as$|end$)[a-z]\w*",
    re.ASCII | re.IGNORECASE,
)


def diagram(policy: Policy) -> str:
    """The source of a Mermaid state diagram. Each state shows its name over its choice."""
    node = {
        name: name if _PLAIN.fullmatch(name) else f"_{n}" for n, name in enumerate(policy._names)
    }
    lines = []
    for name in policy._names:
        choice = policy._choices.get(name)
        if choice or node[name] != name:
            lines.append(f"{node[name]}: {_escape(name)}")
        if choice:
            shown = f"{getattr(choice, '__name__', 'function')}()" if callable(choice) else choice
            lines.append(f"{node[name]}: {_escape(str(shown).removeprefix('Choice.'))}")
    lines.append(f"[*] --> {node[policy._start]}")
    for source, trigger, target, pattern in policy._transitions():
        lines.append(
            f"{node[source]} --> {node[target]}: {_escape(f'{trigger} {pattern}'.strip())}"
        )
    lines += [f"{node[name]} --> [*]" for name in policy._final]
    return "\n    ".join(["stateDiagram-v2", *lines])


def _escape(text: str) -> str:
    """Write as entities whatever Mermaid could read as syntax. Two stars would mean emphasis."""
    safe = " _-,.'()=" + ("*" if text.count("*") == 1 else "")
    return "".join(c if c.isalnum() or c in safe else f"#{ord(c)};" for c in text)
