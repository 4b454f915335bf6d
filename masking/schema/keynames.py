"""Sorting the keys that an object doesn't declare by the subschemas that apply to them."""

from typing import TypeAlias

from masking.schema import regular
from masking.schema.regular import ANYTHING, Regular
from masking.schema.sketches import Keys, Terms, conjunction

Region: TypeAlias = tuple[Regular, Terms]
"""Some key names, and what their values must meet."""

_MAX_REGIONS = 24


def regions(names: Regular, clauses: tuple[Keys, ...]) -> tuple[list[Region], bool]:
    """The regions of `names` that may be written, and whether they are exact."""
    found: list[Region] = [(names, ())]
    exact = True
    for clause in clauses:
        parts = _partition(clause)
        if parts is None or len(found) * len(parts) > _MAX_REGIONS:
            exact = False
            if len(found) > 1 and clause.patterns:
                continue
            parts = _overlapping(clause)
        crossed = [(regular.both(a, b), conjunction(s + t)) for a, s in found for b, t in parts]
        found = [(a, t) for a, t in crossed if t != (False,) and not regular.is_empty(a)]
    return found, exact


def _others(clause: Keys) -> Terms:
    return () if clause.others is None else (clause.others,)


def _partition(clause: Keys) -> list[Region] | None:
    """Split all names by which of the clause's patterns they match."""
    matched: list[Region] = []
    unmatched = ANYTHING
    for pattern, term in clause.patterns:
        if not pattern.exact or len(matched) > _MAX_REGIONS:
            return None
        inside, outside = pattern.language, regular.other_than(pattern.language)
        split: list[Region] = []
        fresh = inside
        for names, terms in matched:
            if regular.is_empty(shared := regular.both(names, inside)):
                split.append((names, terms))
            else:
                split += [(shared, (*terms, term)), (regular.both(names, outside), terms)]
                fresh = regular.both(unmatched, inside)
        matched = [part for part in [*split, (fresh, (term,))] if not regular.is_empty(part[0])]
        unmatched = regular.both(unmatched, outside)
    return [*matched, (unmatched, _others(clause))]


def _overlapping(clause: Keys) -> list[Region]:
    """Let a key take the schema of any one pattern that it may match."""
    outside = [regular.other_than(p.language) for p, _ in clause.patterns if p.exact]
    inside: list[Region] = [(pattern.language, (term,)) for pattern, term in clause.patterns]
    return [*inside, (regular.both(*outside), _others(clause))]
