"""A long run on one KV cache."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from masking.agent import loop, saved
from masking.agent.answers import answer, refuse_while_owed
from masking.agent.compaction import compact
from masking.agent.history import as_json, begin
from masking.agent.observations import Variation
from masking.agent.policy import Chooser, Policy, as_policy
from masking.agent.stats import Compaction, Stats, total
from masking.agent.step import take_step
from masking.agent.window import Window
from masking.agent.workspace import Workspace, as_workspace
from masking.choice import ChoiceLike
from masking.errors import MaskingError, did_you_mean
from masking.prompt.messages import normalise
from masking.prompt.transcript import SYSTEM, Context, Entry, Part, Piece, Role
from masking.turn import Event, ToolCall, Turn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from masking.backends.remote.server import Server
    from masking.mask import ToolMask


class Conversation:
    """A context that only grows, so that the model computes each of its tokens once.

    Whatever raises leaves the conversation as it was. Use one from one thread at a time.

    Args:
        model: a transformers model or a `Server`.
        messages: a history to start from. Calls that it leaves unanswered are `pending`.
        policy: picks the choice when `step` is given none: a `Policy`, a function from the
            conversation to a choice, or one choice. By default, `Choice.auto()`.
        workspace: a `Workspace`, or its folder. The mask must have its `tools`.
        variation: a seed, to word new results by templates that take turns.
        variation_templates: Jinja sources over `result` and `name`, in place of the shipped ones.
        window: the most tokens that the context may hold, if fewer than the model's.
        key: names the conversation to a server's router. It is random by default.
        cache_salt: a server shares cached prefixes only between equal salts. It is never saved.
    """

    def __init__(
        self,
        model: PreTrainedModel | Server,
        mask: ToolMask,
        *,
        system: str | None = None,
        messages: Sequence[Any] | None = None,
        policy: Policy | Chooser | ChoiceLike | None = None,
        workspace: Workspace | str | os.PathLike[str] | None = None,
        variation: int | None = None,
        variation_templates: Sequence[str] | None = None,
        window: int | None = None,
        key: str | None = None,
        cache_salt: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self._mask = _checked(mask)
        self._policy = as_policy("auto" if policy is None else policy)
        self._policy.check(mask)
        self._workspace = None if workspace is None else as_workspace(workspace)
        if self._workspace:
            self._workspace._check(mask._catalog)
        self._variation = Variation(variation, variation_templates)
        self._template_kwargs = as_json(dict(template_kwargs or {}), "template_kwargs")
        self._key = uuid4().hex if key is None else key
        if not (isinstance(self._key, str) and re.fullmatch("[!-~]{1,200}", self._key)):
            raise MaskingError(f"key must be 1 to 200 visible ASCII characters, not {key!r:.60}.")
        self._session = mask._session(model, self._key)
        self._model = model
        self._window = Window(window, compacts=bool(self._workspace))
        self._remote = hasattr(model, "_session")
        self._salt = cache_salt
        if not self._remote:
            self._measure()
        self._resume(begin(mask, system, messages, self._policy, self._template_kwargs))

    @property
    def ids(self) -> list[int]:
        """A copy of the context. It only ever grows, except in `compact`."""
        return self._context.ids()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the context as chat messages."""
        return deepcopy([entry.message for part in self._context.parts for entry in part.entries])

    @property
    def pending(self) -> list[ToolCall]:
        """The calls whose results are still owed."""
        return deepcopy([s.call for s in self._context.last.slots if s.call and not s.result])

    @property
    def state(self) -> str:
        """The policy's current state."""
        return self._context.last.state

    @property
    def stats(self) -> Stats:
        """The tokens computed, reused and written so far, in total and by step."""
        steps = tuple(part.usage for part in self._context.parts if part.usage)
        return total(steps, self._context.compactions)

    @property
    def room(self) -> int | None:
        """How many more tokens the window holds, if its size is known."""
        size = self._measure().size
        return None if size is None else max(0, size - self._context.last.end)

    @property
    def workspace(self) -> Workspace | None:
        return self._workspace

    @property
    def key(self) -> str:
        """The name by which a router keeps the conversation on one server. No prompt holds it."""
        return self._key

    def __repr__(self) -> str:
        last = self._context.last
        return f"<Conversation of {last.turns} turns and {last.end:,} tokens, in {last.state!r}>"

    def add_user(self, text: str) -> None:
        """Append a user's message."""
        refuse_while_owed(self, "add_user")
        if not isinstance(text, str | list):
            raise MaskingError(f"add_user takes text, not {text!r:.60}.")
        (message,) = normalise([{"role": "user", "content": text}])
        self._window.admit_text(self._context.last.end, message["content"], self._mask)
        state = self._policy._after(self.state, "user") or self.state
        ids, part = self._encode([Entry(message)], self._context.last.role, state)
        self._window.admit(self._context.last.end, len(ids))
        self._context.append((ids, part))

    def step(self, choice: ChoiceLike | None = None, **options: Any) -> Turn:
        """Have the model take a turn. Each of its `calls` then needs an `observe`.

        The options are those of `ToolMask.generate`. A rejected call is answered here, with what
        went wrong.
        """
        *_, turn = take_step(self, choice, **options)
        assert isinstance(turn, Turn)
        return turn

    def stream(
        self, choice: ChoiceLike | None = None, **options: Any
    ) -> Generator[Event, None, None]:
        """`step`, as events. The turn joins the context just before the last, the `Turn`."""
        # Otherwise a server holds its events back, so as to retry a reply that breaks off.
        live = {"live": True} if self._remote else {}
        return take_step(self, choice, **live | options)

    def observe(self, call: ToolCall | str, result: object, *, source: str | None = None) -> None:
        """Give a call, or the call with this id, its result: any value, or an exception.

        A turn's results may come in any order. They join the context together, with the last.

        Args:
            source: the URL that the result came from, if neither it nor the call says so.
        """
        answer(self, call, result, source)

    def run(
        self,
        tools: loop.Tools = (),
        *,
        max_steps: int = 50,
        on_event: Callable[[loop.RunEvent], object] | None = None,
        **options: Any,
    ) -> loop.Outcome:
        """Step, run the calls and observe their results, until a reply, a final state or the limit.

        Args:
            tools: functions, or `{name: callable}`. The workspace's are there already.
            on_event: gets each event of `stream`, each `Observation` and each `Compaction`.
            options: for `step`.
        """
        return loop.run(self, tools, max_steps, on_event, options)

    async def arun(
        self,
        tools: loop.Tools = (),
        *,
        max_steps: int = 50,
        on_event: Callable[[loop.RunEvent], object] | None = None,
        concurrent: bool = False,
        **options: Any,
    ) -> loop.Outcome:
        """`run`, where tools and `on_event` may be async. The model works in a thread.

        Args:
            concurrent: run one turn's calls all at once, rather than in their order.
        """
        return await loop.arun(self, tools, max_steps, on_event, concurrent, options)

    def compact(self, keep: int = 1) -> Compaction | None:
        """Swap old results for references to files, and say what that did, if anything.

        Errors stay. So do the results of the last `keep` steps, unless the window would still be
        too full for a step. The next step computes the context again from the first swap on.
        """
        return compact(self, keep)

    def mark(self, name: str) -> None:
        """Set a breakpoint here, to `fork` from later."""
        refuse_while_owed(self, "mark")
        if not isinstance(name, str) or name == SYSTEM:
            raise MaskingError(
                f"A breakpoint's name is any string other than {SYSTEM!r}, not {name!r}."
            )
        self._session.mark(self.ids)
        self._context.marks[name] = len(self._context.parts)

    def fork(
        self, at: str | None = None, *, workspace: Workspace | str | os.PathLike[str] | None = None
    ) -> Conversation:
        """An independent conversation that starts from here, or from a breakpoint, on this cache.

        Args:
            at: a name given to `mark`, or "system" for the end of the system prompt and tools.
            workspace: one of its own. This one's files are copied there, unless `at` is "system".
        """
        marks = self._context.marks
        if at is not None and at not in list(marks):
            raise MaskingError(f"There is no breakpoint {at!r}. {did_you_mean(str(at), marks)}")
        fork = copy(self)
        fork._context = self._context.branch(len(self._context.parts) if at is None else marks[at])
        if workspace is not None:
            fork._workspace = as_workspace(workspace, like=self._workspace)
            fork._workspace._check(self._mask._catalog)
            if self._workspace and at != SYSTEM:
                fork._workspace._take_over(self._workspace)
            fork._window = replace(self._window, compacts=True)
        # Only one server has this history cached, so a fork follows its parent there. Every server
        # soon has the system prompt, so forks from there can spread out.
        if len(fork._context.parts) == marks[SYSTEM]:
            fork._key = uuid4().hex
        fork._session = self._session.fork(fork.ids, fork._key)
        return fork

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all but the KV cache and the workspace's files to a JSON file, atomically."""
        saved.write(self, path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: PreTrainedModel | Server,
        mask: ToolMask,
        *,
        policy: Policy | Chooser | ChoiceLike | None = None,
        workspace: Workspace | str | os.PathLike[str] | None = None,
        cache_salt: str | None = None,
    ) -> Conversation:
        """Go on from a saved file. The mask must have the same tokenizer and tools.

        Args:
            policy: in place of the saved one. A policy's functions aren't saved.
            workspace: where the workspace is now, if it has moved.
        """
        return saved.read(cls, path, model, _checked(mask), policy, workspace, cache_salt)

    def _encode(self, entries: list[Entry], after: Role, state: str) -> Piece:
        messages = [entry.message for entry in entries]
        ids = self._mask._chat.continuation(messages, after, self._template_kwargs)
        return ids, Part(messages[-1]["role"], tuple(entries), state)

    def _measure(self) -> Window:
        self._window = replace(self._window, most=self._session.window)
        return self._window

    def _resume(self, context: Context) -> None:
        """Go on from `context`, and have the cache keep its breakpoints."""
        self._context = context
        for parts in context.marks.values():
            self._session.mark(context.ids(parts))


def _checked(mask: ToolMask) -> ToolMask:
    if not hasattr(mask, "_automaton"):
        raise MaskingError(
            f"mask must be a ToolMask, not a {type(mask).__name__}. The model comes first."
        )
    return mask
