"""Rewrites a call's arguments as JSON while they arrive, from whatever a format writes.

    <parameter=city>\\nOslo\\n</parameter>     city='Oslo'     city:<|"|>Oslo<|"|>

all give `{"city": "Oslo"}`. The mask tracks its position in that JSON, and the parser streams and
loads it, so the two can't disagree on where a value ends or what type it has.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache, partial
from typing import ClassVar, NamedTuple, TypeAlias

from masking.constraint.engine import Surround
from masking.constraint.literals import (
    compiled,
    finder,
    first_match,
    loosely,
    search,
    up_to_word,
)
from masking.constraint.raw import Kinds, fits, is_untyped, nodes_at
from masking.constraint.verdict import load
from masking.formats.call_format import CallFormat, Notation, Parameters, ValueLiterals
from masking.formats.writer import delimiter
from masking.schema.shapes import Node

_UNFIT = re.compile(rb'["\\\x00-\x1f]')
_ESCAPE = (
    rb"\\(?:x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|(?![xU][0-9a-fA-F]{0,7}\Z).)"
)
_SCALAR = re.compile(rb"[\w.+-]*")
_JSON_WORDS = {b"True": b"true", b"False": b"false", b"None": b"null"}


class Part(Enum):
    HEAD = auto()  # Between the name and the arguments.
    KEY = auto()
    BEFORE_VALUE = auto()
    UNTYPED = auto()  # A value that may or may not be a string.
    RAW = auto()  # A string without escapes, up to the literal `after`.
    VALUE = auto()  # Any value in the format's notation, outside its strings.
    STRING = auto()
    MEMBER = auto()  # Before a key without quotes, in an object that may also end.
    BARE_KEY = auto()
    GAP = auto()  # After a parameter.
    TAIL = auto()  # After a JSON object of arguments.
    DONE = auto()
    BROKEN = auto()


class Spot(NamedTuple):
    """A position in the arguments."""

    part: Part = Part.HEAD
    held: bytes = b""
    """What can't be rewritten yet. Once `DONE` or `BROKEN`, all that is left over."""
    key: bytes = b""
    after: bytes = b""
    """The literal that ends the open parameter."""
    quote: bytes = b""
    brackets: bytes = b""

    @property
    def closer(self) -> bytes:
        """What ends the open string, if there is one."""
        return self.after if self.part is Part.RAW else self.quote


_Step: TypeAlias = tuple[Spot, bytes, int] | None
"""The next spot, the JSON written and the number of bytes read, or None to wait for more."""


