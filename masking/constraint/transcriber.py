"""Rewrites a call's arguments as JSON while they arrive, from whatever a format writes.

    <parameter=city>\\nOslo\\n</parameter>     city='Oslo'     city:<|"|>Oslo<|"|>

all give `{"city": "Oslo"}`. The mask tracks its position in that JSON, and the parser streams and
loads it, so the two can't disagree on where a value ends or what type it has.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypeAlias

from masking.constraint.kinds import Kinds, is_untyped
from masking.constraint.scanner import compiled, finder, first_match, loosely, search, up_to_word
from masking.constraint.segments import Delimiters
from masking.formats.call_format import CallFormat, Notation, Parameters, ValueLiterals
from masking.formats.writer import delimiter, key_quotes, not_in_keys, write_value
from masking.schema.shapes import Node, Object
from masking.schema.validation import fits

_UNFIT = re.compile(rb'["\\\x00-\x1f]')
_ESCAPE = (
    rb"\\(?:x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|(?![xU][0-9a-fA-F]{0,7}\Z).)"
)
_SCALAR = re.compile(rb"[\w.+-]*")
_JSON_WORDS = {b"True": b"true", b"False": b"false", b"None": b"null"}


class Phase(Enum):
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


class SyntaxState(NamedTuple):
    """A position in the arguments as the format writes them. A `Cursor` is one in their JSON."""

    phase: Phase = Phase.HEAD
    held: bytes = b""
    """Bytes that can't be rewritten until more arrive. Once `DONE` or `BROKEN`, the remainder."""
    key: bytes = b""
    after: bytes = b""
    """The literal that ends the open parameter."""
    quote: bytes = b""
    brackets: bytes = b""

    @property
    def closer(self) -> bytes:
        """What ends the open string, if there is one."""
        return self.after if self.phase is Phase.RAW else self.quote

    def entering(self, phase: Phase) -> SyntaxState:
        """Another phase of the same parameter, inside the same brackets."""
        return SyntaxState(phase, after=self.after, brackets=self.brackets)


_Step: TypeAlias = tuple[SyntaxState, bytes, int] | None
"""The next state, the JSON written and the number of bytes read, or None to wait for more."""


