"""Keeping the digits of a number that a float can't hold, for an argument such as a `Decimal`."""

from decimal import Decimal
from typing import Any

from masking.schema.shapes import Array, Node, Object, String


def keep_digits(nodes: list[Node], value: Any, written: Any) -> Any:
    """`value`, with such numbers as text wherever the schema takes text only if it is a number.

    Args:
        nodes: what may stand in the place of `value`.
        written: the same value, with each float as the text that it was read from.
    """
    shapes = [shape for node in nodes if not node.free for shape in node.shapes]
    if not shapes:
        return value
    if isinstance(value, dict):
        objects = [shape for shape in shapes if isinstance(shape, Object)]
        return {
            key: keep_digits([n for o in objects for n in o.values(key)], each, written[key])
            for key, each in value.items()
        }
    if isinstance(value, list):
        arrays = [shape for shape in shapes if isinstance(shape, Array)]
        return [
            keep_digits([array.item(i) for array in arrays], each, written[i])
            for i, each in enumerate(value)
        ]
    if isinstance(value, float):
        texts = (shape for shape in shapes if isinstance(shape, String))
        takes_it = any(text.admits(written) and not text.admits("a") for text in texts)
        if takes_it and len(written.lower().partition("e")[2]) < 9:  # Decimal has limits too.
            return value if Decimal(written) == Decimal(repr(value)) else written
    return value
