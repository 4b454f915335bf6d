"""Telling a client's rewriting of a past call from an edit to it.

Claude Code sends calls back as it has normalised them. Such a call did what the model wrote, so the
model may go on seeing its own, which is what the cache holds.
"""

import re
from typing import Any

from masking.tools.catalog import Catalog

_TIDIED = ("Bash", "Edit", "Write")
_CD = re.compile(r"cd [^&;|\n]+ && ")  # Claude Code drops it if that is the working folder.


def is_rewrite(catalog: Catalog, name: str, written: dict[str, Any], sent: dict[str, Any]) -> bool:
    """Whether the arguments that a client `sent` back mean those that the model had `written`."""
    if changed := sent.keys() ^ written.keys():
        schema = catalog.tools[catalog.index[name]].parameters if name in catalog.index else {}
        for key in changed:
            match schema.get("properties", {}).get(key):
                case {"default": default} if _same(default, (written | sent)[key]):
                    continue
            return False
    return all(
        _same(written[key], sent[key]) or _is_tidied(name, written[key], sent[key])
        for key in sent.keys() & written.keys()
    )


def _same(one: Any, other: Any) -> bool:
    """As JSON values: 2.0 is 2, as a client in JavaScript sends it back, but true isn't 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _is_tidied(name: str, written: Any, sent: Any) -> bool:
    if not (name in _TIDIED and isinstance(written, str) and isinstance(sent, str)):
        return False
    moved = _CD.match(written) if name == "Bash" else None
    forms = (written, written[moved.end() :]) if moved else (written,)
    return _lines(sent) in map(_lines, forms)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]
