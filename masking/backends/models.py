"""What a user can pass as `model`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from masking.backends.llamacpp.file import is_gguf
from masking.backends.llamacpp.tokenizer import read_tokenizer
from masking.engine.core import Backend
from masking.errors import MaskingError
from masking.loading import collector_paused
from masking.tokenizer.loaded import as_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from masking.engine.runner import Runner

Model: TypeAlias = "PreTrainedModel | Backend"


def as_backend(model: Model, **keywords: Any) -> Backend:
    """A back end as it is, or a `Local` with these keywords for a bare transformers model."""
    if isinstance(model, Backend):
        return model
    from masking.backends.transformers.backend import Local  # Only a local model needs torch.

    return Local(model, **keywords)


def runner_of(backend: Backend) -> Runner:
    """For what reads a model's logits outside of a turn."""
    from masking.engine.local import LocalBackend

    if not isinstance(backend, LocalBackend):
        raise MaskingError(
            "This needs a local language model's logits, which a Server doesn't show. "
            "Load one with transformers.AutoModelForCausalLM.from_pretrained(name)."
        )
    return backend.runner


def load_backend(name: str, window: int | None = None) -> Backend:
    """The model of this name or path: a GGUF file in llama.cpp, and any other in transformers."""
    if not is_gguf(name):
        return as_backend(load_model(name))
    from masking.backends.llamacpp.backend import LlamaCpp

    return LlamaCpp(name, window=window)


@collector_paused()
def load_model(
    name: str,
    device: str | None = None,
    dtype: str | None = None,
    announce: Callable[[str], object] = str,
) -> PreTrainedModel:
    """A transformers model, by default on the accelerator if there is one."""
    import torch
    from safetensors import SafetensorError

    try:
        target = torch.device(device or torch.accelerator.current_accelerator(True) or "cpu")
        torch.empty(0, device=target)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = _first_line(error)
        raise MaskingError(f"Can't use the device {device!r}: {cause} Try --device cpu.") from None
    announce(f"Loading {name} on {target}")
    try:
        # Most CPUs have no half-precision arithmetic, and emulate it slowly.
        dtype = dtype or ("float32" if target.type == "cpu" else "auto")
        model: PreTrainedModel = _auto_class(name).from_pretrained(name, dtype=dtype)
    except (OSError, ValueError, SafetensorError) as error:
        raise MaskingError(f"Can't load a model from {name!r}: {_first_line(error)}") from None
    model.to(target)
    return model


def _auto_class(name: str) -> Any:
    """The class that loads a checkpoint. Some image-text models have no causal one."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    kind = transformers.PreTrainedConfig.get_config_dict(name)[0].get("model_type")
    has_images = kind in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if has_images and kind not in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@collector_paused()
def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """The tokenizer of a model on the Hugging Face Hub, in a folder or in a GGUF file."""
    if not isinstance(name, str | os.PathLike):
        raise MaskingError(f"Expected a model's name or path, not a {type(name).__name__}.")
    if is_gguf(name):
        return read_tokenizer(name)
    from transformers import AutoTokenizer
    from transformers.utils.hub import cached_file

    try:
        tokenizer = as_tokenizer(AutoTokenizer.from_pretrained(name))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".: ")
        raise MaskingError(
            f"Can't load a tokenizer from {str(name)!r}: {cause}. Give a model's name on the "
            "Hugging Face Hub, a folder that holds its tokenizer.json, or a GGUF file."
        ) from error
    if tokenizer.chat_template is None:
        # Older image-text models keep their template in a file that only a processor reads.
        with suppress(OSError):
            file = Path(cached_file(name, "chat_template.json") or "")
            tokenizer.chat_template = _template_in(file)
    return tokenizer


def _template_in(file: Path) -> str:
    try:
        return str(json.loads(file.read_bytes())["chat_template"])
    except (ValueError, LookupError, TypeError) as error:
        raise MaskingError(
            f"{file} holds no 'chat_template' ({error}). Download it again."
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
