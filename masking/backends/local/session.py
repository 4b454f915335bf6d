"""One conversation's turns on a local model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from masking.backends.local.exact import ExactCache
from masking.backends.local.splice import SplicedCache
from masking.backends.local.store import DEFAULT_BYTES, Cache, Shelf, Store
from masking.backends.session import Request, Session
from masking.decoding.loop import Allowance, Decoder, Happening
from masking.decoding.options import Options
from masking.decoding.runner import LONGEST_PASS, Runner
from masking.decoding.writer import Writer
from masking.turn import Event, Progress, Turn, Usage

# A refused guess is computed in vain. So that a conversation computes little more than its context,
# guesses may cost this share of the tokens that it has computed and kept, and some to begin with.
_GUESSES, _FIRST_GUESSES = 0.25, 32
_NO_STORE = Store(0)


class LocalBackend(ABC):
    """What a runtime supplies.

    Attributes:
        store: what all its sessions share, if they share anything.
    """

    window: int | None
    store: Store | None

    @property
    @abstractmethod
    def splices(self) -> bool:
        """Whether the model sees only distances between positions, and keeps every token."""

    @abstractmethod
    def runner(self, head: int | None = None) -> Runner:
        """An empty one. With `head`, it can be spliced, and its first position is minus that."""

    @abstractmethod
    def prepare(
        self, requests: Sequence[Request], keywords: Mapping[str, Any]
    ) -> tuple[Decoder, list[Writer]]:
        """Read the options, and pick the loop that is to write the turns."""

    def session(self, chat: object, vocabulary: object, key: str | None) -> LocalSession:
        exact, spliced = ExactCache(Cache(self.runner())), SplicedCache(self.runner)
        if key is None:
            return LocalSession(self, exact, spliced, self.store or _NO_STORE, spare=inf)
        return LocalSession(self, exact, spliced, self.store or Store(DEFAULT_BYTES))


def make_writers(requests: Sequence[Request], options: Options, runner: Runner) -> list[Writer]:
    """A writer for each turn, in the order A A B B."""
    runner.check_width(requests[0].constraint.compiled.width)
    rows = [(one, one.constraint.prefill if options.prefill else ()) for one in requests]
    longest = max(len(one.prompt) + len(prefill) for one, prefill in rows)
    limit = options.limit(longest)
    limits = [one.fit(limit, len(prefill)) for one, prefill in rows]
    runner.check_length(longest + 1)
    room = (runner.capacity or longest + limit) - longest
    return [
        Writer(one.prompt, one.constraint, prefill, min(own, room), options, copy)
        for (one, prefill), own in zip(rows, limits, strict=True)
        for copy in range(options.num_return_sequences)
    ]


@dataclass(eq=False)
class LocalSession(Session):
    """Under focus it takes the spliced cache where that is sound, and else the exact one.

    Attributes:
        store: the backend's or, for what focus needs, one that the session shares with its forks.
        spare: how many more tokens it may compute in vain.
    """

    backend: LocalBackend
    exact: ExactCache
    spliced: SplicedCache
    store: Store
    spare: float = _FIRST_GUESSES

    @property
    def window(self) -> int | None:
        return self.backend.window

    @property
    def splices(self) -> bool:
        return self.backend.splices

    def work(self, request: Request, /, **keywords: Any) -> Generator[Event | Progress, None, None]:
        return self._one_turn(request, keywords, self.exact.cache.runner.brief_pass)

    def stream(self, request: Request, /, **keywords: Any) -> Iterator[Event]:
        events = self._one_turn(request, keywords, LONGEST_PASS)
        return (event for event in events if not isinstance(event, Progress))

    def generate(self, requests: Sequence[Request], /, **keywords: Any) -> list[Turn]:
        events = self._write(requests, *self.backend.prepare(requests, keywords), LONGEST_PASS)
        turns = {index: event for index, event in events if isinstance(event, Turn)}
        return [turns[index] for index in range(len(turns))]

    def mark(self, ids: Sequence[int], head: int | None = None) -> None:
        self.exact.mark(ids[head:])

    def fork(self, ids: Sequence[int], key: str, head: int | None = None) -> LocalSession:
        exact, spliced = self.exact.fork(ids, head), self.spliced.fork(list(ids[head:]))
        return LocalSession(self.backend, exact, spliced, self.store)

    def _one_turn(
        self, request: Request, keywords: Mapping[str, Any], most: int
    ) -> Generator[Event | Progress, None, None]:
        decoder, writers = self.backend.prepare([request], keywords)
        decoder.options.refuse_copies()
        return (event for _, event in self._write([request], decoder, writers, most))

    def _write(
        self, requests: Sequence[Request], decoder: Decoder, writers: list[Writer], most: int
    ) -> Iterator[Happening]:
        request = requests[0] if len(requests) == 1 else replace(requests[0], head=None)
        wanted = self.backend.store or request.head is not None
        shelf = Shelf(
            self.store if wanted else _NO_STORE, decoder.options.cache_salt, request.system
        )
        start = decoder.start(self.exact.cache.runner, [writer.prompt for writer in writers])
        if start is None:
            cache, shelf = Cache(self.backend.runner()), replace(shelf, store=_NO_STORE)
        else:
            shared = replace(request, prompt=request.prompt[: start + 1])
            for progress in self._catch_up(shared, decoder, shelf, most):
                yield 0, progress
            cache = self._cache(shared, decoder)
            # A single turn's first pass takes the end of its prompt along.
            for progress in cache.runner.read(shared.prompt, start, most, whole=len(writers) > 1):
                shelf.put(cache, len(request.prompt))
                yield 0, progress
            if len(writers) > 1:
                shelf.save(cache)
        yield from self._decode(request, decoder, writers, cache, shelf)

    def _catch_up(
        self, request: Request, decoder: Decoder, shelf: Shelf, most: int
    ) -> Iterator[Progress]:
        if self._will_splice(request, decoder):
            return self.spliced.catch_up(request, shelf, most)
        return self.exact.catch_up(request, shelf, most)

    def _cache(self, request: Request, decoder: Decoder) -> Cache:
        return (self._will_splice(request, decoder) and self.spliced.cache) or self.exact.cache

    def _will_splice(self, request: Request, decoder: Decoder) -> bool:
        """A single call on a bare model keeps nothing, so has no use for it."""
        keeps = self.store is not _NO_STORE
        return bool(request.head) and keeps and decoder.takes_spliced and self.splices

    def _decode(
        self, request: Request, decoder: Decoder, writers: list[Writer], cache: Cache, shelf: Shelf
    ) -> Iterator[Happening]:
        length, reused, stored = len(request.prompt), cache.billed, len(cache.runner)
        runner = cache.runner if len(writers) == 1 else cache.runner.branch(stored)
        allowance = Allowance(self.spare + _GUESSES * (length - reused))
        for index, event in decoder.run(runner, writers, allowance):
            # The prompt is stored as soon as it is read, since the caller may stop at any event.
            read = stored < length <= len(cache.runner)
            if len(writers) == 1 and (read or isinstance(event, Turn)):
                shelf.put(cache, length)
                stored = length
            if isinstance(event, Turn):
                self.spare = allowance.tokens + _GUESSES * len(event.ids)
                cache.billed = len(cache.runner)
                prompt, prefill = len(writers[index].prompt), len(writers[index].prefill)
                request.check_room(event, decoder.options.limit(prompt + prefill), prefill)
                event = replace(
                    event, usage=Usage(prompt, reused, len(event.ids), bool(cache.stale))
                )
            yield index, event
