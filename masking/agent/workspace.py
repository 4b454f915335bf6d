"""A folder that serves as the model's memory, and the file tools that work on it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from inspect import signature
from pathlib import Path
from typing import Annotated

from pydantic import Field

from masking.agent.folder import RESULTS, Folder, file_errors, make_folder
from masking.errors import Fixed, MaskingError, check_count
from masking.tools.catalog import Catalog

_NOTE_ROOM = 60  # For the line that says that more follows.
_EXCERPT = 60  # Characters shown on each side of a match.


class Workspace(Fixed):
    """A folder for large results, the model's notes and its `todo.md`. It is made if absent.

    Args:
        limit: the most characters of a result that go into the context. A longer one is written
            to a file, and the context gets its first `preview` characters and the file's path.
        recite_every: repeat `todo.md` to the model every so many steps. None turns that off.
    """

    limit: int
    preview: int
    recite_every: int | None
    root: Path
    folder: Folder

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        limit: int = 4000,
        preview: int | None = None,
        recite_every: int | None = 4,
    ) -> None:
        if not isinstance(root, str | os.PathLike) or not os.fspath(root):
            raise MaskingError(f"A workspace is a Workspace or a folder's path, not {root!r}.")
        check_count("limit", limit, 100)
        self.limit = limit
        self.preview = limit // 8 if preview is None else preview
        check_count("preview", self.preview, 0, limit)
        if recite_every is not None:
            check_count("recite_every", recite_every, 1)
        self.recite_every = recite_every
        with file_errors("make the workspace", os.fspath(root)):
            self.root = Path(os.path.realpath(os.path.expanduser(root)))
            make_folder(self.root)
        self.folder = Folder(self.root)

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    @property
    def tools(self) -> list[Callable[..., str]]:
        """The four `file_` methods, for the mask's catalog."""
        return [self.file_read, self.file_search, self.file_list, self.file_write]

    def files(self) -> list[str]:
        """The paths of all files, sorted: an `enum` for `Choice(narrow=...)`."""
        return [name for name, _ in self.folder.walk(".")]

    # These docstrings are the tools' descriptions, and so part of every prompt.

    def file_read(
        self,
        path: str,
        start: Annotated[int, Field(ge=0)] = 0,
        length: Annotated[int, Field(ge=1)] = 1_000_000,
    ) -> str:
        """Read a file in the workspace, or a range of it.

        Args:
            path: The file's path.
            start: How many characters to skip.
            length: The most characters to read.
        """
        if start < 0 or length < 1:
            raise MaskingError("start must be 0 or more, and length 1 or more.")
        text = self.folder.read(path)
        if start > len(text):
            raise MaskingError(f"{path!r} has only {len(text)} characters. Use a lower start.")
        wanted = text[start : start + length]
        if len(wanted) <= self.limit:
            return wanted
        shown = wanted[: self.limit - _NOTE_ROOM]
        return f"{shown}\n[More follows: read on with start={start + len(shown)}.]"

    def file_search(self, text: str, path: str = ".") -> str:
        """Find text in the workspace's files. Each match comes with its file and its start.

        Args:
            text: The exact text, in upper or lower case.
            path: The file or folder to search.
        """
        if not text:
            raise MaskingError("There is no text to search for. Give a word or a phrase.")
        return self._fit(self._matches(text, path), "text or path") or "No matches."

    def file_list(self, path: str = ".") -> str:
        """List the workspace's files and their sizes.

        Args:
            path: The folder to list.
        """
        with file_errors("list", path):
            lines = (
                f"{name} ({file.stat().st_size} bytes)" for name, file in self.folder.walk(path)
            )
            return self._fit(lines, "path") or "No files."

    def file_write(self, path: str, content: str) -> str:
        """Write a file in the workspace. Keep your plan in todo.md, and update it as you go.

        Args:
            path: The file's path.
            content: All of its new text.
        """
        if (
            self.folder.locate(path).relative_to(self.root).as_posix().split("/")[0].lower()
            == RESULTS
        ):
            raise MaskingError(f"{RESULTS}/ holds past results and is read-only. Use another path.")
        with file_errors("write", path):
            self.folder.write(path, content.encode())
        return f"Wrote {len(content)} characters to {path}."

    def _matches(self, needle: str, path: str) -> Iterator[str]:
        pattern = re.compile(re.escape(needle), re.IGNORECASE)
        for name, file in self.folder.walk(path):
            try:
                text = self.folder.read(name)
            except MaskingError:
                if file == self.folder.locate(path):
                    raise
                continue  # One picture in a folder shouldn't stop the search.
            for match in pattern.finditer(text):
                before = text[max(0, match.start() - _EXCERPT) : match.start()].split("\n")[-1]
                after = text[match.end() : match.end() + _EXCERPT].split("\n")[0]
                excerpt = f"{before}{match[0]}{after}".rstrip()
                yield f"{name}, start={match.start() - len(before)}: {excerpt}"

    def _fit(self, lines: Iterable[str], narrower: str) -> str:
        """Join as many lines as fit in `limit`. A longer result would itself be moved to a file."""
        text, room = "", self.limit - _NOTE_ROOM
        for line in lines:
            text += f"\n{line}" if text else line
            if len(text) > room:
                whole_lines = text[:room].rsplit("\n", 1)[0]
                return f"{whole_lines}\n[There is more: use a narrower {narrower}.]"
        return text


def as_workspace(
    value: Workspace | str | os.PathLike[str], like: Workspace | None = None
) -> Workspace:
    """Read a path as the workspace there, with the settings of `like` or else the defaults."""
    if isinstance(value, Workspace):
        return value
    if like is None:
        return Workspace(value)
    return Workspace(value, limit=like.limit, preview=like.preview, recite_every=like.recite_every)


def with_plan(workspace: Workspace, plan: str | None) -> Workspace:
    """The same files and settings, but for `todo.md`, which is the one of this name."""
    other = copy(workspace)
    vars(other)["folder"] = Folder(workspace.root, plan)
    return other


def require_file_tools(workspace: Workspace, catalog: Catalog) -> None:
    """Raise unless the catalog has the file tools, which the model needs for stored results."""
    for tool in workspace.tools:
        at = catalog.index.get(tool.__name__)
        listed = None if at is None else catalog.tools[at].parameters.get("properties", {})
        if listed is None or listed.keys() != signature(tool).parameters.keys():
            raise MaskingError(
                f"The mask lacks the workspace's {tool.__name__}. Put workspace.tools in the "
                "catalog from the start: ToolMask(tokenizer, [*tools, *workspace.tools])."
            )
