"""A conversation's messages and their token ids, with no model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import chain, takewhile
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias

from masking.choice import Choice
from masking.errors import MaskingError
from masking.formats.roles import says
from masking.formats.template import dated
from masking.prompt import notes
from masking.prompt.chat import Chat
from masking.prompt.messages import Message, with_results
from masking.prompt.results import find_url
from masking.tools.deferred import loads_tools
from masking.turn import ToolCall

Role: TypeAlias = Literal["opening", "system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Entry:
    """One message, and what compaction has to know about it. The message is never changed."""

    message: Message
    swappable: bool = False
    """Whether a reference to a file may take its place."""
    source: str | None = None
    """The URL that it came from."""
    file: str | None = None
    """The workspace file that holds all of it."""
    original: str | None = None
    """The bare result, if `variation` has added words around it."""


class CallAndResult(NamedTuple):
    call: ToolCall | None
    """None for a rejected call, whose result says why it was."""
    result: Entry | None = None
    """None until the result has come."""


class Exchange(NamedTuple):
    """A message of a given history, and the results that follow it."""

    message: Message | None
    """None if the history starts with a result."""
    calls: list[CallAndResult]


@dataclass(frozen=True)
class Part:
    """Messages that were encoded together."""

    role: Role
    """The role of its last message, or "opening" for the system prompt and the tools."""
    entries: tuple[Entry, ...]
    ids: tuple[int, ...]
    state: str = ""
    """A label that the owner finds again after a `cut`, such as a policy's state."""
    given: bool = False
    """Whether it is a history that was rendered as a whole."""

    @property
    def turns(self) -> int:
        return sum(entry.message["role"] == "assistant" for entry in self.entries)


