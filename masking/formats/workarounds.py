"""Rewrites a history so that a template drops none of it, and raises no error."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from masking.formats.call_format import ID_LENGTH, CallFormat, Notation
from masking.formats.roles import NO_RESULT, Message, Roles, says, with_one_system
from masking.formats.writer import Call, before_slot, write_calls, write_value
from masking.tokenizer.encoder import GAP, SLOT_MARK, any_of

UNKNOWN_TOOL = "unknown"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_SLOT = re.compile(f"{SLOT_MARK}(\\d+){SLOT_MARK}")


class JsonText(str):
    """The JSON of a result that was given as a value, which is not to be quoted like a string."""


class Slots:
    """Texts that a template can't write. It writes a numbered slot, which is filled afterwards."""

    def __init__(self) -> None:
        self._texts: dict[int, tuple[str, str]] = {}

    def add(self, text: str, before: str = "") -> str:
        """A slot for `text`. It goes `before` the last such literal, or replaces a JSON string."""
        self._texts[len(self._texts)] = text, before
        return f"{SLOT_MARK}{len(self._texts) - 1}{SLOT_MARK}"

    def fill(self, rendered: str) -> str:
        parts = _SLOT.split(rendered) if self._texts else [rendered]
        for at in range(1, len(parts), 2):
            text, literal = self._texts.pop(int(parts[at]), ("", ""))
            if literal:
                start, found, rest = parts[at - 1].rpartition(literal)
                parts[at - 1 : at + 1] = start + text + found + rest if found else rest, ""
            elif text:
                before, after = parts[at - 1].removesuffix('"'), parts[at + 1].removeprefix('"')
                parts[at - 1 : at + 2] = before, text, after
            else:
                parts[at] = ""
        return "".join(parts)


