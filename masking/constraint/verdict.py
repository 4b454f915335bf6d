"""Whether what stood between a call's tags may be run."""

import json
import math
import re
from functools import cached_property
from typing import Any

from masking.choice import Choice
from masking.constraint.tokens import Flags
from masking.errors import MaskingError, did_you_mean
from masking.tools.catalog import Catalog
from masking.turn import Reason, RejectedCall, ToolCall

NAME = re.compile(r'\s*\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")')
_MAX_DEPTH = 100  # Copying, saving and rendering a call all recurse into its arguments.
_SHAPE = 'A call is one JSON object, {"name": ..., "arguments": {...}}'


def written_name(text: str) -> str | None:
    """The name that a call starts with, however broken the rest is."""
    found = NAME.match(text)
    try:
        return json.loads(found[1]) if found else None
    except ValueError:
        return None


class AllowedTools:
    """The tools that a choice allows.

    Attributes:
        flags: one for each tool of the catalog.
    """

    def __init__(self, catalog: Catalog, choice: Choice, flags: Flags) -> None:
        self.catalog, self.choice, self.flags = catalog, choice, flags

    @cached_property
    def names(self) -> list[str]:
        return [self.catalog.names[i] for i in self.flags.nonzero()[0]]

    def __contains__(self, name: str) -> bool:
        return name in self.catalog.index and bool(self.flags[self.catalog.index[name]])

    def judge(self, body: bytes, call_id: str, made: int) -> ToolCall | RejectedCall:
        """Check a closed call against the whole schema. `made` calls were accepted before it."""
        text = body.decode(errors="replace").strip()
        name, catalog, choice = written_name(text), self.catalog, self.choice

        def reject(reason: Reason, message: str) -> RejectedCall:
            return RejectedCall(call_id, name, reason, message, text)

        try:
            call, repeated = _load(body)
        except (ValueError, RecursionError) as error:
            return reject("unparsable", f"The call is not valid JSON: {error}.")
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            return reject("unparsable", f"{_SHAPE}, and this one has no name.")
        name = call["name"]
        if name not in catalog.index:
            near = did_you_mean(name, self.names)
            return reject("unknown_tool", f"There is no tool named {name!r}. {near}".strip())
        if name not in self:
            return reject("forbidden_tool", f"The tool {name!r} is not available now.")
        if made == choice.max_calls:
            return reject("forbidden_tool", f"This turn may make no more than {made} call(s).")
        if call.keys() != {"name", "arguments"} or id(call) in repeated:
            return reject("unparsable", f"{_SHAPE}, with each of these two keys once and no other.")
        arguments = call["arguments"]
        if not isinstance(arguments, dict):
            kind = "a string that holds one" if isinstance(arguments, str) else "any other value"
            return reject("invalid_arguments", f"The arguments must be a JSON object, not {kind}.")
        for _, key in repeated.values():
            return reject("invalid_arguments", f"The key {key!r} is given more than once.")
        if _nests_too_deeply(arguments):
            return reject("invalid_arguments", f"The arguments nest over {_MAX_DEPTH} levels deep.")
        try:
            problem = catalog.problem(name, arguments, choice.narrow.get(name, {}))
        except MaskingError as error:  # The tool's schema is broken, so no call to it is valid.
            problem = str(error)
        if problem:
            return reject("invalid_arguments", problem)
        written = json.loads(text, parse_float=str)["arguments"]
        arguments = catalog.with_digits(name, arguments, written)
        return ToolCall(call_id, name, catalog.tools[catalog.index[name]].original_name, arguments)


def _nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
            return False
    return True


def _load(body: bytes) -> tuple[Any, dict[int, tuple[object, str]]]:
    """Strict JSON, and the objects in it that repeat a key, by their `id`."""
    repeated: dict[int, tuple[object, str]] = {}

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made: dict[str, Any] = {}
        for key, value in pairs:
            if key in made:
                repeated[id(made)] = made, key
            made[key] = value
        return made

    text = body.decode()
    value = json.loads(
        text, object_pairs_hook=make_object, parse_float=_finite, parse_constant=_finite
    )
    return value, repeated


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{literal[:40]} is not a finite number")
    return number
