"""Generation options, as the fields of a completion request."""

import json
import re
from collections.abc import Mapping
from typing import Any

from masking.decoding.options import COUNTS, Options
from masking.errors import MaskingError

_SALT = re.compile(r"[^@/\\\0]{1,128}")
_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "min_new_tokens": "min_tokens",
    "seed": "seed",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
}
_KNOWN = (*COUNTS, *_FIELDS, "do_sample", "stop", "cache_salt", "prefill")
# Code that was written for a local model passes these, and none of them changes a turn.
_INERT = ("pad_token_id", "bos_token_id", "use_cache")
_OFF = (("num_beams", 1), ("logprobs", False))
# In extra_body, these would be overwritten without a word, or change what a reply means.
_OURS = (
    *("model", "prompt", "response_format", "stop_token_ids", "max_tokens", "temperature"),
    *("stream", "stream_options", "return_token_ids", "n", "echo"),
)


def read_options(keywords: Mapping[str, Any]) -> Options:
    """The options of one call. Decoding is greedy unless `do_sample` or a temperature is given."""
    given = {name: value for name, value in keywords.items() if not _is_inert(name, value)}
    if unknown := [name for name in given if name not in _KNOWN]:
        raise MaskingError(
            f"{unknown[0]} can't be used with a Server, which takes {', '.join(_KNOWN)}. "
            "For a field of the server's own API, pass extra_body to Server."
        )
    check_salt(given.get("cache_salt"))
    return Options.read(given, {"do_sample": "temperature" in given})


def sampling_fields(options: Options, copy: int) -> dict[str, Any]:
    """The request's fields for one of `num_return_sequences` copies."""
    fields = {field: getattr(options, name) for name, field in _FIELDS.items()}
    if not options.do_sample:
        fields["temperature"] = 0.0
    if options.top_k == 0:
        fields["top_k"] = -1  # How both servers say "off".
    if options.seed is not None:
        fields["seed"] += copy
    return {n: v for n, v in fields.items() if v is not None} | check_salt(options.cache_salt)


def check_salt(salt: object) -> dict[str, Any]:
    """The field for a cache salt. A salt is a secret, so the error doesn't show it."""
    if salt is None:
        return {}
    if not isinstance(salt, str) or not _SALT.fullmatch(salt):
        raise MaskingError(
            "cache_salt must be 1 to 128 characters, without @, /, \\ or NUL. "
            "secrets.token_urlsafe() makes a good one."
        )
    return {"cache_salt": salt}


def check_extra_body(fields: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of the fields that a caller adds to every request."""
    try:
        copied: dict[str, Any] = json.loads(json.dumps({**(fields or {})}, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise MaskingError(f"extra_body must be a dict of JSON values: {error}.") from None
    if taken := [name for name in _OURS if name in copied]:
        raise MaskingError(
            f"extra_body can't set {taken[0]!r}: each request does. Remove it, and pass "
            "generation options, such as temperature or max_new_tokens, to generate or step."
        )
    return copied


def _is_inert(name: str, value: object) -> bool:
    return value is None or name in _INERT or (name, value) in _OFF
