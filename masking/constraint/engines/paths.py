"""What the normal form says about a path: what the mask may forget, and what it must keep apart."""

from typing import NamedTuple

from masking.constraint.engine import Lengths, Path
from masking.constraint.engines.members import BITS
from masking.schema.regular import ANYTHING, Regular, either, word
from masking.schema.shapes import (
    Array,
    Choices,
    Node,
    Number,
    Object,
    Shape,
    String,
    reachable,
)

_MAX_REMEMBERED = 4096
_MAX_WORDS = 1000


class _Place(NamedTuple):
    shapes: list[Shape]
    """Of all the branches that lead there."""
    lengths: Lengths | None
    independent: bool
    any_digits: bool


class Paths:
    """The half of a `Grammar` that is the same for every engine."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._known: dict[Path, _Place] = {}
        self._distinct: dict[tuple[int, ...], Regular | None] = {}

    def lengths(self, path: Path) -> Lengths | None:
        return (self._known.get(path) or self._look_up(path)).lengths

    def independent(self, path: Path) -> bool:
        return (self._known.get(path) or self._look_up(path)).independent

    def any_digits(self, path: Path) -> bool:
        return (self._known.get(path) or self._look_up(path)).any_digits

    def distinct(self, path: Path, array: bool) -> Regular | None:
        shapes = (self._known.get(path) or self._look_up(path)).shapes
        key = (array, *map(id, shapes))
        if key not in self._distinct:
            self._distinct[key] = _set_of_strings(shapes) if array else _open_keys(shapes)
        return self._distinct[key]

    def _look_up(self, path: Path) -> _Place:
        nodes, independent = {self._root}, True
        for step in path:
            shapes = [shape for node in nodes for shape in node.shapes]
            if isinstance(step, str):
                nodes = {n for s in shapes if isinstance(s, Object) for n in s.values(step)}
            else:
                arrays = [s for s in shapes if isinstance(s, Array) and step < s.high]
                nodes = {array.item(step) for array in arrays}
                nodes |= {array.wanted[0] for array in arrays if array.wanted}
                independent &= not any(array.unique for array in arrays)
            # Branches that take different values here are told apart by the one that is written.
            nodes = {node for node in nodes if node.shapes}
            independent &= len(nodes) == 1
        if len(self._known) > _MAX_REMEMBERED:
            self._known = {}
        shapes = [shape for node in nodes for shape in node.shapes]
        any_digits = independent and not any(map(_limits_digits, shapes))
        place = self._known[path] = _Place(shapes, _lengths(shapes), independent, any_digits)
        return place


def contested(root: Node) -> set[Node]:
    """The nodes whose arrays may share their path with another branch's."""
    forks = [node for node in reachable(root) if _forks(node)]
    return set(reachable(Node([shape for node in forks for shape in node.shapes]))).union(forks)


def _forks(node: Node) -> bool:
    arrays = [shape for shape in node.shapes if isinstance(shape, Array)]
    objects = [shape for shape in node.shapes if isinstance(shape, Object)]
    inside = any(a.wanted for a in arrays) or any(len(o.others) > 1 for o in objects)
    return inside or len(arrays) > 1 or len(objects) > 1


def _lengths(shapes: list[Shape]) -> Lengths | None:
    if any(map(_limits_content, shapes)):
        return None
    strings = [String(), *(shape for shape in shapes if isinstance(shape, String))]
    return Lengths(max(s.low for s in strings), min(s.high for s in strings))


def _limits_content(shape: Shape) -> bool:
    if isinstance(shape, Choices):
        return any(isinstance(value, str) for value in shape.values)
    return isinstance(shape, String) and shape.content is not ANYTHING


def _limits_digits(shape: Shape) -> bool:
    if isinstance(shape, Choices):
        return any(type(value) in (int, float) for value in shape.values)
    if not isinstance(shape, Number):
        return False
    stepped = shape.step is not None and not (shape.integer and shape.step == 1)
    return stepped or (shape.low, shape.high) != (Number.low, Number.high)


def _union(languages: list[Regular], words: list[str]) -> Regular:
    """All of these, or more if they would take long to put together."""
    if ANYTHING in languages or len(words) > _MAX_WORDS:
        return ANYTHING
    return either(*languages, *map(word, words))


def _set_of_strings(shapes: list[Shape]) -> Regular | None:
    arrays = [shape for shape in shapes if isinstance(shape, Array)]
    if not all(array.unique for array in arrays):
        return None
    items = [shape for array in arrays for node in array.children() for shape in node.shapes]
    languages = [item.language for item in items if isinstance(item, String)]
    values = (value for item in items if isinstance(item, Choices) for value in item.values)
    words = [value for value in values if isinstance(value, str)]
    return _union(languages, words) if languages or words else None


def _open_keys(shapes: list[Shape]) -> Regular | None:
    objects = [shape for shape in shapes if isinstance(shape, Object)]
    if not objects:  # The engine has relaxed this place.
        return ANYTHING
    if not any(shape.others or len(shape.properties) > BITS for shape in objects):
        return None
    names = [names for shape in objects for names, _ in shape.others]
    return _union(names, [key for shape in objects for key in shape.writable])
