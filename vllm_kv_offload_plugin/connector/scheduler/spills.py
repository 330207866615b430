"""Leaves finished requests to the device's cache, and copies them out before it drops them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...cache.context import Purpose
from ...cache.parking import Parked
from ...cache.ram import Ram
from ...observe.events import Origin
from ..model import Model
from ..vllm.protocols import DeviceCache
from .device_blocks import Cached, DeviceBlocks
from .requests import Tracked
from .store_jobs import StoreJobs


class _Cargo(NamedTuple):
    tables: Sequence[Cached]
    """For each group."""
    limit: int
    """How many chunks may be stored."""
    origin: Origin | None


def device_chunks(model: Model, device: DeviceCache) -> int:
    """The size of the device's own cache, or 0 if we can't leave KV to it."""
    if not (device.enable_caching and DeviceBlocks.can_order(device.block_pool)):
        return 0
    layout = model.layout
    chunk_blocks = sum(layout.chunk_tokens // group.block_tokens for group in layout.groups)
    return device.block_pool.num_gpu_blocks // chunk_blocks


class Spills:
    def __init__(
        self, model: Model, device: DeviceCache, blocks: DeviceBlocks, ram: Ram, jobs: StoreJobs
    ) -> None:
        self._device, self._blocks, self._ram, self._jobs = device, blocks, ram, jobs
        self._group_ids = model.vllm_group_ids
        self._size = model.layout.chunk_tokens
        self._chunk_blocks = [self._size // group.block_tokens for group in model.layout.groups]
        self._demand = 0
        self._unwanted: list[Cached] = []

    def _free_chunks(self) -> int:
        return self._device.block_pool.get_num_free_blocks() // sum(self._chunk_blocks)

    def allocated(self, tracked: Tracked, device_tokens: int) -> None:
        self._demand += -((device_tokens - tracked.length) // self._size)

    def must_store_now(self, tracked: Tracked, admitted: int) -> bool:
        """Whether a running request has just become one that can't be left to the device."""
        # A retained prefix must be in RAM, and a session's keys may change under a parked one.
        is_special = tracked.context.kv_hints is not None or tracked.request.resumable
        if is_special or self._free_chunks() < self._ram.parking.margin:
            return self._ram.store_now(tracked.context, admitted)
        return False

    def finished(self, tracked: Tracked, limit: int) -> None:
        request, keys = tracked.request, tracked.current_keys()
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        chunks = min(processed // self._size, len(keys))
        if request.resumable or not chunks:
            return
        tables = self._device.coordinator.get_blocks(request.request_id)
        cached = [
            Cached.of(tables[group_id][: chunks * n])
            for group_id, n in zip(self._group_ids, self._chunk_blocks, strict=True)
        ]
        kept = self._ram.park(
            keys, chunks, tracked.context, _Cargo(cached, limit, tracked.origin())
        )
        self._unwanted += self._between(cached, kept, chunks)

    def _between(self, tables: Sequence[Cached], start: int, stop: int) -> list[Cached]:
        parts = zip(tables, self._chunk_blocks, strict=True)
        return [table.part(start * n, stop * n) for table, n in parts if start < stop]

    def end_step(self) -> None:
        """vLLM has freed the blocks of this step's finished requests by now."""
        while self._unwanted:
            self._blocks.drop_first(self._unwanted.pop(0))

    def plan_step(self) -> None:
        parking = self._ram.parking
        if self._demand:
            parking.note_demand(self._demand)
            self._demand = 0
        while oldest := parking.oldest:
            is_short = parking.is_short(self._free_chunks())
            end = oldest.tip.end * self._chunk_blocks[0]
            if not is_short and oldest.cargo.tables[0].is_intact(end - 1):
                return
            self._spill(*parking.take_oldest(is_short))

    def _spill(self, parked: Parked, own: range) -> None:
        tables, limit, origin = parked.cargo
        intact = min(t.intact() // n for t, n in zip(tables, self._chunk_blocks, strict=True))
        for part in self._between(tables, own.start, own.stop):
            self._blocks.drop_first(part)
        # Even with nothing left to copy: it ends a use of the path, which bounds the history.
        chunks = min(intact, own.stop, limit)
        for slots in self._ram.prepare_spill(parked.keys, chunks, parked.context):
            table, blocks = tables[slots.group], slots.blocks
            # The copy's blocks wait at the back of the queue. The request's own then go first.
            first_own = max(blocks.start, own.start * self._chunk_blocks[slots.group])
            then = partial(self._blocks.drop_first, table.part(first_own, blocks.stop))
            sources = table.blocks[blocks.start : blocks.stop]
            self._jobs.add(parked.context, slots, sources, origin, Purpose.SPILL, then)
        self._blocks.watch_owned(parked.context)
