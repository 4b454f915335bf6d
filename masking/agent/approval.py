"""Whether a pending call may run: the choice and the schema decide first, and then `approve`."""

import json
from dataclasses import replace
from numbers import Integral

import numpy as np

from masking.constraint import Constraint
from masking.errors import MaskingError
from masking.turn import ToolCall


def objection(call: ToolCall, earlier: int, constraint: Constraint) -> str | None:
    """Why the mask wouldn't have handed out this call after so many others, if it wouldn't."""
    catalog, choice = constraint.compiled.catalog, constraint.choice
    if call.name not in catalog.index:
        return f"There is no tool named {call.name!r}."
    if call.name not in constraint.names:
        return f"The tool {call.name!r} is not available now."
    if choice.max_calls is not None and earlier >= choice.max_calls:
        return f"This turn may make no more than {choice.max_calls} call(s)."
    if not isinstance(call.arguments, dict):
        return "The arguments must be a JSON object."
    try:
        return catalog.problem(call.name, call.arguments, choice.narrow.get(call.name, {}))
    except MaskingError as error:  # The tool's schema is broken, so no call to it is valid.
        return str(error)


def read_verdict(verdict: object, shown: ToolCall) -> ToolCall | str:
    """The call that `approve` lets run, with any edits, or else the reason for refusing it."""
    if isinstance(verdict, str):
        answer = verdict.strip().casefold()
        if answer not in ("y", "yes", "n", "no", ""):
            return verdict
        verdict = answer.startswith("y")
    if isinstance(verdict, ToolCall) and verdict.name == shown.name:
        return replace(shown, arguments=verdict.arguments)
    if not verdict:
        return "It was not approved."
    if isinstance(verdict, Integral | np.bool_) and verdict == 1:
        return shown
    # Taken for a yes, `(False, "too much")` or a dict of other arguments would run the original.
    raise MaskingError(
        f"approve returned {verdict!r:.60}. Return True, False or a reason. To change the call, "
        "edit call.arguments and return True."
    )


def as_json(arguments: object) -> str | None:
    """The text by which edits are found, since `1 == True`. None if they aren't JSON values."""
    try:
        return json.dumps(arguments, ensure_ascii=False, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        return None
