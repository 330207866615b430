"""Stand-ins for the workers. They move no bytes, and report on each job after its modelled time."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from typing import NamedTuple

from ..cache.budget import PoolPlan
from ..cache.groups import KVGroup, KVLayout
from ..cache.keys import Keys
from ..jobs import JobEnd, Report
from ..messages import Handshake, Orders, Reports
from ..storage.work import Holdings, Lane, Part, Progress, Search, TierDetail
from ..tiering.tasks import Probe, Read, TierOrder, Write

_POINTS_REPORTED = 2


class Rates(NamedTuple):
    """In bytes a second. By default nothing takes time."""

    copy: float = math.inf
    """Between the device and RAM, in each direction."""
    read: float = math.inf
    write: float = math.inf


class Channel:
    """Carries one job after another."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._free_at = -math.inf

    def carry(self, size: float, now: float) -> float:
        """Returns when it will have ended."""
        self._free_at = max(self._free_at, now) + size / self.rate
        return self._free_at


class Disk:
    """A tier that remembers only which blocks were written. It drops those used longest ago."""

    def __init__(self, layout: KVLayout, block_bytes: list[int], capacity: float) -> None:
        self._layout, self._block_bytes, self._bytes_left = layout, block_bytes, capacity
        self._chunks: OrderedDict[tuple[int, bytes], int] = OrderedDict()
        """By group and key: how many of the chunk's last blocks it has."""

    def _by_chunk(self, group: int, blocks: range, keys: Keys) -> Iterator[tuple[int, bytes, int]]:
        """Each chunk's number and key, and how many of its last blocks `blocks` need."""
        size = self._layout.chunk_tokens // self._layout.groups[group].block_tokens
        first, stop, width = blocks.start // size, -(-blocks.stop // size), keys.width
        packed = bytes(keys.between(first, stop))
        for n in range(stop - first if blocks else 0):
            needed = size if n else size - blocks.start % size
            yield first + n, packed[n * width : (n + 1) * width], needed

    def _reach(self, group: int, blocks: range, keys: Keys) -> int:
        """Where the first gap in `blocks` is."""
        size = self._layout.chunk_tokens // self._layout.groups[group].block_tokens
        for chunk, key, needed in self._by_chunk(group, blocks, keys):
            if self._chunks.get((group, key), 0) < needed:
                return max(chunk * size, blocks.start)
        return blocks.stop

    def probe(self, search: Search, keys: Keys) -> Holdings:
        tokens, end = self._layout.chunk_tokens, search.chunks
        sparse = [group for group in self._layout.groups if group.is_sparse]
        for group in self._layout.groups:
            if not group.is_sparse:
                size = tokens // group.block_tokens
                blocks = range(search.dense_from * size, end * size)
                end = self._reach(group.index, blocks, keys) // size

        def has(group: KVGroup, point: int) -> bool:
            blocks = group.needed_blocks(point * tokens, search.request_tokens)
            return self._reach(group.index, blocks, keys) == blocks.stop

        if not sparse:
            return Holdings(end, None)
        ends = range(search.wanted.start, min(search.wanted.stop, end + 1))
        points = [point for point in ends if all(has(group, point) for group in sparse)]
        return Holdings(end, frozenset(points[-_POINTS_REPORTED:]))

    def read(self, part: Part, keys: Keys) -> Progress:
        blocks = self._reach(part.group, part.blocks, keys) - part.blocks.start
        return Progress(blocks * self._block_bytes[part.group], blocks)

    def write(self, parts: Iterable[Part], keys: Keys, most_bytes: float) -> Progress:
        """What it has already is only marked as used."""
        progress, chunks, used = Progress(), self._chunks, []
        for group, blocks, *_ in parts:
            for chunk, key, needed in self._by_chunk(group, blocks, keys):
                size = (needed - chunks.get((group, key), 0)) * self._block_bytes[group]
                if size > 0 and progress.size + size > most_bytes:
                    progress.dropped_records += 1
                    if not self._layout.groups[group].is_sparse:
                        progress.first_missing = min(progress.first_missing, chunk)
                    continue
                if size > 0:
                    chunks[group, key] = needed
                    progress.size += size
                used.append((chunk, group, key))
        for _, group, key in sorted(used, reverse=True):  # A prompt's end is dropped first.
            chunks.move_to_end((group, key))
        self._bytes_left -= progress.size
        while self._bytes_left < 0:
            (group, _), count = chunks.popitem(last=False)
            self._bytes_left += count * self._block_bytes[group]
        return progress


