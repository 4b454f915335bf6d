"""Computed prefixes in a folder, so that the next process needn't compute them again.

Each is one safetensors file with its ids, the cache's state and a checksum of both. There is no
index and no lock: a file appears whole or not at all, so processes can share a folder.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from masking.engine.core import CacheKey
from masking.engine.runner import KVCache, Runner
from masking.errors import MaskingError
from masking.tokenizer.vocabulary import shared_length

DEFAULT_DISK_BYTES = 2**33
_VERSION = 1
_WHOLE, _PARTIAL = ".prefix.safetensors", ".prefix.partial"
_ABANDONED = 3600  # Seconds, after which a partial file's writer is taken to be dead.
# A file has to add this many tokens, and this share of its own, to what the folder holds. So a
# growing conversation writes each token only a few times.
_LEAST_NEW, _LEAST_SHARE = 256, 0.25
_UNREADABLE = (OSError, SafetensorError, ValueError, TypeError, RuntimeError)


class _File(NamedTuple):
    shared: int
    ids: list[int]
    path: Path


class Disk:
    """The least recently used file is deleted first. Other files in the folder are left alone.

    Args:
        identity: text that differs wherever the same ids could give another cache.
    """

    def __init__(self, folder: str | os.PathLike[str], budget: int, identity: str) -> None:
        self.folder, self.budget = _writable(folder), budget
        self._identity = hashlib.sha256(identity.encode(errors="replace")).hexdigest()

    def find(self, runner: Runner, prompt: list[int], key: CacheKey, beyond: int) -> KVCache | None:
        """The longest start of `prompt` but its last token, if that is worth reading a file."""
        for shared, ids, path in self._matches(prompt[:-1], runner.new_cache(key.head), key.salt):
            if shared < beyond + _LEAST_NEW // 2:
                break
            cache, state = runner.new_cache(key.head), _read(path)
            if state is not None and cache.load(len(ids), state):
                with suppress(OSError):
                    path.touch()
                cache.ids = ids
                usable = cache.usable(shared, len(prompt))
                return cache.fork(usable) if usable > beyond else None
            _delete(path)
        return None

    def put(self, cache: KVCache, salt: str | None) -> None:
        """Keep what `cache` holds, if enough of it is new. A failure only costs a warning."""
        ids = cache.ids
        if len(ids) < _LEAST_NEW:
            return
        held = max((file.shared for file in self._matches(ids, cache, salt)), default=0)
        if len(ids) - held < max(_LEAST_NEW, _LEAST_SHARE * len(ids)):
            return
        state = cache.dump()
        if state is None:
            return self._warn("this model's cache has a part that can't be saved")
        tensors = {"ids": torch.tensor(ids), **state}
        if (size := sum(tensor.nbytes for tensor in tensors.values())) > self.budget:
            return self._warn(f"a prefix takes more than the limit of {self.budget:,} bytes")
        try:
            self._make_room(size)
            self._write(f"{self._family(cache.head, salt)}-{_hashed(ids)}{_WHOLE}", tensors)
            self._make_room(0)
        except (OSError, SafetensorError) as error:
            self._warn(str(getattr(error, "strerror", None) or error))

    def _family(self, head: int | None, salt: str | None) -> str:
        """How the names start of all files that one request may use."""
        return _hashed([_VERSION, self._identity, head, salt])

    def _matches(self, ids: list[int], like: KVCache, salt: str | None) -> list[_File]:
        """The files for such a cache, by the longest start of `ids` and then the least size."""
        matches = []
        for path in self.folder.glob(f"{self._family(like.head, salt)}-*{_WHOLE}"):
            with suppress(*_UNREADABLE), safe_open(path, "pt") as file:
                held = file.get_tensor("ids").tolist()
                shared = shared_length(held, ids)
                if like.croppable or shared == len(held):
                    matches.append(_File(shared, held, path))
        return sorted(matches, key=lambda match: (-match.shared, len(match.ids)))

    def _write(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # It may have been cleared away.
        handle, partial = tempfile.mkstemp(_PARTIAL, dir=self.folder)
        os.close(handle)
        try:
            save_file(tensors, partial, {"sha256": _checksum(name, tensors)})
            os.chmod(partial, 0o600)  # The ids spell out the prompt.
            os.replace(partial, self.folder / name)
        finally:
            _delete(Path(partial))

    def _make_room(self, size: int) -> None:
        for path, status in self._files(_PARTIAL):
            if status.st_mtime < time.time() - _ABANDONED:
                _delete(path)
        for path, status in sorted(self._files(_WHOLE), key=lambda file: -file[1].st_mtime_ns):
            size += status.st_size
            if size > self.budget:
                _delete(path)

    def _files(self, suffix: str) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.folder.glob(f"*{suffix}"):
            with suppress(OSError):  # Another process has just deleted it.
                yield path, path.stat()

    def _warn(self, cause: str) -> None:
        warnings.warn(f"A prefix isn't kept in {str(self.folder)!r}: {cause}.", stacklevel=1)


def _writable(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise MaskingError(f"cache_dir must be the path of a folder, not {folder!r:.60}.")
    try:
        path = Path(folder).expanduser().absolute()
        path.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MaskingError(
            f"Can't keep a cache in {os.fspath(folder)!r}: {cause}. Name a folder that you can "
            "write to."
        ) from None
    return path


def _read(path: Path) -> dict[str, torch.Tensor] | None:
    """A cache's state, or None if the file isn't as it was written."""
    with suppress(*_UNREADABLE), safe_open(path, "pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
        if file.metadata() == {"sha256": _checksum(path.name, tensors)}:
            del tensors["ids"]
            return tensors
    return None


def _checksum(file_name: str, tensors: Mapping[str, torch.Tensor]) -> str:
    """The name counts too, since it says which model the file is for."""
    digest = hashlib.sha256(file_name.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _hashed(values: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:24]


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
