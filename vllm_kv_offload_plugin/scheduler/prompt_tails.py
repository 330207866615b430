"""Stores and finds a prompt's end inside a chunk: with `prefix_match_unit`, vLLM resumes there."""

from collections.abc import Mapping, Sequence

from ..cache.ram import Ram
from ..cache.tails import Tail
from ..handlers.handler import Copy
from ..jobs import Job, JobTable, Report
from ..messages import StoreOrder
from ..observe import metrics
from ..vllm.blocks import block_ids
from ..vllm.model import Model
from ..vllm.protocols import Block, DeviceCache, StateOffer, Step, Tables
from .device_blocks import DeviceBlocks, Source
from .requests import Tracked

# In each group: a copy of the loaded block, the next block, and a checkpoint.
_SPARE_BLOCKS = 3


class PromptTails:
    def __init__(
        self,
        model: Model,
        device: DeviceCache,
        blocks: DeviceBlocks,
        ram: Ram,
        jobs: JobTable,
        tally: metrics.Tally,
    ) -> None:
        self._device, self._blocks, self._ram = device, blocks, ram
        self._jobs, self._tally = jobs, tally
        self._size, self._unit = model.layout.chunk_tokens, model.hash_tokens
        self._groups = list(zip(model.layout.groups, model.vllm_group_ids, strict=True))
        self.loaders: set[Tracked] = set()
        """Requests that hold blocks for a load, and have not run since."""

    def leaves_room(self, tracked: Tracked) -> bool:
        """Whether all loaders could still run if this request loaded too.

        vLLM can't preempt them, and reserves nothing for the copy of a partly filled block. So
        they could fill the device, and all wait for ever.
        """
        if not self.loaders:
            return True
        requests = [each.request for each in self.loaders]
        lacking = [tracked.length, *(r.num_tokens - r.num_computed_tokens for r in requests)]
        needed = sum(
            _SPARE_BLOCKS + (0 if group.is_sparse else tokens // group.block_tokens)
            for tokens in lacking
            for group, _ in self._groups
        )
        return needed <= self._device.block_pool.get_num_free_blocks()

    def _key(self, tracked: Tracked, tokens: int) -> bytes:
        return tracked.hashes()[tokens // self._unit - 1]

    def extend(self, tracked: Tracked, hit: int, limit: int) -> int:
        """A hit that ends on a chunk boundary, with the longest tail up to `limit` added."""
        unit, ready = self._unit, self._ram.tails.ready
        last = min(limit, hit + self._size - 1, len(tracked.request.block_hashes) * unit)
        ends = range(last - last % unit, hit, -unit) if ready else ()
        return next((end for end in ends if self._key(tracked, end) in ready), hit)

    def _blocks_of(self, tables: Tables, end: int) -> list[Sequence[Block]]:
        """For each group, those that hold the tokens from the last chunk boundary to `end`."""
        start = end - end % self._size
        return [
            tables[group_id][start // group.block_tokens : -(-end // group.block_tokens)]
            for group, group_id in self._groups
        ]

    def _copies(self, tail: Tail, blocks: Sequence[Sequence[Block]]) -> list[Copy]:
        copies, start = [], 0
        for group, (own, size) in enumerate(zip(blocks, self._ram.block_frames, strict=True)):
            stop = start + len(own) * size
            copies.append(Copy(group, block_ids(own), tail.frames[start:stop]))
            start = stop
        return copies

    def prepare_load(
        self, tracked: Tracked, tables: Tables, end: int
    ) -> tuple[Tail, list[Block], list[Copy]] | None:
        """The tail that ends at `end`, the blocks that it goes to, and the copies for that."""
        tail = None if end % self._unit else self._ram.tails.prepare_load(self._key(tracked, end))
        if tail is None:
            return None
        blocks = self._blocks_of(tables, end)
        return tail, [block for own in blocks for block in own], self._copies(tail, blocks)

    def plan_step(self, step: Step, requests: Mapping[str, Tracked]) -> list[StoreOrder]:
        """vLLM offers each state once, in a block that nothing writes after this step."""
        offers = step.kv_connector_block_state.boundary_state_offloads
        orders = [
            self._store(requests[request_id], end, own)
            for request_id, own in offers.items()
            if request_id in step.num_scheduled_tokens
            for end in sorted({tokens for *_, tokens in own if tokens % self._size})
        ]
        return [order for order in orders if order]

    def _store(self, tracked: Tracked, end: int, offers: Sequence[StateOffer]) -> StoreOrder | None:
        if end > min(tracked.max_offload_tokens, tracked.request.num_prompt_tokens):
            return None
        states = {group_id: block_id for group_id, block_id, tokens in offers if tokens == end}
        blocks = self._blocks_of(self._device.coordinator.get_blocks(tracked.context.req_id), end)
        for group, group_id in self._groups:
            if group.is_sparse and group_id not in states:
                return None
            if group.is_sparse:
                blocks[group.index] = [self._device.block_pool.blocks[states[group_id]]]
        frames = sum(len(own) * n for own, n in zip(blocks, self._ram.block_frames, strict=True))
        key, context = self._key(tracked, end), tracked.context
        tail = self._ram.prepare_tail(key, end // self._size, frames, context)
        if tail is None:
            return None
        source = self._blocks.pin(context, [block for own in blocks for block in own])
        job = _TailJob(self._ram, self._blocks, self._tally, tail, source)
        return StoreOrder(self._jobs.add(job), self._copies(tail, blocks))


class _TailJob(Job):
    def __init__(
        self, ram: Ram, blocks: DeviceBlocks, tally: metrics.Tally, tail: Tail, source: Source
    ) -> None:
        self._ram, self._blocks, self._tally = ram, blocks, tally
        self._tail, self._source = tail, source

    def note(self, report: Report) -> None:
        self._tally.transfer(metrics.STORE, report.size, report.seconds)

    def finish(self, success: bool) -> None:
        is_intact = self._blocks.release(self._source) == len(self._source.blocks)
        if not success:
            self._tally.add(metrics.STORE_FAILURES)
        if not is_intact:
            self._tally.add(metrics.VOIDED_BLOCKS, len(self._source.blocks))
        self._ram.tails.complete_store(self._tail, success and is_intact)

    def quarantine(self) -> None:
        self._ram.quarantine([self._tail])

    def end_quarantine(self) -> None:
        self._ram.end_quarantine([self._tail])
