"""The tools and the input items of the Responses API, in the library's terms."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

from masking.endpoint.dialect import MAX_TOOLS
from masking.endpoint.errors import blaming, invalid
from masking.endpoint.fields import is_object
from masking.endpoint.parts import checked, without_media
from masking.prompt.messages import Message
from masking.tools.custom import INPUT, grammar_problem
from masking.tools.deferred import loading_text, search_definition
from masking.tools.definitions import as_tools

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
        for at, tool in enumerate(tools):
            self._add(tool, f"tools[{at}]")
        self._opening = len([*takewhile(lambda one: _is_opening(one[1]), items)])
        for at, (path, item) in enumerate(items):
            if item.get("type") in ("additional_tools", "tool_search_output"):
                is_late = bool(self.offered) and at >= self._opening
                for n, tool in enumerate(_listed(item.get("tools"), f"{path}.tools")):
                    self._add(tool, f"{path}.tools[{n}]", late=is_late, repeats=True)
        if self.search:
            given, spaces = self.offered[SEARCH].given, self._deferred_namespaces()
            self.offered[SEARCH] = Offered(given, None, search_definition(SEARCH, spaces))

    @property
    def definitions(self) -> list[Item]:
        return [tool.definition for tool in self.offered.values()]

    def choice(self, given: Any) -> Any:
        """A `tool_choice` that names tools as the model calls them."""
        match given:
            case {"type": "allowed_tools", "tools": list(tools)}:
                named = (self._named(tool) for tool in tools if not self._is_left_out(tool))
                return {**given, "tools": [name for names in named for name in names]}
            case {"type": "namespace"}:
                return {"type": "allowed_tools", "mode": "required", "tools": self._named(given)}
            case dict():
                return self._named(given)[0]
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
        late: bool = False,
        repeats: bool = False,
    ) -> None:
        match tool:
            case {"type": "function" | "custom", "name": str(name)}:
                name, definition = _qualified(name, namespace and namespace["name"]), {**tool}
            case {"type": "namespace", "name": str()} if namespace is None:
                for at, inner in enumerate(_listed(tool.get("tools"), f"{path}.tools")):
                    self._add(inner, f"{path}.tools[{at}]", tool, late=late, repeats=repeats)
                return
            case {"type": "tool_search"} if namespace is None:
                name, definition = SEARCH, search_definition(SEARCH)
                if tool.get("execution") == "client":
                    definition |= {k: tool[k] for k in ("description", "parameters") if tool.get(k)}
                else:
                    self.search = SEARCH
            case {"type": "web_search"}:  # Codex sends it by default.
                return self.left_out.append(f"the hosted tool {_WEB_SEARCH}")
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                cause = f"This server can't run a tool of type {kind!r:.60}. Offer a function."
                raise invalid(f"{path}.type", cause, "unsupported_value")
            case _:
                raise invalid(path, "Write {'type': 'function', 'name': ..., 'parameters': {...}}.")
        if known := self.offered.get(name):
            if not repeats:
                raise invalid(path, f"There is a tool named {name!r:.80} already. Rename one.")
            if not known.definition.get("defer_loading"):
                return
        definition |= {"name": name} | ({"defer_loading": True} if late else {})
        # A namespace's own description is shown once, unless its tools may come one by one.
        about, own = namespace and namespace.get("description"), definition.get("description")
        is_first = not any(other.namespace is namespace for other in self.offered.values())
        if about and (is_first or definition.get("defer_loading")) and isinstance(own, str | None):
            definition["description"] = f"{about}\n{own or ''}".strip()
        if problem := self._grammar_problem(definition, path):
            self._broken[name] = problem
            return self.left_out.append(f"{path}, whose grammar doesn't compile")
        self.offered[name] = Offered(tool, namespace, definition)
        if len(self.offered) > MAX_TOOLS:
            raise invalid("tools", f"A request may have {MAX_TOOLS:,} tools at most.")

    def _grammar_problem(self, definition: Item, path: str) -> str | None:
        with blaming(path):
            grammar = as_tools([definition])[0].grammar if definition["type"] == "custom" else None
        if grammar is None:
            return None
        self._grammars.add(grammar)
        size = sum(map(len, self._grammars))
        if len(self._grammars) > _MAX_GRAMMARS or size > _MAX_GRAMMAR_CHARACTERS:
            most = f"{_MAX_GRAMMARS} grammars, of {_MAX_GRAMMAR_CHARACTERS:,} characters in all"
            raise invalid(path, f"A request may have {most}. Send fewer.")
        return grammar_problem(grammar)

    def _deferred_namespaces(self) -> list[str]:
        spaces = (space for tool, space, _ in self.offered.values() if tool.get("defer_loading"))
        lines = (f"{space['name']}: {space.get('description') or ''}" for space in spaces if space)
        return list(dict.fromkeys(lines))

    def _is_left_out(self, tool: Any) -> bool:
        return isinstance(tool, dict) and (
            tool.get("type") == _WEB_SEARCH or _name_of(tool) in self._broken
        )

    def _named(self, tool: Any) -> list[Item]:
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
            case {"type": "tool_search"}:
                names = [SEARCH]
            case _:
                raise invalid("tool_choice", f"{tool!r:.80} names no function or custom tool.")
        return [{"type": "function", "name": name} for name in names]

    def _messages(self, item: Item, path: str, is_late: bool) -> Iterator[Message]:
        call = {"type": "function_call", "call_id": item.get("call_id")}
        result = {"type": "function_call_output", "call_id": item.get("call_id")}
        match item.get("type", "message"), item:
            case "message", _:
                yield {"role": item.get("role"), "content": item.get("content") or ""}
            case "reasoning", _:
                yield {key: item.get(key) for key in ("type", "content", "summary")}
            case "function_call", {"name": str()}:
                arguments = self._arguments(item)
                yield call | {"name": _name_of(item), "arguments": arguments}
            case "custom_tool_call", {"name": str(), "input": str(text)}:
                yield call | {"name": _name_of(item), "arguments": json.dumps({INPUT: text})}
            case "tool_search_call", _:
                yield call | {
                    "name": SEARCH,
                    "arguments": self._arguments(item),
                }
            case "function_call_output" | "custom_tool_call_output", _:
                yield result | {"output": without_media(item.get("output", ""), self.left_out)}
            case "tool_search_output", _:
                yield result | {"output": self._loading(item["tools"], path)}
            case "additional_tools", _:
                if is_late and item["tools"]:
                    yield {"role": "system", "content": self._loading(item["tools"], path, False)}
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

    def _loading(self, tools: list[Item], path: str, searched: bool = True) -> str:
        names = [
            _qualified(inner.get("name", SEARCH), tool["name"] if inner is not tool else None)
            for tool in tools
            for inner in (tool["tools"] if tool["type"] == "namespace" else [tool])
            if inner["type"] != _WEB_SEARCH
        ]
        with blaming(f"{path}.tools"):
            known = [self.offered[name].definition for name in names if name in self.offered]
            return loading_text(as_tools(known), searched=searched)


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
