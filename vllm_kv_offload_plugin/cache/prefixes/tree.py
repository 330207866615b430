"""The prefix tree of chunk keys, whose nodes are runs of chunks.

Keys are chained, so a request's chunks share their fate, and one node can stand for thousands
of them. Work on a run is a few slices, whatever its length.

The tree knows more chunks than RAM holds. The resident ones form a subtree from the root; the
rest are history, which the reuse filter and the policies read.

A large tree has a million objects, and a garbage collection that visited them would stop the engine
for a second. So they are hidden from it, and whoever drops a run must break its cycles.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct, field

from ..frames import FRAME_NUMBER_BYTES, Frames
from ..keys import Keys
from ..lookup import Answer
from .accounts import Account

# A block's life: MISS -> PENDING -> HIT or LOOSE -> MISS, and LOOSE -> HIT.
# A loose block can be loaded, but belongs to no lasting resume point yet.
MISS, PENDING, HIT = int(Answer.MISS), int(Answer.PENDING), int(Answer.HIT)
LOOSE = 3
_AS_BYTE = [bytes([state]) for state in range(LOOSE + 1)]


class Units(NamedTuple):
    """How one group's blocks map to chunks and frames."""

    chunk_blocks: int
    block_frames: int


class RunBlocks(Struct, gc=False, eq=False):
    """One group's blocks in the resident chunks of one run."""

    units: Units
    account: Account
    states: bytearray = field(default_factory=bytearray)
    frames: bytearray = field(default_factory=bytearray)
    """Packed, since the garbage collector would visit an array."""

    def grow(self, chunks: int) -> None:
        blocks = chunks * self.units.chunk_blocks
        self.states += bytes(blocks)
        self.frames += bytes(blocks * self._block_bytes)

    @property
    def _block_bytes(self) -> int:
        return self.units.block_frames * FRAME_NUMBER_BYTES

    def cut(self, chunk: int) -> RunBlocks:
        """Remove the chunks from `chunk` on, and return them."""
        block = chunk * self.units.chunk_blocks
        offset = block * self._block_bytes
        tail = RunBlocks(self.units, self.account, self.states[block:], self.frames[offset:])
        del self.states[block:], self.frames[offset:]
        return tail

    def frames_of(self, start: int, stop: int) -> Frames:
        size = self._block_bytes
        return array("i", self.frames[start * size : stop * size])

    def put_frames(self, start: int, stop: int, frames: Frames) -> None:
        size = self._block_bytes
        self.frames[start * size : stop * size] = frames.tobytes()

    def spans(self, state: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The stretches of blocks in one state. The caller may rewrite each as it comes."""
        states = self.states
        while (start := states.find(state, start, stop)) >= 0:
            end = stop - len(states[start:stop].lstrip(_AS_BYTE[state]))
            yield start, end
            start = end

    def mark(self, state: int, start: int, stop: int) -> None:
        gained = self.states.count(MISS, start, stop) - (stop - start if state == MISS else 0)
        if gained:
            self.account.charge(gained * self.units.block_frames)
        self.states[start:stop] = _AS_BYTE[state] * (stop - start)

    @property
    def held_frames(self) -> int:
        return (len(self.states) - self.states.count(MISS)) * self.units.block_frames


class Run(Struct, gc=False, eq=False):
    """Consecutive chunks that the same requests have used."""

    parent: Run | None
    start: int
    keys: bytearray
    length: int
    children: dict[bytes, Run] = field(default_factory=dict)
    resident: int = 0
    """How many of its first chunks have entries in `groups`. All of them, if a child has any."""
    resident_children: int = 0
    groups: tuple[RunBlocks, ...] = ()
    stored_end: int = 0
    """How far a request that contained it has ever been stored, in chunks from the root."""
    users: int = 0
    """Leases whose path includes this run. While one of them is not idle, it is not evicted."""
    running: int = 0
    """Those whose request has blocks on the device."""
    idle_users: int = 0
    """Those whose request runs from the device's copy, and has no use for RAM's."""
    sightings: int = 0
    """Requests that contained all of it."""
    last_used: int = 0
    """Grows with each use of any run."""
    priority: int = 0
    """That of the last request that contained it."""
    prompt_tokens: int = 0
    """Likewise."""
    account: int = 0
    """The number of the account that pays for it while it is resident."""
    worth: float = 1.0
    """The time that a hit on it saves for each frame that it takes, beside that of other runs."""
    waiters: dict[int, None] | None = None
    """The places in the queue of the waiting requests that contain it, the nearest first."""
    unspilled: Any = None
    """Set while it is left to the device's own cache, and no running request has it."""
    unspilled_children: int = 0
    pause: Any = None
    """Set from the answer to the last request that contained it, until another arrives."""
    is_finished: bool = False
    """Whether the last request that contained it has said that its conversation is over."""
    author: bytes = b""
    """That of the last request that leased it."""
    note: Any = None
    """The policy's own. Both halves of a split run get the same one."""

    def __repr__(self) -> str:
        return f"Run({self.start}..{self.end}, {self.resident} resident)"

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def forks(self) -> bool:
        """Whether requests that have run went on from its end in different ways."""
        seen = (child for child in self.children.values() if child.sightings)
        return len(self.children) > 1 and len(list(islice(seen, 2))) > 1

    @property
    def first_key(self) -> bytes:
        return bytes(self.keys[: len(self.keys) // self.length])

    def goes_on_from(self, chunk: int) -> bool:
        """Whether a request that has run is known to have gone beyond this chunk of it."""
        return chunk < self.end or any(child.sightings for child in self.children.values())

    def keys_between(self, start: int, stop: int) -> Keys:
        """In chunks from the root."""
        width = len(self.keys) // self.length
        return Keys.from_packed(
            self.keys[(start - self.start) * width : (stop - self.start) * width], width
        )

    def prefix(self, stop: int) -> Keys:
        """The keys from the root to chunk `stop` of this run."""
        keys = Keys()
        for run in self.path():
            keys.packed += run.keys
        if stop:
            keys.width, keys.count = len(self.keys) // self.length, stop
            del keys.packed[stop * keys.width :]
        return keys

    def descendants(self) -> list[Run]:
        """Each comes before its children."""
        found = list(self.children.values())
        for run in found:
            found += run.children.values()
        return found

    def path(self) -> list[Run]:
        """The runs from the root to this one, without the root."""
        runs = []
        run = self
        while run.parent is not None:
            runs.append(run)
            run = run.parent
        runs.reverse()
        return runs

    def follow(self, keys: Keys | Sequence[bytes], stop: int) -> tuple[Run, int]:
        """Follow `keys` down from this run's end, up to chunk `stop`.

        Returns the last run that they enter, and the number of chunks known.
        """
        run, known, stop = self, self.start + self.length, min(stop, len(keys))
        while known < stop and (child := run.children.get(keys[known])):
            run, known = child, child._shared_end(keys, stop)
            if known < child.start + child.length:
                break
        return run, known

    def _shared_end(self, keys: Keys | Sequence[bytes], stop: int) -> int:
        width = len(self.keys) // self.length
        low, high = 1, min(self.length, stop - self.start)
        middle = high
        while low < high:  # Chained keys: where one matches, all before it do.
            if self.keys.startswith(keys[self.start + middle - 1], (middle - 1) * width):
                low = middle
            else:
                high = middle - 1
            middle = (low + high + 1) // 2
        return self.start + low

    def add_child(self, keys: Keys, stop: int) -> Run:
        child = Run(self, self.end, keys.between(self.end, stop), stop - self.end)
        self.children[child.first_key] = child
        return child

    def split(self, chunk: int) -> Run:
        """Move the chunks before `chunk` into a new parent, and return that.

        This run keeps its end, so references to it still mean the same path.
        """
        assert self.parent is not None and self.start < chunk < self.end
        length = chunk - self.start
        cut = length * len(self.keys) // self.length
        upper = Run(self.parent, self.start, self.keys[:cut], length)
        upper.users, upper.idle_users, upper.sightings = self.users, self.idle_users, self.sightings
        upper.last_used, upper.note, upper.stored_end = self.last_used, self.note, self.stored_end
        upper.priority, upper.account, upper.worth = self.priority, self.account, self.worth
        upper.prompt_tokens, upper.running = self.prompt_tokens, self.running
        upper.waiters, upper.unspilled = self.waiters and self.waiters.copy(), self.unspilled
        upper.unspilled_children, upper.is_finished = int(bool(self.unspilled)), self.is_finished
        upper.pause, upper.author = self.pause, self.author
        upper.resident, upper.groups = min(self.resident, length), self.groups
        self.resident -= upper.resident
        self.groups = tuple(held.cut(length) for held in upper.groups) if self.resident else ()
        upper.resident_children = int(self.resident > 0)
        del self.keys[:cut]
        self.start, self.length = chunk, self.length - length
        self.parent.children[upper.first_key] = upper
        upper.children[self.first_key] = self
        self.parent = upper
        return upper

    def absorb_parent(self) -> None:
        """Undo a split. The parent, which has no other child, is no longer part of the tree."""
        upper = self.parent
        assert upper is not None and upper.parent is not None and len(upper.children) == 1
        self.stored_end = max(self.stored_end, min(upper.stored_end, upper.end))
        upper.keys += self.keys
        for held, tail in zip(upper.groups, self.groups, strict=False):
            held.states += tail.states
            held.frames += tail.frames
        self.keys, self.groups, self.account = upper.keys, upper.groups, upper.account
        self.start, self.length = upper.start, upper.length + self.length
        self.resident += upper.resident
        self.parent = upper.parent
        upper.parent.children[self.first_key] = self
        upper.children.clear()
        upper.parent = upper.note = upper.unspilled = None
