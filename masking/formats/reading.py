"""Analyses a chat template: whether it can be used, its call format, and its workarounds."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from itertools import combinations
from typing import Any, NamedTuple

from masking.errors import MaskingError
from masking.formats.call_format import (
    HERMES_TAGS,
    NUMBER,
    CallFormat,
    KeyOrder,
    Notation,
    Opening,
    Parameters,
    TurnStart,
    ValueLiterals,
)
from masking.formats.probe import (
    ANSWER,
    CALL,
    FOLLOWUP,
    NEXT_USER,
    OUTPUT,
    QUESTION,
    REPLY,
    SYSTEM,
    TOOL,
    USER,
    Probe,
    Unreadable,
    between,
    exchange,
)
from masking.formats.read_calls import CallReader
from masking.formats.read_history import find_history_workarounds
from masking.formats.read_turn import ThinkSwitch, read_after_results, read_think_switch, read_turn
from masking.formats.template import HERMES, Template, TemplateFailure, hermes_source
from masking.formats.writer import Call, write_calls

_SAMPLE = Call("get_weather", {"city": "Oslo", "days": 2}, "a1b2c3d4e")
_VALUE = CALL.arguments["probe_key"]
_HERMES_CALL = re.compile(
    rf'(?P<before_name><tool_call>\s*{{\s*"name"\s*:\s*"){CALL.name}'
    rf'(?P<after_name>"\s*,\s*"arguments"\s*:\s*){{"probe_key": "{_VALUE}"}}'
    r"(?P<after_arguments>\s*}\s*</tool_call>)"
)
_JSON_LIST = {"before_name": '{"name": "', "after_arguments": "}", "between_calls": ", "}
_PYTHON_VALUE = ValueLiterals("=", "")
_PYTHON_LIST = {
    "before_name": "",
    "after_name": "(",
    "after_arguments": ")",
    "no_arguments": "()",
    "between_calls": ", ",
    "parameters": Parameters(
        "", ", ", _PYTHON_VALUE, _PYTHON_VALUE, Notation(true="True", false="False", null="None")
    ),
}
# For a template that lists tools but writes no calls: a tokenizer's tokens, and what they enclose.
_LISTS_BY_TOKEN = (
    ("<|tool_call_start|>", "<|tool_call_end|>", _PYTHON_LIST),
    ("<|tool_call|>", "<|/tool_call|>", _JSON_LIST),
)
# What a template may insist on before it writes a call at all.
_DEMANDS = ("named_results", "arguments_as_text", "no_empty_text")
_OR_IMPOSE = f" With template={HERMES!r}, the model is asked for Hermes calls instead."
_END_OF_MESSAGE = ("<|eom_id|>", "<|eom|>")


class Analysis(NamedTuple):
    """The template to render with, set to thinking off, and what was read from it."""

    template: Template
    format: CallFormat
    past_end: str
    """The token that ends an answer in the history."""
    switch: ThinkSwitch


def read(own: Template, tokens: Collection[str], *, whose: str, impose: bool) -> Analysis:
    """Read a model's template.

    Args:
        own: the model's template. Its source is empty if the model has none.
        tokens: the tokenizer's added tokens that are markup.
        whose: says where `own` came from, such as "the model's own".
        impose: use our Hermes template, whatever `own` does with tools.
    """
    if impose or not own.source:
        why = f"template={HERMES!r}" if impose else "the model has none"
        return _read_ours(Probe(own, tokens), why)
    probe = Probe(own, tokens)
    own.render([USER], [TOOL])  # Report a broken one as such.
    _find_basic_workarounds(probe)
    lists_tools = probe.template.workarounds.tools == "listed"
    if probe.template.workarounds.tools == "in_system_text" and not _writes_calls(probe):
        return _read_ours(Probe(own, tokens), f"{whose} has no tools")
    try:
        return _read_own(probe, whose)
    except (Unreadable, TemplateFailure) as error:
        if lists_tools and (_writes_calls(probe) or not _asks_for_hermes(probe)):
            raise _refusal(error, _OR_IMPOSE) from None
        analysis = _read_ours(Probe(own, tokens), f"{whose} can't be completed")
        warnings.warn(f"Our Hermes template is used in place of {whose}: {error}", stacklevel=2)
        return analysis


def _refusal(error: Unreadable | TemplateFailure, last_resort: str = "") -> MaskingError:
    if isinstance(error, TemplateFailure):
        return MaskingError(f"{error}{last_resort}")
    return MaskingError(
        f"Can't read a call format from this chat template: {error}. Check that the tokenizer "
        f"belongs to the template, or pass another as template=.{last_resort}"
    )


def _asks_for_hermes(probe: Probe) -> bool:
    return "<tool_call>" in probe.prompt([USER], {})


def _read_own(probe: Probe, whose: str) -> Analysis:
    switch = read_think_switch(probe)
    probe.template = replace(probe.template, variables={**probe.template.variables, **switch.off})
    format, past_end = read_turn(probe, switch)
    lacks = []
    if _writes_calls(probe):
        format = _read_calls(probe, format)
    else:
        format = _calls_by_rule(probe, format)
        probe.work_around(calls=format)
        lacks.append("past calls")
    if probe.template.workarounds.strings:
        lacks.append("escapes")
    if OUTPUT not in probe.attempt(*exchange(CALL)):
        probe.work_around(results_as_user=True)
        lacks.append("results")
    if probe.template.workarounds.tools == "in_system_text":
        probe.work_around(calls_to_show=write_calls(format, [_SAMPLE]).strip())
        lacks.append("the list of tools")
    format = replace(format, after_results=read_after_results(probe, switch, format))
    _find_call_workarounds(probe, format)
    find_history_workarounds(probe, format)
    origin = f"{whose}, with {' and '.join(lacks)} filled in" if lacks else whose
    return Analysis(probe.template, _completed(probe, format, origin), past_end, switch)


def _read_calls(probe: Probe, format: CallFormat) -> CallFormat:
    reader = CallReader(probe, format)
    try:
        read = reader.read()
        reader.check(read)
    except (Unreadable, TemplateFailure) as error:
        # The Hermes format is well enough known that a template's mistakes can be overlooked.
        hermes = _HERMES_CALL.search(probe.attempt(*exchange(CALL)))
        if hermes is None:
            raise
        warnings.warn(
            f"This chat template writes Hermes calls, but may garble past ones: {error}",
            stacklevel=2,
        )
        parts: dict[str, Any] = hermes.groupdict()
        twice = probe.attempt(*exchange(CALL, CALL))
        if gap := re.search(rf"{re.escape(hermes[0])}(\s*)<tool_call>", twice):
            parts["between_calls"] = gap[1]
        return replace(format, **parts)
    return read


def _calls_by_rule(probe: Probe, format: CallFormat) -> CallFormat:
    """Infer the format of a template that writes no calls, from its prompt or its tokens."""
    if _asks_for_hermes(probe):
        return format
    for opener, closer, literals in _LISTS_BY_TOKEN:
        if opener in probe.tokens:
            around = {"before_calls": opener + "[", "after_calls": "]"}
            around["after_calls"] += closer if closer in probe.tokens else ""
            fields: dict[str, Any] = {**literals, **around}
            return replace(format, **fields, opener=opener, closer="", after_text="")
    probe.after_question(*exchange(CALL))  # If it fails on a call, that is the thing to report.
    raise Unreadable(
        "it lists tools but writes no calls, and neither its prompt nor the tokenizer's tokens "
        "show their format"
    )


def _completed(probe: Probe, format: CallFormat, origin: str) -> CallFormat:
    """Add the fields that aren't read from a call: other openings, tags, ends and a sample."""
    format = replace(format, other_openings=tuple(_other_openings(probe, format)))
    if channel := _channel_of_calls(format):  # With no recipient, that channel speaks to the user.
        format = replace(format, before_preamble=channel[1] + channel[2] + channel[4])
    after_user, after_results, *fields = astuple(replace(format, tags=()))
    literals = _strings([after_user[1:], after_results[1:], fields])  # A header is not in the turn.
    tags = {found[0] for literal in literals for found in probe.token.finditer(literal)}
    if format.opener == "<tool_call>":
        tags.update(HERMES_TAGS)
    ends = {format.end, format.end_of_calls}
    other_ends = tuple(end for end in _END_OF_MESSAGE if end in probe.tokens and end not in tags)
    return replace(
        format,
        tags=tuple(sorted(tags - ends)) if tags - ends != set(HERMES_TAGS) else HERMES_TAGS,
        other_ends=other_ends,
        key_order=_key_order(probe),
        origin=origin,
        sample=write_calls(format, [_SAMPLE]).strip(),
    )


