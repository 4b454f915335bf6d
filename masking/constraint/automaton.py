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
from masking.constraint.answer import BEGUN, Answer
from masking.constraint.arguments import ArgumentGraph, ArgumentNode
from masking.constraint.calls import call_reader
from masking.constraint.cursor import Cursor
from masking.constraint.engine import Surround
from masking.constraint.engines import make_engine
from masking.constraint.envelope import Envelope, Name, Place, Prose
from masking.constraint.header import Header, Span
from masking.constraint.literals import before_slot
from masking.constraint.parser import Parser
from masking.constraint.scanner import Scanner
from masking.constraint.segments import Segments
from masking.constraint.tags import Tags
from masking.constraint.tokens import Ids, TokenSet, TokenTables
from masking.constraint.transcriber import Spot, Transcriber
from masking.constraint.trie import NameNode, NameTrie, common_start
from masking.constraint.verdict import AllowedTools
from masking.errors import MaskingError
from masking.formats.call_format import NUMBER, CallFormat, TurnStart
from masking.formats.prefill import render_prefill
from masking.formats.writer import delimiter
from masking.schema.shapes import Node
from masking.tokenizer.vocabulary import Vocabulary
from masking.tools.catalog import Catalog, Gap, Tool
from masking.tools.selection import Selector
from masking.turn import Turn

_MAX_GRAMMARS = 512
_MAX_CHOICES = 64
_NOT_IN_A_NAME = rb'[\x00-\x20\x7f"\\<>]'


class State(NamedTuple):
    """A position in a turn. It is a value: stepping from it leaves it as it was."""

    place: Place | NameNode | ArgumentNode | tuple[State, ...] | None
    """None once the turn has ended or left the grammar. Several states, if the turn may be in
    any of them: after `get`, a name may be over or go on to `get_all`."""
    calls: int = 0
    thought: int = 0
    tool: int = -1


OVER = State(None)


class Position(NamedTuple):
    """A place in a call's arguments."""

    tool: Tool | None
    """None in an answer."""
    root: Node
    """The normal form of the tool's schema, as narrowed."""
    cursor: Cursor
    spot: Spot
    transcriber: Transcriber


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
        self.header = Header(form, vocabulary, self.ends)
        self.segments = segments = Segments(form, vocabulary)
        self.scanner, self.read_call = Scanner(form, segments), call_reader(form)
        self.scanner.check_names(catalog.names)
        self.trie = lru_cache(None)(
            partial(NameTrie, catalog.names, vocabulary, sequel=segments.sequel)
        )
        self.first_trie = self.trie(segments.first[0].lead, segments.first[0].after)
        self.selector = Selector(catalog.names)
        self.engine = make_engine(
            engine,
            vocabulary,
            segments.surround,
            key_order=key_order,
            extra_keys=catalog.extra_keys,
            form=form,
        )
        self.tags = Tags(catalog, vocabulary, form, names_only=engine is None)
        self.bind = lru_cache(_MAX_CHOICES)(partial(Constraint, self))
        self.envelope = lru_cache(None)(
            partial(Envelope, vocabulary, form, segments, self.scanner, self.ends)
        )
        self.union = lru_cache(4 * _MAX_CHOICES)(TokenSet.union)
        self._graph = lru_cache(_MAX_GRAMMARS)(self._compile)
        # Narrowed grammars are new at every step, and mustn't push the others out.
        self._narrowed_graph = lru_cache(_MAX_CHOICES)(self._compile)
        self._repeats_name = segments.surround.named("") != segments.surround

    def gaps(self) -> list[Gap]:
        """Validate every schema, and list what the mask can't enforce."""
        return [gap for tool in self.catalog.tools for gap in self.engine.gaps(tool)]

    def warm_up(self) -> None:
        """Have the engine index the vocabulary now, and not at the first call."""
        self.arguments(0, "{}")

    def arguments(self, tool: int, narrow: str) -> ArgumentGraph:
        """A tool's arguments. Tools with one schema share one grammar, unless it has the name."""
        graphs = self._graph if narrow == "{}" else self._narrowed_graph
        given = self.catalog.tools[tool]
        return graphs(_Schema(given), narrow, given.name if self._repeats_name else "")

    def answer(self, answer: Answer) -> ArgumentGraph:
        grammar = answer.grammar(self.engine, self.format.after_answer)
        plain = CallFormat(self.format.after_user, self.format.after_results, "", "")
        transcriber = Transcriber(plain, Surround("", ""), grammar.root, eager=True)
        anchors = self.header.anchors
        return ArgumentGraph(grammar, self.vocabulary, transcriber, anchors, BEGUN, self.ends)

    def _compile(self, schema: _Schema, narrow: str, name: str) -> ArgumentGraph:
        grammar = self.engine.compile(schema.tool, json.loads(narrow))
        surround = self.segments.surround.named(name)
        transcriber = Transcriber(self.format, surround, grammar.root, eager=True)
        return ArgumentGraph(grammar, self.vocabulary, transcriber, self.header.anchors)