@dataclass(frozen=True)
class Workarounds:
    """How to rewrite a conversation so that one template drops none of it and raises no error."""

    tools: Literal["listed", "in_system_text", "in_system_key"] = "listed"
    """Where the tools go. With "in_system_text", we write the list ourselves."""
    calls_to_show: str = ""
    """The sample call that our own list of tools shows."""
    calls: CallFormat | None = None
    """If the template writes no calls, the format in which to put them into the text."""
    results_as_user: bool = False
    ids: Literal["given", "short", "counted", "counted_per_turn"] = "given"
    """Short ids are letters and digits. Counted ones are `functions.NAME:N`."""
    named_results: bool = False
    """Whether a result must hold its tool's name."""
    results_need_calls: bool = False
    """Whether a result without a call, as after a rejected one, needs a call made up for it."""
    all_results: bool = False
    """Whether a turn's results end properly only if each call has one."""
    one_call: bool = False
    """Whether each call needs a turn of its own."""
    text_apart: bool = False
    """Whether the text before calls needs a message of its own."""
    text_before: CallFormat | None = None
    """If the text goes into the turn after rendering, the format whose calls it leads to."""
    text_once_answered: bool = False
    """Whether those two are needed only where an answer follows."""
    thought_with_calls: bool = False
    """Whether a thought stays with the calls when the text is put apart."""
    no_empty_text: bool = False
    """Whether the `content` of a message that only calls must be None."""
    no_empty_results: bool = False
    """Whether an empty result must be a space."""
    thought_in_text: bool = False
    """Whether a message that calls can't have both a thought and a text."""
    system_needs_user: bool = False
    """Whether the system text is dropped unless a user's message comes last."""
    arguments_as_text: bool = False
    strings: Notation | None = None
    """How to escape a string argument, if the template puts it in quotes as it is."""
    quotes_results: bool = False
    """Whether a result's text is written as a JSON string, which is once too often for JSON."""
    unnamed: tuple[str, ...] = ()
    """The roles whose `name` has to go into the text."""
    think_tags: tuple[str, str] = ("<think>", "</think>")
    cuts_at_think_tags: bool = False
    """Whether an assistant's text loses a part if it only quotes those tags."""
    empty_answer_end: str = ""
    """If an answer has no header, the token that ends it. An empty one is then taken out again."""
    roles: Roles = field(default_factory=Roles)

    def with_speaker(self, message: Message) -> Message:
        """A message whose text starts with its speaker's name, unless the template writes that."""
        if message["role"] not in self.unnamed or not message.get("name"):
            return message
        thought, text = self._thought_and_text(message)
        rest = {key: value for key, value in message.items() if key != "name"}
        return {**rest, "content": f"{thought}{message['name']}:{' ' if text else ''}{text}"}

    def apply(
        self, messages: Sequence[Message], tools: Sequence[Any] | None, slots: Slots
    ) -> tuple[list[Message], Sequence[Any] | None]:
        """The rewritten messages, and the tools to pass on: None if they are in a message now."""
        filled = list(self._messages(self.roles.apply([*map(self._uncut, messages)]), slots))
        if self.system_needs_user and filled[0]["role"] == "system":
            filled = _with_system_in_last_user(filled)
        if self.tools == "listed" or not tools:
            return filled, tools
        system = filled.pop(0) if filled[0]["role"] == "system" else says("system", "")
        if self.tools == "in_system_key":
            return [{**system, "tools": _json([tool["function"] for tool in tools])}, *filled], None
        text = f"{system['content']}\n\n{_tool_list(tools, self.calls_to_show)}".lstrip()
        return [{**system, "content": text}, *filled], None

    def _thought_and_text(self, message: Message) -> tuple[str, str]:
        """The think block that an assistant's text starts with, if it does, and the rest."""
        text, (opener, closer) = message["content"], self.think_tags
        if message["role"] != "assistant" or not text.lstrip().startswith(opener):
            return "", text
        thought, closed, rest = text.partition(closer)
        return (thought + closed, rest) if closed else ("", text)

    def _uncut(self, message: Message) -> Message:
        """A message in which the template finds no think tags but those of a real thought."""
        if not self.cuts_at_think_tags or message["role"] != "assistant":
            return message
        thought, text = self._thought_and_text(message)
        text = any_of(self.think_tags).sub(lambda tag: tag[0][:2] + GAP + tag[0][2:], text)
        return {**message, "content": thought + text}

    def _messages(self, messages: Sequence[Message], slots: Slots) -> Iterator[Message]:
        count, groups = 0, _with_results(messages)
        answers = (at for at, group in enumerate(groups) if _is_answer(*group))
        moved_until = max(answers, default=0) if self.text_once_answered else len(groups)
        for at, (message, results) in enumerate(groups):
            given = message.get("tool_calls", [])
            pairs, orphans = _paired(given, results)
            if orphans and self.results_need_calls:
                if message["role"] != "assistant":
                    yield message
                    message = says("assistant", "")
                pairs += [(_call_for(result), result) for result in orphans]
                orphans = []
            moves = bool(pairs and message["content"]) and at < moved_until
            if not pairs or (moves and self.text_apart):
                stays = REASONING_KEYS if pairs and self.thought_with_calls else ()
                yield {k: v for k, v in message.items() if k not in ("tool_calls", *stays)}
                message = says("assistant", "") | {k: message[k] for k in stays if k in message}
            if orphans:
                turns = [(given, results)]
            else:
                if self.all_results and results:
                    pairs = [(call, result or says("tool", NO_RESULT)) for call, result in pairs]
                first = 0 if self.ids == "counted_per_turn" else count
                pairs = [self._identified(*pair, n) for n, pair in enumerate(pairs, first)]
                count += len(pairs)
                turns = [
                    ([call for call, _ in turn], [result for _, result in turn if result])
                    for turn in ([[pair] for pair in pairs] if self.one_call else [pairs])
                ]
            for calls, answered in turns:
                if calls and moves and self.text_before and message["content"]:
                    calls = _after_text(calls, message["content"], self.text_before, slots)
                    message = {**message, "content": ""}
                yield from [self._calling(message, calls)] if calls else ()
                yield from (self._result(result, slots) for result in answered)
                message = says("assistant", "")

    def _identified(
        self, call: dict[str, Any], result: Message | None, number: int
    ) -> tuple[dict[str, Any], Message | None]:
        """A call and its result under one id, of the shape that the template needs."""
        name = call["function"]["name"]
        id = str(call.get("id") or (result or {}).get("tool_call_id") or f"call_{number}")
        if self.ids == "short":
            id = _short_id(id)
        elif self.ids != "given":
            id = f"functions.{name}:{number}"
        named = {"name": name} if self.named_results else {}
        return {**call, "id": id}, result and {**named, **result, "tool_call_id": id}

    def _calling(self, message: Message, calls: list[dict[str, Any]]) -> Message:
        if self.strings:
            calls = [_with_escaped_strings(call, self.strings) for call in calls]
        calling = {**message, "tool_calls": calls}
        if self.thought_in_text and message["content"] and message.get("reasoning_content"):
            calling = {key: value for key, value in calling.items() if key not in REASONING_KEYS}
            calling["content"] = f"{message['reasoning_content']}\n\n{message['content']}"
        if self.calls:
            written = write_calls(self.calls, [Call(**call["function"]) for call in calls])
            gap = (self.calls.after_text or "") if message["content"] else ""
            calling["content"] += gap + written
            del calling["tool_calls"]
        if self.no_empty_text and not message["content"]:
            calling["content"] = None
        if self.arguments_as_text:
            calling["tool_calls"] = list(map(_with_json_arguments, calls))
        return calling

    def _result(self, result: Message, slots: Slots) -> Message:
        if self.results_as_user:
            return says("user", f"<tool_response>\n{result['content']}\n</tool_response>")
        if self.no_empty_results and not result["content"]:
            return {**result, "content": " "}
        if self.quotes_results and isinstance(result["content"], JsonText):
            return {**result, "content": slots.add(result["content"])}
        return result


