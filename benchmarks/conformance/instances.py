"""Guessing values for a schema, and damaging them. Nothing here knows which are valid."""

import copy
import math
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from random import Random
from typing import Any
from urllib.parse import unquote

_REGEX_PARSER = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_TEXTS = ["main", "my-app", "src/index.js", "Jane Doe", "1.2.0", 'say "hi"\n', "café", "A_B", "x"]
_FORMATS = {
    "date": "2024-02-29",
    "date-time": "2024-03-01T09:30:00Z",
    "time": "09:30:00+01:00",
    "duration": "PT5M",
    "email": "jane@example.com",
    "hostname": "api.example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "regex": "^a.*$",
    "json-pointer": "/a/0",
    **dict.fromkeys(["uri", "iri", "uri-reference"], "https://example.com/a?b=1"),
}
_HINTS = {"properties": "object", "required": "object", "items": "array", "minimum": "number"}
_CATEGORIES = {"DIGIT": "0179", "WORD": "abZ_4", "SPACE": " ", "NOT_WORD": "-."}
_MAX_VALUES = 25


class Guess:
    """One value. It takes optional keys and items only while it is small."""

    def __init__(self, root: dict[str, Any], rng: Random) -> None:
        self.root, self.rng, self.size = root, rng, 0

    def value(self, given: Any) -> Any:
        rng, schema = self.rng, self._merged(given)
        self.size += 1
        if "const" in schema or schema.get("enum"):
            return rng.choice(schema.get("enum") or [schema["const"]])
        written = [*schema.get("examples", ()), *filter(None, [schema.get("default")])]
        if written and rng.random() < 0.4:
            return rng.choice(written)
        kind = schema.get("type") or next((_HINTS[k] for k in schema if k in _HINTS), "string")
        match rng.choice(kind) if isinstance(kind, list) else kind:
            case "object":
                return self._object(schema)
            case "array":
                return self._array(schema)
            case "string":
                return self._string(schema)
            case "integer" | "number" as name:
                low = schema.get("minimum", min(schema.get("maximum", 0), 0))
                number = rng.uniform(low, min(schema.get("maximum", math.inf), low + 100))
                return round(number, rng.choice([None, 2]) if name == "number" else None)
            case name:
                return rng.random() < 0.5 if name == "boolean" else None

    def _merged(self, given: Any) -> dict[str, Any]:
        """One branch of the schema, with the subschemas that apply to the same value."""
        schema = dict(given) if isinstance(given, dict) else {}
        parts = list(schema.pop("allOf", ()))
        parts += [self.rng.choice(schema.pop(k)) for k in ("anyOf", "oneOf") if schema.get(k)]
        if "if" in schema and self.rng.random() < 0.3:
            parts += [schema.pop("if"), schema.get("then")]
        if "$ref" in schema:
            target: Any = self.root
            for step in unquote(schema.pop("$ref").partition("#")[2]).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            parts.append(target)
        for part in map(self._merged, parts):
            ours, theirs = schema.get("properties", {}), part.get("properties", {})
            both = {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
            required = [*schema.get("required", ()), *part.get("required", ())]
            schema = part | schema
            schema |= {"properties": ours | theirs | both} if theirs else {}
            schema |= {"required": required} if required else {}
        return schema

    def _object(self, schema: dict[str, Any]) -> dict[str, Any]:
        rng, properties = self.rng, schema.get("properties", {})
        others = schema.get("additionalProperties", not properties)
        optional = list(properties.items())
        optional += [(self._matching(p), s) for p, s in schema.get("patternProperties", {}).items()]
        if others is not False:
            optional.append((self._string(self._merged(schema.get("propertyNames"))), others))
        members = [(key, properties.get(key, others)) for key in schema.get("required", ())]
        if self.size < _MAX_VALUES:
            members += rng.sample(optional, min(len(optional), rng.randint(1, 5)))
        rng.shuffle(members)
        return {key: self.value(inner) for key, inner in dict(members).items()}

    def _array(self, schema: dict[str, Any]) -> list[Any]:
        items = schema.get("prefixItems", schema.get("items"))
        if isinstance(items, list):
            return [self.value(item) for item in items]
        count = min(self.rng.randint(1, 3) * (self.size < _MAX_VALUES), schema.get("maxItems", 3))
        return [self.value(items) for _ in range(max(count, schema.get("minItems", 0)))]

    def _string(self, schema: dict[str, Any]) -> str:
        if "pattern" in schema:
            return self._matching(schema["pattern"])
        text = _FORMATS.get(schema.get("format", "")) or self.rng.choice(_TEXTS)
        return text.ljust(schema.get("minLength", 0), "a")[: schema.get("maxLength")]

    def _matching(self, pattern: str) -> str:
        return "".join(self._spell(_REGEX_PARSER.parse(pattern)))

    def _spell(self, items: Any) -> Iterator[str]:
        for op, argument in items:
            match op.name:
                case "LITERAL":
                    yield chr(argument)
                case "RANGE":
                    yield chr(self.rng.randint(*argument))
                case "CATEGORY":
                    yield self.rng.choice(_CATEGORIES.get(argument.name[len("CATEGORY_") :], "ab"))
                case "IN" if argument[0][0].name != "NEGATE":
                    yield from self._spell([self.rng.choice(argument)])
                case "IN" | "ANY" | "NOT_LITERAL":
                    yield self.rng.choice("abcXY12-")
                case "BRANCH":
                    yield from self._spell(self.rng.choice(argument[1]))
                case "SUBPATTERN":
                    yield from self._spell(argument[3])
                case "MAX_REPEAT" | "MIN_REPEAT":
                    low, high, inner = argument
                    yield from self._spell([*inner] * self.rng.randint(low, min(high, low + 3)))


def damaged(value: Any, rng: Random) -> Any:
    """A copy of `value` with one small change."""
    holder = [copy.deepcopy(value)]
    places: list[tuple[Any, Any]] = [(holder, 0)]
    for parent, step in places:
        inner = parent[step]
        if isinstance(inner, dict | list):
            places += [
                (inner, s) for s in (inner if isinstance(inner, dict) else range(len(inner)))
            ]
    parent, step = rng.choice(places)
    parent[step] = rng.choice([*_changes(parent[step], rng), rng.choice([None, 7, "x", [], {}])])
    return holder[0]


def _changes(value: Any, rng: Random) -> list[Any]:
    match value:
        case bool():
            return [not value]
        case int() | float():
            return [-1 - value, value + 0.25, value + 10**6, 0]
        case str():
            return ["", value[:-1], value.swapcase(), f"{value} !", re.sub(r"\W", " ", value) * 9]
        case list():
            return [[], value[1:], [*value, *value[:1]]]
        case dict():
            fewer = dict(rng.sample(list(value.items()), max(len(value) - 1, 0)))
            return [fewer, {**value, "unknown key": 1}]
    return []
