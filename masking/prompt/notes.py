"""What a prompt says beyond its messages. A note comes last, so the cache before it holds."""

import json
from datetime import date

from masking.choice import Choice

DATE, ANSWER = "Today's date is now ", "Write your answer as JSON"
"""How each kind of note starts."""


def date_note(day: date) -> str:
    return f"{DATE}{day:%Y-%m-%d}."


def answer_note(choice: Choice) -> str:
    """Shows the schema that a reply is held to. Empty if there is none."""
    if choice.answer is None:
        return ""
    when = ", once you need no more tools," if choice.mode == "auto" else ""
    schema = json.dumps(choice.answer, ensure_ascii=False)
    return f"{ANSWER}{when} in this schema:\n{schema}"
