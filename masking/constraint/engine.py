"""The narrow protocol behind which an argument engine sits."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from masking.schema.regular import Regular
from masking.tools.catalog import Gap, Tool

Path: TypeAlias = tuple[str | int, ...]
"""Where a value stands in the arguments: its keys and array indices from the top."""


class Surround(NamedTuple):
    """The fixed text around the arguments, which an engine matches too, as tokens straddle it.

    A grammar's language is `before ARGUMENTS after [beyond]`.
    """

    before: str
    after: str
    beyond: str


class Lengths(NamedTuple):
    """Inclusive bounds on the number of characters in a string."""

    low: int
    high: float


class Matcher(Protocol):
    """A position in a grammar. It is used by one thread at a time."""

    def consume(self, tokens: Sequence[int]) -> None:
        """Move on by tokens that the grammar allows."""

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens."""

    def bitmask(self) -> bytes | None:
        """The allowed tokens, one bit each from the lowest, or None if the engine gave up.

        Tags count as text. The bits of control tokens mean nothing.
        """


class Grammar(Protocol):
    """The arguments of one tool.

    `lengths`, `independent` and `any_digits` let the mask treat different texts as one state.
    None and False are always safe.
    """

    def matcher(self) -> Matcher:
        """A new matcher at the start."""

    def lengths(self, path: Path) -> Lengths | None:
        """The lengths that every branch takes at `path`, unless one asks more of a string."""

    def independent(self, path: Path) -> bool:
        """Whether the same texts may follow the value at `path`, whichever value it is."""

    def any_digits(self, path: Path) -> bool:
        """Whether `path` is `independent`, and no bound, step or enum limits a number there."""

    def distinct(self, path: Path, array: bool) -> Regular | None:
        """The keys of the object at `path`, or the strings in the array, if none may repeat.

        It may hold more strings than can be written. None leaves repeats to the engine.
        """


class Engine(Protocol):
    """Turns a tool's schema into a grammar."""

    def compile(self, tool: Tool, narrow: Mapping[str, Any]) -> Grammar:
        """The grammar for `tool`, where each argument in `narrow` also meets that schema."""

    def gaps(self, tool: Tool) -> list[Gap]:
        """What `compile` leaves to be validated afterwards."""
