"""A client for the completions API of vLLM and SGLang, in token ids."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from masking.backends.remote.identity import Sample, identify
from masking.backends.remote.sampling import check_extra_body, check_salt
from masking.backends.remote.session import ServerSession
from masking.backends.remote.transport import Fault, Transport
from masking.errors import MaskingError

if TYPE_CHECKING:
    from masking.constraint.tags import Tags
    from masking.prompt.chat import Chat

# vLLM's router and SGLang's gateway each keep a conversation on one worker by their own header.
_AFFINITY_HEADERS = ("x-session-id", "x-smg-routing-key")


class Piece(NamedTuple):
    """Part or all of a reply."""

    ids: list[int]
    finish: str | None = None
    """In the last piece, "stop" or "length"."""
    cached: int = 0
    """In the last piece, how many of the prompt's tokens the server's cache held."""


class Server:
    """A model behind vLLM or SGLang. It goes wherever `generate` or `Conversation` takes a model.

    Any number of threads and conversations can share one.

    Args:
        base_url: such as "http://localhost:8000", with or without "/v1".
        model: the name that the server knows the model by.
        api_key: by default, the environment's MASKING_API_KEY.
        cache_salt: only requests with the same salt share the server's prefix cache.
        timeout: the longest silence to put up with, in seconds.
        retries: how often to try again after a timeout, a 429, a 5xx or a dropped stream.
        extra_body: more fields for every completion request, such as {"priority": 1}.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        cache_salt: str | None = None,
        timeout: float = 300.0,
        retries: int = 3,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, str) or not model:
            raise MaskingError(
                "model must be a string: the name that the server's /v1/models lists."
            )
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e9:
            raise MaskingError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        if type(retries) is not int or retries < 0:
            raise MaskingError(f"retries must be a whole number, 0 or more, not {retries!r}.")
        key = os.environ.get("MASKING_API_KEY") if api_key is None else api_key
        self._model = model
        self._defaults = check_extra_body(extra_body) | check_salt(cache_salt)
        self._transport = Transport(base_url, key, timeout, retries)
        self._windows: dict[tuple[int, ...], int | None] = {}

    def close(self) -> None:
        """Close the connections. Leaving a `with` block does this too."""
        self._transport.close()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server({self._transport.url!r}, {self._model!r})"

    def __reduce__(self) -> Any:
        raise MaskingError(
            f"{self!r} can't be pickled or copied, as it may hold a key. Make another."
        )

    def _session(self, chat: Chat, tags: Tags, key: str | None) -> ServerSession:
        return ServerSession(self, chat, tags, key)

    def _verify(self, sample: Sample) -> int | None:
        """Make sure, once, that the server has the sample's tokenizer. Returns its window."""
        known = tuple(sample.ids)
        if known not in self._windows:
            found = identify(self._transport, {**self._defaults, "model": self._model}, sample)
            if found is None:
                raise self._no_ids()
            if not found.same_tokenizer:
                raise MaskingError(
                    f"{self!r} has another tokenizer than the mask: it has other ids for a sample "
                    "text. Build the mask with the tokenizer of the model that it serves."
                )
            self._windows[known] = found.window
        return self._windows[known]

    def _complete(
        self, prompt: Sequence[int], fields: Mapping[str, Any], key: str | None = None
    ) -> Piece:
        """A whole reply. `fields` go into the request; without "response_format" it is unmasked."""

        def attempt() -> Piece:
            pieces = list(self._attempt(prompt, fields, key))
            return pieces[-1]._replace(ids=[i for piece in pieces for i in piece.ids])

        return self._transport.retry(attempt)

    def _stream(
        self, prompt: Sequence[int], fields: Mapping[str, Any], key: str | None = None
    ) -> Iterator[Piece]:
        """A reply as it comes. What was handed on is final, so a retry must repeat it."""
        handed: list[int] = []
        for tried in count(1):
            try:
                at = 0
                for piece in self._attempt(prompt, fields, key):
                    old = handed[at : at + len(piece.ids)]
                    at += len(piece.ids)
                    if piece.ids[: len(old)] != old or (piece.finish and at < len(handed)):
                        raise MaskingError(
                            f"The stream from {self!r} was dropped, and its retry differs. "
                            "Start the turn again, or use generate, which can always retry."
                        )
                    handed += piece.ids[len(old) :]
                    yield piece._replace(ids=piece.ids[len(old) :])
                return
            except Fault as fault:
                self._transport.pause(fault, tried)

    def _attempt(
        self, prompt: Sequence[int], fields: Mapping[str, Any], key: str | None
    ) -> Iterator[Piece]:
        body = {**self._defaults, **fields, "model": self._model, "prompt": list(prompt)}
        body |= {
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = dict.fromkeys(_AFFINITY_HEADERS, quote(key)) if key else {}
        finish, cached = None, 0
        for chunk in self._transport.post("/v1/completions", body, headers):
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
                    yield Piece(ids)
        if finish not in ("stop", "length"):
            ending = f"the finish_reason {self._transport.quote(finish)}" if finish else "no end"
            raise Fault(f"a dropped stream, which had {ending}")
        yield Piece([], finish, cached)

    def _no_ids(self) -> MaskingError:
        return MaskingError(
            f"{self!r} sends no token ids, so its tokenizer and replies can't be checked. "
            "Use a version of vLLM or SGLang that takes return_token_ids."
        )
