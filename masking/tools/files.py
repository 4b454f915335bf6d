"""Tools from a file."""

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
_COMMENTS = r"(?:\s|#.*\n)*"
# What a file that starts this way seems to be.
_OTHER_LANGUAGES = {
    "$": "be empty. Save the tools in it.",
    "<": "be HTML or XML. Download the raw JSON file.",
    "```": "be Markdown. Keep only what is between the fences.",
    "(?:event|data): ": "be a stream of events. Keep only what follows 'data:'.",
    "version https://git-lfs": "be a Git LFS pointer. Run git lfs pull.",
    rf'{_COMMENTS}(?:"""|@|(?:import|from|def|async|class|export|const) )': (
        "be source code. Import the tools, and pass them themselves."
    ),
    rf"{_COMMENTS}(?:\[\[?[\w.-]+\]\]?\s*\n|\w+ = )": "be TOML, or code. Convert it to JSON.",
    rf"{_COMMENTS}(?:---|- |[\w.-]+:\s)": "be YAML. Convert it, or pass yaml.safe_load(file).",
}
# What a file seems to do, where JSON stops at this.
_NOT_IN_JSON = {
    "//|/\\*": "have comments, which JSON doesn't allow. Remove them.",
    "'|True|False|None": "be a printed Python value. Write it with json.dump.",
}


def load_tools(source: Any, prefix: str = "") -> list[Tool]:
    """Read tools from a file of JSON or JSON Lines, or from anything that `ToolMask` takes.

    A prefix gives other people's tools names that one pattern can select. A call to such a tool
    has the name that its owner knows in `original_name`.

    >>> tools = load_tools("github.json", prefix="gh_") + load_tools("notion.json", prefix="nt_")
    """
    if not isinstance(prefix, str):
        raise MaskingError(f"prefix must be a string, such as 'gh_', not {prefix!r}.")
    if not isinstance(source, str | os.PathLike):
        return as_tools(source, prefix=prefix)
    path = os.fspath(source)
    tools = as_tools(_read_json(path), prefix=prefix, source=path)
    if not tools:
        raise MaskingError(f"{path} holds no tools. List at least one.")
    return tools


def _read_json(path: str) -> Any:
    """The file's value, or a list of its values if it has several, as JSON Lines does."""
    try:
        data = Path(path).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        values = list(_values(text, path))
    except OSError as error:
        raise MaskingError(f"Can't read {path!r:.200}: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        raise _not_json(path, error) from None
    except UnicodeDecodeError as error:
        if data.startswith((b"PK", b"\x1f\x8b")):
            raise MaskingError(f"{path} seems to be compressed. Unpack it.") from None
        raise MaskingError(
            f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8."
        ) from None
    except RecursionError:
        raise MaskingError(f"{path} nests too deeply to be read. Flatten its schemas.") from None
    except (ValueError, RuntimeError) as error:
        raise MaskingError(f"Can't read {path!r}: {error}.") from None
    return values if values[1:] else values[0]


def _values(text: str, path: str) -> Iterator[Any]:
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
    while (start := _NOT_SPACE.search(text, end)) or not end:
        value, end = decoder.raw_decode(text, start.start() if start else 0)
        yield value


def _not_json(path: str, error: json.JSONDecodeError) -> MaskingError:
    text, place = error.doc, f"line {error.lineno}, column {error.colno}"
    start, rest = text.lstrip()[:500], text[error.pos : error.pos + 10]
    for at, pattern, advice in [
        *((start, *entry) for entry in _OTHER_LANGUAGES.items()),
        *((rest, *entry) for entry in _NOT_IN_JSON.items()),
    ]:
        if re.match(pattern, at):
            return MaskingError(f"{path} is not valid JSON at {place}. It seems to {advice}")
    near = text[max(error.pos - 30, 0) : error.pos + 30]
    names = _NAME.findall(text, 0, error.pos)
    after = f", in or after tool {names[-1]!r}" if names else ""
    return MaskingError(
        f"{path} is not valid JSON at {place}{after}: "
        f"{error.msg.removesuffix(' at')}, near {near!r}. Fix it there."
    )
