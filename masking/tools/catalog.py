"""The tools that may be called, and the validation of a call to one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from masking.errors import MaskingError

MAX_TOOLS = 10_000


@dataclass(frozen=True)
class Tool:
    """One tool, whichever way it was defined."""

    name: str
    original_name: str
    """The name without the prefix that `load_tools` added."""
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of the arguments, as given."""
    source: str | None = None
    """The file that it came from, for errors."""


@dataclass(frozen=True)
class Gap:
    """A keyword that the mask can't enforce. Calls are validated against it afterwards."""

    tool: str
    path: str
    """A JSON pointer to the keyword in the tool's schema."""
    keyword: str
    message: str

    def __str__(self) -> str:
        return f"{self.tool} at {self.path or '/'}: {self.message}"


class Catalog:
    """Tools by name."""

    def __init__(self, tools: Sequence[Tool], *, extra_keys: bool = False) -> None:
        if not tools:
            raise MaskingError("The catalog is empty. Pass at least one tool.")
        self.tools = tuple(tools)
        self.names = tuple(tool.name for tool in tools)
        self.index = {name: i for i, name in enumerate(self.names)}
        self.extra_keys = extra_keys
        if len(self.index) < len(self.names):
            raise MaskingError("Two tools have one name. Rename one.")

    def problem(self, name: str, arguments: dict[str, Any], narrow: Mapping[str, Any]) -> str | None:
        """Why `arguments` are invalid for the tool, or None if they are valid."""
        from jsonschema import Draft202012Validator

        validator = Draft202012Validator(self.tools[self.index[name]].parameters)
        return next((error.message for error in validator.iter_errors(arguments)), None)

    def check_narrow(self, name: str, narrow: Mapping[str, Any]) -> None:
        """Raise unless `narrow`, which is `{argument: schema}`, fits the tool."""
