"""Files that are written whole and for their owner alone, and a folder that confines paths."""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

from masking.errors import MaskingError

RESULTS = "results"
TODO = "todo.md"
_PLANS = ".plans"
_MAX_BYTES = 100_000_000  # The tools hold a file in memory.
_MAX_DEPTH = 64  # Python's own tools for folders, such as `rmtree`, recurse on each level.
_TEMPORARY = re.compile(r"\.[0-9a-f]{32}\.tmp")  # Left by a killed `write_atomically`.


class Folder(NamedTuple):
    """The files under `root`. A path that leads outside it is refused."""

    root: Path
    plan: str | None = None
    """Forks share a folder. Each has a `todo.md` of its own, kept out of sight under this name."""

    @property
    def todo(self) -> Path:
        return self.root / (f"{_PLANS}/{self.plan}.md" if self.plan else TODO)

    def locate(self, path: str) -> Path:
        with file_errors("find", path):
            real = os.path.realpath(self.root / path)
            # At a loop of links, realpath gives up and returns the rest of the path unresolved.
            settled = os.path.realpath(real) == real
        file = Path(real)
        if not settled or not file.is_relative_to(self.root) or self._is_hidden(file):
            raise MaskingError(f"{path!r} is outside the workspace. Use a path from file_list.")
        return self.todo if self.plan and file == self.root / TODO else file

    def read(self, path: str) -> str:
        file = self.locate(path)
        with file_errors("read", path):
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
                    found += (inner for inner in entry.iterdir() if not self._is_hidden(inner))
        if self.plan and top == self.root:
            found = [*(file for file in found if file != self.root / TODO), self.todo]
        whole = (file for file in found if not _TEMPORARY.fullmatch(file.name))
        regular = (file for file in whole if os.path.isfile(file) and not os.path.islink(file))
        return sorted(
            (TODO if file == self.todo else file.relative_to(self.root).as_posix(), file)
            for file in regular
        )

    def store(self, data: bytes, suffix: str = ".txt") -> str:
        """Write a result under `results/`, and return its path."""
        path = result_path(data, suffix)
        with file_errors("write", path):
            file = self.locate(path)
            if not (file.is_file() and file.read_bytes() == data):  # It may be read-only by now.
                self.write(path, data)
        return path

    def copy_from(self, other: Folder, path: str = ".") -> None:
        """Copy the files of `other` that aren't here. A read-only one stays so."""
        for name, file in other.walk(path):
            with file_errors("copy", name):
                if not self.locate(name).exists():
                    self.write(name, file.read_bytes())
                    self.locate(name).chmod(file.stat().st_mode & stat.S_IRWXU | stat.S_IRUSR)

    def _is_hidden(self, file: Path) -> bool:
        return file.relative_to(self.root).as_posix().split("/")[0].lower() == _PLANS


def result_path(data: bytes, suffix: str = ".txt") -> str:
    """The path for a result. It is a hash of the content, so forks and reruns get the same ids."""
    return f"{RESULTS}/{sha256(data).hexdigest()[:12]}{suffix}"


def make_folder(path: Path) -> None:
    """Make a folder and any that it lies in, for their owner alone."""
    for missing in reversed([path, *takewhile(lambda p: not os.path.exists(p), path.parents)]):
        missing.mkdir(0o700, exist_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace `path` with `data`. Whenever the process dies, it holds the old bytes or the new.

    A new file is for its owner alone, and an old one keeps its mode.
    """
    if path.exists():  # A rename asks only for the folder's permission, and replaces anything.
        if not path.is_file():
            raise OSError(errno.EINVAL, "It is no regular file")
        if not (path.stat().st_mode & stat.S_IWUSR and os.access(path, os.W_OK)):
            raise PermissionError(errno.EACCES, "It is read-only")
    make_folder(path.parent)
    temporary = path.with_name(f".{uuid4().hex}.tmp")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=0o600)) as file:
            if path.is_file():
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def file_errors(verb: str, path: str) -> Iterator[None]:
    """Raise file errors as `MaskingError`, without the absolute path, since the model reads it."""
    try:
        yield
    except UnicodeError:
        raise MaskingError(f"Can't {verb} {path!r}: only UTF-8 text is supported.") from None
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MaskingError(f"Can't {verb} {path!r}: {cause}. Use another path.") from None