class Workers:
    """One rank with the whole pool. Every tier order goes to the same disk."""

    def __init__(
        self, layout: KVLayout, plan: PoolPlan, rates: Rates, disk_bytes: float = math.inf
    ) -> None:
        self._block_bytes = [frames * sum(plan.frame_bytes) for frames in plan.block_frames]
        chunk_bytes = [
            size * layout.chunk_tokens // group.block_tokens
            for group, size in zip(layout.groups, self._block_bytes, strict=True)
            if not group.is_sparse
        ]
        self.handshake = Handshake(plan, None, 1, max(chunk_bytes, default=0))
        self._disk = Disk(layout, self._block_bytes, disk_bytes)
        self._loads, self._stores = Channel(rates.copy), Channel(rates.copy)
        lanes = {Lane.PROBE: math.inf, Lane.READ: rates.read, Lane.WRITE: rates.write}
        self._lanes = {lane: Channel(rate) for lane, rate in lanes.items()}
        self._jobs: list[tuple[float, Report, str | None]] = []
        self.stored_bytes = 0

    def start(self, orders: Orders, now: float, forward_s: float = 0) -> float:
        """Returns when the step ends. In-step loads precede its forward pass; stores follow it."""
        step_end = now + forward_s
        for job_id, request_id, copies, is_in_step in orders.loads:
            if copies is None:
                heappush(self._jobs, (now, Report(job_id, JobEnd.FAILED), request_id))
                continue
            size = sum(len(copy.block_ids) * self._block_bytes[copy.group] for copy in copies)
            end = self._add(job_id, self._loads, size, now, request_id)
            step_end = end + forward_s if is_in_step else step_end
        for order in orders.tier_orders:
            detail, lane = self._ask_disk(order), self._lanes[order.task.lane]
            self._add(order.job_id, lane, detail.progress.size, now, detail=detail)
        for job_id, copies in orders.stores:
            size = sum(len(copy.block_ids) * self._block_bytes[copy.group] for copy in copies)
            self._add(job_id, self._stores, size, step_end)
            self.stored_bytes += size
        return step_end

    def _ask_disk(self, order: TierOrder) -> TierDetail:
        """A job takes effect at once. Only its report waits."""
        progress, holdings = Progress(), None
        match order.task:
            case Probe(search=search):
                holdings = self._disk.probe(search, order.keys)
            case Read(part=part):
                progress = self._disk.read(part, order.keys)
            case Write(parts=parts, most_bytes=most):
                progress = self._disk.write(parts, order.keys, most)
        return TierDetail(progress, holdings, is_up=True)

    def _add(
        self,
        job_id: int,
        channel: Channel,
        size: int,
        now: float,
        request_id: str | None = None,
        detail: TierDetail | None = None,
    ) -> float:
        end = channel.carry(size, now)
        report = Report(job_id, JobEnd.DONE, size, size / channel.rate, detail)
        heappush(self._jobs, (end, report, request_id))
        return end

    @property
    def next_end(self) -> float:
        return self._jobs[0][0] if self._jobs else math.inf

    def take_ended(self, now: float) -> tuple[Reports | None, dict[str, bool]]:
        """The reports, and for each request whose load has ended, whether it has succeeded."""
        reports, loads = [], {}
        while self.next_end <= now:
            _, report, request_id = heappop(self._jobs)
            reports.append(report)
            if request_id is not None:
                loads[request_id] = report.end is JobEnd.DONE
        return Reports(reports) if reports else None, loads
