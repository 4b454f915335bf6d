"""Run many greedy decodings at once, computing every shared token only once.

The arms of a case share a catalog, most share a prompt, and those agree until a mask first
overrules the model. So the unit of work here is a token in its context, not a sequence: each has
one slot in a pool of keys and values, and attends to the slots of the tokens before it.
"""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface, DynamicCache, DynamicLayer, PreTrainedModel

Ints: TypeAlias = NDArray[np.int64]
Key = TypeVar("Key")

_ATTENTION = "shared_prefix"
_BLOCK = 24  # Rows that attend together. Fewer waste less on each other's slots, but gather more.
_CHUNK = 480  # Prompt tokens in one forward pass.


class Rewind(NamedTuple):
    """A next token that follows only the first `length` of a decoder's earlier ones."""

    length: int
    token: int


class Decoder(Protocol):
    """One sequence, which picks its own tokens."""

    prompt: list[int]

    def advance(self, logits: Tensor) -> int | Rewind | None:
        """The next token, or None to stop. `logits` is shared, and must not be changed."""


Job: TypeAlias = tuple[Key, Sequence[Decoder]]


def decode(model: PreTrainedModel, jobs: Iterable[Job[Key]], width: int) -> Iterator[Key]:
    """Run each job's decoders to their end, `width` jobs at a time, and yield its key then."""
    layers = DynamicCache(config=model.config).layers
    plain = all(type(layer) is DynamicLayer for layer in layers)
    if plain and model.config._attn_implementation == "sdpa":
        return _Pool(model).decode(iter(jobs), width)
    return decode_in_turn(model, jobs)


@torch.inference_mode()
def decode_in_turn(model: PreTrainedModel, jobs: Iterable[Job[Key]]) -> Iterator[Key]:
    """`decode` for any model, recurrent and sliding layers included: one sequence at a time."""

    def forward(ids: list[int], cache: Any) -> Any:
        inputs = torch.tensor([ids], device=model.device)
        return model(input_ids=inputs, cache=cache, use_cache=True, logits_to_keep=1)

    for key, decoders in jobs:
        prompts = {tuple(decoder.prompt) for decoder in decoders}
        prefilled = {prompt: forward(list(prompt), None) for prompt in prompts}
        for decoder in decoders:
            output, fed = deepcopy(prefilled[tuple(decoder.prompt)]), list[int]()
            while (step := decoder.advance(output.logits[0, -1].float().cpu())) is not None:
                length, token = step if isinstance(step, Rewind) else (len(fed), step)
                is_rewound, fed = length < len(fed), [*fed[:length], token]
                start = (decoder.prompt + fed, None) if is_rewound else ([token], output.cache)
                output = forward(*start)
        yield key


def shared_length(a: Sequence[int] | Ints, b: Sequence[int] | Ints) -> int:
    """How many ids `a` and `b` start with in common."""
    length = min(len(a), len(b))
    differ = np.flatnonzero(np.asarray(a[:length]) != np.asarray(b[:length]))
    return int(differ[0]) if len(differ) else length


@dataclass
class _Path:
    """A decoder's place: the slots of what has been computed, and the token that is next."""

    decoder: Decoder
    prompt: Ints
    slots: Ints
    token: int | None


@dataclass
class _Row:
    """A token to compute. Its own slot is the last of those that it attends to."""

    token: int
    slots: Ints


