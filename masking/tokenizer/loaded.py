"""From what transformers loads for a model to a tokenizer that `tokenizers` backs."""

from __future__ import annotations

from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from masking.errors import MaskingError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PROMPT_START = "prompt_start"
"""A key of a tokenizer's `init_kwargs`: the token that a prompt starts with in any template."""

_CONVERTED: WeakKeyDictionary[Any, PreTrainedTokenizerBase] = WeakKeyDictionary()


def as_tokenizer(given: Any) -> PreTrainedTokenizerBase:
    """A tokenizer as it is, or one with the ids of mistral-common's or of a processor's."""
    if hasattr(given, "backend_tokenizer") or not hasattr(given, "tokenizer"):
        tokenizer: PreTrainedTokenizerBase = given
        return tokenizer
    if given not in _CONVERTED:
        path = getattr(given, "_tokenizer_path", None)  # transformers has no public name for it.
        _CONVERTED[given] = _from_mistral_file(Path(path)) if path else _from_processor(given)
    return _CONVERTED[given]


def _from_processor(processor: Any) -> PreTrainedTokenizerBase:
    """An image-text model may keep its chat template in the processor alone."""
    tokenizer = copy(as_tokenizer(processor.tokenizer))
    tokenizer.chat_template = tokenizer.chat_template or getattr(processor, "chat_template", None)
    return tokenizer


def _from_mistral_file(path: Path) -> PreTrainedTokenizerBase:
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    if path.suffix != ".json":
        raise MaskingError(
            f"mistral-common's {path.name} can't be masked. Load the model's other tokenizer, "
            "with AutoTokenizer.from_pretrained(name, mistral_format=False)."
        )
    return convert_tekken_tokenizer(str(path))
