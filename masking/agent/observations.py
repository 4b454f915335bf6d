"""The messages that give the model its results, errors and plan. Long results go to files."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from hashlib import sha256
from importlib.resources import files
from typing import Any, TypeAlias

from jinja2 import StrictUndefined, Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from masking.agent.folder import TODO, result_path
from masking.agent.workspace import Workspace
from masking.errors import MaskingError
from masking.prompt.results import find_url, render, well_formed
from masking.prompt.transcript import Entry
from masking.tools.deferred import loads_tools
from masking.turn import RejectedCall, ToolCall

Redact: TypeAlias = Callable[[str, bool], str]
# Sandboxed, because a saved conversation brings its templates along.
_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
_VARIATIONS = ("variation_1", "variation_2", "variation_3", "variation_4")


class Variation:
    """Varies the wording of results: each round uses every template once, in a seeded order."""

    def __init__(self, seed: int | None, sources: Sequence[str] | None) -> None:
        if seed is not None and type(seed) is not int:
            raise MaskingError(f"variation is a seed, such as 0, or None for off, not {seed!r}.")
        is_list = isinstance(sources, Collection) and not isinstance(sources, str)
        if sources is not None and (seed is None or not is_list or not sources):
            raise MaskingError(
                "variation_templates takes a list of Jinja sources, and a seed in variation=."
            )
        self.seed = seed
        self.sources = None if sources is None else list(sources)
        self._templates = [*map(_compile, sources)] if sources else [*map(_shipped, _VARIATIONS)]

    def apply(self, position: int, name: str, result: str) -> str:
        """Render `result` with the template for the conversation's `position`-th result."""
        if self.seed is None:
            return result
        lap, place = divmod(position, len(self._templates))
        # Not `random.shuffle`, whose order Python doesn't promise to keep between versions.
        order = sorted(
            range(len(self._templates)),
            key=lambda n: sha256(f"{self.seed} {lap} {n}".encode()).digest(),
        )
        try:
            return self._templates[order[place]].render(name=name, result=result)
        except Exception as error:
            raise MaskingError(
                f"A variation template fails on the result of {name}: {error}. "
                "Write templates that take any text."
            ) from error


@dataclass(frozen=True)
class Observations:
    """Builds a conversation's messages for tool results, and those that repeat `todo.md`."""

    workspace: Workspace | None
    variation: Variation

    def result(
        self,
        call: ToolCall,
        result: object,
        source: str | None,
        position: int,
        redact: Redact | None = None,
    ) -> Entry:
        """A call's result. `position` counts up through the conversation, for the variation.

        Args:
            redact: takes secrets out of a text, and is told whether that is an error.
        """
        workspace, file = self.workspace, None
        keep = partial(workspace.folder.store, suffix=".bin") if workspace else None
        text, failed, stated = render(result, keep)
        if redact:
            text, stated = redact(text, failed), stated and redact(stated, failed)
        if loads_tools(text):
            return Entry(_message(call, text))
        source = well_formed(str(source)) if source else find_url(call.arguments) or stated
        if workspace and len(text) > workspace.limit:
            file = workspace.folder.store(text.encode())
            text = _shipped("observation_stored").render(
                start=text[: workspace.preview], size=len(text), path=file, source=source
            )
        if failed:
            return failure(call, text)
        worded = self.variation.apply(position, call.name, text)
        original = text if worded != text and not file else None
        return Entry(_message(call, worded), True, source, file, original)

    def recital(self, turns: int) -> Entry | None:
        """The message that repeats `todo.md`, if one is due after this many turns."""
        workspace = self.workspace
        if not (workspace and workspace.recite_every and turns) or turns % workspace.recite_every:
            return None
        if not os.path.isfile(workspace.folder.todo):
            return None
        try:
            todo = workspace.file_read(TODO).removeprefix("\ufeff").replace("\r\n", "\n").strip()
        except MaskingError as error:
            todo = f"[{error}]"
        message = {"role": "user", "content": _shipped("recital").render(todo=todo)}
        return Entry(message, swappable=True) if todo else None

    def shortened(self, entry: Entry, size: Callable[[Entry], int]) -> Entry:
        """Move an entry's text to a file and refer to that, unless the reference is no smaller."""
        assert self.workspace
        content = entry.message["content"]
        data = well_formed(content if entry.original is None else entry.original).encode()
        file = entry.file or result_path(data)
        text = _shipped("observation_reference").render(path=file, source=entry.source)
        text = f"Error: {text}" if entry.message.get("is_error") else text
        short = Entry({**entry.message, "content": text}, source=entry.source, file=file)
        if size(short) >= size(entry):
            return entry
        if not entry.file:
            self.workspace.folder.store(data)
        elif not (self.workspace.root / file).is_file():
            return entry  # The file was deleted, so the preview is all that is left of the result.
        return short


def with_notes(entry: Entry, notes: Callable[[str], Iterable[str]]) -> Entry:
    """A result with our own remarks after it. `notes` gets a text that tells results apart."""
    content = entry.message["content"]
    if not (remarks := [f"[{note}]" for note in notes(entry.file or entry.original or content)]):
        return entry
    message = {**entry.message, "content": well_formed("\n".join([content, *remarks]))}
    return replace(entry, message=message)


def rejection(call: RejectedCall, available: Sequence[str]) -> Entry:
    """The error message that the model gets as a rejected call's result."""
    return failure(call, _shipped("observation_rejected").render(call=call, available=available))


def correction(answer: RejectedCall) -> Entry:
    """The error for an invalid answer, as a user's message, since a tool's must follow a call."""
    return Entry(
        {"role": "user", "content": well_formed(f"Error: {answer.message}"), "is_error": True}
    )


def failure(call: ToolCall | RejectedCall, text: str) -> Entry:
    return Entry({**_message(call, f"Error: {text}"), "is_error": True})


def _message(call: ToolCall | RejectedCall, text: str) -> dict[str, Any]:
    named = {"name": well_formed(call.name)} if call.name else {}
    return {"role": "tool", "tool_call_id": call.id, **named, "content": well_formed(text)}


@cache
def _shipped(name: str) -> Template:
    return _JINJA.from_string((files("masking.templates") / f"{name}.jinja").read_text("utf-8"))


def _compile(source: str) -> Template:
    probe = "the probe's result"
    try:
        template = _JINJA.from_string(source)
        shown = template.render(name="tool", result=probe)
    except Exception as error:  # A template can raise anything, as {{ 1 / 0 }} does.
        cause = str(error)
    else:
        if probe in shown:
            return template
        cause = "it leaves out the result"
    raise MaskingError(
        f"The variation template {source!r:.60} can't be used: {cause}. "
        "Write Jinja that shows {{ result }}, and {{ name }} if you like."
    )
