"""A tool's arguments as a graph of states that is filled in as calls walk it.

The engine is asked once for each state. After that, a step is a dictionary lookup.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from threading import Lock

from masking.constraint.cursor import Cursor
from masking.constraint.engine import Grammar, Matcher
from masking.constraint.segments import Segments
from masking.constraint.tokens import TokenSet, token_tables
from masking.constraint.transcriber import Phase, SyntaxState, Transcriber
from masking.schema import regular
from masking.schema.regular import Regular
from masking.tokenizer.vocabulary import Vocabulary

_MAX_STATES = 1024  # A graph that has outgrown this starts afresh with the next call.
_MAX_MATCHERS = 32
_NEAR = 48  # Moving a matcher by this many tokens costs about as much as one mask.


@dataclass(eq=False, repr=False, slots=True)
class ArgumentNode:
    """One state. `parent` and `token` record the first way to it, which the engine replays."""

    graph: ArgumentGraph
    parent: ArgumentNode | None
    token: int
    depth: int
    cursor: Cursor
    syntax: SyntaxState
    plain: bytes = b""
    """Inside a string that may hold anything, flags the tokens that lead back here."""
    same_mask: ArgumentNode | None = None
    """An earlier node with the same mask. Both are in one string, far from its length bounds."""
    edges: dict[int, ArgumentNode | bytes] = field(default_factory=dict)
    allowed: TokenSet | None = None
    allowed_in_last_call: TokenSet | None = None
    unnarrowed: ArgumentNode | None = None
    """The state that the same text reaches under the tool's own schema."""


