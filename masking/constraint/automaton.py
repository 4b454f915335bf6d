"""The turn automaton: which tokens may come next, under a choice.

envelope ──opener──▶ name ──name complete──▶ arguments ──closer──▶ envelope
text, thinking       the token trie          that tool's grammar   the end, or another call
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from masking.choice import Choice
from masking.constraint.arguments import ArgumentGraph, ArgumentNode
from masking.constraint.cursor import Cursor
from masking.constraint.engine import Surround
from masking.constraint.engines import make_engine
from masking.constraint.envelope import Envelope, Place, Prose
from masking.constraint.header import Header, Span
from masking.constraint.parser import Parser
from masking.constraint.scanner import Scanner
from masking.constraint.tags import Tags
from masking.constraint.tokens import Ids, TokenSet, TokenTables
from masking.constraint.trie import NameNode, NameTrie, Segments, common_start
from masking.constraint.verdict import AllowedTools
from masking.errors import MaskingError
from masking.formats.call_format import CallFormat
from masking.formats.prefill import render_prefill
from masking.schema.shapes import Node
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Catalog, Gap, Tool, prepare
from masking.tools.selection import Selector
from masking.turn import Turn

_MAX_GRAMMARS = 512
_MAX_CHOICES = 64
_NOT_IN_A_NAME = re.compile(rb'[\x00-\x20\x7f"\\<>]')


class State(NamedTuple):
    """A position in a turn. It is a value: stepping from it leaves it as it was."""

    place: Place | NameNode | ArgumentNode | None
    """None once the turn has ended or left the grammar."""
    calls: int = 0
    thought: int = 0
    tool: int = -1


OVER = State(None)


class Position(NamedTuple):
    """A place in a call's arguments."""

    tool: Tool
    root: Node
    """The normal form of the tool's schema, as narrowed."""
    cursor: Cursor


class NameReading(NamedTuple):
    """What some tokens spell of a tool's name."""

    text: str
    begun: bool
    """Whether they go past the punctuation before the name."""
    over: bool
    known: bool
    """Whether some tool's name starts like this."""


class Constraints:
    """The constraints over one catalog, with all that is the same under every choice.

    Attributes:
        bind: gives the `Constraint` of a choice.
    """

    def __init__(
        self,
        catalog: Catalog,
        vocabulary: Vocabulary,
        form: CallFormat,
        ends: list[int],
        engine: str | None,
        key_order: str,
    ) -> None:
        self.catalog, self.vocabulary, self.format = catalog, vocabulary, form
        self.end, self.ends = ends[0], frozenset(ends)
        self.only_ends = TokenSet.of(ends, vocabulary.size)
        usable = TokenTables.of(vocabulary).usable
        self.width = max(len(usable) - int(usable[::-1].argmax()), max(ends) + 1)
        self.header, self.scanner = Header(form.after_user.header, vocabulary), Scanner(form)
        self.segments = segments = Segments.of(form, vocabulary)
        self.trie = NameTrie(catalog.names, vocabulary, segments)
        self.selector = Selector(catalog.names)
        # No token runs on past a closer that is a token itself, so then that one is forced.
        beyond = "" if form.closer in vocabulary.tags else segments.again
        surround = Surround(segments.before_arguments, form.after_arguments, beyond)
        self.engine = make_engine(
            engine, vocabulary, surround, key_order=key_order, extra_keys=catalog.extra_keys
        )
        self.tags = Tags(catalog, vocabulary, form, names_only=engine is None)
        self.bind = lru_cache(_MAX_CHOICES)(partial(Constraint, self))
        self.envelope = lru_cache(None)(partial(Envelope, vocabulary, form, segments, self.ends))
        self._graph = lru_cache(_MAX_GRAMMARS)(self._compile)
        # Narrowed grammars are new at every step, and mustn't push the others out.
        self._narrowed_graph = lru_cache(_MAX_CHOICES)(self._compile)

    def gaps(self) -> list[Gap]:
        """Validate every schema, and list what the mask can't enforce."""
        return [gap for tool in self.catalog.tools for gap in self.engine.gaps(tool)]

    def warm_up(self) -> None:
        """Have the engine index the vocabulary now, and not at the first call."""
        self.arguments(0, "{}")

    def arguments(self, tool: int, narrow: str) -> ArgumentNode:
        """Where a tool's arguments start. Tools with one schema share one grammar."""
        graphs = self._graph if narrow == "{}" else self._narrowed_graph
        return graphs(_Schema(self.catalog.tools[tool]), narrow).start()

    def _compile(self, schema: _Schema, narrow: str) -> ArgumentGraph:
        grammar = self.engine.compile(schema.tool, json.loads(narrow))
        return ArgumentGraph(grammar, self.vocabulary, self.scanner)


class _Schema(str):
    """A schema's JSON as a cache key, which carries along the tool that it came from."""

    tool: Tool

    def __new__(cls, tool: Tool) -> _Schema:
        schema = super().__new__(cls, tool.document)
        schema.tool = tool
        return schema


