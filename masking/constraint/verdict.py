"""Whether what stood between a call's tags may be run."""

import json
import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from masking.choice import Choice
from masking.constraint.tokens import Flags
from masking.errors import MaskingError, did_you_mean
from masking.schema.normal import any_object
from masking.schema.shapes import Node
from masking.tools.catalog import Catalog, prepare
from masking.turn import Reason, RejectedCall, ToolCall

_MAX_DEPTH = 100  # Copying, saving and rendering a call all recurse into its arguments.


class Keys(NamedTuple):
    """Those of a call that is one JSON object."""

    name: str
    arguments: str
    optional: frozenset[str] = frozenset()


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

    def root(self, name: str) -> Node:
        """The normal form of a tool's arguments as narrowed, or of any if there is none."""
        catalog = self.catalog
        try:
            tool, narrow = catalog.tools[catalog.index[name]], self.choice.narrow.get(name, {})
            return prepare(tool, narrow, catalog.extra_keys).normal.root
        except (KeyError, MaskingError):
            return any_object()

    def judge(
        self, body: bytes, keys: Keys, written: RejectedCall, made: int
    ) -> ToolCall | RejectedCall:
        """Check a closed call, as JSON, against the whole schema.

        Args:
            written: its id, its text, and its name as far as that could be read.
            made: how many calls were accepted before it.
        """
        name, catalog, choice = written.name, self.catalog, self.choice
        shape = f'A call is one JSON object, {{"{keys.name}": ..., "{keys.arguments}": {{...}}}}'

        def reject(reason: Reason, message: str) -> RejectedCall:
            return replace(written, name=name, reason=reason, message=message)

        try:
            call, repeated = load(body)
        except (ValueError, RecursionError) as error:
            return reject("unparsable", f"The call is not valid JSON: {error}.")
        if not isinstance(call, dict) or not isinstance(call.get(keys.name), str):
            return reject("unparsable", f"{shape}, and this one has no name.")
        name = call[keys.name]
        if name not in catalog.index:
            near = did_you_mean(name, self.names)
            return reject("unknown_tool", f"There is no tool named {name!r}. {near}".strip())
        if name not in self:
            return reject("forbidden_tool", f"The tool {name!r} is not available now.")
        if made == choice.max_calls:
            return reject("forbidden_tool", f"This turn may make no more than {made} call(s).")
        if call.keys() - keys.optional != {keys.name, keys.arguments} or id(call) in repeated:
            return reject("unparsable", f"{shape}, with each of these two keys once and no other.")
        arguments = call[keys.arguments]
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
        digits = json.loads(body.decode(), parse_float=str)[keys.arguments]
        arguments = catalog.with_digits(name, arguments, digits)
        original_name = catalog.tools[catalog.index[name]].original_name
        return ToolCall(written.id, name, original_name, arguments)


def _nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
            return False
    return True


def load(body: bytes) -> tuple[Any, dict[int, tuple[object, str]]]:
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
