"""Ranking a catalog's tools for a text, by BM25."""

import re
from collections.abc import Iterator, Sequence

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN
from Stemmer import Stemmer

from masking.errors import MaskingError, check_count
from masking.schema.keywords import subschemas
from masking.tools.catalog import Tool

# Between the words of `getUser` and of `HTTPServer`.
_CAMEL_CASE = re.compile("(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
# Chinese and Japanese are written without spaces, so each character counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_STOPWORDS = frozenset(STOPWORDS_EN)


class Index:
    """A BM25 index of each tool's name, description and arguments."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._names = [tool.name for tool in tools]
        self._bm25 = bm25s.BM25()
        # bm25s fails on an empty document, so it gets a word that no query can contain.
        documents = [_words(" ".join(_texts(tool))) or [" "] for tool in tools]
        self._bm25.index(documents, show_progress=False)

    def search(self, text: str, k: int) -> list[str]:
        """Up to `k` names that match, best first. Equal scores keep the catalog's order."""
        if not isinstance(text, str):
            raise MaskingError(f"search takes a text, such as a user's request, not {text!r:.60}.")
        check_count("k", k, 1)
        scores = self._bm25.get_scores_from_ids(self._bm25.get_tokens_ids(_words(text)))
        return [self._names[i] for i in np.argsort(-scores, kind="stable")[:k] if scores[i]]


def _texts(tool: Tool) -> Iterator[str]:
    yield from (tool.name, tool.name, tool.description)  # A name says most, so it counts twice.
    pending = [tool.parameters]
    while pending:
        schema = pending.pop()
        pending += (inner for _, inner in subschemas(schema))
        for value in map(schema.get, ("description", "properties", "enum")):
            values = value if isinstance(value, dict | list) else [value]
            yield from (each for each in values if isinstance(each, str))


def _words(text: str) -> list[str]:
    # "GitHub" is matched both whole and as two words, since people write it either way.
    words = _WORD.findall(text)
    parts = [part for word in words if _CAMEL_CASE.search(word) for part in _CAMEL_CASE.split(word)]
    folded = [word for word in map(str.casefold, words + parts) if word not in _STOPWORDS]
    stems: list[str] = Stemmer("english").stemWords(folded)  # A stemmer isn't thread-safe.
    return stems
