"""The dialect of OpenAI's text completions, for clients that render their own prompts."""

from __future__ import annotations

import json
import time
from itertools import accumulate
from secrets import token_hex
from typing import Annotated, Any, Literal

from pydantic import Field

from masking.endpoint.dialect import MAX_TOOLS, Dialect, Piece, read_body
from masking.endpoint.errors import ApiError, invalid
from masking.endpoint.fields import MAX_CHOICES, Alternatives, Asked, StreamOptions
from masking.endpoint.foreign import Unsupported, refuse_unsupported
from masking.endpoint.rendered import RenderedQuery
from masking.endpoint.reply import IMPOSSIBLE, Reply
from masking.endpoint.store import Caller
from masking.engine.core import Request
from masking.turn import Logprob, TextDelta

MAX_SEQUENCES = 64
_UNSUPPORTED: Unsupported = {"messages": ((), "Send them to /v1/chat/completions.")}


class CompletionRequest(Asked):
    prompt: Any
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 16
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logprobs: Alternatives | None = None
    echo: bool = False
    stream_options: StreamOptions = StreamOptions()

    # Not OpenAI's.
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: Literal[False] = False

    def query(self) -> RenderedQuery:
        refuse_unsupported(self.model_extra, _UNSUPPORTED)
        if self.chat_template_kwargs:
            raise invalid("chat_template_kwargs", "No template is rendered for this route.")
        prompts, scores = self._prompts(), self.echo and self.logprobs is not None
        if self.echo and self.tools:
            raise invalid("echo", "It can't be combined with tools.")
        if self.masking.think and not self.tools:
            raise invalid("masking.think", "Without tools, only the prompt can open a thought.")
        if not (self.max_tokens or self.echo):
            raise invalid("max_tokens", "It may be 0 only with echo.")
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise invalid("prompt", f"The prompts times n may be {MAX_SEQUENCES} at most.")
        named = isinstance(self.tool_choice, dict) and self.tool_choice.get("type") == "function"
        logprobs = {"logprobs": self.logprobs is not None, "top_logprobs": self.logprobs or 0}
        return RenderedQuery(
            prompts=prompts,
            scores=scores,
            adds_special_tokens=self.add_special_tokens,
            messages=[],
            tools=self.tools,
            tool_choice=self.tool_choice,
            max_calls=self.max_calls(parallel=self.parallel_tool_calls, named=named),
            think=self.masking.think or False,
            answer=None,
            masking=self.masking,
            options=self.options(self.n) | logprobs,
            max_tokens=self.max_tokens or 1,
            copies=len(prompts) * self.n,
            stream=self.stream,
            conversation=None,
            ignored=self.ignored(_UNSUPPORTED),
        )

    def _prompts(self) -> Any:
        def is_ids(given: Any) -> bool:
            return isinstance(given, list) and all(type(token) is int for token in given)

        if isinstance(self.prompt, str) or is_ids(self.prompt):
            return [self.prompt]
        if isinstance(self.prompt, list) and all(
            isinstance(p, str) or is_ids(p) for p in self.prompt
        ):
            return self.prompt
        raise invalid("prompt", "It must be a text, a list of ids, or a list of those.")


