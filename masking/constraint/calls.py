"""Parses one call, from its opener to its end."""

from __future__ import annotations

import codecs
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

import regex

from masking.constraint.allowed import AllowedTools, CallKeys
from masking.constraint.bare import ARGUMENT_KEYS, NAME_KEYS, bare_starts
from masking.constraint.kinds import is_untyped
from masking.constraint.overrun import Overruns
from masking.constraint.scanner import compiled, finder, first_match, loosely, search, up_to_word
from masking.constraint.segments import Delimiters
from masking.constraint.transcriber import Phase, SyntaxState, Transcriber, load
from masking.formats.call_format import NAME, NUMBER, SLOT, CallFormat
from masking.formats.writer import before_slot, delimiter
from masking.repair import lenient
from masking.repair.calls import Attempt, arguments_in
from masking.repair.lenient import MISSING, Unreadable
from masking.repair.values import unquoted
from masking.schema.shapes import Node
from masking.turn import ArgumentsDelta, CallEnd, CallStart, Event, Reason, RejectedCall, ToolCall

_STRING = r'"(?:[^"\\]|\\.)*"'
# JSON has no line break in a string. Leaving there keeps one lost quote from swallowing the
# closing tag and every call after it.
_IN_STRING = finder(b'"', b"\n", b'\\"', b"\\\\")


class CallParser(ABC):
    """Parses one call. It emits `CallStart` once the name is known, then streams the arguments.

    Attributes:
        rest: once the call is over, the bytes that follow it.
        veto: the tool that the model wanted in its place, and a message, if the guard says so.
        runs_on: whether it was stopped before the turn's limit, since it would not end.
    """

    def __init__(self, form: CallFormat, tools: AllowedTools, call_id: str) -> None:
        self.id, self._form, self._tools = call_id, form, tools
        self.rest: bytes | None = None
        self.veto: tuple[str | None, str] | None = None
        self.runs_on = False
        self._name: str | None = None
        self._closed = self._streamed = self._cut_short = False
        self._written = bytearray()
        self._sequel: bytes | None = None  # What has followed a call that no marker closes.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def is_written(self) -> bool:
        """Whether the call is complete, and only waits to see what follows it."""
        return self._sequel is not None

    def add(self, data: bytes, final: bool = False) -> list[Event]:
        """Read more of the call's bytes. `final`: the turn has no more.

        Where only a bracket closes a call, one bracket too many would cut its arguments short. So
        such a call isn't over until something follows that can't be the rest of them.
        """
        events = []
        if self._sequel is None:
            events = self._read(data)
            if self.rest is None or self._form.closer or not self._closed:
                return events
            data, self.rest, self._sequel = self.rest, None, b""
        self._sequel = (self._sequel + data).lstrip(b"}")
        found = first_match(_sequels(self._form), self._sequel)
        if found or final:
            self.rest, self._cut_short = self._sequel, bool(found and found.which < 0)
        return events

    @abstractmethod
    def _read(self, data: bytes) -> list[Event]: ...

    @property
    def after(self) -> bytes | None:
        """The bytes that have followed it, once it is closed."""
        return self._sequel if self.rest is None else self.rest

    @abstractmethod
    def attempt(self, *, final: bool) -> Attempt:
        """The call so far, read leniently. `final`: the model has ended its turn."""

    def end(
        self, made: int, *, is_wish: bool, final: bool
    ) -> tuple[ToolCall | RejectedCall, list[Event]]:
        """The accepted or rejected call, and its last events. `made` calls were accepted before."""
        result: ToolCall | RejectedCall
        like = f"A call is written like {self._form.sample!r}."
        if not self._closed:
            result = self._reject("cut_off", f"The call was cut off before its closing tag. {like}")
        elif self.veto:
            result = RejectedCall(self.id, self.veto[0], "substitution", self.veto[1], self.text)
        elif self._cut_short:
            result = self._reject("unparsable", f"The call goes on past its last bracket. {like}")
        else:
            result = self._validate(made)
        if is_wish and isinstance(result, RejectedCall) and not self.veto:
            result = self._repaired(result, made, final=final)
            if isinstance(result, ToolCall):  # What was streamed is not what is handed out.
                self._name, self._streamed = None, False
        events: list[Event] = [CallStart(self.id, result.name)] if self._name is None else []
        if not self._streamed and isinstance(result, ToolCall):
            whole = json.dumps(result.arguments, ensure_ascii=False)
            events.append(ArgumentsDelta(self.id, whole))
        return result, [*events, CallEnd(result)]

    def _repaired(
        self, rejected: RejectedCall, made: int, *, final: bool
    ) -> ToolCall | RejectedCall:
        if self._closed or final:
            rejected = replace(rejected, reason="substitution")
        elif self.runs_on:
            rejected = self._reject("substitution", "A value of the call runs on without an end.")
        try:
            attempt = self.attempt(final=final)
        except Unreadable:
            return replace(rejected, reason="substitution")
        result = self._tools.repaired(attempt, rejected, made)
        return rejected if isinstance(result, ToolCall) and not self._is_intact else result

    @property
    def _is_intact(self) -> bool:
        """Whether its markup leaves no doubt about where its values end."""
        return not self._cut_short

    @abstractmethod
    def _validate(self, made: int) -> ToolCall | RejectedCall: ...

    @property
    def text(self) -> str:
        return self._written.decode(errors="replace").strip()

    def _reject(self, reason: Reason, message: str) -> RejectedCall:
        return RejectedCall(self.id, self._name, reason, message, self.text)

    def _stream(self, data: bytes) -> list[Event]:
        text = self._decoder.decode(data)
        self._streamed |= bool(data)
        return [ArgumentsDelta(self.id, text)] if text else []


