"""Regular languages over characters, closed under intersection and complement.

Patterns, formats, lengths and key names all become a `Regular`. Questions about one are answered
with Brzozowski derivatives, so nothing here backtracks.
"""

from __future__ import annotations

import heapq
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, TypeAlias
from weakref import WeakValueDictionary

from masking.schema.budget import cached, spend

Ranges: TypeAlias = tuple[tuple[int, int], ...]
"""Sorted, disjoint and inclusive ranges of code points."""
Op: TypeAlias = Literal["chars", "seq", "alt", "and", "not", "repeat"]

UNICODE: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_SEARCH_STEPS, _GROWTH_STEPS = 300, 40
_MATCH_SECONDS = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class Regular:
    """A set of strings. Equal expressions are one object, so comparing them is free."""

    op: Op
    parts: tuple[Regular, ...]
    ranges: Ranges
    low: int
    high: float
    nullable: bool
    """Whether the empty string is in it."""
    shortest: float
    longest: float
    """Bounds on the length of its strings, which are tight if it is plain."""
    size: int
    depth: int
    plain: bool
    """Whether it needs neither intersection nor complement."""


_INTERNED: WeakValueDictionary[object, Regular] = WeakValueDictionary()


def _make(
    op: Op, parts: tuple[Regular, ...] = (), ranges: Ranges = (), low: int = 0, high: float = 0
) -> Regular:
    key = (op, parts, ranges, low, high)
    spend(2 + len(ranges) // 8)
    if known := _INTERNED.get(key):
        return known
    spend(10 + len(parts) // 2)
    shortest, longest = [p.shortest for p in parts], [p.longest for p in parts]
    nullable = [p.nullable for p in parts]
    facts: tuple[bool, float, float]
    match op:
        case "chars":
            facts = False, 1, 1
        case "seq":
            facts = all(nullable), sum(shortest), sum(longest)
        case "alt":
            facts = any(nullable), min(shortest, default=math.inf), max(longest, default=0)
        case "and":
            facts = all(nullable), max(shortest), min(longest)
        case "not":
            facts = not nullable[0], int(nullable[0]), math.inf
        case "repeat":
            facts = low == 0 or nullable[0], low * shortest[0], high * (longest[0] or 1)
    size, depth = 1 + sum(p.size for p in parts), 1 + max((p.depth for p in parts), default=0)
    plain = op not in ("and", "not") and all(p.plain for p in parts)
    empty, least, most = facts
    made = Regular(op, parts, ranges, low, high, empty, least, most, size, depth, plain)
    return _INTERNED.setdefault(key, made)


NOTHING = _make("alt")
EMPTY = _make("seq")
CHARACTER = _make("chars", ranges=UNICODE)
ANYTHING = _make("repeat", (CHARACTER,), high=math.inf)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """`ranges` in order, with those that touch made one."""
    result: list[tuple[int, int]] = []
    spend(len(ordered := sorted(ranges)) // 2)
    for first, last in ordered:
        if result and first <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(last, result[-1][1])
        else:
            result.append((first, last))
    return tuple(result)


def common(these: Ranges, those: Ranges) -> Ranges:
    """The code points in both."""
    spend(1 + len(these) * len(those) // 2)
    overlaps = ((max(a, c), min(b, d)) for a, b in these for c, d in those)
    return tuple((first, last) for first, last in overlaps if first <= last)


def outside(ranges: Ranges) -> Ranges:
    """The characters that are not in `ranges`."""
    fenced = pairwise([(-1, -1), *ranges, (0x110000, 0x110000)])
    return common(tuple((left[1] + 1, right[0] - 1) for left, right in fenced), UNICODE)


UNESCAPED = outside(((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)))
"""The characters that a JSON string can hold without an escape."""


def chars(ranges: Iterable[tuple[int, int]]) -> Regular:
    """One character from `ranges`. Surrogates are no characters."""
    kept = common(merged(ranges), UNICODE)
    return _make("chars", ranges=kept) if kept else NOTHING


def word(text: str) -> Regular:
    """Just `text`."""
    return seq(*(chars([(ord(c), ord(c))]) for c in text))


def _flat(op: Op, parts: Iterable[Regular]) -> list[Regular]:
    flat = [leaf for part in parts for leaf in (part.parts if part.op == op else (part,))]
    spend(2 + len(flat) // 4)
    return flat


def seq(*parts: Regular) -> Regular:
    """One after the other."""
    flat = _flat("seq", parts)
    if NOTHING in flat:
        return NOTHING
    # `a*.*` is just `.*`, so optional parts before a final `.*` are dropped.
    while len(flat) > 1 and flat[-1] is ANYTHING and flat[-2].nullable:
        del flat[-2]
    return flat[0] if len(flat) == 1 else _make("seq", tuple(flat))


def either(*parts: Regular) -> Regular:
    """The union."""
    flat = tuple(dict.fromkeys(_flat("alt", parts)))
    if ANYTHING in flat:
        return ANYTHING
    return flat[0] if len(flat) == 1 else _make("alt", flat)


def both(*parts: Regular) -> Regular:
    """The intersection."""
    flat = tuple(part for part in dict.fromkeys(_flat("and", parts)) if part is not ANYTHING)
    if len(flat) <= 1:
        return flat[0] if flat else ANYTHING
    result = _make("and", flat)
    if result.longest == 0:
        return EMPTY if result.nullable else NOTHING
    opposed = any(part.op == "not" and part.parts[0] in flat for part in flat)
    return NOTHING if opposed or result.shortest > result.longest else result


def other_than(part: Regular) -> Regular:
    """The complement."""
    if part is NOTHING or part is ANYTHING:
        return ANYTHING if part is NOTHING else NOTHING
    return part.parts[0] if part.op == "not" else _make("not", (part,))


def repeat(part: Regular, low: int = 0, high: float = math.inf) -> Regular:
    """From `low` to `high` times."""
    if low > high or part is NOTHING:
        return NOTHING if low else EMPTY
    if high == 0 or part is EMPTY:
        return EMPTY
    if low == high == 1 or part is ANYTHING:
        return part
    return _make("repeat", (part,), low=0 if part.nullable else low, high=high)


def optional(*parts: Regular) -> Regular:
    """One after the other, or nothing."""
    return repeat(seq(*parts), 0, 1)


def with_parts(language: Regular, parts: list[Regular]) -> Regular:
    """The language's own operator, applied to other parts."""
    if language.op == "repeat":
        return repeat(parts[0], language.low, language.high)
    if language.op == "not":
        return other_than(parts[0])
    return {"seq": seq, "alt": either, "and": both}[language.op](*parts)


def escape(code: int) -> str:
    """A character in a regular expression, as Python and Rust both read it."""
    if code < 128:
        return chr(code) if chr(code).isalnum() else rf"\x{code:02X}"
    return rf"\u{code:04X}" if code < 0x10000 else rf"\U{code:08X}"


def bracketed(ranges: Ranges, one: Callable[[int], str] = escape) -> str:
    """A character class, where `one` writes a character."""
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return one(ranges[0][0])
    return f"[{''.join(one(a) if a == b else f'{one(a)}-{one(b)}' for a, b in ranges)}]"


@cached(1 << 12)
def source(language: Regular, one: Callable[[int], str] = escape) -> str:
    """A plain language as a regular expression for an engine, where `one` writes a character."""
    parts = [source(part, one) for part in language.parts]
    spend(2 * len(language.ranges) + sum(map(len, parts)) // 64)
    match language.op:
        case "chars":
            return bracketed(language.ranges, one)
        case "seq":
            return "".join(parts)
        case "alt":
            return f"(?:{'|'.join(parts)})" if parts else "[a&&b]"  # To Rust, an empty class.
    repeated = parts[0] if language.parts[0].op in ("chars", "alt") else f"(?:{parts[0]})"
    return f"{repeated}{{{language.low},{'' if language.high == math.inf else language.high}}}"


def _leading(language: Regular) -> tuple[Regular, ...]:
    """The parts that the first character can belong to."""
    if language.op == "seq":
        for i, part in enumerate(language.parts):
            if not part.nullable:
                return language.parts[: i + 1]
    return language.parts


@cached(1 << 14)
def _derivative(language: Regular, code: int) -> Regular:
    """The derivative by the character `code`: what may follow it."""
    rests = [_derivative(part, code) for part in _leading(language)]
    spend(3 + len(rests) + len(language.ranges) // 16)
    match language.op:
        case "chars":
            return EMPTY if any(a <= code <= b for a, b in language.ranges) else NOTHING
        case "seq":
            return either(*(seq(rest, *language.parts[i + 1 :]) for i, rest in enumerate(rests)))
        case "repeat":
            fewer = repeat(language.parts[0], max(language.low - 1, 0), language.high - 1)
            return seq(rests[0], fewer)
    return with_parts(language, rests)


@cached(1 << 12)
def _classes(language: Regular) -> frozenset[Regular]:
    """The character classes that the first character can belong to."""
    inner = [_classes(part) for part in _leading(language)]
    spend(2 + sum(map(len, inner)) // 8)
    return frozenset([language] if language.op == "chars" else []).union(*inner)


@cached(1 << 10)
def _alike(classes: frozenset[Regular]) -> list[Ranges]:
    """All characters, in groups that these classes don't tell apart."""
    flips: dict[int, int] = {}  # At each code point, a bit for each class that starts or ends.
    for bit, each in enumerate([CHARACTER, *classes]):
        spend(len(each.ranges) * (2 + bit // 512))
        for first, last in each.ranges:
            for cut in first, last + 1:
                flips[cut] = flips.get(cut, 0) ^ 1 << bit
    groups: dict[int, list[tuple[int, int]]] = {}
    inside = 0
    for first, end in pairwise(sorted(flips)):
        if (inside := inside ^ flips[first]) & 1:
            groups.setdefault(inside, []).append((first, end - 1))
    return [*map(tuple, groups.values())]


def moves(language: Regular) -> dict[Regular, Ranges]:
    """Each derivative of the language, with the characters that lead to it."""
    return {rest: merged(ranges) for rest, ranges in _derivatives(language).items()}


def _derivatives(language: Regular) -> dict[Regular, list[tuple[int, int]]]:
    found: dict[Regular, list[tuple[int, int]]] = {}
    for ranges in _alike(_classes(language)):
        spend(1 + len(ranges) // 64)
        if (rest := _derivative(language, ranges[0][0])) is not NOTHING:
            found.setdefault(rest, []).extend(ranges)
    return found


@cached(1 << 10)
def trail(language: Regular, text: str) -> tuple[Regular, ...]:
    """The derivative by each prefix of `text`, from the empty one to the whole."""
    return tuple(accumulate(map(ord, text), _derivative, initial=language))


def contains(language: Regular, text: str) -> bool:
    """Whether `text` is in the language. Raises TimeoutError rather than take long."""
    spend(2 + len(text) // 4)
    deadline = time.thread_time() + _MATCH_SECONDS
    for character in text:
        if language is ANYTHING or language is NOTHING:
            break
        language = _derivative(language, ord(character))
        if language.size > 100 and time.thread_time() > deadline:
            raise TimeoutError
    return language.nullable


@cached(1 << 10)
def is_empty(language: Regular) -> bool:
    """Whether a short search proves that the language has no string."""
    seen, frontier = {language}, [(0.0, 0, language)]
    for _ in range(_SEARCH_STEPS):
        if not frontier:
            return True
        state = heapq.heappop(frontier)[2]
        if state.nullable or state.plain or state.size > 2_000:
            return state is NOTHING
        for rest in _derivatives(state):
            if rest not in seen:
                seen.add(rest)
                heapq.heappush(frontier, (rest.shortest, -len(seen), rest))
    return False


def blows_up(language: Regular) -> bool:
    """Whether the derivatives keep growing in size, as those of `(a{1,99}){1,99}` do."""
    state = language
    for _ in range(_GROWTH_STEPS):
        state = max(_derivatives(state), key=lambda rest: rest.size, default=NOTHING)
        if state.size > 10 * language.size + 400:
            return True
    return False


def words(language: Regular, limit: int) -> list[str] | None:
    """All strings of the language, unless they may be more than `limit`."""
    if language.longest > 200:
        return None
    found, frontier = [], [("", language)]
    while frontier:
        start, state = frontier.pop()
        if state.nullable:
            found.append(start)
        for rest, ranges in moves(state).items():
            if len(found) + len(frontier) + sum(b - a + 1 for a, b in ranges) > limit:
                return None
            if not is_empty(rest):
                spend(limit // 4)
                frontier += [(start + chr(c), rest) for a, b in ranges for c in range(a, b + 1)]
    return sorted(found)
