"""A job's turns as a chat completion, whole or in chunks."""

from __future__ import annotations

import json
import time
from secrets import token_hex
from typing import Any, TypeAlias

from masking.endpoint.service import Job, Piece, prompt_tokens
from masking.turn import Logprob, ReasoningDelta, TextDelta, ToolCall, Turn

Json: TypeAlias = dict[str, Any]

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI sends in its place.


class Reply:
    """Takes the pieces of one job, in their order.

    Attributes:
        turns: those that have ended.
    """

    def __init__(self, job: Job, model: str) -> None:
        self.turns: list[Turn] = []
        self._asked, self._constraint = job.request, job.prompt.constraint
        self._prompt_tokens = prompt_tokens(job.prompt)
        self._prefilled = self._prompt_tokens - len(job.prompt.prompt)
        self._head = {
            "id": f"chatcmpl-{token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._calls_sent = 0

    def opening(self) -> list[Json]:
        """The first chunks of a stream."""
        return [self._chunk(index, {"role": "assistant"}) for index in range(self._asked.n)]

    def add(self, piece: Piece) -> list[Json]:
        """The chunks that a stream sends for this piece."""
        index, content = piece
        match content:
            case TextDelta(text):
                return [self._chunk(index, {"content": text})]
            case ReasoningDelta(text):
                return [self._chunk(index, {"reasoning_content": text})]
            case ToolCall(id=id, name=name, arguments=arguments):
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                call = {"index": self._calls_sent, "id": id, "type": "function"}
                self._calls_sent += 1
                return [self._chunk(index, {"tool_calls": [{**call, "function": function}]})]
        self.turns.append(content)
        self._calls_sent = 0
        refusal = _refusal(content)
        last = self._chunk(index, {}, content.finish, self._logprobs(content))
        return [self._chunk(index, {"refusal": refusal}), last] if refusal else [last]

    def closing(self) -> list[Json]:
        """The chunks that follow the last choice's."""
        wanted = self._asked.stream_options.include_usage
        return [{**self._chunk_head(), "choices": [], "usage": self.usage()}] if wanted else []

    def whole(self) -> Json:
        choices = [
            {
                "index": index,
                "message": _message(turn),
                "finish_reason": turn.finish,
                "logprobs": self._logprobs(turn),
            }
            for index, turn in enumerate(self.turns)
        ]
        return {
            **self._head,
            "object": "chat.completion",
            "choices": choices,
            "usage": self.usage(),
        }

    def usage(self) -> Json:
        written = sum(max(len(turn.ids) - self._prefilled, 0) for turn in self.turns)
        first = self.turns[0].usage if self.turns else None
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": written,
            "total_tokens": self._prompt_tokens + written,
            "prompt_tokens_details": {"cached_tokens": first.cached_tokens if first else 0},
        }

    def _chunk_head(self) -> Json:
        usage = {"usage": None} if self._asked.stream_options.include_usage else {}
        return {**self._head, "object": "chat.completion.chunk", **usage}

    def _chunk(
        self, index: int, delta: Json, finish: str | None = None, logprobs: Json | None = None
    ) -> Json:
        choice = {"index": index, "delta": delta, "finish_reason": finish, "logprobs": logprobs}
        return {**self._chunk_head(), "choices": [choice]}

    def _logprobs(self, turn: Turn) -> Json | None:
        if turn.logprobs is None:
            return None
        content = [
            {**self._token(token), "top_logprobs": [self._token(other) for other in token.top]}
            for token in turn.logprobs[self._prefilled :]
            if token.id not in self._constraint.compiled.ends
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: Logprob) -> Json:
        return {
            "token": token.token,
            "bytes": list(self._constraint.compiled.vocabulary.decode([token.id])),
            "logprob": max(_IMPOSSIBLE, token.masked),
            "raw_logprob": max(_IMPOSSIBLE, token.raw),
        }


def _message(turn: Turn) -> Json:
    refusal = _refusal(turn)
    no_content = {"content": None} if refusal and not turn.text else {}
    return {**turn.to_openai(), **no_content, "refusal": refusal}


def _refusal(turn: Turn) -> str | None:
    """Why a turn that ended by itself has no call or answer, though the model wrote one."""
    if turn.calls or turn.finish == "length":
        return None
    return "\n".join(f"{call.reason}: {call.message}" for call in turn.rejected) or None
