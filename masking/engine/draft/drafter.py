"""Drafts of tokens that are likely but not forced, for the model to verify in the same pass."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from masking.constraint import ArgumentPosition, Constraint, State, TokenSet
from masking.engine.draft.arguments import ArgumentDrafter, Continuation
from masking.engine.draft.hints import Hints, escaped, stems
from masking.engine.draft.respell import respell
from masking.formats.call_format import ID, NAME, NUMBER
from masking.formats.writer import before_slot
from masking.tokenizer.vocabulary import common_start

_TAIL = 2048  # Bytes of the turn that a draft looks at.
_LOOKAHEAD = 32  # Characters. Enough for the tokenizer to settle on the first token.
_NGRAM = 16  # Text that has repeated this many characters is likely to go on repeating.
_LONG_STRING = 96  # Characters. Past that, a string is a document rather than a phrase.
_MOST_NAMES = 64  # Among more, words in common with the request say too little.
_NEAR = 64  # Characters within which a draft is lined up with what was written.


class _Draft(NamedTuple):
    """A turn so far."""

    state: State
    text: bytes = b""
    call: bytes = b""
    """The open call's arguments, as JSON."""
    earlier: bytes = b""
    """Those of the calls before it."""
    last: tuple[str, Any] = ("", None)
    """The name and the arguments of the last call."""


