"""The fixed text of a call, cut where no token straddles it.

    <tool_call>\\n{"name":|  "NAME", "arguments":| ARGUMENTS}\\n</tool_call>
    fixed                | lead NAME after      | the `Delimiters` of the arguments
    the envelope         | the name trie        | an engine

A tokenizer merges a name with the punctuation beside it, so the trie takes that in too.
"""

import re
from typing import NamedTuple

from masking.errors import MaskingError
from masking.formats.call_format import NAME, SLOT, CallFormat
from masking.formats.writer import before_slot
from masking.tokenizer.vocabulary import Vocabulary, common_start


class Delimiters(NamedTuple):
    """The fixed text around the arguments, which an engine matches too, as tokens straddle it.

    A grammar's language is `before ARGUMENTS after`, and then one of `beyond` or nothing. Where
    arguments are written one by one, `empty` stands for all three if there are none.
    """

    before: str
    after: str
    beyond: tuple[str, ...] = ()
    empty: str = ""

    def named(self, name: str) -> "Delimiters":
        """With a tool's name filled into the `NAME` slots."""
        before, after, empty = (
            t.replace(NAME, name) for t in (self.before, self.after, self.empty)
        )
        return Delimiters(before, after, self.beyond, empty)


class Route(NamedTuple):
    """One way to start a call: the text `fixed`, then `lead`, the name and `after`."""

    fixed: str
    lead: str
    after: str
    opener: str = ""
    """The marker that `fixed + lead` starts with, less whitespace, if it has one."""


class Segments:
    """The fixed texts of one format's calls, as one tokenizer spells them.

    Attributes:
        first: the routes into a turn's first call, the template's own before any other.
        again: the route from one call into the next, if there may be one.
        sequel: the text after `Route.after` that every call has.
        after_calls: what follows the last call.
    """

    def __init__(self, form: CallFormat, vocabulary: Vocabulary) -> None:
        if form.parameters and not form.after_arguments.strip():
            raise MaskingError(
                f"Nothing marks the end of a call in this template, as in {form.sample!r:.80}, so "
                "it can't be masked. Pass another as template=."
            )
        self.format, self.vocabulary, self._spell = form, vocabulary, vocabulary.as_tokenized
        tags = "".join(f"{re.escape(tag)}|" for tag in sorted(vocabulary.tags, key=len)[::-1])
        self._whole = re.compile(tags + SLOT.pattern)
        self._unit = re.compile(rf"{self._whole.pattern}|[^\W_]+|.", re.DOTALL)

        filled, empty = self._after_name(form, form.after_name), form.no_arguments
        shared = before_slot(filled if empty is None else self._common_start(filled, empty))
        after, self.sequel = self._cut(shared)
        rest = filled.removeprefix(after)
        self.first = [self._route(form.before_calls + form.before_name, after, form.opener)]
        for other in form.other_openings:
            if (text := self._after_name(form, other.after_name)).endswith(rest):
                self.first.append(self._route(other.before, text.removesuffix(rest), other.opener))

        closing = form.after_arguments
        self.again, self.after_calls = None, self.spelled_after(closing, form.after_calls)
        beyond = [self.after_calls]
        if form.between_calls is not None:
            beyond.append(self.spelled_after(closing, form.between_calls + form.before_name, "f"))
            self.again = Route(*self._cut(beyond[-1]), after)
        if closing.endswith(tuple(vocabulary.tags)):  # No token runs on past a tag.
            beyond = []
        self.delimiters = Delimiters(
            rest,
            closing,
            tuple(filter(None, map(before_slot, beyond))),
            (empty or "").removeprefix(after),
        )

    def spelled_after(self, before: str, text: str, sequel: str = "") -> str:
        """`text` as the tokenizer spells it between `before` and `sequel`."""
        whole = self._spell(before + text + sequel)
        return whole.removeprefix(self._spell(before)).removesuffix(sequel)

    def _after_name(self, form: CallFormat, text: str) -> str:
        """All that leads from a name to the first key, or to a JSON object."""
        if form.parameters:
            return text + form.parameters.before_key
        return self.spelled_after("", text, "{")

    def _route(self, before: str, after: str, opener: str) -> Route:
        text = self.spelled_after("", before, "f")
        opener = before_slot(self._spell(opener.lstrip()))
        if opener[-1:].isalnum():  # `<function` opens no call in `<functional>`.
            opener = text.lstrip()[: len(opener) + 1]
        return Route(*self._cut(text), after, opener)

    def _common_start(self, one: str, other: str) -> str:
        a, b = ([found[0] for found in self._unit.finditer(text)] for text in (one, other))
        return "".join(common_start(a, b))

    def _cut(self, text: str) -> tuple[str, str]:
        """Cut off the punctuation after the last word, tag or slot, from its last space on."""
        start = max((found.end() for found in self._whole.finditer(text)), default=0)
        last = re.search(r" [^ \w]*\Z", text[start:]) or re.search(r"[\W_]*\Z", text[start:])
        assert last
        return text[: start + last.start()], last[0]
