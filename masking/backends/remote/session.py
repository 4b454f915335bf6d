"""Turns from a `Server`: ids and a structural tag go out, and what comes back is checked here."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any

from masking.backends.remote.audit import Audit
from masking.backends.remote.identity import Sample
from masking.backends.remote.sampling import Sampling
from masking.backends.session import Usage
from masking.constraint.reader import Reader
from masking.errors import MaskingError
from masking.turn import Event, Turn

if TYPE_CHECKING:
    from masking.backends.remote.server import Piece, Server
    from masking.constraint.automaton import Constraint
    from masking.constraint.tags import Tags
    from masking.prompt.chat import Chat

_MOST_AT_ONCE = 64


class ServerSession:
    """The `Session` of a server. The cache is the server's, so there is nothing to keep here.

    Args:
        key: names the conversation to a router.
    """

    def __init__(self, server: Server, chat: Chat, tags: Tags, key: str | None) -> None:
        self._server, self._chat, self._tags, self._key = server, chat, tags, key
        self.usage = Usage(0, 0)

    @cached_property
    def window(self) -> int | None:
        """The server's context length. Asking for it first checks the server's tokenizer."""
        return self._server._verify(
            Sample(*self._chat.fingerprint, self._tags.automaton.vocabulary)
        )

    def mark(self, ids: Sequence[int]) -> None:
        """A server keeps every prefix that it has room for."""

    def fork(self, ids: Sequence[int], key: str) -> ServerSession:
        """A session for another conversation."""
        return ServerSession(self._server, self._chat, self._tags, key)

    def stream(
        self, prompt: Sequence[int], constraint: Constraint, *, live: bool = False, **options: Any
    ) -> Iterator[Event]:
        """One turn's events. Unless `live`, they wait for its end, so any fault can be retried."""
        sampling = Sampling(options)
        if sampling.copies > 1:
            raise MaskingError("This gives one turn. For num_return_sequences, use mask.generate.")
        if not live:
            return iter(self._whole(prompt, constraint, sampling))
        prefill, fields = self._request(prompt, constraint, sampling)
        pieces = self._server._stream([*prompt, *prefill], fields, self._key)
        return self._read(pieces, len(prompt), prefill, constraint)

    def generate(
        self, prompts: Sequence[list[int]], constraints: Sequence[Constraint], **options: Any
    ) -> list[Turn]:
        """The turns of a batch, asked for at the same time, in the order A A B B."""
        sampling = Sampling(options)
        pairs = zip(prompts, constraints, strict=True)
        jobs = [(*pair, sampling, copy) for pair in pairs for copy in range(sampling.copies)]
        if len(jobs) == 1:
            replies = [self._whole(*jobs[0])]
        else:
            _ = self.window  # Checked once, and not by each thread.
            with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
                replies = list(pool.map(lambda job: self._whole(*job), jobs))
        return [event for events in replies for event in events if isinstance(event, Turn)]

    def _whole(
        self, prompt: Sequence[int], constraint: Constraint, sampling: Sampling, copy: int = 0
    ) -> list[Event]:
        prefill, fields = self._request(prompt, constraint, sampling, copy)
        reply = self._server._complete([*prompt, *prefill], fields, self._key)
        return list(self._read([reply], len(prompt), prefill, constraint))

    def _request(
        self, prompt: Sequence[int], constraint: Constraint, sampling: Sampling, copy: int = 0
    ) -> tuple[list[int], dict[str, Any]]:
        """The prefill and the fields to send.

        Only the think block is prefilled: a tag can't be entered in the middle of a call.
        """
        automaton = self._tags.automaton
        layout, vocabulary = automaton.layout, automaton.vocabulary
        block = layout.open_think if constraint.choice.think else layout.empty_think
        block = vocabulary.as_tokenized(block) if sampling.prefill else ""
        prefill = vocabulary.encode(block.encode())
        tag = self._tags.of(constraint, after=block)
        fields = sampling.fields(len(prompt) + len(prefill), self.window, copy)
        return prefill, {**fields, "response_format": tag, "stop_token_ids": sorted(automaton.ends)}

    def _read(
        self, pieces: Iterable[Piece], offset: int, prefill: list[int], constraint: Constraint
    ) -> Iterator[Event]:
        reader, audit = Reader(constraint, offset), Audit(constraint, self._tags)
        held = prefill
        for piece in pieces:
            ids, held = self._settle([*held, *piece.ids], piece.finish)
            for event in reader.feed(ids) + (reader.close() if piece.finish else []):
                if breach := audit.breach(event):
                    raise MaskingError(
                        f"{self._server!r} ignored the constraint: under {constraint.choice!r} it "
                        f"wrote {self._server._transport.quote(breach)}. Run it with the xgrammar "
                        "backend and no reasoning parser, and let response_format through to it."
                    )
                if isinstance(event, Turn):
                    reused = min(max(piece.cached, 0), offset)
                    self.usage = Usage(offset - reused, reused)
                yield event

    def _settle(self, ids: list[int], finish: str | None) -> tuple[list[int], list[int]]:
        """The ids that can go into the turn, and a last one that has to wait for the next piece.

        To a server, a control token is just text, so a model can write one. It is spelled out
        here, or it would forge a turn in every later prompt. But if the server stopped at it, it
        is an end of the turn that we didn't know.
        """
        automaton = self._tags.automaton
        vocabulary = automaton.vocabulary
        if strange := [i for i in ids if not 0 <= i < vocabulary.size]:
            raise MaskingError(
                f"{self._server!r} wrote the id {strange[0]}, which the mask's tokenizer doesn't "
                "have. Build the mask with the tokenizer of the model that it serves."
            )
        held = [i for i in ids[-1:] if i in vocabulary.control and finish != "length"]
        settled: list[int] = []
        for token in ids[: len(ids) - len(held)]:
            plain = token not in vocabulary.control or token in automaton.ends
            settled += [token] if plain else vocabulary.encode(vocabulary.pieces[token])
        if finish == "stop":
            settled.append(next((i for i in held if i in automaton.ends), automaton.end))
        return settled, held
