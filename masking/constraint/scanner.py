"""Finds a format's markers in a turn's bytes: where thinking, text and calls begin.

The mask, the parser and the stream all ask this one automaton, so they can't disagree. It takes
any bytes at all, in chunks of any size.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

import regex

from masking.constraint.bare import bare_starts, shortest
from masking.constraint.code import LONGEST_RUN, Code
from masking.constraint.segments import Segments
from masking.errors import MaskingError
from masking.formats.call_format import ID, ID_LENGTH, NUMBER, SLOT, CallFormat
from masking.formats.writer import before_slot

BARE_NAME = re.compile(rb"""[^\s()\[\]{}<>"',]+""")
"""A tool's name in a format without an opener, where `[name(` is what starts a call."""
_UNIT = re.compile(rf"{SLOT.pattern}|\w+|\S")


class Region(Enum):
    START = auto()  # Nothing but whitespace so far, so a think block may still open.
    THINK = auto()
    ANSWER = auto()  # Nothing but whitespace since the thought.
    TEXT = auto()
    CODE = auto()  # Text in which an opener is only quoted.
    PREAMBLE = auto()  # Text in a message of its own, before calls or the answer.
    VALUE = auto()  # An answer in a schema, in which markers are data.
    CALL = auto()  # The scanner stops here, and goes on after the call.
    BETWEEN = auto()  # Right after a call, or after a marker that closes the text.


class Scan(NamedTuple):
    """A position in a turn."""

    region: Region = Region.START
    held: bytes = b""
    """The last bytes read, if they may yet turn out to be a marker."""
    code: Code = Code()


class Scanned(NamedTuple):
    """Content of one region, the marker that ended it if any, and what is left to read."""

    region: Region
    content: bytes
    marker: bytes
    rest: bytes
    then: Scan


