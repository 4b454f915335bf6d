"""Checking a value that the model wrote against its schema, in bounded time.

jsonschema does most of it. We replace the keywords that match patterns, since `re` can't be
interrupted and doesn't read ECMA's dialect, those that it checks in quadratic time, and those whose
meaning depends on the draft. Closed objects and exact numbers are checked on the normal form.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from decimal import Decimal
from functools import partial
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match

from masking.schema.budget import cached
from masking.schema.document import Schema, Subschema
from masking.schema.formats import conforms
from masking.schema.keywords import escaped
from masking.schema.patterns import pattern
from masking.schema.shapes import Array, Node, Object, Path, Shape, String, exact, identity

_SECONDS, _SECONDS_PER_BYTE = 0.5, 2e-5
_deadline: ContextVar[float] = ContextVar("deadline")
_Errors = Iterator[ValidationError]


def problem(schema: Subschema, value: Any) -> str | None:
    """Why `value` is invalid, or None. Raises TimeoutError rather than take long."""
    _deadline.set(time.thread_time() + _SECONDS + _SECONDS_PER_BYTE * len(json.dumps(value)))
    error = best_match(_Validator(schema).iter_errors(value))
    if error is None:
        return None
    message = error.message
    if len(message) > 300:  # It quotes the value, which may be a whole file.
        message = f"{message[:120]} ... {message[-160:]}"
    return f"at {pointer(error.absolute_path)}: {message}" if error.absolute_path else message


def pointer(path: Any) -> str:
    """Keys and indices as a JSON pointer."""
    return "".join(f"/{escaped(str(step))}" for step in path)


def _check_deadline() -> None:
    if time.thread_time() > _deadline.get():
        raise TimeoutError


def _search(source: str, text: str) -> bool:
    _check_deadline()
    return pattern(source).search(text)


def _all_of(validator: Any, schemas: list[Subschema], value: Any, _: Schema) -> _Errors:
    _check_deadline()  # Every `$ref` comes through here.
    for schema in schemas:
        yield from validator.descend(value, schema)


def _type(validator: Any, types: str | list[str], value: Any, schema: Schema) -> _Errors:
    names = [types] if isinstance(types, str) else types
    # Up to draft 4, an integer is written without a fraction: 2.0 is none.
    fraction = schema.draft <= 4 and isinstance(value, float)
    if not any(validator.is_type(value, n) and not (fraction and n == "integer") for n in names):
        yield ValidationError(f"{value!r} is not of type {', '.join(map(repr, names))}")


def _hashable(value: Any) -> Hashable:
    """A key that two values share if JSON Schema calls them equal."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(each)) for key, each in value.items())
    return ("array", *map(_hashable, value)) if isinstance(value, list) else identity(value)


def _repeats(items: list[Any]) -> bool:
    return len(set(map(_hashable, items))) < len(items)


def _unique(validator: Any, unique: bool, value: Any, _: Schema) -> _Errors:
    if unique and isinstance(value, list) and _repeats(value):
        yield ValidationError(f"{value!r} has non-unique elements")


@cached(256)
def _enumerated(schema: Schema) -> frozenset[Hashable]:
    return frozenset(map(_hashable, schema["enum"]))


def _enum(validator: Any, values: list[Any], value: Any, schema: Schema) -> _Errors:
    if _hashable(value) not in _enumerated(schema):
        yield ValidationError(f"{value!r} is not one of {values!r}")


def _pattern(validator: Any, source: str, value: Any, _: Schema) -> _Errors:
    if isinstance(value, str) and not _search(source, value):
        yield ValidationError(f"{value!r} does not match {source!r}")


def _format(validator: Any, name: str, value: Any, _: Schema) -> _Errors:
    if isinstance(value, str) and not conforms(value, name):
        yield ValidationError(f"{value!r} is not a {name!r}")


def _multiple_of(validator: Any, step: float, value: Any, _: Schema) -> _Errors:
    if type(value) in (int, float) and (abs(value) == math.inf or exact(value) % exact(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern_properties(validator: Any, schemas: Any, value: Any, _: Schema) -> _Errors:
    for key in value if isinstance(value, dict) else ():
        for source, schema in schemas.items():
            if _search(source, key):
                yield from validator.descend(value[key], schema, path=key)


def _additional(validator: Any, others: Subschema, value: Any, schema: Schema) -> _Errors:
    if isinstance(value, dict):
        yield from _remaining(validator, others, value, _declared(schema, value))


def _unevaluated(
    kind: type, validator: Any, others: Subschema, value: Any, schema: Schema
) -> _Errors:
    if isinstance(value, kind):
        yield from _remaining(validator, others, value, _evaluated(validator, schema, value))


def _steps(value: Any) -> Any:
    """The keys of an object, or the indices of an array."""
    return value if isinstance(value, dict) else range(len(value))


def _remaining(validator: Any, others: Subschema, value: Any, done: set[Any]) -> _Errors:
    for step in _steps(value):
        if step not in done and others is False:
            keyed = isinstance(step, str)
            yield ValidationError(f"{step!r} is not an allowed {'key' if keyed else 'index'}")
        elif step not in done:
            yield from validator.descend(value[step], others, path=step)


def _declared(schema: Schema, value: dict[str, Any]) -> set[str]:
    names, sources = schema.get("properties", ()), schema.get("patternProperties", ())
    return {key for key in value if key in names or any(_search(s, key) for s in sources)}


def _evaluated(validator: Any, schema: Schema, value: Any) -> set[Any]:
    """The keys or indices that count as evaluated for `unevaluatedProperties` or `-Items`."""

    def passes(inner: Subschema, tested: Any = value) -> bool:
        return next(validator.descend(tested, inner), None) is None

    keyed = isinstance(value, dict)
    if ("additionalProperties" if keyed else "items") in schema:
        return set(_steps(value))
    applied = [inner for name in ("allOf", "anyOf", "oneOf") for inner in schema.get(name, ())]
    if "if" in schema:
        applied += [schema["if"], schema.get("then" if passes(schema["if"]) else "else")]
    steps: set[Any] = set(range(len(schema.get("prefixItems", ()))))
    if keyed:
        steps = _declared(schema, value)
        applied += [s for key, s in schema.get("dependentSchemas", {}).items() if key in value]
    elif "contains" in schema and schema.draft >= 20:
        steps |= {i for i, item in enumerate(value) if passes(schema["contains"], item)}
    for inner in applied:
        if isinstance(inner, Schema) and passes(inner):
            every = ("unevaluatedProperties" if keyed else "unevaluatedItems") in inner
            steps |= set(_steps(value)) if every else _evaluated(validator, inner, value)
    return steps


_Validator: Any = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "allOf": _all_of,
        "type": _type,
        "enum": _enum,
        "uniqueItems": _unique,
        "unevaluatedItems": partial(_unevaluated, list),
        "pattern": _pattern,
        "format": _format,
        "multipleOf": _multiple_of,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional,
        "unevaluatedProperties": partial(_unevaluated, dict),
    },
)


