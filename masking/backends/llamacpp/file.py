"""A GGUF file as llama.cpp reads it: the weights, the metadata and the vocabulary."""

from __future__ import annotations

import ctypes
import glob
import logging
import os
import re
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from masking.errors import MaskingError

_ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR
_SAMPLING: dict[str, tuple[str, Callable[[float], float]]] = {
    "temp": ("temperature", float),
    "top_k": ("top_k", lambda k: max(int(k), 0)),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}
_logger = logging.getLogger("masking.llamacpp")


class _Errors(threading.local):
    """What llama.cpp has logged as an error on this thread. Its functions return no reason."""

    def __init__(self) -> None:
        self.lines: list[str] | None = None


_errors = _Errors()
_loaded: weakref.WeakValueDictionary[str, ModelFile] = weakref.WeakValueDictionary()


def is_gguf(name: str | os.PathLike[str]) -> bool:
    """Whether a model's name means a file. Many a repository's name ends in "-GGUF" too."""
    return str(name).lower().endswith(".gguf") or os.path.isfile(name)


@cache
def library() -> Any:
    """llama.cpp's C functions, with its log sent to `logging` and not to the terminal."""
    try:
        import llama_cpp
    except (ImportError, OSError, RuntimeError) as error:
        raise MaskingError(
            f"A GGUF model needs llama-cpp-python ({error}). In a checkout of tool-masking, "
            "run pip install '.[llamacpp]'."
        ) from None
    llama_cpp.llama_log_set(_log_callback(llama_cpp), ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    return llama_cpp


@cache  # C holds a pointer to the callback, which therefore has to live on.
def _log_callback(llama_cpp: Any) -> Any:
    def log(level: int, text: bytes, _: object) -> None:
        line = text.decode(errors="replace").strip()
        _logger.debug("%s", line)
        if level == _ERROR_LEVEL and _errors.lines is not None:
            _errors.lines.append(line.partition(": ")[2] or line)  # Without the function's name.

    return llama_cpp.llama_log_callback(log)


def created(create: Callable[[], Any], failure: str, remedy: str) -> Any:
    """The pointer that `create` returns. A null pointer is an error, with the logged cause."""
    lines = _errors.lines = []
    try:
        pointer = create()
    finally:
        _errors.lines = None
    if not pointer:
        cause = lines[0].rstrip(".") if lines else "llama.cpp gives no reason"
        raise MaskingError(f"{failure}: {cause:.300}. {remedy}")
    return pointer


class ModelFile:
    """A loaded GGUF file.

    Args:
        gpu_layers: how many layers go to the GPU, or -1 for all. With None no weights are read.

    Attributes:
        on_gpu: whether any of its layers are there.
        adds_bos: whether llama.cpp starts every text with the BOS token.
        width: the size of its vocabulary.
        identity: text that changes with the file, and with llama.cpp's version.
    """

    def __init__(self, path: str | os.PathLike[str], gpu_layers: int | None) -> None:
        self.path = _checked_path(path)
        self.api = api = library()
        stamps = _stamps(self.path)
        self.identity = f"{api.__version__} {stamps}"
        self.on_gpu = bool(gpu_layers and api.llama_supports_gpu_offload())
        settings = api.llama_model_default_params()
        settings.vocab_only, settings.n_gpu_layers = gpu_layers is None, gpu_layers or 0
        self.model = created(
            lambda: api.llama_model_load_from_file(os.fsencode(self.path), settings),
            f"Can't load a model from {self.path!r}",
            "If the file is cut short, download it again. If it is an adapter or a projector, "
            "give the language model itself. A very new model may need a newer llama-cpp-python.",
        )
        weakref.finalize(self, api.llama_model_free, self.model).atexit = False
        self._vocabulary = api.llama_model_get_vocab(self.model)
        if api.llama_vocab_type(self._vocabulary) == api.LLAMA_VOCAB_TYPE_NONE:
            raise MaskingError(f"{self.path!r} has no vocabulary. Give a language model.")
        self.width: int = api.llama_vocab_n_tokens(self._vocabulary)
        self.adds_bos = bool(api.llama_vocab_get_add_bos(self._vocabulary))
        _loaded[f"{self.path} {stamps}"] = self

    @classmethod
    def with_vocabulary(cls, path: str | os.PathLike[str]) -> ModelFile:
        """The file as it is loaded already, or else without its weights."""
        path = _checked_path(path)
        return _loaded.get(f"{path} {_stamps(path)}") or cls(path, gpu_layers=None)

    def metadata(self, key: str) -> str | None:
        """A value of the header, as text."""
        size = self.api.llama_model_meta_val_str(self.model, key.encode(), None, 0)
        if size < 0:
            return None
        text = ctypes.create_string_buffer(size + 1)
        self.api.llama_model_meta_val_str(self.model, key.encode(), text, len(text))
        return text.value.decode(errors="replace")

    @property
    def is_recurrent(self) -> bool:
        """Whether any of its layers has a recurrent state."""
        api, model = self.api, self.model
        return bool(api.llama_model_is_hybrid(model) or api.llama_model_is_recurrent(model))

    @property
    def sliding_window(self) -> int:
        """How many positions one holds, or 0 if it has none."""
        return int(self.api.llama_model_n_swa(self.model))

    @property
    def is_coarse(self) -> bool:
        """Whether the weights are neither float32 nor float16, so activations get few bits too."""
        return self.metadata("general.file_type") not in (None, "0", "1")

    def sampling(self) -> dict[str, Any]:
        """The generation options that the file has. As in llama.cpp, they turn sampling on."""
        options: dict[str, Any] = {
            name: kind(float(text))
            for key, (name, kind) in _SAMPLING.items()
            if (text := self.metadata(f"general.sampling.{key}"))
        }
        return options | ({"do_sample": True} if options.keys() - {"repetition_penalty"} else {})

    def piece(self, token: int) -> bytes:
        """A token's bytes. A control token has its own text, and an unused one has none."""
        text = ctypes.create_string_buffer(32)
        write = self.api.llama_token_to_piece
        while (size := write(self._vocabulary, token, text, len(text), 0, True)) < 0:
            text = ctypes.create_string_buffer(-size)
        return text.raw[:size]

    def tokens_with(self, attributes: int) -> list[int]:
        """The tokens that have any of these `LLAMA_TOKEN_ATTR_*` flags."""
        read = self.api.llama_vocab_get_attr
        return [token for token in range(self.width) if read(self._vocabulary, token) & attributes]

    def encode(self, text: str) -> list[int]:
        """llama.cpp's own split of `text`. Control tokens in it count, and none is added."""
        data = text.encode()
        ids = (ctypes.c_int32 * (3 * len(data) + 8))()  # A space can become the 3 bytes of "▁".
        count = self.api.llama_tokenize(
            self._vocabulary, data, len(data), ids, len(ids), False, True
        )
        return ids[:count]


def _stamps(path: str) -> list[tuple[object, ...]]:
    """Hashing gigabytes would take longer than loading them. A split model has several files."""
    pattern = re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-*", glob.escape(os.path.abspath(path)))
    parts = {os.path.realpath(name): os.stat(name) for name in sorted(glob.glob(pattern))}
    return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in parts.items()]


def _checked_path(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise MaskingError(f"Expected the path of a GGUF file, not a {type(path).__name__}.")
    path = os.path.expanduser(path)
    try:
        with open(path, "rb") as file:
            start = file.read(24)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MaskingError(f"Can't read {path!r}: {cause}. Give the path of a GGUF file.") from None
    if not start.startswith(b"GGUF"):
        raise MaskingError(
            f"{path!r} is not a GGUF file: it starts with {start!r}. llama.cpp's "
            "convert_hf_to_gguf.py makes one from a transformers model."
        )
    return path
