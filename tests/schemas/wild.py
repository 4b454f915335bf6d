"""Any combination of keywords, over so few keys and values that random ones are often valid."""

KEYS = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, 3, 6, -1, 1.5, "", "a", "b", "ab", "ba", "é"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def value(rng, depth=2):
    kind = rng.random() if depth else 0
    if kind < 0.4:
        return rng.choice(SCALARS)
    if kind < 0.6:
        return [value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: value(rng, depth - 1) for key in rng.sample([*KEYS, "z"], rng.randrange(4))}


def schema(rng, depth=3):
    if rng.random() < 0.07:
        return rng.random() < 0.6

    def inner():
        return schema(rng, depth - 1)

    def child():
        return {"$ref": "#"} if rng.random() < 0.1 else inner()

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    def several(make=inner):
        return [make() for _ in range(rng.randint(1, 3))]

    def one_of(*options):
        return lambda: rng.choice(options)

    counts = [
        f"{end}{noun}" for end in ("min", "max") for noun in ("Length", "Items", "Properties")
    ]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    plain = {
        "enum": lambda: several(lambda: value(rng, 1)),
        "const": lambda: value(rng, 1),
        "pattern": one_of("^a", "b$", "^(?!ab)", "^[ab]+$", "(a|b)\\1"),
        "multipleOf": one_of(2, 3, 0.5),
        "uniqueItems": one_of(True),
        "required": keys,
        "dependentRequired": lambda: {rng.choice(KEYS): keys()},
        **dict.fromkeys(counts, one_of(0, 1, 2)),
        **dict.fromkeys(bounds, one_of(0, 1, 1.5, 3)),
    }
    children = [
        "items",
        "contains",
        "additionalProperties",
        "unevaluatedProperties",
        "unevaluatedItems",
    ]
    nested = {
        "properties": lambda: {key: child() for key in keys()},
        "patternProperties": lambda: {p: child() for p in rng.sample(["^a", "b", "^.$"], 2)},
        "dependentSchemas": lambda: {rng.choice(KEYS): inner()},
        "prefixItems": lambda: several(child),
        **dict.fromkeys(children, child),
        **dict.fromkeys(["not", "if", "propertyNames"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], several),
    }
    names = rng.sample(list(plain), rng.randrange(3))
    if depth:
        names += rng.sample([*nested, "properties", "oneOf", "if"], rng.randrange(3))
    result = {name: (plain | nested)[name]() for name in names}
    if "if" in result:
        result |= {name: inner() for name in rng.sample(["then", "else"], rng.randint(1, 2))}
    if rng.random() < 0.5:
        result["type"] = rng.choice([rng.choice(TYPES), "object", rng.sample(TYPES, 3)])
    return result
