"""All of a conversation but its model: what joins the transcript, and what that sets off."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from masking.agent.approval import as_json
from masking.agent.claims import Claims
from masking.agent.observations import (
    Observations,
    Redact,
    correction,
    failure,
    rejection,
    with_notes,
)
from masking.agent.policy import Policy
from masking.agent.stats import Compaction, Tokens, spent_on
from masking.agent.window import Window
from masking.agent.workspace import require_file_tools
from masking.choice import ChoiceLike
from masking.constraint import Constraint
from masking.engine.core import MaskParts
from masking.errors import MaskingError, check_count, did_you_mean
from masking.prompt.messages import Message, as_list, read_messages
from masking.prompt.transcript import CallAndResult, Entry, Transcript, exchanges
from masking.turn import RejectedCall, ToolCall, Turn

SYSTEM = "system"
"""The breakpoint at the end of the system prompt and the tools."""
_MOST_LENT = 1000


class Mark(NamedTuple):
    """A breakpoint: how many parts the transcript had there, and which tools it listed."""

    parts: int
    listed: frozenset[str] | None = None


class Context:
    """A transcript, the policy that follows it, and the window that it has to fit.

    Attributes:
        steps: what the latest turns cost, one for each step that this conversation took.
        claims: which of the pending calls have been started.
        written_under: the constraint that the pending calls were written under. It is None for
            those of a history, a file or another catalog, which have yet to be checked.
        recent: a hash of each call and its result, for those that ran since the user's message.
    """

    def __init__(
        self,
        mask: MaskParts,
        policy: Policy,
        observations: Observations,
        window: Window,
        system: str | None,
        messages: Sequence[Any] | None,
        template_kwargs: Mapping[str, Any] | None,
    ) -> None:
        self.mask, self.policy, self.observations, self.window = mask, policy, observations, window
        self.marks = {SYSTEM: Mark(1)}
        self.steps: tuple[Tokens, ...] = ()
        self.compactions: tuple[Compaction, ...] = ()
        self.written_under: Constraint | None = None
        self.recent: tuple[int, ...] = ()
        self._lent: tuple[tuple[int, ToolCall], ...] = ()
        read = read_messages(listed) if (listed := as_list(messages)) else []
        # A text is kept as it is, since its type says whether it is a result's JSON.
        copies = zip(_as_json(read, "messages", default=str), read, strict=True)
        first, past = mask.chat.split_system([c | {"content": m["content"]} for c, m in copies])
        if system is not None:
            if first:
                raise MaskingError("messages has a system prompt, and so has system=. Drop one.")
            (first,) = read_messages([{"role": "system", "content": system}])
        variables = (
            dict(template_kwargs) if isinstance(template_kwargs, Mapping) else template_kwargs
        )
        variables = _as_json(variables or {}, "template_kwargs")
        # Some templates switch thinking on in the system prompt, which can't change later.
        if isinstance(variables, dict) and (policy.thinks or mask.chat.thinks("auto", variables)):
            variables = {**mask.chat.think_variables, **variables}
        self.transcript = Transcript.begin(
            mask.chat, first, variables, mask.keeps(None), policy.start
        )
        if history := exchanges(past, {t.name: t.original_name for t in mask.catalog.tools}):
            self.transcript = self.transcript.append_history(history, policy.follow(history))
        calls = enumerate(self.transcript.open_calls)
        self.claims = Claims(taken=[at for at, (_, result) in calls if result])

    @property
    def state(self) -> str:
        return self.transcript.last.state

    def messages(self) -> list[Message]:
        """The transcript's, and the results that wait for the rest of their turn.

        A conversation that starts from these would otherwise run those calls again.
        """
        calls = enumerate(self.transcript.open_calls)
        waiting = [
            result.message for at, (_, result) in calls if result and at in self.claims.taken
        ]
        return [*self.transcript.messages(), *waiting]

    def add_user(self, text: str) -> None:
        self.refuse_while_owed("add_user")
        if not isinstance(text, str | list):
            raise MaskingError(f"add_user takes text, not {text!r:.60}.")
        message, *others = read_messages([{"role": "user", "content": text}])
        if others or message["role"] != "user":
            raise MaskingError("add_user takes text. Give a call its result with observe.")
        used = self.transcript.length
        self.window.admit_text(used, message["content"], self.mask.vocabulary)
        state = self.policy.after(self.state, "user") or self.state
        longer = self.transcript.with_date().append([Entry(message)], state)
        self.window.admit(used, longer.length - used)
        self.transcript, self.recent = longer, ()

    def bind(self, choice: ChoiceLike) -> Constraint:
        """The constraint on the next turn. A policy that thinks anywhere has said where."""
        variables = None if self.policy.thinks else self.transcript.template_kwargs
        return self.mask.bind_after(self.transcript, choice, variables)

    def listing_for(self, constraint: Constraint) -> Transcript:
        """The transcript with the tools that a step under `constraint` sees."""
        if not self.mask.focus or constraint.choice.mode == "none":
            return self.transcript
        return self.transcript.listing(frozenset(constraint.names))

    def before_step(self, constraint: Constraint) -> Transcript:
        """What the model reads in the next step. It is kept only if `add_turn` follows."""
        read = self.listing_for(constraint)
        self.window.admit_list(read, self.transcript)
        switch = read.chat.think_variables if constraint.choice.think else {}
        if not switch.keys() <= read.template_kwargs.keys():
            warnings.warn(
                "This model's template switches thinking on in text that the conversation has "
                "already written, so it may think poorly or not at all. "
                f"Start with Conversation(..., template_kwargs={dict(switch)}).",
                stacklevel=2,
            )
        todo = self.observations.recital(read.turns)
        read = read.with_date()
        recited = read.append([todo], self.state) if todo else read
        # It is due again at each try, so one that leaves no room would stop every later step.
        read = read if self.window.is_cramped(recited.length) else recited
        return read.with_answer(constraint.choice)

    def add_turn(
        self,
        read: Transcript,
        turn: Turn,
        calls: Iterable[ToolCall | RejectedCall],
        constraint: Constraint,
    ) -> None:
        """Append the turn that the model wrote after `read`, and tell it of what was rejected.

        Args:
            calls: the turn's calls and rejected calls, in the order in which it wrote them.
        """
        made = [
            CallAndResult(deepcopy(call))
            if isinstance(call, ToolCall)
            else CallAndResult(None, rejection(call, constraint.names))
            for call in calls
            if isinstance(call, ToolCall) or not call.is_answer
        ]
        replied = not (turn.calls or turn.rejected) and turn.finish != "length"
        state = (replied and self.policy.after(self.state, "reply")) or self.state
        ids = read.chat.end_turn(turn.ids, bool(made), constraint.compiled.ends)
        transcript = read.append_turn(turn.to_message(), ids, made, state)
        if made and not turn.calls:
            transcript = self._with_results(transcript, made)
        elif turn.rejected and not made:
            state = self.policy.after(state, "error") or state
            transcript = transcript.append([correction(turn.rejected[0])], state)
        self.claims, self.written_under, self._lent = Claims(), constraint, ()
        self.transcript, self.steps = transcript, (*self.steps, spent_on(turn, self.mask.focus))

    def observe(self, given: ToolCall | str, result: object, source: str | None = None) -> None:
        """Give a call its result. With the turn's last, they all join the transcript."""
        at, call = self._owed(given)
        self._answer(at, self.observations.result(call, result, source, self.transcript.turns + at))
        with suppress(MaskingError):  # The caller has run it, so no copy of the conversation may.
            self.claims.take(at)

    def report(
        self,
        at: int,
        result: object,
        notes: Callable[[str], Iterable[str]] = lambda _: (),
        redact: Redact | None = None,
    ) -> None:
        """`observe` for a run, by the call's position. A result that can't be shown is an error."""
        calls, position = self.transcript.open_calls, self.transcript.turns + at
        call, answered = calls[at] if at < len(calls) else (None, None)
        if answered or not call:
            return
        try:
            entry = self.observations.result(call, result, None, position, redact)
            self._answer(at, with_notes(entry, notes))
        except Exception as error:
            ours = str(result) if isinstance(result, MaskingError) and not redact else ""
            brief = ours[:200] or "The tool ran, but its result is lost."
            try:
                self._answer(at, failure(call, f"{brief} {error}"))
            except MaskingError:
                self._answer(at, failure(call, brief), must_fit=False)

    def owed(self) -> list[int]:
        """The positions of the pending calls in their turn."""
        return [at for at, (c, result) in enumerate(self.transcript.open_calls) if c and not result]

    def lend(self, copies: list[ToolCall]) -> list[ToolCall]:
        """Keep sight of copies of the pending calls that the user gets, and may edit for `run`."""
        self._lent = (*self._lent[-_MOST_LENT:], *zip(self.owed(), copies, strict=False))
        return copies

    def as_edited(self, at: int) -> ToolCall:
        """A copy of the pending call at this position, with the user's latest edits."""
        call = self.transcript.open_calls[at].call
        assert call
        written = as_json(call.arguments)
        for n, lent in reversed(self._lent):
            if (n, lent.id) == (at, call.id) and (text := as_json(lent.arguments)) != written:
                return deepcopy(lent) if text else lent  # What isn't JSON may not be copied.
        return deepcopy(call)

    def refuse_while_owed(self, action: str) -> None:
        """Raise if anything but a result would come between a call and its result."""
        if owed := self._pending_names():
            raise MaskingError(
                f"A result is still owed for {owed}. Call observe(call, result) before {action}."
            )

    def compact(self, keep: int) -> Compaction | None:
        """Swap all results but those of the last `keep` turns."""
        if not self.observations.workspace:
            raise MaskingError(
                "compact moves results to files, so it needs a workspace. "
                "Start with Conversation(..., workspace=folder)."
            )
        check_count("keep", keep, 0)
        return self._adopt(self.transcript, *self._compacted(self.transcript, keep))

    def compact_if_due(self, transcript: Transcript) -> Compaction | None:
        """Compact if the window is nearly full, and the room gained is worth the cache lost.

        Args:
            transcript: ours, or ours with the list of tools that the next step needs.
        """
        if not (self.observations.workspace and self.window.is_nearly_full(transcript.length)):
            return None
        shorter, swapped = self._compacted(transcript, keep=1)
        self.window.admit_list(shorter, self.transcript)
        worth_it = self.window.is_worth_compacting(transcript.length, shorter.length)
        return self._adopt(transcript, shorter, swapped) if worth_it else None

    def use(self, mask: MaskParts) -> None:
        """Go on with another catalog. Without focus, the opening lists all of it."""
        old = self.transcript
        if mask.vocabulary.pieces != self.mask.vocabulary.pieces:
            raise MaskingError("This mask has another tokenizer. Make it with the conversation's.")
        if mask.chat.format != old.chat.format:
            raise MaskingError("This mask has another chat template. Give it the conversation's.")
        if workspace := self.observations.workspace:
            require_file_tools(workspace, mask.catalog)
        listed = frozenset(self.mask.catalog.names) if old.listed is None else old.listed
        new = old.listing(mask.keeps(listed if old.turns else old.listed), mask.chat)
        self.window.admit_list(new, old)
        self.mask, self.transcript, self.written_under = mask, new, None

    def mark(self, name: str) -> None:
        self.refuse_while_owed("mark")
        if not isinstance(name, str) or name == SYSTEM:
            raise MaskingError(
                f"A breakpoint's name is any string other than {SYSTEM!r}, not {name!r}."
            )
        self.marks[name] = Mark(len(self.transcript.parts), self.transcript.listed)

    def at_mark(self, name: str) -> Transcript:
        parts, listed = self.marks[name]
        return self.transcript.cut(parts).listing(self.mask.keeps(listed))

    def fork(self, at: str | None) -> Context:
        """A copy of how things stand now, or stood at a breakpoint, with nothing spent yet."""
        if at is not None and at not in list(self.marks):
            raise MaskingError(
                f"There is no breakpoint {at!r}. {did_you_mean(str(at), self.marks)}"
            )
        fork = copy(self)
        fork.transcript = self.transcript if at is None else self.at_mark(at)
        fork.marks = {n: m for n, m in self.marks.items() if m.parts <= len(fork.transcript.parts)}
        fork.steps, fork.compactions = (), ()
        fork.recent = self.recent if at is None else ()
        fork._lent = tuple((n, self.as_edited(n)) for n in fork.owed())
        return fork

    def before_last_turn(self) -> Context:
        """A copy that shows a policy's function what it would have seen before the last turn."""
        before, (*parts, last) = copy(self), self.transcript.parts
        if last.given:
            parts.append(replace(last, entries=last.entries[:-1]))
        before.transcript, before.steps = self.transcript.with_parts(parts), self.steps[:-1]
        return before

    def _answer(self, at: int, entry: Entry, must_fit: bool = True) -> None:
        # With a workspace, `compact` can always take a result out again.
        must_fit &= not self.observations.workspace
        calls, used = list(self.transcript.open_calls), self.transcript.length
        calls[at] = CallAndResult(calls[at].call, entry)
        if must_fit:
            self.window.admit_text(used, entry.message["content"], self.mask.vocabulary)
        answered = self._with_results(self.transcript, calls)
        if must_fit:
            self.window.admit(used, answered.length - used)
        waiting = replace(self.transcript, open_calls=tuple(calls))
        self.transcript = waiting if waiting.pending else answered

    def _with_results(self, transcript: Transcript, calls: Sequence[CallAndResult]) -> Transcript:
        state = self.policy.after_results(transcript.last.state, calls)
        return transcript.append([result for _, result in calls if result], state)

    def _owed(self, given: ToolCall | str) -> tuple[int, ToolCall]:
        wanted = getattr(given, "id", given)
        for at, (call, result) in enumerate(self.transcript.open_calls):
            fits = call and call.id == wanted and call.name == getattr(given, "name", call.name)
            if call and fits and not result:
                return at, call
        if isinstance(given, RejectedCall):
            raise MaskingError(
                f"{wanted} was rejected, and the model has been told why. Observe only turn.calls."
            )
        raise MaskingError(
            f"No result is owed for {wanted!r:.80}: that call is unknown, or has its result. "
            f"Pending: {self._pending_names() or 'none'}."
        )

    def _pending_names(self) -> str:
        return ", ".join(f"{call.name} ({call.id})" for call in self.transcript.pending)

    def _compacted(self, transcript: Transcript, keep: int) -> tuple[Transcript, int]:
        """While no step could be taken, the latest results go too, and at last the errors."""

        def size(entry: Entry) -> int:
            as_text = Entry({"role": "user", "content": entry.message["content"]})
            return len(transcript.encode([as_text], "assistant"))

        def shorten(entry: Entry, errors: bool) -> Entry:
            wanted = entry.swappable or (errors and entry.message.get("is_error"))
            return self.observations.shortened(entry, size) if wanted else entry

        for turns, errors in (keep, False), (0, False), (0, True):
            shorter, swapped = transcript.compact(partial(shorten, errors=errors), turns)
            if not self.window.is_cramped(shorter.length):
                break
        return shorter, swapped

    def _adopt(self, longer: Transcript, shorter: Transcript, swapped: int) -> Compaction | None:
        if not swapped:
            return None
        record = Compaction(len(self.steps), swapped, longer.length, shorter.length)
        self.transcript, self.compactions = shorter, (*self.compactions, record)
        return record


def _as_json(value: Any, name: str, default: Callable[[Any], Any] | None = None) -> Any:
    """A copy that is sure to survive `save`, and that the caller can't change."""
    try:
        return json.loads(json.dumps(value, default=default))
    except (TypeError, ValueError, RecursionError) as error:
        raise MaskingError(f"{name} must hold plain JSON values: {error}.") from None
