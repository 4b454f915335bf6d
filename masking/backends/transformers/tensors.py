"""Ids and masks as the tensors that callers get back."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import BatchEncoding

from masking.constraint import Constraint, Ids


def left_padded(rows: Sequence[Sequence[int]], pad: int) -> BatchEncoding:
    width = max(map(len, rows))
    ids = [[*[pad] * (width - len(row)), *row] for row in rows]
    attended = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return BatchEncoding({"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(attended)})


def allowed(ids: Ids, constraint: Constraint) -> torch.Tensor:
    """The mask that each token after the last header met: (tokens, vocabulary).

    What follows the end of the turn, such as padding or a template's line break, met no mask.
    """
    span, size = constraint.compiled.header.locate(ids), constraint.compiled.vocabulary.size
    flags = np.ones((len(ids) - span.turn, size), np.bool_)
    state = constraint.start_after(span.spill)
    for row, token in zip(flags, ids[span.turn :].tolist(), strict=True):
        row[:] = constraint.allowed(state).to_array(size)
        if token in constraint.compiled.ends:
            break
        state = constraint.step(state, token)
    return torch.from_numpy(flags)