@lru_cache(maxsize=64)
def _sequels(form: CallFormat) -> tuple[regex.Pattern[bytes], ...]:
    """What may follow a call: the end of all calls, the next one, or text that stands apart."""
    sources = [loosely(form.after_calls.rstrip())] if form.after_calls.strip() else []
    if form.between_calls is not None:
        start = before_slot(form.before_name).partition("{")
        name = b"" if form.before_name.strip() else rb"\s*[^\s=,]+?" + loosely(form.after_name)
        sources.append(loosely((form.between_calls + "".join(start[:2])).rstrip()) + name)
    apart = rb"\s*[\n;]" if form.parameters else rb"[\s;]"
    return compiled(*sources, apart + rb"""\s*[^\s,"')\]}]""")


def call_parser(form: CallFormat) -> Callable[[AllowedTools, str], CallParser]:
    """The factory for a format's call parsers."""
    before, brace, inside = form.before_name.partition("{")
    sample = SLOT.sub("0", brace + inside) + NAME + SLOT.sub("0", form.after_name)
    sample += "{}" + SLOT.sub("0", form.after_arguments)
    marks: tuple[object, ...] = (NAME, {})
    try:
        members, end = json.JSONDecoder().raw_decode(sample)
        (name,), (arguments,) = ([k for k in members if members[k] == v] for v in marks)
    except (ValueError, TypeError):
        overruns = Overruns(form, form.parameters) if form.parameters else None
        return partial(_NamedCallParser, form, overruns)
    keys = CallKeys(name, arguments, frozenset(members) - {name, arguments})
    spellings = [keys]
    if bare_starts(form):
        pairs = product((name, *NAME_KEYS), (arguments, *ARGUMENT_KEYS))
        spellings = [CallKeys(*pair, keys.optional | {"type"}) for pair in dict.fromkeys(pairs)]
    return partial(_ObjectCallParser, form, spellings, before, sample[end:].strip())


