"""Reads a call's literals from what a template writes, and checks them on harder calls."""

import json
import re
from dataclasses import replace
from typing import Any, Literal

from masking.formats.call_format import (
    ID,
    NAME,
    NUMBER,
    CallFormat,
    Notation,
    Parameters,
    ValueLiterals,
)
from masking.formats.probe import (
    CALL,
    OUTPUT,
    REPLY,
    Probe,
    Unreadable,
    between,
    exchange,
    tool_for,
)
from masking.formats.read_turn import without_thought
from masking.formats.writer import Call, write_calls, write_value

_KEY, _VALUE = "key_a", "value_a"
_TWO_KEYS = Call(CALL.name, {_KEY: _VALUE, "key_b": "value_b"}, CALL.id)
_SECOND = Call("other_tool", _TWO_KEYS.arguments, "probeIdBb")
_NUMBER = 7351
_AS_JSON = re.compile(rf'\{{"{_KEY}"(: ?)"{_VALUE}"(, ?)"key_b"\1"value_b"\}}')
_NESTED = {"inner": [True, False, None, "word"]}
_NESTED_AS_WRITTEN = re.compile(
    r"\{(?P<key_quote>.*?)inner(?P=key_quote)(?P<colon>\s*[:=]\s*)\[(?P<true>\w+)(?P<comma>, ?)"
    r"(?P<false>\w+)(?P=comma)(?P<null>\w+)(?P=comma)(?P<quote>.+?)word(?P=quote)\]\}"
)
_ESCAPES: dict[str, Literal["json", "python"]] = {'"': "json", "'": "python"}

_AWKWARD = 'say "hi" & <b>\n  it\'s C:\\new, {x} [y]\n'
# Each list is one turn. Where a turn holds one call, each call is one.
# The keys are in order, since some templates sort them.
_HARDER_TURNS = (
    [Call("no_arguments", {}, "harderIdA")],
    [
        Call("ns.write-file", {"append": True, "text": _AWKWARD, "umask": 420}, "harderIdB"),
        Call("no_arguments", {}, "harderIdC"),
        Call("find", {"where": {"in": {}, "n": None, "tags": ["a b", _AWKWARD]}}, "harderIdD"),
    ],
    [Call("spell", {"e": "", "f": -1.5, "no": False, "s": "123", "u": " é "}, "harderIdE")],
    [Call("spell", {"l": [], "list": [1, [], {"b": True, "k": "é"}], "z": None}, "harderIdF")],
)


