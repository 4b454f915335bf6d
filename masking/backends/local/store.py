"""Caches that outlive a turn, within a budget of bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from masking.backends.local.disk import Disk
from masking.decoding.runner import Ints, Runner
from masking.errors import MaskingError

DEFAULT_BYTES = 2**30
_MOST_ENTRIES = 1024  # A look-up compares a prompt with each.
_BYTES_PER_ID = 48  # In a list of Python's ints, and in an entry's array.


@dataclass
class Cache:
    """A runner with one row, and how its keys and values came about.

    Attributes:
        head: the length of the prompt's head, if positions are counted from its end.
        stale: the spans, in order, that were computed under another head.
        billed: how many of its tokens earlier turns have paid for. What a failed turn computed
            stays cached, and is billed to the turn that uses it.
    """

    runner: Runner
    head: int | None = None
    stale: list[range] = field(default_factory=list)
    billed: int = 0

    @property
    def exact(self) -> int:
        """How many of its first tokens are as a fresh pass would compute them."""
        return self.stale[0].start if self.stale else len(self.runner)

    def rewind(self, length: int) -> None:
        self.runner.rewind(length)
        length = len(self.runner)
        self.stale = [range(s.start, min(s.stop, length)) for s in self.stale if s.start < length]
        self.billed = min(self.billed, length)

    def branch(self, length: int) -> Cache:
        """An independent cache of a start of this one. Whoever uses it has nothing to pay."""
        twin = Cache(self.runner.branch(length), self.head, self.stale, length)
        twin.rewind(length)
        return twin


@dataclass(frozen=True, eq=False)
class _Entry:
    cache: Cache
    ids: Ints
    salt: str | None
    system: str | None
    prompt: int | None
    """The length of the prompt that it was computed for. None for a head on its own."""
    size: int


class Store:
    """The least recently used is dropped first. Any number of threads can share one.

    Entries are never fed: a look-up gives a branch, which shares their tensors until it grows.

    Attributes:
        disk: where exact prefixes are kept as well, and looked for next.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.disk: Disk | None = None
        self.entries: list[_Entry] = []  # The most recently used is last.
        self.lock = Lock()

    @property
    def used(self) -> int:
        return sum(entry.size for entry in self.entries)


def checked_bytes(name: str, value: object) -> int:
    if not isinstance(value, int | float) or not 0 <= value < 2**63:
        raise MaskingError(f"{name} must be a number, 0 or more, not {value!r:.60}.")
    return int(value)


@dataclass(frozen=True)
class Shelf:
    """The part of a store that one request may use.

    Attributes:
        system: histories under other heads are found only if they were put with this same text.
    """

    store: Store
    salt: str | None
    system: str | None

    def find(self, prompt: Sequence[int], head: int | None, beyond: int) -> Cache | None:
        """The longest exact start of `prompt` but its last token, if it is longer than `beyond`."""
        best, used, length = None, [], beyond
        for entry, ids in self._entries(prompt):
            if entry.cache.head == head:
                shared = min(_shared(entry.ids, ids), entry.cache.exact)
                if (usable := entry.cache.runner.usable(shared, len(prompt))) > length:
                    best, length = entry, usable
                used += [entry] if shared == len(entry.ids) else []
        self._refresh([*used, best] if best else used)
        if self.store.disk and (runner := self.store.disk.find(prompt, head, self.salt, length)):
            return Cache(runner, head, billed=len(runner))
        return best.cache.branch(length) if best else None

    def find_history(self, history: Sequence[int], beyond: int) -> Cache | None:
        """A head of any kind with the longest start of `history`, if longer than `beyond`."""
        best, length = None, beyond
        for entry, ids in self._entries(history) if self.system is not None else ():
            head = entry.cache.head
            mine = head is not None and entry.system == self.system
            if mine and (shared := _shared(entry.ids[head:], ids)) > length:
                best, length = entry, shared
        self._refresh([best] if best else [])
        return best.cache.branch((best.cache.head or 0) + length) if best else None

    def put(self, cache: Cache, prompt: int | None) -> None:
        """Keep `cache` as it is now. `prompt` is the length of its prompt, or None for a head."""
        store, length = self.store, len(cache.runner)
        if length >= (prompt or 0):
            self.save(cache)
        # Only a request with a system text can take a history that is not exact.
        if not store.budget or not length or (cache.stale and self.system is None):
            return
        kept = cache.branch(length)
        size = kept.runner.nbytes + _BYTES_PER_ID * length + len(self.system or "")
        if size > store.budget:
            return
        ids = np.array(kept.runner.ids[0], np.int64)
        new = _Entry(kept, ids, self.salt, self.system, prompt and min(prompt, length), size)
        with store.lock:
            entries = [*(old for old in store.entries if not _replaces(new, old)), new]
            excess = sum(entry.size for entry in entries) - store.budget
            while excess > 0 or len(entries) > _MOST_ENTRIES:
                excess -= entries.pop(0).size
            store.entries = entries

    def save(self, cache: Cache) -> None:
        """Keep `cache` on the store's disk, if it has one."""
        if self.store.disk and not cache.stale:
            self.store.disk.put(cache.runner, cache.head, self.salt)

    def _entries(self, ids: Sequence[int]) -> Iterator[tuple[_Entry, Ints]]:
        """This salt's entries, the latest first, each with `ids` as an array to compare."""
        entries = [entry for entry in reversed(self.store.entries) if entry.salt == self.salt]
        array = np.array(ids if entries else (), np.int64)
        return ((entry, array) for entry in entries)

    def _refresh(self, used: list[_Entry]) -> None:
        with self.store.lock:  # The list is replaced and never edited, so readers need no lock.
            self.store.entries = sorted(self.store.entries, key=set(used).__contains__)


def _replaces(new: _Entry, old: _Entry) -> bool:
    """Whether `new` goes on from the prompt of `old`, which then adds at most its own turn."""
    if old.salt != new.salt:
        return False
    ours, theirs = new.cache, old.cache
    shared = min(_shared(new.ids, old.ids), ours.exact) if ours.head == theirs.head else 0
    if old.prompt is None or new.prompt is None:
        return old.prompt == new.prompt and shared == len(old.ids)
    if shared >= old.prompt:
        # A cache that is still reading its prompt must not push out one that holds more of it.
        return shared < len(new.ids) or len(new.ids) >= len(old.ids)
    if (ours.stale or theirs.stale) and ours.head and theirs.head and old.system == new.system:
        return _shared(new.ids[ours.head :], old.ids[theirs.head :]) >= old.prompt - theirs.head
    return False


def _shared(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())
