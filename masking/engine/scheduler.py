"""Continuous batching: which requests run in a step, and which of their tokens share its pass.

Requests stand in one line, in the order in which they came. A step runs the longest start of that
line whose caches fit in memory. So the first always gets on, and if the caches outgrow the memory,
the last gives up its own and waits to compute it again.
"""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from time import perf_counter

from masking.constraint import Rehearsal
from masking.engine.core import Output, Pin, Progress, Request
from masking.engine.draft.cost import PassCost
from masking.engine.prefix_cache import WORTH_SHARING, PrefixCache
from masking.engine.runner import Chunk, Runner
from masking.engine.sequence import Sequence
from masking.errors import MaskingError
from masking.tokenizer.vocabulary import shared_length
from masking.turn import Event, Turn

_LONG_CHUNK = 100  # From so many tokens on, a pass leaves time to compile tools.

_AHEAD = 256  # Memory is set aside for this many more tokens at a time, not for a whole limit.
_FEW = 32  # So many tokens, such as a prompt's last or forced ones, wait for no long prompt.
_MOST_LOGITS = 1024  # Rows of logits in one pass. Each takes up to a megabyte.


@dataclass(eq=False)
class Job:
    """A request, and its place in the line.

    Attributes:
        outputs: where its caller reads them.
        chunk: the most tokens of prompts that a step may read, if this job is in it.
        lent: the pin of a sequence that computes a start of its prompt for both.
        running: whether its sequence has a cache.
        due: the tokens that all had read when it started, and those that it had to. Prompts are
            read in this order, so a short one overtakes a long one, but not for ever.
    """

    request: Request
    outputs: deque[Output]
    chunk: int
    ticket: int = field(default_factory=count().__next__)
    sequence: Sequence | None = None
    lent: Pin | None = None
    due: int = 0
    running: bool = False
    ended: bool = False

    @property
    def tokens(self) -> int:
        """How long its cache may get before memory is counted again."""
        written = len(self.sequence.writer.ids) if self.sequence else 0
        return len(self.request.prompt) + min(self.request.limit, (written // _AHEAD + 1) * _AHEAD)


class Scheduler:
    """It keeps no job between two steps, so a caller that goes away takes its caches with it."""

    def __init__(self, runner: Runner, prefixes: PrefixCache, cost: PassCost) -> None:
        self._runner, self._prefixes, self._cost = runner, prefixes, cost
        self._read = 0

    def step(self, lines: list[tuple[list[Job], int]]) -> None:
        """Advance the jobs of several callers. Each says how many of its own may run at once."""
        placed = self._place([job for jobs, most in lines for job in jobs[:most]])
        for jobs, _ in lines:
            for job in jobs:
                if job.running and job not in placed:
                    self._pause(job)
        # The first that has no place keeps hold of the start that it shares with those before it.
        unplaced = [next((job for job in jobs if job not in placed), None) for jobs, _ in lines]
        try:
            waiting: dict[str | None, list[Job]] = defaultdict(list)
            for job in (*placed, *filter(None, unplaced)):
                if not job.running:
                    waiting[job.request.key.salt].append(job)
            for jobs in waiting.values():
                self._admit(jobs, placed)
            self._delegate(_running(placed))
            running = _running(placed)
            self._advance({job: one for job, one in running.items() if not one.isolated})
            for job, sequence in running.items():
                if sequence.isolated and job.running:
                    self._advance({job: sequence})
        except BaseException:  # An interrupt leaves the caches in an unknown state.
            for job in _running(placed):
                self._pause(job)
            raise
        for job, sequence in _running(placed).items():
            total = len(job.request.prompt)
            progress = Progress(min(len(sequence.cache), total), total, sequence.writer.logprobs)
            job.outputs.append((job.request, progress))

    def _place(self, jobs: list[Job]) -> dict[Job, None]:
        """The longest start of the line that fits in memory, and at least its first job."""
        jobs.sort(key=lambda job: job.ticket)
        if jobs[1:] and not self._runner.fits([job.tokens for job in jobs]):
            own = _own_tokens(jobs, self._runner)
            others = bisect(range(2, len(own) + 1), False, key=lambda n: self._is_over(own[:n]))
            del jobs[1 + others :]
        return dict.fromkeys(jobs)

    def _is_over(self, lengths: list[int]) -> bool:
        return not self._runner.fits(lengths)

    def _pause(self, job: Job) -> None:
        if job.sequence:
            job.sequence.release()
        job.running = False

    def _admit(self, waiting: list[Job], placed: dict[Job, None]) -> None:
        """Start jobs of one salt. Its `cached_tokens` would else tell of another's prompts."""
        prompts = [job.request.prompt for job in waiting]
        first, last = min(prompts), max(prompts)
        common = min(shared_length(first, last), min(map(len, prompts)) - 1)
        running, lent = list(_running(placed).values()), None
        if waiting[0] in placed:
            self._cost.fit()
        for job in waiting:
            with self._failing([job]):
                leader = None if job.sequence else self._enlist(running, job.request, common)
                # A batch is sorted, so a prompt shares the most with the one before it.
                lent = job.lent = leader.pin if leader else job.lent or lent
                if job in placed and not leader:
                    self._start(job)
                    running += _running([job]).values()

    def _start(self, job: Job) -> None:
        lent, job.lent, job.running = job.lent, None, True
        if sequence := job.sequence:
            sequence.restart(lent)
        else:
            sequence = job.sequence = Sequence(job.request, self._runner, self._prefixes, lent)
            self._emit(job, [] if sequence.delegated else sequence.jump_forward())
        job.due = self._read + sequence.unread

    def _enlist(self, running: list[Sequence], request: Request, common: int) -> Sequence | None:
        """Have a sequence that is about to compute a start of this prompt keep that for both."""
        if self._runner.delegates(request):
            return None
        kind = request.key.salt, self._runner.layout(request.key.head)
        for other in running:
            if other.delegated or (other.key.salt, other.cache.layout) != kind:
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

    def _delegate(self, running: dict[Job, Sequence]) -> None:
        """Have the runtime's own loop choose the tokens of the sequences that need it.

        They are then written like a prefill, so the guard, stops and logprobs work as ever.
        """
        calls: dict[object, list[Job]] = defaultdict(list)
        for job, sequence in running.items():
            if sequence.delegated:
                request = job.request
                own = None if self._runner.generates_batches else id(request.prompt)
                calls[id(request.options), request.limit - len(request.prefill), own].append(job)
        for jobs in calls.values():
            with self._failing(jobs):
                caches = [running[job].cache for job in jobs]
                turns, resumed = self._runner.generate([job.request for job in jobs], caches)
                for job, ids in zip(jobs, turns, strict=True):
                    with self._failing([job]):
                        self._emit(job, running[job].follow(ids, resumed=resumed))

    def _advance(self, running: dict[Job, Sequence]) -> None:
        """One forward pass for these sequences, and what follows from its logits."""
        started = perf_counter()
        chunks = self._plan(running)
        if not chunks:
            return
        reading = [job for job, chunk in chunks.items() if len(chunk.ids) >= _LONG_CHUNK]
        try:
            with Rehearsal(job.request.constraint for job in reading):
                logits = self._runner.forward(list(chunks.values()))
        except Exception as error:
            return self._recover({job: running[job] for job in chunks}, error)
        for (job, chunk), own in zip(chunks.items(), logits, strict=True):
            sequence = running[job]
            decoded = len(sequence.cache) - len(chunk.ids) >= len(job.request.prompt)
            with self._failing([job]):
                self._emit(job, sequence.advance(own))
            if decoded and len(chunks) == 1:
                self._cost.note(len(chunk.ids), perf_counter() - started)

    def _plan(self, running: dict[Job, Sequence]) -> dict[Job, Chunk]:
        """Every turn gets its next tokens, and the prompts share one chunk."""
        chunks: dict[Job, Chunk] = {}
        left = most = min((job.chunk for job in running), default=0)
        for job, sequence in sorted(running.items(), key=lambda pair: pair[0].due):
            is_reading = sequence.unread > _FEW
            if is_reading and left <= 0:
                continue
            with self._failing([job]):
                seeded = job.request.seed is not None
                least = self._cost.min_likelihood(len(running), repeatable=seeded)
                share = left if is_reading else most
                chunks[job] = sequence.plan(share, least, alone=len(running) == 1)
                left -= is_reading * len(chunks[job].ids)
        self._read += most - left
        decoding = [job for job, chunk in chunks.items() if chunk.keep]
        if len(decoding) > 1:
            width = self._runner.shared_width([len(chunks[job].ids) for job in decoding])
            rows = max(1, _MOST_LOGITS // len(decoding))
            chunks |= {job: running[job].shorten(chunks[job], width, rows) for job in decoding}
        return {job: chunks[job] for job in running if job in chunks}

    def _recover(self, running: dict[Job, Sequence], error: Exception) -> None:
        """After a pass has failed, find out whose fault it was by running each on its own."""
        for job, sequence in running.items():
            with self._failing([job]):
                if len(running) == 1:
                    raise error
                sequence.isolated = True
                sequence.restart(sequence.pin)

    def _emit(self, job: Job, events: Iterable[Event | Exception]) -> None:
        for event in events:
            if isinstance(event, Turn | Exception):
                job.ended, job.running, job.sequence, job.lent = True, False, None, None
            job.outputs.append((job.request, event))

    @contextmanager
    def _failing(self, jobs: list[Job]) -> Iterator[None]:
        """An exception in this block ends these jobs, and no other."""
        try:
            yield
        except BaseException as error:
            cause = error if isinstance(error, Exception) else MaskingError("It was interrupted.")
            for job in jobs:
                self._emit(job, [] if job.ended else [cause])
            if cause is not error:
                raise


def _running(jobs: Iterable[Job]) -> dict[Job, Sequence]:
    return {job: job.sequence for job in jobs if job.running and job.sequence}


def _own_tokens(jobs: list[Job], runner: Runner) -> list[int]:
    """The tokens of each job that take memory beside those of the jobs before it."""
    if runner.shares_from is None:
        return [job.tokens for job in jobs]
    own: list[int] = []
    seen: dict[object, list[list[int]]] = defaultdict(list)
    for job in jobs:
        prompt, key = job.request.prompt, job.request.key
        others = seen[key.salt, runner.layout(key.head)]
        at = bisect(others, prompt)
        neighbours = others[max(0, at - 1) : at + 1]
        shared = max((shared_length(prompt, one) for one in neighbours), default=0)
        own.append(job.tokens - (shared if shared >= runner.shares_from else 0))
        others.insert(at, prompt)
        if not runner.fits(own):
            break
    return own
