"""A client for the completions API of vLLM and SGLang, in token ids."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import quote

from masking.backends.remote.identity import Sample, same_tokenizer, served_window
from masking.backends.remote.transport import Fault, OnOpen, Transport
from masking.errors import MaskingError

# A router keeps a conversation on one worker by such a header: vLLM's router by the first.
_AFFINITY_HEADERS = ("x-session-id", "x-smg-routing-key")


class ReplyPart(NamedTuple):
    """Part or all of a reply."""

    ids: list[int]
    finish: str | None = None
    """In the last part, "stop" or "length"."""
    cached: int = 0
    """In the last part, how many of the prompt's tokens the server's cache held."""


class Client:
    """One model on one server.

    Attributes:
        defaults: the fields of every completion request.
    """

    def __init__(self, transport: Transport, model: str, defaults: dict[str, Any]) -> None:
        self.transport, self.model, self.defaults = transport, model, defaults
        self._windows: dict[tuple[int, ...], int | None] = {}  # By the ids of each sample.

    def __repr__(self) -> str:
        return f"Server({self.transport.url!r}, {self.model!r})"

    def verify(self, sample: Sample) -> int | None:
        """Make sure, once, that the server has the sample's tokenizer. Returns its window."""
        known = tuple(sample.ids)
        if known not in self._windows:
            same = same_tokenizer(self.transport, {**self.defaults, "model": self.model}, sample)
            if same is None:
                raise self._no_ids()
            if not same:
                raise MaskingError(
                    f"{self!r} has another tokenizer than the mask: it has other ids for a sample "
                    "text. Build the mask with the tokenizer of the model that it serves."
                )
            self._windows[known] = served_window(self.transport, self.model)
        return self._windows[known]

    def complete(
        self,
        prompt: list[int],
        fields: Mapping[str, Any],
        key: str | None = None,
        streamed: bool = False,
        on_open: OnOpen | None = None,
    ) -> Iterator[ReplyPart]:
        """A reply in parts. `fields` go into the request; without "response_format" it is unmasked.

        Ids that were handed on are final, and a retry must repeat them. Unless `streamed`, they
        all come in the last part, and the empty ones before it only let the reader stop.
        """
        handed: list[int] = []
        for tried in count(1):
            ids: list[int] = []
            try:
                for part in self._attempt(prompt, fields, key, on_open):
                    ids += part.ids
                    shorter = part.finish and len(ids) < len(handed)
                    if shorter or ids[: len(handed)] != handed[: len(ids)]:
                        raise MaskingError(
                            f"The stream from {self!r} was dropped, and its retry differs. "
                            "Start the turn again, or use generate, which can always retry."
                        )
                    new = ids[len(handed) :] if streamed or part.finish else []
                    handed += new
                    yield ReplyPart(new, part.finish, part.cached)
                return
            except Fault as fault:
                self.transport.pause(fault, tried)
                yield ReplyPart([])

    def _attempt(
        self,
        prompt: Sequence[int],
        fields: Mapping[str, Any],
        key: str | None,
        on_open: OnOpen | None,
    ) -> Iterator[ReplyPart]:
        body = {**self.defaults, **fields, "model": self.model, "prompt": list(prompt)}
        body |= {
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = dict.fromkeys(_AFFINITY_HEADERS, quote(key)) if key else {}
        finish, cached = None, 0
        for chunk in self.transport.post("/v1/completions", body, headers, on_open):
            match chunk:
                case {"usage": {"prompt_tokens_details": {"cached_tokens": int(reported)}}}:
                    cached = reported
            match chunk:
                case {"choices": [dict(choice), *_]}:
                    ids, finish = (
                        choice.get("token_ids") or [],
                        choice.get("finish_reason") or finish,
                    )
                    if not isinstance(ids, list) or not all(type(i) is int for i in ids):
                        raise Fault("a reply whose token_ids are no list of numbers")
                    # Text can lag behind its ids, but never run ahead of them.
                    if choice.get("text") and choice.get("token_ids") is None:
                        raise self._no_ids()
                    yield ReplyPart(ids)
        if finish not in ("stop", "length"):
            ending = f"the finish_reason {self.transport.quote(finish)}" if finish else "no end"
            raise Fault(f"a dropped stream, which had {ending}")
        yield ReplyPart([], finish, cached)

    def _no_ids(self) -> MaskingError:
        return MaskingError(
            f"{self!r} sends no token ids, so its tokenizer and replies can't be checked. "
            "Use a version of vLLM or SGLang that takes return_token_ids."
        )
