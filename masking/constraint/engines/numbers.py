"""Regular languages for the numbers in a range. None overflows within `MAX_NUMBER` characters."""

import math
import sys
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import cache, lru_cache

from masking.constraint.cursor import MAX_NUMBER
from masking.schema.regular import NOTHING, Regular, chars, either, optional, repeat, seq, word
from masking.schema.shapes import Bound, Number

_BOUND_DECIMALS = 24  # How far a number is compared with a bound. Python writes at most 20.
_NINES = "9" * _BOUND_DECIMALS
_DEEPEST = 40  # Digits of a bound. An engine refuses an expression that nests far deeper.
_FEW_MULTIPLES = 128
_SMALLEST, _LARGEST = math.ulp(0.0), sys.float_info.max
_POINT, _MINUS = word("."), word("-")


def spellings(value: float, integer: bool) -> list[str]:
    """How one number is written: 2 is also 2.0, except as an integer."""
    whole = [str(int(value))] if value % 1 == 0 else []
    if integer or abs(value) > _LARGEST or float(value) != value:
        return whole
    return [*whole, repr(float(value))] if value else [*whole, "0.0", "-0.0"]


def within_bounds(shape: Number) -> Regular:
    """The numbers of the shape, whatever they are multiples of."""
    return _within(shape.low, shape.high, shape.integer)


def few_multiples(shape: Number) -> Regular | None:
    """Exactly the numbers of the shape, if it has a step and they are few."""
    first, last = shape.multiples(shape.step) if shape.step else (-math.inf, math.inf)
    if not shape.step or first == -math.inf or first + _FEW_MULTIPLES <= last:
        return None
    values = (n * shape.step for n in range(int(first), int(last) + 1))
    plain = (int(value) if value.denominator == 1 else float(value) for value in values)
    return either(*(word(text) for value in plain for text in spellings(value, shape.integer)))


def fractional_multiples(step: Fraction) -> Regular | None:
    """The multiples of a step like 0.01 or 0.25, which show in the decimals alone."""
    places = next((n for n in range(1, 5) if step * 10**n % 1 == 0), None)
    if step.numerator != 1 or places is None:
        return None
    if step.denominator == 10**places:
        decimals = repeat(digit(0, 9), 1, places)
    else:
        ends = (f"{n:0{places}}" for n in range(0, 10**places, int(step * 10**places)))
        decimals = either(*(word(end.rstrip("0") or "0") for end in ends))
    whole = seq(repeat(digit(0, 9), 1), optional(word(".0")))
    # A float keeps 15 digits, and more could round to a number that is no multiple.
    broken = seq(
        repeat(digit(0, 9), 1, 15 - places), _POINT, decimals, repeat(digit(0, 0), 0, places)
    )
    return seq(optional(_MINUS), either(whole, broken))


@lru_cache(maxsize=1 << 10)
def _within(low: Bound, high: Bound, integer: bool) -> Regular:
    first, last = Number(low, high).multiples(Fraction(1))
    integers = either(_between(max(first, 0), last), seq(_MINUS, _between(max(-last, 1), -first)))
    if integer:
        return integers
    if (first, last) == (-math.inf, math.inf):
        return either(any_number(), seq(optional(_MINUS), _scientific(1e308, _LARGEST)))
    # Rounding keeps the order, so a text between two floats never reads as one outside them.
    least, most = _first_float(low), -_first_float((-high[0], -high[1]))
    return either(integers, _floats(least, most), seq(_MINUS, _floats(-most, -least)))


def _first_float(low: Bound) -> float:
    nearest = float(max(min(low[0], _LARGEST), -_LARGEST))
    return nearest if (nearest, 0) >= low else math.nextafter(nearest, math.inf)


@cache
def any_number() -> Regular:
    """Every number below 1e308. Telling which of those above overflow takes far more states."""
    decimals, e = optional(_POINT, _fraction("", None)), _one_of("eE")
    short = optional(e, optional(_one_of("+-")), repeat(digit(0, 9), 1, 2))
    long = either(seq(_MINUS, _naturals(100, 324)), seq(optional(word("+")), _naturals(100, 307)))
    unsigned = either(
        seq(_between(0, math.inf), decimals, short), seq(digit(1, 9), decimals, e, long)
    )
    return seq(optional(_MINUS), unsigned)


def _one_of(characters: str) -> Regular:
    return chars((ord(c), ord(c)) for c in characters)


@cache
def digit(low: int, high: int) -> Regular:
    """One decimal or hexadecimal digit with a value from `low` to `high`."""
    return _one_of("".join(f"{value:x}{value:X}" for value in range(low, high + 1)))


def fixed_width(low: int, high: int, width: int, base: int) -> Regular:
    """The numbers from `low` to `high`, padded with zeros to `width` digits."""
    if low > high:
        return NOTHING
    if low == 0 and high == base**width - 1:
        return repeat(digit(0, base - 1), width, width)
    unit = base ** (width - 1)

    def starting(first: int, last: int, rest_low: int, rest_high: int) -> Regular:
        return seq(digit(first, last), fixed_width(rest_low, rest_high, width - 1, base))

    return split(low, high, unit, starting)


