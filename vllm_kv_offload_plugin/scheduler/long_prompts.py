"""Hands what is too long for RAM to the streams, which move it between the device and the tiers."""

import math
from collections.abc import Iterator, Sequence

from ..cache.ram import Ram
from ..jobs import JobTable
from ..messages import LoadOrder, StoreOrder
from ..observe.metrics import Tally
from ..tiering.reads import Reads
from ..tiering.staging import Staging
from ..tiering.writes import Owner, Writer
from ..vllm.blocks import backed_tail
from ..vllm.model import Model
from ..vllm.protocols import DeviceCache
from .device_blocks import DeviceBlocks
from .requests import Tracked
from .resume_points import ResumePoints
from .streamed_loads import StreamedLoads
from .streamed_stores import StreamedStores, Stretch


class LongPrompts:
    def __init__(
        self,
        model: Model,
        device: DeviceCache,
        blocks: DeviceBlocks,
        ram: Ram,
        points: ResumePoints,
        staging: Staging,
        reads: Reads,
        writers: Sequence[Writer],
        jobs: JobTable,
        tally: Tally,
    ) -> None:
        self._model, self._device, self._ram, self._points = model, device, ram, points
        self._staging, self._has_writers = staging, bool(writers)
        self._size = size = model.layout.chunk_tokens
        self._span = math.lcm(*(writer.tier.traits.span for writer in writers))
        self.loads = StreamedLoads(staging, reads, blocks, jobs, tally)
        self._stores = StreamedStores(staging, writers, size, blocks, jobs, tally)

    def storable_chunks(self, tracked: Tracked, final_tokens: int) -> int:
        """How many chunks of a running request to stream out. 0 if they are for RAM to back up."""
        request, keys = tracked.request, tracked.current_keys()
        tokens = min(final_tokens, tracked.max_offload_tokens)
        if self._model.prompt_only:
            tokens = min(tokens, request.num_prompt_tokens)
        chunks = min(tokens // self._size, len(keys))
        # A session's keys may change under its pieces.
        if chunks <= self._ram.capacity_chunks or request.resumable or not self._has_writers:
            return 0
        return chunks if self._ram.may_store_all(keys, tracked.context) else 0

    def store(self, tracked: Tracked, owner: Owner, chunks: range, point: int) -> None:
        """Attention KV for `chunks`, and the windows and states at `point`."""
        stretches = list(self._stretches(tracked, chunks, point))
        self._stores.start(tracked.context, owner, chunks.stop, stretches)

    def _stretches(self, tracked: Tracked, chunks: range, point: int) -> Iterator[Stretch]:
        tables = self._device.coordinator.get_blocks(tracked.context.req_id)
        groups = zip(self._model.layout.groups, self._model.vllm_group_ids, strict=True)
        for group, group_id in sorted(groups, key=lambda pair: pair[0].is_sparse):
            per_chunk, table = self._size // group.block_tokens, tables[group_id]
            if not group.is_sparse:
                blocks = range(chunks.start * per_chunk, chunks.stop * per_chunk)
                yield Stretch(group, blocks, range(blocks.stop), table[blocks.start : blocks.stop])
                continue
            extent = group.needed_blocks(point * self._size)
            sources = backed_tail(self._points.sources(tracked, group, group_id, table, point))
            first = extent.stop - len(sources)
            if first > extent.start:  # Only of a drafter's window is the last part of any use.
                first = (
                    first + -first % (self._span * per_chunk) if group.is_drafter else extent.stop
                )
            if blocks := range(first, extent.stop):
                yield Stretch(group, blocks, extent, sources[-len(blocks) :])

    def plan_step(self) -> tuple[list[LoadOrder], list[StoreOrder]]:
        """Loads have the first choice of bays, since requests wait for them."""
        return self.loads.plan_step(), self._stores.plan_step()

    @property
    def is_usable(self) -> bool:
        return self._staging.is_usable

    @property
    def is_busy(self) -> bool:
        return self.loads.is_busy or self._stores.is_busy

    def reset(self) -> None:
        self.loads.cancel_all()
        self._stores.cancel_all()
