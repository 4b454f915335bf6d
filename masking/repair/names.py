"""Which tool or key a misspelt name means."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_NAMESPACE = re.compile(r"\A(?:functions?|tools?|default_api)[.:/]+")
_SIGN = re.compile(r"[^\w\s./:-]|\A-")  # `price<` and `-price` say more than `price`.
_READING = frozenset({"get", "calculate", "calc", "compute"})
# A name means the same with or without these. No word here says that anything is changed.
_FILLER = _READING | {"an", "the", "of", "tool"}
# A key can do without these. Any other word may hold a unit or a role, as in `weight_pounds`.
_GENERIC = frozenset(
    re.findall(r"\w+", "name names value values text string str number list file search input")
)
_DIRECTED = frozenset({"to", "from", "into", "per", "by", "2"})
# With or without one of these, a key's value means something else.
_QUALIFIERS = _DIRECTED | frozenset(
    re.findall(
        r"\w+",
        "min max minimum maximum start end first last old new before after source target parent "
        "no not non except exclude excluded ignore skip only id ids percent cents usd eur "
        "ms millis milliseconds seconds secs minutes hours days weeks months years "
        "m cm mm km miles ft g kg lb lbs bytes kb mb gb celsius fahrenheit",
    )
)
_SHORTEST_TYPO = 10  # One letter tells `county` from `country`, and `contacts` from `contracts`.


def meant(written: str, names: Iterable[str]) -> str | None:
    """The one name that `written` is a spelling of, if there is just one."""
    names = list(names)
    if written in names:
        return written
    written = _NAMESPACE.sub("", written)
    for same in (str.__eq__, _same_letters, _same_words):
        if found := [name for name in names if same(written, name) and _same_signs(written, name)]:
            return None if found[1:] else found[0]
    return None


def shortened(written: str, keys: Iterable[str]) -> str | None:
    """The one key that is `written` with a word more or less, as `team_name` is for `team`."""
    words = set(_words(written))

    def is_near(key: str) -> bool:
        others = set(_words(key))
        return bool(words and others) and (words < others or others < words)

    found = list(filter(is_near, keys))
    if len(found) != 1 or not _same_signs(written, found[0]):
        return None
    others = set(_words(found[0]))
    is_plain = words - others <= _GENERIC and _QUALIFIERS.isdisjoint(others - words)
    return found[0] if is_plain else None


def _same_signs(one: str, other: str) -> bool:
    return _SIGN.findall(one) == _SIGN.findall(other)


def _same_letters(one: str, other: str) -> bool:
    return "".join(_words(one)) == "".join(_words(other)) != ""


def _same_words(written: str, name: str) -> bool:
    """Order counts only where a word gives a direction, as in `usd_to_eur`."""
    these, those = (
        [word for word, _ in groupby(_words(each)) if word not in _FILLER]
        for each in (written, name)
    )
    if len(those) == 1 and _READING.isdisjoint(_words(name)) > _READING.isdisjoint(_words(written)):
        return False  # One word alone may be a verb: `get_refund` looks up what `refund` does.
    if _DIRECTED.isdisjoint(these) and len(these) <= 2:
        these, those = sorted(these), sorted(those)
    return len(these) == len(those) > 0 and all(map(_is_typo, these, those))


def _is_typo(one: str, other: str) -> bool:
    """Whether two words are equal, but for an inner letter that is lost, doubled or swapped."""
    short, long = sorted((one, other), key=len)
    if one == other or len(long) < _SHORTEST_TYPO or not long.isalpha():
        return one == other
    inner = range(1, len(long) - 1)
    swapped = (long[:at] + long[at + 1] + long[at] + long[at + 2 :] for at in inner)
    return short in swapped or short in (long[:at] + long[at + 1 :] for at in inner)


@lru_cache(maxsize=1 << 14)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in _WORD.findall(name))
