"""The log-probabilities of a turn's tokens under the mask, for training."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch

from masking.constraint import Constraint, Ids, TokenSet
from masking.engine.apply import apply_masks
from masking.engine.outputs import id_array
from masking.errors import MaskingError


def logprobs(
    logits: Any, ids: Any, attention_mask: Any, bind: Callable[[int], list[Constraint]], pad: int
) -> torch.Tensor:
    """`ToolMask.logprobs`. `bind` gives a constraint for each of so many rows."""
    if not (isinstance(logits, torch.Tensor) and logits.is_floating_point()):
        raise MaskingError(f"logits must be a tensor such as output.logits, not {logits!r:.60}.")
    given, attended = id_array(ids), id_array(attention_mask)
    if given is None or given.ndim > 2 or not given.size:
        raise MaskingError(f"ids must be a sequence of ids or a padded batch, not {ids!r:.60}.")
    rows = given.reshape(-1, given.shape[-1])
    if attention_mask is not None:
        if attended is None or attended.shape != given.shape:
            raise MaskingError(f"attention_mask must be 0s and 1s of the shape {given.shape}.")
        attended = attended.reshape(rows.shape)
    batched = logits[None] if logits.ndim == 2 else logits
    each = _of_batch(batched, rows, bind(len(rows)), pad, attended)
    return each if given.ndim == 2 else each[0]


def _of_batch(
    logits: torch.Tensor,
    ids: Ids,
    constraints: Sequence[Constraint],
    pad: int,
    attended: Ids | None,
) -> torch.Tensor:
    """For `ids` (rows, length), a column for each id from the start of a row's last turn on."""
    compiled, length = constraints[0].compiled, ids.shape[1]
    spans = [compiled.header.locate(row) for row in ids]
    columns = length - min(span.turn for span in spans)
    _check_shape(logits, ids, columns, compiled.width)
    skipped = length - logits.shape[1]
    places: list[tuple[int, int, int, int]] = []
    masks: list[TokenSet] = []
    for row, (constraint, span) in enumerate(zip(constraints, spans, strict=True)):
        size = length - span.turn if attended is None else _unpadded(attended[row, span.turn :])
        turn = ids[row, span.turn :][:size].tolist()
        where = f"row {row}" if len(ids) > 1 else "the turn"
        for column, allowed in enumerate(_masks(constraint, turn, span.spill, pad, where)):
            if allowed.only is None:  # A forced token has the log-probability 0.
                places.append((row, span.turn + column - 1 - skipped, column, turn[column]))
                masks.append(allowed)
    packed = torch.tensor(places, dtype=torch.long).view(-1, 4).to(logits.device)
    rows, positions, at, tokens = packed.unbind(1)
    scores = logits[rows, positions].to(torch.promote_types(logits.dtype, torch.float32))
    chosen = apply_masks(scores, masks).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    return chosen.new_zeros(len(ids), columns).index_put((rows, at), chosen)


def _unpadded(attended: Ids) -> int:
    return len(attended) if attended.all() else int(attended.argmin())


def _masks(
    constraint: Constraint, turn: list[int], spill: bytes, pad: int, where: str
) -> Iterator[TokenSet]:
    """The mask that each token met, through the end of the turn or up to its padding."""
    states = accumulate(turn, constraint.step, initial=constraint.start_after(spill))
    for at, (token, state) in enumerate(zip(turn, states, strict=False)):
        if token not in (allowed := constraint.allowed(state)):
            if set(turn[at:]) == {pad}:
                return
            raise _banned(constraint, turn[:at], token, where)
        yield allowed
        if token in constraint.compiled.ends:
            return


def _banned(constraint: Constraint, before: list[int], token: int, where: str) -> MaskingError:
    vocabulary = constraint.compiled.vocabulary
    if not 0 <= token < vocabulary.size:
        return MaskingError(f"The tokenizer has no token {token}. Pass input ids, and not labels.")
    written, bad = (vocabulary.decode(ids).decode(errors="replace") for ids in (before, [token]))
    return MaskingError(
        f"The mask doesn't allow {where}, so it has no log-probability: under "
        f"{constraint.choice!r}, the token {bad!r} can't follow {written[-60:]!r}. Pass the choice "
        "that the turn was written under, and sample from a ToolMask with faithful=False."
    )


def _check_shape(logits: torch.Tensor, ids: Ids, columns: int, width: int) -> None:
    """Other lengths are refused, since shifted logits would score each token by its neighbour's."""
    rows, length = ids.shape
    if logits.ndim != 3 or len(logits) != rows or logits.shape[1] not in (length, columns + 1):
        raise MaskingError(
            f"Logits of the shape {tuple(logits.shape)} don't fit {rows} row(s) of {length} ids. "
            "Pass the model's logits for these ids, unshifted: all of them, or those of "
            f"logits_to_keep={columns + 1}, which is the turn with its prefill, and one more."
        )
    if logits.shape[2] < width:
        raise MaskingError(
            f"The logits cover {logits.shape[2]} tokens, but the mask's tokenizer has {width}. "
            "Give the mask the model's own tokenizer."
        )