class Completions(Dialect):
    """With tools, a turn's text is sent at its end: a stream couldn't take a call back."""

    path = "/v1/completions"
    query: RenderedQuery

    def __init__(self, body: bytes, model: str, caller: Caller | None = None) -> None:
        super().__init__(body, model)
        self._asked = read_body(body, CompletionRequest)
        self.query = self._asked.query()
        self._head = {
            "id": f"cmpl-{token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def opening(self, request: Request) -> str:
        self._ends, self._opened = request.ends, len(request.constraint.think_prefill)
        self._decode = request.constraint.compiled.vocabulary.decode
        echoes = range(self.query.copies if self._asked.echo else 0)
        return "".join(self._chunk(_choice(index, self._echo(index))) for index in echoes)

    def event(self, index: int, piece: Piece) -> str:
        if isinstance(piece, Reply):
            last = self._last(index, piece)
            return self._chunk(last if self.query.tools else last | {"text": ""})
        if isinstance(piece, TextDelta) and self._asked.max_tokens and not self.query.tools:
            return self._chunk(_choice(index, piece.text))
        return ""

    def closing(self) -> str:
        usage = self._chunk(usage=self._usage()) * self._asked.stream_options.include_usage
        return usage + "data: [DONE]\n\n"

    def whole(self) -> dict[str, Any]:
        choices = [self._last(index, reply) for index, reply in sorted(self.turns.items())]
        return self._head | {"choices": choices, "usage": self._usage()}

    @staticmethod
    def error(error: ApiError) -> dict[str, Any]:
        return error.renamed({"messages": "prompt"}).body()

    def _chunk(self, *choices: dict[str, Any], **fields: Any) -> str:
        return f"data: {json.dumps(self._head | {'choices': choices} | fields)}\n\n"

    def _echo(self, index: int) -> str:
        prompt = self.query.prompts[index // self._asked.n] if self._asked.echo else ""
        return prompt if isinstance(prompt, str) else self._text(prompt)

    def _last(self, index: int, reply: Reply) -> dict[str, Any]:
        if any(call.reason != "cut_off" for call in reply.rejected):
            reasons = "\n".join(f"{call.reason}: {call.message}" for call in reply.rejected)
            return _choice(index, reasons) | {"finish_reason": "content_filter"}
        text = self._raw(reply) if self.query.tools else reply.text * bool(self._asked.max_tokens)
        finish = "length" if reply.finish == "length" or not self._asked.max_tokens else "stop"
        logprobs = None if reply.logprobs is None else self._logprobs(index, reply, text)
        return _choice(index, self._echo(index) + text) | {
            "finish_reason": finish,
            "logprobs": logprobs,
        }

    def _raw(self, reply: Reply) -> str:
        """A masked turn as the model wrote it, up to a stop string in its text."""
        text = self._text([token for token in reply.ids[self._opened :] if token not in self._ends])
        stopped = reply.finish != "length" and reply.ids[-1] not in self._ends
        found = [
            at for stop in self._asked.stop if stopped and stop and (at := text.rfind(stop)) >= 0
        ]
        return text[: max(found, default=None)]

    def _logprobs(self, index: int, reply: Reply, text: str) -> dict[str, Any]:
        """Of the tokens that `text` shows, and with `echo` of the prompt's before them."""
        every, size = reply.logprobs or [], len(text.encode())
        given, written = every[: len(every) - reply.written], every[len(every) - reply.written :]
        starts = accumulate((len(self._decode([token.id])) for token in written), initial=0)
        scored = [*given] if self.query.scores else []
        scored += [token for token, start in zip(written, starts, strict=False) if start < size]
        rows: list[tuple[str, float | None, dict[str, float] | None]] = [
            (one.token, _finite(one), {other.token: _finite(other) for other in (*one.top, one)})
            for one in scored
        ]
        if self.query.scores:  # Nothing comes before the prompt's first token, to predict it from.
            prompt, rest = self._echo(index), self._text([token.id for token in given])
            rows.insert(0, (prompt.removesuffix(rest) if prompt.endswith(rest) else "", None, None))
        tokens, logprobs, tops = ([row[column] for row in rows] for column in range(3))
        offsets = [*accumulate((len(row[0]) for row in rows), initial=0)][:-1]
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _text(self, ids: list[int]) -> str:
        return self._decode(ids).decode(errors="replace")

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many turns follow it."""
        replies = [reply for _, reply in sorted(self.turns.items())]
        firsts = [(one.usage, len(one.ids) - one.written) for one in replies[:: self._asked.n]]
        prompt = sum(usage.prompt_tokens + given for usage, given in firsts if usage)
        cached = sum(usage.cached_tokens for usage, _ in firsts if usage)
        written = sum(reply.written for reply in replies) if self._asked.max_tokens else 0
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _choice(index: int, text: str) -> dict[str, Any]:
    return {"index": index, "text": text, "finish_reason": None, "logprobs": None}


def _finite(token: Logprob) -> float:
    return max(IMPOSSIBLE, token.masked)