def _is_answer(message: Message, results: Sequence[Message]) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message and not results


def _after_text(
    calls: Sequence[dict[str, Any]], text: str, format: CallFormat, slots: Slots
) -> list[dict[str, Any]]:
    """`calls`, with a slot in the first name that puts `text` where the model would write it."""
    first, *others = calls
    text = format.before_answer + text + (format.after_text or "")
    name = slots.add(text, before_slot(format.before_calls + format.before_name))
    name += first["function"]["name"]
    return [{**first, "function": {**first["function"], "name": name}}, *others]


def _with_system_in_last_user(messages: list[Message]) -> list[Message]:
    """Move the system text into the latest user message, unless that message comes last."""
    system, *rest = with_one_system(messages)
    users = [at for at, message in enumerate(rest) if message["role"] == "user"]
    if not users or rest[-1]["role"] == "user":
        return messages
    user = rest[users[-1]]
    rest[users[-1]] = {**user, "content": f"{system['content']}\n\n{user['content']}"}
    return rest


def _call_for(result: Message) -> dict[str, Any]:
    """A call without arguments that `result` could answer."""
    function = {"name": result.get("name", UNKNOWN_TOOL), "arguments": {}}
    return {"id": result.get("tool_call_id"), "type": "function", "function": function}


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": _json(function["arguments"])}}


def _with_escaped_strings(call: dict[str, Any], notation: Notation) -> dict[str, Any]:
    arguments = {
        key: write_value(value, notation)[1:-1] if isinstance(value, str) else value
        for key, value in call["function"]["arguments"].items()
    }
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _short_id(id: str) -> str:
    """`ID_LENGTH` letters and digits: the id itself if it has that shape, or else its digest."""
    if len(id) == ID_LENGTH and id.isascii() and id.isalnum():
        return id
    return hashlib.sha256(id.encode(errors="surrogatepass")).hexdigest()[:ID_LENGTH]


def _with_results(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message that is no result, with the results that follow it."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _paired(
    calls: Sequence[dict[str, Any]], results: Sequence[Message]
) -> tuple[list[tuple[Message, Message | None]], list[Message]]:
    """Calls with their results, by id or else in order, and the results that answer no call."""
    places = {str(call["id"]): at for at, call in enumerate(calls) if call.get("id")}
    answers: dict[int, Message] = {}
    others = []
    for result in results:
        at = places.pop(str(result.get("tool_call_id")), None)
        if at is None:
            others.append(result)
        else:
            answers[at] = result
    unanswered = [at for at in range(len(calls)) if at not in answers]
    answers |= zip(unanswered, others, strict=False)
    return [(call, answers.get(at)) for at, call in enumerate(calls)], others[len(unanswered) :]


def _tool_list(tools: Sequence[Any], sample: str) -> str:
    listed = "\n".join(map(_json, tools))
    return (
        f"# Tools\n\nYou can call these functions to answer the user:\n{listed}\n\n"
        f"Write a call exactly like this one:\n{sample}"
    )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
