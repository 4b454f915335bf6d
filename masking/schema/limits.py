"""How large a schema may be, and the error for one that can't be used."""

import json
from collections.abc import Mapping
from typing import Any

from masking.schema.keywords import subschemas

MAX_BYTES = 1 << 20
MAX_DEPTH = 64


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
    except RecursionError:
        raise BadSchema(
            "", f"it holds itself, or nests deeper than the limit of {MAX_DEPTH} levels. Use $ref."
        ) from None
    except (TypeError, ValueError) as error:
        raise BadSchema("", f"it isn't JSON: {error}. Use plain JSON values.") from None
    if len(text) > MAX_BYTES // 4 and len(text.encode(errors="replace")) > MAX_BYTES:
        raise BadSchema("", "it is larger than the limit of 1 MB. Shorten it, or split the tool.")
    if text.count("{") > MAX_DEPTH and text.startswith("{"):
        level = [json.loads(text)]
        for _ in range(MAX_DEPTH + 1):
            level = [inner for schema in level for _, inner in subschemas(schema)]
        if level:
            raise too_deep()
    return text
