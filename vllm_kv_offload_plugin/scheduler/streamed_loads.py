"""Loads a hit that is too long for RAM: each piece goes from a tier to a bay, and on to the device.

Only verified pieces reach the device. If one fails, so does the whole load, and vLLM computes.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..cache.context import ReqContext
from ..handlers.handler import Copy
from ..jobs import Job, JobTable, Report
from ..messages import LoadOrder
from ..observe import metrics
from ..storage.work import Part
from ..tiering.reads import Fetch, Portion, Reads
from ..tiering.staging import Bay, Staging
from ..vllm.blocks import block_ids
from ..vllm.protocols import Block
from .device_blocks import DeviceBlocks


class _Piece(NamedTuple):
    portion: Portion
    targets: Sequence[Block]


@dataclass(eq=False, slots=True)
class _Stream:
    context: ReqContext
    fetch: Fetch
    pieces: deque[_Piece] = field(default_factory=deque)
    unloaded: int = 0
    """Pieces that are not on the device yet."""
    copying: int = 0
    has_failed: bool = False


class StreamedLoads:
    def __init__(
        self,
        staging: Staging,
        reads: Reads,
        blocks: DeviceBlocks,
        jobs: JobTable,
        tally: metrics.Tally,
    ) -> None:
        self._staging, self._reads, self._blocks = staging, reads, blocks
        self._jobs, self._tally = jobs, tally
        self._streams: dict[ReqContext, _Stream] = {}
        self._arrived: list[_PieceJob] = []

    def start(
        self,
        context: ReqContext,
        fetch: Fetch,
        portions: Sequence[Portion] | None,
        targets: Sequence[tuple[range, Sequence[Block]]],
    ) -> None:
        """`targets` has each group's blocks to fill: their positions, and the device's blocks."""
        stream = self._streams[context] = _Stream(context, fetch, has_failed=portions is None)
        for portion in portions or ():
            wanted, blocks = targets[portion.group.index]
            own = range(
                max(wanted.start, portion.blocks.start), min(wanted.stop, portion.blocks.stop)
            )
            for piece in self._staging.cut(portion.group, own, portion.tier.traits.pack_chunks):
                to = blocks[piece.start - wanted.start : piece.stop - wanted.start]
                stream.pieces.append(_Piece(portion._replace(blocks=piece), to))
        stream.unloaded = len(stream.pieces)
        covered = sum(len(piece.targets) for piece in stream.pieces)
        stream.has_failed |= covered != sum(len(wanted) for wanted, _ in targets)

    def cancel(self, context: ReqContext) -> None:
        if stream := self._streams.get(context):
            stream.has_failed = True

    def cancel_all(self) -> None:
        for stream in self._streams.values():
            stream.has_failed = True

    @property
    def is_busy(self) -> bool:
        return bool(self._streams or self._arrived)

    def plan_step(self) -> list[LoadOrder]:
        orders = [
            LoadOrder(self._jobs.add(job), None, [job.copy])
            for job in self._arrived
            if job.may_be_copied()
        ]
        self._arrived.clear()
        if not self._staging.is_usable:
            self.cancel_all()
        for stream in list(self._streams.values()):
            while stream.pieces and not stream.has_failed and (bay := self._staging.free_bay()):
                self._read(stream, stream.pieces.popleft(), bay)
            # vLLM may reuse the request's blocks as soon as it hears that the load has ended.
            if not stream.copying and (stream.has_failed or not stream.unloaded):
                del self._streams[stream.context]
                job_id = self._jobs.add(_LastJob(self._tally))
                orders.append(
                    LoadOrder(job_id, stream.context.req_id, None if stream.has_failed else [])
                )
        return orders

    def _read(self, stream: _Stream, piece: _Piece, bay: Bay) -> None:
        tier, group, blocks, extent = piece.portion
        part = Part(group.index, blocks, self._staging.frames_for(bay, group.index, blocks), extent)
        job = _PieceJob(stream, part, piece.targets, bay, self._blocks, self._tally)
        self._reads.read(stream.fetch, tier, part, _Arrival(job, bay, self._arrived))


class _PieceJob(Job):
    """It has its bay from the read until the end of the copy."""

    def __init__(
        self,
        stream: _Stream,
        part: Part,
        targets: Sequence[Block],
        bay: Bay,
        blocks: DeviceBlocks,
        tally: metrics.Tally,
    ) -> None:
        self.stream, self._targets, self._bay = stream, targets, bay
        self._blocks, self._tally = blocks, tally
        self.copy = Copy(part.group, block_ids(targets), part.frames)
        bay.users += 1

    def may_be_copied(self) -> bool:
        if self.stream.has_failed:
            self._bay.users -= 1
            return False
        self.stream.copying += 1
        return True

    def note(self, report: Report) -> None:
        self._tally.transfer(metrics.LOAD, report.size, report.seconds)

    def finish(self, success: bool) -> None:
        self._bay.users -= 1
        self.stream.copying -= 1
        self.stream.unloaded -= 1
        self.stream.has_failed |= not success

    def quarantine(self) -> None:
        self._blocks.quarantine(self._targets)
        self._bay.quarantine()

    def end_quarantine(self) -> None:
        self._blocks.end_quarantine(self._targets)
        self._bay.end_quarantine()


class _Arrival:
    def __init__(self, job: _PieceJob, bay: Bay, arrived: list[_PieceJob]) -> None:
        self._job, self._arrived = job, arrived
        self.quarantine, self.end_quarantine = bay.quarantine, bay.end_quarantine

    def read(self, verified: int) -> None:
        self._job.stream.has_failed |= verified < len(self._job.copy.block_ids)
        self._arrived.append(self._job)


class _LastJob(Job):
    """It copies nothing. Through it, the workers tell vLLM how the load has ended."""

    def __init__(self, tally: metrics.Tally) -> None:
        self._tally = tally

    def finish(self, success: bool) -> None:
        if not success:
            self._tally.add(metrics.LOAD_FAILURES)
