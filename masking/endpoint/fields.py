"""The fields that mean the same in every API."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from masking.endpoint.dialect import Extension, Fields, Salt, Share
from masking.endpoint.foreign import FOREIGN
from masking.prompt.thinking import asks_to_think

MAX_MESSAGES = 4096
MAX_CHOICES = 8
THINKING_BUDGETS: dict[str, bool | int] = {
    "none": False,
    "minimal": 64,
    "low": 256,
    "medium": 1024,
    **dict.fromkeys(("high", "xhigh", "max"), True),
}
# Bookkeeping and hints about speed, which change no completion.
_HARMLESS = {
    *("user", "safety_identifier", "metadata", "service_tier", "prediction"),
    *("prompt_cache_retention", "prompt_cache_options"),
}
_AS_THEY_ARE = {
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stops = Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16)]


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(Fields):
    name: str = ""
    description: str = ""
    strict: bool = False
    document: dict[str, Any] = Field({"type": "object"}, alias="schema")

    @property
    def described(self) -> dict[str, Any]:
        """The schema, with the description that stood beside it."""
        own = self.document.get("description", "")
        if self.description in ("", own):
            return self.document
        return {**self.document, "description": f"{self.description}\n{own}".strip()}


class Asked(Fields):
    """What any body may hold. No API has all of these, but clients of local servers send them."""

    model: str = ""
    stream: bool = False
    masking: Extension = Extension()
    cache_salt: Salt | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Stops = Field([])

    def options(self, copies: int = 1) -> dict[str, Any]:
        """The generation options."""
        self.masking.refuse_unknown()
        salts = self.masking.cache_salt, self.cache_salt
        options = self.model_dump(include=_AS_THEY_ARE) | {
            "stop": [text for text in self.stop if text],
            "max_masked_mass": self.masking.max_masked_mass,
            "cache_salt": "/".join(filter(None, salts)) or None,
        }
        # These APIs sample by default, so a client that shapes the sampling expects some.
        if (self.top_k or 0) > 0 or self.min_p or self.top_p not in (None, 1) or copies > 1:
            options["do_sample"] = True
        return {name: value for name, value in options.items() if value is not None}

    def max_calls(self, *, parallel: bool, named: bool) -> int | None:
        """A named tool is called once, and clients of structured output count on that."""
        return (self.masking.max_calls or (1 if named else None)) if parallel else 1

    def think(self, effort: str | None, budget: int | None = None) -> dict[str, Any]:
        """A `Query`'s fields for thinking, given what the API's own fields ask for.

        `masking.think` overrules those, and so does a template's switch that is turned off.
        """
        variables, think = self.chat_template_kwargs, self.masking.think
        switch = asks_to_think(variables)
        if think is None and switch is not False:
            think = budget or (THINKING_BUDGETS[effort] if effort else None)
        return {
            "think": switch if think is None else think,
            "effort": effort if think and effort != "none" else None,
            "template_kwargs": variables,
        }

    def ignored(self, known: Collection[str]) -> list[str]:
        """The paths of the fields that mean nothing to us, and aren't `known` to be harmless."""
        return sorted({*_unknown(self)} - {*known, *_HARMLESS, *FOREIGN})


def is_object(arguments: Any) -> bool:
    """Whether a past call's arguments are a JSON object. They may have been cut off."""
    try:
        return isinstance(json.loads(arguments) if isinstance(arguments, str) else arguments, dict)
    except (ValueError, RecursionError):
        return False


def _unknown(fields: BaseModel, path: str = "") -> Iterator[str]:
    yield from (path + name for name in fields.model_extra or ())
    for name in type(fields).model_fields:
        if isinstance(inner := getattr(fields, name), BaseModel):
            yield from _unknown(inner, f"{path}{name}.")
