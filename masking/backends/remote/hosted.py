"""A constraint as the `tool_choice` of a hosted API."""

import warnings
from typing import Any

from masking.choice import Choice
from masking.constraint import Constraint

_INSTEAD = {
    "narrow": "Check the arguments of the calls that come back.",
    "max_calls": "Count the calls, or for max_calls=1 send parallel_tool_calls=False.",
    "think": "Ask for thinking with the API's own field, such as reasoning_effort.",
    "answer": "Send the answer's schema as response_format.",
}


def tool_choice(constraint: Constraint) -> str | dict[str, Any]:
    """The plainest `tool_choice` of OpenAI's Chat API that allows the same tools."""
    choice, names = constraint.choice, constraint.names
    plain = Choice.auto()
    if lost := [name for name in _INSTEAD if getattr(choice, name) != getattr(plain, name)]:
        advice = " ".join(_INSTEAD[name] for name in lost)
        warnings.warn(f"A tool_choice can't carry {' or '.join(lost)}. {advice}", stacklevel=3)
    if choice.mode == "none":
        return "none"
    mode = "auto" if choice.mode == "auto" else "required"
    functions = [{"type": "function", "function": {"name": name}} for name in names]
    if choice.mode == "specified" and len(names) == 1:
        return functions[0]
    if len(names) == len(constraint.compiled.catalog.names):
        return mode
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}
