"""The state machine that picks each step's choice."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from masking.agent.mermaid import diagram
from masking.choice import Choice, ChoiceLike, as_choice
from masking.errors import MaskingError, did_you_mean

if TYPE_CHECKING:
    from masking.agent.conversation import Conversation
    from masking.mask import ToolMask

Chooser: TypeAlias = Callable[["Conversation"], ChoiceLike]
Trigger: TypeAlias = Literal["user", "reply", "call", "error"]
ANY = "*"


class Transition(NamedTuple):
    source: str
    trigger: Trigger
    target: str
    pattern: str = ""
    """The tools whose calls fire it."""


class Policy:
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

    >>> policy = Policy(
    ...     {"browse": Choice.specified("browser_*"), "report": Choice.none()},
    ...     on_call={"browse": {"browser_close": "report"}},
    ...     on_reply={"report": "done"},
    ...     final="done",
    ... )
    """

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
    ) -> None:
        if not isinstance(states, Mapping) or not states:
            raise MaskingError(f"A policy needs states, as {{name: choice}}, not {states!r}.")
        self._choices = {name: c if callable(c) else as_choice(c) for name, c in states.items()}
        self._start = next(iter(states)) if start is None else start
        self._final = (final,) if isinstance(final, str) else tuple(final or ())
        self._names = tuple(dict.fromkeys([*states, *self._final]))
        given = [
            *(Transition(s, "user", t) for s, t in _items(on_user, "on_user")),
            *(Transition(s, "reply", t) for s, t in _items(on_reply, "on_reply")),
            *(Transition(s, "error", t) for s, t in _items(on_error, "on_error")),
            *_call_transitions(on_call),
        ]
        self._check_names(given)
        self._out = {name: self._leaving(name, given) for name in self._names}
        self._check_reachable(lambda transition: True)

    @classmethod
    def reply_first(cls, then: Policy | ChoiceLike | Chooser = "auto") -> Policy:
        """After new user input, reply before acting. Then the work goes on under `then`."""
        work = as_policy(then)
        resumes = {name: work._after(name, "user") or name for name in work._names}
        replies = {target: f"reply, then {target}" for target in resumes.values()}
        on_user = {name: replies[target] for name, target in resumes.items()}
        on_user |= {reply: on_user[target] for target, reply in replies.items()}
        transitions = [t for t in work._transitions() if t.trigger != "user"]
        transitions += [Transition(source, "user", reply) for source, reply in on_user.items()]
        transitions += [Transition(reply, "reply", target) for target, reply in replies.items()]
        # A state that only user input led to is now reached through its reply.
        states = work._choices | dict.fromkeys(replies.values(), Choice.none())
        return from_transitions(states, work._start, work._final, transitions)

    def check(self, mask: ToolMask) -> None:
        """Raise if the policy doesn't fit the mask's tools. A `Conversation` does this for you."""
        tools = mask._catalog.names
        allowed: dict[str, Iterable[str]] = {}
        for name, choice in self._choices.items():
            try:
                allowed[name] = tools if callable(choice) else mask._bind(choice).names
            except MaskingError as error:
                raise MaskingError(f"In the policy's state {name!r}: {error}") from None
        for source, trigger, _, pattern in self._transitions():
            if trigger == "call" and not any(_matches(tool, pattern) for tool in tools):
                raise MaskingError(
                    f"In the policy's state {source!r}: on_call's pattern {pattern!r} matches no "
                    f"tool. {did_you_mean(pattern, tools)}"
                )

        def can_fire(transition: Transition) -> bool:
            source, trigger, _, pattern = transition
            if trigger == "call":
                return any(_matches(tool, pattern) for tool in allowed.get(source, ()))
            mode = getattr(self._choices.get(source), "mode", None)
            return trigger != "reply" or mode not in ("required", "specified")

        self._check_reachable(can_fire)

    def mermaid(self) -> str:
        """The policy as a Mermaid state diagram."""
        return diagram(self)

    def _repr_markdown_(self) -> str:
        return f"```mermaid\n{self.mermaid()}\n```"

    def _choose(self, state: str, conversation: Conversation) -> Choice:
        if state not in self._choices:
            raise MaskingError(
                f"The policy has ended, in state {state!r}. Add user input, or give step a choice."
            )
        choice = self._choices[state]
        return as_choice(choice(conversation)) if callable(choice) else choice

    def _after(self, state: str, trigger: Trigger, tool: str = "") -> str | None:
        """Where this event leads from `state`, if it has a transition."""
        for transition in self._out[state]:
            if transition.trigger == trigger and _matches(tool, transition.pattern):
                return transition.target
        return None

    def _transitions(self) -> list[Transition]:
        return [transition for leaving in self._out.values() for transition in leaving]

    def _leaving(self, state: str, given: list[Transition]) -> list[Transition]:
        """The transitions from `state`, in the order in which they are tried."""
        candidates = [t for t in given if t.source == state]
        shared = [t._replace(source=state) for t in given if t.source == ANY]
        if state in self._final:
            restart = Transition(state, "user", self._start)
            shared = [*(t for t in shared if t.trigger == "user"), restart]
        first: dict[tuple[str, str], Transition] = {}
        for transition in candidates + shared:
            first.setdefault((transition.trigger, transition.pattern), transition)
        return list(first.values())

    def _check_names(self, given: list[Transition]) -> None:
        for name in self._names:
            if not isinstance(name, str) or name in ("", ANY):
                raise MaskingError(f"{name!r} can't name a state. Use a word, such as 'browse'.")
        sources = [t.source for t in given if t.source != ANY]
        for name in [self._start, *sources, *(t.target for t in given)]:
            if name not in self._names:
                raise MaskingError(
                    f"The policy has no state {name!r}. {did_you_mean(str(name), self._names)}"
                )

    def _check_reachable(self, can_fire: Callable[[Transition], bool]) -> None:
        reached = [self._start]
        for state in reached:
            reached += {t.target for t in self._out[state] if can_fire(t)}.difference(reached)
        for name in self._names:
            if name not in reached:
                raise MaskingError(
                    f"The policy's state {name!r} is unreachable from {self._start!r}. "
                    "Add a transition to it that can fire, or remove it."
                )


def as_policy(value: Policy | ChoiceLike | Chooser) -> Policy:
    """Read a lone choice or function as a policy with one state."""
    return value if isinstance(value, Policy) else Policy({"work": value})


def from_transitions(
    states: Mapping[str, ChoiceLike | Chooser],
    start: str,
    final: Iterable[str],
    transitions: Iterable[Transition],
) -> Policy:
    """The policy that has these transitions."""
    on: dict[str, dict[str, str]] = {"user": {}, "reply": {}, "error": {}}
    on_call: dict[str, dict[str, str]] = {}
    for source, trigger, target, pattern in transitions:
        if trigger == "call":
            on_call.setdefault(source, {})[pattern] = target
        else:
            on[trigger][source] = target
    return Policy(
        states,
        start=start,
        final=final,
        on_user=on["user"],
        on_reply=on["reply"],
        on_call=on_call,
        on_error=on["error"],
    )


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
