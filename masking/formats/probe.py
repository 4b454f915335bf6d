"""Learns how a template writes, by rendering made-up messages and reading the result."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from masking.errors import MaskingError
from masking.formats.call_format import CallFormat, TurnStart
from masking.formats.template import HERMES, Message, Template, TemplateFailure, hermes_source

NAME = "probe_tool"
ARGUMENTS = {"probe_key": "probe_value"}
TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": NAME,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"probe_key": {"type": "string", "description": "A key."}},
            "required": ["probe_key"],
        },
    },
}
_CALL = {"id": "probe0001", "type": "function", "function": {"name": NAME, "arguments": ARGUMENTS}}
SYSTEM: Message = {"role": "system", "content": "probe_system"}
USER: Message = {"role": "user", "content": "probe_question"}
ANSWER: Message = {"role": "assistant", "content": "probe_answer"}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT: Message = {"role": "tool", "content": "probe_result", "tool_call_id": _CALL["id"]}


def adopt(own: Template, control: re.Pattern[str], *, impose: bool) -> tuple[Template, CallFormat]:
    """The template to use for a model whose own is `own`, and its format.

    Args:
        own: it has an empty source if the model has none.
        control: matches the tokenizer's control tokens.
        impose: use our Hermes template, whatever `own` does with tools.
    """
    calls = None if impose or not own.source else _read_calls(own)
    if calls is not None:
        return own, replace(_read_turn(own, control), **calls)
    ours = Template(hermes_source(), own.variables)
    try:
        format = _read_turn(own, control)
        frame = _role_markers(own, format, control)
        return replace(ours, variables={"frame": frame}), format
    except MaskingError:
        with suppress(MaskingError):
            return ours, _read_turn(ours, control)
        if own.source:
            raise  # What is wrong with the model's own frame, and not with ChatML in its place.
    raise MaskingError(
        "This tokenizer has no chat template, and lacks the special tokens <|im_start|> and "
        "<|im_end|> that ours needs. Use an instruction-tuned model's, or pass template=."
    )


def _read_calls(template: Template) -> dict[str, Any] | None:
    """The fields of `CallFormat` for a call, or None if the template has no use for tools."""
    prompt = template.render([USER], [TOOL])
    if NAME not in prompt:
        return None
    written = _after(template.render([USER, CALLING, RESULT], [TOOL]), USER["content"])
    if "probe_value" not in written and "<tool_call>" in prompt:
        return None  # It asks for Hermes calls, but would lose them from the history.
    arguments = json.dumps(ARGUMENTS)
    shape = (
        rf'(?P<before_name><tool_call>\s*{{\s*"name"\s*:\s*"){NAME}'
        rf'(?P<after_name>"\s*,\s*"arguments"\s*:\s*){re.escape(arguments)}'
        rf"(?P<after_arguments>\s*}}\s*</tool_call>)"
    )
    call = re.search(shape, written)
    if call is None:
        sample = next((p for p in written.split("\n\n") if NAME in p), written).strip()
        raise MaskingError(
            f"This chat template writes tool calls in another format, such as {sample!r:.120}. "
            "Only the Hermes format is supported: JSON with a name and arguments, between "
            f"<tool_call> tags. Use a model that was trained on it, or pass template={HERMES!r} "
            "to impose it."
        )
    parts = call.groupdict()
    with suppress(TemplateFailure):  # Some templates refuse a second call.
        twice = template.render([USER, {**CALLING, "tool_calls": [_CALL, _CALL]}], [TOOL])
        if between := re.search(rf"{re.escape(call[0])}(\s*)<tool_call>", twice):
            parts["between_calls"] = between[1]
    return parts


def _read_turn(template: Template, control: re.Pattern[str]) -> CallFormat:
    """The parts of `CallFormat` around the calls: the header, the think block and the end."""
    header, off = _read_header(template, control, thinking=False)
    _, on = _read_header(template, control, thinking=True)
    closing = _after(template.render([USER, ANSWER, USER], [TOOL]), ANSWER["content"]).lstrip()
    end = control.match(closing)
    if end is None:
        raise MaskingError(
            f"This chat template ends an assistant turn with {closing!r:.40}, which is no special "
            "token of this tokenizer. Use the tokenizer that belongs to the template."
        )
    open_think = on if on and "</think>" not in on else ""
    if off and "</think>" not in off:  # The model always thinks, so all we can do is close it.
        off += "\n</think>\n\n"
    start = TurnStart(header, off, open_think)
    return CallFormat(start, start, end[0], end[0])


def _read_header(template: Template, control: re.Pattern[str], thinking: bool) -> tuple[str, str]:
    """The assistant header, and the think block or the part of one that follows it."""
    prompt = template.render([USER], [TOOL], enable_thinking=thinking, thinking=thinking)
    tail = _after(prompt, USER["content"]).lstrip()
    user_end = control.match(tail)
    header, tag, block = tail[user_end.end() if user_end else 0 :].lstrip().partition("<think>")
    if not control.match(header):
        raise MaskingError(
            f"The chat template has no assistant header that starts with a special token of this "
            f"tokenizer (a prompt ends with {tail!r:.60}), so text could forge a turn. Use the "
            "tokenizer that belongs to the template, or add its role markers as special tokens."
        )
    return header, tag + block


def _role_markers(
    template: Template, format: CallFormat, control: re.Pattern[str]
) -> dict[str, str]:
    """The text around each role's turn, as our Hermes template takes it."""
    text = template.render([USER, ANSWER, USER], None)
    between = _after(text, ANSWER["content"]).partition(USER["content"])[0]
    user = _after(between, format.end).lstrip()
    end_user = _after(text, USER["content"]).partition(format.after_user.header)[0]
    if not control.match(user) or user not in text.partition(USER["content"])[0]:
        raise MaskingError(
            "The chat template has no header for a user's turn that starts with a special token "
            "of this tokenizer, so there is nowhere to put results. Pass another as template=."
        )
    system = user.replace("user", "system")
    with suppress(TemplateFailure):  # Some templates refuse a system message.
        text = template.render([SYSTEM, USER], None)
    if system not in text:
        system = user
    return {
        "start": text.partition(system)[0],
        "system": system,
        "user": user,
        "assistant": format.after_user.header,
        "end_user": end_user,
        "end_assistant": between.removesuffix(user),
    }


def _after(text: str, part: str) -> str:
    return text.partition(part)[2]