@dataclass(frozen=True)
class Transcript:
    """An opening with the system prompt and the tools, and then the parts of the history.

    It never changes: each method gives a new one that shares its parts. So a change takes effect
    whole or not at all, and a fork costs nothing. What a model wrote keeps the ids that it was
    sampled as, and only new messages are encoded. The history's ids don't depend on the tools, so
    the opening can be swapped for one with another list.
    """

    chat: Chat
    template_kwargs: Mapping[str, Any]
    listed: frozenset[str] | None = None
    """Under focus, the names of the tools that the opening lists. None means the whole catalog."""
    day: date = field(default_factory=lambda: date.today())
    """The date that the template is told. A later one is appended."""
    parts: tuple[Part, ...] = ()
    open_calls: tuple[CallAndResult, ...] = ()
    """The last turn's calls, until all have results. These are then appended in call order."""
    # Running totals, so that a step's work doesn't grow with the history.
    length: int = 0
    turns: int = 0
    call_ids: frozenset[str] = frozenset()

    @classmethod
    def begin(
        cls,
        chat: Chat,
        system: Message | None,
        template_kwargs: Mapping[str, Any],
        listed: frozenset[str] | None = None,
        state: str = "",
    ) -> Transcript:
        empty, entries = cls(chat, template_kwargs, listed), (Entry(system),) if system else ()
        return empty.with_parts([Part("opening", entries, empty.encode_opening(entries), state)])

    @property
    def last(self) -> Part:
        return self.parts[-1]

    @property
    def head(self) -> int:
        """The number of ids in the opening."""
        return len(self.parts[0].ids)

    @property
    def pending(self) -> list[ToolCall]:
        return [call for call, result in self.open_calls if call and not result]

    def messages(self) -> list[Message]:
        return [entry.message for part in self.parts for entry in part.entries]

    def ids(self, parts: int | None = None) -> list[int]:
        """The ids of the first so many parts, or of all."""
        return list(chain.from_iterable(map(attrgetter("ids"), self.parts[:parts])))

    def prompt(self) -> list[int]:
        """All ids, and then those that open an assistant's turn."""
        return self.ids() + self.chat.header(self.last.role)

    def around_tools(self) -> tuple[list[int], list[int]]:
        """The ids of its system text before the tools and after them, as `Chat` gives them."""
        system = [entry.message for entry in self.parts[0].entries]
        return self.chat.around_tools(system, self._variables)

    def said(self) -> str:
        """The text of the latest message that the user, and not we, wrote."""
        entries = (entry for part in reversed(self.parts) for entry in reversed(part.entries))
        return next((str(entry.message["content"]) for entry in entries if _is_request(entry)), "")

    def latest_request(self) -> range:
        """The range in `ids()` of the latest message that the user, and not we, wrote."""
        end = self.length
        for part in reversed(self.parts):
            start = end - len(part.ids)
            for at in reversed(range(len(part.entries))):
                entry = part.entries[at]
                if not _is_request(entry):
                    continue
                if len(part.entries) == 1:
                    return range(start, end)
                wanted = self.encode(
                    [entry], part.entries[at - 1].message["role"] if at else "opening"
                )
                # Its first id can be a gap that a whole history splits in another way.
                found = _as_text(part.ids).rfind(_as_text(wanted[1:]))
                first = start + max(found - 1, 0)
                return range(first, start + found + len(wanted) - 1 if found >= 0 else end)
            end = start
        return range(0)

    def listing(self, listed: frozenset[str] | None, chat: Chat | None = None) -> Transcript:
        """A copy whose opening lists these tools, from `chat`'s catalog if that is given."""
        if listed == self.listed and chat is None:
            return self
        new = replace(self, chat=chat or self.chat, listed=listed)
        old, *history = self.parts
        opening = replace(old, ids=new.encode_opening(old.entries))
        new = replace(
            new, parts=(opening, *history), length=self.length - self.head + len(opening.ids)
        )
        if history and _lists_nothing(new) != _lists_nothing(self):
            first = history[0]
            if first.given or first.role != "assistant":
                first = replace(first, ids=new.encode_history(first.entries))
            return new.with_parts([opening, first, *history[1:]], self.open_calls)
        return new

    def append(self, entries: Sequence[Entry], state: str = "") -> Transcript:
        """A copy with these messages appended: a user's, or all results of the last turn."""
        ids = (
            self.encode_history(entries)
            if self.last.role == "opening" and _lists_nothing(self)
            else self.encode(entries, self.last.role, self.parts)
        )
        return _extended(self, (Part(entries[-1].message["role"], tuple(entries), ids, state),))

    def with_date(self) -> Transcript:
        """A copy that says today's date, if the last one that it has stated is another."""
        system = [entry.message for entry in self.parts[0].entries]
        today = date.today()
        if today == self.day or not self.chat.states_date(system, self.template_kwargs):
            return self
        return self._with_note(notes.date_note(today), lambda entry: _is_note(entry, notes.DATE))

    def with_answer(self, choice: Choice) -> Transcript:
        """A copy that shows the choice's answer schema, unless it has since the latest request."""
        if not (note := notes.answer_note(choice)):
            return self
        return self._with_note(note, lambda e: _is_request(e) or _is_note(e, notes.ANSWER))

    def _with_note(self, note: str, outdates: Callable[[Entry], bool]) -> Transcript:
        """A copy with `note` appended, unless it is the latest entry of those that outdate it."""
        entries = (entry for part in reversed(self.parts) for entry in reversed(part.entries))
        if (latest := next(filter(outdates, entries), None)) and latest.message["content"] == note:
            return self
        return self.append([Entry(says("user", note))], self.last.state)

    def append_turn(
        self, message: Message, ids: Sequence[int], calls: Iterable[CallAndResult], state: str = ""
    ) -> Transcript:
        """A copy with the turn that a model wrote after `prompt()`. `ids` include its end token."""
        whole = (*self.chat.header(self.last.role), *ids)
        return _extended(self, (Part("assistant", (Entry(message),), whole, state),), calls)

    def append_history(self, history: Sequence[Exchange], state: str = "") -> Transcript:
        """A copy with a given history after the opening, rendered as a whole."""
        *earlier, (message, calls) = history
        owed = not all(result for _, result in calls)
        entries: list[Entry] = []
        for exchange in (*earlier, Exchange(message, [] if owed else calls)):
            entries += [Entry(exchange.message)] if exchange.message else []
            entries += [result for _, result in exchange.calls if result]
        ids = self.encode_history(entries)
        part = Part(entries[-1].message["role"], tuple(entries), ids, state, given=True)
        return _extended(self, (part,), calls if owed else ())

    def cut(self, parts: int) -> Transcript:
        """The transcript up to the end of its first `parts` parts."""
        return self.with_parts(self.parts[:parts])

    def compact(self, shorten: Callable[[Entry], Entry], keep: int) -> tuple[Transcript, int]:
        """A copy with entries before the last `keep` turns shortened, and how many changed."""
        parts: list[Part] = []
        turns = swapped = 0
        for part in self.parts:
            entries, before = [], swapped
            for entry in part.entries:
                turns += entry.message["role"] == "assistant"
                old = turns <= self.turns - keep
                entries.append(shorten(entry) if old else entry)
                swapped += entries[-1] is not entry
            if swapped > before and part.given:
                part = replace(part, entries=tuple(entries), ids=self.encode_history(entries))
            elif swapped > before:
                ids = self.encode(entries, parts[-1].role, parts)
                part = replace(part, entries=tuple(entries), ids=ids)
            parts.append(part)
        return self.with_parts(parts, self.open_calls), swapped

    def with_parts(
        self, parts: Iterable[Part], open_calls: Iterable[CallAndResult] = ()
    ) -> Transcript:
        """A transcript of these parts, in place of this one's."""
        empty = Transcript(self.chat, self.template_kwargs, self.listed, self.day)
        return _extended(empty, tuple(parts), open_calls)

    def encode(
        self, entries: Sequence[Entry], after: Role, past: Sequence[Part] = ()
    ) -> tuple[int, ...]:
        """The ids of these messages after one with this role. Results need their calls' `past`."""
        messages = [entry.message for entry in entries]
        if past and past[-1].role == "assistant":
            messages = _quoting(messages, self.chat.written_ids(past[-1].ids))
        earlier = (entry.message for part in reversed(past) for entry in reversed(part.entries))
        return tuple(self.chat.continuation(messages, after, self._variables, earlier))

    @property
    def _variables(self) -> Mapping[str, Any]:
        given = self.template_kwargs
        return dated(self.day, given) if isinstance(given, Mapping) else given  # To be refused.

    @property
    def _listing_chat(self) -> Chat:
        return self.chat if self.listed is None else self.chat.over(self.listed)

    def encode_opening(self, system: Sequence[Entry]) -> tuple[int, ...]:
        message = system[0].message if system else None
        return tuple(self._listing_chat.opening(message, self._variables))

    def encode_history(self, entries: Sequence[Entry], *, exact: bool = False) -> tuple[int, ...]:
        """The ids of the first messages after the opening.

        A template may change its opening for some messages. They are then appended to the usual
        one, unless the ids have to be `exact`ly the template's.
        """
        messages = [entry.message for entry in (*self.parts[0].entries, *entries)]
        ids = tuple(self._listing_chat.history(messages, self._variables))
        # Not our own opening: a loaded one may list the tools in another order or wording.
        start = self.encode_opening(self.parts[0].entries)
        if ids[: len(start)] == start:
            return ids[len(start) :]
        if exact:
            raise MaskingError("The chat template changes the system prompt for these messages.")
        return self.encode(entries, "opening")


