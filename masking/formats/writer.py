"""Writes calls in a format, and escapes the text that the format would misread."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from masking.formats.call_format import (
    ID,
    ID_LENGTH,
    NAME,
    NUMBER,
    SLOT,
    CallFormat,
    Notation,
    Parameters,
    ValueLiterals,
)

_TYPES = {bool: "boolean", type(None): "null", list: "array", dict: "object"}
NEEDS_WRAPPING = re.compile("[<&\n]")
"""Finds what makes a string a `wrapped_string`."""


class Call(NamedTuple):
    """A call to write. Its id matters only to a format that writes it."""

    name: str
    arguments: Mapping[str, Any]
    id: str = "0" * ID_LENGTH


def write_calls(format: CallFormat, calls: Sequence[Call]) -> str:
    """The text from `before_calls` through `after_calls`."""
    written = [_call(format, call, n) for n, call in enumerate(calls, format.first_number)]
    return format.before_calls + (format.between_calls or "").join(written) + format.after_calls


def write_value(value: Any, notation: Notation) -> str:
    """Any JSON value in a notation."""
    if isinstance(value, str):
        return _string(value, notation)
    if value is None or isinstance(value, bool):
        return {None: notation.null, True: notation.true, False: notation.false}[value]
    if isinstance(value, Mapping):
        members = (
            (key if notation.bare_keys else _item(key, notation))
            + notation.colon
            + _item(item, notation)
            for key, item in value.items()
        )
        return "{" + notation.comma.join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + notation.comma.join(_item(item, notation) for item in value) + "]"
    return json.dumps(value)


def value_literals(parameters: Parameters, value: Any) -> ValueLiterals:
    """The text on both sides of `value`, where it is a parameter."""
    if not isinstance(value, str):
        return dict(parameters.typed).get(_TYPES.get(type(value), "number"), parameters.other)
    wrapped = parameters.wrapped_string
    return wrapped if wrapped and NEEDS_WRAPPING.search(value) else parameters.string


def name_end(format: CallFormat) -> re.Pattern[str]:
    """Finds the text in a tool's name that would be read as the name's end."""
    before_key = format.parameters.before_key if format.parameters else ""
    return _any_delimiter(format, format.after_name + before_key, format.no_arguments or "")


def key_end(format: CallFormat, *, nested: bool = False) -> re.Pattern[str]:
    """Finds the text in an argument's key that would be read as the key's end."""
    parameters, notation = format.parameters, format.notation
    if parameters is None or (nested and not notation.bare_keys):
        return _any_delimiter(format)
    if nested:
        return _any_delimiter(format, notation.colon, notation.comma, "}")
    bare = () if parameters.before_key else (parameters.between, format.after_arguments)
    return _any_delimiter(format, parameters.string.before, parameters.other.before, *bare)


def key_quotes(notation: Notation) -> list[str]:
    """The quotes that are no part of a key, where the format writes keys without any."""
    return list(dict.fromkeys([notation.quote, '"', "'"]))


def not_in_keys(format: CallFormat) -> list[str]:
    """The texts that no undeclared parameter's key holds: its delimiters, and other markup."""
    given = format.parameters
    assert given
    values = [given.string, given.other, given.wrapped_string, *dict(given.typed).values()]
    ends = [literals.before for literals in values if literals]
    if not given.before_key.strip():
        ends += [given.between, format.after_arguments, *"\"'()[]{}<>"]
    marks = [delimiter(format, end.lstrip() or end) for end in ends if end]
    markup = [given.before_key.strip(), given.string.after.strip(), given.scalars.quote]
    return [*marks, *filter(None, markup), *format.tags, "\n"]


def before_slot(literal: str) -> str:
    """The start of `literal` that is the same in every call."""
    return SLOT.split(literal, maxsplit=1)[0]


def delimiter(format: CallFormat, literal: str) -> str:
    """The start of `literal` at which a name before it ends.

    That is its first tag, or else its first character with any `NUMBER` that follows.
    """
    tags = (tag for tag in format.tags if literal.startswith(tag))
    first = re.match(rf"</[^<>]*>|.?(?:{NUMBER})?", literal, re.DOTALL)
    assert first
    return max(tags, key=len, default=first[0])


def _any_delimiter(format: CallFormat, *literals: str) -> re.Pattern[str]:
    each = (re.escape(delimiter(format, literal)) for literal in literals if literal)
    return re.compile("|".join(each).replace(NUMBER, r"\d") or "(?!)")


def _call(format: CallFormat, call: Call, number: int) -> str:
    def filled(literal: str) -> str:
        return literal.replace(NUMBER, str(number)).replace(ID, call.id).replace(NAME, call.name)

    start, parameters = filled(format.before_name) + call.name, format.parameters
    if parameters is None:
        arguments = write_value(call.arguments, format.notation)
    elif call.arguments:
        each = (_parameter(parameters, format.notation, *pair) for pair in call.arguments.items())
        arguments = parameters.between.join(each)
    else:
        return start + filled(format.no_arguments or "")
    return start + filled(format.after_name) + arguments + filled(format.after_arguments)


