"""Probes a chat template: renders made-up messages, and compares the outputs."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from masking.errors import MaskingError
from masking.formats.template import Message, Template, TemplateFailure
from masking.formats.writer import Call
from masking.tokenizer.encoder import any_of
from masking.tokenizer.vocabulary import common_start

QUESTION, FOLLOWUP, REPLY = "probe_question", "probe_followup", "probe_answer"
THOUGHT, OUTPUT = "probe_thought", "probe_result"
CALL = Call("probe_tool", {"probe_key": "probe_value"}, "probeIdAa")

SYSTEM: Message = {"role": "system", "content": "probe_system"}
USER: Message = {"role": "user", "content": QUESTION}
NEXT_USER: Message = {"role": "user", "content": FOLLOWUP}
ANSWER: Message = {"role": "assistant", "content": REPLY}

_SCHEMA_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", int: "integer"}
_TAG = r"</?[^\s<>][^<>\n]*>?"  # A probe's word can cut a tag short, as in `<function=`.


class Unreadable(MaskingError):
    """What a template writes doesn't fit a `CallFormat`."""


def tool_for(call: Call) -> dict[str, Any]:
    """A tool for which `call` is valid, since a template may look an argument's type up."""
    properties = {
        key: {"type": _SCHEMA_TYPES.get(type(value), "number"), "description": "A key."}
        for key, value in call.arguments.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": call.name, "description": "A probe.", "parameters": parameters}
    return {"type": "function", "function": function}


def exchange(*calls: Call, **fields: Any) -> list[Message]:
    """The message that makes `calls`, and a result for each."""
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments, id in calls
    ]
    results = [{"role": "tool", "content": OUTPUT, "tool_call_id": call.id} for call in calls]
    return [{"role": "assistant", "content": "", "tool_calls": made, **fields}, *results]


TOOL = tool_for(CALL)


class Probe:
    """Renders made-up conversations with one template.

    Texts are compared in *units*, so that `<think>` and `</think>` have nothing in common. A unit
    is a marker with the word that follows it, a word, or any other character. A *marker* is an
    added token, or text in the shape of a tag.

    Attributes:
        token: matches any added token that is markup.
    """

    def __init__(self, template: Template, tokens: Collection[str]) -> None:
        self.template, self.tokens = template, tokens
        self.token = any_of(tokens)
        self.marker = re.compile(f"{self.token.pattern}|{_TAG}")
        self._unit = re.compile(rf"(?:{self.marker.pattern})\w*|«\w+»|\w+|.", re.DOTALL)

    def work_around(self, **fields: Any) -> None:
        """From now on, render with these fields of `Workarounds`."""
        workarounds = replace(self.template.workarounds, **fields)
        self.template = replace(self.template, workarounds=workarounds)

    def after_question(
        self, *messages: Message, tools: Sequence[Any] = (TOOL,), **variables: Any
    ) -> str:
        """Render the user's question and `messages`, and return the text after the question."""
        text = self.template.render([USER, *messages], list(tools), **variables)
        return text.partition(QUESTION)[2]

    def attempt(self, *messages: Message, **variables: Any) -> str:
        """`after_question`, or "" if the template raises an error."""
        return self.prompt([USER, *messages], variables).partition(QUESTION)[2]

    def prompt(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, tools: bool = True
    ) -> str:
        """A whole prompt, or "" if the template raises an error."""
        try:
            return self.template.render(messages, [TOOL] if tools else None, **variables)
        except TemplateFailure:
            return ""

    def units(self, text: str) -> list[str]:
        return [found[0] for found in self._unit.finditer(text)]

    def common_start(self, a: str, b: str) -> str:
        return "".join(common_start(self.units(a), self.units(b)))

    def common_end(self, a: str, b: str) -> str:
        return "".join(reversed(common_start(self.units(a)[::-1], self.units(b)[::-1])))


def between(text: str, start: str, stop: str) -> str:
    """What stands between the first `start` and the next `stop`."""
    return text.partition(start)[2].partition(stop)[0]
