"""ECMA-262 patterns, translated to a `Regular` for the mask and to `regex` for validation."""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple, TypeAlias

import regex

from masking.schema import regular
from masking.schema.budget import cached, spend
from masking.schema.regular import ANYTHING, EMPTY, NOTHING, Ranges, Regular, merged, outside

_SEARCH_SECONDS = 0.25
_MAX_SIZE, _MAX_NESTING, _LONG = 5_000, 200, 16
_MAX_UNROLLED = 100_000  # The `regex` package unrolls repeats, with no timeout.
_UNROLLING = 5  # The steps that this takes for each range of a class.
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


class Pattern:
    """A regular expression that may match anywhere in a string.

    Attributes:
        language: the strings that it matches, or more of them if it is not `exact`.
    """

    def __init__(self, source: str) -> None:
        """Raises ValueError if `source` is no regular expression."""
        self.source = source
        self.language, self.exact = ANYTHING, False
        tree = None
        with suppress(NotEcma):  # Generators pass on their own dialect, such as Python's `(?i)`.
            tree = _Parser(source).tree()
        unrolled = _unrolled(tree, lambda _: 1) if tree else _unrolled_at_most(source)
        if tree and unrolled <= _MAX_UNROLLED:
            self.language, self.exact = _translated(tree)
            unrolled = unrolled if self.exact else _unrolled(tree, len)
        if unrolled > _MAX_UNROLLED:
            raise ValueError("its repeats are too long")
        if not self.exact:
            spend(_UNROLLING * unrolled)
            self._written = _written(tree) if tree else source
            self.search("")  # Compile it now, so that a broken one is an error here.

    def search(self, text: str) -> bool:
        """Whether it matches in `text`. Raises TimeoutError rather than take long."""
        if self.exact:
            return regular.contains(self.language, text)
        return _program(self._written).search(text, timeout=_SEARCH_SECONDS) is not None


@lru_cache(maxsize=16)
def _program(written: str) -> regex.Pattern[str]:
    """One can take megabytes, so few are kept, and none in the package's own cache."""
    try:
        return regex.compile(written, cache_pattern=False)
    except (regex.error, KeyError, RecursionError) as error:
        raise ValueError(str(error)) from None


@cached(1 << 10)
def pattern(source: str) -> Pattern:
    """The pattern for `source`, parsed once."""
    return Pattern(source)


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
class Verbatim:
    text: str
    r"""An anchor or a back-reference, as the `regex` package writes it: `\A`, `\b`, `\g<1>`."""


Item: TypeAlias = Class | Group | Repeat | Verbatim

START, END = Verbatim(r"\A"), Verbatim(r"\Z")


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
_ANCHORS = {"^": START, "$": END, r"\A": START, r"\Z": END, r"\z": END}


@cache
def _every_character() -> str:
    return array("I", range(0x110000)).tobytes().decode("utf-32", "surrogatepass")


@cached(256)
def _property(name: str) -> Ranges:
    spend(20_000)
    try:
        runs = regex.finditer(rf"\p{{{name}}}+", _every_character())
    except regex.error:
        raise NotEcma(f"unknown property {name}") from None
    return tuple((run.start(), run.end() - 1) for run in runs)


class _Parser:
    def __init__(self, source: str) -> None:
        self.source, self.at, self.depth = source, 0, 0

    def tree(self) -> Group:
        tree = self.group("(?:")
        if self.at < len(self.source):
            raise NotEcma("unbalanced parenthesis")
        return tree

    def take(self, expression: str) -> re.Match[str] | None:
        spend(1)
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
            return _ANCHORS.get(found[0], Verbatim(found[0]))
        if found := self.take(r"\\([1-9][0-9]?)|\\k<(\w+)>"):
            return Verbatim(rf"\g<{found[1] or found[2]}>")
        if self.take(r"[(*+?]|\{[0-9]*,[0-9]+\}|\[\^?\[:"):
            raise NotEcma("unknown syntax")
        if found := self.take(r"\[(\^?)"):
            ranges = self.members()
            return Class(outside(ranges) if found[1] else ranges)
        return _DOT if self.take(r"\.") else Class(self.member())

    def members(self) -> Ranges:
        ranges: list[tuple[int, int]] = []
        while not self.take(r"\]"):
            spend(len(first := self.member()))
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


def _written(item: Item) -> str:
    """The item for the `regex` package, whose shorthands and anchors are not ECMA's."""
    match item:
        case Class(ranges):
            return regular.bracketed(ranges) if ranges else "(?!)"
        case Group(opener, options):
            return opener + "|".join("".join(map(_written, option)) for option in options) + ")"
        case Repeat(inner, low, high):
            return f"(?:{_written(inner)}){{{low},{high if isinstance(high, int) else ''}}}"
        case Verbatim(text):
            return f"(?a:{text})"


