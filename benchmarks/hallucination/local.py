"""Answer the requests with a transformers model, greedily."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import starmap

import numpy as np
import torch
import xgrammar
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.hallucination.arms import ARMS, Request, Work, requests
from benchmarks.hallucination.batching import Job, decode
from benchmarks.hallucination.cases import ANSWERABLE, Case
from benchmarks.hallucination.engine import Generated
from benchmarks.hallucination.results import Record, Reply, score
from benchmarks.hallucination.scoring import CLOSE, OPEN, may_call
from masking import Choice, ToolMask
from masking.engine.apply import apply_masks
from masking.engine.guard import Guard, pressure
from masking.mask import parts_of

WIDTH = 14  # Cases in flight. That makes about 80 distinct tokens a forward pass.


def run_local(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    work: Iterable[Work],
    max_new_tokens: int,
) -> Iterator[Record]:
    """Each case's record, as soon as its last arm ends."""
    ends = np.ravel([model.generation_config.eos_token_id or []]).tolist()
    ends = tuple({*ends, tokenizer.eos_token_id})

    def job(
        case: Case, keys: frozenset[str]
    ) -> Job[tuple[Case, list[Greedy | Generated], list[NamePath]]]:
        asked = requests(tokenizer, case, keys)
        turns = [
            Generated(one, max_new_tokens)
            if ARMS[one.arm].constraint == "faithful"
            else Greedy(one, tokenizer, ends, max_new_tokens)
            for one in asked
        ]
        paths = []
        if "specified/mask" in keys and case.scenario in ANSWERABLE:
            plain = next(one for one in asked if one.arm == "mask")
            paths = [NamePath(plain, name) for name in case.allowed]
        return (case, turns, paths), [*turns, *paths]

    for case, turns, paths in decode(model, starmap(job, work), WIDTH):
        ranked = max(paths, key=lambda path: path.log_probability).name if paths else None
        yield score(case, [turn.reply() for turn in turns], ranked)


class Greedy:
    """One request's turn, up to the end of its first call."""

    def __init__(
        self,
        request: Request,
        tokenizer: PreTrainedTokenizerBase,
        ends: tuple[int, ...],
        limit: int,
    ) -> None:
        self.request, self.prompt = request, request.prompt
        self.tokenizer, self.ends, self.limit = tokenizer, ends, limit
        self.ids: list[int] = []
        self.text = ""
        mask = request.mask
        self.processor = mask.processor(request.choice) if mask else None
        self.meter = MassMeter(mask, request.choice) if mask else None
        self.matcher = None
        if request.tag:
            grammar = _compile(tokenizer, ends, json.dumps(request.tag))
            self.matcher = xgrammar.GrammarMatcher(grammar)
            for token in request.prefill if OPEN in tokenizer.decode(request.prefill) else ():
                self.matcher.accept_token(token)

    def advance(self, logits: Tensor) -> int | None:
        prefill = self.request.prefill
        token = prefill[len(self.ids)] if len(self.ids) < len(prefill) else self.pick(logits)
        if self.meter:
            self.meter.see(logits, token)
        self.ids.append(token)
        if token in self.ends:
            return None
        self.text = str(self.tokenizer.decode(self.ids))
        over = CLOSE in self.text or not may_call(self.text) or len(self.ids) >= self.limit
        return None if over else token

    def reply(self) -> Reply:
        mask, cut = self.request.mask, len(self.ids) >= self.limit
        if not (mask and self.meter):
            return Reply(self.request, self.text, cut)
        turn = mask.parse(self.prompt + self.ids, self.request.choice)
        reply = Reply.of(self.request, turn, self.text)
        return replace(reply, cut=cut, masked_mass=self.meter.guard.mass)

    def pick(self, logits: Tensor) -> int:
        if self.processor is not None:
            so_far = torch.from_numpy(np.array([self.prompt + self.ids]))
            logits = self.processor(so_far, logits[None])[0]
        if self.matcher is None:
            return int(logits.numpy().argmax())
        bitmask = xgrammar.allocate_token_bitmask(1, len(self.tokenizer))
        self.matcher.fill_next_token_bitmask(bitmask)
        allowed = np.unpackbits(
            bitmask.numpy().view(np.uint8), count=len(logits), bitorder="little"
        )
        token = int(np.where(allowed, logits.numpy(), -np.inf).argmax())
        self.matcher.accept_token(token)
        return token


# `mask.generate` and `mask.rank` give the next two figures, but each would compute the catalog
# again for every case. These read them off the shared logits, and tests hold them to the originals.


class MassMeter:
    """`Turn.masked_mass`."""

    def __init__(self, mask: ToolMask, choice: Choice) -> None:
        self.constraint = parts_of(mask).bind(choice)
        self.state = self.constraint.start
        self.guard = Guard(self.constraint, None)

    def see(self, logits: Tensor, token: int) -> None:
        before, self.state = self.state, self.constraint.step(self.state, token)
        if before.in_name:
            masked = apply_masks(logits[None], [self.constraint.allowed(before)])[0]
            self.guard.follow([token], before, self.state, pressure(logits, masked), iter)


class NamePath:
    """One name's entry in `ToolMask.rank`, before it is normalised."""

    def __init__(self, request: Request, name: str) -> None:
        assert request.mask
        constraint = parts_of(request.mask).bind(request.choice)
        self.name, self.prompt = name, request.prompt
        self.lead = list(constraint.name_tokens.before)
        self.rest = list(constraint.name_tokens.ids(name))
        self.log_probability = 0.0

    def advance(self, logits: Tensor) -> int | None:
        if self.lead:
            return self.lead.pop(0)
        token = self.rest.pop(0)
        self.log_probability += float(logits.log_softmax(-1)[token])
        return token if self.rest else None


@lru_cache(maxsize=16)
def _compile(
    tokenizer: PreTrainedTokenizerBase, ends: tuple[int, ...], tag: str
) -> xgrammar.CompiledGrammar:
    return _compiler(tokenizer, ends).compile_structural_tag(tag)


@cache
def _compiler(
    tokenizer: PreTrainedTokenizerBase, ends: tuple[int, ...]
) -> xgrammar.GrammarCompiler:
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, stop_token_ids=list(ends))
    return xgrammar.GrammarCompiler(info, max_threads=1, cache_enabled=False)
