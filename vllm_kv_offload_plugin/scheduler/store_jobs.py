"""Gathers a step's stores into one job, and publishes them when it ends."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..cache.context import Purpose, ReqContext
from ..cache.host_cache import Slots
from ..cache.ram import Ram
from ..handlers.handler import Copy
from ..jobs import Job, JobTable, Report
from ..messages import StoreOrder
from ..observe import metrics
from ..observe.events import Origin
from ..vllm.blocks import block_ids
from ..vllm.protocols import Block
from .device_blocks import DeviceBlocks, Source
from .requests import Tracked


class _Store(NamedTuple):
    context: ReqContext
    slots: Slots
    source: Source
    origin: Origin | None
    purpose: Purpose
    then: Callable[[], None] | None


class StoreJobs:
    def __init__(
        self, ram: Ram, blocks: DeviceBlocks, jobs: JobTable, tally: metrics.Tally
    ) -> None:
        self._ram, self._blocks, self._jobs, self._tally = ram, blocks, jobs, tally
        self._planned: list[_Store] = []

    def plan(
        self, tracked: Tracked, group: int, stop: int, sources: Sequence[Block], lasting: bool
    ) -> None:
        """`sources` are the device's blocks up to the group's block `stop`. None is null."""
        first, context = stop - len(sources), tracked.context
        for slots in self._ram.managers[group].prepare_store(
            tracked.current_keys(), range(first, stop), context, lasting=lasting
        ):
            blocks = sources[slots.blocks.start - first : slots.blocks.stop - first]
            self.add(context, slots, blocks, tracked.origin(), Purpose.DEVICE)

    def add(
        self,
        context: ReqContext,
        slots: Slots,
        blocks: Sequence[Block],
        origin: Origin | None,
        purpose: Purpose,
        then: Callable[[], None] | None = None,
    ) -> None:
        """Copy `blocks` to `slots`. `then` is called once they are no longer read."""
        source = self._blocks.pin(context, blocks)
        self._planned.append(_Store(context, slots, source, origin, purpose, then))

    @property
    def has_planned(self) -> bool:
        return bool(self._planned)

    def take_orders(self) -> list[StoreOrder]:
        if not self._planned:
            return []
        stores, self._planned = self._planned, []
        by_group: dict[int, tuple[array[int], array[int]]] = {}
        for _, slots, source, *_ in stores:
            ids, frames = by_group.setdefault(slots.group, (array("i"), array("i")))
            ids += block_ids(source.blocks)
            frames += slots.frames
        job = _StoreJob(self._ram, self._blocks, self._tally, stores)
        return [StoreOrder(self._jobs.add(job), [Copy(g, *rest) for g, rest in by_group.items()])]


class _StoreJob(Job):
    def __init__(
        self, ram: Ram, blocks: DeviceBlocks, tally: metrics.Tally, stores: list[_Store]
    ) -> None:
        self._ram, self._blocks, self._tally = ram, blocks, tally
        self._stores = stores

    def note(self, report: Report) -> None:
        self._tally.transfer(metrics.STORE, report.size, report.seconds)

    def finish(self, success: bool) -> None:
        if not success:
            self._tally.add(metrics.STORE_FAILURES)
        for context, slots, source, origin, purpose, then in self._stores:
            intact = self._blocks.release(source)
            if intact < len(slots.blocks):
                self._tally.add(metrics.VOIDED_BLOCKS, len(slots.blocks) - intact)
            written = intact if success else 0
            self._ram.complete_store(slots, context, written, origin, purpose)
            if then:
                then()

    def quarantine(self) -> None:
        self._ram.quarantine(store.slots for store in self._stores)

    def end_quarantine(self) -> None:
        self._ram.end_quarantine(store.slots for store in self._stores)
