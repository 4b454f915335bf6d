"""`unevaluatedProperties` and `unevaluatedItems`: for what no other subschema speaks of."""

from collections.abc import Sequence
from dataclasses import replace

from masking.schema.document import Schema
from masking.schema.patterns import pattern
from masking.schema.shapes import Place
from masking.schema.sketches import ArraySketch, Items, Keys, ObjectSketch, Sketch, relaxing


def apply(sketch: Sketch, union: Sequence[Sketch], schema: Schema) -> Sketch:
    """Add the keyword to `sketch`, which is in `union`, the expansion of the rest of `schema`."""
    keyword = "unevaluatedProperties" if isinstance(sketch, ObjectSketch) else "unevaluatedItems"
    if keyword not in schema or not isinstance(sketch, ObjectSketch | ArraySketch):
        return sketch
    # Each branch of an `anyOf` that a value passes evaluates a part of it.
    peers = [peer for peer in union if type(peer) is type(sketch)]
    shared = len(peers) > 1 and any(place.keyword == "anyOf" for place in sketch.origin.unions)
    peers = peers if shared else [sketch]
    sources = list(dict.fromkeys(source for peer in peers for source in peer.origin.schemas))
    unknown = any(peer.origin.blurred for peer in peers)
    unknown |= isinstance(sketch, ArraySketch) and any("contains" in s for s in sources)
    if shared or unknown:
        why = "depends on which other subschemas the value passes"
        sketch = relaxing(sketch, (Place.of(schema, keyword), why))
    if isinstance(sketch, ObjectSketch):
        sketch = replace(sketch, opens=True)
    rest = "additionalProperties" if isinstance(sketch, ObjectSketch) else "items"
    if unknown or any(rest in s or (keyword in s and s is not schema) for s in sources):
        return sketch
    if isinstance(sketch, ArraySketch):
        width = max(len(source.get("prefixItems", ())) for source in sources)
        return replace(sketch, clauses=(*sketch.clauses, Items((True,) * width, schema[keyword])))
    keys = Keys(
        {key: True for source in sources for key in source.get("properties", ())},
        tuple(
            (pattern(p), True) for source in sources for p in source.get("patternProperties", ())
        ),
        schema[keyword],
    )
    return replace(sketch, clauses=(*sketch.clauses, keys))
