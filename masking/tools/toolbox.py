"""Finding the Python function for a call, and converting the arguments to its parameters' types."""

import inspect
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from enum import Enum
from functools import partial
from typing import Any, TypeAlias

from pydantic import TypeAdapter, ValidationError

from masking.errors import MaskingError, did_you_mean
from masking.tools.catalog import Tool
from masking.tools.deferred import tool_search
from masking.tools.definitions import object_fields
from masking.tools.redaction import Redaction
from masking.tools.signatures import UNREADABLE, Signature, bindings, name_of, shown

_Callable: TypeAlias = Callable[..., Any]
Tools: TypeAlias = Mapping[str, _Callable] | Iterable[_Callable | Tool] | _Callable


class Toolbox:
    """The callables for a catalog's tools. `functions` take precedence over `defaults`."""

    def __init__(self, functions: Tools, catalog: Sequence[Tool], defaults: Tools = ()) -> None:
        self._functions = _by_name(defaults)
        # A default's method on another object is from the list that the mask was made of. It would
        # have a fork write to its parent's workspace.
        given = {
            name: function
            for name, function in _by_name(functions).items()
            if function is not tool_search
            and not _is_same_method(function, self._functions.get(name))
        }
        # A function also serves a tool under a prefix, unless two prefixes share its name.
        uses = Counter(tool.original_name for tool in catalog)
        for tool in catalog:
            if uses[tool.original_name] == 1 and tool.original_name in given:
                self._functions[tool.name] = given[tool.original_name]
        self._functions |= given
        self._runners: dict[str, Runner] = {}

    def find(self, name: str) -> "Runner":
        if name not in self._functions:
            raise MaskingError(
                f"The model called {name!r}, and run has no function for it. Run again with one: "
                f"the call is still pending. {did_you_mean(name, self._functions)}".strip()
            )
        if name not in self._runners:
            self._runners[name] = Runner(self._functions[name])
        return self._runners[name]


class Runner:
    """Calls a tool, with JSON arguments made into the dates, enums and models that it takes.

    Attributes:
        is_async: whether it is sure to return an awaitable.
    """

    def __init__(self, tool: Any) -> None:
        self._tool, self._takes_dict = tool, not callable(tool)
        self._bound: set[str] = set()
        self._adapter: TypeAdapter[Any] | None = None
        self._is_record = False
        if self._takes_dict:  # LangChain's tools convert their arguments themselves.
            only_async = getattr(tool, "coroutine", None) and not getattr(tool, "func", None)
            self._tool = tool.ainvoke if only_async else tool.invoke
        else:
            self._bound = {name for name, _ in bindings(tool) if name}
            try:
                signature = Signature(tool)
                self._bound, self._is_record = signature.bound, signature.is_record
                self._adapter = TypeAdapter(signature.typed(lenient=True))
            except UNREADABLE:
                pass  # Its schema was written by hand, and so it takes plain JSON values.
        self.is_async = any(
            inspect.iscoroutinefunction(layer) or inspect.isasyncgenfunction(layer)
            for layer in (self._tool, type(self._tool).__call__)
        )
        self.redact = Redaction(tool)

    def __call__(self, arguments: dict[str, Any]) -> object:
        if fixed := self._bound & arguments.keys():
            raise MaskingError(f"{min(fixed)!r} is fixed for this tool. Call it without that.")
        values = deepcopy(arguments)
        values = _convert(self._adapter, values) if self._adapter else values
        if self._is_record and self._adapter:
            return values
        result = self._tool(values) if self._takes_dict else self._tool(**values)
        if inspect.isasyncgen(result):
            return _collect(result)
        return list(result) if inspect.isgenerator(result) else result  # Its work is yet to do.


def _by_name(tools: Any) -> dict[str, Any]:
    if isinstance(tools, str):
        raise MaskingError("run takes the tools' functions. Give the task to add_user first.")
    if isinstance(tools, Mapping):
        pairs = list(tools.items())
    else:
        several = isinstance(tools, Iterable) and not _is_runnable(tools)
        pairs = [
            (tool.name if isinstance(tool, Tool) or object_fields(tool) else name_of(tool), tool)
            for tool in (tools if several else [tools])
        ]
    named: dict[str, Any] = {}
    for name, tool in pairs:
        function = (tool.function or tool) if isinstance(tool, Tool) else tool
        if not name or not _is_runnable(function):
            raise MaskingError(
                f"run can't call {shown(tool)} by name. Pass functions, or {{name: callable}}."
            )
        if (first := named.setdefault(name, function)) is not function and first != function:
            raise MaskingError(f"run has two functions named {name!r}. Pass {{name: callable}}.")
    return named


def _is_runnable(tool: Any) -> bool:
    return callable(tool) or hasattr(tool, "invoke")


def _is_same_method(one: object, other: object) -> bool:
    return inspect.ismethod(one) and inspect.ismethod(other) and one.__func__ is other.__func__


async def _collect(items: AsyncIterator[object]) -> list[object]:
    return [item async for item in items]


def _convert(adapter: TypeAdapter[Any], arguments: dict[str, Any]) -> Any:
    """Validate in Python mode, which keeps a `str | Path` a str. Strict types need JSON mode."""
    text = json.dumps(arguments)
    while True:
        try:
            return adapter.validate_python(arguments)
        except ValidationError as error:
            put = partial(_put_member, arguments, list(_members(adapter.core_schema)))
            if not any([*map(put, error.errors())]):
                if json.dumps(arguments, default=repr) != text:
                    raise
                return adapter.validate_json(text)


def _members(schema: object) -> Iterator[Enum]:
    """The members that a pydantic core schema has in a `Literal`."""
    if isinstance(schema, dict) and schema.get("type") == "literal":
        yield from (value for value in schema["expected"] if isinstance(value, Enum))
    elif isinstance(schema, dict | list | tuple):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from _members(inner)


def _put_member(arguments: Any, members: list[Enum], error: Any) -> bool:
    """For `Literal[Colour.RED]` pydantic takes only the member. Put it where its value failed."""
    context, path = error.get("ctx", {}), list(error["loc"])
    if error["type"] == "union_tag_invalid":
        path.append(context["discriminator"].strip("'"))
    holder, key, value = None, None, arguments
    for step in path:  # It also has the names of a union's branches.
        is_index = isinstance(value, list) and isinstance(step, int) and step < len(value)
        if is_index or (isinstance(value, dict) and step in value):
            holder, key, value = value, step, value[step]
    wanted = str(context.get("expected") or context.get("expected_tags"))
    for member in members:
        if holder and member.value == value and member is not value and repr(member) in wanted:
            holder[key] = member
            return True
    return False
