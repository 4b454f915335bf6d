"""The one place where options are read, the window is checked and a prompt is laid out."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from masking.choice import ChoiceLike
from masking.constraint import Constraint
from masking.engine.core import Backend, CacheKey, DraftBudget, MaskParts, Request
from masking.engine.options import Options
from masking.errors import MaskingError, too_many_tools
from masking.prompt.chat import Chat, Variables
from masking.prompt.messages import Message
from masking.prompt.notes import answer_note
from masking.prompt.transcript import Entry, Part, Transcript, call_ids
from masking.tokenizer.vocabulary import shared_length

History: TypeAlias = list[Message] | Transcript
"""Messages for the chat template to render, or a transcript, which has its ids and its tools."""
_BLOCK = 512  # In bytes.


class WindowFull(MaskingError):
    """A prompt of `length` tokens leaves no room for a turn."""

    def __init__(self, message: str, length: int) -> None:
        super().__init__(message)
        self.length = length


def build_requests(*arguments: Any, **settings: Any) -> list[Request]:
    """All of `each_request`, in the order of the turns."""
    return [request for _, request in sorted(each_request(*arguments, **settings))]


def each_request(
    backend: Backend,
    mask: MaskParts,
    turns: Iterable[tuple[History, ChoiceLike]],
    keywords: Mapping[str, Any],
    *,
    template_kwargs: Variables = None,
    window: int | None = None,
    max_tokens: int | None = None,
    splice: bool | None = None,
    key: CacheKey | None = None,
    draft_budget: DraftBudget | None = None,
    streamed: bool = False,
    single: bool = False,
) -> Iterator[tuple[int, Request]]:
    """A request for each turn, with its index. Copies for `num_return_sequences` count A A B B.

    All turns are checked before the first request is made, and each is made when it is asked for.
    They come sorted by their prompts, so that those with a common start follow each other.

    Args:
        keywords: generation options, which override the model's own.
        window: the most tokens in a context, if fewer than the model's.
        max_tokens: a limit in place of the options', as APIs count it: with a call's prefill.
        splice: whether a cached history may serve under another list of tools. By default it may
            under focus, except in a batch.
        key: what the caller knows of the cache key. The rest follows from the prompt.
        single: refuse copies, for a caller that hands out one turn.
    """
    options = Options.read(keywords, {**backend.defaults, "tokenizer": mask.tokenizer})
    if single and options.num_return_sequences > 1:
        raise MaskingError(
            f"A stream or a conversation's step is one turn, not {options.num_return_sequences}. "
            "For num_return_sequences, use mask.generate."
        )
    backend.check(options)
    rows: list[_Row] = []
    blocks: dict[bytes, bytes] = {}
    for index, (history, choice) in enumerate(turns):
        prompt, constraint = lay_out(mask, history, choice, template_kwargs)
        rows.append(_Row(_packed(prompt, blocks), index, len(prompt), history, constraint))
    backend.accept(mask)
    window = window_of(backend, window)
    # The rows of a batch would push all else out of the prefix cache.
    is_batch = len(rows) * options.num_return_sequences > 1
    key = replace(key or CacheKey(), salt=options.cache_salt, keep=not is_batch)
    # A row of a batch would take another's history, and so differ from what it is alone.
    splice = mask.focus and not is_batch if splice is None else splice

    def prefill_of(constraint: Constraint) -> tuple[int, ...]:
        whole = constraint.prefill if backend.prefills_calls else constraint.think_prefill
        return whole if options.prefill else ()

    # As in transformers, `max_length` counts from the longest prompt of a batch.
    longest = max(row.length + len(prefill_of(row.constraint)) for row in rows)
    for row in rows:
        if window and (length := row.length + len(row.constraint.think_prefill)) >= window:
            raise _window_full(mask, row.constraint, length, window)
    # `model.generate` shares no start between its rows, and samples them in the caller's order.
    rows = rows[::-1] if options.extra else sorted(rows, reverse=True)
    while rows:
        packed, index, _, history, constraint = rows.pop()
        prompt = array("I", b"".join(packed)).tolist()
        prefill, opened = prefill_of(constraint), len(constraint.think_prefill)
        think = constraint.choice.think
        wanted = opened + max_tokens if max_tokens else len(prefill) + options.limit(longest, think)
        limit = min(wanted, window - len(prompt)) if window else wanted
        own_key = key
        if backend.keeps_prefixes or (key.pin and splice):  # Else no later request can use it.
            own_key = _cache_key(key, mask, history, prompt, constraint, template_kwargs, splice)
        # An answer ends where its value does. A stop string could only leave a part of it.
        is_answer = constraint.choice.answer is not None
        request = Request(
            prompt,
            constraint,
            replace(options, stop=(), stop_strings=()) if is_answer else options,
            own_key,
            prefill[: limit - 1],
            limit,
            clipped=limit < wanted,
            streamed=streamed,
            used_ids=_used_ids(history),
            faithful=mask.faithful,
            said=partial(_said, history),
            draft_budget=draft_budget or DraftBudget(),
        )
        copies = options.num_return_sequences
        yield from enumerate(request.copies(copies), index * copies)


class _Row(NamedTuple):
    """A turn that waits for its request. Its prompt takes about as much memory as its own text."""

    packed: tuple[bytes, ...]
    place: int
    length: int
    history: History
    constraint: Constraint


def _packed(ids: list[int], seen: dict[bytes, bytes]) -> tuple[bytes, ...]:
    """The ids in blocks. A block that another prompt has too, as of the tools, is kept once."""
    whole = array("I", ids).tobytes()
    blocks = (whole[at : at + _BLOCK] for at in range(0, len(whole), _BLOCK))
    return tuple(seen.setdefault(block, block) for block in blocks)


def lay_out(
    mask: MaskParts, history: History, choice: ChoiceLike, template_kwargs: Variables
) -> tuple[list[int], Constraint]:
    """The prompt through the assistant header, and the constraint on the turn after it."""
    constraint = mask.bind_after(history, choice, template_kwargs)
    if isinstance(history, Transcript):
        prompt = history.with_answer(constraint.choice).prompt()
    else:
        think, note = bool(constraint.choice.think), answer_note(constraint.choice)
        prompt = focused(mask, constraint).encode(history, template_kwargs, think=think, note=note)
    return prompt, constraint.after(prompt)


def focused(mask: MaskParts, constraint: Constraint) -> Chat:
    """The chat that lists what a turn is shown: under focus the allowed tools, and else all."""
    return mask.chat.over(constraint.names) if mask.focus else mask.chat


def window_of(backend: Backend, asked: int | None) -> int | None:
    """The model's window, or a smaller one that was asked for."""
    return min(filter(None, (asked, backend.window)), default=None)


