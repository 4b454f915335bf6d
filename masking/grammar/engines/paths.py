"""What the normal form says about a path, which lets the mask treat different texts as one."""

from masking.grammar.engine import Path
from masking.tools.schema.regular import ANYTHING
from masking.tools.schema.shapes import Array, Choices, Node, Object, String

_MAX_REMEMBERED = 4096


class Paths:
    """The half of a `Grammar` that is the same for every engine."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._known: dict[Path, tuple[bool, bool]] = {}

    def free_string(self, path: Path) -> bool:
        return (self._known.get(path) or self._look_up(path))[0]

    def independent(self, path: Path) -> bool:
        return (self._known.get(path) or self._look_up(path))[1]

    def _look_up(self, path: Path) -> tuple[bool, bool]:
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
        answers = self._known[path] = not any(map(_limits_strings, nodes)), independent
        return answers


def _limits_strings(node: Node) -> bool:
    return any(
        (isinstance(shape, String) and shape.language is not ANYTHING)
        or (isinstance(shape, Choices) and any(isinstance(value, str) for value in shape.values))
        for shape in node.shapes
    )
