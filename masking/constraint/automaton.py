"""The turn automaton: which tokens may come next, under a choice.

envelope ──opener──▶ name ──name complete──▶ arguments ──closer──▶ envelope
text, thinking       the token trie          that tool's grammar   the end, or another call
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from importlib.util import find_spec
from typing import NamedTuple

from masking.choice import Choice
from masking.constraint.allowed import AllowedTools
from masking.constraint.answer import BEGUN, Answer
from masking.constraint.arguments import ArgumentGraph, ArgumentNode
from masking.constraint.calls import call_parser
from masking.constraint.cursor import Cursor
from masking.constraint.engine import GrammarEngine
from masking.constraint.engines.guidance import GuidanceEngine
from masking.constraint.engines.text import with_input_grammar
from masking.constraint.envelope import BeforeName, Envelope, EnvelopeNode, Prose
from masking.constraint.header import Header
from masking.constraint.parser import Parser
from masking.constraint.scanner import Scanner
from masking.constraint.segments import Delimiters, Segments
from masking.constraint.state import OVER, Stake, State, stake_at
from masking.constraint.tags.turn import Tags
from masking.constraint.tokens import Flags, TokenSet, token_tables
from masking.constraint.transcriber import SyntaxState, Transcriber
from masking.constraint.trie import NameNode, NameTokens, NameTrie
from masking.errors import MaskingError
from masking.formats.call_format import NUMBER, PLAIN_JSON, CallFormat, Notation, TurnStart
from masking.formats.template import render_prefill
from masking.formats.writer import before_slot
from masking.schema.shapes import Node
from masking.tokenizer.vocabulary import Vocabulary, common_start
from masking.tools.catalog import Catalog, Gap, Tool

_MAX_GRAMMARS = 512
_MAX_CHOICES = 64


class ArgumentPosition(NamedTuple):
    """A position in a call's arguments, or in an answer that follows a schema."""

    tool: Tool | None
    """None in an answer."""
    root: Node
    """The normal form of the tool's schema, as narrowed."""
    cursor: Cursor
    syntax: SyntaxState
    transcriber: Transcriber

    @property
    def is_forced_choice(self) -> bool:
        """Whether a key or a member of an enum is open, or has to come next."""
        levels, path, node = self.cursor.levels, self.cursor.path, self.root
        if len(path) < len(levels):
            return self.cursor.quoted or not levels[-1].keys or self.cursor.text.startswith(b",")
        for step in path:
            node = Node([shape for each in node.at(step) for shape in each.shapes])
        return node.scalars() is not None


class CompiledCatalog:
    """A catalog prepared for one vocabulary and format: all that is the same under every choice.

    Attributes:
        end: the token that the template ends a turn with. `ends` has all that end one.
        width: how many logits a model must have.
        header: finds where the last turn of a sequence starts.
        bind: gives the `Constraint` of a choice.
        rehearsed: the tools that a `Rehearsal` is done with.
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
        usable = token_tables(vocabulary).usable
        self.width = max(len(usable) - int(usable[::-1].argmax()), max(ends) + 1)
        self.header = Header(form, vocabulary, self.ends)
        self.segments = segments = Segments(form, vocabulary)
        self.scanner, self.parse_call = Scanner(segments), call_parser(form)
        self.scanner.check_names(catalog.names)
        self.trie = lru_cache(None)(
            partial(NameTrie, catalog.names, vocabulary, sequel=segments.sequel)
        )
        self.first_trie = self.trie(segments.first[0].lead, segments.first[0].after)
        self.engine = make_engine(
            engine, vocabulary, segments.delimiters, key_order, catalog.extra_keys, form
        )
        self.bind = lru_cache(_MAX_CHOICES)(partial(Constraint, self))
        calls = None if catalog.is_empty else False
        self.scanner_without_calls = Scanner(segments, calls=calls)
        self.envelope = lru_cache(None)(partial(Envelope, segments, ends=self.ends))
        self.union = lru_cache(4 * _MAX_CHOICES)(TokenSet.union)
        self._graph = lru_cache(_MAX_GRAMMARS)(self._compile)
        # Narrowed grammars are new at every step, and mustn't push the others out.
        self._narrowed_graph = lru_cache(_MAX_CHOICES)(self._compile)
        self._repeats_name = segments.delimiters.named("") != segments.delimiters
        self._by_schema: dict[object, int] = {}  # The first tool that was called with each.
        self.rehearsed: set[int] = set()

    @cached_property
    def tags(self) -> Tags:
        """Writes the structural tags that a server enforces."""
        return Tags(self.catalog, self.vocabulary, self.format, names_only=self.engine.names_only)

    @cached_property
    def faithful_tags(self) -> Tags:
        """Writes tags that leave a server's model free to write its wish."""
        return Tags(self.catalog, self.vocabulary, self.format, names_only=True, faithful=True)

    def may_be_in_call(self, token: int) -> bool:
        """Whether a token is text, or markup that the format's calls have."""
        vocabulary = self.vocabulary
        if token >= vocabulary.size or token in vocabulary.control:
            return False
        text = vocabulary.pieces[token].decode(errors="replace")
        return text not in vocabulary.tags or text in self.format.sample

    def gaps(self) -> list[Gap]:
        """Validate every schema, and list what the mask can't enforce."""
        return [gap for tool in self.catalog.tools for gap in self.engine.gaps(tool)]

    def warm_up(self) -> None:
        """Have the engine index the vocabulary now, and not at the first call."""
        self.arguments(0, "{}")

    def arguments(self, tool: int, narrow: str) -> ArgumentGraph:
        """A tool's graph. Equal schemas share one, unless the format repeats the tool's name."""
        graphs = self._graph if narrow == "{}" else self._narrowed_graph
        given = self.catalog.tools[tool]
        schema = given.document, given.grammar
        alike = tool if self._repeats_name else self._by_schema.setdefault(schema, tool)
        return graphs(alike, narrow)

    def _compile(self, tool: int, narrow: str) -> ArgumentGraph:
        given = self.catalog.tools[tool]
        grammar = self.engine.compile(given, json.loads(narrow))
        delimiters = self.segments.delimiters.named(given.name)
        transcriber = Transcriber(self.format, delimiters, grammar.root, eager=True)
        if given.grammar and not self.engine.names_only:
            grammar = with_input_grammar(grammar, given.grammar, transcriber, self.vocabulary)
        return ArgumentGraph(grammar, self.vocabulary, transcriber, self.header.anchors, self.ends)


