"""The mask for all of a turn but names and arguments: text, thinking, and the tags between."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeAlias

import numpy as np

from masking.constraint.scanner import Region, Scan, Scanner
from masking.constraint.segments import Route, Segments
from masking.constraint.tokens import TokenSet, token_tables
from masking.formats.call_format import SLOT, SLOT_VALUES, CallFormat, SlotValue

_PROSE = (Region.TEXT, Region.CODE, Region.PREAMBLE, Region.THINK)


class EnvelopeNode:
    """A state outside names and arguments. This base class is the end of the turn."""

    def __init__(self, envelope: Envelope) -> None:
        self._envelope = envelope
        self.members: tuple[EnvelopeNode, ...] = (self,)

    def read(self, data: bytes) -> EnvelopeNode | None:
        """The node after `data`, or None if `data` isn't allowed here."""
        return None if data else self

    def step(self, token: int) -> EnvelopeNode | None:
        """The node after a token, or None if it isn't allowed or ends the turn."""
        return None

    @cached_property
    def allowed(self) -> TokenSet:
        return TokenSet.of(self._envelope.ends, self._envelope.vocabulary.size)


Option: TypeAlias = tuple[bytes, EnvelopeNode | None]


class Either(EnvelopeNode):
    """Several nodes at once, until the next tokens tell them apart."""

    def __init__(self, envelope: Envelope, members: tuple[EnvelopeNode, ...]) -> None:
        super().__init__(envelope)
        self.members = members

    def read(self, data: bytes) -> EnvelopeNode | None:
        return self._envelope.either(member.read(data) for member in self.members)


class BeforeName(EnvelopeNode):
    """Before a name between `lead` and `after`. The constraint goes on in that name trie."""

    def __init__(self, envelope: Envelope, lead: str, after: str) -> None:
        super().__init__(envelope)
        self.lead, self.after = lead, after

    def read(self, data: bytes) -> EnvelopeNode | None:
        text = data.decode(errors="replace")
        if not self.lead.startswith(text):
            return None
        return self._envelope.name(self.lead.removeprefix(text), self.after)


class Literal(EnvelopeNode):
    """One of a few fixed texts must follow, split as the tokenizer splits it."""

    def __init__(self, envelope: Envelope, options: tuple[Option, ...], may_end: bool) -> None:
        super().__init__(envelope)
        self._options = options
        self._may_end = may_end

    def read(self, data: bytes) -> EnvelopeNode | None:
        if not data:
            return self
        return self._envelope.literal(
            (text[len(data) :], then and then.read(data[len(text) :]))
            for text, then in self._options
            if text.startswith(data) or data.startswith(text)
        )

    def step(self, token: int) -> EnvelopeNode | None:
        return self._edges.get(token)

    @cached_property
    def allowed(self) -> TokenSet:
        ends = self._envelope.ends if self._may_end else ()
        return TokenSet.of([*self._edges, *ends], self._envelope.vocabulary.size)

    @cached_property
    def _edges(self) -> dict[int, EnvelopeNode]:
        vocabulary, edges = self._envelope.vocabulary, {}
        for text, then in self._options:
            # The text's last token may run on into whatever comes next.
            sequels = [b""] if isinstance(then, BeforeName) else self._envelope.sequels
            tokens = {vocabulary.encode(text + sequel)[0] for sequel in sequels}
            if isinstance(then, Prose):
                running_on = self._envelope.tables.containing(text, at_start=True)
                tokens |= set(running_on.nonzero()[0].tolist()) - self._envelope.tags
            for token in tokens:
                if node := self.read(vocabulary.pieces[token]):
                    edges[token] = node
        return edges


class InSlot(EnvelopeNode):
    """Inside a call's id or number."""

    def __init__(self, envelope: Envelope, slot: SlotValue, then: EnvelopeNode) -> None:
        super().__init__(envelope)
        self._slot, self._then = slot, then

    def read(self, data: bytes) -> EnvelopeNode | None:
        characters, least, most = self._slot
        if len(data) > most or data.strip(characters.encode()):
            return None
        rest = SlotValue(characters, max(0, least - len(data)), most - len(data))
        return self._envelope.slot(rest, self._then)

    def step(self, token: int) -> EnvelopeNode | None:
        return self.read(self._envelope.vocabulary.pieces[token]) if token in self.allowed else None

    @cached_property
    def allowed(self) -> TokenSet:
        characters, _, most = self._slot
        return TokenSet.from_flags(self._envelope.tables.made_of(characters.encode(), most))


