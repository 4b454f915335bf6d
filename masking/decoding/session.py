"""One KV cache for a whole conversation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from masking.backends.session import Usage
from masking.decoding.cache import KVCache, shared_length
from masking.decoding.delegate import can_resume
from masking.decoding.generate import one_writer, run
from masking.decoding.loop import Allowance
from masking.decoding.options import Options
from masking.turn import Event, Turn

if TYPE_CHECKING:
    from masking.constraint.automaton import Constraint
    from masking.decoding.writer import Writer

# A conversation promises to compute little more than its context, and a refused guess is computed
# in vain. So guesses may cost this share of the tokens that the session has computed and kept.
_GUESSES = 0.03
# A turn's last few tokens are never fed. They aren't worth a pass of their own to share them.
_WORTH_SHARING = 16


@dataclass
class _Trunk:
    """Context that was forked before it was computed. The first to need it does so for all."""

    ids: list[int]
    cache: KVCache | None = None


class LocalSession:
    """The `Session` of a transformers model."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._cache = KVCache(model)
        self._marks: list[list[int]] = []
        self._trunks: list[_Trunk] = []
        self._spare = 0.0
        self._usage = Usage(0, 0)
        # What a failed turn computed stays cached, and is billed to the turn that uses it.
        self._billed = 0

    @property
    def window(self) -> int | None:
        """The most tokens that the model can attend to, if its config says."""
        return getattr(self._model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def usage(self) -> Usage:
        """What the last completed `stream` spent on its prompt, the prefill apart."""
        return self._usage

    def stream(
        self,
        prompt: Sequence[int],
        constraint: Constraint,
        *,
        prefill: bool = True,
        **keywords: Any,
    ) -> Iterator[Event]:
        """Generate one turn after `prompt`, which ends with the assistant header."""
        options = Options.read(self._model, keywords)
        return self._stream(one_writer(prompt, constraint, prefill, options), options)

    def mark(self, ids: Sequence[int]) -> None:
        """Keep this prefix within reach. A cache that can be cropped has every prefix anyway."""
        if not self._cache.croppable and list(ids) not in self._marks:
            self._marks = sorted([*self._marks, list(ids)], key=len)

    def fork(self, ids: Sequence[int], key: str) -> LocalSession:
        """An independent session that starts with what is cached of `ids`. Nothing is computed."""
        fork = LocalSession(self._model, self._tokenizer)
        fork._cache = self._cache.branch(shared_length(self._cache.ids[0], ids))
        fork._billed = len(fork._cache.ids[0])
        fork._marks = [mark for mark in self._marks if _starts(ids, mark)]
        fork._trunks = [trunk for trunk in self._trunks if _starts(ids, trunk.ids)]
        known = [len(fork._cache.ids[0]), *(len(trunk.ids) for trunk in fork._trunks)]
        if len(ids) - max(known) >= _WORTH_SHARING:
            trunk = _Trunk(list(ids))
            fork._trunks.append(trunk)
            self._trunks = sorted([*self._trunks, trunk], key=lambda trunk: len(trunk.ids))
        return fork

    def _stream(self, writer: Writer, options: Options) -> Iterator[Event]:
        self._cache.check_width(writer.constraint.automaton.width)
        reused = self._catch_up(writer.prompt) if can_resume(options) else 0
        computed = len(writer.prompt) - reused
        allowance = Allowance(self._spare + _GUESSES * computed)
        for _, event in run(self._cache, self._tokenizer, [writer], options, allowance):
            if isinstance(event, Turn):
                self._spare = allowance.tokens + _GUESSES * len(event.ids)
                self._billed = len(self._cache.ids[0])
                self._usage = Usage(computed, reused)
            yield event

    def _catch_up(self, prompt: Sequence[int]) -> int:
        """Bring the cache to a start of `prompt`, and say how much of that was there already."""
        # A cache holds no logits, so even on a full match the last token is fed again.
        self._cache.rewind(min(shared_length(self._cache.ids[0], prompt), len(prompt) - 1))
        self._billed = min(self._billed, len(self._cache.ids[0]))
        trunks = [t for t in self._trunks if len(t.ids) < len(prompt) and _starts(prompt, t.ids)]
        for trunk in trunks:
            if trunk.cache and len(trunk.ids) > len(self._cache.ids[0]):
                self._cache = trunk.cache.branch(len(trunk.ids))
                self._billed = len(trunk.ids)
        # If this turn fails, the cache comes back to here.
        self._cache.keep_checkpoints({len(mark) for mark in self._marks})
        self._cache.checkpoint()
        for trunk in trunks:
            self._pass_marks(prompt, len(trunk.ids))
            self._advance(prompt, len(trunk.ids))
            trunk.cache = trunk.cache or self._cache.branch(len(trunk.ids))
        self._trunks = []
        self._pass_marks(prompt, len(prompt) - 1)
        return self._billed

    def _pass_marks(self, prompt: Sequence[int], end: int) -> None:
        for mark in self._marks:
            if len(self._cache.ids[0]) < len(mark) <= end and _starts(prompt, mark):
                self._advance(prompt, len(mark))

    def _advance(self, prompt: Sequence[int], end: int) -> None:
        if unfed := prompt[len(self._cache.ids[0]) : end]:
            self._cache.score(unfed)
            self._cache.checkpoint()


def _starts(ids: Sequence[int], prefix: Sequence[int]) -> bool:
    return shared_length(ids, prefix) == len(prefix)
