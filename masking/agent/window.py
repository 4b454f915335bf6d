"""Keeping a context within what the model can attend to."""

from dataclasses import dataclass

from masking.engine.builder import window_of
from masking.engine.core import Backend
from masking.engine.options import DEFAULT_LIMIT
from masking.errors import MaskingError, check_count, too_many_tools
from masking.prompt.transcript import Transcript
from masking.tokenizer.vocabulary import Vocabulary

_SHORTEST_TURN = 16  # Room for a header and a few words.


@dataclass(frozen=True)
class Window:
    """The model's window, or a smaller one that the user asked for."""

    asked: int | None
    compacts: bool
    """Whether `compact` is a way out."""
    backend: Backend

    def __post_init__(self) -> None:
        if self.asked is not None:
            check_count("window", self.asked, 1)

    @property
    def size(self) -> int | None:
        return window_of(self.backend, self.asked)

    def is_nearly_full(self, used: int) -> bool:
        """Whether it is time to compact."""
        return self.size is not None and used > self.size * 0.8

    def is_cramped(self, used: int) -> bool:
        """Whether a turn of ordinary length might not fit."""
        return self.size is not None and self.size - used < min(self.size // 10, DEFAULT_LIMIT)

    def is_worth_compacting(self, before: int, after: int) -> bool:
        """Each compaction costs the cache, so one that frees little waits until it must be."""
        return self.is_cramped(before) or before - after >= (self.size or 0) // 10

    def admit(self, used: int, more: int) -> None:
        """Refuse a message after which no step could be taken: it could never be taken back."""
        if self.size is not None and used + more + _SHORTEST_TURN > self.size:
            raise self._too_long(used, f"{more:,} tokens")

    def admit_text(self, used: int, text: str, vocabulary: Vocabulary) -> None:
        """Refuse, without the time that encoding takes, a text that can't fit however it splits."""
        size, pieces = self.size, vocabulary.pieces
        if size is not None and len(text) > size and len(text) > size * max(map(len, pieces)):
            raise self._too_long(used, f"{len(text):,} characters")

    def admit_list(self, new: Transcript, old: Transcript) -> None:
        """Refuse a longer list of tools that leaves no room for a step."""
        if self.size is None or new.head <= old.head or new.length + _SHORTEST_TURN <= self.size:
            return
        if new.listed is None:
            raise MaskingError(
                f"This catalog takes {new.head:,} tokens, which beside a history of "
                f"{new.length - new.head:,} leaves no room in a window of {self.size:,}. "
                "Make the mask with focus=True, to list only the tools that a step allows."
            )
        raise too_many_tools(len(new.listed), new.head, new.length - new.head, self.size)

    def full(self, used: int) -> MaskingError:
        return MaskingError(
            f"The context window is full: {used:,} of its {self.size:,} tokens are used, which "
            f"leaves no room for this turn. {self._way_out}."
        )

    def _too_long(self, used: int, amount: str) -> MaskingError:
        return MaskingError(
            f"The context window is too full for {amount} more: {used:,} of its {self.size:,} "
            f"tokens are used. {self._way_out}, or pass less text."
        )

    @property
    def _way_out(self) -> str:
        if self.compacts:
            return "Call compact(), and if that frees too little, fork from an earlier breakpoint"
        return "Fork from an earlier breakpoint, or start with a workspace and use compact()"
