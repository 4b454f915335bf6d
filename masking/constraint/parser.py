"""Parses a turn into events as its tokens arrive. `ToolMask.parse` feeds it all at once."""

import codecs
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from itertools import count

from masking.constraint.allowed import AllowedTools
from masking.constraint.answer import Answer
from masking.constraint.calls import CallParser
from masking.constraint.scanner import Region, Scan, Scanner
from masking.repair import lenient, values
from masking.repair.calls import Attempt
from masking.repair.lenient import MISSING, Bare, Unreadable
from masking.tokenizer.vocabulary import Vocabulary
from masking.turn import (
    Event,
    Finish,
    Reason,
    ReasoningDelta,
    RejectedCall,
    TextDelta,
    ToolCall,
    Turn,
)

_BESIDE_TAG = re.compile(r"\A(?:\s*\n| (?=\S))")  # Blank lines or one space, but never an indent.
# A unit after a number leaves it as it is, and these don't.
_MORE_NUMBER = re.compile(r"\s*(?:[\d*/+^-]|(?:k|dozen|hundred|thousand|[a-z]+illion)s?\b)", re.I)
_WORD = re.compile(r"\s*\S+\s")


class Parser:
    """Turns ids into events. It takes any tokenisation, and never raises on what it reads.

    Args:
        offset: the length of the unpadded prompt. Call ids derive from it, so that they differ
            within a conversation and are the same on every run.
        spill: bytes of the turn that came before its first id.
        used_ids: the conversation's earlier call ids. A length recurs once a history is cut.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        ends: frozenset[int],
        scanner: Scanner,
        parse_call: Callable[[AllowedTools, str], CallParser],
        tools: AllowedTools,
        answer: Answer | None,
        offset: int,
        spill: bytes,
        used_ids: Container[str],
    ) -> None:
        self._vocabulary, self._ends, self._scanner, self._tools = vocabulary, ends, scanner, tools
        self._parse_call, self._answer, self._offset = parse_call, answer, offset
        self._unread, self._used_ids = spill, used_ids
        self._at = Scan()
        self._ids: list[int] = []
        self._ended = self._stopped = False
        self._text, self._reasoning = _Prose(TextDelta), _Prose(ReasoningDelta)
        self._call: CallParser | None = None
        self._begun: list[CallParser] = []
        self._wishes: set[int | None] = set()
        self._veto: tuple[str | None, str] | None = None
        self._calls: list[ToolCall] = []
        self._rejected: list[RejectedCall] = []

    def feed(self, ids: Iterable[int]) -> list[Event]:
        """Read more ids. Those after the end of the turn are ignored as padding."""
        spoken = []
        for token in ids:
            if self._ended:
                break
            self._ids.append(token)
            self._ended = token in self._ends
            if not self._ended:
                spoken.append(token)
        data, self._unread = self._unread + self._vocabulary.decode(spoken), b""
        events = self._read(data)
        if not (self._call and self._call.is_written):  # Or the next call may have begun unseen.
            self._veto = None
        return events

    def veto(self, wanted: str | None, message: str) -> None:
        """Reject a call as a substitution for the tool that the model `wanted`.

        It applies to the open call, or else to one that the next `feed` opens.
        """
        if self._call and not self._call.is_written:
            self._call.veto = wanted, message
        else:
            self._veto = wanted, message

    def expect_wish(self, number: int | None = None) -> None:
        """Take the call after `number` others, or the answer, as written without the mask.

        It is repaired, or rejected as a substitution. Without a number, that holds for all.
        """
        self._wishes.add(number)

    def has_call(self, number: int) -> bool:
        """Whether the call after `number` others has begun."""
        return number < len(self._begun)

    def rest_of(self, number: int) -> bytes | None:
        """The bytes after that call, once it is closed."""
        return self._begun[number].after if self.has_call(number) else None

    def attempt(self, number: int) -> Attempt:
        """That call as far as it goes, or else the answer. Raises `Unreadable`."""
        if self.has_call(number):
            return self._begun[number].attempt(final=self._ended)
        value, rest = lenient.read(self.text, final=self._ended)
        if isinstance(value, Bare) and not (self._ended or _WORD.match(rest)):
            return Attempt(MISSING, MISSING)
        if isinstance(value, Bare) and _MORE_NUMBER.match(rest):
            raise Unreadable
        return Attempt(MISSING, value)

    def reading(self, attempt: Attempt, request: str = "") -> Attempt:
        """What an attempt means, given the user's `request`. Raises `NoReading`."""
        if self._answer and not self._begun:
            return Attempt(MISSING, values.reading(attempt.value, [self._answer.node], answer=True))
        return self._tools.reading(attempt, request)

    def may_be_answer(self) -> bool:
        """Whether the text so far starts as a value of the answer's type does."""
        return bool(self._answer and self._answer.may_start(self.text.lstrip()[:1]))

    @property
    def text(self) -> str:
        return self._text.so_far()

    def close(self, *, stopped: bool = False, masked_mass: float | None = None) -> list[Event]:
        """End the turn. The last event is the `Turn`. `stopped`: it wasn't cut off by a limit."""
        events = self.feed(())
        while self._call and self._call.is_written:
            self._call.add(b"", final=True)
            more, rest = self._continue_call(self._call, b"")
            events += more + self._read(rest)
        region, held, _ = self._at
        ended = self._stopped = self._ended or stopped
        expected = self._calls or self._tools.choice.mode in ("required", "specified")
        if region is Region.THINK:
            events += self._reasoning.add(held)
        elif region in (Region.CODE, Region.PREAMBLE):
            events += self._text.add(held)
        elif region in (Region.START, Region.ANSWER, Region.TEXT) and held:
            if expected and not ended:  # Cut off inside the opener.
                events += self._open_call()
            else:
                events += self._text.add(held)
        events += self._reasoning.flush() + self._text.flush()
        if self._call:
            events += self._end_call(self._call)
        finish: Finish = "length" if not ended else "tool_calls" if self._calls else "stop"
        text, reasoning = self._text.whole(), self._reasoning.whole()
        turn = Turn(text, reasoning, self._calls, self._rejected, self._ids, finish, masked_mass)
        if self._answer and ended and not (self._calls or self._rejected):
            value, problem = self._answer.read(text)
            if problem:
                reason: Reason = "substitution" if self._is_wish(0) else "invalid_answer"
                self._rejected.append(
                    RejectedCall(self._next_id, None, reason, problem, text, True)
                )
            turn = replace(turn, answer=value)
        return [*events, turn]

    @property
    def _next_id(self) -> str:
        call_id = stem = f"call_{self._offset}_{len(self._calls) + len(self._rejected)}"
        suffixes = count(2)
        while call_id in self._used_ids:
            call_id = f"{stem}_{next(suffixes)}"
        return call_id

    def _read(self, data: bytes) -> list[Event]:
        events = []
        while data:
            more, data = self._continue_call(self._call, data) if self._call else self._scan(data)
            events += more
        return events

    def _is_wish(self, number: int) -> bool:
        return not self._wishes.isdisjoint((number, None))

    def _scan(self, data: bytes) -> tuple[list[Event], bytes]:
        """Read up to the next marker. Returns the events and what is left."""
        region, content, marker, rest, self._at = self._scanner.scan(self._at, data)
        then = self._at.region
        if region is Region.THINK:
            if then is Region.THINK:  # Thinking can't open a call.
                return self._reasoning.add(content + marker), rest
            return self._reasoning.add(content) + self._meet_tag(), rest
        events = self._text.add(content)
        if then is Region.CALL:
            return events + self._open_call(), marker + rest
        return events + self._meet_tag() if marker else events, rest

    def _meet_tag(self) -> list[Event]:
        return self._reasoning.meet_tag() + self._text.meet_tag()

    def _open_call(self) -> list[Event]:
        self._call = self._parse_call(self._tools, self._next_id)
        self._begun.append(self._call)
        self._call.veto, self._veto = self._veto, None
        return self._meet_tag()

    def _continue_call(self, call: CallParser, data: bytes) -> tuple[list[Event], bytes]:
        events = call.add(data) if data else []
        if call.rest is None:
            return events, b""
        return events + self._end_call(call), call.rest

    def _end_call(self, call: CallParser) -> list[Event]:
        self._call, self._at = None, Scan(Region.BETWEEN)
        is_wish = self._is_wish(len(self._begun) - 1)
        call.runs_on = self._stopped and not self._ended
        result, events = call.end(len(self._calls), is_wish=is_wish, final=self._ended)
        if isinstance(result, ToolCall):
            self._calls.append(result)
        else:
            self._rejected.append(result)
        return events


