"""The state machine that picks each step's choice."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, TypeAlias

from masking.choice import Choice, ChoiceLike, as_choice
from masking.errors import Fixed, MaskingError, did_you_mean
from masking.mask import ToolMask, parts_of
from masking.prompt.transcript import CallAndResult, Exchange

Chooser: TypeAlias = Callable[[Any], ChoiceLike]
"""A function from the `Conversation` to a choice."""
Trigger: TypeAlias = Literal["user", "reply", "call", "error"]
ANY = "*"
# A state's name that Mermaid takes as it is: a word, and none of its keywords.
_PLAIN = re.compile(
    r"(?!state|note|class|style|scale|hide|default|direction|click|href|acc|as$|end$)[a-z]\w*",
    re.ASCII | re.IGNORECASE,
)


class Transition(NamedTuple):
    source: str
    trigger: Trigger
    target: str
    pattern: str = ""
    """For a call, the name or glob of the tools that trigger it."""


class Policy(Fixed):
    """Named states, each with a choice, and the events that lead from one to another.

    A policy never changes, so conversations can share one. Each keeps its own `state`.

    Args:
        states: each state's choice, or a function from the conversation to one.
        start: the first state. By default, the first of `states`.
        final: the states in which `run` ends. They need no entry in `states`. New user input
            leads from them back to `start`, unless `on_user` says otherwise.
        on_user, on_reply, on_error: `{state: next state}`. The key "*" stands for every state
            without an entry of its own. An event with no transition changes nothing.
        on_call: `{state: {pattern: next state}}`, for calls that succeed. The first match wins.
        transitions: further ones, as another policy's `transitions()` lists them.

    >>> policy = Policy(
    ...     {"browse": Choice.specified("browser_*"), "report": Choice.none()},
    ...     on_call={"browse": {"browser_close": "report"}},
    ...     on_reply={"report": "done"},
    ...     final="done",
    ... )
    """

    choices: dict[str, Choice | Chooser]
    start: str
    final: tuple[str, ...]
    names: tuple[str, ...]

    def __init__(
        self,
        states: Mapping[str, ChoiceLike | Chooser],
        *,
        start: str | None = None,
        final: str | Iterable[str] | None = None,
        on_user: Mapping[str, str] | None = None,
        on_reply: Mapping[str, str] | None = None,
        on_call: Mapping[str, Mapping[str, str]] | None = None,
        on_error: Mapping[str, str] | None = None,
        transitions: Iterable[Transition] = (),
    ) -> None:
        if not isinstance(states, Mapping) or not states:
            raise MaskingError(f"A policy needs states, as {{name: choice}}, not {states!r}.")
        given = [
            *(Transition(s, "user", t) for s, t in _items(on_user, "on_user")),
            *(Transition(s, "reply", t) for s, t in _items(on_reply, "on_reply")),
            *(Transition(s, "error", t) for s, t in _items(on_error, "on_error")),
            *_call_transitions(on_call),
            *transitions,
        ]
        several = isinstance(final, Iterable) and not isinstance(final, str)
        ends: Any = final if several else () if final is None else (final,)
        self.choices = {name: c if callable(c) else as_choice(c) for name, c in states.items()}
        self.start = next(iter(states)) if start is None else start
        self.final = tuple(ends)
        for name in (*states, *self.final):
            if not isinstance(name, str) or name in ("", ANY):
                raise MaskingError(f"{name!r} can't name a state. Use a word, such as 'browse'.")
        self.names = tuple(dict.fromkeys([*states, *self.final]))
        self._check_names(given)
        self._out = {name: self._leaving(name, given) for name in self.names}
        self._check_reachable(lambda transition: True)

    @classmethod
    def reply_first(cls, then: Policy | ChoiceLike | Chooser = "auto") -> Policy:
        """After new user input, reply before acting. Then the work goes on under `then`."""
        work = as_policy(then)
        resumes = {name: work.after(name, "user") or name for name in work.names}
        replies = {target: f"reply, then {target}" for target in resumes.values()}
        on_user = {name: replies[target] for name, target in resumes.items()}
        on_user |= {reply: on_user[target] for target, reply in replies.items()}
        transitions = [t for t in work.transitions() if t.trigger != "user"]
        transitions += [Transition(source, "user", reply) for source, reply in on_user.items()]
        transitions += [Transition(reply, "reply", target) for target, reply in replies.items()]
        # A state that only user input led to is now reached through its reply.
        states = work.choices | dict.fromkeys(replies.values(), Choice.none())
        return cls(states, start=work.start, final=work.final, transitions=transitions)

    def check(self, mask: ToolMask) -> None:
        """Raise if the policy doesn't fit the mask's tools. A `Conversation` does this for you."""
        if not isinstance(mask, ToolMask):
            raise MaskingError(f"check takes a ToolMask, not a {type(mask).__name__}.")
        parts = parts_of(mask)
        tools = parts.catalog.names
        allowed: dict[str, Iterable[str]] = {}
        for name, choice in self.choices.items():
            try:
                allowed[name] = tools if callable(choice) else parts.bind(choice).names
            except MaskingError as error:
                raise MaskingError(f"In the policy's state {name!r}: {error}") from None
        for source, trigger, _, pattern in self.transitions():
            if trigger == "call" and not any(_matches(tool, pattern) for tool in tools):
                raise MaskingError(
                    f"In the policy's state {source!r}: on_call's pattern {pattern!r} matches no "
                    f"tool. {did_you_mean(pattern, tools)}"
                )

        def can_fire(transition: Transition) -> bool:
            source, trigger, _, pattern = transition
            if trigger == "call":
                return any(_matches(tool, pattern) for tool in allowed.get(source, ()))
            mode = getattr(self.choices.get(source), "mode", None)
            return trigger != "reply" or mode not in ("required", "specified")

        self._check_reachable(can_fire)

    def mermaid(self) -> str:
        """The policy as a Mermaid state diagram. Each state shows its name over its choice."""
        node = {
            name: name if _PLAIN.fullmatch(name) else f"_{n}" for n, name in enumerate(self.names)
        }
        lines = []
        for name in self.names:
            choice = self.choices.get(name)
            if choice or node[name] != name:
                lines.append(f"{node[name]}: {_escape(name)}")
            if choice:
                shown = (
                    f"{getattr(choice, '__name__', 'function')}()" if callable(choice) else choice
                )
                lines.append(f"{node[name]}: {_escape(str(shown).removeprefix('Choice.'))}")
        lines.append(f"[*] --> {node[self.start]}")
        for source, trigger, target, pattern in self.transitions():
            lines.append(
                f"{node[source]} --> {node[target]}: {_escape(f'{trigger} {pattern}'.strip())}"
            )
        lines += [f"{node[name]} --> [*]" for name in self.final]
        return "\n    ".join(["stateDiagram-v2", *lines])

    def _repr_markdown_(self) -> str:
        return f"```mermaid\n{self.mermaid()}\n```"

    @property
    def thinks(self) -> bool:
        """Whether any state's choice has `think=`."""
        return any(isinstance(choice, Choice) and choice.think for choice in self.choices.values())

    def choose(self, state: str, conversation: object) -> Choice:
        """The choice for a step in `state`."""
        if state not in self.choices:
            raise MaskingError(
                f"The policy has ended, in state {state!r}. Add user input, or give step a choice."
            )
        choice = self.choices[state]
        return as_choice(choice(conversation)) if callable(choice) else choice

    def after(self, state: str, trigger: Trigger, tool: str = "") -> str | None:
        """The state that this event leads to from `state`, or None if it has no transition."""
        for transition in self._out[state]:
            if transition.trigger == trigger and _matches(tool, transition.pattern):
                return transition.target
        return None

    def after_results(self, state: str, calls: Iterable[CallAndResult]) -> str:
        """The state after one turn's results, taken in the calls' order."""
        for call, result in calls:
            if result and call and not result.message.get("is_error"):
                state = self.after(state, "call", call.name) or state
            elif result:
                state = self.after(state, "error") or state
        return state

    def follow(self, history: Sequence[Exchange]) -> str:
        """The state that the policy reaches by replaying a history that was given as messages."""
        state = before = self.start
        for n, (message, calls) in enumerate(history, 1):
            role = message and message["role"]
            if message and role == "user" and message.get("is_error"):  # The answer was invalid.
                state = self.after(before, "error") or before
            elif role == "user" or (role == "assistant" and not calls):
                trigger: Trigger = "user" if role == "user" else "reply"
                before, state = state, self.after(state, trigger) or state
            if n < len(history) or all(result for _, result in calls):
                state = self.after_results(state, calls)
        return state

    def transitions(self) -> list[Transition]:
        return [transition for leaving in self._out.values() for transition in leaving]

    def _leaving(self, state: str, given: list[Transition]) -> list[Transition]:
        """The transitions from `state`, in the order in which they are tried."""
        candidates = [t for t in given if t.source == state]
        shared = [
            Transition(state, t.trigger, t.target, t.pattern) for t in given if t.source == ANY
        ]
        if state in self.final:
            restart = Transition(state, "user", self.start)
            shared = [*(t for t in shared if t.trigger == "user"), restart]
        first: dict[tuple[str, str], Transition] = {}
        for transition in candidates + shared:
            first.setdefault((transition.trigger, transition.pattern), transition)
        return list(first.values())

    def _check_names(self, given: list[Transition]) -> None:
        sources = [t.source for t in given if t.source != ANY]
        for name in [self.start, *sources, *(t.target for t in given)]:
            if name not in self.names:
                raise MaskingError(
                    f"The policy has no state {name!r}. {did_you_mean(str(name), self.names)}"
                )

    def _check_reachable(self, can_fire: Callable[[Transition], bool]) -> None:
        reached = [self.start]
        for state in reached:
            reached += {t.target for t in self._out[state] if can_fire(t)}.difference(reached)
        for name in self.names:
            if name not in reached:
                raise MaskingError(
                    f"The policy's state {name!r} is unreachable from {self.start!r}. "
                    "Add a transition to it that can fire, or remove it."
                )


