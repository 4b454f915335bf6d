"""Generation options, read as transformers reads them, and which loop can honour them."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from masking.errors import MaskingError, did_you_mean

DEFAULT_LIMIT = 1024

# What the fast loop implements, with transformers' defaults.
_FAST: dict[str, Any] = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "num_return_sequences": 1,
    "max_new_tokens": None,
    "max_length": None,
    "eos_token_id": None,
}
# Settings that can't change a turn: it holds no padding, and its prompt is never empty.
_INERT = {"pad_token_id", "bos_token_id", "transformers_version"}
# Values that switch an option off. Many a generation_config.json spells them out.
_OFF: dict[str, Any] = {
    "use_cache": True,
    "cache_implementation": "dynamic",
    **dict.fromkeys(("num_beams", "num_beam_groups", "length_penalty", "typical_p"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "min_p"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty"), 0),
    **dict.fromkeys(("early_stopping", "return_dict_in_generate", "output_scores"), False),
    **dict.fromkeys(("output_logits", "output_attentions", "output_hidden_states"), False),
}
# A config may carry entries of its publisher's own, which transformers doesn't read either.
_KNOWN = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
_FOR_GENERATE = (
    *inspect.signature(GenerationMixin.generate).parameters,
    *("cache", "past_key_values", "tokenizer", "assistant_tokenizer", "trust_remote_code"),
)
_INPUTS = ("inputs", "input_ids", "inputs_embeds", "attention_mask", "position_ids")


@dataclass(frozen=True)
class Options:
    """The keywords of one call, over the model's generation config.

    Attributes:
        given: the keywords that are meant for transformers, with a passed config spelled out.
        settings: the value of every option that is set anywhere.
    """

    given: dict[str, Any]
    settings: dict[str, Any]
    max_masked_mass: float | None

    @classmethod
    def read(cls, model: Any, keywords: Mapping[str, Any]) -> "Options":
        """Merge and check the keywords of `generate` or `stream`."""
        given = dict(keywords)
        guard = given.pop("max_masked_mass", None)
        config = given.pop("generation_config", None)
        if not isinstance(config, GenerationConfig | None):
            raise MaskingError(
                f"generation_config is a transformers.GenerationConfig, not a "
                f"{type(config).__name__}. You can also pass its options as keywords."
            )
        given = _set_in(config) | given
        settings = _FAST | _set_in(model.generation_config) | given
        options = cls(given, settings, guard)
        options._check()
        _check_names(model, given)
        return options

    @property
    def fast(self) -> bool:
        """Whether the fast loop honours all of them."""
        return not any(self.uses(name) for name in self.settings.keys() - _FAST.keys() - _INERT)

    def uses(self, name: str) -> bool:
        """Whether this option is set, and not to the value that switches it off."""
        value = self.settings.get(name)
        return value is not None and not (name in _OFF and value == _OFF[name])

    @property
    def copies(self) -> int:
        """How many turns each prompt gets."""
        return int(self.settings["num_return_sequences"] or 1)

    @property
    def eos(self) -> frozenset[int]:
        """The ids at which transformers would stop."""
        ids = self.settings["eos_token_id"]
        return frozenset(() if ids is None else torch.as_tensor(ids).flatten().tolist())

    def limit(self, prompt_length: int) -> int:
        """The most new tokens after a prompt of this length, prefill included."""
        new, total = self.settings["max_new_tokens"], self.settings["max_length"]
        if new is not None or total is None:
            return int(new or DEFAULT_LIMIT)
        if total <= prompt_length:
            raise MaskingError(
                f"max_length is {total}, and the prompt alone has {prompt_length} tokens. "
                "Pass max_new_tokens instead."
            )
        return int(total - prompt_length)

    def _check(self) -> None:
        guard, settings = self.max_masked_mass, self.settings
        if guard is not None and not (isinstance(guard, Real) and 0 <= float(guard) <= 1):
            raise MaskingError(f"max_masked_mass is a probability from 0 to 1, not {guard!r}.")
        for name in ("max_new_tokens", "max_length", "num_return_sequences"):
            value = settings[name]
            if value is not None and not (isinstance(value, Integral) and int(value) > 0):
                raise MaskingError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        if self.copies > 1 and not settings["do_sample"] and not self.uses("num_beams"):
            raise MaskingError(
                f"Greedy decoding would give the same turn {self.copies} times. "
                "With num_return_sequences, pass do_sample=True or num_beams."
            )
        paged = str(settings.get("cache_implementation")).startswith("paged")
        if paged or self.uses("continuous_batching_config"):
            raise MaskingError(
                "Continuous batching (a paged cache) never calls a logits processor, so nothing "
                "would be masked. Leave it off, and pass a list of conversations for a batch."
            )
        for name in filter(self.uses, _INPUTS):
            raise MaskingError(
                f"The prompt is made from the messages, so {name} can't be passed. For your own "
                "inputs, use model.generate(..., logits_processor=[mask.processor(choice)])."
            )


def _check_names(model: Any, names: Iterable[str]) -> None:
    """transformers would refuse a misspelt option too, but only after the prompt is computed."""
    known = {*_KNOWN, *_FOR_GENERATE, *vars(model.generation_config)}
    for name in names:
        if name not in known and name not in inspect.signature(model.forward).parameters:
            raise MaskingError(f"{name!r} is no generation option. {did_you_mean(name, _KNOWN)}")


def _set_in(config: Any) -> dict[str, Any]:
    return {name: value for name in _KNOWN if (value := getattr(config, name, None)) is not None}
