"""Which type a parameter has where nothing but its schema says so, as in `<zip>01234</zip>`."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from masking.formats.call_format import CallFormat
from masking.schema.regular import ANYTHING
from masking.schema.shapes import Array, Choices, Node, Object, Shape, String


class Kinds(NamedTuple):
    """What may stand in one place."""

    strings: bool
    any_string: bool
    others: bool
    brackets: bytes
    """Those that open its arrays and objects."""

    @classmethod
    def of(cls, nodes: Iterable[Node]) -> "Kinds":
        shapes = [shape for node in nodes for shape in node.shapes]
        texts = [isinstance(v, str) for s in shapes if isinstance(s, Choices) for v in s.values]
        texts += [isinstance(s, String) for s in shapes if not isinstance(s, Choices)]
        free = any(isinstance(s, String) and s.language is ANYTHING for s in shapes)
        kinds = {type(shape) for shape in shapes}
        brackets = b"[" * (Array in kinds) + b"{" * (Object in kinds)
        return cls(any(texts), free, not all(texts), brackets)


def is_untyped(form: CallFormat) -> bool:
    """Whether a parameter's text alone doesn't show if it is a string."""
    given = form.parameters
    if given is None or given.scalars.quote:
        return False
    return given.string.before in (given.other.before, *(each.before for _, each in given.typed))


def nodes_at(root: Node, key: str) -> list[Node]:
    """Those of which an argument must fit one."""
    return [node for s in root.shapes if isinstance(s, Object) for node in s.values(key)]


def fits(nodes: Iterable[Node], value: Any) -> bool:
    """Whether one of `nodes` has the value."""
    return any(node.free or any(_has(shape, value) for shape in node.shapes) for node in nodes)


def _has(shape: Shape, value: Any) -> bool:
    if isinstance(shape, Array):
        if not isinstance(value, list) or not shape.low <= len(value) <= shape.high:
            return False
        if shape.unique and len({json.dumps(v, sort_keys=True) for v in value}) < len(value):
            return False
        wanted, count = ([shape.wanted[0]], shape.wanted[1]) if shape.wanted else ([], 0)
        each = all(fits([shape.item(n), *wanted], item) for n, item in enumerate(value))
        return each and sum(fits(wanted, item) for item in value) >= count
    if isinstance(shape, Object):
        if not isinstance(value, dict) or not shape.low <= len(value) <= shape.high:
            return False
        each = all(fits(shape.values(key), item) for key, item in value.items())
        return each and shape.required <= value.keys()
    return not isinstance(value, list | dict) and shape.admits(value)
