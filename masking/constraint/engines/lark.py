"""The normal form of a schema as a grammar in llguidance's dialect of Lark.

llguidance's lexer never backtracks, so lexemes end only where JSON's own tokens do.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from functools import cached_property

from masking.constraint.engine import BITS, Surround
from masking.constraint.engines import numbers, spelling
from masking.constraint.engines.members import Member, Members, Rules, containing
from masking.schema import regular
from masking.schema.regular import Regular
from masking.schema.shapes import (
    Array,
    Choices,
    Node,
    Number,
    Object,
    Relaxed,
    Shape,
    String,
    reachable,
)

# Limits of llguidance's own `multipleOf`: it needs a lexer state for each remainder, and reads
# bounds as floats. It gets steps of at most one decimal, as it misreads `1.5` under one with two.
_MAX_MODULUS, _MAX_EXACT = 10_000, 10**15
_MAX_RECURSION = 1_000
_RULE = re.compile(r"\bv[0-9]\w*")


class Lark:
    """One grammar.

    Attributes:
        text: its source.
        relaxed: what it doesn't enforce, beyond what the normal form itself leaves out.
    """

    def __init__(self, root: Node, surround: Surround, key_order: str) -> None:
        self.relaxed: list[Relaxed] = []
        self._root = root
        self._ordered = key_order == "schema"
        self._rules: Rules = {}
        self._terminals: dict[str, str] = {}
        self._names = {node: f"v{i}" for i, node in enumerate(reachable(root)) if node.shapes}
        before, after, beyond = ([_literal(text)] if text else [] for text in surround)
        self._rules["start"] = [" ".join([*before, "v0", *after, *(f"{b}?" for b in beyond)])]
        for node, name in self._names.items():
            self._rules[name] = [self._shape(s, f"{name}_{i}") for i, s in enumerate(node.shapes)]
        lines = [f"{name}: " + "\n | ".join(rule) for name, rule in self._rules.items() if rule]
        self.text = "\n".join(lines + [f"{name}: {body}" for body, name in self._terminals.items()])

    def too_deep(self) -> bool:
        """Whether llguidance, which compiles rules by recursion, could overflow its stack."""
        if len(self._rules) <= _MAX_RECURSION:
            return False
        bodies = {name.removesuffix("::_"): " ".join(rule) for name, rule in self._rules.items()}
        stack = [iter(["start"])]
        while 0 < len(stack) <= _MAX_RECURSION:
            if name := next((name for name in stack[-1] if name in bodies), None):
                stack.append(iter(_RULE.findall(bodies.pop(name))))
            else:
                stack.pop()
        return bool(stack)

    def _shape(self, shape: Shape, name: str) -> str:
        match shape:
            case Choices():
                return self._one_of(spelling.choices(shape))
            case Number():
                return self._number(shape, name)
            case String():
                return self._lexeme(spelling.string(shape))
            case Array():
                self._rules |= self._array(shape, name)
            case Object():
                self._rules |= self._object(shape, name)
        return name

    def _terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def _one_of(self, texts: Iterable[str]) -> str:
        return self._terminal(" | ".join(map(_literal, texts)))

    def _lexeme(self, language: Regular) -> str:
        if language.plain:
            return self._terminal(f"/{regular.source(language)}/" if language.longest else '""')
        parts = [self._lexeme(part) for part in language.parts]
        if language.op == "not":
            return self._terminal(f"~{parts[0]}")
        return self._terminal({"seq": " ", "alt": " | ", "and": " & "}[language.op].join(parts))

    def _number(self, shape: Number, name: str) -> str:
        step = shape.step
        if step is None or not shape.stepped:
            return self._lexeme(numbers.within_bounds(shape))
        if few := numbers.few_multiples(shape):
            return self._lexeme(few)
        if multiples := numbers.fractional_multiples(step):
            return self._lexeme(regular.both(numbers.within_bounds(shape), multiples))
        scale = next((scale for scale in (1, 10) if step * scale % 1 == 0), None)
        if scale and step * scale <= _MAX_MODULUS:
            cap = _MAX_EXACT // (step * scale)
            first, last = shape.multiples(step)
            first, last = max(first, -cap), min(last, cap)
            if first <= last:
                bounds = {"minimum": float(first * step), "maximum": float(last * step)}
                kind = "integer" if scale == 1 else "number"
                schema = json.dumps({"type": kind, "multipleOf": float(step), **bounds})
                point = ' ".0"?' if scale == 1 and not shape.integer else ""
                self._rules[name] = [f"%json {schema}{point}"]
                return name
        self.relaxed += shape.origin.blame("has too many digits for the mask", "multipleOf")
        return self._lexeme(numbers.within_bounds(shape))

    def _array(self, shape: Array, name: str) -> Rules:
        if shape.unique:
            values = None if shape.prefix or shape.wanted else shape.rest.scalars()
            if values and len(values) + len(values).bit_length() <= BITS:
                integer = all(isinstance(s, Choices) and s.integer for s in shape.rest.shapes)
                once = [Member(self._one_of(spelling.texts(value, integer))) for value in values]
                return Members(name, "[]", once, [], shape.low, shape.high).in_any_order()
            if not self._is_kept_apart(shape):
                why = "is enforced in full only over free strings or a short enum, outside a union"
                self.relaxed += shape.origin.blame(why, "uniqueItems")
        if shape.wanted:
            item, wanted = self._names[shape.rest], self._names[shape.wanted[0]]
            return containing(name, item, wanted, shape.wanted[1], shape.low, shape.high)
        # Rule i comes after i items. The last one takes all that have no schema of their own.
        last = int(min(max(len(shape.prefix), 1), shape.high))
        rules = {name: [f'"[" {name}_0']}
        for i in range(last):
            item = f"""{'", " ' if i else ""}{self._names[shape.item(i)]} {name}_{i + 1}"""
            rules[f"{name}_{i}"] = [item, '"]"'] if i >= shape.low else [item]
        most = "" if shape.high == math.inf else shape.high - last
        times = f"{{{max(shape.low - last, 0)},{most}}}"
        rest = f'(", " {self._names[shape.rest]}){times} ' if shape.high > last else ""
        return rules | {f"{name}_{last}": [f'{rest}"]"']}

    def _is_kept_apart(self, shape: Array) -> bool:
        """Whether the mask's own ban on repeated strings is enough: a new one is always left."""
        items = [item for node in shape.children() for item in node.shapes]
        return all(
            isinstance(item, String) and item.content is regular.ANYTHING and item.high == math.inf
            for item in items
        ) and not any(shape is other for other in self._in_unions)

    @cached_property
    def _in_unions(self) -> list[Shape]:
        """The shapes whose path another branch may share, so that the mask can't tell them."""
        forked = [s for node in reachable(self._root) if _forks(node) for s in node.shapes]
        return [shape for node in reachable(Node(forked)) for shape in node.shapes]

    def _object(self, shape: Object, name: str) -> Rules:
        once = [
            Member(f"{_either(spelling.key_texts(key))} {self._names[node]}", key in shape.required)
            for key, node in shape.writable.items()
        ]
        repeating = []
        for names, node in shape.others:
            key = spelling.string(String(spelling.other_key(names, list(shape.properties))))
            lexeme = self._lexeme(regular.seq(key, regular.word(": ")))
            repeating.append(f"{lexeme} {self._names[node]}")
        members = Members(name, "{}", once, repeating, shape.low, shape.high)
        rules = members.in_order() if self._ordered else members.in_any_order()
        if not members.exact:
            why = f"has more keys than the {BITS} that the mask tracks, so a late one may repeat"
            self.relaxed += shape.origin.blame(why, "properties", "propertyNames", "required")[:1]
        return rules


def _forks(node: Node) -> bool:
    """Whether one key or index below `node` can lead to several nodes."""
    arrays = [shape for shape in node.shapes if isinstance(shape, Array)]
    objects = [shape for shape in node.shapes if isinstance(shape, Object)]
    inside = any(a.wanted for a in arrays) or any(len(o.others) > 1 for o in objects)
    return inside or len(arrays) > 1 or len(objects) > 1


def _either(texts: list[str]) -> str:
    return f"({' | '.join(map(_literal, texts))})" if texts[1:] else _literal(texts[0])


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
