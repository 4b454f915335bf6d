"""Real-world schemas with generated instances, which `jsonschema` labels."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, SchemaError, validators
from jsonschema.exceptions import UnknownType, best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from benchmarks.conformance.instances import Guess, damaged
from benchmarks.conformance.sources import Schemas
from benchmarks.conformance.suite import Group, as_arguments, wrapped
from masking.schema.document import MAX_BYTES

_GUESSES, _VALID, _DAMAGES, _INVALID = 12, 4, 15, 6
_MAX_CHARACTERS = 2_000
_REMOTE = re.compile(r'"\$ref": "[^#"]')


def groups(schemas: Schemas) -> Iterator[Group]:
    """Each valid schema within the size limit that stands alone, if a guess fits it."""
    for name, schema in schemas.items():
        text = json.dumps(schema)
        if len(text) > MAX_BYTES or _REMOTE.search(text):
            continue
        kind = validators.validator_for(schema, default=Draft7Validator)
        # The empty registry keeps jsonschema from fetching anything.
        judge = kind(
            schema, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER
        )
        with suppress(SchemaError, UnknownType, Unresolvable, re.error):
            kind.check_schema(schema)
            if cases := _cases(schema, judge, Random(name)):
                yield Group(wrapped(schema), cases)


def _cases(schema: dict[str, Any], judge: Any, rng: Random) -> list[tuple[str, bool]]:
    """Valid values, and invalid ones that each break another keyword, so `type` is only one."""
    guesses = []
    for _ in range(_GUESSES):
        with suppress(LookupError, RecursionError, TypeError, AttributeError):
            guesses.append(Guess(schema, rng).value(schema))
    guesses = [value for value in guesses if len(json.dumps(value)) <= _MAX_CHARACTERS]
    fitting = {as_arguments(value): value for value in guesses if judge.is_valid(value)}
    valid = list(fitting)[:_VALID]
    invalid: dict[object, str] = {}
    for value in [*(damaged(fitting[t], rng) for t in valid for _ in range(_DAMAGES)), *guesses]:
        if error := best_match(judge.iter_errors(value)):
            invalid.setdefault(error.validator, as_arguments(value))
    chosen = rng.sample(list(invalid.values()), min(len(invalid), _INVALID)) if valid else []
    return [(text, True) for text in valid] + [(text, False) for text in chosen]
