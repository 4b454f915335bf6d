"""Giving each call of a conversation an id of its own."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from masking.prompt.messages import Message
from masking.turn import ArgumentsDelta, CallEnd, CallStart, Event, RejectedCall, ToolCall, Turn

Named = TypeVar("Named", bound=ToolCall | RejectedCall | CallStart | ArgumentsDelta)


def call_ids(messages: Iterable[Message]) -> set[str]:
    """The ids of all calls in these messages. A rejected call's is only in its result."""
    found = set()
    for message in messages:
        found |= {str(call.get("id")) for call in message.get("tool_calls", ())}
        found.add(str(message.get("tool_call_id")))
    return found


def with_unused_ids(events: Iterable[Event], used: Container[str]) -> Iterator[Event]:
    """A turn's events, with a suffix on each call id that is used already.

    An id derives from the prompt's length, which can recur after a compaction or a given history.
    """

    def renamed(item: Named) -> Named:
        name, n = item.id, 1
        while name in used:
            n += 1
            name = f"{item.id}_{n}"
        return item if n == 1 else replace(item, id=name)

    for event in events:
        match event:
            case CallStart() | ArgumentsDelta():
                yield renamed(event)
            case CallEnd():
                yield CallEnd(renamed(event.call))
            case Turn():
                calls, rejected = [*map(renamed, event.calls)], [*map(renamed, event.rejected)]
                yield replace(event, calls=calls, rejected=rejected)
            case _:
                yield event
