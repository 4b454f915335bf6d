"""The part of a prompt that lists the tools.

A template is never handed the whole catalog. Some take quadratic time over it (granite's), and
some crash on a valid schema (Hermes-3's). So the list is rendered once, a few tools at a time,
and pasted into each prompt between two bookmarks.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from masking.errors import MaskingError
from masking.formats import probe
from masking.formats.template import Template, TemplateFailure
from masking.formats.writer import Call
from masking.prompt.messages import Message
from masking.prompt.schemas import SchemaShower
from masking.tokenizer.encoder import BOOKMARKS, Escaper, unescape

if TYPE_CHECKING:
    from masking.tools.catalog import Tool

_Definition: TypeAlias = dict[str, Any]
"""What stands under "function" in OpenAI's Chat shape of a tool."""

_CHUNK = 32
_FROM, _TO = BOOKMARKS
_DUMMY: _Definition = probe.TOOL["function"]
_SCALARS = ("string", "number", "integer", "boolean")


class ToolListing:
    """Renders prompts that list one catalog."""

    def __init__(self, template: Template, escaper: Escaper, tools: Sequence[Tool]) -> None:
        self._template, self._escaper, self._tools = template, escaper, tools
        self._lists: dict[str, str] = {}
        self._shower = SchemaShower(
            lambda one: self._render([probe.USER], [one], {}), template.source
        )

    def render(self, messages: Sequence[Message], extra: Mapping[str, Any]) -> str:
        """The template's output for escaped `messages` and every tool."""
        if not self._tools:
            with suppress(TemplateFailure):  # A template that is only for tools wants a list.
                return self._template.render_any(messages, None, **extra)
        if not self._tools or not self._can_paste:
            return self._render(messages, self._all, extra)
        before, sample, after = self._cut(messages, [_DUMMY], self._last, extra)
        if not sample:  # The extra variables turned the tools off.
            return before
        if _FROM in after:  # Nemo lists the tools before each copy of the last user's message.
            return self._render(messages, self._all, extra)
        # The extra variables may change how tools are written, and then the sample changes too.
        if sample not in self._lists:
            starts = range(0, len(self._tools) - 1, _CHUNK)
            chunks = (self._tools[i : min(i + _CHUNK, len(self._tools) - 1)] for i in starts)
            self._lists[sample] = "".join(self._list(chunk, extra) for chunk in chunks)
        return before + self._lists[sample] + after

    def rewritten(self) -> list[str]:
        """The names of the tools that the template is given in another form than their own."""
        forms = zip(self._tools, self._all, strict=True)
        return [tool.name for tool, form in forms if form != self._escaped(tool)]

    @cached_property
    def _can_paste(self) -> bool:
        """Whether pasting gives the same text. It doesn't if the template numbers the tools."""
        a, b, c = ({**_DUMMY, "name": name, "description": name * 2} for name in "abc")
        messages = [probe.USER, *probe.exchange(Call("a", *probe.CALL[1:]))]
        try:
            before, _, after = self._cut(messages, [_DUMMY], c, {})
        except TemplateFailure:  # It looks a call's tool up.
            return False
        pasted = before + self._entries([a], {}) + self._entries([b], {}) + after
        return unescape(pasted) == self._render(messages, [a, b, c], {})

    @cached_property
    def _last(self) -> _Definition:
        return self._fit(self._tools[-1], {})[0]

    @cached_property
    def _all(self) -> list[_Definition]:
        return [self._fit(tool, {})[0] for tool in self._tools]

    def _list(self, tools: Sequence[Tool], extra: Mapping[str, Any]) -> str:
        try:
            return self._entries([self._shower.shown(self._escaped(t)) for t in tools], extra)
        except TemplateFailure:
            return "".join(self._fit(tool, extra)[1] for tool in tools)

    def _fit(self, tool: Tool, extra: Mapping[str, Any]) -> tuple[_Definition, str]:
        """The first of a tool's `_forms` that the template can write, and its entry in the list."""
        *forms, last_resort = _forms(self._escaped(tool))
        for form in forms:
            with suppress(TemplateFailure):
                shown = self._shower.shown(form)
                return shown, self._entries([shown], extra)
        try:
            return last_resort, self._entries([last_resort], extra)
        except TemplateFailure as error:
            raise MaskingError(f"Tool {tool.name!r} can't be listed. {error}") from None

    def _escaped(self, tool: Tool) -> _Definition:
        described = (
            {"description": self._escaper.text(tool.description)} if tool.description else {}
        )
        parameters = self._escaper.data(tool.parameters)
        return {"name": self._escaper.text(tool.name), **described, "parameters": parameters}

    def _entries(self, functions: Sequence[_Definition], extra: Mapping[str, Any]) -> str:
        return self._cut([probe.USER], functions, _DUMMY, extra)[1]

    def _cut(
        self,
        messages: Sequence[Message],
        functions: Sequence[_Definition],
        following: _Definition,
        extra: Mapping[str, Any],
    ) -> tuple[str, str, str]:
        """A prompt, cut at the name of the first function and at that of the one that follows."""
        first, *others = functions
        marked = [_bookmark(first, _FROM), *others, _bookmark(following, _TO)]
        before, _, rest = self._render(messages, marked, extra).partition(_FROM)
        entries, _, after = rest.partition(_TO)
        return before, entries, after

    def _render(
        self,
        messages: Sequence[Message],
        functions: Sequence[_Definition],
        extra: Mapping[str, Any],
    ) -> str:
        tools = [{"type": "function", "function": function} for function in functions]
        return self._template.render_any(messages, tools, **extra)


def _bookmark(function: _Definition, mark: str) -> _Definition:
    return {**function, "name": mark + function["name"]}


def _forms(function: _Definition) -> Iterator[_Definition]:
    """A tool as given, then in equivalent forms that are ever easier for a template to write."""
    yield function
    schema = function["parameters"]
    described = {"name": function["name"], "description": function.get("description", "")}
    properties = schema.get("properties", {})
    if isinstance(properties, dict):
        simple = {key: _simplified(value) for key, value in properties.items()}
        yield {**described, "parameters": {**schema, "properties": simple}}
    text = f"{described['description']} Arguments: {json.dumps(schema, ensure_ascii=False)}"
    empty = {"type": "object", "properties": {}, "required": []}
    yield {**described, "description": text.lstrip(), "parameters": empty}


def _simplified(schema: Any) -> dict[str, Any]:
    """An argument's schema with a description, and any type but a scalar moved into `allOf`."""
    if not isinstance(schema, dict):
        return {"allOf": [schema], "description": ""}
    rest = {key: value for key, value in schema.items() if key != "description"}
    plain = schema.get("type", "string") in _SCALARS
    return {**(rest if plain else {"allOf": [rest]}), "description": schema.get("description", "")}
