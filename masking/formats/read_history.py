"""Finds which parts of a history a template drops, and where else they can go.

An order of roles that it refuses needs no probe: `Template.render_any` meets that as it comes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from masking.formats.call_format import CallFormat
from masking.formats.probe import (
    ANSWER,
    CALL,
    NEXT_USER,
    OUTPUT,
    REPLY,
    SYSTEM,
    THOUGHT,
    TOOL,
    USER,
    Probe,
    exchange,
)
from masking.formats.roles import Message, says

_TURN, _RESULT = exchange(CALL)
_TEXT, _NAME = "probe_text", "probe_name"


def find_history_workarounds(probe: Probe, format: CallFormat) -> None:
    """Set the workarounds that keep the template from dropping any part of a message."""
    _find_for_text_beside_calls(probe, format)
    _find_for_results(probe, format)
    _find_for_roles(probe, format)
    _find_for_think_tags(probe, format)
    history = [SYSTEM, USER, ANSWER, NEXT_USER]
    named = probe.prompt([{**m, "name": _NAME + m["role"]} for m in history], {})
    probe.work_around(
        unnamed=tuple(m["role"] for m in history[:3] if _NAME + m["role"] not in named)
    )


def _find_for_text_beside_calls(probe: Probe, format: CallFormat) -> None:
    spoken = exchange(CALL, content=_TEXT)
    both = exchange(CALL, content=_TEXT, reasoning_content=THOUGHT)
    answered, with_thought = [*spoken, ANSWER, NEXT_USER], probe.attempt(*both)
    now = probe.attempt(*spoken)
    if not with_thought:
        probe.work_around(thought_in_text=_TEXT in now)
    if _TEXT in now.partition(OUTPUT)[2]:
        probe.work_around(text_apart=True)
    if _TEXT in probe.attempt(*answered):
        return
    in_the_turn = format.after_text is not None and format
    probe.work_around(text_once_answered=_TEXT in now, text_before=in_the_turn or None)
    if _TEXT not in probe.attempt(*answered):
        probe.work_around(text_before=None, text_apart=True)
        lost = THOUGHT in with_thought and THOUGHT not in probe.attempt(*both)
        probe.work_around(thought_with_calls=lost)


def _find_for_results(probe: Probe, format: CallFormat) -> None:
    full, empty, quoted = (
        probe.attempt(_TURN, {**_RESULT, "content": text}) for text in (OUTPUT, "", f'"{OUTPUT}')
    )
    header = format.after_results.header
    partly = probe.attempt(*exchange(CALL, CALL._replace(id="probeIdBb"))[:2])
    probe.work_around(
        all_results=OUTPUT in partly and header not in partly.partition(OUTPUT)[2],
        no_empty_results=probe.token.findall(empty) != probe.token.findall(full),
        quotes_results=f'"\\"{OUTPUT}"' in quoted,
    )
    unprompted = probe.attempt(_TURN, _RESULT, add_generation_prompt=False)
    if unprompted + REPLY + format.end in probe.attempt(_TURN, _RESULT, ANSWER, NEXT_USER):
        probe.work_around(empty_answer_end=format.end)


def _find_for_roles(probe: Probe, format: CallFormat) -> None:
    def work_around(**fields: Any) -> None:
        probe.work_around(roles=replace(probe.template.workarounds.roles, **fields))

    def is_unanswerable(*messages: Message) -> bool:
        """Whether the prompt is written, but opens no turn after its last message."""
        text = probe.prompt(messages, {})
        last_words = max(text.rfind(message["content"]) for message in messages)
        return bool(text) and format.after_user.header not in text[max(last_words, 0) :]

    if _drops(probe, [SYSTEM, USER]):
        work_around(system_as_user="all")
    elif _drops(probe, [USER, ANSWER, SYSTEM, NEXT_USER]):
        work_around(system_as_user="late")
    elif is_unanswerable(USER, SYSTEM):
        work_around(system_as_user="last")
    probe.work_around(system_needs_user=_drops(probe, [SYSTEM, USER, _TURN, _RESULT]))
    greeting = probe.prompt([SYSTEM, ANSWER, USER], {})
    as_user = probe.prompt([SYSTEM, says("user", REPLY), USER], {}) == greeting != ""
    listed = TOOL["function"]["description"]
    work_around(needs_user=_drops(probe, [SYSTEM, _TURN, _RESULT], listed, *CALL.arguments))
    first = {
        "assistant": as_user,
        "tool": as_user or _drops(probe, [_RESULT, USER]),
        "end": _drops(probe, [SYSTEM], listed) or is_unanswerable(SYSTEM),
    }
    work_around(user_before=tuple(role for role, needed in first.items() if needed))
    if _drops(probe, [USER, NEXT_USER]) or _drops(probe, [USER, says("assistant", _TEXT), ANSWER]):
        work_around(alternate=True)


def _find_for_think_tags(probe: Probe, format: CallFormat) -> None:
    opener, closer = tags = format.think_open, format.think_close
    texts = (f"{_TEXT} {closer} {REPLY}", f"{_TEXT} {opener} {THOUGHT} {closer} {REPLY}")
    later = [NEXT_USER, says("assistant", "Yes."), NEXT_USER]
    cuts = any(_drops(probe, [USER, says("assistant", text), *later]) for text in texts)
    probe.work_around(think_tags=tags, cuts_at_think_tags=cuts)


def _drops(probe: Probe, messages: Sequence[Message], *more: str) -> bool:
    """Whether the template takes these messages, and leaves out one of their words or of `more`."""
    text = probe.prompt(messages, {})
    words = (word for m in messages for word in m["content"].split() if word.startswith("probe_"))
    return bool(text) and not all(word in text for word in (*words, *more))
