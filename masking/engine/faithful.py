"""The faithful mask: it repairs how a call is written, and never changes what the call does.

Where the mask overrules the model, the turn pauses while the model writes its `Wish`. If that is
only another spelling, the mask goes on, and the finished call has to say the same. If not, the wish
takes the call's place in the turn, and the parser judges it.
"""

from collections.abc import Callable

import torch

from masking.constraint import OVER, Stake, State
from masking.engine.core import Request
from masking.engine.guard import Unmasked, pressure
from masking.engine.overruling import Fluency, Likely
from masking.engine.wish import Verdict, Wish
from masking.engine.writer import Scores, Slot, TurnWriter
from masking.turn import Event

_MOST_REPAIRS = 16  # Each reads its call again.
_DEFIED = "The model wanted another value than the one that is fixed now."


class FaithfulWriter(TurnWriter):
    """Without `Request.faithful` no slot has a stake, and it is a plain `TurnWriter`.

    Attributes:
        wish: the one that needs the model's next token.
        detours: how often the turn has paused for a wish, or gone back to one.
        has_adopted: whether the turn holds tokens that the mask would have banned.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.wish: Wish | None = None
        self.detours, self.has_adopted = 0, False
        self._fluency = Fluency()
        self._repairs: list[Wish] = []  # In the open call, which the parser gets once they hold.
        self._heard = -1  # The position whose wish has had its verdict.
        self._name_mass = 0.0

    @property
    def read(self) -> list[int]:
        return self.wish.ids if self.wish else self.ids

    @property
    def may_go_back(self) -> bool:
        """Whether it pursues a wish that the turn may not adopt."""
        return self.wish is not None and self.wish.verdict is not Verdict.ADOPT

    def slot_at(self, state: State, position: int) -> Slot:
        slot = super().slot_at(state, position)
        if position == len(self._known) - 1 and (slot.token or 0) not in slot.allowed:
            # Another loop has stopped at a wish, and we go on from there.
            self._known, self._limit = self._known[:-1], self._request.limit
            slot = super().slot_at(state, position)
        if self._request.faithful:
            slot.stake = self.constraint.stake(state)
            slot.watched |= slot.stake is not None
        return slot

    def hear(
        self, slot: Slot, scores: Scores, likely: Likely, choose: Callable[[torch.Tensor], int]
    ) -> int | list[Event] | None:
        """Find out what the model would write in the next slot, but for what it finds unlikely.

        Returns:
            That token, if it is allowed. None if the mask's own choice stands. Events if the model
            was overruled, so that the turn has paused or moved and the slot is void.
        """
        assert slot.stake
        position, (raw, masked) = len(self.ids), scores
        if position == self._heard:
            return None
        least = self._fluency.threshold(slot.stake)
        wanted = [token for token, p in likely.items() if p >= least and token not in slot.allowed]
        self._fluency = self._fluency.after(next(iter(likely), None), slot.allowed)
        is_lost = least > 1 or not (likely or slot.certain)
        if self._repairs and is_lost and slot.stake is not Stake.ANSWER:
            return self._take_up()  # The repair has made the model lose its thread.
        if not wanted or slot.stake is Stake.SYNTAX or position < len(self._request.prefill):
            return None
        widened = masked.clone()
        widened[wanted] = raw[wanted]
        if (token := choose(widened)) not in wanted:
            return token
        limit, said = self._request.limit, self._request.said()
        self.wish = Wish(self.constraint, self.state, self.ids, limit, self._ends, said)
        self._name_mass = pressure(raw, masked).mass if slot.in_name else 0.0
        self._extend(self.wish, token, raw)
        if self.wish.verdict is Verdict.STEER:
            self.wish = None
            return None
        self.detours += 1
        return self._settle()

    def pursue(self, logits: torch.Tensor) -> list[Event]:
        """Add the likeliest token to the wish."""
        assert self.wish
        self._extend(self.wish, int(logits.argmax()), logits)
        return self._settle()

    def write(
        self, token: int, slot: Slot, scores: Scores | None, unmasked: Unmasked
    ) -> list[Event]:
        if self._repairs:
            after, ids = self.constraint.step(self.state, token), [*self.ids, token]
            is_over = after is OVER or after.calls > self.state.calls
            if is_over or self.ends_with(token, len(ids)) or self._completes_a_stop_string(ids):
                if not all(wish.is_met_by(ids) for wish in self._repairs):
                    return self._take_up()
                self._repairs = []
        return super().write(token, slot, scores, unmasked)

    def _holds_back(self) -> bool:
        return bool(self._repairs)

    def _extend(self, wish: Wish, token: int, logits: torch.Tensor) -> None:
        wish.add(token)
        if self._options.logprobs:
            wish.logprobs.append(self._logprob(wish.ids[-1], logits, logits))

    def _settle(self) -> list[Event]:
        """Act on the wish's verdict, if it needs no more tokens."""
        wish = self.wish
        assert wish
        is_one_too_many = wish.verdict is Verdict.REPAIR and len(self._repairs) == _MOST_REPAIRS
        is_one_too_many &= self.constraint.stake(self.state) is not Stake.ANSWER
        if is_one_too_many or (wish.verdict is Verdict.ADOPT and self._repairs):
            return self._take_up()
        if wish.goes_on:
            return []
        self.wish, self._heard = None, wish.start
        if wish.verdict is Verdict.ADOPT:
            return self._adopt(wish)
        if wish.verdict is Verdict.REPLY:
            self._stop_calling()
        elif wish.verdict is Verdict.REPAIR:
            self._repairs.append(wish)
        return []

    def _take_up(self) -> list[Event]:
        """Go back to the call's first wish, before which the mask had changed nothing."""
        self.wish, self._repairs = self._repairs[0], []
        self.wish.verdict, self.detours = Verdict.ADOPT, self.detours + 1
        return self._settle()

    def _adopt(self, wish: Wish) -> list[Event]:
        self._cut(wish.start)
        for token in wish.ids[wish.start :]:
            self.ids.append(token)
            if is_ended := token in self._ends or self._completes_a_stop_string(self.ids):
                break
        self.logprobs += wish.logprobs[: len(self.ids) - wish.start]
        self._guard.leave(self._name_mass)
        if self._options.max_masked_mass not in (None, 1) and (tool := wish.defied_tool()):
            self._parser.veto(tool, _DEFIED)
        self._parser.expect_wish(wish.number)
        self._fluency = Fluency()  # Its misses were in the tokens that the wish replaces.
        self.has_adopted, events = True, self._release()
        is_full = len(self.ids) >= self._limit
        if wish.rest is None or is_ended or is_full:
            self._close(events, stopped=is_ended or not is_full)
        else:
            self.state = self.constraint.after_call(wish.number + 1, wish.rest)
        return events

    def _stop_calling(self) -> None:
        before = self.constraint
        self.constraint, self.state, length = before.without_calls(self.state, self.ids)
        self._cut(length)
        self._guard.leave(0.0)
        if self.constraint is not before:  # The answer's schema may ban the wish too.
            self._heard = -1
