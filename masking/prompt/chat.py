"""Prompts as ids: whole, or in pieces that only ever append."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

from masking.errors import MaskingError
from masking.formats.call_format import HERMES_TAGS, ID, ID_LENGTH
from masking.formats.probe import Probe
from masking.formats.reading import Analysis, read
from masking.formats.template import HERMES, Template, given_source, own_source
from masking.formats.writer import PastCalls, name_end
from masking.prompt.listing import ToolListing
from masking.prompt.messages import Message, normalise
from masking.prompt.splitter import PromptSplitter, Render
from masking.tokenizer.encoder import Encoder, Escaper
from masking.tokenizer.vocabulary import Vocabulary, markup_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from masking.tools.catalog import Tool

Variables: TypeAlias = Mapping[str, Any] | None

# Keywords of `apply_chat_template` that are no variables of a template, and what to do instead.
_NOT_VARIABLES = {
    **dict.fromkeys(("messages", "tools", "add_generation_prompt"), "the mask does. Remove it"),
    "continue_final_message": "a turn can't be continued, as each starts with its choice's prefill",
    "chat_template": "pass it as ToolMask(template=...)",
    **dict.fromkeys(("truncation", "max_length"), "a prompt is never cut. Shorten the messages"),
}
_OUR_WORDS = "To call a function, write a JSON object with its name and arguments"
_MAX_SUBSETS = 64
_BOUND: WeakKeyDictionary[Any, dict[object, _BoundTemplate]] = WeakKeyDictionary()


class _BoundTemplate:
    """A template with a tokenizer: what every catalog's prompts share."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, analysis: Analysis, tokens: Collection[str]
    ) -> None:
        format, probe = analysis.format, Probe(analysis.template, tokens)
        self.analysis = analysis
        self.vocabulary = Vocabulary.of(tokenizer, format.tags)
        self.encoder = Encoder(tokenizer.backend_tokenizer, self.vocabulary)
        # An assistant's text keeps these, unless they also serve to open or end a message.
        thinking = (format.think_open, format.think_close)
        own_tags = thinking if all(map(probe.marker.fullmatch, thinking)) else ()
        is_hermes = format.tags == HERMES_TAGS
        self.escaper = Escaper(self.encoder.markers, HERMES_TAGS if is_hermes else own_tags)
        self.splitter = PromptSplitter(analysis, probe)
        self.past_calls = PastCalls(format)

    @cached_property
    def fingerprint(self) -> tuple[str, list[int]]:
        # Fine-tunes of one model differ in their markers, and other models in everything.
        format = self.analysis.format
        wanted = format.after_user.header + format.end + "".join(format.tags)
        text = f'{wanted}東京, naïve {{tabs: [3, 45]}}; open "https://example.com/?q=1024" and'
        return text, self.encoder.encode(text, at_start=True)


