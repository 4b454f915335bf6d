"""What one request may cost, so that it can't hold up the others."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from time import thread_time
from typing import Any

from masking.endpoint.dialect import Query
from masking.endpoint.errors import ApiError, TooLong, invalid
from masking.engine.core import Request
from masking.prompt.messages import Message
from masking.schema.budget import Budget, spend
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Tool

# To read a field's schemas, and as many to compile them. The largest real one takes 1,400,000.
STEPS = 1_600_000
# A turn's mask may take so many seconds at a stretch, and earns a little back with each use.
MASK_SECONDS, _EARNED = 2.0, 0.01
_CHUNK = 2**15
_LONGEST_TOKEN = 32  # On average, in characters. Text with longer ones is slow to encode.


def budget_for(param: str) -> Budget:
    """Running out of it is a 400 for this field."""
    cause = "It takes too long to read. Send fewer or simpler schemas and patterns."
    return Budget(STEPS, partial(invalid, param, cause, "schema_too_costly"))


def metered(request: Request) -> Request:
    """The request, which now fails once its mask keeps the engine waiting.

    A grammar can be quick to compile and slow at each token, and nothing shows that beforehand.
    """
    left = MASK_SECONDS

    def timed(method: Callable[..., Any], *arguments: Any) -> Any:
        nonlocal left
        if left < 0:
            message = "A schema takes too long to enforce. Use fewer alternatives and patterns."
            raise ApiError(400, message, code="schema_too_costly")
        start, result = thread_time(), method(*arguments)
        left = min(left + _EARNED - (thread_time() - start), MASK_SECONDS)
        return result

    constraint = copy(request.constraint)
    for name in ("allowed", "allowed_without_narrow", "step"):
        setattr(constraint, name, partial(timed, getattr(request.constraint, name)))
    return replace(request, constraint=constraint)


def refuse_far_too_long(texts: Iterable[str], vocabulary: Vocabulary, window: int | None) -> None:
    """To encode megabytes takes seconds and a gigabyte, so stop well past the window.

    The length in the error is then an estimate.
    """
    text, tokens = "\n".join(texts), 0
    if not window or len(text) < max(2 * window, 8 * _CHUNK):
        return
    for end in range(_CHUNK, len(text), _CHUNK):
        spend(0)  # The client may have hung up.
        ids = vocabulary.encode(text[end - _CHUNK : end].encode(errors="replace"))
        tokens += max(len(ids), _CHUNK // _LONGEST_TOKEN)
        if tokens > 1.25 * window + _CHUNK:
            raise TooLong(tokens * len(text) // end, window)


def shown_in(query: Query, tools: Iterable[Tool], messages: list[Message]) -> Iterator[str]:
    """A prompt's texts. A template may leave out the thoughts before the user's latest message."""
    yield json.dumps(query.answer, ensure_ascii=False)
    for tool in tools:
        yield from (tool.description, tool.document)
    is_past = False
    for message in reversed(messages):
        is_past |= message["role"] == "user"
        if is_past and message["role"] == "assistant":
            yield message["content"].rpartition("</think>")[2]
        else:
            yield from (message["content"], message.get("reasoning_content", ""))
        for call in message.get("tool_calls", ()):
            yield json.dumps(call["function"], ensure_ascii=False)
