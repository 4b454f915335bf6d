"""A folder that serves as the model's memory, and the file tools that work on it."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from inspect import signature
from pathlib import Path
from typing import Annotated, NamedTuple
from uuid import uuid4

from pydantic import Field

from masking.errors import MaskingError, check_count
from masking.tools.catalog import Catalog

RESULTS = "results"
TODO = "todo.md"
_MAX_BYTES = 100_000_000  # The tools hold a file in memory.
_MAX_DEPTH = 64  # Python's own tools for folders, such as `rmtree`, recurse on each level.
_TEMPORARY = re.compile(r"\.[0-9a-f]{32}\.tmp")  # Left by a killed `write_atomically`.
_NOTE_ROOM = 60  # For the line that says that more follows.
_EXCERPT = 60  # Characters shown on each side of a match.


class Folder(NamedTuple):
    """The files under `root`. A path that leads outside it is refused."""

    root: Path

    def locate(self, path: str) -> Path:
        with _file_errors("find", path):
            real = os.path.realpath(self.root / path)
            # At a loop of links, realpath gives up and returns the rest of the path unresolved.
            settled = os.path.realpath(real) == real
        if not settled or not Path(real).is_relative_to(self.root):
            raise MaskingError(f"{path!r} is outside the workspace. Use a path from file_list.")
        return Path(real)

    def read(self, path: str) -> str:
        file = self.locate(path)
        with _file_errors("read", path):
            if not file.is_file():
                raise MaskingError(f"There is no file {path!r}. Use a path from file_list.")
            if file.stat().st_size > _MAX_BYTES:
                raise MaskingError(f"{path!r} is over {_MAX_BYTES:,} bytes. Use a smaller file.")
            return file.read_bytes().decode()

    def write(self, path: str, data: bytes) -> None:
        file = self.locate(path)
        if file.is_dir():
            raise MaskingError(f"{path!r} is a folder. Give the path of a file.")
        if len(file.relative_to(self.root).parts) > _MAX_DEPTH:
            raise MaskingError(
                f"{path!r:.60} is over {_MAX_DEPTH} folders deep. Use a shorter path."
            )
        if _TEMPORARY.fullmatch(file.name):
            raise MaskingError(f"{path!r} is named like an unfinished write. Use another name.")
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, data)

    def walk(self, path: str) -> list[tuple[str, Path]]:
        """The regular files at or under `path`, by name. Links on the way down are skipped."""
        top = self.locate(path)
        if not os.path.exists(top):
            raise MaskingError(f"There is no file or folder {path!r}. Use '.' for all files.")
        found = [top]
        for entry in found:  # Not `os.walk`, which recurses.
            if os.path.isdir(entry) and not os.path.islink(entry):
                with suppress(OSError):
                    found += entry.iterdir()
        whole = (file for file in found if not _TEMPORARY.fullmatch(file.name))
        regular = (file for file in whole if os.path.isfile(file) and not os.path.islink(file))
        return sorted((file.relative_to(self.root).as_posix(), file) for file in regular)

    def store(self, data: bytes, suffix: str = ".txt") -> str:
        """Write a result under `results/`, and return its path."""
        path = result_path(data, suffix)
        with _file_errors("write", path):
            self.write(path, data)
        return path

    def copy_from(self, other: Folder) -> None:
        """Copy the files of `other` that aren't here."""
        for name, file in other.walk("."):
            with _file_errors("copy", name):
                if not self.locate(name).exists():
                    self.write(name, file.read_bytes())


class Workspace:
    """A folder for large results, the model's notes and its `todo.md`. It is made if absent.

    Args:
        limit: the most characters of a result that go into the context. A longer one is written
            to a file, and the context gets its first `preview` characters and the file's path.
        recite_every: repeat `todo.md` to the model every so many steps. None turns that off.
    """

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
        with _file_errors("make the workspace", os.fspath(root)):
            self.root = Path(os.path.realpath(os.path.expanduser(root)))
            self.root.mkdir(parents=True, exist_ok=True)
        self._folder = Folder(self.root)

    def __repr__(self) -> str:
        return f"Workspace({str(self.root)!r})"

    @property
    def tools(self) -> list[Callable[..., str]]:
        """The four `file_` methods, for the mask's catalog."""
        return [self.file_read, self.file_search, self.file_list, self.file_write]

    def files(self) -> list[str]:
        """The paths of all files, sorted: an `enum` for `Choice(narrow=...)`."""
        return [name for name, _ in self._folder.walk(".")]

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
        text = self._folder.read(path)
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
        with _file_errors("list", path):
            lines = (
                f"{name} ({file.stat().st_size} bytes)" for name, file in self._folder.walk(path)
            )
            return self._fit(lines, "path") or "No files."

    def file_write(self, path: str, content: str) -> str:
        """Write a file in the workspace. Keep your plan in todo.md, and update it as you go.

        Args:
            path: The file's path.
            content: All of its new text.
        """
        if (
            self._folder.locate(path).relative_to(self.root).as_posix().split("/")[0].lower()
            == RESULTS
        ):
            raise MaskingError(f"{RESULTS}/ holds past results and is read-only. Use another path.")
        with _file_errors("write", path):
            self._folder.write(path, content.encode())
        return f"Wrote {len(content)} characters to {path}."

    def _matches(self, needle: str, path: str) -> Iterator[str]:
        pattern = re.compile(re.escape(needle), re.IGNORECASE)
        for name, file in self._folder.walk(path):
            try:
                text = self._folder.read(name)
            except MaskingError:
                if file == self._folder.locate(path):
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


def result_path(data: bytes, suffix: str = ".txt") -> str:
    """The path for a result. It is a hash of the content, so forks and reruns get the same ids."""
    return f"{RESULTS}/{sha256(data).hexdigest()[:12]}{suffix}"


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` with `data`. Whenever the process dies, it holds the old bytes or the new."""
    temporary = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if path.is_file():
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _file_errors(verb: str, path: str) -> Iterator[None]:
    """Raise file errors as `MaskingError`, without the absolute path, since the model reads it."""
    try:
        yield
    except UnicodeError:
        raise MaskingError(f"Can't {verb} {path!r}: only UTF-8 text is supported.") from None
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MaskingError(f"Can't {verb} {path!r}: {cause}. Use another path.") from None
