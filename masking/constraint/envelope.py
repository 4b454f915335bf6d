"""All of a turn that is neither a name nor arguments: text, thinking, and the tags between."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np

from masking.constraint.scanner import Region, Scan, Scanner
from masking.constraint.tokens import TokenSet, TokenTables
from masking.constraint.trie import Segments
from masking.formats.call_format import CallFormat
from masking.tokenizer.vocabulary import Vocabulary


class Place:
    """A place in the envelope. A subclass says where bytes lead; tokens follow from that."""

    def __init__(self, envelope: Envelope) -> None:
        self._envelope = envelope

    def read(self, data: bytes) -> Place | None:
        """Where `data` leads from here, or None if it can't stand here."""
        return None if data else self

    def step(self, token: int) -> Place | None:
        """Where a token leads, or None if it isn't allowed or ends the turn."""
        return None

    @cached_property
    def allowed(self) -> TokenSet:
        return TokenSet.of(self._envelope.ends, self._envelope.vocabulary.size)


Options: TypeAlias = tuple[tuple[bytes, Place], ...]


class Literal(Place):
    """One of a few fixed texts must follow, split as the tokenizer splits it."""

    def __init__(self, envelope: Envelope, options: Options, may_end: bool) -> None:
        super().__init__(envelope)
        self._options = options
        self._may_end = may_end

    def read(self, data: bytes) -> Place | None:
        if not data:
            return self
        for text, then in self._options:
            if data.startswith(text):
                return then.read(data[len(text) :])
        left = [(text[len(data) :], then) for text, then in self._options if text.startswith(data)]
        return self._envelope.literal(*left) if left else None

    def step(self, token: int) -> Place | None:
        return self._edges.get(token)

    @cached_property
    def allowed(self) -> TokenSet:
        ends = self._envelope.ends if self._may_end else ()
        return TokenSet.of([*self._edges, *ends], self._envelope.vocabulary.size)

    @cached_property
    def _edges(self) -> dict[int, Place]:
        vocabulary, edges = self._envelope.vocabulary, {}
        for text, then in self._options:
            # The text's last token may run on into whatever comes next.
            for sequel in [b""] if then is self._envelope.name else self._envelope.sequels:
                token = vocabulary.encode(text + sequel)[0]
                if place := self.read(vocabulary.pieces[token]):
                    edges[token] = place
        return edges


class Prose(Place):
    """Text or thinking: anything goes until a marker, whether it is one token or spelled out."""

    def __init__(self, envelope: Envelope, at: Scan) -> None:
        super().__init__(envelope)
        self._at, self._scanner = at, envelope.scanner
        self.thinking = at.region is Region.THINK
        settled = at.region is not Region.START and not at.held
        self._plain = envelope.plain if settled else b""

    def cut_short(self) -> Place:
        """Where only the rest of the closing think tag may follow."""
        closer = self._scanner.think_close
        begun = self._at.held if closer.startswith(self._at.held) else b""
        return self._envelope.literal((closer[len(begun) :], self._envelope.answer))

    def read(self, data: bytes) -> Place | None:
        stretch = self._scanner.scan(self._at, data)
        if not stretch.marker:
            return self._envelope.prose(stretch.then)
        then = self._envelope.after(stretch.marker, stretch.region)
        return then and then.read(stretch.rest)

    def step(self, token: int) -> Place | None:
        if 0 <= token < len(self._plain) and self._plain[token]:
            return self
        if token not in self.allowed or token in self._envelope.ends:
            return None
        return self.read(self._envelope.vocabulary.pieces[token])

    @cached_property
    def allowed(self) -> TokenSet:
        vocabulary, tables = self._envelope.vocabulary, self._envelope.tables
        flags, held = tables.usable.copy(), self._at.held
        completing = np.zeros_like(flags)
        for marker in self._scanner.markers[self._at.region]:
            completing |= tables.containing(marker)
            if held and marker.startswith(held):
                completing |= tables.containing(marker[len(held) :], at_start=True)
        for token in completing.nonzero()[0].tolist():
            flags[token] = self.read(vocabulary.pieces[token]) is not None
        for tag, token in vocabulary.tags.items():
            flags[token] &= bool(
                self._scanner.scan(self._at, tag.encode()).marker
            )  # No stray tags.
        flags[list(self._envelope.ends)] = not self.thinking
        return TokenSet.from_flags(flags)


class Envelope:
    """The places of one kind of turn. They are made on demand, and no tool or name enters them.

    Attributes:
        start: right after the assistant header.
        answer: after a think block.
        name: where a name begins. It takes nothing itself: the trie does.
        last: after the last call that may be made.
        between: after any other call.
        plain: flags the tokens that can't begin a marker, and so leave text as it was.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        form: CallFormat,
        segments: Segments,
        ends: frozenset[int],
        *,
        text: bool,
        calls: bool,
        think: bool,
    ) -> None:
        self.vocabulary = vocabulary
        self.tables = TokenTables.of(vocabulary)
        self.ends, self.scanner = ends, Scanner(form)
        opener, think_open = self.scanner.opener, self.scanner.think_open
        starts = {marker[:1] for marker in (opener, think_open, self.scanner.think_close)}
        marking = np.any([self.tables.containing(start) for start in starts], axis=0)
        self.plain = (self.tables.usable & ~marking).tobytes()
        self._places: dict[object, Place] = {}
        self.name, self.last = Place(self), Place(self)
        stem, again = segments.opening.encode(), segments.again.encode()
        self.sequels = [gap + call for gap in (b"", b"\n", b"\n\n") for call in (b"", stem)]
        self.between = Literal(self, ((again, self.name),), may_end=True)

        call = (stem, self.name)
        self._in_call = self.literal((stem.removeprefix(opener), self.name)) if calls else None
        self.answer = self.prose(Scan(Region.TEXT))
        if not text:
            self.answer = self.literal(call)
            for blank in reversed(_spelled_after(vocabulary, self.scanner.think_close, b"\n\n")):
                self.answer = self.literal(call, (bytes([blank]), self.answer))

        self._in_think = self.prose(Scan(Region.THINK)) if think else None
        if (empty_think := form.after_user.empty_think) and not think:
            inside = empty_think.strip().encode().removeprefix(think_open)
            self._in_think = self.literal(
                (_spelled_after(vocabulary, think_open, inside), self.answer)
            )
        thought = [(think_open, self._in_think)] if self._in_think else []
        self.start = self.prose(Scan()) if text else self.literal(call, *thought)

    def literal(self, *options: tuple[bytes, Place]) -> Place:
        return self._place(options, lambda: Literal(self, options, may_end=False))

    def prose(self, at: Scan) -> Place:
        return self._place(at, lambda: Prose(self, at))

    def after(self, marker: bytes, region: Region) -> Place | None:
        """Where a marker in prose leads, or None if this kind of turn has no place for it."""
        if marker == self.scanner.opener:
            return None if region is Region.THINK else self._in_call
        return self._in_think if marker == self.scanner.think_open else self.answer

    def _place(self, key: object, make: Callable[[], Place]) -> Place:
        return self._places.get(key) or self._places.setdefault(key, make())


def _spelled_after(vocabulary: Vocabulary, tag: bytes, text: bytes) -> bytes:
    return vocabulary.as_tokenized((tag + text).decode()).encode().removeprefix(tag)
