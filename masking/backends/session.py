"""Where tokens come from: what every backend offers, whether it runs here or on a server."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from masking.constraint import Constraint
from masking.errors import MaskingError
from masking.prompt.chat import Chat
from masking.tokenizer.vocabulary import Vocabulary
from masking.turn import Event, Progress, Turn

if TYPE_CHECKING:
    from masking.decoding.runner import Runner


class OutOfRoom(MaskingError):
    """A request's `room` is too small for its turn."""

    def __init__(self, message: str = "The context window leaves no room for this turn.") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Request:
    """One turn to write.

    Attributes:
        prompt: the whole context, through the assistant header.
        room: the most ids that the turn may have, prefill included. If that is what cuts it off,
            `OutOfRoom` is raised in place of the `Turn`.
        streamed: whether events are read as they come. If not, a backend may hold them back, so
            that it can retry a reply that breaks off.
        head: under focus, how many of the prompt's ids are the system text and the tools. The ids
            after them are the history, which doesn't depend on the list of tools.
        reread: where the latest user's message stands in the prompt.
        system: with a head, lets a `Local` serve this request from a history that another session
            computed under another head, if that had this same system text. With None, whatever
            comes from the store is exact.
    """

    prompt: Sequence[int]
    constraint: Constraint
    room: int | None = None
    streamed: bool = False
    head: int | None = None
    reread: range = range(0)
    system: str | None = None

    def fit(self, limit: int, prefill: int) -> int:
        """A limit on the new tokens after a prefill of this length, lowered to the room."""
        if self.room is not None and self.room <= prefill:
            raise OutOfRoom
        return limit if self.room is None else min(limit, self.room - prefill)

    def check_room(self, turn: Turn, limit: int, prefill: int) -> None:
        """Refuse a turn that the room cut off before the caller's own limit would have."""
        if turn.finish == "length" and self.fit(limit, prefill) < limit:
            raise OutOfRoom


class Session(ABC):
    """One conversation's access to a model, and the cache that goes with it.

    A session is always handed the whole context and works out for itself how much of that it
    has cached. So a failed step or a rewritten history can cost time, but never correctness.
    """

    @property
    @abstractmethod
    def window(self) -> int | None:
        """The most tokens that the model can attend to, if it says. A server has to be asked."""

    @property
    def known_window(self) -> int | None:
        """`window`, or None if it would have to be asked for."""
        return self.window

    @property
    def splices(self) -> bool:
        """Whether a change of head keeps the history's cache. If not, each head has its own."""
        return False

    @abstractmethod
    def work(self, request: Request, /, **keywords: Any) -> Generator[Event | Progress, None, None]:
        """`stream`, with a `Progress` between short pieces of work. It can be closed at any."""

    def stream(self, request: Request, /, **keywords: Any) -> Iterator[Event]:
        """The events of one turn. Bad options are refused here, and not at the first event."""
        events = self.work(request, **keywords)
        return (event for event in events if not isinstance(event, Progress))

    @abstractmethod
    def generate(self, requests: Sequence[Request], /, **keywords: Any) -> list[Turn]:
        """`num_return_sequences` turns for each request, in the order A A B B."""

    @abstractmethod
    def mark(self, ids: Sequence[int], head: int | None = None) -> None:
        """Note that this prefix of the context should be kept, to fork from or to return to."""

    @abstractmethod
    def fork(self, ids: Sequence[int], key: str, head: int | None = None) -> Session:
        """An independent session, named `key`, that starts with what is cached of `ids`."""


class Backend(Protocol):
    """A model, shared by any number of sessions."""

    def session(self, chat: Chat, vocabulary: Vocabulary, key: str | None) -> Session:
        """A session for the conversation named `key`, or with None for a single call."""

    def runner(self) -> Runner:
        """The model with an empty cache, to read its logits."""
