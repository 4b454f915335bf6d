"""Keeping apart the keys of an open-ended object, and the strings of a set.

No grammar can, so the tokens that would repeat one are taken out of the engine's mask.
"""

from functools import lru_cache

from masking.constraint.cursor import Cursor
from masking.constraint.engine import Grammar
from masking.constraint.lexicon import Lexicon
from masking.constraint.tokens import TokenSet
from masking.schema import regular
from masking.schema.regular import Regular


def repeating(
    cursor: Cursor, allowed: TokenSet, grammar: Grammar, lexicon: Lexicon, pieces: list[bytes]
) -> list[int]:
    """The allowed tokens that repeat a string, or begin one that can only end as a repeat."""
    suspects = _suspects(cursor, allowed, lexicon, pieces)
    return [token for token in suspects if _is_repeat(cursor.read(pieces[token], grammar))]


def _is_repeat(cursor: Cursor) -> bool:
    if cursor.repeats:
        return True
    rivals = cursor.rivals
    return bool(rivals and cursor.quoted and cursor.begun[0] in _spent(*rivals))


def _suspects(
    cursor: Cursor, allowed: TokenSet, lexicon: Lexicon, pieces: list[bytes]
) -> list[int]:
    """The few tokens that are worth reading."""
    if not (rivals := cursor.rivals):
        return []
    quoting = allowed.among(lexicon.quoting)
    if not cursor.quoted:
        return quoting
    begun, unfinished = cursor.begun
    if not any(text.startswith(begun) for text in rivals[1]):
        # This string is new, but a token may reach into the next one.
        return [token for token in quoting if pieces[token].count(b'"') > 1]
    ways = tuple(text[len(begun) :].encode() for text in _spent(*rivals) if text.startswith(begun))
    if not ways:
        return quoting
    tokens = allowed.among(lexicon.usable & ~lexicon.quoting)
    return quoting + [
        t for t in tokens if unfinished or pieces[t].startswith(ways) or b"\\" in pieces[t]
    ]


@lru_cache(maxsize=256)
def _spent(language: Regular, written: frozenset[str]) -> frozenset[str]:
    """The beginnings with which the language has no string left, such as `US` in `[A-Z]{2}`."""
    spent: set[str] = set()
    for text in written:
        for length, state in reversed(list(enumerate(regular.trail(language, text)))):
            start = text[:length]
            live = (r for rest, r in regular.moves(state).items() if not regular.is_empty(rest))
            following = (chr(c) for ranges in live for a, b in ranges for c in range(a, b + 1))
            if state.nullable and start not in written:
                break
            if not all(start + character in spent for character in following):
                break
            spent.add(start)
    return frozenset(spent)
