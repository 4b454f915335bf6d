"""Generation options, under transformers' names. They mean the same on every back end."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from operator import index
from typing import Any

import numpy as np

from masking.errors import MaskingError

DEFAULT_LIMIT = 1024
_LONGEST_THOUGHT = 32_768
# The options that act only on sampling, each with the value that asks for nothing.
SAMPLING = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "seed": None}
# Options that can't change a turn: it holds no padding, and its prompt is never empty.
_HARMLESS = {"pad_token_id", "bos_token_id", "transformers_version", "tokenizer"}
# Values that switch an option off. Many a generation_config.json spells them out.
_OFF: dict[str, tuple[Any, ...]] = {
    "use_cache": (True,),
    "cache_implementation": ("dynamic", "hybrid"),  # transformers reads "hybrid" as unset.
    **dict.fromkeys(("num_beams", "num_beam_groups", "length_penalty", "typical_p"), (1,)),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), (1,)),
    **dict.fromkeys(("remove_invalid_values", "renormalize_logits", "token_healing"), (False,)),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty"), (0,)),
    **dict.fromkeys(("early_stopping", "return_dict_in_generate", "output_scores"), (False,)),
    **dict.fromkeys(("output_logits", "output_attentions", "output_hidden_states"), (False,)),
}
_COLDEST = 1e-5  # Dividing logits by a lower temperature can overflow.
_MOST_ALTERNATIVES = 20


@dataclass(frozen=True)
class Options:
    """Checked values. None is an option that nobody set.

    Attributes:
        stop_strings: as in transformers, they end a turn wherever they stand, and stay in it.
        stop: as in OpenAI's API, they act on the reply's text alone, and are left out of it.
        others: all other options, as they were given. A back end hands them on, or refuses them.
    """

    max_new_tokens: int | None = None
    max_length: int | None = None
    num_return_sequences: int = 1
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
    others: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, keywords: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
        """Keywords override a `generation_config` among them, and that overrides `defaults`."""
        given = dict(keywords)
        given = set_in(given.pop("generation_config", None)) | given
        values = {name: _checked(name, value) for name, value in {**defaults, **given}.items()}
        if "temperature" in given and values["temperature"] and given.get("do_sample") is None:
            values["do_sample"] = True
        if values.get("do_sample"):
            values["do_sample"] = _is_random(values)
        elif unused := [
            n for n, off in SAMPLING.items() if n in keywords and values[n] not in (None, off)
        ]:
            message = f"Decoding is greedy, so {', '.join(unused)} can have no effect."
            warnings.warn(f"{message} To sample, pass do_sample=True.", stacklevel=2)
        options = cls(
            **{name: values[name] for name in NAMES if values.get(name) is not None},
            others={name: value for name, value in values.items() if name not in NAMES},
        )
        if options.num_return_sequences > 1 and not (
            options.do_sample or "num_beams" in options.extra
        ):
            raise MaskingError(
                f"Greedy decoding would give the same turn {options.num_return_sequences} times. "
                "With num_return_sequences, pass do_sample=True."
            )
        if options.top_logprobs and not options.logprobs:
            raise MaskingError("top_logprobs adds to turn.logprobs, so pass logprobs=True too.")
        return options

    @property
    def extra(self) -> dict[str, Any]:
        """Those of `others` that would change a turn, such as `num_beams=4`."""
        return {name: value for name, value in self.others.items() if is_extra(name, value)}

    def limit(self, prompt_length: int, think: bool | int = False) -> int:
        """The most new tokens after a prompt of this length, prefill included."""
        if self.max_new_tokens or not self.max_length:
            return self.max_new_tokens or DEFAULT_LIMIT + room_to_think(think)
        if self.max_length <= prompt_length:
            raise MaskingError(
                f"With {prompt_length:,} tokens, the prompt alone leaves no room for a turn within "
                f"{self.max_length:,}. Shorten the prompt or raise that limit."
            )
        return self.max_length - prompt_length


def room_to_think(think: bool | int) -> int:
    """The tokens that a choice's `think` adds to a default limit."""
    return _LONGEST_THOUGHT if think is True else think


