"""What a prompt suggests that the model will write: the request's words, numbers and phrases."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby

from masking.constraint import Constraint

_RECENT = 1024  # Tokens. Looking no further back keeps a turn's cost apart from the context's size.
_MOST_VALUES = 24  # Of one kind. A long result has hundreds, and their order says nothing.
_WORD = re.compile(r"[A-Z]?[a-z]{2,}|[^\W\d_]{3,}")
_NUMBER = re.compile(r"(?<![\w.])-?\d{1,15}(?:,\d{3})*(?:\.\d+)?")
_PHRASE = re.compile(
    r"""(?<!\w)(?:'([^'\n]+)'|"([^"\n]+)"|`([^`\n]+)`)(?!\w)"""  # In quotes.
    r"|(?<!\S)([\w~-]{0,40}[/#@._:][\w/#@.:?=&%~-]*[\w/])"  # A path, an address, an identifier.
    r"|(?<=[\w,:] )(?P<name>[A-Z]\w+(?: [A-Z0-9]\w*)*(?:, [A-Z]{2}\b)?)"  # In mid-sentence.
)
_REST_OF_WORD = re.compile(r"(?:[^\s\w]?\w)*")
_REST_OF_CLAUSE = re.compile(r"(?:[^.,;:?!\n]|[.,:]\S){0,80}")


def stems(text: str) -> set[str]:
    """The words of prose or of an identifier, cut short so that their inflections match."""
    return {word[:4].lower() for word in _WORD.findall(text)}


def escaped(text: str) -> str:
    """`text` as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class Hints:
    """The end of a prompt. Its last message is "the request", also when it is a tool's result."""

    def __init__(self, prompt: Sequence[int], constraint: Constraint) -> None:
        self._ids = prompt[-_RECENT:]
        self._constraint = constraint
        self.closer = constraint.compiled.format.after_arguments  # What follows a call's arguments.

    @cached_property
    def recent(self) -> str:
        """All of it, as text."""
        return self._constraint.compiled.vocabulary.decode(self._ids).decode(errors="ignore")

    @cached_property
    def request(self) -> str:
        """The last text between control tokens, before the assistant's header."""
        form, vocabulary = self._constraint.compiled.format, self._constraint.compiled.vocabulary
        borders = vocabulary.control | self._constraint.compiled.header.anchors
        pieces = (
            vocabulary.decode(list(ids)).decode(errors="ignore")
            for is_control, ids in groupby(self._ids, borders.__contains__)
            if not is_control
        )
        texts = [text for text in pieces if text.strip()]
        # A header's own words, such as "assistant", are no request.
        headers = form.after_user.header + form.after_results.header
        last = next((text for text in reversed(texts) if text.strip() not in headers), "")
        # Nor is a list of tools, which Llama puts in the first user's message.
        return last.rpartition("}\n")[2] if '"parameters": {' in last else last

    @cached_property
    def stems(self) -> set[str]:
        """The request's words."""
        return stems(self.request)

    @cached_property
    def numbers(self) -> list[str]:
        """The request's numbers, as JSON."""
        return [number.replace(",", "") for number in _NUMBER.findall(self.request)][:_MOST_VALUES]

    @cached_property
    def phrases(self) -> list[str]:
        """What in the request looks like a string argument. Bare names come last."""
        matches = sorted(_PHRASE.finditer(self.request), key=lambda match: bool(match["name"]))
        found = (match[match.lastindex or 0] for match in matches)
        return [phrase for phrase in found if not _NUMBER.fullmatch(phrase)][:_MOST_VALUES]

    def mentions(self, text: str) -> bool:
        """Whether the request holds `text`, in any case, and with spaces for underscores."""
        return text.lower().replace("_", " ") in self._folded

    def lists_more_after(self, text: str) -> bool:
        """Whether `text` stands in a list, and not at its end."""
        rest = self._folded.partition(text.lower() or "\0")[2]
        return rest.lstrip("'\"").startswith((",", " and "))

    def rest_of_phrase(self, start: str) -> str | None:
        """How a string that begins with `start` would go on, if it is taken from the request."""
        match = re.search(r"(?<!\w)" + re.escape(start), self.request, re.IGNORECASE)
        if not match:
            return None
        rest = (_REST_OF_CLAUSE if start.count(" ") > 1 else _REST_OF_WORD).match(
            self.request, match.end()
        )
        return rest[0] if rest else None

    @cached_property
    def _folded(self) -> str:
        return self.request.lower().replace("_", " ")