def unlisted_key(root: Node, arguments: dict[str, Any]) -> Path | None:
    """The path to a key that a closed object doesn't list, in otherwise valid `arguments`.

    It is empty if each key is listed, but by different branches. None means that all is well.
    """
    return _Walk().node(root, arguments, branching=False)


def fits(nodes: list[Node], value: Any) -> bool:
    """Whether one of `nodes` allows the value."""
    return any(_Walk().node(node, value, branching=True) is None for node in nodes)


class _Walk:
    """Matches a value against the normal form, and returns the path to a mismatch or None.

    Unless `branching`, it tests only keys. In a valid value, the rest matters only to tell a
    union's branches apart.
    """

    def __init__(self) -> None:
        self.known: dict[tuple[Node, int, bool], Path | None] = {}

    def node(self, node: Node, value: Any, branching: bool) -> Path | None:
        nested = isinstance(value, dict | list)
        if node.free or (node.shapes and not nested and not branching):
            return None
        key = (node, id(value), branching)
        if key not in self.known:
            branching |= sum(isinstance(shape, Array | Object) for shape in node.shapes) > 1
            self.known[key] = _best([self.shape(s, value, branching) for s in node.shapes])
        return self.known[key]

    def shape(self, shape: Shape, value: Any, branching: bool) -> Path | None:
        if isinstance(shape, Object):
            if not isinstance(value, dict) or not shape.required <= value.keys():
                return ()
            members: Any = ((key, shape.values(key), each) for key, each in value.items())
        elif isinstance(shape, Array):
            if not isinstance(value, list) or (branching and shape.unique and _repeats(value)):
                return ()
            wanted, count = ([shape.wanted[0]], shape.wanted[1]) if shape.wanted else ([], 0)
            hits = (self.node(node, each, True) is None for node in wanted for each in value)
            if branching and sum(hits) < count:
                return ()
            members = ((i, [shape.item(i), *wanted], each) for i, each in enumerate(value))
        else:
            return None if shape.admits(value) else ()
        for step, nodes, each in members:
            path = _best([self.node(node, each, branching) for node in nodes])
            if path is not None:
                # A listed key with a wrong value only says that this is the wrong branch.
                return (step, *path) if path or not any(n.shapes for n in nodes) else ()
        return None if shape.low <= len(value) <= shape.high else ()


def _best(paths: list[Path | None]) -> Path | None:
    """None if one branch fits, or else the failure of the branch that got furthest."""
    failures = [path for path in paths if path is not None]
    return max(failures, key=len, default=()) if len(failures) == len(paths) else None


def keep_digits(nodes: list[Node], value: Any, written: Any) -> Any:
    """Replace each float that lost digits by its text, where the schema takes numeric strings.

    Args:
        nodes: the schemas of `value`, such as that of a `Decimal` parameter.
        written: the same value, with each float as the text that it was read from.
    """
    shapes = [shape for node in nodes if not node.free for shape in node.shapes]
    if not shapes:
        return value
    if isinstance(value, dict):
        return {
            key: keep_digits(Node(shapes).at(key), each, written[key])
            for key, each in value.items()
        }
    if isinstance(value, list):
        return [keep_digits(Node(shapes).at(i), each, written[i]) for i, each in enumerate(value)]
    if isinstance(value, float):
        numeric = [s for s in shapes if isinstance(s, String) and not s.admits("a")]
        for text in _exact_spellings(value, written) if numeric else ():
            if any(shape.admits(text) for shape in numeric):
                return text
    return value


def _exact_spellings(value: float, written: str) -> Iterator[str]:
    """If `value` lost digits: `written`, then the same with no exponent, for pydantic 2.12."""
    exponent = written.lower().partition("e")[2]
    if len(exponent) < 9 and Decimal(written) != Decimal(repr(value)):  # Decimal has limits too.
        yield written
        if 0 < len(exponent) < 5:
            yield f"{Decimal(written):f}"