NAMES = [name for name in Options.__dataclass_fields__ if name != "others"]


def is_extra(name: str, value: Any) -> bool:
    """Whether this is an option that our engines lack, with a value that switches it on."""
    known = name in NAMES or name in _HARMLESS
    return not known and value is not None and value not in _OFF.get(name, ())


def set_in(config: Any) -> dict[str, Any]:
    """The options that a `GenerationConfig` sets, without any entries of its publisher's own."""
    if config is None:
        return {}
    from transformers import GenerationConfig

    if not isinstance(config, GenerationConfig):
        raise MaskingError(
            f"generation_config is a transformers.GenerationConfig, not a "
            f"{type(config).__name__}. You can also pass its options as keywords."
        )
    return {n: value for n in config_names() if (value := getattr(config, n, None)) is not None}


@cache
def config_names() -> list[str]:
    """The options of transformers' `GenerationConfig`."""
    from transformers import GenerationConfig

    return [name for name in vars(GenerationConfig()) if not name.startswith("_")]


def _is_random(values: Mapping[str, Any]) -> bool:
    """Whether sampling with these values differs from greedy decoding.

    Their ranges are checked only here, since a greedy model's config may hold any value.
    """
    for name, most in {"temperature": math.inf, "top_p": 1, "min_p": 1}.items():
        if not 0 <= (value := values.get(name) or 0) <= most:
            span = "from 0 to 1" if most == 1 else "0 or more"
            raise MaskingError(f"{name} must be {span}, not {value!r}.")
    temperature = values.get("temperature")
    return values.get("top_p") != 0 and (temperature is None or temperature >= _COLDEST)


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
    **dict.fromkeys(
        ("max_new_tokens", "max_length", "num_return_sequences", "num_beams"),
        (_whole, lambda n: n > 0, "a whole number, 1 or more"),
    ),
    **dict.fromkeys(("min_new_tokens", "seed"), (_whole, lambda _: True, "a whole number")),
    **dict.fromkeys(
        ("temperature", "top_p", "min_p", "frequency_penalty", "presence_penalty"),
        (_real, lambda _: True, "a number"),
    ),
    **dict.fromkeys(
        ("stop_strings", "stop"),
        (_texts, lambda texts: all(t and isinstance(t, str) for t in texts), "non-empty strings"),
    ),
    # transformers refuses a 2 for a 2.0, which is how JSON delivers it.
    **dict.fromkeys(
        ("repetition_penalty", "encoder_repetition_penalty"),
        (_real, lambda penalty: penalty > 0, "a number above 0"),
    ),
    "top_k": (lambda k: max(0, _whole(k)), lambda _: True, "a whole number"),  # -1 is "off" too.
    "max_masked_mass": (_real, lambda mass: 0 <= mass <= 1, "a probability from 0 to 1"),
    "eos_token_id": (_ids, lambda _: True, "a token's id, or a list of ids"),
    **dict.fromkeys(
        ("do_sample", "prefill", "use_cache", "token_healing", "renormalize_logits"),
        ({True: True, False: False}.get, lambda flag: flag is not None, "True or False"),
    ),
    "logprobs": (lambda flag: flag, lambda flag: isinstance(flag, bool), "True or False"),
    "top_logprobs": (
        _whole,
        lambda n: 0 <= n <= _MOST_ALTERNATIVES,
        f"a whole number from 0 to {_MOST_ALTERNATIVES}",
    ),
}


def _checked(name: str, value: Any) -> Any:
    if name == "cache_salt" and not isinstance(value, str | None):  # It is a secret: don't show it.
        raise MaskingError(f"cache_salt must be a string, not a {type(value).__name__}.")
    if name not in _RULES or value is None:
        return value
    read, in_range, kind = _RULES[name]
    try:
        if in_range(checked := read(value)):
            return checked
    except (TypeError, ValueError, OverflowError):
        pass
    raise MaskingError(f"{name} must be {kind}, not {value!r:.80}.")
