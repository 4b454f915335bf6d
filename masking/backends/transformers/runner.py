"""The runner of a transformers model."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Hashable
from statistics import median_high
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch

from masking.backends.transformers.attention import Shortcuts, has_shortcuts
from masking.backends.transformers.batch import BatchCache, can_batch, is_recurrent
from masking.backends.transformers.cache import TorchCache
from masking.backends.transformers.delegate import generate
from masking.backends.transformers.rotation import Rotations, find_rotations
from masking.backends.transformers.traits import Traits, evaluating
from masking.engine.core import Request
from masking.engine.memory import memory_beside
from masking.engine.runner import LONGEST_CHUNK, SHORT_CHUNK, Chunk, Runner, probe_ids

_SHORT_PAST = 512  # Padding of this many tokens costs less than another call of the model.
_LONG_PAST = 256  # To copy fewer tokens costs less than a call of attention for each row.
_SLACK = 2  # For room to grow, padding, a rotated head, and the copy that undoes a draft.
_SHIFT = 1000  # Far enough to tell one rotation from another, and not so far as to round it.
# What the probes have found, by model, since a bare one gets a runner per call.
_splices: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
_rotations: WeakKeyDictionary[Any, Rotations | None] = WeakKeyDictionary()
_probing = Lock()


class TorchRunner(Runner):
    """Padding costs as tokens do, so only chunks of similar width and past share a call."""

    def __init__(self, model: Any, batch_bytes: int | None = None) -> None:
        self.model, self.traits = model, Traits(model)
        self._batch_bytes = batch_bytes
        core, config = self.traits.core, self.traits.core.config.get_text_config()
        self.width, self.capacity = config.vocab_size, self.traits.capacity
        self.short_chunk = SHORT_CHUNK if self.device.type == "cpu" else LONGEST_CHUNK
        self._takes = set(inspect.signature(core.forward).parameters)
        empty = self.new_cache()
        self._recurrent = is_recurrent(empty.past)
        self._batches = can_batch(empty.past) and not self.traits.reads_whole_input
        # Whether a token's position is what we say, and not the column that it stands in.
        self._takes_positions = "position_ids" in self._takes and core.is_backend_compatible()
        # Padding would move such a model's tokens in its table, or change their temperature.
        self._reads_columns = getattr(config, "attn_temperature_tuning", False) or bool(
            self.capacity and "position_ids" not in self._takes
        )
        # Under a rotation that follows the length, the longest row would set that of all.
        rescales = self.traits.long_after or self.traits.drifts_after
        self.generates_batches = not (self._reads_columns or rescales)
        attention = config._attn_implementation
        self.takes_trees = (
            empty.croppable
            and self._takes_positions
            and attention in ("sdpa", "eager")
            and not (self.traits.long_after or self.traits.reads_whole_input)
        )
        # transformers' Mamba-1 scan silently drops the cached state when given several tokens.
        self.stepwise = self._recurrent and any(hasattr(m, "dt_proj") for m in core.modules())
        is_sdpa = core.is_backend_compatible() and attention == "sdpa"
        self._takes_shortcuts = is_sdpa and "kwargs" in self._takes
        # A convolution may follow attention, and a looped model has more caches than layers.
        layers = len(empty.past.layers)
        is_simple = self._batches and not self._recurrent and layers == config.num_hidden_layers
        self._last_layer = (config, layers - 1) if is_simple else None
        # Until a pass shows what a cache takes, each head is taken to have keys of its own.
        hidden = getattr(config, "hidden_size", 0)
        self._sizes: tuple[int, int] = 0, 2 * layers * hidden * core.dtype.itemsize
        self._is_measured = False

    @property
    def device(self) -> torch.device:
        """Where inputs go. A model with offloaded weights fetches them from the CPU itself."""
        device: torch.device = self.model.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def _is_ragged(self) -> bool:
        """Whether attention takes its shortcuts, and so can read each row's past where it lies."""
        return self._takes_shortcuts and self.model.device.type == "cpu" and has_shortcuts()

    def new_cache(self, head: int | None = None) -> TorchCache:
        return TorchCache(self.traits, head)

    def spare_bytes(self) -> int:
        if self.device.type in ("cuda", "xpu"):  # Other devices share the machine's memory.
            gpu, device = torch.get_device_module(self.device), self.device
            cached = gpu.memory_reserved(device) - gpu.memory_allocated(device)
            return int(gpu.mem_get_info(device)[0] + cached)
        return memory_beside(self.traits.core.get_memory_footprint())

    def reach(self, cache: TorchCache, total: int, most: int) -> int:  # type: ignore[override]
        if self.traits.reads_whole_input or (self.stepwise and not cache.ids):
            return total
        length = super().reach(cache, total, most)
        # What is computed short of LongRoPE's threshold would be computed again beyond it.
        crosses = self.traits.rotation_changes(length, total)
        return (self.traits.long_after or 0) + 1 if crosses else length

    def fits(self, lengths: list[int]) -> bool:
        if self._batch_bytes is None:
            self._batch_bytes = self.spare_bytes() // 4
        fixed, per_token = self._sizes
        return _SLACK * (fixed * len(lengths) + per_token * sum(lengths)) <= self._batch_bytes

    def shared_width(self, widths: list[int]) -> int:
        if not self._recurrent:
            return median_high(widths)
        # Each width takes a call of its own, and a draft is the less likely the longer it is.
        cuts = ([min(one, most) for one in widths] for most in sorted(set(widths)))
        return max(max(cuts, key=lambda cut: sum(one**0.5 for one in cut) / len(set(cut))))

    def delegates(self, request: Request) -> bool:
        fresh = self.traits.needs_fresh_cache(len(request.prompt) + request.limit)
        return fresh or self.traits.own_generate or bool(request.options.extra)

    def generate(
        self, requests: list[Request], caches: list[TorchCache]
    ) -> tuple[list[list[int]], bool]:
        longest = max(len(request.prompt) + request.limit for request in requests)
        fresh = self.traits.needs_fresh_cache(longest)
        # Copies would take over keys that were rotated for the end of their turn.
        fresh |= bool(requests[1:]) and self.traits.rotation_changes(0, longest)
        turns = generate(self, self.model, self.device, requests, None if fresh else caches)
        self._measure(caches[0])
        return turns

    def score_tree(
        self, cache: TorchCache, ids: list[int], sees: npt.NDArray[np.bool_], keep: int
    ) -> torch.Tensor:
        self.check_length(len(cache) + int(sees.sum(axis=1).max()))
        hidden, dtype = torch.from_numpy(np.pad(~sees, ((0, 0), (len(cache), 0)))), self.model.dtype
        inputs = {
            "input_ids": torch.tensor([ids]),
            "position_ids": torch.from_numpy(len(cache) + sees.sum(axis=1) - 1)[None],
            "attention_mask": hidden[None, None].to(dtype) * torch.finfo(dtype).min,
        }
        return self._call(inputs, keep, cache=cache.fork().past, use_cache=True)[0]

    def _forward(self, chunks: list[Chunk]) -> list[torch.Tensor]:
        widest = max((len(ids) for _, ids, keep in chunks if keep), default=0)
        groups: dict[Hashable, list[Chunk]] = defaultdict(list)
        by_length = sorted(chunks, key=lambda chunk: -len(chunk.cache))
        for chunk in by_length:
            groups[self._group(chunk, widest, len(by_length[0].cache))].append(chunk)
        logits: dict[int, torch.Tensor] = {}
        for group in groups.values():
            logits |= zip((id(chunk) for chunk in group), self._run(group), strict=True)
        self._measure(chunks[0].cache)
        return [logits[id(chunk)] for chunk in chunks]

    def _measure(self, cache: TorchCache) -> None:
        if not self._is_measured and any(sizes := cache.sizes()):
            self._sizes, self._is_measured = sizes, True

    def _group(self, chunk: Chunk, widest_decoding: int, longest: int) -> Hashable:
        """Chunks with the same value can share a call."""
        cache, width, traits = chunk.cache, len(chunk.ids), self.traits
        end = len(cache) + width
        alone = traits.rotation_changes(len(cache), end) or traits.needs_fresh_cache(end)
        if alone or not self._batches or (self._recurrent and not cache.ids):
            return id(chunk)
        size = width if self._recurrent else 0 if width <= widest_decoding else width.bit_length()
        # A past is padded to at most about twice its length, which bounds memory and attention.
        shortfall = ((longest + _SHORT_PAST) // (len(cache) + _SHORT_PAST)).bit_length()
        past = len(cache) if self._reads_columns else 0 if self._is_ragged else shortfall
        return size, past, cache.croppable, traits.rotation_changes(0, end)

    def _run(self, group: list[Chunk]) -> list[torch.Tensor]:
        """The logits of a group, whose longest cache is first."""
        cache, ids, keep = group[0]
        lengths = [len(chunk.cache) for chunk in group]
        if self.traits.reads_whole_input:
            whole = torch.tensor([cache.ids + ids])
            inputs = {"input_ids": whole, "attention_mask": torch.ones_like(whole)}
            return [self._call(inputs, keep)[0] if keep else torch.empty(0)]
        if self.traits.rotation_changes(len(cache), len(cache) + len(ids)):
            return [self._cross_long_rope(cache, ids, keep)]
        if not (self.stepwise and cache.ids):
            return self._pass(group, lengths)
        columns = [
            self._pass(
                [Chunk(c.cache, [c.ids[at]], int(at >= len(ids) - c.keep)) for c in group],
                [length + at for length in lengths],
            )
            for at in range(len(ids))
        ]
        return [torch.cat(row) for row in zip(*columns, strict=True)]

    def _pass(self, chunks: list[Chunk], lengths: list[int]) -> list[torch.Tensor]:
        """One call of the model, on caches of these lengths."""
        widths = [len(chunk.ids) for chunk in chunks]
        columns, past = np.arange(max(widths)), chunks[0].cache.past
        # Padding repeats a row's last id at its position, which the model is sure to have.
        index = np.minimum(columns, np.array(widths)[:, None] - 1)
        starts = [n + chunk.cache.start for n, chunk in zip(lengths, chunks, strict=True)]
        arrays = {
            "input_ids": np.stack([np.take(c.ids, i) for c, i in zip(chunks, index, strict=True)]),
            "position_ids": np.array(starts)[:, None] + index,
        }
        if chunks[1:]:
            ragged = self._is_ragged and lengths[0] >= _LONG_PAST
            past = BatchCache([chunk.cache.past for chunk in chunks], widths, ragged=ragged)
        # A causal model never looks at the padding on the right, so that needs no mask.
        if len(set(lengths)) > 1 and not all(past.is_linear):
            padding = lengths[0] - np.array(lengths)[:, None]
            arrays["attention_mask"] = np.arange(lengths[0] + len(columns)) >= padding
        first = min((len(ids) - keep for _, ids, keep in chunks if keep), default=len(columns) - 1)
        inputs = {name: torch.from_numpy(array).long() for name, array in arrays.items()}
        logits = self._call(inputs, len(columns) - first, cache=past, use_cache=True)
        if chunks[1:]:
            past.hand_back()
        return [
            row[len(ids) - keep - first :][:keep]
            for row, (_, ids, keep) in zip(logits, chunks, strict=True)
        ]

    def _cross_long_rope(self, cache: TorchCache, ids: list[int], keep: int) -> torch.Tensor:
        """As Phi-3's `generate` does, compute all again at the first token past the threshold."""
        whole, threshold = cache.ids + ids, self.traits.long_after or 0
        long, short = min(keep, len(whole) - threshold), []
        if long < keep:
            before = Chunk(cache, whole[len(cache) : threshold], keep - long)
            short = self._pass([before], [len(cache)])
        cache.detach(0)
        cache.checkpoints = {}
        return torch.cat([*short, *self._pass([Chunk(cache, whole, long)], [0])])

    @torch.no_grad()
    def _call(self, inputs: dict[str, torch.Tensor], keep: int, **cache: Any) -> torch.Tensor:
        """The logits of the last `keep` columns: [rows, keep, width]."""
        keywords: dict[str, Any] = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        keywords["logits_to_keep"] = keep
        for name in {"position_ids", "logits_to_keep"} - self._takes:
            keywords.pop(name, None)
        if self._is_ragged:
            keywords["shortcuts"] = Shortcuts(keep, self._last_layer)
        with evaluating(self.model):
            logits: torch.Tensor = self.model(**keywords, **cache).logits
        # A model that is spread over devices may answer from another one than it is fed on.
        return logits[:, -keep:].to(self.device)

    def _sees_only_distances(self) -> bool:
        # A table of positions isn't probed: on a GPU, an index outside it ends the process.
        if not (self.traits.rotary and self._takes_positions) or self.traits.reads_whole_input:
            return False
        with _probing:
            if self.model not in _splices:
                _splices[self.model] = self.new_cache(0).croppable and self._probe_positions()
            self.traits.rotations = _rotations.get(self.model)
            return _splices[self.model]

    def _probe_positions(self) -> bool:
        ids, caches = probe_ids(self.width), dict[int, TorchCache]()

        def logits(start: int) -> torch.Tensor:
            cache = caches[start] = self.new_cache(0)
            cache.start = start
            return self._pass([Chunk(cache, ids, len(ids))], [0])[0].float()

        # Past the window, dynamic RoPE and LongRoPE change their rotation, until a short pass.
        past_window = 2 * (self.traits.window or 2**16)
        try:
            next_to_far, far = logits(past_window + 1), logits(past_window)
            usual, across_zero, _ = logits(0), logits(-len(ids) // 2), logits(_SHIFT)
        except torch.OutOfMemoryError:
            raise
        except (IndexError, RuntimeError, ValueError):
            return False
        here, there = caches[0].past, caches[_SHIFT].past
        _rotations[self.model] = find_rotations(self.traits.core, here, there, _SHIFT)
        scale = usual.nan_to_num(neginf=0).std()

        def distance(a: torch.Tensor, b: torch.Tensor) -> float:
            """NaN if either has one, which fails every comparison."""
            return float(torch.where(a == b, 0, a - b).square().mean().sqrt() / scale)

        tolerance = max(5e-3, torch.finfo(self.model.dtype).eps ** 0.5)
        # Large angles are rounded coarsely, and a shift by one position shows by how much.
        rounding = distance(far, next_to_far) + distance(usual, across_zero) + 1e-6
        return distance(usual, across_zero) <= tolerance and distance(usual, far) <= 4 * rounding
