"""All of a turn that is neither a name nor arguments: text, thinking, and the tags between."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np

from masking.constraint.glue import Glue
from masking.constraint.lexicon import Lexicon
from masking.constraint.scanner import (
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    Region,
    Scan,
    markers,
    scan,
)
from masking.constraint.tokens import TokenSet
from masking.tokenizer.vocabulary import Vocabulary


class Spot:
    """A place in the envelope. A subclass says where bytes lead; tokens follow from that."""

    def __init__(self, envelope: Envelope) -> None:
        self._envelope = envelope

    def read(self, data: bytes) -> Spot | None:
        """Where `data` leads from here, or None if it can't stand here."""
        return None if data else self

    def step(self, token: int) -> Spot | None:
        """Where a token leads, or None if it isn't allowed or ends the turn."""
        return None

    @cached_property
    def allowed(self) -> TokenSet:
        return TokenSet.of(self._envelope.ends, self._envelope.vocabulary.size)


Options: TypeAlias = tuple[tuple[bytes, Spot], ...]


class Fixed(Spot):
    """One of a few fixed texts must follow, split as the tokenizer splits it."""

    def __init__(self, envelope: Envelope, options: Options, may_end: bool) -> None:
        super().__init__(envelope)
        self._options = options
        self._may_end = may_end

    def read(self, data: bytes) -> Spot | None:
        if not data:
            return self
        for text, then in self._options:
            if data.startswith(text):
                return then.read(data[len(text) :])
        left = [(text[len(data) :], then) for text, then in self._options if text.startswith(data)]
        return self._envelope.fixed(*left) if left else None

    def step(self, token: int) -> Spot | None:
        return self._edges.get(token)

    @cached_property
    def allowed(self) -> TokenSet:
        ends = self._envelope.ends if self._may_end else ()
        return TokenSet.of([*self._edges, *ends], self._envelope.vocabulary.size)

    @cached_property
    def _edges(self) -> dict[int, Spot]:
        vocabulary, edges = self._envelope.vocabulary, {}
        for text, then in self._options:
            # The text's last token may run on into whatever comes next.
            for sequel in [b""] if then is self._envelope.name else self._envelope.sequels:
                token = vocabulary.encode(text + sequel)[0]
                if spot := self.read(vocabulary.pieces[token]):
                    edges[token] = spot
        return edges


class Prose(Spot):
    """Text or thinking: anything goes until a marker, whether it is one token or spelled out."""

    def __init__(self, envelope: Envelope, at: Scan) -> None:
        super().__init__(envelope)
        self._at = at
        self.thinking = at.region is Region.THINK
        settled = at.region is not Region.START and not at.held
        self._plain = envelope.lexicon.plain_in_prose if settled else b""

    def cut_short(self) -> Spot:
        """Where only the rest of the closing think tag may follow."""
        begun = self._at.held if THINK_CLOSE.startswith(self._at.held) else b""
        return self._envelope.fixed((THINK_CLOSE[len(begun) :], self._envelope.answer))

    def read(self, data: bytes) -> Spot | None:
        stretch = scan(self._at, data)
        if not stretch.marker:
            return self._envelope.prose(stretch.then)
        then = self._envelope.after(stretch.marker, stretch.region)
        return then and then.read(stretch.rest)

    def step(self, token: int) -> Spot | None:
        if 0 <= token < len(self._plain) and self._plain[token]:
            return self
        if token not in self.allowed or token in self._envelope.ends:
            return None
        return self.read(self._envelope.vocabulary.pieces[token])

    @cached_property
    def allowed(self) -> TokenSet:
        vocabulary, lexicon = self._envelope.vocabulary, self._envelope.lexicon
        flags, held = lexicon.usable.copy(), self._at.held
        completing = np.zeros_like(flags)
        for marker in markers(self._at.region):
            completing |= lexicon.containing(marker)
            if held and marker.startswith(held):
                completing |= lexicon.containing(marker[len(held) :], at_start=True)
        for token in completing.nonzero()[0].tolist():
            flags[token] = self.read(vocabulary.pieces[token]) is not None
        for tag, token in vocabulary.tags.items():
            flags[token] &= bool(scan(self._at, tag.encode()).marker)  # No stray tags.
        flags[list(self._envelope.ends)] = not self.thinking
        return TokenSet.from_flags(flags)


class Envelope:
    """The spots of one kind of turn. They are made on demand, and no tool or name enters them.

    Attributes:
        start: right after the assistant header.
        answer: after a think block.
        name: where a name begins. It takes nothing itself: the trie does.
        last: after the last call that may be made.
        between: after any other call.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        glue: Glue,
        ends: frozenset[int],
        *,
        text: bool,
        calls: bool,
        think: bool,
        empty_think: str,
    ) -> None:
        self.vocabulary = vocabulary
        self.lexicon = Lexicon.of(vocabulary)
        self.ends = ends
        self._spots: dict[object, Spot] = {}
        self.name, self.last = Spot(self), Spot(self)
        stem = glue.stem.encode()
        self.sequels = [gap + call for gap in (b"", b"\n", b"\n\n") for call in (b"", stem)]
        self.between = Fixed(self, ((glue.again.encode(), self.name),), may_end=True)

        call = (stem, self.name)
        self._in_call = self.fixed((stem.removeprefix(CALL_OPEN), self.name)) if calls else None
        self.answer = self.prose(Scan(Region.TEXT))
        if not text:
            self.answer = self.fixed(call)
            for blank in reversed(_spelled_after(vocabulary, THINK_CLOSE, b"\n\n")):
                self.answer = self.fixed(call, (bytes([blank]), self.answer))

        self._in_think = self.prose(Scan(Region.THINK)) if think else None
        if empty_think and not think:
            inside = empty_think.strip().encode().removeprefix(THINK_OPEN)
            self._in_think = self.fixed(
                (_spelled_after(vocabulary, THINK_OPEN, inside), self.answer)
            )
        thought = [(THINK_OPEN, self._in_think)] if self._in_think else []
        self.start = self.prose(Scan()) if text else self.fixed(call, *thought)

    def fixed(self, *options: tuple[bytes, Spot]) -> Spot:
        return self._spot(options, lambda: Fixed(self, options, may_end=False))

    def prose(self, at: Scan) -> Spot:
        return self._spot(at, lambda: Prose(self, at))

    def after(self, marker: bytes, region: Region) -> Spot | None:
        """Where a marker in prose leads, or None if this kind of turn has no place for it."""
        if marker == CALL_OPEN:
            return None if region is Region.THINK else self._in_call
        return self._in_think if marker == THINK_OPEN else self.answer

    def _spot(self, key: object, make: Callable[[], Spot]) -> Spot:
        return self._spots.get(key) or self._spots.setdefault(key, make())


def _spelled_after(vocabulary: Vocabulary, tag: bytes, text: bytes) -> bytes:
    return vocabulary.as_tokenized((tag + text).decode()).encode().removeprefix(tag)
