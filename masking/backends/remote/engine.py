"""The engine of a `Server`: ids and a structural tag go out, and the reply is checked here."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from threading import Thread

from masking.backends.remote.audit import Audit
from masking.backends.remote.client import Client
from masking.backends.remote.fields import request_fields, tags_of
from masking.constraint import Constraint
from masking.engine.core import Engine, Output, Progress, Request
from masking.engine.stops import StopFilter
from masking.errors import MaskingError
from masking.turn import Event, Turn, Usage


class RemoteEngine(Engine):
    """The server batches and caches. Here a thread reads each reply, and a step collects events."""

    def __init__(self, client: Client, max_running: int) -> None:
        super().__init__(max_running)
        self._client = client
        self._running: set[Request] = set()
        self._hang_ups: dict[Request, Callable[[], None]] = {}  # Each ends a reply at once.
        self._arrived: SimpleQueue[Output | None] = SimpleQueue()  # None only wakes `step`.

    def add(self, request: Request) -> None:
        super().add(request)
        self._arrived.put(None)

    def abort(self, request: Request) -> None:
        super().abort(request)
        if hang_up := self._hang_ups.pop(request, None):
            hang_up()
        self._arrived.put(None)

    def step(self) -> list[Output]:
        self._running &= set(self.requests)
        waiting = [request for request in list(self.requests) if request not in self._running]
        for request in waiting[: self.max_running - len(self._running)]:
            self._running.add(request)
            Thread(target=self._work, args=(request,), daemon=True).start()
        arrived = [self._arrived.get()] if self._running else []
        arrived += [self._arrived.get() for _ in range(self._arrived.qsize())]
        outputs = [output for output in arrived if output and output[0] in self.requests]
        for request, event in outputs:
            if isinstance(event, Turn | Exception):
                self.abort(request)
        return outputs

    def _work(self, request: Request) -> None:
        try:
            with closing(self._read(request)) as events:
                for event in events:
                    if request not in self.requests:
                        return
                    self._arrived.put((request, event))
        except Exception as error:
            self._arrived.put((request, error))
        finally:
            self._hang_ups.pop(request, None)

    def _read(self, request: Request) -> Generator[Event | Progress, None, None]:
        constraint, offset, held = request.constraint, len(request.prompt), list(request.prefill)
        parser, audit = request.parser(), Audit(constraint, tags_of(request))
        if request.faithful:
            parser.expect_wish()
        # A server would find stop strings in thoughts and calls too, so they are searched here.
        stop = StopFilter(request.options.stop)
        prompt, fields = request.prompt + held, request_fields(request)
        route, on_open = request.key.route, partial(self._hang_ups.__setitem__, request)
        for part in self._client.complete(prompt, fields, route, request.streamed, on_open):
            ids, held = self._settle(constraint, [*held, *part.ids], part.finish)
            events: list[Event] = []
            for some in [[token] for token in ids] if request.options.stop else [ids]:
                events += [] if stop.stopped else stop.filter(parser.feed(some))
            if part.finish or stop.stopped:
                events += stop.filter(parser.close())
            for event in events:
                if constraint.is_enforced and (breach := audit.breach(event)):
                    raise MaskingError(
                        f"{self._client!r} ignored the constraint: under {constraint.choice!r} it "
                        f"wrote {self._client.transport.quote(breach)}. Run it with the xgrammar "
                        "backend and no reasoning parser, and let response_format through to it."
                    )
                if isinstance(event, Turn):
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
        vocabulary, ends = constraint.compiled.vocabulary, constraint.compiled.ends
        if strange := [i for i in ids if not 0 <= i < vocabulary.size]:
            raise MaskingError(
                f"{self._client!r} wrote the id {strange[0]}, which the mask's tokenizer doesn't "
                "have. Build the mask with the tokenizer of the model that it serves."
            )
        held = [i for i in ids[-1:] if i in vocabulary.control and finish != "length"]
        settled: list[int] = []
        for token in ids[: len(ids) - len(held)]:
            plain = token not in vocabulary.control or token in ends
            settled += [token] if plain else vocabulary.encode(vocabulary.pieces[token])
        if finish == "stop":
            settled.append(next((i for i in held if i in ends), constraint.compiled.end))
        return settled, held
