"""Finds out what `Workarounds` a template needs."""

from itertools import combinations

from masking.formats.call_format import NUMBER, CallFormat
from masking.formats.probe import (
    ANSWER,
    CALL,
    NEXT_USER,
    OUTPUT,
    REPLY,
    SYSTEM,
    THOUGHT,
    USER,
    Probe,
    exchange,
)

# What a template may insist on before it writes a call at all.
_DEMANDS = ("named_results", "arguments_as_text", "no_empty_text")


def writes_calls(probe: Probe) -> bool:
    """Whether a past call's arguments appear, and not as the `repr` of a dict."""
    text = probe.attempt(*exchange(CALL))
    return CALL.arguments["probe_key"] in text and str(CALL.arguments) not in text


def find_basic_workarounds(probe: Probe) -> None:
    """Fill in what the template needs in order to write the tools, a call and its result."""
    if CALL.name not in probe.prompt([USER], {}):
        probe.work_around(tools="in_system_key")
        if CALL.name not in probe.prompt([USER], {}):
            probe.work_around(tools="in_system_text")
    fewest_first = (some for n in range(len(_DEMANDS) + 1) for some in combinations(_DEMANDS, n))
    for demands in fewest_first:
        probe.work_around(**{demand: demand in demands for demand in _DEMANDS})
        if writes_calls(probe):
            break
    else:
        probe.work_around(**dict.fromkeys(_DEMANDS, False))
        return
    text = probe.attempt(*exchange(CALL))
    if "no_empty_text" not in demands:  # Inkling writes a whole message for an empty text.
        probe.work_around(no_empty_text=True)
        shorter = writes_calls(probe) and len(probe.attempt(*exchange(CALL))) < len(text)
        probe.work_around(no_empty_text=shorter)
    start = text.partition(CALL.arguments["probe_key"])[0]
    if CALL.id in start and CALL.name not in start:  # The id stands in the name's place.
        probe.work_around(ids="counted")
    elif f"functions.{CALL.name}:0" in start:  # The template makes up the id that results quote.
        probe.work_around(ids="counted_per_turn")
    elif CALL.id in start or not probe.attempt(*exchange(CALL._replace(id="of_another_length"))):
        probe.work_around(ids="short")


def find_call_workarounds(probe: Probe, format: CallFormat) -> None:
    """Fill in what it needs for several calls, text beside calls, and a result without a call."""
    if (
        NUMBER in format.before_name + format.after_name
        and probe.template.workarounds.ids == "given"
    ):
        probe.work_around(
            ids="counted"
        )  # It finds a result's number by its id, which must be unique.
    one_call = format.between_calls is None
    spoken = probe.attempt(*exchange(CALL, content=REPLY))
    probe.work_around(one_call=one_call, text_apart=REPLY in spoken.partition(OUTPUT)[2])
    turn, result = exchange(CALL)
    alone, paired = (probe.attempt(first, result).partition(OUTPUT)[1:] for first in (ANSWER, turn))
    quotes_ids = probe.template.workarounds.ids != "given"
    probe.work_around(
        results_need_calls=alone != paired
        or quotes_ids
        or one_call
        or format.end_of_calls != format.end
    )


def find_message_workarounds(probe: Probe) -> None:
    """Fill in what it needs so as not to drop a message, or object to one."""
    turn, result = exchange(CALL)
    full, empty = (probe.attempt(turn, {**result, "content": text}) for text in (OUTPUT, ""))
    probe.work_around(no_empty_results=probe.token.findall(empty) != probe.token.findall(full))
    if not probe.attempt(*exchange(CALL, content=REPLY, reasoning_content=THOUGHT)):
        probe.work_around(thought_in_text=REPLY in probe.attempt(*exchange(CALL, content=REPLY)))
    if late := probe.prompt([USER, ANSWER, SYSTEM, NEXT_USER], {}):
        probe.work_around(late_system_as_user=SYSTEM["content"] not in late)
    if SYSTEM["content"] not in (text := probe.prompt([SYSTEM, USER, turn, result], {})) and text:
        probe.work_around(system_needs_user=SYSTEM["content"] in probe.prompt([SYSTEM, USER], {}))