def _key_order(probe: Probe) -> KeyOrder:
    keys = dict.fromkeys(["probe_key_b", "probe_key_a", "probe_key_C"], _VALUE)
    text = probe.attempt(*exchange(Call(CALL.name, keys, CALL.id)))
    orders: dict[str, KeyOrder] = {"Cab": "sorted", "abC": "sorted, ignoring case"}
    return orders.get("".join(re.findall(r"probe_key_(\w)", text)), "given")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _strings(item)


def _other_openings(probe: Probe, format: CallFormat) -> Iterator[Opening]:
    """Ways to start a call that models are known to take, though no template writes them."""
    start, after_name = format.before_name, format.after_name
    if not format.opener and start.startswith("{") and "<|python_tag|>" in probe.tokens:
        yield Opening("<|python_tag|>" + start, after_name, "<|python_tag|>")
    if start.startswith("{") and REPLY in between(
        probe.attempt(*exchange(CALL, content=REPLY)), format.opener or "\0", start
    ):
        yield Opening(start, after_name, "")  # What looked like an opener encloses the text.
    if format.opener and re.fullmatch(r"\s*<\w+=", inner := start.removeprefix(format.opener)):
        yield Opening(inner.lstrip(), after_name, inner.lstrip())
    if channel := _channel_of_calls(format):
        tag, own, kind, body = channel.groups()
        thinking = format.think_open.removeprefix(tag).removesuffix(body)
        marked = " <|constrain|>" + kind.strip() if "<|constrain|>" in probe.tokens else kind
        yield Opening(start, tag + thinking + kind + body, "")
        for name in (own, thinking):  # The recipient may also follow the channel.
            yield Opening(tag + name + start, marked + body, "")


