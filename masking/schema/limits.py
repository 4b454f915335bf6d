"""How large a schema may be, and the error for one that can't be used."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from masking.schema.keywords import subschemas

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_NESTING = 256
"""Of arrays and objects of any kind, as in a `default`. Much more overflows Python's stack."""


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r:.60}")
    return dict(value)


# Looking for a cycle doubles the time. Without that, one is met as nesting that never ends.
_encode = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_as_dict
).encode


class BadSchema(Exception):
    """A schema is invalid or past a limit. The catalog adds the tool and the file."""

    def __init__(self, pointer: str, message: str) -> None:
        super().__init__(f"at {pointer}, {message}" if pointer else message)


def too_deep() -> BadSchema:
    return BadSchema("", f"it nests deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def explodes() -> BadSchema:
    return BadSchema(
        "", "its expansion explodes. Use fewer levels of $ref, allOf, anyOf and oneOf."
    )


def serialised(document: Any) -> str:
    """The document as JSON, if it is within the limits."""
    try:
        text = _encode(document)
        deep = text.count("{") > MAX_DEPTH or text.count("[") > MAX_NESTING - MAX_DEPTH
        plain = json.loads(text) if deep and len(text) <= MAX_BYTES else None
    except RecursionError:
        raise BadSchema(
            "", f"it holds itself, or nests deeper than the limit of {MAX_DEPTH} levels. Use $ref."
        ) from None
    except (TypeError, ValueError) as error:
        raise BadSchema("", f"it isn't JSON: {error}. Use plain JSON values.") from None
    if len(text) > MAX_BYTES // 4 and len(text.encode(errors="replace")) > MAX_BYTES:
        raise BadSchema("", "it is larger than the limit of 1 MB. Shorten it, or split the tool.")
    if isinstance(plain, dict) and _deeper(plain, MAX_DEPTH, _subschemas):
        raise too_deep()
    if isinstance(plain, dict | list) and _deeper(plain, MAX_NESTING, _containers):
        raise BadSchema(
            "", f"a value in it nests deeper than the limit of {MAX_NESTING} levels. Flatten it."
        )
    return text


def _deeper(root: Any, limit: int, children: Callable[[Any], Iterable[Any]]) -> bool:
    level = [root]
    for _ in range(limit + 1):
        if not (level := [child for each in level for child in children(each)]):
            return False
    return True


def _subschemas(schema: Any) -> Iterable[Any]:
    return (inner for _, inner in subschemas(schema))


def _containers(value: Any) -> Iterable[Any]:
    inner = value.values() if isinstance(value, dict) else value
    return (each for each in inner if isinstance(each, dict | list))