def _is_request(entry: Entry) -> bool:
    """Whether the user wrote it, and not we."""
    ours = entry.swappable or entry.file or entry.message.get("is_error")
    is_note = _is_note(entry, notes.DATE) or _is_note(entry, notes.ANSWER)
    return entry.message["role"] == "user" and not (ours or is_note)


def _is_note(entry: Entry, kind: re.Pattern[str]) -> bool:
    return bool(entry.message["role"] == "user" and kind.fullmatch(entry.message["content"]))


def _lists_nothing(transcript: Transcript) -> bool:
    """Without tools, some templates write no system message, and so no gap after one."""
    return transcript.listed == frozenset() or not transcript.head


def call_ids(messages: Iterable[Message]) -> set[str]:
    """The ids of all calls in these messages. A rejected call's is only in its result."""
    found = set()
    for message in messages:
        found |= {str(call.get("id")) for call in message.get("tool_calls", ())}
        found.add(str(message.get("tool_call_id")))
    return found


def _quoting(messages: list[Message], written: list[str]) -> list[Message]:
    """`messages`, whose first results quote the ids that the model itself wrote in its calls."""
    results = list(takewhile(lambda message: message["role"] == "tool", messages))
    if len(results) != len(written):
        return messages
    quoted = ({**result, "tool_call_id": id} for result, id in zip(results, written, strict=True))
    return [*quoted, *messages[len(results) :]]


def _extended(
    base: Transcript, parts: tuple[Part, ...], open_calls: Iterable[CallAndResult] = ()
) -> Transcript:
    return replace(
        base,
        parts=base.parts + parts,
        open_calls=tuple(open_calls),
        length=base.length + sum(len(part.ids) for part in parts),
        turns=base.turns + sum(part.turns for part in parts),
        call_ids=base.call_ids | call_ids(e.message for part in parts for e in part.entries),
    )


def _as_text(ids: Sequence[int]) -> str:
    """One character for each id, since strings can be searched quickly."""
    return "".join(map(chr, ids))


def exchanges(messages: Sequence[Message], original_names: Mapping[str, str]) -> list[Exchange]:
    """A history's messages, with each result beside the call that it answers."""
    found, position = [], 0
    for message, pairs in with_results(messages):
        calls = []
        for at, result in pairs:
            call = None
            if message and at is not None:
                given = message["tool_calls"][at]
                name, arguments = given["function"]["name"], given["function"]["arguments"]
                call_id = str(given.get("id", f"call_given_{position}_{at}"))
                call = ToolCall(call_id, name, original_names.get(name, name), arguments)
            source = find_url(call and call.arguments)
            stays = result and (result.get("is_error") or loads_tools(result["content"]))
            entry = Entry(result, not stays, source) if result else None
            calls.append(CallAndResult(call, entry))
        found.append(Exchange(message, calls))
        position += bool(message) + sum(result is not None for _, result in pairs)
    return found
