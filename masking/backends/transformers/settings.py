"""A call's keywords over the model's generation config, and which loop can honour them."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import GenerationConfig, GenerationMixin

from masking.decoding.options import COUNTS, Options
from masking.errors import MaskingError, did_you_mean

# Options of this library, which transformers never gets.
_OURS = (
    *("prefill", "max_masked_mass", "cache_salt", "seed", "stop", "logprobs", "top_logprobs"),
    *("frequency_penalty", "presence_penalty"),
)
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# What our own loop implements of transformers' options.
_FAST = {*COUNTS, *_SAMPLING, "do_sample", "eos_token_id", "stop_strings"}
# Settings that can't change a turn: it holds no padding, and its prompt is never empty.
_INERT = {"pad_token_id", "bos_token_id", "transformers_version", "tokenizer"}
# Values that switch an option off. Many a generation_config.json spells them out.
_OFF: dict[str, Any] = {
    "use_cache": True,
    "cache_implementation": "dynamic",
    **dict.fromkeys(("num_beams", "num_beam_groups", "length_penalty", "typical_p"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty"), 0),
    **dict.fromkeys(("early_stopping", "return_dict_in_generate", "output_scores"), False),
    **dict.fromkeys(("output_logits", "output_attentions", "output_hidden_states"), False),
}
# With these, transformers can't start from a filled cache, or feeds the prompt again on top of it.
_OWN_CACHE = (
    *("cache", "past_key_values", "use_cache", "cache_implementation", "prefill_chunk_size"),
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"),
    *("custom_generate", "token_healing"),
)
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
        ours = {name: given.pop(name) for name in _OURS if name in given}
        config = given.pop("generation_config", None)
        if not isinstance(config, GenerationConfig | None):
            raise MaskingError(
                f"generation_config is a transformers.GenerationConfig, not a "
                f"{type(config).__name__}. You can also pass its options as keywords."
            )
        defaults = {"top_k": 50} | _set_in(model.generation_config) | _set_in(config)
        self.options = Options.read(given | ours, defaults)
        self.values: dict[str, Any] = defaults | given
        if self.values.get("cache_implementation") == "hybrid":  # transformers reads it as unset.
            del self.values["cache_implementation"]
        # transformers refuses a 2 for a 2.0, which is how JSON delivers it, and an empty list.
        read = {name: getattr(self.options, name) for name in _SAMPLING}
        read["stop_strings"] = list(self.options.stop_strings) or None
        if type(penalty := self.values.get("encoder_repetition_penalty")) is int:
            read["encoder_repetition_penalty"] = float(penalty)
        self.given = _set_in(config) | given
        set_anywhere = self.given.keys() | _set_in(model.generation_config)
        self.given |= {name: value for name, value in read.items() if name in set_anywhere}
        self._check(model)

    @property
    def fast(self) -> bool:
        """Whether our own loop honours all of them."""
        return not any(self.uses(name) for name in self.values.keys() - _FAST - _INERT)

    @property
    def resumes(self) -> bool:
        """Whether `model.generate` can start from a filled cache."""
        return not any(map(self.uses, _OWN_CACHE))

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


def drop_slow_defaults(model: Any) -> list[str]:
    """Take out of its generation config, and name, what would hand each turn to `generate`."""
    config, ours = model.generation_config, _FAST - {"num_return_sequences"} | _INERT
    off = [*_OFF.items(), ("num_return_sequences", 1), ("cache_implementation", "hybrid")]
    dropped = [n for n, value in _set_in(config).items() if n not in ours and (n, value) not in off]
    for name in dropped:
        setattr(config, name, None)
    return dropped


def _set_in(config: Any) -> dict[str, Any]:
    return {name: value for name in _KNOWN if (value := getattr(config, name, None)) is not None}
