"""Finds and renders chat templates."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

from masking.errors import MaskingError
from masking.formats.filling import Filling, Message
from masking.tokenizer.escaping import restore_stand_ins

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

HERMES = "hermes"
# A template that prints the date would give another prompt, and miss the cache, every midnight.
_TODAY = datetime(2025, 1, 1)


class TemplateFailure(MaskingError):
    """A chat template raised an error."""


@dataclass(frozen=True)
class Template:
    """Jinja source, and the variables that it always gets."""

    source: str
    variables: Mapping[str, Any]
    filling: Filling = field(default_factory=Filling)

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None, **extra: Any) -> str:
        """The prompt for the next assistant turn, rendered in transformers' own sandbox."""
        # The public calls pass only plain data, so they can't replace `strftime_now`.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        defaults = {
            "documents": None,
            "strftime_now": _TODAY.strftime,
            "add_generation_prompt": True,
        }
        variables = {**defaults, **self.variables, **extra}
        filled, tools = self.filling.apply(messages, tools)
        filled = [*map(_with_thought_by_all_names, filled)]
        try:
            rendered = _compile_jinja_template(self.source).render(
                variables, messages=filled, tools=tools
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            raise TemplateFailure(
                f"The chat template failed ({cause!r}). Change what it objects to, "
                "or pass another as template=."
            ) from None
        return restore_stand_ins(rendered)


def _with_thought_by_all_names(message: Message) -> Message:
    """Templates don't agree on the key of a past thought."""
    if (thought := message.get("reasoning_content")) is None:
        return message
    return {"thinking": thought, "reasoning": thought, **message}


@cache
def hermes_source() -> str:
    """Our own template."""
    return files("masking.templates").joinpath("hermes.jinja").read_text(encoding="utf-8")


def own_source(tokenizer: PreTrainedTokenizerBase) -> str:
    """The template that `tokenizer` uses for a prompt with tools. Empty if it has none."""
    own = tokenizer.chat_template
    return (own.get("tool_use") or own.get("default") if isinstance(own, dict) else own) or ""


def given_source(template: str | os.PathLike[str]) -> str:
    """The Jinja source that `template` is, or that it is the path of. `HERMES` stays as it is."""
    if isinstance(template, str) and (template == HERMES or "{{" in template or "{%" in template):
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, TypeError) as error:
        raise MaskingError(
            f"Can't read the template {template!r:.200}: {getattr(error, 'strerror', error)}. "
            f"Pass Jinja source, the path of a UTF-8 file that holds it, or {HERMES!r}."
        ) from None
