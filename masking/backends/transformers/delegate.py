"""Generation through `model.generate`, for the options that our own loop doesn't have."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import groupby
from traceback import walk_tb
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList

from masking.backends.transformers.cache import KVCache
from masking.backends.transformers.layers import copy_past, is_plain
from masking.backends.transformers.processor import MaskProcessor
from masking.backends.transformers.settings import Settings
from masking.decoding.apply import apply_masks
from masking.decoding.loop import Allowance, Happening
from masking.decoding.options import Options
from masking.decoding.readings import Reading, read_logits
from masking.decoding.runner import Runner
from masking.decoding.sampler import penalise
from masking.decoding.writer import Writer
from masking.errors import MaskingError
from masking.turn import Event

_POSITIONS_AT_ONCE = 64  # Bounds the copies of logits in memory.


class Delegate:
    """A `Decoder` whose events come once `model.generate` has returned."""

    takes_spliced = False

    def __init__(self, settings: Settings, tokenizer: Any, *, resumes: bool) -> None:
        self.options = settings.options
        self._settings, self._tokenizer, self._resumes = settings, tokenizer, resumes

    def start(self, cache: Runner, prompts: Sequence[Sequence[int]]) -> int | None:
        return len(prompts[0]) - 1 if self._resumes and len(prompts) == 1 else None

    def run(
        self, cache: Runner, writers: Sequence[Writer], allowance: Allowance
    ) -> Iterator[Happening]:
        assert isinstance(cache, KVCache)
        self._check_assistant(cache.model)
        if len(writers) == 1 and self._resumes:
            yield from ((0, event) for event in self._resume(cache, writers[0]))
            return
        output, held = self._generate(cache, writers)
        prompts = _prompt_cache(cache, writers, getattr(output, "cache", None), held)
        sequences = getattr(output, "sequences", output)  # `custom_generate` may give just those.
        for index, writer in enumerate(writers):
            ids = _turn(writer, sequences[index, held.shape[1] :])
            own = prompts.branch(len(writer.prompt), index) if prompts else cache.branch(0)
            for event in _replay(writer, ids, own, {}, self.options):
                yield index, event

    def _resume(self, cache: KVCache, writer: Writer) -> Iterator[Event]:
        """Generate one turn on top of `cache`, and leave what was computed in it."""
        known: dict[int, torch.Tensor] = {}  # Raw logits, by their position in the turn.
        start = [*writer.prompt, *writer.prefill]
        if unfed := start[len(cache) : -1]:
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
        yield from _replay(writer, ids, cache, known, self.options)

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
        unused = (
            constraint.compiled.vocabulary.control - first.ends - constraint.compiled.header.anchors
        )
        pad = min(unused, default=constraint.compiled.end)
        ids = torch.tensor([[pad] * (width - len(start)) + start for start in starts])
        held = np.arange(width) >= np.array([[width - len(start)] for start in starts])
        mask = MaskProcessor([writer.constraint for writer in distinct])
        keywords = self._settings.given | extra
        if self._settings.uses("stop_strings"):
            keywords.setdefault("tokenizer", self._tokenizer)
        processors = list(keywords.get("logits_processor") or ())
        if self.options.frequency_penalty or self.options.presence_penalty:
            turns = [width - len(writer.prefill) for writer in distinct]
            processors.append(_Penalties(torch.tensor(turns, device=cache.device), self.options))
        keywords |= {
            "input_ids": ids.to(cache.device),
            "attention_mask": torch.from_numpy(held).long().to(cache.device),
            # Last, so that no other processor can lift a ban.
            "logits_processor": LogitsProcessorList([*processors, mask]),
            "max_new_tokens": first.most - len(first.prefill),
            "max_length": None,
            "eos_token_id": sorted(first.ends),
            "pad_token_id": pad,
            "return_dict_in_generate": True,
        }
        with _seeded(self.options.seed, cache.device), _naming_bad_options():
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


class _Penalties:
    """The frequency and presence penalties, on each prompt's ids from where its turn starts."""

    def __init__(self, starts: torch.Tensor, options: Options) -> None:
        self._starts, self._options = starts, options

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        starts = self._starts.repeat_interleave(len(ids) // len(self._starts))
        in_prompt = torch.arange(ids.shape[1], device=ids.device) < starts[:, None]
        return penalise(scores, ids.masked_fill(in_prompt, -1), self._options)


@contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """`model.generate` draws from torch's global state, which is put back afterwards."""
    on_cpu = device.type == "cpu"
    kept: dict[str, Any] = {"devices": []} if on_cpu else {"device_type": device.type}
    with torch.random.fork_rng(enabled=seed is not None, **kept):
        if seed is not None:
            (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed % 2**64)
        yield


@contextmanager
def _naming_bad_options() -> Iterator[None]:
    """What transformers raises of its own is our error. A caller's processor keeps its own."""
    try:
        yield
    except (TypeError, ValueError) as error:
        *_, (frame, _) = walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("transformers."):
            raise
        raise MaskingError(f"transformers refused the generation options: {error}") from error


def _prompt_cache(
    empty: KVCache, writers: Sequence[Writer], past: Any, held: Any
) -> KVCache | None:
    """The prompts' keys and values from the cache that `model.generate` used, if it has them."""
    if not is_plain(past) or past.get_seq_length() < held.shape[1]:
        return None
    past = copy_past(past)  # It may be the caller's own.
    # All beams of one prompt hold that prompt, whatever their order.
    rows = len(past.layers[0].keys)
    past.reorder_cache(torch.arange(len(writers)) * rows // len(writers))
    past.crop(held.shape[1] - past.get_seq_length())
    cache = empty.branch(0)
    cache.adopt(past, [[*writer.prompt, *writer.prefill] for writer in writers], held)
    return cache


def _turn(writer: Writer, generated: torch.Tensor) -> list[int]:
    """A row of the output, without the padding that follows its end or its stop."""
    ids = list(writer.prefill)
    state = reduce(writer.constraint.step, ids, writer.constraint.start)
    for token in generated.tolist():
        if token not in writer.constraint.allowed(state):
            break
        ids.append(token)
        if writer.ends_with(token, len(ids)):
            break
        state = writer.constraint.step(state, token)
    return ids


def _replay(
    writer: Writer, ids: list[int], cache: Runner, known: dict[int, torch.Tensor], options: Options
) -> Iterator[Event]:
    """Hand a finished turn to its writer. `cache` holds a start of the prompt and that turn."""
    steps, state = [], writer.constraint.start
    for position, token in enumerate(ids):
        steps.append(writer.step_at(state, position))
        state = writer.constraint.step(state, token)
    watched = [position for position, step in enumerate(steps) if step.watched]
    if missing := [position for position in watched if position not in known]:
        cache = cache.branch(len(writer.prompt) + missing[0] - 1)
        known |= _score(cache, [*writer.prompt, *ids], len(writer.prompt), missing)
    readings = [Reading(token) for token in ids]
    for start in range(0, len(watched), _POSITIONS_AT_ONCE):
        positions = watched[start : start + _POSITIONS_AT_ONCE]
        some, logits = [steps[at] for at in positions], torch.stack([known[at] for at in positions])
        tokens = torch.tensor([ids[at] for at in positions], device=logits.device)
        masked = apply_masks(logits, [step.allowed for step in some])
        own = (
            apply_masks(row[None], [step.unnarrowed])
            for row, step in zip(logits, some, strict=True)
            if step.unnarrowed is not None
        )
        read = read_logits(some, tokens, logits, masked, own, options)
        for position, reading in zip(positions, read, strict=True):
            readings[position] = reading
    for reading in readings:
        if not writer.done:
            yield from writer.write(reading, cache.branch)
    if not writer.done:
        yield from writer.close(stopped=True)


def _score(
    cache: Runner, ids: Sequence[int], offset: int, positions: Sequence[int]
) -> dict[int, torch.Tensor]:
    """The raw logits at these positions of the turn at `offset`, in one pass for each run."""
    known: dict[int, torch.Tensor] = {}
    for _, group in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        run = [position for _, position in group]
        logits = cache.score(ids[len(cache) : offset + run[-1]], len(run))
        known.update(zip(run, logits, strict=True))
    return known