class CallReader:
    """Adds the literals of calls to a format that `read_turn` has begun."""

    def __init__(self, probe: Probe, format: CallFormat) -> None:
        self._probe, self._format = probe, format

    def read(self) -> CallFormat:
        """The format with the literals that the template's calls have."""
        both = self._with_slots(_TWO_KEYS, _SECOND) if self._several_calls() else ""
        self._format = replace(self._format, end_of_calls=self._end_of_calls(both))
        one = self._with_slots(_TWO_KEYS)
        both, one = self._numbered(both.rpartition(self._format.end_of_calls)[0], one)
        before, _, rest = one.rpartition(self._format.end_of_calls)[0].partition(NAME)
        if _KEY in before or not rest:
            raise Unreadable(f"a call doesn't start with the tool's name: {one!r:.200}")
        if found := _AS_JSON.search(rest):
            notation = Notation(colon=found[1], comma=found[2])
            self._update(after_name=rest[: found.start()], notation=notation)
            last_word = found[0]
        else:
            last_word = self._read_parameters(rest)
        after = rest.partition(last_word)[2]
        self._read_around(before, after, between(both, last_word, NAME) if both else None)
        if self._format.parameters:
            self._read_values(self._format.parameters)
        self._read_markers()
        self._update(after_text=self._read_after_text())
        return self._format

    def check(self, format: CallFormat) -> None:
        """Write harder turns in `format`, and insist that the template writes the same."""
        # The mask takes JSON wherever it takes Python, so a template may write either.
        is_python = format.notation.escapes == "python"
        spellings = [format, replace(format, notation=Notation())] if is_python else [format]
        for turn in _HARDER_TURNS:
            for calls in [turn] if format.between_calls is not None else [[c] for c in turn]:
                theirs = self._turn(*calls).rpartition(format.end_of_calls)[0]
                ours = [write_calls(spelling, calls) for spelling in spellings]
                if format.notation.escapes == "json":  # A template may escape what isn't ASCII.
                    theirs = theirs.replace("\\u00e9", "é")
                if theirs not in ours:
                    raise Unreadable(
                        "it doesn't write a harder call as it writes simple ones. By those it "
                        f"would be {ours[0]!r}, but the template writes {theirs!r}"
                    )
                if ends := [end for end in (format.end, format.end_of_calls) if end in theirs]:
                    raise Unreadable(
                        f"the model would stop at {ends[0]!r} inside the call {theirs!r:.200}"
                    )

    def _update(self, **fields: Any) -> None:
        self._format = replace(self._format, **fields)

    def _turn(self, *calls: Call, **fields: Any) -> str:
        """The text from the start of a turn that makes `calls` up to its first result."""
        tools = list({call.name: tool_for(call) for call in calls}.values())
        text = self._probe.after_question(*exchange(*calls, **fields), tools=tools)
        turn = text.partition(self._format.after_user.header)[2].partition(OUTPUT)[0]
        return without_thought(self._format, turn)

    def _with_slots(self, *calls: Call) -> str:
        text = self._turn(*calls)
        for call in calls:
            text = text.replace(call.name, NAME).replace(call.id, ID)
        return text

    def _several_calls(self) -> bool:
        text = self._probe.attempt(*exchange(_TWO_KEYS, _SECOND))
        return text.partition(OUTPUT)[0].count(_VALUE) == 2

    def _end_of_calls(self, both: str) -> str:
        """The token after the last call: one that ends answers too, or the first not in a call."""
        closing = self._with_slots(_TWO_KEYS).rpartition("value_b")[2]
        for end in (self._format.end_of_calls, self._format.end):
            if end in closing:
                return end
        shared = self._probe.common_start(closing, both.partition("value_b")[2])
        if found := self._probe.token.search(closing, len(shared)):
            return found[0]
        raise Unreadable(f"no special token ends a turn with calls: {closing!r:.120}")

    def _numbered(self, both: str, one: str) -> tuple[str, str]:
        """Put a `NUMBER` slot in both texts for any number that goes up from call to call."""
        digits = re.compile(rf"{self._probe.token.pattern}|(?<![\w.])(?P<number>\d+)(?!\w)")
        numbers = {int(found["number"]) for found in digits.finditer(both) if found["number"]}
        if not both and self._probe.template.workarounds.ids == "counted":
            numbers = {0, 1}
        if len(numbers) != 2 or min(numbers) + 1 not in numbers:
            return both, one
        self._update(first_number=min(numbers))
        both, one = (digits.sub(lambda m: m[1] or NUMBER, text) for text in (both, one))
        return both, one

    def _read_around(self, before: str, after: str, middle: str | None) -> None:
        """Split the text around a call into what each call has and what the turn has once."""
        own_end = after if middle is None else self._probe.common_start(after, middle)
        own_end = own_end.rstrip()
        gap = None if middle is None else middle.removeprefix(own_end)
        own_start = before if gap is None else self._probe.common_end(before, gap)
        own_start = re.sub(r"\A\s*\n\s*|\A\s+\Z", "", own_start)
        self._update(
            before_calls=before.removesuffix(own_start),
            before_name=own_start,
            between_calls=gap and gap.removesuffix(own_start),
            after_arguments=own_end,
            after_calls=after.removeprefix(own_end),
        )

    def _read_parameters(self, rest: str) -> str:
        """Read the text around two string parameters. Returns the last value with its closer."""
        found = re.fullmatch(f"(.*?){_KEY}(.*?){_VALUE}(.*?)key_b\\2value_b(.*)", rest, re.DOTALL)
        if found is None:
            raise Unreadable(
                f"its arguments are neither a JSON object nor keys and values: {rest!r:.200}"
            )
        first, before, middle, last = found.groups()
        after = self._probe.common_start(middle, last)
        before_key = self._probe.common_end(first, middle.removeprefix(after))
        gap = middle.removeprefix(after).removesuffix(before_key)
        if not after:
            raise Unreadable(f"nothing marks the end of a string: {rest!r:.200}")
        string = ValueLiterals(before, after)
        parameters = Parameters(before_key, gap, string, string, Notation("", "none"))
        self._update(after_name=first.removesuffix(before_key), parameters=parameters)
        return "value_b" + after

    def _read_values(self, parameters: Parameters) -> None:
        """Read how each type of value is spelled, and the call that has none."""
        empty = self._own_text({}).removesuffix(self._format.after_calls)
        other = self._cut(_NUMBER, str(_NUMBER))[0]
        string, scalars = parameters.string, parameters.scalars
        quote = string.before.removeprefix(other.before)
        if quote and string == (other.before + quote, quote + other.after):
            scalars = Notation(quote, _ESCAPES.get(quote, "none"))
            if quote in _ESCAPES and "\\n" not in self._parameter("a\nb"):
                self._probe.work_around(strings=scalars)  # Or no string could hold its own quote.
            string = other
        boolean, true = self._cut(True, "true")
        null, none = self._cut(None, "null|none")
        scalars = replace(scalars, true=true, false=self._cut(False, "false")[1], null=none)
        notation = self._read_notation(_NESTED)
        types = {
            "number": other,
            "boolean": boolean,
            "null": null,
            "array": self._cut([_NUMBER], rf"\[{_NUMBER}\]")[0],
            "object": self._cut(_NESTED, re.escape(write_value(_NESTED, notation)))[0],
        }
        typed = tuple(types.items()) if len(set(types.values())) > 1 else ()
        wrapped = self._cut("a\nb", "a\nb")[0] if not scalars.quote else string
        parameters = replace(parameters, string=string, other=other, scalars=scalars, typed=typed)
        if wrapped != string:
            parameters = replace(parameters, wrapped_string=wrapped)
        if notation == Notation():  # Some write an object as JSON, but an array as Python.
            notation = self._read_notation([_NESTED])
        self._update(parameters=parameters, notation=notation, no_arguments=empty)

    def _read_notation(self, value: Any) -> Notation:
        written = self._parameter(value)
        found = _NESTED_AS_WRITTEN.search(written)
        if found is None:
            raise Unreadable(_unknown_spelling(value, written))
        parts: dict[str, Any] = found.groupdict()
        bare_keys = not parts.pop("key_quote")
        return Notation(**parts, escapes=_ESCAPES.get(parts["quote"], "none"), bare_keys=bare_keys)

    def _own_text(self, arguments: dict[str, Any]) -> str:
        """What follows the name in a turn of one call."""
        text = self._with_slots(Call(CALL.name, arguments, CALL.id))
        text = text.rpartition(self._format.end_of_calls)[0].partition(NAME)[2]
        if NUMBER in self._format.after_name + self._format.after_arguments:
            number = rf"(?<![\w.]){self._format.first_number}(?!\w)"
            text = re.sub(number, NUMBER, text)
        return text

    def _parameter(self, value: Any) -> str:
        """What follows the key of a call's only parameter."""
        closing = self._format.after_arguments + self._format.after_calls
        text = self._own_text({_KEY: value}).removesuffix(closing)
        return text.partition(_KEY)[2]

    def _cut(self, value: Any, spelling: str) -> tuple[ValueLiterals, str]:
        """The text around a parameter's value, and the value as it is spelled."""
        written = self._parameter(value)
        found = re.fullmatch(f"(.*)({spelling})(.*)", written, re.DOTALL | re.IGNORECASE)
        if found is None:
            raise Unreadable(_unknown_spelling(value, written))
        return ValueLiterals(found[1], found[3]), found[2]

    def _read_markers(self) -> None:
        """Find the marker that turns text into a call, and the one that closes a call."""
        format, marker = self._format, self._probe.marker
        opening = (format.before_calls + format.before_name).lstrip()
        opener = ""
        if marker.match(opening):
            # The first marker, or in Kimi K3, the first that the end of an answer doesn't share.
            starts = (opening[: found.end()] for found in marker.finditer(opening))
            opener = next((s for s in starts if not format.after_answer.startswith(s)), opening)
        elif not format.before_answer:  # Plain words, such as a code fence, or nothing.
            opener = re.split(r"[\n{\[«]", opening)[0]
        last = [found[0] for found in marker.finditer(format.after_arguments)][-1:]
        closer = last[0] if last and format.after_arguments.endswith(last[0]) else ""
        self._update(opener=opener, closer=closer)

    def _read_after_text(self) -> str | None:
        """What leads from text to calls, if a turn can hold both."""
        format = self._format
        otherwise = "" if format.opener and not format.before_answer else None
        if not self._probe.attempt(*exchange(CALL, content=REPLY)):
            return otherwise
        lead, _, rest = self._turn(CALL, content=REPLY).partition(REPLY)
        calls = write_calls(format, [CALL])
        gap, found, _ = rest.partition(calls.lstrip())
        if not found or lead.strip() != format.before_answer.strip():
            return otherwise
        if not format.opener and not gap.strip():  # Nothing would tell the calls from the text.
            return None
        return gap.removesuffix(calls.removesuffix(calls.lstrip()))


def _unknown_spelling(value: Any, written: str) -> str:
    return (
        f"it writes the value {json.dumps(value)} as {written!r:.300}, which is none of the "
        "notations that the mask knows"
    )
