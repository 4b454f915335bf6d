"""Tool names as tokens: the trie that masks them, and conversion between the two."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from masking.constraint.allowed import AllowedTools
from masking.constraint.segments import Segments
from masking.constraint.tokens import Flags, Ids, TokenSet, token_tables
from masking.formats.writer import before_slot, delimiter
from masking.tokenizer.vocabulary import Vocabulary, shared_length

_NOT_IN_A_NAME = rb'[\x00-\x20\x7f"\\<>]'
_END = -1  # In place of the token after a path's last.


class NameTrie:
    """Every name as the tokenizer spells it in a call, between the texts `lead` and `after`.

    A choice is one flag per tool, and a token is allowed when a tool below it is flagged. So a new
    choice compiles nothing. At first only the names' first words are tokenised, which many share.
    A whole name is tokenised when a call gets past its first word.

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
        self._paths = token_tables(vocabulary).first_words(lead, names)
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
        """A path, cut after the token that shows where its name ends."""
        path = self.path(number)[: -len(self._middle) or None]
        self._trim(path, len(self._close.encode()) - 1)
        return path

    def is_open_ended(self, number: int) -> bool:
        """Whether a path has no closing text, so that a longer name could continue it."""
        return not self._close and number not in self.spills

    def is_prefix(self, number: int) -> bool:
        """Whether a path is a prefix of another."""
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


class NameNode:
    """A node of the trie: the paths, by their numbers, that share their first `depth` tokens."""

    def __init__(self, trie: NameTrie, numbers: Sequence[int], depth: int) -> None:
        self.trie, self._numbers, self._depth = trie, numbers, depth

    @cached_property
    def children(self) -> dict[int, NameNode]:
        """In the order of their tokens."""
        below = sorted(self._groups.items())
        return {t: NameNode(self.trie, group, self._depth + 1) for t, group in below if t != _END}

    @cached_property
    def number(self) -> int:
        """The number of the path that ends here, or else of any path through this node."""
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
        """The tools below all children in one array, and the index where each child's begin."""
        groups = [self._groups[token] for token in self.children]
        tools = [self.trie.tools[number] for group in groups for number in group]
        return np.array(tools), np.cumsum([0, *map(len, groups[:-1])])


class SpelledName(NamedTuple):
    """What some tokens spell of a tool's name."""

    text: str
    begun: bool
    """Whether they go past the punctuation before the name."""
    over: bool
    """Whether they go past the name's end."""
    known: bool
    """Whether some tool's name starts like this."""


class NameTokens:
    """Converts between tool names and their tokens.

    Attributes:
        before: the ids of a turn that starts with a call, up to the `ids` of that call's name.
    """

    def __init__(
        self, trie: NameTrie, segments: Segments, tools: AllowedTools, before: tuple[int, ...]
    ) -> None:
        self._trie, self._segments, self._tools, self.before = trie, segments, tools, before

    def ids(self, name: str) -> tuple[int, ...]:
        """A name's ids in a turn's first call, with enough around it to tell it from others."""
        trie, tool = self._trie, self._tools.catalog.index[name]
        path = trie.name_path(tool)
        if trie.is_open_ended(tool) and trie.is_prefix(tool):
            before, _, _, empty = self._segments.delimiters.named(name)
            shapes = self._tools.root(name).shapes
            key = next((key for s in shapes for key in getattr(s, "writable", ())), None)
            text = empty if key is None and empty else before + (key or "")
            path.append(trie.vocabulary.encode(text.encode())[0])
        return tuple(path)

    def read(self, ids: Sequence[int]) -> SpelledName:
        """Read any tokens that stand where a name's `ids` would, valid or not."""
        segments, vocabulary = self._segments, self._trie.vocabulary
        last = ids[-1]
        stopped = last in vocabulary.control or last in vocabulary.tags.values()
        stopped |= last >= vocabulary.size
        spelled = vocabulary.decode(ids[:-1] if stopped else ids)
        leads = [route.lead.encode() for route in (*segments.first, segments.again) if route]
        if len(set(leads)) > 1:  # The token before the name may have taken in part of one.
            leads += [lead[n:] for lead in leads for n in range(1, len(lead) + 1)]
        lead = max(filter(spelled.startswith, leads), key=len, default=None)
        on_the_way = any(each.startswith(spelled) for each in leads)
        if lead is None or on_the_way:
            return SpelledName("", False, stopped or not on_the_way, known=lead is not None)
        spelled = spelled.removeprefix(lead)
        # A space usually means that the model has gone on to prose, but a tool's name may hold one.
        known = max(shared_length(spelled, name.encode()) for name in self._tools.catalog.names)
        end = self._end_of_name.search(spelled, known)
        text = spelled[: end.start() if end else None].decode(errors="ignore").rstrip()
        return SpelledName(text, True, stopped or end is not None, known == len(spelled))

    @cached_property
    def _end_of_name(self) -> re.Pattern[bytes]:
        form = self._segments.format
        end = before_slot(delimiter(form, form.after_name)) or "<"
        return re.compile(_NOT_IN_A_NAME + b"|" + re.escape(end).encode())
