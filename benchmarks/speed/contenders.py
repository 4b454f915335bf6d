"""Each engine behind one interface: a catalog, a subset of it, and a logits processor."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import outlines_core
import torch
import xgrammar

from benchmarks.speed.appliers import APPLIERS
from benchmarks.speed.isolation import Refused
from benchmarks.speed.workload import Json
from masking import Choice, ToolMask
from masking.formats.call_format import HERMES_TAGS
from masking.tokenizer.vocabulary import Vocabulary

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_BEGIN, _MIDDLE, _END = '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"


class Contender(ABC):
    """Constrains a turn to one or more calls. Making one is the vocabulary's set-up."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @abstractmethod
    def load(self, tools: list[Json]) -> None:
        """Take a new catalog, and allow all of it."""

    @abstractmethod
    def allow(self, tools: list[Json]) -> None:
        """Allow only these tools of the catalog."""

    @abstractmethod
    def processor(self, turn_start: int) -> Processor:
        """A processor for one run, whose turn starts at that column of the ids."""


class Ours(Contender):
    def load(self, tools: list[Json]) -> None:
        # The peers only mask. `benchmarks.hallucination.overhead` times the faithful check.
        self._mask = ToolMask(self.tokenizer, tools, faithful=False)
        self._choice = Choice.required()

    def allow(self, tools: list[Json]) -> None:
        self._choice = Choice.specified(*[tool["name"] for tool in tools])

    def processor(self, turn_start: int) -> Processor:
        return self._mask.processor(self._choice)


class Peer(Contender):
    """The leanest processor that a peer allows: no beams, no checks, and scores edited in place."""

    applier = next(iter(APPLIERS))

    def load(self, tools: list[Json]) -> None:
        self.allow(tools)

    def processor(self, turn_start: int) -> Processor:
        matchers: list[Any] = []
        bits = torch.empty(0)
        apply, words = APPLIERS[self.applier], (len(self.tokenizer) + 31) // 32

        def process(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            nonlocal bits
            if matchers:
                new = input_ids.numpy()[:, -1:].tolist()
            else:
                new = input_ids.numpy()[:, turn_start:].tolist()
                matchers.extend(self.matcher() for _ in new)
                bits = torch.empty(len(new), words, dtype=torch.int32)
            for row, (matcher, tokens) in enumerate(zip(matchers, new, strict=True)):
                self.step(matcher, tokens, bits, row)
            apply(scores, bits)
            return scores

        return process

    @abstractmethod
    def matcher(self) -> Any: ...

    @abstractmethod
    def step(self, matcher: Any, tokens: list[int], bits: torch.Tensor, row: int) -> None:
        """Consume `tokens`, and write the next bitmask to `bits[row]`."""


class XGrammar(Peer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
        # Its cache keeps each tool's compiled rules from one subset to the next.
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=True)

    def allow(self, tools: list[Json]) -> None:
        tags = [
            {
                "type": "tag",
                "begin": _BEGIN + tool["name"] + _MIDDLE,
                "content": {"type": "json_schema", "json_schema": tool["parameters"]},
                "end": _END,
            }
            for tool in tools
        ]
        # This lets text pass between calls. `tags_with_separator` doesn't, but it steps slower.
        calls = {"type": "triggered_tags", "triggers": ["<tool_call>"], "at_least_one": True}
        tag = {"type": "structural_tag", "format": {**calls, "tags": tags}}
        self._grammar = self._compiler.compile_structural_tag(json.dumps(tag))

    def matcher(self) -> Any:
        return xgrammar.GrammarMatcher(self._grammar)

    def step(self, matcher: Any, tokens: list[int], bits: torch.Tensor, row: int) -> None:
        for token in tokens:
            matcher.accept_token(token)
        matcher.fill_next_token_bitmask(bits, row)


class LLGuidance(Peer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._tokens = llguidance.hf.from_tokenizer(tokenizer)
        self._idle: list[llguidance.LLMatcher] = []

    def allow(self, tools: list[Json]) -> None:
        style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        opener, closer = self.tokenizer.convert_tokens_to_ids(["<tool_call>", "</tool_call>"])
        named, rules = [], dict[str, str]()
        for tool in tools:  # Equal schemas share a rule: a grammar has room for 65,525 symbols.
            schema = json.dumps({**tool["parameters"], "x-guidance": style})
            rule = rules.setdefault(schema, f"a{len(rules)}")
            named.append(f"{json.dumps(tool['name'] + _MIDDLE)} {rule}")
        grammar = [
            'start: call ("\\n" call)*',
            f'call: <[{opener}]> "\\n{{\\"name\\": \\"" named "}}\\n" <[{closer}]>',
            f"named: {' | '.join(named)}",
            *(f"{rule}: %json {schema}" for schema, rule in rules.items()),
        ]
        # The default limits refuse a catalog of thousands.
        lifted = ("max_items_in_row", "initial_lexer_fuel", "step_lexer_fuel", "step_max_items")
        limits: Any = dict.fromkeys([*lifted, "max_lexer_states", "max_grammar_size"], 10**9)
        self._first = llguidance.LLMatcher(
            self._tokens, "\n".join(grammar), limits=llguidance.LLParserLimits(**limits)
        )
        if self._first.is_error():
            raise Refused(self._first.get_error().partition("\n")[0])
        self._made = [self._first]

    def processor(self, turn_start: int) -> Processor:
        self._idle = self._made[::-1]
        return super().processor(turn_start)

    def matcher(self) -> Any:
        """One from the last run if there is one: unlike a copy, it has its lexer built."""
        if not self._idle:
            self._made.append(self._first.deep_copy())
            self._idle.append(self._made[-1])
        matcher = self._idle.pop()
        matcher.reset()
        return matcher

    def step(self, matcher: Any, tokens: list[int], bits: torch.Tensor, row: int) -> None:
        matcher.consume_tokens(tokens)
        size = bits.shape[1] * 4
        matcher.unsafe_compute_mask_ptr(bits.data_ptr() + row * size, size)


class Outlines(Peer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        vocabulary, ids = Vocabulary.of(tokenizer, HERMES_TAGS), dict[bytes, list[int]]()
        for token in np.setdiff1d(np.arange(vocabulary.size), list(vocabulary.control)).tolist():
            ids.setdefault(vocabulary.pieces[token], []).append(token)
        self._vocabulary = outlines_core.Vocabulary(tokenizer.eos_token_id, ids)

    def allow(self, tools: list[Json]) -> None:
        def literal(text: str) -> str:
            return re.sub(r"[.{}\[\]()*+?|^$\\]", r"\\\g<0>", text)

        to_regex = outlines_core.json_schema.build_regex_from_schema
        named = "|".join(
            f"{literal(tool['name'] + _MIDDLE)}(?:{to_regex(json.dumps(tool['parameters']))})"
            for tool in tools
        )
        call = f"{literal(_BEGIN)}(?:{named}){literal(_END)}"
        # Its index drops a one-byte token that follows a match, so a turn has to end in a marker.
        self._index = outlines_core.Index(f"{call}(?:\n{call})*\0", self._vocabulary)

    def matcher(self) -> Any:
        return outlines_core.Guide(self._index)

    def step(self, matcher: Any, tokens: list[int], bits: torch.Tensor, row: int) -> None:
        for token in tokens:
            matcher.advance(token, return_tokens=False)
        words = bits.shape[1]
        matcher.write_mask_into(bits.data_ptr() + row * words * 4, words, 4)


CONTENDERS: dict[str, type[Contender]] = {
    "tool-masking": Ours,
    "xgrammar": XGrammar,
    "llguidance": LLGuidance,
    "outlines": Outlines,
}
