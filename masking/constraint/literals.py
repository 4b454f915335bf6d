"""Finding a format's literals in bytes that arrive in chunks."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import regex

from masking.formats.call_format import ID, ID_LENGTH, NAME, NUMBER

Pattern: TypeAlias = "regex.Pattern[bytes]"


class Blank(NamedTuple):
    """What a model may write for an `ID` or a `NUMBER`."""

    characters: str
    least: int
    most: int


_DIGITS, _LETTERS = "0123456789", "abcdefghijklmnopqrstuvwxyz"
BLANKS = {
    ID: Blank(_DIGITS + _LETTERS + _LETTERS.upper(), ID_LENGTH, ID_LENGTH),
    NUMBER: Blank(_DIGITS, 1, 6),
}
SLOT = re.compile(f"({ID}|{NUMBER}|{NAME})")
_UNIT = re.compile(rf"{SLOT.pattern}|\w+|\S")


def before_slot(literal: str) -> str:
    """The start of `literal` that is the same in every call."""
    return SLOT.split(literal, maxsplit=1)[0]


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
    """`loosely`, for a literal after which no more whitespace belongs to what follows."""
    bare = literal.rstrip()
    return loosely(literal) if bare == literal else loosely(bare) + rb"\s*(?=\S)"


@lru_cache(maxsize=1024)
def compiled(*sources: bytes) -> tuple[Pattern, ...]:
    return tuple(regex.compile(source) for source in sources)


class Found(NamedTuple):
    """Which pattern matched, and how many bytes. `which` is -1 if none ever can."""

    which: int
    length: int


def first_match(patterns: Iterable[Pattern], data: bytes) -> Found | None:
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
    found = markers.search(data)
    assert found, "the empty start of a marker always matches"
    marker = found[1] or b""
    return data[: found.start()], marker, data[found.start() + len(marker) :]
