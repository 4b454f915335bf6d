"""The results that a turn is owed. They wait in their slots, and join the context together."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from masking.agent.history import after_results
from masking.agent.observations import observation
from masking.errors import MaskingError
from masking.prompt.transcript import Piece, Slot
from masking.turn import RejectedCall, ToolCall

if TYPE_CHECKING:
    from masking.agent.conversation import Conversation


def answer(
    conversation: Conversation, given: ToolCall | str, result: object, source: str | None
) -> None:
    """Put a result in its call's slot, and append the turn's results if it was the last."""
    context, workspace, window = conversation._context, conversation.workspace, conversation._window
    last = context.last
    at, call = _open_slot(conversation, given)
    entry = observation(call, result, source, workspace, conversation._variation, last.turns + at)
    slots = (*last.slots[:at], Slot(call, entry), *last.slots[at + 1 :])
    # With a workspace, `compact` can always take a result out again.
    if not workspace:
        window.admit_text(last.end, entry.message["content"], conversation._mask)
    ids, part = encode_results(conversation, slots, last.state)
    if not workspace:
        window.admit(last.end, len(ids))
    if all(slot.result for slot in slots):
        context.append((ids, part))
    else:
        context.parts[-1] = replace(last, slots=slots)


def encode_results(conversation: Conversation, slots: tuple[Slot, ...], state: str) -> Piece:
    """The results that are in, as they follow a turn that left the policy in `state`."""
    entries = [slot.result for slot in slots if slot.result]
    state = after_results(conversation._policy, state, slots)
    return conversation._encode(entries, "assistant", state)


def refuse_while_owed(conversation: Conversation, action: str) -> None:
    """Raise if anything but a result would come between a call and its result."""
    if owed := _owed(conversation):
        raise MaskingError(
            f"A result is still owed for {owed}. Call observe(call, result) before {action}."
        )


def _open_slot(conversation: Conversation, given: ToolCall | str) -> tuple[int, ToolCall]:
    wanted = getattr(given, "id", given)
    for at, slot in enumerate(conversation._context.last.slots):
        call = slot.call
        fits = call and call.id == wanted and call.name == getattr(given, "name", call.name)
        if call and fits and not slot.result:
            return at, call
    if isinstance(given, RejectedCall):
        raise MaskingError(
            f"{wanted} was rejected, and the model has been told why. Observe only turn.calls."
        )
    raise MaskingError(
        f"No result is owed for {wanted!r:.80}: that call is unknown, or has its result. "
        f"Pending: {_owed(conversation) or 'none'}."
    )


def _owed(conversation: Conversation) -> str:
    return ", ".join(f"{call.name} ({call.id})" for call in conversation.pending)
