"""A turn while its tokens arrive: they are parsed, guarded and searched for stop strings."""

from dataclasses import dataclass, replace
from math import inf
from typing import TypeAlias

import torch

from masking.constraint import Stake, State, TokenSet
from masking.engine.apply import apply_masks
from masking.engine.core import Request
from masking.engine.guard import Guard, Unmasked, pressure
from masking.engine.stops import StopFilter
from masking.turn import Event, Logprob, Turn

Scores: TypeAlias = tuple[torch.Tensor, torch.Tensor]
"""The raw and the masked logits of one position."""


@dataclass(slots=True)
class Slot:
    """One position of a turn, and what is known of it without the model."""

    allowed: TokenSet
    token: int | None
    certain: bool
    """Whether `token` is forced or prefilled. If not, it is a draft that the model may refuse."""
    in_name: bool
    unnarrowed: TokenSet | None
    """What the tool's own schema allows, where `narrow` may allow less."""
    watched: bool
    """Whether its logits are read, even if they decide nothing."""
    stake: Stake | None = None
    """What the faithful mask has to protect here."""

    @property
    def needs_logits(self) -> bool:
        return self.watched or not self.certain


class TurnWriter:
    """Takes a turn's tokens one at a time, and gives its events.

    Attributes:
        ids: the turn so far, prefill included.
        state: the constraint's state after them.
        logprobs: under that option, one for each of them.
    """

    def __init__(self, request: Request) -> None:
        self.ids: list[int] = []
        self.constraint, self.state, self.done = request.constraint, request.constraint.start, False
        self._request, self._options, self._ends = request, request.options, request.ends
        self._known, self._limit = request.prefill, request.limit
        self._decode = request.constraint.compiled.vocabulary.decode
        self._parser, self._stop = request.parser(), StopFilter(request.options.stop)
        self._stop_strings = [text.encode(errors="replace") for text in self._options.stop_strings]
        self._guard = Guard(request.constraint, request.options.max_masked_mass)
        self.logprobs: list[Logprob] = []
        self._parsed = 0

    @property
    def read(self) -> list[int]:
        """The ids that the model reads after the prompt."""
        return self.ids

    def __len__(self) -> int:
        """The length of the prompt and the turn together."""
        return len(self._request.prompt) + len(self.read)

    def since(self, position: int) -> list[int]:
        """The ids of the prompt and the turn, from this position on."""
        prompt = self._request.prompt
        return [*prompt[position:], *self.read[max(0, position - len(prompt)) :]]

    def follow(self, ids: list[int]) -> None:
        """Take the whole turn as given, since another loop has chosen it."""
        self._known, self._limit = tuple(ids), len(ids)
        if not ids:
            self._close([])

    def slot_at(self, state: State, position: int) -> Slot:
        constraint = self.constraint
        allowed, own = constraint.allowed(state), constraint.allowed_without_narrow(state)
        if own is not None and own.only is not None and own.only == allowed.only:
            own = None
        token = self._known[position] if position < len(self._known) else allowed.only
        watched = state.in_name or own is not None or self._options.logprobs
        return Slot(allowed, token, token is not None, state.in_name, own, watched)

    def ends_with(self, token: int, length: int) -> bool:
        """Whether the turn is over if this token makes it `length` long."""
        return length >= self._limit or (
            token in self._ends and length > len(self._request.prefill)
        )

    def write(
        self, token: int, slot: Slot, scores: Scores | None, unmasked: Unmasked
    ) -> list[Event]:
        """Add a token. A slot that is watched has `scores`."""
        before, self.state = self.state, self.constraint.step(self.state, token)
        self.ids.append(token)
        measured = None
        if scores and self._options.logprobs:
            self.logprobs.append(self._logprob(token, *scores))
        if scores and slot.in_name:
            measured = pressure(*scores)
        elif scores and slot.unnarrowed is not None:
            measured = pressure(*scores, apply_masks(scores[0][None], [slot.unnarrowed])[0])
        # A veto has to reach the parser before the call's last token does.
        if veto := self._guard.follow(self.ids, before, self.state, measured, unmasked):
            self._parser.veto(*veto)
        events = [] if self._holds_back() else self._release()
        stopped = self._stop.stopped or self._completes_a_stop_string(self.ids)
        if stopped or self.ends_with(token, len(self.ids)):
            # Where another loop ended the turn short of the limit, one of its criteria stopped it.
            stopped |= token in self._ends or len(self.ids) < self._request.limit
            self._close(events, stopped)
        return events

    def turn(self) -> Turn:
        """The turn, once it is `done`."""
        return replace(self._turn, logprobs=self.logprobs if self._options.logprobs else None)

    def _holds_back(self) -> bool:
        """Whether the last ids may yet be replaced, so that the parser has to wait for them."""
        return False

    def _release(self) -> list[Event]:
        unparsed, self._parsed = self.ids[self._parsed :], len(self.ids)
        return self._stop.filter(self._parser.feed(unparsed))

    def _cut(self, length: int) -> None:
        """Go on from the first `length` ids, and no longer follow another loop's."""
        del self.ids[length:], self.logprobs[length:]
        self._known, self._limit = self._request.prefill, self._request.limit
        if length < self._parsed:  # That was only the start of a marker, which gives no events.
            self._parser, self._parsed = self._request.parser(), length
            self._parser.feed(self.ids)

    def _close(self, events: list[Event], stopped: bool = True) -> None:
        """End the turn, and add its last events to `events`."""
        events += self._release()
        closing = self._parser.close(stopped=stopped, masked_mass=self._guard.mass)
        *last, turn = self._stop.filter(closing)
        assert isinstance(turn, Turn)
        self.done, self._turn = True, turn
        events += last

    def _completes_a_stop_string(self, ids: list[int]) -> bool:
        """Whether the last of a turn's `ids` does."""
        if not self._stop_strings or len(ids) <= len(self._request.prefill):
            return False
        longest, new = max(map(len, self._stop_strings)), len(self._decode(ids[-1:]))
        tail = self._decode([*self._request.prompt[-longest:], *ids[-longest:]][-longest:])
        return any(
            tail.find(stop, max(0, len(tail) - new - len(stop) + 1)) >= 0
            for stop in self._stop_strings
        )

    def _logprob(self, token: int, raw: torch.Tensor, masked: torch.Tensor) -> Logprob:
        ids = [token, *masked.topk(min(self._options.top_logprobs, len(masked))).indices.tolist()]
        columns = torch.stack([raw, masked]).log_softmax(-1)[:, ids].tolist()
        chosen, *top = (
            Logprob(one, self._decode([one]).decode(errors="backslashreplace"), *logprobs)
            for one, *logprobs in zip(ids, *columns, strict=True)
        )
        return replace(chosen, top=tuple(one for one in top if one.masked > -inf))