class _ObjectCallParser(CallParser):
    """A call that is one JSON object. Its keys may come in any order, with any whitespace."""

    def __init__(
        self,
        form: CallFormat,
        spellings: list[CallKeys],
        before: str,
        closer: str,
        tools: AllowedTools,
        call_id: str,
    ) -> None:
        super().__init__(form, tools, call_id)
        keys = self._keys = spellings[0]
        self._spellings, self._closer = spellings, closer.encode()
        others = (other.before.partition("{")[0] for other in form.other_openings)
        starts = (form.before_calls + before, *others, form.opener, before)
        self._starts = compiled(*(loosely(text.rstrip()) for text in starts if text.strip()))
        self._opener = b"" if form.opener.startswith(closer or "\0") else form.opener.encode()
        self._markers = finder(self._closer, self._opener, b'"', b"{", b"}")
        self._up_to_name = rf"\s*{{\s*(?:{_STRING}\s*:\s*{_STRING}\s*,\s*)*?"
        self._up_to_name += rf"{re.escape(json.dumps(keys.name))}\s*:\s*({_STRING})"
        self._held, self._depth = b"", 0
        self._begun = self._quoted = self._streaming = False

    def _read(self, data: bytes) -> list[Event]:
        data, self._held = self._held + data, b""
        if not self._begun:
            if (found := first_match(self._starts, data)) is None:
                self._held = data
                return []
            data, self._begun = data[found.length :], True
        arguments = b""
        while data and self.rest is None:
            text, marker, data = search(_IN_STRING if self._quoted else self._markers, data)
            if not marker:
                data, self._held = b"", data
            elif not self._quoted and marker in (self._closer, self._opener):
                self._closed = marker == self._closer
                marker, self.rest = b"", data if self._closed else marker + data
            self._written += text
            arguments += self._take(text, marker)
            if marker == b"}" and not (self._quoted or self._depth or self._closer):
                self._closed, self.rest = True, data
        events: list[Event] = []
        if self._name is None and (name := self._written_name()) is not None:
            self._name = name
            events.append(CallStart(self.id, name))
        return events + self._stream(arguments)

    def attempt(self, *, final: bool) -> Attempt:
        call, rest = lenient.read(
            self._written.decode(errors="replace"), final=final or self._closed
        )
        if call is MISSING:
            return Attempt(MISSING, MISSING)
        if not isinstance(call, dict) or any(map(str.isalnum, rest)):
            raise Unreadable
        name = next((call.pop(k.name) for k in self._spellings if k.name in call), MISSING)
        members = type(call)({k: v for k, v in call.items() if k not in self._keys.optional})
        goes_on = not self._written.rstrip().endswith(b"}")
        others = arguments_in(members, {self._keys.arguments, *ARGUMENT_KEYS}, goes_on=goes_on)
        arguments = unquoted(others)
        return Attempt(name, arguments, bool(self._held), is_quoted=arguments is not others)

    def _take(self, text: bytes, marker: bytes) -> bytes:
        """Move past `text` and a marker. Returns the part of them that belongs to the arguments."""
        streamed = text + marker if self._streaming else b""
        if self._quoted or marker == b'"':
            self._quoted = not self._quoted or marker not in (b'"', b"\n")
        elif marker == b"{":
            self._depth += 1
            if self._depth == 2 and self._written_name() is not None and self._arguments_follow():
                self._streaming, streamed = True, marker
        elif marker == b"}":
            self._depth -= 1
            self._streaming &= self._depth > 1
        self._written += marker
        return streamed

    def _arguments_follow(self) -> bool:
        key = re.escape(json.dumps(self._keys.arguments))
        return bool(re.fullmatch(rf"{self._up_to_name}\s*,\s*{key}\s*:", self.text))

    def _written_name(self) -> str | None:
        found = re.match(self._up_to_name, self._written[:4096].decode(errors="replace"))
        try:
            return json.loads(found[1]) if found else None
        except ValueError:
            return None

    def _validate(self, made: int) -> ToolCall | RejectedCall:
        start = self._reject("unparsable", "")
        body = bytes(self._written)
        results = (self._tools.validate(body, keys, start, made) for keys in self._spellings)
        return min(results, key=lambda r: isinstance(r, RejectedCall) and r.reason == "unparsable")


