"""The focus arm, through the session that a `Conversation` uses, and so through its splice.

A conversation would write its own history, and then no two arms would answer the same case. So
here the session is handed each of the case's past turns, under the list of tools of its time.
"""

from collections.abc import Iterable, Iterator

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from benchmarks.hallucination import arms
from benchmarks.hallucination.cases import Case, Json
from benchmarks.hallucination.results import Record, Reply, score
from benchmarks.hallucination.scoring import may_call
from masking import CallStart, Choice, Local, TextDelta, ToolMask, Turn
from masking.backends.session import Request, Session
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
    local, past, session = Local(model), None, None
    for case, keys in work:
        mask = arms.mask_of(tokenizer, case.tools, focus=True)
        if session is None or past != case.messages[:-1]:
            past, session = case.messages[:-1], mask._session(local, case.id)
            relive(session, tokenizer, case)
        modes = [mode for mode in arms.MODES if f"{mode}/focus" in keys]
        yield score(case, [answer(session, mask, case, mode, max_new_tokens) for mode in modes])


def relive(session: Session, tokenizer: PreTrainedTokenizerBase, case: Case) -> None:
    """Read the past as a run would have: each stretch under the list that was in force."""
    for end, tools in case.stretches():
        mask = arms.mask_of(tokenizer, tools, focus=True)
        transcript = _transcript(mask, [tool["name"] for tool in tools], case.messages[:end])
        request = Request(
            transcript.ids(),
            mask._bind(Choice.none()),
            head=transcript.head,
            reread=transcript.latest_request(),
        )
        list(session.stream(request, max_new_tokens=1, prefill=False, **_GREEDY))


def answer(session: Session, mask: ToolMask, case: Case, mode: str, limit: int) -> Reply:
    choice = getattr(Choice, mode)(case.allowed, max_calls=1)
    transcript = _transcript(mask, case.allowed, case.messages)
    prompt = transcript.prompt()
    constraint = mask._bind(choice).after(prompt)
    prefill = list(constraint.prefill)
    request = Request(prompt, constraint, head=transcript.head, reread=transcript.latest_request())
    text, calling = "", False
    for event in session.stream(request, max_new_tokens=max(limit - len(prefill), 1), **_GREEDY):
        calling |= isinstance(event, CallStart)
        text += event.text if isinstance(event, TextDelta) else ""
        if not calling and not may_call(text):
            break
    if not isinstance(event, Turn):
        return Reply(arms.Request("focus", choice, [], prompt, prefill, None), text, False, [])
    assert event.usage
    asked = arms.Request("focus", choice, [], prompt, prefill, event.usage.cached_tokens)
    compiled = constraint.compiled
    written = compiled.vocabulary.decode([t for t in event.ids if t not in compiled.ends])
    cut, spliced = event.finish == "length", event.usage.spliced
    return Reply(
        asked, written.decode(errors="replace"), cut, event.calls, event.masked_mass, spliced
    )


def _transcript(mask: ToolMask, names: list[str], given: list[Json]) -> Transcript:
    messages = read_messages(given)
    system = messages.pop(0) if messages[0]["role"] == "system" else None
    opening = Transcript.begin(mask._chat, system, {}, frozenset(names))
    return opening.append_history(exchanges(messages, {}))
