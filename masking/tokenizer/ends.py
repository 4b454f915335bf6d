"""The ids that end a turn."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import TYPE_CHECKING

from masking.errors import MaskingError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def end_ids(
    tokenizer: PreTrainedTokenizerBase, end: str, extra: int | Iterable[int] | None
) -> list[int]:
    """The template's own end first, then the tokenizer's, then the caller's."""
    given = [] if extra is None else list(extra) if isinstance(extra, Iterable) else [extra]
    size = len(tokenizer)
    for token in given:
        if not isinstance(token, Integral) or not 0 <= int(token) < size:
            raise MaskingError(f"eos_token_id takes ids from 0 to {size - 1}, not {token!r}.")
    ends = [tokenizer.backend_tokenizer.token_to_id(end), tokenizer.eos_token_id, *given]
    return list(dict.fromkeys(int(token) for token in ends if token is not None))
