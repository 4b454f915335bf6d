"""The tools and the input items of the Responses API, in the library's terms."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile
from typing import Any, NamedTuple, TypeAlias

from masking.endpoint.dialect import MAX_TOOLS
from masking.endpoint.errors import blaming, invalid
from masking.endpoint.fields import is_object
from masking.endpoint.parts import Repeats, checked, content_of, without_media
from masking.prompt.messages import Message
from masking.tools.custom import INPUT, grammar_problem, read_format
from masking.tools.deferred import search_definition
from masking.tools.definitions import WRAPPERS, as_tools

Item: TypeAlias = dict[str, Any]
SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"
_SEPARATOR = "__"  # Some formats end a name at a dot.
_WEB_SEARCH = "web_search"
_MAX_GRAMMARS, _MAX_GRAMMAR_CHARACTERS = 64, 2**18  # In one request. Each is compiled at once.


class Offered(NamedTuple):
    """A tool as the client defined it, and as the model gets it."""

    given: Item
    namespace: Item | None
    definition: Item

    @property
    def is_deferred(self) -> bool:
        return bool(self.definition.get("defer_loading"))


class Toolset:
    """A request's tools, with those that its items bring along.

    Attributes:
        offered: by the name that the model calls, which has the namespace's in it.
        search: `SEARCH`, if the server is to run it.
        left_out: as in `Query`.
    """

    def __init__(self, tools: list[Item], items: Sequence[tuple[str, Item]]) -> None:
        self.offered: dict[str, Offered] = {}
        self.search: str | None = None
        self.left_out: list[str] = []
        self._broken: dict[str, str] = {}
        self._grammars: set[str] = set()
        self._repeats = Repeats()
        for at, tool in enumerate(tools):
            self._add(tool, f"tools[{at}]")
        self._opening = len([*takewhile(lambda one: _is_opening(one[1]), items)])
        topics = self._deferred_namespaces()
        for at, (path, item) in enumerate(items):
            if item.get("type") in ("additional_tools", "tool_search_output"):
                # Some tool has to be listed, and Codex compacts its history with none.
                lists_one = not all(tool.is_deferred for tool in self.offered.values())
                deferred = lists_one if at >= self._opening else None
                for n, tool in enumerate(_listed(item.get("tools"), f"{path}.tools")):
                    self._add(tool, f"{path}.tools[{n}]", deferred=deferred, again=True)
            if at == self._opening - 1:  # A later namespace mustn't change the prompt's start.
                topics = self._deferred_namespaces()
        if self.search:
            given = self.offered[SEARCH].given
            self.offered[SEARCH] = Offered(given, None, search_definition(SEARCH, topics))

    @property
    def definitions(self) -> list[Item]:
        return [tool.definition for tool in self.offered.values()]

    def choice(self, given: Any) -> Any:
        """A `tool_choice` that names tools as the model calls them."""
        match given:
            case {"type": "allowed_tools", "tools": list(tools)}:
                if len(tools) > MAX_TOOLS:
                    raise invalid("tool_choice", f"It may list {MAX_TOOLS:,} tools at most.")
                named = (self._named(tool) for tool in tools if not self._is_left_out(tool))
                return {**given, "tools": _functions(chain.from_iterable(named))}
            case {"type": "namespace"}:
                return self.choice({"type": "allowed_tools", "mode": "required", "tools": [given]})
            case dict():
                return _functions(self._named(given))[0]
        return given

    def messages(self, items: Sequence[tuple[str, Item]]) -> list[Message]:
        return [
            checked(message, path)
            for at, (path, item) in enumerate(items)
            for message in self._messages(item, path, is_late=at >= self._opening)
        ]

    def as_given(self, names: Sequence[str]) -> list[Item]:
        """These tools as the client defined them, each in its namespace."""
        tools = map(self.offered.__getitem__, names)
        return [{**space, "tools": [tool]} if space else tool for tool, space, _ in tools]

    def _add(
        self,
        tool: Any,
        path: str,
        namespace: Item | None = None,
        *,
        deferred: bool | None = None,
        again: bool = False,
    ) -> None:
        """`deferred` overrules the tool's own flag. With `again`, its name may be known."""
        match tool:
            case {"type": "function" | "custom", "name": str(name)} if not tool.keys() & WRAPPERS:
                name, definition = _qualified(name, namespace and namespace["name"]), {**tool}
            case {"type": "namespace", "name": str()} if namespace is None:
                deferred = True if deferred is None and tool.get("defer_loading") else deferred
                for at, inner in enumerate(_listed(tool.get("tools"), f"{path}.tools")):
                    self._add(inner, f"{path}.tools[{at}]", tool, deferred=deferred, again=again)
                return
            case {"type": "tool_search"} if namespace is None:
                name, definition = SEARCH, search_definition(SEARCH)
                if tool.get("execution") == "client":
                    definition |= {k: tool[k] for k in ("description", "parameters") if tool.get(k)}
                elif tool.get("execution") in ("server", None):
                    self.search = SEARCH
                else:
                    raise invalid(f"{path}.execution", "It must be client or server.")
            case {"type": "web_search"}:  # Codex sends it by default.
                return self.left_out.append(f"the hosted tool {_WEB_SEARCH}")
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                cause = f"This server can't run a tool of type {kind!r:.60}. Offer a function."
                raise invalid(f"{path}.type", cause, "unsupported_value")
            case _:
                raise invalid(path, "Write {'type': 'function', 'name': ..., 'parameters': {...}}.")
        if known := self.offered.get(name):
            if not again:
                raise invalid(path, f"There is a tool named {name!r:.80} already. Rename one.")
            if not known.is_deferred:
                return
        definition |= {"name": name} | ({} if deferred is None else {"defer_loading": deferred})
        # A namespace's own description is shown once, unless its tools may come one by one.
        about, own = namespace and namespace.get("description"), definition.get("description")
        if about and isinstance(own, str | None):
            is_shown = (other.namespace is namespace for other in self.offered.values())
            if definition.get("defer_loading") or not any(is_shown):
                definition["description"] = self._repeats.counted(f"{about}\n{own or ''}".strip())
        if not (problem := self._grammar_problem(definition, path)):
            self.offered[name] = Offered(tool, namespace, definition)
        elif name not in self._broken:
            self._broken[name] = problem
            self.left_out.append(f"{path}, whose grammar doesn't compile")
        if len(self.offered) + len(self._broken) > MAX_TOOLS:
            raise invalid("tools", f"A request may have {MAX_TOOLS:,} tools at most.")

    def _grammar_problem(self, definition: Item, path: str) -> str | None:
        if definition["type"] != "custom":
            return None
        with blaming(path):
            schema, grammar = read_format(definition, "It")
            if as_tools([definition])[0].parameters != schema:
                raise invalid(
                    path, "A custom tool takes one text. With a schema, it is a function."
                )
        if grammar is None:
            return None
        self._grammars.add(grammar)
        size = sum(map(len, self._grammars))
        if len(self._grammars) > _MAX_GRAMMARS or size > _MAX_GRAMMAR_CHARACTERS:
            most = f"{_MAX_GRAMMARS} grammars, of {_MAX_GRAMMAR_CHARACTERS:,} characters in all"
            raise invalid(path, f"A request may have {most}. Send fewer.")
        return grammar_problem(grammar)

    def _deferred_namespaces(self) -> list[str]:
        spaces = (tool.namespace for tool in self.offered.values() if tool.is_deferred)
        lines = (f"{space['name']}: {space.get('description') or ''}" for space in spaces if space)
        return list(dict.fromkeys(lines))

    def _is_left_out(self, tool: Any) -> bool:
        return isinstance(tool, dict) and (
            tool.get("type") == _WEB_SEARCH or _name_of(tool) in self._broken
        )

    def _named(self, tool: Any) -> list[str]:
        match tool:
            case {"type": "function" | "custom", "name": str(name)}:
                # The API lets a tool in a namespace go by its own name here.
                inside = [key for key, one in self.offered.items() if one.given.get("name") == name]
                is_plain = tool.get("namespace") or name in self.offered or len(inside) != 1
                names = [_name_of(tool)] if is_plain else inside
                if problem := self._broken.get(names[0]):
                    raise invalid("tool_choice", f"That tool's grammar can't be used: {problem}.")
            case {"type": "namespace", "name": name}:
                spaces = {key: one.namespace or {} for key, one in self.offered.items()}
                names = [key for key, space in spaces.items() if space.get("name") == name]
                if not names:
                    raise invalid("tool_choice", f"No tool is in a namespace {name!r:.80}.")
            case {"type": "tool_search"}:
                names = [SEARCH]
            case _:
                raise invalid("tool_choice", f"{tool!r:.80} names no function or custom tool.")
        return names

    def _messages(self, item: Item, path: str, is_late: bool) -> Iterator[Message]:
        call = {"type": "function_call", "call_id": item.get("call_id")}
        result = {"type": "function_call_output", "call_id": item.get("call_id")}
        match item.get("type") or "message", item:
            case "message", _:
                yield {"role": item.get("role"), "content": content_of(item, path)}
            case "reasoning", _:
                yield {key: item.get(key) for key in ("type", "content", "summary")}
            case "function_call", {"name": str()}:
                yield call | {"name": _name_of(item), "arguments": self._arguments(item)}
            case "custom_tool_call", {"name": str(), "input": str(text)}:
                yield call | {"name": _name_of(item), "arguments": json.dumps({INPUT: text})}
            case "tool_search_call", _:
                yield call | {"name": SEARCH, "arguments": self._arguments(item)}
            case "function_call_output" | "custom_tool_call_output", _:
                if "output" not in item:
                    raise invalid(f"{path}.output", "It must hold the tool's result.")
                yield result | {"output": without_media(item["output"], self.left_out)}
            case "tool_search_output", _:
                yield result | {"output": self._loading(item["tools"])}
            case "additional_tools", _:
                if is_late and item["tools"]:
                    yield {
                        "role": "system",
                        "content": self._loading(item["tools"], searched=False),
                    }
            case "function_call" | "custom_tool_call", _:
                raise invalid(path, "A call needs a name, and a custom tool's an input, as text.")
            case kind, _:
                cause = f"This server can't read an item of type {kind!r:.60}. Send it as text."
                raise invalid(f"{path}.type", cause, "unsupported_value")

    def _arguments(self, call: Item) -> Any:
        """A client can't mend its past, so arguments that were cut off are no error."""
        if is_object(call.get("arguments")):
            return call["arguments"]
        self.left_out.append("the arguments of past calls that are no JSON object")
        return {}

    def _loading(self, tools: list[Item], *, searched: bool = True) -> str:
        names = dict.fromkeys(
            _qualified(inner.get("name", SEARCH), tool["name"] if inner is not tool else None)
            for tool in tools
            for inner in (tool["tools"] if tool["type"] == "namespace" else [tool])
            if inner["type"] != _WEB_SEARCH
        )
        known = [self.offered[name].definition for name in names if name in self.offered]
        return self._repeats.loading(known, searched=searched)


def _functions(names: Iterable[str]) -> list[Item]:
    return [{"type": "function", "name": name} for name in dict.fromkeys(names)]


def _is_opening(item: Item) -> bool:
    return item.get("role") in ("system", "developer") or item.get("type") == "additional_tools"


def _listed(tools: Any, path: str) -> list[Any]:
    if not isinstance(tools, list):
        raise invalid(path, "It must be a list of tools.")
    return tools


def _qualified(name: Any, namespace: Any) -> str:
    is_default = not namespace or namespace == _DEFAULT_NAMESPACE
    return str(name) if is_default else f"{namespace}{_SEPARATOR}{name}"


def _name_of(call: Item) -> str:
    return _qualified(call.get("name"), call.get("namespace"))
