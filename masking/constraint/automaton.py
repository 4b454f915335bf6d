"""The turn automaton: which tokens may come next, under a choice.

envelope ──opener──▶ name ──name complete──▶ arguments ──closer──▶ envelope
text, thinking       the token trie          that tool's grammar   the end, or another call
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from masking.choice import Choice
from masking.constraint.arguments import ArgumentGraph, ArgumentNode
from masking.constraint.engine import Engine
from masking.constraint.engines.guidance import NamesOnlyEngine
from masking.constraint.envelope import Envelope, Prose, Spot
from masking.constraint.glue import Glue
from masking.constraint.header import Header, Span
from masking.constraint.lexicon import Lexicon
from masking.constraint.reader import Reader
from masking.constraint.tags import Tags
from masking.constraint.tokens import Ids, TokenSet
from masking.constraint.trie import NameNode, NameTrie, common_start
from masking.errors import MaskingError
from masking.formats.layout import Layout
from masking.formats.prefill import render_prefill
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Catalog, Tool
from masking.tools.selection import Selector
from masking.turn import Turn

_MAX_GRAMMARS = 512
_MAX_CHOICES = 64
_NOT_IN_A_NAME = re.compile(rb'[\x00-\x20\x7f"\\<>]')


class State(NamedTuple):
    """A position in a turn. It is a value: stepping from it leaves it as it was."""

    place: Spot | NameNode | ArgumentNode | None
    """None once the turn has ended or left the grammar."""
    calls: int = 0
    thought: int = 0
    tool: int = -1


OVER = State(None)


class NameReading(NamedTuple):
    """What some tokens spell of a tool's name."""

    text: str
    begun: bool
    """Whether they go past the punctuation before the name."""
    over: bool
    known: bool
    """Whether some tool's name starts like this."""


class Automaton:
    """All that is the same under every choice, with the caches that choices share."""

    def __init__(
        self,
        catalog: Catalog,
        vocabulary: Vocabulary,
        layout: Layout,
        glue: Glue,
        engine: Engine,
        ends: list[int],
    ) -> None:
        self.catalog, self.vocabulary, self.layout = catalog, vocabulary, layout
        self.end, self.ends = ends[0], frozenset(ends)
        self.only_ends = TokenSet.of(ends, vocabulary.size)
        usable = Lexicon.of(vocabulary).usable
        self.width = max(len(usable) - int(usable[::-1].argmax()), max(ends) + 1)
        self.header = Header(layout, vocabulary)
        self.glue = glue
        self.trie = NameTrie(catalog.names, vocabulary, self.glue)
        self.selector = Selector(catalog.names)
        self._engine = engine
        self.tags = Tags(self, names_only=isinstance(engine, NamesOnlyEngine))
        self.bind = lru_cache(_MAX_CHOICES)(self._bind)
        self.envelope = lru_cache(None)(self._envelope)
        self._graph = lru_cache(_MAX_GRAMMARS)(self._compile)
        # Narrowed grammars are new at every step, and mustn't push the others out.
        self._narrowed_graph = lru_cache(_MAX_CHOICES)(self._compile)

    def arguments(self, tool: int, narrow: str) -> ArgumentNode:
        """Where a tool's arguments start. Tools with one schema share one grammar."""
        graphs = self._graph if narrow == "{}" else self._narrowed_graph
        return graphs(_Schema(self.catalog.tools[tool]), narrow).start()

    def _bind(self, choice: Choice) -> Constraint:
        return Constraint(self, choice)

    def _envelope(self, text: bool, calls: bool, think: bool) -> Envelope:
        return Envelope(
            self.vocabulary,
            self.glue,
            self.ends,
            text=text,
            calls=calls,
            think=think,
            empty_think=self.layout.empty_think,
        )

    def _compile(self, schema: _Schema, narrow: str) -> ArgumentGraph:
        return ArgumentGraph(self._engine.compile(schema.tool, json.loads(narrow)), self.vocabulary)


class _Schema(str):
    """A schema's JSON as a cache key, which carries along the tool that it came from."""

    tool: Tool

    def __new__(cls, tool: Tool) -> _Schema:
        schema = super().__new__(cls, tool.document)
        schema.tool = tool
        return schema


