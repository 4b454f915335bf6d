"""Where thinking, text and calls begin and end in the bytes of a turn.

The mask, the parser and the stream all ask this one automaton, so they can't disagree. It takes
any bytes at all, in chunks of any size.
"""

import re
from enum import Enum, auto
from typing import NamedTuple

from masking.formats.call_format import CallFormat


class Region(Enum):
    START = auto()  # Nothing but whitespace so far, so a think block may still open.
    THINK = auto()
    TEXT = auto()
    CALL = auto()
    STRING = auto()  # A JSON string in a call, where tags are data.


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


class Scanner:
    """Finds the markers of one format."""

    def __init__(self, form: CallFormat) -> None:
        self.opener, self.closer = form.opener.encode(), form.closer.encode()
        self.think_open, self.think_close = form.think_open.encode(), form.think_close.encode()
        text, think, call, string = Region.TEXT, Region.THINK, Region.CALL, Region.STRING
        self.markers = {
            Region.START: {self.think_open: think, self.opener: call},
            think: {self.think_close: text, self.opener: think},
            text: {self.opener: call},
            call: {self.closer: text, self.opener: call, b'"': string},
            # JSON has no line break in a string. Leaving there keeps one lost quote from
            # swallowing the closing tag and every call after it.
            string: {b'"': call, b"\n": call, b'\\"': string, b"\\\\": string},
        }
        self._finders = {region: _finder([*found]) for region, found in self.markers.items()}

    def scan(self, at: Scan, data: bytes) -> Stretch:
        """Read `data` up to and including the next marker."""
        region, data = at.region, at.held + data
        if region is Region.START:
            word = data.lstrip()
            blank = data[: len(data) - len(word)]
            if word.startswith(self.think_open):
                return Stretch(
                    region, blank, self.think_open, word[len(self.think_open) :], Scan(Region.THINK)
                )
            if self.think_open.startswith(word):
                return Stretch(region, blank, b"", b"", Scan(region, word))
            region = Region.TEXT
        found = self._finders[region].search(data)
        assert found, "the empty start of a marker always matches"
        marker, held = found.groups(b"")
        then = Scan(self.markers[region].get(marker, region), held)
        return Stretch(region, data[: found.start()], marker, data[found.end() :], then)


def _finder(markers: list[bytes]) -> re.Pattern[bytes]:
    """Find a whole marker (group 1), or else the start of one at the very end (group 2)."""
    whole = b"|".join(map(re.escape, markers))
    starts = b"|".join(re.escape(marker[:n]) for marker in markers for n in range(len(marker)))
    return re.compile(rb"(%b)|(%b)\Z" % (whole, starts))
