"""The token trie over tool names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from masking.constraint.tokens import Flags, Ids, TokenSet, TokenTables
from masking.tokenizer.vocabulary import Vocabulary

_Path = TypeVar("_Path", list[int], tuple[int, ...], bytes, str)
_END = -1  # In place of the token after a path's last.


class NameTrie:
    """Every name as the tokenizer spells it in a call, between the texts `lead` and `after`.

    A choice is one flag per tool, and a token is allowed when a tool below it is flagged. So a new
    choice compiles nothing. At first only the names' first words are tokenised, which many share.
    The rest of a name is, once a call gets past its first word.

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
        self.vocabulary, self._names, self._lead = vocabulary, names, lead
        # No token straddles a space, so from there on all paths are the same.
        cut = after.find(" ", 1) % (len(after) + 1)
        self._close, self._middle = after[:cut], vocabulary.encode(after[cut:].encode())
        self._paths = TokenTables.of(vocabulary).first_words(lead, names)
        self._unfinished = set(range(len(names)))
        self.tools = list(range(len(names)))
        self.spills: dict[int, bytes] = {}
        if not vocabulary.byte_tokens.keys() >= set("".join(names).encode()):
            self._finish(self.tools)  # A name that has no tokens is an error now, not in a turn.
        if sequel and not after:
            for tool, path in enumerate(vocabulary.encode_all([lead + n + sequel for n in names])):
                if spare := self._trim(path, len(sequel.encode())):
                    self.spills[len(self._paths)] = vocabulary.pieces[path[-1]][-spare:]
                    self._paths.append(path)
                    self.tools.append(tool)
        self.root = NameNode(self, range(len(self._paths)), 0)

    def path(self, number: int) -> list[int]:
        self._finish([number])
        return self._paths[number]

    def name_path(self, number: int) -> list[int]:
        """The start of a path, through the token that shows where its name ends, if one does."""
        path = self.path(number)[: -len(self._middle) or None]
        self._trim(path, len(self._close.encode()) - 1)
        return path

    def is_open_ended(self, number: int) -> bool:
        """Whether a path stops with its name, which could thus go on."""
        return not self._close and number not in self.spills

    def leads_on(self, number: int) -> bool:
        """Whether a path is the start of another."""
        node = self.root
        for token in self.path(number):
            node = node.children[token]
        return bool(node.children)

    def shared_path(self, flags: Flags) -> list[int]:
        """The longest path that all flagged tools share."""
        node, path = self.root, list[int]()
        while (token := node.allowed(flags).only) is not None and not node.ends_one_of(flags):
            node = node.children[token]
            path.append(token)
        return path

    def grouped(self, numbers: Sequence[int], depth: int) -> dict[int, list[int]]:
        """These paths by the token that follows their first `depth`."""
        paths, groups = self._paths, defaultdict(list)
        self._finish([number for number in numbers if len(paths[number]) <= depth])
        for number in numbers:
            groups[paths[number][depth] if depth < len(paths[number]) else _END].append(number)
        return dict(groups)

    def _finish(self, numbers: Iterable[int]) -> None:
        """Tokenise these names whole."""
        if todo := [number for number in numbers if number in self._unfinished]:
            texts = [self._lead + self._names[number] + self._close for number in todo]
            for number, path in zip(todo, self.vocabulary.encode_all(texts), strict=True):
                self._paths[number] = path + self._middle
            self._unfinished.difference_update(todo)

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
    """Some paths, which share their first `depth` tokens."""

    def __init__(self, trie: NameTrie, numbers: Sequence[int], depth: int) -> None:
        self.trie, self._numbers, self._depth = trie, numbers, depth

    @cached_property
    def children(self) -> dict[int, NameNode]:
        """In the order of their tokens."""
        below = sorted(self._groups.items())
        return {t: NameNode(self.trie, group, self._depth + 1) for t, group in below if t != _END}

    @cached_property
    def number(self) -> int:
        """One of its paths: that which ends here, if any does."""
        return self._groups.get(_END, self._numbers)[0]

    @cached_property
    def in_name(self) -> bool:
        trie = self.trie
        return trie.is_open_ended(self.number) or self._depth < len(trie.name_path(self.number))

    def ends_one_of(self, flags: Flags) -> bool:
        """Whether a flagged tool's path ends here, so that arguments can follow."""
        return _END in self._groups and bool(flags[self.trie.tools[self.number]])

    def towards(self, tool: int) -> int | None:
        """The next token of a tool's path, if that goes on from here."""
        path, own = self.trie.path(tool), self.trie.path(self.number)
        on_the_way = len(path) > self._depth and path[: self._depth] == own[: self._depth]
        return path[self._depth] if on_the_way else None

    def allowed(self, flags: Flags) -> TokenSet:
        """The tokens that lead to a flagged tool, given that this node does."""
        if len(self._groups) == 1:
            return self._tokens
        tools, starts = self._tools_below
        alive = np.logical_or.reduceat(flags.take(tools), starts)
        return TokenSet(self._tokens.ids[alive], self._tokens.size)

    @cached_property
    def _groups(self) -> dict[int, list[int]]:
        return self.trie.grouped(self._numbers, self._depth)

    @cached_property
    def _tokens(self) -> TokenSet:
        return TokenSet.of(self.children, self.trie.vocabulary.size)

    @cached_property
    def _tools_below(self) -> tuple[Ids, Ids]:
        """Those of one child after the other, and where each child's start."""
        groups = [child._numbers for child in self.children.values()]
        tools = [self.trie.tools[number] for group in groups for number in group]
        return np.array(tools), np.cumsum([0, *map(len, groups[:-1])])
