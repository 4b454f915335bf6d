"""Keeping the values that are bound to a tool out of what the model reads."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus

from pydantic import BaseModel, SecretStr

from masking.tools.signatures import bindings

_DISTINCT = 8  # A shorter text, such as "news", would turn up by chance.
_SHORTEST_SECRET = 4
_SECRET = re.compile(
    "(api|access|private)[-_]?key|token(?!iz)|secret|passw|auth(?!or(?!iz))|credential|cookie|dsn",
    re.I,
)
# A parameter of such a name holds a secret too, unless the rest of its path says what else it is.
_LIKELY_SECRET = re.compile("key|header", re.I)
_ORDINARY = re.compile(
    r"key_?(word|space|col|field|name|prefix)|\.(accept|content-|user-agent)|^(sort|order|group"
    r"|primary|foreign|partition|join|unique|index|id|cache|object|project|issue)(_?by)?_?key"
    r"|^(csv|column|table)_?header",
    re.I,
)


class _Bound(NamedTuple):
    spelling: str
    name: str
    in_results: bool


class Redaction:
    """Puts a parameter's name in place of its value: any in an error, and a secret in a result."""

    def __init__(self, tool: Any) -> None:
        found = set()
        for name, value in bindings(tool):
            for path, text in _texts(name, value):
                is_secret = _is_secret(name, path)
                if len(text) >= (_SHORTEST_SECRET if is_secret else _DISTINCT):
                    in_results = is_secret and len(text) >= _DISTINCT
                    found |= {_Bound(one, name or "hidden", in_results) for one in _spellings(text)}
        self._bound = sorted(found, key=lambda one: (-len(one.spelling), one))

    def __call__(self, text: str, is_error: bool) -> str:
        for spelling, name, in_results in self._bound:
            if spelling in text and (is_error or in_results):
                edge = r"(?!\B\w)" if len(spelling) < _DISTINCT else ""  # Not inside a word.
                text = f"<{name}>".join(re.split(f"{edge}{re.escape(spelling)}{edge}", text))
        return text


def _is_secret(name: str, path: str) -> bool:
    return bool(
        _SECRET.search(path) or (_LIKELY_SECRET.search(name) and not _ORDINARY.search(path))
    )


def _spellings(text: str) -> set[str]:
    quoted = repr(text), json.dumps(text, ensure_ascii=False)
    return {text, quote(text), quote_plus(text), *(one[1:-1] for one in quoted)}


def _texts(path: str, value: object, depth: int = 3) -> Iterator[tuple[str, str]]:
    """Each string in a bound value with its path, and the token of "Bearer token"."""
    if isinstance(value, SecretStr):
        path, value = f"{path}.secret", value.get_secret_value()
    elif isinstance(value, bytes):
        value = value.decode(errors="replace")
    elif isinstance(value, BaseModel):
        value = vars(value)
    elif dataclasses.is_dataclass(value):
        value = {one.name: getattr(value, one.name, None) for one in dataclasses.fields(value)}
    if isinstance(value, str) and len(value) < 10_000:
        text = value.encode(errors="backslashreplace").decode()
        yield from ((path, text), (path, text.removeprefix("Bearer ").removeprefix("Basic ")))
    elif depth and isinstance(value, dict | list | tuple) and len(value) < 100:  # Else it is data.
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(f"{path}.{key}", inner, depth - 1)
