"""Constructors for the elements of an xgrammar structural tag."""

import json
from collections.abc import Iterable
from typing import Any, TypeAlias

from masking.schema import regular
from masking.schema.regular import Ranges, Regular

Element: TypeAlias = dict[str, Any]


def const(text: str) -> Element:
    return {"type": "const_string", "value": text}


def regex(pattern: str) -> Element:
    return {"type": "regex", "pattern": pattern}


def ebnf(grammar: str) -> Element:
    return {"type": "grammar", "grammar": grammar}


def json_value(schema: dict[str, Any]) -> Element:
    # Without a cap, a model can write whitespace until the token limit.
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": 1}


def text_without(banned: Iterable[str]) -> Element:
    return {"type": "any_text", "excludes": sorted({*banned} - {""})}


def sequence(*parts: Element | str) -> Element:
    """One after the other. A string stands for itself."""
    flat: list[Element] = []
    for part in (const(part) if isinstance(part, str) else part for part in parts if part):
        if part.get("value") != "":
            flat += part["elements"] if part["type"] == "sequence" else [part]
    if not flat:
        return const("")
    return flat[0] if len(flat) == 1 else {"type": "sequence", "elements": flat}


def one_of(parts: Iterable[Element]) -> Element:
    first, *others = parts
    return {"type": "or", "elements": [first, *others]} if others else first


def optional(*parts: Element | str) -> Element:
    whole = sequence(*parts)
    return whole if whole.get("value") == "" else {"type": "optional", "content": whole}


def repeat(part: Element, low: int = 0, high: int | None = None) -> Element:
    if high == 0:
        return const("")
    return {"type": "repeat", "min": low, "max": -1 if high is None else high, "content": part}


def automaton(
    language: Regular, until: Regular | None = None, *, ends_early: bool = False
) -> Element:
    """A regular language as EBNF, since xgrammar's expressions have no complement.

    Args:
        until: match only the prefixes after which exactly this language remains.
        ends_early: also match the language's strings that end before that point.
    """
    numbers, states, rules = {language: 0}, [language], []
    for state in states:
        moves = {} if state is until else regular.moves(state)
        for rest in moves:
            if rest not in numbers:
                numbers[rest] = len(states)
                states.append(rest)
        ways = [f"{characters(ranges)} s{numbers[rest]}" for rest, ranges in moves.items()]
        if state is until or (state.nullable and (ends_early or until is None)):
            ways.append('""')
        rules.append(f"s{numbers[state]} ::= {' | '.join(ways)}")
    return ebnf("\n".join(["root ::= s0", *rules]))


def characters(ranges: Ranges) -> str:
    """A class of characters in EBNF."""
    return "[" + "".join(f"\\U{first:08x}-\\U{last:08x}" for first, last in ranges) + "]"


def quoted(text: str) -> str:
    """A literal in EBNF."""
    return json.dumps(text, ensure_ascii=False)
