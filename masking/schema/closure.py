"""Checking a value against the normal form, whose closed objects JSON Schema knows nothing of."""

from typing import Any

from masking.schema.shapes import Array, Node, Object, Path, Shape


def fits(node: Node, value: Any) -> bool:
    """Whether `value` has one of the node's shapes. `uniqueItems` and `contains` aren't checked."""
    return _Walk().node(node, value, branching=True) is None


def stray(root: Node, arguments: dict[str, Any]) -> Path | None:
    """The path to a key of valid `arguments` that its closed object doesn't list, or None."""
    return _Walk().node(root, arguments, branching=False)


class _Walk:
    """Finds the path to what doesn't fit. Scalars are checked only if `branching`: in a union."""

    def __init__(self) -> None:
        self.known: dict[tuple[Node, int, bool], Path | None] = {}

    def node(self, node: Node, value: Any, branching: bool) -> Path | None:
        nested = isinstance(value, dict | list)
        if node.free or (node.shapes and not nested and not branching):
            return None
        key = (node, id(value), branching)
        if key not in self.known:
            branching |= sum(isinstance(shape, Array | Object) for shape in node.shapes) > 1
            self.known[key] = _best([self.shape(s, value, branching) for s in node.shapes])
        return self.known[key]

    def shape(self, shape: Shape, value: Any, branching: bool) -> Path | None:
        if isinstance(shape, Object):
            if not isinstance(value, dict) or not shape.required <= value.keys():
                return ()
            members: Any = ((key, shape.values(key), each) for key, each in value.items())
        elif isinstance(shape, Array):
            if not isinstance(value, list):
                return ()
            members = ((i, [shape.item(i)], each) for i, each in enumerate(value))
        else:
            return None if shape.admits(value) else ()
        for step, nodes, each in members:
            path = _best([self.node(node, each, branching) for node in nodes])
            if path is not None:
                # A listed key with a wrong value only says that this is the wrong branch.
                return (step, *path) if path or not any(n.shapes for n in nodes) else ()
        return None if shape.low <= len(value) <= shape.high else ()


def _best(paths: list[Path | None]) -> Path | None:
    """None if one branch fits, or else the failure of the branch that got furthest."""
    failures = [path for path in paths if path is not None]
    return max(failures, key=len, default=()) if len(failures) == len(paths) else None
