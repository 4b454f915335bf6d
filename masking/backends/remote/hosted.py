"""A constraint as the `tool_choice` of a hosted API."""

import warnings
from typing import Any

from masking.constraint import Constraint


def tool_choice(constraint: Constraint) -> str | dict[str, Any]:
    """The plainest `tool_choice` of OpenAI's Chat API that allows the same tools."""
    choice, names = constraint.choice, constraint.names
    if choice.narrow or choice.max_calls:
        warnings.warn(
            "A tool_choice can't carry narrow or max_calls, so check the calls that come back. "
            "For max_calls=1, also send parallel_tool_calls=False.",
            stacklevel=3,
        )
    if choice.mode == "none":
        return "none"
    mode = "auto" if choice.mode == "auto" else "required"
    functions = [{"type": "function", "function": {"name": name}} for name in names]
    if choice.mode == "specified" and len(names) == 1:
        return functions[0]
    if len(names) == len(constraint.compiled.catalog.names):
        return mode
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}
