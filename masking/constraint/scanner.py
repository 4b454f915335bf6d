"""Where thinking, text and calls begin and end in the bytes of a turn.

The mask, the parser and the stream all ask this one automaton, so they can't disagree. It takes
any bytes at all, in chunks of any size.
"""

import re
from enum import Enum, auto
from typing import NamedTuple

from masking.formats import layout

CALL_OPEN, CALL_CLOSE = layout.CALL_OPEN.encode(), layout.CALL_CLOSE.encode()
THINK_OPEN, THINK_CLOSE = layout.THINK_OPEN.encode(), layout.THINK_CLOSE.encode()


class Region(Enum):
    START = auto()  # Nothing but whitespace so far, so a think block may still open.
    THINK = auto()
    TEXT = auto()
    CALL = auto()
    STRING = auto()  # A JSON string in a call, where tags are data.


_MARKERS = {
    Region.THINK: {THINK_CLOSE: Region.TEXT, CALL_OPEN: Region.THINK},
    Region.TEXT: {CALL_OPEN: Region.CALL},
    Region.CALL: {CALL_CLOSE: Region.TEXT, CALL_OPEN: Region.CALL, b'"': Region.STRING},
    # JSON has no line break in a string. Leaving there keeps one lost quote from
    # swallowing the closing tag and every call after it.
    Region.STRING: {
        b'"': Region.CALL,
        b"\n": Region.CALL,
        b'\\"': Region.STRING,
        b"\\\\": Region.STRING,
    },
}


def _finder(markers: list[bytes]) -> re.Pattern[bytes]:
    """Find a whole marker (group 1), or else the start of one at the very end (group 2)."""
    whole = b"|".join(map(re.escape, markers))
    starts = b"|".join(re.escape(marker[:n]) for marker in markers for n in range(len(marker)))
    return re.compile(rb"(%b)|(%b)\Z" % (whole, starts))


_FINDERS = {region: _finder([*markers]) for region, markers in _MARKERS.items()}


class Scan(NamedTuple):
    """A position in a turn."""

    region: Region = Region.START
    held: bytes = b""
    """The last bytes read, if they may yet turn out to be a marker."""


class Stretch(NamedTuple):
    """Content of one region, the marker that ended it if any, and what is left to read."""

    region: Region
    content: bytes
    marker: bytes
    rest: bytes
    then: Scan


def scan(at: Scan, data: bytes) -> Stretch:
    """Read `data` up to and including the next marker."""
    region, data = at.region, at.held + data
    if region is Region.START:
        word = data.lstrip()
        blank = data[: len(data) - len(word)]
        if word.startswith(THINK_OPEN):
            return Stretch(region, blank, THINK_OPEN, word[len(THINK_OPEN) :], Scan(Region.THINK))
        if THINK_OPEN.startswith(word):
            return Stretch(region, blank, b"", b"", Scan(region, word))
        region = Region.TEXT
    found = _FINDERS[region].search(data)
    assert found, "the empty start of a marker always matches"
    marker, held = found.groups(b"")
    then = Scan(_MARKERS[region].get(marker, region), held)
    return Stretch(region, data[: found.start()], marker, data[found.end() :], then)


def markers(region: Region) -> list[bytes]:
    """The markers that `scan` looks out for in a region."""
    return [THINK_OPEN, CALL_OPEN] if region is Region.START else [*_MARKERS[region]]
