"""Making any model say what a script says, through its real forward pass and KV cache."""

from collections.abc import Sequence
from typing import Any

from masking import ToolMask
from masking.mask import parts_of

_LEAD = 1e4  # Far above any logit, and far from overflow.


class Script:
    """Steers `model` to write `turns[n]` as the context's n-th assistant turn.

    Attributes:
        fed: how many tokens have gone into the model.
        turn: if set, the index of the turn to write. Focus needs it: a splice adds past turns to
            the cache without a forward pass, and so they can't be counted.
    """

    def __init__(self, model: Any, mask: ToolMask, turns: Sequence[str]) -> None:
        self.fed = 0
        self.turn: int | None = None
        self._turns, parts = turns, parts_of(mask)
        self._vocabulary, self._end = parts.vocabulary, parts.compiled.end
        self._header = _as_text(parts.chat.header("user")).lstrip(_as_text(self._encode("\n")))
        self._hook = model.register_forward_hook(self._steer, with_kwargs=True)

    def remove(self) -> None:
        """Give the model its own mind back."""
        self._hook.remove()

    def _steer(self, model: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        new, cache = kwargs["input_ids"][0].tolist(), kwargs["cache"]
        self.fed += len(new)
        # The ids ride on the cache, so that they follow it through forks and rewinds.
        before = cache.get_seq_length() - len(new)
        held = getattr(cache, "scripted_ids", "")[:before].ljust(before, "\0")
        seen = cache.scripted_ids = held + _as_text(new)
        if not (headers := seen.count(self._header)):
            return
        turn = headers - 1 if self.turn is None else self.turn
        text = self._turns[turn % len(self._turns)].encode()
        said = [ord(c) for c in seen.rpartition(self._header)[2]]
        for back in range(min(output.logits.shape[1], len(said) + 1)):
            so_far = self._vocabulary.decode(said[: len(said) - back])
            output.logits[0, -1 - back, self._next(text, so_far)] = _LEAD

    def _next(self, text: bytes, so_far: bytes) -> int:
        """The tokenizer's own next token, or the first of the rest where the mask split it anew."""
        vocabulary, length = self._vocabulary, 0
        for token in vocabulary.encode(text):
            if length >= len(so_far):
                break
            length += len(vocabulary.pieces[token])
        else:
            token = self._end
        return token if length == len(so_far) else self._first(text[len(so_far) :])

    def _first(self, rest: bytes) -> int:
        return self._vocabulary.encode(rest)[0] if rest else self._end

    def _encode(self, text: str) -> list[int]:
        return self._vocabulary.encode(text.encode())


def _as_text(ids: Sequence[int]) -> str:
    """One character an id, since strings can be searched quickly."""
    return "".join(map(chr, ids))
