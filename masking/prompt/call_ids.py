"""Giving each call of a conversation an id of its own."""

from collections.abc import Container, Generator, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import TypeVar

from masking.prompt.messages import Message
from masking.turn import ArgumentsDelta, CallEnd, CallStart, Event, RejectedCall, ToolCall, Turn

Other = TypeVar("Other")
Named = TypeVar("Named", bound=ToolCall | RejectedCall | CallStart | ArgumentsDelta)


def call_ids(messages: Iterable[Message]) -> set[str]:
    """The ids of all calls in these messages. A rejected call's is only in its result."""
    found = set()
    for message in messages:
        found |= {str(call.get("id")) for call in message.get("tool_calls", ())}
        found.add(str(message.get("tool_call_id")))
    return found


def quoting(messages: list[Message], written: list[str]) -> list[Message]:
    """`messages`, whose first results quote the ids that the model itself wrote in its calls."""
    results = list(takewhile(lambda message: message["role"] == "tool", messages))
    if len(results) != len(written):
        return messages
    quoted = ({**result, "tool_call_id": id} for result, id in zip(results, written, strict=True))
    return [*quoted, *messages[len(results) :]]


def with_unused_ids(
    events: Iterable[Event | Other], used: Container[str]
) -> Iterator[Event | Other]:
    """A turn's events, with a suffix on each call id that is used already.

    An id derives from the prompt's length, which recurs when a history is compacted or cut.
    """
    try:
        for event in events:
            match event:
                case CallStart() | ArgumentsDelta():
                    yield _renamed(event, used)
                case CallEnd():
                    yield CallEnd(_renamed(event.call, used))
                case Turn():
                    yield turn_with_unused_ids(event, used)
                case _:
                    yield event
    finally:
        if isinstance(events, Generator):
            events.close()  # A reader that stops early also stops the model.


def turn_with_unused_ids(turn: Turn, used: Container[str]) -> Turn:
    calls = [_renamed(call, used) for call in turn.calls]
    return replace(turn, calls=calls, rejected=[_renamed(call, used) for call in turn.rejected])


def _renamed(item: Named, used: Container[str]) -> Named:
    name, n = item.id, 1
    while name in used:
        n += 1
        name = f"{item.id}_{n}"
    return item if n == 1 else replace(item, id=name)
