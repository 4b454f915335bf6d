"""Keeping the digits of a number that a float can't hold, for an argument such as a `Decimal`."""

from collections.abc import Iterator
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
        numeric = [s for s in shapes if isinstance(s, String) and not s.admits("a")]
        for text in _exact_spellings(value, written) if numeric else ():
            if any(shape.admits(text) for shape in numeric):
                return text
    return value


def _exact_spellings(value: float, written: str) -> Iterator[str]:
    """`written`, if `value` lost digits, and then without its exponent, for pydantic 2.12."""
    exponent = written.lower().partition("e")[2]
    if len(exponent) < 9 and Decimal(written) != Decimal(repr(value)):  # Decimal has limits too.
        yield written
        if 0 < len(exponent) < 5:
            yield f"{Decimal(written):f}"
