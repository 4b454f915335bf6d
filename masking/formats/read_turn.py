"""Reads all of a turn but its calls: how it starts, how it thinks, and how an answer ends."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from masking.formats.call_format import CallFormat, TurnStart
from masking.formats.probe import (
    ANSWER,
    CALL,
    FOLLOWUP,
    NEXT_USER,
    OUTPUT,
    QUESTION,
    REPLY,
    THOUGHT,
    USER,
    Probe,
    Unreadable,
    between,
    exchange,
)

# Probing can't guess the name of a variable, so these are tried in turn: name, on, off.
_SWITCHES = (
    ("enable_thinking", True, False),
    ("thinking", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("reasoning_effort", "high", "none"),
    ("reasoning_effort", "high", "no_think"),
)
# For a template that never writes a thought: the first pair that the tokenizer has.
_THINK_TOKENS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
)
_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)


class ThinkSwitch(NamedTuple):
    """The variables that turn thinking on and off. Both are empty if there is no switch."""

    on: Mapping[str, Any]
    off: Mapping[str, Any]


def read_think_switch(probe: Probe) -> ThinkSwitch:
    """Find the variable that turns thinking on: one that changes the prompt, not just prints."""
    for name, on, off in _SWITCHES:
        with_on, with_off = (probe.prompt([USER], {name: value}) for value in (on, off))
        if not with_on or not with_off or with_on == with_off:
            continue
        made_up = isinstance(off, str) and probe.prompt([USER], {name: "probe_level"})
        if not made_up or made_up.replace("probe_level", str(off)) != with_off:
            return ThinkSwitch({name: on}, {name: off})
    return ThinkSwitch({}, {})


def read_turn(probe: Probe, switch: ThinkSwitch) -> tuple[CallFormat, str]:
    """A format whose calls are still the default ones, and the token that ends a past answer."""
    on, off = _prompt_ends(probe, switch)
    header = _header(probe, _before_thinking(probe, on, off))
    start = TurnStart(header, off.partition(header)[2], on.partition(header)[2])
    past = probe.after_question(ANSWER, NEXT_USER).partition(header)[2]
    lead, _, closing = past.partition(FOLLOWUP)[0].partition(REPLY)
    format, close_thought = _with_thinking(probe, switch, CallFormat(start, start, "", ""), lead)
    before_answer = without_thought(format, lead)
    after_answer, end, past_end = _ends(probe, header, closing, bool(before_answer.strip()))
    if lead != before_answer and not start.empty_think and _calls_have_thought(probe, format):
        # The prompt leaves it to the model to write the empty thought that every turn has.
        start = TurnStart(header, lead.removesuffix(before_answer), start.open_think)
    start = _closed(start, format, close_thought)
    return replace(
        format,
        after_user=start,
        after_results=start,
        end=end,
        end_of_calls=past_end,
        before_answer=before_answer if before_answer.strip() else "",
        after_answer=after_answer if after_answer.strip() else "",
    ), past_end


def read_after_results(probe: Probe, switch: ThinkSwitch, format: CallFormat) -> TurnStart:
    """How a prompt ends whose last message is a result."""
    on, off = (probe.after_question(*exchange(CALL), **v).rpartition(OUTPUT)[2] for v in switch)
    if format.after_user.header in off:
        return format.after_user
    stem = _before_thinking(probe, on, off)
    if not stem.strip():  # Nothing marks a turn after a result, so such a prompt is refused.
        return format.after_user
    tokens = [found.start() for found in probe.token.finditer(stem)]
    header = stem[tokens[-1] if tokens else stem.rstrip().rfind("\n") + 1 :]
    start = TurnStart(header, off.removeprefix(stem), on.removeprefix(stem))
    return _closed(start, format, format.after_user.empty_think.partition(format.think_open)[2])


def without_thought(format: CallFormat, turn: str) -> str:
    """A past turn, less the empty thought that it starts with."""
    block = format.after_user.empty_think
    if block and turn.startswith(block) and not _is_open(block, format):
        return turn.removeprefix(block)
    opened, closed = re.escape(format.think_open), re.escape(format.think_close)
    return re.sub(rf"\A\s*(?:{opened})?\s*{closed}", "", turn)


def _prompt_ends(probe: Probe, switch: ThinkSwitch) -> tuple[str, str]:
    """What follows the user's words with thinking on and off, from the first token on."""
    ends = [probe.after_question(**variables) for variables in switch]
    if ends[0] == ends[1]:  # A few templates take their switch as a word in the system prompt.
        told = [[{"role": "system", "content": word}, USER] for word in ("/think", "/no_think")]
        on, off = (probe.prompt(messages, {}).partition(QUESTION)[2] for messages in told)
        ends = ends if on == off else [on, off]
    on, off = (end[found.start() if (found := probe.token.search(end)) else 0 :] for end in ends)
    return on, off


