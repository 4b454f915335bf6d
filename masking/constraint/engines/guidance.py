"""Arguments matched by llguidance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary, proxy

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from masking.constraint.engine import Grammar, Matcher, Surround
from masking.constraint.engines.lark import Lark
from masking.constraint.engines.paths import Paths
from masking.schema.normal import any_object
from masking.schema.shapes import Node
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Gap, Tool, gaps_of, prepare, unenforced

# The defaults suit a shared server. Here a slow step is better than a call that can't go on.
_LIMITS = LLParserLimits(
    max_items_in_row=200_000,
    step_max_items=5_000_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=20_000_000,
    max_lexer_states=1_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_BYTES = LLTokenizer("byte")  # Enough to see whether a grammar compiles.
_TOKENIZERS: WeakKeyDictionary[Vocabulary, LLTokenizer] = WeakKeyDictionary()
_BUILDING = Lock()


@dataclass(frozen=True)
class GuidanceEngine:
    vocabulary: Vocabulary
    surround: Surround
    key_order: str
    extra_keys: bool

    def compile(self, tool: Tool, narrow: Mapping[str, Any]) -> Grammar:
        root = prepare(tool, narrow, self.extra_keys).normal.root
        return self._grammar(root) or self._any_object()

    def gaps(self, tool: Tool) -> list[Gap]:
        normal = prepare(tool, {}, self.extra_keys).normal
        lark = Lark(normal.root, self.surround, self.key_order)
        if _start(lark, _BYTES) is None:
            return [unenforced(tool, "the schema is too large for llguidance")]
        return gaps_of(tool, normal.relaxed + lark.relaxed)

    def _grammar(self, root: Node) -> Grammar | None:
        start = _start(Lark(root, self.surround, self.key_order), _tokenizer(self.vocabulary))
        return None if start is None else _Grammar(root, start)

    def _any_object(self) -> Grammar:
        grammar = self._grammar(any_object())
        assert grammar
        return grammar


class NamesOnlyEngine(GuidanceEngine):
    """Lets any JSON object through."""

    def compile(self, tool: Tool, narrow: Mapping[str, Any]) -> Grammar:
        prepare(tool, narrow, self.extra_keys)  # An invalid schema is still an error.
        return self._any_object()

    def gaps(self, tool: Tool) -> list[Gap]:
        prepare(tool, {}, self.extra_keys)
        return [unenforced(tool, "the engine is None")]


def _start(lark: Lark, tokenizer: LLTokenizer) -> LLMatcher | None:
    """A matcher at the start of the grammar, unless llguidance can't compile it."""
    if lark.too_deep():
        return None
    matcher = LLMatcher(tokenizer, lark.text, log_level=0, limits=_LIMITS)
    return None if matcher.is_error() else matcher


class _Grammar(Paths):
    def __init__(self, root: Node, start: LLMatcher) -> None:
        super().__init__(root)
        self._start = start

    def matcher(self) -> Matcher:
        return _Matcher(self._start)


class _Matcher:
    """llguidance caches its last unforced mask by position, and a rollback doesn't clear that.

    Another text of the same length can then get the old mask. So after a rollback, a mask that
    equals the cached one is computed again by a new matcher.
    """

    def __init__(self, start: LLMatcher) -> None:
        self._start, self._inner = start, start.deep_copy()
        self._tokens: list[int] = []
        self._cached = b""
        self._rolled_back = False

    def consume(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens
        self._inner.consume_tokens(list(tokens))

    def rollback(self, count: int) -> None:
        del self._tokens[len(self._tokens) - count :]
        self._inner.rollback(count)
        self._rolled_back = True

    def bitmask(self) -> bytes | None:
        bitmask = self._inner.compute_bitmask()
        if not self._inner.compute_ff_bytes():
            if self._rolled_back and bitmask == self._cached:
                self._inner = self._start.deep_copy()
                self._inner.consume_tokens(self._tokens)
                bitmask = self._inner.compute_bitmask()
            self._cached, self._rolled_back = bitmask, False
        return None if self._inner.is_error() else bitmask


class _Source:
    """A vocabulary as llguidance reads it. A token that starts with 0xFF matches no text."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = [*vocabulary.pieces, b""]
        self.eos_token_id = vocabulary.size  # It insists on one, but ending a turn is not its job.
        for token in (*vocabulary.control, self.eos_token_id):
            self.tokens[token] = b"\xff<%d>" % token
        self._vocabulary = proxy(vocabulary)  # Or the cache would keep its own key alive.

    def __call__(self, data: bytes) -> list[int]:
        ids: list[int] = self._vocabulary.encode(data)
        return ids


def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    with _BUILDING:
        if vocabulary not in _TOKENIZERS:
            wrapper = TokenizerWrapper(_Source(vocabulary))
            _TOKENIZERS[vocabulary] = LLTokenizer(wrapper, slices=LLTokenizer.json_slices())
        return _TOKENIZERS[vocabulary]