class Constraint:
    """A choice bound to a catalog and a format. Making one compiles no tool.

    Attributes:
        compiled: the catalog, the vocabulary and the format, which all choices share.
        start: the state right after the assistant header.
        is_enforced: whether it masks the turn, and doesn't only parse it.
    """

    is_enforced = True

    def __init__(
        self, compiled: CompiledCatalog, choice: Choice, turn_start: TurnStart | None = None
    ) -> None:
        self.compiled, self.choice = compiled, choice
        self._turn_start = turn_start or compiled.format.after_user
        self._tools = AllowedTools(compiled.catalog, choice, compiled.catalog.select(choice))
        self._name_masks: dict[NameNode, TokenSet] = {}
        self._max_calls = choice.max_calls if compiled.segments.again else 1
        self._budget = None if isinstance(choice.think, bool) else choice.think
        self._narrow: dict[int, str] = {}
        for name, schemas in choice.narrow.items():
            compiled.catalog.check_narrow(name, schemas)
            self._narrow[compiled.catalog.index[name]] = json.dumps(schemas)
        self._answer, extra_keys = None, compiled.catalog.extra_keys
        answer = "text" if choice.mode in ("auto", "none") else None
        if choice.answer is not None:
            self._answer, answer = Answer(choice, extra_keys=extra_keys), "value"
        calls, think = choice.mode != "none", bool(choice.think)
        scanner = compiled.scanner if calls else compiled.scanner_without_calls
        self._envelope = compiled.envelope(scanner, answer=answer, calls=calls, think=think)
        self.start = self._enter(self._envelope.start, 0)

    def after(self, prompt: Sequence[int]) -> Constraint:
        """This constraint, with the prefill for the header that `prompt` ends with."""
        form = self.compiled.format
        header = form.after_results.header.encode()
        text = self.compiled.vocabulary.decode(prompt[-len(header) :])
        start = form.after_results if text.rstrip().endswith(header.rstrip()) else form.after_user
        if start[1:] == self._turn_start[1:]:
            return self
        return self.compiled.bind(self.choice, start)

    def allowed(self, state: State) -> TokenSet:
        """The tokens that may come next. There is always at least one."""
        node = state.node
        if isinstance(node, ArgumentNode):
            if state.calls + 1 == self._max_calls and state.tool >= 0:
                tokens = node.graph.allowed_in_last_call(node, self.compiled.segments)
            else:
                tokens = node.graph.allowed(node)
            return tokens or self.compiled.only_ends
        if isinstance(node, NameNode):
            if node not in self._name_masks:
                self._name_masks[node] = node.allowed(self._tools.flags)
            return self._name_masks[node]
        if isinstance(node, tuple):
            return self.compiled.union(*map(self.allowed, node))
        return node.allowed if node else self.compiled.only_ends

    def allowed_without_narrow(self, state: State) -> TokenSet | None:
        """What the tool's own schema would allow next. None outside narrowed arguments."""
        if state.tool not in self._narrow or not isinstance(state.node, ArgumentNode):
            return None
        own = self.compiled.arguments(state.tool, "{}")
        return self.allowed(State(own.counterpart(state.node), state.calls, 0, state.tool))

    def step(self, state: State, token: int) -> State:
        """The state after `token`. That is `OVER` if it ends the turn or isn't allowed."""
        node, calls, thought, tool = state
        if isinstance(node, ArgumentNode):
            edge = node.graph.step(node, token)
            if isinstance(edge, bytes):
                return self.after_call(calls + 1, edge)
            return state if edge is node else State(edge, calls, 0, tool) if edge else OVER
        if isinstance(node, NameNode):
            if token not in self.allowed(state):
                return OVER
            child = node.children[token]
            ends = child.ends_one_of(self._tools.flags)
            return self._after_name(child, calls) if ends else State(child, calls)
        if isinstance(node, tuple):
            states = [self.step(each, token) for each in node]
            if any(each.tool >= 0 for each in states):  # It is a call, so drop the answer.
                states = [s for s in states if s.tool >= 0 or not isinstance(s.node, ArgumentNode)]
            return _any_of(states)
        then = node and node.step(token)
        if self._budget and isinstance(then, Prose) and then.thinking:
            # `thought` counts the token that opened the block too.
            return State(then.cut_short() if thought == self._budget else then, 0, thought + 1)
        return state if then is node else self._enter(then, calls)

    def stake(self, state: State) -> Stake | None:
        """What the mask decides if it overrules the model here. A custom tool's grammar orders."""
        may_call = self.choice.mode != "none" and state.calls != self._max_calls
        stake = stake_at(state, is_auto=self.choice.mode == "auto", may_call=may_call)
        is_custom = state.tool >= 0 and self.compiled.catalog.tools[state.tool].grammar
        return None if is_custom else stake

    def after_call(self, calls: int, rest: bytes) -> State:
        """The state after so many calls, and after the bytes that the last one's token ran on."""
        after = self._envelope.last if calls == self._max_calls else self._envelope.between
        return self._enter(after and after.read(rest), calls)

    def without_calls(self, state: State, ids: Sequence[int]) -> tuple[Constraint, State, int]:
        """How a turn goes on with no more calls: a constraint, its state, and how many ids stay."""
        if state.calls:
            may_close = state == self._enter(self._envelope.between, state.calls)
            return (
                self,
                self._enter(self._envelope.last, state.calls) if may_close else OVER,
                len(ids),
            )
        choice = replace(self.choice, mode="none", patterns=(), deny=())
        replying = self.compiled.bind(choice, self._turn_start)
        state = replying.start
        for length, token in enumerate(ids):
            if (then := replying.step(state, token)) is OVER:
                return replying, state, length
            state = then
        return replying, state, len(ids)

    def start_after(self, spill: bytes) -> State:
        """The start state, if the header's last token also holds the turn's first bytes."""
        start = self._envelope.start
        return self._enter(start and start.read(spill), 0) if spill else self.start

    def parser(self, offset: int, spill: bytes = b"", used_ids: Container[str] = ()) -> Parser:
        """A parser for a turn that follows `offset` tokens of prompt.

        A call whose id is among the conversation's `used_ids` gets the suffix `_2`, `_3`, ...
        """
        compiled = self.compiled
        readers = compiled.vocabulary, compiled.ends, self._scanner, compiled.parse_call
        return Parser(*readers, self._tools, self._answer, offset, spill, used_ids)

    @cached_property
    def think_prefill(self) -> tuple[int, ...]:
        """The first ids of `prefill`: an opened think block, or the template's empty one."""
        start = self._turn_start
        return self._encode(start.open_think if self.choice.think else start.empty_think)

    @cached_property
    def prefill(self) -> tuple[int, ...]:
        """The ids that every turn under this choice starts with. They end on a token boundary."""
        mode, think = self.choice.mode, bool(self.choice.think)
        route = self.compiled.segments.first[0]
        fixed, opener = before_slot(route.fixed), self.compiled.format.opener
        up_to_opener = "".join(fixed.partition(opener)[:2]) if opener else fixed
        ids = self._encode(render_prefill(mode, think, self._turn_start, up_to_opener, fixed))
        if mode in ("required", "specified") and not think:
            # Keep only what the text shares with a whole call, in case its last token merges.
            ids = common_start(ids, self.name_tokens.before)
        if mode == "specified" and not think and fixed == route.fixed:
            ids += tuple(self.compiled.first_trie.shared_path(self._tools.flags))
        return ids

    @property
    def names(self) -> list[str]:
        """The allowed tools, in catalog order."""
        return self._tools.names

    @property
    def flags(self) -> Flags:
        """Whether each tool of the catalog is allowed."""
        return self._tools.flags

    def arguments(self, tool: int) -> ArgumentGraph:
        """A tool's graph, as narrowed."""
        return self.compiled.arguments(tool, self._narrow.get(tool, "{}"))

    @cached_property
    def name_tokens(self) -> NameTokens:
        """Converts between tool names and the tokens that spell them in a turn's first call."""
        compiled = self.compiled
        fixed = compiled.segments.first[0].fixed.replace(NUMBER, str(compiled.format.first_number))
        before = self._encode(self._turn_start.empty_think + fixed)
        return NameTokens(compiled.first_trie, compiled.segments, self._tools, before)

    def position(self, state: State) -> ArgumentPosition | None:
        """Where a state stands in a call's arguments or in an answer, if it does."""
        if isinstance(state.node, tuple):
            return next(filter(None, map(self.position, state.node)), None)
        if not isinstance(state.node, ArgumentNode):
            return None
        node, graph = state.node, state.node.graph
        tool = self.compiled.catalog.tools[state.tool] if state.tool >= 0 else None
        return ArgumentPosition(tool, graph.root, node.cursor, node.syntax, graph.transcriber)

    @cached_property
    def _scanner(self) -> Scanner:
        """Beside an answer in a schema, only the allowed names can start a call."""
        compiled = self.compiled
        return Scanner(compiled.segments, self.names) if self._answer else self._envelope.scanner

    @cached_property
    def _answer_graph(self) -> ArgumentGraph:
        assert self._answer
        compiled, anchors = self.compiled, self.compiled.header.anchors
        grammar = self._answer.grammar(compiled.engine, compiled.format.after_answer)
        transcriber = Transcriber(PLAIN_JSON, Delimiters("", ""), grammar.root, eager=True)
        return ArgumentGraph(
            grammar, compiled.vocabulary, transcriber, anchors, compiled.ends, BEGUN
        )

    def _encode(self, text: str) -> tuple[int, ...]:
        vocabulary = self.compiled.vocabulary
        return tuple(vocabulary.encode(vocabulary.as_tokenized(text).encode()))

    def _after_name(self, node: NameNode, calls: int) -> State:
        trie, tool = node.trie, node.trie.tools[node.number]
        start = State(self.arguments(tool).start(trie.spills.get(node.number, b"")), calls, 0, tool)
        return State((State(node, calls), start)) if trie.is_open_ended(node.number) else start

    def _enter(self, node: EnvelopeNode | None, calls: int) -> State:
        """The state at an envelope node. A name goes on in its trie, an answer in its grammar."""
        if node is None:
            return OVER
        if isinstance(node, BeforeName):
            return State(self.compiled.trie(node.lead, node.after).root, calls)
        if node is self._envelope.value:
            return State(self._answer_graph.start())
        if node.members[1:]:
            return _any_of(self._enter(member, calls) for member in node.members)
        return State(node, calls)


