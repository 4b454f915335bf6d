"""Choosing a turn's tokens with `model.generate`, for the options that our engine doesn't have."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

import torch
from transformers import DynamicCache, GenerationMixin, LogitsProcessorList

from masking.backends.transformers.cache import TorchCache
from masking.backends.transformers.layers import is_plain
from masking.backends.transformers.processor import MaskProcessor
from masking.backends.transformers.traits import evaluating
from masking.engine.core import Request
from masking.engine.options import NAMES, Options, config_names
from masking.engine.runner import Runner
from masking.engine.sampler import penalise
from masking.errors import MaskingError, did_you_mean

# With these, transformers can't start from a filled cache, or feeds the prompt again on top of it.
_OWN_CACHE = {
    *("cache", "past_key_values", "use_cache", "cache_implementation", "prefill_chunk_size"),
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"),
    *("custom_generate", "token_healing"),
}
_FOR_GENERATE = (
    *inspect.signature(GenerationMixin.generate).parameters,
    *("cache", "past_key_values", "assistant_tokenizer", "trust_remote_code"),
)
_INPUTS = ("inputs", "input_ids", "inputs_embeds", "attention_mask", "position_ids")
_WARPERS = ("temperature", "top_k", "top_p", "min_p")


def check_options(model: Any, options: Options) -> None:
    """Refuse what would bypass the mask, and what transformers would refuse only after a pass."""
    extra = options.extra
    paged = str(extra.get("cache_implementation")).startswith("paged")
    if paged or "continuous_batching_config" in extra:
        raise MaskingError(
            "Continuous batching (a paged cache) never calls a logits processor, so nothing "
            "would be masked. Leave it off, and pass a list of conversations for a batch."
        )
    known = {*config_names(), *_FOR_GENERATE, *vars(model.generation_config)}
    for name in extra:
        if name in _INPUTS:
            raise MaskingError(
                f"The prompt is made from the messages, so {name} can't be passed. For your own "
                "inputs, use model.generate(..., logits_processor=[mask.processor(choice)])."
            )
        if name not in known and name not in inspect.signature(model.forward).parameters:
            near = did_you_mean(name, [*config_names(), *NAMES])
            raise MaskingError(f"{name!r} is no generation option. {near}")
    if assistant := extra.get("assistant_model"):
        sizes = {each.config.get_text_config().vocab_size for each in (model, assistant)}
        if len(sizes) > 1 or "assistant_tokenizer" in extra:
            raise MaskingError(
                "The assistant model has another tokenizer, whose ids the mask can't read. Use an "
                "assistant with the model's own vocabulary, or prompt_lookup_num_tokens."
            )


def generate(
    runner: Runner,
    model: Any,
    device: torch.device,
    requests: list[Request],
    caches: list[TorchCache] | None,
) -> tuple[list[list[int]], bool]:
    """`Runner.generate`, in one call of `model.generate`. Without `caches` it starts afresh."""
    first, options = requests[0], requests[0].options
    distinct = list({id(request.prompt): request for request in requests}.values())
    starts = [[*request.prompt, *request.prefill] for request in distinct]
    width, keywords = max(map(len, starts)), _keywords(first)
    copies = options.num_return_sequences
    if options.do_sample and "num_beams" not in options.extra:  # The endpoint makes its own.
        copies = keywords["num_return_sequences"] = max(request.copy for request in requests) + 1
    resumes = bool(caches) and len(requests) == copies == 1 and _OWN_CACHE.isdisjoint(options.extra)
    if caches and resumes:
        if unread := first.prompt[len(caches[0]) : -1]:
            runner.score(caches[0], unread)
        keywords["cache"] = caches[0].fork().past
        if beams := options.extra.get("num_beams"):
            keywords["cache"].reorder_cache(torch.zeros(beams, dtype=torch.long))
    processors = list(keywords.get("logits_processor") or ())
    if options.frequency_penalty or options.presence_penalty:
        offsets = [width - len(request.prefill) for request in distinct]
        processors.append(_Penalties(torch.tensor(offsets, device=device), options))
    # Last, so that no other processor can lift a ban.
    # The engine finds the wishes afterwards. But beams would go around a ban, and so hide one.
    stops_at_wishes = first.faithful and "num_beams" in options.extra
    constraints = [request.constraint for request in distinct]
    processors.append(MaskProcessor(constraints, faithful=stops_at_wishes))
    padding = torch.tensor([[width - len(start)] for start in starts])
    padded = [[keywords["pad_token_id"]] * (width - len(start)) + start for start in starts]
    keywords |= {
        "input_ids": torch.tensor(padded, device=device),
        "attention_mask": (torch.arange(width) >= padding).long().to(device),
        "logits_processor": LogitsProcessorList(processors),
    }
    with _seeded(options.seed, device), _naming_bad_options(), evaluating(model):
        output = model.generate(**keywords)
    rows = {id(request.prompt): row for row, request in enumerate(distinct)}
    past: Any = getattr(output, "cache", None)
    if caches and not resumes and _holds_prompts(past, width):
        beams = len(past.layers[0].keys) // len(distinct)  # Each of them holds its prompt.
        for request, cache in zip(requests, caches, strict=True):
            row = rows[id(request.prompt)]
            start, end = int(padding[row]) + len(cache), int(padding[row]) + len(request.prompt) - 1
            if cache.croppable:
                cache.extend(past, row * beams, slice(start, end))
                cache.ids = request.prompt[:-1]
    sequences = getattr(output, "sequences", output)  # `custom_generate` may give just those.
    own = (sequences[rows[id(r.prompt)] * copies + r.copy % copies, width:] for r in requests)
    return [_turn(*pair) for pair in zip(requests, own, strict=True)], resumes


def _keywords(request: Request) -> dict[str, Any]:
    """The options in transformers' terms. All are spelled out, to override the model's own."""
    options, compiled = request.options, request.constraint.compiled
    names = (
        "do_sample",
        "num_return_sequences",
        "repetition_penalty",
        *_WARPERS * options.do_sample,
    )
    keywords = {**options.others, **{name: getattr(options, name) for name in names}}
    if not (options.stop_strings or "token_healing" in options.extra):
        del keywords["tokenizer"]
    # The repetition penalty sees padding, so it is a token that the mask bans anyway.
    unused = compiled.vocabulary.control - request.ends - compiled.header.anchors
    return keywords | {
        "stop_strings": list(options.stop_strings) or None,
        "max_new_tokens": request.limit - len(request.prefill),
        "max_length": None,
        "eos_token_id": sorted(request.ends),
        "pad_token_id": min(unused, default=compiled.end),
        "return_dict_in_generate": True,
    }


def _holds_prompts(past: Any, width: int) -> bool:
    plain = type(past) is DynamicCache and not past.offloading and all(map(is_plain, past.layers))
    return bool(plain and past.get_seq_length() >= width)


def _turn(request: Request, generated: torch.Tensor) -> list[int]:
    """A row of the output, without the padding that follows its end or its stop."""
    constraint, ids, state = request.constraint, [], request.constraint.start
    for token in (*request.prefill, *generated.tolist()):
        if token not in constraint.allowed(state):
            # The processor stops at a wish with the turn's end, or with the wish's own token.
            is_wish = token == constraint.compiled.end or constraint.compiled.may_be_in_call(token)
            ids += [token] * (is_wish and request.faithful and "num_beams" in request.options.extra)
            break
        ids.append(token)
        if token in request.ends and len(ids) > len(request.prefill):
            break
        state = constraint.step(state, token)
    return ids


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
