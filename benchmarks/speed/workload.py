"""Tools and calls from the Berkeley Function Calling Leaderboard's data (Apache-2.0)."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, islice
from random import Random
from typing import Any
from zipfile import ZipFile

from benchmarks.hallucination.bfcl import fetch, to_json_schema

Json = dict[str, Any]
_FILES = ("simple_python", "multiple", "parallel_multiple", "live_simple", "live_multiple")
_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool}


class Workload:
    """BFCL's tools, and calls to them whose values are drawn from all of its accepted answers."""

    def __init__(self, seed: int = 0) -> None:
        self._values: dict[type, list[Any]] = defaultdict(list)
        schemas: dict[str, Json] = {}
        with ZipFile(fetch()) as files:
            for name in _FILES:
                for line in files.read(f"bfcl_eval/data/BFCL_v4_{name}.json").splitlines():
                    for function in json.loads(line)["function"]:
                        schemas[function["name"]] = to_json_schema(function["parameters"])
                answers = files.read(f"bfcl_eval/data/possible_answer/BFCL_v4_{name}.json")
                for line in answers.splitlines():
                    self._collect(json.loads(line)["ground_truth"])
        self._tools = [(name, _closed(s)) for name, s in schemas.items() if _is_typed(s)]
        Random(seed).shuffle(self._tools)

    def catalog(self, size: int) -> list[Json]:
        """`size` tools. When BFCL has no more, they come round again under a prefix."""
        rounds = (
            {"name": f"v{n}_{name}" if n else name, "parameters": schema}
            for n in count()
            for name, schema in self._tools
        )
        return json.loads(json.dumps(list(islice(rounds, size))))  # type: ignore[no-any-return]

    def calls(self, tools: list[Json], rng: Random) -> Iterator[str]:
        """Calls without end. Keys keep the schema's order, as the peers take no other."""
        while True:
            tool = rng.choice(tools)
            call = {"name": tool["name"], "arguments": self._value(tool["parameters"], rng)}
            yield f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"

    def _value(self, schema: Json, rng: Random) -> Any:
        if "enum" in schema:
            return rng.choice(schema["enum"])
        if schema["type"] == "array":
            return [self._value(schema["items"], rng) for _ in range(rng.randint(1, 3))]
        if schema["type"] == "object":
            given = [
                k for k in schema["properties"] if k in schema["required"] or rng.random() < 0.5
            ]
            return {key: self._value(schema["properties"][key], rng) for key in given}
        return rng.choice(self._values[_SCALARS[schema["type"]]])

    def _collect(self, value: Any) -> None:
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                self._collect(item)
        elif value != "" and not (isinstance(value, float) and "e" in repr(value)):
            self._values[type(value)].append(value)  # outlines takes no bare exponent.


def _is_typed(schema: Json) -> bool:
    """Whether every value has a type that it can meet, so that all engines read it alike."""
    kind = schema.get("type")
    if "format" in schema or any(key.startswith(("min", "max")) for key in schema):
        return False
    if kind in _SCALARS:
        return all(type(member) is _SCALARS[kind] for member in schema.get("enum", ()))
    if "enum" in schema:
        return False
    if kind == "array":
        return _is_typed(schema.get("items", {}))
    listed = schema.get("properties", {})
    complete = bool(listed) and set(schema.get("required", ())) <= set(listed)
    return kind == "object" and complete and all(map(_is_typed, listed.values()))


def _closed(schema: Json) -> Json:
    closed: Json = {key: schema[key] for key in ("type", "enum", "description") if key in schema}
    if schema["type"] == "array":
        closed["items"] = _closed(schema["items"])
    if schema["type"] == "object":
        closed["properties"] = {key: _closed(sub) for key, sub in schema["properties"].items()}
        closed |= {"required": schema.get("required", []), "additionalProperties": False}
    return closed