class _Schema(str):
    """A schema's JSON as a cache key, which carries along the tool that it came from."""

    tool: Tool

    def __new__(cls, tool: Tool) -> _Schema:
        schema = super().__new__(cls, tool.document)
        schema.tool = tool
        return schema


class Constraint:
    """A choice bound to a catalog and a format. Making one compiles no tool.

    Attributes:
        end: the token that the template ends a turn with. `ends` has all that end one.
        width: how many logits a model must have.
        anchors: the tokens that can mark the start of a turn.
        turn_start: how the prompt ends, which only the prefill depends on.
    """

    def __init__(
        self, shared: Constraints, choice: Choice, turn_start: TurnStart | None = None
    ) -> None:
        self._shared, self.choice = shared, choice
        self.catalog, self.vocabulary = shared.catalog, shared.vocabulary
        self.format, self.anchors = shared.format, shared.header.anchors
        self.end, self.ends, self.width = shared.end, shared.ends, shared.width
        self.turn_start = turn_start or shared.format.after_user
        self._tools = AllowedTools(shared.catalog, choice, shared.selector.select(choice))
        self._name_masks: dict[NameNode, TokenSet] = {}
        self._max_calls = choice.max_calls if shared.segments.again else 1
        self._budget = None if isinstance(choice.think, bool) else choice.think
        self._narrow: dict[int, str] = {}
        for name, schemas in choice.narrow.items():
            tool = shared.selector.index_of(name)
            shared.catalog.check_narrow(name, schemas)
            self._narrow[tool] = json.dumps(schemas)
        self._answer = None
        answer = "text" if choice.mode in ("auto", "none") else None
        if choice.answer is not None:
            self._answer, answer = Answer(choice, extra_keys=self.catalog.extra_keys), "value"
        calls, think = choice.mode != "none", bool(choice.think)
        self._envelope = shared.envelope(answer=answer, calls=calls, think=think)
        self.start = self._enter(self._envelope.start, 0)

    def after(self, prompt: Sequence[int]) -> Constraint:
        """This constraint, with the prefill for the header that `prompt` ends with."""
        start = self._shared.header.start_of(prompt)
        if start[1:] == self.turn_start[1:]:
            return self
        return self._shared.bind(self.choice, start)

    def allowed(self, state: State) -> TokenSet:
        """The tokens that may come next. There is always at least one."""
        place = state.place
        if isinstance(place, ArgumentNode):
            if state.calls + 1 == self._max_calls and state.tool >= 0:
                tokens = place.graph.allowed_in_last_call(place, self._shared.segments)
            else:
                tokens = place.graph.allowed(place)
            return tokens or self._shared.only_ends
        if isinstance(place, NameNode):
            if place not in self._name_masks:
                self._name_masks[place] = place.allowed(self._tools.flags)
            return self._name_masks[place]
        if isinstance(place, tuple):
            return self._shared.union(*map(self.allowed, place))
        return place.allowed if place else self._shared.only_ends

    def allowed_without_narrow(self, state: State) -> TokenSet | None:
        """What the tool's own schema would allow next. None outside narrowed arguments."""
        if state.tool not in self._narrow or not isinstance(state.place, ArgumentNode):
            return None
        own = self._shared.arguments(state.tool, "{}")
        return self.allowed(state._replace(place=own.counterpart(state.place)))

    def step(self, state: State, token: int) -> State:
        """The state after `token`. That is `OVER` if it ends the turn or isn't allowed."""
        place, calls, thought, tool = state
        if isinstance(place, ArgumentNode):
            edge = place.graph.step(place, token)
            if isinstance(edge, bytes):
                last = calls + 1 == self._max_calls
                after = self._envelope.last if last else self._envelope.between
                return self._enter(after and after.read(edge), calls + 1)
            return state if edge is place else State(edge, calls, 0, tool) if edge else OVER
        if isinstance(place, NameNode):
            if token not in self.allowed(state):
                return OVER
            node = place.children[token]
            ends = node.ends_one_of(self._tools.flags)
            return self._after_name(node, calls) if ends else State(node, calls)
        if isinstance(place, tuple):
            states = [self.step(each, token) for each in place]
            if any(each.tool >= 0 for each in states):  # What has come this far is no answer.
                states = [s for s in states if s.tool >= 0 or not isinstance(s.place, ArgumentNode)]
            return _any_of(states)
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
        start = self._envelope.start
        return self._enter(start and start.read(spill), 0) if spill else self.start

    def locate(self, ids: Ids) -> Span:
        """Where the last assistant turn of a sequence starts."""
        return self._shared.header.locate(ids)

    def check_start(self, turn: Sequence[int], spill: bytes) -> None:
        """Refuse a turn that starts off the grammar. One that is finished is fine."""
        if not (self.anchors & self.vocabulary.control).isdisjoint(turn):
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
        readers = self._scanner, self._shared.read_call
        return Parser(
            self.vocabulary, self.ends, *readers, self._tools, self._answer, offset, spill
        )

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
        start = self.turn_start
        return self._encode(start.open_think if self.choice.think else start.empty_think)

    @cached_property
    def prefill(self) -> tuple[int, ...]:
        """The ids that follow the header. They end on a boundary of the tokens to come."""
        mode, think, route = (
            self.choice.mode,
            bool(self.choice.think),
            self._shared.segments.first[0],
        )
        fixed, opener = before_slot(route.fixed), self.format.opener
        up_to_opener = "".join(fixed.partition(opener)[:2]) if opener else fixed
        ids = self._encode(render_prefill(mode, think, self.turn_start, up_to_opener, fixed))
        if mode in ("required", "specified") and not think:
            # Keep only what the text shares with a whole call, in case its last token merges.
            ids = common_start(ids, self.before_name)
        if mode == "specified" and not think and fixed == route.fixed:
            ids += tuple(self._shared.first_trie.shared_path(self._tools.flags))
        return ids

    @cached_property
    def before_name(self) -> tuple[int, ...]:
        """The ids of a turn that starts with a call, up to that call's `name_ids`."""
        fixed = self._shared.segments.first[0].fixed.replace(NUMBER, str(self.format.first_number))
        return self._encode(self.turn_start.empty_think + fixed)

    @property
    def names(self) -> list[str]:
        """The allowed tools, in catalog order."""
        return self._tools.names

    def allows(self, name: str) -> bool:
        return name in self._tools

    def name_ids(self, name: str) -> tuple[int, ...]:
        """A name's ids in a turn's first call, with enough around it to tell it from others."""
        trie, tool = self._shared.first_trie, self.catalog.index[name]
        path = trie.name_path(tool)
        if trie.is_open_ended(tool) and trie.leads_on(tool):
            surround, root = self._shared.segments.surround.named(name), self._tools.root(name)
            key = next((key for s in root.shapes for key in getattr(s, "writable", ())), None)
            text = (
                surround.empty if key is None and surround.empty else surround.before + (key or "")
            )
            path.append(self.vocabulary.encode(text.encode())[0])
        return tuple(path)

    def in_name(self, state: State) -> bool:
        """Whether the next token may be one of some tool's `name_ids`."""
        if isinstance(state.place, tuple):
            return any(map(self.in_name, state.place))
        return isinstance(state.place, NameNode) and state.place.in_name

    def towards(self, state: State, name: str) -> int | None:
        """The token with which a name would go on from a state, if it can."""
        places = [s.place for s in state.place] if isinstance(state.place, tuple) else [state.place]
        nodes = (place for place in places if isinstance(place, NameNode))
        tokens = (node.towards(self.catalog.index[name]) for node in nodes)
        return next((token for token in tokens if token is not None), None)

    def read_name(self, ids: Sequence[int]) -> NameReading:
        """Read any tokens that stand in the place of a tool's `name_ids`."""
        segments, vocabulary = self._shared.segments, self.vocabulary
        last = ids[-1]
        stopped = last in vocabulary.control or last in vocabulary.tags.values()
        stopped |= last >= vocabulary.size
        spelled = vocabulary.decode(ids[:-1] if stopped else ids)
        leads = [route.lead.encode() for route in (*segments.first, segments.again) if route]
        if len(set(leads)) > 1:  # The token before the name may have taken in part of one.
            leads += [lead[n:] for lead in leads for n in range(1, len(lead) + 1)]
        lead = max(filter(spelled.startswith, leads), key=len, default=None)
        if lead is None or any(each.startswith(spelled) for each in leads):
            on_the_way = any(each.startswith(spelled) for each in leads)
            return NameReading("", False, stopped or not on_the_way, known=lead is not None)
        spelled = spelled.removeprefix(lead)
        # A space usually means that the model has gone on to prose, but a tool's name may hold one.
        known = max(len(common_start(spelled, name.encode())) for name in self.catalog.names)
        end = self._end_of_name.search(spelled, known)
        text = spelled[: end.start() if end else None].decode(errors="ignore").rstrip()
        return NameReading(text, True, stopped or end is not None, known == len(spelled))

    def position(self, state: State) -> Position | None:
        """Where a state stands in a call's arguments or in an answer, if it does."""
        if isinstance(state.place, tuple):
            return next(filter(None, map(self.position, state.place)), None)
        if not isinstance(state.place, ArgumentNode):
            return None
        node = state.place
        tool = self.catalog.tools[state.tool] if state.tool >= 0 else None
        return Position(tool, node.graph.root, node.cursor, node.spot, node.graph.transcriber)

    @cached_property
    def _end_of_name(self) -> re.Pattern[bytes]:
        end = before_slot(delimiter(self.format, self.format.after_name)) or "<"
        return re.compile(_NOT_IN_A_NAME + b"|" + re.escape(end).encode())

    @cached_property
    def _scanner(self) -> Scanner:
        shared = self._shared
        return Scanner(self.format, shared.segments, self.names) if self._answer else shared.scanner

    @cached_property
    def _answer_graph(self) -> ArgumentGraph:
        assert self._answer
        return self._shared.answer(self._answer)

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.vocabulary.encode(self.vocabulary.as_tokenized(text).encode()))

    def _after_name(self, node: NameNode, calls: int) -> State:
        trie, tool = node.trie, node.trie.tools[node.number]
        graph = self._shared.arguments(tool, self._narrow.get(tool, "{}"))
        start = State(graph.start(trie.spills.get(node.number, b"")), calls, 0, tool)
        return State((State(node, calls), start)) if trie.is_open_ended(node.number) else start

    def _enter(self, place: Place | None, calls: int) -> State:
        """The state for a place of the envelope, which hands names and answers over."""
        if place is None:
            return OVER
        if isinstance(place, Name):
            return State(self._shared.trie(place.lead, place.after).root, calls)
        if place is self._envelope.value:
            return State(self._answer_graph.start())
        members = place.members
        return (
            _any_of(self._enter(p, calls) for p in members) if members[1:] else State(place, calls)
        )


def _any_of(states: Iterable[State]) -> State:
    flat = (each for s in states for each in (s.place if isinstance(s.place, tuple) else [s]))
    alive = tuple(dict.fromkeys(state for state in flat if state.place))
    return State(alive) if alive[1:] else alive[0] if alive else OVER
