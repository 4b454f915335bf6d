"""Writes the start of a call's arguments in a format, given the start of their JSON."""

import json
import re
from contextlib import suppress
from typing import Any

from masking.formats.call_format import CallFormat, Notation
from masking.formats.writer import value_literals, write_value
from masking.tokenizer.vocabulary import common_start

_TOKEN = re.compile(r'"((?:[^"\\]|\\u....|\\[^u])*)("?)|[][{},:]|[\w.+-]+')
_WORDS = {"true": True, "false": False, "null": None}
_BRACKETS: dict[str, Any] = {"[": [], "{": {}}


def respell(text: str, form: CallFormat) -> str:
    """What follows the name, as far as `text` decides it. The call is taken for the turn's last."""
    given, notation = form.parameters, form.notation
    written, brackets, after, last = form.after_name, "", "", ""
    for found in _TOKEN.finditer(text):
        token, top = found[0], given if len(brackets) == 1 else None
        is_key = brackets[-1:] == "{" and last in ("{", ",") and token[0] == '"'
        if top and token in ",}":
            written += after + (top.between + top.before_key if token == "," else "")
        elif top and is_key:
            written += (top.before_key if last == "{" else "") + _decoded(found[1])
        elif top and token == ":":
            written += common_start(top.string.before, top.other.before)
        elif top:
            value = "" if token[0] == '"' else _BRACKETS.get(token, _WORDS.get(token, 0))
            before, after = value_literals(top, value)
            written = written.removesuffix(common_start(top.string.before, top.other.before))
            written += before + _spelled(found, top.scalars)
            if found[2]:  # Nothing more belongs to a string, so its literal follows at once.
                written, after = written + after, ""
        elif is_key and notation.bare_keys:
            written += _decoded(found[1])
        elif brackets or not given:
            written += _spelled(found, notation)
        brackets = brackets + token if token in "[{" else brackets[: -1 if token in "]}" else None]
        if token == "}" and not brackets:
            whole = form.no_arguments if given and last == "{" else written + form.after_arguments
            return (whole or "") + form.after_calls.rstrip()
        last = token
    return written


def _spelled(found: re.Match[str], notation: Notation) -> str:
    token = found[0]
    if token[0] == '"':
        whole = write_value(_decoded(found[1]), notation)
        return whole if found[2] else whole.removesuffix(notation.quote)
    if token in _WORDS:
        return write_value(_WORDS[token], notation)
    return {",": notation.comma, ":": notation.colon}.get(token, token)


def _decoded(content: str) -> str:
    with suppress(ValueError):
        return str(json.loads(f'"{content}"'))
    return content
