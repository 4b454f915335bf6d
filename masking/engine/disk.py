"""Computed prefixes in a folder, so that the next process needn't compute them again.

Each is one safetensors file with its ids, the cache's state and a checksum of both. There is no
shared index and no lock: a file appears whole or not at all, so processes can share a folder. A
file's name follows from its ids, so each process reads those only once.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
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
_ABANDONED = 300  # Seconds without a change, after which a partial file's writer counts as dead.
_ID_BYTES = 4
_HEADER_BYTES = 256  # For each tensor, and for the checksum, at most.
# A file has to add this many tokens, and this share of its own, to what the folder holds. So a
# growing conversation writes each token only a few times.
_LEAST_NEW, _LEAST_SHARE = 256, 0.25
_UNREADABLE = (OSError, SafetensorError, ValueError, TypeError, RuntimeError)


class _File(NamedTuple):
    path: Path
    size: int
    changed: float


class Disk:
    """The least recently used file is deleted first. Other files in the folder are left alone.

    Args:
        identity: text that differs wherever the same ids could give another cache.
    """

    def __init__(self, folder: str | os.PathLike[str], budget: int, identity: str) -> None:
        self.folder, self.budget = _writable(folder), budget
        self._identity = hashlib.sha256(identity.encode(errors="replace")).hexdigest()
        # Each file's name and its packed ids, by family. Threads replace these, and never edit one.
        self._ids: dict[str, dict[str, bytes]] = {}
        self._clear_abandoned()

    def find(self, runner: Runner, prompt: list[int], key: CacheKey, beyond: int) -> KVCache | None:
        """The longest start of `prompt` but its last token, if that is worth reading a file."""
        least, cache = beyond + _LEAST_NEW // 2, runner.new_cache(key.head)
        if len(prompt) <= least:
            return None
        shared, path = self._best(prompt[:-1], cache, key.salt)
        if not path or shared < least:
            return None
        state = _read(path)
        ids = state.pop("ids").tolist() if state else []
        if not (state and cache.load(len(ids), state)):
            _delete(path)
            return None
        with suppress(OSError):
            os.utime(path)  # `touch` would make a new file, if another process has just deleted it.
        cache.ids = ids
        usable = cache.usable(shared_length(ids, prompt[:-1]), len(prompt))
        return cache.fork(usable) if usable > beyond else None

    def put(self, cache: KVCache, salt: str | None) -> None:
        """Keep what `cache` holds, if enough of it is new. A failure only costs a warning."""
        ids = cache.ids
        if len(ids) < _LEAST_NEW:
            return
        held = self._best(ids, cache, salt)[0]
        if len(ids) - held < max(_LEAST_NEW, _LEAST_SHARE * len(ids)):
            return
        state = cache.dump()
        if state is None:
            return self._warn("this model's cache has a part that can't be saved")
        tensors = {"ids": torch.tensor(ids), **state}
        if (size := sum(tensor.nbytes for tensor in tensors.values())) > self.budget:
            return self._warn(f"a prefix takes more than the limit of {self.budget:,} bytes")
        try:
            self._make_room(size + _HEADER_BYTES * (len(tensors) + 1))
            self._write(f"{self._family(cache, salt)}-{_hashed(ids)}{_WHOLE}", tensors)
        except (OSError, SafetensorError) as error:
            self._warn(str(getattr(error, "strerror", None) or error))

    def _family(self, like: KVCache, salt: str | None) -> str:
        """How the names start of all files that one request may use."""
        return _hashed([_VERSION, self._identity, like.layout, salt])

    def _best(self, ids: list[int], like: KVCache, salt: str | None) -> tuple[int, Path | None]:
        """The smallest file for such a cache with the longest start of `ids`, and that length."""
        held, wanted = self._held(self._family(like, salt)), _packed(ids)
        if like.croppable:  # In sorted order, the longest common start is with a neighbour.
            before = max((one for one in held.values() if one <= wanted), default=b"")
            after = min((one for one in held.values() if one > wanted), default=b"")
            shared = max(_shared(before, wanted), _shared(after, wanted))
        else:
            shared = max((len(one) for one in held.values() if wanted.startswith(one)), default=0)
        start = wanted[:shared]
        fitting = [(len(one), name) for name, one in held.items() if one.startswith(start)]
        return shared // _ID_BYTES, self.folder / min(fitting)[1] if shared else None

    def _held(self, family: str) -> dict[str, bytes]:
        known, held = self._ids.get(family, {}), {}
        for name in self._names(_WHOLE):
            if name.startswith(family) and (ids := known.get(name) or _ids_in(self.folder / name)):
                held[name] = ids
        if held or known:
            self._ids[family] = held
        return held

    def _write(self, name: str, tensors: dict[str, torch.Tensor]) -> None:
        """In a folder of its own, since safetensors first writes a file under a name it chooses."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # It may have been cleared away.
        with tempfile.TemporaryDirectory(_PARTIAL, dir=self.folder) as partial:
            file = Path(partial, name)
            save_file(tensors, file, {"sha256": _checksum(name, tensors)})
            file.chmod(0o600)  # The ids spell out the prompt.
            file.replace(self.folder / name)

    def _make_room(self, size: int) -> None:
        size += self._clear_abandoned()
        kept = set()
        for file in sorted(self._files(_WHOLE), key=lambda file: -file.changed):
            size += file.size
            if size > self.budget:
                _delete(file.path)
            else:
                kept.add(file.path.name.partition("-")[0])
        self._ids = {family: held for family, held in [*self._ids.items()] if family in kept}

    def _clear_abandoned(self) -> int:
        """Delete what killed writers have left. Gives the bytes of the writes that may go on."""
        busy = 0
        for file in self._files(_PARTIAL):
            if file.changed < time.time() - _ABANDONED:
                _delete(file.path)
            else:
                busy += file.size
        return busy

    def _files(self, suffix: str) -> Iterator[_File]:
        """A partial one is a folder, which counts with what it holds."""
        for name in self._names(suffix):
            with suppress(OSError):  # Another process has just deleted it.
                path = self.folder / name
                found = [
                    one.stat() for one in (path, *(path.glob("*") if suffix == _PARTIAL else ()))
                ]
                yield _File(path, sum(s.st_size for s in found), max(s.st_mtime for s in found))

    def _names(self, suffix: str) -> list[str]:
        try:
            return [name for name in os.listdir(self.folder) if name.endswith(suffix)]
        except OSError:  # It has been cleared away.
            return []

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


def _packed(ids: Sequence[int]) -> bytes:
    return np.array(ids, np.uint32).tobytes()


def _shared(a: bytes, b: bytes) -> int:
    """How many bytes the common start of two packed lists takes."""
    count = min(len(a), len(b)) // _ID_BYTES
    differs = np.frombuffer(a, np.uint32, count) != np.frombuffer(b, np.uint32, count)
    return _ID_BYTES * int(np.append(differs, True).argmax())


def _ids_in(path: Path) -> bytes | None:
    with suppress(*_UNREADABLE), safe_open(path, "np") as file:
        return _packed(file.get_tensor("ids"))
    return None


def _read(path: Path) -> dict[str, torch.Tensor] | None:
    """The ids and a cache's state, or None if the file isn't as it was written."""
    with suppress(*_UNREADABLE), safe_open(path, "pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
        if file.metadata() == {"sha256": _checksum(path.name, tensors)}:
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
        shutil.rmtree(path) if path.is_dir() else path.unlink()
