"""The runner of a transformers model."""

from __future__ import annotations

import copy
import inspect
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from masking.decoding.runner import Flags, Ints, Runner
from masking.errors import MaskingError


class KVCache(Runner):
    """A model with a `DynamicCache`, and a record of which ids that holds."""

    def __init__(self, model: Any) -> None:
        core = language_model(model)
        self.model = model
        self.past: Any = DynamicCache(config=core.config)
        self.ids = [[]]
        self._takes = set(inspect.signature(core.forward).parameters)
        self.width = core.config.get_text_config().vocab_size
        self.croppable = all(map(_is_plain, self.past.layers))
        self.ragged = (
            self.croppable and "position_ids" in self._takes and core.is_backend_compatible()
        )
        attention = core.config.get_text_config()._attn_implementation
        self.takes_trees = self.ragged and attention in ("sdpa", "eager")  # They take any mask.
        # transformers' Mamba-1 scan silently drops the cached state when given several tokens.
        self._stepwise = not self.croppable and any(hasattr(m, "dt_proj") for m in core.modules())
        self._held = np.ones((1, 0), dtype=bool)  # [row, column]: False in padding and gaps.
        self._checkpoints: dict[int, dict[int, Any]] = {}
        self._torn = False  # A pass was interrupted, so the layers may disagree.
        self.checkpoint()

    @property
    def device(self) -> torch.device:
        """Where inputs go. A model with offloaded weights fetches them from the CPU itself."""
        device: torch.device = self.model.device
        return torch.device("cpu") if device.type == "meta" else device

    def feed(
        self, chunks: Sequence[Sequence[int]], keep: int, extras: Sequence[Ints] = ()
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        shape = (len(chunks), max(map(len, chunks)))
        if self._stepwise and self._held.size and shape[1] > 1:
            return self._feed_stepwise(chunks, keep, extras)
        ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        real = np.zeros(shape, dtype=bool)
        for row, (chunk, before) in enumerate(zip(chunks, self.ids, strict=True)):
            columns = slice(shape[1] - len(chunk), None)
            ids[row, columns], real[row, columns] = chunk, True
            positions[row, columns] = np.arange(len(before), len(before) + len(chunk))
        held = np.concatenate([self._held, real], axis=1)
        inputs = {"input_ids": ids, "position_ids": positions}
        # A model without attention needs to know of padding only while it is fed that padding.
        if not (real if all(self.past.is_linear) else held).all():
            inputs["attention_mask"] = held.astype(np.int64)
        sent = _upload([*inputs.values(), *extras], self.device)
        self._torn = True
        logits = self._forward(dict(zip(inputs, sent, strict=False)), keep)
        self._held = held
        for before, chunk in zip(self.ids, chunks, strict=True):
            before.extend(chunk)
        self._torn = False
        return logits, sent[len(inputs) :]

    def score_tree(self, ids: Sequence[int], sees: Flags, keep: int) -> torch.Tensor:
        length, dtype = len(self.ids[0]), self.model.dtype
        hidden = torch.from_numpy(np.pad(~sees, ((0, 0), (length, 0))))
        inputs = {
            "input_ids": torch.tensor([ids]),
            "position_ids": torch.from_numpy(length + sees.sum(axis=1) - 1)[None],
            "attention_mask": hidden[None, None].to(dtype) * torch.finfo(dtype).min,
        }
        logits = self._forward({name: t.to(self.device) for name, t in inputs.items()}, keep)
        self.rewind(length)
        return logits[0]

    @torch.no_grad()
    def _forward(self, inputs: dict[str, torch.Tensor], keep: int) -> torch.Tensor:
        """Call the model, and leave the record of what the cache holds to the caller."""
        keywords: dict[str, Any] = {**inputs, "logits_to_keep": keep}
        for name in {"position_ids", "logits_to_keep"} - self._takes:
            del keywords[name]
        logits: torch.Tensor = self.model(**keywords, cache=self.past, use_cache=True).logits
        # A model that is spread over devices may answer from another one than it is fed on.
        return logits[:, -keep:].to(self.device)

    def select(self, rows: Sequence[int]) -> None:
        if self._held.size:
            self.past.reorder_cache(torch.tensor(rows, device=self.device))
        self.ids = [list(self.ids[row]) for row in rows]
        self._held = self._held[list(rows)]

    def take_back(self, lengths: Sequence[int]) -> None:
        if all(len(ids) <= length for ids, length in zip(self.ids, lengths, strict=True)):
            return
        for held, ids, length in zip(self._held, self.ids, lengths, strict=True):
            del ids[length:]
            held[np.flatnonzero(held)[length:]] = False
        self._crop(int(np.flatnonzero(self._held.any(axis=0))[-1]) + 1)

    def rewind(self, length: int) -> None:
        length = min(length, len(self.ids[0]))
        if not self.croppable and (self._torn or length < len(self.ids[0])):
            self._torn = True
            self._checkpoints = {at: kept for at, kept in self._checkpoints.items() if at <= length}
            length = max(self._checkpoints)
            for index, layer in self._checkpoints[length].items():
                self.past.layers[index] = _copy_layer(layer)
        del self.ids[0][length:]
        self._held = np.ones((1, length), dtype=bool)
        self._crop(length)
        self._torn = False

    def checkpoint(self, keeping: set[int] | None = None) -> None:
        older = {
            at: c for at, c in self._checkpoints.items() if keeping is None or at in {0, *keeping}
        }
        layers = enumerate(self.past.layers)
        kept = {index: _copy_layer(layer) for index, layer in layers if not _is_plain(layer)}
        self._checkpoints = {**older, len(self.ids[0]): kept}  # A new dict: branches share the old.

    def branch(self, length: int, row: int = 0) -> KVCache:
        alone = len(self.ids) == 1 and self._held.all()
        if not alone and not self.croppable:
            return KVCache(self.model)
        twin = copy.copy(self)
        twin.past, twin.ids = copy_past(self.past), [self.ids[row][:]]
        if not alone:
            columns = torch.from_numpy(np.flatnonzero(self._held[row]))
            for layer in (layer for layer in twin.past.layers if layer.is_initialized):
                layer.keys = layer.keys[row : row + 1, :, columns]
                layer.values = layer.values[row : row + 1, :, columns]
        twin.rewind(length)
        return twin

    def adopt(self, past: Any, ids: list[list[int]], held: Flags) -> None:
        """Take over a cache that `model.generate` has filled with `ids`, in the `held` columns."""
        self._torn = True
        self.past = past
        self.ids, self._held = ids, held
        self._torn = False

    def _feed_stepwise(
        self, chunks: Sequence[Sequence[int]], keep: int, extras: Sequence[Ints]
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        kept: deque[torch.Tensor] = deque(maxlen=keep)
        for column in zip(*chunks, strict=True):
            logits, sent = self.feed([[token] for token in column], 1, extras)
            kept.append(logits)
        return torch.cat(list(kept), dim=1), sent

    def _crop(self, columns: int) -> None:
        # Not `layer.crop`, which counts from the end: after an interrupt, the layers' ends differ.
        self._held = self._held[:, :columns]
        for layer in filter(_is_plain, self.past.layers):
            if not columns:
                layer.reset()
            elif layer.is_initialized:
                layer.keys = layer.keys[..., :columns, :]
                layer.values = layer.values[..., :columns, :]


def copy_past(past: Any) -> Any:
    """A transformers cache that can be fed without changing `past`."""
    twin = copy.copy(past)
    twin.layers = [_copy_layer(layer) for layer in past.layers]
    return twin


def is_plain(past: Any) -> bool:
    """Whether a transformers cache is nothing but every token's keys and values."""
    return type(past) is DynamicCache and not past.offloading and all(map(_is_plain, past.layers))


def language_model(model: Any) -> Any:
    """The transformers model itself, inside a wrapper such as PEFT's or `torch.compile`'s."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    core: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if core is None or not core.can_generate():
        raise MaskingError(
            f"This needs a local language model, not a {type(model).__name__}. "
            "Load one with transformers.AutoModelForCausalLM.from_pretrained(name)."
        )
    own_state = core.config.model_type == "recurrent_gemma"  # It keeps that in its modules.
    if own_state or core.config.is_encoder_decoder or not core._supports_default_dynamic_cache():
        raise MaskingError(
            f"{type(core).__name__} doesn't use transformers' decoder cache. "
            "Use model.generate(..., logits_processor=[mask.processor(choice)]) with it."
        )
    return core


def _is_plain(layer: Any) -> bool:
    return type(layer) is DynamicLayer


def _copy_layer(layer: Any) -> Any:
    """Layers replace their keys and values, so those are shared. Other states change in place."""
    if _is_plain(layer):
        return copy.copy(layer)
    shared = [getattr(layer, name, None) for name in ("keys", "values")]
    return copy.deepcopy(layer, {id(tensor): tensor for tensor in shared})


def _upload(arrays: Sequence[Ints], device: torch.device) -> list[torch.Tensor]:
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays])).to(device)
    parts = joined.split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]
