"""One turn while it is being written."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from operator import attrgetter

from masking.constraint import Constraint, State
from masking.decoding.guard import Arguments, Branch, Name, Watched
from masking.decoding.options import Options
from masking.decoding.readings import Reading, Step
from masking.decoding.stops import StopFilter
from masking.turn import Event, Logprob, Turn


class Writer:
    """Takes a turn's tokens one at a time, from whichever loop chose them.

    Args:
        copy: which of `num_return_sequences` turns this is.

    Attributes:
        prompt: the context, through the assistant header.
        prefill: what the turn is known to start with.
        ids: the turn so far, prefill included.
        most: the length of `ids` at which the turn is cut off.
        ends: the tokens that end it.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        constraint: Constraint,
        prefill: Sequence[int],
        limit: int,
        options: Options,
        copy: int = 0,
    ) -> None:
        self.prompt = prompt
        self.constraint = constraint
        self.prefill = prefill
        self.ids: list[int] = []
        self.most = len(prefill) + limit
        self.ends = constraint.compiled.ends | set(options.eos_token_id)
        self.seed = None if options.seed is None else options.seed + copy
        self.state = constraint.start
        self.done = False
        self._options = options
        self._parser = constraint.parser(len(prompt))
        self._stop = StopFilter(options.stop)
        self._stop_strings = [text.encode(errors="replace") for text in options.stop_strings]
        self._watched: Watched | None = None
        self._vetoed = False
        self._mass = 0.0
        self._logprobs: list[Logprob] = []

    def __len__(self) -> int:
        return len(self.prompt) + len(self.ids)

    def since(self, position: int) -> list[int]:
        """The ids of the prompt and the turn, from this position on."""
        return [*self.prompt[position:], *self.ids[max(0, position - len(self.prompt)) :]]

    def step_at(self, state: State, position: int) -> Step:
        """What is known of a position of the turn without the model."""
        constraint = self.constraint
        allowed, own = constraint.allowed(state), constraint.allowed_without_narrow(state)
        if own is not None and own.only is not None and own.only == allowed.only:
            own = None
        token = self.prefill[position] if position < len(self.prefill) else allowed.only
        in_name = state.in_name
        return Step(allowed, token, token is not None, in_name, own, self._options.logprobs)

    def ends_with(self, token: int, length: int) -> bool:
        """Whether the turn is over if this token makes it `length` long."""
        return length >= self.most or (token in self.ends and length > len(self.prefill))

    def write(self, reading: Reading, branch: Branch) -> list[Event]:
        """Add a token. That of a watched `Step` comes with what was measured at its position."""
        token, before = reading.token, self.state
        self.state = self.constraint.step(before, token)
        self.ids.append(token)
        if reading.logprobs:
            self._log(reading.logprobs)
        self._watch(before, reading, branch)  # A veto has to come before the call's last token.
        events = self._stop.filter(self._parser.feed([token]))
        stopped = self._stop.stopped or self._completes_a_stop_string(token)
        if stopped or self.ends_with(token, len(self.ids)):
            events += self.close(stopped=stopped or token in self.ends)
        return events

    def close(self, *, stopped: bool) -> list[Event]:
        """End the turn here. The last event is the `Turn`."""
        self.done = True
        *events, turn = self._parser.close(stopped=stopped, masked_mass=self._mass)
        assert isinstance(turn, Turn)
        logprobs = self._logprobs if self._options.logprobs else None
        return self._stop.filter([*events, replace(turn, logprobs=logprobs)])

    def _watch(self, before: State, reading: Reading, branch: Branch) -> None:
        """Follow a call's name, then its arguments under `narrow`, and judge each at its end."""
        constraint, limit = self.constraint, self._options.max_masked_mass
        in_name = before.in_name
        if in_name and not isinstance(self._watched, Name):
            self._watched, self._vetoed = Name(constraint), False
        inside = attrgetter("in_name") if in_name else self._is_narrowed
        if self._watched is None or not inside(before):
            return
        watched = self._watched
        watched.add(reading.token, reading.pressure)
        self._mass = max(self._mass, watched.mass)
        if inside(self.state):
            return
        if limit is not None and watched.mass > limit and not self._vetoed:
            veto = watched.judge(limit, self.since(0)[: -len(watched.ids)], branch)
            if veto:
                self._vetoed = True
                self._parser.veto(*veto)
        tool = constraint.name_tokens.read(watched.ids).text if in_name else None
        self._watched = None if tool is None else Arguments(constraint, tool)

    def _is_narrowed(self, state: State) -> bool:
        return self.constraint.allowed_without_narrow(state) is not None

    def _completes_a_stop_string(self, token: int) -> bool:
        if not self._stop_strings or len(self.ids) <= len(self.prefill):
            return False
        decode, longest = (
            self.constraint.compiled.vocabulary.decode,
            max(map(len, self._stop_strings)),
        )
        tail, new = decode(self.since(max(0, len(self) - longest))), len(decode([token]))
        return any(
            tail.find(stop, max(0, len(tail) - new - len(stop) + 1)) >= 0
            for stop in self._stop_strings
        )

    def _log(self, rows: Sequence[tuple[int, float, float]]) -> None:
        decode = self.constraint.compiled.vocabulary.decode
        chosen, *top = (
            Logprob(token, decode([token]).decode(errors="backslashreplace"), raw, masked)
            for token, raw, masked in rows
        )
        self._logprobs.append(replace(chosen, top=tuple(one for one in top if one.masked > -inf)))
