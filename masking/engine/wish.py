"""A wish: what a model writes without the mask, from a token that the mask has banned."""

from collections.abc import Sequence
from enum import Enum, auto

from masking.constraint import Constraint, Stake, State
from masking.repair.calls import Attempt, nearest
from masking.repair.lenient import Bare, OpenString, Unreadable, finished, last
from masking.repair.values import Echo, NoReading, Undecided, covers, without_nothing
from masking.turn import Event, Logprob, ReasoningDelta, TextDelta

LONGEST = 128
"""The most tokens that a wish gets to reach a verdict, and then to finish an invalid call."""
_LONGEST_CHARACTER = 12  # In tokens. Inside a character or its escape, a string can't be read.


class Verdict(Enum):
    STEER = auto()
    """Nothing is at stake, so the mask goes on."""
    REPAIR = auto()
    """It spells something valid. The mask goes on, and has to come to the same."""
    REPLY = auto()
    """The model wants no call here."""
    ADOPT = auto()
    """It becomes the turn's call, which is handed out only if it has one valid reading."""


class Wish:
    """Takes the model's tokens one by one, until it can tell what they mean.

    Args:
        ids: the turn before the banned token, which leads to `state`.
        limit: the most ids that the turn may have.
        ends: the tokens that end it.
        request: the user's latest message. A required value that is stated there isn't invented.

    Attributes:
        ids: the turn with the wish.
        start: how many of them stand before the wish.
        number: how many calls stand before the one that it is about.
        logprobs: of its tokens, for a caller who wants them.
    """

    def __init__(
        self,
        constraint: Constraint,
        state: State,
        ids: Sequence[int],
        limit: int,
        ends: frozenset[int],
        request: str = "",
    ) -> None:
        self.ids, self.start = list(ids), len(ids)
        self.verdict: Verdict | None = None
        self.logprobs: list[Logprob] = []
        self._constraint, self._limit, self._ends = constraint, limit, ends
        self.number, self._stake = state.calls, constraint.stake(state)
        self._parser = constraint.parser(0)
        self._parser.feed(ids)
        position = constraint.position(state) if self._stake is Stake.ANSWER else None
        self._request, self._is_order = request, bool(position and position.is_forced_choice)
        self._events: list[Event] = []
        self._deadline, self._is_markup = self.start + LONGEST, False
        self._starts_answer = not self._parser.text.strip()
        self._last = self._reading = self._attempt()
        self._finished = 0

    @property
    def goes_on(self) -> bool:
        """Whether it needs another token."""
        if self.verdict is not Verdict.ADOPT:
            return self.verdict is None
        if self._stake is Stake.ANSWER:
            attempt = self._attempt()
            return not (self._is_stopped or attempt is None or attempt.is_over)
        return not self._is_stopped and self.rest is None

    @property
    def rest(self) -> bytes | None:
        """The bytes after its call, once that is closed."""
        return self._parser.rest_of(self.number)

    def add(self, token: int) -> None:
        """Take the next token. Markup that no call has could forge a turn, and ends this one."""
        compiled = self._constraint.compiled
        self._is_markup = token not in self._ends and not compiled.may_be_in_call(token)
        self.ids.append(compiled.end if self._is_markup else token)
        self._events += self._parser.feed(self.ids[-1:])
        if self.verdict is None:
            self.verdict = self._judge()
            if self.verdict:
                self._deadline = len(self.ids) + LONGEST
        elif self._deadline - len(self.ids) <= _LONGEST_CHARACTER and self._has_grown_validly():
            self._deadline += LONGEST

    def defied_tool(self) -> str | None:
        """The tool that it calls, if a `const` of `narrow` would replace one of its values."""
        catalog, narrow = self._constraint.compiled.catalog, self._constraint.choice.narrow
        if not (attempt := self._attempt()):
            return None
        name, ordered = nearest(attempt, catalog, narrow)
        return None if ordered == nearest(attempt, catalog, {})[1] else str(name)

    def is_met_by(self, ids: Sequence[int]) -> bool:
        """Whether a turn that the mask has written says what this repair does."""
        parser = self._constraint.parser(0)
        parser.feed(ids)
        try:
            written = parser.reading(parser.attempt(self.number))
        except (Unreadable, NoReading):
            return False
        assert self._reading
        return self._reading.name == written.name and covers(self._reading.value, written.value)

    @property
    def _is_stopped(self) -> bool:
        return self.ids[-1] in self._ends or len(self.ids) >= min(self._limit, self._deadline)

    def _judge(self) -> Verdict | None:
        in_call = self._parser.has_call(self.number)
        text = "".join(e.text for e in self._events if isinstance(e, TextDelta)).lstrip()
        if self._stake is Stake.ANSWER:
            is_prose = self._starts_answer and not self._parser.may_be_answer()
            is_empty = self._starts_answer and self._is_stopped and not text
            thinks = any(isinstance(event, ReasoningDelta) for event in self._events)
            return Verdict.STEER if in_call or is_prose or is_empty or thinks else self._compare()
        if in_call:
            return Verdict.STEER if self._stake is Stake.CALL else self._compare()
        if self._is_markup or any(isinstance(event, ReasoningDelta) for event in self._events):
            return Verdict.STEER
        if not text and self.ids[-1] not in self._ends:
            return Verdict.STEER if self._is_stopped else None
        lacks_opener = self.number and text.startswith("{")
        return Verdict.STEER if lacks_opener or self._stake is Stake.ARGUMENTS else Verdict.REPLY

    def _compare(self) -> Verdict | None:
        """A wish is read until it has finished a value after its first token, or is in a string."""
        if (attempt := self._attempt()) is None:
            return Verdict.STEER if self._is_order else Verdict.ADOPT
        count = finished([attempt.name, attempt.value])
        if len(self.ids) == self.start + 1:
            self._finished = count
        is_ordered = self._stake is Stake.ARGUMENTS and self._constraint.choice.mode != "auto"
        if is_ordered and attempt.name not in self._constraint.names:
            return Verdict.STEER
        try:
            self._reading = self._parser.reading(attempt, self._request)
        except Echo:
            return Verdict.STEER
        except Undecided:
            return Verdict.ADOPT if self._is_stopped or attempt.is_broken else None
        except NoReading:
            return Verdict.ADOPT
        latest = last(attempt.value)
        in_string = isinstance(latest, OpenString) and attempt[:2] != (self._last or ())[:2]
        # What ends a number also says whether more follows, which the mask mustn't change.
        has_finished = count > self._finished and not isinstance(latest, Bare)
        is_settled = (has_finished or in_string) and not (attempt.is_waiting or attempt.is_quoted)
        if attempt.is_over or is_settled:
            return Verdict.REPAIR
        return Verdict.ADOPT if self._is_stopped else None

    def _has_grown_validly(self) -> bool:
        """A call that may yet be handed out can take as long as under the mask."""
        before, attempt = self._last, self._attempt()
        self._last = attempt
        if attempt is None or attempt == before:
            return False
        try:
            self._parser.reading(attempt._replace(value=without_nothing(attempt.value)))
        except NoReading:
            return False
        return True

    def _attempt(self) -> Attempt | None:
        try:
            return self._parser.attempt(self.number)
        except Unreadable:
            return None
