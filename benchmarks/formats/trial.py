"""Whether a mask works with one template: its own turns have to pass, and to parse back."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from transformers import PreTrainedTokenizerBase

from masking import Choice, MaskingError, ToolMask
from masking.formats.call_format import CallFormat
from masking.formats.read_turn import without_thought

Calls: TypeAlias = list[tuple[str, dict[str, Any]]]
Messages: TypeAlias = list[dict[str, Any]]

_STRING = {"type": "string"}
_STRINGS = {"type": "array", "items": _STRING}
_FILTER = {"type": "object", "properties": {"draft": {"type": "boolean"}, "tags": _STRINGS}}
_PROPERTIES: dict[str, dict[str, Any]] = {
    "write_file": {"text": _STRING, "zip": _STRING, "mode": {"type": "integer"}},
    "search_docs": {"filter": _FILTER, "exact": {"type": "boolean"}, "near": {"type": "number"}},
    "list_files": {},
}
TOOLS = [
    {"name": name, "description": name, "parameters": {"type": "object", "properties": properties}}
    for name, properties in _PROPERTIES.items()
]
CALLS: Calls = [
    ("write_file", {"text": 'say "hi"\n  it\'s <b>é</b> \\ 2\n', "zip": "01234", "mode": 420}),
    ("list_files", {}),
    ("search_docs", {"filter": {"draft": False, "tags": ["a", "b c"]}, "exact": True, "near": 1.5}),
]
_ASK, _NEXT = {"role": "user", "content": "Go."}, {"role": "user", "content": "NEXT"}
_REPLY, _THOUGHT = "It is done.", "Let me see."
_AUTO = Choice.auto(think=False)


class Outcome(NamedTuple):
    family: str
    origin: str
    problems: list[str]
    """Empty if the template is supported."""


def try_template(tokenizer: PreTrainedTokenizerBase) -> Outcome:
    """Make a mask over the tokenizer, and put its template's turns through it."""
    try:
        mask = ToolMask(tokenizer, TOOLS)
    except MaskingError as error:
        return Outcome("", "", [f"it is refused: {error}"])
    try:
        problems = list(_Trial(mask, tokenizer).problems())
    except MaskingError as error:
        problems = [f"the mask fails: {error}"]
    return Outcome(_family(mask.format), mask.format.origin, problems)


class _Trial:
    def __init__(self, mask: ToolMask, tokenizer: PreTrainedTokenizerBase) -> None:
        self._mask, self._tokenizer, self._format = mask, tokenizer, mask.format

    def problems(self) -> Iterator[str]:
        """Each call, all calls and an answer, then one call in each other situation."""
        several = [] if self._format.between_calls is None else [CALLS]
        for calls in (*([call] for call in CALLS), *several, []):
            what = " and ".join(name for name, _ in calls) or "an answer"
            yield from self._check(what, self._prompt([_ASK]) + self._turn(calls), calls)
        calls, name = CALLS[:1], CALLS[0][0]
        turn = self._turn(calls)
        after_result = self._prompt([_ASK, *_exchange(CALLS[1:2])]) + turn
        yield from self._check("a call after a result", after_result, calls)
        ids = self._prompt([_ASK]) + turn
        for choice in (Choice.required(think=False), Choice.specified(name, think=False)):
            yield from self._check(f"a call under {choice.mode}", ids, calls, choice)
            yield from self._check_prefill(ids, calls, choice)
        for choice in (Choice.auto(deny=name, think=False), Choice.none(think=False)):
            if self._blocked(ids, choice) is None:
                yield f"{name} passes under {choice!r}"
        thinking = Choice.required(think=True)
        if thought := self._thinking_turn(calls):
            ids = self._prompt([_ASK], thinking) + thought
            yield from self._check("a call after a thought", ids, calls, thinking, _THOUGHT)

    def _check_prefill(self, ids: list[int], calls: Calls, choice: Choice) -> Iterator[str]:
        """By text, since the prefill's start may share a token with the end of an empty thought."""
        prefilled, what = self._prompt([_ASK], choice), f"the prefill of {choice.mode}"
        whole, start = (str(self._tokenizer.decode(each)) for each in (ids, prefilled))
        if not whole.startswith(start):
            yield f"{what} doesn't start the template's call"
            return
        rest = self._encode(whole.removeprefix(start))
        yield from self._check(f"a call after {what}", prefilled + rest, calls, choice)

    def _check(
        self,
        what: str,
        ids: list[int],
        calls: Calls,
        choice: Choice = _AUTO,
        thought: str = "",
    ) -> Iterator[str]:
        if (at := self._blocked(ids, choice)) is not None:
            yield f"the mask blocks {what}, at {self._tokenizer.decode(ids[at - 3 : at + 1])!r}"
            return
        turn = self._mask.parse(ids, choice)
        parsed = [(call.name, call.arguments) for call in turn.calls]
        expected = (calls, "" if calls else _REPLY, thought)
        if turn.rejected or (parsed, turn.text, turn.reasoning or "") != expected:
            yield f"{what} parses as {turn!r}"

    def _blocked(self, ids: list[int], choice: Choice) -> int | None:
        """The place of the first token that the mask doesn't allow."""
        allowed = self._mask.allowed(ids, choice)
        rows = enumerate(allowed, len(ids) - len(allowed))
        return next((at for at, row in rows if not row[ids[at]]), None)

    def _prompt(self, messages: Messages, choice: Choice = _AUTO) -> list[int]:
        ids: list[int] = self._mask.prompt(messages, choice)["input_ids"][0].tolist()
        return ids

    def _turn(self, calls: Calls) -> list[int]:
        """The template's turn for `calls`, or for an answer, less its empty thought."""
        format, answer = self._format, [{"role": "assistant", "content": _REPLY}, _NEXT]
        text = without_thought(format, self._written(_exchange(calls) if calls else answer))
        if calls:
            return self._through_calls(text)
        return self._encode(text.partition(_REPLY)[0] + _REPLY + format.after_answer + format.end)

    def _thinking_turn(self, calls: Calls) -> list[int]:
        """What follows the prefill in a turn with a thought. Empty if the template drops it."""
        turn, *results = _exchange(calls)
        text = self._written([{**turn, "reasoning_content": _THOUGHT}, *results], think=True)
        before, found, after = text.partition(_THOUGHT)
        opening = "" if self._format.after_user.open_think else before
        return self._through_calls(opening + found + after) if found else []

    def _written(self, messages: Messages, think: bool = False) -> str:
        """The text from the start of the first message up to the words of the second."""
        text = str(
            self._tokenizer.decode(self._prompt([_ASK, *messages], Choice.auto(think=think)))
        )
        turn = text.rpartition(_ASK["content"])[2].partition(self._format.after_user.header)[2]
        return turn.partition(_NEXT["content"])[0]

    def _through_calls(self, text: str) -> list[int]:
        return self._encode("".join(text.rpartition(self._format.end_of_calls)[:2]))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


def _exchange(calls: Calls) -> Messages:
    made = [{"id": f"call{i:05d}", "name": n, "arguments": a} for i, (n, a) in enumerate(calls)]
    results = [{**_NEXT, "role": "tool", "tool_call_id": call["id"]} for call in made]
    return [{"role": "assistant", "content": "", "tool_calls": made}, *results]


def _family(format: CallFormat) -> str:
    parameters = format.parameters
    if format.after_user.header in format.think_close:
        return "Addressed message"
    if parameters is None:
        return "JSON object" if "{" in format.before_name else "Name, then JSON"
    if parameters.before_key:
        return "Tagged parameters"
    return "Bare keys" if format.notation.bare_keys else "Pythonic"
