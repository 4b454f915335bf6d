"""transformers' generation options, as the fields of a completion request."""

import json
import math
import re
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from masking.errors import MaskingError

DEFAULT_LIMIT = 1024

_SALT = re.compile(r"[^@/\\\0]{1,128}")
_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "min_new_tokens": "min_tokens",
    "seed": "seed",
}
_COUNTS = ("max_new_tokens", "max_length", "num_return_sequences")
_WHOLE = (*_COUNTS, "top_k", "min_new_tokens", "seed")
_KNOWN = (*_COUNTS, *_FIELDS, "do_sample", "cache_salt", "prefill")
# Code that was written for a local model passes these, and none of them changes a turn.
_INERT = ("pad_token_id", "bos_token_id", "use_cache")
# In extra_body, these would be overwritten without a word, or change what a reply means.
_OURS = (
    *("model", "prompt", "response_format", "stop_token_ids", "max_tokens", "temperature"),
    *("stream", "stream_options", "return_token_ids", "n", "echo"),
)


class Sampling:
    """The options of one call. Decoding is greedy unless `do_sample` or a temperature is given.

    Attributes:
        copies: how many turns each prompt gets.
        prefill: whether the template's think block goes into the prompt.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        given = {name: value for name, value in options.items() if not _is_inert(name, value)}
        if unknown := [name for name in given if name not in _KNOWN]:
            raise MaskingError(
                f"{unknown[0]} can't be used with a Server, which takes {', '.join(_KNOWN)}. "
                "For a field of the server's own API, pass extra_body to Server."
            )
        self._numbers = {n: _number(n, v) for n, v in given.items() if n in (*_COUNTS, *_FIELDS)}
        self._fields = {_FIELDS[n]: v for n, v in self._numbers.items() if n in _FIELDS}
        self._fields |= check_salt(given.get("cache_salt"))
        if not given.get("do_sample", "temperature" in given):
            self._fields["temperature"] = 0.0
        if self._fields.get("top_k") == 0:
            self._fields["top_k"] = -1  # How both servers say "off".
        self.copies: int = self._numbers.get("num_return_sequences", 1)
        self.prefill = bool(given.get("prefill", True))
        if self.copies > 1 and self._fields.get("temperature") == 0:
            raise MaskingError(
                f"Greedy decoding would give the same turn {self.copies} times. "
                "With num_return_sequences, pass do_sample=True."
            )

    def fields(self, prompt_length: int, window: int | None, copy: int = 0) -> dict[str, Any]:
        """The request's fields for one of the copies."""
        total = self._numbers.get("max_length")
        limit = self._numbers.get(
            "max_new_tokens", total - prompt_length if total else DEFAULT_LIMIT
        )
        # Servers refuse a limit that reaches past their window, however short the turn would be.
        limit = min(limit, window - prompt_length) if window else limit
        if limit < 1:
            raise MaskingError(
                f"The prompt has {prompt_length:,} tokens, which leaves no room for a turn within "
                f"{min(filter(None, (total, window))):,}. Shorten the prompt or raise that limit."
            )
        seed = {"seed": self._fields["seed"] + copy} if "seed" in self._fields else {}
        return {**self._fields, **seed, "max_tokens": limit}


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
    return value is None or name in _INERT or (name == "num_beams" and value == 1)


def _number(name: str, value: object) -> Any:
    if name not in _WHOLE:
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
        raise MaskingError(f"{name} must be a number, not {value!r}.")
    if isinstance(value, Integral) and (int(value) > 0 or name not in _COUNTS):
        return int(value)
    least = ", 1 or more" if name in _COUNTS else ""
    raise MaskingError(f"{name} must be a whole number{least}, not {value!r}.")
