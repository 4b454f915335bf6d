"""A position in a turn, and what the mask could change there."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from masking.constraint.arguments import ArgumentNode
from masking.constraint.envelope import EnvelopeNode, Prose
from masking.constraint.transcriber import Phase
from masking.constraint.trie import NameNode


class State(NamedTuple):
    """A position in a turn. It is immutable, so a caller can keep it and step from it again."""

    node: EnvelopeNode | NameNode | ArgumentNode | tuple[State, ...] | None
    """None once the turn has ended or left the grammar. Several states, if the turn may be in
    any of them: after `get`, a name may be over or go on to `get_all`."""
    calls: int = 0
    """How many calls are complete."""
    thought: int = 0
    """How many tokens the open think block has, if there is a budget for them."""
    tool: int = -1
    """The catalog index of the tool whose arguments are open."""

    @property
    def in_name(self) -> bool:
        """Whether the next token may belong to a tool's name."""
        if isinstance(self.node, tuple):
            return any(each.in_name for each in self.node)
        return isinstance(self.node, NameNode) and self.node.in_name

    def towards(self, tool: int) -> int | None:
        """The next token of the name of the catalog's `tool`, if that name can go on from here."""
        if isinstance(self.node, tuple):
            tokens = (each.towards(tool) for each in self.node)
            return next((token for token in tokens if token is not None), None)
        return self.node.towards(tool) if isinstance(self.node, NameNode) else None


OVER = State(None)


class Stake(Enum):
    """What the mask decides, where it bans the token that the model wants."""

    NAME = auto()
    """Which tool is called."""
    CALL = auto()
    """Whether a call is made."""
    ARGUMENTS = auto()
    ANSWER = auto()
    SYNTAX = auto()
    """Nothing: the text is the format's, or the caller's order."""


def stake_at(state: State, *, is_auto: bool, may_call: bool) -> Stake | None:
    """None in free text, and in the fixed text that closes a call or a turn."""
    node = state.node
    if isinstance(node, tuple):
        stakes = {stake_at(each, is_auto=is_auto, may_call=may_call) for each in node}
        return next((stake for stake in Stake if stake in stakes), None)
    if isinstance(node, ArgumentNode):
        if state.tool < 0:
            return Stake.ANSWER
        is_closing = node.syntax.phase is Phase.TAIL and node.syntax.held
        return None if is_closing else Stake.ARGUMENTS
    if isinstance(node, NameNode):
        return Stake.ARGUMENTS if not node.in_name else Stake.NAME if is_auto else Stake.SYNTAX
    if node is None or not may_call:
        return None
    if isinstance(node, Prose):
        return Stake.NAME if node.in_bare_name else None
    return Stake.CALL if is_auto or state.calls else Stake.SYNTAX
