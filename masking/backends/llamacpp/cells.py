"""Any number of cached sequences in one llama.cpp context, which has room for only a few.

A context has a fixed number of cells, each with one token's keys and values, and a fixed number of
sequence ids. Copies of a sequence share its cells. When cells or ids run out, sequences are
*parked*: their state is copied to ordinary memory, and comes back when they are next used. A long
start that many have in common is their *trunk*, which is parked once and comes back once.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from masking.backends.llamacpp.file import ModelFile
from masking.errors import MaskingError

_Serialised: TypeAlias = npt.NDArray[np.uint8]

_PARTIAL = 1  # LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY: all but the layers with full attention.
# Attention reads the cells of all sequences. So one gets the context to itself once its tokens
# have wasted as much time on others' cells as parking takes. To park a cell costs about as much as
# this many tokens reading it. On a GPU, where the cell has to leave the device, that is a guess.
_PARKING_ON_A_CPU, _PARKING_ON_A_GPU = 4, 1024
_PADDING = 256  # llama.cpp rounds the cells that it reads up to a multiple of this.
SHORTEST_TRUNK = 512  # Each takes a sequence id.


@dataclass
class Commit:
    """A position that a chain can go back to, though it isn't croppable.

    Attributes:
        saves: whether the chain's next pass has to fill `state` first.
        state: its recurrent state and its sliding window there.
    """

    stop: int
    saves: bool = False
    state: _Serialised | None = None


@dataclass(eq=False)
class Chain:
    """The keys and values of one sequence, at the positions from `start` up to `stop`.

    Attributes:
        slot: its sequence id while it is in the context.
        parked: its state while it is not. That may hold more positions than its own.
        trunk: a chain that never changes, and is the start of this one. `parked` lacks that part.
    """

    start: int
    stop: int
    slot: int | None = None
    parked: _Serialised | None = None
    commit: Commit | None = None
    trunk: Chain | None = None

    def __len__(self) -> int:
        return self.stop - self.start

    def __bool__(self) -> bool:
        return True

    @property
    def cells(self) -> int:
        """Those that it has beside its trunk's."""
        return len(self) - len(self.trunk or ())

    def lineage(self) -> list[Chain]:
        """Its trunks, the shortest first, and then itself."""
        return [*(self.trunk.lineage() if self.trunk else ()), self]


