"""A conversation's cache that always holds what a fresh pass would compute."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from masking.backends.local.store import Cache, Shelf
from masking.backends.session import Request
from masking.decoding.runner import shared_length
from masking.turn import Progress

# A turn's last few tokens are never fed. They aren't worth a pass of their own to share them.
_WORTH_SHARING = 16


@dataclass
class _Trunk:
    """Context that was forked before it was computed. The first to need it does so for all."""

    ids: list[int]
    cache: Cache | None = None


@dataclass
class ExactCache:
    """It keeps the start that a prompt shares with the last, or takes a longer one from a store.

    Attributes:
        marks: starts of the history, without the head, where a cache that can't be cropped keeps
            a checkpoint.
    """

    cache: Cache
    marks: list[list[int]] = field(default_factory=list)
    trunks: list[_Trunk] = field(default_factory=list)

    def mark(self, history: Sequence[int]) -> None:
        if not self.cache.runner.croppable and list(history) not in self.marks:
            self.marks = [*self.marks, list(history)]

    def fork(self, ids: Sequence[int], head: int | None) -> ExactCache:
        """One that starts with what is cached of `ids`. Nothing is computed."""
        fork = ExactCache(
            self.cache.branch(shared_length(self.cache.runner.ids[0], ids)),
            [mark for mark in self.marks if _starts(ids[head:], mark)],
            [trunk for trunk in self.trunks if _starts(ids, trunk.ids)],
        )
        known = [len(fork.cache.runner), *(len(trunk.ids) for trunk in fork.trunks)]
        # Under focus the next head isn't known yet, and forks share through their store.
        if head is None and len(ids) - max(known) >= _WORTH_SHARING:
            trunk = _Trunk(list(ids))
            fork.trunks.append(trunk)
            self.trunks = [*self.trunks, trunk]
        return fork

    def catch_up(self, request: Request, shelf: Shelf, most: int) -> Iterator[Progress]:
        """Bring the cache to a start of the prompt, in passes of at most `most` tokens."""
        prompt, head, runner = request.prompt, request.head, self.cache.runner
        usable = runner.usable(shared_length(runner.ids[0], prompt), len(prompt))
        trunks = [t for t in self.trunks if len(t.ids) < len(prompt) and _starts(prompt, t.ids)]
        for trunk in trunks:
            if trunk.cache and trunk.cache.runner.usable(len(trunk.ids), len(prompt)) > usable:
                self.cache, usable = trunk.cache.branch(len(trunk.ids)), len(trunk.ids)
        found = shelf.find(prompt, None, beyond=usable)
        if found:
            self.cache = found
        else:
            self.cache.rewind(usable)
        runner, history = self.cache.runner, prompt[head:]
        stops = {(head or 0) + len(mark) for mark in self.marks if _starts(history, mark)}
        if (shelf.store.budget or shelf.store.disk) and not runner.croppable:
            # Another prompt may share just the head with this one, or all but its turn.
            stops |= {head or _first_message(request), len(prompt) - 1}
        runner.checkpoint(keeping=stops)  # If this turn fails, the cache comes back to here.
        for stop in sorted(stops | {len(trunk.ids) for trunk in trunks}):
            if len(runner) < stop < len(prompt):
                yield from runner.read(prompt, stop, most)
                runner.checkpoint()
                shelf.save(self.cache)
            for trunk in trunks:
                if len(trunk.ids) == stop and not trunk.cache:
                    trunk.cache = self.cache.branch(stop)
        self.trunks = []


def _first_message(request: Request) -> int:
    """Where it ends. Most templates put the tools there."""
    ends = request.constraint.compiled.ends
    return next((at for at, token in enumerate(request.prompt) if token in ends), 0)


def _starts(ids: Sequence[int], prefix: Sequence[int]) -> bool:
    return shared_length(ids, prefix) == len(prefix)
