"""Turns the hits that vLLM accepts into load jobs."""

from array import array
from collections.abc import Sequence

from ..cache.context import ReqContext
from ..cache.host_cache import Slots
from ..cache.manager import OffloadingManager
from ..cache.ram import Ram
from ..cache.tails import Tail
from ..handlers.handler import Copy
from ..jobs import Job, JobTable, Report
from ..messages import LoadOrder
from ..observe import metrics
from ..vllm.blocks import backed_tail, block_ids, free_below_window
from ..vllm.model import Model
from ..vllm.protocols import Block, DeviceCache, Tables
from .device_blocks import DeviceBlocks
from .prompt_tails import PromptTails
from .requests import Tracked


class Loads:
    def __init__(
        self,
        model: Model,
        device: DeviceCache,
        blocks: DeviceBlocks,
        ram: Ram,
        tails: PromptTails | None,
        jobs: JobTable,
        tally: metrics.Tally,
        in_step_frames: float,
    ) -> None:
        """Each step may load up to `in_step_frames` just before its forward pass."""
        self._group_ids, self._has_gaps = model.vllm_group_ids, model.has_gaps
        self._device, self._blocks, self._ram = device, blocks, ram
        self._tails, self._jobs, self._tally = tails, jobs, tally
        self._orders: list[LoadOrder] = []
        self._loaders: dict[bytes, ReqContext] = {}
        """By the first chunk of their load, until the device's own cache has that."""
        self._first_keys: dict[ReqContext, bytes] = {}
        # A load within its step must not fail, but another manager might refuse it too late.
        is_sure = all(type(m).prepare_load is OffloadingManager.prepare_load for m in ram.managers)
        self._step_budget = in_step_frames if model.may_load_in_step and is_sure else 0
        self._budget_left = self._step_budget

    def _frames(self, start: int, end: int) -> int:
        return sum(
            min(len(group.needed_blocks(end)), (end - start) // group.block_tokens) * frames
            for group, frames in zip(self._ram.layout.groups, self._ram.block_frames, strict=True)
        )

    def fits_in_step(self, start: int, end: int) -> bool:
        """Whether the load of these tokens is small enough for the request to run at once."""
        return self._budget_left > 0 and self._frames(start, end) <= self._budget_left

    def loader_of(self, tracked: Tracked, start: int) -> ReqContext | None:
        """The request that is loading the chunk of `tracked` that begins at token `start`."""
        return self._loaders.get(self._key_at(tracked, start)) if self._loaders else None

    def _key_at(self, tracked: Tracked, token: int) -> bytes:
        return tracked.current_keys()[token // self._ram.layout.chunk_tokens]

    def start(self, tracked: Tracked, tables: Tables, start: int, end: int) -> None:
        """Order a load of these tokens into the blocks that vLLM has just allocated."""
        context = tracked.context
        job = _LoadJob(self, self._ram, self._blocks, self._tally, context)
        copies = self._prepare(job, tracked, tables, start, end)
        job.blameless = copies is None
        if self.fits_in_step(start, end):
            assert copies is not None, "a manager's lookup promised what it does not have"
            self._budget_left -= self._frames(start, end)
            self._orders.append(LoadOrder(self._jobs.add(job), None, copies, is_in_step=True))
            return
        self._orders.append(LoadOrder(self._jobs.add(job), context.req_id, copies))
        if copies is not None:
            self.note_loader(tracked, start, end)

    def note_loader(self, tracked: Tracked, start: int, end: int) -> None:
        """Others with the same prefix may wait for this load, and then hit on the device."""
        size = self._ram.layout.chunk_tokens
        if self._device.enable_caching and end // size > start // size:
            key = self._first_keys[tracked.context] = self._key_at(tracked, start)
            self._loaders.setdefault(key, tracked.context)

    def targets(
        self, tracked: Tracked, tables: Tables, start: int, end: int
    ) -> list[tuple[range, Sequence[Block]]]:
        """For each group: which of its blocks these tokens need, and the device's for them."""
        targets = []
        for group, group_id in zip(self._ram.layout.groups, self._group_ids, strict=True):
            if group.is_drafter:  # vLLM has backed a whole window, and would cache all of it.
                free_below_window(self._device, group_id, tracked.context.req_id, tracked.length)
            needed = group.needed_blocks(end, tracked.length)
            first = max(needed.start, start // group.block_tokens)
            blocks = tables[group_id][first : needed.stop]
            if group.is_sparse or self._has_gaps:
                blocks = backed_tail(blocks)
            targets.append((range(needed.stop - len(blocks), needed.stop), blocks))
        return targets

    def _prepare(
        self, job: "_LoadJob", tracked: Tracked, tables: Tables, start: int, end: int
    ) -> list[Copy] | None:
        """None if vLLM has shortened the hit to an end that can't be resumed from."""
        copies: dict[int, Copy] = {}
        keys, context = tracked.current_keys(), tracked.context
        if self._tails and (rest := end % self._ram.layout.chunk_tokens):
            if (found := self._tails.prepare_load(tracked, tables, end)) is None:
                return None
            tail, job.targets, tail_copies = found
            copies = {copy.group: copy for copy in tail_copies}
            job.tails.append(tail)
            end -= rest
        if any(end % group.block_tokens for group in self._ram.layout.groups):
            return None
        wanted = self.targets(tracked, tables, start, end)
        for manager, (blocks, targets) in zip(self._ram.managers, wanted, strict=True):
            group = manager.group
            if not targets or (job.tails and group.is_sparse):
                continue
            slots = manager.prepare_load(keys, blocks, context)
            if slots is None:
                return None
            job.slots.append(slots)
            job.targets += targets
            ids, frames = block_ids(targets), slots.frames
            if tail_copy := copies.get(group.index):
                ids.extend(tail_copy.block_ids)
                frames = frames + array("i", tail_copy.frames)
            copies[group.index] = Copy(group.index, ids, frames)
        return list(copies.values())

    def forget(self, context: ReqContext) -> None:
        """The request's load has reached the device's prefix cache, or never will."""
        key = self._first_keys.pop(context, None)
        if key is not None and self._loaders.get(key) is context:
            del self._loaders[key]

    def take_orders(self) -> list[LoadOrder]:
        """Call it once a step."""
        if not self._orders:
            return []
        orders, self._orders, self._budget_left = self._orders, [], self._step_budget
        return orders


class _LoadJob(Job):
    def __init__(
        self,
        loads: Loads,
        ram: Ram,
        blocks: DeviceBlocks,
        tally: metrics.Tally,
        context: ReqContext,
    ) -> None:
        self._loads, self._ram, self._blocks, self._tally = loads, ram, blocks, tally
        self._context = context
        self.slots: list[Slots] = []
        self.tails: list[Tail] = []
        self.targets: list[Block] = []
        self.blameless = False
        """Whether a failure says nothing against the blocks in RAM."""

    def note(self, report: Report) -> None:
        self._tally.transfer(metrics.LOAD, report.size, report.seconds)

    def finish(self, success: bool) -> None:
        for slots in self.slots:
            manager = self._ram.managers[slots.group]
            manager.complete_load(slots, self._context, success=success or self.blameless)
        for tail in self.tails:
            self._ram.tails.complete_load(tail, success or self.blameless)
        if not success:
            self._tally.add(metrics.LOAD_FAILURES)
            self._loads.forget(self._context)

    def quarantine(self) -> None:
        self._blocks.quarantine(self.targets)
        self._ram.quarantine([*self.slots, *self.tails])

    def end_quarantine(self) -> None:
        self._blocks.end_quarantine(self.targets)
        self._ram.end_quarantine([*self.slots, *self.tails])