class Constraint:
    """The automaton under one choice. Making one compiles nothing."""

    def __init__(self, automaton: Automaton, choice: Choice) -> None:
        self.automaton, self.choice = automaton, choice
        self.catalog, self.vocabulary = automaton.catalog, automaton.vocabulary
        self.end, self.ends, self.width = automaton.end, automaton.ends, automaton.width
        self.anchors = frozenset({automaton.header.anchor})
        self._selected = automaton.selector.select(choice)
        self._flags = automaton.trie.by_rank(self._selected)
        self._name_masks: dict[NameNode, TokenSet] = {}
        self._max_calls = choice.max_calls
        self._budget = None if isinstance(choice.think, bool) else choice.think
        self._narrow: dict[int, str] = {}
        for name, schemas in choice.narrow.items():
            tool = automaton.selector.index_of(name)
            automaton.catalog.check_narrow(name, schemas)
            self._narrow[tool] = json.dumps(schemas)
        text, calls = choice.mode in ("auto", "none"), choice.mode != "none"
        self._envelope = automaton.envelope(text, calls, bool(choice.think))
        self.start = State(self._envelope.start)

    def allowed(self, state: State) -> TokenSet:
        """The tokens that may come next. There is always at least one."""
        place = state.place
        if isinstance(place, ArgumentNode):
            last = state.calls + 1 == self._max_calls
            tokens = (place.graph.allowed_in_last_call if last else place.graph.allowed)(place)
            return tokens or self.automaton.only_ends
        if isinstance(place, NameNode):
            if place not in self._name_masks:
                self._name_masks[place] = place.allowed(self._flags)
            return self._name_masks[place]
        return place.allowed if place else self.automaton.only_ends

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
                start = self.automaton.arguments(node.tool, self._narrow.get(node.tool, "{}"))
                return State(start, calls, 0, node.tool)
            return State(node, calls) if node else OVER
        spot = place and place.step(token)
        if self._budget and isinstance(spot, Prose) and spot.thinking:
            # `thought` counts the token that opened the block too.
            return State(spot.cut_short() if thought == self._budget else spot, 0, thought + 1)
        return state if spot is place else self._enter(spot, calls)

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
        return self.automaton.header.locate(ids)

    def check_start(self, turn: Sequence[int], spill: bytes) -> None:
        """Refuse a turn that starts off the grammar. One that is finished is fine."""
        if not self.anchors.isdisjoint(turn):
            raise self.automaton.header.missing()  # The header that we found is an earlier turn's.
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

    def parser(self, offset: int, spill: bytes = b"") -> Reader:
        """A parser for a turn that follows `offset` tokens of prompt."""
        return Reader(self, offset, spill)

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
        return self.automaton.tags.of(self, after)

    def tag_schema(self, name: str) -> dict[str, Any]:
        """The schema that the structural tag gives for a tool's arguments."""
        return self.automaton.tags.schema(self, name)

    @cached_property
    def think_prefill(self) -> tuple[int, ...]:
        """The start of `prefill` that opens a thought, or that stands for none."""
        layout = self.automaton.layout
        return self._encode(layout.open_think if self.choice.think else layout.empty_think)

    @cached_property
    def before_name(self) -> tuple[int, ...]:
        """The ids of a turn that starts with a call, up to that call's `name_ids`."""
        return (*self._encode(self.automaton.layout.empty_think), *self.stem)

    def read_name(self, ids: Sequence[int]) -> NameReading:
        """Read any tokens that stand in the place of a tool's `name_ids`."""
        quote = self.automaton.glue.before_name.encode()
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

    def _enter(self, spot: Spot | None, calls: int) -> State:
        if spot is self._envelope.name:
            return State(self.automaton.trie.root, calls)
        return State(spot, calls) if spot else OVER

    @cached_property
    def prefill(self) -> tuple[int, ...]:
        """The ids that follow the header. They end on a boundary of the tokens to come."""
        automaton, vocabulary = self.automaton, self.automaton.vocabulary
        shared = automaton.trie.shared_path(self._flags) if self.choice.mode == "specified" else []
        text = render_prefill(
            self.choice.mode, bool(self.choice.think), automaton.layout, automaton.glue.stem
        )
        spelled = vocabulary.as_tokenized(text).encode()
        ids = vocabulary.encode(spelled)
        if self.choice.mode == "required" and not self.choice.think:
            # Keep only what the opener shares with a whole call, in case its last token merges.
            whole = vocabulary.encode(spelled + automaton.glue.stem.partition(">")[2].encode())
            ids = common_start(ids, whole)
        return (*ids, *(() if self.choice.think else shared))

    @cached_property
    def names(self) -> list[str]:
        """The allowed tools, in catalog order."""
        return [self.automaton.catalog.names[i] for i in self._selected.nonzero()[0]]

    def allows(self, name: str) -> bool:
        tool = self.automaton.catalog.index.get(name)
        return tool is not None and bool(self._selected[tool])

    @cached_property
    def stem(self) -> tuple[int, ...]:
        """A call's ids from its opener up to its name."""
        return tuple(self.automaton.vocabulary.encode(self.automaton.glue.stem.encode()))

    def name_ids(self, name: str) -> tuple[int, ...]:
        """A name's ids, from the token that opens its quote through the one that closes it."""
        return tuple(self.automaton.trie.name_path(self.automaton.catalog.index[name]))

    def in_name(self, state: State) -> bool:
        """Whether the next token is one of some tool's `name_ids`."""
        return isinstance(state.place, NameNode) and state.place.in_name

    def tool(self, state: State) -> Tool | None:
        """The tool whose arguments are being written."""
        return self.automaton.catalog.tools[state.tool] if state.tool >= 0 else None
