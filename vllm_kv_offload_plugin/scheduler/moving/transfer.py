"""The state of one transfer: what waits for slots, what has them, and whether any is lost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from ...cache.groups import KVLayout
from ...cache.host_cache import Slots
from ...cache.lookup import Answer
from ...storage.work import Part
from ...tiering.reads import Fetch
from ...tiering.request import Owner, Stretch
from ...tiering.writes import Writer
from ...vllm.protocols import Block
from .device_blocks import Source

Then = Callable[[bool], None]
"""Hears whether all of a transfer has arrived."""


@dataclass(eq=False, slots=True)
class Piece:
    slots: Slots
    on_device: Sequence[Block] = ()
    """For its last blocks, if it has more."""
    extent: range = range(0)
    source: Source | None = None
    """Set if it is filled from the device."""
    is_filling: bool = False

    @property
    def part(self) -> Part:
        return Part(self.slots.group, self.slots.blocks, self.slots.frames, self.extent)


@dataclass(eq=False, slots=True)
class Transfer:
    owner: Owner
    then: Then | None
    pieces: list[Piece]
    """Those that have slots, and have not begun to drain."""
    waiting: list[tuple[Stretch, Source | None]] = field(default_factory=list)
    """What has no slots yet."""
    sources: list[Source] = field(default_factory=list)
    deadline: float = 0.0
    """For its next slots."""
    fetch: Fetch | None = None
    """Set if it comes from the tiers."""
    writer: Writer | None = None
    """Set if it goes to a tier."""
    used_ns: int = 0
    to_device: bool = False
    is_in_step: bool = False
    is_asking: bool = False
    """Whether its tier has yet to say what it has already."""
    draining: Sequence[Piece] = ()
    is_whole: bool = True
    has_ended: bool = False

    def take(self, slots: Slots, deadline: float) -> Piece:
        """The first blocks of what waits become a piece."""
        stretch, source = self.waiting[0]
        self.pieces.append(Piece(slots, stretch.device_blocks(slots.blocks), stretch.extent))
        rest, self.deadline = range(slots.blocks.stop, stretch.blocks.stop), deadline
        self.waiting[:1] = [(stretch.part(rest), source)] if rest else []
        return self.pieces[-1]

    def skip_attention(self, layout: KVLayout, chunks: int) -> None:
        """The tier has this much of it already."""
        self.is_asking, waiting, self.waiting = False, self.waiting, []
        for stretch, source in waiting:
            first = 0 if stretch.group.is_sparse else chunks * layout.chunk_blocks(stretch.group)
            if rest := range(max(first, stretch.blocks.start), stretch.blocks.stop):
                self.waiting.append((stretch.part(rest), source))

    def begin_drain(self) -> list[Piece]:
        """Of the first pieces, as far as they are filled."""
        ready = [*takewhile(lambda piece: not piece.is_filling, self.pieces)]
        del self.pieces[: len(ready)]
        self.draining = ready
        return ready

    @property
    def has_more(self) -> bool:
        return bool(self.waiting or self.pieces)


def cached_start(layout: KVLayout, stretch: Stretch, answers: bytes) -> range | None:
    """The first blocks that RAM can give. None while a store of any of them is under way."""
    group, blocks = stretch.group, stretch.blocks
    own = answers[blocks.start : blocks.stop]
    if Answer.PENDING in own:
        return None
    count = len(own.partition(bytes([Answer.MISS]))[0])
    if group.is_sparse:
        return blocks if count == len(blocks) else range(0)
    return blocks[: count - count % layout.chunk_blocks(group)]
