"""Arguments matched by llguidance."""

from collections.abc import Sequence
from functools import lru_cache, partial
from weakref import proxy

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from masking.constraint.engine import Grammar, GrammarEngine
from masking.constraint.engines.lark import Lark
from masking.constraint.engines.parameters import ParameterLark
from masking.constraint.kinds import is_untyped
from masking.constraint.tokens import token_tables
from masking.schema.budget import Budget, spend
from masking.schema.regular import ANYTHING
from masking.schema.shapes import Choices, Node, Number, Object, Relaxed, String, reachable
from masking.tokenizer.vocabulary import Vocabulary, once_per_vocabulary

# llguidance's defaults would stop some real calls. Within these, a step takes about a second.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=1_000_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=20_000_000,
    max_lexer_states=1_000_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_BYTES = LLTokenizer("byte")  # Enough to see whether a grammar compiles.
_WORK = 1_450_000  # In the steps of a `Budget`. The largest real schemas take 1,280,000.


class _TooLarge(Exception):
    """A grammar is over its budget."""


class GuidanceEngine(GrammarEngine):
    name = "llguidance"

    def grammar(self, root: Node) -> Grammar | None:
        if (found := self._start(root, tokenizer_of(self.vocabulary))) is None:
            return None
        untyped = is_untyped(self.format)
        return Grammar(root, partial(_GuidanceMatcher, found[0], self.vocabulary), untyped)

    def relaxed(self, root: Node) -> list[Relaxed] | None:
        found = self._start(root, _BYTES)
        return found[1] if found else None

    def _start(self, root: Node, tokenizer: LLTokenizer) -> tuple[LLMatcher, list[Relaxed]] | None:
        """A matcher at the start of the grammar, and what that leaves out. None if too large."""
        writer = ParameterLark if self.format.parameters else Lark
        try:
            with Budget(_WORK, _TooLarge):
                spend(_work_for(root))
                lark = writer(root, self.delimiters, self.key_order, self.format)
                # llguidance can't be interrupted. Ranges beyond ASCII take it longest.
                spend(len(lark.text) // 3 + 50 * lark.text.count(r"-\u"))
        except (_TooLarge, RecursionError):
            return None
        if lark.too_deep():
            return None
        matcher = LLMatcher(tokenizer, lark.text, log_level=0, limits=_LIMITS)
        return None if matcher.is_error() else (matcher, lark.relaxed)


def _work_for(root: Node) -> int:
    """The steps for a grammar, beyond those that writing it and its length show."""
    steps, forced = 0, [0.0]
    for node in reachable(root):
        steps += len(node.shapes) ** 2 // 4  # The parser follows all branches at once.
        for shape in node.shapes:
            match shape:
                case Object():
                    steps += 10 * len(shape.properties)
                    forced += map(len, shape.properties)
                case Choices():
                    forced += (len(value) for value in shape.values if isinstance(value, str))
                case String() if shape.content is not ANYTHING:
                    forced.append(min(shape.content.shortest, _WORK))
                case Number(step=step) if step and step.numerator <= 10_000:
                    steps += 3 * step.numerator  # There is a lexer state for each remainder.
    return steps + int(max(forced)) ** 2 // 1000  # Forced text is encoded again at each token.


class _GuidanceMatcher:
    """An `LLMatcher` whose masks stay right after a rollback.

    llguidance caches its last unforced mask by position, and a rollback doesn't clear that.
    Another text of the same length can then get the old mask. So after a rollback, a mask that
    equals the cached one is computed again by a new matcher.
    """

    def __init__(self, start: LLMatcher, vocabulary: Vocabulary) -> None:
        self._pieces, self._tables = vocabulary.pieces, token_tables(vocabulary)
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
        if forced := self._inner.compute_ff_bytes():
            bitmask = self._with_other_splits(bitmask, forced)
        else:
            if self._rolled_back and bitmask == self._cached:
                self._inner = self._start.deep_copy()
                self._inner.consume_tokens(self._tokens)
                bitmask = self._inner.compute_bitmask()
            self._cached, self._rolled_back = bitmask, False
        return None if self._inner.is_error() else bitmask

    def _with_other_splits(self, bitmask: bytes, forced: bytes) -> bytes:
        """Also allow the first tokens that forced text can have when more text follows it.

        llguidance splits that text as if it ended there, and allows the first token alone.
        """
        before = self._pieces[self._tokens[-1]] if self._tokens else b""
        if before == b"'":  # Seeing no further back, llguidance takes `'t` for a contraction.
            bits = int.from_bytes(bitmask, "little") | 1 << self._tables.first_token(b"", forced)
            return bits.to_bytes(len(bitmask), "little")
        if not self._tables.is_one_run(forced):
            return bitmask
        bits = int.from_bytes(bitmask, "little")
        if bits.bit_count() != 1:
            return bitmask
        # A token that reaches past the text could start at `end`. llguidance has ruled out less.
        for end in range(len(self._pieces[bits.bit_length() - 1]), len(forced)):
            if forced[end] & 0xC0 != 0x80:  # Not inside a character.
                bits |= 1 << self._tables.first_token(before, forced[:end])
        return bits.to_bytes(len(bitmask), "little")


class _Source:
    """A vocabulary as llguidance reads it. A token that starts with 0xFF matches no text."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = [*vocabulary.pieces, b""]
        self.eos_token_id = vocabulary.size  # llguidance needs one, so it gets an unused id.
        for token in (*vocabulary.control, self.eos_token_id):
            self.tokens[token] = b"\xff<%d>" % token
        self._vocabulary = proxy(vocabulary)  # Or the cache would keep its own key alive.
        self._short = lru_cache(4096)(self._encode)  # Many tools have the same keys.

    def __call__(self, data: bytes) -> list[int]:
        return self._short(data) if len(data) <= 64 else self._encode(data)

    def _encode(self, data: bytes) -> list[int]:
        ids: list[int] = self._vocabulary.encode(data)
        return ids


@once_per_vocabulary
def tokenizer_of(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Source(vocabulary)), slices=LLTokenizer.json_slices())
