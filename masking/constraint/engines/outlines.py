"""Arguments matched by outlines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import outlines_core

from masking.constraint.engine import Grammar, GrammarEngine
from masking.constraint.engines.regexes import expression
from masking.constraint.engines.spelling import literal
from masking.schema.regular import either, optional, seq, source, word
from masking.schema.shapes import Node, Relaxed
from masking.tokenizer.vocabulary import Vocabulary, once_per_vocabulary


class OutlinesEngine(GrammarEngine):
    name = "outlines"

    def grammar(self, root: Node) -> Grammar | None:
        if (found := expression(root, self.key_order)) is None:
            return None
        before, after = map(literal, self.delimiters[:2])
        beyond = either(*map(word, self.delimiters.beyond))
        text = source(seq(before, found.language, after, optional(beyond)))
        index, size = outlines_core.Index(text, _vocabulary(self.vocabulary)), self.vocabulary.size
        return Grammar(root, lambda: _OutlinesMatcher(index, size))

    def relaxed(self, root: Node) -> list[Relaxed] | None:
        found = expression(root, self.key_order)
        return found.relaxed if found else None


class _OutlinesMatcher:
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


@once_per_vocabulary
def _vocabulary(vocabulary: Vocabulary) -> Any:
    """The vocabulary for outlines: no control tokens, and an unused id as its end token."""
    ids: dict[bytes, list[int]] = {}
    for token, piece in enumerate(vocabulary.pieces):
        if token not in vocabulary.control:
            ids.setdefault(piece, []).append(token)
    return outlines_core.Vocabulary(vocabulary.size, ids)