def _before_thinking(probe: Probe, on: str, off: str) -> str:
    """What two ends of a prompt share, up to the first marker that names thinking."""
    stem = ""
    for unit in probe.units(probe.common_start(on, off)):
        if probe.marker.match(unit) and _ABOUT_THINKING.search(unit):
            break
        stem += unit
    return stem


def _header(probe: Probe, stem: str) -> str:
    """The end of a prompt, less the tokens that end the user's message."""
    first = probe.token.match(stem)
    if first is None:
        raise Unreadable(
            "it has no assistant header that starts with a special token of this tokenizer (a "
            f"prompt ends with {stem.strip()!r:.60}), so text could forge a turn"
        )
    unprompted = probe.attempt(add_generation_prompt=False)
    user_end = unprompted[unprompted.find(first[0]) :] if first[0] in unprompted else ""
    for before in (user_end, first[0]) if unprompted else (first[0],):
        if stem.startswith(before) and probe.token.match(rest := stem[len(before) :].lstrip()):
            return rest
    return stem


def _with_thinking(
    probe: Probe, switch: ThinkSwitch, format: CallFormat, lead: str
) -> tuple[CallFormat, str]:
    """`format` with its think markers, and the text that leads from a thought to the answer."""
    header, off, on = format.after_user
    thinking = {"reasoning_content": THOUGHT}
    answered = probe.attempt({**ANSWER, **thinking}, add_generation_prompt=False, **switch.on)
    called = probe.attempt(*exchange(CALL, **thinking), **switch.on)
    shown = next((text for text in (answered, called) if THOUGHT in text), "")
    opened = between(shown, header, THOUGHT).strip("\n")
    closing = shown.partition(THOUGHT)[2]
    if opened and (marker := probe.marker.search(closing)):
        format = replace(format, think_open=opened, think_close=marker[0])
        if shown is answered and REPLY in closing:
            wrapper = without_thought(format, lead)
            closing = closing.partition(REPLY)[0].removesuffix(wrapper if wrapper.strip() else "")
        elif closing.startswith(header, marker.end()):  # The thought is a message of its own.
            closing = closing[: marker.end()] + header
        else:
            closing = closing[: marker.end()]
        return replace(format, think_close=closing.strip("\n")), closing
    markers = [unit for unit in probe.units(on + off) if probe.marker.match(unit)]
    if len(set(markers)) > 1:
        opened, closed = markers[0], markers[-1]
    elif markers:
        opened = markers[0].replace("/", "", 1)
        closed = f"{opened[0]}/{opened[1:]}"
    else:
        known = (pair for pair in _THINK_TOKENS if pair[1] in probe.tokens)
        opened, closed = next(known, _THINK_TOKENS[0])
    return replace(format, think_open=opened, think_close=closed), f"\n{closed}\n\n"


def _calls_have_thought(probe: Probe, format: CallFormat) -> bool:
    turn = probe.attempt(*exchange(CALL)).partition(format.after_user.header)[2]
    return without_thought(format, turn) != turn


def _is_open(block: str, format: CallFormat) -> bool:
    return format.think_open in block and format.think_close not in block


def _closed(start: TurnStart, format: CallFormat, close_thought: str) -> TurnStart:
    """`start` with a thought that is open if thinking is on, and closed if it is off."""
    header, off, on = start
    if _is_open(off, format):
        off += close_thought  # The model always thinks, so all we can do is close its thought.
    return TurnStart(header, off, "" if format.think_close in on else on)


def _ends(probe: Probe, header: str, past: str, wrapped: bool) -> tuple[str, str, str]:
    """What follows an answer, the token that ends it, and the one that does in the history.

    Args:
        past: the text between an answer and the user's next words.
        wrapped: whether there is text before an answer too.
    """
    first = probe.token.search(past)
    if first is None or (past[: first.start()].strip(" \n") and not wrapped):
        raise Unreadable(
            f"it ends an assistant turn with {past.lstrip()!r:.40}, which is no special token of "
            "this tokenizer"
        )
    last = probe.attempt(ANSWER, add_generation_prompt=False).partition(REPLY)[2]
    last = last.partition(header)[0]
    shared = list(probe.token.finditer(probe.common_start(last, past)))
    ends_any_message = between(probe.after_question(), first[0], header).isspace() or (
        first[0] + header in probe.after_question()
    )
    if shared and (wrapped or not ends_any_message):
        first = shared[-1]
    sampled = None if shared else probe.token.search(last)
    return past[: first.start()], (sampled or first)[0], first[0]
