"""The options of one call, under transformers' names, for every backend."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from masking.errors import MaskingError

DEFAULT_LIMIT = 1024

COUNTS = ("max_new_tokens", "max_length", "num_return_sequences")
_WHOLE = ("top_k", "min_new_tokens", "seed", "num_beams")
_REAL = ("temperature", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Options:
    """Checked values. None is an option that nobody set. A backend refuses what it can't honour."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    num_return_sequences: int = 1
    num_beams: int = 1
    do_sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    eos_token_id: tuple[int, ...] = ()
    prefill: bool = True
    max_masked_mass: float | None = None
    cache_salt: str | None = None

    @classmethod
    def read(cls, keywords: Mapping[str, Any]) -> Options:
        """The options among `keywords`. Other names are left to the backend."""
        known = cls.__dataclass_fields__
        options = cls(
            **{n: _checked(n, v) for n, v in keywords.items() if n in known and v is not None}
        )
        greedy = options.num_beams == 1 and (not options.do_sample or options.temperature == 0)
        if greedy and options.num_return_sequences > 1:
            raise MaskingError(
                f"Greedy decoding would give the same turn {options.num_return_sequences} times. "
                "With num_return_sequences, pass do_sample=True."
            )
        return options

    def limit(self, prompt_length: int) -> int:
        """The most new tokens after a prompt of this length, prefill included."""
        if self.max_new_tokens or not self.max_length:
            return self.max_new_tokens or DEFAULT_LIMIT
        return room_within(self.max_length, prompt_length)

    def refuse_copies(self) -> None:
        """For callers that hand out a single turn."""
        if self.num_return_sequences > 1:
            raise MaskingError(
                f"A stream or a conversation's step is one turn, not {self.num_return_sequences}. "
                "For num_return_sequences, use mask.generate."
            )


def room_within(total: int, prompt_length: int) -> int:
    """The tokens that can follow a prompt, if there are any."""
    if total <= prompt_length:
        raise MaskingError(
            f"With {prompt_length:,} tokens, the prompt alone leaves no room for a turn within "
            f"{total:,}. Shorten the prompt or raise that limit."
        )
    return total - prompt_length


def _checked(name: str, value: Any) -> Any:
    number = _number(value)
    if name in _REAL:
        valid, kind, checked = math.isfinite(number), "a number", number
    elif name == "max_masked_mass":
        valid, kind, checked = 0 <= number <= 1, "a probability from 0 to 1", number
    elif name in (*COUNTS, *_WHOLE):
        valid = number.is_integer() and (number > 0 or name not in COUNTS)
        kind = "a whole number, 1 or more" if name in COUNTS else "a whole number"
        checked = int(value) if valid else 0
    elif name == "eos_token_id":
        return tuple(np.ravel(value.tolist() if hasattr(value, "tolist") else value).tolist())
    else:
        return value
    if not valid:
        raise MaskingError(f"{name} must be {kind}, not {value!r}.")
    return checked


def _number(value: Any) -> float:
    """NaN for what is no number. NumPy's and torch's scalars are numbers, and "0.5" is not."""
    with suppress(TypeError, ValueError, OverflowError):
        return math.nan if isinstance(value, str | bytes) else float(value)
    return math.nan
