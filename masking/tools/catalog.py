"""The catalog of tools: selecting some by name or glob, and validating a call to one."""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from masking.choice import Choice
from masking.errors import MaskingError, check_flag, did_you_mean
from masking.schema import validation
from masking.schema.budget import cached, spend
from masking.schema.document import BadSchema, Subschema, read, serialised, too_deep
from masking.schema.normal import Normal, any_object, normalise
from masking.schema.shapes import Node, Object, Relaxed
from masking.tools.custom import INPUT, grammar_problem, input_problem
from masking.tools.repair import repair

MAX_TOOLS = 10_000
_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Tool:
    """One tool, whichever way it was defined."""

    name: str
    original_name: str
    """The name without the prefix that `load_tools` added."""
    description: str
    document: str
    """The schema of the arguments as JSON text. It is parsed only once the tool is used."""
    source: str | None = None
    """The file that it came from, for errors."""
    grammar: str | None = None
    """For a custom tool, the Lark grammar that its input must follow."""
    deferred: bool = False
    """Whether it is left out of the prompt, and masked, until a message loads it."""
    read_only: bool = False
    """Whether its definition has MCP's `readOnlyHint`, and so claims to change nothing."""
    destructive: bool = True
    """False only if it is read-only, or if MCP's `destructiveHint` is false."""
    function: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    """What `run` calls for it, as `mcp_tools` sets it."""

    def __getstate__(self) -> dict[str, Any]:
        """A mask can be pickled, and a connection can't."""
        return {**vars(self), "function": None}

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """The JSON Schema of the arguments, as given but with common mistakes repaired."""
        schema: dict[str, Any] = repair(json.loads(self.document))
        return schema


NO_TOOLS = [Tool("none", "none", "", '{"type": "object"}')]
"""A catalog can't be empty. This one's tool is never listed in a prompt, and never allowed."""


@dataclass(frozen=True)
class Gap:
    """A keyword that the mask can't enforce. Calls are validated against it afterwards."""

    tool: str
    path: str
    """A JSON pointer to the keyword in the tool's schema."""
    keyword: str
    message: str

    def __str__(self) -> str:
        return f"{self.tool} at {self.path or '/'}: {self.message}"


def gaps_of(tool: Tool, relaxed: Iterable[Relaxed]) -> list[Gap]:
    """A gap for each keyword that isn't enforced and each reason, sorted by JSON pointer."""
    return [
        Gap(tool.name, place.pointer, place.keyword, f"{place.keyword} {why}")
        for place, why in sorted(set(relaxed))
    ]


def unenforced(tool: Tool, why: str) -> Gap:
    """The gap for a tool whose schema isn't enforced at all."""
    return Gap(tool.name, "", "*", f"no keyword is enforced, since {why}: any JSON object passes")


class Prepared(NamedTuple):
    """A tool's schema, read and normalised."""

    schema: Subschema
    narrow: dict[str, Subschema]
    normal: Normal


def prepare(tool: Tool, narrow: Mapping[str, Any], extra_keys: bool) -> Prepared:
    """Validate the tool's schema and `narrow`, which is `{argument: schema}`, and merge them."""
    if tool.grammar is not None and (problem := grammar_problem(tool.grammar)):
        where = label(tool.name, tool.source)
        raise MaskingError(f"{where} has a grammar that can't be used: {problem}.")
    try:
        return _prepare(tool.document, json.dumps(narrow), extra_keys)
    except (BadSchema, RecursionError) as error:
        where = label(tool.name, tool.source)
        why = error if isinstance(error, BadSchema) else too_deep()
        raise MaskingError(f"{where} has a schema that can't be used: {why}") from None


@cached(512)
def _prepare(document: str, narrow: str, extra_keys: bool) -> Prepared:
    schema, narrowed = _read(document), {}
    for argument, extra in json.loads(narrow).items():
        try:
            narrowed[argument] = read(serialised(extra))
        except BadSchema as error:
            raise BadSchema("", f"in what `narrow` gives for {argument!r}, {error}") from None
    return Prepared(schema, narrowed, normalise(schema, narrowed, extra_keys=extra_keys))


@cached(512)
def _read(document: str) -> Subschema:
    return read(json.dumps(repair(json.loads(document))))


def label(name: str, source: str | None) -> str:
    """How an error names a tool."""
    return f"{source}: tool {name!r}" if source else f"Tool {name!r}"


