"""One model's turns, with no HTTP: a query goes in, and requests for the engine come out."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import blake2b
from secrets import token_hex
from typing import Any

from masking.agent.retry import second_try
from masking.backends.remote.server import Server
from masking.constraint import Constraint
from masking.endpoint.dialect import Piece, Query
from masking.endpoint.errors import ApiError, TooLong, blaming, invalid
from masking.endpoint.history import Histories, Recalled
from masking.endpoint.limits import refuse_far_too_long, shown_in
from masking.endpoint.masks import Masks, constrain
from masking.endpoint.rendered import RenderedQuery, rendered_requests
from masking.endpoint.reply import GAP, after_both, as_reply, token_counts
from masking.endpoint.scored import Scorer
from masking.engine.builder import History, WindowFull, build_requests, focused, window_of
from masking.engine.core import Backend, CacheKey, MaskParts, Progress, Request
from masking.engine.options import room_to_think
from masking.errors import MaskingError
from masking.mask import ToolMask, parts_of
from masking.prompt.chat import Chat, Variables
from masking.prompt.messages import Message, normalise
from masking.tools.catalog import Catalog
from masking.turn import CallEnd, Event, ReasoningDelta, TextDelta, ToolCall, Turn


@dataclass(frozen=True)
class Job:
    """A query that was found good, as a request for each of its turns.

    Attributes:
        digest: of the conversation, to remember its turns by, if we do.
        call_ids: the random id that the client gets for each call, by its turn and its own id.
        first_tries: the turns of rejected calls that the model has been told of, by their index.
        sent: the text and the reasoning that the client has of each turn.
        scorers: one for each turn that is streamed with logprobs.
    """

    requests: list[Request]
    mask: MaskParts
    messages: list[Message]
    digest: bytes | None
    template_kwargs: Variables = None
    scorers: dict[int, Scorer] = field(default_factory=dict)
    call_ids: dict[tuple[int, str], str] = field(
        default_factory=lambda: defaultdict(lambda: f"call_{token_hex(12)}")
    )
    first_tries: dict[int, tuple[Request, Turn]] = field(default_factory=dict)
    sent: dict[tuple[int, type], str] = field(default_factory=lambda: defaultdict(str))

    def renamed(self, index: int, call: ToolCall) -> ToolCall:
        return replace(call, id=self.call_ids[index, call.id])

    def going_on(self, index: int, delta: TextDelta | ReasoningDelta) -> TextDelta | ReasoningDelta:
        """A delta as the client gets it. That of a second try is set off from the first."""
        key = index, type(delta)
        if self.sent[key] and index in self.first_tries:
            first = self.first_tries[index][1]
            if self.sent[key] == (first.text if isinstance(delta, TextDelta) else first.reasoning):
                delta = replace(delta, text=GAP + delta.text)
        self.sent[key] += delta.text
        return delta


class Service:
    """Any number of threads can share one.

    Args:
        plain: the mask of `NO_TOOLS`, for the tokenizer and the options of all masks.
        exact: never splice the cache, and always render the request's own messages.
        window: the most tokens of a prompt and its completion, if fewer than the model's.
    """

    def __init__(
        self,
        backend: Backend,
        plain: ToolMask,
        name: str,
        *,
        exact: bool = False,
        window: int | None = None,
    ) -> None:
        self.backend, self.name, self._exact = backend, name, exact
        self._masks, self._histories = Masks(plain, not isinstance(backend, Server)), Histories()
        backend.accept(parts_of(plain))
        self.window = window_of(backend, window)
        self.splices = not exact and parts_of(plain).chat.has_head and backend.can_splice()

    def prepare(self, query: Query, tenant: str = "") -> Job:
        """All that can be wrong with a query is raised here, before any reply has begun.

        Args:
            tenant: who asks. Nothing that is cached or remembered for one serves another.
        """
        query = replace(query, options=salted(query.options, tenant))
        mask, ours = self._masks.of(query.tools), query.masking
        faithful = mask.faithful if ours.faithful is None else ours.faithful
        mask = replace(mask, focus=ours.focus or not query.tools, faithful=faithful)
        with blaming("chat_template_kwargs"):
            refuse_far_too_long([str(query.template_kwargs)], mask.vocabulary, self.window)
        query = _for_template(mask.chat, query)
        constraint = constrain(mask, query)
        if isinstance(query, RenderedQuery):
            try:
                requests = rendered_requests(self.backend, mask, constraint, query, self.window)
            except (MaskingError, RecursionError) as error:
                raise self._refusal(error, query) from None
            return Job(requests, mask, [], None)
        room = 0 if query.sets_max_tokens else room_to_think(constraint.choice.think)
        with blaming("messages"):
            messages = normalise(query.messages)
            shown = set(constraint.names if mask.focus else mask.catalog.names)
            tools = (t for t in mask.catalog.tools if t.name in shown and not t.deferred)
            refuse_far_too_long(shown_in(query, tools, messages), mask.vocabulary, self.window)
        history, digest = self._history(mask, messages, constraint, query)
        try:
            (request,) = build_requests(
                self.backend,
                mask,
                [(history, constraint.choice)],
                {**query.options, "num_return_sequences": 1},
                window=self.window,
                max_tokens=query.max_tokens + room,
                template_kwargs=query.template_kwargs,
                splice=digest is not None,
                key=CacheKey(route=_route(query, messages)),
                streamed=True,
            )
        except (MaskingError, RecursionError) as error:
            raise self._refusal(error, query) from None
        requests, is_scored = (
            request.copies(query.copies),
            query.stream and request.options.logprobs,
        )
        scorers = {one.copy: Scorer(one) for one in requests if is_scored}
        return Job(requests, mask, messages, digest, query.template_kwargs, scorers)

    def count(self, query: Query, tenant: str = "") -> int:
        """The tokens of a query's prompt, even if that is past the window."""
        try:
            return token_counts(self.prepare(query, tenant).requests[0], {}).prompt
        except TooLong as error:
            return error.length

    def catalog(self, query: Query) -> Catalog:
        return self._masks.of(query.tools).catalog

    def pieces(self, job: Job, request: Request, event: Event | Progress) -> list[Piece] | Request:
        """What the client is sent for an event, or a request to run in place of the one that ended.

        That is the model's second try after rejected calls. The client gets both as one turn.
        """
        scorer = job.scorers.get(request.copy)
        if isinstance(event, Progress):
            is_first_try = request.copy not in job.first_tries
            return scorer.release(event.logprobs) if scorer and is_first_try else []
        pieces = self._pieces(job, request, event)
        return scorer.hold(pieces) if scorer and isinstance(pieces, list) else pieces

    def _pieces(self, job: Job, request: Request, event: Event) -> list[Piece] | Request:
        match event:
            case TextDelta() | ReasoningDelta():
                return [job.going_on(request.copy, event)]
            case CallEnd(ToolCall() as call):
                return [job.renamed(request.copy, call)]
            case Turn():
                return self._again(job, request, event) or self._end(job, request, event)
        return []

    def _again(self, job: Job, request: Request, turn: Turn) -> Request | None:
        if request.copy in job.first_tries or not job.messages:
            return None
        with suppress(MaskingError):  # A template may have no way to write such an error.
            again = second_try(
                job.mask,
                job.messages,
                request,
                turn,
                window=self.window,
                template_kwargs=job.template_kwargs,
            )
            if again:
                job.first_tries[request.copy] = request, turn
                return again
        return None

    def _end(self, job: Job, request: Request, turn: Turn) -> list[Piece]:
        """A turn is remembered as the client will have it."""
        calls = [job.renamed(request.copy, call) for call in turn.calls]
        reply, ends = (
            as_reply(request, replace(turn, calls=calls)),
            request.constraint.compiled.ends,
        )
        if first := job.first_tries.get(request.copy):
            reply = after_both(first, request, reply)
        # Else its ids hold what the client never saw: a rejected call, or a stop string.
        elif job.digest and not turn.rejected and turn.ids and turn.ids[-1] in ends:
            kept, own = job.mask.chat.end_turn(turn.ids, bool(calls), ends), turn.calls
            self._histories.remember(job.digest, reply.to_message(), kept, [c.id for c in own])
        unsent = reply.text.removeprefix(job.sent[request.copy, TextDelta])
        return [TextDelta(unsent), reply] if unsent and turn.rejected else [reply]

    def _history(
        self, mask: MaskParts, messages: list[Message], constraint: Constraint, query: Query
    ) -> tuple[History, bytes | None]:
        """A transcript with our own turns as they were sampled, and its digest, where possible."""
        if mask.chat.has_head and not self._exact:
            # Some histories can be rendered only as a whole. If one is bad, that will say why.
            with suppress(MaskingError, RecursionError):
                recalled = self._recall(mask, messages, constraint, query)
                return recalled.transcript, recalled.digest
        return messages, None

    def _recall(
        self, mask: MaskParts, messages: list[Message], constraint: Constraint, query: Query
    ) -> Recalled:
        """Our own turns are rendered like others if they would crowd out the completion.

        A client can neither see nor drop the thoughts that they bring along.
        """
        chat = focused(mask, constraint)
        variables = chat.think_variables if constraint.choice.think else {}
        variables, salt = {**variables, **query.template_kwargs}, query.options.get("cache_salt")
        recall = partial(self._histories.recall, chat, mask.catalog, messages, variables, salt)
        recalled = recall()
        if not self.window:
            return recalled
        wanted = min(query.max_tokens, self.window // 4) if recalled.has_thoughts else 1
        if len(recalled.transcript.prompt()) + wanted <= self.window:
            return recalled
        return min(recalled, recall(render_all=True), key=lambda one: one.transcript.length)

    def _refusal(self, error: Exception, query: Query) -> ApiError:
        """The 400 for a request that can't be built. An option's error starts with its name."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, WindowFull):
            return TooLong(error.length, self.window)
        for name in query.options:
            if str(error).startswith(name):
                param = f"masking.{name}" if name == "max_masked_mass" else name
                return ApiError(400, str(error), param, "unsupported_parameter")
        return invalid("messages", str(error))


def salted(options: dict[str, Any], tenant: str) -> dict[str, Any]:
    """The options with a cache salt that no other tenant can name, whatever salt it sends."""
    salt = options.get("cache_salt")
    return {**options, "cache_salt": _digest(tenant, salt)} if tenant or salt else options


def _for_template(chat: Chat, query: Query) -> Query:
    """A template's own level of effort takes the place of our budget, which cuts a thought off."""
    with blaming("chat_template_kwargs"):
        if query.template_kwargs:
            chat.over(()).opening(None, query.template_kwargs)
    if not (level := query.effort and chat.effort_variables(query.effort)):
        return query
    think = True if query.masking.think is None else query.think
    return replace(query, think=think, template_kwargs={**level, **query.template_kwargs})


def _route(query: Query, messages: list[Message]) -> str:
    """The same for all requests of a conversation, so that a router keeps it on one worker."""
    first = next((message["content"] for message in messages if message["role"] == "user"), "")
    return _digest(query.options.get("cache_salt"), query.conversation or first)


def _digest(*values: str | None) -> str:
    return blake2b(ascii(values).encode(), digest_size=16).hexdigest()
