"""The back end of a GGUF model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakSet

import torch

from masking.backends.llamacpp.file import ModelFile
from masking.backends.llamacpp.runner import LlamaRunner
from masking.backends.llamacpp.tokenizer import check_vocabulary
from masking.engine.core import MaskParts
from masking.engine.disk import DEFAULT_DISK_BYTES
from masking.engine.local import LocalBackend, read_size
from masking.engine.options import NAMES, Options
from masking.engine.runner import PROBE_TOKENS
from masking.errors import MaskingError, check_count, did_you_mean
from masking.loading import importing
from masking.tokenizer.vocabulary import Vocabulary

# llama.cpp takes the memory for the whole window at once, and many models state 128k or more.
DEFAULT_WINDOW = 16384


class LlamaCpp(LocalBackend):
    """A GGUF model that llama.cpp runs in this process. It goes wherever a model goes.

    Like a `Local`, it has a prefix cache, which all conversations and calls that are given it
    share, from any number of threads.

    Args:
        window: the most tokens in a context. By default the model's own, up to 16,384.
        threads: for the CPU. By default as many as torch takes: one for each physical core.
        gpu_layers: how many layers go to the GPU, if llama.cpp was built for one. By default all.
        cache_bytes: the most memory that the prefix cache holds. By default a quarter of what the
            weights leave.
        cache_dir: a folder that keeps prefixes for later processes too.
        cache_dir_bytes: the most that they take there.
        batch_bytes: the most memory for the caches of running turns. A turn waits for its share.
            It is allocated at once, and is by default that of one window.
    """

    @importing("transformers")  # The mask and the sampler will need it.
    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        window: int | None = None,
        threads: int | None = None,
        gpu_layers: int | None = None,
        cache_bytes: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int = DEFAULT_DISK_BYTES,
        batch_bytes: int | None = None,
    ) -> None:
        batch_bytes = None if batch_bytes is None else read_size("batch_bytes", batch_bytes)
        self._keywords: dict[str, Any] = {
            "batch_bytes": batch_bytes,
            "window": _count("window", window, least=PROBE_TOKENS),
            "threads": _count("threads", threads, least=1, most=512),
            "gpu_layers": _count("gpu_layers", gpu_layers, least=-1),
        }
        file = self._file = ModelFile(path, -1 if gpu_layers is None else gpu_layers)
        api, model = file.api, file.model
        if api.llama_model_has_encoder(model) or api.llama_model_is_diffusion(model):
            raise MaskingError(f"{file.path!r} is no causal language model. Give a chat model.")
        trained = api.llama_model_n_ctx_train(model)
        if window and window > trained:
            raise MaskingError(
                f"The model has {trained:,} positions, so its window can't be {window:,}."
            )
        self.window = window = window or min(trained, DEFAULT_WINDOW)
        self._accepted: WeakSet[Vocabulary] = WeakSet()
        runner = LlamaRunner(file, window, threads or torch.get_num_threads(), batch_bytes)
        # Under LongRoPE, llama.cpp takes its rotation from the size of the context.
        identity = f"{file.identity} {window} {runner.size} {gpu_layers}"
        super().__init__(runner, lambda: identity, cache_bytes, cache_dir, cache_dir_bytes)

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {**super().defaults, **self._file.sampling()}

    @property
    def name(self) -> str:
        return self._file.path

    def check(self, options: Options) -> None:
        for name in options.extra:
            raise MaskingError(
                f"LlamaCpp has no option {name!r}. {did_you_mean(name, NAMES)} "
                "For what only model.generate can do, use a transformers model."
            )

    def accept(self, mask: MaskParts) -> None:
        if mask.vocabulary not in self._accepted:
            check_vocabulary(mask, self._file)
            self._accepted.add(mask.vocabulary)
        super().accept(mask)

    def __repr__(self) -> str:
        return f"<LlamaCpp {self._file.path!r}, with a window of {self.window:,} tokens>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads the file again, and starts with an empty cache."""
        return partial(type(self), **self._keywords, **self._cache_keywords), (self._file.path,)


def _count(name: str, value: int | None, least: int, most: int = 2**30) -> int | None:
    if value is not None:
        check_count(name, value, least, most)
    return value
