"""What a conversation needs from a model, whether it runs here or on a server."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from masking.constraint.automaton import Constraint
    from masking.turn import Event


class Usage(NamedTuple):
    """The tokens of a prompt that had to go through the model, and those that a cache held."""

    computed: int
    reused: int


class Session(Protocol):
    """One conversation's access to a model, and the cache that goes with it.

    A session is always handed the whole context and works out for itself how much of that it
    has cached. So a failed step or a rewritten history can cost time, but never correctness.
    """

    @property
    def window(self) -> int | None:
        """The most tokens that the model can attend to, if that is known."""

    @property
    def usage(self) -> Usage:
        """What the last completed `stream` spent on its prompt, the prefill apart."""

    def stream(
        self, prompt: Sequence[int], constraint: Constraint, **options: Any
    ) -> Iterator[Event]:
        """Generate one turn after `prompt`, which ends with the assistant header."""

    def mark(self, ids: Sequence[int]) -> None:
        """Note that this prefix of the context should be kept, to fork from or to return to."""

    def fork(self, ids: Sequence[int], key: str) -> Session:
        """An independent session, named `key`, that starts with what is cached of `ids`."""