class Catalog:
    """Tools by name. A schema is read at its first use."""

    def __init__(self, tools: Sequence[Tool], *, extra_keys: bool = False) -> None:
        check_flag("extra_keys", extra_keys)
        if not tools:
            raise MaskingError("The catalog is empty. Pass at least one tool.")
        if len(tools) > MAX_TOOLS:
            raise MaskingError(
                f"The catalog has {len(tools):,} tools, and the limit is {MAX_TOOLS:,}. Split it."
            )
        self.tools = tuple(tools)
        self.names = tuple(tool.name for tool in tools)
        self.index = {name: i for i, name in enumerate(self.names)}
        self.extra_keys = extra_keys
        if len(self.index) < len(self.names):
            raise _duplicate(self.tools)
        self.deferred = frozenset(tool.name for tool in tools if tool.deferred)
        if len(self.deferred) == len(tools):
            raise MaskingError("Every tool is deferred, so none could be found. Add a search tool.")
        # Sorted, the names under a prefix are one slice, so a glob needs no scan of them all.
        self._sorted = sorted(self.names)
        self._order = np.array([self.index[name] for name in self._sorted])

    @property
    def is_empty(self) -> bool:
        """Whether it holds only `NO_TOOLS`."""
        return self.tools == tuple(NO_TOOLS)

    def select(self, choice: Choice) -> NDArray[np.bool_]:
        """Whether the choice allows each tool, in catalog order."""
        selected = np.full(len(self.names), choice.mode != "none" and not choice.patterns)
        self._flag(selected, choice.patterns, True)
        self._flag(selected, choice.deny, False)
        if choice.mode != "none" and not selected.any():
            raise MaskingError(
                f"{choice!r} leaves no tool: it denies all that it allows. "
                "Deny less, or use Choice.none() for a turn without calls."
            )
        return selected

    def prepared(self, name: str, narrow: Mapping[str, Any]) -> Prepared:
        """A tool's schema, merged with `narrow`, which is `{argument: schema}`."""
        return prepare(self.tools[self.index[name]], narrow, self.extra_keys)

    def root(self, name: str, narrow: Mapping[str, Any]) -> Node:
        """The normal form of a tool's schema as narrowed. Any object, if that can't be had."""
        try:
            return self.prepared(name, narrow).normal.root
        except (KeyError, MaskingError):
            return any_object()

    def problem(
        self, name: str, arguments: dict[str, Any], narrow: Mapping[str, Any]
    ) -> str | None:
        """Why `arguments` are invalid for the tool, or None if they are valid."""
        prepared = self.prepared(name, narrow)
        try:
            if found := validation.problem(prepared.schema, arguments):
                return found
            for argument, schema in prepared.narrow.items():
                if argument in arguments and (
                    found := validation.problem(schema, arguments[argument])
                ):
                    return f"{argument!r} is narrowed for this step: {found}"
            root = prepared.normal.root
            path = None if self.extra_keys else validation.unlisted_key(root, arguments)
        except (TimeoutError, RecursionError):
            return "the arguments take too long to validate, or nest too deeply"
        if path is None:
            grammar = self.tools[self.index[name]].grammar
            return input_problem(grammar, arguments[INPUT]) if grammar else None
        if not path:
            return "no one branch of the schema lists all of these keys"
        where = f"at {validation.pointer(path[:-1])}: " if path[:-1] else ""
        return f"{where}{path[-1]!r} is not a key that the schema lists"

    def with_digits(self, name: str, arguments: dict[str, Any], written: Any) -> dict[str, Any]:
        """Valid `arguments`, with each number too precise for a float as text, if the tool allows.

        `written` is the same object with each float as its JSON text.
        """
        root = self.prepared(name, {}).normal.root
        exact: dict[str, Any] = validation.keep_digits([root], arguments, written)
        return exact

    def check_narrow(self, name: str, narrow: Mapping[str, Any]) -> None:
        """Raise unless `narrow`, which is `{argument: schema}`, fits the tool."""
        if name not in self.index:
            raise MaskingError(f"No tool is named {name!r}. {did_you_mean(name, self.names)}")
        whole = self.prepared(name, {}).normal
        objects = [shape for shape in whole.root.shapes if isinstance(shape, Object)]
        for argument in narrow:
            if not any(node.shapes for shape in objects for node in shape.values(argument)):
                near = did_you_mean(argument, (key for shape in objects for key in shape.writable))
                raise MaskingError(
                    f"narrow names {argument!r}, which is no argument of {name!r}. "
                    f"{near or 'That tool takes none.'}"
                )
        if whole.possible and not self.prepared(name, narrow).normal.possible:
            alone = [
                argument
                for argument, schema in narrow.items()
                if not self.prepared(name, {argument: schema}).normal.possible
            ]
            raise MaskingError(
                f"narrow leaves no value for {', '.join(map(repr, alone or narrow))}, which "
                f"{name!r} needs. Widen it, or deny the tool for this step."
            )

    def _flag(self, selected: NDArray[np.bool_], patterns: Sequence[str], value: bool) -> None:
        named = [self.index[pattern] for pattern in patterns if pattern in self.index]
        if named:
            selected[named] = value
        if len(named) < len(patterns):
            for pattern in patterns:
                if pattern not in self.index:
                    selected[self._glob(pattern)] = value

    def _glob(self, pattern: str) -> NDArray[np.intp]:
        prefix = _WILDCARD.split(pattern, maxsplit=1)[0]
        low = bisect_left(self._sorted, prefix)
        high = bisect_left(self._sorted, prefix + "\U0010ffff", low)
        tools = self._order[low:high]
        if pattern == prefix and len(tools):
            raise MaskingError(
                f"No tool is named {pattern!r}. For all that start that way, such as "
                f"{self._sorted[low]!r}, write {pattern + '*'!r}."
            )
        if pattern != prefix + "*" and len(tools):
            spend(20 * len(pattern) + len(tools))
            matches = re.compile(translate(pattern)).match
            tools = tools[[bool(matches(name)) for name in self._sorted[low:high]]]
        if not len(tools):
            raise MaskingError(f"{pattern!r} matches no tool. {did_you_mean(pattern, self.names)}")
        return tools


def _duplicate(tools: Sequence[Tool]) -> MaskingError:
    name = Counter(tool.name for tool in tools).most_common(1)[0][0]
    sources = dict.fromkeys(tool.source for tool in tools if tool.name == name and tool.source)
    where = f" (in {' and '.join(sources)})" if sources else ""
    return MaskingError(
        f"The catalog has a duplicate tool name, {name!r}{where}. "
        "Rename one, or put each file under its own prefix with load_tools(path, prefix=...), "
        "or as PREFIX=FILE in the command."
    )
