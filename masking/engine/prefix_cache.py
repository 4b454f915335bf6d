"""Every computed prefix that outlives a turn: in memory or on disk, a head or a history.

Under focus a prompt's head changes, and its history's cache is spliced behind the new one:

             head                        history
    before  [ system ][ browser_* ..... ][ user ][ call ][ result ] ... [ user ][ call ]
    after   [ system ][ shell_* ][ user ][ call ][ result ] ... [ USER ][ call ][ new ]
             shared    once per   kept                           read again
                       list

With rotary positions only distances matter, so keys can be rotated to stand next to each other.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from threading import Lock

import numpy as np
import numpy.typing as npt

from masking.engine.core import CacheKey, Pin
from masking.engine.disk import Disk
from masking.engine.runner import KVCache, Runner

WORTH_SHARING = 16  # Fewer tokens than this are worth neither a splice nor waiting for.
_MOST_ENTRIES = 1024  # A look-up compares a prompt with each.
_BYTES_PER_ID = 48  # In a list of Python's ints, and in an entry's array.
# Of a long message these first and last tokens are read again: a request stands at either end.
_FIRST, _LAST = 128, 384


@dataclass
class Match:
    """A cache that holds a start of a prompt, and the later spans that `donor` can lend it."""

    cache: KVCache
    donor: KVCache | None = None
    spans: list[range] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class _Prefix:
    """An entry. Its cache is never fed: a match gives a fork, which shares its tensors."""

    cache: KVCache
    ids: npt.NDArray[np.int64]
    salt: str | None
    system: str
    prompt: int | None
    """The length of the prompt that it was computed for. None for a head on its own."""
    size: int


class PrefixCache:
    """The least recently used prefix is dropped first. Any number of threads can share one.

    Attributes:
        budget: the most bytes that it keeps. An entry under a `Pin` needn't be among them.
        keeps_oversized: whether it also keeps the latest entry that alone is over the budget.
        disk: where exact prefixes are kept as well.
    """

    def __init__(self, runner: Runner, budget: int, disk: Disk | None = None) -> None:
        self.budget, self.disk, self._runner = budget, disk, runner
        self.keeps_oversized = False
        self._kept: list[_Prefix] = []  # The most recently used is last.
        self._lock = Lock()

    @property
    def used(self) -> int:
        return sum(entry.size for entry in self._kept)

    def match(self, prompt: list[int], key: CacheKey, lent: Pin | None = None) -> Match:
        """The most that is cached of `prompt`, short of its last token, here or under a pin."""
        ids, head = np.array(prompt, np.int64), key.head
        pinned = [pin.entry for pin in (key.pin, key.fork_pin, lent) if pin and pin.entry]
        entries = [entry for entry in (*pinned, *reversed(self._kept)) if entry.salt == key.salt]
        exact = self._longest_exact(entries, prompt, ids, key)
        exact.head = head
        if head is None:
            return Match(exact)
        # A conversation knows its own history. A request without one looks for it by its ids.
        donors = [
            (head + _shared(entry.ids[entry.cache.head :], ids[head:-1]), entry)
            for entry in entries
            if entry.cache.head is not None and entry.system == key.system
            if key.pin is None or entry is key.pin.entry
        ]
        end, entry = max(donors, key=lambda pair: pair[0], default=(0, None))
        if entry is None or end <= len(exact):
            return Match(exact)
        self._refresh([entry])
        donor, reread = entry.cache, _bounded(key.reread)
        same_head = donor.ids[: donor.head] == prompt[:head]
        spans = _without(range(max(len(exact), head), end), reread)
        # Another conversation has the same system text too, but is no donor just for that.
        if not key.pin and key.tail and _count(spans, head + key.tail) < WORTH_SHARING:
            return Match(exact)
        if same_head and not any(_overlap(a, b, end) for a in reread for b in donor.stale):
            return Match(donor.fork(end))
        return Match(exact, donor, spans) if _count(spans, 0) >= WORTH_SHARING else Match(exact)

    def insert(
        self, cache: KVCache, key: CacheKey, prompt: int | None, pins: list[Pin], *, save: bool
    ) -> None:
        """Keep `cache` as it is now.

        Args:
            prompt: the length of its prompt, or None if it is a head that other prompts will have.
            pins: each is pointed at the new entry.
            save: write it to the disk too.
        """
        if save and self.disk and not cache.stale:
            self.disk.put(cache, key.salt)
        kept, length = cache.fork(), len(cache)
        size = kept.nbytes + _BYTES_PER_ID * length + len(key.system)
        ids = np.array(kept.ids, np.int64)
        new = _Prefix(kept, ids, key.salt, key.system, prompt and min(prompt, length), size)
        for pin in pins:
            pin.entry = new
        # A conversation's spliced history would only push out the heads that it needs.
        is_oversized = size > self.budget
        if (is_oversized and not self.keeps_oversized) or (key.pin and cache.stale):
            return
        with self._lock:
            entries = [*(old for old in self._kept if not _replaces(new, old)), new]
            oversized = [entry for entry in entries if entry.size > self.budget][-1:]
            entries = [entry for entry in entries if entry.size <= self.budget]
            excess = sum(entry.size for entry in entries) - self.budget
            while excess > 0 or len(entries) > _MOST_ENTRIES:
                excess -= entries.pop(0).size
            self._kept = entries + oversized

    def _longest_exact(
        self, entries: list[_Prefix], prompt: list[int], ids: npt.NDArray[np.int64], key: CacheKey
    ) -> KVCache:
        """The longest start of the prompt that is cached just as a fresh pass would compute it."""
        empty, best, length, used = self._runner.new_cache(key.head), None, 0, []
        for entry in entries:
            if entry.cache.layout == empty.layout:
                shared = min(_shared(entry.ids, ids), entry.cache.exact)
                if (usable := entry.cache.usable(shared, len(prompt))) > length:
                    best, length = entry, usable
                used += [entry] if shared == len(entry.ids) else []
        self._refresh([*used, best] if best else used)
        saved = self.disk and self.disk.find(self._runner, prompt, key, beyond=length)
        return saved or (best.cache.fork(length) if best else empty)

    def _refresh(self, used: list[_Prefix]) -> None:
        with self._lock:  # The list is replaced and never edited, so readers need no lock.
            self._kept = sorted(self._kept, key=set(used).__contains__)


def _replaces(new: _Prefix, old: _Prefix) -> bool:
    """Whether `new` goes on from the prompt of `old`, which then adds at most its own turn."""
    if old.salt != new.salt:
        return False
    ours, theirs = new.cache, old.cache
    shared = min(_shared(new.ids, old.ids), ours.exact) if ours.layout == theirs.layout else 0
    if old.prompt is None or new.prompt is None:
        return old.prompt == new.prompt and shared == len(old.ids)
    if shared >= old.prompt:
        # A cache that is still reading its prompt must not push out one that holds more of it.
        return shared < len(new.ids) or len(new.ids) >= len(old.ids)
    if (ours.stale or theirs.stale) and ours.head and theirs.head and old.system == new.system:
        history = _shared(new.ids[ours.head :], old.ids[theirs.head :])
        return history >= old.prompt - theirs.head
    return False


def _bounded(message: range) -> list[range]:
    return [message] if len(message) <= _FIRST + _LAST else [message[:_FIRST], message[-_LAST:]]


def _count(spans: list[range], start: int) -> int:
    """How many tokens of these spans stand at `start` or later."""
    return sum(len(range(max(span.start, start), span.stop)) for span in spans)


def _overlap(a: range, b: range, end: int) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop, end)


def _without(whole: range, holes: list[range]) -> list[range]:
    """What is left of `whole` between these holes, which are in order."""
    starts, stops = [0, *(hole.stop for hole in holes)], [*(h.start for h in holes), whole.stop]
    spans = (
        range(max(start, whole.start), min(stop, whole.stop))
        for start, stop in zip(starts, stops, strict=True)
    )
    return [span for span in spans if span]


def _shared(a: npt.NDArray[np.int64], b: npt.NDArray[np.int64]) -> int:
    """`shared_length` for arrays, which compare much faster than lists."""
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())
