"""The one rewrite of history: old results make way for references to files."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from masking.agent.history import encode_past
from masking.agent.observations import reference, whole_text
from masking.agent.stats import Compaction
from masking.agent.workspace import Workspace, result_path
from masking.errors import MaskingError
from masking.prompt.transcript import Context, Entry

if TYPE_CHECKING:
    from masking.agent.conversation import Conversation
    from masking.mask import ToolMask


def compact(conversation: Conversation, keep: int) -> Compaction | None:
    """Swap all results but those of the last `keep` turns."""
    if not conversation.workspace:
        raise MaskingError(
            "compact moves results to files, so it needs a workspace. "
            "Start with Conversation(..., workspace=folder)."
        )
    if type(keep) is not int or keep < 0:
        raise MaskingError(f"keep is a number of steps, 0 or more, not {keep!r}.")
    return _adopt(conversation, _roomy(conversation, conversation.workspace, keep))


def compact_if_due(conversation: Conversation) -> Compaction | None:
    """Compact if the window is nearly full, and the room gained is worth the cache lost."""
    window, used = conversation._measure(), conversation._context.last.end
    if not (conversation.workspace and window.is_nearly_full(used)):
        return None
    context = _roomy(conversation, conversation.workspace, keep=1)
    worth_it = window.is_worth_compacting(used, context.last.end)
    return _adopt(conversation, context) if worth_it else None


def _adopt(conversation: Conversation, context: Context) -> Compaction | None:
    if context is conversation._context:
        return None
    conversation._resume(context)
    return context.compactions[-1]


def _roomy(conversation: Conversation, workspace: Workspace, keep: int) -> Context:
    """The latest results go too, if no step could be taken with them."""
    context = _compacted(conversation, workspace, keep)
    cramped = conversation._measure().is_cramped(context.last.end)
    return _compacted(conversation, workspace, 0) if cramped else context


def _compacted(conversation: Conversation, workspace: Workspace, keep: int) -> Context:
    """A new context in which only the last `keep` turns have their results in full.

    If there is nothing to swap, it is the present one. What the model wrote keeps its ids.
    """
    context, mask = conversation._context, conversation._mask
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
            ids = encode_past(mask, new.parts[0], entries, conversation._template_kwargs)
        elif swapped > before:
            ids, _ = conversation._encode(entries, new.last.role, part.state)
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