class _Prose:
    """Collects text or reasoning, without the whitespace that the format has beside its tags."""

    def __init__(self, delta: type[TextDelta | ReasoningDelta]) -> None:
        self._delta = delta
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pieces: list[str] = []
        self._blank = ""  # Held back until it is known not to stand before a tag.
        self._after_tag = False

    def add(self, data: bytes, final: bool = False) -> list[Event]:
        text = self._blank + self._decoder.decode(data, final)
        if self._after_tag and text.strip():
            text = ("\n" if self._pieces else "") + _BESIDE_TAG.sub("", text)
            self._after_tag = False
        piece = text.rstrip()
        self._blank = text[len(piece) :]
        return self._emit(piece)

    def meet_tag(self) -> list[Event]:
        events = self.add(b"", final=True)
        self._blank, self._after_tag = "", True
        return events

    def flush(self) -> list[Event]:
        events = self.add(b"", final=True)
        return events if self._after_tag else events + self._emit(self._blank)

    def so_far(self) -> str:
        """With the whitespace that is held back."""
        return self.whole() + self._blank

    def whole(self) -> str:
        return "".join(self._pieces)

    def _emit(self, piece: str) -> list[Event]:
        if not piece:
            return []
        self._pieces.append(piece)
        return [self._delta(piece)]
