"""The "in" property: every piece of text in a history and a catalog reaches the prompt.

Each piece holds words of its own, such as `w17x`, so a prompt can be searched for them.
"""

import re
from collections.abc import Iterator
from itertools import count
from random import Random
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from masking import Choice, MaskingError, ToolMask
from masking.mask import parts_of

Json = dict[str, Any]

_WORD = re.compile(r"w\d+x(?:[_:=,>]w\d+x)?|\b90\d{4}\b")
_QUOTED = ("</think>", "<think>", "<think>a</think>", '"a"', "\n\n", "[a]", "é\\")
# Templates that go through a schema by hand can take these names for its keywords.
_KEYWORDS = ("type", "description", "properties", "required", "items", "name")


class Case(NamedTuple):
    messages: list[Json]
    tools: list[Json]
    answer: Json | None


def draw(seed: int) -> Case:
    """A history with its roles in any order, two tools, and sometimes a schema for the answer."""
    drawer = _Drawer(seed)
    tools = [drawer.tool(), drawer.tool()]
    answer = drawer.record(1) if drawer.random.random() < 0.2 else None
    return Case(drawer.history(tools), tools, answer)


def problems(tokenizer: PreTrainedTokenizerBase, seeds: range) -> Iterator[str]:
    """What is missing from each case's prompt, rendered whole or as a conversation starts it."""
    for seed in seeds:
        messages, tools, answer = draw(seed)
        mask = ToolMask(tokenizer, tools)
        try:
            whole = mask.prompt(messages, Choice.auto(answer=answer))["input_ids"][0]
            started = parts_of(mask).chat.history(messages)
        except MaskingError as error:
            yield f"case {seed} is refused: {error}"
            continue
        for ids, given in (whole, [messages, tools, answer]), (started, [messages, tools]):
            shown = _WORD.findall(str(tokenizer.decode(ids)))
            if lost := set(_WORD.findall(repr(given))).difference(shown):
                yield f"case {seed} loses {sorted(lost)}"


class _Drawer:
    def __init__(self, seed: int) -> None:
        self.random, self._numbers = Random(seed), count(900_000)

    def history(self, tools: list[Json]) -> list[Json]:
        roles = ("system", "developer", "user", "user", "assistant", "calls", "calls", "tool")
        messages = [self._says("system")] if self.random.random() < 0.5 else []
        for role in self.random.choices(roles, k=self.random.randint(1, 6)):
            messages += self._exchange(tools) if role == "calls" else [self._says(role)]
        return messages

    def tool(self) -> Json:
        parameters = self.record(2)
        if self.random.random() < 0.5:
            parameters["properties"][self._word()] = {"$ref": "#/$defs/Node"}
            parameters["$defs"] = {"Node": self.record(1)}
            if self.random.random() < 0.3:
                parameters["$defs"]["Node"]["properties"]["next"] = {"$ref": "#/$defs/Node"}
        return {"name": self._word(), "description": self._text(), "parameters": parameters}

    def record(self, depth: int) -> Json:
        names = [self._word() for _ in range(self.random.randint(1, 2))]
        names += [self.random.choice(_KEYWORDS)] if self.random.random() < 0.3 else []
        properties = {name: self._schema(depth - 1) for name in names}
        return {"type": "object", "properties": properties, "required": names[:1]}

    def _schema(self, depth: int) -> Json:
        word, number = self._word, self._numbers.__next__
        match self.random.randrange(10 if depth >= 0 else 6):
            case 0:
                schema: Json = {"type": "string", "enum": [word(), word()]}
            case 1:
                schema = {"type": "integer", "minimum": number(), "maximum": number()}
            case 2:
                schema = {"type": "string", "pattern": word(), "default": word()}
            case 3:
                schema = {"const": word()}
            case 4:
                schema = {"type": ["integer", "null"], "enum": [number(), None]}
            case 5:
                schema = {"type": self.random.choice(["string", "boolean", "number"])}
            case 6:
                schema = {"type": "array", "items": self._schema(depth - 1), "maxItems": number()}
            case 7:
                options = [self._schema(depth - 1), {"type": "null"}]
                schema = {self.random.choice(["anyOf", "oneOf"]): options}
            case 8:
                schema = {"type": "object", "additionalProperties": self._schema(depth - 1)}
            case _:
                schema = self.record(depth)
        return schema | ({"description": self._text()} if self.random.random() < 0.5 else {})

    def _exchange(self, tools: list[Json]) -> list[Json]:
        calls = [
            {
                "id": f"call_{next(self._numbers) % 1000}",
                "name": self.random.choice(tools)["name"],
                "arguments": {self._key(): self._value()},
            }
            for _ in range(self.random.randint(1, 2))
        ]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": self._value()}
            for call in calls
            if self.random.random() < 0.9
        ]
        silent = {"content": ""} if self.random.random() < 0.5 else {}
        return [{**self._says("assistant"), **silent, "tool_calls": calls}, *results]

    def _says(self, role: str) -> Json:
        named = {"name": self._word()} if role != "tool" and self.random.random() < 0.2 else {}
        return {
            "role": role,
            "content": self._text() if self.random.random() < 0.95 else "",
            **named,
        }

    def _value(self) -> Any:
        record = {self._key(): [self._text(), next(self._numbers)]}
        return self.random.choice([self._text(), self._text(), record, [record]])

    def _key(self) -> str:
        return f"{self._word()}{self.random.choice('_:=,>')}{self._word()}"

    def _text(self) -> str:
        return f"{self._word()} {self.random.choice(_QUOTED)} {self._word()}"

    def _word(self) -> str:
        return f"w{next(self._numbers) % 1000}x"
