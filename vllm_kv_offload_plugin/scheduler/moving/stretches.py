"""Finds a request's blocks on the device."""

from collections.abc import Sequence

from ...cache.groups import Kind, KVGroup
from ...tiering.request import Stretch
from ...vllm import compat
from ...vllm.blocks import backed_tail, free_below_window
from ...vllm.model import Model
from ...vllm.protocols import Block, DeviceCache, Tables
from ..requests import Tracked


class Stretches:
    def __init__(self, model: Model, device: DeviceCache) -> None:
        self._model, self._device, self._size = model, device, model.layout.chunk_tokens
        self._groups = groups = model.groups_and_ids
        self._dense = [(group, group_id) for group, group_id in groups if not group.is_sparse]
        self._sparse = [(group, group_id) for group, group_id in groups if group.is_sparse]

    def _tables(self, tracked: Tracked) -> Tables:
        return self._device.coordinator.get_blocks(tracked.context.req_id)

    def attention(self, tracked: Tracked, start: int, stop: int) -> list[Stretch]:
        """These chunks of each group of full attention."""
        tables, stretches = self._tables(tracked), []
        for group, group_id in self._dense:
            n = self._size // group.block_tokens
            on_device = tables[group_id][start * n : stop * n]
            if self._model.has_gaps:
                on_device = backed_tail(on_device)
            stretches.append(Stretch(group, range(start * n, stop * n), on_device, range(stop * n)))
        return stretches

    def at_point(self, tracked: Tracked, point: int) -> list[Stretch]:
        """The windows and states to resume from at this chunk. vLLM may have freed some."""
        tables, stretches = self._tables(tracked), []
        for group, group_id in self._sparse:
            needed = group.needed_blocks(point * self._size)
            on_device = tables[group_id][needed.start : needed.stop]
            if group.kind is Kind.MAMBA:
                on_device = self._state(tracked, group_id, on_device, point)
            stretches.append(Stretch(group, needed, backed_tail(on_device), needed))
        return stretches

    def _state(
        self, tracked: Tracked, group_id: int, in_table: Sequence[Block], point: int
    ) -> Sequence[Block]:
        """A Mamba table is not positional, so only two kinds of block are trusted.

        They are those that the device's own prefix cache would serve, and the one that vLLM
        holds for an answer's end.
        """
        device, request, tokens = self._device, tracked.request, point * self._size
        if cached := device.block_pool.get_cached_block(tracked.device_hash(point), [group_id]):
            return cached
        manager = device.coordinator.single_type_managers[group_id]
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        if tokens > request.num_prompt_tokens and compat.holds_decode_state(
            manager, request, processed, tokens
        ):
            return in_table
        return ()

    def sparse_blocks(self, tracked: Tracked) -> list[Block]:
        """Those of its windows and states that it holds now."""
        tables = self._tables(tracked)
        return [block for _, group_id in self._sparse for block in backed_tail(tables[group_id])]

    def cached_attention(self, tracked: Tracked, start: int, stop: int) -> list[Stretch]:
        """Like `attention`, for a waiting request: as far as the device's prefix cache has it."""
        hashes, pool = tracked.request.block_hashes, self._device.block_pool
        stretches = []
        for group, group_id in self._dense:
            n, step = (
                self._size // group.block_tokens,
                group.block_tokens // self._model.hash_tokens,
            )
            found: list[Block] = []
            for block in range(start * n, stop * n):
                if not (
                    cached := pool.get_cached_block(hashes[(block + 1) * step - 1], [group_id])
                ):
                    break
                found += cached
            stretches.append(Stretch(group, range(start * n, start * n + len(found)), found))
        return stretches

    def wanted(self, tracked: Tracked, group: KVGroup, hit: range) -> range:
        """The group's blocks that a load of these tokens fills."""
        needed = group.needed_blocks(hit.stop, tracked.length)
        return range(max(needed.start, hit.start // group.block_tokens), needed.stop)

    def targets(self, tracked: Tracked, tables: Tables, hit: range) -> list[Stretch]:
        """For each group: those of them that vLLM has just allocated."""
        stretches = []
        for group, group_id in self._groups:
            if group.is_drafter:  # vLLM has backed a whole window, and would cache all of it.
                free_below_window(self._device, group_id, tracked.context.req_id, tracked.length)
            wanted = self.wanted(tracked, group, hit)
            blocks = tables[group_id][wanted.start : wanted.stop]
            if group.is_sparse or self._model.has_gaps:
                blocks = backed_tail(blocks)
            stretches.append(Stretch(group, range(wanted.stop - len(blocks), wanted.stop), blocks))
        return stretches
