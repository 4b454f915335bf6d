"""Tells a value that the user stated from one that a model would have to invent."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stated:
    """Stands for a required value that a wish left out. It may be any that is in `text`."""

    text: str

    @classmethod
    def besides(cls, wish: Any, request: str) -> "Stated":
        """What the wish has taken from the request is no value for another key."""
        for word in sorted(_words(wish), key=len, reverse=True):
            request = _whole(word).sub("\0", request) if word else request
        return cls(request)

    def admits(self, value: Any) -> bool:
        words = list(_words(value))
        return bool(words) and all(word and _whole(word).search(self.text) for word in words)


def _words(value: Any) -> Iterator[str]:
    """Each string and number as text. A boolean or a null is never stated, and is empty."""
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _words(each)
    else:
        is_text = isinstance(value, str | int | float) and not isinstance(value, bool)
        yield str(value).strip() if is_text else ""


def _whole(word: str) -> re.Pattern[str]:
    """Neither 5 nor 50 stands in 50.5, nor 5 in -5."""
    return re.compile(rf"(?<![\w-])(?<!\d[.,]){re.escape(word)}(?!\w|[.,]\d)", re.IGNORECASE)
