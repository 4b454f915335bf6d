"""No constraint at all: for a model as it is, and for a prompt that is no conversation."""

from __future__ import annotations

import codecs
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from masking.choice import Choice
from masking.constraint.automaton import CompiledCatalog, Constraint
from masking.constraint.parser import Parser
from masking.constraint.tokens import TokenSet
from masking.turn import Event, TextDelta, Turn


class Unmasked(Constraint):
    """Every token is allowed, and no call is prefilled. A turn is still parsed under its choice."""

    is_enforced = False

    def __init__(self, constraint: Constraint) -> None:
        vars(self).update(vars(constraint))
        self.start, self.prefill = constraint.compiled.bind(Choice.none()).start, self.think_prefill
        self._all = TokenSet(np.empty(0, np.intp), self.compiled.vocabulary.size, inverted=True)

    def allowed(self, state: Any) -> TokenSet:
        return self._all

    def step(self, state: Any, token: int) -> Any:
        return state


class Unconstrained(Unmasked):
    """All that is written is text, markup included.

    Args:
        given: the ids that the turn starts with, so that they get logprobs. They are no text.
    """

    def __init__(self, compiled: CompiledCatalog, given: Iterable[int] = ()) -> None:
        super().__init__(compiled.bind(Choice.none()))
        self.prefill = self.think_prefill = tuple(given)

    def parser(self, offset: int, spill: bytes = b"", used_ids: Container[str] = ()) -> Parser:
        return _TextParser(self.compiled, len(self.prefill))


class _TextParser(Parser):
    def __init__(self, compiled: CompiledCatalog, given: int) -> None:
        self._vocabulary, self._ends, self._given = compiled.vocabulary, compiled.ends, given
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._ids, self._said = [], ""

    def feed(self, ids: Iterable[int]) -> list[Event]:
        start = max(len(self._ids), self._given)
        self._ids += ids
        spoken = [token for token in self._ids[start:] if token not in self._ends]
        return self._say(self._decoder.decode(self._vocabulary.decode(spoken)))

    def close(self, *, stopped: bool = False, masked_mass: float | None = None) -> list[Event]:
        events = self._say(self._decoder.decode(b"", final=True))
        return [*events, Turn(self._said, "", [], [], self._ids, "stop" if stopped else "length")]

    def _say(self, text: str) -> list[Event]:
        self._said += text
        return [TextDelta(text)] if text else []
