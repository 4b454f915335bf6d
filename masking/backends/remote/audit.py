"""Tells a reply that its structural tag rules out from one that is merely invalid.

A call that breaks a keyword which no grammar enforces is the model's doing, and is rejected as
it would be locally. A reply that the tag doesn't match is the server's doing, and an error.
"""

import json

from jsonschema import Draft202012Validator, validators

from masking.constraint import Constraint
from masking.constraint.tags.turn import Tags
from masking.schema.export import Json
from masking.turn import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Event,
    ReasoningDelta,
    RejectedCall,
    TextDelta,
    Turn,
)

_ALWAYS_ENFORCED = {
    *("$ref", "anyOf", "type", "enum", "const", "minimum", "maximum"),
    *("properties", "additionalProperties", "required", "items", "prefixItems"),
}
_Enforced = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    dict.fromkeys(Draft202012Validator.VALIDATORS.keys() - _ALWAYS_ENFORCED, lambda *_: ()),
)


class Audit:
    """Watches the events of one turn."""

    def __init__(self, constraint: Constraint, tags: Tags) -> None:
        self._constraint, self._tags = constraint, tags
        self._calls_only = constraint.choice.mode in ("required", "specified")
        self._calls, self._id = 0, ""
        self._arguments: list[str] = []

    def breach(self, event: Event) -> str | None:
        """What the server wrote against the constraint, if `event` shows that it did."""
        choice = self._constraint.choice
        match event:
            case TextDelta(text) if text.strip() and (self._calls_only or self._calls):
                return "text where only a call may stand"
            case ReasoningDelta() if not choice.think:
                return "a think block"
            case CallStart(name=name):
                self._calls += event.id != self._id
                self._id, self._arguments = event.id, []
                is_free = self._tags.faithful and choice.mode == "auto"
                is_allowed = is_free or not name or name in self._constraint.names
                if choice.mode == "none" or not is_allowed:
                    return f"a call to {name}" if name else "a call"
                if self._calls > (choice.max_calls or self._calls):
                    return f"more than {choice.max_calls} call(s)"
            case ArgumentsDelta():
                self._arguments.append(event.text)
            case CallEnd(RejectedCall() as call) if call.reason != "cut_off":
                return self._in_call(call)
            case Turn() if event.finish != "length":
                return self._in_turn(event)
        return None

    def _in_turn(self, turn: Turn) -> str | None:
        constraint = self._constraint
        for rejected in turn.rejected:
            # To a tag, every end but the server's own is text, which a JSON string may hold.
            if rejected.reason == "cut_off" and len(constraint.compiled.ends) == 1:
                return "the end of its turn inside a call"
            if rejected.is_answer:
                return self._in_answer(rejected.text)
        return "no call" if self._calls_only and not self._calls else None

    def _in_call(self, call: RejectedCall) -> str | None:
        if self._tags.faithful:
            return None  # Its arguments are free.
        if call.reason == "unparsable" and self._constraint.compiled.format.parameters:
            return None  # Raw text can run into its closer, and so be read in two ways.
        if not (call.name and self._arguments):
            return "a call that is not a name and its arguments"
        try:
            schema = self._tags.schema(self._constraint.choice, call.name)
            valid = _matches("".join(self._arguments), schema)
        except ValueError:
            return "a call that is not JSON"
        return None if valid else f"arguments that {call.name} doesn't take"

    def _in_answer(self, text: str) -> str | None:
        try:
            valid = _matches(text, self._tags.answer_schema(self._constraint.choice))
        except ValueError:
            return "an answer that is not JSON"
        return None if valid else "an answer that its schema doesn't take"


def _matches(text: str, schema: Json) -> bool:
    """Whether a tag for `schema` may have let `text` through. Raises ValueError if it's no JSON."""
    try:
        # xgrammar lets a raw tab into a string with a length limit, but never a NaN.
        value = json.loads(text, strict=False, parse_int=_capped, parse_constant=int)
        return bool(_Enforced(schema).is_valid(value))
    except RecursionError:  # It is rejected anyway, as nesting too deeply.
        return True


def _capped(digits: str) -> int:
    """A tag doesn't cap digits, but Python does."""
    return int(digits[:400])
