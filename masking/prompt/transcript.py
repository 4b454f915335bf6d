"""A conversation's record: its ids, and what each stretch of them says."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from masking.agent.stats import Compaction, Tokens
from masking.turn import ToolCall

Role: TypeAlias = Literal["opening", "system", "user", "assistant", "tool"]
SYSTEM = "system"
"""The breakpoint at the end of the system prompt and the tools."""


@dataclass(frozen=True)
class Entry:
    """One message, and what compaction has to know about it. The message is never changed."""

    message: dict[str, Any]
    swappable: bool = False
    """Whether a reference may take its place."""
    source: str | None = None
    file: str | None = None
    """The workspace file that holds all of it."""
    original: str | None = None
    """The result, where variation has put words around it."""


@dataclass(frozen=True)
class Slot:
    """The place of one call's result. It is filled once the result is in."""

    call: ToolCall | None
    """None for a rejected call, which is answered at once."""
    result: Entry | None = None


@dataclass(frozen=True)
class Part:
    """Messages that were encoded together, and how things stood after them."""

    role: Role
    """The role of its last message."""
    entries: tuple[Entry, ...]
    state: str
    slots: tuple[Slot, ...] = ()
    """Results wait here until all are in, since they go into the context in the calls' order."""
    usage: Tokens | None = None
    """What it cost, if this conversation's model wrote it."""
    given: bool = False
    """Whether it is the history that the conversation started from."""
    end: int = 0
    """The number of ids through this part."""
    turns: int = 0
    """The number of assistant turns through this part."""


Piece: TypeAlias = tuple[Sequence[int], Part]


@dataclass
class Context:
    """Parts and their ids. An append takes effect whole or not at all, even under Ctrl-C."""

    parts: list[Part] = field(default_factory=list)
    marks: dict[str, int] = field(default_factory=lambda: {SYSTEM: 1})
    """The number of parts before each breakpoint."""
    compactions: tuple[Compaction, ...] = ()
    _ids: list[int] = field(default_factory=list)
    """An interrupted append can leave ids past the last part's end. They don't count."""
    _call_ids: set[str] = field(default_factory=set)
    _searched: int = 0
    """The number of parts whose calls are in `_call_ids`."""

    @property
    def last(self) -> Part:
        return self.parts[-1]

    def ids(self, parts: int | None = None) -> list[int]:
        """A new list of the ids of so many parts, or of all."""
        return self._ids[: self.parts[-1 if parts is None else parts - 1].end]

    def call_ids(self) -> Set[str]:
        """The ids of all calls so far. A rejected call's is only in its answer."""
        for part in self.parts[self._searched :]:
            for message in (entry.message for entry in part.entries):
                made = (call.get("id") for call in message.get("tool_calls", ()))
                self._call_ids.update(map(str, [message.get("tool_call_id"), *made]))
        self._searched = len(self.parts)
        return self._call_ids

    def pieces(self) -> Iterator[Piece]:
        """Each part with its ids."""
        start = 0
        for part in self.parts:
            yield self._ids[start : part.end], part
            start = part.end

    def append(self, *pieces: Piece) -> None:
        end, turns = (self.last.end, self.last.turns) if self.parts else (0, 0)
        del self._ids[end:]
        placed = []
        for ids, part in pieces:
            self._ids += ids
            turns += sum(entry.message["role"] == "assistant" for entry in part.entries)
            placed.append(replace(part, end=len(self._ids), turns=turns))
        self.parts += placed  # This one operation is what commits.

    def branch(self, parts: int) -> Context:
        """A copy of the first so many parts, with nothing spent yet."""
        return Context(
            [replace(part, usage=None) if part.usage else part for part in self.parts[:parts]],
            {name: at for name, at in self.marks.items() if at <= parts},
            _ids=self.ids(parts),
        )
