"""The normal form of a schema as a grammar in llguidance's dialect of Lark.

llguidance's lexer never backtracks, so lexemes end only where JSON's own tokens do.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from masking.constraint.engine import BITS
from masking.constraint.engines import numbers, spelling
from masking.constraint.engines.members import Member, Members, Punctuation, Rules, containing
from masking.constraint.segments import Delimiters
from masking.formats.call_format import SLOT, CallFormat, Notation
from masking.formats.writer import key_end
from masking.schema import regular
from masking.schema.budget import cached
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
_source = cached(256)(regular.source)  # Nearly every tool has the same strings and numbers.


class Lark:
    """Writes the Lark grammar for one schema.

    Attributes:
        text: its source.
        relaxed: what it doesn't enforce, beyond what the normal form itself leaves out.
    """

    def __init__(
        self, root: Node, delimiters: Delimiters, key_order: str, form: CallFormat
    ) -> None:
        self.relaxed: list[Relaxed] = []
        self._root, self._delimiters, self._format = root, delimiters, form
        self._notation = form.notation
        self._comma = _literal(self._notation.comma)
        self._ordered = key_order == "schema"
        self._rules: Rules = {}
        self._terminals: dict[str, str] = {}
        self._names = {node: f"v{i}" for i, node in enumerate(reachable(root)) if node.shapes}
        beyond = f" {self._one_of(delimiters.beyond)}?" if delimiters.beyond else ""
        self._rules["start"] = [self._arguments() + beyond]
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

    def _arguments(self) -> str:
        """The symbols of the arguments, with the text before and after them."""
        return f"{self._fixed(self._delimiters.before)} v0 {self._fixed(self._delimiters.after)}"

    def _fixed(self, text: str) -> str:
        """The symbol for a literal of the format, which may be empty or have slots."""
        if SLOT.search(text):
            return self._lexeme(spelling.literal(text))
        return text and _literal(text)

    def _shape(self, shape: Shape, name: str) -> str:
        match shape:
            case Choices():
                if texts := spelling.choices(shape, self._notation):
                    return self._one_of(texts)
                return self._lexeme(self._unwritable(shape, self._notation))
            case Number():
                return self._number(shape, name)
            case String():
                return self._lexeme(self._string(shape, self._notation))
            case Array():
                self._rules |= self._array(shape, name)
            case Object():
                self._rules |= self._object(shape, name)
        return name

    def _string(self, shape: String, notation: Notation) -> Regular:
        language = spelling.string(shape, notation)
        if notation.escapes == "none" and regular.is_empty(language):
            return self._unwritable(shape, notation)
        return language

    def _unwritable(self, shape: Shape, notation: Notation) -> Regular:
        """Report a shape whose strings all hold their own closer, and allow any string instead."""
        why = "allows no string that this model's format can write"
        self.relaxed += shape.origin.blame(why, "enum", "const", "pattern")
        return spelling.string(String(), notation)

    def _terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def _one_of(self, texts: Iterable[str]) -> str:
        return self._terminal(" | ".join(map(_literal, texts)))

    def _lexeme(self, language: Regular) -> str:
        if language.plain:
            return self._terminal(f"/{_source(language)}/" if language.longest else '""')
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
            low, high = shape.multiples(step)
            first, last = max(low, -cap), min(high, cap)
            if first <= last:
                ends = (("minimum", low, first), ("maximum", high, last))
                bounds = {
                    keyword: float(capped * step)
                    for keyword, given, capped in ends
                    if abs(given) != math.inf or not shape.integer
                }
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
                ways = [spelling.texts(value, integer, self._notation) for value in values]
                once = [Member(self._one_of(texts)) for texts in ways if texts]
                brackets = self._brackets("[]")
                return Members(name, brackets, once, [], shape.low, shape.high).in_any_order()
            if not self._is_unique_by_ban(shape):
                why = "is enforced in full only over free strings or a short enum, outside a union"
                self.relaxed += shape.origin.blame(why, "uniqueItems")
        if shape.wanted:
            item, wanted = self._names[shape.rest], self._names[shape.wanted[0]]
            count = shape.wanted[1]
            return containing(name, self._comma, item, wanted, count, shape.low, shape.high)
        # Rule i comes after i items. The last one takes all that have no schema of their own.
        last = int(min(max(len(shape.prefix), 1), shape.high))
        rules = {name: [f'"[" {name}_0']}
        for i in range(last):
            item = f"{self._comma if i else ''} {self._names[shape.item(i)]} {name}_{i + 1}"
            rules[f"{name}_{i}"] = [item, '"]"'] if i >= shape.low else [item]
        most = "" if shape.high == math.inf else shape.high - last
        times = f"{{{max(shape.low - last, 0)},{most}}}"
        rest = f"({self._comma} {self._names[shape.rest]}){times} " if shape.high > last else ""
        return rules | {f"{name}_{last}": [f'{rest}"]"']}

    def _is_unique_by_ban(self, shape: Array) -> bool:
        """Whether the mask's own ban on repeated strings enforces `uniqueItems` in full."""
        items = [item for node in shape.children() for item in node.shapes]
        return all(
            isinstance(item, String) and item.content is regular.ANYTHING and item.high == math.inf
            for item in items
        ) and not any(shape is other for other in self._in_unions)

    @cached_property
    def _in_unions(self) -> list[Shape]:
        """The shapes inside a union, which a path alone doesn't tell from another branch's."""
        forked = [s for node in reachable(self._root) if _forks(node) for s in node.shapes]
        return [shape for node in reachable(Node(forked)) for shape in node.shapes]

    def _brackets(self, pair: str) -> Punctuation:
        opener, closer = map(_literal, pair)
        return Punctuation(opener, self._comma, closer, f"{opener} {closer}")

    def _object(self, shape: Object, name: str) -> Rules:
        notation = self._notation
        quoted = replace(notation, bare_keys=False)
        ending, once = key_end(self._format, nested=True), []
        unquotable = re.escape(notation.quote) if notation.escapes == "none" else "(?!)"
        for key, node in self._writable(shape, re.compile(unquotable)).items():
            needs_quotes = ending.search(key) or not re.match(r"[^\s\"']", key)
            texts = [] if needs_quotes else spelling.key_texts(key, notation)
            if needs_quotes or shape.others:  # Or a quoted key would be steered to another one.
                texts += [t for t in spelling.key_texts(key, quoted) if t not in texts]
            once.append(Member(f"{_either(texts)} {self._names[node]}", key in shape.required))
        repeating = []
        for names, node in shape.others:
            keys = spelling.other_key(names, list(shape.properties))
            spelled = spelling.string(String(keys), notation)
            if notation.bare_keys:
                bare = spelling.bare_key(keys, [notation.colon[0], ",", "}", notation.quote])
                spelled = regular.either(bare, spelled)
            lexeme = self._lexeme(regular.seq(spelled, regular.word(notation.colon)))
            repeating.append(f"{lexeme} {self._names[node]}")
        return self._members(shape, name, self._brackets("{}"), once, repeating)

    def _writable(self, shape: Object, ending: re.Pattern[str]) -> dict[str, Node]:
        """The declared keys in which `ending` finds nothing. The others are reported."""
        kept = {}
        for key, node in shape.writable.items():
            if found := ending.search(key):
                end = found[0]
                why = f"has the key {key!r}, which this model's format can't write, due to {end!r}"
                self.relaxed += shape.origin.blame(why, "properties", "required", "const")[:1]
            else:
                kept[key] = node
        return kept

    def _members(
        self, shape: Object, name: str, around: Punctuation, once: list[Member], more: list[str]
    ) -> Rules:
        low = shape.low if more else min(shape.low, len(once))
        members = Members(name, around, once, more, low, shape.high)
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
