"""What the parts of generation pass to each other: a request, an engine and a back end."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self, TypeAlias

from masking.choice import ChoiceLike, as_choice
from masking.constraint import CompiledCatalog, Constraint, Parser
from masking.engine.options import Options
from masking.prompt.chat import Chat, Variables
from masking.prompt.messages import Message
from masking.prompt.transcript import Transcript
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Catalog
from masking.tools.deferred import available, loaded_by
from masking.turn import Event, Logprob, Turn


@dataclass(frozen=True)
class MaskParts:
    """The insides of a `ToolMask`: `chat` writes prompts, and `compiled` makes constraints."""

    tokenizer: Any
    chat: Chat
    compiled: CompiledCatalog
    focus: bool
    faithful: bool

    @property
    def catalog(self) -> Catalog:
        return self.compiled.catalog

    @property
    def vocabulary(self) -> Vocabulary:
        return self.compiled.vocabulary

    def bind(self, choice: ChoiceLike, template_kwargs: Variables = None) -> Constraint:
        """A choice's constraint. If it doesn't say whether to think, the template does."""
        choice = as_choice(choice)
        if choice.leaves_think_open:
            think = self.chat.thinks(choice.mode, template_kwargs)
            # So that binding a constraint's own choice once more gives that constraint.
            if think or self.chat.thinks(choice.mode, None):
                choice = choice.with_default_think(think)
        return self.compiled.bind(choice)

    def bind_after(
        self,
        history: list[Message] | Transcript,
        choice: ChoiceLike,
        template_kwargs: Variables = None,
    ) -> Constraint:
        """`bind`, less the deferred tools that this history hasn't loaded."""
        if not self.catalog.deferred:
            return self.bind(choice, template_kwargs)
        messages = history.messages() if isinstance(history, Transcript) else history
        loaded = loaded_by(self.catalog, messages)
        return self.bind(available(self.catalog, as_choice(choice), loaded), template_kwargs)

    def keeps(self, listed: frozenset[str] | None) -> frozenset[str] | None:
        """Under focus, those of a conversation's listed tools that are in this catalog."""
        return frozenset(listed or ()).intersection(self.catalog.names) if self.focus else None


@dataclass
class Pin:
    """Keeps one entry of a `PrefixCache` for whoever holds the pin, whatever the budget."""

    entry: Any = None


@dataclass(frozen=True)
class CacheKey:
    """Which cached prefixes a request may use, and how its own is kept.

    Attributes:
        salt: only requests with the same salt share anything.
        route: names the conversation to a server's router.
        pin: a conversation's own entry, which this request's replaces. With one, only that
            history is spliced. Without, any that has the same ids may be.
        fork_pin: the entry that a conversation shares with its forks.
        keep: whether its whole context is kept, and not only what it shares with others.
        checkpoints: the lengths at which a cache that can't be cropped keeps its state.
        branches: those at which other conversations may part from this one: before and after the
            tools.
        head: how many ids stand up to the end of the tools, if a history that was computed under
            another list may be spliced behind them.
        tail: how many ids of system text follow the head. They are spliced with the history.
        system: all else that is in the head, such as the system text. Such a history must share it.
        reread: the user's latest message, which is never spliced.
    """

    salt: str | None = None
    route: str | None = None
    pin: Pin | None = None
    fork_pin: Pin | None = None
    keep: bool = True
    checkpoints: tuple[int, ...] = ()
    branches: tuple[int, ...] = ()
    head: int | None = None
    tail: int = 0
    system: str = ""
    reread: range = range(0)


@dataclass
class DraftBudget:
    """How many more tokens may be computed in vain, for drafts that the model refuses."""

    tokens: float = math.inf


@dataclass(frozen=True, eq=False)
class Request:
    """One turn to write. `build_requests` makes it.

    Attributes:
        prompt: the whole context, through the assistant header.
        prefill: the ids that the turn starts with.
        limit: the most ids that the turn may have, prefill included.
        clipped: whether the window set that limit, and not the caller.
        copy: which of several samples of the same turn this is.
        streamed: whether events are read as they come. If not, an engine may hold them back, so
            that it can retry a reply that breaks off.
        used_ids: the call ids in the history, which new calls must not repeat.
        faithful: whether a call is rejected where the mask would change what it does.
        said: gives the user's latest message.
    """

    prompt: list[int]
    constraint: Constraint
    options: Options
    key: CacheKey
    prefill: tuple[int, ...]
    limit: int
    clipped: bool = False
    copy: int = 0
    streamed: bool = False
    used_ids: frozenset[str] = frozenset()
    faithful: bool = False
    said: Callable[[], str] = str
    draft_budget: DraftBudget = field(default_factory=DraftBudget)

    @property
    def seed(self) -> int | None:
        return None if self.options.seed is None else self.options.seed + self.copy

    @property
    def ends(self) -> frozenset[int]:
        """The tokens that end the turn."""
        return self.constraint.compiled.ends.union(self.options.eos_token_id)

    def copies(self, count: int) -> list[Self]:
        """So many requests for this same turn, each with a seed of its own."""
        return [replace(self, copy=copy) for copy in range(count)]

    def parser(self) -> Parser:
        return self.constraint.parser(len(self.prompt), used_ids=self.used_ids)


