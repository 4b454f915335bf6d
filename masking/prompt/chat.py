"""Renders messages to a prompt's ids, whole or as pieces to append."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property, lru_cache, partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

from masking.choice import Mode
from masking.errors import MaskingError
from masking.formats.call_format import HERMES_TAGS, ID, ID_LENGTH
from masking.formats.probe import TOOL, USER, Probe
from masking.formats.reading import Analysis, read
from masking.formats.roles import says, with_one_system
from masking.formats.template import HERMES, Template, dated, given_source, own_source
from masking.formats.workarounds import JsonText
from masking.formats.writer import PastCalls, name_end
from masking.prompt.listing import ToolListing
from masking.prompt.messages import Message, normalise
from masking.prompt.moves import moves
from masking.prompt.splitter import PromptSplitter, Render
from masking.prompt.thinking import Thinking
from masking.tokenizer.encoder import Encoder, Escaper
from masking.tokenizer.loaded import PROMPT_START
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
_LONG_TEXT = 256  # Characters. A shorter system text is hardly worth a pass of its own.
_SEAM = 8  # The first ids of a text can depend on what stands before it.
_SETUPS: WeakKeyDictionary[Any, dict[object, _TemplateSetup]] = WeakKeyDictionary()


class _TemplateSetup:
    """An analysed template and its tokenizer's encoder, shared by all catalogs."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, analysis: Analysis, tokens: Collection[str]
    ) -> None:
        format, probe = analysis.format, Probe(analysis.template, tokens)
        self.analysis, self.probe = analysis, probe
        self.vocabulary = Vocabulary.of(tokenizer, format.tags)
        self.encoder = Encoder(tokenizer.backend_tokenizer, self.vocabulary)
        # An assistant's text keeps these, unless they also serve to open or end a message.
        thinking = (format.think_open, format.think_close)
        own_tags = thinking if all(map(probe.marker.fullmatch, thinking)) else ()
        is_hermes = format.tags == HERMES_TAGS
        in_a_path = probe.prompt([says("system", "a/think"), USER], {})
        self.escaper = Escaper(
            self.encoder.markers,
            HERMES_TAGS if is_hermes else own_tags,
            has_switch_words=bool(in_a_path) and "a/think" not in in_a_path,
        )
        self.splitter = PromptSplitter(analysis, probe)
        self.thinking = Thinking(analysis, probe)
        self.past_calls = PastCalls(format)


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
        setup: _TemplateSetup | None = None,
    ) -> None:
        self.given = None if template is None else given_source(template)
        self._tokenizer, self._tools = tokenizer, tools
        self._setup = setup = setup or _setup_for(tokenizer, self.given)
        self.format = self._setup.analysis.format
        ending = name_end(self.format)
        for tool in tools:
            if end := ending.search(tool.name):
                raise MaskingError(
                    f"The tool {tool.name!r} can't be called in this model's format, where "
                    f"{end[0]!r} ends a name, as in {self.format.sample!r:.80}. Rename the tool."
                )
        listed = [tool for tool in tools if not tool.deferred]
        self._listing = ToolListing(setup.analysis.template, setup.escaper, listed)
        self._subset = lru_cache(_MAX_SUBSETS)(self._make_subset)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self._tokenizer, self._tools, self.given)

    @cached_property
    def fingerprint(self) -> tuple[str, list[int]]:
        """A short text and its ids, by which to tell this tokenizer from another."""
        # Fine-tunes of one model differ in their markers, and other models in everything.
        wanted = self.format.after_user.header + self.format.end + "".join(self.format.tags)
        text = f'{wanted}東京, naïve {{tabs: [3, 45]}}; open "https://example.com/?q=1024" and'
        return text, self._setup.encoder.encode(text, at_start=True)

    @property
    def has_head(self) -> bool:
        """Whether every prompt starts with `opening`. Not so if the template moves its tools."""
        return self._setup.splitter.has_head

    @property
    def think_variables(self) -> Mapping[str, Any]:
        """The `template_kwargs` for thinking. Empty unless the switch edits a prompt's body."""
        return self._setup.splitter.think_variables

    def thinks(self, mode: Mode, template_kwargs: Variables) -> bool:
        """Whether a turn may think, if its choice doesn't say."""
        variables = template_kwargs if isinstance(template_kwargs, Mapping) else {}
        return self._setup.thinking.by_default(mode, variables)

    def effort_variables(self, level: str) -> Mapping[str, Any]:
        """The `template_kwargs` for an API's `reasoning_effort`. Empty if there are no levels."""
        return self._setup.thinking.effort(level)

    def states_date(self, system: Sequence[Message], template_kwargs: Mapping[str, Any]) -> bool:
        """Whether an opening says what day it is. Many do only without a system message."""
        first, template = self._escape([*system, USER]), self._setup.analysis.template
        one, other = (
            template.render_any(first, [TOOL], **self._variables(dated(day, template_kwargs)))
            for day in (date(2001, 1, 1), date(2002, 2, 2))
        )
        return one != other

    def moves(self) -> list[str]:
        """What the template has no place for, and where that goes, as sentences."""
        names = self._listing.rewritten()
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if names[5:] else "")
        schemas = [f"Parts of a schema are inlined or go into a description: {listed}."]
        return [*moves(self._setup.probe), *(schemas if names else ())]

    def over(self, names: Iterable[str]) -> Chat:
        """A chat whose prompts list only these tools, in the catalog's order, or none at all."""
        return self._subset(frozenset(names))

    def split_system(self, messages: Sequence[Message]) -> tuple[Message | None, list[Message]]:
        """The system message of the opening, if there is one, and the messages that follow it."""
        if messages[1:] and messages[1]["role"] == "system" and self._setup.splitter.joins_system:
            count = sum(1 for _ in takewhile(lambda m: m["role"] == "system", messages))
            named = map(self._setup.analysis.template.workarounds.with_speaker, messages[:count])
            messages = with_one_system([*named, *messages[count:]])
        has_system = bool(messages) and messages[0]["role"] == "system"
        return messages[0] if has_system else None, list(messages[has_system:])

    def encode(
        self,
        messages: Sequence[Any],
        template_kwargs: Variables = None,
        *,
        think: bool = False,
        note: str = "",
    ) -> list[int]:
        """The prompt through the assistant header. A think block belongs to the prefill.

        A `note` is appended as a user's message, which changes nothing before it.
        """
        escaped, splitter = self._escape(messages), self._setup.splitter
        render, role = self._renderer(template_kwargs, think), escaped[-1]["role"]
        if role == "assistant":
            text = splitter.through_last(render, escaped) + splitter.header(role)
        else:
            try:
                text = splitter.through_header(render(escaped), role)
            except MaskingError:  # A last system message that is moved to the start opens no turn.
                if role != "system":
                    raise
                text = splitter.through_header(render(splitter.in_place(escaped)), role)
        if note:
            told, variables = self._escape([says("user", note)]), self._variables(template_kwargs)
            text = text.removesuffix(splitter.header(role))
            text += splitter.continuation(told, role, variables, ()) + splitter.header("user")
        return self._setup.encoder.encode(text, at_start=True)

    def history(self, messages: Sequence[Any], template_kwargs: Variables = None) -> list[int]:
        """The prompt through the end of the last message. It starts with `opening` if it can."""
        system, rest = self.split_system(self._escape(messages))
        splitter, first = self._setup.splitter, [system] if system else []
        render, encode = self._renderer(template_kwargs), self._setup.encoder.encode
        if rest and splitter.has_head:
            text = splitter.through_last(render, splitter.in_place([*first, *rest]))
            # Where the opening ends inside a user's message, no token may reach across that place.
            start = "" if splitter.first_user_header else splitter.opening(render, first)
            start = start if text.startswith(start) else ""
            return encode(start, at_start=True) + encode(text[len(start) :], at_start=not start)
        opening = encode(splitter.opening(render, first), at_start=True)
        variables = self._variables(template_kwargs)
        text = splitter.continuation(rest, "opening", variables, ()) if rest else ""
        return opening + encode(text, at_start=False)

    def opening(self, system: Message | str | None, template_kwargs: Variables = None) -> list[int]:
        """The system prompt and the tools: what every conversation with them starts with."""
        system = says("system", system) if isinstance(system, str) else system
        first = self._escape([system]) if system else []
        text = self._setup.splitter.opening(self._renderer(template_kwargs), first)
        return self._setup.encoder.encode(text, at_start=True)

    def around_tools(
        self, messages: Sequence[Any], template_kwargs: Variables = None
    ) -> tuple[list[int], list[int]]:
        """The first and the last ids of these messages' opening, whatever tools it lists.

        Each is empty unless a long system text stands there.
        """
        system = messages and self.split_system(normalise(messages))[0]
        if not system or len(system["content"]) < _LONG_TEXT:
            return [], []
        setup, escaped, name = self._setup, self._escape([system]), TOOL["function"]["name"]
        variables = self._variables(template_kwargs)
        render = partial(setup.analysis.template.render_any, tools=[TOOL], **variables)
        text = setup.splitter.opening(render, escaped)
        start = text.find(escaped[0]["content"].strip())
        if start > text.rfind(name) >= 0:
            return [], setup.encoder.encode(text[start:], at_start=False)[_SEAM:]
        return setup.encoder.encode(text.partition(name)[0], at_start=True), []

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
        text = self._setup.splitter.continuation(self._escape(messages), after, variables, calls)
        return self._setup.encoder.encode(text, at_start=False)

    def header(self, after: str) -> list[int]:
        """The ids to append to open an assistant turn."""
        return self._setup.encoder.encode(self._setup.splitter.header(after), at_start=False)

    def end_turn(self, ids: Sequence[int], calls: bool, ends: Collection[int]) -> list[int]:
        """A sampled turn, closed with the token that the template gives it in a history."""
        format, past_end = self.format, self._setup.analysis.past_end
        ended = bool(ids) and ids[-1] in ends
        if ended and format.end == format.end_of_calls == past_end:
            return list(ids)
        end = format.end_of_calls if calls else ("" if ended else format.after_answer) + past_end
        return [*ids[: len(ids) - ended], *self._setup.encoder.encode(end, at_start=False)]

    def written_ids(self, turn: Sequence[int]) -> list[str]:
        """The ids that a sampled turn gave its calls, in a format whose models make them up."""
        format = self.format
        for literal in format.before_name, format.after_name, format.after_arguments:
            before, found, after = map(re.escape, literal.partition(ID))
            if found:
                text = self._setup.vocabulary.decode(turn).decode(errors="replace")
                return re.findall(f"{before}([A-Za-z0-9]{{{ID_LENGTH}}}){after}", text)
        return []

    def needs_ours(self, opening: Sequence[int]) -> bool:
        """Whether a saved `opening` came from our template, though this chat uses the model's."""
        if _OUR_WORDS in self._setup.analysis.template.source:
            return False
        return _OUR_WORDS.encode() in self._setup.vocabulary.decode(opening)

    def _make_subset(self, names: frozenset[str]) -> Chat:
        tools = [tool for tool in self._tools if tool.name in names]
        return Chat(self._tokenizer, tools, self.given, self._setup)

    def _renderer(self, template_kwargs: Variables, think: bool = False) -> Render:
        variables = {**(self.think_variables if think else {}), **self._variables(template_kwargs)}
        return partial(self._listing.render, extra=variables)

    def _escape(self, messages: Sequence[Any]) -> list[Message]:
        try:
            return [*map(self._escaped, normalise(messages))]
        except RecursionError:
            raise MaskingError(
                "A message is nested too deeply, or holds itself. Pass that part as text."
            ) from None

    def _escaped(self, message: Message) -> Message:
        setup = self._setup
        escaped = setup.past_calls.quoted(setup.escaper.message(setup.past_calls.writable(message)))
        if isinstance(message["content"], JsonText):
            escaped["content"] = JsonText(escaped["content"])
        return setup.analysis.template.workarounds.with_speaker(escaped)

    def _calls_only(self, message: Message) -> Message:
        """A past message's role, and the names and ids of its calls, escaped."""
        calls = [
            {**call, "function": {"name": call["function"]["name"], "arguments": {}}}
            for call in message.get("tool_calls", ())
        ]
        brief = self._setup.past_calls.writable({"role": message["role"], "tool_calls": calls})
        escaped: Message = self._setup.escaper.data(brief)
        return escaped

    def _variables(self, template_kwargs: Variables) -> dict[str, Any]:
        """`template_kwargs`, escaped: they can hold untrusted text, such as documents."""
        given = {} if template_kwargs is None else template_kwargs
        if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
            raise MaskingError(
                f"template_kwargs must be a dict of variables by their names, not {given!r:.60}."
            )
        for name, remedy in _NOT_VARIABLES.items():
            if name in given and (given[name] or remedy.startswith("the mask")):
                raise MaskingError(f"template_kwargs can't set {name!r}: {remedy}.")
        try:
            escaped: dict[str, Any] = self._setup.escaper.data(given)
        except RecursionError:
            raise MaskingError("template_kwargs is nested too deeply, or holds itself.") from None
        return escaped


def _setup_for(tokenizer: PreTrainedTokenizerBase, given: str | None) -> _TemplateSetup:
    tokens, impose = markup_tokens(tokenizer), given == HERMES
    source = own_source(tokenizer, may_be_empty=impose) if given is None or impose else given
    whose = "the model's own" if given is None or impose else "the one given"
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    special = tokenizer.special_tokens_map
    start = tokenizer.init_kwargs.get(PROMPT_START, "")
    key = (source, start, impose, whose, str(special), tuple(added), tokens)
    known = _SETUPS.setdefault(tokenizer, {})
    if key not in known:
        analysis = read(Template(source, special), tokens, whose=whose, impose=impose)
        analysis = analysis._replace(template=replace(analysis.template, start=start))
        known[key] = _TemplateSetup(tokenizer, analysis, tokens)
    return known[key]
