"""The product's own sequence as a decoder of the pool, so that all arms read the same logits."""

from collections.abc import Generator
from math import inf
from typing import Any

import torch
from torch import Tensor

from benchmarks.hallucination.arms import Request
from benchmarks.hallucination.batching import Rewind, shared_length
from benchmarks.hallucination.results import Reply
from benchmarks.hallucination.scoring import may_call
from masking import CallStart, TextDelta, Turn
from masking.engine import core
from masking.engine.options import Options
from masking.engine.prefix_cache import PrefixCache
from masking.engine.runner import Chunk, KVCache, Runner
from masking.engine.sequence import Sequence
from masking.mask import parts_of
from masking.turn import Event


class Generated:
    """What `mask.generate` gives for a request, greedily. A test holds it to that."""

    def __init__(self, request: Request, limit: int) -> None:
        assert request.mask
        parts, runner = parts_of(request.mask), _Pooled()
        self.request, self.prompt, self._decode = request, request.prompt, parts.vocabulary.decode
        asked = core.Request(
            request.prompt,
            parts.bind(request.choice),
            Options.read({}, {}),
            core.CacheKey(keep=False),
            tuple(request.prefill),
            limit,
            faithful=parts.faithful,
            said=lambda: next(m["content"] for m in request.messages[::-1] if m["role"] == "user"),
        )
        self._sequence = Sequence(asked, runner, PrefixCache(runner, 0, None), None)
        self._events: list[Event] = []
        self._steps = self._run()
        next(self._steps)

    def advance(self, logits: Tensor) -> Rewind | None:
        try:
            return self._steps.send(logits)
        except StopIteration:
            return None

    def reply(self) -> Reply:
        turn = self._events[-1]
        if not isinstance(turn, Turn):
            return Reply(self.request, self._text(), False, [])
        return Reply.of(self.request, turn, self._decode(turn.ids[:-1]).decode(errors="replace"))

    def _run(self) -> Generator[Rewind | None, Tensor, None]:
        sequence, fed = self._sequence, list[int]()
        known: dict[tuple[int, ...], Tensor] = {(): (yield None)}
        self._events += sequence.jump_forward()
        while not sequence.writer.done and self._may_call():
            cache, ids, keep = sequence.plan(2**31, inf, alone=True)
            cache.ids += ids
            turn = cache.ids[len(self.prompt) :]
            for length in range(shared_length(fed, turn), len(turn)):
                logits = yield Rewind(length, turn[length])
                fed = turn[: length + 1]
                known.setdefault(tuple(fed), logits)
            rows = [known[tuple(turn[: len(turn) - back])] for back in reversed(range(keep))]
            self._events += sequence.advance(torch.stack(rows))

    def _text(self) -> str:
        return "".join(event.text for event in self._events if isinstance(event, TextDelta))

    def _may_call(self) -> bool:
        return may_call(self._text()) or any(isinstance(e, CallStart) for e in self._events)


class _Ids(KVCache):
    """The pool has the keys and values."""

    nbytes = 0

    def _nothing(self, *_: Any) -> Any:
        return None

    detach = dump = load = _truncate = _snapshot = _append_from = _nothing  # type: ignore[assignment]


class _Pooled(Runner):
    def new_cache(self, head: int | None = None) -> KVCache:
        return _Ids(head, croppable=True)

    def _forward(self, chunks: list[Chunk]) -> list[Tensor]:
        raise NotImplementedError("The pool runs the model.")
