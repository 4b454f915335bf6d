"""Finding the Python callable for a call, and handing it the arguments in its own types."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial, wraps
from typing import Any, TypeAlias

from pydantic import PydanticUserError, validate_call

from masking.errors import MaskingError, did_you_mean
from masking.tools.catalog import Tool
from masking.tools.signatures import by_keyword
from masking.turn import ToolCall

Function: TypeAlias = Callable[..., Any]
Tools: TypeAlias = Mapping[str, Function] | Iterable[Function] | Function


class Toolbox:
    """The callables for a catalog's tools. `functions` take precedence over `defaults`."""

    def __init__(self, functions: Tools, catalog: Sequence[Tool], defaults: Tools = ()) -> None:
        given = _by_name(functions)
        self._functions = _by_name(defaults)
        # A function also serves a tool under a prefix, unless two prefixes share its name.
        uses = Counter(tool.original_name for tool in catalog)
        for tool in catalog:
            if uses[tool.original_name] == 1 and tool.original_name in given:
                self._functions[tool.name] = given[tool.original_name]
        self._functions |= given
        self._typed: dict[str, Function] = {}

    def bind(self, calls: list[ToolCall]) -> list[tuple[ToolCall, Callable[[], object]]]:
        """Each call, with a function of no arguments that runs it."""
        return [
            (call, partial(self._find(call.name), **deepcopy(call.arguments))) for call in calls
        ]

    def _find(self, name: str) -> Function:
        if name not in self._functions:
            raise MaskingError(
                f"The model called {name!r}, and run has no function for it. Run again with one: "
                f"the call is still pending. {did_you_mean(name, self._functions)}".strip()
            )
        if name not in self._typed:
            self._typed[name] = _converting(self._functions[name])
        return self._typed[name]


def _by_name(tools: Tools) -> dict[str, Function]:
    if isinstance(tools, str):
        raise MaskingError("run takes the tools' functions. Give the task to add_user first.")
    if isinstance(tools, Mapping):
        named = dict(tools)
    else:
        several = isinstance(tools, Iterable) and not callable(tools)
        functions: Iterable[Any] = tools if several else [tools]  # type: ignore[assignment]
        named = {getattr(function, "__name__", ""): function for function in functions}
    for name, function in named.items():
        if not name or not callable(function):
            raise MaskingError(
                f"run can't call {function!r:.60} by name. Pass functions, or {{name: callable}}."
            )
    return named


def _converting(function: Function) -> Function:
    """JSON has no dates, enums or models, so a function that asks for them gets them made."""
    if inspect.isclass(function):
        return function

    def forward(**arguments: Any) -> Any:
        return function(**arguments)

    try:
        inner = function.func if isinstance(function, partial) else function
        return validate_call(wraps(by_keyword(function, inner))(forward))
    except (PydanticUserError, NameError, TypeError, ValueError):
        return function  # Its schema was written by hand, and so it takes plain JSON values.
