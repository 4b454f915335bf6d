"""Fields of other servers and APIs that would change the answer, and so can't be ignored.

They are those of vLLM, SGLang, llama.cpp, Ollama, TGI, LM Studio, OpenRouter and hosted APIs. A
dialect that honours one declares it as a field of its own, and it then never gets here.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from masking.endpoint.errors import invalid

Unsupported: TypeAlias = Mapping[str, tuple[tuple[Any, ...], str]]
"""For each field, the values that ask for nothing, and the way out."""

_EMPTY: tuple[Any, ...] = (False, "", [], {})  # False equals 0.


def _fields(names: str, remedy: str, off: tuple[Any, ...] = _EMPTY) -> Unsupported:
    return dict.fromkeys(names.split(), (off, remedy))


_SCHEMA = "Send a JSON Schema as the API's own response format."
_SAMPLING = "It samples by temperature, top_p, top_k, min_p and the usual penalties."
_THINKING = "Ask for thinking with the API's own field, or with masking.think."
_TURNS = "Each turn is a new one, after the chat template's header."
_STOPS = "A turn ends at its end token, at the API's own limit, or at its stop strings."
_AS_IT_IS = "The reply is the turn's text, without markers."

FOREIGN: Unsupported = {
    **_fields("guided_json json_schema", _SCHEMA, ("",)),
    **_fields(
        "guided_regex guided_choice guided_grammar guided_whitespace_pattern structural_tag "
        "structured_outputs regex ebnf grammar grammar_string grammar_triggers response_schema "
        "output_format output_config response_format text nvext",
        _SCHEMA,
    ),
    **_fields("format", _SCHEMA, ("", "text")),
    **_fields(
        "logit_bias allowed_token_ids bad_words bad_words_ids banned_strings banned_tokens "
        "logits_processors custom_logit_processor custom_params vllm_xargs",
        "To steer a call, use tool_choice or masking.narrow.",
    ),
    **_fields(
        "use_beam_search top_a mirostat mirostat_mode dynatemp_range dynamic_temperature "
        "xtc_probability dry_multiplier smoothing_factor no_repeat_ngram_size epsilon_cutoff "
        "eta_cutoff penalty_alpha watermark samplers options sampling_params generation_config "
        "generationConfig",
        _SAMPLING,
    ),
    **_fields("typical_p typical tfs tfs_z length_penalty guidance_scale", _SAMPLING, (1,)),
    **_fields("best_of num_beams num_return_sequences candidate_count", "Send n.", (1,)),
    **_fields("top_n_sigma", _SAMPLING, (0, -1)),
    **_fields("repeat_penalty", "Send it as repetition_penalty.", (1,)),
    **_fields("do_sample", "Send a temperature, or 0 for greedy decoding.", ()),
    **_fields("random_seed sampling_seed", "Send it as seed.", ()),
    **_fields("n_predict num_predict max_new_tokens max_output_tokens max_length", _STOPS, (-1,)),
    **_fields(
        "min_tokens min_new_tokens min_length ignore_eos stop_token_ids stop_regex stop_sequences "
        "stop_strings repetition_detection",
        _STOPS,
    ),
    **_fields(
        "include_stop_str_in_output no_stop_trim echo return_tokens_as_token_ids return_token_ids "
        "return_hidden_states n_probs",
        _AS_IT_IS,
    ),
    **_fields("prompt_logprobs", "Only a turn's own tokens have logprobs.", ()),
    **_fields("skip_special_tokens separate_reasoning parse_tool_calls", _AS_IT_IS, (True,)),
    **_fields("continue_final_message add_special_tokens prefill response_prefix suffix", _TURNS),
    **_fields("add_generation_prompt", _TURNS, (True,)),
    **_fields("chat_template template", "Start the server with --template."),
    **_fields("documents", "Put what the model should read in a message."),
    **_fields("system instructions prompt input", "Put it in a message."),
    **_fields("safe_prompt", "Put what the model should heed in the system prompt."),
    **_fields("enable_thinking think thinking_budget thinking_token_budget", _THINKING),
    **_fields("thinking_budget_tokens max_thinking_tokens", _THINKING),
    **_fields("reasoning_budget reasoning_effort", _THINKING, (0, "none")),
    **_fields("thinking", _THINKING, (*_EMPTY, {"type": "disabled"})),
    **_fields("reasoning", _THINKING, (*_EMPTY, {"effort": "none"}, {"enabled": False})),
    **_fields("include_reasoning", "A thought is always sent, in a field of its own.", (True,)),
    **_fields("truncate_prompt_tokens truncate transforms", "A prompt is never cut. Shorten it."),
    **_fields("lora lora_path lora_request adapter_id", "The server has one model."),
    **_fields("images", "The model reads text only."),
    **_fields(
        "plugins search_parameters enable_search data_sources mcp_servers",
        "Offer a tool of your own.",
    ),
    **_fields("previous_response_id conversation session_params", "Send the whole history."),
    **_fields("allowed_tools tool_config", "Send it in tool_choice, or as masking.allow."),
    **_fields("max_tool_calls", "Send it as masking.max_calls."),
    **_fields("allow deny narrow max_calls focus", "Put it in the object masking."),
    **_fields("max_masked_mass faithful", "Put it in the object masking.", ()),
    **_fields("extra_body", "Put its fields in the body itself, as OpenAI's client does."),
}


def refuse_unsupported(fields: Mapping[str, Any] | None, unsupported: Unsupported) -> None:
    """A 400 for the first of these fields that asks for something."""
    for name, value in (fields or {}).items():
        if name in unsupported and value not in unsupported[name][0]:
            cause = f"This server can't honour it. {unsupported[name][1]}"
            raise invalid(name, cause, "unsupported_parameter")
