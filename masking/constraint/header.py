"""Finding the last assistant turn in a sequence of ids."""

import re
from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from masking.constraint.tokens import Ids
from masking.errors import MaskingError
from masking.formats.call_format import CallFormat
from masking.tokenizer.vocabulary import Vocabulary


class Span(NamedTuple):
    """Where a header begins, and where the turn after it does."""

    header: int
    turn: int
    spill: bytes
    """The turn's first bytes, if the tokenizer merged them into the header's last token."""


class Header:
    """Finds the assistant header. It starts with a markup token, so text can't forge it.

    Attributes:
        anchors: the tokens that a header starts with.
    """

    def __init__(self, form: CallFormat, vocabulary: Vocabulary, ends: frozenset[int]) -> None:
        self._form, self._vocabulary, self._ends = form, vocabulary, ends
        pieces, markup = vocabulary.pieces, vocabulary.control | set(vocabulary.tags.values())
        self._spellings: list[bytes] = []
        self._unmarked = b""  # A few templates start the turn after a result with plain text.
        anchors = set()
        for text in dict.fromkeys([form.after_user.header, form.after_results.header]):
            spelled = text.encode()
            if starts := [i for i in markup if pieces[i] and spelled.startswith(pieces[i])]:
                anchors.add(max(starts, key=lambda i: len(pieces[i])))
                self._spellings += [spelled, vocabulary.as_tokenized(text).encode()]
            else:
                self._unmarked = spelled
        self.anchors = frozenset(anchors)
        self._longest = max(map(len, self._spellings))
        inside = (form.think_close, form.between_calls or "", form.after_text or "")
        self._repeats = any(form.after_user.header in text for text in inside)

    def locate(self, ids: Ids) -> Span:
        marks = np.logical_or.reduce([ids == anchor for anchor in self.anchors])
        found = None
        for at in reversed(marks.nonzero()[0].tolist()):
            span = self._span_at(ids, at)
            if found and not (span and self._goes_on(ids[span.turn : found.header])):
                break
            found = span
            if found and not self._repeats:
                break
        if found is None:
            raise self.missing()
        return (self._unmarked and self._after_results(ids, found.turn)) or found

    def is_in_prompt(self, ids: Ids) -> bool:
        """Whether `ids` hold a prompt with its header, and aren't just the turn after one."""
        marks = np.isin(ids, list(self.anchors)).nonzero()[0].tolist()
        if not any(self._span_at(ids, at) for at in marks):
            return False
        return not self._repeats or marks[0] == 0 or ids[0] in self._vocabulary.control

    def missing(self) -> MaskingError:
        return MaskingError(
            f"These ids have no assistant header ({self._form.after_user.header!r}) to start the "
            "turn from. Pass the whole sequence, built by mask.prompt(...) or with "
            "add_generation_prompt=True. An assistant model needs the same tokenizer as the main "
            "one, and inputs_embeds needs input_ids beside it."
        )

    def _span_at(self, ids: Ids, at: int) -> Span | None:
        text = b""
        for turn, token in enumerate(ids[at : at + self._longest].tolist(), at + 1):
            text += self._vocabulary.decode([token])
            for spelling in self._spellings:
                if text.startswith(spelling):
                    return Span(at, turn, text[len(spelling) :])
        return None

    def _goes_on(self, message: Ids) -> bool:
        """Whether the header after this message only starts another message of the same turn."""
        return self._vocabulary.control.isdisjoint(message.tolist())

    def _after_results(self, ids: Ids, turn: int) -> Span | None:
        """Find a later header that is plain text, as a few templates have after a result.

        A result or the turn itself may hold the same text, but only the header stands before a tag.
        """
        tokens, tags = ids[turn:].tolist(), self._vocabulary.tags.values()
        pieces = [self._vocabulary.decode([token]) for token in tokens]
        edges, text = [0, *accumulate(map(len, pieces))], b"".join(pieces)
        ended = [edges[n] for n, token in enumerate(tokens) if token in self._ends]
        best, rank = None, (0, False)
        for found in re.finditer(re.escape(self._unmarked), text):
            start, stop = bisect_left(edges, found.start() + 1) - 1, bisect_left(edges, found.end())
            sure = stop == len(tokens) or tokens[stop] in tags
            turns = bisect_left(ended, found.start())
            if turns and (turns > rank[0] or not rank[1]):
                best = Span(turn + start, turn + stop, text[found.end() : edges[stop]])
                rank = turns, sure
        return best