def _window_full(mask: MaskParts, constraint: Constraint, length: int, window: int) -> WindowFull:
    if mask.focus and constraint.names:
        head = len(focused(mask, constraint).opening(None))
        message = str(too_many_tools(len(constraint.names), head, length - head, window))
    else:
        message = (
            f"The prompt takes {length:,} tokens, which leaves no room for a turn in a window of "
            f"{window:,}. Shorten the messages, list fewer tools, or use a larger window."
        )
    return WindowFull(message, length)


def _cache_key(
    key: CacheKey,
    mask: MaskParts,
    history: History,
    prompt: list[int],
    constraint: Constraint,
    template_kwargs: Variables,
    splice: bool,
) -> CacheKey:
    """Add where the prompt's head ends, and what a splice has to know of its history."""
    transcript = history if isinstance(history, Transcript) else None
    if splice and isinstance(history, list):
        chat, thinks = focused(mask, constraint), constraint.choice.think
        variables = {**(chat.think_variables if thinks else {}), **(template_kwargs or {})}
        transcript = _as_transcript(chat, history, prompt, variables)
    head = transcript.head if transcript and transcript.chat.has_head else 0
    # Without a head, the tools are in the first message on most templates.
    ends = constraint.compiled.ends
    first = head or next((at for at, token in enumerate(prompt) if token in ends), 0)
    lead, tail = _system_text(mask, history, prompt, template_kwargs)
    branches = (lead, first) if 0 < lead < first else (first,)
    # The next prompt may share just the tools with this one, or all but its turn.
    shared: tuple[int, ...] = (*branches, len(prompt) - 1) if key.keep else branches
    if key.keep and isinstance(history, Transcript) and constraint.choice.answer is not None:
        shared += (history.length,)  # A client sends the history back without our note.
    key = replace(key, checkpoints=key.checkpoints + shared, branches=branches)
    if not (splice and transcript and head):
        return key
    system = repr(
        (
            [entry.message for entry in transcript.parts[0].entries],
            transcript.template_kwargs,
            transcript.day,
        )
    )
    kept = len(tail) if prompt[head - len(tail) : head] == tail else 0
    reread = transcript.latest_request()
    return replace(key, head=head - kept, tail=kept, system=system, reread=reread)


def _system_text(
    mask: MaskParts, history: History, prompt: list[int], template_kwargs: Variables
) -> tuple[int, list[int]]:
    """How many ids of a long system text precede the tools, and those that follow them."""
    if isinstance(history, Transcript):
        before, after = history.around_tools()
    else:
        before, after = mask.chat.around_tools(history, template_kwargs)
    return shared_length(before, prompt), after


def _as_transcript(
    chat: Chat, messages: list[Message], prompt: list[int], variables: Mapping[str, Any]
) -> Transcript | None:
    """A rendered prompt, split into its head and its history. None if it has no head."""
    if not chat.has_head:
        return None
    system, others = chat.split_system(messages)
    empty, first = Transcript(chat, variables), (Entry(system),) if system else ()
    head = empty.encode_opening(first)
    if tuple(prompt[: len(head)]) != head:  # The system text can depend on later messages.
        return None
    entries = tuple(map(Entry, others))
    rest = Part(messages[-1]["role"], entries, tuple(prompt[len(head) :]), given=True)
    return empty.with_parts([Part("opening", first, head), rest])


def _said(history: History) -> str:
    if isinstance(history, Transcript):
        return history.said()
    return next((str(m["content"]) for m in reversed(history) if m["role"] == "user"), "")


def _used_ids(history: History) -> frozenset[str]:
    return history.call_ids if isinstance(history, Transcript) else frozenset(call_ids(history))