def _channel_of_calls(format: CallFormat) -> re.Match[str] | None:
    """Where calls and thoughts are messages in channels: a tag, a channel, a type and a tag."""
    found = re.fullmatch(r"(<[^<>]+>)(\w+)([ \w]*)(<[^<>]+>)", format.after_name)
    thinks_in_one = found and re.fullmatch(
        rf"{re.escape(found[1])}\w+{re.escape(found[4])}", format.think_open
    )
    return found if thinks_in_one else None


def _read_ours(own: Probe, why: str) -> Analysis:
    """Analyse our Hermes template, with the model's own role markers or else ChatML's."""
    ours = Probe(Template(hermes_source(), own.template.variables), own.tokens)
    try:
        turn, end = read_turn(own, read_think_switch(own))
        ours.template = Template(hermes_source(), {"frame": _role_markers(own, turn, end)})
    except (Unreadable, TemplateFailure) as error:
        try:
            turn, end = read_turn(ours, ThinkSwitch({}, {}))
        except Unreadable:
            # What is wrong with the model's own template, and not with ChatML in its place.
            if own.template.source:
                raise _refusal(error) from None
            raise MaskingError(
                "This tokenizer has no chat template, and lacks the special tokens <|im_start|> "
                "and <|im_end|> that ours needs. Use an instruction-tuned model's, or pass "
                "template=."
            ) from None
    start = turn.after_user if turn.think_open == "<think>" else TurnStart(turn.after_user.header)
    format = _completed(ours, CallFormat(start, start, end, end), f"ours, since {why}")
    ours.work_around(unnamed=("system", "user", "assistant"))
    return Analysis(ours.template, format, end, ThinkSwitch({}, {}))