class Transcriber:
    """Reads `surround.before`, arguments under `root`, and `surround.after`.

    Args:
        eager: take an untyped value that may be a string for one, without waiting for its end.
            That is all that the mask needs to know.

    Attributes:
        marks: the last bytes of whatever ends a key or a string.
    """

    def __init__(self, form: CallFormat, surround: Surround, root: Node, *, eager: bool) -> None:
        self._eager, self._untyped = eager, is_untyped(form)
        self._nodes = partial(nodes_at, root)
        self._kinds = lru_cache(256)(lambda key: Kinds.of(nodes_at(root, key)))
        self._notation, self._parameters = form.notation, form.parameters
        self._closing = surround.after
        self._quotes: dict[bytes, bool] = {}  # Whether a string in them has escapes.
        self._words = dict(_JSON_WORDS)
        self._learn(form.notation)
        self._terminators: list[bytes] = []
        self._key_ends: list[bytes] = []
        if form.parameters:
            self._learn_parameters(form, form.parameters, surround)
        else:
            self._head = compiled(loosely(surround.before.rstrip()) + rb"\s*(?=\{)")
            self._tail = compiled(loosely(surround.after))
        self._colon, self._comma = form.notation.colon.encode(), form.notation.comma.encode()
        ends = [*self._quotes, *self._key_ends, self._colon.rstrip() * form.notation.bare_keys]
        self.marks = {end[-1:] for end in ends if end}
        self._value_markers = lru_cache(None)(self._find_value_markers)

    def read(self, at: Spot, data: bytes) -> tuple[Spot, bytes]:
        """The spot after `data`, and the JSON that it adds."""
        data, written = at.held + data, b""
        while data and (reader := self._READERS.get(at.part)) and (step := reader(self, at, data)):
            at, more, length = step
            written, data = written + more, data[length:]
        return Spot(at.part, data, *at[2:]), written

    def _learn(self, notation: Notation) -> None:
        spelled = (notation.true, notation.false, notation.null)
        self._words |= zip(map(str.encode, spelled), _JSON_WORDS.values(), strict=True)
        if notation.quote:
            self._quotes[notation.quote.encode()] = notation.escapes != "none"
        if notation.escapes != "none":
            self._quotes = {b'"': True, b"'": True} | self._quotes

    def _learn_parameters(self, form: CallFormat, given: Parameters, surround: Surround) -> None:
        self._learn(given.scalars)
        self._head = compiled(loosely(surround.empty), up_to_word(surround.before))
        self._tail = compiled(loosely(surround.after), up_to_word(given.between + given.before_key))
        for literal in (given.between, surround.after):
            self._terminators += [text.encode()[:1] for text in (literal, literal.lstrip()) if text]
        others = [given.other, *(literals for _, literals in given.typed)]
        raw = Part.VALUE if given.scalars.quote else Part.UNTYPED if self._untyped else Part.RAW
        parts = dict.fromkeys(others, Part.VALUE) | {given.string: raw}
        loose = [(loosely(literals.before), literals, part) for literals, part in parts.items()]
        if given.wrapped_string:
            parts[given.wrapped_string] = Part.RAW
        longest_first = sorted(parts, key=lambda literals: -len(literals.before))
        exact = [(re.escape(each.before).encode(), each, parts[each]) for each in longest_first]
        self._befores: list[tuple[bytes, ValueLiterals, Part]] = exact + loose
        self._before_patterns = compiled(*(source for source, _, _ in self._befores))
        self._key_ends = sorted({delimiter(form, each.before).encode() for each in parts})

    def _read_head(self, at: Spot, data: bytes) -> _Step:
        if (found := first_match(self._head, data)) is None:
            return None
        if found.which < 0:
            return Spot(Part.BROKEN), b"", 0
        if self._parameters is None:
            return Spot(Part.VALUE), b"", found.length
        if found.which == 0:
            return Spot(Part.DONE), b"{}", found.length
        return Spot(Part.KEY), b'{"', found.length

    def _read_tail(self, at: Spot, data: bytes) -> _Step:
        if (found := first_match(self._tail, data)) is None:
            return None
        if found.which < 0:
            return Spot(Part.BROKEN), b"", 0
        if found.which == 0:
            return Spot(Part.DONE), b"}" * (at.part is Part.GAP), found.length
        return Spot(Part.KEY), b', "', found.length

    def _read_key(self, at: Spot, data: bytes) -> _Step:
        text, end, _ = search(finder(*self._key_ends), data)
        key = at.key + text if self._untyped else b""
        if end:
            return Spot(Part.BEFORE_VALUE, key=key), _escaped(text) + b'": ', len(text)
        return (Spot(Part.KEY, key=key), _escaped(text), len(text)) if text else None

    def _read_before_value(self, at: Spot, data: bytes) -> _Step:
        if (found := first_match(self._before_patterns, data)) is None:
            return None
        if found.which < 0:
            return Spot(Part.BROKEN), b"", 0
        _, literals, part = self._befores[found.which]
        after = literals.after.encode()
        if part is Part.UNTYPED:
            kinds = self._kinds(at.key.decode(errors="replace"))
            if kinds.others and not (self._eager and kinds.any_string):
                return Spot(part, key=at.key, after=after), b"", found.length
            part = Part.RAW
        return Spot(part, after=after), b'"' * (part is Part.RAW), found.length

    def _read_untyped(self, at: Spot, data: bytes) -> _Step:
        """Text is a value of another type if it spells one that the schema has. Else a string."""
        assert self._parameters
        key = at.key.decode(errors="replace")
        kinds, (text, end, _) = self._kinds(key), search(finder(at.after), data)
        if data[0] in kinds.brackets and not kinds.any_string:
            is_string = False
        elif self._eager:
            is_string = kinds.strings
        elif end:
            is_string = not self._spells_other(key, text)
        elif data[0] in kinds.brackets or not kinds.strings or _SCALAR.fullmatch(text):
            return None
        else:
            is_string = True
        if is_string:
            return Spot(Part.RAW, after=at.after), b'"', 0
        return Spot(Part.VALUE, after=at.after), b"", 0

    def _spells_other(self, key: str, text: bytes) -> bool:
        at, written = self.read(Spot(Part.VALUE, after=b"\0"), text + b"\0")
        try:
            value, repeated = load(written)
            if at != Spot(Part.GAP) or isinstance(value, str):
                return False
            exact = text == text.strip() and not repeated
            return not self._kinds(key).strings or (exact and fits(self._nodes(key), value))
        except (ValueError, RecursionError, TimeoutError):
            return False

    def _read_raw(self, at: Spot, data: bytes) -> _Step:
        text, end, _ = search(finder(at.after), data)
        if end:
            return Spot(Part.GAP), _escaped(text) + b'"', len(text + end)
        return (at, _escaped(text), len(text)) if text else None

    def _find_value_markers(self, after: bytes, inside: bytes) -> re.Pattern[bytes]:
        markers = [*self._quotes, b"{", b"[", *self._words]
        if inside:
            bare = self._notation.bare_keys and inside == b"{"
            colon = b"" if bare else self._colon.strip()
            return finder(*markers, b"}", b"]", self._comma * bare, colon * (colon != b":"))
        ends = [after] if after else self._terminators
        stray = [mark for mark in (b",", b"}", b"]") if not after.startswith(mark)]
        return finder(*ends, *markers, *stray)

    def _read_value(self, at: Spot, data: bytes) -> _Step:
        _, _, _, after, _, brackets = at
        text, marker, _ = search(self._value_markers(after, brackets[-1:]), data)
        if text:
            return at, text, len(text)
        if not marker:
            return None
        if not brackets and (marker == after or (not after and marker in self._terminators)):
            return Spot(Part.GAP), b"", len(after)
        part, quote, written = Part.VALUE, b"", marker
        if marker in self._quotes:
            part, quote, written = Part.STRING, marker, b'"'
        elif marker in self._words:
            written = self._words[marker]
        elif marker in (b"{", b"["):
            brackets += marker
            part = Part.MEMBER if marker == b"{" and self._notation.bare_keys else part
        elif not brackets:
            return Spot(Part.BROKEN), b"", 0
        elif marker in (b"}", b"]"):
            brackets = brackets[:-1]
            if not brackets and self._parameters is None:
                part = Part.TAIL if self._closing else Part.DONE
        elif marker == self._comma:
            part, written = Part.BARE_KEY, b', "'
        else:
            written = b":"
        return Spot(part, b"", b"", after, quote, brackets), written, len(marker)

    def _read_string(self, at: Spot, data: bytes) -> _Step:
        markers = _string_markers(at.quote) if self._quotes[at.quote] else finder(at.quote)
        text, marker, _ = search(markers, data)
        if marker == at.quote:
            then = Spot(Part.VALUE, after=at.after, brackets=at.brackets)
            return then, _escaped(text) + b'"', len(text + marker)
        if text or marker:
            return at, _escaped(text) + (marker and _as_json_escape(marker)), len(text + marker)
        return None

    def _read_member(self, at: Spot, data: bytes) -> _Step:
        if data.startswith(b"}"):
            return at._replace(part=Part.VALUE), b"", 0
        return at._replace(part=Part.BARE_KEY), b'"', 0

    def _read_bare_key(self, at: Spot, data: bytes) -> _Step:
        # A space after the colon is forced, which would be too late to ban a repeated key.
        text, colon, _ = search(finder(self._colon.rstrip()), data)
        if colon:
            written = _escaped(text) + b'":' + b" " * (colon == self._colon)
            return at._replace(part=Part.VALUE), written, len(text + colon)
        return (at, _escaped(text), len(text)) if text else None

    _READERS: ClassVar[dict[Part, Callable[[Transcriber, Spot, bytes], _Step]]] = {
        Part.HEAD: _read_head,
        Part.KEY: _read_key,
        Part.BEFORE_VALUE: _read_before_value,
        Part.UNTYPED: _read_untyped,
        Part.RAW: _read_raw,
        Part.VALUE: _read_value,
        Part.STRING: _read_string,
        Part.MEMBER: _read_member,
        Part.BARE_KEY: _read_bare_key,
        Part.GAP: _read_tail,
        Part.TAIL: _read_tail,
    }


@lru_cache(None)
def _string_markers(quote: bytes) -> re.Pattern[bytes]:
    """A `finder` for the closing quote and for escapes."""
    return re.compile(rb"(%b|%b)|(\\.*|)\Z" % (re.escape(quote), _ESCAPE), re.DOTALL)


def _escaped(text: bytes) -> bytes:
    return _UNFIT.sub(lambda found: json.dumps(found[0].decode())[1:-1].encode(), text)


def _as_json_escape(escape: bytes) -> bytes:
    """An escape of JSON's or Python's. As in Python, any other backslash stands for itself."""
    if len(escape) > 2:
        return json.dumps(chr(int(escape[2:], 16)))[1:-1].encode()
    if escape == b"\\'":
        return b"'"
    return escape if escape[1] in b'"\\/bfnrtu' else _escaped(escape)
