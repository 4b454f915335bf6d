"""The options of one call, under transformers' names, for every backend."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import index
from typing import Any

import numpy as np

from masking.errors import MaskingError

DEFAULT_LIMIT = 1024

COUNTS = ("max_new_tokens", "max_length", "num_return_sequences")
# The options that act only on sampling, each with the value that asks for nothing.
_SAMPLING = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "seed": None}
_MOST_ALTERNATIVES = 20


@dataclass(frozen=True)
class Options:
    """Checked values. None is an option that nobody set. A backend refuses what it can't honour.

    Attributes:
        stop_strings: as in transformers, they end a turn wherever they stand, and stay in it.
        stop: as in OpenAI's API, they act on the reply's text alone, and are left out of it.
    """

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
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    eos_token_id: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    logprobs: bool = False
    top_logprobs: int = 0
    prefill: bool = True
    max_masked_mass: float | None = None
    cache_salt: str | None = None

    @classmethod
    def read(cls, keywords: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
        """The options among `keywords` and `defaults`. Other names are left to the backend."""
        values = {**defaults, **keywords}
        known = [name for name in cls.__dataclass_fields__ if values.get(name) is not None]
        options = cls(**{name: _checked(name, values[name]) for name in known})
        options._check()
        unused = [
            name
            for name, nothing in _SAMPLING.items()
            if name in keywords and getattr(options, name) not in (None, nothing)
        ]
        if unused and not options.do_sample:
            message = f"Decoding is greedy, so {', '.join(unused)} can have no effect."
            warnings.warn(f"{message} To sample, pass do_sample=True.", stacklevel=2)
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

    def _check(self) -> None:
        greedy = self.num_beams == 1 and (not self.do_sample or self.temperature == 0)
        if greedy and self.num_return_sequences > 1:
            raise MaskingError(
                f"Greedy decoding would give the same turn {self.num_return_sequences} times. "
                "With num_return_sequences, pass do_sample=True."
            )
        if self.top_logprobs and not self.logprobs:
            raise MaskingError("top_logprobs adds to turn.logprobs, so pass logprobs=True too.")
        # Where nothing is sampled these aren't read, and a model's config may hold any value.
        for name, most in {"temperature": math.inf, "top_p": 1, "min_p": 1}.items():
            if self.do_sample and not 0 <= (value := getattr(self, name) or 0) <= most:
                span = "from 0 to 1" if most == 1 else "0 or more"
                raise MaskingError(f"{name} must be {span}, not {value!r}.")


def room_within(total: int, prompt_length: int) -> int:
    """The tokens that can follow a prompt, if there are any."""
    if total <= prompt_length:
        raise MaskingError(
            f"With {prompt_length:,} tokens, the prompt alone leaves no room for a turn within "
            f"{total:,}. Shorten the prompt or raise that limit."
        )
    return total - prompt_length


def _real(value: Any) -> float:
    """NumPy's and torch's scalars are numbers too, but "0.5" is not."""
    if isinstance(value, str | bytes) or not math.isfinite(value):
        raise ValueError
    return float(value)


def _whole(value: Any) -> int:
    return int(value) if isinstance(value, float) and value.is_integer() else index(value)


def _ids(value: Any) -> tuple[int, ...]:
    return tuple(map(_whole, np.ravel(value.tolist() if hasattr(value, "tolist") else value)))


def _texts(value: Any) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


# For each option: how its value is read, whether that is in range, and what it has to be.
_RULES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], bool], str]] = {
    **dict.fromkeys((*COUNTS, "num_beams"), (_whole, lambda n: n > 0, "a whole number, 1 or more")),
    **dict.fromkeys(("min_new_tokens", "seed"), (_whole, lambda _: True, "a whole number")),
    **dict.fromkeys(
        ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty"),
        (_real, lambda _: True, "a number"),
    ),
    **dict.fromkeys(
        ("stop_strings", "stop"),
        (_texts, lambda texts: all(t and isinstance(t, str) for t in texts), "non-empty strings"),
    ),
    "top_k": (lambda k: max(0, _whole(k)), lambda _: True, "a whole number"),  # -1 is "off" too.
    "repetition_penalty": (_real, lambda penalty: penalty > 0, "a number above 0"),
    "max_masked_mass": (_real, lambda mass: 0 <= mass <= 1, "a probability from 0 to 1"),
    "eos_token_id": (_ids, lambda _: True, "a token's id, or a list of ids"),
    "logprobs": (lambda flag: flag, lambda flag: isinstance(flag, bool), "True or False"),
    "top_logprobs": (
        _whole,
        lambda n: 0 <= n <= _MOST_ALTERNATIVES,
        f"a whole number from 0 to {_MOST_ALTERNATIVES}",
    ),
}


def _checked(name: str, value: Any) -> Any:
    if name == "cache_salt" and not isinstance(value, str):  # A salt is a secret, so isn't shown.
        raise MaskingError(f"cache_salt must be a string, not a {type(value).__name__}.")
    if name not in _RULES:
        return value
    read, in_range, kind = _RULES[name]
    try:
        if in_range(checked := read(value)):
            return checked
    except (TypeError, ValueError, OverflowError):
        pass
    raise MaskingError(f"{name} must be {kind}, not {value!r:.80}.")
