"""Puts the messages of a history in an order of roles that a template accepts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal, TypeAlias

from masking.tokenizer.encoder import GAP

Message: TypeAlias = dict[str, Any]
"""A message in OpenAI's Chat shape."""

NO_RESULT = "Error: This call has no result."
NO_ANSWER = GAP * 3
"""The text of the turn that a template wants between a result and a user's message."""


@dataclass(frozen=True)
class Roles:
    """Which orders of roles to rewrite. By default, none."""

    one_system: bool = False
    """Whether the system messages at the start are joined."""
    system_as_user: Literal["none", "last", "late", "all"] = "none"
    """Which system messages become the user's: those at the end, or all but a first, or all."""
    user_before: tuple[str, ...] = ()
    """The roles that can't be the first after the system's. "end" stands for no message at all."""
    needs_user: bool = False
    """Whether a history must have a user's message somewhere."""
    alternate: bool = False
    """Whether a history must be rounds of a user's message, calls with results, and an answer."""

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        ordered = with_one_system(messages) if self.one_system else list(messages)
        if self.system_as_user != "none":
            last = len(ordered) - _count_system(ordered[::-1])
            start = {"last": max(last, 1), "late": 1, "all": 0}[self.system_as_user]
            ordered = with_system_as_user(ordered, start)
        at = _count_system(ordered)
        lacks_user = self.needs_user and all(message["role"] != "user" for message in ordered)
        if lacks_user or (ordered[at]["role"] if ordered[at:] else "end") in self.user_before:
            ordered.insert(at, says("user", GAP))
        return _alternating(ordered) if self.alternate else ordered

    def stricter(self) -> Iterator["Roles"]:
        """Ever more rewriting, for a history that the template has refused."""
        yield (roles := replace(self, one_system=True))
        if roles.system_as_user != "all":
            yield (roles := replace(roles, system_as_user="late"))
        yield (roles := replace(roles, user_before=("assistant", "tool", "end")))
        yield (roles := replace(roles, alternate=True))
        yield replace(roles, system_as_user="all")


def says(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def with_one_system(messages: Sequence[Message]) -> list[Message]:
    """Join the system messages at the start."""
    count = _count_system(messages)
    return [_joined(*messages[:count]), *messages[count:]] if count > 1 else list(messages)


def with_system_as_user(messages: Sequence[Message], start: int) -> list[Message]:
    """From `start` on, join system messages to the user's, as roles may have to alternate."""
    result = list(messages[:start])
    for at, message in enumerate(messages[start:], start):
        moves = message["role"] == "system"
        follows = at > start and messages[at - 1]["role"] == "system" and message["role"] == "user"
        if (moves or follows) and result and result[-1]["role"] == "user":
            message = _joined(result.pop(), message)
        result.append({**message, "role": "user"} if moves else message)
    return result


def _count_system(messages: Sequence[Message]) -> int:
    return len(list(takewhile(lambda message: message["role"] == "system", messages)))


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Join what one role says in a row, and put an empty turn where one is missing."""
    result: list[Message] = []
    for message in messages:
        role = message["role"]
        if result and role != "tool":
            result += (
                {"role": "tool", "content": NO_RESULT, "tool_call_id": call.get("id")}
                for call in result[-1].get("tool_calls", ())
            )
            if result[-1]["role"] == role:
                message = _joined(result.pop(), message)
            elif (result[-1]["role"], role) == ("tool", "user"):
                result.append(says("assistant", NO_ANSWER))
        is_empty = not message["content"].strip() and "tool_calls" not in message
        result.append({**message, "content": message["content"] + GAP} if is_empty else message)
    return result


def _joined(*messages: Message) -> Message:
    """One message with the texts and the thoughts of all, and the other fields of the last."""
    thoughts = "\n\n".join(filter(None, (message.get("reasoning_content") for message in messages)))
    texts = [m["content"] for m in messages if m["content"] or "tool_calls" not in m]
    thinking = {"reasoning_content": thoughts} if thoughts else {}
    return {**messages[-1], **thinking, "content": "\n\n".join(texts)}
