"""A reply that must follow a JSON Schema."""

import json
from dataclasses import replace
from typing import Any

from masking.choice import Choice
from masking.constraint.cursor import MAX_NUMBER
from masking.constraint.engine import Grammar, GrammarEngine
from masking.constraint.segments import Delimiters
from masking.constraint.transcriber import load
from masking.errors import MaskingError
from masking.formats.call_format import PLAIN_JSON
from masking.schema import validation
from masking.schema.document import BadSchema, Schema, read, serialised
from masking.schema.export import plain_schema
from masking.schema.normal import any_object, normalise
from masking.schema.shapes import Array, Number, Object, String

KEY = "answer"
"""The mask treats an answer as the value of this key, in an object that is never written."""
BEGUN = b'{"answer": '


class Answer:
    """The schema of `Choice(answer=)`, read and checked.

    Attributes:
        root: the normal form of the object around the answer.
        node: the normal form of the answer itself.
    """

    def __init__(self, choice: Choice, *, extra_keys: bool) -> None:
        self._model, self._extra_keys = choice.answer_model, extra_keys
        try:
            self._schema = read(serialised(choice.answer))
            around = Schema("", {"properties": {KEY: self._schema}, "required": [KEY]})
            normal = normalise(around, {}, extra_keys=extra_keys)
        except (BadSchema, RecursionError) as error:
            raise MaskingError(f"The schema given as answer= can't be used: {error}") from None
        if not normal.possible:
            raise MaskingError("The schema given as answer= allows no value at all. Widen it.")
        self.root, self.node = normal.root, normal.root.at(KEY)[0]

    def grammar(self, engine: GrammarEngine, after: str) -> Grammar:
        """The grammar of the answer and the text `after` it. If too large, it takes any JSON."""
        plain = replace(engine, delimiters=Delimiters("", after), format=PLAIN_JSON)
        if grammar := plain.grammar(self.node):
            return Grammar(self.root, grammar.matcher)
        grammar = plain.grammar(any_object().at(KEY)[0])
        assert grammar
        return Grammar(any_object(), grammar.matcher)

    def plain_schema(self, *, inline: bool = False) -> dict[str, Any]:
        """The schema as the mask reads it."""
        return plain_schema(self.node, inline=inline)

    def may_start(self, first: str) -> bool:
        """Whether a value of one of its types can start with this character, if there is one."""
        starts = {Number: "-0123456789", String: '"', Array: "[", Object: "{"}
        return any(first in starts.get(type(shape), "") for shape in self.node.shapes)

    def read(self, text: str) -> tuple[Any, str | None]:
        """The value of a finished answer, or else None and what is wrong with it."""
        try:
            value, repeated = load(text.encode(errors="replace"))
            problem = validation.problem(self._schema, value)
            if type(value) in (int, float) and len(text.strip()) > MAX_NUMBER:
                problem = f"a number is cut off after {MAX_NUMBER} characters"
            for _, key in repeated.values():
                problem = f"the key {key!r} is given more than once"
            if not (problem or self._extra_keys) and (
                path := validation.unlisted_key(self.root, {KEY: value})
            ):
                problem = f"{json.dumps(path[-1])} is not a key that the schema lists"
            if problem is None:
                return self._model.model_validate_json(text) if self._model else value, None
        except (ValueError, RecursionError, TimeoutError) as error:
            problem = str(error) or "it takes too long to validate"
        return None, f"The answer doesn't follow its schema: {problem}"
