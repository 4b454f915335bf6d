"""A turn as a client gets it: with the reason if it failed, and with its tokens sorted out."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

from masking.engine.core import Request
from masking.turn import Logprob, RejectedCall, TextDelta, Turn

IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI sends in its place.
GAP = "\n\n"
"""Between the text of a first try and what follows it."""


@dataclass(frozen=True, kw_only=True)
class Reply(Turn):
    """A turn with what every API reports of one.

    Attributes:
        refusal: why a turn that ended by itself has no call or answer, though the model wrote
            one. Such a turn must not be reported as an ordinary stop. `text` ends with the reasons
            even beside a good call, since that is all that some clients show or send back.
        written: the tokens of the completion. `thought` is how many of them were reasoning.
        told: after a second try, the tokens that told the model of its first. None without one.
        text_logprobs: under `logprobs`, the tokens that spell the model's text, in OpenAI's shape.
        other_logprobs: those of its thought, its calls and the format's markers.
    """

    refusal: str | None
    written: int
    thought: int
    told: int | None = None
    text_logprobs: list[dict[str, Any]] = field(repr=False)
    other_logprobs: list[dict[str, Any]] = field(repr=False)


class TokenCounts(NamedTuple):
    """`cached` is a part of `prompt`, and `thought` is a part of `written`."""

    prompt: int
    cached: int
    written: int
    thought: int


def token_counts(request: Request, replies: dict[int, Reply]) -> TokenCounts:
    """To a client, the template's think block is part of the prompt, as on other servers.

    After a second try each token counts once, so that the total is what the window had to hold.
    """
    first = replies.get(0)
    return TokenCounts(
        _read(request) + sum(reply.told or 0 for reply in replies.values()),
        first.usage.cached_tokens if first and first.usage else 0,
        sum(reply.written for reply in replies.values()),
        sum(reply.thought for reply in replies.values()),
    )


def as_reply(request: Request, turn: Turn) -> Reply:
    tokens = _Tokens(request, turn)
    reasons = "" if turn.finish == "length" else "\n".join(map(_reason, turn.rejected))
    text_logprobs, other_logprobs = tokens.logprobs()
    return Reply(
        **vars(replace(turn, text=_joined(turn.text, reasons))),
        refusal=reasons if reasons and not turn.calls else None,
        written=max(len(turn.ids) - tokens.opened, 0),
        thought=tokens.thought(),
        text_logprobs=text_logprobs,
        other_logprobs=other_logprobs,
    )


def after_both(first: tuple[Request, Turn], request: Request, second: Reply) -> Reply:
    """One reply for a turn of rejected calls and its second try, which `request` was for."""
    earlier = as_reply(first[0], replace(first[1], rejected=[]))
    later = [*second.text_logprobs]
    if earlier.text and later:
        start = later[0]
        later[0] = start | {
            "token": GAP + start["token"],
            "bytes": [*GAP.encode(), *start["bytes"]],
        }
    return replace(
        second,
        text=_joined(earlier.text, second.text),
        reasoning=_joined(earlier.reasoning, second.reasoning),
        usage=earlier.usage,
        written=earlier.written + second.written,
        thought=earlier.thought + second.thought,
        told=_read(request) - _read(first[0]) - earlier.written,
        text_logprobs=earlier.text_logprobs + later,
        other_logprobs=earlier.other_logprobs + second.other_logprobs,
    )


def _reason(call: RejectedCall) -> str:
    what = "answer" if call.is_answer else f"call to {call.name!r:.80}" if call.name else "call"
    return f"The model's {what} was rejected ({call.reason}): {call.message}"


def _read(request: Request) -> int:
    return len(request.prompt) + len(request.constraint.think_prefill)


def _joined(*texts: str | None) -> str:
    return GAP.join(filter(None, texts))


class _Tokens:
    """Finds a turn's thought and text among its tokens."""

    def __init__(self, request: Request, turn: Turn) -> None:
        self.opened = len(request.constraint.think_prefill)
        self._request, self._turn = request, turn
        self._decode = request.constraint.compiled.vocabulary.decode
        pieces = [self._decode([token]) for token in turn.ids]
        self._data, self._starts = b"".join(pieces), [0, *accumulate(map(len, pieces))]

    def thought(self) -> int:
        """How many tokens the model wrote up to the end of its reasoning."""
        reasoning = self._turn.reasoning
        end = max(self._text().find(reasoning), 0) + len(reasoning)
        return max(bisect_left(self._starts, self._offset(end)) - self.opened, 0)

    def logprobs(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The text's tokens, and the others. One that runs over an end of the text is cut there."""
        if self._turn.logprobs is None:
            return [], []
        start, end = self._span_of_text()
        inside, outside = [], []
        for at, token in enumerate(self._turn.logprobs):
            if shown := self._data[max(self._starts[at], start) : min(self._starts[at + 1], end)]:
                inside.append(logprob_entry(self._decode, token, shown))
            elif at >= self.opened and token.id not in self._request.ends:
                outside.append(logprob_entry(self._decode, token, self._decode([token.id])))
        return inside, outside

    def first(self) -> tuple[int, int]:
        start, _ = self._span_of_text()
        at = bisect_right(self._starts, start) - 1
        return at, start - self._starts[at]

    def _span_of_text(self) -> tuple[int, int]:
        """The parser says where it starts, since a thought or a marker may hold the same words."""
        parser, text = self._request.parser(), self._turn.text
        first, read = text, len(self._data)
        for token, end in zip(self._turn.ids, self._starts[1:], strict=True):
            if found := [e.text for e in parser.feed([token]) if isinstance(e, TextDelta)]:
                first, read = found[0], end
                break
        start = max(self._text(read).rfind(first), 0)
        return self._offset(start), self._offset(start + len(text))

    def _text(self, length: int | None = None) -> str:
        return self._data[:length].decode(errors="replace")

    def _offset(self, characters: int) -> int:
        """How many bytes these first characters take. A model may write invalid UTF-8."""
        lengths = range(len(self._data) + 1)
        return bisect_right(lengths, characters, key=lambda n: len(self._text(n))) - 1


def start_of_text(request: Request, tokens: Sequence[Logprob]) -> tuple[int, int]:
    """Which of a turn's first tokens starts its text, and after how many of its bytes."""
    return _Tokens(request, Turn("", "", [], [], [one.id for one in tokens], "length")).first()


def logprob_entry(
    decode: Callable[[list[int]], bytes], token: Logprob, shown: bytes
) -> dict[str, Any]:
    """A token in OpenAI's shape. `shown` is the part of it that is in the text."""
    top = [_shaped(other, decode([other.id])) for other in token.top]
    return {**_shaped(token, shown), "top_logprobs": top}


def _shaped(token: Logprob, data: bytes) -> dict[str, Any]:
    return {
        "token": data.decode(errors="backslashreplace"),
        "bytes": list(data),
        "logprob": max(IMPOSSIBLE, token.masked),
        "raw_logprob": max(IMPOSSIBLE, token.raw),
    }
