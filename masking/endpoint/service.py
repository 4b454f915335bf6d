"""One model's completions, with no HTTP: a request's body goes in, and its turns come out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from secrets import token_hex
from typing import Any, NamedTuple, TypeAlias

from masking.backends.models import Model
from masking.backends.session import Request, Session
from masking.constraint import Constraint
from masking.endpoint.errors import ApiError, blaming, invalid
from masking.endpoint.history import Histories, Recalled
from masking.endpoint.masks import Masks, constrain
from masking.endpoint.request import ChatRequest, read_request
from masking.errors import MaskingError
from masking.mask import ToolMask
from masking.prompt.chat import Chat
from masking.prompt.messages import Message, normalise
from masking.turn import CallEnd, Event, Progress, ReasoningDelta, TextDelta, ToolCall, Turn


class Piece(NamedTuple):
    """Something for the client, of the choice with this index. A `Turn` ends the choice."""

    choice: int
    content: TextDelta | ReasoningDelta | ToolCall | Turn


Work: TypeAlias = Generator[Piece | Progress, None, None]


@dataclass(frozen=True)
class Job:
    """A request that was found good. Nothing is computed until `work` is advanced."""

    request: ChatRequest
    prompt: Request
    work: Work


class Service:
    """Any number of threads can share one.

    Args:
        plain: the mask of `NO_TOOLS`, for the tokenizer and the options of all masks.
        exact: never splice the cache, and always render the request's own messages.
        window: the most tokens of a prompt and its completion, if fewer than the model's.
        upstream: whether the model runs on another server.
    """

    def __init__(
        self,
        model: Model,
        plain: ToolMask,
        name: str,
        *,
        exact: bool = False,
        window: int | None = None,
        upstream: bool = False,
    ) -> None:
        self.name, self.upstream = name, upstream
        self._model, self._exact = model, exact
        self._masks, self._histories = Masks(plain), Histories()
        session = self._session(None)
        self.window = min(filter(None, (window, session.window)), default=None)
        self.splices = not exact and plain._chat.has_head and session.splices

    def prepare(self, body: bytes) -> Job:
        """All that can be wrong with a request is raised here, before any reply has begun."""
        asked = read_request(body)
        if self.upstream:
            _refuse_what_needs_logits(asked)
        mask = self._masks.of(asked.tools)
        constraint = constrain(mask, asked)
        chat = mask._chat
        if asked.masking.focus or not asked.tools:
            chat = chat.over(constraint.names)
        with blaming("messages"):
            messages = normalise(asked.history())
            prompt, digest = self._prompt(chat, messages, constraint, asked)
        options = asked.options() | self._limit(prompt, asked)
        key = _routing_key(asked, messages) if self.upstream else None
        seeds = [{} if asked.seed is None else {"seed": _seed(asked, i)} for i in range(asked.n)]
        try:
            turns = [self._session(key).work(prompt, **options, **seed) for seed in seeds]
        except MaskingError as error:
            param = next((name for name in options if str(error).startswith(name)), None)
            raise ApiError(400, str(error), param, "unsupported_parameter") from None
        return Job(asked, prompt, self._work(turns, chat, prompt.constraint, digest))

    def _session(self, key: str | None) -> Session:
        return self._masks.plain._session(self._model, key)

    def _prompt(
        self, chat: Chat, messages: list[Message], constraint: Constraint, asked: ChatRequest
    ) -> tuple[Request, bytes | None]:
        """The request to a backend, and the digest to remember its turn by, if we do."""
        variables = chat.think_variables if constraint.choice.think else {}
        if chat.has_head and not self._exact:
            # Some histories can be rendered only as a whole. If one is bad, that says why.
            with suppress(MaskingError):
                transcript, digest, _ = self._recall(chat, messages, variables, asked)
                ids = transcript.prompt()
                return Request(
                    ids,
                    constraint.after(ids),
                    streamed=True,
                    head=transcript.head,
                    reread=transcript.latest_request(),
                    system=messages[0]["content"] if messages[0]["role"] == "system" else "",
                ), digest
        ids = chat.encode(messages, variables)
        return Request(ids, constraint.after(ids), streamed=True), None

    def _recall(
        self, chat: Chat, messages: list[Message], variables: Mapping[str, Any], asked: ChatRequest
    ) -> Recalled:
        """With our own turns as they were sampled, unless that crowds out the completion.

        A client can neither see nor drop the thoughts that they bring along.
        """
        recall = partial(self._histories.recall, chat, messages, variables, asked.salt)
        recalled = recall()
        if not self.window:
            return recalled
        wanted = min(asked.limit, self.window // 4) if recalled.has_thoughts else 1
        if len(recalled.transcript.prompt()) + wanted <= self.window:
            return recalled
        return min(recalled, recall(render_all=True), key=lambda one: one.transcript.length)

    def _limit(self, prompt: Request, asked: ChatRequest) -> dict[str, Any]:
        """The options that keep a completion within its limit. A call's opening counts in it."""
        length, constraint = prompt_tokens(prompt), prompt.constraint
        if self.window and length >= self.window:
            raise invalid(
                "messages",
                f"This model's maximum context length is {self.window} tokens, and the messages "
                f"and tools take {length}. Send fewer, or list fewer tools with masking.focus.",
                "context_length_exceeded",
            )
        most = min(filter(None, (length + asked.limit, self.window)))
        fits = len(prompt.prompt) + len(constraint.prefill) < most
        return {"max_length": most, "max_new_tokens": None, "prefill": fits}

    def _work(
        self,
        turns: Iterable[Generator[Event | Progress, None, None]],
        chat: Chat,
        constraint: Constraint,
        digest: bytes | None,
    ) -> Work:
        """The choices come one after the other, so each finds the first one's prompt cached."""
        for index, events in enumerate(turns):
            ids: dict[str, str] = defaultdict(lambda: f"call_{token_hex(12)}")
            with closing(events):
                for event in events:
                    match event:
                        case Progress():
                            yield event
                        case TextDelta() | ReasoningDelta():
                            yield Piece(index, event)
                        case CallEnd(ToolCall() as call):
                            yield Piece(index, replace(call, id=ids[call.id]))
                        case Turn():
                            calls = [replace(call, id=ids[call.id]) for call in event.calls]
                            turn = replace(event, calls=calls)
                            if digest and _is_handed_out_whole(turn, constraint):
                                kept = chat.end_turn(
                                    turn.ids, bool(calls), constraint.compiled.ends
                                )
                                own = [call.id for call in event.calls]
                                self._histories.remember(digest, turn.to_message(), kept, own)
                            yield Piece(index, turn)


