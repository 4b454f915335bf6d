"""llguidance rules for the members of an object or an array.

A rule carries a 64-bit parameter. Here it holds one bit for each key that was written, and
counters. Every comma is guarded, so that it is allowed only if a member can follow.
"""

import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple, TypeAlias

from masking.constraint.engine import BITS

# llguidance refuses a rule that ignores its parameter, and its optimiser panics on inlining one
# that changes it. A condition that always holds prevents both.
_ALWAYS = "ge([0:1], 0)"
Condition: TypeAlias = str | bool
Rules: TypeAlias = dict[str, list[str]]
"""The alternatives of each rule. The first is the one to refer to."""


class Member(NamedTuple):
    symbols: str
    required: bool = False


class Punctuation(NamedTuple):
    """The symbols around and between members, and those that stand for none at all."""

    opener: str
    comma: str
    closer: str
    empty: str


def _all(*conditions: Condition) -> Condition:
    kept = [c for c in conditions if c is not True]
    return False not in kept and (not kept or reduce(lambda a, b: f"and({a}, {b})", kept))


def _any(*conditions: Condition) -> Condition:
    kept = [c for c in conditions if c is not False]
    return True in kept or (bool(kept) and reduce(lambda a, b: f"or({a}, {b})", kept))


def _not(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else f"not({condition})"


def _ones(start: int, stop: int) -> Condition:
    return start == stop or f"is_ones([{start}:{stop}])"


def _guarded(*alternatives: tuple[str, Condition]) -> list[str]:
    return [f"{text} %if {_ALWAYS if c is True else c}" for text, c in alternatives if c]


class _Counter:
    """A count in the bits below `stop`, which sticks at its highest value."""

    def __init__(self, stop: int, limits: Iterable[float]) -> None:
        width = max(int(limit).bit_length() if 0 < limit < math.inf else 0 for limit in limits)
        self.start, self._bits = stop - width, f"[{stop - width}:{stop}]"
        self.plus_one = f"incr({self._bits})" if width else "_"

    def reached(self, count: float) -> Condition:
        return count <= 0 or (count != math.inf and f"ge({self._bits}, {count})")


class Members:
    """The members between two brackets: some that come at most once, and some that may repeat.

    Args:
        name: the rule to define, which the names of its helpers start with.
        low, high: how many members there may be in all.
    """

    def __init__(
        self,
        name: str,
        punctuation: Punctuation,
        once: list[Member],
        repeating: list[str],
        low: int,
        high: float,
    ) -> None:
        self.name, self.once, self.repeating = name, once, repeating
        self.opener, self.comma, self.closer, self.empty = punctuation
        self.required = [member.symbols for member in once if member.required]
        self.optional = [member.symbols for member in once if not member.required]
        # Counting only the optional members always leaves room for the required ones.
        self.least, self.most = low - len(self.required), high - len(self.required)
        self.exact = True
        """Whether a member of `once` can't come twice."""

    def _start(self, first: str) -> list[str]:
        filled = bool(self.required) or (self.most > 0 and bool(self.optional or self.repeating))
        empty = not self.required and self.least <= 0
        return [f"{self.opener} {first}::0"] * filled + [self.empty] * empty

    def in_any_order(self) -> Rules:
        name, required, optional, most = self.name, self.required, self.optional, self.most
        count = _Counter(BITS, [self.least, most])
        self.exact = len(self.once) <= count.start
        if not self.exact:  # The members that get no bit of their own are only counted.
            most = most if self.repeating else min(most, len(optional))
            count = _Counter(BITS, [self.least, most])
        surplus = _Counter(count.start, [len(required) if len(required) > count.start else 0])
        needed, tracked = min(len(required), surplus.start), min(len(self.once), surplus.start)
        room, counted = _not(count.reached(most)), surplus.reached(len(required) - needed)
        after = f"{name}_after" if count.plus_one == "_" else f"{name}_count"

        member: list[tuple[str, Condition]] = []
        for i, symbols in enumerate(required[:needed]):
            member.append((f"{symbols} {name}_after::set_bit({i})", f"bit_clear({i})"))
        for symbols in required[needed:]:
            member.append((f"{symbols} {name}_after::{surplus.plus_one}", _not(counted)))
        for i, symbols in enumerate(optional[: tracked - needed], needed):
            member.append((f"{symbols} {after}::set_bit({i})", _all(f"bit_clear({i})", room)))
        untracked = optional[tracked - needed :] + self.repeating
        member += [(f"{symbols} {name}_after::{count.plus_one}", room) for symbols in untracked]

        complete = _all(_ones(0, needed), counted)
        more = _any(_not(complete), _all(room, bool(untracked) or _not(_ones(needed, tracked))))
        done = _all(complete, count.reached(self.least))
        rules = {name: self._start(f"{name}_next")}
        if alternatives := _guarded(*member):
            rules[f"{name}_next::_"] = alternatives
            rules[f"{name}_after::_"] = _guarded(
                (f"{self.comma} {name}_next::_", more), (self.closer, done)
            )
            rules.setdefault(f"{after}::_", _guarded((f"{name}_after::{count.plus_one}", True)))
        return rules

    def in_order(self) -> Rules:
        """Rule i writes member i or skips it. The last rule writes those that may repeat."""
        name, end = self.name, len(self.once)
        count = _Counter(BITS, [self.least, self.most])
        room = _not(count.reached(self.most))
        required, optional = len(self.required), math.inf if self.repeating else len(self.optional)
        rules = {name: self._start(f"{name}_next0")}
        for i, member in enumerate([*self.once, None]):
            more = _any(required > 0, _all(optional > 0, room))
            done = _all(not required, count.reached(self.least))
            after = _guarded((f"{self.comma} {name}_next{i}::_", more), (self.closer, done))
            rules[f"{name}_after{i}::_"] = after
            if member is None:
                writes = [f"{s} {name}_after{end}::{count.plus_one}" for s in self.repeating]
                rules[f"{name}_next{i}::_"] = _guarded(*((text, room) for text in writes))
            elif member.required:
                required -= 1
                rules[f"{name}_next{i}::_"] = _guarded(
                    (f"{member.symbols} {name}_after{i + 1}::_", True)
                )
            else:
                optional -= 1
                follows = _any(required > 0, _all(optional > 0, room))
                rules[f"{name}_next{i}::_"] = _guarded(
                    (f"{member.symbols} {name}_after{i + 1}::{count.plus_one}", room),
                    (f"{name}_next{i + 1}::_", _all(follows, count.reached(self.least - optional))),
                )
        return rules


def containing(
    name: str, comma: str, item: str, wanted: str, count: int, low: int, high: float
) -> Rules:
    """An array in which `count` of the items are `wanted`."""
    others = _Counter(BITS, [low - count, high - count])
    hits = _Counter(others.start, [count])
    room, enough = _not(others.reached(high - count)), hits.reached(count)
    return {
        name: [f'"[" {name}_next::0'],
        f"{name}_next::_": _guarded(
            (f"{wanted} {name}_after::{hits.plus_one}", _not(enough)),
            (f"{item} {name}_after::{others.plus_one}", room),
        ),
        f"{name}_after::_": _guarded(
            (f"{comma} {name}_next::_", _any(room, _not(enough))),
            ('"]"', _all(enough, others.reached(low - count))),
        ),
    }