class Constraint:
    """A choice bound to a catalog and a format. Making one compiles nothing.

    Attributes:
        end: the token that the template ends a turn with. `ends` has all that end one.
        width: how many logits a model must have.
        anchors: the tokens that can mark the start of a turn.
    """

    def __init__(self, shared: Constraints, choice: Choice) -> None:
        self._shared, self.choice = shared, choice
        self.catalog, self.vocabulary = shared.catalog, shared.vocabulary
        self.format, self.anchors = shared.format, frozenset({shared.header.anchor})
        self.end, self.ends, self.width = shared.end, shared.ends, shared.width
        self._tools = AllowedTools(shared.catalog, choice, shared.selector.select(choice))
        self._flags = shared.trie.by_rank(self._tools.flags)
        self._name_masks: dict[NameNode, TokenSet] = {}
        self._max_calls = choice.max_calls
        self._budget = None if isinstance(choice.think, bool) else choice.think
        self._narrow: dict[int, str] = {}
        for name, schemas in choice.narrow.items():
            tool = shared.selector.index_of(name)
            shared.catalog.check_narrow(name, schemas)
            self._narrow[tool] = json.dumps(schemas)
        text, calls = choice.mode in ("auto", "none"), choice.mode != "none"
        self._envelope = shared.envelope(text=text, calls=calls, think=bool(choice.think))
        self.start = State(self._envelope.start)

    def allowed(self, state: State) -> TokenSet:
        """The tokens that may come next. There is always at least one."""
        place = state.place
        if isinstance(place, ArgumentNode):
            last = state.calls + 1 == self._max_calls
            tokens = (place.graph.allowed_in_last_call if last else place.graph.allowed)(place)
            return tokens or self._shared.only_ends
        if isinstance(place, NameNode):
            if place not in self._name_masks:
                self._name_masks[place] = place.allowed(self._flags)
            return self._name_masks[place]
        return place.allowed if place else self._shared.only_ends

    def allowed_without_narrow(self, state: State) -> TokenSet | None:
        """What the tool's own schema would allow next. None outside narrowed arguments."""
        if state.tool not in self._narrow or not isinstance(state.place, ArgumentNode):
            return None
        own = self._shared.arguments(state.tool, "{}").graph
        return self.allowed(state._replace(place=own.counterpart(state.place)))

    def step(self, state: State, token: int) -> State:
        """The state after `token`. That is `OVER` if it ends the turn or isn't allowed."""
        place, calls, thought, tool = state
        if isinstance(place, ArgumentNode):
            edge = place.graph.step(place, token)
            if isinstance(edge, bytes):
                last = calls + 1 == self._max_calls
                after = self._envelope.last if last else self._envelope.between
                return self._enter(after.read(edge), calls + 1)
            return state if edge is place else State(edge, calls, 0, tool) if edge else OVER
        if isinstance(place, NameNode):
            node = place.step(token, self._flags)
            if node and node.complete:
                start = self._shared.arguments(node.tool, self._narrow.get(node.tool, "{}"))
                return State(start, calls, 0, node.tool)
            return State(node, calls) if node else OVER
        then = place and place.step(token)
        if self._budget and isinstance(then, Prose) and then.thinking:
            # `thought` counts the token that opened the block too.
            return State(then.cut_short() if thought == self._budget else then, 0, thought + 1)
        return state if then is place else self._enter(then, calls)

    def walk(self, ids: Iterable[int], state: State | None = None) -> State:
        state = state or self.start
        for token in ids:
            state = self.step(state, token)
        return state

    def start_after(self, spill: bytes) -> State:
        """The start of a turn whose first bytes came in the header's last token."""
        return self._enter(self._envelope.start.read(spill), 0)

    def locate(self, ids: Ids) -> Span:
        """Where the last assistant turn of a sequence starts."""
        return self._shared.header.locate(ids)

    def check_start(self, turn: Sequence[int], spill: bytes) -> None:
        """Refuse a turn that starts off the grammar. One that is finished is fine."""
        if not self.anchors.isdisjoint(turn):
            raise self._shared.header.missing()  # The header that we found is an earlier turn's.
        state = self.start_after(spill)
        for at, token in enumerate(turn):
            if token not in self.allowed(state):
                if token in self.vocabulary.control:
                    raise MaskingError(
                        "The prompt has padding or an end of turn after its assistant header, so "
                        "no call can follow. Pad on the left (padding_side='left'), or build the "
                        "prompt with mask.prompt(messages, choice)."
                    )
                written, bad = (
                    self.vocabulary.decode(ids).decode(errors="replace")
                    for ids in (turn[:at], [token])
                )
                raise MaskingError(
                    f"The prompt is already off the grammar: under {self.choice!r}, the token "
                    f"{bad!r} can't follow {written[-60:]!r}. A hand-written prefill may split a "
                    "token, or be for another choice. Let mask.prompt(messages, choice) add the "
                    "prefill, which ends on a token boundary."
                )
            if token in self.ends:
                return
            state = self.step(state, token)

    def parser(self, offset: int, spill: bytes = b"") -> Parser:
        """A parser for a turn that follows `offset` tokens of prompt."""
        return Parser(self.vocabulary, self.ends, self._shared.scanner, self._tools, offset, spill)

    def parse(self, ids: Ids, pad: int) -> Turn:
        """The last assistant turn of a sequence that may be padded on either side."""
        span = self.locate(ids)
        unpadded = (ids != pad).nonzero()[0]
        parser = self.parser(span.turn - int(unpadded[0]), span.spill)
        # A stopping criterion pads a row without ending it, unless the pad is an end itself.
        stop = None if pad in self.ends else unpadded[-1] + 1
        parser.feed(ids[span.turn : stop].tolist())
        turn = parser.close()[-1]
        assert isinstance(turn, Turn)
        return turn

    def structural_tag(self, *, prefilled: bool = False) -> dict[str, Any]:
        """An xgrammar structural tag for the turn or, if `prefilled`, after `think_prefill`."""
        after = self.vocabulary.decode(self.think_prefill).decode() if prefilled else ""
        return self._shared.tags.of(self.choice, self.names, after)

    def tag_schema(self, name: str) -> dict[str, Any]:
        """The schema that the structural tag gives for a tool's arguments."""
        return self._shared.tags.schema(self.choice, name)

    @cached_property
    def think_prefill(self) -> tuple[int, ...]:
        """The start of `prefill` that opens a thought, or that stands for none."""
        start = self.format.after_user
        return self._encode(start.open_think if self.choice.think else start.empty_think)

    @cached_property
    def before_name(self) -> tuple[int, ...]:
        """The ids of a turn that starts with a call, up to that call's `name_ids`."""
        empty_think, opening = self.format.after_user.empty_think, self._shared.segments.opening
        return self._encode(empty_think) + self._encode(opening)

    def read_name(self, ids: Sequence[int]) -> NameReading:
        """Read any tokens that stand in the place of a tool's `name_ids`."""
        quote = self._shared.segments.before_name.encode()
        stopped = ids[-1] in self.vocabulary.control or ids[-1] >= self.vocabulary.size
        spelled = self.vocabulary.decode(ids[:-1] if stopped else ids)
        if not spelled.startswith(quote):
            return NameReading("", False, stopped or not quote.startswith(spelled), known=False)
        spelled = spelled.removeprefix(quote)
        # A space usually means that the model has gone on to prose, but a tool's name may hold one.
        known = max(len(common_start(spelled, name.encode())) for name in self.catalog.names)
        end = _NOT_IN_A_NAME.search(spelled, known)
        text = spelled[: end.start() if end else None].decode(errors="ignore").rstrip()
        return NameReading(text, bool(spelled), stopped or end is not None, known == len(spelled))

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.vocabulary.encode(self.vocabulary.as_tokenized(text).encode()))

    def _enter(self, then: Place | None, calls: int) -> State:
        if then is self._envelope.name:
            return State(self._shared.trie.root, calls)
        return State(then, calls) if then else OVER

    @cached_property
    def prefill(self) -> tuple[int, ...]:
        """The ids that follow the header. They end on a boundary of the tokens to come."""
        mode, think = self.choice.mode, bool(self.choice.think)
        opening = self._shared.segments.opening
        text = render_prefill(mode, think, self.format.after_user, self.format.opener, opening)
        ids = self._encode(text)
        if mode == "required" and not think:
            # Keep only what the opener shares with a whole call, in case its last token merges.
            ids = common_start(ids, self._encode(text + opening.removeprefix(self.format.opener)))
        if mode == "specified" and not think:
            ids += tuple(self._shared.trie.shared_path(self._flags))
        return ids

    @property
    def names(self) -> list[str]:
        """The allowed tools, in catalog order."""
        return self._tools.names

    def allows(self, name: str) -> bool:
        return name in self._tools

    def name_ids(self, name: str) -> tuple[int, ...]:
        """A name's ids, from the token that opens its quote through the one that closes it."""
        return tuple(self._shared.trie.name_path(self.catalog.index[name]))

    def in_name(self, state: State) -> bool:
        """Whether the next token is one of some tool's `name_ids`."""
        return isinstance(state.place, NameNode) and state.place.in_name

    def position(self, state: State) -> Position | None:
        """Where a state stands in a call's arguments, if it does."""
        if not isinstance(state.place, ArgumentNode):
            return None
        tool = self.catalog.tools[state.tool]
        narrow = json.loads(self._narrow.get(state.tool, "{}"))
        root = prepare(tool, narrow, self.catalog.extra_keys).normal.root
        return Position(tool, root, state.place.cursor)
