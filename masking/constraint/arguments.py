"""A tool's arguments as a graph of states that is filled in as calls walk it.

The engine is asked once for each state. After that, a step is a dictionary lookup.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from threading import Lock

from masking.constraint.cursor import Cursor
from masking.constraint.engine import Grammar, Matcher
from masking.constraint.scanner import Region, Scan, Scanner
from masking.constraint.tokens import TokenSet, TokenTables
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
    scan: Scan
    free: bool
    """Whether this is the inside of a string that may hold anything."""
    twin: ArgumentNode | None = None
    """Another length of this string, with the same mask: no token reaches a bound from either."""
    edges: dict[int, ArgumentNode | bytes] = field(default_factory=dict)
    allowed: TokenSet | None = None
    allowed_in_last_call: TokenSet | None = None
    unnarrowed: ArgumentNode | None = None
    """The state that the same text reaches under the tool's own schema."""


class ArgumentGraph:
    """The states of one grammar. It is shared by all rows and threads that call the tool."""

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary, scanner: Scanner) -> None:
        self._grammar, self._scanner = grammar, scanner
        self._pieces = vocabulary.pieces
        self._tables = TokenTables.of(vocabulary)
        self._plain = self._tables.plain_in_string
        self._root = ArgumentNode(self, None, -1, 0, Cursor(), Scan(Region.CALL), False)
        self._nodes: dict[tuple[Cursor, int], ArgumentNode] = {}
        self._twins: dict[tuple[Cursor, int], ArgumentNode] = {}
        self._matchers: list[tuple[Matcher, ArgumentNode]] = []  # The last used comes last.
        self._lock = Lock()

    def start(self) -> ArgumentNode:
        if len(self._nodes) > _MAX_STATES:
            self._nodes, self._twins, self._root.edges = {}, {}, {}
        return self._root

    def allowed(self, node: ArgumentNode) -> TokenSet:
        """The tokens that may come next. There are none if the engine has given up."""
        if node.allowed is None and node.twin:
            node.allowed = self.allowed(node.twin)
        if node.allowed is None:
            allowed = self._tables.token_set(self._bitmask(node) or b"\0")
            banned = [t for t in self._may_repeat(node.cursor, allowed) if self._repeats(node, t)]
            # A repeat that nothing can avoid is left to validation, which beats a dead end.
            node.allowed = allowed.without(banned) if len(banned) < len(allowed) else allowed
        return node.allowed

    def allowed_in_last_call(self, node: ArgumentNode) -> TokenSet:
        """The same, less the tokens that run past the closing tag into another call."""
        if node.allowed_in_last_call is None:
            allowed = self.allowed(node)
            ending = self._tables.containing(self._scanner.closer[-1:])
            closing = [] if node.free else allowed.among(ending)
            overrunning = [token for token in closing if self._scan(node, token)[1]]
            node.allowed_in_last_call = allowed.without(overrunning)
        return node.allowed_in_last_call

    def step(self, node: ArgumentNode, token: int) -> ArgumentNode | bytes | None:
        """The next state, or the bytes past the closing tag, or None for a banned token."""
        if node.free and 0 <= token < len(self._plain) and self._plain[token]:
            return node
        edge = node.edges.get(token)
        if edge is None and token in self.allowed(node):
            edge = node.edges[token] = self._follow(node, token)
        return edge

    def counterpart(self, narrowed: ArgumentNode) -> ArgumentNode:
        """The state here for one in the graph of the same tool under `narrow`."""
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
        at, beyond = self._scan(node, token)
        if beyond is not None:
            return beyond
        cursor = node.cursor.read(self._pieces[token], self._grammar)
        room = cursor.room(self._grammar)
        roomy = room > self._tables.longest
        # How the engine splits forced text depends on the token before it.
        last = -1 if (roomy and not cursor.text) or cursor.in_free_number else token
        child = self._nodes.get((cursor, last))
        if child is None:
            free = room == inf and not cursor.text
            child = ArgumentNode(self, node, token, node.depth + 1, cursor, at, free)
            if roomy:
                first = self._twins.setdefault((cursor._replace(past=0), last), child)
                child.twin = None if first is child else first
            self._nodes[cursor, last] = child
        return child

    def _scan(self, node: ArgumentNode, token: int) -> tuple[Scan, bytes | None]:
        """The position after a token and, if that closed the call, the bytes left over."""
        at, rest = node.scan, self._pieces[token]
        while rest:
            _, _, marker, rest, at = self._scanner.scan(at, rest)
            if marker == self._scanner.closer:
                return at, rest
        return at, None

    def _repeats(self, node: ArgumentNode, token: int) -> bool:
        """Whether a token repeats a key or a set's string, or begins what can only be a repeat.

        No grammar can tell, so such tokens are taken out of the engine's mask.
        """
        cursor = node.cursor.read(self._pieces[token], self._grammar)
        rivals = cursor.rivals
        doomed = rivals and cursor.quoted and cursor.begun[0] in _spent(*rivals)
        return bool(cursor.repeats or doomed)

    def _may_repeat(self, cursor: Cursor, allowed: TokenSet) -> list[int]:
        """The few tokens that are worth testing for a repeat."""
        tables, pieces = self._tables, self._pieces
        if not (rivals := cursor.rivals):
            return []
        quoting = allowed.among(tables.quoting)
        if not cursor.quoted:
            return quoting
        begun, unfinished = cursor.begun
        if not any(text.startswith(begun) for text in rivals[1]):
            # This string is new, but a token may reach into the next one.
            return [token for token in quoting if pieces[token].count(b'"') > 1]
        ways = tuple(
            text[len(begun) :].encode() for text in _spent(*rivals) if text.startswith(begun)
        )
        if not ways:
            return quoting
        tokens = allowed.among(tables.usable & ~tables.quoting)
        return quoting + [
            t for t in tokens if unfinished or pieces[t].startswith(ways) or b"\\" in pieces[t]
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
            matcher, at = self._matchers.pop(0) if spare else (self._grammar.matcher(), self._root)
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
def _spent(language: Regular, written: frozenset[str]) -> frozenset[str]:
    """The beginnings with which the language has no string left, such as `US` in `[A-Z]{2}`."""
    spent: set[str] = set()
    for text in written:
        for length, state in reversed(list(enumerate(regular.trail(language, text)))):
            start = text[:length]
            live = (r for rest, r in regular.moves(state).items() if not regular.is_empty(rest))
            following = (chr(c) for ranges in live for a, b in ranges for c in range(a, b + 1))
            if state.nullable and start not in written:
                break
            if not all(start + character in spent for character in following):
                break
            spent.add(start)
    return frozenset(spent)