class Drafter:
    """The drafts of one turn. Each pass calls `start`, then `draft` and `add` for each token."""

    def __init__(self, prompt: Sequence[int], constraint: Constraint) -> None:
        self.constraint = constraint
        self._vocabulary = constraint.compiled.vocabulary
        self._hints = Hints(prompt, constraint)
        self._read = 0
        self._written = self._drafted = _Draft(constraint.start)
        self._likelihood = self._least = 1.0

    def start(self, ids: Sequence[int], min_likelihood: float) -> None:
        """Drop the last draft, and begin one after `ids`, the turn so far."""
        self._least = min_likelihood
        for token in ids[self._read :]:
            self._written = self._extended(self._written, token)
        self._read, self._drafted, self._likelihood = len(ids), self._written, 1.0

    def add(self, token: int) -> None:
        """Put a forced or drafted token on the draft."""
        self._drafted = self._extended(self._drafted, token)

    def draft(self, state: State, allowed: TokenSet) -> int | None:
        """The likeliest next token, or None if the draft would then be too unlikely to pay."""
        token, likelihood = self._in_name(state) or self._first_token(_first(self._ahead(state)))
        if token is None or token not in allowed:
            return None
        self._likelihood *= likelihood
        return token if self._likelihood >= self._least else None

    def look_up(self, ids: Sequence[int], min_likelihood: float) -> Iterator[int]:
        """A draft for a turn that has left its constraint, from earlier text alone."""
        text, joint = self._vocabulary.decode(ids[-_TAIL:]), 1.0
        while True:
            turn = text.decode(errors="ignore")
            ahead = _lookup(turn, self._hints.recent) or _lookup(turn, self._escaped)
            token, likelihood = self._first_token(ahead)
            if token is None or (joint := joint * likelihood) < min_likelihood:
                return
            yield token
            text += self._vocabulary.decode([token])

    def _extended(self, draft: _Draft, token: int) -> _Draft:
        before, text, call, earlier, last = draft
        state, piece = self.constraint.step(before, token), self._vocabulary.decode([token])
        position = self.constraint.position(before)
        if position and position.tool:
            call += position.transcriber.read(position.syntax, piece)[1]
            if state.tool < 0:  # The call is over, or else its name wasn't.
                with suppress(ValueError, RecursionError):
                    last = position.tool.name, json.loads(call)
                call, earlier = b"", (earlier + call)[-_TAIL:]
        return _Draft(state, (text + piece)[-_TAIL:], call, earlier, last)

    def _first_token(self, pieces: list[Continuation]) -> tuple[int | None, float]:
        text = "".join(piece for piece, _ in pieces).encode(errors="ignore")
        if not text:
            return None, 0
        token, joint = self._vocabulary.encode(text)[0], 1.0
        length = len(self._vocabulary.pieces[token])
        for piece, likelihood in pieces:
            if length > 0:
                joint *= likelihood
            length -= len(piece.encode(errors="ignore"))
        return token, joint

    def _in_name(self, state: State) -> tuple[int, float] | None:
        """The next token of the likeliest name, unless that name is complete."""
        constraint, (last, _) = self.constraint, self._drafted.last
        if not state.in_name:
            return None
        position = constraint.position(state)
        for name, likelihood in [(last, 0.85), *self._names] if last else self._names:
            if position and position.tool and position.tool.name == name:
                break
            if (token := state.towards(constraint.compiled.catalog.index[name])) is not None:
                return token, likelihood
        return None

    def _ahead(self, state: State) -> Iterable[Continuation]:
        constraint, form = self.constraint, self.constraint.compiled.format
        turn = self._drafted.text.decode(errors="ignore")
        if position := constraint.position(state):
            return self._in_arguments(position, turn)
        if not constraint.choice.think and self._drafted.text == self._no_thought:
            opening = before_slot(form.before_calls + form.before_name)
            return [(self._vocabulary.as_tokenized(opening), 0.6)]
        if self._drafted.earlier:  # After a call the turn mostly ends, which needs no draft.
            closing = form.after_calls.rstrip()
            return [(closing.lstrip() if turn[-1:].isspace() else closing, 0.6)]
        return _lookup(turn, self._hints.recent)

    def _in_arguments(self, position: ArgumentPosition, turn: str) -> list[Continuation]:
        tool, _, cursor, syntax, _ = position
        _, _, written, earlier, (name, arguments) = self._drafted
        if len(syntax.held) > 1 and syntax.closer.startswith(syntax.held):
            return [(syntax.closer[len(syntax.held) :].decode(errors="ignore"), 0.9)]
        call = written[-_TAIL:].decode(errors="ignore")
        string = call.rpartition(': "')[2]
        if tool and len(written) < _TAIL and not (cursor.quoted and _is_document(string)):
            before = arguments if name == tool.name else None
            drafter = ArgumentDrafter(
                position, before, self._hints, call, earlier.decode(errors="ignore")
            )
            ahead = [] if call and not cursor.levels else _first(drafter.ahead())
            if respelled := self._respelled(ahead or [("", 1)], call, turn, tool.name):
                return respelled
        form = self.constraint.compiled.format
        notation = form.parameters.scalars if tool and form.parameters else form.notation
        return _lookup(turn, self._hints.recent if notation.escapes == "none" else self._escaped)

    def _respelled(
        self, pieces: list[Continuation], call: str, turn: str, name: str
    ) -> list[Continuation]:
        """Translate continuations of the JSON `call` into continuations of the text `turn`."""
        form = self.constraint.compiled.format
        texts = [
            name + respell(text, form).replace(NAME, name).replace(NUMBER, "0").replace(ID, "")
            for text in accumulate((piece for piece, _ in pieces), initial=call)
        ]
        # The format's text can be ahead of the JSON or behind it, by a literal or so.
        whole, known, end = texts[-1], len(texts[0]), turn[-1:]
        places = [n for n in range(max(1, known - _NEAR), len(whole) + 1) if whole[n - 1] == end]
        fit = {n: len(common_start(whole[:n][::-1], turn[::-1][:_NEAR])) for n in places}
        at = max(places, key=lambda n: (fit[n], -abs(n - known)), default=len(whole))
        spans = pairwise([at, *(max(at, len(text)) for text in texts[1:])])
        return [(whole[a:b], p) for (a, b), (_, p) in zip(spans, pieces, strict=True) if a < b]

    @cached_property
    def _no_thought(self) -> bytes:
        return self._vocabulary.decode(self.constraint.think_prefill)

    @cached_property
    def _names(self) -> list[Continuation]:
        """The allowed names, by how much of their tool's wording the request shares."""
        catalog, asked = self.constraint.compiled.catalog, self._hints.stems
        if len(self.constraint.names) > _MOST_NAMES:
            return []
        scores = {}
        for name in self.constraint.names:
            summary = catalog.tools[catalog.index[name]].description[:200]
            scores[name] = 2 * len(asked & stems(name)) + len(asked & stems(summary))
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        return [(name, 0.8 if scores[name] else 0.3) for name in ranked]

    @cached_property
    def _escaped(self) -> str:
        return escaped(self._hints.recent)


def _first(pieces: Iterable[Continuation]) -> list[Continuation]:
    """As much of a continuation as decides its first token."""
    kept, room = [], _LOOKAHEAD
    for text, likelihood in pieces:
        kept.append((text[:room], likelihood))
        if (room := room - len(text)) <= 0:
            break
    return kept


def _lookup(text: str, prompt: str) -> list[Continuation]:
    """Prompt lookup: what followed the end of `text` where it last stood, in it or the prompt."""
    source = prompt + text
    end = text[-_NGRAM:]
    at = source.rfind(end, 0, -1) if len(end) >= _NGRAM // 2 else -1
    return [(source[at + len(end) :][:_LOOKAHEAD], 0.85)] if at >= 0 else []


def _is_document(string: str) -> bool:
    return len(string) > _LONG_STRING or "\\" in string