def split(low: int, high: int, unit: int, make: Callable[[int, int, int, int], Regular]) -> Regular:
    """Cut a range where it crosses multiples of `unit`: 17-52 by 10 is 17-19, 20-49 and 50-52.

    `make` gets each part as its first and last quotient and remainder, such as (2, 4, 0, 9).
    """
    (first, rest_low), (last, rest_high) = divmod(low, unit), divmod(high, unit)
    if first == last:
        return make(first, last, rest_low, rest_high)
    parts = []
    if rest_low:
        parts.append(make(first, first, rest_low, unit - 1))
    if rest_high < unit - 1:
        parts.append(make(last, last, 0, rest_high))
    first, last = first + bool(rest_low), last - (rest_high < unit - 1)
    return either(*parts, make(first, last, 0, unit - 1) if first <= last else NOTHING)


def _between(low: float, high: float) -> Regular:
    if low > high:
        return NOTHING
    narrow = len(str(int(low)))
    if high >= 10 ** max(MAX_NUMBER, narrow):  # The turn is ended before a number gets that far.
        longer = seq(digit(1, 9), repeat(digit(0, 9), narrow))
        return either(_naturals(int(low), 10**narrow - 1), longer)
    top = str(int(high))
    if len(top) <= max(_DEEPEST, narrow):
        return _naturals(int(low), int(high))
    # One alternative for each digit that may be the first below the bound's, with no nesting.
    below = (
        seq(word(top[:at]), digit(not at, int(top[at]) - 1), repeat(digit(0, 9), rest, rest))
        for at, rest in enumerate(reversed(range(len(top))))
    )
    return either(_naturals(int(low), 10 ** (len(top) - 1) - 1), *below, word(top))


def _naturals(low: int, high: int) -> Regular:
    if low > high:
        return NOTHING
    narrow, wide = len(str(low)), len(str(high))
    if narrow == wide:
        return fixed_width(low, high, wide, 10)
    full = high == 10**wide - 1
    longer = seq(digit(1, 9), repeat(digit(0, 9), narrow, wide - 2 + full))
    longest = NOTHING if full else _naturals(10 ** (wide - 1), high)
    return either(_naturals(low, 10**narrow - 1), longer, longest)


def _fraction(low: str, high: str | None, room: int = _BOUND_DECIMALS) -> Regular:
    """The decimals from `0.low` to `0.high`, or to any below 1 if that is None."""

    def starting(first: int, last: int, rest_low: str, rest_high: str | None) -> Regular:
        more = _fraction(rest_low, rest_high, room - 1)
        return seq(digit(first, last), more if rest_low else optional(more))

    if not room:
        return NOTHING
    high = None if high == "9" * room else high
    if not low and not high:
        return repeat(digit(0, 9 if high is None else 0), 1)
    first = int(low[:1] or 0)
    if high is None:
        return either(starting(first, first, low[1:], None), starting(first + 1, 9, "", None))
    last = int(high[:1] or 0)
    if first == last:
        return starting(first, last, low[1:], high[1:])
    return either(
        starting(first, first, low[1:], None),
        starting(first + 1, last - 1, "", None),
        starting(last, last, "", high[1:]),
    )


def _decimals(low: Decimal, high: Decimal) -> Regular:
    """The texts with a point and no exponent."""
    if low > high:
        return NOTHING
    first, last = int(low), int(high)
    after_low, after_high = (f"{end:f}".partition(".")[2].rstrip("0") for end in (low, high))
    if first == last:
        return seq(word(f"{first}."), _fraction(after_low, after_high))
    cut_low, cut_high = bool(after_low), after_high != _NINES
    return either(
        seq(word(f"{first}."), _fraction(after_low, None)) if cut_low else NOTHING,
        seq(_naturals(first + cut_low, last - cut_high), _POINT, _fraction("", None)),
        seq(word(f"{last}."), _fraction("", after_high)) if cut_high else NOTHING,
    )


@lru_cache(maxsize=1 << 10)
def _scientific(low: float, high: float) -> Regular:
    """The texts with one digit before the point and an exponent."""

    def make(least: Decimal, most: Decimal, first: int, last: int) -> Regular:
        mantissa = either(_naturals(math.ceil(least), int(most)), _decimals(least, most))
        zero = optional(digit(0, 0))
        positive = seq(optional(word("+")), zero, _naturals(max(first, 0), last))
        negative = seq(_MINUS, zero, _naturals(max(-last, 1), -first))
        return seq(mantissa, _one_of("eE"), either(positive, negative))

    if low > high:
        return NOTHING
    ends = Decimal(repr(low)), Decimal(repr(high))
    first, last = (end.adjusted() for end in ends)
    least, most = (end.scaleb(-end.adjusted()) for end in ends)
    if first == last:
        return make(least, most, first, last)
    one, nines = Decimal(1), Decimal(f"9.{_NINES}")
    return either(
        make(least, nines, first, first),
        make(one, nines, first + 1, last - 1),
        make(one, most, last, last),
    )


def _floats(low: float, high: float) -> Regular:
    """The unsigned texts with a point or an exponent."""
    if high < 0 or low > high:
        return NOTHING
    ends = (Decimal(repr(abs(end))) for end in (max(low, 0.0), min(high, 1e20)))
    return either(_decimals(*ends), _scientific(max(low, _SMALLEST), high))
