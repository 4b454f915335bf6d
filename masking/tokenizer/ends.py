"""The ids that end a turn."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import TYPE_CHECKING

from masking.errors import MaskingError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def end_ids(
    tokenizer: PreTrainedTokenizerBase, ends: Iterable[str], extra: int | Iterable[int] | None
) -> list[int]:
    """The template's own ends first, then the tokenizer's, then the caller's."""
    given = [] if extra is None else list(extra) if isinstance(extra, Iterable) else [extra]
    backend = tokenizer.backend_tokenizer
    size = max(len(tokenizer) - 1, *backend.get_added_tokens_decoder()) + 1  # Ids can have holes.
    for token in given:
        if not isinstance(token, Integral) or not 0 <= int(token) < size:
            raise MaskingError(f"eos_token_id takes ids from 0 to {size - 1}, not {token!r}.")
    ends = [ends] if isinstance(ends, str) else ends
    every = [*map(backend.token_to_id, ends), tokenizer.eos_token_id, *given]
    return list(dict.fromkeys(int(token) for token in every if token is not None))
