"""Reading a schema of any draft as draft 2020-12, within size limits. No `$ref` is fetched."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote, urldefrag, urljoin

from masking.schema.budget import Budget, spend
from masking.schema.keywords import DRAFTS, HOLDERS, KEYWORDS, MAPS, escaped, subschemas
from masking.schema.patterns import pattern

MAX_BYTES = 1 << 20
MAX_DEPTH = 64
MAX_NESTING = 256
"""Levels of any arrays and objects, as in a `default`. Many more overflow Python's stack."""
_MAX_APPLIED = 20_000
_STEPS = 600_000  # Of a `Budget`. The largest real schema that we know takes 260,000.
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


class BadSchema(Exception):
    """A schema is invalid or past a limit. The catalog adds the tool and the file."""

    def __init__(self, pointer: str, message: str) -> None:
        super().__init__(f"at {pointer}, {message}" if pointer else message)


def too_deep() -> BadSchema:
    return BadSchema("", f"it nests deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def explodes() -> BadSchema:
    return BadSchema(
        "", "its expansion explodes. Use fewer levels of $ref, allOf, anyOf and oneOf."
    )


def too_costly() -> BadSchema:
    return BadSchema("", "it takes too long to read. Use fewer or simpler subschemas and patterns.")


class Schema(dict[str, Any]):
    """A schema in draft 2020-12, without annotations.

    The target of a `$ref` stands in `allOf` itself, so schemas form a graph that may have cycles,
    and are compared by identity.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(
        self, pointer: str, keywords: dict[str, Any] | None = None, draft: int | None = None
    ) -> None:
        super().__init__(keywords or {})
        self.pointer = pointer
        self.draft = draft or 20
        """The draft that it was written in. A few keywords mean something else in older ones."""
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
_Scope: TypeAlias = dict[str, "_Site"]
"""The outermost dynamic anchor of each name, on the way to a schema."""


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r:.60}")
    return dict(value)


# Checking for cycles doubles the time. Without the check, a cycle raises RecursionError.
_encode = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_as_dict
).encode


def serialised(document: Any) -> str:
    """The document as JSON, if it is within the limits."""
    try:
        text = _encode(document)
        deep = text.count("{") > MAX_DEPTH or text.count("[") > MAX_NESTING - MAX_DEPTH
        plain = json.loads(text) if deep and len(text) <= MAX_BYTES else None
    except RecursionError:
        raise BadSchema(
            "", f"it holds itself, or nests deeper than the limit of {MAX_DEPTH} levels. Use $ref."
        ) from None
    except (TypeError, ValueError) as error:
        raise BadSchema("", f"it isn't JSON: {error}. Use plain JSON values.") from None
    if len(text) > MAX_BYTES // 4 and len(text.encode(errors="replace")) > MAX_BYTES:
        raise BadSchema("", "it is larger than the limit of 1 MB. Shorten it, or split the tool.")
    if isinstance(plain, dict) and nests_deeper(plain, MAX_DEPTH, _subschemas):
        raise too_deep()
    if isinstance(plain, dict | list) and nests_deeper(plain, MAX_NESTING):
        raise BadSchema(
            "", f"a value in it nests deeper than the limit of {MAX_NESTING} levels. Flatten it."
        )
    return text


def _subschemas(schema: Any) -> Iterable[Any]:
    return (inner for _, inner in subschemas(schema))


def _containers(value: Any) -> Iterable[Any]:
    inner = value.values() if isinstance(value, dict) else value
    return (each for each in inner if isinstance(each, dict | list))


def nests_deeper(
    root: Any, limit: int, children: Callable[[Any], Iterable[Any]] = _containers
) -> bool:
    """Whether more than `limit` levels lie below `root`: by default, of arrays and objects."""
    level = [root]
    for _ in range(limit + 1):
        if not (level := [child for each in level for child in children(each)]):
            return False
    return True


def read(document: str) -> Subschema:
    """The root schema of a JSON text. Raises BadSchema if it is invalid or past a limit."""
    reader = _Reader(json.loads(document))
    with Budget(_STEPS, too_costly):
        root = reader.schema(reader.root, {})
        while reader.pending:
            reader.fill(*reader.pending.pop())
    costs: dict[Schema, int | None] = {}
    for schema in reader.schemas.values():
        _cost(schema, costs, 0)
    return root


def _cost(schema: Schema, costs: dict[Schema, int | None], depth: int) -> int:
    """Count the subschemas that apply to one value. Raises for a `$ref` loop, or for too many."""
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
        self.root = _Site(None, "").inner("", document)
        self.schemas: dict[object, Schema] = {}
        self.pending: list[tuple[Schema, _Site, _Scope]] = []

    @cached_property
    def references(self) -> _References:
        return _References(self.root)

    def schema(self, site: _Site, scope: _Scope) -> Subschema:
        """The schema at `site`. It is empty until `fill`, so that a `$ref` can lead back to it."""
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
            self.schemas[key] = Schema(site.pointer, draft=site.draft)
            self.pending.append((self.schemas[key], site, scope))
        return self.schemas[key]

    def fill(self, schema: Schema, site: _Site, scope: _Scope) -> None:
        spend(10 + len(site.value))
        targets = []
        for name in ["$ref"] if _hides_siblings(site.value, site.draft) else site.value:
            keyword = KEYWORDS.get(name)
            if not keyword or not keyword.counts_in(site.draft):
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

    def target(self, site: _Site, keyword: str, scope: _Scope) -> _Site:
        target = self.references.resolve(site, keyword)
        anchor = site.value[keyword].partition("#")[2]
        if keyword != "$ref" and anchor in self.references.dynamic.get(target.base, {}):
            return (scope | self.references.dynamic.get(self.root.base, {})).get(anchor, target)
        return target

    def value(self, site: _Site, name: str, scope: _Scope) -> Any:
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
    """Rewrite the keywords of older drafts as those of 2020-12."""
    if "divisibleBy" in schema:
        schema["multipleOf"] = schema.pop("divisibleBy")
        schema.spelled["multipleOf"] = "divisibleBy"
    if "disallow" in schema:
        types = Schema(schema.pointer, {"type": schema.pop("disallow")}, schema.draft)
        schema["not"], schema.spelled["not"] = types, "disallow"
    if (bases := schema.pop("extends", None)) is not None:
        schema["allOf"] = schema.get("allOf", []) + (bases if isinstance(bases, list) else [bases])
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
    """Rewrite OpenAPI's `nullable: true` as an `anyOf` of the rest of the schema and null."""
    rest = Schema(schema.pointer, schema)
    rest.spelled = schema.spelled
    schema.clear()
    schema["anyOf"] = [rest, Schema(schema.pointer, {"type": "null"})]


class _Site(NamedTuple):
    """A raw subschema with its location: its JSON pointer, base URI and draft."""

    value: Any
    pointer: str
    base: str = "schema://document/"
    """The URI that references are relative to."""
    draft: int | None = None

    def inner(self, step: str, value: Any) -> _Site:
        """The site of `value`, which stands at the relative pointer `step`."""
        base, draft = self.base, self.draft
        if isinstance(value, dict):
            if isinstance(declared := value.get("$schema"), str):
                draft = next((n for name, n in DRAFTS.items() if name in declared), draft)
            if identifier := _identifier(value, draft):
                base = _join(base, identifier)[0]
        return _Site(value, self.pointer + step, base, draft)


def _hides_siblings(schema: dict[str, Any], draft: int | None) -> bool:
    """Up to draft 7, the keywords beside a `$ref` mean nothing."""
    return draft is not None and draft <= 7 and "$ref" in schema


def _identifier(schema: dict[str, Any], draft: int | None) -> str:
    is_old = draft <= 4 if draft else "$id" not in schema
    identifier = schema.get("id" if is_old else "$id")
    # With `$schema`, the id counts even beside a `$ref`, so that documents can be embedded.
    hidden = _hides_siblings(schema, draft) and "$schema" not in schema
    return identifier if isinstance(identifier, str) and not hidden else ""


def _join(base: str, reference: str) -> tuple[str, str]:
    """The URI of the resource that `reference` names, and the fragment."""
    if reference.startswith("#"):
        return base, unquote(reference[1:])
    try:
        # `urljoin` resolves only in the schemes that it knows.
        uri, fragment = urldefrag(urljoin(base.replace("schema://", "ftp://"), reference))
    except ValueError:
        return reference, ""
    return uri.replace("ftp://document/", "schema://document/"), unquote(fragment)


class _References:
    """The resources and anchors of one document."""

    def __init__(self, root: _Site) -> None:
        self._named: dict[tuple[str, str], _Site] = {}
        self.dynamic: dict[str, dict[str, _Site]] = {}
        """The dynamic anchors of each resource, by name. That of `$recursiveAnchor` is empty."""
        self._root = root
        self._index(root)

    def _index(self, site: _Site) -> None:
        self._named.setdefault((site.base, ""), site)
        if not isinstance(site.value, dict):
            return
        dynamic = "" if site.value.get("$recursiveAnchor") is True else None
        dynamic = site.value.get("$dynamicAnchor", dynamic)
        if isinstance(dynamic, str):
            self.dynamic.setdefault(site.base, {})[dynamic] = site
        old_style = _identifier(site.value, site.draft).partition("#")[2]
        for anchor in (site.value.get("$anchor"), dynamic, old_style):
            if isinstance(anchor, str):
                self._named.setdefault((site.base, anchor), site)
        for step, inner in subschemas(site.value):
            self._index(site.inner(step, inner))

    def resolve(self, site: _Site, keyword: str) -> _Site:
        """The target of the reference under `keyword`."""
        reference, pointer = site.value[keyword], f"{site.pointer}/{keyword}"
        uri, fragment = _join(site.base, reference)
        if (uri, "") not in self._named and not self._add_metaschema(uri, pointer):
            raise BadSchema(
                pointer,
                f"{reference!r} is outside the schema, and a $ref is never fetched. "
                "Copy its target into $defs.",
            )
        if fragment.startswith("/"):
            target = _follow(self._named[uri, ""], fragment)
            if target is None and reference.startswith("#"):
                # Generators put an `id` on every subschema, and still point from the top.
                target = _follow(self._root, fragment)
        else:
            target = self._named.get((uri, fragment))
        if target is None:
            raise BadSchema(pointer, f"{reference!r} points to nothing. Define it, or correct it.")
        return target

    def _add_metaschema(self, uri: str, pointer: str) -> bool:
        """The drafts' own metaschemas come with jsonschema, so they need no fetching."""
        from jsonschema_specifications import REGISTRY

        if uri in REGISTRY:
            self._index(_Site(None, pointer, uri).inner("", REGISTRY.contents(uri)))
        return (uri, "") in self._named


def _follow(site: _Site, pointer: str) -> _Site | None:
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(site.value, dict) and key in site.value:
            site = site.inner(f"/{step}", site.value[key])
        elif isinstance(site.value, list) and key.isdecimal() and int(key) < len(site.value):
            site = site.inner(f"/{step}", site.value[int(key)])
        else:
            return None
    return site
