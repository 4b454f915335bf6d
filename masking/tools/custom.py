"""Custom tools, whose input is one text: free, or in the language of a Lark grammar or a regex.

A model sees such a tool as a function with one string argument.
"""

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from masking.errors import MaskingError
from masking.schema.budget import spend

INPUT = "input"
"""The name of the one argument."""
_FORMAT = "'format': {'type': 'grammar', 'syntax': 'lark' or 'regex', 'definition': ...}"
_GRAMMAR_KEYS = ("grammar", "definition", "syntax", "lark", "regex")
_MAX_LENGTH = 2**16
# llguidance compiles a rule by recursion, and a chain of a few thousand overflows the stack.
_MAX_PARTS = 1000
_LIMITS = LLParserLimits(precompute_large_lexemes=False, verbose_errors=False)
# llguidance would allow one split of forced text. With escapes in between, it is another.
_ANY_SPLIT = '\n%llguidance {"no_forcing": true}'


def read_format(tool: Mapping[str, Any], where: str) -> tuple[Mapping[str, Any], str | None]:
    """The schema of the arguments, and the grammar in Lark, for a custom tool's `format`."""
    given = tool.get("format") or {"type": "text"}
    match given:
        case {"type": "text"}:
            if any(fields.get(key) for fields in (tool, given) for key in _GRAMMAR_KEYS):
                raise MaskingError(f"{where} has a grammar that would be ignored. Write {_FORMAT}.")
            about, grammar = "The tool's input, as free text.", None
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            about = f"Text that follows this Lark grammar:\n{grammar}"
        case {"type": "grammar", "syntax": "regex", "definition": str(regex)}:
            about = f"Text that matches this regular expression: {regex}"
            grammar = f"start: /{regex_to_lark(regex.encode(errors='replace').decode(), '')}/"
        case _:
            raise MaskingError(f"{where} has {given!r:.60} at /format. Write none, or {_FORMAT}.")
    properties = {INPUT: {"type": "string", "description": about}}
    return {"type": "object", "properties": properties, "required": [INPUT]}, grammar


def start_matcher(grammar: str, tokenizer: LLTokenizer) -> LLMatcher:
    """A matcher at the start of a grammar. It is in its error state if that doesn't compile."""
    return LLMatcher(tokenizer, grammar + _ANY_SPLIT, log_level=0, limits=_LIMITS)


@lru_cache(maxsize=64)
def grammar_problem(grammar: str) -> str | None:
    """Why a grammar can't be used, or None if it can."""
    if len(grammar) > _MAX_LENGTH or sum(map(grammar.count, ":([")) > _MAX_PARTS:
        return f"it has over {_MAX_LENGTH:,} characters, or over {_MAX_PARTS:,} rules and groups"
    if grammar != grammar.encode(errors="replace").decode():
        return "it holds half of a surrogate pair"
    spend(25_000 + 10 * len(grammar))  # llguidance can't be interrupted, and has limits of its own.
    matcher = start_matcher(grammar, _bytes())
    if matcher.is_error():
        return matcher.get_error().partition("\n")[0][:200]
    matcher.compute_bitmask()
    return "no text follows it" if matcher.is_error() else None


def input_problem(grammar: str, text: str) -> str | None:
    """Where a text leaves a grammar that compiles, or None if it follows it."""
    data, matcher = text.encode(errors="surrogatepass"), start_matcher(grammar, _bytes())
    length = matcher.try_consume_tokens(list(data))
    if length < len(data):
        line, rest = data.count(b"\n", 0, length) + 1, data[length:].decode(errors="ignore")
        return f"the {INPUT} leaves its grammar in line {line}, at {rest[:40]!r}"
    return None if matcher.is_accepting() else f"the {INPUT} ends before its grammar allows"


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")
