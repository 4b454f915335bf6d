"""Checking a value that the model wrote against its schema, in bounded time.

Closed objects and exact numbers are checked on the normal form, and the rest on the schema itself.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from masking.schema.document import Subschema
from masking.schema.keywords import escaped
from masking.schema.plain import deadline, is_plainly_valid, repeats
from masking.schema.shapes import Array, Node, Object, Path, Shape, String

_SECONDS, _SECONDS_PER_BYTE = 0.5, 2e-5


def problem(schema: Subschema, value: Any) -> str | None:
    """Why `value` is invalid, or None. Raises TimeoutError rather than take long."""
    deadline.set(time.thread_time() + _SECONDS + _SECONDS_PER_BYTE * len(json.dumps(value)))
    if is_plainly_valid(schema, value):
        return None
    from masking.schema.validator import violation  # jsonschema is slow to import.

    if (error := violation(schema, value)) is None:
        return None
    message = error.message
    if len(message) > 300:  # It quotes the value, which may be a whole file.
        message = f"{message[:120]} ... {message[-160:]}"
    return f"at {pointer(error.absolute_path)}: {message}" if error.absolute_path else message


def pointer(path: Any) -> str:
    """Keys and indices as a JSON pointer."""
    return "".join(f"/{escaped(str(step))}" for step in path)


def unlisted_key(root: Node, arguments: dict[str, Any]) -> Path | None:
    """The path to a key that a closed object doesn't list, in otherwise valid `arguments`.

    It is empty if each key is listed, but by different branches. None means that all is well.
    """
    return _Walk().node(root, arguments, branching=False)


def fits(nodes: list[Node], value: Any) -> bool:
    """Whether one of `nodes` allows the value."""
    return any(_Walk().node(node, value, branching=True) is None for node in nodes)


class _Walk:
    """Matches a value against the normal form, and returns the path to a mismatch or None.

    Unless `branching`, it tests only keys. In a valid value, the rest matters only to tell a
    union's branches apart.
    """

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
            if not isinstance(value, list) or (branching and shape.unique and repeats(value)):
                return ()
            wanted, count = ([shape.wanted[0]], shape.wanted[1]) if shape.wanted else ([], 0)
            hits = (self.node(node, each, True) is None for node in wanted for each in value)
            if branching and sum(hits) < count:
                return ()
            members = ((i, [shape.item(i), *wanted], each) for i, each in enumerate(value))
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


def keep_digits(nodes: list[Node], value: Any, written: Any) -> Any:
    """Replace each float that lost digits by its text, where the schema takes numeric strings.

    Args:
        nodes: the schemas of `value`, such as that of a `Decimal` parameter.
        written: the same value, with each float as the text that it was read from.
    """
    shapes = [shape for node in nodes if not node.free for shape in node.shapes]
    if not shapes:
        return value
    if isinstance(value, dict):
        return {
            key: keep_digits(Node(shapes).at(key), each, written[key])
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [keep_digits(Node(shapes).at(i), each, written[i]) for i, each in enumerate(value)]
    if isinstance(value, float):
        numeric = [s for s in shapes if isinstance(s, String) and not s.admits("a")]
        for text in _exact_spellings(value, written) if numeric else ():
            if any(shape.admits(text) for shape in numeric):
                return text
    return value


def _exact_spellings(value: float, written: str) -> Iterator[str]:
    """If `value` lost digits: `written`, then the same with no exponent, for pydantic 2.12."""
    exponent = written.lower().partition("e")[2]
    if len(exponent) < 9 and Decimal(written) != Decimal(repr(value)):  # Decimal has limits too.
        yield written
        if 0 < len(exponent) < 5:
            yield f"{Decimal(written):f}"
