"""Frames that are set aside for prompts too long for RAM, which pass through them in pieces."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..cache.frames import Frames
from ..cache.groups import Kind, KVGroup, KVLayout
from ..cache.host_cache import frames_to_resume

_SHARE = 0.25
# On each rank. Smaller bays would cut packs short, and more bytes would be the cache's loss.
_SMALLEST_BAY_BYTES, _MOST_BYTES = 16 << 20, 256 << 20
_MOST_BAYS = 8


@dataclass(eq=False, slots=True)
class Bay:
    """Room for one piece."""

    frames: Frames
    users: int = 0
    stuck: int = 0

    def quarantine(self) -> None:
        self.stuck += 1

    def end_quarantine(self) -> None:
        self.stuck -= 1


class Staging:
    def __init__(
        self,
        layout: KVLayout,
        block_frames: Sequence[int],
        total_frames: int,
        frame_bytes: int,
        span: int,
    ) -> None:
        """It takes the pool's last frames, or none if the pool is too small to spare a bay.

        `span` is the grid of plain records, in chunks. A window is cut only on that.
        """
        self._layout, self._block_frames, self._span = layout, block_frames, span
        smallest = max(self._record_blocks(g) * block_frames[g.index] for g in layout.groups)
        frames = max(min(int(total_frames * _SHARE), _MOST_BYTES // frame_bytes), smallest)
        count = min(max(frames // max(smallest, _SMALLEST_BAY_BYTES // frame_bytes), 1), _MOST_BAYS)
        self._bay_frames = size = frames // count
        if total_frames - frames < max(frames, frames_to_resume(layout, block_frames, 1)):
            count = 0
        self.frame_count = count * size
        starts = range(total_frames - self.frame_count, total_frames, size)
        self.bays = [Bay(array("i", range(start, start + size))) for start in starts]

    def _unit(self, group: KVGroup) -> int:
        """In blocks."""
        chunks = self._span if group.is_sparse else 1
        return chunks * self._layout.chunk_tokens // group.block_tokens

    def _record_blocks(self, group: KVGroup) -> int:
        return 1 if group.kind is Kind.MAMBA else self._unit(group)

    @property
    def is_usable(self) -> bool:
        return not all(bay.stuck for bay in self.bays)

    def free_bay(self) -> Bay | None:
        return next((bay for bay in self.bays if not (bay.users or bay.stuck)), None)

    def cut(self, group: KVGroup, blocks: range, pack_chunks: int) -> Iterator[range]:
        """Pieces that each fit a bay. They end where packs do, if a bay holds a pack."""
        fitting, unit = self._bay_frames // self._block_frames[group.index], self._unit(group)
        if not group.is_sparse and unit * pack_chunks <= fitting:
            unit *= pack_chunks
        step = max(fitting // unit, 1) * unit
        for start in range(blocks.start - blocks.start % step, blocks.stop, step) if blocks else ():
            yield range(max(start, blocks.start), min(start + step, blocks.stop))

    def frames_for(self, bay: Bay, group: int, blocks: range) -> Frames:
        return bay.frames[: len(blocks) * self._block_frames[group]]
