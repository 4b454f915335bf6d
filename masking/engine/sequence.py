"""A request while it runs on a local model, with its own cache, sampler and draft.

Its prompt is read in chunks. Then each pass decides several positions: tokens that the mask forces
are jumped forward, and likely ones are drafted, as in speculative decoding. Each position's token
is still chosen from its own masked logits, and the positions after a draft count only if that
choice is the draft. So greedy output is unchanged, and sampling keeps its distribution.

A recurrent state can only undo a whole pass. The next pass then starts with the tokens of that one
which were right, so a wrong draft costs it tokens, and no pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch

from masking.engine.apply import apply_masks
from masking.engine.core import Pin, Request
from masking.engine.draft.drafter import Drafter
from masking.engine.faithful import FaithfulWriter
from masking.engine.overruling import likely_tokens
from masking.engine.prefix_cache import Match, PrefixCache
from masking.engine.runner import Chunk, Runner
from masking.engine.sampler import Sampler
from masking.engine.writer import Slot
from masking.tokenizer.vocabulary import shared_length
from masking.turn import Event, Turn, Usage

_LONGEST_PLAN = 64  # A plan is made before anything is verified, so its cost needs a bound.
# A pass gives logits for the same columns of all rows, so in a batch only a prompt's last few
# tokens share a pass with its turn. So it is for a cache that may have to read them again.
_LONGEST_TAIL = 32
EARNED = 0.25  # What each token that is computed and kept adds to the budget for drafts.


class Sequence:
    """`plan` gives its chunk of the next pass, and `advance` takes that chunk's logits.

    Args:
        lent: the pin of a sequence that has computed a start of this prompt for both.

    Attributes:
        pin: while it reads its prompt, the most of that which it has for others to start from.
        delegated: whether it waits for the runtime's own loop to choose its tokens.
        isolated: whether it gets passes of its own, after a shared one failed.
        boundaries: the lengths at which a pass has to end, so that the cache can be kept there.
    """

    def __init__(
        self, request: Request, runner: Runner, prefixes: PrefixCache, lent: Pin | None
    ) -> None:
        self.request, self.writer = request, FaithfulWriter(request)
        self.delegated, self.isolated = runner.delegates(request), False
        self.key = request.key
        if self.key.head is not None and not runner.splices:
            self.key = replace(self.key, head=None)
        elif self.key.head is not None and self.delegated:
            # Another loop can't go on from a spliced cache, which is left for the next step.
            self.key = replace(self.key, head=None, pin=None)
        self._runner, self._prefixes, self.pin = runner, prefixes, Pin(lent and lent.entry)
        self._sampler = Sampler(request)
        self._slots: list[Slot] = []
        self._is_prompt_kept = False
        self.restart(lent)
        self._cached = len(self.cache) + sum(map(len, self._match.spans))
        drafts = not (self.delegated or runner.stepwise)
        self._drafter = Drafter(request.prompt, request.constraint) if drafts else None
        request.draft_budget.tokens += EARNED * (len(request.prompt) - self._cached)

    def restart(self, pin: Pin | None) -> None:
        """Take the most that the prefix cache has of the prompt."""
        self._match = self._prefixes.match(self.request.prompt, self.key, pin)
        cache = self.cache = self._match.cache
        self.boundaries = {self.key.head or 0, *(() if cache.croppable else self.key.checkpoints)}
        cache.checkpoints = {
            at: kept for at, kept in cache.checkpoints.items() if at in self.boundaries
        }
        cache.checkpoint()
        self._splice()

    def release(self) -> None:
        """Give up its memory, until `restart`."""
        self.cache, self.pin = self._runner.new_cache(), Pin()
        self._match = Match(self.cache)

    @property
    def unread(self) -> int:
        """How many tokens it has to read before it can choose its next one."""
        return max(0, len(self.writer) - 1 - len(self.cache))

    def plan(self, most: int, min_likelihood: float, *, alone: bool) -> Chunk:
        """Its part of the next pass: at most `most` ids that are known, and then the next slots.

        Args:
            min_likelihood: a draft ends where it would be less likely than this.
            alone: whether no other sequence is in the pass.
        """
        self._rewind()
        unfed, boundary = self.writer.since(len(self.cache)), self._next_boundary()
        known = len(self.writer)
        end = self._runner.reach(self.cache, boundary or known, most)
        reads = end < known or (len(unfed) > _LONGEST_TAIL and not (alone and self.cache.croppable))
        slots = self._slots = [] if reads else self._next_slots(min_likelihood)
        if not self.writer.may_go_back:  # Else the pass in which a wish began stays undoable.
            self.cache.commit(undoable=len(slots) > 1 or any(slot.stake for slot in slots))
        if reads:
            return Chunk(self.cache, unfed[: min(end, known - 1) - len(self.cache)], 0)
        return self._with_logits(unfed + [slot.token or 0 for slot in slots[:-1]])

    def shorten(self, chunk: Chunk, width: int, rows: int) -> Chunk:
        """At most `width` ids of the chunk that was planned, with at most `rows` of logits."""
        width = min(width, len(chunk.ids) - chunk.keep + rows)
        excess = max(0, len(chunk.ids) - width)
        self._slots = self._slots[: max(0, len(self._slots) - excess)]
        return self._with_logits(chunk.ids[:width])

    def advance(self, logits: torch.Tensor) -> list[Event]:
        """Write the tokens that a pass has decided, and then those that the mask forces."""
        events: list[Event] = []
        if self._slots:
            events = self._pursue(logits) if self.writer.wish else self._verify(logits)
        if self._rewind() and not self.writer.done:
            self._keep_prompt()
        return events + self.jump_forward()

    def follow(self, ids: list[int], *, resumed: bool) -> list[Event]:
        """Write the turn that another loop chose, from this cache if it `resumed`."""
        self.delegated, self._cached = False, self._cached * resumed
        self.writer.follow(ids)
        return self.jump_forward()

    def jump_forward(self) -> list[Event]:
        """Write the next tokens that need no logits. If the turn is over, it comes last."""
        writer = self.writer
        events: list[Event] = []
        while not writer.done:
            if writer.wish:
                return events
            slot = writer.slot_at(writer.state, len(writer.ids))
            if slot.token is None or slot.needs_logits:
                return events
            events += writer.write(slot.token, slot, None, self._unmasked)
        return [*events, self._finish()]

    def _rewind(self) -> bool:
        """Drop from the cache what the model is not to read: a refused draft, or a wish.

        Returns whether it has kept all the rest.
        """
        writer, cache, prompt = self.writer, self.cache, len(self.request.prompt)
        length = min(len(writer) - 1, len(cache))
        if writer.detours:
            length = min(length, prompt + shared_length(cache.ids[prompt:], writer.read))
        cache.crop(length)
        self.request.draft_budget.tokens -= length - len(cache)
        return len(cache) == length

    def _next_boundary(self) -> int | None:
        ends = (*self.boundaries, *(span.start for span in self._match.spans))
        return min(
            (at for at in ends if len(self.cache) < at < len(self.request.prompt)), default=None
        )

    def _next_slots(self, min_likelihood: float) -> list[Slot]:
        """The next positions, through forced and drafted tokens, up to one that is open."""
        writer, state = self.writer, self.writer.state
        if writer.wish:
            return self._slots_of_wish(min_likelihood)
        drafter = self._current_drafter()
        slots: list[Slot] = []
        risked, budget = 0, max(self.request.draft_budget.tokens, 0)
        if drafter:
            drafter.start(writer.ids, min_likelihood)
        while True:
            slot = writer.slot_at(state, len(writer.ids) + len(slots))
            if drafter and not slot.certain:
                slot.token = drafter.draft(state, slot.allowed)
            slots.append(slot)
            risked += bool(risked or not slot.certain)
            # A cache that can't be cropped may have to read the whole pass again.
            wasted = risked if self.cache.croppable or not risked else self.unread + len(slots)
            if slot.token is None or wasted > budget or len(slots) == _LONGEST_PLAN:
                break
            if writer.ends_with(slot.token, len(writer.ids) + len(slots)):
                break
            if drafter:
                drafter.add(slot.token)
            state = writer.constraint.step(state, slot.token)
        while not slots[-1].needs_logits:
            slots.pop()
        return slots

    def _slots_of_wish(self, min_likelihood: float) -> list[Slot]:
        """The mask has no say in a wish, so these only hold its draft."""
        writer, drafter, draft = self.writer, self._drafter, []
        if drafter:
            most = int(max(0, min(_LONGEST_PLAN - 1, self.request.draft_budget.tokens)))
            draft = list(islice(drafter.look_up(writer.read, min_likelihood), most))
        slot = writer.slot_at(writer.state, len(writer.ids))
        return [replace(slot, token=token) for token in (*draft, None)]

    def _current_drafter(self) -> Drafter | None:
        """A drafter follows the turn through its constraint, which an adopted wish has left."""
        drafter, constraint = self._drafter, self.writer.constraint
        if drafter and drafter.constraint is not constraint:
            drafter = self._drafter = Drafter(self.request.prompt, constraint)
        return None if self.writer.has_adopted else drafter

    def _with_logits(self, ids: list[int]) -> Chunk:
        """The first slot always needs logits, since `jump_forward` stopped at it."""
        return Chunk(self.cache, ids, len(self._slots))

    def _verify(self, logits: torch.Tensor) -> list[Event]:
        """Choose each slot's token, and write up to the first that differs from its draft."""
        writer, slots = self.writer, self._slots
        asked = [at for at, slot in enumerate(slots) if slot.needs_logits]
        logits = (logits if len(asked) == len(slots) else logits[asked]).float()
        masked = apply_masks(logits, [slots[at].allowed for at in asked])
        turn = [*writer.ids, *(slot.token or 0 for slot in slots)]
        chosen = self._sampler.choose(masked, turn, [len(writer.ids) + at for at in asked])
        rows, events = {at: row for row, at in enumerate(asked)}, []
        likely = likely_tokens(logits) if any(slot.stake for slot in slots) else []
        for at, slot in enumerate(slots):
            detours, heard = writer.detours, None
            token = (slot.token or 0) if slot.certain else chosen[rows[at]]
            scores = (logits[rows[at]], masked[rows[at]]) if slot.watched else None
            if slot.stake and scores:
                heard = writer.hear(slot, scores, likely[rows[at]], self._choose)
            if isinstance(heard, list):
                events += heard
            else:
                token = token if slot.certain or heard is None else heard
                events += writer.write(token, slot, scores, self._unmasked)
            if token != slot.token or writer.done or writer.detours > detours:
                self.request.draft_budget.tokens -= len(slots) - 1 - at
                break
        return events

    def _pursue(self, logits: torch.Tensor) -> list[Event]:
        """Add the likeliest tokens to the wish, up to the first that differs from its draft."""
        wish, events = self.writer.wish, []
        for at, (slot, row) in enumerate(zip(self._slots, logits, strict=True)):
            events += self.writer.pursue(row.float())
            if self.writer.wish is not wish or self.writer.read[-1] != slot.token:
                self.request.draft_budget.tokens -= len(self._slots) - 1 - at
                break
        return events

    def _choose(self, scores: torch.Tensor) -> int:
        return self._sampler.choose(scores[None], self.writer.ids, [len(self.writer.ids)])[0]

    def _keep_prompt(self) -> None:
        """Hand the prompt to the prefix cache as it is read, in case the turn is aborted."""
        length = len(self.cache)
        at_boundary, is_read = length in self.boundaries, length >= len(self.request.prompt)
        if at_boundary or length == len(self.request.prompt) - 1:  # The turn may start anew.
            self.cache.checkpoint()
        if at_boundary or not (self._is_prompt_kept or self._match.spans):
            self._keep(shared=at_boundary, save=at_boundary or is_read)
        if is_read:
            self.pin = Pin()  # Only those who have borrowed it still hold its memory.
        self._is_prompt_kept = is_read
        self._splice()

    def _keep(self, *, shared: bool, save: bool) -> None:
        key, prefixes = self.key, self._prefixes
        # Until a splice is complete, a conversation keeps the cache that it is taken from.
        pins = [pin for pin in (key.pin, key.fork_pin) if pin and not self._match.spans]
        has_room = prefixes.budget or prefixes.disk
        if self.cache.ids and (shared or pins or (key.keep and has_room)):
            for length in (*key.branches, *[len(self.cache)] * shared):
                self.cache.branch(length)
            prompt = None if len(self.cache) == key.head else len(self.request.prompt)
            prefixes.insert(self.cache, key, prompt, [self.pin, *pins], save=save)

    def _splice(self) -> None:
        match = self._match
        while match.donor and match.spans and match.spans[0].start == len(self.cache):
            match.donor = self.cache.align(match.donor)
            self.cache.splice(match.donor, len(match.spans.pop(0)))
        if not match.spans:
            match.donor = None

    def _finish(self) -> Turn:
        turn, prompt = self.writer.turn(), len(self.request.prompt)
        self._rewind()
        self._keep(shared=False, save=len(self.cache) >= prompt)
        self.request.draft_budget.tokens += EARNED * len(turn.ids)
        spliced = bool(self.cache.stale or self._match.spans)
        return replace(turn, usage=Usage(prompt, self._cached, len(turn.ids), spliced))

    def _unmasked(self, ids: list[int]) -> Iterator[int]:
        """What the model writes after these first ids of a turn, greedy and without the mask."""
        context = [*self.request.prompt, *ids]
        cache = self.cache.fork(len(context) - 1)
        while True:
            context.append(int(self._runner.score(cache, context[len(cache) :]).argmax()))
            yield context[-1]
