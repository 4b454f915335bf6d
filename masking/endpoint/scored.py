"""A stream's text in whole tokens, so that each delta has the logprobs of just its own text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from masking.endpoint.dialect import Piece
from masking.endpoint.reply import Reply, logprob_entry, start_of_text
from masking.engine.core import Request
from masking.turn import Logprob, TextDelta


@dataclass(frozen=True)
class ScoredDelta(TextDelta):
    """Its `logprobs` are the next of those in the turn's `Reply.text_logprobs`."""

    logprobs: list[dict[str, Any]]


class Scorer:
    """Holds a turn's text back until the engine has reported the tokens that spell it."""

    def __init__(self, request: Request) -> None:
        self._request, self._decode = request, request.constraint.compiled.vocabulary.decode
        self._held, self._sent, self._is_aligned = b"", 0, True
        self._next: tuple[int, int] | None = None  # A token, and its bytes before the text.

    def hold(self, pieces: Iterable[Piece]) -> list[Piece]:
        """The pieces that go out now. All text goes out before a piece of another kind."""
        passed: list[Piece] = []
        for piece in pieces:
            if isinstance(piece, TextDelta):
                self._held += piece.text.encode(errors="surrogatepass")
                continue
            if self._held:
                rest = piece.text_logprobs[self._sent :] if isinstance(piece, Reply) else []
                passed.append(ScoredDelta(self._held.decode(errors="surrogatepass"), rest))
                self._held, self._is_aligned = b"", False
            passed.append(piece)
        return passed

    def release(self, tokens: Sequence[Logprob]) -> list[Piece]:
        """The held text, as far as the turn's tokens so far spell it in whole characters."""
        if not (self._held and self._is_aligned):
            return []
        first, skipped = self._next = self._next or start_of_text(self._request, tokens)
        deltas: list[Piece] = []
        spelled, entries = b"", []
        for at in range(first, len(tokens)):
            shown = self._decode([tokens[at].id])[skipped if at == first else 0 :]
            if not self._held.startswith(spelled := spelled + shown):
                break
            entries += [logprob_entry(self._decode, tokens[at], shown)] if shown else []
            rest = self._held[len(spelled) :]
            if entries and not b"\x80" <= rest[:1] < b"\xc0":  # Else a character goes on.
                deltas.append(ScoredDelta(spelled.decode(errors="replace"), entries))
                self._held, self._next, self._sent = rest, (at + 1, 0), self._sent + len(entries)
                spelled, entries = b"", []
        return deltas
