"""Read a user's own cases from JSON Lines."""

import json
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, best_match
from jsonschema.validators import validator_for

from benchmarks.hallucination.cases import SPLITS, Case, Json
from benchmarks.hallucination.scoring import why_unreachable
from masking.errors import MaskingError, did_you_mean
from masking.tools.catalog import Catalog
from masking.tools.definitions import as_tools

_CALL = {"type": "object", "properties": {"function": {"type": "object"}}}
_LINE = Draft202012Validator(
    {
        "type": "object",
        "required": ["tools", "messages", "allowed", "answer"],
        "additionalProperties": False,
        "properties": {
            "id": {"type": ["string", "integer"]},
            "split": {"enum": list(SPLITS)},
            "tools": {"type": "array", "minItems": 1},
            "messages": {
                "type": "array",
                "minItems": 1,
                "items": {
                    "type": "object",
                    "required": ["role"],
                    "properties": {"tool_calls": {"type": ["array", "null"], "items": _CALL}},
                },
            },
            "allowed": {"type": "array", "minItems": 1, "items": {"type": "string"}},
            "answer": {
                "type": ["object", "null"],
                "required": ["name", "arguments"],
                "properties": {
                    "name": {"type": "string"},
                    "arguments": {"type": "object", "additionalProperties": {"type": "array"}},
                },
            },
        },
    }
)


def read_cases(path: Path) -> list[Case]:
    """Read the user's own cases, one JSON object a line."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise MaskingError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise MaskingError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    cases: dict[str, Case] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            case = _case(line, f"line-{number}")
            if cases.setdefault(case.id, case) is not case:
                raise MaskingError(f"The id {case.id!r} is used twice. Give each case its own.")
        except MaskingError as error:
            raise MaskingError(f"{path}, line {number}: {error}") from None
    if not cases:
        raise MaskingError(f"{path} holds no case. Write one JSON object a line.")
    return list(cases.values())


def _case(line: str, default_id: str) -> Case:
    try:
        given = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise MaskingError(f"Not JSON ({error}). Write one JSON object a line.") from None
    if problem := best_match(_LINE.iter_errors(given)):
        raise MaskingError(f"At {problem.json_path}, {problem.message[-200:]}.")

    catalog = Catalog(as_tools(given["tools"]))
    for tool in catalog.tools:
        _check_schema(tool.name, json.dumps(tool.parameters))
    tools: list[Json] = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in catalog.tools
    ]
    names, answer = catalog.names, given["answer"]
    for pattern in given["allowed"]:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise MaskingError(f"{pattern!r} matches no tool. {did_you_mean(pattern, names)}")
    if answer and (name := answer["name"]) not in names:
        raise MaskingError(f"The answer {name!r} is no tool. {did_you_mean(name, names)}")
    last = given["messages"][-1]
    if last["role"] not in ("user", "tool") or not isinstance(last.get("content"), str):
        raise MaskingError("The last message must be a user's or a tool's, with text as content.")

    allowed = [name for name in names if any(fnmatchcase(name, p) for p in given["allowed"])]
    if answer and answer["name"] in allowed:
        schema = tools[names.index(answer["name"])]["parameters"]
        if why := why_unreachable(answer["arguments"], schema):
            raise MaskingError(f"No valid call can meet the answer: {why}. Correct it.")
    split = given.get("split", "test")
    return Case(str(given.get("id", default_id)), split, tools, given["messages"], allowed, answer)


@cache
def _check_schema(name: str, text: str) -> None:
    schema = json.loads(text)
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise MaskingError(
            f"Tool {name!r} has no valid JSON Schema: at {error.json_path}, {error.message[-200:]}."
        ) from None
