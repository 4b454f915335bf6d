"""What a user can pass as `model`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, TypeAlias

from masking.backends.llamacpp.file import is_gguf
from masking.backends.llamacpp.tokenizer import read_tokenizer
from masking.backends.remote.server import Server
from masking.backends.remote.session import Remote
from masking.backends.session import Backend
from masking.errors import MaskingError
from masking.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from masking.backends.llamacpp.backend import LlamaCpp
    from masking.backends.transformers.backend import Local

Model: TypeAlias = "PreTrainedModel | Local | LlamaCpp | Server"


def as_backend(model: Model, tokenizer: Any, vocabulary: Vocabulary) -> Backend:
    """The only place that asks which kind a model is. Only a local one imports torch."""
    if isinstance(model, Server):
        return Remote(model._client)
    from masking.backends.llamacpp.backend import LlamaCpp

    if isinstance(model, LlamaCpp):
        return model._backend.accepting(vocabulary)
    from masking.backends.transformers.backend import Transformers

    return Transformers(model, tokenizer)


def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    """The tokenizer of a model on the Hugging Face Hub, in a folder or in a GGUF file."""
    if not isinstance(name, str | os.PathLike):
        raise MaskingError(f"Expected a model's name or path, not a {type(name).__name__}.")
    if is_gguf(name):
        return read_tokenizer(name)
    from transformers import AutoTokenizer

    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".: ")
        raise MaskingError(
            f"Can't load a tokenizer from {str(name)!r}: {cause}. Give a model's name on the "
            "Hugging Face Hub, a folder that holds its tokenizer.json, or a GGUF file."
        ) from error
    return tokenizer