def as_policy(value: Policy | ChoiceLike | Chooser) -> Policy:
    """Read a lone choice or function as a policy with one state."""
    return value if isinstance(value, Policy) else Policy({"work": value})


def _items(given: Mapping[str, str] | None, keyword: str) -> Iterable[tuple[str, str]]:
    if given is not None and not isinstance(given, Mapping):
        raise MaskingError(f"{keyword} must look like {{state: next state}}, not {given!r}.")
    return (given or {}).items()


def _call_transitions(given: Mapping[str, Mapping[str, str]] | None) -> Iterator[Transition]:
    if given is None:
        return
    if not isinstance(given, Mapping) or not all(isinstance(v, Mapping) for v in given.values()):
        raise MaskingError(
            f"on_call must look like {{state: {{pattern: next state}}}}, not {given!r}."
        )
    for source, targets in given.items():
        for pattern, target in targets.items():
            yield Transition(source, "call", target, str(pattern))


def _matches(tool: str, pattern: str) -> bool:
    return tool == pattern or fnmatchcase(tool, pattern)


def _escape(text: str) -> str:
    """Write as entities whatever Mermaid could read as syntax. Two stars would mean emphasis."""
    safe = " _-,.'()=" + ("*" if text.count("*") == 1 else "")
    return "".join(c if c.isalnum() or c in safe else f"#{ord(c)};" for c in text)