class Chat:
    """Writes prompts for one tokenizer, template and catalog.

    `opening`, `history` and `continuation` all stop where their last message does, as a sampled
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
        bound: _BoundTemplate | None = None,
    ) -> None:
        self.given = None if template is None else given_source(template)
        self._tokenizer, self._tools = tokenizer, tools
        self._bound = bound = bound or _bind(tokenizer, self.given)
        self.format = self._bound.analysis.format
        ending = name_end(self.format)
        for tool in tools:
            if end := ending.search(tool.name):
                raise MaskingError(
                    f"The tool {tool.name!r} can't be called in this model's format, where "
                    f"{end[0]!r} ends a name, as in {self.format.sample!r:.80}. Rename the tool."
                )
        self._listing = ToolListing(bound.analysis.template, bound.escaper, tools)
        self._subset = lru_cache(_MAX_SUBSETS)(self._make_subset)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self._tokenizer, self._tools, self.given)

    @property
    def fingerprint(self) -> tuple[str, list[int]]:
        """A short text and its ids, by which to tell this tokenizer from another."""
        return self._bound.fingerprint

    @property
    def has_head(self) -> bool:
        """Whether every prompt starts with `opening`. Not so if the template moves its tools."""
        return self._bound.splitter.has_head

    @property
    def think_variables(self) -> Mapping[str, Any]:
        """The `template_kwargs` for thinking. Empty unless the switch edits a prompt's body."""
        return self._bound.splitter.think_variables

    def over(self, names: Iterable[str]) -> Chat:
        """A chat whose prompts list only these tools, in the catalog's order, or none at all."""
        return self._subset(frozenset(names))

    def encode(
        self, messages: Sequence[Any], template_kwargs: Variables = None, *, think: bool = False
    ) -> list[int]:
        """The prompt through the assistant header. A think block belongs to the prefill."""
        hidden, splitter = self._hide(messages), self._bound.splitter
        render, role = self._renderer(template_kwargs, think), hidden[-1]["role"]
        if role == "assistant":
            text = splitter.through_last(render, hidden) + splitter.header(role)
        else:
            text = splitter.through_header(render(hidden), role)
        return self._bound.encoder.encode(text, at_start=True)

    def history(self, messages: Sequence[Any], template_kwargs: Variables = None) -> list[int]:
        """The prompt through the end of the last message. It starts with `opening`."""
        hidden, splitter = self._hide(messages), self._bound.splitter
        render, encode = self._renderer(template_kwargs), self._bound.encoder.encode
        if splitter.has_head and splitter.first_user_header:
            return encode(splitter.through_last(render, hidden), at_start=True)
        split = hidden[0]["role"] == "system"
        variables = self._variables(template_kwargs)
        rest = hidden[split:] and splitter.continuation(hidden[split:], "opening", variables, ())
        opening = encode(splitter.opening(render, hidden[:split]), at_start=True)
        return opening + encode(rest or "", at_start=False)

    def opening(self, system: str | None, template_kwargs: Variables = None) -> list[int]:
        """The system prompt and the tools: what every conversation with them starts with."""
        first = [] if system is None else self._hide([{"role": "system", "content": system}])
        text = self._bound.splitter.opening(self._renderer(template_kwargs), first)
        return self._bound.encoder.encode(text, at_start=True)

    def continuation(
        self,
        messages: Sequence[Any],
        after: str,
        template_kwargs: Variables = None,
        past: Iterable[Message] = (),
    ) -> list[int]:
        """The ids to append for new messages. Neither the catalog nor the past is rendered.

        `past` gives the messages so far, newest first. A result may quote its call's name, and
        its place among all calls, so they are read as far as those need.
        """
        variables, calls = self._variables(template_kwargs), map(self._calls_only, past)
        text = self._bound.splitter.continuation(self._hide(messages), after, variables, calls)
        return self._bound.encoder.encode(text, at_start=False)

    def header(self, after: str) -> list[int]:
        """The ids to append to open an assistant turn."""
        return self._bound.encoder.encode(self._bound.splitter.header(after), at_start=False)

    def end_turn(self, ids: Sequence[int], calls: bool, ends: Collection[int]) -> list[int]:
        """A sampled turn with the end that it has in a history. `ends` are the mask's."""
        format, past_end = self.format, self._bound.analysis.past_end
        ended = bool(ids) and ids[-1] in ends
        if ended and format.end == format.end_of_calls == past_end:
            return list(ids)
        end = format.end_of_calls if calls else ("" if ended else format.after_answer) + past_end
        return [*ids[: len(ids) - ended], *self._bound.encoder.encode(end, at_start=False)]

    def written_ids(self, turn: Sequence[int]) -> list[str]:
        """The ids that a sampled turn gave its calls, in a format whose models make them up."""
        format = self.format
        for literal in format.before_name, format.after_name, format.after_arguments:
            before, found, after = map(re.escape, literal.partition(ID))
            if found:
                text = self._bound.vocabulary.decode(turn).decode(errors="replace")
                return re.findall(f"{before}([A-Za-z0-9]{{{ID_LENGTH}}}){after}", text)
        return []

    def needs_ours(self, opening: Sequence[int]) -> bool:
        """Whether our template wrote `opening`, while this chat uses the model's own."""
        if _OUR_WORDS in self._bound.analysis.template.source:
            return False
        return _OUR_WORDS.encode() in self._bound.vocabulary.decode(opening)

    def _make_subset(self, names: frozenset[str]) -> Chat:
        tools = [tool for tool in self._tools if tool.name in names]
        return Chat(self._tokenizer, tools, self.given, self._bound)

    def _renderer(self, template_kwargs: Variables, think: bool = False) -> Render:
        variables = {**(self.think_variables if think else {}), **self._variables(template_kwargs)}
        return partial(self._listing.render, extra=variables)

    def _hide(self, messages: Sequence[Any]) -> list[Message]:
        bound = self._bound
        try:
            return [
                bound.escaper.message(bound.past_calls.writable(m)) for m in normalise(messages)
            ]
        except RecursionError:
            raise MaskingError(
                "A message is nested too deeply, or holds itself. Pass that part as text."
            ) from None

    def _calls_only(self, message: Message) -> Message:
        """A past message's role, and the names and ids of its calls, hidden."""
        calls = [
            {**call, "function": {"name": call["function"]["name"], "arguments": {}}}
            for call in message.get("tool_calls", ())
        ]
        brief = self._bound.past_calls.writable({"role": message["role"], "tool_calls": calls})
        hidden: Message = self._bound.escaper.data(brief)
        return hidden

    def _variables(self, template_kwargs: Variables) -> dict[str, Any]:
        """`template_kwargs`, hidden: they can hold untrusted text, such as documents."""
        given = {} if template_kwargs is None else template_kwargs
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise MaskingError(
                f"template_kwargs must be a dict of variables by their names, not {given!r:.60}."
            )
        for name, remedy in _NOT_VARIABLES.items():
            if name in given and (given[name] or remedy.startswith("the mask")):
                raise MaskingError(f"template_kwargs can't set {name!r}: {remedy}.")
        try:
            hidden: dict[str, Any] = self._bound.escaper.data(given)
        except RecursionError:
            raise MaskingError("template_kwargs is nested too deeply, or holds itself.") from None
        return hidden


def _bind(tokenizer: PreTrainedTokenizerBase, given: str | None) -> _BoundTemplate:
    tokens, impose = markup_tokens(tokenizer), given == HERMES
    source = own_source(tokenizer) if given is None or impose else given
    whose = "the model's own" if given is None or impose else "the one given"
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    special = tokenizer.special_tokens_map
    key = (source, impose, whose, str(special), tuple(added), tokens)
    known = _BOUND.setdefault(tokenizer, {})
    if key not in known:
        analysis = read(Template(source, special), tokens, whose=whose, impose=impose)
        known[key] = _BoundTemplate(tokenizer, analysis, tokens)
    return known[key]
