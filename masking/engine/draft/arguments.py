"""Drafts of how a call's arguments go on, from their schema and the request.

The likelihoods are rough, and were tuned on other requests than the benchmark reports. A wrong
draft costs time and nothing else.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from masking.constraint import ArgumentPosition
from masking.engine.draft.hints import Hints, escaped, stems
from masking.schema.shapes import Array, Choices, Number, Object, Scalar, Shape, String

Continuation: TypeAlias = tuple[str, float]
"""Text, and how likely it is if all before it was right."""

_OPENERS: dict[type, str] = {String: '"', Array: "[", Object: '{"'}


class _Field(NamedTuple):
    """A place in the arguments, as the first branch of its schema has it.

    Attributes:
        last: what the turn's last call to the same tool had there.
    """

    shape: Shape | None
    last: Any

    def child(self, step: str | int) -> _Field:
        """The field under a key or an index."""
        nodes = []
        if isinstance(self.shape, Array) and isinstance(step, int):
            nodes = [self.shape.item(step)]
        elif isinstance(self.shape, Object) and isinstance(step, str):
            nodes = self.shape.values(step)
        shapes = [shape for node in nodes if not node.free for shape in node.shapes]
        filled = (s for s in shapes if not isinstance(s, Choices) or s.values != (None,))
        return _Field(next(filled, None), _at(self.last, step))

    @property
    def members(self) -> list[Scalar]:
        """The values of an enum or a boolean."""
        values = self.shape.values if isinstance(self.shape, Choices) else ()
        return [value for value in values if value is not None]

    @property
    def keys(self) -> list[str]:
        return list(self.shape.writable) if isinstance(self.shape, Object) else []

    @property
    def opening(self) -> str:
        """A value's first characters, which tokenizers merge with what stands before them."""
        shapes = [self.shape, self.child(0).shape]
        return "".join(
            '"'
            if isinstance(s, Choices) and isinstance(s.values[0], str)
            else _OPENERS.get(type(s), "")
            for s in shapes
        )


class ArgumentDrafter:
    """Drafts JSON from one position in a call's arguments.

    Args:
        last: the arguments of the turn's last call, if that was to the same tool.
        call: the call's text so far.
        earlier: the turn's text before the call.
    """

    def __init__(
        self, position: ArgumentPosition, last: Any, hints: Hints, call: str, earlier: str
    ) -> None:
        tool, root, cursor = position[:3]
        self._cursor, self._hints, self._call, self._earlier = cursor, hints, call, earlier
        self._default = _at(tool and tool.parameters, "properties", *cursor.path, "default")
        # Each open object or array, and then the value in the innermost.
        self._fields = [_Field(root.shapes[0], last)]
        for step in cursor.path:
            self._fields.append(self._fields[-1].child(step))

    def ahead(self) -> Iterator[Continuation]:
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

    def _value(self, started: str) -> Iterator[Continuation]:
        field = self._fields[-1]
        for value, likelihood in self._candidates(field, started):
            if value.startswith(started):
                quote = '"' if value[0] == '"' and not started else ""
                yield quote, 1
                yield value[len(started + quote) :], likelihood
                yield from self._after(value.strip('"'))
                return
        if not started:
            # Tokenizers split a number from the space before it only if they see a digit.
            yield (field.opening, 0.95) if field.opening else ("0", 0)

    def _candidates(self, field: _Field, started: str) -> Iterator[Continuation]:
        """Whole values as JSON, the likeliest first."""
        if isinstance(field.shape, Array | Object):
            return
        begun = bool(started.strip('"'))
        members = field.members
        requested, likelihood = self._requested(field)
        fresh = [value for value in requested if not _holds(self._call, value)]
        # A second call mostly changes one value, to the one that the request names next.
        new = [value for value in fresh if not _holds(self._earlier, value)]
        last = [] if field.last is None else [_json(field.last)]
        if begun:  # A value that begins as expected nearly always goes on so.
            yield from ((value, 0.95) for value in [*last, *fresh, *requested])
        elif last and last[0] not in requested:
            yield last[0], 0.7
        yield from ((value, likelihood) for value in [*new, *last, *fresh])
        if self._default is not None:
            yield _json(self._default), 0.9 if begun else 0.5
        yield from ((_json(member), 0.9 if begun else 1 / len(members)) for member in members)
        if begun and started[0] != '"':
            yield started, 0.6
        elif begun and (rest := self._hints.rest_of_phrase(started[1:])) is not None:
            yield f'{started}{escaped(rest)}"', 0.8 if rest else 0.6

    def _requested(self, field: _Field) -> tuple[list[str], float]:
        """The values for this field that the request holds, and how likely the first is."""
        if field.members:
            named = [m for m in field.members if isinstance(m, str) and self._hints.mentions(m)]
            return list(map(_json, named)), 0.8
        if isinstance(field.shape, Number):
            return self._hints.numbers, 0.65
        return list(map(_json, self._hints.phrases)), 0.55

    def _after(self, value: str) -> Iterator[Continuation]:
        """What follows a finished value."""
        levels = self._cursor.levels
        for level, field in reversed(list(zip(levels, self._fields, strict=False))):
            if not isinstance(level.at, int):
                for key, likelihood in self._keys(field, level.keys):
                    yield f", {_json(key)}: {field.child(key).opening}", likelihood
                    return
                yield "}", 0.8
            elif level is levels[-1] and self._hints.lists_more_after(value):
                yield f", {field.child(0).opening}", 0.7
                return
            else:
                yield "]", 0.6
        yield self._hints.closer, 1

    def _member(self, written: frozenset[str], started: str) -> Iterator[Continuation]:
        """The next key, of which `started` is there, and the start of its value."""
        field = self._fields[-1]
        others = [(key, 0.6) for key in field.keys if key not in written]
        for key, likelihood in [*self._keys(field, written), *others]:
            if (text := f"{_json(key)}: {field.child(key).opening}").startswith(started):
                yield text[len(started) :], 1 if started[1:] else likelihood
                return

    def _keys(self, field: _Field, written: frozenset[str]) -> Iterator[Continuation]:
        """The keys that are likely still to come, in order."""
        if isinstance(field.last, dict):
            yield from ((key, 0.95) for key in field.last if key not in written)
            return
        for key in field.keys:
            if (
                key not in written
                and isinstance(field.shape, Object)
                and key in field.shape.required
            ):
                yield key, 0.9
            elif key not in written and self._asked_for(key, field.child(key)):
                yield key, 0.6

    def _asked_for(self, key: str, field: _Field) -> bool:
        if isinstance(field.shape, Number) or any(isinstance(m, str) for m in field.members):
            requested, _ = self._requested(field)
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
