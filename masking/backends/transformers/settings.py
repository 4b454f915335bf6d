"""A call's keywords over the model's generation config, and which loop can honour them."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, GenerationMixin

from masking.decoding.options import COUNTS, Options
from masking.errors import MaskingError, did_you_mean

# Options of this library, which transformers never gets.
_OURS = ("prefill", "max_masked_mass", "cache_salt")
# What our own loop implements of transformers' options.
_FAST = {
    *COUNTS,
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "eos_token_id",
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


class Settings:
    """The keywords of one call, read as transformers reads them.

    Attributes:
        given: the keywords that are meant for transformers, with a passed config spelled out.
        values: the value of every option of transformers that is set anywhere.
    """

    def __init__(self, model: Any, keywords: Mapping[str, Any]) -> None:
        given = dict(keywords)
        ours = {name: given.pop(name, None) for name in _OURS}
        config = given.pop("generation_config", None)
        if not isinstance(config, GenerationConfig | None):
            raise MaskingError(
                f"generation_config is a transformers.GenerationConfig, not a "
                f"{type(config).__name__}. You can also pass its options as keywords."
            )
        self.given = _set_in(config) | given
        self.values: dict[str, Any] = {"top_k": 50} | _set_in(model.generation_config) | self.given
        self.options = Options.read(self.values | ours)
        self._check(model)

    @property
    def fast(self) -> bool:
        """Whether our own loop honours all of them."""
        return not any(self.uses(name) for name in self.values.keys() - _FAST - _INERT)

    def uses(self, name: str) -> bool:
        """Whether this option is set, and not to the value that switches it off."""
        value = self.values.get(name)
        return value is not None and not (name in _OFF and value == _OFF[name])

    def _check(self, model: Any) -> None:
        paged = str(self.values.get("cache_implementation")).startswith("paged")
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
        # transformers would refuse a misspelt option too, but only after the prompt is computed.
        known = {*_KNOWN, *_FOR_GENERATE, *vars(model.generation_config)}
        for name in self.given:
            if name not in known and name not in inspect.signature(model.forward).parameters:
                near = did_you_mean(name, [*_KNOWN, *_OURS])
                raise MaskingError(f"{name!r} is no generation option. {near}")


def _set_in(config: Any) -> dict[str, Any]:
    return {name: value for name in _KNOWN if (value := getattr(config, name, None)) is not None}
