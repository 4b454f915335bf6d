"""Guesses at how a call's arguments go on, from their schema and the request.

The likelihoods are rough, and were tuned on other requests than the benchmark reports. A wrong
guess costs time and nothing else.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from masking.decoding.hints import Hints, escaped, stems

if TYPE_CHECKING:
    from masking.constraint.cursor import Cursor

Piece: TypeAlias = tuple[str, float]
"""Text, and how likely it is if all before it was right."""

_NUMERIC = ("integer", "number")
_OPENERS = {"string": '"', "array": "[", "object": '{"'}


class Slot(NamedTuple):
    """A place in the arguments. It reads a schema just well enough to be right most of the time.

    Attributes:
        last: what the turn's last call to the same tool had there.
    """

    schema: Any
    root: Any
    last: Any

    def child(self, step: str | int) -> Slot:
        """The slot under a key or an index, in the first branch of its schema."""
        inner = _at(self.schema, "items") if isinstance(step, int) else self.properties.get(step)
        inner = _at(inner, "anyOf", 0) or _at(inner, "oneOf", 0) or inner
        if isinstance(reference := _at(inner, "$ref"), str):
            inner = _at(self.root, *reference.split("/")[1:])
        return Slot(inner, self.root, _at(self.last, step))

    def listed(self, keyword: str) -> list[Any]:
        """The value of a keyword that holds a list."""
        return value if isinstance(value := _at(self.schema, keyword), list) else []

    @property
    def properties(self) -> dict[str, Any]:
        return value if isinstance(value := _at(self.schema, "properties"), dict) else {}

    @property
    def kind(self) -> str:
        return str(_at(self.schema, "type", 0) or _at(self.schema, "type"))

    @property
    def opening(self) -> str:
        """A value's first characters, which tokenizers merge with what stands before them."""
        inner = _OPENERS.get(self.child(0).kind, "") if self.kind == "array" else ""
        return _OPENERS.get(self.kind, "") + inner


