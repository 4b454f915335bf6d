"""Keeps untrusted text from becoming markup on its way through a chat template.

Before rendering, every bracket in untrusted text is swapped for a stand-in. Whatever the template
then trims, joins or searches, each marker in its output is one that it wrote itself. The brackets
are swapped back after the output has been cut at those markers.

The stand-ins are lone surrogates. Valid text has none, and they are replaced in text that does,
so they can't be forged.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

_STAND_INS = {"<": "\udbf0", ">": "\udbf1", "[": "\udbf2", "]": "\udbf3"}
_GAP = "\udbf4"  # Stands for nothing, and breaks up a marker that has no brackets.
BOOKMARKS = ("\udbf5", "\udbf6")
"""Two more that stand for nothing, to find a place in a template's output."""

_MEANINGS = {v: k for k, v in _STAND_INS.items()} | dict.fromkeys((_GAP, *BOOKMARKS), "")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_STAND_IN = re.compile(r"\\u(dbf[0-6])")


class Escaper:
    """Hides a tokenizer's `markers`, and any text in angle brackets, which may be a tag.

    Args:
        tags: those that an assistant's text keeps.
    """

    def __init__(self, markers: Collection[str], tags: Collection[str]) -> None:
        self._tags = any_of(tags)
        ends = {character for marker in (*markers, "<>") for character in (marker[0], marker[-1])}
        self._brackets = [pair for pair in _STAND_INS.items() if pair[0] in ends]
        bare = [re.escape(m) for m in markers if not (m[0] in _STAND_INS or m[-1] in _STAND_INS)]
        self._bare = re.compile("|".join([*bare, _ESCAPED_STAND_IN.pattern]))
        self._markers = "\n".join(markers)

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        """A normalised message, hidden. An assistant's text keeps its tags: they are its own."""
        hidden: dict[str, Any] = self.data({**message, "content": ""})
        if message["role"] == "assistant":
            parts = self._tags.split(message["content"])
            parts[::2] = map(self.text, parts[::2])
            hidden["content"] = "".join(parts)
        else:
            hidden["content"] = self.text(message["content"])
        return hidden

    def text(self, text: str) -> str:
        """Text that a template may write between brackets of its own, hidden."""
        hidden, word = self._hide(text), text.strip()
        if word and word in self._markers:
            return hidden.replace(word, word[0] + _GAP + word[1:])
        return hidden

    def data(self, value: Any) -> Any:
        """A copy of JSON-like data with every key and string hidden."""
        if isinstance(value, str):
            return self._hide(value)
        if isinstance(value, Mapping):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return value

    def _hide(self, text: str) -> str:
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)
        for bracket, stand_in in self._brackets:
            text = text.replace(bracket, stand_in)
        return self._bare.sub(lambda found: found[0][0] + _GAP + found[0][1:], text)


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Matches the longest of `texts` that fits, as group 1."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def restore_stand_ins(rendered: str) -> str:
    """Restore the stand-ins that a template wrote with `repr` or as ASCII-only JSON."""
    return _ESCAPED_STAND_IN.sub(lambda found: chr(int(found[1], 16)), rendered)


def reveal(hidden: str) -> str:
    """The text that `hidden` stands for."""
    for stand_in, meaning in _MEANINGS.items():
        hidden = hidden.replace(stand_in, meaning)
    return hidden
