"""The constraint: which tokens may come next under a choice, and the parser for a turn."""

from masking.constraint.automaton import ArgumentPosition, CompiledCatalog, Constraint
from masking.constraint.header import Span
from masking.constraint.parser import Parser
from masking.constraint.rehearsal import Rehearsal
from masking.constraint.sequences import parse_turn
from masking.constraint.state import OVER, Stake, State
from masking.constraint.tokens import Ids, TokenSet

__all__ = [
    "OVER",
    "ArgumentPosition",
    "CompiledCatalog",
    "Constraint",
    "Ids",
    "Parser",
    "Rehearsal",
    "Span",
    "Stake",
    "State",
    "TokenSet",
    "parse_turn",
]
