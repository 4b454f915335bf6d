"""Reads a turn as its tokens arrive. `parse` is this, fed all at once."""

import codecs
import json
import re
from collections.abc import Iterable

from masking.constraint.scanner import Region, Scan, Scanner, Stretch
from masking.constraint.verdict import NAME, AllowedTools, written_name
from masking.tokenizer.vocabulary import Vocabulary
from masking.turn import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Event,
    Finish,
    ReasoningDelta,
    RejectedCall,
    TextDelta,
    ToolCall,
    Turn,
)

_Decoder = codecs.getincrementaldecoder("utf-8")
_UP_TO_ARGUMENTS = re.compile(NAME.pattern + r'\s*,\s*"arguments"\s*:\s*(?=\S)')


class Parser:
    """Turns ids into events. It takes any tokenisation, and never raises on what it reads.

    Args:
        offset: the length of the unpadded prompt. Call ids derive from it, so that they differ
            within a conversation and are the same on every run.
        spill: bytes of the turn that came before its first id.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        ends: frozenset[int],
        scanner: Scanner,
        tools: AllowedTools,
        offset: int,
        spill: bytes,
    ) -> None:
        self._vocabulary, self._ends, self._scanner, self._tools = vocabulary, ends, scanner, tools
        self._offset = offset
        self._unread = spill
        self._at = Scan()
        self._ids: list[int] = []
        self._ended = False
        self._text, self._reasoning = _Prose(TextDelta), _Prose(ReasoningDelta)
        self._call: _Call | None = None
        self._calls: list[ToolCall] = []
        self._rejected: list[RejectedCall] = []

    def feed(self, ids: Iterable[int]) -> list[Event]:
        """Read on. Whatever follows the end of the turn is padding."""
        spoken = []
        for token in ids:
            if self._ended:
                break
            self._ids.append(token)
            self._ended = token in self._ends
            if not self._ended:
                spoken.append(token)
        data, self._unread = self._unread + self._vocabulary.decode(spoken), b""
        events = []
        while data:
            stretch = self._scanner.scan(self._at, data)
            events += self._take(stretch)
            data, self._at = stretch.rest, stretch.then
        return events

    def veto(self, wanted: str | None, message: str) -> None:
        """Have the open call end as a substitution for the tool that the model `wanted`."""
        if self._call:
            self._call.veto = wanted, message

    def close(self, *, stopped: bool = False, masked_mass: float | None = None) -> list[Event]:
        """The last events. `stopped` says that it wasn't the token limit that ended the turn."""
        events = self.feed(())
        region, held = self._at
        ended = self._ended or stopped
        expected = self._calls or self._tools.choice.mode in ("required", "specified")
        if region in (Region.START, Region.TEXT) and held and expected and not ended:
            held, marker = b"", self._scanner.opener  # Cut off inside the opener.
        else:
            marker = b""
        events += self._take(Stretch(region, held, marker, b"", self._at))
        events += self._reasoning.flush() + self._text.flush()
        if self._call:
            events += self._end_call(closed=False)
        finish: Finish = "length" if not ended else "tool_calls" if self._calls else "stop"
        text, reasoning = self._text.whole(), self._reasoning.whole()
        turn = Turn(text, reasoning, self._calls, self._rejected, self._ids, finish, masked_mass)
        return [*events, turn]

    def _take(self, stretch: Stretch) -> list[Event]:
        region, content, marker, _, _ = stretch
        opener, closer = self._scanner.opener, self._scanner.closer
        if region is Region.THINK:
            if marker == opener:  # Thinking can't open a call.
                content, marker = content + marker, b""
            events = self._reasoning.add(content)
            return events + self._reasoning.meet_tag() if marker else events
        if self._call:
            if marker not in (opener, closer):
                return self._call.add(content + marker)
            events = self._call.add(content) + self._end_call(closed=marker == closer)
        else:
            events = self._text.add(content)
        if marker:
            events += self._text.meet_tag() + self._reasoning.meet_tag()
        if marker == opener:
            self._call = _Call(f"call_{self._offset}_{len(self._calls) + len(self._rejected)}")
        return events

    def _end_call(self, *, closed: bool) -> list[Event]:
        assert self._call
        call, self._call = self._call, None
        text = call.body.decode(errors="replace").strip()
        if not closed:
            message = "The call was cut off before its closing tag."
            verdict: ToolCall | RejectedCall
            verdict = RejectedCall(call.id, written_name(text), "cut_off", message, text)
        elif call.veto:
            verdict = RejectedCall(call.id, call.veto[0], "substitution", call.veto[1], text)
        else:
            verdict = self._tools.judge(bytes(call.body), call.id, len(self._calls))
        if isinstance(verdict, ToolCall):
            self._calls.append(verdict)
        else:
            self._rejected.append(verdict)
        return call.end(verdict, closed)


class _Prose:
    """Text or reasoning, less the whitespace next to tags, which belongs to the format."""

    def __init__(self, delta: type[TextDelta | ReasoningDelta]) -> None:
        self._delta = delta
        self._decoder = _Decoder(errors="replace")
        self._pieces: list[str] = []
        self._blank = ""  # Held back until it is known not to stand before a tag.
        self._after_tag = False

    def add(self, data: bytes, final: bool = False) -> list[Event]:
        text = self._blank + self._decoder.decode(data, final)
        if self._after_tag and text.strip():
            text, self._after_tag = ("\n" if self._pieces else "") + text.lstrip(), False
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

    def whole(self) -> str:
        return "".join(self._pieces)

    def _emit(self, piece: str) -> list[Event]:
        if not piece:
            return []
        self._pieces.append(piece)
        return [self._delta(piece)]


class _Call:
    """An open call: it is announced once its name is known, and then its arguments stream."""

    def __init__(self, call_id: str) -> None:
        self.id = call_id
        self.body = bytearray()
        self.veto: tuple[str | None, str] | None = None
        self._decoder = _Decoder(errors="replace")
        self._unsent = ""
        self._announced = self._streaming = False

    def add(self, data: bytes, final: bool = False) -> list[Event]:
        self.body += data
        self._unsent += self._decoder.decode(data, final)
        events: list[Event] = []
        if not self._announced and NAME.match(self._unsent):
            self._announced = True
            events.append(CallStart(self.id, written_name(self._unsent)))
        if not self._streaming and (head := _UP_TO_ARGUMENTS.match(self._unsent)):
            self._streaming, self._unsent = True, self._unsent[head.end() :]
        # The last brace so far may be the one that closes the call rather than its arguments.
        if self._streaming and (piece := self._unsent.rstrip().removesuffix("}").rstrip()):
            self._unsent = self._unsent[len(piece) :]
            events.append(ArgumentsDelta(self.id, piece))
        return events

    def end(self, verdict: ToolCall | RejectedCall, closed: bool) -> list[Event]:
        events = self.add(b"", final=True)
        if not self._announced:
            events.append(CallStart(self.id, verdict.name))
        if self._streaming and not closed and self._unsent:
            events.append(ArgumentsDelta(self.id, self._unsent))
        if not self._streaming and isinstance(verdict, ToolCall):  # The name came second.
            events.append(
                ArgumentsDelta(self.id, json.dumps(verdict.arguments, ensure_ascii=False))
            )
        return [*events, CallEnd(verdict)]
