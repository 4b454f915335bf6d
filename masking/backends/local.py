"""What all backends that run in this process share: one KV cache for a whole conversation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from masking.backends.session import OutOfRoom, Request
from masking.decoding.loop import Allowance, Decoder
from masking.decoding.runner import Runner, shared_length
from masking.decoding.writer import Writer
from masking.turn import Event, Turn, Usage

# A conversation promises to compute little more than its context, and a refused guess is computed
# in vain. So guesses may cost this share of the tokens that the session has computed and kept.
_GUESSES = 0.03
# A turn's last few tokens are never fed. They aren't worth a pass of their own to share them.
_WORTH_SHARING = 16


@dataclass
class _Trunk:
    """Context that was forked before it was computed. The first to need it does so for all."""

    ids: list[int]
    cache: Runner | None = None


class LocalBackend(ABC):
    """A runtime supplies a runner, and reads the options."""

    window: int | None

    @abstractmethod
    def runner(self) -> Runner: ...

    @abstractmethod
    def decoder(self, keywords: Mapping[str, Any]) -> Decoder: ...

    def session(self, chat: object, vocabulary: object, key: str | None) -> LocalSession:
        return LocalSession(self, self.runner(), spare=inf if key is None else 0.0)


class LocalSession:
    """The `Session` of a local model.

    Args:
        spare: how many tokens it may compute in vain from the start.
    """

    def __init__(self, backend: LocalBackend, cache: Runner, spare: float = 0.0) -> None:
        self.window = self.known_window = backend.window
        self.marks: list[list[int]] = []
        self.trunks: list[_Trunk] = []
        self._backend, self._cache, self._spare = backend, cache, spare
        # What a failed turn computed stays cached, and is billed to the turn that uses it.
        self._billed = len(cache.ids[0])

    def stream(self, request: Request, /, **keywords: Any) -> Iterator[Event]:
        decoder = self._backend.decoder(keywords)
        decoder.options.refuse_copies()
        return (event for _, event in self._start([request], decoder))

    def generate(self, requests: Sequence[Request], /, **keywords: Any) -> list[Turn]:
        events = self._start(requests, self._backend.decoder(keywords))
        turns = {index: event for index, event in events if isinstance(event, Turn)}
        return [turns[index] for index in range(len(turns))]

    def mark(self, ids: Sequence[int]) -> None:
        """Keep this prefix within reach. A cache that can be cropped has every prefix anyway."""
        if not self._cache.croppable and list(ids) not in self.marks:
            self.marks = sorted([*self.marks, list(ids)], key=len)

    def fork(self, ids: Sequence[int], key: str) -> LocalSession:
        """An independent session that starts with what is cached of `ids`. Nothing is computed."""
        cache = self._cache.branch(shared_length(self._cache.ids[0], ids))
        fork = LocalSession(self._backend, cache)
        fork.marks = [mark for mark in self.marks if _starts(ids, mark)]
        fork.trunks = [trunk for trunk in self.trunks if _starts(ids, trunk.ids)]
        known = [len(cache.ids[0]), *(len(trunk.ids) for trunk in fork.trunks)]
        if len(ids) - max(known) >= _WORTH_SHARING:
            trunk = _Trunk(list(ids))
            fork.trunks.append(trunk)
            self.trunks = sorted([*self.trunks, trunk], key=lambda trunk: len(trunk.ids))
        return fork

    def _start(self, requests: Sequence[Request], decoder: Decoder) -> Iterator[tuple[int, Event]]:
        """Refuse what can't be done now, and leave the work to the iterator."""
        options = decoder.options
        self._cache.check_width(requests[0].constraint.width)
        rows = [(one, one.constraint.prefill if options.prefill else ()) for one in requests]
        limit = options.limit(max(len(one.prompt) + len(prefill) for one, prefill in rows))
        writers = [
            Writer(one.prompt, one.constraint, prefill, one.fit(limit, len(prefill)), options)
            for one, prefill in rows
            for _ in range(options.num_return_sequences)
        ]
        return self._write(writers, decoder, limit)

    def _write(
        self, writers: Sequence[Writer], decoder: Decoder, limit: int
    ) -> Iterator[tuple[int, Event]]:
        prompt = writers[0].prompt
        reused = self._catch_up(prompt) if decoder.resumes else 0
        allowance = Allowance(self._spare + _GUESSES * (len(prompt) - reused))
        for index, event in decoder.run(self._cache, writers, allowance):
            if isinstance(event, Turn):
                writer = writers[index]
                self._spare = allowance.tokens + _GUESSES * len(event.ids)
                self._billed = len(self._cache.ids[0])
                if event.finish == "length" and writer.most < len(writer.prefill) + limit:
                    raise OutOfRoom
                yield index, replace(event, usage=Usage(len(writer.prompt), reused, len(event.ids)))
            else:
                yield index, event

    def _catch_up(self, prompt: Sequence[int]) -> int:
        """Bring the cache to a start of `prompt`, and say how much of that was there already."""
        # A cache holds no logits, so even on a full match the last token is fed again.
        self._cache.rewind(min(shared_length(self._cache.ids[0], prompt), len(prompt) - 1))
        self._billed = min(self._billed, len(self._cache.ids[0]))
        trunks = [t for t in self.trunks if len(t.ids) < len(prompt) and _starts(prompt, t.ids)]
        for trunk in trunks:
            if trunk.cache and len(trunk.ids) > len(self._cache.ids[0]):
                self._cache = trunk.cache.branch(len(trunk.ids))
                self._billed = len(trunk.ids)
        # If this turn fails, the cache comes back to here.
        self._cache.checkpoint(keeping={len(mark) for mark in self.marks})
        for trunk in trunks:
            self._pass_marks(prompt, len(trunk.ids))
            self._advance(prompt, len(trunk.ids))
            trunk.cache = trunk.cache or self._cache.branch(len(trunk.ids))
        self.trunks = []
        self._pass_marks(prompt, len(prompt) - 1)
        return self._billed

    def _pass_marks(self, prompt: Sequence[int], end: int) -> None:
        for mark in self.marks:
            if len(self._cache.ids[0]) < len(mark) <= end and _starts(prompt, mark):
                self._advance(prompt, len(mark))

    def _advance(self, prompt: Sequence[int], end: int) -> None:
        if unfed := prompt[len(self._cache.ids[0]) : end]:
            self._cache.score(unfed)
            self._cache.checkpoint()


def _starts(ids: Sequence[int], prefix: Sequence[int]) -> bool:
    return shared_length(ids, prefix) == len(prefix)
