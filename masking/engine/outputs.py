"""Reads a turn from a model's output in any form: ids, decoded text, or a pipeline's result."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np

from masking.constraint import Constraint, Ids, parse_turn
from masking.engine.core import MaskParts
from masking.errors import MaskingError
from masking.formats.call_format import CallFormat
from masking.formats.writer import Call, write_calls
from masking.prompt.messages import read_messages
from masking.tokenizer.encoder import any_of
from masking.turn import Turn

_SAMPLE = 120  # This many bytes of a prompt are in no turn by chance.


def parse_output(mask: MaskParts, constraint: Constraint, output: Any, pad: int) -> Turn:
    if isinstance(output, list | tuple) and output and isinstance(output[0], Mapping | str):
        if len(output) > 1:
            raise MaskingError(f"Expected one output, but got {len(output)}. Parse each in turn.")
        [output] = output
    match output:
        case str():
            return _parse_text(mask, constraint, output, pad, may_be_cut=True)
        case {"generated_text": str(text)}:
            return _parse_text(mask, constraint, text, pad)
        case {"generated_text": [*_, message]}:
            return _parse_text(mask, constraint, _as_written(mask, message), pad)
        case {"generated_token_ids": ids} | {"sequences": ids}:
            output = ids
    return parse_turn(constraint, one_sequence(output), pad, faithful=mask.faithful)


def id_array(ids: Any) -> Ids | None:
    """A list or tensor of ids as an array of the same shape. None for anything else."""
    with suppress(TypeError, ValueError):
        array = np.asarray(ids.detach().cpu() if hasattr(ids, "detach") else ids)
        if array.ndim and (array.dtype.kind in "iub" or not array.size):
            return array.astype(np.intp, copy=False)
    return None


def one_sequence(ids: Any) -> Ids:
    """A list or tensor of ids as a flat array. A batch of one will do."""
    array = id_array(ids)
    if array is not None and array.shape[:-1] in ((), (1,)):
        return array.reshape(-1)
    found = f"a {type(ids).__name__}" if array is None else f"a batch of {len(array)}"
    raise MaskingError(f"Expected one sequence of token ids, such as out[0], but got {found}.")


def _parse_text(
    mask: MaskParts, constraint: Constraint, text: str, pad: int, *, may_be_cut: bool = False
) -> Turn:
    """The text of a whole sequence, or of the turn alone.

    Decoding usually skips the end token, so a turn has ended unless a call is left open.

    Args:
        may_be_cut: a text that has its header has kept its end token too, if there was one.
    """

    def parse(ids: list[int], *, has_ended: bool = True) -> Turn:
        turn = parse_turn(constraint, np.array(ids, np.intp), pad, faithful=mask.faithful)
        if turn.finish != "length" or not has_ended:
            return turn
        closed = parse_turn(constraint, np.array([*ids, mask.compiled.end]), pad, faithful=False)
        return turn if any(call.reason == "cut_off" for call in closed.rejected) else closed

    ids, form = _encode(mask, text), mask.chat.format
    if mask.compiled.header.is_in_prompt(np.array(ids, np.intp)):
        return parse(ids, has_ended=not may_be_cut)
    _refuse_prompt(mask, constraint, text)
    start = _encode(mask, form.after_user.header)
    turn, opened = parse([*start, *ids]), form.after_user.open_think
    if opened and _closes_a_thought(form, text, turn):
        return parse([*start, *_encode(mask, opened), *ids])
    if constraint.prefill and not (turn.calls or turn.rejected):  # It may have been sliced off.
        completed = parse([*start, *constraint.prefill, *ids])
        if completed.calls or any(call.name in constraint.names for call in completed.rejected):
            return completed
    return turn


def _closes_a_thought(form: CallFormat, text: str, turn: Turn) -> bool:
    """Whether the text has the end of a thought without its start, and not just in an argument."""
    closer = form.think_close.strip()
    quoted = "".join(str(call.arguments) for call in turn.calls).count(closer)
    return text.count(closer) > quoted and form.think_open.strip() not in text.partition(closer)[0]


def _encode(mask: MaskParts, text: str) -> list[int]:
    """Ids that spell `text`, with each control token's text as that token."""
    vocabulary, ids = mask.vocabulary, []
    markers = {vocabulary.pieces[i].decode(errors="replace"): i for i in vocabulary.control}
    for at, part in enumerate(any_of(markers.keys() - {""}).split(text)):
        ids += [markers[part]] if at % 2 else vocabulary.encode(part.encode(errors="replace"))
    return ids


def _refuse_prompt(mask: MaskParts, constraint: Constraint, text: str) -> None:
    """Without its header, a prompt would pass for the turn, and its past calls for new ones."""
    chat = mask.chat.over(constraint.names) if mask.focus else mask.chat
    prompt = chat.encode([{"role": "user", "content": "?"}])
    runs = (run for _, run in groupby(prompt, mask.vocabulary.control.__contains__))
    tools, data = max(map(mask.vocabulary.decode, runs), key=len), text.encode(errors="replace")
    if any(tools[at : at + _SAMPLE] in data for at in range(0, len(tools) - _SAMPLE, _SAMPLE // 2)):
        raise MaskingError(
            "This text holds the prompt, but no assistant header to tell where the turn starts. "
            "Decode it with skip_special_tokens=False, or decode only what follows the prompt."
        )


def _as_written(mask: MaskParts, given: Any) -> str:
    """A pipeline's last message. With a `response_template`, it has taken the turn apart."""
    message, form = read_messages([given])[-1], mask.chat.format
    if message["role"] != "assistant":
        raise MaskingError(f"The output ends with a message of the role {message['role']!r}.")
    text: str = message["content"]
    thought, calls = message.get("reasoning_content"), message.get("tool_calls")
    if text and (thought or calls):
        text = form.before_answer + text + ((form.after_text or "") if calls else form.after_answer)
    if calls:
        functions = (call["function"] for call in calls)
        text += write_calls(form, [Call(f["name"], f["arguments"]) for f in functions])
    return form.think_open + thought + form.think_close + text if thought else text
