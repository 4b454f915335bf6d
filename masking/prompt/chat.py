"""Prompts as ids: whole, or in pieces that only ever append."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

from masking.errors import MaskingError
from masking.formats import probe
from masking.formats.call_format import HERMES_TAGS
from masking.formats.template import HERMES, Template, given_source, own_source
from masking.prompt.listing import ToolListing
from masking.prompt.messages import Message, normalise
from masking.tokenizer.encoder import Encoder
from masking.tokenizer.escaping import Escaper
from masking.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from masking.tools.catalog import Tool

Variables: TypeAlias = Mapping[str, Any] | None

_OURS = ("messages", "tools", "add_generation_prompt")
_BOUND: WeakKeyDictionary[Vocabulary, dict[object, _BoundTemplate]] = WeakKeyDictionary()


class _BoundTemplate:
    """A template with a tokenizer: what every catalog's prompts share."""

    def __init__(self, encoder: Encoder, own: Template, impose: bool) -> None:
        self.encoder = encoder
        self.escaper = Escaper(encoder.markers, HERMES_TAGS)
        self.template, self.format = probe.adopt(own, encoder.control, impose=impose)

    def before_header(self, prompt: str) -> str:
        header = self.format.after_user.header
        text, found, _ = prompt.rpartition(header)
        if not found:
            raise MaskingError(
                f"The chat template wrote no assistant header ({header!r}) for these "
                "messages. Check template_kwargs, and end with a user's message or a result."
            )
        return text

    def turns(self, messages: Sequence[Message], extra: Mapping[str, Any]) -> str:
        """The text of `messages` in mid-conversation, up to the next assistant header."""
        calling = messages[0]["role"] == "tool"
        lead, last_word = (probe.CALLING, "probe_value") if calling else (probe.ANSWER, "_answer")
        prompt = self.template.render([probe.USER, lead, *messages], [probe.TOOL], **extra)
        rest = self.before_header(prompt).partition(probe.USER["content"])[2]
        return rest.partition(last_word)[2].partition(self.format.end)[2].lstrip()

    @cached_property
    def fingerprint(self) -> tuple[str, list[int]]:
        # Fine-tunes of one model differ in their markers, and other models in everything.
        wanted = self.format.after_user.header + self.format.end + "".join(HERMES_TAGS)
        text = f'{wanted}東京, naïve {{tabs: [3, 45]}}; open "https://example.com/?q=1024" and'
        return text, self.encoder.encode(text, at_start=True)

    @cached_property
    def gaps(self) -> dict[str, str]:
        """The whitespace that follows the end of each role's turn."""
        texts = {m["role"]: self.turns([m], {}) for m in (probe.USER, probe.RESULT)}
        answered = self.template.render([probe.USER, probe.ANSWER, probe.USER], [probe.TOOL])
        texts["assistant"] = answered.rpartition(texts["user"])[0]
        first = self.template.render([probe.USER], [probe.TOOL])
        texts["opening"] = texts["system"] = first.rpartition(texts["user"])[0]
        return {role: text[len(text.rstrip()) :] for role, text in texts.items()}


class Chat:
    """Writes prompts for one tokenizer, template and catalog.

    `opening`, `history` and `continuation` all stop at the token that ends a turn, as a sampled
    turn does. Any of them can be followed by a `continuation` or by a `header`, given the role
    that came last ("opening" for the opening).

    Attributes:
        format: how the model writes a turn.
        given: the `template` argument, with a path replaced by the source that it held.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        tools: Sequence[Tool],
        template: str | os.PathLike[str] | None = None,
    ) -> None:
        vocabulary = Vocabulary.of(tokenizer, HERMES_TAGS)
        self.given = None if template is None else given_source(template)
        impose = self.given == HERMES
        source = own_source(tokenizer) if self.given is None or impose else self.given
        special = tokenizer.special_tokens_map
        key = (source, impose, str(special))
        known = _BOUND.setdefault(vocabulary, {})
        if key not in known:
            encoder = Encoder(tokenizer.backend_tokenizer, vocabulary)
            known[key] = _BoundTemplate(encoder, Template(source, special), impose)
        self._bound = known[key]
        self._listing = ToolListing(self._bound.template, self._bound.escaper, tools)
        self._arguments = (tokenizer, tools, self.given)
        self.format = self._bound.format
        self.layout = SimpleNamespace(header=self.format.after_user.header, end=self.format.end)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, self._arguments

    @property
    def fingerprint(self) -> tuple[str, list[int]]:
        """A short text and its ids, by which to tell this tokenizer from another."""
        return self._bound.fingerprint

    def encode(self, messages: Sequence[Any], template_kwargs: Variables = None) -> list[int]:
        """The prompt through the assistant header. A think block belongs to the prefill."""
        text = self._whole(self._hide(messages), template_kwargs) + self.format.after_user.header
        return self._bound.encoder.encode(text, at_start=True)

    def history(self, messages: Sequence[Any], template_kwargs: Variables = None) -> list[int]:
        """The prompt through the end of the last message."""
        hidden = self._hide(messages)
        gap = self._bound.gaps[hidden[-1]["role"]]
        text = self._whole(hidden, template_kwargs).removesuffix(gap)
        return self._bound.encoder.encode(text, at_start=True)

    def opening(self, system: str | None, template_kwargs: Variables = None) -> list[int]:
        """The system prompt and the tools: what every conversation with them starts with."""
        first = [] if system is None else self._hide([{"role": "system", "content": system}])
        text = self._whole([*first, probe.USER], template_kwargs)
        question = self._bound.turns([probe.USER], self._variables(template_kwargs))
        if not text.endswith(question):
            raise MaskingError(
                "This chat template puts the tools in a user's turn, so a conversation can't "
                f"grow by appending. Pass template={HERMES!r} to use ours."
            )
        text = text.removesuffix(question).removesuffix(self._bound.gaps["opening"])
        return self._bound.encoder.encode(text, at_start=True)

    def continuation(
        self, messages: Sequence[Any], after: str, template_kwargs: Variables = None
    ) -> list[int]:
        """The ids to append for new messages. Neither the catalog nor the past is rendered."""
        hidden, gaps = self._hide(messages), self._bound.gaps
        text = self._bound.turns(hidden, self._variables(template_kwargs))
        text = gaps[after] + text.removesuffix(gaps[hidden[-1]["role"]])
        return self._bound.encoder.encode(text, at_start=False)

    def header(self, after: str) -> list[int]:
        """The ids to append to open an assistant turn."""
        text = self._bound.gaps[after] + self.format.after_user.header
        return self._bound.encoder.encode(text, at_start=False)

    def _whole(self, hidden: Sequence[Message], template_kwargs: Variables) -> str:
        prompt = self._listing.render(hidden, self._variables(template_kwargs))
        return self._bound.before_header(prompt)

    def _hide(self, messages: Sequence[Any]) -> list[Message]:
        try:
            return [self._bound.escaper.message(message) for message in normalise(messages)]
        except RecursionError:
            raise MaskingError(
                "A message is nested too deeply, or holds itself. Pass that part as text."
            ) from None

    def _variables(self, template_kwargs: Variables) -> dict[str, Any]:
        """`template_kwargs`, hidden: they can hold untrusted text, such as documents."""
        given = {} if template_kwargs is None else template_kwargs
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise MaskingError(
                f"template_kwargs must be a dict of variables by their names, not {given!r:.60}."
            )
        if taken := [name for name in _OURS if name in given]:
            raise MaskingError(f"template_kwargs can't set {taken[0]!r}: the mask does. Remove it.")
        hidden: dict[str, Any] = self._bound.escaper.data(given)
        return hidden
