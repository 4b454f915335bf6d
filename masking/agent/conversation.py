"""A long run on one KV cache."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any
from uuid import uuid4

from masking.agent import saved
from masking.agent.context import SYSTEM, Context
from masking.agent.folder import TODO
from masking.agent.loop import Approver, Callback, Limits, Outcome, Run, RunEvent
from masking.agent.observations import Observations, Variation
from masking.agent.policy import Chooser, Policy, as_policy
from masking.agent.stats import Compaction, Stats, total
from masking.agent.window import Window
from masking.agent.workspace import Workspace, as_workspace, require_file_tools, with_plan
from masking.backends.models import Model, as_backend
from masking.choice import Choice, ChoiceLike
from masking.constraint import Constraint
from masking.engine.builder import WindowFull, build_requests
from masking.engine.core import Backend, CacheKey, DraftBudget, Pin, Progress
from masking.errors import Fixed, MaskingError, check_flag
from masking.formats.template import HERMES
from masking.mask import ToolMask, like, parts_of
from masking.prompt.transcript import Transcript
from masking.tools.toolbox import Tools
from masking.turn import CallEnd, Event, ToolCall, Turn

# So that a conversation computes little more than its context, drafts that the model refuses have a
# budget. It starts at this many tokens, and grows with those that are computed and kept.
_FIRST_DRAFTS = 32
_OWN_CACHE_BYTES = 2**30  # Not a share of the memory, since a program may have many conversations.


class Conversation(Fixed):
    """A context that only grows, so that the model computes each of its tokens once.

    A step that raises leaves the conversation as it was. Use one from one thread at a time.

    Args:
        model: a transformers model, a `Local`, a `LlamaCpp` or a `Server`.
        messages: a history to start from. Calls that it leaves unanswered are `pending`.
        policy: picks the choice when `step` is given none: a `Policy`, a function from the
            conversation to a choice, or one choice. By default, `Choice.auto()`.
        workspace: a `Workspace`, or its folder. The mask must have its `tools`.
        variation: a seed, to word new results by templates that take turns.
        variation_templates: Jinja sources over `result` and `name`, in place of the shipped ones.
        max_masked_mass: the guard of `ToolMask.generate`, for each step that doesn't set its own.
        window: the most tokens that the context may hold, if fewer than the model's.
        key: names the conversation to a server's router. It is random by default.
        cache_salt: cached prefixes are shared only between equal salts. It is never saved.
    """

    def __init__(
        self,
        model: Model,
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
        max_masked_mass: float | None = None,
    ) -> None:
        parts = parts_of(mask)
        policy = as_policy("auto" if policy is None else policy)
        policy.check(mask)
        workspace = None if workspace is None else as_workspace(workspace)
        if workspace:
            require_file_tools(workspace, parts.catalog)
        self._key = uuid4().hex if key is None else key
        if not (isinstance(self._key, str) and re.fullmatch("[!-~]{1,200}", self._key)):
            raise MaskingError(f"key must be 1 to 200 visible ASCII characters, not {key!r:.60}.")
        if max_masked_mass is not None and not _is_share(max_masked_mass):
            raise MaskingError(f"max_masked_mass must be from 0 to 1, not {max_masked_mass!r:.60}.")
        self._model, self._salt, self._is_salted = model, cache_salt, cache_salt is not None
        self._guard = None if max_masked_mass is None else float(max_masked_mass)
        self._backend = _backend_for(model, parts.focus)
        self._draft_budget = DraftBudget(_FIRST_DRAFTS)
        # The cache of the last step, and one that is shared with the forks made since then.
        self._pin, self._fork_pin = Pin(), Pin()
        self._forked_at: frozenset[int] = frozenset()  # How many parts the transcript had.
        self._context = Context(
            parts,
            policy,
            Observations(workspace, Variation(variation, variation_templates)),
            Window(window, bool(workspace), self._backend),
            system,
            messages,
            template_kwargs,
        )

    @property
    def ids(self) -> list[int]:
        """A copy of the context. It only grows, except in `compact` and where its tools change."""
        return self._context.transcript.ids()

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the context as chat messages, with the result of each call that has run."""
        return deepcopy(self._context.messages())

    @property
    def pending(self) -> list[ToolCall]:
        """The calls whose results are still owed."""
        return self._context.lend(deepcopy(self._context.transcript.pending))

    @property
    def state(self) -> str:
        """The policy's current state."""
        return self._context.state

    @property
    def stats(self) -> Stats:
        """The tokens computed, reused and written so far, in total and by step."""
        return total(self._context.steps, self._context.compactions)

    @property
    def room(self) -> int | None:
        """How many more tokens the window holds, if its size is known."""
        self._ask_window()
        size = self._context.window.size
        return None if size is None else max(0, size - self._context.transcript.length)

    @property
    def workspace(self) -> Workspace | None:
        return self._context.observations.workspace

    @property
    def key(self) -> str:
        """The name by which a router keeps the conversation on one server. No prompt holds it."""
        return self._key

    def __repr__(self) -> str:
        turns, length = self._context.transcript.turns, self._context.transcript.length
        return f"<Conversation of {turns} turns and {length:,} tokens, in {self.state!r}>"

    def add_user(self, text: str) -> None:
        """Append a user's message."""
        self._context.add_user(text)

    def step(self, choice: ChoiceLike | None = None, **options: Any) -> Turn:
        """Have the model take a turn. Each of its `calls` then needs an `observe`.

        The options are those of `ToolMask.generate`. A rejected call is answered here, with what
        went wrong.
        """
        *_, turn = self._step(choice, False, options)
        assert isinstance(turn, Turn)
        self._context.lend(turn.calls)
        return turn

    def stream(
        self, choice: ChoiceLike | None = None, **options: Any
    ) -> Generator[Event, None, None]:
        """`step`, as events. The turn joins the context just before the last, the `Turn`."""
        return self._lending(self._step(choice, True, options))

    def observe(self, call: ToolCall | str, result: object, *, source: str | None = None) -> None:
        """Give a call, or the call with this id, its result: any value, or an exception.

        A turn's results may come in any order. They join the context together, with the last.

        Args:
            source: the URL that the result came from, if neither it nor the call says so.
        """
        self._context.observe(call, result, source)

    def run(
        self,
        tools: Tools = (),
        *,
        max_steps: int = 50,
        max_rejections: int | None = 3,
        max_repeats: int | None = 10,
        tool_timeout: float | None = None,
        approve: Callable[[ToolCall], object] | None = None,
        on_event: Callable[[RunEvent], object] | None = None,
        **options: Any,
    ) -> Outcome:
        """Step, run the calls and observe their results, until a reply, a final state or a limit.

        A call runs at most once, whatever is interrupted, forked or loaded.

        Args:
            tools: functions, or `{name: callable}`. The workspace's are there already.
            max_rejections: end after so many turns in a row in which no call could be run.
                None goes on until `max_steps`.
            max_repeats: end after so many identical calls in a row with the same result. The model
                is told from the third on. None goes on until `max_steps`.
            tool_timeout: stop waiting for a call after so many seconds.
            approve: is asked before each call runs, and may edit its `arguments`. True, "y" or
                "yes" lets it run. Anything false refuses it, and so does another string, which the
                model reads as the reason.
            on_event: gets each event of `stream`, each `Observation` and each `Compaction`.
            options: for `step`. With `stream=True`, a `Server`'s events come as they are written.
        """
        limits = Limits(max_steps, max_rejections, max_repeats, tool_timeout)
        return self._run(tools, limits, on_event, approve, options).blocking()

    async def arun(
        self,
        tools: Tools = (),
        *,
        max_steps: int = 50,
        max_rejections: int | None = 3,
        max_repeats: int | None = 10,
        tool_timeout: float | None = None,
        approve: Callable[[ToolCall], object] | None = None,
        on_event: Callable[[RunEvent], object] | None = None,
        concurrent: bool = False,
        **options: Any,
    ) -> Outcome:
        """`run`, where tools, `approve` and `on_event` may be async. The model works in a thread.

        Args:
            concurrent: run one turn's calls all at once, rather than in their order.
        """
        check_flag("concurrent", concurrent)
        limits = Limits(max_steps, max_rejections, max_repeats, tool_timeout)
        return await self._run(tools, limits, on_event, approve, options).in_threads(concurrent)

    def compact(self, keep: int = 1) -> Compaction | None:
        """Swap old results for references to files, and say what that did, if anything.

        Errors and the results of the last `keep` steps stay, unless the window would still be too
        full for a step. The next step computes the context again from the first swap on.
        """
        self._ask_window()
        return self._context.compact(keep)

    def use(self, mask: ToolMask) -> None:
        """Go on with another catalog, for the same tokenizer and template. The policy must fit it.

        Under focus, the history's cache is kept. Without, the next step computes it all again.
        """
        parts = parts_of(mask)
        self._context.policy.check(mask)
        self._ask_window()
        gains_focus = parts.focus and not self._context.mask.focus
        self._context.use(parts)
        if gains_focus:
            self._backend = _backend_for(self._model, focus=True)

    def mark(self, name: str) -> None:
        """Set a breakpoint here, to `fork` from later."""
        self._context.mark(name)

    def fork(
        self, at: str | None = None, *, workspace: Workspace | str | os.PathLike[str] | None = None
    ) -> Conversation:
        """An independent conversation that starts from here, or from a breakpoint, on this cache.

        Args:
            at: a name given to `mark`, or "system" for the end of the system prompt and tools.
            workspace: one of its own. This one's files are copied there, unless `at` is "system".
                By default it shares them, all but `todo.md`.
        """
        context, key, ours = self._context.fork(at), self._key, self.workspace
        own = ours if workspace is None else as_workspace(workspace, like=ours)
        if own:
            require_file_tools(own, context.mask.catalog)
            if ours and own.root == ours.root:
                own = with_plan(own, uuid4().hex)
                if at != SYSTEM and ours.folder.todo.is_file():
                    own.folder.copy_from(ours.folder, TODO)
            elif ours and at != SYSTEM:
                own.folder.copy_from(ours.folder)
            context.observations = replace(context.observations, workspace=own)
            context.window = replace(context.window, compacts=True)
        # Only one server has this history cached, so a fork follows its parent there. Every server
        # soon has the system prompt, so forks from there can spread out.
        if len(context.transcript.parts) == context.marks[SYSTEM].parts:
            key = uuid4().hex
        self._forked_at |= {len(context.transcript.parts)}
        return copy(self)._take_over(context, key)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all but the KV cache and the workspace's files to a JSON file, atomically."""
        saved.write(path, self._context, self._key, self._guard, self._is_salted)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Model,
        mask: ToolMask,
        *,
        policy: Policy | Chooser | ChoiceLike | None = None,
        workspace: Workspace | str | os.PathLike[str] | None = None,
        window: int | None = None,
        cache_salt: str | None = None,
    ) -> Conversation:
        """Go on from a saved file. The mask must have the same tokenizer and template.

        Args:
            policy: in place of the saved one. A policy's functions aren't saved.
            workspace: where the workspace is now, if it has moved.
            window: in place of the saved one.
            cache_salt: a salt isn't saved. Without it, a conversation that had one gets a random
                one, and so shares no cache.
        """
        file = saved.SavedFile(path, parts_of(mask))
        if file.needs_our_template:
            mask = like(mask, parts_of(mask).catalog.tools, template=HERMES)
        file.check_template(parts_of(mask))
        settings = file.settings(mask, policy, workspace, cache_salt)
        if window is not None:
            settings["window"] = window
        conversation = cls(model, mask, **settings)
        file.restore(conversation._context)
        return conversation

    def _step(
        self, choice: ChoiceLike | None, streamed: bool, options: dict[str, Any]
    ) -> Generator[Event | Progress, None, None]:
        """The events of one step. Misuse is refused here, and not at the first event."""
        self._context.refuse_while_owed("step")
        if "template_kwargs" in options:
            raise MaskingError("template_kwargs hold for a whole run. Pass them to Conversation.")
        constraint = self._bind(choice)
        guard = {} if self._guard is None else {"max_masked_mass": self._guard}
        salt = self._salt if options.get("cache_salt") is None else options["cache_salt"]
        self._is_salted |= salt is not None
        options = {**guard, **options, "cache_salt": salt}
        return self._events(self._context.transcript, constraint, streamed, options)

    def _bind(self, choice: ChoiceLike | None) -> Constraint:
        # The policy chooses first, since its function may change the mask with `use`.
        choice = self._context.policy.choose(self.state, self) if choice is None else choice
        return self._context.bind(choice)

    def _events(
        self, before: Transcript, constraint: Constraint, streamed: bool, options: dict[str, Any]
    ) -> Generator[Event | Progress, None, None]:
        """Nothing changes until the model's turn is complete, and then all changes at once."""
        self._ask_window()
        window = self._context.window
        read = self._context.before_step(constraint)
        kept = self._forked_at.union(mark.parts for mark in self._context.marks.values())
        key = CacheKey(
            route=self._key,
            pin=self._pin,
            fork_pin=self._fork_pin,
            checkpoints=tuple(len(read.ids(parts)) for parts in kept),
        )
        try:
            (request,) = build_requests(
                self._backend,
                self._context.mask,
                [(read, constraint.choice)],
                options,
                window=window.size and window.size - 1,  # A turn that is cut off is given an end.
                key=key,
                draft_budget=self._draft_budget,
                streamed=streamed,
                single=True,
            )
        except WindowFull:
            raise window.full(read.length) from None
        calls = {}  # By id, in the order written. The guard can end a call again, as rejected.
        for _, event in self._backend.engine(short_steps=True).run([request]):
            if isinstance(event, CallEnd):
                calls[event.call.id] = event.call
            if isinstance(event, Turn):
                if event.finish == "length" and request.clipped:
                    raise window.full(read.length)
                if self._context.transcript is not before:
                    raise MaskingError("The conversation changed during this step. Take it again.")
                calls |= {call.id: call for call in event.rejected}
                self._context.add_turn(read, event, calls.values(), constraint)
                self._fork_pin, self._forked_at = Pin(), frozenset()
            yield event

    def _lending(self, events: Iterator[Event | Progress]) -> Generator[Event, None, None]:
        for event in events:
            if isinstance(event, Turn):
                self._context.lend(event.calls)
            if not isinstance(event, Progress):
                yield event

    def _run(
        self,
        tools: Tools,
        limits: Limits,
        on_event: Callback,
        approve: Approver,
        options: dict[str, Any],
    ) -> Run:
        choice, streamed = options.pop("choice", None), options.pop("stream", False)
        check_flag("stream", streamed)
        step = partial(self._step_of_run, choice, streamed, options)
        allowed = partial(self._allowed_in_last_turn, choice)
        return Run(self._context, step, allowed, tools, limits, on_event, approve)

    def _allowed_in_last_turn(self, choice: ChoiceLike | None) -> Constraint:
        before = copy(self)._take_over(self._context.before_last_turn(), self._key)
        has_ended = choice is None and before.state not in self._context.policy.choices
        return before._bind(Choice.none() if has_ended else choice)

    def _step_of_run(
        self, choice: ChoiceLike | None, streamed: bool, options: dict[str, Any]
    ) -> Iterator[Event | Progress | Compaction]:
        yield from self._compact_if_due(self._context.transcript)
        constraint = self._bind(choice)
        if self._context.mask.focus and self.workspace:  # This step's list may be a longer one.
            listed = self._context.listing_for(constraint)
            if listed.head > self._context.transcript.head:
                yield from self._compact_if_due(listed)
        yield from self._step(constraint.choice, streamed, options)

    def _compact_if_due(self, transcript: Transcript) -> Iterator[Compaction]:
        self._ask_window()
        if compaction := self._context.compact_if_due(transcript):
            yield compaction

    def _ask_window(self) -> None:
        """Make sure that the model's own window is known. A server is asked for it once."""
        self._backend.accept(self._context.mask)

    def _take_over(self, context: Context, key: str) -> Conversation:
        """Turn this copy of a conversation into its fork."""
        self._context, self._key, self._pin = context, key, copy(self._pin)
        self._draft_budget = DraftBudget(_FIRST_DRAFTS)
        return self


def _backend_for(model: Model, focus: bool) -> Backend:
    """A bare model gets room for the heads that focus swaps. Its history is pinned in any case."""
    return as_backend(model, cache_bytes=_OWN_CACHE_BYTES if focus else 0)


def _is_share(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1