def prompt_tokens(prompt: Request) -> int:
    """To a client, the template's think block is part of the prompt, as on other servers."""
    return len(prompt.prompt) + len(prompt.constraint.think_prefill)


def _is_handed_out_whole(turn: Turn, constraint: Constraint) -> bool:
    """If not, its ids hold what the client never saw: a rejected call, or a stop string."""
    return not turn.rejected and bool(turn.ids) and turn.ids[-1] in constraint.compiled.ends


def _refuse_what_needs_logits(asked: ChatRequest) -> None:
    guarded = asked.masking.max_masked_mass is not None
    if asked.logprobs or guarded:
        param = "logprobs" if asked.logprobs else "masking.max_masked_mass"
        cause = "It needs the model's logits, which a --server doesn't show. Leave it out."
        raise invalid(param, cause, "unsupported_parameter")


def _seed(asked: ChatRequest, choice: int) -> int:
    """vLLM takes -1 for no seed, and nothing past 63 bits."""
    return ((asked.seed or 0) + choice) % 2**63


def _routing_key(asked: ChatRequest, messages: list[Message]) -> str:
    """The same for all requests of a conversation, so that a router keeps it on one worker."""
    first = next((message["content"] for message in messages if message["role"] == "user"), "")
    named = ascii((asked.salt, asked.prompt_cache_key or first))
    return blake2b(named.encode(), digest_size=16).hexdigest()
