"""The interface to a grammar engine, which compiles a tool's schema and matches tokens to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, ClassVar, NamedTuple, Protocol

from masking.constraint.kinds import Kinds
from masking.constraint.segments import Delimiters
from masking.formats.call_format import PLAIN_JSON, CallFormat
from masking.schema.normal import any_object
from masking.schema.regular import ANYTHING, Regular, either, word
from masking.schema.shapes import Array, Choices, Node, Number, Object, Path, Relaxed, Shape, String
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Gap, Tool, gaps_of, prepare, unenforced

BITS = 64
"""How many declared keys an engine keeps from repeating. llguidance has one bit for each."""
_MAX_WORDS = 1000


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

        Tags count as text. The bits of control tokens mean nothing. The bit after the last
        token's says whether the text may end here.
        """


class PathFacts(NamedTuple):
    """What holds for the value at one path. It lets the mask treat different texts as one state.

    None and False are always safe.
    """

    nodes: frozenset[Node]
    """The value's schema, with a node for each branch of a union."""
    lengths: Lengths | None
    """The string lengths that all branches allow. None if one also restricts the content."""
    independent: bool
    """Whether the same texts may follow the value, whichever value it is."""
    any_digits: bool
    """Whether it is `independent`, and no bound, step or enum limits a number here."""


class Grammar:
    """The arguments of one tool: a `matcher()` at their start, and the facts `at(path)`.

    Args:
        untyped: whether an argument that is read as a string may be a value of another type.
    """

    def __init__(self, root: Node, matcher: Callable[[], Matcher], untyped: bool = False) -> None:
        self.root, self.matcher = root, matcher
        self.at = lru_cache(4096)(lambda path: _facts_at(root, path, untyped))
        self._distinct = cache(_distinct)

    def distinct(self, path: Path, array: bool) -> Regular | None:
        """The language of the object's keys or the array's strings at `path`, if none may repeat.

        It may be wider than the schema. None means that the engine handles repeats itself.
        """
        return self._distinct(self.at(path).nodes, array)


@dataclass(frozen=True)
class GrammarEngine(ABC):
    """Compiles a tool's schema into a grammar. One that is too large allows any JSON object."""

    name: ClassVar[str]
    vocabulary: Vocabulary
    delimiters: Delimiters
    key_order: str
    extra_keys: bool
    names_only: bool = False
    """Whether to take any JSON object for every tool. An invalid schema is still an error."""
    format: CallFormat = PLAIN_JSON
    """Says how the arguments are spelled."""

    def compile(self, tool: Tool, narrow: Mapping[str, Any]) -> Grammar:
        """The grammar for `tool`, where each argument in `narrow` also meets that schema."""
        root = prepare(tool, narrow, self.extra_keys).normal.root
        named = replace(self, delimiters=self.delimiters.named(tool.name))
        grammar = (None if self.names_only else named.grammar(root)) or named.grammar(any_object())
        assert grammar
        return grammar

    def gaps(self, tool: Tool) -> list[Gap]:
        """The keywords that the compiled grammar doesn't enforce."""
        normal = prepare(tool, {}, self.extra_keys).normal
        if self.names_only:
            return [unenforced(tool, "the engine is None")]
        named = replace(self, delimiters=self.delimiters.named(tool.name))
        if (relaxed := named.relaxed(normal.root)) is None:
            return [unenforced(tool, f"the schema is too large for {self.name}")]
        return gaps_of(tool, normal.relaxed + relaxed)

    @abstractmethod
    def grammar(self, root: Node) -> Grammar | None:
        """The grammar for a normal form, or None if that is too large."""

    @abstractmethod
    def relaxed(self, root: Node) -> list[Relaxed] | None:
        """The keywords that `grammar` leaves out, or None if too large. It indexes no tokens."""


def _facts_at(root: Node, path: Path, untyped: bool) -> PathFacts:
    nodes, independent = {root}, True
    for step in path:
        if isinstance(step, str):
            nodes = {child for node in nodes for child in node.at(step)}
        else:
            shapes = [shape for node in nodes for shape in node.shapes]
            arrays = [s for s in shapes if isinstance(s, Array) and step < s.high]
            nodes = {array.item(step) for array in arrays}
            nodes |= {array.wanted[0] for array in arrays if array.wanted}
            independent &= not any(array.unique for array in arrays)
        # With two nodes, the value picks a branch of a union, and with that what may follow.
        nodes = {node for node in nodes if node.shapes}
        independent &= len(nodes) == 1
    shapes = [shape for node in nodes for shape in node.shapes]
    strings = [shape for shape in shapes if isinstance(shape, String)]
    lengths = None
    if not _words(shapes) and all(string.content is ANYTHING for string in strings):
        low = max((string.low for string in strings), default=0)
        lengths = Lengths(low, min((string.high for string in strings), default=math.inf))
    if untyped and len(path) == 1 and Kinds.of(nodes).others:
        lengths = lengths if independent and Kinds.of(nodes).any_string else None
    any_digits = independent and not any(map(_limits_digits, shapes))
    return PathFacts(frozenset(nodes), lengths, independent, any_digits)


def _words(shapes: list[Shape]) -> list[str]:
    """The strings in the enums among `shapes`."""
    return [v for s in shapes if isinstance(s, Choices) for v in s.values if isinstance(v, str)]


def _limits_digits(shape: Shape) -> bool:
    if isinstance(shape, Choices):
        return any(type(value) in (int, float) for value in shape.values)
    return isinstance(shape, Number) and (shape.stepped or shape.bounded)


def _distinct(nodes: frozenset[Node], array: bool) -> Regular | None:
    shapes = [shape for node in nodes for shape in node.shapes]
    if array:
        arrays = [shape for shape in shapes if isinstance(shape, Array)]
        items = [shape for each in arrays for node in each.children() for shape in node.shapes]
        languages, words = [s.language for s in items if isinstance(s, String)], _words(items)
        if not all(each.unique for each in arrays) or not (languages or words):
            return None
    else:
        objects = [shape for shape in shapes if isinstance(shape, Object)]
        if not objects:  # The engine has relaxed this place, so any key may stand here.
            return ANYTHING
        if not any(each.others or len(each.properties) > BITS for each in objects):
            return None
        languages = [names for each in objects for names, _ in each.others]
        words = [key for each in objects for key in each.writable]
    if ANYTHING in languages or len(words) > _MAX_WORDS:  # More would take long to put together.
        return ANYTHING
    return either(*languages, *map(word, words))
