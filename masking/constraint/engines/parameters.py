"""The grammar of arguments that are written one by one, such as `<parameter=KEY>VALUE</parameter>`.

A scalar is one lexeme with the literals on both its sides. No such lexeme is then the start of
another, so the lexer can follow a raw string and a number at once.
"""

import re
from functools import cached_property, reduce

from masking.constraint.engines import spelling
from masking.constraint.engines.lark import Lark
from masking.constraint.engines.members import Member, Punctuation
from masking.constraint.kinds import Kinds, is_untyped
from masking.formats.call_format import Notation, Parameters, ValueLiterals
from masking.formats.writer import key_end, not_in_keys, value_literals
from masking.schema import regular
from masking.schema.regular import ANYTHING, Regular, both, either, other_than, seq, word
from masking.schema.shapes import Array, Choices, Node, Number, Object, Shape, String
from masking.tokenizer.vocabulary import common_start

_SAMPLES: dict[type, object] = {Number: 0, Array: [], Object: {}}
_RAW = Notation("", "none")


class ParameterLark(Lark):
    """A grammar with parameters at its top level. Nested values are as in `Lark`."""

    @property
    def _given(self) -> Parameters:
        assert self._format.parameters
        return self._format.parameters

    @cached_property
    def _befores(self) -> list[str]:
        """All the literals that can follow a key."""
        given = self._given
        every = [given.string, given.other, given.wrapped_string, *dict(given.typed).values()]
        return [literals.before for literals in every if literals]

    @cached_property
    def _after_key(self) -> str:
        return reduce(common_start, self._befores)

    def _arguments(self) -> str:
        before, after, _, empty = self._delimiters
        comma = self._given.between + self._given.before_key
        around = Punctuation(*map(self._fixed, (before, comma, after, empty)))
        ending = key_end(self._format)
        if not self._given.before_key[-1:].strip():  # A key's leading space would be skipped.
            ending = re.compile(rf"\A\s|{ending.pattern}")
        names = [f"v0_call{i}" for i in range(len(self._root.shapes))]
        for name, shape in zip(names, self._root.shapes, strict=True):
            assert isinstance(shape, Object)
            once = [
                Member(
                    f"{self._one_of([key + self._after_key])} {self._value(node)}",
                    key in shape.required,
                )
                for key, node in self._writable(shape, ending).items()
            ]
            more = [
                f"{self._other_key(keys, shape)} {self._value(node)}" for keys, node in shape.others
            ]
            self._rules |= self._members(shape, name, around, once, more)
        return f"({' | '.join(names)})"

    def _other_key(self, names: Regular, shape: Object) -> str:
        """Any key that isn't declared and holds no delimiter that would end it early."""
        keys = spelling.other_key(names, list(shape.properties))
        bare = spelling.bare_key(keys, not_in_keys(self._format))
        return self._lexeme(seq(bare, word(self._after_key)))

    def _value(self, node: Node) -> str:
        """The rule for a parameter's value, from the end of its key through its closing literal."""
        name = f"{self._names[node]}_value"
        if name not in self._rules:
            kinds, untyped = Kinds.of([node]), is_untyped(self._format)
            if untyped and kinds.any_string:  # Whatever else could stand here is such a text too.
                ways = self._strings(String(), "")
            else:
                taken = kinds.brackets.decode() if untyped else ""
                ways = [
                    way
                    for i, shape in enumerate(node.shapes)
                    for way in self._ways(shape, f"{self._names[node]}_{i}", taken)
                ]
            self._rules[name] = list(dict.fromkeys(ways))
        return name

    def _ways(self, shape: Shape, name: str, taken: str) -> list[str]:
        """The alternatives for one shape. No string starts with one of the brackets `taken`."""
        given = self._given
        if isinstance(shape, String):
            return self._strings(shape, taken)
        if isinstance(shape, Choices):
            texts = [text for value in shape.values for text in self._texts(value, shape, taken)]
            if not texts:
                self._unwritable(shape, _RAW)
            return [self._one_of(texts)] if texts else self._strings(String(), taken)
        before, after = value_literals(given, _SAMPLES[type(shape)])
        symbols = [self._fixed(before.removeprefix(self._after_key)), name, self._fixed(after)]
        if isinstance(shape, Number) and (number := self._number(shape, name)) != name:
            symbols[1] = number
            return [self._terminal(" ".join(symbols).strip())]
        return [" ".join(symbols)]

    def _texts(self, value: object, shape: Choices, taken: str) -> list[str]:
        """The ways to write a value of an enum, with the literals around it."""
        given = self._given
        assert value is None or isinstance(value, bool | int | float | str)
        texts = spelling.texts(value, shape.integer, given.scalars)
        if not isinstance(value, str) or given.scalars.quote:
            before, after = value_literals(given, value)
            return [before.removeprefix(self._after_key) + text + after for text in texts]
        return [
            before.removeprefix(self._after_key) + value + after
            for before, after in filter(None, (given.string, given.wrapped_string))
            if (value + after).find(after) == len(value)
            and not (value + after).startswith(self._misread(before, taken))
        ]

    def _strings(self, shape: String, taken: str) -> list[str]:
        given = self._given
        if given.scalars.quote:
            return [self._between(given.string, self._string(shape, given.scalars))]
        ways = []
        for before, after in filter(None, (given.string, given.wrapped_string)):
            misread = seq(either(*map(word, self._misread(before, taken))), ANYTHING)
            text = both(spelling.closed_by(shape.language, after), other_than(misread))
            if shape.content is ANYTHING or not regular.is_empty(text):
                ways.append(self._between(ValueLiterals(before, ""), text))
        if not ways:
            self._unwritable(shape, _RAW)
        return ways or self._strings(String(), taken)

    def _misread(self, before: str, taken: str) -> tuple[str, ...]:
        """The starts with which a raw string after `before` would be read as something else."""
        longer = [other for other in self._befores if other.startswith(before) and other != before]
        brackets = taken if before == self._given.string.before else ""
        return (*(other.removeprefix(before) for other in longer), *brackets)

    def _between(self, literals: ValueLiterals, text: Regular) -> str:
        before = literals.before.removeprefix(self._after_key)
        return self._lexeme(seq(word(before), text, word(literals.after)))
