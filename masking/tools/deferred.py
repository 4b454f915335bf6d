"""Deferred tools, which a prompt doesn't list, and which no turn may call until they are loaded.

A tool is loaded by a message that holds its definition, such as the result of a search. That is
all the state there is. So loading only appends to a prompt, and holds in a fork or a saved file.
"""

from __future__ import annotations

import json
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from masking.choice import Choice
from masking.errors import MaskingError
from masking.tools.catalog import Catalog, Tool
from masking.tools.definitions import as_tools

if TYPE_CHECKING:
    from masking.tools.search import Index

_LOADED = "You can now call these tools, in the same way as the others:"
# Without this line, granite-4.0-350m takes the result for the answer, and makes no call.
_GO_ON = "The search only loaded these tools. Next, call the one that fits the request."
_NONE_FOUND = "No tool was found. Search with other words, or go on without one."
_DEFINITION = re.compile(r'^\{"type": "function", "function": \{"name": "([^"]+)".*', re.MULTILINE)
SEARCH_RESULTS = 5


# A model reads this docstring. `Conversation.run` answers the calls with `search_deferred`.
def tool_search(query: str) -> str:
    """Find more tools. If none of your tools fits the request, search here first.

    Args:
        query: What the tool should do.
    """
    raise MaskingError("Outside run, answer tool_search with mask.load(mask.search(query)).")


def search_definition(name: str, topics: Iterable[str] = ()) -> dict[str, Any]:
    """`tool_search` under any name. Each of `topics` tells the model of some tools to find."""
    (tool,) = as_tools(tool_search)
    fields = {"description": "\n".join([tool.description, *topics]), "parameters": tool.parameters}
    return {"type": "function", "name": name, **fields}


def defer(tools: Any) -> list[Tool]:
    """These tools, as if each definition had `"defer_loading": true`."""
    return [replace(tool, deferred=True) for tool in as_tools(tools)]


def search_deferred(catalog: Catalog, query: str) -> list[Tool]:
    """What `tool_search` finds: the deferred tools whose words best match the query."""
    names = _index(catalog).search(query, SEARCH_RESULTS) if catalog.deferred else []
    return [catalog.tools[catalog.index[name]] for name in names]


def loading_text(tools: Iterable[Tool], *, searched: bool = True) -> str:
    """The text of a message that loads these tools, which is most often a search's result."""
    lines = [*map(_definition, tools)]
    return "\n".join([_LOADED, *lines, *[_GO_ON] * searched]) if lines else _NONE_FOUND


def loads_tools(text: str) -> bool:
    """Whether a text is a `loading_text`, which mustn't be shortened or reworded."""
    return text.startswith(_LOADED)


def loaded_by(catalog: Catalog, messages: Iterable[Mapping[str, Any]]) -> set[str]:
    """The deferred tools whose definitions, as the catalog has them now, are in these messages."""
    texts = (message["content"] for message in messages if message["role"] != "assistant")
    return {
        found[1]
        for text in texts
        if _LOADED in text
        for found in _DEFINITION.finditer(text)
        if found[1] in catalog.deferred
        and found[0] == _definition(catalog.tools[catalog.index[found[1]]])
    }


def available(catalog: Catalog, choice: Choice, loaded: Container[str]) -> Choice:
    """The choice, less the deferred tools that aren't loaded. It names each tool that is left."""
    if not catalog.deferred or choice.mode == "none":
        return choice
    wanted = [catalog.names[at] for at in catalog.select(choice).nonzero()[0]]
    if names := tuple(name for name in wanted if name not in catalog.deferred or name in loaded):
        mode = "auto" if choice.mode == "auto" else "specified"
        return replace(choice, mode=mode, patterns=names, deny=())  # type: ignore[arg-type]
    if choice.mode == "auto":
        return choice.without_calls()
    raise MaskingError(
        f"A call is required, but {wanted[0]!r} is deferred and no message has loaded it or any "
        "other allowed tool. Allow a search first, or don't defer it."
    )


def _definition(tool: Tool) -> str:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    text = json.dumps({"type": "function", "function": function}, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()


@lru_cache(maxsize=8)
def _index(catalog: Catalog) -> Index:
    from masking.tools.search import Index  # bm25s is slow to import.

    return Index([tool for tool in catalog.tools if tool.deferred])
