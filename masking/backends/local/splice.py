"""A conversation's cache under focus: the head is swapped, and the history is kept.

             head: system, tools      history
    before  [ browser_* ............ ][ user ][ call ][ result ] ... [ user ][ call ]
    after   [ shell_* .... ]          [ user ][ call ][ result ] ... [ USER ][ call ][ new ]
             computed once per list    kept as it is                  read again

With rotary positions only distances matter. So a head is computed at negative positions, to end
where the history starts, and swapping it moves nothing else.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from masking.backends.local.store import Cache, Shelf
from masking.backends.session import Request
from masking.decoding.runner import Runner, shared_length
from masking.turn import Progress

# Of a long message these first and last tokens are read again: a request stands at either end.
_FIRST, _LAST = 128, 384
_WORTH_KEEPING = 16  # To keep fewer tokens than this isn't worth a cache that is not exact.


@dataclass
class SplicedCache:
    """It is exact until the head changes.

    Attributes:
        new_runner: gives an empty runner for a head of this length.
    """

    new_runner: Callable[[int], Runner]
    cache: Cache | None = None

    def fork(self, history: list[int]) -> SplicedCache:
        """One that starts with its own head, and what is cached of `history`."""
        cache = self.cache and self.cache.branch((self.cache.head or 0) + self._kept(history))
        return SplicedCache(self.new_runner, cache)

    def catch_up(self, request: Request, shelf: Shelf, most: int) -> Iterator[Progress]:
        """Bring the cache to a start of the prompt. If this is cut short, it is as it was."""
        prompt, head = request.prompt, request.head or 0
        history = list(prompt[head:-1])  # The last token is fed again, for its logits.
        old = shelf.find_history(history, beyond=self._kept(history)) or self.cache
        kept = head + _shared_history(old, history)
        again = [range(span.start, min(span.stop, kept)) for span in _bounded(request.reread)]
        same_head = old and old.runner.ids[0][: old.head] == list(prompt[:head])
        if old and same_head and not any(_overlap(a, b) for a in again for b in old.stale):
            old.rewind(kept)
            self.cache = shelf.find(prompt, head, beyond=kept) or old
            return
        own = old.branch(min(old.exact, kept)) if old and same_head else None
        new = shelf.find(prompt, head, beyond=len(own.runner) if own else 0) or own
        new = new or Cache(self.new_runner(head), head)
        if len(new.runner) < head:
            yield from new.runner.read(prompt, head, most)
            shelf.put(new, None)
        spared = (
            kept - len(new.runner) - sum(_overlap(a, range(len(new.runner), kept)) for a in again)
        )
        if old and spared >= _WORTH_KEEPING:
            for span in [*filter(None, again), range(kept, kept)]:
                if between := range(len(new.runner), span.start):
                    new.runner.splice(old.runner, len(between))
                    new.stale.append(between)
                    new.billed += len(between)
                yield from new.runner.read(prompt, span.stop, most)
        self.cache = new

    def _kept(self, history: list[int]) -> int:
        return _shared_history(self.cache, history)


def _shared_history(cache: Cache | None, history: list[int]) -> int:
    return shared_length(cache.runner.ids[0][cache.head :], history) if cache else 0


def _bounded(message: range) -> list[range]:
    return [message] if len(message) <= _FIRST + _LAST else [message[:_FIRST], message[-_LAST:]]


def _overlap(a: range, b: range) -> int:
    return max(0, min(a.stop, b.stop) - max(a.start, b.start))
