"""The back end of a transformers model."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from masking.backends.transformers.delegate import check_options
from masking.backends.transformers.runner import TorchRunner
from masking.backends.transformers.saving import identity
from masking.engine.disk import DEFAULT_DISK_BYTES
from masking.engine.local import LocalBackend, read_size
from masking.engine.options import Options, set_in


class Local(LocalBackend):
    """A transformers model with a prefix cache. It goes wherever a model goes.

    All conversations and calls that are given it share the cache, from any number of threads.
    The least recently used is dropped first. After a change of weights or adapters, make another.

    Args:
        cache_bytes: the most memory that the cache holds, on the model's device. By default a
            quarter of what the weights leave there.
        cache_dir: a folder that keeps prefixes for later processes too.
        cache_dir_bytes: the most that they take there.
        batch_bytes: the most memory for the caches of running turns. A turn waits for its share.
    """

    _assignable = ("window",)

    def __init__(
        self,
        model: PreTrainedModel,
        cache_bytes: int | None = None,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int = DEFAULT_DISK_BYTES,
        batch_bytes: int | None = None,
    ) -> None:
        self._batch_bytes = None if batch_bytes is None else read_size("batch_bytes", batch_bytes)
        runner = TorchRunner(model, self._batch_bytes)
        self._model, self.window = model, runner.traits.window
        weights = partial(identity, model, runner.traits.core)
        super().__init__(runner, weights, cache_bytes, cache_dir, cache_dir_bytes)

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {**super().defaults, **set_in(self._model.generation_config)}

    @property
    def name(self) -> str:
        return str(getattr(self._model, "name_or_path", ""))

    def check(self, options: Options) -> None:
        if options.extra:
            check_options(self._model, options)

    def __repr__(self) -> str:
        prefixes, name = self.prefixes, type(self._model).__name__
        return f"<Local {name}, with {prefixes.used:,} of {prefixes.budget:,} bytes cached>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with an empty cache."""
        keywords = {**self._cache_keywords, "batch_bytes": self._batch_bytes}
        return partial(type(self), **keywords), (self._model,)
