"""The backend of a GGUF model."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakSet

import torch

from masking.backends.llamacpp.context import Chain, Context
from masking.backends.llamacpp.file import ModelFile
from masking.backends.llamacpp.runner import LlamaRunner, Sizes
from masking.backends.llamacpp.tokenizer import check_vocabulary
from masking.backends.local.disk import DEFAULT_DISK_BYTES, Disk
from masking.backends.local.session import LocalBackend, make_writers
from masking.backends.local.store import DEFAULT_BYTES, Store, checked_bytes
from masking.backends.session import Request
from masking.decoding.loop import Decoder, Loop
from masking.decoding.options import Options
from masking.decoding.pace import Pace
from masking.decoding.writer import Writer
from masking.errors import MaskingError, did_you_mean
from masking.tokenizer.vocabulary import Vocabulary

# llama.cpp takes the memory for the whole window at once, and many models state 128k or more.
DEFAULT_WINDOW = 16384
_PROBE_TOKENS = 16
_OFF = {"num_beams": 1, "min_new_tokens": 0}  # Options that need `model.generate`, unless off.


class LlamaCpp:
    """A GGUF model that llama.cpp runs in this process. It goes wherever a model goes.

    Like a `Local`, it has a store of computed prefixes, which all conversations and calls that are
    given it share, from any number of threads.

    Args:
        window: the most tokens in a context. By default the model's own, up to 16,384.
        threads: for the CPU. By default as many as torch takes: one for each physical core.
        gpu_layers: how many layers go to the GPU, if llama.cpp was built for one. By default all.
        cache_bytes: the most memory that the store holds.
        cache_dir: a folder that keeps prefixes for later processes too.
        cache_dir_bytes: the most that they take there.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        window: int | None = None,
        threads: int | None = None,
        gpu_layers: int | None = None,
        cache_bytes: int = DEFAULT_BYTES,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int = DEFAULT_DISK_BYTES,
    ) -> None:
        self._keywords: dict[str, Any] = {
            "window": _count("window", window, least=_PROBE_TOKENS),
            "threads": _count("threads", threads, least=1, most=512),
            "gpu_layers": _count("gpu_layers", gpu_layers, least=-1),
            "cache_bytes": checked_bytes("cache_bytes", cache_bytes),
            "cache_dir": cache_dir,
            "cache_dir_bytes": checked_bytes("cache_dir_bytes", cache_dir_bytes),
        }
        store = Store(int(cache_bytes))
        file = ModelFile(path, -1 if gpu_layers is None else gpu_layers)
        backend = self._backend = Llama(file, window, threads or torch.get_num_threads(), store)
        if cache_dir is not None:
            identity = f"{file.identity} {backend.window} {gpu_layers}"
            store.disk = Disk(cache_dir, int(cache_dir_bytes), identity, backend.runner)

    def __repr__(self) -> str:
        backend = self._backend
        return f"<LlamaCpp {backend.file.path!r}, with a window of {backend.window:,} tokens>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy loads the file again, and starts with an empty store."""
        return partial(type(self), **self._keywords), (self._backend.file.path,)


class Llama(LocalBackend):
    """Every call runs in our own loop."""

    window: int

    def __init__(self, file: ModelFile, window: int | None, threads: int, store: Store) -> None:
        api, model = file.api, file.model
        if api.llama_model_has_encoder(model) or api.llama_model_is_diffusion(model):
            raise MaskingError(f"{file.path!r} is no causal language model. Give a chat model.")
        trained = api.llama_model_n_ctx_train(model)
        if window and window > trained:
            raise MaskingError(
                f"The model has {trained:,} positions, so its window can't be {window:,}."
            )
        self.file, self.store, self._pace = file, store, Pace()
        self.window = window or min(trained, DEFAULT_WINDOW)
        self._context = Context(file, self.window, threads)
        self._sizes = self._measure_sizes()
        self._accepted: WeakSet[Vocabulary] = WeakSet()

    def accepting(self, vocabulary: Vocabulary) -> Llama:
        """Itself, if a mask's vocabulary is the model's."""
        if vocabulary not in self._accepted:
            check_vocabulary(vocabulary, self.file)
            self._accepted.add(vocabulary)
        return self

    @cached_property
    def splices(self) -> bool:
        """Whether the same tokens give the same logits wherever they stand."""
        api, file = self.file.api, self.file
        # A table of positions isn't probed: an index outside it ends the process.
        rotary = api.llama_model_rope_type(file.model) != api.LLAMA_ROPE_TYPE_NONE
        scale = file.metadata(
            f"{file.metadata('general.architecture')}.attention.temperature_scale"
        )
        if not self._context.croppable or not rotary or float(scale or 0):
            return False
        ids = [(n * 37 + 11) % min(file.width, 251) for n in range(_PROBE_TOKENS)]
        usual, shifted, far, next_to_far = (
            self._runner(first).score(ids, len(ids))
            for first in (0, 1, 2 * self.window, 2 * self.window + 1)
        )
        # Keys and activations are rounded, and a shift by one position shows by how much.
        rounding = torch.dist(usual, shifted) + torch.dist(far, next_to_far)
        return bool(torch.dist(usual, far) <= 4 * rounding + 1e-6 * usual.norm())

    def runner(self, head: int | None = None) -> LlamaRunner:
        """llama.cpp has no negative positions, so heads end at `window` in place of 0."""
        return self._runner(0 if head is None else self.window - head)

    def prepare(
        self, requests: Sequence[Request], keywords: Mapping[str, Any]
    ) -> tuple[Decoder, list[Writer]]:
        options = Options.read(keywords, {"top_k": 50})
        known = [name for name in Options.__dataclass_fields__ if name not in _OFF]
        for name, value in keywords.items():
            if name not in known and value is not None and value != _OFF.get(name):
                raise MaskingError(
                    f"LlamaCpp has no option {name!r}. {did_you_mean(name, known)}".strip()
                    + " For what only model.generate can do, use a transformers model."
                )
        return Loop(options, self._pace), make_writers(requests, options, self.runner())

    def _runner(self, first_position: int) -> LlamaRunner:
        return LlamaRunner(self._context, self.window, self._sizes, first_position)

    def _measure_sizes(self) -> Sizes:
        """This also shows that the model runs, and brings its weights into memory."""
        chain, sizes = Chain(0, 0), []
        for _ in range(2):
            logits = self._context.feed([chain], [[0]], 1)
            sizes.append(len(self._context.state(chain)))
        if torch.from_numpy(logits).isnan().any():
            raise MaskingError(f"{self.file.path!r} is damaged: its logits are not numbers.")
        return Sizes(per_token=sizes[1] - sizes[0], fixed=2 * sizes[0] - sizes[1])


def _count(name: str, value: int | None, least: int, most: int = 2**30) -> int | None:
    if value is not None and (type(value) is not int or not least <= value <= most):
        raise MaskingError(
            f"{name} must be a whole number from {least} to {most:,}, not {value!r:.40}."
        )
    return value
