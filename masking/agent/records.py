"""The saved form of a conversation. docs/reference/saved-format.md describes each field.

The dataclasses here are the format, together with `Entry`, `ToolCall` and `Compaction`, which are
saved as they are. The files in tests/release catch a change to any of their fields.
"""

from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any

from pydantic import Field

from masking.agent.policy import Transition
from masking.agent.stats import Compaction, Way
from masking.choice import Mode
from masking.prompt.transcript import Entry, Role
from masking.turn import ToolCall

_Hex = Annotated[str, Field(pattern="^[0-9a-f]{32,64}$")]  # It goes into a file's name.


@dataclass
class Choice:
    mode: Mode
    patterns: tuple[str, ...]
    keywords: dict[str, Any]


@dataclass
class Policy:
    states: dict[str, Choice | None]
    start: str
    final: tuple[str, ...]
    transitions: list[Transition]


@dataclass
class Workspace:
    root: str
    limit: int
    preview: int
    recite_every: int | None
    plan: _Hex | None = None


@dataclass
class Claims:
    turn: _Hex
    taken: list[int]
    folder: Annotated[str, Field(pattern=r"^[^\x00]*\.started$")]


@dataclass
class Slot:
    call: ToolCall | None
    result: Entry | None


@dataclass
class Usage:
    computed: int
    reused: int
    written: int


@dataclass
class Part:
    role: Role
    entries: tuple[Entry, ...]
    state: str
    slots: list[Slot]
    usage: Usage | None
    given: bool
    end: int
    turns: int


@dataclass
class Focus:
    listed: list[str] | None
    marks: dict[str, list[str]]
    steps: list[Way | None]


@dataclass
class Saved:
    tokenizer: str
    header: str
    tools: dict[str, str]
    key: str
    window: int | None
    template_kwargs: dict[str, Any]
    variation: int | None
    variation_templates: list[str] | None
    workspace: Workspace | None
    policy: Policy
    marks: dict[str, int]
    compactions: list[Compaction]
    parts: list[Part]
    ids: list[int]
    # Version 1 lacks these.
    max_masked_mass: float | None = None
    focus: Focus | None = None
    # Versions 1 and 2 lack these.
    salted: bool = False
    claims: Claims | None = None
    day: date = date(2025, 1, 1)  # What their templates were told.
