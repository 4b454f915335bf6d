"""What a prompt says beyond its messages. A note comes last, so the cache before it holds."""

import json
import re
from datetime import date

from masking.choice import Choice

DATE = re.compile(r"Today's date is now [\d-]{10}\.")
ANSWER = re.compile(r"Write your answer as JSON(,[a-z ]+,)? in this schema:\n\{.*\}")
"""These match the whole of each kind of note, since a user's own message may start like one."""


def date_note(day: date) -> str:
    return f"Today's date is now {day:%Y-%m-%d}."


def answer_note(choice: Choice) -> str:
    """Shows the schema that a reply is held to. Empty if there is none."""
    if choice.answer is None:
        return ""
    when = ", once you need no more tools," if choice.mode == "auto" else ""
    schema = json.dumps(choice.answer, ensure_ascii=False)
    return f"Write your answer as JSON{when} in this schema:\n{schema}"
