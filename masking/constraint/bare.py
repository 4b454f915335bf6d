"""How a call starts where it is bare JSON, with no opener to tell it from a reply.

Models of such a format also start calls in ways that their template never writes, and a reply may
be JSON that starts just like a call.
"""

import json
import re
from typing import NamedTuple

from masking.formats.call_format import CallFormat

NAME_KEYS, ARGUMENT_KEYS = ("name", "function"), ("parameters", "arguments")
"""The keys that models write, whichever their template has."""
_NAME = r"[\w.:/-]+"
_TYPE = r'(?:"type"\s*:\s*"function"\s*,\s*)?'
_ANY_NAME = re.compile(rb'((?:"name"|"function"):"|\A\[|\A<function=|\()[\w.:/-]+')


class BareStarts(NamedTuple):
    """Regular expressions for the start of a turn, in the dialect that Python and ECMA share."""

    up_to_name: str
    """It goes on with a name, like the template's own start."""
    certain: str
    """It is a call even in a turn that may make none."""
    foreign: str
    """It is a call that the mask can't carry on."""
    own: str
    """The template's own start, as text."""


def bare_starts(form: CallFormat) -> BareStarts | None:
    """None unless the format has a call that starts with its JSON object, and with the name."""
    starts = [(form.before_calls + form.before_name, form.opener)]
    starts += [(other.before, other.opener) for other in form.other_openings]
    own = next((text.lstrip() for text, opener in starts if not opener), "")
    name = re.fullmatch(r'\{\s*"(\w+)"\s*:\s*"', own)
    arguments = re.fullmatch(r'"\s*,\s*"(\w+)"\s*:\s*', form.after_name)
    if not name or not arguments or form.before_answer:
        return None
    name_key, key = _keys(name[1], *NAME_KEYS), _keys(arguments[1], *ARGUMENT_KEYS)
    up_to_name, rest = rf'\{{\s*{_TYPE}{name_key}\s*"', rf'{_NAME}"\s*,\s*{key}'
    foreign = [
        rf'\{{\s*{_TYPE}"function"\s*:\s*\{{\s*{name_key}\s*"{rest}',
        rf"<function={_NAME}>",
        rf"\{{\s*{_TYPE}{key}\s*\{{",
        rf"\[{_NAME}\((?:\w+=|\)\])",
    ]
    certain = [up_to_name + rest, *foreign[:2]]
    return BareStarts(up_to_name, "|".join(certain), "|".join(foreign), own)


def shortest(held: bytes) -> bytes:
    """A text that may yet start a call, with no more than what decides whether it does."""
    terse = _ANY_NAME.sub(rb"\1_", b"".join(held.split()))
    return terse + b" " * (terse.endswith(b":") and held[-1:].isspace())


def _keys(*keys: str) -> str:
    return rf"(?:{'|'.join(map(json.dumps, dict.fromkeys(keys)))})\s*:"
