"""Each system under test, given the same schema and the same tokens."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import llguidance
import llguidance.hf
import outlines_core
import xgrammar

from masking import MaskingError, ToolMask
from masking.formats.call_format import HERMES_TAGS
from masking.tokenizer.vocabulary import Vocabulary


class Verdict(NamedTuple):
    passed: bool
    handed_out: bool
    """Whether the caller gets it as a good call. A bare engine hands out all that passes."""
    listed: bool = False
    """Whether the system said beforehand that it doesn't enforce all of the schema."""


Judge = Callable[[str], Verdict]


class System(Protocol):
    def compile(self, schema: dict[str, Any]) -> Judge | None:
        """What judges arguments for the schema, or None if the system refuses the schema."""


class Ours:
    """The whole turn, through the public API. The suite assumes JSON Schema's open objects."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def compile(self, schema: dict[str, Any]) -> Judge | None:
        try:
            mask = ToolMask(self.tokenizer, {"name": "f", "parameters": schema}, extra_keys=True)
            listed = bool(mask.check())
        except MaskingError:
            return None
        messages = [{"role": "user", "content": "Call f."}]
        prompt = mask.prompt(messages, "required", prefill=False)["input_ids"][0].tolist()

        def judge(text: str) -> Verdict:
            call = f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>'
            ids = [
                *self.tokenizer.encode(call, add_special_tokens=False),
                self.tokenizer.eos_token_id,
            ]
            passed = bool(mask.allowed(prompt + ids, "required")[range(len(ids)), ids].all())
            return Verdict(passed, passed and bool(mask.parse(prompt + ids).calls), listed)

        return judge


def _judge(tokenizer: Any, accepts: Callable[[list[int]], bool], listed: bool = False) -> Judge:
    def judge(text: str) -> Verdict:
        passed = accepts(tokenizer.encode(text, add_special_tokens=False))
        return Verdict(passed, passed, listed)

    return judge


class LLGuidance:
    """`lenient` relaxes the keywords for which it otherwise refuses a schema, with a warning."""

    def __init__(self, tokenizer: Any, lenient: bool = False) -> None:
        self.tokenizer, self.lenient = tokenizer, lenient
        self.vocabulary = llguidance.hf.from_tokenizer(tokenizer)

    def compile(self, schema: dict[str, Any]) -> Judge | None:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, {"lenient": self.lenient})
        start = llguidance.LLMatcher(self.vocabulary, grammar, log_level=0)

        def accepts(ids: list[int]) -> bool:
            matcher = start.deep_copy()
            return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

        return (
            None
            if start.is_error()
            else _judge(self.tokenizer, accepts, bool(start.get_grammar_warnings()))
        )


class XGrammar:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
        self.compiler = xgrammar.GrammarCompiler(info, max_threads=1)

    def compile(self, schema: dict[str, Any]) -> Judge | None:
        try:
            # Without strict_mode, objects are open, as the suite assumes.
            grammar = self.compiler.compile_json_schema(json.dumps(schema), strict_mode=False)
        except RuntimeError:
            return None

        def accepts(ids: list[int]) -> bool:
            matcher = xgrammar.GrammarMatcher(grammar)
            return all(map(matcher.accept_token, [*ids, self.tokenizer.eos_token_id]))

        return _judge(self.tokenizer, accepts)


class Outlines:
    """Its index is built over single bytes, which gives the same language in far less time."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.spelling = tokenizer, Vocabulary.of(tokenizer, HERMES_TAGS)
        self.vocabulary: Any = outlines_core.Vocabulary(256, {bytes([b]): [b] for b in range(256)})

    def compile(self, schema: dict[str, Any]) -> Judge | None:
        try:
            regex = outlines_core.json_schema.build_regex_from_schema(json.dumps(schema))
            index: Any = outlines_core.Index(regex, self.vocabulary)
        except (ValueError, TypeError):
            return None

        def accepts(ids: list[int]) -> bool:
            state = index.get_initial_state()
            for byte in self.spelling.decode(ids):
                if (state := index.get_next_state(state, byte)) is None:
                    return False
            return bool(index.is_final_state(state))

        return _judge(self.tokenizer, accepts)
