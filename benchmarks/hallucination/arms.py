"""The ways to restrict a model to a subset of its tools."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

from transformers import PreTrainedTokenizerBase

from benchmarks.hallucination.batching import shared_length
from benchmarks.hallucination.cases import BASIC, Case, Json
from benchmarks.hallucination.scoring import CLOSE, OPEN
from masking import Choice, ToolMask

MODES = ("auto", "specified")
LINE = "\n\nOnly these tools are available now: {}. If none of them fits, say so and call nothing."


@dataclass(frozen=True)
class Arm:
    label: str
    remove: bool = False
    """The prompt lists only the allowed tools."""
    line: bool = False
    """The last message ends with `LINE`."""
    prefill: str = "opener"
    """What forces a call under `specified`: the `opener`, or a `literal` or `aligned` prefix."""
    constraint: str | None = None
    """`xgrammar`, the classic mask on the `names` alone or the `whole` of it, or the `faithful`
    mask, which goes by one token in the `processor`."""

    @property
    def is_faithful(self) -> bool:
        return self.constraint in ("processor", "faithful")

    @property
    def modes(self) -> tuple[str, ...]:
        """A prefill forces a call, so alone it has no meaning under `auto`."""
        return ("specified",) if self.prefill != "opener" and not self.constraint else MODES


ARMS = {
    "unmasked": Arm("Unmasked"),
    "stated": Arm("Stated in the prompt", line=True),
    "removed": Arm("Removed", remove=True),
    "xgrammar": Arm("Removed + xgrammar", remove=True, constraint="xgrammar"),
    "literal": Arm("Literal prefill", prefill="literal"),
    "aligned": Arm("Aligned prefill", prefill="aligned"),
    "names": Arm("Name trie", prefill="aligned", constraint="names"),
    "mask": Arm("Classic mask", prefill="aligned", constraint="whole"),
    "mask+line": Arm("Classic mask + line", line=True, prefill="aligned", constraint="whole"),
    "focus": Arm("Classic focus", remove=True, prefill="aligned", constraint="whole"),
    "processor": Arm("Faithful processor", prefill="aligned", constraint="processor"),
    "faithful": Arm("Mask", prefill="aligned", constraint="faithful"),
    "faithful-focus": Arm("Focus", remove=True, prefill="aligned", constraint="faithful"),
}
FOCUS = frozenset(f"{mode}/{arm}" for mode in MODES for arm in ("focus", "faithful-focus"))
_BEYOND_BASIC = ("unmasked", "removed", "mask", "focus", "processor", "faithful", "faithful-focus")

Work: TypeAlias = tuple[Case, frozenset[str]]
"""A case, and the `mode/arm` of each attempt to make at it."""


def planned(case: Case) -> frozenset[str]:
    """The `mode/arm` of each attempt that a whole run makes at `case`."""
    if case.scenario not in BASIC:
        return frozenset(f"auto/{arm}" for arm in _BEYOND_BASIC)
    names = [name for name in ARMS if name != "literal" or literal_prefix(case.allowed)]
    return frozenset(f"{mode}/{name}" for name in names for mode in ARMS[name].modes)


def spliced(case: Case) -> frozenset[str]:
    """The attempts that need a cache from earlier steps, and so don't go through `requests`.

    Before its first change of list, focus is the mask on a prompt that lists the allowed tools.
    """
    return FOCUS if case.stretches() else frozenset()


@dataclass(frozen=True)
class Request:
    """One case under one arm and mode, ready for a model or a server."""

    arm: str
    choice: Choice
    messages: list[Json]
    prompt: list[int]
    """Through the assistant header."""
    prefill: list[int]
    cached: int | None
    """How much of the prompt is in the cache of a conversation that had every tool until now."""
    mask: ToolMask | None = None
    """The mask that constrains it, if any."""
    tag: Json | None = None
    """The xgrammar structural tag that constrains it, if any."""


def requests(
    tokenizer: PreTrainedTokenizerBase, case: Case, keys: frozenset[str] | None = None
) -> list[Request]:
    """A request for each `mode/arm` of `keys`, or for all that are planned."""
    keys = (planned(case) if keys is None else keys) - spliced(case)
    allowed = [tool for tool in case.tools if tool["name"] in case.allowed]
    *history, last = case.messages
    so_far = _ids(mask_of(tokenizer, case.tools), [*history, last | {"content": ""}], Choice.auto())
    with_line = last | {"content": last["content"] + LINE.format(", ".join(case.allowed))}

    made = []
    for name, arm in ARMS.items():
        if not (modes := [mode for mode in arm.modes if f"{mode}/{name}" in keys]):
            continue
        options: Json = {"faithful": arm.is_faithful}
        options |= {"engine": None} if arm.constraint == "names" else {}
        mask = mask_of(tokenizer, allowed if arm.remove else case.tools, **options)
        messages = [*history, with_line if arm.line else last]
        prompt = _ids(mask, messages, Choice.auto(), prefill=False)
        for mode in modes:
            choice = getattr(Choice, mode)(case.allowed, max_calls=1)
            forcing = (
                Choice.required() if (mode, arm.prefill) == ("specified", "opener") else choice
            )
            prefill = _ids(mask, messages, forcing)[len(prompt) :]
            if arm.prefill == "literal":
                prefix = literal_prefix(case.allowed)
                text = f'{mask.prefill(Choice.auto())}{OPEN}\n{{"name": "{prefix}'
                prefill = tokenizer.encode(text, add_special_tokens=False)
            cached = shared_length(prompt, so_far)
            ours = None if arm.constraint in (None, "xgrammar") else mask
            tag = structural_tag(allowed, mode) if arm.constraint == "xgrammar" else None
            if tag:  # The grammar forces the opener, as it does on a server.
                prefill = _ids(mask, messages, Choice.auto())[len(prompt) :]
            made.append(Request(name, choice, messages, prompt, prefill, cached, ours, tag))
    return made


def literal_prefix(names: list[str]) -> str:
    """The prefix that a person would write, such as `browser_`. Empty if the names have none."""
    prefix = names[0][: names[0].find("_") + 1]
    return prefix if all(name.startswith(prefix) for name in names) else ""


def _ids(mask: ToolMask, messages: list[Json], choice: Choice, prefill: bool = True) -> list[int]:
    ids: list[int] = mask.prompt(messages, choice, prefill=prefill)["input_ids"][0].tolist()
    return ids


def mask_of(tokenizer: PreTrainedTokenizerBase, tools: list[Json], **options: Any) -> ToolMask:
    return _cached_mask(tokenizer, json.dumps(tools), **options)


@lru_cache(maxsize=32)
def _cached_mask(tokenizer: PreTrainedTokenizerBase, tools: str, **options: Any) -> ToolMask:
    functions = [{"type": "function", "function": tool} for tool in json.loads(tools)]
    return ToolMask(tokenizer, functions, **options)


def structural_tag(tools: list[Json], mode: str) -> Json:
    """The usual structural tag for Hermes calls, written without our code."""
    tags = [
        {
            "type": "tag",
            "begin": f'{OPEN}\n{{"name": "{tool["name"]}", "arguments": ',
            "content": {"type": "json_schema", "json_schema": tool["parameters"]},
            "end": f"}}\n{CLOSE}",
        }
        for tool in tools
    ]
    calls = {"tags": tags, "at_least_one": mode == "specified", "stop_after_first": True}
    return {
        "type": "structural_tag",
        "format": {"type": "triggered_tags", "triggers": [OPEN], **calls},
    }
