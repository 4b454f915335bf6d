"""Keeps a past call from closing its own parameter, or forging another.

The mask never lets a model write such a call, but a given history can hold one. Even a delimiter
that is a token is altered: spelled with ordinary tokens, it still reads like the real one.
"""

from collections.abc import Callable, Mapping
from typing import Any

from masking.formats.call_format import CallFormat
from masking.formats.filling import Message
from masking.formats.writer import NEEDS_WRAPPING, ends_key, ends_name, value_literals


class PastCalls:
    """Alters the calls that one format can't write."""

    def __init__(self, format: CallFormat) -> None:
        self._format = format

    def writable(self, message: Message) -> Message:
        """A normalised message, with each of its calls as the format can write it."""
        if "tool_calls" not in message:
            return message
        calls = [{**c, "function": self._function(**c["function"])} for c in message["tool_calls"]]
        return {**message, "tool_calls": calls}

    def _function(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        name = self._without(name, lambda text: ends_name(self._format, text))
        if self._format.parameters:
            arguments = {self._key(k, False): self._parameter(v) for k, v in arguments.items()}
        return {"name": name, "arguments": arguments}

    def _key(self, key: str, nested: bool) -> str:
        return self._without(key, lambda text: ends_key(self._format, text, nested=nested))

    def _without(self, name: str, find_end: Callable[[str], str | None]) -> str:
        """A name with an underscore in place of whatever would end it."""
        while (end := find_end(name)) and end != "_":
            name = name.replace(end, "_")
        return name

    def _parameter(self, value: Any) -> Any:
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
        value = self._broken(value, closers, before[-1:] if before[-1:].isspace() else "")
        if (before, after) == parameters.wrapped_string and not NEEDS_WRAPPING.search(
            value.replace("<", "")
        ):  # The template can't see a hidden bracket, so it wouldn't wrap this one.
            string = parameters.string
            return before.removeprefix(string.before) + value + after.removesuffix(string.after)
        return value

    def _broken(self, value: Any, closers: list[str], lead: str = "") -> Any:
        """`value` with a backslash in each closer that it holds, as in `<\\/parameter>`."""
        if isinstance(value, Mapping):
            return {
                self._broken(self._key(key, True), closers): self._broken(item, closers)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._broken(item, closers) for item in value]
        if isinstance(value, str) and any(closer in lead + value for closer in closers):
            assert self._format.parameters
            for text in map(str.strip, [*closers, self._format.parameters.before_key]):
                value = value.replace(text, f"{text[0]}\\{text[1:]}") if text else value
        return value
