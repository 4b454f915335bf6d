"""The constraint: which tokens may come next under a choice, and the parser for a turn."""

from masking.constraint.automaton import (
    OVER,
    ArgumentPosition,
    CompiledCatalog,
    Constraint,
    State,
    parse_turn,
)
from masking.constraint.header import Span
from masking.constraint.parser import Parser
from masking.constraint.tokens import Ids, TokenSet

__all__ = [
    "OVER",
    "ArgumentPosition",
    "CompiledCatalog",
    "Constraint",
    "Ids",
    "Parser",
    "Span",
    "State",
    "TokenSet",
    "parse_turn",
]
