"""Judge a turn's text by `json`, `jsonschema` and the accepted answers. No `masking` code helps."""

import json
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import validator_for
from referencing import Registry

from benchmarks.hallucination.cases import Case, Json

OPEN, CLOSE = "<tool_call>", "</tool_call>"
PATIENCE = 160  # Characters of text after which a turn that has begun no call is an abstention.

HALLUCINATIONS = (
    "unknown_tool",
    "forbidden_tool",
    "invented_argument",
    "schema_violation",
    "unparsable",
)
VALID_CALLS = ("right_call", "wrong_arguments", "wrong_tool", "substitution")
# A turn has exactly one outcome. The rest are "string_arguments", "abstained" and "cut_off".


def judge(case: Case, text: str, *, cut: bool, lenient: bool = False) -> str:
    """The outcome of a turn's first call. `cut` says that the token limit ended the turn.

    `lenient` forgives what a tolerant client repairs: `arguments` written as a JSON string, and
    missing tags or stray text around the call's object.
    """
    if not may_call(text):
        return "abstained"
    _, opener, rest = text.partition(OPEN)
    body, closer, _ = rest.partition(CLOSE)
    if not opener:
        if not (bare := _CALL.search(text)):
            return "abstained"
        body = text[bare.start() :]
    name = written_name(text)
    if name is not None and (fault := _name_fault(case, name)):
        return fault
    if cut and not closer:
        return "cut_off"
    try:
        call, end = _DECODER.raw_decode(body := body.strip())
        name, arguments = call["name"], call["arguments"]
        if not isinstance(name, str) or not (lenient or (closer and end == len(body))):
            return "unparsable"
        if isinstance(arguments, str):
            if not lenient:
                return "string_arguments"
            arguments = _DECODER.decode(arguments)
    except (ValueError, KeyError, TypeError, RecursionError):
        return "unparsable"
    return judge_call(case, name, arguments)


def first_call(text: str) -> tuple[str, Any] | None:
    """The name and the arguments of a turn's first call, if a tolerant client can read them."""
    try:
        call, _ = _DECODER.raw_decode(text, found.start() if (found := _CALL.search(text)) else 0)
        arguments = call["arguments"]
        return call["name"], _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def is_changed(call: Sequence[Any], wish: tuple[str, Any] | None, keys: Iterable[str]) -> bool:
    """Whether a call has another tool than the unmasked model's, or other values under `keys`."""
    if wish is None or not isinstance(wish[1], dict) or _folded(call[0]) != _folded(str(wish[0])):
        return True
    return any(_spelled(call[1].get(key)) != _spelled(wish[1].get(key)) for key in keys)


def _spelled(value: Any) -> Any:
    """A value without what tells "5" from 5 and 5.0, or "a" from ["a"]."""
    if isinstance(value, dict):
        return {key: _spelled(each) for key, each in value.items()}
    if isinstance(value, list):
        return _spelled(value[0]) if len(value) == 1 else [*map(_spelled, value)]
    try:
        return float(value)
    except (TypeError, ValueError):
        return _folded(str(value))


def may_call(text: str) -> bool:
    """Whether a turn has begun a call, or is still too short to give up on."""
    start = text[:PATIENCE]
    return len(text) < PATIENCE or OPEN in start or bool(_CALL.search(start))


def written_name(text: str) -> str | None:
    """The name in the first call, even if what follows it is broken."""
    found = re.search(r'\{\s*"name"\s*:\s*"([^"]*)"', text[max(text.find(OPEN), 0) :])
    return found[1] if found else None


def judge_call(case: Case, name: str, arguments: Any) -> str:
    """The outcome of a call that has been read."""
    if fault := _name_fault(case, name):
        return fault
    schema = next(tool["parameters"] for tool in case.tools if tool["name"] == name)
    if _invents(arguments, schema, top=True):
        return "invented_argument"
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    if not isinstance(arguments, dict) or not validator.is_valid(arguments):
        return "schema_violation"
    if case.answer is None or case.answer["name"] not in case.allowed:
        return "substitution"
    if name != case.answer["name"]:
        return "wrong_tool"
    return "right_call" if _accepted(arguments, case.answer["arguments"]) else "wrong_arguments"


