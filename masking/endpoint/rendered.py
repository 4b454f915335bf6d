"""Prompts that the client has rendered itself, as text or as ids."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from masking.backends.remote.server import Server
from masking.constraint import Constraint
from masking.constraint.unconstrained import Unconstrained
from masking.endpoint.dialect import Query
from masking.endpoint.errors import blaming, invalid
from masking.endpoint.limits import refuse_far_too_long
from masking.engine.builder import build_requests
from masking.engine.core import Backend, MaskParts, Request
from masking.prompt.transcript import Part, Transcript


@dataclass(frozen=True, kw_only=True)
class RenderedQuery(Query):
    """A query with prompts in place of messages. They share its `copies` equally.

    Attributes:
        scores: whether the prompts' own tokens are to get logprobs.
        adds_special_tokens: whether a text gets what its tokenizer puts around one, such as a BOS.
    """

    prompts: list[str] | list[list[int]]
    scores: bool
    adds_special_tokens: bool


class _Rendered(Transcript):
    """All of a prompt as one part, to which no header is added."""

    def prompt(self) -> list[int]:
        return self.ids()


def rendered_requests(
    backend: Backend,
    mask: MaskParts,
    constraint: Constraint,
    query: RenderedQuery,
    window: int | None,
) -> list[Request]:
    """The copies of each prompt's request, numbered through. Without tools, nothing is masked."""
    if isinstance(backend, Server) and not query.tools:
        raise invalid("tools", "Without them there is nothing to mask. Ask the --server itself.")
    requests: list[Request] = []
    for prompt in query.prompts:
        if isinstance(prompt, str):
            refuse_far_too_long([prompt], mask.vocabulary, window)
        ids = _ids(mask, prompt, query.adds_special_tokens)
        ids = _up_to_header(constraint, ids) if query.tools else ids
        parts = Part("opening", (), ()), Part("user", (), tuple(ids))
        turns = [(_Rendered(mask.chat, {}, parts=parts), constraint.choice)]
        options = {**query.options, "num_return_sequences": 1}
        (request,) = build_requests(
            backend,
            mask,
            turns,
            options,
            window=window,
            max_tokens=query.max_tokens,
            splice=False,
            streamed=True,
        )
        request = request if query.tools else _unmasked(request, query.scores)
        requests += [request] * (query.copies // len(query.prompts))
    return [replace(request, copy=copy) for copy, request in enumerate(requests)]


def _unmasked(request: Request, scores: bool) -> Request:
    """A prompt is scored as the given start of a turn, since only a turn has logprobs."""
    ids, masked = request.prompt, request.constraint
    start = 1 if scores else len(ids)
    free = Unconstrained(masked.compiled, ids[start:])
    limit = request.limit - len(masked.think_prefill) + len(free.prefill)
    return replace(request, prompt=ids[:start], constraint=free, prefill=free.prefill, limit=limit)


def _ids(mask: MaskParts, prompt: str | list[int], adds_special_tokens: bool) -> list[int]:
    """Here a marker in a text is meant as one, since the client has rendered the template."""
    if isinstance(prompt, str):
        has_bos = (bos := mask.tokenizer.bos_token) and prompt.startswith(bos)
        text, adds = prompt.encode(errors="replace").decode(), adds_special_tokens and not has_bos
        prompt = list(mask.tokenizer.encode(text, add_special_tokens=adds, verbose=False))
    if not prompt:
        raise invalid("prompt", "It is empty. The model needs a token to go on from.")
    if not 0 <= min(prompt) <= max(prompt) < mask.vocabulary.size:
        raise invalid("prompt", f"A token's id must be from 0 to {mask.vocabulary.size - 1}.")
    return prompt


def _up_to_header(constraint: Constraint, ids: list[int]) -> list[int]:
    """A think block that the template puts after its header is the turn's prefill."""
    with blaming("prompt"):
        span = constraint.compiled.header.locate(np.array(ids, np.intp))
    prompt, begun = ids[: span.turn], tuple(ids[span.turn :])
    if span.spill or begun not in ((), constraint.after(prompt).think_prefill):
        cause = "With tools, it must end at the assistant's header. To think, send masking.think."
        raise invalid("prompt", cause)
    return prompt
