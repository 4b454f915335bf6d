"""Generation through `model.generate`, for the options that the fast loop doesn't have."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import LogitsProcessorList

from masking.decoding.cache import KVCache, copy_past, is_plain
from masking.decoding.guard import Pressure, measure
from masking.decoding.processor import MaskProcessor
from masking.errors import MaskingError

if TYPE_CHECKING:
    from masking.constraint.tokens import TokenSet
    from masking.decoding.options import Options
    from masking.decoding.writer import Writer
    from masking.turn import Event

# With these, transformers can't start from a filled cache, or feeds the prompt again on top of it.
_OWN_CACHE = (
    *("cache", "past_key_values", "use_cache", "cache_implementation", "prefill_chunk_size"),
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"),
    *("custom_generate", "token_healing"),
)


def delegate(
    cache: KVCache, tokenizer: Any, writers: Sequence[Writer], options: Options
) -> Iterator[tuple[int, Event]]:
    """Like `decode`, but the events come once `model.generate` has returned."""
    _check_assistant(cache.model, options)
    if len(writers) == 1 and can_resume(options):
        yield from ((0, event) for event in _resume(cache, tokenizer, writers[0], options))
        return
    output, held = _generate(cache, tokenizer, writers, options)
    prompts = _prompt_cache(cache.model, writers, getattr(output, "cache", None), held)
    sequences = getattr(output, "sequences", output)  # `custom_generate` may give just those.
    for index, writer in enumerate(writers):
        ids = _turn(writer, sequences[index, held.shape[1] :])
        own = prompts.branch(len(writer.prompt), index) if prompts else KVCache(cache.model)
        for event in _replay(writer, ids, own, {}):
            yield index, event


def can_resume(options: Options) -> bool:
    """Whether a turn with these options can start from a filled cache."""
    return not any(map(options.uses, _OWN_CACHE))


def _resume(cache: KVCache, tokenizer: Any, writer: Writer, options: Options) -> Iterator[Event]:
    """Generate one turn on top of `cache`, and leave what was computed in it."""
    known: dict[int, torch.Tensor] = {}  # Raw logits, by their position in the turn.
    start = [*writer.prompt, *writer.prefill]
    if unfed := start[len(cache.ids[0]) : -1]:
        logits = cache.score(unfed, max(1, len(writer.prefill)))
        known.update(zip(range(len(writer.prefill)), logits, strict=False))
    past = copy_past(cache.past)
    if options.uses("num_beams"):
        past.reorder_cache(torch.zeros(options.settings["num_beams"], dtype=torch.long))
        output, _ = _generate(cache, tokenizer, [writer], options, cache=past)
    else:
        extra = {"cache": past, "output_logits": True}
        output, _ = _generate(cache, tokenizer, [writer], options, **extra)
        known.update(enumerate((row[0] for row in output.logits), len(writer.prefill)))
        fed = output.sequences[0, : int(past.get_seq_length())].tolist()
        cache.adopt(past, [fed], np.ones((1, len(fed)), dtype=bool))
    ids = _turn(writer, output.sequences[0, len(start) :])
    yield from _replay(writer, ids, cache, known)


def _generate(
    cache: KVCache, tokenizer: Any, writers: Sequence[Writer], options: Options, /, **extra: Any
) -> tuple[Any, Any]:
    """What `model.generate` returns, and the attention mask of the left-padded prompts."""
    first = writers[0]
    distinct = writers[:: options.copies]
    starts = [[*writer.prompt, *writer.prefill] for writer in distinct]
    width = max(map(len, starts))
    # The repetition penalty sees padding, so it is a token that the mask bans anyway.
    automaton = first.constraint.automaton
    pad = min(
        automaton.vocabulary.control - first.ends - {automaton.header.anchor}, default=automaton.end
    )
    ids = torch.tensor([[pad] * (width - len(start)) + start for start in starts])
    held = np.arange(width) >= np.array([[width - len(start)] for start in starts])
    mask = MaskProcessor([writer.constraint for writer in distinct])
    keywords = options.given | extra
    if options.uses("stop_strings"):
        keywords.setdefault("tokenizer", tokenizer)
    keywords |= {
        "input_ids": ids.to(cache.device),
        "attention_mask": torch.from_numpy(held).long().to(cache.device),
        # Last, so that no other processor can lift a ban.
        "logits_processor": LogitsProcessorList([*(keywords.get("logits_processor") or ()), mask]),
        "max_new_tokens": first.most - len(first.prefill),
        "max_length": None,
        "eos_token_id": sorted(first.ends),
        "pad_token_id": pad,
        "return_dict_in_generate": True,
    }
    return cache.model.generate(**keywords), held.repeat(options.copies, axis=0)


def _check_assistant(model: Any, options: Options) -> None:
    assistant = options.settings.get("assistant_model")
    if assistant is None:
        return
    sizes = {each.config.get_text_config().vocab_size for each in (model, assistant)}
    if len(sizes) > 1 or options.uses("assistant_tokenizer"):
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
    writer: Writer, ids: list[int], cache: KVCache, known: dict[int, torch.Tensor]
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
    cache: KVCache, ids: Sequence[int], offset: int, positions: Sequence[int]
) -> dict[int, torch.Tensor]:
    """The raw logits at these positions of the turn at `offset`, in one pass for each name."""
    known: dict[int, torch.Tensor] = {}
    for _, group in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in group]
        logits = cache.score(ids[len(cache.ids[0]) : offset + run[-1]], len(run))
        known.update(zip(run, logits, strict=True))
    return known
