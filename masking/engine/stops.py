"""The `stop` option: strings that end a turn when they appear in its text."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from masking.turn import CallEnd, Event, ReasoningDelta, RejectedCall, TextDelta, ToolCall, Turn


class StopFilter:
    """Passes a turn's events on, up to the first stop string in its text.

    Text that may be the start of one is held back. Thoughts and calls are never searched.

    Attributes:
        stopped: whether one was found. The caller then closes its parser, for the `Turn`.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""
        self._passed: list[Event] = []

    def filter(self, events: Iterable[Event]) -> list[Event]:
        if not self._stops:
            return list(events)
        start = len(self._passed)
        for event in events:
            if self.stopped:
                self._passed += [self._cut(event)] if isinstance(event, Turn) else []
            elif isinstance(event, TextDelta):
                self._search(self._held + event.text)
            else:
                self._release(self._held, "")
                self._passed.append(event)
        return self._passed[start:]

    def _search(self, text: str) -> None:
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.stopped = bool(found)
        earliest = max(0, len(text) - max(map(len, self._stops)))
        begun = (
            at
            for at in range(earliest, len(text) + 1)
            if any(stop.startswith(text[at:]) for stop in self._stops)
        )
        end = min(found) if found else next(begun)
        self._release(text[:end], text[end:])

    def _release(self, text: str, held: str) -> None:
        self._passed += [TextDelta(text)] if text else []
        self._held = held

    def _cut(self, turn: Turn) -> Turn:
        """The turn that the events before the stop string add up to."""
        ended = [event.call for event in self._passed if isinstance(event, CallEnd)]
        calls = [call for call in ended if isinstance(call, ToolCall)]
        return replace(
            turn,
            text="".join(e.text for e in self._passed if isinstance(e, TextDelta)),
            reasoning="".join(e.text for e in self._passed if isinstance(e, ReasoningDelta)),
            calls=calls,
            rejected=[call for call in ended if isinstance(call, RejectedCall)],
            finish="tool_calls" if calls else "stop",
        )