def _unrolled(item: Item, weight: Callable[[Ranges], int]) -> int:
    """The size of the item with its repeats written out, given that of a class."""
    match item:
        case Group(_, options):
            return max(sum(_unrolled(inner, weight) for option in options for inner in option), 1)
        case Repeat(inner, low, _):
            return max(low, 1) * _unrolled(inner, weight)
        case Class(ranges):
            return max(weight(ranges), 1)
    return 1


def _unrolled_at_most(source: str) -> int:
    """A bound on that for a pattern that we can't parse. Under `(?x)`, a count may hold gaps."""
    longest = nested = 1
    for before, written in re.findall(r"(?s)(?<=(.))\{((?:[0-9\s]|#[^\n]*+\n)++)", source):
        count = int(re.sub(r"#.*|\s", "", written)[:18] or 1) or 1
        if before == ")" or before.isspace():
            nested = min(nested * count, _MAX_UNROLLED + 1)
        else:
            longest = max(longest, count)
    return len(source) * longest * nested


def _asserts(item: Item) -> bool:
    """Whether the item holds an anchor, a lookaround or a back-reference."""
    match item:
        case Group(opener, options):
            return opener in _LOOKAROUNDS or any(_asserts(i) for option in options for i in option)
        case Repeat(inner):
            return _asserts(inner)
    return isinstance(item, Verbatim)


def _translated(tree: Group) -> tuple[Regular, bool]:
    """The language of the strings that match, or a superset of it, and whether it is exact."""
    for counting in (True, False):
        translator = _Translator(counting)
        language = translator.search(tree)
        if language.size > _MAX_SIZE or language.depth > _MAX_NESTING:
            break
        if not translator.counted or not regular.blows_up(language):
            return language, translator.exact
    return ANYTHING, False


class _Rest(NamedTuple):
    """The language of the rest of a pattern: at the start, where `^` matches, and later."""

    first: Regular
    later: Regular


_FREE = _Rest(ANYTHING, ANYTHING)


class _Translator:
    """Translates a pattern from right to left, so a lookahead intersects with what follows it."""

    def __init__(self, counting: bool) -> None:
        self.counting = counting
        """Whether to keep the bounds of long repeats."""
        self.exact, self.counted = True, False

    def search(self, tree: Group) -> Regular:
        first, later = self.before(tree, _FREE)
        if first is later:
            return regular.seq(ANYTHING, later)
        return regular.either(first, regular.seq(regular.CHARACTER, ANYTHING, later))

    def before(self, item: Item, rest: _Rest) -> _Rest:
        """`item`, and then `rest`."""
        if item == START:
            return _Rest(rest.first, NOTHING)
        if item == END:
            return _Rest(*(regular.both(EMPTY, part) for part in rest))
        match item:
            case Group("(?=" | "(?!" as opener, options):
                return self.lookahead(Group("(?:", options), opener == "(?=", rest)
            case Group(opener, options) if opener not in _LOOKAROUNDS and _asserts(item):
                return _union([self.sequence(option, rest) for option in options])
            case Repeat(inner, low, 1) if _asserts(inner):
                return _union([self.before(inner, rest), *([] if low else [rest])])
        taken = self.taken(item)
        later = regular.seq(taken, rest.later)
        if taken.nullable and rest.first is not rest.later:
            self.exact = False
            return _Rest(regular.either(later, rest.first), later)
        return _Rest(later, later)

    def sequence(self, items: tuple[Item, ...], rest: _Rest) -> _Rest:
        for item in reversed(items):
            rest = self.before(item, rest)
        return rest

    def lookahead(self, group: Group, positive: bool, rest: _Rest) -> _Rest:
        inner = _Translator(self.counting)
        ahead = inner.before(group, _FREE)
        self.exact &= inner.exact
        self.counted |= inner.counted
        if positive:
            return _Rest(*map(regular.both, rest, ahead))
        if inner.exact:  # The complement of a superset would ban valid strings.
            return _Rest(*map(regular.both, rest, map(regular.other_than, ahead)))
        return rest

    def taken(self, item: Item) -> Regular:
        """The characters that `item` takes, with its assertions left out."""
        match item:
            case Class(ranges):
                return regular.chars(ranges)
            case Repeat(inner, low, high):
                if (low if high == math.inf else high) > _LONG:
                    if self.counting:
                        self.counted = True
                    else:
                        self.exact, low, high = False, min(low, 1), math.inf
                return regular.repeat(self.taken(inner), low, high)
            case Group(opener, options) if opener not in _LOOKAROUNDS:
                return regular.either(*(regular.seq(*map(self.taken, each)) for each in options))
        self.exact = False
        return ANYTHING if isinstance(item, Verbatim) and item.text.startswith(r"\g") else EMPTY


def _union(rests: list[_Rest]) -> _Rest:
    return _Rest(*(regular.either(*parts) for parts in zip(*rests, strict=True)))
