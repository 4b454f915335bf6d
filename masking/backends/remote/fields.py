"""Generation options, as the fields of a completion request."""

import json
import re
from collections.abc import Mapping
from typing import Any

from masking.constraint.tags.turn import Tags
from masking.engine.core import Request
from masking.engine.options import Options
from masking.errors import MaskingError

_SALT = re.compile(r"[^@/\\\0]{1,128}")
_AS_THEY_ARE = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)
_LOCAL_ONLY = ("logprobs", "max_masked_mass", "eos_token_id", "stop_strings")
# In extra_body, these would be overwritten without a word, or change what a reply means.
_OURS = (
    *("model", "prompt", "response_format", "stop_token_ids", "max_tokens", "temperature"),
    *("stream", "stream_options", "return_token_ids", "n", "echo"),
)


def check_options(options: Options) -> None:
    """Refuse what a completion request can't carry. Whether a server caches is its own business."""
    local = [name for name in _LOCAL_ONLY if getattr(options, name) != getattr(Options, name)]
    for name in local + [n for n in options.extra if n not in ("min_new_tokens", "use_cache")]:
        raise MaskingError(
            f"{name} can't be used with a Server, which shows no logits and runs its own loop. "
            "For a field of the server's own API, pass extra_body to Server."
        )
    check_salt(options.cache_salt)


def tags_of(request: Request) -> Tags:
    compiled = request.constraint.compiled
    return compiled.faithful_tags if request.faithful else compiled.tags


def request_fields(request: Request) -> dict[str, Any]:
    """The fields of a completion request, but for its model and its prompt."""
    options, constraint = request.options, request.constraint
    fields = {name: getattr(options, name) for name in _AS_THEY_ARE} | {
        "min_tokens": options.extra.get("min_new_tokens"),
        "max_tokens": request.limit - len(request.prefill),
        "stop_token_ids": sorted(request.ends),
        "cache_salt": options.cache_salt,
    }
    if constraint.is_enforced:
        tag = tags_of(request).of(constraint.choice, constraint.names, request.prefill)
        fields["response_format"] = tag
    if not options.do_sample:
        fields |= {"temperature": 0.0, "top_p": options.top_p or None}
    if options.top_k == 0:
        fields["top_k"] = -1  # How both servers say "off".
    if request.seed is not None:
        fields["seed"] = request.seed % 2**63  # vLLM takes -1 for no seed, and nothing wider.
    return {name: value for name, value in fields.items() if value is not None}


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
