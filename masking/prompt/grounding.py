"""Finds the arguments of a call that the conversation never gave. It compares text, not meaning."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

from masking.prompt.messages import Message

_WORD = re.compile(r"[^\W\d_]+|\d+")
_NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e[+-]?\d{1,3}\b)?|(?<![\w.])\.\d+")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_DATE = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)|(\d\d?)[-/.](\d\d?)[-/.]\d{4}")
_TIME = re.compile(r"(\d\d?):(\d\d)(?::\d\d)?")
_ADDRESS = re.compile(r"\S*\w[@./]\w\S*")
_SCHEME = ("http", "https", "www")
_UNITS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen"""
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_NAMED = {
    **{word: n for n, word in enumerate(_UNITS.split())},
    **{word: n for n, word in enumerate(_ORDINALS.split(), 1)},
    **{word: 10 * n for n, word in enumerate(_TENS.split(), 2)},
} | {"twice": 2, "pair": 2, "couple": 2, "dozen": 12, "noon": 12, "midnight": 0, "hundred": 100}
_SCALES = {"%": -2, "percent": -2, "k": 3, "thousand": 3, "million": 6, "billion": 9}
_SCALED = re.compile(rf"((?<![\d.])[\d.]*\d|(?<![a-z])[a-z]+) ?({'|'.join(_SCALES)})(?![a-z])")
_RELATIVE = re.compile(r"\b(tomorrow|ago|next|(yester|mon|tues|wednes|thurs|fri|satur|sun)day)\b")
_STEM = 5  # Words that share so many first letters count as one.


def ungrounded(
    arguments: Mapping[str, Any], schema: Mapping[str, Any], messages: Sequence[Message]
) -> list[str]:
    """The keys of the arguments with a string or a number that no message holds."""
    given = _Given("\n".join(_sources(messages)))
    return [key for key, value in arguments.items() if not given.has(value, _at(schema, key))]


def _sources(messages: Sequence[Message]) -> Iterator[str]:
    """The model's own words count once the user has answered them. An error may echo its call."""
    answered = False
    for message in reversed(messages):
        if not message.get("is_error"):
            answered |= message["role"] == "user"
            if answered or message["role"] != "assistant":
                yield message["content"]


def _at(schema: Any, key: str) -> Any:
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    return properties.get(key) if isinstance(properties, Mapping) else None


def _folded(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _numbers(text: str) -> set[Decimal]:
    """Each number in `text` by every reading: 1,200 is also 1 and 200, and 5% is also 0.05."""
    joined, words = _THOUSANDS.sub("", text), _WORD.findall(text)
    found = {*map(Decimal, (*_NUMBER.findall(joined), *filter(str.isdecimal, words)))}
    named = [_NAMED.get(word, 0) for word in words]
    found.update(Decimal(_NAMED[word]) for word in words if word in _NAMED)
    found.update(Decimal(a + b) for a, b in pairwise(named) if 0 < b < 20 <= a)
    for number, scale in _SCALED.findall(joined):
        if _NUMBER.fullmatch(number := str(_NAMED.get(number, 1 if number == "a" else number))):
            found.add(Decimal(number).scaleb(_SCALES[scale]))
    return found


class _Given:
    """The words and numbers of a conversation."""

    def __init__(self, text: str) -> None:
        self._text = _folded(text)
        words = _WORD.findall(self._text)
        self._stems = {word[:_STEM] for word in words}
        self._initials = {word.lower() for word in re.findall(r"\b[A-Z]{2,}\b", text)}
        self._numbers = _numbers(self._text)
        months = {word[:3] for word in words}
        self._months = {n for n, name in enumerate(_MONTHS.split(), 1) if name in months}

    def has(self, value: Any, schema: Any) -> bool:
        schema = schema if isinstance(schema, Mapping) else {}
        if value is None or isinstance(value, bool):
            return True
        if value in (schema.get("default"), schema.get("const")):
            return True
        if isinstance(value, Mapping):
            return all(self.has(item, _at(schema, key)) for key, item in value.items())
        if isinstance(value, list):
            return all(self.has(item, schema.get("items")) for item in value)
        if isinstance(value, int | float):
            return Decimal(str(value)).copy_abs() in self._numbers
        return self._has_text(_folded(str(value)).strip())

    def _has_text(self, text: str) -> bool:
        if date := _DATE.match(text):
            return self._has_date(*(int(part) for part in date.groups()[1:] if part))
        if time := _TIME.fullmatch(text):
            hour, minute = map(int, time.groups())
            hours = {hour, hour % 12 or 12}
            return bool(hours & self._numbers) and (not minute or minute in self._numbers)
        words = _WORD.findall(text.partition(", ")[0])  # What follows qualifies it: Paris, France.
        if text in ("true", "false") or "".join(word[0] for word in words) in self._initials:
            return True
        if any(word.isdecimal() and Decimal(word) not in self._numbers for word in words):
            return False
        if _ADDRESS.fullmatch(text):  # Half of an address is another address.
            return all(self._has_word(word) for word in words if word not in _SCHEME)
        return 2 * sum(map(self._has_word, words)) >= len(words)

    def _has_date(self, one: int, other: int) -> bool:
        """A month and a day, in either order. The year often goes without saying."""
        if _RELATIVE.search(self._text) and _DATE.search(self._text):
            return True  # It may have been worked out from the date that was given.
        orders = (one, other), (other, one)
        return any(d in self._numbers and m in self._numbers | self._months for m, d in orders)

    def _has_word(self, word: str) -> bool:
        """Not every script puts spaces between its words."""
        if word.isdecimal() or {word[:_STEM], f"{word}s", word.removesuffix("s")} & self._stems:
            return True
        return not word.isascii() and word in self._text
