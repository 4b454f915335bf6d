"""Finding the Python function for a call, and converting the arguments to its parameters' types."""

import inspect
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias

from pydantic import TypeAdapter, ValidationError

from masking.errors import MaskingError, did_you_mean
from masking.tools.catalog import Tool
from masking.tools.deferred import tool_search
from masking.tools.definitions import object_fields
from masking.tools.signatures import UNREADABLE, Signature, name_of
from masking.turn import ToolCall

_Callable: TypeAlias = Callable[..., Any]
Tools: TypeAlias = Mapping[str, _Callable] | Iterable[_Callable] | _Callable
_Runner: TypeAlias = Callable[[dict[str, Any]], object]


class Toolbox:
    """The callables for a catalog's tools. `functions` take precedence over `defaults`."""

    def __init__(self, functions: Tools, catalog: Sequence[Tool], defaults: Tools = ()) -> None:
        given = {name: f for name, f in _by_name(functions).items() if f is not tool_search}
        self._functions = _by_name(defaults)
        # A function also serves a tool under a prefix, unless two prefixes share its name.
        uses = Counter(tool.original_name for tool in catalog)
        for tool in catalog:
            if uses[tool.original_name] == 1 and tool.original_name in given:
                self._functions[tool.name] = given[tool.original_name]
        self._functions |= given
        self._runners: dict[str, _Runner] = {}

    def bind(self, calls: list[ToolCall]) -> list[tuple[ToolCall, Callable[[], object]]]:
        """Each call, with a function of no arguments that runs it."""
        return [(call, partial(_run, self._find(call.name), call.arguments)) for call in calls]

    def _find(self, name: str) -> _Runner:
        if name not in self._functions:
            raise MaskingError(
                f"The model called {name!r}, and run has no function for it. Run again with one: "
                f"the call is still pending. {did_you_mean(name, self._functions)}".strip()
            )
        if name not in self._runners:
            self._runners[name] = _runner(self._functions[name])
        return self._runners[name]


def _by_name(tools: Any) -> dict[str, Any]:
    if isinstance(tools, str):
        raise MaskingError("run takes the tools' functions. Give the task to add_user first.")
    if isinstance(tools, Mapping):
        named = dict(tools)
    else:
        several = isinstance(tools, Iterable) and not _is_runnable(tools)
        functions = list(tools) if several else [tools]
        # A partial goes by its function's name, and by its own if it was given one.
        partials = [f for f in functions if isinstance(f, partial)]
        named = {vars(f)["__name__"]: f for f in partials if "__name__" in vars(f)}
        named |= {f.name if object_fields(f) else name_of(f): f for f in functions}
    for name, function in named.items():
        if not name or not _is_runnable(function):
            raise MaskingError(
                f"run can't call {function!r:.60} by name. Pass functions, or {{name: callable}}."
            )
    return named


def _is_runnable(tool: Any) -> bool:
    return callable(tool) or hasattr(tool, "invoke")


def _run(runner: _Runner, arguments: dict[str, Any]) -> object:
    result = runner(deepcopy(arguments))
    return _collect(result) if inspect.isasyncgen(result) else result


async def _collect(items: AsyncIterator[object]) -> list[object]:
    return [item async for item in items]


def _runner(tool: Any) -> _Runner:
    """Wrap a tool so that its JSON arguments become the dates, enums and models that it takes."""
    if not callable(tool):  # LangChain's tools convert their arguments themselves.
        only_async = getattr(tool, "coroutine", None) and not getattr(tool, "func", None)
        invoke: _Runner = tool.ainvoke if only_async else tool.invoke
        return invoke
    bound, is_record, adapter = set(), False, None
    try:
        signature = Signature(tool)
        bound, is_record = signature.bound, signature.is_record
        adapter = TypeAdapter(signature.typed(lenient=True))
    except UNREADABLE:
        pass  # Its schema was written by hand, and so it takes plain JSON values.

    def run(arguments: dict[str, Any]) -> object:
        if fixed := bound & arguments.keys():
            raise MaskingError(f"{min(fixed)!r} is fixed for this tool. Call it without that.")
        if adapter is None:
            return tool(**arguments)
        converted = _convert(adapter, arguments)
        return converted if is_record else tool(**converted)

    return run


def _convert(adapter: TypeAdapter[Any], arguments: dict[str, Any]) -> Any:
    """Validate in Python mode, which keeps a `str | Path` a str. Strict types need JSON mode."""
    try:
        return adapter.validate_python(arguments)
    except ValidationError:
        return adapter.validate_json(json.dumps(arguments))