class ArgumentGraph:
    """The states of one grammar. It is shared by all rows and threads that call the tool.

    Args:
        anchors: tokens that no string may hold, since they start a turn's header.
        ends: the tokens that end a turn.
        begun: for an answer, JSON to start the cursor after, which the model doesn't write.
    """

    def __init__(
        self,
        grammar: Grammar,
        vocabulary: Vocabulary,
        transcriber: Transcriber,
        anchors: Collection[int],
        ends: Collection[int],
        begun: bytes = b"",
    ) -> None:
        self._grammar, self.transcriber, self._vocabulary = grammar, transcriber, vocabulary
        self._anchors, self._ends = anchors, TokenSet.of(ends, vocabulary.size)
        self.root, self._pieces, self._is_answer = grammar.root, vocabulary.pieces, bool(begun)
        tables = self._tables = token_tables(vocabulary)
        self._quoting = tables.containing_any(*transcriber.marks)
        syntax, written = transcriber.read(SyntaxState(), begun)
        self._start = ArgumentNode(self, None, -1, 0, Cursor().read(written, grammar), syntax)
        self._nodes: dict[tuple[Cursor, SyntaxState, int], ArgumentNode] = {}
        self._by_mask: dict[tuple[Cursor, SyntaxState, int], ArgumentNode] = {}
        self._matchers: list[tuple[Matcher, ArgumentNode]] = []  # The last used comes last.
        self._lock = Lock()

    def start(self, spill: bytes = b"") -> ArgumentNode:
        """The first state, or the one after bytes that came in the name's last token."""
        if len(self._nodes) > _MAX_STATES:
            self._nodes, self._by_mask, self._start.edges = {}, {}, {}
        node = self._start
        for byte in spill:
            then = self._follow(node, self._vocabulary.byte_tokens[byte])
            node = then if isinstance(then, ArgumentNode) else node
        return node

    def allowed(self, node: ArgumentNode) -> TokenSet:
        """The tokens that may come next. There are none if the engine has given up."""
        if node.allowed is None and node.same_mask:
            node.allowed = self.allowed(node.same_mask)
        if node.allowed is None:
            bitmask = self._bitmask(node) or b"\0"
            allowed = self._tables.token_set(bitmask)
            banned = [t for t in self._may_repeat(node, allowed) if self._repeats(node, t)]
            banned = [*{*banned, *self._forged_markers(node, allowed)}]
            # A repeat that nothing can avoid is left to validation, which beats a dead end.
            allowed = allowed.without(banned) if len(banned) < len(allowed) else allowed
            answered = self._is_answer and int.from_bytes(bitmask, "little") >> allowed.size & 1
            last_words = node.syntax.closer and self.transcriber.last_words
            if answered or (last_words and node.syntax.held.startswith(last_words)):
                allowed = TokenSet.union(allowed, self._ends)
            node.allowed = allowed
        return node.allowed

    def allowed_in_last_call(self, node: ArgumentNode, segments: Segments) -> TokenSet:
        """`allowed`, less the tokens that would end this call and also begin another."""
        if node.allowed_in_last_call is None:
            allowed, (_, after, beyond, _) = self.allowed(node), segments.delimiters
            overrunning = []
            if beyond and segments.again:
                # From inside a string, a token has to hold all that closes a call.
                closing = (after or "}").encode()[0 if node.syntax.closer else -1 :]
                junction = closing + beyond[-1].encode()[:1]
                for token in allowed.among(self._tables.containing(junction)):
                    syntax, _ = self.transcriber.read(node.syntax, self._pieces[token])
                    fitting = segments.after_calls.encode().startswith(syntax.held)
                    overrunning += [token] if syntax.phase is Phase.DONE and not fitting else []
            node.allowed_in_last_call = allowed.without(overrunning)
        return node.allowed_in_last_call

    def step(self, node: ArgumentNode, token: int) -> ArgumentNode | bytes | None:
        """The next state, or the bytes past the end of the call, or None if the turn is over."""
        if 0 <= token < len(node.plain) and node.plain[token]:
            return node
        edge = node.edges.get(token)
        if edge is None and token in self.allowed(node) and token not in self._ends:
            edge = self._follow(node, token)
            if isinstance(edge, ArgumentNode) and edge.cursor.in_endless_number:
                return None  # The call is cut off. To end the number would change it.
            node.edges[token] = edge
        return edge

    def counterpart(self, narrowed: ArgumentNode) -> ArgumentNode:
        """The node that the same text reaches here as in the tool's graph under `narrow`."""
        trail = []
        while narrowed.unnarrowed is None and narrowed.parent:
            trail.append(narrowed)
            narrowed = narrowed.parent
        node = narrowed.unnarrowed or self.start()
        for each in reversed(trail):
            # Not `step`: the text is valid here too, but this grammar may force another split.
            then = node.edges.get(each.token) or self._follow(node, each.token)
            node = each.unnarrowed = then if isinstance(then, ArgumentNode) else node
        return node

    def _follow(self, node: ArgumentNode, token: int) -> ArgumentNode | bytes:
        cursor, syntax = self._read(node, token)
        if syntax.phase is Phase.DONE:
            return syntax.held
        room = cursor.room(self._grammar) - len(syntax.held) if syntax.closer else 0
        roomy = room > self._tables.longest
        settled = not cursor.text and not syntax.held.startswith(b"\\")
        # How the engine splits forced text depends on the token before it.
        last = -1 if (roomy and settled) or (cursor.in_free_number and not syntax.held) else token
        child = self._nodes.get((cursor, syntax, last))
        if child is None:
            child = ArgumentNode(self, node, token, node.depth + 1, cursor, syntax)
            if room == inf and settled and not syntax.held:
                marks = syntax.closer[:1] + self.transcriber.last_words[:1]
                child.plain = self._tables.plain_before(marks)
            if roomy:
                first = self._by_mask.setdefault((cursor.without_length(), syntax, last), child)
                child.same_mask = None if first is child else first
            self._nodes[cursor, syntax, last] = child
        return child

    def _read(self, node: ArgumentNode, token: int) -> tuple[Cursor, SyntaxState]:
        syntax, written = self.transcriber.read(node.syntax, self._pieces[token])
        if syntax.phase is Phase.GAP:
            return node.cursor.read_to_end_of_value(written, self._grammar), syntax
        return node.cursor.read(written, self._grammar), syntax

    def _forged_markers(self, node: ArgumentNode, allowed: TokenSet) -> list[int]:
        """The tokens in a string that would start a header, or spell out a tag that closes it."""
        closer, held = node.syntax.closer, node.syntax.held
        if not closer:
            return []
        found = [t for t in self._anchors if t in allowed and self._pieces[t] not in closer]
        for tag in self._vocabulary.tags.values() if len(closer) > 1 else ():
            if (at := closer.find(piece := self._pieces[tag])) >= 0 and len(held) < at + len(piece):
                spelling = self._tables.completing(closer[: at + len(piece)], held)
                found += [token for token in allowed.among(spelling) if token != tag]
        return found

    def _repeats(self, node: ArgumentNode, token: int) -> bool:
        """Whether a token repeats a key or a set's string, or begins what can only be a repeat.

        No grammar can tell, so such tokens are taken out of the engine's mask.
        """
        cursor, _ = self._read(node, token)
        unique = cursor.unique
        doomed = unique and cursor.quoted and cursor.begun[0] in _used_up(*unique)
        return bool(cursor.repeats or doomed)

    def _may_repeat(self, node: ArgumentNode, allowed: TokenSet) -> list[int]:
        """The few tokens that are worth testing for a repeat."""
        cursor, pieces, marks = node.cursor, self._pieces, self.transcriber.marks
        if not (unique := cursor.unique):
            return []
        quoting = allowed.among(self._quoting)
        if not cursor.quoted:
            return quoting
        begun, unfinished = cursor.begun
        if not any(text.startswith(begun) for text in unique[1]):
            # This string is new, but a token may reach into the next one.
            return [token for token in quoting if sum(map(pieces[token].count, marks)) > 1]
        ways = tuple(
            text[len(begun) :].encode() for text in _used_up(*unique) if text.startswith(begun)
        )
        if not ways:
            return quoting
        tokens, unsure = allowed.among(self._tables.usable & ~self._quoting), node.syntax.held
        return quoting + [
            t
            for t in tokens
            if unfinished or unsure or pieces[t].startswith(ways) or b"\\" in pieces[t]
        ]

    def _bitmask(self, node: ArgumentNode) -> bytes | None:
        with self._lock:
            # A matcher's limits count all that it has ever seen, so a new one gets a second try.
            for _ in range(2):
                matcher = self._matcher_at(node)
                if (bitmask := matcher.bitmask()) is not None:
                    self._matchers.append((matcher, node))
                    return bitmask
                self._matchers.clear()
        return None

    def _matcher_at(self, node: ArgumentNode) -> Matcher:
        """Take a matcher out of the pool, and bring it to `node`.

        Rows share one matcher, and the lexer that it has built, unless they are far apart.
        """
        for index in reversed(range(len(self._matchers))):
            if route := _route(self._matchers[index][1], node, 2 * _NEAR):
                matcher = self._matchers.pop(index)[0]
                break
        else:
            spare = self._matchers and (node.depth < _NEAR or len(self._matchers) >= _MAX_MATCHERS)
            matcher, at = self._matchers.pop(0) if spare else (self._grammar.matcher(), self._start)
            route = _route(at, node, at.depth + node.depth)
        assert route
        back, ahead = route
        if back:
            matcher.rollback(back)
        if ahead:
            matcher.consume(ahead)
        return matcher


def _route(here: ArgumentNode, there: ArgumentNode, limit: int) -> tuple[int, list[int]] | None:
    """How many tokens to take back and which to add, if that is at most `limit` moves."""
    back, ahead = 0, list[int]()
    while here is not there:
        if back + len(ahead) == limit:
            return None
        if here.parent and here.depth >= there.depth:
            here, back = here.parent, back + 1
        elif there.parent:
            ahead.append(there.token)
            there = there.parent
    return back, ahead[::-1]


@lru_cache(maxsize=256)
def _used_up(language: Regular, written: frozenset[str]) -> frozenset[str]:
    """The prefixes whose every completion in the language is among `written` already."""
    used_up: set[str] = set()
    for text in written:
        for length, state in reversed(list(enumerate(regular.trail(language, text)))):
            start = text[:length]
            live = (r for rest, r in regular.moves(state).items() if not regular.is_empty(rest))
            following = (chr(c) for ranges in live for a, b in ranges for c in range(a, b + 1))
            if state.nullable and start not in written:
                break
            if not all(start + character in used_up for character in following):
                break
            used_up.add(start)
    return frozenset(used_up)
