"""The tools that a choice allows, and the validation of a call against them."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from masking.choice import Choice
from masking.constraint.tokens import Flags
from masking.constraint.transcriber import load
from masking.errors import MaskingError, did_you_mean
from masking.repair import calls as repair
from masking.repair.calls import Attempt
from masking.repair.values import NoReading
from masking.schema.document import nests_deeper
from masking.schema.shapes import Node
from masking.tools.catalog import Catalog
from masking.turn import Reason, RejectedCall, ToolCall

_MAX_DEPTH = 100  # Copying, saving and rendering a call all recurse into its arguments.


class CallKeys(NamedTuple):
    """The keys of a call that is one JSON object."""

    name: str
    arguments: str
    optional: frozenset[str] = frozenset()


class AllowedTools:
    """A choice, resolved against a catalog.

    Attributes:
        flags: one for each tool of the catalog.
    """

    def __init__(self, catalog: Catalog, choice: Choice, flags: Flags) -> None:
        self.catalog, self.choice, self.flags = catalog, choice, flags

    @cached_property
    def names(self) -> list[str]:
        return [self.catalog.names[i] for i in self.flags.nonzero()[0]]

    def root(self, name: str) -> Node:
        """The normal form of a tool's schema under this choice."""
        return self.catalog.root(name, self.choice.narrow.get(name, {}))

    def reading(self, attempt: Attempt, request: str = "") -> Attempt:
        """The allowed call that an attempt means. Raises `NoReading`."""
        return repair.reading(attempt, self.catalog, self.names, self.choice.narrow, request)

    def repaired(
        self, attempt: Attempt, written: RejectedCall, made: int
    ) -> ToolCall | RejectedCall:
        """A wish that isn't valid as `written`: its one valid reading, or else what is wrong."""
        try:
            if not self.reading(attempt).is_over or attempt.is_broken:
                return written
            is_readable = attempt.is_over
        except NoReading:
            is_readable = False
        name, arguments = repair.nearest(attempt, self.catalog, self.choice.narrow)
        body = json.dumps({"name": name, "arguments": arguments}).encode()
        result = self.validate(body, CallKeys("name", "arguments"), written, made)
        if isinstance(result, RejectedCall):
            return replace(result, reason="substitution")
        return result if is_readable else written

    def validate(
        self, body: bytes, keys: CallKeys, written: RejectedCall, made: int
    ) -> ToolCall | RejectedCall:
        """Check a closed call, as JSON, against the whole schema.

        Args:
            written: the call's id, text and name, as a rejection whose reason is yet to be set.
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
        if not self.flags[catalog.index[name]]:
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
        brackets = body.count(b"{") + body.count(b"[")
        if brackets > _MAX_DEPTH and nests_deeper(arguments, _MAX_DEPTH - 1):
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
