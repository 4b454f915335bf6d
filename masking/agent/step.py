"""One step. Nothing changes until the model's turn is complete, and then all changes at once."""

from __future__ import annotations

from collections.abc import Generator
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from masking.agent.answers import encode_results, refuse_while_owed
from masking.agent.call_ids import with_unused_ids
from masking.agent.observations import recital, rejection
from masking.agent.stats import Tokens
from masking.choice import ChoiceLike
from masking.errors import MaskingError
from masking.prompt.transcript import Entry, Part, Piece, Slot
from masking.turn import CallEnd, Event, RejectedCall, ToolCall, Turn

if TYPE_CHECKING:
    from masking.agent.conversation import Conversation
    from masking.constraint.automaton import Constraint


def take_step(
    conversation: Conversation, choice: ChoiceLike | None = None, **options: Any
) -> Generator[Event, None, None]:
    """The events of one step. Misuse is refused here, and not at the first event."""
    refuse_while_owed(conversation, "step")
    if "template_kwargs" in options:
        raise MaskingError("template_kwargs hold for a whole run. Pass them to Conversation.")
    options = {"cache_salt": conversation._salt} | options
    # A local cache is this conversation's own, so it needs no salt.
    if options["cache_salt"] is None or not conversation._remote:
        del options["cache_salt"]
    if choice is None:
        choice = conversation._policy._choose(conversation.state, conversation)
    constraint = conversation._mask._bind(choice)
    return _events(conversation, conversation._context.last, constraint, options)


def _events(
    conversation: Conversation, last: Part, constraint: Constraint, options: dict[str, Any]
) -> Generator[Event, None, None]:
    todo = recital(conversation.workspace, last.turns)
    lead = [conversation._encode([todo], last.role, last.state)] if todo else []
    header = conversation._mask._chat.header("user" if todo else last.role)
    prompt = conversation.ids
    prompt += [*lead[0][0], *header] if lead else header
    window = conversation._measure()
    limited = window.limit(len(prompt) + len(constraint.prefill), conversation._model, options)
    order: dict[str, int] = {}
    events = conversation._session.stream(prompt, constraint, **limited)
    for event in with_unused_ids(events, conversation._context.call_ids()):
        if isinstance(event, CallEnd):
            order.setdefault(event.call.id, len(order))
        if isinstance(event, Turn):
            if event.finish == "length" and limited is not options:
                raise window.full(last.end)
            if conversation._context.last is not last:
                raise MaskingError("The conversation changed during this step. Take it again.")
            pieces = _pieces(conversation, event, header, constraint, order)
            conversation._context.append(*lead, *pieces)
        yield event


def _pieces(
    conversation: Conversation,
    turn: Turn,
    header: list[int],
    constraint: Constraint,
    order: dict[str, int],
) -> list[Piece]:
    """A turn as it was sampled, and its results if none of them is the caller's to give."""
    automaton, state = constraint.automaton, conversation.state
    ended = bool(turn.ids) and turn.ids[-1] in automaton.ends
    ids = [*header, *turn.ids, *([] if ended else [automaton.end])]
    calls: list[ToolCall | RejectedCall] = [*deepcopy(turn.calls), *turn.rejected]
    slots = tuple(
        Slot(call) if isinstance(call, ToolCall) else Slot(None, rejection(call, constraint.names))
        for call in sorted(calls, key=lambda call: order[call.id])
    )
    if not slots:
        state = conversation._policy._after(state, "reply") or state
    usage = Tokens(*conversation._session.usage, written=len(turn.ids))
    written = ids, Part("assistant", (Entry(turn.to_message()),), state, slots, usage)
    if slots and not turn.calls:
        return [written, encode_results(conversation, slots, state)]
    return [written]
