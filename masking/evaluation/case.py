"""A case: what a model is asked, what it may do, and what is right."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from masking.choice import Choice
from masking.prompt.messages import Message
from masking.tools.catalog import Catalog

Json: TypeAlias = dict[str, Any]


class Expected(NamedTuple):
    """A call that a right turn makes. With a name alone, any valid arguments are right."""

    name: str
    arguments: Json | None = None
    accepted: Mapping[str, list[Any]] | None = None
    """As in BFCL, the accepted values of each argument, with "" if it may be left out."""


@dataclass(frozen=True, eq=False)
class Case:
    """One turn to write. `load_cases` makes it.

    Attributes:
        where: its line or its index, for errors.
        catalog: its tools. Cases with the same tools share one.
        expected: empty if no call is right. None if the case doesn't say what is right.
        group: cases are also reported by group.
        past_tools: those that were on offer at each past turn, if that is known.
        metadata: goes into its rows as it is.
        bfcl: its set in BFCL, whose checker then says what is correct.
    """

    id: str
    where: str
    messages: list[Message]
    catalog: Catalog
    choice: Choice
    expected: tuple[Expected, ...] | None
    group: str | None = None
    past_tools: tuple[Catalog, ...] = ()
    metadata: Json = field(default_factory=dict)
    bfcl: str | None = None

    @property
    def tools(self) -> list[Json]:
        """Each as its `name`, `description` and `parameters`."""
        return [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in (() if self.catalog.is_empty else self.catalog.tools)
        ]

    @cached_property
    def allowed(self) -> list[str]:
        """The names of the tools that its choice allows."""
        return [self.catalog.names[at] for at in self.catalog.select(self.choice).nonzero()[0]]

    @cached_property
    def digest(self) -> str:
        """It changes with all that bears on the case's rows."""
        tools = [
            [(t.name, t.description, t.document, t.grammar, t.deferred) for t in catalog.tools]
            for catalog in (self.catalog, *self.past_tools)
        ]
        asked = [self.messages, tools[0], self.choice, tools[1:]]
        text = json.dumps([asked, self.expected, self.group, self.metadata], default=repr)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"<Case {self.id!r}>"