class Prose(EnvelopeNode):
    """Text or thinking: anything goes until a marker, whether it is one token or spelled out.

    Attributes:
        in_bare_name: whether the text so far may be a name, in a format that has no opener.
        names: where a name would come, if the next token may both end an opener and start one.
    """

    def __init__(self, envelope: Envelope, at: Scan) -> None:
        super().__init__(envelope)
        self._at, self._scanner = at, envelope.scanner
        self.thinking = at.region is Region.THINK
        is_first = at.region in (Region.START, Region.ANSWER)
        self.in_bare_name = bool(is_first and at.held and self._scanner.name_end)
        has_code = at.region in (Region.TEXT, Region.CODE) and self._scanner.run_starts
        settled = at.region in _PROSE and not at.held and (at.code.is_settled or not has_code)
        self._plain = envelope.plain if settled else b""
        ahead = envelope.marked(at.region, at.held)
        self.names = [p for p in ahead.members if isinstance(p, BeforeName)] if ahead else []

    def cut_short(self) -> EnvelopeNode | None:
        """The node that forces the rest of the closing think tag, once the budget is spent."""
        begun = self._at.held if self._scanner.think_close.startswith(self._at.held) else b""
        return self._envelope.marked(Region.THINK, begun)

    def read(self, data: bytes) -> EnvelopeNode | None:
        region, _, marker, rest, then = self._scanner.scan(self._at, data)
        if not marker:
            return self._envelope.prose(then)
        if (own := self._scanner.as_templates(marker)) is None:
            return self._envelope.foreign_call
        node = self._envelope.marked(region, own + rest)
        return None if self.names and own == marker and isinstance(node, BeforeName) else node

    def step(self, token: int) -> EnvelopeNode | None:
        if 0 <= token < len(self._plain) and self._plain[token]:
            return self
        if token not in self.allowed or token in self._envelope.ends:
            return None
        return self._after(token)

    @cached_property
    def allowed(self) -> TokenSet:
        envelope, scanner, (region, held, _) = self._envelope, self._scanner, self._at
        tables, markers = envelope.tables, [*scanner.markers[region]]
        if region in (Region.START, Region.ANSWER, Region.CODE):
            markers += filter(None, [*scanner.markers[Region.TEXT], scanner.name_end])
        flags, doubtful = tables.usable.copy(), np.zeros_like(tables.usable)
        doubtful[list(envelope.tags)] = True
        for marker in markers:
            doubtful |= tables.completing(marker, held)
        if held and region in (Region.START, Region.ANSWER):
            doubtful[self._completing_bare_start()] = True
        for token in (doubtful & flags).nonzero()[0].tolist():
            flags[token] = self._after(token) is not None
        flags[list(envelope.ends)] = region not in (Region.THINK, Region.PREAMBLE)
        return TokenSet.from_flags(flags)

    def _completing_bare_start(self) -> list[int]:
        if not (starts := self._scanner.bare):
            return []
        tables, pieces = self._envelope.tables, self._envelope.vocabulary.pieces
        last = np.logical_or.reduce([tables.containing(bytes([byte])) for byte in b'":{>=]'])
        texts = ((token, self._at.held + pieces[token]) for token in last.nonzero()[0].tolist())
        return [token for token, text in texts if any(start.match(text) for start in starts)]

    def _after(self, token: int) -> EnvelopeNode | None:
        """Where a token leads. A tag is quoted, or else part of a marker whose rest is forced."""
        piece = self._envelope.vocabulary.pieces[token]
        if token in self._envelope.tags:
            _, _, marker, _, (region, held, _) = self._scanner.scan(self._at, piece)
            is_quoted = region is Region.CODE and not self._envelope.header.startswith(piece)
            if not marker and not is_quoted:
                return self._envelope.marked(region, held) if held.endswith(piece) else None
        return self.read(piece)


