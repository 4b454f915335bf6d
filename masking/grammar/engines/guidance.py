"""Arguments matched by llguidance."""

import json
from functools import cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper


class _Source:
    def __init__(self, vocabulary):
        self.vocabulary = vocabulary
        self.tokens = [b"\xff<%d>" % i if i in vocabulary.control else p for i, p in enumerate(vocabulary.pieces)]
        self.tokens.append(b"\xff<end>")
        self.eos_token_id = vocabulary.size
        self.bos_token_id = None

    def __call__(self, data):
        return self.vocabulary.encode(data)


@cache
def _tokenizer(vocabulary):
    return LLTokenizer(TokenizerWrapper(_Source(vocabulary)), slices=LLTokenizer.json_slices())


class _Matcher:
    def __init__(self, inner):
        self.inner = inner

    def consume(self, tokens):
        self.inner.consume_tokens(list(tokens))

    def rollback(self, count):
        self.inner.rollback(count)

    def bitmask(self):
        bits = self.inner.compute_bitmask()
        return None if self.inner.is_error() else bits


class _Grammar:
    def __init__(self, start):
        self.start = start

    def matcher(self):
        return _Matcher(self.start.deep_copy())

    def free_string(self, path):
        return False

    def independent(self, path):
        return False


class GuidanceEngine:
    def __init__(self, vocabulary, frame):
        self.vocabulary, self.frame = vocabulary, frame

    def compile(self, tool, narrow):
        style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}
        schema = {"additionalProperties": False, **tool.parameters, "x-guidance": style}
        before, after, beyond = map(json.dumps, self.frame)
        lark = f"start: {before} a {after} {beyond}?\na: %json {json.dumps(schema)}"
        return _Grammar(LLMatcher(_tokenizer(self.vocabulary), lark))

    def gaps(self, tool):
        return []
