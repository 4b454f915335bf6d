"""Reads JSON as models write it without a mask: unfinished, or with Python's or JavaScript's slips.

A value that the text leaves unfinished is `Open`. An unfinished key or number is left out, since
its next character could change it.
"""

import re
from typing import Any

_BLANK = re.compile(r"(?:\s|(?://|#)[^\n]*\n|/\*.*?\*/)*", re.DOTALL)
_STRING = re.compile(r"""(["'])((?:(?!\1)[^\\]|\\.)*+)(\1?)""", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))", re.DOTALL)
_ESCAPED = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_FOREIGN_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|u\{)")
_HALF_A_CHARACTER = re.compile(r"(?:\\u[0-9a-fA-F]{0,3}|\\u[dD][89abAB]..|\ufffd)\Z")
_BARE_KEY = re.compile(r"[\w$.-]+")
_BARE = {
    "": re.compile(r"\S*"),
    "]": re.compile(r"[^,\]})\n]*"),
    "}": re.compile(r"(?:[^,\]}\n]|(?<=\d),(?=\d))*"),  # 1,000 is one value where a key must come.
}
# A comment takes the rest of its line. `Apt #5` and `7 // 2}` hold none.
_COMMENT = re.compile(r"\s(?:(?://|#\s).*\n|/\*.*\*/\s*\Z)")
_NUMBER_OR_LIST = re.compile(r"(?<=\d),0\d")  # [1,000] is neither [1, 0] nor surely [1000].

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "MISSING"})()
"""In place of a value of which nothing is certain yet."""


class Unreadable(Exception):
    """The text is no value, however it goes on."""


class Bare(str):
    """A value without quotes, as it was written: `5.0`, `True`, `Oslo` or `1500*2`."""


class Open:
    """A string, an array or an object that may go on."""


class OpenString(Open, str):
    pass


class OpenArray(Open, list[Any]):
    pass


class OpenObject(Open, dict[str, Any]):
    pass


def read(text: str, *, final: bool) -> tuple[Any, str]:
    """The first value in `text`, and what follows it.

    Args:
        final: the model has stopped, so the text's end stands for any missing brackets.
    """
    reader = _Reader(text, final)
    try:
        return reader.value(""), text[reader.at :]
    except RecursionError:
        raise Unreadable from None


def finished(value: Any) -> int:
    """How many values are complete, counting those inside others."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(map(finished, inner)) + (value is not MISSING and not isinstance(value, Open))


def last(value: Any) -> Any:
    """The value that was read last."""
    while isinstance(value, OpenArray | OpenObject) and value:
        *_, value = value.values() if isinstance(value, dict) else value
    return value


class _Reader:
    def __init__(self, text: str, final: bool) -> None:
        self._text, self._final, self.at = text, final, 0

    def value(self, closer: str) -> Any:
        """The next value, inside the array or object that `closer` would end."""
        if not (first := self._peek()):
            return MISSING
        if first in "{[(":
            self.at += 1
            return self._object() if first == "{" else self._array()
        if first in "\"'":
            return self._string()
        text = self._match(_BARE[closer])[0]
        if not self._final and self._text[self.at :] in ("", "," * text[-1:].isdigit()):
            self.at = len(self._text)
            return MISSING
        if not text or _NUMBER_OR_LIST.match(self._text, self.at):
            raise Unreadable
        return Bare(_COMMENT.sub("", text + "\n" * self._text.startswith("\n", self.at)).strip())

    def _object(self) -> Any:
        """Until it is closed, a key that comes twice leaves all of it uncertain."""
        members, repeats = OpenObject(), False
        while self._goes_on("}", started=bool(members)):
            key = self._key()
            value = self.value("}") if isinstance(key, str) else MISSING
            if value is MISSING and self._final:
                raise Unreadable
            repeats |= key in members
            if value is not MISSING:
                members.setdefault(key, value)
            if value is MISSING or isinstance(value, Open):
                return MISSING if repeats else members
            if members[key] != value:
                raise Unreadable
        return dict(members) if self._closes("}") else MISSING if repeats else members

    def _array(self) -> Any:
        items = OpenArray()
        while self._goes_on("])}", started=bool(items)):
            if (item := self.value("]")) is MISSING:
                return items
            items.append(item)
            if isinstance(item, Open):
                return items
        return list(items) if self._closes("])") else items

    def _key(self) -> Any:
        key = self._string() if self._peek() in "\"'" else self._match(_BARE_KEY)[0]
        if isinstance(key, Open) or not (mark := self._peek()):
            return MISSING
        if mark not in ":=":
            raise Unreadable
        self.at += 1
        return key

    def _string(self) -> Any:
        _, content, closed = self._match(_STRING).groups()
        if not closed and self._final:  # It may have swallowed the brackets after it.
            raise Unreadable
        if not closed and (self.at < len(self._text) or _HALF_A_CHARACTER.search(content)):
            self.at = len(self._text)
            return MISSING
        if _has_two_readings(content):
            raise Unreadable
        text = _ESCAPE.sub(_unescaped, content)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return text if closed else OpenString(text)

    def _goes_on(self, closers: str, *, started: bool) -> bool:
        """Move to the next member, if there is one."""
        if started and self._peek() == ",":
            self.at += 1
            if self._final and not self._peek():  # More was to come.
                raise Unreadable
        elif started and self._peek() not in closers:
            raise Unreadable
        return self._peek() not in closers

    def _closes(self, closers: str) -> bool:
        """Move past a closing bracket. An outer one stands for a missing inner one."""
        mark = self._peek()
        self.at += bool(mark and mark in closers)
        return bool(mark or self._final)

    def _peek(self) -> str:
        """The next character that is no whitespace or comment. It is empty at the text's end."""
        self._match(_BLANK)
        if re.fullmatch(r"/|(?://|#)[^\n]*|/\*.*", self._text[self.at :], re.DOTALL):
            self.at = len(self._text)
        return self._text[self.at : self.at + 1]

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self._text, self.at)):
            raise Unreadable
        self.at = found.end()
        return found


def _has_two_readings(content: str) -> bool:
    r"""Where one backslash stands for itself, as in `C:\Users\name`, the others may too."""
    escapes = list(_ESCAPE.finditer(content))
    strays = [each for each in escapes if each[2] and each[2] not in _ESCAPED]
    is_foreign = any(_FOREIGN_ESCAPE.match(content, each.start()) for each in strays)
    return bool(strays) and (is_foreign or any(each[2] in set("\\bfnrt") for each in escapes))


def _unescaped(escape: re.Match[str]) -> str:
    """As in Python, a backslash that starts no escape stands for itself."""
    return chr(int(escape[1], 16)) if escape[1] else _ESCAPED.get(escape[2], escape[0])
