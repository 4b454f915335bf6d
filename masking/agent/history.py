"""Starting a context: the system prompt and tools, and any messages that came before."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from masking.errors import MaskingError
from masking.prompt.messages import Message, normalise
from masking.prompt.results import find_url
from masking.prompt.transcript import Context, Entry, Part, Slot
from masking.turn import ToolCall

if TYPE_CHECKING:
    from masking.agent.policy import Policy
    from masking.mask import ToolMask


def begin(
    mask: ToolMask,
    system: str | None,
    messages: Sequence[Any] | None,
    policy: Policy,
    template_kwargs: Mapping[str, Any],
) -> Context:
    """The context that holds these. The policy follows the messages as if it had been there."""
    past = as_json(normalise(messages), "messages", default=str) if messages else []
    head = [] if system is None else normalise([{"role": "system", "content": system}])
    if past and past[0]["role"] == "system":
        if head:
            raise MaskingError("messages has a system prompt, and so has system=. Drop one.")
        head = [past.pop(0)]
    context, opening = Context(), Part("opening", tuple(map(Entry, head)), policy._start)
    context.append((_opening(mask, head, template_kwargs), opening))
    if past:
        entries, slots, state = _replay(past, mask, policy)
        part = Part(entries[-1].message["role"], entries, state, slots, given=True)
        context.append((encode_past(mask, opening, entries, template_kwargs), part))
    return context


def encode_past(
    mask: ToolMask, opening: Part, entries: Iterable[Entry], template_kwargs: Mapping[str, Any]
) -> list[int]:
    """The ids of a history, as the template renders it after the system prompt and the tools."""
    head = [entry.message for entry in opening.entries]
    ids = mask._chat.history([*head, *(entry.message for entry in entries)], template_kwargs)
    # Not the context's own opening: a loaded one may list the tools in another order or wording.
    start = _opening(mask, head, template_kwargs)
    if ids[: len(start)] != start:
        raise MaskingError(
            "The chat template changes the system prompt for these messages, so the conversation "
            "can't grow by appending. Give the mask template='hermes'."
        )
    return ids[len(start) :]


def after_results(policy: Policy, state: str, slots: Iterable[Slot]) -> str:
    """The state after one turn's results, taken in the calls' order."""
    for slot in slots:
        if slot.result and slot.call and not slot.result.message.get("is_error"):
            state = policy._after(state, "call", slot.call.name) or state
        elif slot.result:
            state = policy._after(state, "error") or state
    return state


def as_json(value: Any, name: str, default: Callable[[Any], Any] | None = None) -> Any:
    """A copy that is sure to survive `save`, and that the caller can't change."""
    try:
        return json.loads(json.dumps(value, default=default))
    except (TypeError, ValueError, RecursionError) as error:
        raise MaskingError(f"{name} must hold plain JSON values: {error}.") from None


def _opening(mask: ToolMask, head: list[Message], template_kwargs: Mapping[str, Any]) -> list[int]:
    return mask._chat.opening(head[0]["content"] if head else None, template_kwargs)


def _replay(
    messages: list[Message], mask: ToolMask, policy: Policy
) -> tuple[tuple[Entry, ...], tuple[Slot, ...], str]:
    """The entries, the slots of a last turn that still owes results, and the state."""
    entries: list[Entry] = []
    slots: list[Slot] = []
    state, turn_end = policy._start, 0
    for n, message in enumerate(messages):
        if message["role"] == "tool":
            entries.append(_answer(message, slots))
            continue
        state = after_results(policy, state, slots)
        calls = enumerate(message.get("tool_calls", ()))
        slots = [Slot(_call(call, f"call_given_{n}_{i}", mask)) for i, call in calls]
        rejected = n + 1 < len(messages) and messages[n + 1]["role"] == "tool"
        if message["role"] == "user":
            state = policy._after(state, "user") or state
        elif message["role"] == "assistant" and not slots and not rejected:
            state = policy._after(state, "reply") or state
        entries.append(Entry(message))
        turn_end = len(entries)
    if all(slot.result for slot in slots):
        return tuple(entries), (), after_results(policy, state, slots)
    return tuple(entries[:turn_end]), tuple(slots), state


def _call(given: Mapping[str, Any], default_id: str, mask: ToolMask) -> ToolCall:
    name, catalog = given["function"]["name"], mask._catalog
    original = catalog.tools[catalog.index[name]].original_name if name in catalog.index else name
    return ToolCall(
        str(given.get("id", default_id)), name, original, given["function"]["arguments"]
    )


def _answer(message: Message, slots: list[Slot]) -> Entry:
    """Put a result in its call's slot: the one with its id, or else the first that is open."""
    calls = {at: slot.call for at, slot in enumerate(slots) if slot.call and not slot.result}
    wanted = message.get("tool_call_id")
    fitting = [at for at, call in calls.items() if call.id == wanted]
    fitting += [at for at, call in calls.items() if not wanted or call.id.startswith("call_given_")]
    call = calls[fitting[0]] if fitting else None
    entry = Entry(message, not message.get("is_error"), find_url(call and call.arguments))
    if call:
        slots[fitting[0]] = Slot(call, entry)
    else:
        slots.append(Slot(None, entry))
    return entry
