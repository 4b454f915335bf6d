"""Guesses at tokens that are likely but not forced, for the model to verify in the same pass."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from masking.constraint import Constraint, State, TokenSet
from masking.decoding.guess import Arguments, Guess
from masking.decoding.hints import Hints, escaped, stems

_TAIL = 2048  # Bytes of the turn that a guess looks at.
_LOOKAHEAD = 32  # Characters. Enough for the tokenizer to settle on the first token.
_ECHO = 16  # Text that has repeated this many characters is likely to go on repeating.
_LONG_STRING = 96  # Characters. Past that, a string is a document rather than a phrase.
_MOST_NAMES = 64  # Among more, words in common with the request say too little.


class Drafter:
    """Guesses for one turn. Each pass `start`s a draft, then `guess`es and `add`s its tokens.

    Args:
        worthwhile: the likelihood below which a draft isn't continued.
    """

    def __init__(self, prompt: Sequence[int], constraint: Constraint, worthwhile: float) -> None:
        self._constraint = constraint
        self._worthwhile = worthwhile
        self._vocabulary = constraint.vocabulary
        self._hints = Hints(prompt, constraint)
        self._read = 0
        self._written = self._drafted = b""
        self._likelihood = 1.0

    def start(self, ids: Sequence[int]) -> None:
        """Drop the last draft, and begin one after `ids`, the turn so far."""
        self._written = (self._written + self._vocabulary.decode(ids[self._read :]))[-_TAIL:]
        self._read, self._drafted, self._likelihood = len(ids), self._written, 1.0

    def add(self, token: int) -> None:
        """Put a forced or guessed token on the draft."""
        self._drafted += self._vocabulary.pieces[token]

    def guess(self, state: State, allowed: TokenSet) -> int | None:
        """The likeliest next token, or None if the draft would then be too unlikely to pay."""
        guesses = _first(self._ahead(state, self._drafted.decode(errors="ignore")))
        text = "".join(piece for piece, _ in guesses).encode(errors="ignore")
        token = next(iter(self._vocabulary.encode(text)), None) if text else None
        if token is None or token not in allowed:
            return None
        length = len(self._vocabulary.pieces[token])
        for piece, likelihood in guesses:
            if length > 0:
                self._likelihood *= likelihood
            length -= len(piece.encode(errors="ignore"))
        return token if self._likelihood >= self._worthwhile else None

    def _ahead(self, state: State, turn: str) -> Iterable[Guess]:
        form = self._constraint.format
        earlier, _, call = turn.rpartition(form.opener)
        last = _loaded(earlier.rpartition(form.opener)[2].rpartition(form.closer)[0])
        if self._constraint.in_name(state):
            return self._name(call, last.get("name"))
        if position := self._constraint.position(state):
            cursor, string = position.cursor, call.rpartition(': "')[2]
            if not cursor.levels and (closed := cursor.text.decode()).strip():
                return [(("}" + self._hints.closer).removeprefix(closed), 1)]
            if cursor.quoted and (len(string) > _LONG_STRING or "\\" in string):
                return _echo(string, self._escaped_prompt)
            before = last.get("arguments") if last.get("name") == position.tool.name else None
            ahead = list(Arguments(position, before, self._hints, call, earlier).ahead())
            return ahead or _echo(call, self._escaped_prompt)
        if not turn and not self._constraint.choice.think:
            return [(self._vocabulary.as_tokenized(form.before_name), 0.6)]
        # After a call the turn mostly ends, and the last token of a pass needs no guess.
        return [] if turn.endswith(form.closer) else _echo(turn, self._hints.recent)

    def _name(self, call: str, last: str | None) -> Iterator[Guess]:
        form = self._constraint.format
        likely = [(last, 0.85)] if last else []
        for name, likelihood in [*likely, *self._names]:
            whole = form.before_name.removeprefix(form.opener) + name + form.after_name
            if whole.startswith(call):
                yield whole[len(call) :], likelihood
                return

    @cached_property
    def _names(self) -> list[Guess]:
        """The allowed names, by how much of their tool's wording the request shares."""
        catalog, asked = self._constraint.catalog, self._hints.stems
        if len(self._constraint.names) > _MOST_NAMES:
            return []
        scores = {}
        for name in self._constraint.names:
            summary = catalog.tools[catalog.index[name]].description[:200]
            scores[name] = 2 * len(asked & stems(name)) + len(asked & stems(summary))
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        return [(name, 0.8 if scores[name] else 0.3) for name in ranked]

    @cached_property
    def _escaped_prompt(self) -> str:
        return escaped(self._hints.recent)


def _first(guesses: Iterable[Guess]) -> list[Guess]:
    """As much of a guess as decides its first token."""
    kept, room = [], _LOOKAHEAD
    for text, likelihood in guesses:
        kept.append((text[:room], likelihood))
        if (room := room - len(text)) <= 0:
            break
    return kept


def _echo(text: str, prompt: str) -> list[Guess]:
    """What followed the last time that the end of `text` was written, in it or in the prompt."""
    source = prompt + text
    end = text[-_ECHO:]
    at = source.rfind(end, 0, -1) if len(end) >= _ECHO // 2 else -1
    return [(source[at + len(end) :][:_LOOKAHEAD], 0.85)] if at >= 0 else []


def _loaded(body: str) -> dict[str, Any]:
    try:
        call = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return call if isinstance(call, dict) and isinstance(call.get("name"), str) else {}
