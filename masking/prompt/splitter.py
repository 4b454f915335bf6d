"""Splits a template's output into pieces, so that a prompt can grow by appending.

A piece stops where its last message does, as a sampled turn stops at its end token:

    ...</tools><|im_end|>|\\n<|im_start|>user\\nHi<|im_end|>|\\n<|im_start|>assistant\\n
    opening               continuation                       header
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeAlias

from masking.errors import MaskingError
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
    exchange,
)
from masking.formats.reading import Analysis
from masking.formats.roles import Message, says, with_one_system, with_system_as_user
from masking.formats.template import TemplateFailure
from masking.formats.workarounds import UNKNOWN_TOOL
from masking.formats.writer import Call
from masking.tokenizer.encoder import GAP

Render: TypeAlias = Callable[[Sequence[Message]], str]

_LATER_SYSTEM = says("system", "probe_later_system")
_LATE = (USER, ANSWER, _LATER_SYSTEM, NEXT_USER)


class PromptSplitter:
    """Splits the prompts of one template. It takes escaped messages, and returns text.

    `after` is always the role of the message that came last, or "opening".
    """

    def __init__(self, analysis: Analysis, probe: Probe) -> None:
        self._analysis, self._format, self._probe = analysis, analysis.format, probe

    def through_header(self, prompt: str, after: str) -> str:
        """A prompt less its think block, which belongs to the prefill."""
        start = self._format.after_results if after == "tool" else self._format.after_user
        text, header, block = prompt.rpartition(start.header)
        if not header or not self._is_think_block(block):
            raise MaskingError(
                f"The chat template wrote no assistant header ({start.header!r}) for these "
                "messages. Check template_kwargs, and end with a user's message, or with a result "
                "for each call."
            )
        return text + header

    def through_last(self, render: Render, messages: Sequence[Message]) -> str:
        """What `render` gives for `messages`, through the end of the last."""
        role = messages[-1]["role"]
        if role != "assistant":
            return self.through_header(render(messages), role).removesuffix(self.header(role))
        calls = messages[-1].get("tool_calls")
        end = self._format.end_of_calls if calls else self._analysis.past_end
        with suppress(TemplateFailure):
            if (whole := render(messages)).endswith(end):  # It has no header of its own.
                return whole
            text, _, block = whole.rpartition(self.header(role))
            if text.endswith(end) and block.strip() in map(str.strip, self._think_blocks):
                return text
        # Many templates end a turn properly only if something follows it.
        result = {
            "role": "tool",
            "content": FOLLOWUP,
            "tool_call_id": calls and calls[-1].get("id"),
        }
        text = render([*messages, result if calls else NEXT_USER]).rpartition(FOLLOWUP)[0]
        return text.rpartition(end)[0] + end

    def opening(self, render: Render, system: Sequence[Message]) -> str:
        """The text before the first user message, or before its content if it has the tools."""
        prompt = self.through_header(render([*system, USER]), "user")
        head, _, tail = prompt.rpartition(QUESTION)
        if self.first_user_header:
            head = head.removesuffix(self.first_user_header)
        if self._tools_follow:
            late = tail.removesuffix(self.header("user")).removeprefix(self._closing("user"))
            return head + late.lstrip() if not head else head.rstrip() + late
        return head.removesuffix(self._gaps["opening"])

    def continuation(
        self,
        messages: Sequence[Message],
        after: str,
        variables: Mapping[str, Any],
        past: Iterable[Message],
    ) -> str:
        """The text to append for `messages`. `past` has the messages so far, newest first."""
        if any(message["role"] == "system" for message in messages) and self._late_system_is_users:
            messages = with_system_as_user(messages, 0)
        after = self._written_as(after)
        if after == "opening" and messages[0]["role"] != "user" and not self.first_user_header:
            messages = [says("user", GAP), *messages]  # The opening has begun a user's message.
        results = list(takewhile(lambda message: message["role"] == "tool", messages))
        if results[1:] and self._format.between_calls is None:  # Each needs a call of its own.
            past = list(past)
            first = self.continuation(messages[:1], after, variables, past)
            return first + self.continuation(messages[1:], "tool", variables, [results[0], *past])
        lead = self._calls_for(results, past) if results else [ANSWER]

        def render(new: Sequence[Message]) -> str:
            tools = [TOOL] if self.has_head else None  # They would stand among the new messages.
            return self._probe.template.render_any([USER, *lead, *new], tools, **variables)

        text = self.through_last(render, messages).partition(QUESTION)[2]
        if results:
            text = text.partition(CALL.arguments["probe_key"])[2]
            text = text.partition(self._format.end_of_calls)[2]
        else:
            text = text.partition(REPLY)[2].removeprefix(self._closing("assistant"))
        if after == "assistant":
            return text
        if messages[0]["role"] == "user":
            return self._to_user(after) + text.removeprefix(self._to_user("assistant"))
        return self._gaps[after] + text.lstrip()

    def header(self, after: str) -> str:
        """What opens an assistant's turn. It is empty if the last message's own end does."""
        return self._headers[self._written_as(after)]

    def in_place(self, messages: Sequence[Message]) -> Sequence[Message]:
        """`messages`, in which no later system message can change the start of the prompt."""
        start = messages[0]["role"] == "system"
        return with_system_as_user(messages, start) if self._hoists_system else messages

    @cached_property
    def joins_system(self) -> bool:
        """Whether all system messages at the start belong to the opening, and not just one."""
        messages = [SYSTEM, _LATER_SYSTEM, USER]
        joined = self._prompt(with_one_system(messages))
        return self._hoists_system or self._prompt(messages) == joined

    @cached_property
    def has_head(self) -> bool:
        """Whether the system text and the tools stand first, however a conversation goes on."""
        system = [SYSTEM] if self._probe.prompt([SYSTEM, USER], {}) else []
        first, later = (
            self._probe.prompt([*system, USER, *more], {}).partition(QUESTION)[0]
            for more in ([], [ANSWER, NEXT_USER])
        )
        return first == later and not self._tools_follow

    @cached_property
    def first_user_header(self) -> str:
        """What opens the first user's message. It is empty if the opening has to include it."""
        header = self._user_header
        for messages in ([USER], [SYSTEM, USER]):
            head, found, _ = self._probe.prompt(messages, {}).partition(QUESTION)
            if found and not head.endswith(header):
                return ""
        return header

    @cached_property
    def think_variables(self) -> Mapping[str, Any]:
        """The variables that turn thinking on, if they change more than a prompt's think block."""
        switch = self._analysis.switch
        for messages in ([SYSTEM, USER], [USER, ANSWER, NEXT_USER], [USER, *exchange(CALL)]):
            start = self._format.after_results if messages[-1]["role"] == "tool" else None
            header = (start or self._format.after_user).header
            on, off = (self._probe.prompt(messages, v).rpartition(header)[0] for v in switch)
            if on != off:
                return switch.on
        return {}

    @cached_property
    def _hoists_system(self) -> bool:
        return _LATER_SYSTEM["content"] in self._prompt(_LATE).partition(REPLY)[0]

    @cached_property
    def _late_system_is_users(self) -> bool:
        as_user = self._prompt(with_system_as_user(_LATE, 1))
        return self._hoists_system or self._prompt(_LATE) == as_user

    def _written_as(self, role: str) -> str:
        """The role under which the last message of a piece was written."""
        if role != "system":
            return role
        last_moves = self._probe.template.workarounds.roles.system_as_user == "last"
        return "user" if last_moves or self._late_system_is_users else role

    def _prompt(self, messages: Sequence[Message]) -> str:
        return self._probe.template.render_any(messages, [TOOL])

    @cached_property
    def _tools_follow(self) -> bool:
        return CALL.name in self._probe.after_question()

    def _after(self, word: str, *messages: Message) -> str:
        """The text after a probe's `word`, or "" if the template refuses the messages."""
        return self._probe.prompt([USER, *messages], {}, tools=self.has_head).rpartition(word)[2]

    @cached_property
    def _endings(self) -> dict[str, str]:
        """What follows the words of a prompt's last message, through the header."""
        return {
            "user": self.through_header(self._after(QUESTION), "user"),
            "tool": self.through_header(self._after(OUTPUT, *exchange(CALL)), "tool"),
        }

    @cached_property
    def _headers(self) -> dict[str, str]:
        header = self._format.after_user.header
        headers = {role: self._gaps[role] + header for role in ("assistant", "opening", "system")}
        # Mistral's `[/INST]` is no header of its own: it ends the user's message in any case.
        unprompted = self._probe.attempt(add_generation_prompt=False).strip()
        for role, ending in self._endings.items():
            apart = unprompted != header and ending.endswith(header)
            headers[role] = self._gaps[role] + header if apart else ""
        return headers

    def _closing(self, role: str) -> str:
        """The text between a message's content and the end of its piece."""
        if role == "assistant":
            end = self._analysis.past_end
            return self._answer_to_user.partition(end)[0] + end
        return self._endings[role].removesuffix(self.header(role))

    @cached_property
    def _answer_to_user(self) -> str:
        return self._after(REPLY, ANSWER, NEXT_USER).partition(FOLLOWUP)[0]

    @cached_property
    def _user_header(self) -> str:
        """What opens a user's message. In GLM, that is the very token that ends an answer."""
        lead = self._to_user("assistant")
        return lead.lstrip() or self._analysis.past_end + lead

    def _to_user(self, after: str) -> str:
        """The text from the end of a piece to a user's next words."""
        if after == "assistant":
            return self._answer_to_user.removeprefix(self._closing(after))
        if after == "opening" and not self.first_user_header:
            return ""
        return self._leads.get(after, self._gaps[after] + self._user_header)

    @cached_property
    def _leads(self) -> dict[str, str]:
        """`_to_user` after a user and after a result, where the template allows that order."""
        texts = {
            "user": self._after(QUESTION, NEXT_USER),
            "tool": self._after(OUTPUT, *exchange(CALL), NEXT_USER),
        }
        return {
            role: text.partition(FOLLOWUP)[0].removeprefix(self._closing(role))
            for role, text in texts.items()
            if text and text.startswith(self._closing(role))
        }

    @cached_property
    def _gaps(self) -> dict[str, str]:
        """By role, the whitespace that follows the token at which a piece ends."""
        header = self._format.after_user.header
        texts = {role: ending.removesuffix(header) for role, ending in self._endings.items()}
        texts["assistant"] = self._answer_to_user.removesuffix(self._user_header)
        head = self._probe.prompt([USER], {}).partition(QUESTION)[0]
        texts["opening"] = texts["system"] = head.removesuffix(self._user_header)
        if self._tools_follow:
            texts["opening"] = texts["user"]
        gaps = {}
        for role, text in texts.items():
            last = self._probe.token.split(text)[-1]
            gaps[role] = last if last != text and last.isspace() else ""
        return {**gaps, **({} if self.first_user_header else {"opening": ""})}

    @property
    def _think_blocks(self) -> tuple[str, ...]:
        format = self._format
        return "", format.think_open, *format.after_user[1:], *format.after_results[1:]

    def _is_think_block(self, text: str) -> bool:
        format = self._format
        opens = text.lstrip().startswith(format.think_open.strip()) and format.end not in text
        return opens or not text.strip() or text in self._think_blocks

    def _calls_for(self, results: Sequence[Message], past: Iterable[Message]) -> list[Message]:
        """A made-up turn that `results` answer, since a template may quote its names and ids."""
        past, answered = iter(past), 0
        while (turn := next(past, {})).get("role") == "tool":
            answered += 1
        made = [(call.get("id"), call["function"]["name"]) for call in turn.get("tool_calls", ())]
        names, in_order = dict(made), (name for _, name in made[answered:])
        calls = []
        for result in results:
            id = result.get("tool_call_id", "")
            name = names.get(id) if id else next(in_order, None)
            calls.append(Call(name or result.get("name", UNKNOWN_TOOL), CALL.arguments, id))
        count = 0
        if self._analysis.template.workarounds.ids == "counted":
            count = answered + sum(message["role"] == "tool" for message in past)
        earlier = [Call(CALL.name, {}, str(n)) for n in range(count)]
        return [*(exchange(*earlier) if earlier else ()), exchange(*calls)[0]]