class _NamedCallParser(CallParser):
    """A call that starts with its name. A `Transcriber` reads the rest."""

    def __init__(
        self, form: CallFormat, overruns: Overruns | None, tools: AllowedTools, call_id: str
    ) -> None:
        super().__init__(form, tools, call_id)
        self._overruns = overruns
        self._overrun: str | None = None
        self._openings = [
            (form.before_calls + form.before_name, form.after_name, form.opener),
            *form.other_openings,
            (form.before_name, form.after_name, form.opener),
        ]
        self._heads = compiled(*(self._head(before, after) for before, after, _ in self._openings))
        self._at, self._json, self._arguments = SyntaxState(), bytearray(), bytearray()
        self._transcriber: Transcriber | None = None
        self._per_branch: list[Transcriber] = []

    def _read(self, data: bytes) -> list[Event]:
        self._written += data
        events: list[Event] = []
        if self._transcriber is None and self._at.phase is Phase.HEAD:
            data = self._at.held + data
            found = first_match(self._heads, data)
            if found is None:
                self._at, data = SyntaxState(Phase.HEAD, data), b""
            elif found.which < 0:
                self._at, data = SyntaxState(Phase.BROKEN, data[1:]), b""
            else:
                self._begin(found.which, data[: found.length])
                events.append(CallStart(self.id, self._name))
                data = data[found.length :]
        if self._transcriber:
            self._at, written = self._transcriber.read(self._at, data)
            self._json += written
            self._arguments += data
            events += [] if self._per_branch else self._stream(written)
        else:
            self._at = SyntaxState(self._at.phase, self._at.held + data)
        self._look_for_end()
        return events

    def attempt(self, *, final: bool) -> Attempt:
        if self._transcriber is None:
            return Attempt(MISSING, MISSING, is_broken=self._at.phase is Phase.BROKEN)
        data, given = bytes(self._arguments), self._form.parameters
        for after in {given.string.after, given.other.after} if given else ():
            if after.strip():  # Models leave out the line breaks around a value.
                lead, tag, trail = (re.escape(part) for part in after.partition(after.strip()))
                loose = f"(?:{lead})?{tag}(?:{trail})?".encode()
                data = re.sub(loose, after.encode().replace(b"\\", b"\\\\"), data)
        (phase, held, *_), written = self._transcriber.read(SyntaxState(), data)
        is_broken, closer = phase is Phase.BROKEN, self._form.closer.encode()
        if is_broken and held[:1] in (b",", b"}", b"]"):
            raise Unreadable
        if is_broken and given and self._ends_in_raw_string(written):
            # What follows is a slip in the markup, unless the string is closed once more.
            if (given.scalars.quote or given.string.after.strip()).encode() in held:
                raise Unreadable
            is_broken = final or closer in held
        if is_broken:
            final = bool(closer) and held.lstrip().startswith(closer)
        text = written.decode(errors="replace") + "\n" * (phase is Phase.GAP)
        value, _ = lenient.read(text, final=final)
        return Attempt(self._name, value, bool(held) and phase is not Phase.DONE, is_broken)

    @property
    def _is_intact(self) -> bool:
        return super()._is_intact and self._at.phase is Phase.DONE

    def _head(self, before: str, after: str) -> bytes:
        """Matches a call through its name."""
        form = self._form
        ends = [after + (form.parameters.before_key if form.parameters else "{"), form.no_arguments]
        ahead = "|".join(re.escape(delimiter(form, end)) for end in ends if end)
        ahead = ahead.replace(NUMBER, r"\d")
        return up_to_word(before) + rb"\s*+([^\n<]{1,1024}?)(?=[\n<]|%b)" % ahead.encode()

    def _begin(self, opening: int, head: bytes) -> None:
        form, (_, after_name, opener) = self._form, self._openings[opening]
        found = self._heads[opening].match(head + b"\n")
        assert found
        name = self._name = head[found.start(1) :].decode(errors="replace").strip()
        before_key = form.parameters.before_key if form.parameters else ""
        closing = [form.after_arguments, form.no_arguments or ""]
        # Whoever leaves out the opener may omit the closer, if something else ends the arguments.
        if opener not in ("", form.opener) and closing[0].removesuffix(form.closer).strip():
            closing = [text.removesuffix(form.closer).rstrip() or text for text in closing]
        delimiters = Delimiters(after_name + before_key, closing[0], (), closing[1]).named(name)
        root = self._tools.root(name)
        transcriber = partial(Transcriber, form, delimiters, eager=False)
        self._at, self._transcriber = SyntaxState(), transcriber(root)
        if is_untyped(form) and len(root.shapes) > 1:
            # One argument may decide another's type, so each branch gets to read them all.
            self._per_branch = [transcriber(Node([shape])) for shape in root.shapes]

    def _look_for_end(self) -> None:
        """A call that has left its format is over at the next closer or opener.

        After a raw string it takes the rest of the turn, which may all be part of that string.
        """
        phase, held = self._at[:2]
        closer, opener = self._form.closer.encode(), self._form.opener.encode()
        if phase is Phase.DONE and self._overruns and self._name:
            with suppress(ValueError, RecursionError):  # Validation will report it.
                arguments, root = load(bytes(self._json))[0], self._tools.root(self._name)
                self._overrun = self._overruns.problem(arguments, root, self.text)
        if self._overrun or (phase is Phase.BROKEN and self._has_raw_string()):
            self._at, self._closed = SyntaxState(Phase.BROKEN), True
            return
        if phase is Phase.BROKEN:
            _, marker, held = search(finder(closer, opener), held)
            self._at, self._closed = SyntaxState(phase, held), True
            if not marker:
                return
            held = held if marker == closer else marker + held
        elif phase is not Phase.DONE:
            return
        self._closed, self.rest = True, held
        del self._written[len(self._written) - len(held) :]

    def _ends_in_raw_string(self, written: bytes) -> bool:
        with suppress(ValueError, RecursionError):
            *_, value = load(written + b"}")[0].values()
            return isinstance(value, str) and self._has_raw_string()
        return False

    def _has_raw_string(self) -> bool:
        given = self._form.parameters
        return bool(given and given.scalars.escapes == "none" and b'": "' in self._json)

    @property
    def text(self) -> str:
        return super().text.removeprefix(self._form.opener).removesuffix(self._form.closer).strip()

    def _validate(self, made: int) -> ToolCall | RejectedCall:
        shape = f"A call must be written like {self._form.sample!r}."
        start = self._reject("unparsable", self._overrun or shape)
        if self._at.phase is not Phase.DONE:
            return start
        head = b'{"name": %b, "arguments": ' % json.dumps(self._name).encode()
        others = [each.read(SyntaxState(), bytes(self._arguments))[1] for each in self._per_branch]
        results = [
            self._tools.validate(head + written + b"}", CallKeys("name", "arguments"), start, made)
            for written in (bytes(self._json), *others)
        ]
        return next((each for each in results if isinstance(each, ToolCall)), results[0])