class Arguments:
    """One position in a call's arguments.

    Args:
        call: the call's text so far.
        earlier: the turn's text before the call.
    """

    def __init__(self, top: Slot, cursor: Cursor, hints: Hints, call: str, earlier: str) -> None:
        self._cursor, self._hints, self._call, self._earlier = cursor, hints, call, earlier
        self._slots = [top]  # Each open object or array, and then the value in the innermost.
        for step in cursor.path:
            self._slots.append(self._slots[-1].child(step))

    def ahead(self) -> Iterator[Piece]:
        """The text that is likely to come, as far as the end of the arguments or the next value."""
        levels, quoted = self._cursor.levels, self._cursor.quoted
        read = self._cursor.text.decode(errors="ignore")
        if self._cursor.in_free_number:  # The cursor has forgotten the digits.
            read = self._call[-len(read) :]
        if not levels:
            yield " {".removeprefix(read), 1
            yield from self._member(frozenset(), "")
            return
        at, written = levels[-1].at, levels[-1].keys
        if quoted and at is None:
            yield from self._member(written, f'"{read}')
        elif quoted:
            yield from self._value('"' + self._call.rpartition('"')[2])
        elif not read and (written if at is None else isinstance(at, int) and at > 0):
            yield from self._after(self._call.removesuffix('"').rpartition('"')[2])
        else:
            separator = ": " if isinstance(at, str) else ", " if read[:1] == "," else ""
            yield separator[len(read) :], 1
            started = read[len(separator) :]
            yield from self._member(written, "") if at is None else self._value(started)

    def _value(self, started: str) -> Iterator[Piece]:
        slot = self._slots[-1]
        for value, likelihood in self._candidates(slot, started):
            if value.startswith(started):
                quote = '"' if value[0] == '"' and not started else ""
                yield quote, 1
                yield value[len(started + quote) :], likelihood
                yield from self._after(value.strip('"'))
                return
        if not started:
            # Tokenizers split a number from the space before it only if they see a digit.
            yield (slot.opening, 0.95) if slot.opening else ("0", 0)

    def _candidates(self, slot: Slot, started: str) -> Iterator[Piece]:
        """Whole values as JSON, the likeliest first."""
        if slot.kind in ("array", "object"):
            return
        begun = bool(started.strip('"'))
        members = [True, False] if slot.kind == "boolean" else slot.listed("enum")
        requested, likelihood = self._requested(slot, members)
        fresh = [value for value in requested if not _holds(self._call, value)]
        # A second call mostly changes one value, to the one that the request names next.
        new = [value for value in fresh if not _holds(self._earlier, value)]
        last = [] if slot.last is None else [_json(slot.last)]
        if begun:  # A value that begins as expected nearly always goes on so.
            yield from ((value, 0.95) for value in [*last, *fresh, *requested])
        elif last and last[0] not in requested:
            yield last[0], 0.7
        yield from ((value, likelihood) for value in [*new, *last, *fresh])
        if (default := _at(slot.schema, "default")) is not None:
            yield _json(default), 0.9 if begun else 0.5
        yield from ((_json(member), 0.9 if begun else 1 / len(members)) for member in members)
        if begun and started[0] != '"':
            yield started, 0.6
        elif begun and (rest := self._hints.rest_of_phrase(started[1:])) is not None:
            yield f'{started}{escaped(rest)}"', 0.8 if rest else 0.6

    def _requested(self, slot: Slot, members: list[Any]) -> tuple[list[str], float]:
        """The values for this slot that the request holds, and how likely the first is."""
        if members:
            named = [m for m in members if isinstance(m, str) and self._hints.mentions(m)]
            return list(map(_json, named)), 0.8
        if slot.kind in _NUMERIC:
            return self._hints.numbers, 0.65
        return list(map(_json, self._hints.phrases)), 0.55

    def _after(self, value: str) -> Iterator[Piece]:
        """What follows a finished value."""
        levels = self._cursor.levels
        for level, slot in reversed(list(zip(levels, self._slots, strict=False))):
            if not isinstance(level.at, int):
                for key, likelihood in self._keys(slot, level.keys):
                    yield f", {_json(key)}: {slot.child(key).opening}", likelihood
                    return
                yield "}", 0.8
            elif level is levels[-1] and self._hints.lists_more_after(value):
                yield f", {slot.child(0).opening}", 0.7
                return
            else:
                yield "]", 0.6
        yield self._hints.closer, 1

    def _member(self, written: frozenset[str], started: str) -> Iterator[Piece]:
        """The next key, of which `started` is there, and the start of its value."""
        slot = self._slots[-1]
        others = [(key, 0.6) for key in slot.properties if key not in written]
        for key, likelihood in [*self._keys(slot, written), *others]:
            if (text := f"{_json(key)}: {slot.child(key).opening}").startswith(started):
                yield text[len(started) :], 1 if started[1:] else likelihood
                return

    def _keys(self, slot: Slot, written: frozenset[str]) -> Iterator[Piece]:
        """The keys that are likely still to come, in order."""
        if isinstance(slot.last, dict):
            yield from ((key, 0.95) for key in slot.last if key not in written)
            return
        for key in slot.properties:
            if key not in written and key in slot.listed("required"):
                yield key, 0.9
            elif key not in written and self._asked_for(key, slot.child(key)):
                yield key, 0.6

    def _asked_for(self, key: str, slot: Slot) -> bool:
        if slot.kind in _NUMERIC or slot.listed("enum"):
            requested, _ = self._requested(slot, slot.listed("enum"))
            return any(not _holds(self._call, value) for value in requested)
        return not stems(key).isdisjoint(self._hints.stems)


def _at(value: Any, *steps: str | int) -> Any:
    """`value[step][step]...`, or None where there is no such thing."""
    for step in steps:
        if isinstance(value, list) and isinstance(step, int):
            value = value[step] if step < len(value) else None
        else:
            value = value.get(step) if isinstance(value, dict) else None
    return value


def _holds(text: str, value: str) -> bool:
    """Whether `value` stands in JSON `text` as a whole value."""
    return value in text and any(f"{a}{value}{b}" in text for a in " [" for b in ",]}")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
