"""The parser for ECMA-262 regular expressions, which JSON Schema's patterns are."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import regex

from masking.schema.regular import Ranges, merged, outside


class NotEcma(ValueError):
    """The pattern is broken, or uses another dialect's syntax."""


@dataclass(frozen=True)
class Class:
    ranges: Ranges


@dataclass(frozen=True)
class Group:
    opener: str
    """As the `regex` package writes it: `(`, `(?:`, `(?P<name>`, `(?=`, `(?<!` and so on."""
    options: tuple[tuple[Item, ...], ...]


@dataclass(frozen=True)
class Repeat:
    item: Item
    low: int
    high: float


@dataclass(frozen=True)
class Mark:
    text: str
    r"""An anchor or a back-reference, as the `regex` package writes it: `\A`, `\b`, `\g<1>`."""


Item: TypeAlias = Class | Group | Repeat | Mark

START, END = Mark(r"\A"), Mark(r"\Z")


def _ranges(ends: str) -> Ranges:
    return merged((ord(a), ord(b)) for a, b in zip(ends[::2], ends[1::2], strict=True))


_MAX_DEPTH = 64
_SHORTHANDS = {
    "d": _ranges("09"),
    "w": _ranges("09AZ__az"),
    "s": _ranges(
        "\t\r  \xa0\xa0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f\u3000\u3000"
        "\ufeff\ufeff"
    ),
}
_DOT = Class(outside(_ranges("\n\n\r\r\u2028\u2029")))
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "b": 8, "0": 0}
_QUANTIFIERS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}
_MARKS = {"^": START, "$": END, r"\A": START, r"\Z": END, r"\z": END}


@cache
def _property(name: str) -> Ranges:
    try:
        runs = regex.finditer(rf"\p{{{name}}}+", "".join(map(chr, range(0x110000))))
    except regex.error:
        raise NotEcma(f"unknown property {name}") from None
    return tuple((run.start(), run.end() - 1) for run in runs)


def parse(source: str) -> Group:
    """The pattern's tree."""
    parser = _Parser(source)
    tree = parser.group("(?:")
    if parser.at < len(source):
        raise NotEcma("unbalanced parenthesis")
    return tree


class _Parser:
    def __init__(self, source: str) -> None:
        self.source, self.at, self.depth = source, 0, 0

    def take(self, expression: str) -> re.Match[str] | None:
        found = _compiled(expression).match(self.source, self.at)
        if found:
            self.at = found.end()
        return found

    def group(self, opener: str) -> Group:
        options: list[list[Item]] = [[]]
        while self.at < len(self.source) and self.source[self.at] != ")":
            if self.take(r"\|"):
                options.append([])
            else:
                options[-1].append(self.quantified(self.atom()))
        return Group(opener, tuple(map(tuple, options)))

    def quantified(self, item: Item) -> Item:
        found = self.take(r"(?:([*+?])|\{([0-9]{1,9})(,([0-9]{1,9})?)?\})\??")
        if not found:
            return item
        if found[1]:
            return Repeat(item, *_QUANTIFIERS[found[1]])
        low = int(found[2])
        high = int(found[4]) if found[4] else math.inf if found[3] else low
        if low > high:
            raise NotEcma("a repeat's bounds are out of order")
        return Repeat(item, low, high)

    def atom(self) -> Item:
        if found := self.take(r"\((?:\?(?:[:=!]|<[=!]|P?<(\w+)>)|(?!\?))"):
            self.depth += 1
            if self.depth > _MAX_DEPTH:
                raise ValueError("its groups nest too deeply")
            group = self.group(f"(?P<{found[1]}>" if found[1] else found[0])
            self.depth -= 1
            if not self.take(r"\)"):
                raise NotEcma("unbalanced parenthesis")
            return group
        if found := self.take(r"[$^]|\\[AZzbB]"):
            return _MARKS.get(found[0], Mark(found[0]))
        if found := self.take(r"\\([1-9][0-9]?)|\\k<(\w+)>"):
            return Mark(rf"\g<{found[1] or found[2]}>")
        if self.take(r"[(*+?]|\{[0-9]*,[0-9]+\}|\[\^?\[:"):
            raise NotEcma("unknown syntax")
        if found := self.take(r"\[(\^?)"):
            ranges = self.members()
            return Class(outside(ranges) if found[1] else ranges)
        return _DOT if self.take(r"\.") else Class(self.member())

    def members(self) -> Ranges:
        ranges: list[tuple[int, int]] = []
        while not self.take(r"\]"):
            first = self.member()
            if not self.take(r"-(?!\])"):
                ranges += first
                continue
            last = self.member()
            if any(len(end) != 1 or end[0][0] != end[0][1] for end in (first, last)):
                ranges += [*first, *_ranges("--"), *last]  # In `[\w-.]`, the dash is itself.
            elif first <= last:
                ranges.append((first[0][0], last[0][0]))
            else:
                raise NotEcma("a range is out of order")
        return merged(ranges)

    def member(self) -> Ranges:
        if found := self.take(r"\\([dwsDWS])|\\([pP])(?:\{([\w= ]+)\}|([A-Z]))"):
            letter = found[1] or found[2]
            ranges = _SHORTHANDS[letter.lower()] if found[1] else _property(found[3] or found[4])
            return outside(ranges) if letter.isupper() else ranges
        code = self.character()
        return ((code, code),)

    def character(self) -> int:
        if found := self.take(r"\\u((?i:d[89ab]HH))\\u((?i:d[c-f]HH))"):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        if found := self.take(r"\\(?:x(HH)|u(HHHH)|u\{(H{1,5}|10HHHH)\}|U(000HHHHH|0010HHHH))"):
            return int(found[found.lastindex or 0], 16)
        if found := self.take(r"\\c([A-Za-z])"):
            return ord(found[1]) % 32
        if found := self.take(r"\\([tnvfrb]|0(?![0-9]))"):
            return _CONTROLS[found[1]]
        if found := self.take(r"\\([^0-9])|([^\\])"):
            return ord(found[1] or found[2])
        raise NotEcma("it ends too early, or has an unknown escape")


@cache
def _compiled(expression: str) -> re.Pattern[str]:
    """Compile one of the parser's own expressions, in which H is a hexadecimal digit."""
    return re.compile(expression.replace("H", "[0-9a-fA-F]"))
