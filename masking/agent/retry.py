"""One more turn after one whose calls were all rejected, for callers that have no loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from masking.agent.observations import rejection
from masking.engine.core import MaskParts, Request
from masking.prompt.chat import Variables
from masking.prompt.messages import Message
from masking.prompt.transcript import Entry, Part, Transcript
from masking.turn import Turn

_SHORTEST_TURN = 16


def second_try(
    mask: MaskParts,
    messages: Sequence[Message],
    request: Request,
    turn: Turn,
    *,
    window: int | None,
    template_kwargs: Variables = None,
) -> Request | None:
    """The request in which the model reads why its calls were rejected, as in `run`, and goes on.

    None if `turn` stands: it has a call or no rejected one, it was cut off, or a call was
    required. The two turns share the request's limit, so it also stands if that is used up.

    Args:
        messages: those that `request`, which gave `turn`, was built from.
    """
    constraint, chat = request.constraint, mask.chat
    calls = [call for call in turn.rejected if not call.is_answer]
    if constraint.choice.mode != "auto" or turn.calls or not calls or turn.finish == "length":
        return None
    variables = chat.think_variables if constraint.choice.think else {}
    ids = tuple(chat.end_turn(turn.ids, True, constraint.compiled.ends))
    past = Part("assistant", tuple(map(Entry, [*messages, turn.to_message()])), ids)
    errors = [rejection(call, constraint.names) for call in calls]
    told = Transcript(chat, {**variables, **(template_kwargs or {})}).encode(
        errors, "assistant", [past]
    )
    prompt = [*request.prompt, *ids, *told, *chat.header("tool")]
    constraint = constraint.after(prompt)
    prefill = constraint.think_prefill if request.options.prefill else ()
    wanted = request.limit - len(turn.ids) + len(prefill)
    limit = min(wanted, window - len(prompt)) if window else wanted
    if limit - len(prefill) < _SHORTEST_TURN:
        return None
    return replace(
        request,
        prompt=prompt,
        constraint=constraint,
        prefill=prefill,
        limit=limit,
        clipped=request.clipped or limit < wanted,
        used_ids=request.used_ids | {call.id for call in calls},
    )
