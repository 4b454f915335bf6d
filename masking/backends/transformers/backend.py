"""The backend of a transformers model."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from masking.backends.local.disk import DEFAULT_DISK_BYTES, Disk
from masking.backends.local.session import LocalBackend, make_writers
from masking.backends.local.store import DEFAULT_BYTES, Store, checked_bytes
from masking.backends.session import Request
from masking.backends.transformers.cache import KVCache, Uncached
from masking.backends.transformers.delegate import Delegate
from masking.backends.transformers.saving import identity
from masking.backends.transformers.settings import Settings
from masking.backends.transformers.soundness import can_splice
from masking.backends.transformers.traits import Traits, language_model
from masking.decoding.loop import Decoder, Loop
from masking.decoding.pace import Pace
from masking.decoding.writer import Writer


class _Shared(NamedTuple):
    """What all calls on a model have in common."""

    model: Any
    store: Store | None
    pace: Pace


class Local:
    """A transformers model with a store of computed prefixes. It goes wherever a model goes.

    All conversations and calls that are given it share the store, from any number of threads.
    The least recently used is dropped first. After a change of weights or adapters, make another.

    Args:
        cache_bytes: the most memory that the store holds, on the model's device.
        cache_dir: a folder that keeps prefixes for later processes too.
        cache_dir_bytes: the most that they take there.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        cache_bytes: int = DEFAULT_BYTES,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int = DEFAULT_DISK_BYTES,
    ) -> None:
        core, limit = language_model(model), checked_bytes("cache_dir_bytes", cache_dir_bytes)
        self._model, self._store = model, Store(checked_bytes("cache_bytes", cache_bytes))
        self._shared = _Shared(model, self._store, Pace())
        if cache_dir is not None:
            new_runner = Transformers(model, None).runner
            self._store.disk = Disk(cache_dir, limit, identity(model, core), new_runner)

    def __repr__(self) -> str:
        store, name = self._store, type(self._model).__name__
        return f"<Local {name}, with {store.used:,} of {store.budget:,} bytes cached>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with an empty store."""
        disk = self._store.disk
        keywords: Any = {"cache_dir": disk.folder, "cache_dir_bytes": disk.budget} if disk else {}
        return partial(type(self), **keywords), (self._model, self._store.budget)


class Transformers(LocalBackend):
    """Each call runs in our own loop where that is sure to match `model.generate`, else there."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        shared = model._shared if isinstance(model, Local) else _Shared(model, None, Pace())
        self.model, self.store, self._pace = shared
        self._tokenizer, self._traits = tokenizer, Traits(self.model)
        self.window = self._traits.window
        self._empty = (Uncached if self._traits.reads_whole_input else KVCache)(
            self.model, self._traits
        )

    @property
    def splices(self) -> bool:
        return can_splice(self.model, self._traits)

    def runner(self, head: int | None = None) -> KVCache:
        return self._empty.branch(0) if head is None else KVCache(self.model, self._traits, -head)

    def prepare(
        self, requests: Sequence[Request], keywords: Mapping[str, Any]
    ) -> tuple[Decoder, list[Writer]]:
        settings, traits = Settings(self.model, keywords), self._traits
        writers = make_writers(requests, settings.options, self._empty)
        loop = Loop(settings.options, self._pace)  # It refuses bad sampling options for both.
        longest = max(len(writer.prompt) + writer.most for writer in writers)
        # In a batch, the longest row sets the rotation of all.
        steady = traits.drifts_after or (traits.long_after if writers[1:] else None)
        fresh = traits.reads_whole_input or longest > (steady or longest)
        if settings.fast and not fresh and not traits.own_generate:
            return loop, writers
        return Delegate(settings, self._tokenizer, resumes=settings.resumes and not fresh), writers
