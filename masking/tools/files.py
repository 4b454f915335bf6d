"""`load_tools`: reading tools from a file, and giving them a prefix."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from masking.errors import MaskingError
from masking.tools.catalog import Tool
from masking.tools.definitions import as_tools

_NAME = re.compile(r'"name"\s*:\s*"([^"\n]{1,256})"')
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


def load_tools(source: Any, prefix: str = "") -> list[Tool]:
    """Read tools from a file of JSON or JSON Lines, or from anything that `ToolMask` takes.

    `prefix` goes before each name, so that one glob selects all of these tools. A call's
    `original_name` is the name without it, which the tool's server knows.

    >>> tools = load_tools("github.json", prefix="gh_") + load_tools("notion.json", prefix="nt_")
    """
    if not isinstance(prefix, str):
        raise MaskingError(f"prefix must be a string, such as 'gh_', not {prefix!r}.")
    if not isinstance(source, str | os.PathLike):
        return as_tools(source, prefix=prefix)
    path = os.fspath(source)
    tools = as_tools(read_json(path), prefix=prefix, source=path)
    if not tools:
        raise MaskingError(f"{path} holds no tools. List at least one.")
    return tools


def read_json(path: str, *, quote: bool = True) -> Any:
    """The file's value, or a list of its values if it has several, as JSON Lines does.

    Args:
        quote: whether an error may show the text around it. A file of settings may hold keys.
    """
    try:
        data = Path(path).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data), "surrogatepass")  # As `json.loads` does.
        values = list(_values(text, path))
    except OSError as error:
        raise MaskingError(f"Can't read {path!r:.200}: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 30, 0) : error.pos + 30]
        names = _NAME.findall(text, 0, error.pos)
        after = f", in or after tool {names[-1]!r}" if names else ""
        advice = f", near {near!r}. Save the tools as JSON or JSON Lines" if quote else ""
        raise MaskingError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}{after}: "
            f"{error.msg.removesuffix(' at')}{advice}."
        ) from None
    except UnicodeDecodeError as error:
        raise MaskingError(
            f"{path} is not UTF-8 text at byte {error.start}. Save it as UTF-8."
        ) from None
    except RecursionError:
        raise MaskingError(f"{path} nests too deeply to be read. Flatten its schemas.") from None
    except (ValueError, RuntimeError) as error:
        raise MaskingError(f"Can't read {path!r}: {error}.") from None
    return values[0] if len(values) == 1 else values


def _values(text: str, path: str) -> Iterator[Any]:
    """The JSON values in `text`, with any white space between them."""

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = dict(pairs)
        if len(made) < len(pairs) and (lost := [k for k, v in pairs if v != made[k]]):
            warnings.warn(
                f"{path} gives the key {lost[0]!r:.60} twice in one object, and only the last "
                "counts. Rename or remove one.",
                stacklevel=6,
            )
        return made

    decoder, end = json.JSONDecoder(object_pairs_hook=make_object), 0
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value
