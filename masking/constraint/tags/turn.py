"""The structural tag for a whole turn: its think block, its answer and its calls."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from masking.choice import Choice
from masking.constraint.answer import Answer
from masking.constraint.bare import bare_starts
from masking.constraint.tags import parts
from masking.constraint.tags.parameters import ParameterTags
from masking.constraint.tags.parts import Element, const, one_of, optional, repeat, sequence
from masking.constraint.tags.values import ValueTags, is_json, is_misread
from masking.formats.call_format import ID, ID_LENGTH, NAME, NUMBER, CallFormat, Notation, Opening
from masking.repair.values import is_const
from masking.schema import regular
from masking.schema.export import Json, plain_schema, without_limits
from masking.schema.patterns import pattern
from masking.schema.regular import ANYTHING, Regular
from masking.schema.shapes import Object
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Catalog

_ANY_OBJECT = {"type": "object", "additionalProperties": True}
_SLOTS = {ID: f"[A-Za-z0-9]{{{ID_LENGTH}}}", NUMBER: "[0-9]{1,6}", NAME: "[A-Za-z0-9_.-]+"}
_SLOT = re.compile(f"({ID}|{NUMBER}|{NAME})")
_ORDERS: dict[str, Callable[[str], str]] = {"sorted": str, "sorted, ignoring case": str.lower}


class Tags:
    """Writes the structural tags for one catalog and format.

    Args:
        names_only: let any arguments through.
        faithful: enforce only the syntax and the caller's orders, so that the model can write its
            wish, for the parser to repair or reject.
    """

    def __init__(
        self,
        catalog: Catalog,
        vocabulary: Vocabulary,
        form: CallFormat,
        *,
        names_only: bool,
        faithful: bool = False,
    ) -> None:
        self._catalog, self._vocabulary, self._format = catalog, vocabulary, form
        self._names_only, self.faithful = names_only, faithful
        self._schema = lru_cache(len(catalog.tools) + 512)(self._schema_json)
        self._bare, self._text_starts = bare_starts(form), lru_cache(2)(self._write_text_starts)
        own = Opening(form.before_calls + form.before_name, form.after_name, form.opener)
        self._openings = [own, *form.other_openings]
        # A tag can ban only text, not tokens, so it bans the few that text has no use for.
        role_markers = re.findall(r"<[^<>]+>|\[[^][]+\]", form.after_user.header)
        self._markers = {*vocabulary.tags, *role_markers} - {form.end}
        self._ends = {form.end, form.end_of_calls, *form.other_ends}
        # To ban a call's own markers in a raw string would hide that it has missed its closer.
        self._not_in_strings = {*role_markers, *self._ends}
        self._banned = self._markers | {opening.opener for opening in self._openings} - {""}

    def of(self, choice: Choice, names: list[str], prefill: Sequence[int] = ()) -> dict[str, Any]:
        """The tag for a whole turn, or for what follows a constraint's `think_prefill`."""
        thought, preamble = self._think(choice, bool(prefill)), self._preamble(choice)
        whole = sequence(thought, preamble, self._after_think(choice, names))
        return {"type": "structural_tag", "format": whole}

    def schema(self, choice: Choice, name: str) -> Json:
        """The schema that a tag gives for a tool's arguments."""
        narrow = json.dumps(choice.narrow.get(name, {}))
        schema: Json = json.loads(self._schema(name, narrow))
        return schema

    def _schema_json(self, name: str, narrow: str) -> str:
        if self.faithful and (orders := self._orders(name, json.loads(narrow))):
            return json.dumps(_ANY_OBJECT | {"properties": orders, "required": list(orders)})
        if self._names_only:
            return json.dumps(_ANY_OBJECT)
        form, root = self._format, self._catalog.prepared(name, json.loads(narrow)).normal.root
        sort_key, inline = _ORDERS.get(form.key_order), not is_json(form.notation)
        schema = plain_schema(root, sort_key=sort_key, inline=inline)
        if "$defs" in schema and is_misread(schema):
            schema = plain_schema(root, sort_key=sort_key, inline=True)
        return json.dumps(schema)

    def answer_schema(self, choice: Choice) -> Json:
        """The schema that a tag gives for the answer."""
        answer = Answer(choice, extra_keys=self._catalog.extra_keys)
        schema = answer.plain_schema(inline=is_misread(answer.plain_schema()))
        return without_limits(schema) if self.faithful else schema

    def _orders(self, name: str, narrow: Json) -> Json:
        """The required arguments that `narrow` fixes. A repair fills in any other."""
        shapes = self._catalog.prepared(name, narrow).normal.root.shapes if narrow else []
        return {
            key: {"enum": [schema["const"]]}
            for key, schema in narrow.items()
            if is_const(schema) and not isinstance(schema["const"], dict | list)
            if all(isinstance(shape, Object) and key in shape.required for shape in shapes)
        }

    def _think(self, choice: Choice, prefilled: bool) -> Element:
        form, think = self._format, choice.think
        newlines = repeat(const("\n"), 0, 2)
        if think:
            budget = {} if think is True else {"max_tokens": think}
            thought = parts.text_without([*self._banned, *self._ends, form.think_close]) | budget
            rest = sequence(thought, self._spelled(form.think_close), newlines)
            return rest if prefilled else optional(self._spelled(form.think_open), rest)
        empty = form.after_user.empty_think.rstrip()
        return optional(self._spelled(empty), newlines) if empty and not prefilled else const("")

    def _preamble(self, choice: Choice) -> Element:
        form = self._format
        if not form.before_preamble or choice.mode not in ("auto", "none") or choice.answer:
            return const("")
        text = parts.text_without([*self._banned, *self._ends])
        return optional(self._spelled(form.before_preamble), text, self._spelled(form.think_close))

    def _after_think(self, choice: Choice, names: list[str]) -> Element:
        form = self._format
        said = self._text(choice) if choice.answer is None else self._answer(choice)
        text = sequence(self._spelled(form.before_answer), said)
        answer = sequence(text, self._spelled(form.after_answer))
        if choice.mode == "none":
            return answer
        calls = self._calls(choice, names)
        if choice.mode != "auto":
            return calls
        if form.after_text is None or choice.answer is not None:
            return one_of([answer, calls])
        if form.after_text.strip() or form.before_answer:
            return one_of([answer, sequence(optional(text, self._spelled(form.after_text)), calls)])
        if form.after_answer:
            return sequence(text, one_of([const(self._spelled(form.after_answer)), calls]))
        return sequence(text, optional(calls))

    def _answer(self, choice: Choice) -> Element:
        schema = self.answer_schema(choice)
        return ValueTags(Notation(), schema.get("$defs", {})).value(schema)

    def _text(self, choice: Choice) -> Element:
        """Any text that doesn't turn into a call."""
        text = parts.text_without([*self._banned, self._format.think_open])
        marked = self._format.before_answer or all(opening.opener for opening in self._openings)
        if marked or self._catalog.is_empty:
            return text
        undecided, decided = self._text_starts(choice.mode != "none")
        return one_of([dict(undecided), sequence(dict(decided), text)])

    def _write_text_starts(self, calls: bool) -> tuple[Element, Element]:
        """For a format without an opener: text that may yet become a call, and text that can't."""
        banned = regular.either(
            *map(regular.word, sorted({*self._banned, self._format.think_open}))
        )
        prose = regular.other_than(regular.seq(ANYTHING, banned, ANYTHING))
        starts = [_start(opening) for opening in self._openings if not opening.opener]
        if bare := self._bare:
            starts = [_whole(f"{bare.up_to_name}|{bare.foreign}" if calls else bare.certain)]
        call = regular.seq(_whole(r"\s*"), regular.either(*starts), ANYTHING)
        text = regular.both(regular.other_than(call), prose)
        return parts.automaton(text, prose, ends_early=True), parts.automaton(text, prose)

    def _calls(self, choice: Choice, names: list[str]) -> Element:
        form = self._format
        # With several openings, each call's start moves before it, so that the calls stand once.
        shared = form.before_name if form.other_openings or self._bare else ""
        if self.faithful and choice.mode == "auto":
            names = [NAME, *(n for n in self._catalog.names if not re.fullmatch(_SLOTS[NAME], n))]
        ways = []
        for after_name in dict.fromkeys(opening.after_name for opening in self._openings):
            befores = [o.before for o in self._openings if o.after_name == after_name]
            before_name = form.before_name.removeprefix(shared)
            starts = [self._opening(before.removesuffix(before_name)) for before in befores]
            starts += [parts.regex(self._bare.up_to_name)] if self._bare else []
            calls = [self._call(choice, name, before_name, after_name) for name in names]
            ways.append(sequence(one_of(starts), self._several(calls, shared, choice.max_calls)))
        # A server's grammar knows only the usual end, and would otherwise press for more calls.
        end = form.end_of_calls if form.end_of_calls != form.end else ""
        return sequence(one_of(ways), self._spelled(form.after_calls, last=True), optional(end))

    def _opening(self, text: str) -> Element:
        """Whitespace before an opener may be left out."""
        rest = text.lstrip() if self._format.opener else text
        return sequence(optional(text.removesuffix(rest)), self._spelled(rest))

    def _several(self, calls: list[Element], before_name: str, most: int | None) -> Element:
        between, closer = self._format.between_calls, self._format.closer
        most = 1 if between is None else most
        separator = self._spelled(f"{closer}{between or ''}{before_name}", last=not before_name)
        separator = separator.removeprefix(closer)
        one = one_of(calls)
        if all(
            call["type"] == "tag" for call in calls
        ):  # These need stand only once, however many may be made.
            one = {
                "type": "tags_with_separator",
                "tags": calls,
                "separator": separator,
                "at_least_one": True,
                "stop_after_first": most is not None,
            }
            if most is None:
                return one
        return sequence(one, repeat(sequence(separator, one), 0, most and most - 1))

    def _call(self, choice: Choice, name: str, before_name: str, after_name: str) -> Element:
        form, schema = self._format, self.schema(choice, name)

        def literal(text: str, *, last: bool = False) -> Element:
            pieces = _SLOT.split(self._spelled(text, last=last).replace(NAME, name))
            return sequence(*(parts.regex(_SLOTS[p]) if p in _SLOTS else p for p in pieces))

        end = literal(form.after_arguments, last=True)
        definitions = schema.get("$defs", {})
        values = ValueTags(form.notation, definitions, self._not_in_strings, self._spelled)
        if form.parameters is None:
            begin, content = literal(before_name + NAME + after_name), values.value(schema)
            if "value" not in begin or "value" not in end:  # A tag's ends can hold no slot.
                return sequence(begin, content, end)
            return {"type": "tag", "begin": begin["value"], "content": content, "end": end["value"]}
        parameters = ParameterTags(form.parameters, schema, values, self._spelled)
        some = parameters.some()
        ways = [sequence(literal(after_name), some, end)] if some else []
        ways += [literal(form.no_arguments or "", last=True)] if parameters.may_be_none else []
        return sequence(literal(before_name + NAME), one_of(ways))

    def _spelled(self, text: str, *, last: bool = False) -> str:
        """A literal as the tokenizer spells it before ordinary text, or at the end if `last`."""
        spell = self._vocabulary.as_tokenized
        return spell(text) if last else spell(text + "x")[:-1]


def _start(opening: Opening) -> Regular:
    """What makes the start of a turn a call: `{"name": "`, or else `[`, a name and `(`."""
    before = opening.before.strip()
    if len(before) > 1:
        return regular.word(before)
    name = _whole(r"[\w.-]+")
    return regular.seq(regular.word(before), name, regular.word(opening.after_name[:1]))


def _whole(source: str) -> Regular:
    return pattern(f"^(?:{source})$").language
