"""The tools and the content blocks of the Messages API, in the library's terms."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any, TypeAlias

from masking.endpoint.errors import invalid
from masking.endpoint.parts import Repeats, checked, content_of, without_media
from masking.prompt.messages import Message
from masking.tools.deferred import search_definition

Block: TypeAlias = dict[str, Any]
_SEARCH = "tool_search_tool"
# Claude Code's first line. It differs from run to run, so no two runs would share a prefix.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Conversion:
    """Reads one request.

    Attributes:
        search, left_out: as in `Query`.
    """

    def __init__(self, tools: list[Block]) -> None:
        self.search: str | None = None
        self.left_out: list[str] = []
        self._repeats = Repeats()
        self.definitions = [self._definition(one, f"tools[{at}]") for at, one in enumerate(tools)]
        self._by_name = {definition["name"]: definition for definition in self.definitions}

    def messages(self, system: Any, messages: list[Block]) -> list[Message]:
        read = [*_system(system)]
        for at, message in enumerate(messages):
            path = f"messages[{at}]"
            if (role := message.get("role")) not in ("user", "assistant", "system"):
                raise invalid(f"{path}.role", "It must be user, assistant or system.")
            content = content_of(message, path)
            blocks = content if isinstance(content, list) else [content]
            read += (checked(one, path) for one in self._split(role, blocks))
        return read

    def _definition(self, tool: Block, path: str) -> Block:
        kind = tool.get("type") or "custom"
        match tool:
            case {"name": str(), "input_schema": dict()} if kind == "custom":
                return {key: value for key, value in tool.items() if key != "cache_control"}
            case {"name": str(name)} if "tool_search" in name and str(kind).startswith(_SEARCH):
                if self.search:  # Its calls would go to the client, which can't run them.
                    raise invalid(path, "There is a tool search already. Send only one.")
                self.search = name  # Either kind is served by the one that takes words.
                return search_definition(name)
            case _ if kind == "custom":
                raise invalid(path, "Write {'name': ..., 'input_schema': {...}}.")
        cause = f"This server can't offer a tool of type {kind!r:.60}. Give it an input_schema."
        raise invalid(f"{path}.type", cause, "unsupported_value")

    def _split(self, role: str, content: list[Any]) -> Iterator[Message]:
        """One message, or several: a search that the server ran has ended a turn."""
        blocks: list[Any] = []
        for block in content:
            match block:
                case {"type": "server_tool_use", "name": str(name)} if "tool_search" in name:
                    blocks.append({**block, "type": "tool_use"})
                case {"type": "tool_search_tool_result", "content": dict(result)}:
                    yield from [{"role": role, "content": blocks}] if blocks else []
                    blocks, found = [], result.get("tool_references")
                    text = self._loading(found if isinstance(found, list) else [])
                    yield {
                        "role": "tool",
                        "tool_call_id": block.get("tool_use_id"),
                        "content": text,
                    }
                case {"type": "tool_result", "content": list(result)}:
                    blocks.append({**block, "content": self._result(result)})
                case _:
                    blocks.append(block)
        if blocks or not content:
            yield {"role": role, "content": blocks}

    def _result(self, blocks: list[Any]) -> Any:
        if found := [*filter(_is_reference, blocks)]:
            others = filterfalse(_is_reference, blocks)
            blocks = [{"type": "text", "text": self._loading(found)}, *others]
        return without_media(blocks, self.left_out)

    def _loading(self, references: list[Any]) -> str:
        """A reference to a tool that the request no longer has loads nothing."""
        names = (str(one.get("tool_name")) for one in references if isinstance(one, dict))
        known = [self._by_name[name] for name in dict.fromkeys(names) if name in self._by_name]
        return self._repeats.loading(known)


def _is_reference(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") == "tool_reference"


def _system(given: Any) -> Iterator[Message]:
    texts = []
    for block in given if isinstance(given, list) else [given]:
        match block:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(_BILLING.sub("", text))
            case _:
                raise invalid("system", "It must be a text, or a list of text blocks.")
    if any(texts):
        yield {"role": "system", "content": "\n".join(filter(None, texts))}
