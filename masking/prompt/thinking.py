"""Whether a model thinks when nobody says, and how its template takes a level of effort."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from masking.choice import Mode
from masking.formats.probe import USER, Probe
from masking.formats.reading import Analysis
from masking.formats.roles import says

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
# Probing can't guess a variable's name. A switch outranks a level, so the switches come first.
_LEVEL_NAMES = ("reasoning_effort", "reasoning_strength", "thinking_effort")
_NAMES = ("enable_thinking", "thinking", "thinking_mode", *_LEVEL_NAMES, "thinking_budget")
_OFF = ("none", "no_think", "disabled", "chat")


def asks_to_think(variables: Mapping[str, Any]) -> bool | None:
    """Whether `template_kwargs` turn thinking on, under any template's name for that, or off."""
    given = (variables[name] for name in _NAMES if variables.get(name) is not None)
    return next((bool(value) and value not in _OFF for value in given), None)


class Thinking:
    """What one template says of its model's thinking."""

    def __init__(self, analysis: Analysis, probe: Probe) -> None:
        self._analysis, self._probe = analysis, probe

    def by_default(self, mode: Mode, variables: Mapping[str, Any]) -> bool:
        """Whether a turn may think, if its choice leaves that open."""
        if (asked := asks_to_think(variables)) is not None:
            return asked
        return self._always or (mode in ("auto", "none") and self._as_it_likes)

    def effort(self, level: str) -> dict[str, str]:
        """The variable for the nearest level that the template has. Empty if it has no levels."""
        if not self._levels:
            return {}
        name, known = self._levels
        # The higher of two that are equally near.
        nearest = min(known[::-1], key=lambda one: abs(_LEVELS.index(one) - _LEVELS.index(level)))
        return {name: nearest}

    @cached_property
    def _always(self) -> bool:
        """Whether every turn has a thought, and only our prefill could close an empty one."""
        empty = self._analysis.format.after_user.empty_think
        told_not_to = self._probe.prompt([says("system", "/no_think"), USER], {})
        return not (self._analysis.switch.on or told_not_to.endswith(empty) or not told_not_to)

    @cached_property
    def _as_it_likes(self) -> bool:
        """Whether the prompt has no switch, but says how much to think."""
        budgets = {self._prompt("thinking_budget", tokens) for tokens in (512, 4096)}
        return not self._analysis.switch.on and bool(self._levels or len(budgets) > 1)

    @cached_property
    def _levels(self) -> tuple[str, list[str]] | None:
        """The variable that takes a level, and the levels that it knows."""
        quoted = re.findall(r"""["'](\w+)["']""", self._analysis.template.source)
        for name in _LEVEL_NAMES:
            prompts = {level: self._prompt(name, level) for level in _LEVELS}
            taken = [level for level, prompt in prompts.items() if prompt]
            if len({prompts[level] for level in taken}) < 2:
                continue
            if "probe_level" in self._prompt(name, "probe_level"):  # It prints whatever it gets.
                return name, ["low", "medium", "high"]
            named = [level for level in taken if level in quoted]
            return name, named if named[1:] else taken
        return None

    def _prompt(self, name: str, value: object) -> str:
        return self._probe.prompt([USER], {**self._analysis.switch.on, name: value})
