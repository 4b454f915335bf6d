"""The keywords of JSON Schema: the value that each takes, and the drafts that have it.

This stands in for the metaschemas, which take a hundred times longer to apply and don't allow
the mix of drafts that generators write.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
DRAFTS = {"draft-03": 3, "draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 19, "2020-12": 20}


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and not math.isnan(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_types(value: Any) -> bool:
    names = value if isinstance(value, list) else [value]
    return bool(names) and all(name in TYPES for name in names)


def _is(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


def _is_map_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


@dataclass(frozen=True)
class Keyword:
    """A test of a keyword's value, and the first and last of `DRAFTS` that have the keyword."""

    expected: str
    test: Callable[[Any], bool]
    since: int = 3
    until: int = 20

    def counts_in(self, draft: int | None) -> bool:
        """A schema that declares no draft may mix the keywords of all from draft 4 on."""
        return self.since <= draft <= self.until if draft else self.until >= 4


ONE = Keyword("a schema", _is(dict, bool))
LIST = Keyword("a list of schemas", lambda value: isinstance(value, list) and bool(value))
MAP = Keyword("an object of schemas", _is(dict))
_NUMBER = Keyword("a number", _is_number)
_COUNT = Keyword("a whole number from 0", _is_count)
_STEP = Keyword("a number above 0", lambda value: _is_number(value) and 0 < value < math.inf)
_TYPES = Keyword(f"one of {', '.join(TYPES)}, or a list of them", _is_types)
_SOME = Keyword("a schema or a list of schemas", _is(dict, bool, list))
_STRING = Keyword("a string", _is(str))
_EXCLUSIVE = Keyword("a number", lambda value: isinstance(value, bool) or _is_number(value))

KEYWORDS = {
    "type": _TYPES,
    "disallow": replace(_TYPES, until=3),
    "enum": Keyword("a list", _is(list)),
    "const": Keyword("a value", _is(object), since=6),
    "minimum": _NUMBER,
    "maximum": _NUMBER,
    "exclusiveMinimum": _EXCLUSIVE,
    "exclusiveMaximum": _EXCLUSIVE,
    "multipleOf": _STEP,
    "divisibleBy": replace(_STEP, until=3),
    "minLength": _COUNT,
    "maxLength": _COUNT,
    "pattern": _STRING,
    "format": _STRING,
    "items": _SOME,
    "prefixItems": replace(LIST, since=20),
    "additionalItems": ONE,
    "unevaluatedItems": replace(ONE, since=19),
    "contains": replace(ONE, since=6),
    "minContains": replace(_COUNT, since=19),
    "maxContains": replace(_COUNT, since=19),
    "minItems": _COUNT,
    "maxItems": _COUNT,
    "uniqueItems": Keyword("true or false", _is(bool)),
    "properties": MAP,
    "patternProperties": MAP,
    "additionalProperties": ONE,
    "unevaluatedProperties": replace(ONE, since=19),
    "propertyNames": replace(ONE, since=6),
    "required": Keyword("a list of key names", _is_names),
    "minProperties": _COUNT,
    "maxProperties": _COUNT,
    "dependencies": Keyword(
        "an object of schemas or of lists of key names",
        _is_map_of(lambda value: _is_names(value) or ONE.test(value)),
        until=7,
    ),
    "dependentRequired": Keyword("an object of lists of key names", _is_map_of(_is_names), 19),
    "dependentSchemas": replace(MAP, since=19),
    "allOf": LIST,
    "extends": replace(_SOME, until=3),
    "anyOf": LIST,
    "oneOf": LIST,
    "not": ONE,
    "if": replace(ONE, since=7),
    "then": replace(ONE, since=7),
    "else": replace(ONE, since=7),
    "$ref": _STRING,
    "$dynamicRef": replace(_STRING, since=20),
    "$recursiveRef": replace(_STRING, since=19, until=19),
}
_MAPS = {name for name, keyword in KEYWORDS.items() if keyword.test is MAP.test}
MAPS = frozenset({*_MAPS, "dependencies", "$defs", "definitions"})
"""Keywords that hold schemas by name."""
HOLDERS = frozenset(n for n, k in KEYWORDS.items() if k.test in (ONE.test, LIST.test, _SOME.test))
"""Keywords that hold a schema or a list of them."""


def escaped(key: str) -> str:
    """`key` as a step of a JSON pointer."""
    return key.replace("~", "~0").replace("/", "~1")


def subschemas(schema: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The schemas written directly inside `schema`, with their relative pointers."""
    for name, value in schema.items():
        if name in MAPS and isinstance(value, dict):
            inner = [(f"/{name}/{escaped(str(key))}", each) for key, each in value.items()]
        elif name in HOLDERS and isinstance(value, list):
            inner = [(f"/{name}/{i}", each) for i, each in enumerate(value)]
        else:
            inner = [(f"/{name}", value)] if name in HOLDERS else []
        yield from ((step, each) for step, each in inner if isinstance(each, dict))
