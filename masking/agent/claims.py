"""Which of a turn's calls have been started, so that no copy of a conversation runs one again."""

import os
from collections.abc import Iterable
from pathlib import Path
from uuid import uuid4

from masking.agent.folder import make_folder
from masking.errors import MaskingError


class Claims:
    """A call is claimed before it runs, by its position in the turn. Only the first claim holds.

    Forks share this object. Once the turn is in a saved file, other processes may load it too, so
    each claim also creates an empty file in `folder`.

    Attributes:
        turn: a random name for the turn. Call ids recur from one conversation to the next.
    """

    def __init__(
        self, turn: str | None = None, taken: Iterable[int] = (), folder: Path | None = None
    ) -> None:
        self.turn, self.folder = turn or uuid4().hex, folder
        self._owners: dict[int, object] = dict.fromkeys(taken)

    @property
    def taken(self) -> list[int]:
        """The claims that were made here, or that the saved file listed."""
        return sorted(self._owners)

    def is_taken(self, at: int) -> bool:
        return at in self._owners or bool(self.folder and os.path.exists(self._file(at)))

    def take(self, at: int) -> bool:
        """Whether the caller is the first, and so may run the call."""
        owner = object()
        if self._owners.setdefault(at, owner) is not owner:
            return False
        if self.folder is None or not os.path.isdir(self.folder.parent):  # Then no save is left.
            return True
        try:
            make_folder(self.folder)
            try:
                self._file(at).touch(0o600, exist_ok=False)
            except FileExistsError:
                return False
        except OSError as error:
            del self._owners[at]
            raise MaskingError(
                f"Can't note in {self.folder} that a pending call has started: {error.strerror}. "
                "Load the conversation from a folder that you can write to."
            ) from None
        return True

    def _file(self, at: int) -> Path:
        assert self.folder
        return self.folder / f"{self.turn}-{at}"
