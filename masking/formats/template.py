"""Finds and renders chat templates, working around what each one drops or refuses."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import jinja2

from masking.choice import Mode
from masking.errors import MaskingError
from masking.formats.call_format import ID_LENGTH, CallFormat, Notation, TurnStart
from masking.formats.writer import Call, write_calls, write_value
from masking.tokenizer.encoder import restore_stand_ins

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message: TypeAlias = dict[str, Any]
"""A message in OpenAI's Chat shape."""

HERMES = "hermes"
# A template that prints the date would give another prompt, and miss the cache, every midnight.
_TODAY = datetime(2025, 1, 1)
UNKNOWN_TOOL = "unknown"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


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
    one_call: bool = False
    """Whether each call needs a turn of its own."""
    text_apart: bool = False
    """Whether the text before calls needs a message of its own."""
    no_empty_text: bool = False
    """Whether the `content` of a message that only calls must be None."""
    no_empty_results: bool = False
    """Whether an empty result must be a space."""
    thought_in_text: bool = False
    """Whether a message that calls can't have both a thought and a text."""
    late_system_as_user: bool = False
    """Whether a system message is dropped unless it comes first."""
    system_needs_user: bool = False
    """Whether the system text is dropped unless a user's message comes last."""
    arguments_as_text: bool = False
    strings: Notation | None = None
    """How to escape a string argument, if the template puts it in quotes as it is."""

    def apply(
        self, messages: Sequence[Message], tools: Sequence[Any] | None
    ) -> tuple[list[Message], Sequence[Any] | None]:
        """The rewritten messages, and the tools to pass on: None if they are in a message now."""
        filled = list(self._messages(messages))
        if self.late_system_as_user:
            filled = _with_late_system_as_user(filled)
        if self.system_needs_user and filled[0]["role"] == "system":
            filled = _with_system_in_last_user(filled)
        if self.tools == "listed" or not tools:
            return filled, tools
        system = filled.pop(0) if filled[0]["role"] == "system" else _says("system", "")
        if self.tools == "in_system_key":
            return [{**system, "tools": _json([tool["function"] for tool in tools])}, *filled], None
        text = f"{system['content']}\n\n{_tool_list(tools, self.calls_to_show)}".lstrip()
        return [{**system, "content": text}, *filled], None

    def _messages(self, messages: Sequence[Message]) -> Iterator[Message]:
        count = 0
        for message, results in _with_results(messages):
            pairs, orphans = _paired(message.get("tool_calls", ()), results)
            if orphans and not self.results_need_calls:
                yield self._calling(message, message["tool_calls"]) if pairs else message
                yield from map(self._result, results)
                continue
            if orphans:
                if message["role"] != "assistant":
                    yield message
                    message = _says("assistant", "")
                pairs += [(_call_for(result), result) for result in orphans]
            first = 0 if self.ids == "counted_per_turn" else count
            pairs = [self._identified(*pair, n) for n, pair in enumerate(pairs, first)]
            count += len(pairs)
            if not pairs or (self.text_apart and message["content"]):
                yield {key: value for key, value in message.items() if key != "tool_calls"}
                message = _says("assistant", "")
            for turn in [[pair] for pair in pairs] if self.one_call or not pairs else [pairs]:
                yield self._calling(message, [call for call, _ in turn])
                yield from (self._result(result) for _, result in turn if result)
                message = _says("assistant", "")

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

    def _result(self, result: Message) -> Message:
        if self.results_as_user:
            return _says("user", f"<tool_response>\n{result['content']}\n</tool_response>")
        if self.no_empty_results and not result["content"]:
            return {**result, "content": " "}
        return result


def _with_late_system_as_user(messages: list[Message]) -> list[Message]:
    """Merge later system messages into the user's, as a template may need roles to alternate."""
    result = messages[:1]
    for before, message in pairwise(messages):
        late = message["role"] == "system"
        follows_late = before["role"] == "system" and message["role"] == "user"
        if result[-1]["role"] == "user" and (late or follows_late):
            text = f"{result.pop()['content']}\n\n{message['content']}"
            result.append({**message, "role": "user", "content": text})
        else:
            result.append({**message, "role": "user"} if late else message)
    return result


def _with_system_in_last_user(messages: list[Message]) -> list[Message]:
    """Move the system text into the latest user message, unless that message comes last."""
    system, *rest = messages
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


def _says(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class TemplateFailure(MaskingError):
    """A chat template raised an error."""


@dataclass(frozen=True)
class Template:
    """Jinja source, and the variables that it always gets."""

    source: str
    variables: Mapping[str, Any]
    workarounds: Workarounds = field(default_factory=Workarounds)

    def render(self, messages: Sequence[Message], tools: Sequence[Any] | None, **extra: Any) -> str:
        """The prompt for the next assistant turn, rendered in transformers' own sandbox."""
        # The public calls pass only plain data, so they can't replace `strftime_now`.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        defaults = {
            "documents": None,
            "strftime_now": _TODAY.strftime,
            "add_generation_prompt": True,
        }
        variables = {**defaults, **self.variables, **extra}
        filled, tools = self.workarounds.apply(messages, tools)
        filled = [*map(_with_all_reasoning_keys, filled)]
        try:
            rendered = _compile_jinja_template(self.source).render(
                variables, messages=filled, tools=tools
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            raise TemplateFailure(
                f"The chat template failed ({cause!r}). Change what it objects to, "
                "or pass another as template=."
            ) from None
        return restore_stand_ins(rendered)


def _with_all_reasoning_keys(message: Message) -> Message:
    """Give a past thought under every key that some template reads it from."""
    if (thought := message.get("reasoning_content")) is None:
        return message
    return {"thinking": thought, "reasoning": thought, **message}


@cache
def hermes_source() -> str:
    """Our own chat template."""
    return files("masking.templates").joinpath("hermes.jinja").read_text(encoding="utf-8")


@cache
def render_prefill(mode: Mode, think: bool, start: TurnStart, opener: str, up_to_name: str) -> str:
    """The text that a turn starts with in a mode."""
    source = files("masking.templates").joinpath("prefill.jinja").read_text(encoding="utf-8")
    template: jinja2.Template = jinja2.Template(source)
    return template.render(
        mode=mode, think=think, start=start, opener=opener, up_to_name=up_to_name
    )


def own_source(tokenizer: PreTrainedTokenizerBase) -> str:
    """The template that `tokenizer` uses for a prompt with tools. Empty if it has none."""
    own = tokenizer.chat_template
    return (own.get("tool_use") or own.get("default") if isinstance(own, dict) else own) or ""


def given_source(template: str | os.PathLike[str]) -> str:
    """The Jinja source that `template` is, or that it is the path of. `HERMES` stays as it is."""
    if isinstance(template, str) and (template == HERMES or "{{" in template or "{%" in template):
        return template
    try:
        return Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError, TypeError) as error:
        raise MaskingError(
            f"Can't read the template {template!r:.200}: {getattr(error, 'strerror', error)}. "
            f"Pass Jinja source, the path of a UTF-8 file that holds it, or {HERMES!r}."
        ) from None
