"""`CallFormat`: all that a model writes in a turn, as data.

    turn      = header thought? preamble? (answer | calls)
    thought   = think_open TEXT think_close
    preamble  = before_preamble TEXT think_close
    answer    = before_answer TEXT after_answer end
    calls     = (before_answer TEXT after_text)? before_calls call (between_calls call)*
                after_calls end_of_calls
    call      = before_name NAME (after_name arguments after_arguments | no_arguments)
    arguments = JSON_OBJECT | parameter (between parameter)*
    parameter = before_key KEY before_value VALUE after_value

Each lower-case field is a literal. It may be empty, and may mix text with added tokens, which
stand as their text. The defaults are those of the Hermes format.
"""

import re
from dataclasses import dataclass, field
from string import ascii_letters, digits
from typing import Literal, NamedTuple

# A literal of a call can hold these slots, as in `[CALL_ID]«id»[ARGS]`.
NAME = "«name»"
"""The tool's name once more."""
ID = "«id»"
"""The call's id: `ID_LENGTH` letters and digits."""
NUMBER = "«number»"
"""The call's place in the turn or in the conversation, in decimal digits."""
ID_LENGTH = 9
SLOT = re.compile(f"({ID}|{NUMBER}|{NAME})")


class SlotValue(NamedTuple):
    """What a model may write for an `ID` or a `NUMBER`: `least` to `most` of these characters."""

    characters: str
    least: int
    most: int


SLOT_VALUES = {
    ID: SlotValue(digits + ascii_letters, ID_LENGTH, ID_LENGTH),
    NUMBER: SlotValue(digits, 1, 6),
}

HERMES_TAGS = (
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    *("<think>", "</think>"),
)

KeyOrder = Literal["given", "sorted", "sorted, ignoring case"]


@dataclass(frozen=True)
class Notation:
    """How values are spelled. The defaults are JSON's."""

    quote: str = '"'
    """Stands on both sides of a string. It can be a token, or empty."""
    escapes: Literal["json", "python", "none"] = "json"
    true: str = "true"
    false: str = "false"
    null: str = "null"
    comma: str = ", "
    colon: str = ": "
    bare_keys: bool = False
    """Whether an object's keys have no quotes."""


class ValueLiterals(NamedTuple):
    """The text on both sides of a parameter's value. `before` starts right after the key."""

    before: str
    after: str


@dataclass(frozen=True)
class Parameters:
    """Arguments that are written one by one, such as `<parameter=KEY>VALUE</parameter>`."""

    before_key: str
    between: str
    string: ValueLiterals
    other: ValueLiterals
    scalars: Notation
    """Spells a parameter that is a string, a number, a boolean or null."""
    typed: tuple[tuple[str, ValueLiterals], ...] = ()
    """In place of `other`, for a format that names each JSON type: `("array", ...)`."""
    wrapped_string: ValueLiterals | None = None
    """In place of `string`, for a text with markup or a line break in it: CDATA, for example."""


class TurnStart(NamedTuple):
    """How a prompt ends."""

    header: str
    """The last text before the turn, such as `<|im_start|>assistant\\n` or `[/INST]`."""
    empty_think: str = ""
    """Follows the header when thinking is off."""
    open_think: str = ""
    """Follows the header when thinking is on."""


class Opening(NamedTuple):
    """Another way in which models start a turn's first call."""

    before: str
    """In place of `before_calls + before_name`."""
    after_name: str
    opener: str


@dataclass(frozen=True)
class CallFormat:
    """How one model writes a turn. The mask, the parser and the prefill all derive from it."""

    after_user: TurnStart
    after_results: TurnStart
    end: str
    """The token that ends an answer."""
    end_of_calls: str
    """The token that ends a turn with calls."""

    think_open: str = "<think>"
    think_close: str = "</think>"
    before_preamble: str = ""
    """Empty if the format has no message for text that comes before calls."""
    before_answer: str = ""
    after_answer: str = ""
    after_text: str | None = "\n"
    """Leads from text to calls. None if a turn holds only one or the other."""

    before_calls: str = ""
    between_calls: str | None = "\n"
    """None if a turn holds one call at most."""
    after_calls: str = ""
    before_name: str = '<tool_call>\n{"name": "'
    after_name: str = '", "arguments": '
    after_arguments: str = "}\n</tool_call>"
    parameters: Parameters | None = None
    """None if the arguments are one JSON object."""
    no_arguments: str | None = None
    """Follows the name in a call without arguments. None if `parameters` is."""
    notation: Notation = Notation()
    """Spells arrays and objects, and all that is in them."""
    key_order: KeyOrder = "given"
    """How the template orders keys. The mask takes any order, but a structural tag only one."""

    opener: str = "<tool_call>"
    """The start of `before_calls + before_name`, less whitespace, that turns text into a call.
    If it is empty, calls can only stand at the start of the answer."""
    closer: str = "</tool_call>"
    """The marker that `after_arguments` ends with, if there is one."""
    other_openings: tuple[Opening, ...] = ()
    first_number: int = 0
    tags: tuple[str, ...] = HERMES_TAGS
    """The markers that a turn can hold. All other added markup is banned."""
    other_ends: tuple[str, ...] = ()
    """More tokens at which the model stops."""

    origin: str = field(default="", compare=False)
    """Whose template is in use, and what was filled in."""
    sample: str = field(default="", compare=False)
    """A call in this format."""

    def __str__(self) -> str:
        return f"Template: {self.origin}\nA call:\n{self.sample}"


PLAIN_JSON = CallFormat(TurnStart(""), TurnStart(""), "", "")
"""For matching JSON outside any template's calls, such as an answer in a schema."""
