"""Arguments matched by outlines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import outlines_core

from masking.constraint.engine import Grammar, Matcher, Surround
from masking.constraint.engines.paths import Paths
from masking.constraint.engines.regexes import Effort, Expression, TooLarge
from masking.constraint.engines.spelling import regex
from masking.schema.normal import any_object
from masking.schema.regular import repeat, seq, word
from masking.schema.shapes import Node
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Gap, Tool, gaps_of, prepare, unenforced

_EFFORTS = (
    Effort(3, 3, 700),
    Effort(3, 2, 1200),
    Effort(2, 2, 1200),
    Effort(1, 2, 2500),
    Effort(1, 1, 8000),
)
_VOCABULARIES: WeakKeyDictionary[Vocabulary, Any] = WeakKeyDictionary()
_BUILDING = Lock()


@dataclass(frozen=True)
class OutlinesEngine:
    vocabulary: Vocabulary
    surround: Surround
    key_order: str
    extra_keys: bool

    def compile(self, tool: Tool, narrow: Mapping[str, Any]) -> Grammar:
        root = prepare(tool, narrow, self.extra_keys).normal.root
        expression = self._expression(root)
        if expression is None:
            root = any_object()
            expression = Expression(root, self.key_order, Effort(1, 2, 8000))
        before, after, beyond = map(word, self.surround)
        text = regex(seq(before, expression.language, after, repeat(beyond, 0, 1)))
        index = outlines_core.Index(text, _vocabulary(self.vocabulary))
        return _Grammar(root, index, self.vocabulary.size)

    def gaps(self, tool: Tool) -> list[Gap]:
        normal = prepare(tool, {}, self.extra_keys).normal
        expression = self._expression(normal.root)
        if expression is None:
            return [unenforced(tool, "the schema is too large for outlines")]
        return gaps_of(tool, normal.relaxed + expression.relaxed)

    def _expression(self, root: Node) -> Expression | None:
        for effort in _EFFORTS:
            try:
                return Expression(root, self.key_order, effort)
            except (TooLarge, RecursionError):
                continue
        return None


class _Grammar(Paths):
    def __init__(self, root: Node, index: Any, size: int) -> None:
        super().__init__(root)
        self._index, self._size = index, size

    def matcher(self) -> Matcher:
        return _Matcher(self._index, self._size)


class _Matcher:
    def __init__(self, index: Any, size: int) -> None:
        self._index, self._size = index, size
        self._states = [index.get_initial_state()]

    def consume(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._states.append(self._index.get_next_state(self._states[-1], token))

    def rollback(self, count: int) -> None:
        del self._states[len(self._states) - count :]

    def bitmask(self) -> bytes | None:
        allowed = np.zeros(self._size + 1, dtype=bool)
        allowed[self._index.get_allowed_tokens(self._states[-1]) or []] = True
        return np.packbits(allowed, bitorder="little").tobytes()


def _vocabulary(vocabulary: Vocabulary) -> Any:
    """Without control tokens, and with an end token of its own, past the real ones."""
    with _BUILDING:
        if vocabulary not in _VOCABULARIES:
            ids: dict[bytes, list[int]] = {}
            for token, piece in enumerate(vocabulary.pieces):
                if token not in vocabulary.control:
                    ids.setdefault(piece, []).append(token)
            _VOCABULARIES[vocabulary] = outlines_core.Vocabulary(vocabulary.size, ids)
        return _VOCABULARIES[vocabulary]