class Scanner:
    """Finds the markers of one format.

    Args:
        names: if the answer is a JSON value, the tools that may be called in its place. Text that
            starts like a call to any other tool is then part of the answer.
        calls: whether the turn may make calls. If not, a reply may start like one that has no
            opener, and only its arguments make it one. None if there are no tools at all.

    Attributes:
        markers: for each region, its markers and where they lead.
        answer: the region after a thought.
        name_end: the text that ends a `BARE_NAME`, in a format that has no opener.
        bare: matches the other starts of a call that is bare JSON.
        run_starts: the bytes that code can start with, if an opener can be quoted.
    """

    def __init__(
        self, segments: Segments, names: Sequence[str] | None = None, calls: bool | None = True
    ) -> None:
        def marker(text: str) -> bytes:
            return segments.spelled_after("", text.strip()).encode()

        form = segments.format
        text = self._text = Region.TEXT if names is None else Region.VALUE
        self.think_open, self.think_close = marker(form.think_open), marker(form.think_close)
        self.after_answer = marker(form.after_answer)
        openers = {route.opener.encode(): Region.CALL for route in segments.first if route.opener}
        starts = {marker(form.before_answer): text, **openers}
        starts[marker(form.before_preamble)] = Region.PREAMBLE
        self._before_name = self.name_end = b""
        self._unmarked = [route for route in segments.first if not route.opener]
        self._sequel = segments.sequel
        self.bare: tuple[regex.Pattern[bytes], ...] = ()
        self._own_start = b""
        if (bare := bare_starts(form)) and names is None and calls is not None:
            sources = (bare.up_to_name, bare.foreign) if calls else (bare.certain,)
            self.bare, self._own_start = compiled(*map(str.encode, sources)), bare.own.encode()
        if (self.bare and not calls) or (calls is None and not form.before_answer):
            self._unmarked = []
        for route in self._unmarked:
            opening = (route.fixed + route.lead).lstrip()
            if re.search(r"\w", opening):
                whole = [opening] if names is None else [opening + n + route.after for n in names]
                starts |= {before_slot(each).encode(): Region.CALL for each in whole}
            else:
                self._before_name = opening.encode()
                self.name_end = (route.after or segments.sequel).encode()
        plain = starts.keys() - {b""} == openers.keys() and not (self.name_end or self.bare)
        answer = text if plain and names is None and form.after_text is not None else Region.ANSWER
        self.answer = answer

        thoughts = {self.think_open: Region.THINK}
        for start in (form.after_user, form.after_results):
            if not (empty := marker(start.empty_think)).startswith(self.think_open):
                thoughts[empty] = answer
        in_text = {self.after_answer: Region.BETWEEN, **openers}
        after_text = marker(form.after_text or "")
        if not (self.after_answer and after_text.startswith(self.after_answer)):
            in_text[after_text] = answer
        regions: dict[Region, dict[bytes, Region]] = {
            Region.START: starts | thoughts,
            Region.ANSWER: starts,
            Region.THINK: dict.fromkeys(openers, Region.THINK) | {self.think_close: answer},
            Region.TEXT: in_text,
            Region.CODE: {m: then for m, then in in_text.items() if then is not Region.CALL},
            Region.PREAMBLE: {self.think_close: answer} if form.before_preamble else {},
        }
        self.markers = {
            region: {m: found[m] for m in sorted(found, key=len, reverse=True) if m}
            for region, found in regions.items()
        }
        self._finders = {region: finder(*markers) for region, markers in self.markers.items()}
        self._opener_starts = b"".join(opener[:1] for opener in openers)
        fenced = any(run in each for each in in_text for run in (b"`", b"~"))
        self.run_starts = (b"`", b"~") if openers and not fenced else ()
        self._between = _between(form, after_text.removeprefix(self.after_answer), answer)
        if bare and self.bare:  # Models write a second call even where the template has none.
            self._between[rb"[\s;]*(?=%b)" % bare.up_to_name.encode()] = Region.CALL
        self._between_patterns = compiled(*self._between)

    def scan(self, at: Scan, data: bytes) -> Scanned:
        """Read `data` up to and including the next marker."""
        region, data = at.region, at.held + data
        if region is Region.START or region is Region.ANSWER:
            if scanned := self._scan_start(region, data):
                return scanned
            region = self._text
        elif region is Region.BETWEEN:
            if (found := first_match(self._between_patterns, data)) is None:
                return Scanned(region, b"", b"", b"", Scan(region, data))
            if found.which >= 0:
                then = [*self._between.values()][found.which]
                return Scanned(region, b"", b"", data[found.length :], Scan(then))
            region = Region.TEXT
        if region is Region.VALUE:
            end = self.after_answer
            held = next((end[:n] for n in range(len(end), 0, -1) if data.endswith(end[:n])), b"")
            return Scanned(region, data.removesuffix(held), b"", b"", Scan(region, held))
        if region in (Region.TEXT, Region.CODE) and self.run_starts:
            return self._scan_text(at.code, data)
        content, marker, rest = search(self._finders[region], data)
        if not marker:
            return Scanned(region, content, b"", b"", Scan(region, rest))
        return Scanned(region, content, marker, rest, Scan(self.markers[region][marker]))

    def check_names(self, names: Sequence[str]) -> None:
        """Refuse a tool whose call would be read as an answer or a thought."""
        for route in self._unmarked:
            opening = (route.fixed + route.lead).replace(NUMBER, "0")
            for name in names:
                text = opening + name + route.after + self._sequel
                if self.scan(Scan(), text.encode()).then.region is not Region.CALL:
                    raise MaskingError(
                        f"The tool {name!r} can't be called in this model's format, where "
                        f"{text.strip()!r} doesn't start a call. Rename the tool."
                    )

    def canonical(self, at: Scan) -> Scan:
        """The canonical form of a position: all that hold part of a `BARE_NAME` are alike."""
        region, held, code = at
        if held.startswith(self.run_starts) and region in (Region.TEXT, Region.CODE):
            return Scan(region, held[:LONGEST_RUN], code)
        if region not in (Region.START, Region.ANSWER):
            return at
        if self.bare and not any(marker.startswith(held) for marker in self.markers[region]):
            return Scan(region, shortest(held))
        if self.name_end:
            name = held.startswith(self._before_name) and held.removeprefix(self._before_name)
            in_marker = any(marker.startswith(held) for marker in self.markers[region])
            if name and BARE_NAME.fullmatch(name) and not in_marker:
                return Scan(region, self._before_name + b"_")
        return at

    def as_templates(self, marker: bytes) -> bytes | None:
        """A marker as the template writes it. None for a call that the mask can't carry on."""
        which = next((n for n, start in enumerate(self.bare) if start.fullmatch(marker)), -1)
        return marker if which < 0 else self._own_start if marker.endswith(b'"') else None

    def _scan_text(self, code: Code, data: bytes) -> Scanned:
        """Read up to the first marker that isn't quoted."""
        start, ahead = 0, dict[Region, re.Match[bytes]]()
        while True:
            region = Region.CODE if code.quotes else Region.TEXT
            if region not in ahead or ahead[region].start() < start:
                ahead[region] = _next(self._finders[region], data, start)
            found = ahead[region]
            if not (run := code.next_run(data, start, found.start())):
                break
            code, start = code.through(data[start : run.start()]), run.end()
            if start == len(data) and run[0].startswith((b" ", *self.run_starts)):
                return Scanned(region, data[: run.start()], b"", b"", Scan(region, run[0], code))
            code = code.after(run[0], data[start : start + 1], self._opener_starts)
        content, marker = data[: found.start()], found[1] or b""
        if not marker:
            then = Scan(region, found[0], code.through(content[start:]))
            return Scanned(region, content, b"", b"", then)
        then = Scan(self.markers[region][marker])
        return Scanned(region, content, marker, data[found.end() :], then)

    def _scan_start(self, region: Region, data: bytes) -> Scanned | None:
        """Read a marker that can only stand first, or None if there is none."""
        word = data.lstrip()
        blank = data[: len(data) - len(word)]
        waiting = Scanned(region, blank, b"", b"", Scan(region, word))
        for marker, then in self.markers[region].items():
            if word.startswith(marker):
                return Scanned(region, blank, marker, word[len(marker) :], Scan(then))
            if marker.startswith(word):
                return waiting
        if self.bare:
            if (found := first_match(self.bare, word)) is None:
                return waiting
            if found.which >= 0:
                end = found.length
                return Scanned(region, blank, word[:end], word[end:], Scan(Region.CALL))
        if self.name_end and word.startswith(self._before_name):
            name = BARE_NAME.match(word, len(self._before_name))
            rest = word[name.end() if name else len(self._before_name) :]
            if name and rest.startswith(self.name_end):
                end = name.end() + len(self.name_end)
                return Scanned(region, blank, word[:end], word[end:], Scan(Region.CALL))
            if not rest or (name and self.name_end.startswith(rest)):
                return waiting
        return waiting if not word or self._before_name.startswith(word) else None