class _Pool:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.capacity = 0
        self.free: list[int] = []
        self.stores: dict[int, list[Tensor]] = {}  # layer: keys and values, [heads, slot, dim]
        self.written = torch.empty(0)
        self.blocks: list[tuple[slice, Tensor, Tensor]] = []

    def decode(self, jobs: Iterator[Job[Key]], width: int) -> Iterator[Key]:
        running: list[tuple[Key, list[_Path]]] = []
        newest: list[_Path] = []  # Outlives its job, so that the next one finds the catalog.
        while True:
            while len(running) < width and (job := next(jobs, None)):
                newest = self._admit(job[1], [*newest, *(p for _, ps in running for p in ps)])
                running.append((job[0], newest))
            if not running:
                return
            self._step([path for _, paths in running for path in paths])
            over = [all(path.token is None for path in paths) for _, paths in running]
            yield from (key for (key, _), done in zip(running, over, strict=True) if done)
            running = [job for job, done in zip(running, over, strict=True) if not done]

    def _admit(self, decoders: Sequence[Decoder], live: list[_Path]) -> list[_Path]:
        """Free all slots but those of `live`, and compute each prompt up to its last token."""
        unused = np.ones(self.capacity, bool)
        for path in live:
            unused[path.slots] = False
        self.free = np.flatnonzero(unused)[::-1].tolist()

        paths: list[_Path] = []
        rows: list[_Row] = []
        for decoder in decoders:
            prompt = np.array(decoder.prompt[:-1], np.int64)
            reusable = (p.slots[: shared_length(prompt, p.prompt)] for p in (*live, *paths))
            reused = max(reusable, key=len, default=prompt[:0])
            slots = np.concatenate([reused, self._allocate(len(prompt) - len(reused))])
            rows += [_Row(prompt[i], slots[: i + 1]) for i in range(len(reused), len(prompt))]
            paths.append(_Path(decoder, prompt, slots, decoder.prompt[-1]))
        for start in range(0, len(rows), _CHUNK):
            self._forward(rows[start : start + _CHUNK], logits_to_keep=1)
        return paths

    def _step(self, paths: list[_Path]) -> None:
        """Compute every path's next token. Paths that still agree share a row."""
        groups: dict[tuple[bytes, int], list[_Path]] = {}
        for path in paths:
            if path.token is not None:
                groups.setdefault((path.slots.tobytes(), path.token), []).append(path)
        order = sorted(groups)  # Rows with a common prefix end up in the same block.
        rows = [_Row(key[1], np.append(groups[key][0].slots, self._allocate(1))) for key in order]
        for key, row, logits in zip(order, rows, self._forward(rows), strict=True):
            for path in groups[key]:
                path.slots, step = row.slots, path.decoder.advance(logits)
                if isinstance(step, Rewind):
                    path.slots, step = row.slots[: len(path.prompt) + 1 + step.length], step.token
                path.token = step

    def _allocate(self, count: int) -> Ints:
        if count > len(self.free):
            grown = self.capacity + max(count, 2048)
            self.free[:0] = range(grown - 1, self.capacity - 1, -1)
            self.capacity = grown
        return np.array([self.free.pop() for _ in range(count)], np.int64)

    @torch.inference_mode()
    def _forward(self, rows: list[_Row], logits_to_keep: int = 0) -> Tensor:
        device = self.model.device
        self.written = torch.tensor([row.slots[-1] for row in rows], device=device)
        spans = [slice(start, start + _BLOCK) for start in range(0, len(rows), _BLOCK)]
        self.blocks = [(span, *self._visible(rows[span])) for span in spans]
        self.model.config._attn_implementation = _ATTENTION
        try:
            logits: Tensor = self.model(
                torch.tensor([[row.token for row in rows]], device=device),
                position_ids=torch.tensor([[len(row.slots) - 1 for row in rows]], device=device),
                use_cache=False,
                logits_to_keep=logits_to_keep,
                pool=self,
            ).logits
        finally:
            self.model.config._attn_implementation = "sdpa"
        return logits[0].float().cpu()

    def _visible(self, rows: list[_Row]) -> tuple[Tensor, Tensor]:
        """The slots that any of `rows` attends to, and each row's additive mask over them."""
        sees = np.zeros((len(rows), self.capacity), bool)
        for seen, row in zip(sees, rows, strict=True):
            seen[row.slots] = True
        slots = np.flatnonzero(sees.any(0))
        bias = torch.where(torch.from_numpy(sees[:, slots]), 0.0, -torch.inf).contiguous()
        device = self.model.device
        return torch.from_numpy(slots).to(device), bias.to(device, self.model.dtype)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store the rows' keys and values, and attend. All are [heads, rows, dim]."""
        stores = self.stores.setdefault(layer, [key[:, :0], value[:, :0]])
        for i, new in enumerate((key, value)):
            if missing := self.capacity - stores[i].shape[1]:
                stores[i] = torch.nn.functional.pad(stores[i], (0, 0, 0, missing))
            stores[i][:, self.written] = new

        outputs = []
        for span, slots, bias in self.blocks:
            keys, values = (store.index_select(1, slots) for store in stores)
            # Query heads that share a key head are stacked as rows. On a CPU, these two products
            # take less than half the time of scaled_dot_product_attention with a mask.
            scores = query[:, span].reshape(len(keys), -1, query.shape[-1]) @ keys.mT
            scores.view(len(query), *bias.shape).add_(bias)
            outputs.append((scores.softmax(-1) @ values).view(len(query), len(bias), -1))
        return torch.cat(outputs, 1)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **options: Any
) -> tuple[Tensor, None]:
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    output = options["pool"].attend(module.layer_idx, query[0] * scaling, key[0], value[0])
    return output.transpose(0, 1)[None].contiguous(), None


AttentionInterface.register(_ATTENTION, _attention)
