"""The "out" property: a call with one slip in its markup is read as it was meant, or not at all."""

import random
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from masking import Choice, ToolMask
from masking.formats.call_format import CallFormat
from masking.formats.writer import Call, write_calls

_TEXT = {"type": "string"}
_PROPERTIES = {
    "path": _TEXT,
    "body": _TEXT,
    "note": {"type": ["string", "null"]},
    "count": {"type": "integer"},
    "force": {"type": "boolean"},
    "tags": {"type": "array", "items": _TEXT},
    "meta": {"type": "object"},
    "any": {},
}
# Nothing is required and one tool takes any key, so that validation can hide no corrupt call.
TOOLS = [
    {"name": "save", "parameters": {"properties": _PROPERTIES}},
    {"name": "save_all", "parameters": {"properties": _PROPERTIES, "additionalProperties": True}},
]
_TEXTS = ["a.txt", "hi there", "", "x < y, z: 1", 'say "hi"', "it's", "  a\n\tb\n", "<b>é</b>"]
_TYPOS = " \n\"'<>/=,:]}x"
_OPEN, _CLOSE = "ʃ", "ʒ"
_CONTENT = re.compile(rf"(?is){_OPEN}.*?{_CLOSE}|-?\d[\d.]*|(?<!\")(?:true|false|null|none)")


class Slips(NamedTuple):
    """What became of the turns with a slip."""

    tried: int
    ambiguous: int
    """Those that change a key or a value, and are just what the template writes for that one."""
    corrupt: list[str]
    """The others from which a call was handed out that wasn't meant."""


def try_slips(tokenizer: PreTrainedTokenizerBase, turns: int, each: int, seed: int = 0) -> Slips:
    """Draw `turns` turns of calls, and parse `each` slips of every one."""
    mask, rng = ToolMask(tokenizer, TOOLS), random.Random(seed)
    form, tried, ambiguous, corrupt = mask.format, 0, 0, []
    prompt = mask.prompt([{"role": "user", "content": "Go."}], Choice.auto(think=False))[
        "input_ids"
    ][0].tolist()

    def parse(text: str) -> list[Call]:
        ids = tokenizer.encode(text + form.end_of_calls, add_special_tokens=False)
        return [Call(call.name, call.arguments) for call in mask.parse(prompt + ids).calls]

    for _ in range(turns):
        meant = [_call(rng) for _ in range(1 if form.between_calls is None else rng.randint(1, 2))]
        if parse(text := write_calls(form, meant)) != meant:
            corrupt.append(f"{text!r} has no slip, and isn't read as it was meant")
        slips = list(_slips(form, meant, rng))
        for text in rng.sample(slips, min(each, len(slips))):
            made, tried = parse(text), tried + 1
            if all(call in meant for call in made):
                continue
            if _is_another_reading(form, text, made, meant):
                ambiguous += 1
            else:
                corrupt.append(f"{text!r} gives {[call[:2] for call in made]}")
    return Slips(tried, ambiguous, corrupt)


def _call(rng: random.Random) -> Call:
    def text() -> str:
        return rng.choice(_TEXTS)

    values = {
        **{key: text() for key in ("path", "body", "note")},
        "count": rng.randint(-9, 999),
        "force": rng.random() < 0.5,
        "tags": [text() for _ in range(rng.randint(0, 3))],
        "meta": {"Deep Well": text(), "k": rng.choice([1.5, [1, 2], {"a": text()}, text()])},
        "any": rng.choice([text(), 12, ["a", None]]),
    }
    keys = rng.sample(sorted(values), rng.randint(0, 4))
    return Call(rng.choice(["save", "save_all"]), {key: values[key] for key in keys})


def _slips(form: CallFormat, calls: list[Call], rng: random.Random) -> Iterator[str]:
    """The turn with each character of its markup dropped, doubled and changed."""
    marked = write_calls(form, [Call(_marked(c.name), _marked(c.arguments)) for c in calls])
    content = {at for found in _CONTENT.finditer(marked) for at in range(*found.span())}
    for at, character in enumerate(marked):
        if at not in content:
            for slip in ("", character * 2, rng.choice(_TYPOS.replace(character, ""))):
                yield re.sub(f"[{_OPEN}{_CLOSE}]", "", marked[:at] + slip + marked[at + 1 :])


def _marked(value: Any) -> Any:
    """`value` with marks around each of its strings and keys."""
    if isinstance(value, dict):
        return {_marked(key): _marked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_marked(item) for item in value]
    return f"{_OPEN}{value}{_CLOSE}" if isinstance(value, str) else value


def _is_another_reading(form: CallFormat, text: str, made: list[Call], meant: list[Call]) -> bool:
    """Whether the slip is no slip in `made`, as `>>Oslo` is the value `>Oslo`.

    A value that has swallowed markup can be written that way too, but an argument is then missing.
    """
    shapes = [[(call.name, len(call.arguments)) for call in calls] for calls in (made, meant)]
    return shapes[0] == shapes[1] and _bare(form, write_calls(form, made)) == _bare(form, text)


def _bare(form: CallFormat, text: str) -> str:
    """`text` with no space after a comma, and as if no string needed a wrapper such as CDATA."""
    text = text.replace(", ", ",")
    if not (given := form.parameters) or not given.wrapped_string:
        return text
    for wrapped, plain in zip(given.wrapped_string, given.string, strict=True):
        text = text.replace(wrapped, plain)
    return text