class Cells:
    """Where each chain is: in the context, or parked. An unreferenced one's cells are freed.

    Attributes:
        lock: `copy` and the other operations on one chain take it. Whoever calls the model holds
            it, from making room for that call to its end.
    """

    def __init__(self, file: ModelFile, context: int, slots: int) -> None:
        self._api, self._context, self._slots = file.api, context, range(slots)
        self._memory = file.api.llama_get_memory(context)
        self._recurrent, self._window = file.is_recurrent, file.sliding_window
        self._croppable = not (self._recurrent or self._window)
        self.lock = Lock()
        # By slot, the most recently used last. An entry counts only while its chain has that slot.
        self._owners: OrderedDict[int, weakref.ref[Chain]] = OrderedDict()
        self._written = 0  # Cells filled since the context was empty, freed ones included.
        self._wasted = 0  # How often since then a token has read a cell that isn't its own.
        self._first: Callable[[], Chain | None] = _nothing  # The chain in the first cells.
        self._parking = _PARKING_ON_A_GPU if file.on_gpu else _PARKING_ON_A_CPU

    def copy(self, chain: Chain, start: int, stop: int) -> Chain:
        """An independent chain with these positions of `chain`, which shares its cells."""
        with self.lock:
            whole, chain = chain, next((one for one in chain.lineage() if stop <= one.stop), chain)
            if chain is not whole and (start, stop) == (chain.start, chain.stop):
                return Chain(start, stop, trunk=chain)
            # Copies of a parked chain would each come back into cells of their own.
            if self._croppable and start < stop:
                self._restore(chain, sparing=[chain])
            return self._copy(chain, start, stop)

    def crop(self, chain: Chain, stop: int) -> None:
        with self.lock:
            while chain.trunk and stop < chain.trunk.stop:
                self._fetch([chain])
                chain.trunk = chain.trunk.trunk
            chain.stop = stop
            if chain.slot is not None:
                self._trim(chain, chain.slot)

    def branch(self, chain: Chain, stop: int) -> None:
        """Make the positions up to `stop` a trunk of `chain` and its copies, if they are many."""
        with self.lock:
            least = (chain.trunk.stop if chain.trunk else chain.start) + SHORTEST_TRUNK
            if self._croppable and chain.slot is not None and least <= stop <= chain.stop:
                chain.trunk = self._copy(chain, chain.start, stop)

    def undo(self, chain: Chain, stop: int) -> bool:
        """Go back to `stop`, or else to the chain's commit. False if it can do neither."""
        api, commit = self._api, chain.commit
        with self.lock:
            if not (commit and commit.stop <= stop and self._gather([chain])):
                return False
            first = api.llama_memory_seq_pos_min(self._memory, chain.slot)
            if self._recurrent or first > max(chain.start, stop - self._window + 1):
                state, stop = commit.state, commit.stop
                if state is None or not self._write_state(state, chain.slot, _PARTIAL):
                    return False
            chain.stop = stop
            return bool(api.llama_memory_seq_rm(self._memory, chain.slot, stop, -1))

    def sizes(self, chain: Chain) -> tuple[int, int]:
        """The bytes of a chain's state, and of its recurrent state and sliding window alone."""
        with self.lock:
            self._fetch([chain])
            size = self._api.llama_state_seq_get_size_ext
            return size(self._context, chain.slot, 0), size(self._context, chain.slot, _PARTIAL)

    def splice(self, chain: Chain, other: Chain, count: int) -> None:
        """Extend `chain` by what `other` holds at its next `count` positions."""
        with self.lock:
            part = self._copy(other, chain.stop, chain.stop + count)
            if part.trunk:  # With the other list in it, that may have no room beside `chain`.
                self._fetch([part])
                part.trunk = None
            self._fetch([part, chain])
            self._api.llama_memory_seq_cp(self._memory, part.slot, chain.slot, -1, -1)
            chain.stop += count

    def state(self, chain: Chain) -> _Serialised:
        """llama.cpp's own serialisation of a chain."""
        with self.lock:
            self._fetch([chain])
            return self._read_state(chain)

    def restore(self, chain: Chain) -> bool:
        """Bring in a chain that is parked as a saved `state`. False if llama.cpp refuses that."""
        with self.lock:
            return self._gather([chain])

    def moved(self, chain: Chain, start: int, by: int) -> Chain:
        """A copy of the positions from `start` on, `by` later. The next call rotates its keys."""
        part = self._copy(chain, start, chain.stop)
        if part.slot is not None or part.trunk:  # A cell has one position for all its owners.
            self._fetch([part])
            part.trunk = None
            self._park(part)
        self._fetch([part])
        self._api.llama_memory_seq_add(self._memory, part.slot, -1, -1, by)
        part.start, part.stop = part.start + by, part.stop + by
        return part

    def make_room(self, chains: Sequence[Chain], tokens: int, call: Callable[[], bool]) -> bool:
        """Bring these in for a `call` that adds so many tokens, and park others until it succeeds.

        False if they don't fit side by side.
        """

        def tried() -> bool:
            for chain in chains:
                if chain.commit and chain.commit.saves:
                    chain.commit = Commit(chain.stop, state=self._read_state(chain, _PARTIAL))
            if has_run := call():
                self._written += tokens
            return has_run

        self._declutter(chains, tokens)
        if self._gather(chains):
            if tried():
                return True
            self._park_all(sparing=[one for chain in chains for one in chain.lineage()])
            if tried():
                return True
        if len(chains) > 1:
            return False
        self._park_all()  # Its trunk may have come back into cells of its own.
        if self._gather(chains) and tried():
            return True
        raise _full()

    def _declutter(self, chains: Sequence[Chain], tokens: int) -> None:
        needed = {one for chain in chains for one in chain.lineage()}
        clutter = self._written - sum(one.cells for one in needed if one.slot is not None)
        self._wasted += tokens * clutter if clutter > _PADDING else 0
        # Those that stay are parked too, so that they come back into the first cells. A trunk that
        # came back first is there already.
        staying = [one for one in needed.difference(chains) if one is self._first()]
        moving = needed.union(self._free_unreferenced()).difference(staying)
        if self._wasted > self._parking * sum(one.cells for one in moving):
            self._park_all(sparing=staying)
            self._written, self._wasted = sum(map(len, staying)), 0

    def _fetch(self, chains: Sequence[Chain]) -> None:
        if not self._gather(chains):
            raise _full()

    def _gather(self, chains: Sequence[Chain]) -> bool:
        """Bring these into the context. False if they don't fit there together."""
        if len({one for chain in chains for one in chain.lineage()}) > len(self._slots):
            return False
        if all(self._restore(chain, sparing=chains) for chain in chains):
            return True
        # Each fits on its own, and is then parked without the positions that it has given up.
        for chain in chains:
            self._park_all()
            self._restore(chain, sparing=chains)
        return all(self._restore(chain, sparing=chains) for chain in chains)

    def _restore(self, chain: Chain, sparing: Sequence[Chain]) -> bool:
        trunk = chain.trunk
        if chain.slot is not None:
            for one in chain.lineage():
                if one.slot is not None:
                    self._owners.move_to_end(one.slot)
            self._free_unreferenced()
            return True
        if trunk and not self._restore(trunk, sparing):
            return False
        slot, state = self._free_slot([*sparing, trunk or chain]), chain.parked
        if state is not None and chain.stop > (trunk.stop if trunk else chain.start):
            if not self._write_state(state, slot):
                return False
            if not self._written:
                self._first = weakref.ref(chain)
            self._written += self._span(slot)
        if trunk:
            self._api.llama_memory_seq_cp(self._memory, trunk.slot, slot, -1, -1)
        self._trim(chain, slot)
        self._owners[slot] = weakref.ref(chain)
        chain.slot, chain.parked = slot, None
        return True

    def _span(self, slot: int) -> int:
        first = self._api.llama_memory_seq_pos_min(self._memory, slot)
        return int(self._api.llama_memory_seq_pos_max(self._memory, slot) - first + 1)

    def _copy(self, chain: Chain, start: int, stop: int) -> Chain:
        if start == stop:
            return Chain(start, stop)
        if chain.slot is None:
            trunk = chain.trunk if chain.trunk and start < chain.trunk.stop else None
            return Chain(start, stop, parked=chain.parked, trunk=trunk)
        slot = self._free_slot(sparing=[chain])
        self._api.llama_memory_seq_cp(self._memory, chain.slot, slot, start, stop)
        twin = Chain(start, stop, slot, trunk=chain.trunk if start == chain.start else None)
        self._owners[slot] = weakref.ref(twin)
        return twin

    def _trim(self, chain: Chain, slot: int) -> None:
        """Remove from `slot` what lies outside the chain's positions."""
        if self._croppable:
            self._api.llama_memory_seq_rm(self._memory, slot, 0, chain.start)
            self._api.llama_memory_seq_rm(self._memory, slot, chain.stop, -1)

    def _free_slot(self, sparing: Sequence[Chain]) -> int:
        """An empty sequence id. If all are taken, the least recently used chain is parked."""
        residents = self._free_unreferenced()
        if len(residents) == len(self._slots):
            self._park(next(chain for chain in residents if chain not in sparing))
        slot = next(slot for slot in self._slots if slot not in self._owners)
        self._api.llama_memory_seq_rm(self._memory, slot, -1, -1)
        return slot

    def _free_unreferenced(self) -> list[Chain]:
        """Returns the chains that stay in the context, the least recently used first."""
        residents = []
        for slot, owner in list(self._owners.items()):
            if (chain := owner()) is not None and chain.slot == slot:
                residents.append(chain)
            else:
                self._api.llama_memory_seq_rm(self._memory, slot, -1, -1)
                del self._owners[slot]
        return residents

    def _park_all(self, sparing: Sequence[Chain] = ()) -> None:
        for chain in self._free_unreferenced():
            if chain not in sparing:
                self._park(chain)
        if not self._owners:
            self._api.llama_memory_clear(self._memory, False)
            self._written = self._wasted = 0

    def _park(self, chain: Chain) -> None:
        if chain.trunk:
            self._api.llama_memory_seq_rm(self._memory, chain.slot, 0, chain.trunk.stop)
        chain.parked, chain.slot = self._read_state(chain), None
        if chain is self._first():
            self._first = _nothing
        self._free_unreferenced()

    def _read_state(self, chain: Chain, flags: int = 0) -> _Serialised:
        size = self._api.llama_state_seq_get_size_ext(self._context, chain.slot, flags)
        state = np.empty(size, np.uint8)
        address = pointer(state, ctypes.c_uint8)
        self._api.llama_state_seq_get_data_ext(self._context, address, size, chain.slot, flags)
        return state

    def _write_state(self, state: _Serialised, slot: int | None, flags: int = 0) -> bool:
        write, address = self._api.llama_state_seq_set_data_ext, pointer(state, ctypes.c_uint8)
        return bool(write(self._context, address, len(state), slot, flags))


def pointer(array: npt.NDArray[Any], element: Any = ctypes.c_int32) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(element))


def _full() -> MaskingError:
    return MaskingError("llama.cpp's context is full. Give LlamaCpp a larger window.")


def _nothing() -> None:
    return None
