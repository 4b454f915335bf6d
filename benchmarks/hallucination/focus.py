"""The focus arm, with a pinned cache as a `Conversation` has one, and so with its splice.

A conversation would write its own history, and then no two arms would answer the same case. So
here the engine is handed each of the case's past turns, under the list of tools of its time.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.hallucination import arms
from benchmarks.hallucination.cases import Case, Json
from benchmarks.hallucination.results import Record, Reply, score
from benchmarks.hallucination.scoring import may_call
from masking import CallStart, Choice, Local, TextDelta, ToolMask, Turn
from masking.engine.builder import build_requests
from masking.engine.core import CacheKey, Pin, Request
from masking.mask import parts_of
from masking.prompt.messages import read_messages
from masking.prompt.transcript import Transcript, exchanges

_GREEDY = {"do_sample": False, "repetition_penalty": 1.0}


def run_focus(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    work: Iterable[arms.Work],
    max_new_tokens: int,
) -> Iterator[Record]:
    """Each case's record. Cases in a row that have the same past go on from one cache."""
    local, past, pin = Local(model), None, Pin()
    for case, keys in work:
        if past != case.messages[:-1]:
            past, pin = case.messages[:-1], Pin()
            relive(local, pin, tokenizer, case)
        replies = [answer(local, pin, tokenizer, case, key, max_new_tokens) for key in sorted(keys)]
        yield score(case, replies)


def relive(local: Local, pin: Pin, tokenizer: PreTrainedTokenizerBase, case: Case) -> None:
    """Read the past as a run would have: each stretch under the list that was in force."""
    for end, tools in case.stretches():
        mask = arms.mask_of(tokenizer, tools, focus=True)
        transcript = _transcript(mask, [tool["name"] for tool in tools], case.messages[:end])
        request = _request(local, pin, mask, transcript, Choice.none(), 1)
        list(local.engine().run([replace(request, prompt=transcript.ids(), prefill=(), limit=1)]))


def answer(
    local: Local, pin: Pin, tokenizer: PreTrainedTokenizerBase, case: Case, key: str, limit: int
) -> Reply:
    mode, arm = key.split("/")
    mask = arms.mask_of(tokenizer, case.tools, focus=True, faithful=arms.ARMS[arm].is_faithful)
    choice = getattr(Choice, mode)(case.allowed, max_calls=1)
    request = _request(
        local, pin, mask, _transcript(mask, case.allowed, case.messages), choice, limit
    )
    prompt, prefill, constraint = request.prompt, list(request.prefill), request.constraint
    text, calling = "", False
    for _, event in local.engine().run([request]):
        calling |= isinstance(event, CallStart)
        text += event.text if isinstance(event, TextDelta) else ""
        if not calling and not may_call(text):
            break
    if not isinstance(event, Turn):
        return Reply(arms.Request(arm, choice, [], prompt, prefill, None), text, False, [])
    assert event.usage
    asked = arms.Request(arm, choice, [], prompt, prefill, event.usage.cached_tokens)
    compiled = constraint.compiled
    written = compiled.vocabulary.decode([t for t in event.ids if t not in compiled.ends])
    return Reply.of(asked, event, written.decode(errors="replace"))


def _request(
    local: Local, pin: Pin, mask: ToolMask, transcript: Transcript, choice: Choice, limit: int
) -> Request:
    turns, key = [(transcript, choice)], CacheKey(pin=pin)
    return build_requests(local, parts_of(mask), turns, _GREEDY, max_tokens=limit, key=key)[0]


def _transcript(mask: ToolMask, names: list[str], given: list[Json]) -> Transcript:
    messages = read_messages(given)
    system = messages.pop(0) if messages[0]["role"] == "system" else None
    opening = Transcript.begin(parts_of(mask).chat, system, {}, frozenset(names))
    return opening.append_history(exchanges(messages, {}))
