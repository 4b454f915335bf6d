"""The one rewrite of history: old results make way for references to files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from masking.agent.context import Context, Entry
from masking.agent.history import encode_past
from masking.agent.observations import reference, whole_text
from masking.agent.stats import Compaction
from masking.agent.workspace import Workspace, result_path

if TYPE_CHECKING:
    from masking.mask import ToolMask


def compacted(
    context: Context,
    keep: int,
    mask: ToolMask,
    workspace: Workspace,
    template_kwargs: Mapping[str, Any],
) -> Context:
    """A new context in which only the last `keep` turns have their results in full.

    If there is nothing to swap, it is `context` itself. What the model wrote keeps its ids.
    """
    new = Context(marks=dict(context.marks))
    turns = swapped = 0
    for ids, part in context.pieces():
        entries, before = [], swapped
        for entry in part.entries:
            turns += entry.message["role"] == "assistant"
            old = turns <= context.last.turns - keep
            entries.append(_swap(entry, mask, workspace) if old and entry.swappable else entry)
            swapped += entries[-1] is not entry
        if swapped > before and part.given:
            ids = encode_past(mask, new, entries, template_kwargs)
        elif swapped > before:
            messages = [entry.message for entry in entries]
            ids = mask._chat.continuation(messages, new.last.role, template_kwargs)
        new.append((ids, replace(part, entries=tuple(entries))))
    if not swapped:
        return context
    step = sum(part.usage is not None for part in context.parts)
    record = Compaction(step, swapped, context.last.end, new.last.end)
    new.compactions = (*context.compactions, record)
    return new


def _swap(entry: Entry, mask: ToolMask, workspace: Workspace) -> Entry:
    """The reference to `entry`, unless that would be no shorter."""
    data = whole_text(entry).encode(errors="backslashreplace")
    short = reference(entry, entry.file or result_path(data))
    texts = (e.message["content"].encode(errors="replace") for e in (short, entry))
    after, before = (len(mask._automaton.vocabulary.encode(text)) for text in texts)
    if after >= before:
        return entry
    if not entry.file:
        workspace._store(data)
    elif not (workspace.root / entry.file).is_file():
        return entry  # Its start is all that is left of it.
    return short
