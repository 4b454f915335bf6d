"""Turns from a `Server`: ids and a structural tag go out, and what comes back is checked here."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from masking.backends.remote.audit import Audit
from masking.backends.remote.client import Client, Reply
from masking.backends.remote.identity import Sample
from masking.backends.remote.sampling import read_options, sampling_fields
from masking.backends.session import Request, Session
from masking.constraint import Constraint
from masking.decoding.options import Options, room_within
from masking.decoding.stops import StopFilter
from masking.errors import MaskingError
from masking.prompt.chat import Chat
from masking.tokenizer.vocabulary import Vocabulary
from masking.turn import Event, Progress, Turn, Usage

_MOST_AT_ONCE = 64


@dataclass
class Remote:
    """The `Backend` of a `Server`."""

    client: Client

    def session(self, chat: Chat, vocabulary: Vocabulary, key: str | None) -> ServerSession:
        return ServerSession(self.client, Sample(*chat.fingerprint, vocabulary), key)

    def runner(self) -> NoReturn:
        raise MaskingError(
            "This needs a local language model's logits, which a Server doesn't show. "
            "Load one with transformers.AutoModelForCausalLM.from_pretrained(name)."
        )


class _Job(NamedTuple):
    """A request as it is sent."""

    request: Request
    prefill: list[int]
    fields: dict[str, Any]
    options: Options


class ServerSession(Session):
    """The `Session` of a server. The cache is the server's, so there is nothing to keep here.

    Args:
        sample: what the server's tokenizer is checked with.
        key: names the conversation to a router.
    """

    def __init__(self, client: Client, sample: Sample, key: str | None) -> None:
        self._client, self._sample, self._key = client, sample, key

    @property
    def window(self) -> int | None:
        """The server's context length. Asking for it first checks the server's tokenizer."""
        return self._client.verify(self._sample)

    @property
    def known_window(self) -> int | None:
        return self._client.windows.get(tuple(self._sample.ids))

    def mark(self, ids: Sequence[int], head: int | None = None) -> None:
        """A server keeps every prefix that it has room for."""

    def fork(self, ids: Sequence[int], key: str, head: int | None = None) -> ServerSession:
        return ServerSession(self._client, self._sample, key)

    def work(self, request: Request, /, **keywords: Any) -> Generator[Event | Progress, None, None]:
        options = read_options(keywords)
        options.refuse_copies()
        job = self._job(request, options)
        if not request.streamed:
            return (event for event in self._whole(job))
        parts = self._client.stream([*request.prompt, *job.prefill], job.fields, self._key)
        return self._read(parts, job)

    def generate(self, requests: Sequence[Request], /, **keywords: Any) -> list[Turn]:
        """The turns are all asked for at the same time."""
        options = read_options(keywords)
        copies = range(options.num_return_sequences)
        jobs = [self._job(request, options, copy) for request in requests for copy in copies]
        with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            replies = list(pool.map(self._whole, jobs)) if jobs[1:] else [self._whole(jobs[0])]
        return [event for events in replies for event in events if isinstance(event, Turn)]

    def _whole(self, job: _Job) -> list[Event | Progress]:
        reply = self._client.complete([*job.request.prompt, *job.prefill], job.fields, self._key)
        return list(self._read([reply], job))

    def _job(self, request: Request, options: Options, copy: int = 0) -> _Job:
        """Only the think block is prefilled: a tag can't be entered in the middle of a call."""
        constraint = request.constraint
        prefill = list(constraint.think_prefill) if options.prefill else []
        length = len(request.prompt) + len(prefill)
        limit = request.fit(options.limit(length), len(prefill))
        fields = sampling_fields(options, copy) | {
            # Servers refuse a limit past their window, however short the turn would be.
            "max_tokens": min(limit, room_within(self.window, length)) if self.window else limit,
            "response_format": constraint.compiled.tags.of(
                constraint.choice, constraint.names, prefill
            ),
            "stop_token_ids": sorted(constraint.compiled.ends),
        }
        return _Job(request, prefill, fields, options)

    def _read(self, parts: Iterable[Reply], job: _Job) -> Generator[Event | Progress, None, None]:
        constraint, offset, held = job.request.constraint, len(job.request.prompt), job.prefill
        parser, audit = constraint.parser(offset), Audit(constraint)
        # A server would find stop strings in thoughts and calls too, so they are searched here.
        stop = StopFilter(job.options.stop)
        for part in parts:
            ids, held = self._settle(constraint, [*held, *part.ids], part.finish)
            events: list[Event] = []
            for some in [[token] for token in ids] if job.options.stop else [ids]:
                events += [] if stop.stopped else stop.filter(parser.feed(some))
            if part.finish or stop.stopped:
                events += stop.filter(parser.close())
            for event in events:
                if breach := audit.breach(event):
                    raise MaskingError(
                        f"{self._client!r} ignored the constraint: under {constraint.choice!r} it "
                        f"wrote {self._client.transport.quote(breach)}. Run it with the xgrammar "
                        "backend and no reasoning parser, and let response_format through to it."
                    )
                if isinstance(event, Turn):
                    limit = job.options.limit(offset + len(job.prefill))
                    job.request.check_room(event, limit, len(job.prefill))
                    cached = min(max(part.cached, 0), offset)
                    yield replace(event, usage=Usage(offset, cached, len(event.ids)))
                    return
                yield event
            yield Progress(offset, offset)

    def _settle(
        self, constraint: Constraint, ids: list[int], finish: str | None
    ) -> tuple[list[int], list[int]]:
        """The ids that can go into the turn, and a last one that has to wait for the next part.

        To a server, a control token is just text, so a model can write one. It is spelled out
        here, or it would forge a turn in every later prompt. But if the server stopped at it, it
        is an end of the turn that we didn't know.
        """
        vocabulary = constraint.compiled.vocabulary
        if strange := [i for i in ids if not 0 <= i < vocabulary.size]:
            raise MaskingError(
                f"{self._client!r} wrote the id {strange[0]}, which the mask's tokenizer doesn't "
                "have. Build the mask with the tokenizer of the model that it serves."
            )
        held = [i for i in ids[-1:] if i in vocabulary.control and finish != "length"]
        settled: list[int] = []
        for token in ids[: len(ids) - len(held)]:
            plain = token not in vocabulary.control or token in constraint.compiled.ends
            settled += [token] if plain else vocabulary.encode(vocabulary.pieces[token])
        if finish == "stop":
            settled.append(
                next((i for i in held if i in constraint.compiled.ends), constraint.compiled.end)
            )
        return settled, held
