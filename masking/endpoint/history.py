"""The prompt of a stateless request, with our own earlier turns as the model wrote them.

A template's rendering of a turn can differ from what was sampled: it drops the thought, spaces the
arguments in its own way, and is tokenised anew. The cache would end there. So each turn's ids are
remembered under a digest of the conversation through that turn, as a client will send it back.
"""

from __future__ import annotations

import json
import weakref
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from threading import Lock
from typing import Any, NamedTuple

from cachetools import LRUCache

from masking.endpoint.rewrites import is_rewrite
from masking.prompt.chat import Chat
from masking.prompt.messages import Message
from masking.prompt.transcript import Entry, Part, Transcript
from masking.tools.catalog import Catalog

_MAX_BYTES = 2**24  # For our own turns, and as much again for the ids of all other text.
_BYTES_PER_ENTRY = 600  # Beside its ids: the digests, the tuple and the cache's own records.


class OwnTurn(NamedTuple):
    ids: Sequence[int]
    call_ids: tuple[str, ...]
    """As the library gave them, which is how a format that writes ids has them in `ids`."""
    thought: bytes
    """A digest of its reasoning."""
    arguments: str
    """Those of each call, as a JSON list."""


class Recalled(NamedTuple):
    transcript: Transcript
    digest: bytes
    """Of the whole conversation, to remember its next turn by."""
    has_thoughts: bool
    """Whether one of our own turns brought its reasoning along."""


class Histories:
    """The ids of recent conversations, so that a request encodes only what is new in it.

    Any number of threads can share one.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._turns: LRUCache[bytes, OwnTurn] = LRUCache(
            _MAX_BYTES, lambda turn: _size(turn.ids) + len(turn.arguments)
        )
        self._encoded: LRUCache[Hashable, Sequence[int]] = LRUCache(_MAX_BYTES, _size)

    def remember(
        self, after: bytes, message: Message, ids: Sequence[int], call_ids: Sequence[str]
    ) -> None:
        """Keep a turn that the client got as `message`, in the conversation with this digest."""
        arguments = json.dumps([call["arguments"] for call in _functions(message)])
        turn = OwnTurn(array("I", ids), (*call_ids,), _thought(message), arguments)
        with self._lock:
            self._turns[_turn_key(after, message)] = turn

    def recall(
        self,
        chat: Chat,
        catalog: Catalog,
        messages: list[Message],
        variables: Mapping[str, Any],
        salt: str | None,
        *,
        render_all: bool = False,
    ) -> Recalled:
        """Normalised `messages` as a transcript. A turn that the client edited is rendered."""
        first, later = chat.split_system(messages)
        system, digest = (Entry(first),) if first else (), _digest(b"", [salt, first, variables])
        empty = Transcript(chat, variables)
        key = weakref.ref(chat), digest, empty.day
        head = self._once(key, partial(empty.encode_opening, system))
        parts = [Part("opening", system, head)]
        start = empty.with_parts(parts)
        others: list[Entry] = []
        renamed: dict[str, str] = {}
        has_thoughts = False
        for message in later:
            before, digest = digest, _extend(digest, message)
            if not render_all and (own := self._find(before, message, catalog)):
                parts += [self._rendered(start, parts, others, before)] if others else []
                calls = message.get("tool_calls", [])
                renamed = {str(c["id"]): id for c, id in zip(calls, own.call_ids, strict=True)}
                ids = (*chat.header(parts[-1].role), *own.ids)
                parts.append(Part("assistant", (Entry(_with_ids(message, renamed)),), ids))
                others, has_thoughts = [], has_thoughts or own.thought != _thought({})
            else:
                others.append(Entry(_with_ids(message, renamed)))
        parts += [self._rendered(start, parts, others, digest)] if others else []
        return Recalled(start.with_parts(parts), digest, has_thoughts)

    def _find(self, after: bytes, message: Message, catalog: Catalog) -> OwnTurn | None:
        if message["role"] != "assistant":
            return None
        with self._lock:
            own = self._turns.get(_turn_key(after, message))
        # Most clients don't send a thought back. That is no edit, but another thought is one.
        if not own or (message.get("reasoning_content") and _thought(message) != own.thought):
            return None
        calls = zip(json.loads(own.arguments), _functions(message), strict=True)
        same = (is_rewrite(catalog, sent["name"], ours, sent["arguments"]) for ours, sent in calls)
        return own if all(same) else None

    def _rendered(
        self, start: Transcript, past: list[Part], entries: list[Entry], digest: bytes
    ) -> Part:
        """Messages that aren't our own turns, as the template writes them after `past`."""
        key, first = _digest(digest, [entry.message for entry in entries]), len(past) == 1
        if first:  # Only these are rendered along with the tools.
            encode = partial(start.encode_history, entries, exact=True)
            ids = self._once((weakref.ref(start.chat), key), encode)
        else:
            ids = self._once(key, partial(start.encode, entries, past[-1].role, past))
        return Part(entries[-1].message["role"], tuple(entries), ids, given=first)

    def _once(self, key: Hashable, encode: Callable[[], Sequence[int]]) -> tuple[int, ...]:
        with self._lock:
            ids = self._encoded.get(key)
        if ids is None:
            ids = array("I", encode())
            with self._lock, suppress(ValueError):  # It is larger than the whole cache.
                self._encoded[key] = ids
        return tuple(ids)


def _size(ids: Sequence[int]) -> int:
    return _BYTES_PER_ENTRY + 4 * len(ids)


def _with_ids(message: Message, renamed: Mapping[str, str]) -> Message:
    """A turn or a result, with other ids for these calls."""
    if (answered := str(message.get("tool_call_id"))) in renamed:
        return {**message, "tool_call_id": renamed[answered]}
    calls = message.get("tool_calls", ())
    if calls and all(str(call.get("id")) in renamed for call in calls):
        return {**message, "tool_calls": [{**c, "id": renamed[str(c["id"])]} for c in calls]}
    return message


def _extend(digest: bytes, message: Message) -> bytes:
    """A conversation's digest after one more message. How a turn's JSON is laid out is left out."""
    if message["role"] != "assistant":
        return _digest(digest, message)
    calls = json.loads(json.dumps(_functions(message)), parse_float=_plain_number)
    return _digest(_turn_key(digest, message), calls)


def _turn_key(digest: bytes, message: Message) -> bytes:
    """The same for a turn whose arguments a client has rewritten."""
    text, calls = message["content"].strip(), message.get("tool_calls", ())
    digest = _digest(digest, [[call.get("id"), call["function"]["name"]] for call in calls])
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return _digest(digest, json.loads(text, parse_float=_plain_number))
    return _digest(digest, text)


def _functions(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls", ())]


def _plain_number(text: str) -> float:
    """A client in JavaScript sends 2.0 back as 2."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _thought(message: Message) -> bytes:
    return _digest(b"", message.get("reasoning_content", "").strip())


def _digest(before: bytes, value: Any) -> bytes:
    return blake2b(before + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()
