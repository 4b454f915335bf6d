"""Which tokens may come next."""

from masking.constraint.automaton import OVER, Constraint, State
from masking.constraint.header import Span
from masking.constraint.reader import Reader as Parser
from masking.constraint.tokens import Ids, TokenSet

__all__ = ["OVER", "Constraint", "Ids", "Parser", "Span", "State", "TokenSet"]
