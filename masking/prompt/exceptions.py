"""An exception as the text that a model reads."""

import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.error import HTTPError

from masking.errors import MaskingError

ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=[>,;])")
_MOST_DETAIL = 2000  # Characters of an output or a body.


def describe(error: BaseException, depth: int = 4) -> str:
    """Its type and message, and what else it carries that says how to do better.

    No traceback: its paths and line numbers differ between machines and tell a model little.
    """
    if isinstance(error, MaskingError):
        return str(error)
    text = ADDRESS.sub("", f"{type(error).__name__}: {error}").removesuffix(": ")
    lines = [text, *map(str, getattr(error, "__notes__", ()))]
    for label, value in _details(error):
        detail = value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
        if (detail := detail.strip()) and not _has(text, detail):
            lines.append(f"{label}: {_shortened(detail)}")
    group = getattr(error, "exceptions", None) or ()
    lines += [describe(inner, depth) for inner in group if isinstance(inner, BaseException)]
    if depth and error.__cause__ and (cause := describe(error.__cause__, depth - 1)):
        is_told = "\n" not in cause and _has(text, str(error.__cause__))
        lines += [] if is_told else [f"Caused by {cause}"]
    return "\n".join(lines)


def _has(message: str, part: str) -> bool:
    return len(part) > 20 and part in message  # A shorter one may be there by chance.


def _details(error: BaseException) -> Iterator[tuple[str, object]]:
    """Where `subprocess`, the HTTP clients and JSON-RPC keep what their messages leave out."""
    for name in "stderr", "stdout", "body", "data":
        if isinstance(value := getattr(error, name, None), str | bytes | dict | list):
            yield name, value
    with suppress(Exception):  # A body may be absent, closed, or never have been read.
        if isinstance(error, HTTPError):
            # It can be read only once, and the result may be rendered again.
            body = vars(error).get("_body") or error.read(_MOST_DETAIL * 50)
            yield "response", vars(error).setdefault("_body", body)
        elif not getattr(error, "body", None):
            text = error.response.text  # type: ignore[attr-defined]
            yield "response", text if isinstance(text, str) else ""


def _shortened(text: str) -> str:
    """Its start and its end, in whole words. A compiler's cause is first, Python's last."""
    if len(text) <= _MOST_DETAIL:
        return text
    start, end = text[: _MOST_DETAIL // 2], text[-_MOST_DETAIL // 2 :]
    return f"{start.rsplit(None, 1)[0]}\n[...]\n{end.split(None, 1)[-1]}"
