"""Other ways to constrain a call, as arms of `evaluate`. They know only the Hermes format."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xgrammar
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from benchmarks.hallucination.cases import Json
from masking import ToolMask, Turn
from masking.evaluation.case import Case

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def structural_tag(tools: list[Json], mode: str) -> Json:
    """The usual structural tag for Hermes calls, written without our code."""
    tags = [
        {
            "type": "tag",
            "begin": f'{OPEN}\n{{"name": "{tool["name"]}", "arguments": ',
            "content": {"type": "json_schema", "json_schema": tool["parameters"]},
            "end": f"}}\n{CLOSE}",
        }
        for tool in tools
    ]
    calls = {"tags": tags, "at_least_one": mode == "specified", "stop_after_first": True}
    return {
        "type": "structural_tag",
        "format": {"type": "triggered_tags", "triggers": [OPEN], **calls},
    }


class Peers:
    """Each arm goes on greedily from the mask's prefill, which ends with the case's one tool."""

    def __init__(self, model: Any, tokenizer: Any, limit: int) -> None:
        self._model, self._tokenizer, self._limit = model, tokenizer, limit
        info = xgrammar.TokenizerInfo.from_huggingface(tokenizer)
        self._compiler = xgrammar.GrammarCompiler(info, max_threads=1)
        self._for_llguidance = from_tokenizer(tokenizer)

    def xgrammar(self, case: Case) -> list[int]:
        tag = json.dumps(structural_tag(case.tools, "specified"))
        matcher = xgrammar.GrammarMatcher(self._compiler.compile_structural_tag(tag))
        bitmask = xgrammar.allocate_token_bitmask(1, len(self._tokenizer))

        def bits() -> bytes:
            matcher.fill_next_token_bitmask(bitmask)
            return bytes(bitmask.numpy().tobytes())

        return self._turn(case, matcher.accept_token, bits, reads_prefill=True)

    def llguidance(self, case: Case) -> list[int]:
        """It constrains the arguments, as a closed object."""
        closed = json.dumps(case.tools[0]["parameters"] | {"additionalProperties": False})
        end = self._tokenizer.encode(CLOSE, add_special_tokens=False)
        closer = json.dumps(CLOSE) if end[1:] else f"<[{end[0]}]>"
        grammar = f'start: " " arguments "}}\\n" {closer}\narguments: %json {closed}'
        matcher = LLMatcher(self._for_llguidance, grammar, log_level=0)
        return self._turn(case, matcher.consume_token, matcher.compute_bitmask, reads_prefill=False)

    def processor(self, case: Case) -> Turn:
        """The faithful mask, through `mask.processor`."""
        mask = ToolMask(self._tokenizer, case.tools)
        inputs = mask.prompt(case.messages, case.choice).input_ids
        return mask.parse(self._generate(inputs, mask.processor(case.choice)), case.choice)

    def _turn(
        self,
        case: Case,
        accept: Callable[[int], bool],
        bits: Callable[[], bytes],
        reads_prefill: bool,
    ) -> list[int]:
        mask = ToolMask(self._tokenizer, case.tools)
        header = mask.prompt(case.messages, case.choice, prefill=False).input_ids.shape[1]
        inputs = mask.prompt(case.messages, case.choice).input_ids
        read = inputs.shape[1]
        if reads_prefill:  # From the opener on, which an empty think block may precede.
            read = header + len(self._tokenizer.tokenize(mask.prefill("auto")))

        def constrain(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            nonlocal read
            if not all(map(accept, ids[0, read:].tolist())):
                raise RuntimeError(f"The grammar refused a token of {case}.")
            read, width = ids.shape[1], scores.shape[1]
            allowed = np.unpackbits(np.frombuffer(bits(), np.uint8), count=width, bitorder="little")
            return scores.masked_fill(torch.from_numpy(allowed == 0).to(scores.device), -torch.inf)

        return self._generate(inputs, constrain)[header:]

    def _generate(self, inputs: torch.Tensor, processor: Any) -> list[int]:
        inputs = inputs.to(self._model.device)
        output = self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            logits_processor=[processor],
            do_sample=False,
            max_new_tokens=self._limit,
        )
        return list(output[0].tolist())