def _any_of(states: Iterable[State]) -> State:
    flat = (each for s in states for each in (s.node if isinstance(s.node, tuple) else [s]))
    alive = tuple(dict.fromkeys(state for state in flat if state.node))
    return State(alive) if alive[1:] else alive[0] if alive else OVER


def make_engine(
    name: str | None,
    vocabulary: Vocabulary,
    delimiters: Delimiters,
    key_order: str,
    extra_keys: bool,
    form: CallFormat = PLAIN_JSON,
) -> GrammarEngine:
    """The grammar engine called `name`. It indexes the vocabulary when it first compiles a tool."""
    if key_order not in ("any", "schema"):
        raise MaskingError(f"{key_order!r} is no key_order. Use 'any' or 'schema'.")
    if name in ("llguidance", None):
        return GuidanceEngine(vocabulary, delimiters, key_order, extra_keys, name is None, form)
    if name != "outlines":
        raise MaskingError(
            f"{name!r} is no engine. Use 'llguidance', 'outlines', or None to mask only the names."
        )
    if form.parameters or form.notation != Notation():
        raise MaskingError(
            "engine='outlines' matches only JSON with a space after each comma and colon, and "
            f"this model writes a call like {form.sample!r:.120}. Use engine='llguidance'."
        )
    if find_spec("outlines_core") is None:
        raise MaskingError(
            "engine='outlines' needs outlines. Install it: pip install outlines-core"
        )
    from masking.constraint.engines.outlines import OutlinesEngine

    return OutlinesEngine(vocabulary, delimiters, key_order, extra_keys)