def _role_markers(own: Probe, turn: CallFormat, end: str) -> dict[str, str]:
    """The text around each role's message, as our template takes it."""
    header = turn.after_user.header
    text = own.template.render([USER, ANSWER, NEXT_USER], None)
    after_answer = between(text, REPLY, FOLLOWUP)
    user = after_answer.partition(end)[2].lstrip()
    if not own.token.match(user) or user not in text.partition(QUESTION)[0]:
        raise Unreadable(
            "it has no header for a user's turn that starts with a special token of this "
            "tokenizer, so there is nowhere to put results"
        )
    system = user.replace("user", "system")
    end_user = between(text, QUESTION, header)
    with suppress(TemplateFailure):  # Some templates refuse a system message.
        text = own.template.render([SYSTEM, USER], None)
    if system not in text:
        system = user
    return {
        "start": text.partition(system)[0],
        "system": system,
        "user": user,
        "assistant": header,
        "end_user": end_user,
        "end_assistant": after_answer.removesuffix(user),
    }


def _writes_calls(probe: Probe) -> bool:
    """Whether a past call's arguments appear, and not as the `repr` of a dict."""
    text = probe.attempt(*exchange(CALL))
    return CALL.arguments["probe_key"] in text and str(CALL.arguments) not in text


def _find_basic_workarounds(probe: Probe) -> None:
    """Find the workarounds with which the template writes the tools, a call and its result."""
    if CALL.name not in probe.prompt([USER], {}):
        probe.work_around(tools="in_system_key")
        if CALL.name not in probe.prompt([USER], {}):
            probe.work_around(tools="in_system_text")
    fewest_first = (some for n in range(len(_DEMANDS) + 1) for some in combinations(_DEMANDS, n))
    for demands in fewest_first:
        probe.work_around(**{demand: demand in demands for demand in _DEMANDS})
        if _writes_calls(probe):
            break
    else:
        probe.work_around(**dict.fromkeys(_DEMANDS, False))
        return
    text = probe.attempt(*exchange(CALL))
    if "no_empty_text" not in demands:  # Inkling writes a whole message for an empty text.
        probe.work_around(no_empty_text=True)
        shorter = _writes_calls(probe) and len(probe.attempt(*exchange(CALL))) < len(text)
        probe.work_around(no_empty_text=shorter)
    start = text.partition(CALL.arguments["probe_key"])[0]
    if CALL.id in start and CALL.name not in start:  # The id stands in the name's place.
        probe.work_around(ids="counted")
    elif f"functions.{CALL.name}:0" in start:  # The template makes up the id that results quote.
        probe.work_around(ids="counted_per_turn")
    elif CALL.id in start or not probe.attempt(*exchange(Call(*CALL[:2], "of_another_length"))):
        probe.work_around(ids="short")


def _find_call_workarounds(probe: Probe, format: CallFormat) -> None:
    """Find the workarounds for several calls, text beside calls, and a result without a call."""
    numbered = NUMBER in format.before_name + format.after_name
    if numbered and probe.template.workarounds.ids == "given":
        probe.work_around(ids="counted")  # It finds a result's number by its id, so ids are unique.
    one_call = format.between_calls is None
    probe.work_around(one_call=one_call)
    turn, result = exchange(CALL)
    alone, paired = (probe.attempt(first, result).partition(OUTPUT)[1:] for first in (ANSWER, turn))
    quotes_ids = probe.template.workarounds.ids != "given"
    probe.work_around(
        results_need_calls=alone != paired
        or quotes_ids
        or one_call
        or format.end_of_calls != format.end
    )
