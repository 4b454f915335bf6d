"""The fixed text of a call, cut where tokenizers cut it."""

import re
from typing import NamedTuple

from masking.constraint.engine import Surround
from masking.formats.layout import CALL_CLOSE, CALL_OPEN, Layout
from masking.tokenizer.vocabulary import Vocabulary


class Glue(NamedTuple):
    """A call is `stem before_name NAME after_name middle frame.before ARGUMENTS frame.after`.

    Each part of the automaton spells its own stretch, so no token may straddle two of them.
    Tokenizers start a new word at a space, and that is where the cuts go:

        <tool_call>\\n{"name":| "NAME",| "arguments":| ARGUMENTS}\\n</tool_call>
    """

    stem: str
    before_name: str
    after_name: str
    middle: str
    frame: Surround
    again: str
    """What leads from the end of one call through the `stem` of the next."""

    @classmethod
    def of(cls, layout: Layout, vocabulary: Vocabulary) -> "Glue":
        opening, before_name = _cut_last(layout.before_name)
        between, lead = _cut_last(layout.after_name)
        first = re.search(" ", between) or re.search(r"\w|$", between)
        assert first
        stem = vocabulary.as_tokenized(CALL_OPEN + opening)
        again = vocabulary.as_tokenized(CALL_CLOSE + layout.separator + CALL_OPEN + opening)
        again = again.removeprefix(CALL_CLOSE)
        # No token runs on past a closer that is a token itself, so then that one is forced.
        beyond = "" if CALL_CLOSE in vocabulary.tags else again
        frame = Surround(lead, layout.after_arguments + CALL_CLOSE, beyond)
        after_name, middle = between[: first.start()], between[first.start() :]
        return cls(stem, before_name, after_name, middle, frame, again)


def _cut_last(text: str) -> tuple[str, str]:
    """Cut before the last space or, in a layout without spaces, after the last word."""
    last = re.search(r" [^ \w]*$", text) or re.search(r"\W*$", text)
    assert last
    return text[: last.start()], text[last.start() :]