def _between(form: CallFormat, after_text: bytes, answer: Region) -> dict[bytes, Region]:
    """The patterns of what the format has after a call or after text, and where they lead."""
    patterns = {}
    if form.after_calls.strip():
        patterns[loosely(form.after_calls.rstrip())] = Region.TEXT
    if form.closer and any(other.opener for other in form.other_openings):
        patterns[loosely(form.closer)] = Region.BETWEEN  # Such a call has ended before this.
    if form.between_calls is not None and not form.before_name.startswith(form.opener or "\0"):
        first = re.match(r"\s*(?:<[^<>]*>|\S?)", before_slot(form.before_name))
        ahead = rb"(?=%b)" % loosely(first[0]) if first and first[0].strip() else rb"\s*(?=\S)"
        patterns[loosely(form.between_calls.rstrip()) + ahead] = Region.CALL
    elif form.between_calls and form.between_calls.strip():
        patterns[loosely(form.between_calls.rstrip())] = Region.TEXT
    if after_text and form.after_answer:
        patterns.setdefault(loosely(after_text.decode()), answer)
    return patterns


def loosely(literal: str) -> bytes:
    """A regular expression for `literal` with any whitespace before it and between its words.

    Whitespace at its end is kept as it is, since what follows may start with more.
    """
    units = [found[0] for found in _UNIT.finditer(literal)]
    slots = {
        NUMBER: r"\d+(?=\D)",
        ID: rf"[\w-]{{{ID_LENGTH}}}" if units[-1:] == [ID] else r"[\w-]+",
    }
    spaced = "".join(r"\s*" + slots.get(unit, re.escape(unit)) for unit in units)
    return (spaced + re.escape(literal[len(literal.rstrip()) :])).encode()


def up_to_word(literal: str) -> bytes:
    """Like `loosely`, but a literal that ends in whitespace takes all whitespace after it."""
    bare = literal.rstrip()
    return loosely(literal) if bare == literal else loosely(bare) + rb"\s*(?=\S)"


@lru_cache(maxsize=1024)
def compiled(*sources: bytes) -> tuple[regex.Pattern[bytes], ...]:
    return tuple(regex.compile(source) for source in sources)


class Found(NamedTuple):
    """Which pattern matched, and how many bytes. `which` is -1 if none ever can."""

    which: int
    length: int


def first_match(patterns: Iterable[regex.Pattern[bytes]], data: bytes) -> Found | None:
    """The first of `patterns` that `data` starts with, or None if only more data can tell."""
    for which, pattern in enumerate(patterns):
        if found := pattern.match(data, partial=True):
            return None if found.partial else Found(which, found.end())
    return Found(-1, 0)


@lru_cache(maxsize=1024)
def finder(*markers: bytes) -> re.Pattern[bytes]:
    """Finds a whole marker (group 1), or else the start of one at the very end (group 2)."""
    whole = b"|".join(re.escape(marker) for marker in markers if marker) or b"(?!)"
    starts = {re.escape(marker[:n]) for marker in markers for n in range(1, len(marker))}
    return re.compile(rb"(%b)|(%b)\Z" % (whole, b"|".join([*sorted(starts), b""])))


def search(markers: re.Pattern[bytes], data: bytes) -> tuple[bytes, bytes, bytes]:
    """The bytes before a `finder`'s first marker, that marker, and the rest.

    Without a marker, the rest is what may yet turn out to be one.
    """
    found = _next(markers, data, 0)
    marker = found[1] or b""
    return data[: found.start()], marker, data[found.start() + len(marker) :]


def _next(markers: re.Pattern[bytes], data: bytes, start: int) -> re.Match[bytes]:
    found = markers.search(data, start)
    assert found, "the empty start of a marker always matches"
    return found
