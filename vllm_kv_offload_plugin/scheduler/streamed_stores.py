"""Backs up a request that is too long for RAM: each piece goes from the device to a bay, and on.

The tiers are first asked what they have, so that a long chat's next turn copies only what is new.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..cache.context import ReqContext
from ..cache.groups import KVGroup
from ..handlers.handler import Copy
from ..jobs import Job, JobTable, Report
from ..messages import StoreOrder
from ..observe import metrics
from ..storage.work import Part
from ..tiering.link import TierLink
from ..tiering.staging import Bay, Staging
from ..tiering.writes import Owner, Writer
from ..vllm.blocks import block_ids
from ..vllm.protocols import Block
from .device_blocks import DeviceBlocks, Source

_MOST_STREAMS = 256


class Stretch(NamedTuple):
    """Consecutive blocks of one group on the device."""

    group: KVGroup
    blocks: range
    extent: range
    sources: Sequence[Block]


class _Piece(NamedTuple):
    part: Part
    """Without frames, until it has a bay."""
    dense_end: float
    """In chunks. A tier that has the attention KV so far does not need this piece."""
    source: Source


class _Stream:
    def __init__(self, owner: Owner, end: int, writers: Sequence[Writer]) -> None:
        self.owner, self.end = owner, end
        self.pieces: deque[_Piece] = deque()
        self.writers = {writer.tier: writer for writer in writers}
        """Those that have lost nothing so far."""
        self.first_missing: dict[TierLink, int] = {}
        self.copying = 0

    def drop(self, tiers: Sequence[TierLink]) -> None:
        for tier in tiers:
            if self.writers.pop(tier, None):
                tier.count(metrics.TIER_DROPPED_STORES)

    def writers_for(self, piece: _Piece) -> list[Writer]:
        return [w for tier, w in self.writers.items() if self.first_missing[tier] < piece.dense_end]

    # The room of the jobs that ask, which has no frames.

    def written(self, tier: TierLink, is_whole: bool, first_missing: int) -> None:
        self.first_missing[tier] = first_missing

    def quarantine(self) -> None:
        pass

    def end_quarantine(self) -> None:
        pass


class StreamedStores:
    def __init__(
        self,
        staging: Staging,
        writers: Sequence[Writer],
        chunk_tokens: int,
        blocks: DeviceBlocks,
        jobs: JobTable,
        tally: metrics.Tally,
    ) -> None:
        self._staging, self._writers, self._size = staging, writers, chunk_tokens
        self._blocks, self._jobs, self._tally = blocks, jobs, tally
        self._streams: list[_Stream] = []
        self._unasked: list[tuple[_Stream, list[Part]]] = []
        self._copied: list[_PieceJob] = []

    def start(
        self, context: ReqContext, owner: Owner, end: int, stretches: Sequence[Stretch]
    ) -> None:
        stream = _Stream(owner, end, self._writers)
        if len(self._streams) >= _MOST_STREAMS:
            stream.drop(list(stream.writers))
            return
        for group, blocks, extent, sources in stretches:
            for piece in self._staging.cut(group, blocks, self._writers[0].tier.traits.pack_chunks):
                own = sources[piece.start - blocks.start : piece.stop - blocks.start]
                dense_end = piece.stop * group.block_tokens / self._size
                stream.pieces.append(
                    _Piece(
                        Part(group.index, piece, (), extent),
                        float("inf") if group.is_sparse else dense_end,
                        self._blocks.pin(context, own),
                    )
                )
        self._streams.append(stream)
        dense = [
            Part(s.group.index, s.blocks, (), s.extent) for s in stretches if not s.group.is_sparse
        ]
        self._unasked.append((stream, dense))

    def cancel_all(self) -> None:
        for stream in self._streams:
            stream.writers.clear()
        self._end_finished()

    @property
    def is_busy(self) -> bool:
        return bool(self._streams or self._copied)

    def plan_step(self) -> list[StoreOrder]:
        unasked, self._unasked = self._unasked, []
        for stream, parts in unasked:
            for writer in stream.writers.values():
                writer.touch(stream.owner, parts, stream)
        while self._copied:
            self._copied.pop(0).write_out()
        orders: list[StoreOrder] = []
        for stream in self._streams:
            if not self._staging.is_usable:
                stream.drop(list(stream.writers))
            if stream.writers.keys() <= stream.first_missing.keys():
                orders += self._copy_what_fits(stream)
        self._end_finished()
        return orders

    def _copy_what_fits(self, stream: _Stream) -> Iterator[StoreOrder]:
        while stream.pieces:
            if not stream.writers_for(piece := stream.pieces[0]):
                self._blocks.release(piece.source)
            elif bay := self._staging.free_bay():
                group, blocks = piece.part.group, piece.part.blocks
                frames = self._staging.frames_for(bay, group, blocks)
                piece = piece._replace(part=piece.part._replace(frames=frames))
                job = _PieceJob(stream, piece, bay, self._blocks, self._tally, self._copied)
                copy = Copy(group, block_ids(piece.source.blocks), frames)
                yield StoreOrder(self._jobs.add(job), [copy])
            else:
                return
            stream.pieces.popleft()

    def _end_finished(self) -> None:
        for stream in self._streams:
            while stream.pieces and not stream.writers:
                self._blocks.release(stream.pieces.pop().source)
        self._streams = [stream for stream in self._streams if stream.pieces or stream.copying]


class _PieceJob(Job):
    """It has its bay from the copy until the last tier has written it."""

    def __init__(
        self,
        stream: _Stream,
        piece: _Piece,
        bay: Bay,
        blocks: DeviceBlocks,
        tally: metrics.Tally,
        copied: list["_PieceJob"],
    ) -> None:
        self._stream, self._piece, self._bay = stream, piece, bay
        self._blocks, self._tally, self._copied = blocks, tally, copied
        bay.users += 1
        stream.copying += 1

    def note(self, report: Report) -> None:
        self._tally.transfer(metrics.STORE, report.size, report.seconds)

    def finish(self, success: bool) -> None:
        source = self._piece.source
        voided = len(source.blocks) - self._blocks.release(source)
        if not success:
            self._tally.add(metrics.STORE_FAILURES)
        if voided:
            self._tally.add(metrics.VOIDED_BLOCKS, voided)
        if voided or not success:
            self._stream.drop(list(self._stream.writers))
        self._copied.append(self)

    def write_out(self) -> None:
        """While planning a step, so that no reset can come between this and the workers."""
        stream = self._stream
        writers = stream.writers_for(self._piece)
        self._bay.users += len(writers) - 1
        stream.copying -= 1
        for writer in writers:
            writer.write(stream.owner, stream.end, [self._piece.part], self)

    def written(self, tier: TierLink, is_whole: bool, first_missing: int) -> None:
        self._bay.users -= 1
        if not is_whole:
            self._stream.drop([tier])

    def quarantine(self) -> None:
        self._bay.quarantine()

    def end_quarantine(self) -> None:
        self._bay.end_quarantine()
