"""The types that a parameter may have, for formats whose text doesn't show which it has."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from masking.formats.call_format import CallFormat
from masking.schema.regular import ANYTHING
from masking.schema.shapes import Array, Choices, Node, Object, String


class Kinds(NamedTuple):
    """The JSON types that a schema allows for one value."""

    strings: bool
    any_string: bool
    others: bool
    brackets: bytes
    """The opening brackets of the arrays and objects that it allows."""

    @classmethod
    def of(cls, nodes: Iterable[Node]) -> Kinds:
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
