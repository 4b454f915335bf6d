"""Finds and renders chat templates, working around what each one drops or refuses."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from masking.choice import Mode
from masking.errors import MaskingError
from masking.formats.call_format import TurnStart
from masking.formats.roles import NO_ANSWER
from masking.formats.roles import Message as Message
from masking.formats.workarounds import Slots, Workarounds
from masking.tokenizer.encoder import restore_stand_ins

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

HERMES = "hermes"
_BLANK = " \t\r\n\0\x1a\ufeff"  # With what editors and DOS leave at the end of a file.


class TemplateFailure(MaskingError):
    """A chat template raised an error."""


@dataclass(frozen=True)
class Template:
    """Jinja source, the variables that it always gets, and what its output has to start with."""

    source: str
    variables: Mapping[str, Any]
    workarounds: Workarounds = field(default_factory=Workarounds)
    start: str = ""

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None, **extra: Any) -> str:
        """The prompt for the next assistant turn, rendered in transformers' own sandbox."""
        # The public calls pass only plain data, so they can't replace `strftime_now`.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        defaults = {"documents": None, "add_generation_prompt": True}
        variables = dated(date.today(), {**defaults, **self.variables, **extra})
        filled, tools = self.workarounds.apply(messages, tools, slots := Slots())
        filled = [*map(_with_all_reasoning_keys, filled)]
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
        rendered = self.start + slots.fill(restore_stand_ins(rendered)).removeprefix(self.start)
        return rendered.replace(NO_ANSWER + self.workarounds.empty_answer_end, "")

    def render_any(
        self, messages: Sequence[Message], tools: Sequence[Any] | None, **extra: Any
    ) -> str:
        """`render`. A history that is refused is rewritten, a step at a time, until it is not."""
        try:
            return self.render(messages, tools, **extra)
        except TemplateFailure:
            for template in self._stricter(messages):
                with suppress(TemplateFailure):
                    return template.render(messages, tools, **extra)
            raise

    def _stricter(self, messages: Sequence[Message]) -> Iterator[Template]:
        """This template with each further step of rewriting that changes `messages`."""
        tried = self.workarounds.apply(messages, None, Slots())
        for roles in self.workarounds.roles.stricter():
            needs_calls = roles.alternate or self.workarounds.results_need_calls
            stricter = replace(self.workarounds, roles=roles, results_need_calls=needs_calls)
            if tried != (tried := stricter.apply(messages, None, Slots())):
                yield replace(self, workarounds=stricter)


def dated(day: date, variables: Mapping[str, Any]) -> Mapping[str, Any]:
    """`variables`, with those from which a template reads the date, unless they have a clock.

    The time is always midnight, since a prompt that told it would never be found in the cache.
    """
    if "strftime_now" in variables:
        return variables
    return {"strftime_now": day.strftime, "date_string": f"{day:%d %b %Y}", **variables}


def _with_all_reasoning_keys(message: Message) -> Message:
    """Give a past thought under every key that some template reads it from."""
    if (thought := message.get("reasoning_content")) is None:
        return message
    return {"thinking": thought, "reasoning": thought, **message}


@cache
def hermes_source() -> str:
    """Our own chat template."""
    return files("masking.templates").joinpath("hermes.jinja").read_text(encoding="utf-8")


@cache
def render_prefill(mode: Mode, think: bool, start: TurnStart, opener: str, up_to_name: str) -> str:
    """The text that a turn starts with in a mode."""
    source = files("masking.templates").joinpath("prefill.jinja").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(source)
    return template.render(
        mode=mode, think=think, start=start, opener=opener, up_to_name=up_to_name
    )


def own_source(tokenizer: PreTrainedTokenizerBase, *, may_be_empty: bool) -> str:
    """The template that `tokenizer` uses for a prompt with tools. Empty if it has none."""
    own = tokenizer.chat_template
    source = own.get("tool_use") or own.get("default") if isinstance(own, dict) else own
    if source is None or (may_be_empty and not source.strip(_BLANK)):
        return ""
    return _cleaned(source, "The model's chat template")


def given_source(template: str | os.PathLike[str]) -> str:
    """The Jinja source that `template` is, or that it is the path of. `HERMES` stays as it is."""
    if isinstance(template, str) and (template == HERMES or "{{" in template or "{%" in template):
        return _cleaned(template, "The template")
    try:
        source = Path(template).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError, TypeError) as error:
        raise MaskingError(
            f"Can't read the template {template!r:.200}: {getattr(error, 'strerror', error)}. "
            f"Pass Jinja source, the path of a UTF-8 file that holds it, or {HERMES!r}."
        ) from None
    return _cleaned(source, f"The template {os.fspath(template)!r}")


def _cleaned(source: str, name: str) -> str:
    """Without a byte order mark, or blanks after the last tag, which would end every prompt."""
    source = source.lstrip("\ufeff")
    if not (body := source.rstrip(_BLANK)):
        raise MaskingError(f"{name} is empty. Give Jinja source as template=, or {HERMES!r}.")
    return body if body.endswith(("%}", "}}", "#}")) else source.rstrip("\0\x1a")
