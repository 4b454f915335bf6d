"""Arguments that are written one by one, such as `<parameter=KEY>VALUE</parameter>`, in a tag.

xgrammar has styles for a few such formats, chosen by name. These are put together from a format's
literals instead.
"""

from collections.abc import Callable, Iterator
from typing import Any

from masking.constraint.tags.parts import Element, one_of, sequence
from masking.constraint.tags.values import ValueTags, members_of, some_of
from masking.formats.call_format import Parameters, ValueLiterals
from masking.formats.writer import value_literals
from masking.schema.export import Json, branches

_EXAMPLES: dict[str, Any] = {"string": "", "integer": 0, "number": 0, "array": [], "object": {}}


class ParameterTags:
    """Writes the part of a tag for one tool's parameters.

    Args:
        schema: the tool's, as `tags` takes it.
        spelled: gives a literal as the tokenizer has it.
    """

    def __init__(
        self, parameters: Parameters, schema: Json, tags: ValueTags, spelled: Callable[[str], str]
    ) -> None:
        self._parameters, self._schema, self._tags, self._spelled = (
            parameters,
            schema,
            tags,
            spelled,
        )

    @property
    def may_be_none(self) -> bool:
        return any(not shape.get("required") for shape in self._branches(self._schema))

    def some(self) -> Element | None:
        """The element for one parameter or more. None if the tool takes none."""
        between = self._spelled(self._parameters.between)
        ends = [self._parameters.string.before[0], *between.strip()[:1], *"<)}"]
        each = (members_of(s, self._parameter, between, ends) for s in self._branches(self._schema))
        ways = [some_of(members, between) for members in each if members]
        return one_of(ways) if ways else None

    def _branches(self, schema: Json) -> list[Json]:
        return branches(schema, self._schema.get("$defs", {}))

    def _parameter(self, key: Element | str, schema: Json) -> Element:
        values = (
            sequence(self._spelled(around.before), value, self._spelled(around.after))
            for branch in self._branches(schema)
            for around, value in self._values(branch)
        )
        return sequence(self._spelled(self._parameters.before_key), key, one_of(values))

    def _values(self, schema: Json) -> Iterator[tuple[ValueLiterals, Element]]:
        """The ways to write a parameter of one type."""
        parameters, scalars = self._parameters, self._parameters.scalars
        for value in schema.get("enum", ()):
            yield value_literals(parameters, value), self._tags.constant(value, scalars)
        if "enum" in schema:
            return
        around = value_literals(parameters, _EXAMPLES[schema["type"]])
        if schema["type"] != "string":
            yield around, self._tags.value(schema)
        elif scalars.quote:
            yield around, self._tags.string(schema, scalars, scalars.quote)
        elif wrapped := parameters.wrapped_string:
            wrapper = wrapped.before.removeprefix(around.before)
            yield around, self._tags.raw(schema, around.after, wrapper)
            yield wrapped, self._tags.raw(schema, wrapped.after)
        else:
            yield around, self._tags.raw(schema, around.after or parameters.between)
