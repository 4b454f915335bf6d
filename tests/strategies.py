"""Hypothesis strategies for schemas, catalogs and values. None of them uses our schema code."""

import math

from hypothesis import assume
from hypothesis import strategies as st
from jsonschema import Draft202012Validator, validators

KEYS = ["a", "ab", "b", "url", "name", "clé", 'q"t', "x y", "a/b", "日本"]
NAMES = ["go", "go_on", "browser_open", "browser_close", "shell_run", "fs.read-all", "météo"]
PATTERNS = [r"^[a-z]{2,4}$", r"^\d+(\.\d+)?$", "ab", r"^(?:N|S)\w*-", r'^["\\/]+$', "é|x$"]
FORMATS = {
    "date": st.dates().map(str),
    "date-time": st.datetimes().map(lambda moment: f"{moment.isoformat()}+05:30"),
    "uuid": st.uuids().map(str),
    "ipv4": st.ip_addresses(v=4).map(str),
    "ipv6": st.ip_addresses(v=6).map(lambda address: str(address).partition("%")[0]),
    "email": st.sampled_from(["a@b.co", "first.last+tag@mail.example.org"]),
    "uri": st.sampled_from(["https://example.com/a%20b?q=1#top", "urn:isbn:0451450523"]),
}
_LETTERS = st.sampled_from('ab Z"\\/\n\t\x01\x7fé日😀<>{},:') | st.characters(codec="utf-8")
_AWKWARD = st.sampled_from(["</tool_call>", "<think>", "<|im_end|>", "1e999", '"}}\n'])
texts = st.text(_LETTERS, max_size=6) | _AWKWARD
floats = st.sampled_from([1e-07, 1e20, -0.0, 1.0, 5e-324]) | st.floats(-1e300, 1e300)
scalars = st.none() | st.booleans() | st.integers(-(2**64), 2**64) | floats | texts
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)


def validator(schema):
    """Plain jsonschema for the schema's own draft, with formats asserted."""
    kind = validators.validator_for(schema, default=Draft202012Validator)
    return kind(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)


def _keywords(fixed, **optional):
    return st.fixed_dictionaries({k: st.just(v) for k, v in fixed.items()}, optional=optional)


