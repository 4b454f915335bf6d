"""Finds a raw string that can't be told from the format's own markup.

    <parameter=path>\\na.txt</parameter>\\n<parameter=body>\\nhi\\n</parameter>

The first closer lacks its line break, so `path` runs on through `hi`. No grammar can prevent that,
since a raw string may hold anything. But the markup that it has swallowed gives it away.
"""

import re
from collections.abc import Iterator
from typing import Any

import regex

from masking.constraint.scanner import loosely
from masking.formats.call_format import CallFormat, Parameters, ValueLiterals
from masking.schema.shapes import Node


class Overruns:
    """Checks the strings of a format that writes its arguments one by one."""

    def __init__(self, form: CallFormat, given: Parameters) -> None:
        self._given, self._opener = given, form.opener
        self._raw = given.scalars.escapes == "none"
        self._closer = given.scalars.quote or given.string.after
        self._nested_closer = form.notation.quote if form.notation.escapes == "none" else ""
        befores = (given.string, given.other, *dict(given.typed).values())
        value = "|".join(re.escape(literals.before) for literals in befores)
        if given.scalars.quote:  # The next string's opening quote is taken for this one's closer.
            value = rf"(?:{value})\[*\Z"
        start = re.escape(given.before_key.strip() or given.between)
        self._parameter = re.compile(rf"{start}\s*([^\n<>,]{{1,256}}?)(?:{value})")
        # The turn may end after a call's end. If a sentence goes on there, that end was a quote.
        ends = [_loosely(form.after_arguments + form.after_calls) + r"(?=\s*(?:[<\n]|\Z))"]
        if form.between_calls is not None:
            ends.append(_loosely(form.after_arguments + form.between_calls + form.before_name))
        self._end_of_call = re.compile("|".join(ends))
        self._end_is_markup = bool(re.search(r"[<\[].*\w", form.after_arguments + form.after_calls))

    def problem(self, arguments: dict[str, Any], root: Node, written: str) -> str | None:
        """What to tell the model, if an argument that it has `written` may not be what it meant."""
        wrapped = self._given.wrapped_string
        for key, value in arguments.items():
            if wrapped and isinstance(value, str) and key + wrapped.before in written:
                closer, spoilt = wrapped.after, self._is_spoilt_in(wrapped, value)
            elif isinstance(value, str):
                closer = self._closer
                spoilt = self._raw and self._is_spoilt(key, value, root)
            else:
                closer = self._nested_closer
                spoilt = bool(closer) and any(self._lost_quote(t, closer) for t in _strings(value))
            if spoilt:
                return (
                    f"The value of {key!r} can't be told from the call's own markup. A value ends "
                    f"with exactly {closer!r}, and can't hold that or the markup around it."
                )
        return None

    def _is_spoilt(self, key: str, text: str, root: Node) -> bool:
        given = self._given
        for found in self._parameter.finditer(text):
            # Without a tag before it, any word and a colon would look like a parameter.
            if given.before_key.strip() or any(node.shapes for node in root.at(found[1])):
                return True
        for found in self._end_of_call.finditer(text) if self._end_is_markup else ():
            before = text[: found.start()].rstrip()
            quoted = self._opener and self._opener in before
            if not quoted or before.endswith(f"</{key}>") or _ends_like(before, self._closer):
                return True
        if given.scalars.quote:
            return self._lost_quote(text, self._closer)
        wrapped = given.wrapped_string
        return _is_cut_element(text, self._closer) or bool(wrapped and self._is_bare(text, wrapped))

    def _is_spoilt_in(self, wrapper: ValueLiterals, text: str) -> bool:
        """In a wrapper such as CDATA, markup is data unless it follows nearly the wrapper's end."""
        end = wrapper.after.removesuffix(self._given.string.after)
        markup = [*self._parameter.finditer(text), *self._end_of_call.finditer(text)]
        befores = (text[: found.start()].rstrip() for found in markup)
        return wrapper.before in text or any(
            _ends_like(before, wrapper.after) or re.search(rf"{re.escape(end)}\S{{0,40}}\Z", before)
            for before in befores
        )

    def _lost_quote(self, text: str, quote: str) -> bool:
        """Whether `text` holds nearly a quote and ends where the next string would start."""
        if len(quote) < 3 or not text.endswith((",", ":", "[", "{", ", ", ": ")):
            return False
        return bool(regex.search(rf"{_nearly(quote)}[,\]}}]", text))

    def _is_bare(self, text: str, wrapped: ValueLiterals) -> bool:
        """Whether `text` is in a wrapper, such as CDATA, whose start is a little off."""
        start = wrapped.before.removeprefix(self._given.string.before)
        end = wrapped.after.removesuffix(self._given.string.after)
        return text.endswith(end) and bool(regex.match(_nearly(start), text))


def _loosely(literal: str) -> str:
    return loosely(literal.strip()).decode().removeprefix(r"\s*")


def _nearly(literal: str) -> str:
    """Matches `literal` with at most one character added, dropped or changed."""
    return rf"(?:{re.escape(literal.strip())}){{e<=1}}"


def _ends_like(text: str, closer: str) -> bool:
    return bool(regex.search(rf"{_nearly(closer)}\Z", text[-len(closer) - 1 :]))


def _is_cut_element(text: str, closer: str) -> bool:
    """Whether `text` is XML that ends inside an element whose end tag is the value's closer."""
    tag = re.fullmatch(r"\s*</([^<>]+)>\s*", closer)
    if not tag or not text.lstrip().startswith("<"):
        return False
    last = text.rpartition(f"</{tag[1]}>")[2]
    return bool(re.search(rf"(?m)(?:^[ \t]*|>)<{re.escape(tag[1])}(?:\s[^<>]*)?(?<!/)>\s*\S", last))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