@dataclass(frozen=True)
class Progress:
    """An engine has taken a step, and has read `done` of the prompt's `total` tokens."""

    done: int
    total: int
    logprobs: Sequence[Logprob] = field(default=(), compare=False, repr=False)
    """Under that option, those of the turn so far. They hold until the next step."""


Output: TypeAlias = tuple[Request, Event | Progress | Exception]
"""A request's last output is its `Turn`, or the exception that ended it."""


class Engine(ABC):
    """Turns requests into events.

    One thread calls `step`. Any thread may call `add` and `abort`.

    Args:
        max_running: how many requests run at once. The others wait in line.
    """

    def __init__(self, max_running: int) -> None:
        self.max_running = max_running
        self.requests: dict[Request, Any] = {}  # Running or waiting, in the order that they came.

    def add(self, request: Request) -> None:
        """Have a request join at the next step that has room for it."""
        self.requests[request] = None

    def abort(self, request: Request) -> None:
        """Have a request leave before the next step."""
        self.requests.pop(request, None)

    @abstractmethod
    def step(self) -> list[Output]:
        """Advance all running requests. One that fails doesn't disturb the others."""

    def run(
        self, requests: Iterable[Request]
    ) -> Generator[tuple[Request, Event | Progress], None, None]:
        """Run these requests to their end. A failure, or closing this, aborts them all.

        Each is taken from `requests` only when it is next in line. Those that start with the same
        ids compute them once if they follow each other.
        """
        coming = iter(requests)
        try:
            while True:
                for request in islice(coming, max(0, self.max_running + 1 - len(self.requests))):
                    self.add(request)
                if not self.requests:
                    return
                for request, event in self.step():
                    if isinstance(event, Exception):
                        raise event
                    yield request, event
        finally:
            for request in list(self.requests):
                self.abort(request)

    def turns(self, indexed: Iterable[tuple[int, Request]]) -> list[Turn]:
        """`run`, for just the turns, in the order of their indices. No finished request is kept."""
        indices: dict[Request, int] = {}
        turns: dict[int, Turn] = {}

        def noted() -> Iterator[Request]:
            for index, request in indexed:
                indices[request] = index
                yield request

        for request, event in self.run(noted()):
            if isinstance(event, Turn):
                turns[indices.pop(request)] = event
        return [turns[index] for index in sorted(turns)]


class Backend(ABC):
    """A model that engines run on: a `Local`, a `LlamaCpp` or a `Server`.

    Attributes:
        window: the most tokens in a context, if that is known. A server's is known after `accept`.
        prefills_calls: whether a turn can start in the middle of a call.
        keeps_prefixes: whether this process keeps what one call computed for the next.
    """

    window: int | None = None
    prefills_calls = True
    keeps_prefixes = False

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The model's own generation options."""
        return {}

    @property
    def name(self) -> str:
        """The model's name or path. Empty if it has none."""
        return ""

    def identity(self) -> str:
        """Text that differs for another model, by its weights where those can be read."""
        return self.name

    @abstractmethod
    def check(self, options: Options) -> None:
        """Refuse options that it can't honour."""

    @abstractmethod
    def accept(self, mask: MaskParts) -> None:
        """Refuse a mask that was made for another tokenizer."""

    @abstractmethod
    def engine(self, *, max_running: int | None = None, short_steps: bool = False) -> Engine:
        """A new, empty engine. All engines of a back end share its passes and its prefix cache.

        Args:
            short_steps: read a long prompt in small chunks. That is a little slower, but lets the
                caller show progress, cancel, or serve other requests meanwhile.
        """

    def can_splice(self) -> bool:
        """Whether a history's cache can be kept under another list of tools."""
        return False
