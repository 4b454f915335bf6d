"""The engine of a model in this process: all running sequences share each forward pass."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from masking.engine.core import Backend, Engine, MaskParts, Output, Pin, Progress, Request
from masking.engine.disk import Disk
from masking.engine.draft.cost import PassCost
from masking.engine.prefix_cache import WORTH_SHARING, PrefixCache
from masking.engine.runner import LONGEST_CHUNK, Chunk, Runner
from masking.engine.sequence import Sequence
from masking.errors import Fixed, MaskingError
from masking.tokenizer.vocabulary import shared_length
from masking.turn import Event, Turn

_MAX_RUNNING = 256


class LocalEngine(Engine):
    """A step admits waiting requests, plans a chunk for each sequence, and runs them as one pass.

    Args:
        chunk: the most tokens of one prompt that a step reads.
    """

    def __init__(
        self, runner: Runner, prefixes: PrefixCache, cost: PassCost, max_running: int, chunk: int
    ) -> None:
        super().__init__(max_running)
        self._runner, self._prefixes, self._cost, self._chunk = runner, prefixes, cost, chunk
        self._running: dict[Request, Sequence] = {}
        self._lent: dict[Request, Pin] = {}  # For the requests that wait for a leader.
        self._outputs: list[Output] = []

    def step(self) -> list[Output]:
        self._running = {r: one for r, one in self._running.items() if r in self.requests}
        self._admit()
        self._delegate()
        running = list(self._running.values())
        self._advance([sequence for sequence in running if not sequence.isolated])
        for sequence in running:
            if sequence.isolated and sequence.request in self._running:
                self._advance([sequence])
        for request, sequence in self._running.items():
            total = len(request.prompt)
            progress = Progress(min(len(sequence.cache), total), total, sequence.writer.logprobs)
            self._outputs.append((request, progress))
        outputs, self._outputs = self._outputs, []
        return outputs

    def _admit(self) -> None:
        lent, self._lent = self._lent, {}
        if not (waiting := self._next_in_line(self._running)):
            return
        self._cost.fit()
        prompts = [request.prompt[:-1] for request in waiting]
        common = shared_length(min(prompts), max(prompts))
        for request in waiting:
            with self._failing([request]):
                if leader := self._enlist_leader(request, common):
                    self._lent[request] = leader.pin
                    continue
                sequence = Sequence(request, self._runner, self._prefixes, lent.get(request))
                self._running[request] = sequence
                self._emit(request, [] if sequence.delegated else sequence.jump_forward())

    def _enlist_leader(self, request: Request, common: int) -> Sequence | None:
        """Have a sequence that is about to compute a start of this prompt keep that for both."""
        if self._runner.delegates(request):
            return None
        for other in self._running.values():
            key = other.request.key
            if other.delegated or (key.salt, key.head) != (request.key.salt, request.key.head):
                continue
            if length := self._worth_waiting_for(other, request.prompt, common):
                other.boundaries.add(length)
                return other
        return None

    def _worth_waiting_for(self, leader: Sequence, prompt: list[int], common: int) -> int:
        """The length of the start of `prompt` that `leader` should compute for both, or 0.

        That costs a pass. It pays for many tokens, or for few that are `common` to all who wait.
        """
        theirs, done = leader.request.prompt, len(leader.cache)
        least = done + WORTH_SHARING
        if common > done + 1:
            least = min(least, common)
        if theirs[done:least] != prompt[done:least] or done >= len(prompt):
            return 0  # This spares most pairs the comparison of whole prompts.
        shared = shared_length(theirs[:-1], prompt[:-1])
        if least <= common <= shared < common + WORTH_SHARING:
            shared = common  # A few more tokens aren't worth a second boundary.
        if self._runner.stepwise and max(len(theirs), len(prompt)) - shared > WORTH_SHARING:
            return 0  # Each token of the rest would take a pass.
        return shared if shared >= least else 0

    def _delegate(self) -> None:
        """Have the runtime's own loop choose the tokens of the sequences that need it.

        They are then written like a prefill, so the guard, stops and logprobs work as ever.
        """
        calls: dict[object, list[Sequence]] = defaultdict(list)
        for request, sequence in self._running.items():
            if sequence.delegated:
                own = None if self._runner.generates_batches else id(request.prompt)
                new_tokens = request.limit - len(request.prefill)
                calls[id(request.options), new_tokens, own].append(sequence)
        for call in calls.values():
            requests = [sequence.request for sequence in call]
            with self._failing(requests):
                turns, resumed = self._runner.generate(requests, [one.cache for one in call])
                for sequence, ids in zip(call, turns, strict=True):
                    self._emit(sequence.request, sequence.follow(ids, resumed=resumed))

    def _advance(self, sequences: list[Sequence]) -> None:
        """One forward pass for these sequences, and what follows from its logits."""
        started = perf_counter()
        chunks = self._plan(sequences)
        if not chunks:
            return
        try:
            logits = self._runner.forward(list(chunks.values()))
        except Exception as error:
            return self._recover(list(chunks), error)
        for (sequence, chunk), own in zip(chunks.items(), logits, strict=True):
            decoded = len(sequence.cache) - len(chunk.ids) >= len(sequence.request.prompt)
            with self._failing([sequence.request]):
                self._emit(sequence.request, sequence.advance(own))
            if decoded and len(chunks) == 1:
                self._cost.note(len(chunk.ids), perf_counter() - started)

    def _plan(self, sequences: list[Sequence]) -> dict[Sequence, Chunk]:
        chunks = {}
        for sequence in sequences:
            with self._failing([sequence.request]):
                seeded = sequence.request.seed is not None
                least = self._cost.min_likelihood(len(sequences), repeatable=seeded)
                chunks[sequence] = sequence.plan(self._chunk, least, alone=len(sequences) == 1)
        decoding = [sequence for sequence, chunk in chunks.items() if chunk.keep]
        if len(decoding) > 1:
            width = self._runner.shared_width([len(chunks[one].ids) for one in decoding])
            chunks |= {one: one.shorten(chunks[one], width) for one in decoding}
        return chunks

    def _recover(self, sequences: list[Sequence], error: Exception) -> None:
        """After a pass has failed, find out whose fault it was by running each on its own."""
        for sequence in sequences:
            with self._failing([sequence.request]):
                if len(sequences) == 1:
                    raise error
                sequence.isolated = True
                sequence.restart(sequence.pin)

    def _emit(self, request: Request, events: Iterable[Event | Exception]) -> None:
        for event in events:
            self._outputs.append((request, event))
            if isinstance(event, Turn | Exception):
                self._running.pop(request, None)
                self.abort(request)

    @contextmanager
    def _failing(self, requests: list[Request]) -> Iterator[None]:
        """An exception in this block ends these requests, and no other."""
        try:
            yield
        except Exception as error:
            for request in requests:
                self._emit(request, [error])


class LocalBackend(Backend, Fixed):
    """A runner, with the prefix cache that all its engines share.

    Args:
        identity: gives text that differs wherever the same ids could give another cache.
    """

    runner: Runner
    prefixes: PrefixCache
    keeps_prefixes: bool

    def __init__(
        self,
        runner: Runner,
        identity: Callable[[], str],
        cache_bytes: int,
        cache_dir: str | os.PathLike[str] | None,
        cache_dir_bytes: int,
    ) -> None:
        budget, on_disk = (
            _size("cache_bytes", cache_bytes),
            _size("cache_dir_bytes", cache_dir_bytes),
        )
        disk = None if cache_dir is None else Disk(cache_dir, on_disk, identity())
        self.runner, self.keeps_prefixes = runner, bool(budget or disk)
        self.prefixes, self._cost = PrefixCache(runner, budget, disk), PassCost()
        self._cache_keywords: dict[str, Any] = {
            "cache_bytes": budget,
            "cache_dir": disk and disk.folder,
            "cache_dir_bytes": on_disk,
        }

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {"top_k": 50}  # As in transformers.

    def accept(self, mask: MaskParts) -> None:
        if self.runner.width < mask.compiled.width:
            raise MaskingError(
                f"The model has {self.runner.width} tokens, but the mask's tokenizer has "
                f"{mask.compiled.width}. Give the mask the model's own tokenizer."
            )

    def engine(self, *, max_running: int | None = None, short_steps: bool = False) -> LocalEngine:
        chunk = self.runner.short_chunk if short_steps else LONGEST_CHUNK
        most = max_running or _MAX_RUNNING
        return LocalEngine(self.runner, self.prefixes, self._cost, most, chunk)

    def can_splice(self) -> bool:
        return self.runner.splices


def _size(name: str, value: object) -> int:
    if not isinstance(value, int | float) or not 0 <= value < 2**63:
        raise MaskingError(f"{name} must be a number, 0 or more, not {value!r:.60}.")
    return int(value)
