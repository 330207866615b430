"""Leaves finished requests to the device's cache, and copies them out before it drops them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ..cache.context import Purpose
from ..cache.parking import Parked
from ..cache.ram import Ram
from ..observe.events import Origin
from ..vllm.model import Model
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
        self._blocks_of_all_groups = sum(self._chunk_blocks)
        self._loaded_tokens = 0
        self._loading: dict[Tracked, int] = {}

    def _free_chunks(self) -> int:
        return self._device.block_pool.get_num_free_blocks() // self._blocks_of_all_groups

    def load_started(self, tracked: Tracked, tokens: int) -> None:
        self._loaded_tokens += tokens
        self._loading[tracked] = tokens // self._size

    def load_ended(self, tracked: Tracked) -> None:
        self._loading.pop(tracked, None)

    def must_store_now(self, tracked: Tracked, admitted: int) -> bool:
        """Whether a running request has just become one that can't be left to the device."""
        # A retained prefix must be in RAM, and a session's keys may change under a parked one.
        is_special = tracked.hints.retains or tracked.request.resumable
        if is_special or self._free_chunks() < self._ram.parking.margin:
            return self._ram.store_now(tracked.context, admitted)
        return False

    def leaves_to_device(self, tracked: Tracked) -> bool:
        return self._ram.leave_to_device(tracked.context)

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
        self._ram.park(keys, chunks, tracked.context, _Cargo(cached, limit, tracked.origin()))

    def plan_step(self, scheduled_tokens: int) -> None:
        parking = self._ram.parking
        parking.note_demand(self._loaded_tokens / self._size, scheduled_tokens / self._size)
        self._loaded_tokens = 0
        if not parking.chunks:
            return
        while (oldest := parking.oldest) and not self._is_on_device(oldest, oldest.tip.end):
            own = parking.take_lost(oldest)
            if self._is_on_device(oldest, own.start + 1):
                self._spill(oldest, own)
            else:
                parking.give_up()
        # What is being loaded will make room for spills in RAM, so that much of them can wait.
        free = self._free_chunks() + sum(self._loading.values())
        while surplus := parking.take_surplus(free):
            self._spill(*surplus)

    def _is_on_device(self, parked: Parked, end: int) -> bool:
        """Whether the device still has the chunk before `end`."""
        return bool(parked.cargo.tables[0].is_intact(end * self._chunk_blocks[0] - 1))

    def _intact_end(self, tables: Sequence[Cached], chunks: range) -> int:
        return chunks.start + min(
            table.part(chunks.start * n, chunks.stop * n).intact() // n
            for table, n in zip(tables, self._chunk_blocks, strict=True)
        )

    def _spill(self, parked: Parked, own: range) -> None:
        tables, limit, origin = parked.cargo
        if self._ram.parking.oldest:  # Otherwise there is nothing for them to go before.
            for table, n in zip(tables, self._chunk_blocks, strict=True):
                self._blocks.drop_first(table.part(own.start * n, own.stop * n))
        intact = partial(self._intact_end, tables)
        for slots in self._ram.prepare_spill(
            parked.keys, min(own.stop, limit), parked.context, intact
        ):
            table, blocks = tables[slots.group], slots.blocks
            # The copy's blocks wait at the back of the queue. The request's own then go first.
            first_own = max(blocks.start, own.start * self._chunk_blocks[slots.group])
            then = partial(self._blocks.drop_first, table.part(first_own, blocks.stop))
            sources = table.blocks[blocks.start : blocks.stop]
            self._jobs.add(parked.context, slots, sources, origin, Purpose.SPILL, then)
        self._blocks.watch_owned(parked.context)