class Envelope:
    """The nodes for one kind of turn. They are made on demand, and don't depend on the tools.

    Args:
        answer: "text", "value" for JSON in a schema, or None if the turn must make calls.

    Attributes:
        start: right after the assistant header.
        value: before an answer in a schema. The constraint goes on in that answer's grammar.
        last: after the last call that may be made.
        between: after any other call.
        foreign_call: after the start of a call in a spelling that has no grammar here. The turn
            ends, and the call is rejected: to ban that start would leave it standing as a reply.
        plain: flags the tokens that can't begin a marker or a line, and so leave text as it was.
    """

    def __init__(
        self,
        segments: Segments,
        scanner: Scanner,
        ends: frozenset[int],
        *,
        answer: str | None,
        calls: bool,
        think: bool,
    ) -> None:
        form, vocabulary = segments.format, segments.vocabulary
        self.vocabulary, self.scanner, self.ends = vocabulary, scanner, ends
        self.tables, self.tags = token_tables(vocabulary), frozenset(vocabulary.tags.values())
        self._segments, self.header = segments, form.after_user.header.encode()
        self._nodes: dict[object, EnvelopeNode] = {}
        self._end, self.value = EnvelopeNode(self), EnvelopeNode(self)
        self._marked: dict[Region, EnvelopeNode | None] = {}
        opening = segments.first[0].fixed.encode()
        self.sequels = [gap + call for gap in (b"", b"\n", b"\n\n") for call in (b"", opening)]

        closing = self._endings(segments.after_calls)
        self.last = self.literal(closing)
        self.between = self.literal([*closing, *self._ways([segments.again])])
        routes = segments.first if calls else []
        if answer is None:  # Once a call has begun as the template's does, it may as well go on so.
            routes = [r for r in routes if r is routes[0] or r.fixed != routes[0].fixed]
        self.foreign_call = self._end if calls else None
        self._marked[Region.TEXT] = self.literal(self._out_of_text(form, routes))
        self._marked[Region.CODE] = self._marked[Region.TEXT]
        self._marked[Region.ANSWER] = _stripped(self, self._ways(routes))

        ways = self._ways(routes)
        if answer == "value":
            ways.append((form.before_answer.encode(), self.value))
        elif answer and form.before_answer:
            ways.append((form.before_answer.encode(), self.prose(Scan(Region.TEXT))))
        if answer == "text" and form.before_preamble:
            ways.append((form.before_preamble.encode(), self.prose(Scan(Region.PREAMBLE))))
        free = answer == "text" and not form.before_answer
        after = self.prose(Scan(scanner.answer)) if free else self._after_thought(form, ways)
        self._marked[Region.THINK] = self.literal([(scanner.think_close, after)])
        self._marked[Region.PREAMBLE] = self._marked[Region.THINK]
        thoughts = self._thoughts(form, after, think)
        self._marked[Region.START] = _stripped(self, [*self._ways(routes), *thoughts])
        self.start = self.prose(Scan()) if free else self.literal([*ways, *thoughts])

    @cached_property
    def plain(self) -> bytes:
        markers = self.scanner.markers
        flags = self.tables.usable.copy()
        starts = {marker[:1] for region in _PROSE for marker in markers[region]}
        for start in starts.union(self.scanner.run_starts, [b"\n"]):
            flags &= ~self.tables.containing(start)
        flags[list(self.tags)] = False
        return flags.tobytes()

    def marked(self, region: Region, data: bytes) -> EnvelopeNode | None:
        """The node after bytes that start with a marker. None if this kind of turn bans them."""
        start = self._marked.get(region)
        return start and start.read(data)

    def literal(self, options: Iterable[Option]) -> EnvelopeNode | None:
        """The node at which one of some fixed texts must follow, each with its next node."""
        ways = [self._up_to_slot(text, then) for text, then in dict.fromkeys(options) if then]
        texts = tuple(way for way in ways if way[0])
        nodes = [then for text, then in ways if not text]
        if texts:
            may_end = self._end in nodes
            nodes = [node for node in nodes if node is not self._end]
            nodes.append(self._node((texts, may_end), lambda: Literal(self, texts, may_end)))
        return self.either(nodes)

    def either(self, nodes: Iterable[EnvelopeNode | None]) -> EnvelopeNode | None:
        members = tuple(dict.fromkeys(each for one in nodes if one for each in one.members))
        if len(members) <= 1:
            return members[0] if members else None
        return self._node(members, lambda: Either(self, members))

    def name(self, lead: str, after: str) -> EnvelopeNode:
        return self._node((lead, after), lambda: BeforeName(self, lead, after))

    def slot(self, slot: SlotValue, then: EnvelopeNode) -> EnvelopeNode | None:
        more = self._node((slot, then), lambda: InSlot(self, slot, then))
        return self.either([more if slot.most else None, None if slot.least else then])

    def prose(self, at: Scan) -> EnvelopeNode | None:
        at = self.scanner.canonical(at)
        prose = self._node(at, lambda: Prose(self, at))
        return self.either([prose, *prose.names]) if isinstance(prose, Prose) else None

    def _ways(self, routes: Iterable[Route | None]) -> list[Option]:
        """The fixed texts that start a call. Line breaks before an opener may be left out."""
        return [
            (text.encode(), self.name(route.lead, route.after))
            for route in routes
            if route
            for text in (route.fixed, route.fixed.lstrip("\n") if route.opener else route.fixed)
        ]

    def _endings(self, text: str) -> list[Option]:
        return [(each.encode(), self._end) for each in (text, text.rstrip())]

    def _out_of_text(self, form: CallFormat, routes: list[Route]) -> list[Option]:
        options = self._endings(form.after_answer.lstrip()) if form.after_answer.strip() else []
        if form.after_text is None:
            return options
        if gap := form.after_text.lstrip().encode():
            options += [(gap + text, then) for text, then in self._ways(routes[:1])]
        opened = self._ways(route for route in routes if route.opener)
        return options + [(text.lstrip(), then) for text, then in opened]

    def _after_thought(self, form: CallFormat, ways: list[Option]) -> EnvelopeNode | None:
        """A thought may be followed by line breaks, unless it ends by opening a new message."""
        starts = (form.after_user, form.after_results)
        gaps = {"", *(start.empty_think[len(start.empty_think.rstrip()) :] for start in starts)}
        tags = [tag for tag in form.tags if tag in form.think_close]
        if tags in ([], [form.think_close]):
            gaps |= {"\n", "\n\n"}
        spelled = self._segments.spelled_after
        return self.literal(
            (spelled(form.think_close, gap + text.decode()).encode(), then)
            for gap in sorted(gaps)
            for text, then in ways
        )

    def _thoughts(self, form: CallFormat, after: EnvelopeNode | None, think: bool) -> list[Option]:
        """The fixed texts that open a think block, or write an empty one."""
        options: list[Option] = []
        for _, empty, opened in (form.after_user, form.after_results):
            if empty and not (think and empty.lstrip().startswith(form.think_open.lstrip())):
                options.append((self.vocabulary.as_tokenized(empty.rstrip()).encode(), after))
            if think:
                gaps = {"", *(text[: -len(text.lstrip())] for text in (empty, opened))}
                texts = [self.vocabulary.as_tokenized(gap + form.think_open) for gap in gaps]
                options += [(text.encode(), self.prose(Scan(Region.THINK))) for text in texts]
        return sorted(options, key=lambda option: option[0])

    def _up_to_slot(self, text: bytes, then: EnvelopeNode) -> Option:
        if "«".encode() not in text:
            return text, then
        first, *rest = SLOT.split(text.decode(errors="surrogateescape"), maxsplit=1)
        if not rest or not (after := self.literal([(rest[1].encode(), then)])):
            return text, then
        return first.encode(errors="surrogateescape"), self.slot(SLOT_VALUES[rest[0]], after)

    def _node(self, key: object, make: Callable[[], EnvelopeNode]) -> EnvelopeNode:
        return self._nodes.get(key) or self._nodes.setdefault(key, make())


def _stripped(envelope: Envelope, options: list[Option]) -> EnvelopeNode | None:
    """The node before options, once the scanner has skipped their leading whitespace."""
    return envelope.literal((text.lstrip(), then) for text, then in options)
