"""Which tokens may come next."""

from masking.constraint.automaton import OVER, Constraint, Constraints, Position, State
from masking.constraint.header import Span
from masking.constraint.parser import Parser
from masking.constraint.tokens import Ids, TokenSet

__all__ = [
    "OVER",
    "Constraint",
    "Constraints",
    "Ids",
    "Parser",
    "Position",
    "Span",
    "State",
    "TokenSet",
]
