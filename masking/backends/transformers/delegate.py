"""Generation through `model.generate`, for the options that our own loop doesn't have."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList

from masking.backends.transformers.cache import KVCache, copy_past, is_plain
from masking.backends.transformers.processor import MaskProcessor
from masking.backends.transformers.settings import Settings
from masking.constraint import TokenSet
from masking.decoding.guard import Pressure, measure
from masking.decoding.loop import Allowance
from masking.decoding.runner import Runner
from masking.decoding.writer import Writer
from masking.errors import MaskingError
from masking.turn import Event

# With these, transformers can't start from a filled cache, or feeds the prompt again on top of it.
_OWN_CACHE = (
    *("cache", "past_key_values", "use_cache", "cache_implementation", "prefill_chunk_size"),
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"),
    *("custom_generate", "token_healing"),
)


class Delegate:
    """A `Decoder` whose events come once `model.generate` has returned."""

    def __init__(self, settings: Settings, tokenizer: Any) -> None:
        self.options = settings.options
        self.resumes = not any(map(settings.uses, _OWN_CACHE))
        self._settings, self._tokenizer = settings, tokenizer

    def run(
        self, cache: Runner, writers: Sequence[Writer], allowance: Allowance
    ) -> Iterator[tuple[int, Event]]:
        assert isinstance(cache, KVCache)
        self._check_assistant(cache.model)
        if len(writers) == 1 and self.resumes:
            yield from ((0, event) for event in self._resume(cache, writers[0]))
            return
        output, held = self._generate(cache, writers)
        prompts = _prompt_cache(cache.model, writers, getattr(output, "cache", None), held)
        sequences = getattr(output, "sequences", output)  # `custom_generate` may give just those.
        for index, writer in enumerate(writers):
            ids = _turn(writer, sequences[index, held.shape[1] :])
            own = prompts.branch(len(writer.prompt), index) if prompts else KVCache(cache.model)
            for event in _replay(writer, ids, own, {}):
                yield index, event

    def _resume(self, cache: KVCache, writer: Writer) -> Iterator[Event]:
        """Generate one turn on top of `cache`, and leave what was computed in it."""
        known: dict[int, torch.Tensor] = {}  # Raw logits, by their position in the turn.
        start = [*writer.prompt, *writer.prefill]
        if unfed := start[len(cache.ids[0]) : -1]:
            logits = cache.score(unfed, max(1, len(writer.prefill)))
            known.update(zip(range(len(writer.prefill)), logits, strict=False))
        past = copy_past(cache.past)
        if self.options.num_beams > 1:
            past.reorder_cache(torch.zeros(self.options.num_beams, dtype=torch.long))
            output, _ = self._generate(cache, [writer], cache=past)
        else:
            extra = {"cache": past, "output_logits": True}
            output, _ = self._generate(cache, [writer], **extra)
            known.update(enumerate((row[0] for row in output.logits), len(writer.prefill)))
            fed = output.sequences[0, : int(past.get_seq_length())].tolist()
            cache.adopt(past, [fed], np.ones((1, len(fed)), dtype=bool))
        ids = _turn(writer, output.sequences[0, len(start) :])
        yield from _replay(writer, ids, cache, known)

    def _generate(
        self, cache: KVCache, writers: Sequence[Writer], /, **extra: Any
    ) -> tuple[Any, Any]:
        """What `model.generate` returns, and the attention mask of the left-padded prompts."""
        first, copies = writers[0], self.options.num_return_sequences
        distinct = writers[::copies]
        starts = [[*writer.prompt, *writer.prefill] for writer in distinct]
        width = max(map(len, starts))
        # The repetition penalty sees padding, so it is a token that the mask bans anyway.
        constraint = first.constraint
        unused = constraint.vocabulary.control - first.ends - constraint.anchors
        pad = min(unused, default=constraint.end)
        ids = torch.tensor([[pad] * (width - len(start)) + start for start in starts])
        held = np.arange(width) >= np.array([[width - len(start)] for start in starts])
        mask = MaskProcessor([writer.constraint for writer in distinct])
        keywords = self._settings.given | extra
        if self._settings.uses("stop_strings"):
            keywords.setdefault("tokenizer", self._tokenizer)
        keywords |= {
            "input_ids": ids.to(cache.device),
            "attention_mask": torch.from_numpy(held).long().to(cache.device),
            # Last, so that no other processor can lift a ban.
            "logits_processor": LogitsProcessorList(
                [*(keywords.get("logits_processor") or ()), mask]
            ),
            "max_new_tokens": first.most - len(first.prefill),
            "max_length": None,
            "eos_token_id": sorted(first.ends),
            "pad_token_id": pad,
            "return_dict_in_generate": True,
        }
        return cache.model.generate(**keywords), held.repeat(copies, axis=0)

    def _check_assistant(self, model: Any) -> None:
        assistant = self._settings.values.get("assistant_model")
        if assistant is None:
            return
        sizes = {each.config.get_text_config().vocab_size for each in (model, assistant)}
        if len(sizes) > 1 or self._settings.uses("assistant_tokenizer"):
            raise MaskingError(
                "The assistant model has another tokenizer, whose ids the mask can't read. Use an "
                "assistant with the model's own vocabulary, or prompt_lookup_num_tokens."
            )


def _prompt_cache(model: Any, writers: Sequence[Writer], past: Any, held: Any) -> KVCache | None:
    """The prompts' keys and values from the cache that `model.generate` used, if it has them."""
    if not is_plain(past) or past.get_seq_length() < held.shape[1]:
        return None
    past = copy_past(past)  # It may be the caller's own.
    # All beams of one prompt hold that prompt, whatever their order.
    rows = len(past.layers[0].keys)
    past.reorder_cache(torch.arange(len(writers)) * rows // len(writers))
    past.crop(held.shape[1] - past.get_seq_length())
    cache = KVCache(model)
    cache.adopt(past, [[*writer.prompt, *writer.prefill] for writer in writers], held)
    return cache


def _turn(writer: Writer, generated: torch.Tensor) -> list[int]:
    """A row of the output, without the padding that follows its end or its stop."""
    ids = list(writer.prefill)
    state = writer.constraint.walk(ids)
    for token in generated.tolist():
        if token not in writer.constraint.allowed(state):
            break
        ids.append(token)
        if writer.ends_with(token, len(ids)):
            break
        state = writer.constraint.step(state, token)
    return ids


def _replay(
    writer: Writer, ids: list[int], cache: Runner, known: dict[int, torch.Tensor]
) -> Iterator[Event]:
    """Hand a finished turn to its writer. `cache` holds a start of the prompt and that turn."""
    names = _name_masks(writer, ids)
    if missing := [position for position in names if position not in known]:
        cache = cache.branch(len(writer.prompt) + missing[0] - 1)
        known |= _score(cache, [*writer.prompt, *ids], len(writer.prompt), missing)
    pressures: dict[int, Pressure] = {}
    if names:
        logits = torch.stack([known[position] for position in names])
        pressures = dict(zip(names, measure(logits, list(names.values())), strict=True))
    for position, token in enumerate(ids):
        yield from writer.write(token, pressures.get(position), cache.branch)
    if not writer.done:
        yield from writer.close(stopped=True)


def _name_masks(writer: Writer, ids: Sequence[int]) -> dict[int, TokenSet]:
    """What was allowed at each position of the turn that is in a name."""
    masks, state = {}, writer.constraint.start
    for position, token in enumerate(ids):
        if writer.constraint.in_name(state):
            masks[position] = writer.constraint.allowed(state)
        state = writer.constraint.step(state, token)
    return masks


def _score(
    cache: Runner, ids: Sequence[int], offset: int, positions: Sequence[int]
) -> dict[int, torch.Tensor]:
    """The raw logits at these positions of the turn at `offset`, in one pass for each name."""
    known: dict[int, torch.Tensor] = {}
    for _, group in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in group]
        logits = cache.score(ids[len(cache.ids[0]) : offset + run[-1]], len(run))
        known.update(zip(run, logits, strict=True))
    return known
