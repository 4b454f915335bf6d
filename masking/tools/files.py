"""Tools from a file."""

import json
import os
import re
from pathlib import Path
from typing import Any

from masking.errors import MaskingError
from masking.tools.catalog import Tool
from masking.tools.definitions import as_tools

_NAME = re.compile(r'"name"\s*:\s*"([^"\n]{1,256})"')


def load_tools(source: Any, prefix: str = "") -> list[Tool]:
    """Read tools from a JSON file, or from anything that `ToolMask` takes.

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
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise MaskingError(f"Can't read {path!r:.200}: {error.strerror}. Check the path.") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        names = _NAME.findall(error.doc, 0, error.pos)
        after = f", in or after tool {names[-1]!r}" if names else ""
        raise MaskingError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}{after}: "
            f"{error.msg.removesuffix(' at')}, near {near!r}. Fix it there."
        ) from None
    except UnicodeDecodeError as error:
        raise MaskingError(
            f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8."
        ) from None
    except RecursionError:
        raise MaskingError(f"{path} nests too deeply to be read. Flatten its schemas.") from None
    except ValueError as error:
        raise MaskingError(f"Can't read {path!r}: {error}.") from None
