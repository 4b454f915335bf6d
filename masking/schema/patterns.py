"""A `pattern`, as a language for the mask and as a search for validation."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import regex

from masking.schema import regular
from masking.schema.ecma import END, START, Class, Group, Item, Mark, NotEcma, Repeat, parse
from masking.schema.regular import ANYTHING, EMPTY, NOTHING, Regular

_SEARCH_SECONDS = 0.25
_MAX_SIZE, _LONG = 5_000, 16
_MAX_UNROLLED = 100_000  # The `regex` package unrolls repeats, with no timeout.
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
        self._tree: Group | None = None
        try:
            self._tree = parse(source)
        except NotEcma:  # Generators pass on their own dialect, such as Python's `(?i)`.
            unrolled = 1
            for count in regex.findall(r"\{([0-9]+)", source):
                unrolled *= int(count) or 1
        else:
            unrolled = _unrolled(self._tree)
            self.language, self.exact = _translated(self._tree)
        if unrolled > _MAX_UNROLLED:
            raise ValueError("its repeats are too long")
        if not self.exact:
            self.search("")  # Compile it now, so that a broken one is an error here.

    @cached_property
    def _compiled(self) -> regex.Pattern[str]:
        try:
            return regex.compile(_written(self._tree) if self._tree else self.source)
        except (regex.error, KeyError, RecursionError) as error:
            raise ValueError(str(error)) from None

    def search(self, text: str) -> bool:
        """Whether it matches in `text`. Raises TimeoutError rather than take long."""
        if self.exact:
            return regular.contains(self.language, text)
        return self._compiled.search(text, timeout=_SEARCH_SECONDS) is not None


@lru_cache(maxsize=1 << 10)
def pattern(source: str) -> Pattern:
    """The pattern for `source`, parsed once."""
    return Pattern(source)


def _written(item: Item) -> str:
    """The item for the `regex` package, whose shorthands and anchors are not ECMA's."""
    match item:
        case Class(ranges):
            return regular.bracketed(ranges) if ranges else "(?!)"
        case Group(opener, options):
            return opener + "|".join("".join(map(_written, option)) for option in options) + ")"
        case Repeat(inner, low, high):
            return f"(?:{_written(inner)}){{{low},{high if isinstance(high, int) else ''}}}"
        case Mark(text):
            return f"(?a:{text})"


def _unrolled(item: Item) -> int:
    match item:
        case Group(_, options):
            return sum(_unrolled(inner) for option in options for inner in option)
        case Repeat(inner, low, _):
            return max(low, 1) * _unrolled(inner)
    return 1


def _asserts(item: Item) -> bool:
    """Whether the item looks at more than the characters that it takes."""
    match item:
        case Group(opener, options):
            return opener in _LOOKAROUNDS or any(_asserts(i) for option in options for i in option)
        case Repeat(inner):
            return _asserts(inner)
    return isinstance(item, Mark)


def _translated(tree: Group) -> tuple[Regular, bool]:
    """The strings in which the pattern matches, and whether there are no others among them."""
    for counting in (True, False):
        translator = _Translator(counting)
        language = translator.search(tree)
        if language.size > _MAX_SIZE:
            break
        if not translator.counted or not regular.swells(language):
            return language, translator.exact
    return ANYTHING, False


class _Rest(NamedTuple):
    """What the rest of a pattern takes: at the string's start, where `^` holds, and later."""

    first: Regular
    later: Regular


_FREE = _Rest(ANYTHING, ANYTHING)


class _Translator:
    """Works from right to left, so that a lookahead is an intersection with what follows."""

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
        if inner.exact:  # The complement of too much would be too little.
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
        return ANYTHING if isinstance(item, Mark) and item.text.startswith(r"\g") else EMPTY


def _union(rests: list[_Rest]) -> _Rest:
    return _Rest(*(regular.either(*parts) for parts in zip(*rests, strict=True)))
