"""Which tools a choice's patterns pick out."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from fnmatch import translate

import numpy as np
from numpy.typing import NDArray

from masking.choice import Choice
from masking.errors import MaskingError, did_you_mean

_WILDCARD = re.compile(r"[*?[]")


class Selector:
    """Resolves patterns over a catalog's names. A name or a prefix needs no scan of them."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._index = {name: i for i, name in enumerate(names)}
        self._sorted = sorted(names)
        self._order = np.array([self._index[name] for name in self._sorted])

    def select(self, choice: Choice) -> NDArray[np.bool_]:
        """One flag per tool, in catalog order."""
        selected = np.full(len(self._names), choice.mode != "none" and not choice.patterns)
        self._flag(selected, choice.patterns, True)
        self._flag(selected, choice.deny, False)
        if choice.mode != "none" and not selected.any():
            raise MaskingError(
                f"{choice!r} leaves no tool: it denies all that it allows. "
                "Deny less, or use Choice.none() for a turn without calls."
            )
        return selected

    def index_of(self, name: str) -> int:
        if name not in self._index:
            raise MaskingError(f"No tool is named {name!r}. {did_you_mean(name, self._names)}")
        return self._index[name]

    def _flag(self, selected: NDArray[np.bool_], patterns: Sequence[str], value: bool) -> None:
        named = [self._index[pattern] for pattern in patterns if pattern in self._index]
        if named:
            selected[named] = value
        if len(named) < len(patterns):
            for pattern in patterns:
                if pattern not in self._index:
                    selected[self._glob(pattern)] = value

    def _glob(self, pattern: str) -> NDArray[np.intp]:
        prefix = _WILDCARD.split(pattern, maxsplit=1)[0]
        low = bisect_left(self._sorted, prefix)
        high = bisect_left(self._sorted, prefix + "\U0010ffff", low)
        tools = self._order[low:high]
        if pattern == prefix and len(tools):
            raise MaskingError(
                f"No tool is named {pattern!r}. For all that start that way, such as "
                f"{self._sorted[low]!r}, write {pattern + '*'!r}."
            )
        if pattern != prefix + "*" and len(tools):
            matches = re.compile(translate(pattern)).match
            tools = tools[[bool(matches(name)) for name in self._sorted[low:high]]]
        if not len(tools):
            raise MaskingError(f"{pattern!r} matches no tool. {did_you_mean(pattern, self._names)}")
        return tools
