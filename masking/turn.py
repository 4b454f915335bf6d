"""What the model did in one turn, whole or as a stream of events."""

import json
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Finish: TypeAlias = Literal["stop", "tool_calls", "length"]
Reason: TypeAlias = Literal[
    "unknown_tool",
    "forbidden_tool",
    "invalid_arguments",
    "unparsable",
    "cut_off",
    "substitution",
    "invalid_answer",
]


@dataclass(frozen=True)
class ToolCall:
    """A complete call to an allowed tool, valid for that tool's schema."""

    id: str
    name: str
    original_name: str
    """The name without the prefix that `load_tools` gave it."""
    arguments: dict[str, Any]


@dataclass(frozen=True)
class RejectedCall:
    """Something that the model wrote as a call and that must not be run."""

    id: str
    name: str | None
    """The name that was written, if it can be read. For a substitution, the one that was wanted."""
    reason: Reason
    message: str
    text: str
    """What stood between the call's tags. For a substitution, what the model wanted to write."""
    is_answer: bool = field(default=False, repr=False)
    """Whether it is no call, but a reply that `Choice(answer=)` doesn't take."""


@dataclass(frozen=True)
class Usage:
    """The tokens that one turn took."""

    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that a cache held. The rest went through the model."""
    completion_tokens: int
    """The length of `Turn.ids`, which includes the prefill."""
    spliced: bool = False
    """Whether some cached tokens were computed under another list of tools, as focus allows."""


@dataclass(frozen=True)
class Logprob:
    """A token's natural log-probabilities, before any penalty or sampling option."""

    id: int
    token: str
    raw: float
    """Without the mask."""
    masked: float
    """Among the allowed tokens."""
    top: tuple["Logprob", ...] = ()
    """Under `top_logprobs`, the likeliest allowed tokens at its position."""


@dataclass(frozen=True)
class Turn:
    """One assistant turn."""

    text: str
    reasoning: str
    calls: list[ToolCall]
    rejected: list[RejectedCall]
    ids: list[int] = field(repr=False)
    """The prefill and all after it, through the end-of-turn token if there is one."""
    finish: Finish
    masked_mass: float | None = field(default=None, compare=False)
    """How far the mask overruled the model on a name or by `narrow`. None without logits."""
    usage: Usage | None = field(default=None, compare=False, repr=False)
    """None for a turn that was parsed, and not generated."""
    logprobs: list[Logprob] | None = field(default=None, compare=False, repr=False)
    """Under `logprobs=True`, one for each of `ids`."""
    answer: Any = field(default=None, repr=False)
    """Under `Choice(answer=)`, the validated value of `text`. None after calls or a cut-off."""

    def to_message(self) -> dict[str, Any]:
        """The turn as a chat message. Rejected calls are left out."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": deepcopy(call.arguments)},
                }
                for call in self.calls
            ]
        return message

    def to_openai(self) -> dict[str, Any]:
        """`to_message` as OpenAI's API has it: arguments as JSON text, and None for no content."""
        message = self.to_message()
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return {**message, "content": self.text or (None if self.calls else "")}


@dataclass(frozen=True)
class TextDelta:
    """The next piece of `Turn.text`."""

    text: str


@dataclass(frozen=True)
class ReasoningDelta:
    """The next piece of `Turn.reasoning`."""

    text: str


@dataclass(frozen=True)
class CallStart:
    """A call has begun. Only its `CallEnd` says whether it may be run.

    One that is repaired after it was written starts again, under the same id.
    """

    id: str
    name: str | None


@dataclass(frozen=True)
class ArgumentsDelta:
    """The next piece of the JSON text of a call's arguments."""

    id: str
    text: str


@dataclass(frozen=True)
class CallEnd:
    """A call is over: `call` is its entry in `Turn.calls` or in `Turn.rejected`."""

    call: ToolCall | RejectedCall


Event: TypeAlias = TextDelta | ReasoningDelta | CallStart | ArgumentsDelta | CallEnd | Turn
