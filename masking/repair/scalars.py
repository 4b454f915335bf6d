"""The other spellings of a number or a string."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

from masking.schema import regular
from masking.schema.regular import NOTHING, Regular

_NUMBER = re.compile(r"[+-]?(?:\d+(?:_\d{3})*(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d{1,3})?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+", re.ASCII)
_DAYS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%Y%m%d"),
    *("%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y"),
)
_MOMENT = re.compile(
    r"(?:(?P<day>.+?)(?:T| at | ))??"
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?P<second>:\d\d(?:\.\d+)?)?)?"
    r" ?(?P<half>[AaPp][Mm])? ?(?P<zone>Z|UTC|[+-]\d\d:?\d\d)?",
    re.ASCII,
)
_IDENTIFIER = re.compile(r"\d[\w-]*")
_LONGEST = 200  # No longer text is a date or an id, and a search through its cases would be slow.
_LONGEST_NUMBER = 1000  # Python refuses to print an integer with thousands of digits.


def number(text: str, *, integer: bool) -> int | float | None:
    """The number that `text` spells. Only in an integer is a comma sure to separate thousands."""
    if integer and _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    if len(text) > _LONGEST_NUMBER or not _NUMBER.fullmatch(text):
        return None
    exact = Decimal(text)
    if exact == exact.to_integral_value() and (integer or text.lstrip("+-").isdigit()):
        return int(exact)
    return None if integer or not math.isfinite(float(exact)) else float(exact)


def strings(text: str, language: Regular) -> set[str]:
    """The strings of a language that mean the same as `text`."""
    if len(text := text.strip()) > _LONGEST:
        return set()
    if regular.contains(language, text):
        return {text}
    days = _days(text)
    others = {*(days if len(days) == 1 else ()), *_moments(text), _prefixed(text, language)}
    return {other for other in others if regular.contains(language, other)} or _cases(
        text, language
    )


def _cases(text: str, language: Regular) -> set[str]:
    """Up to two strings of the language that differ from `text` in letter case alone."""
    ways = {language: [""]}
    for letter in text:
        before, ways = ways, {}
        for rest, starts in before.items():
            for case in {letter, letter.swapcase()}:
                if (then := regular.trail(rest, case)[-1]) is not NOTHING:
                    ways[then] = [*ways.get(then, ()), *(start + case for start in starts)][:2]
    return {way for rest, found in ways.items() if rest.nullable for way in found}


def _prefixed(text: str, language: Regular) -> str:
    """An id such as 4821 behind the prefix that all of the language has, such as `T-`."""
    prefix = ""
    while len(prefix) < _LONGEST and not language.nullable:
        ways = [(rest, each) for rest, some in regular.moves(language).items() for each in some]
        if len(ways) != 1 or len(set(ways[0][1])) > 1:
            break
        language, prefix = ways[0][0], prefix + chr(ways[0][1][0])
    labelled = re.match(r"#|[^\W\d]+[-_#: ]?", prefix)  # A digit or a sign is part of the number.
    return labelled[0] + text if labelled and _IDENTIFIER.fullmatch(text) else text


def _days(text: str) -> set[str]:
    """Each date that `text` can be, in ISO notation: two for 06/09/2027."""
    spaced = " ".join(re.split(r"[-/., ]+", re.sub(r"(?<=\d)(?:st|nd|rd|th)\b", "", text)))
    days = set()
    for notation in _DAYS if re.search(r"\b\d{4}\b|\A\d{8}\Z", spaced) else ():
        with suppress(ValueError):
            if " " in notation or len(spaced) == len("20270609"):
                days.add(datetime.strptime(spaced, notation).date().isoformat())
    return days


def _moments(text: str) -> Iterator[str]:
    """A time of day in ISO notation, with any date and zone that it has. None is made up."""
    found = _MOMENT.fullmatch(text)
    if not found or not (found["minute"] or found["half"]):
        return
    days = [f"{day}T" for day in _days(found["day"].rstrip(","))] if found["day"] else [""]
    hour = int(found["hour"])
    if len(days) != 1 or (found["half"] and not 1 <= hour <= 12):
        return
    if re.search(r"(?<![T:\d])\d\d?(?::\d\d)? ?-\d\d:?\d\d\Z", text):
        return  # 10:00-11:00 is as likely a span as a time with its zone.
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].lower() == "pm")
    zone = re.sub(r"(\d\d)(\d\d)", r"\1:\2", (found["zone"] or "").replace("UTC", "Z"))
    minute, second = f"{days[0]}{hour:02}:{found['minute'] or '00'}", found["second"] or ":00"
    yield minute + second + zone
    if second == ":00":
        yield minute + zone