def _parameter(parameters: Parameters, nested: Notation, key: str, value: Any) -> str:
    before, after = value_literals(parameters, value)
    notation = nested if isinstance(value, Mapping | list | tuple) else parameters.scalars
    return parameters.before_key + key + before + write_value(value, notation) + after


def _item(value: Any, notation: Notation) -> str:
    """A value in an array or object. Python's `repr` chooses a string's quotes by its content."""
    is_python = isinstance(value, str) and notation.escapes == "python"
    return repr(value) if is_python else write_value(value, notation)


def _string(text: str, notation: Notation) -> str:
    quote = notation.quote
    if notation.escapes == "json":
        text = json.dumps(text, ensure_ascii=False)[1:-1]
    elif notation.escapes == "python":
        text = text.replace("\\", "\\\\").replace(quote, "\\" + quote)
        text = text.replace("\n", "\\n").replace("\r", "\\r")
    return quote + text + quote


class PastCalls:
    """Rewrites a history's calls so that none can close its own parameter or forge another.

    The mask never lets a model write such a call, but a given history can hold one. Even a
    delimiter that is a token is altered: spelled with ordinary tokens, it still reads like one.
    """

    def __init__(self, format: CallFormat) -> None:
        self._format, self._name_end = format, name_end(format)
        self._key_end, self._nested_key_end = key_end(format), key_end(format, nested=True)

    def writable(self, message: dict[str, Any]) -> dict[str, Any]:
        """A normalised message, with each of its calls as the format can write it."""
        if "tool_calls" not in message:
            return message
        calls = [{**c, "function": self._function(**c["function"])} for c in message["tool_calls"]]
        return {**message, "tool_calls": calls}

    def quoted(self, message: dict[str, Any]) -> dict[str, Any]:
        """An escaped message, with the format's quotes around each bare key that needs them.

        This comes after escaping, since a quote may be a token.
        """
        if "tool_calls" not in message or not self._format.notation.bare_keys:
            return message
        calls = []
        for call in message["tool_calls"]:
            arguments = self._with_quotes(call["function"]["arguments"])
            calls.append({**call, "function": {**call["function"], "arguments": arguments}})
        return {**message, "tool_calls": calls}

    def _with_quotes(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._with_quotes(item) for item in value]
        if not isinstance(value, Mapping):
            return value
        notation, needs_quotes = self._format.notation, self._nested_key_end.search
        return {
            _string(key, notation) if needs_quotes(key) else key: self._with_quotes(item)
            for key, item in value.items()
        }

    def _key(self, key: str) -> str:
        """A parameter's key, altered only where it holds markup that could start another."""
        assert self._format.parameters
        if self._format.notation.bare_keys:
            return str(self._escaped(key, [self._format.notation.quote]))
        if not self._format.parameters.before_key.strip():
            return json.dumps(key, ensure_ascii=False) if self._key_end.search(key) else key
        return _without(self._key_end, key) if re.search("[<\n]", key) else key

    def _function(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._format.parameters:
            arguments = {self._key(k): self._value(v) for k, v in arguments.items()}
        return {"name": _without(self._name_end, name), "arguments": arguments}

    def _value(self, value: Any) -> Any:
        parameters = self._format.parameters
        assert parameters
        before, after = value_literals(parameters, value)
        notation = parameters.scalars if isinstance(value, str) else self._format.notation
        closers = [notation.quote] if notation.escapes == "none" and notation.quote else []
        if any(character.isalpha() for character in after):
            closers.append(after.rstrip())
        elif len(after) == 1 and isinstance(value, str):  # No backslash fits into one character.
            return value.replace(after, f"\\x{ord(after):02x}")
        elif after:  # A mere quote closes a value only with what follows it.
            closers += [after + parameters.between, after + self._format.after_arguments]
        value = self._escaped(value, closers, before[-1:] if before[-1:].isspace() else "")
        if (before, after) == parameters.wrapped_string and not NEEDS_WRAPPING.search(
            value.replace("<", "")
        ):  # The template can't see a hidden bracket, so it wouldn't wrap this one.
            string = parameters.string
            return before.removeprefix(string.before) + value + after.removesuffix(string.after)
        return value

    def _escaped(self, value: Any, closers: list[str], lead: str = "") -> Any:
        """`value` with a backslash in each closer that it holds, as in `<\\/parameter>`."""
        if isinstance(value, Mapping):
            return {self._escaped(k, closers): self._escaped(v, closers) for k, v in value.items()}
        if isinstance(value, list):
            return [self._escaped(item, closers) for item in value]
        if isinstance(value, str) and any(closer in lead + value for closer in closers):
            assert self._format.parameters
            for text in map(str.strip, [*closers, self._format.parameters.before_key]):
                value = value.replace(text, f"{text[0]}\\{text[1:]}") if text else value
        return value


def _without(ending: re.Pattern[str], name: str) -> str:
    """A name with an underscore in place of whatever would end it."""
    while (found := ending.search(name)) and found[0] != "_":
        name = name.replace(found[0], "_")
    return name
