"""The token trie over tool names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np

from masking.constraint.tokens import Flags, TokenSet
from masking.formats.call_format import CallFormat
from masking.tokenizer.vocabulary import Vocabulary

_Path = TypeVar("_Path", list[int], tuple[int, ...], bytes)


class Segments(NamedTuple):
    """The fixed text up to a call's arguments, cut at spaces, which no token straddles.

    <tool_call>\\n{"name":|   "NAME",                    | "arguments":| ARGUMENTS
    opening              | before_name NAME after_name | middle      | before_arguments
    """

    opening: str
    before_name: str
    after_name: str
    middle: str
    before_arguments: str
    again: str
    """What leads from the end of one call through the `opening` of the next."""

    @classmethod
    def of(cls, form: CallFormat, vocabulary: Vocabulary) -> Segments:
        opening, before_name = _cut_last(form.before_name)
        between, lead = _cut_last(form.after_name)
        first = re.search(" ", between) or re.search(r"\w|$", between)
        assert first
        again = vocabulary.as_tokenized(f"{form.closer}{form.between_calls}{opening}")
        after_name, middle = between[: first.start()], between[first.start() :]
        opening, again = vocabulary.as_tokenized(opening), again.removeprefix(form.closer)
        return cls(opening, before_name, after_name, middle, lead, again)


def _cut_last(text: str) -> tuple[str, str]:
    """Cut before the last space or, in a format without spaces, after the last word."""
    last = re.search(r" [^ \w]*$", text) or re.search(r"\W*$", text)
    assert last
    return text[: last.start()], text[last.start() :]


class NameTrie:
    """Every name as the tokenizer spells it in a call, from its quote up to its arguments.

    Tools are ranked by their token paths, so the tools below a node are one range of ranks, and
    a choice is one flag per rank. A token is allowed when its range holds a flag. So a new
    choice compiles nothing, and the trie grows no faster than the catalog.
    """

    def __init__(self, names: Sequence[str], vocabulary: Vocabulary, segments: Segments) -> None:
        self.vocabulary = vocabulary
        self._segments = segments
        self._middle = vocabulary.encode(segments.middle.encode())
        self._paths = vocabulary.encode_all(
            [segments.before_name + n + segments.after_name for n in names]
        )
        self.ranked = sorted(range(len(names)), key=self._paths.__getitem__)
        self._order = np.array(self.ranked)
        self.root = NameNode(self, 0, len(names), 0)

    def by_rank(self, selected: Flags) -> bytes:
        """Flags in catalog order, put in the order that nodes look them up in."""
        return selected.take(self._order).tobytes()

    def path(self, tool: int) -> list[int]:
        return self._paths[tool] + self._middle

    def name_path(self, tool: int) -> list[int]:
        """The start of a tool's path, through the token that closes its quote."""
        path, spare = self._paths[tool][:], len(self._segments.after_name) - 1
        while (spare := spare - len(self.vocabulary.pieces[path[-1]])) >= 0:
            path.pop()
        return path

    def shared_path(self, flags: bytes) -> list[int]:
        """The longest path that all flagged tools share, which the outer two decide."""
        first, last = self.ranked[flags.find(1)], self.ranked[flags.rfind(1)]
        return common_start(self.path(first), self.path(last))


def common_start(one: _Path, other: _Path) -> _Path:
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differences, len(other))]


class NameNode:
    """The tools of ranks `low` up to `high`, which share their first `depth` tokens."""

    def __init__(self, trie: NameTrie, low: int, high: int, depth: int) -> None:
        self._trie = trie
        self._low, self._high, self._depth = low, high, depth
        self.tool = trie.ranked[low]

    @cached_property
    def complete(self) -> bool:
        """Whether `tool` is settled and its arguments come next."""
        return self._depth == len(self._trie.path(self.tool))

    @cached_property
    def in_name(self) -> bool:
        return self._depth < len(self._trie.name_path(self.tool))

    def step(self, token: int, flags: bytes) -> NameNode | None:
        child = self._children.get(token)
        return child if child and flags.find(1, child._low, child._high) >= 0 else None

    def allowed(self, flags: bytes) -> TokenSet:
        if len(self._children) == 1:
            return self._tokens
        below = np.frombuffer(flags, np.bool_)[: self._high]
        alive = np.logical_or.reduceat(below, self._starts)
        return TokenSet(self._tokens.ids[alive], self._tokens.size)

    @cached_property
    def _children(self) -> dict[int, NameNode]:
        trie, children, low = self._trie, {}, self._low
        tokens = (trie.path(tool)[self._depth] for tool in trie.ranked[self._low : self._high])
        for token, group in groupby(tokens):
            high = low + len(list(group))
            children[token], low = NameNode(trie, low, high, self._depth + 1), high
        return children

    @cached_property
    def _tokens(self) -> TokenSet:
        return TokenSet.of(self._children, self._trie.vocabulary.size)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.array([child._low for child in self._children.values()])
