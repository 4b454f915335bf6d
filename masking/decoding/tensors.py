"""Ids and masks as the tensors that callers pass in and get back."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import BatchEncoding

from masking.constraint.automaton import Constraint
from masking.constraint.tokens import Ids
from masking.errors import MaskingError


def one_sequence(ids: object) -> Ids:
    """A list or tensor of ids as a flat array. A batch of one will do."""
    try:
        array = np.asarray(ids.detach().cpu() if isinstance(ids, torch.Tensor) else ids)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim == 2 and len(array) == 1:
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        found = f"a batch of {len(array)}" if array.ndim == 2 else f"a {type(ids).__name__}"
        raise MaskingError(f"Expected one sequence of token ids, such as out[0], but got {found}.")
    return array.astype(np.intp, copy=False)


def left_padded(rows: Sequence[Sequence[int]], pad: int) -> BatchEncoding:
    width = max(map(len, rows))
    ids = [[*[pad] * (width - len(row)), *row] for row in rows]
    attended = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return BatchEncoding({"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(attended)})


def allowed(ids: Ids, constraint: Constraint) -> torch.Tensor:
    """The mask that each token after the last header met: (tokens, vocabulary)."""
    span, size = constraint.automaton.header.locate(ids), constraint.automaton.vocabulary.size
    flags = np.empty((len(ids) - span.turn, size), np.bool_)
    state = constraint.start_after(span.spill)
    for row, token in zip(flags, ids[span.turn :].tolist(), strict=True):
        row[:] = constraint.allowed(state).to_array(size)
        state = constraint.step(state, token)
    return torch.from_numpy(flags)
