"""Reading a schema of any draft into one dialect, with its references followed."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeAlias

from masking.schema.keywords import HOLDERS, KEYWORDS, MAPS, escaped
from masking.schema.limits import MAX_DEPTH, BadSchema, explodes, too_deep
from masking.schema.patterns import pattern
from masking.schema.references import References, Site, hides_siblings

_MAX_APPLIED = 20_000
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


class Schema(dict[str, Any]):
    """A schema in draft 2020-12, without annotations.

    The target of a `$ref` stands in `allOf` itself, so schemas form a graph that may have cycles,
    and are compared by identity.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, pointer: str, keywords: dict[str, Any] | None = None) -> None:
        super().__init__(keywords or {})
        self.pointer = pointer
        self.spelled: dict[str, str] = {}
        """The document's own name for each keyword that was renamed."""

    def __repr__(self) -> str:
        return f"the schema at {self.pointer or '/'}"

    def applied(self) -> Iterator[Schema]:
        """The subschemas that apply to the same value as this one."""
        lists = [*self.get("allOf", ()), *self.get("anyOf", ()), *self.get("oneOf", ())]
        singles = map(self.get, ("not", "if", "then", "else"))
        for inner in (*lists, *singles, *self.get("dependentSchemas", {}).values()):
            if isinstance(inner, Schema):
                yield inner


Subschema: TypeAlias = Schema | bool
_Scope: TypeAlias = dict[str, Site]
"""The outermost dynamic anchor of each name, on the way to a schema."""


def read(document: str) -> Subschema:
    """The root schema of a JSON text. Raises BadSchema if it is invalid or past a limit."""
    reader = _Reader(json.loads(document))
    root = reader.schema(reader.root, {})
    while reader.pending:
        reader.fill(*reader.pending.pop())
    costs: dict[Schema, int | None] = {}
    for schema in reader.schemas.values():
        _cost(schema, costs, 0)
    return root


def _cost(schema: Schema, costs: dict[Schema, int | None], depth: int) -> int:
    """How many schemas validation applies to one value, which is endless in a `$ref` loop."""
    if schema not in costs:
        if depth > 2 * MAX_DEPTH:  # A level may be a subschema and the target of its `$ref`.
            raise too_deep()
        costs[schema] = None
        costs[schema] = 1 + sum(_cost(inner, costs, depth + 1) for inner in schema.applied())
    cost = costs[schema]
    if cost is None:
        raise BadSchema(
            schema.pointer,
            "a $ref loop comes back without entering an object or an array. Break the loop.",
        )
    if cost > _MAX_APPLIED:
        raise explodes()
    return cost


class _Reader:
    def __init__(self, document: Any) -> None:
        self.root = Site(None, "").inner("", document)
        self.schemas: dict[object, Schema] = {}
        self.pending: list[tuple[Schema, Site, _Scope]] = []

    @cached_property
    def references(self) -> References:
        return References(self.root)

    def schema(self, site: Site, scope: _Scope) -> Subschema:
        """The schema at `site`, which is filled in later, as it may lead back to itself."""
        if isinstance(site.value, bool):
            return site.value
        if not isinstance(site.value, dict):
            raise _unexpected(site.pointer, site.value, "a schema")
        if site.base != self.root.base or "references" in vars(self):
            outermost = self.references.dynamic.get(self.root.base, {})
            scope = self.references.dynamic.get(site.base, {}) | scope | outermost
        key = (id(site.value), *(id(s.value) for s in scope.values() if s.base != self.root.base))
        if key not in self.schemas:
            if len(self.schemas) > 10 * _MAX_APPLIED:
                raise explodes()
            self.schemas[key] = Schema(site.pointer)
            self.pending.append((self.schemas[key], site, scope))
        return self.schemas[key]

    def fill(self, schema: Schema, site: Site, scope: _Scope) -> None:
        targets = []
        for name in ["$ref"] if hides_siblings(site.value, site.draft) else site.value:
            keyword = KEYWORDS.get(name)
            if not keyword or (site.draft and not keyword.since <= site.draft <= keyword.until):
                continue
            value = site.value[name]
            if not keyword.test(value):
                raise _unexpected(f"{site.pointer}/{name}", value, keyword.expected)
            if name in _REFERENCES:
                targets.append(self.schema(self.target(site, name, scope), scope))
            else:
                schema[name] = self.value(site, name, scope)
        if targets:
            schema["allOf"] = targets + schema.get("allOf", [])
        _check_patterns(schema)
        _upgrade(schema)
        if site.value.get("nullable") is True and not site.draft:  # No draft has this keyword.
            _allow_null(schema)

    def target(self, site: Site, keyword: str, scope: _Scope) -> Site:
        target = self.references.resolve(site, keyword)
        anchor = site.value[keyword].partition("#")[2]
        if keyword != "$ref" and anchor in self.references.dynamic.get(target.base, {}):
            return (scope | self.references.dynamic.get(self.root.base, {})).get(anchor, target)
        return target

    def value(self, site: Site, name: str, scope: _Scope) -> Any:
        """A keyword's value, with a Schema for each schema in it."""

        def inner(step: str, value: Any) -> Subschema:
            return self.schema(site.inner(f"/{name}{step}", value), scope)

        value = site.value[name]
        if name in MAPS:
            return {
                key: each
                if name == "dependencies" and isinstance(each, list)
                else inner(f"/{escaped(key)}", each)
                for key, each in value.items()
            }
        if name in HOLDERS and isinstance(value, list):
            return [inner(f"/{i}", each) for i, each in enumerate(value)]
        return inner("", value) if name in HOLDERS else value


def _unexpected(pointer: str, value: Any, expected: str) -> BadSchema:
    return BadSchema(pointer, f"{reprlib.repr(value)} is invalid. Write {expected}.")


def _check_patterns(schema: Schema) -> None:
    sources = [("patternProperties", source) for source in schema.get("patternProperties", ())]
    for name, source in sources + ([("pattern", schema["pattern"])] if "pattern" in schema else []):
        try:
            pattern(source)
        except ValueError as error:
            raise BadSchema(
                f"{schema.pointer}/{name}",
                f"{reprlib.repr(source)} is no usable regular expression: {error}. Correct it.",
            ) from None


def _upgrade(schema: Schema) -> None:
    """Respell the keywords of older drafts."""
    more = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        schema.spelled |= {"prefixItems": "items", "items": "additionalItems"}
        if more is not None:
            schema["items"] = more
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    for key, needs in schema.pop("dependencies", {}).items():
        name = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
        schema[name] = {**schema.get(name, {}), key: needs}
        schema.spelled[name] = "dependencies"


def _allow_null(schema: Schema) -> None:
    """OpenAPI's `nullable`, as its writers mean it: null, or what the rest says."""
    rest = Schema(schema.pointer, schema)
    rest.spelled = schema.spelled
    schema.clear()
    schema["anyOf"] = [rest, Schema(schema.pointer, {"type": "null"})]
