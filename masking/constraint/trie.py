"""The token trie over tool names."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import TypeVar

import numpy as np

from masking.constraint.tokens import Flags, TokenSet
from masking.tokenizer.vocabulary import Vocabulary

_Path = TypeVar("_Path", list[int], tuple[int, ...], bytes, str)


class NameTrie:
    """Every name as the tokenizer spells it in a call, between the texts `lead` and `after`.

    Tools are ranked by their token paths, so the tools below a node are one range of ranks, and
    a choice is one flag per rank. A token is allowed when its range holds a flag. So a new
    choice compiles nothing, and the trie grows no faster than the catalog.

    Args:
        sequel: what follows `after`. If that is empty, a name's last token may run on into this,
            as `_` does into `_(`. Such a tool has that path too, numbered after all the others.

    Attributes:
        tools: the tool of each path.
        spills: for a path that runs on, the bytes past the name.
    """

    def __init__(
        self, names: Sequence[str], vocabulary: Vocabulary, lead: str, after: str, sequel: str
    ) -> None:
        self.vocabulary = vocabulary
        # No token straddles a space, so from there on all paths are the same.
        cut = after.find(" ", 1) % (len(after) + 1)
        self._close, self._middle = after[:cut], vocabulary.encode(after[cut:].encode())
        self._paths = vocabulary.encode_all([lead + name + self._close for name in names])
        self.tools = list(range(len(names)))
        self.spills: dict[int, bytes] = {}
        if sequel and not after:
            for tool, path in enumerate(vocabulary.encode_all([lead + n + sequel for n in names])):
                if spare := self._trim(path, len(sequel.encode())):
                    self.spills[len(self._paths)] = vocabulary.pieces[path[-1]][-spare:]
                    self._paths.append(path)
                    self.tools.append(tool)
        self.ranked = sorted(range(len(self._paths)), key=self._paths.__getitem__)
        self._order = np.array(self.tools)[self.ranked]
        self.root = NameNode(self, 0, len(self._paths), 0)

    def by_rank(self, selected: Flags) -> bytes:
        """Flags in catalog order, put in the order that nodes look them up in."""
        return selected.take(self._order).tobytes()

    def path(self, number: int) -> list[int]:
        return self._paths[number] + self._middle

    def name_path(self, number: int) -> list[int]:
        """The start of a path, through the token that shows where its name ends, if one does."""
        path = self._paths[number][:]
        self._trim(path, len(self._close.encode()) - 1)
        return path

    def is_open_ended(self, number: int) -> bool:
        """Whether a path stops with its name, which could thus go on."""
        return not self._close and number not in self.spills

    def leads_on(self, number: int) -> bool:
        """Whether a path is the start of another."""
        node, everything = self.root, b"\1" * len(self.ranked)
        for token in self.path(number):
            node = node.step(token, everything) or node
        return len(node.allowed(everything)) > 0

    def shared_path(self, flags: bytes) -> list[int]:
        """The longest path that all flagged tools share, which the outer two decide."""
        first, last = self.ranked[flags.find(1)], self.ranked[flags.rfind(1)]
        return common_start(self.path(first), self.path(last))

    def _trim(self, path: list[int], spare: int) -> int:
        """Drop the tokens that lie within the last `spare` bytes. Returns how many are left."""
        while (length := len(self.vocabulary.pieces[path[-1]])) <= spare:
            path.pop()
            spare -= length
        return spare


def common_start(one: _Path, other: _Path) -> _Path:
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differences, len(other))]


class NameNode:
    """The paths of ranks `low` up to `high`, which share their first `depth` tokens."""

    def __init__(self, trie: NameTrie, low: int, high: int, depth: int) -> None:
        self.trie, self.low = trie, low
        self._high, self._depth = high, depth
        self.number = trie.ranked[low]

    @cached_property
    def complete(self) -> bool:
        """Whether the first of the paths, `number`, ends here, so that arguments can follow."""
        return self._depth == len(self.trie.path(self.number))

    @cached_property
    def in_name(self) -> bool:
        trie = self.trie
        return trie.is_open_ended(self.number) or self._depth < len(trie.name_path(self.number))

    def step(self, token: int, flags: bytes) -> NameNode | None:
        child = self._children.get(token)
        return child if child and flags.find(1, child.low, child._high) >= 0 else None

    def towards(self, tool: int) -> int | None:
        """The next token of a tool's path, if that goes on from here."""
        path, own = self.trie.path(tool), self.trie.path(self.number)
        on_the_way = len(path) > self._depth and path[: self._depth] == own[: self._depth]
        return path[self._depth] if on_the_way else None

    def allowed(self, flags: bytes) -> TokenSet:
        if len(self._children) + self.complete == 1:
            return self._tokens
        below = np.frombuffer(flags, np.bool_)[: self._high]
        alive = np.logical_or.reduceat(below, self._starts)
        return TokenSet(self._tokens.ids[alive], self._tokens.size)

    @cached_property
    def _children(self) -> dict[int, NameNode]:
        trie, children, low = self.trie, {}, self.low + self.complete
        tokens = (trie.path(each)[self._depth] for each in trie.ranked[low : self._high])
        for token, group in groupby(tokens):
            high = low + len(list(group))
            children[token], low = NameNode(trie, low, high, self._depth + 1), high
        return children

    @cached_property
    def _tokens(self) -> TokenSet:
        return TokenSet.of(self._children, self.trie.vocabulary.size)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.array([child.low for child in self._children.values()])