_LOW, _HIGH = st.integers(-20, 3), st.integers(10, 1200)
_LEAVES = st.one_of(
    st.sampled_from([{"type": name} for name in ("string", "integer", "number", "boolean")]),
    st.sampled_from([{"type": ["string", "null"]}, {"type": "object"}, {}, True]),
    _keywords(
        {"type": "integer"}, minimum=_LOW, exclusiveMaximum=_HIGH, multipleOf=st.integers(2, 6)
    ),
    _keywords(
        {"type": "number"}, exclusiveMinimum=_LOW | st.floats(-2, 2), maximum=st.floats(3, 99)
    ),
    _keywords({"type": "string"}, minLength=st.integers(0, 2), maxLength=st.integers(2, 9)),
    st.sampled_from([{"type": "string", "pattern": pattern} for pattern in PATTERNS]),
    st.sampled_from([{"type": "string", "format": name} for name in FORMATS]),
    st.lists(scalars, min_size=1, max_size=3).map(lambda members: {"enum": members}),
    values.map(lambda value: {"const": value}),
    st.just({"type": "array", "items": {"enum": ["s", "m", 1]}, "uniqueItems": True}),
    st.sampled_from([{"$ref": "#/$defs/tree"}, {"$ref": "#/$defs/size", "maximum": 9}]),
)
_DEFS = {
    "size": {"type": "integer", "minimum": 0},
    "tree": {
        "type": "object",
        "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    },
}


@st.composite
def _objects(draw, inner, keys=KEYS):
    properties = draw(st.dictionaries(st.sampled_from(keys), inner, min_size=1, max_size=4))
    required = [key for key in properties if draw(st.booleans())]
    others = draw(st.sampled_from([None, None, None, False, {"type": "integer"}]))
    schema = {"type": "object", "properties": properties, "required": required}
    return schema if others is None else {**schema, "additionalProperties": others}


def _tagged(tag, schema):
    properties = {**schema["properties"], "kind": {"const": tag}}
    return {**schema, "properties": properties, "required": [*schema["required"], "kind"]}


def _open(schema):
    return {key: value for key, value in schema.items() if key != "additionalProperties"}


def _containers(inner):
    objects = _objects(inner)
    array, mapping = {"type": "array"}, {"type": "object"}
    bounds = _keywords(array, minItems=st.integers(0, 2), maxItems=st.sampled_from([2, 3, 500]))
    return st.one_of(
        objects,
        st.builds(lambda base, items: {**base, "items": items}, bounds, inner),
        st.builds(lambda a, b: {**array, "prefixItems": [a, b], "items": False}, inner, inner),
        st.builds(lambda a, b: {"anyOf": [a, b]}, inner, inner),
        st.builds(lambda a, b: {"oneOf": [_tagged("a", a), _tagged("b", b)]}, objects, objects),
        st.builds(
            lambda a, b: {"allOf": [_open(a), _open(b)]},
            _objects(inner, KEYS[:5]),
            _objects(inner, KEYS[5:]),
        ),
        inner.map(
            lambda a: {**mapping, "propertyNames": {"pattern": "^k"}, "additionalProperties": a}
        ),
        inner.map(
            lambda a: {**mapping, "patternProperties": {"^k": a}, "additionalProperties": False}
        ),
    )


def schemas():
    """Schemas for a tool's arguments, as generators write them. Each has a valid value."""
    inner = st.recursive(_LEAVES, _containers, max_leaves=3)
    return _objects(inner).map(lambda schema: {**schema, "$defs": _DEFS})


def catalogs():
    """Lists of tools in OpenAI's Chat shape."""

    def tool(name, schema):
        function = {"name": name, "description": f"Runs {name}.", "parameters": schema}
        return {"type": "function", "function": function}

    named = st.dictionaries(st.sampled_from(NAMES), schemas(), min_size=1, max_size=3)
    return named.map(lambda by_name: [tool(*item) for item in by_name.items()])


@st.composite
def arguments(draw, schema):
    """Valid values for `schema`, with shuffled keys, and none that a closed object refuses."""
    check = validator(schema)
    for _ in range(5):
        value = _value(draw, {"type": "object", **schema}, schema, 0)
        if check.is_valid(value):
            return value
    return assume(False)


def _merged(draw, schema, root):
    """One branch of `schema`, with no subschema left that applies to the same value."""
    schema = dict(schema) if isinstance(schema, dict) else {}
    parts = list(schema.pop("allOf", []))
    parts += [draw(st.sampled_from(schema.pop(k))) for k in ("anyOf", "oneOf") if k in schema]
    if "$ref" in schema:
        _, table, name = schema.pop("$ref").split("/")
        parts.append(root[table][name])
    for part in (_merged(draw, part, root) for part in parts):
        properties = {**part.get("properties", {}), **schema.get("properties", {})}
        required = [*part.get("required", []), *schema.get("required", [])]
        schema = {**part, **schema, "required": required}
        schema |= {"properties": properties} if properties else {}
    return schema


def _value(draw, schema, root, depth):
    schema = _merged(draw, schema, root)
    if "const" in schema or "enum" in schema:
        return _shuffled(draw, draw(st.sampled_from(schema.get("enum") or [schema["const"]])))
    kind = schema.get("type", "object" if "properties" in schema else None)
    kind = draw(st.sampled_from(kind)) if isinstance(kind, list) else kind
    if kind == "object":
        members = _members(draw, schema, depth)
        return _shuffled(draw, {k: _value(draw, s, root, depth + 1) for k, s in members.items()})
    if kind == "array":
        prefix, rest, least = (
            schema.get("prefixItems", []),
            schema.get("items"),
            schema.get("minItems", 0),
        )
        most = len(prefix) if rest is False else min(schema.get("maxItems", 3), 3 * (depth < 4))
        items = [*prefix, *[rest] * 9][: draw(st.integers(least, max(least, most)))]
        return [_value(draw, item, root, depth + 1) for item in items]
    if kind in ("integer", "number"):
        return draw(_numbers(schema, kind))
    simple = {"string": _strings(schema), "boolean": st.booleans(), "null": st.none()}
    return draw(simple.get(kind, values))


def _members(draw, schema, depth):
    properties, required = schema.get("properties", {}), schema.get("required", [])
    keys = [
        k for k in properties if properties[k] is not False and depth < 5 and draw(st.booleans())
    ]
    keys += [
        *required,
        *(k for key in keys for k in schema.get("dependentRequired", {}).get(key, [])),
    ]
    others = schema.get("additionalProperties", not properties and depth > 0)
    others = schema.get("patternProperties", {}).get("^k", others)
    if others is not False:
        keys += [
            "k" + key for key in draw(st.lists(texts, max_size=2)) if "k" + key not in properties
        ]
    return {key: properties.get(key, others) for key in keys}


def _shuffled(draw, value):
    return dict(draw(st.permutations(list(value.items())))) if isinstance(value, dict) else value


def _numbers(schema, kind):
    most = 10**15 - 1 if "multipleOf" in schema else 2**64  # See docs/reference/schemas.md.
    low = schema.get("minimum", schema.get("exclusiveMinimum", -most))
    high = schema.get("maximum", schema.get("exclusiveMaximum", most))
    step = schema.get("multipleOf", 1)
    first = math.floor(low / step) + 1 if "exclusiveMinimum" in schema else math.ceil(low / step)
    last = math.ceil(high / step) - 1 if "exclusiveMaximum" in schema else math.floor(high / step)
    whole = st.integers(first, last).map(lambda n: n * step)
    if kind == "integer":
        return whole
    within = st.floats(float(low), float(high), exclude_min="exclusiveMinimum" in schema)
    return whole | (floats if high - low == 2**65 else within)


def _strings(schema):
    if "pattern" in schema:
        # Python's shorthands and `$` take more than ECMA's do beyond this alphabet.
        alphabet = st.characters(min_codepoint=0x20, max_codepoint=0x7E)
        extra = st.just("é") if "é" in schema["pattern"] else st.nothing()
        return st.from_regex(schema["pattern"], alphabet=alphabet | extra).filter(str.isprintable)
    if schema.get("format") in FORMATS:
        return FORMATS[schema["format"]]
    if "minLength" in schema or "maxLength" in schema:
        least = schema.get("minLength", 0)
        return st.text(
            _LETTERS, min_size=least, max_size=min(schema.get("maxLength", 99), least + 9)
        )
    return texts