class Transcriber:
    """Reads one call's arguments and their `delimiters`, given the schema's `root`.

    Args:
        eager: treat an untyped value that may be a string as one, without waiting for its end.
            That is all that the mask needs to know.

    Attributes:
        marks: the last bytes of whatever ends a key or a string.
        last_words: if `eager`, the end of a turn's calls, which a raw string holds back. The
            model may have missed that string's closer, and must then be able to stop.
    """

    def __init__(
        self, form: CallFormat, delimiters: Delimiters, root: Node, *, eager: bool
    ) -> None:
        self._eager, self._untyped = eager, is_untyped(form)
        self._root = root
        self._kinds = lru_cache(256)(lambda key: Kinds.of(root.at(key)))
        self._notation, self._parameters = form.notation, form.parameters
        self._closing = delimiters.after
        self._quotes: dict[bytes, bool] = {}  # Whether a string in them has escapes.
        self._words = dict(_JSON_WORDS)
        self._learn(form.notation)
        self._key_quotes = [quote.encode() for quote in key_quotes(form.notation)]
        self._terminators: list[bytes] = []
        self._key_ends: list[bytes] = []
        self.last_words = self._unending = b""
        if form.parameters:
            self._learn_parameters(form, form.parameters, delimiters)
        else:
            heads = [loosely(delimiters.before.rstrip())]
            if form.before_preamble and not eager:  # A message's channel and type may be any.
                heads.append(rb"[^{}\n]{0,80}?" + loosely("<" + form.after_name.rpartition("<")[2]))
            self._head = compiled(*(head + rb"\s*(?=\{)" for head in heads))
            self._tail = compiled(loosely(delimiters.after))
        self._colon, self._comma = form.notation.colon.encode(), form.notation.comma.encode()
        ends = [*self._quotes, *self._key_ends, self._colon.rstrip() * form.notation.bare_keys]
        self.marks = {end[-1:] for end in ends if end}
        self._value_markers = lru_cache(None)(self._find_value_markers)

    def read(self, at: SyntaxState, data: bytes) -> tuple[SyntaxState, bytes]:
        """The state after `data`, and the JSON that it adds."""
        data, written = at.held + data, b""
        while data and (reader := self._READERS.get(at.phase)) and (step := reader(self, at, data)):
            at, more, length = step
            written, data = written + more, data[length:]
        return SyntaxState(at.phase, data, *at[2:]), written

    def _learn(self, notation: Notation) -> None:
        spelled = (notation.true, notation.false, notation.null)
        self._words |= zip(map(str.encode, spelled), _JSON_WORDS.values(), strict=True)
        if notation.quote:
            self._quotes[notation.quote.encode()] = notation.escapes != "none"
        if notation.escapes != "none":
            self._quotes = {b'"': True, b"'": True} | self._quotes

    def _learn_parameters(self, form: CallFormat, given: Parameters, around: Delimiters) -> None:
        self._learn(given.scalars)
        self._head = compiled(loosely(around.empty), up_to_word(around.before))
        self._tail = compiled(loosely(around.after), up_to_word(given.between + given.before_key))
        for literal in (given.between, around.after):
            self._terminators += [text.encode()[:1] for text in (literal, literal.lstrip()) if text]
        others = [given.other, *(literals for _, literals in given.typed)]
        raw = Phase.VALUE if given.scalars.quote else Phase.UNTYPED if self._untyped else Phase.RAW
        phases = dict.fromkeys(others, Phase.VALUE) | {given.string: raw}
        loose = [(loosely(literals.before), literals, phase) for literals, phase in phases.items()]
        if given.wrapped_string:
            phases[given.wrapped_string] = Phase.RAW
        longest_first = sorted(phases, key=lambda literals: -len(literals.before))
        exact = [(re.escape(each.before).encode(), each, phases[each]) for each in longest_first]
        self._befores: list[tuple[bytes, ValueLiterals, Phase]] = exact + loose
        self._before_patterns = compiled(*(source for source, _, _ in self._befores))
        self._not_in_keys = [mark.encode() for mark in not_in_keys(form)]
        self._key_ends = sorted({delimiter(form, each.before).encode() for each in phases})
        ending, closer = (around.after + form.after_calls).lstrip(), given.string.after.strip()
        raw_strings = given.scalars.escapes == "none" and (given.scalars.quote or closer)
        if self._eager and raw_strings and raw_strings not in ending:
            self.last_words = ending.rstrip().encode()
            self._unending = ending.encode() + b"\xff"  # No text completes it.

    def _read_head(self, at: SyntaxState, data: bytes) -> _Step:
        if (found := first_match(self._head, data)) is None:
            return None
        if found.which < 0:
            return SyntaxState(Phase.BROKEN), b"", 0
        if self._parameters is None:
            return SyntaxState(Phase.VALUE), b"", found.length
        if found.which == 0:
            return SyntaxState(Phase.DONE), b"{}", found.length
        return SyntaxState(Phase.KEY), b'{"', found.length

    def _read_tail(self, at: SyntaxState, data: bytes) -> _Step:
        if (found := first_match(self._tail, data)) is None:
            return None
        if found.which < 0:
            return SyntaxState(Phase.BROKEN), b"", 0
        if found.which == 0:
            return SyntaxState(Phase.DONE), b"}" * (at.phase is Phase.GAP), found.length
        return SyntaxState(Phase.KEY), b', "', found.length

    def _read_key(self, at: SyntaxState, data: bytes) -> _Step:
        text, end, _ = search(finder(*self._key_ends), data)
        if not self._eager:  # The mask lets no such slip through, but a server may.
            key = self._key(text) if end else b""
            if key is None:
                return SyntaxState(Phase.BROKEN), b"", 0
            step = SyntaxState(Phase.BEFORE_VALUE, key=key), _escaped(key) + b'": ', len(text)
            return step if end else None
        key = at.key + text if self._untyped else b""
        if end:
            return SyntaxState(Phase.BEFORE_VALUE, key=key), _escaped(text) + b'": ', len(text)
        return (SyntaxState(Phase.KEY, key=key), _escaped(text), len(text)) if text else None

    def _key(self, text: bytes) -> bytes | None:
        """A parameter's key without spaces or quotes around it. None if it holds markup."""
        key = text.decode(errors="replace")
        if any(isinstance(s, Object) and key in s.properties for s in self._root.shapes):
            return text
        text = text.lstrip()
        for quote in self._key_quotes:
            if len(text) > len(quote) and text.startswith(quote) and text.endswith(quote):
                text = text[len(quote) : -len(quote)]
        return None if any(mark in text for mark in self._not_in_keys) else text

    def _read_before_value(self, at: SyntaxState, data: bytes) -> _Step:
        if (found := first_match(self._before_patterns, data)) is None:
            return None
        if found.which < 0:
            return SyntaxState(Phase.BROKEN), b"", 0
        _, literals, phase = self._befores[found.which]
        after = literals.after.encode()
        if phase is Phase.UNTYPED:
            kinds = self._kinds(at.key.decode(errors="replace"))
            if kinds.others and not (self._eager and kinds.any_string):
                return SyntaxState(phase, key=at.key, after=after), b"", found.length
            phase = Phase.RAW
        return SyntaxState(phase, after=after), b'"' * (phase is Phase.RAW), found.length

    def _read_untyped(self, at: SyntaxState, data: bytes) -> _Step:
        """Read text as a string, unless it spells a value of another type that the schema has."""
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
            return SyntaxState(Phase.RAW, after=at.after), b'"', 0
        return SyntaxState(Phase.VALUE, after=at.after), b"", 0

    def _spells_other(self, key: str, text: bytes) -> bool:
        at, written = self.read(SyntaxState(Phase.VALUE, after=b"\0"), text + b"\0")
        try:
            value, repeated = load(written)
            if at != SyntaxState(Phase.GAP) or isinstance(value, str):
                return False
            nodes, spelled = self._root.at(key), text.decode()
            if not self._kinds(key).strings:
                return True
            if text != text.strip() or repeated or not fits(nodes, value):
                return False
            # As a number, `3.10` would lose its zero. It stays text if it may.
            assert self._parameters
            own = (json.dumps(value), write_value(value, self._parameters.scalars))
            return isinstance(value, dict | list) or spelled in own or not fits(nodes, spelled)
        except (ValueError, RecursionError, TimeoutError):
            return False

    def _read_raw(self, at: SyntaxState, data: bytes) -> _Step:
        text, end, _ = search(finder(at.after, self._unending), data)
        if end:
            return SyntaxState(Phase.GAP), _escaped(text) + b'"', len(text + end)
        return (at, _escaped(text), len(text)) if text else None

    def _find_value_markers(self, after: bytes, inside: bytes) -> re.Pattern[bytes]:
        markers = [*self._quotes, b"{", b"[", *self._words]
        if inside:
            bare = self._notation.bare_keys and inside == b"{"
            colon = self._colon.strip()
            return finder(*markers, b"}", b"]", self._comma * bare, colon * (colon != b":"))
        ends = [after] if after else self._terminators
        stray = [mark for mark in (b",", b"}", b"]") if not after.startswith(mark)]
        return finder(*ends, *markers, *stray)

    def _read_value(self, at: SyntaxState, data: bytes) -> _Step:
        _, _, _, after, _, brackets = at
        text, marker, _ = search(self._value_markers(after, brackets[-1:]), data)
        if text:
            return at, text, len(text)
        if not marker:
            return None
        if not brackets and (marker == after or (not after and marker in self._terminators)):
            return SyntaxState(Phase.GAP), b"", len(after)
        phase, quote, written = Phase.VALUE, b"", marker
        if marker in self._quotes:
            phase, quote, written = Phase.STRING, marker, b'"'
        elif marker in self._words:
            written = self._words[marker]
        elif marker in (b"{", b"["):
            brackets += marker
            phase = Phase.MEMBER if marker == b"{" and self._notation.bare_keys else phase
        elif not brackets:
            return SyntaxState(Phase.BROKEN), b"", 0
        elif marker in (b"}", b"]"):
            brackets = brackets[:-1]
            if not brackets and self._parameters is None:
                phase = Phase.TAIL if self._closing else Phase.DONE
        elif marker == self._comma:
            phase, written = Phase.MEMBER, b", "
        else:
            written = b":"
        return SyntaxState(phase, b"", b"", after, quote, brackets), written, len(marker)

    def _read_string(self, at: SyntaxState, data: bytes) -> _Step:
        escapes = self._quotes.get(at.quote, True)
        markers = _string_markers(at.quote) if escapes else finder(at.quote, self._unending)
        text, marker, _ = search(markers, data)
        if marker == at.quote:
            return at.entering(Phase.VALUE), _escaped(text) + b'"', len(text + marker)
        if text or marker:
            return at, _escaped(text) + (marker and _as_json_escape(marker)), len(text + marker)
        return None

    def _read_member(self, at: SyntaxState, data: bytes) -> _Step:
        """Models put a key in quotes where it has a space or a colon, though templates don't."""
        if data[:1].isspace():
            return at, b"", 1
        if data.startswith(b"}"):
            return at.entering(Phase.VALUE), b"", 0
        for quote in self._key_quotes:
            if data.startswith(quote):
                return at.entering(Phase.STRING)._replace(quote=quote), b'"', len(quote)
            if quote.startswith(data):
                return None
        return at.entering(Phase.BARE_KEY), b'"', 0

    def _read_bare_key(self, at: SyntaxState, data: bytes) -> _Step:
        # A space after the colon is forced, which would be too late to ban a repeated key.
        text, colon, _ = search(finder(self._colon.rstrip(), self._notation.quote.encode()), data)
        if colon and colon == self._notation.quote.encode():
            return SyntaxState(Phase.BROKEN), b"", 0
        if colon:
            written = _escaped(text) + b'":' + b" " * (colon == self._colon)
            return at.entering(Phase.VALUE), written, len(text + colon)
        return (at, _escaped(text), len(text)) if text else None

    _READERS: ClassVar[dict[Phase, Callable[[Transcriber, SyntaxState, bytes], _Step]]] = {
        Phase.HEAD: _read_head,
        Phase.KEY: _read_key,
        Phase.BEFORE_VALUE: _read_before_value,
        Phase.UNTYPED: _read_untyped,
        Phase.RAW: _read_raw,
        Phase.VALUE: _read_value,
        Phase.STRING: _read_string,
        Phase.MEMBER: _read_member,
        Phase.BARE_KEY: _read_bare_key,
        Phase.GAP: _read_tail,
        Phase.TAIL: _read_tail,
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


def load(body: bytes) -> tuple[Any, dict[int, tuple[object, str]]]:
    """Strict JSON, and the objects in it that repeat a key, by their `id`."""
    repeated: dict[int, tuple[object, str]] = {}

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made: dict[str, Any] = {}
        for key, value in pairs:
            if key in made:
                repeated[id(made)] = made, key
            made[key] = value
        return made

    text = body.decode()
    value = json.loads(
        text, object_pairs_hook=make_object, parse_float=_finite, parse_constant=_finite
    )
    return value, repeated


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{literal[:40]} is not a finite number")
    return number