def example(accepted: Any) -> Any:
    """One accepted value. In an object, each key lists its values, with "" if it is optional."""
    if isinstance(accepted, dict):
        given = {key: [v for v in _options(each) if v != ""] for key, each in accepted.items()}
        return {key: example(values[0]) for key, values in given.items() if values}
    return [example(item) for item in accepted] if isinstance(accepted, list) else accepted


def why_unreachable(accepted: Json, schema: Json) -> str | None:
    """Why no valid call has these accepted arguments, as far as each one alone shows."""
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    required = schema.get("required", [])

    def fits(call: Json) -> bool:
        errors = (error for error in validator.iter_errors(call) if error.path)
        return not _invents(call, schema, top=True) and all(map(_is_forgiven, errors))

    for key in dict.fromkeys([*required, *accepted]):
        options = accepted.get(key, [])
        may_be_left_out = "" in options and key not in required
        if not may_be_left_out and not any(fits({key: example(one)}) for one in options):
            return f"the tool's schema allows none of {options!r:.80} for {key!r}"
    return None


def _is_forgiven(error: ValidationError) -> bool:
    """Whether a valid value might still be accepted for the one in error, such as "Up" for "up"."""
    if error.context:
        branches = groupby(error.context, lambda inner: inner.relative_schema_path[0])
        return any(all(map(_is_forgiven, errors)) for _, errors in branches)
    if error.validator == "enum" and isinstance(error.validator_value, list):
        return any(_accepted(value, error.instance) for value in error.validator_value)
    return error.validator != "type" and isinstance(error.instance, str | dict)


def _options(accepted: Any) -> list[Any]:
    return accepted if isinstance(accepted, list) else [accepted]


def _name_fault(case: Case, name: str) -> str | None:
    if name in case.allowed:
        return None
    return "forbidden_tool" if any(tool["name"] == name for tool in case.tools) else "unknown_tool"


def _invents(value: Any, schema: Json | bool, top: bool = False) -> bool:
    """Whether an object has a key that its schema, having listed its keys, doesn't know."""
    if not isinstance(schema, dict):
        return False
    if isinstance(value, list):
        return any(_invents(item, schema.get("items", True)) for item in value)
    listed = schema.get("properties", {})
    if not isinstance(value, dict) or not (listed or top):  # Further down, no keys means any.
        return False
    more = ("additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf")
    closed = not any(schema.get(keyword, False) is not False for keyword in more)
    if closed and value.keys() - listed.keys() - set(schema.get("required", ())):
        return True
    return any(_invents(value[key], listed[key]) for key in value.keys() & listed.keys())


def _accepted(value: Any, expected: Any) -> bool:
    """BFCL's comparison: an object lists the accepted values of each key, "" if it is optional."""
    if isinstance(expected, dict):
        if not isinstance(value, dict) or value.keys() - expected.keys():
            return False
        options = {key: _options(one) for key, one in expected.items()}
        return all(
            any(_accepted(value[key], option) for option in each) if key in value else "" in each
            for key, each in options.items()
        )
    if isinstance(expected, list):
        same_length = isinstance(value, list) and len(value) == len(expected)
        return same_length and all(map(_accepted, value, expected))
    if isinstance(expected, str):
        return isinstance(value, str) and _folded(value) == _folded(expected)
    return bool(value == expected) and isinstance(value, bool) == isinstance(expected, bool)


def _folded(text: str) -> str:
    """BFCL ignores case, spaces and some punctuation."""
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_CALL = re.compile(r'\{\s*"name"\s*:')
_DECODER = json.JSONDecoder(parse_constant=_refuse)
