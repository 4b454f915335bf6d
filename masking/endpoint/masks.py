"""From a query's tools and `tool_choice` to a constraint."""

import json
from threading import Lock
from typing import Any

from cachetools import LRUCache

from masking.choice import Choice, as_choice
from masking.constraint import Constraint
from masking.endpoint.dialect import Query
from masking.endpoint.errors import blaming, invalid
from masking.endpoint.limits import budget_for
from masking.engine.core import MaskParts
from masking.mask import ToolMask, like, parts_of
from masking.schema.budget import clear_with_schemas
from masking.tools.catalog import prepare
from masking.tools.definitions import MAX_NAME

MAX_MASKS = 32
_MAX_CHARACTERS = 2**23  # Of all their catalogs together, as JSON. A step of work counts as one.


class Masks:
    """The masks of the latest catalogs. Any number of threads can share it.

    Args:
        plain: the mask of `NO_TOOLS`. The others get its tokenizer and its options.
        compiles: whether grammars are enforced in this process, and not by another server.
    """

    def __init__(self, plain: ToolMask, compiles: bool = True) -> None:
        self._plain, self._compiles, self._lock = plain, compiles, Lock()
        clear_with_schemas(parts_of(plain).compiled.bind)  # A choice holds its answer's schema.
        if compiles:
            parts_of(plain).compiled.warm_up()
        self._kept: LRUCache[str, tuple[MaskParts, int]] = LRUCache(
            _MAX_CHARACTERS, getsizeof=lambda entry: entry[1]
        )

    def of(self, tools: list[dict[str, Any]]) -> MaskParts:
        if not tools:
            return parts_of(self._plain)
        with blaming("tools"):
            catalog = json.dumps(tools)
        with self._lock:
            entry = self._kept.get(catalog)
        if entry is None:
            mask, steps = self._checked(tools)
            weight = max(len(catalog), steps, _MAX_CHARACTERS // MAX_MASKS)
            entry = mask, min(weight, _MAX_CHARACTERS)
            with self._lock:
                self._kept[catalog] = entry
        return entry[0]

    def _checked(self, tools: list[dict[str, Any]]) -> tuple[MaskParts, int]:
        """A new mask, and the steps that it took.

        The library reads and compiles a schema at its tool's first call. That is too late for a
        400, and all other requests would have to wait for it.
        """
        with blaming("tools"), budget_for("tools") as reading:
            mask = parts_of(like(self._plain, tools))
            catalog = mask.catalog
            clear_with_schemas(mask.compiled.bind)
            for tool in catalog.tools:
                prepare(tool, {}, catalog.extra_keys)
        with blaming("tools"), budget_for("tools") as compiling:
            for index, tool in enumerate(catalog.tools):
                if self._compiles and not tool.deferred:
                    mask.compiled.arguments(index, "{}")
        return mask, reading.spent + compiling.spent


def constrain(mask: MaskParts, query: Query) -> Constraint:
    """A tool is allowed if both `tool_choice` and the patterns under `masking` allow it."""
    bind, ours = mask.bind, query.masking
    with blaming("tool_choice"):
        asked = as_choice(query.tool_choice)
        if not query.tools and (asked.patterns or asked.mode == "required"):
            raise invalid("tool_choice", "It asks for a call, but the request has no tools.")
        # A name's wildcards are escaped, and a very long one would take minutes to compile.
        if any(len(pattern) > 3 * MAX_NAME for pattern in asked.patterns):
            raise invalid("tool_choice", f"No tool has a name of over {MAX_NAME} characters.")
        names = set(bind(asked).names) if query.tools else set()
    if names and ours.allow is not None:
        with blaming("masking.allow"), budget_for("masking.allow"):
            names &= set(bind(Choice.auto(ours.allow)).names if ours.allow else ())
    if names and ours.deny:
        with blaming("masking.deny"), budget_for("masking.deny"):
            names -= set(bind(Choice.auto(ours.deny)).names)
    must_call = asked.mode in ("required", "specified")
    if must_call and not names:
        raise invalid("masking", "Its allow and deny leave no tool that tool_choice can call.")

    with blaming("masking.think"):
        bind(Choice.none(think=query.think))
    with blaming("response_format"):
        text_only = bind(Choice.none(think=query.think, answer=query.answer))
    if not names:
        return text_only
    options = {"max_calls": query.max_calls, "think": query.think, "narrow": ours.narrow}
    with blaming("masking.narrow"), budget_for("masking.narrow"):
        if must_call:
            return bind(Choice.specified(names, **options))
        return bind(Choice.auto(names, answer=query.answer, **options))
