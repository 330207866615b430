"""Stores and finds a prompt's end inside a chunk: with `prefix_match_unit`, vLLM resumes there."""

from collections.abc import Mapping, Sequence
from functools import partial

from ...cache.ram import Ram
from ...vllm.model import Model
from ...vllm.protocols import Block, DeviceCache, StateOffer, Step, Tables
from ..requests import Tracked
from .transfer import Piece, Then
from .transfers import Transfers


class PromptTails:
    def __init__(self, model: Model, device: DeviceCache, ram: Ram, transfers: Transfers) -> None:
        self._device, self._ram, self._transfers = device, ram, transfers
        self._size, self._unit = model.layout.chunk_tokens, model.hash_tokens
        self._groups = model.groups_and_ids

    def _key(self, tracked: Tracked, tokens: int) -> bytes:
        return tracked.hashes()[tokens // self._unit - 1]

    def extend(self, tracked: Tracked, hit: int, limit: int) -> int:
        """A hit that ends on a chunk boundary, with the longest tail up to `limit` added."""
        unit, ready = self._unit, self._ram.tails.ready
        last = min(limit, hit + self._size - 1, len(tracked.request.block_hashes) * unit)
        ends = range(last - last % unit, hit, -unit) if ready else ()
        return next((end for end in ends if self._key(tracked, end) in ready), hit)

    def _places(self, end: int) -> list[range]:
        """For each group, the blocks with the tokens from the last chunk boundary to `end`."""
        start = end - end % self._size
        return [range(start // g.block_tokens, -(-end // g.block_tokens)) for g, _ in self._groups]

    def _blocks_of(self, tables: Tables, end: int) -> list[Sequence[Block]]:
        places = zip(self._groups, self._places(end), strict=True)
        return [tables[group_id][own.start : own.stop] for (_, group_id), own in places]

    def to_load(
        self, tracked: Tracked, tables: Tables, end: int, then: Then
    ) -> tuple[list[Piece], Then]:
        """The tail that ends at `end`, if RAM has it, and what to call when its load has ended."""
        key = self._key(tracked, end)
        if end % self._unit or not (tail := self._ram.tails.borrow(key)):
            return [], then

        def ended(success: bool) -> None:
            self._ram.tails.returned(key, tail, success)
            then(success)

        return [*map(Piece, tail, self._blocks_of(tables, end))], ended

    def plan_step(self, step: Step, requests: Mapping[str, Tracked]) -> None:
        """vLLM offers each state once, in a block that nothing writes after this step."""
        for request_id, offers in step.kv_connector_block_state.boundary_state_offloads.items():
            if request_id in step.num_scheduled_tokens:
                for end in sorted({tokens for *_, tokens in offers if tokens % self._size}):
                    self._store(requests[request_id], end, offers)

    def _store(self, tracked: Tracked, end: int, offers: Sequence[StateOffer]) -> None:
        if end > min(tracked.max_offload_tokens, tracked.request.num_prompt_tokens):
            return
        states = {group_id: block_id for group_id, block_id, tokens in offers if tokens == end}
        blocks = self._blocks_of(self._device.coordinator.get_blocks(tracked.context.req_id), end)
        for group, group_id in self._groups:
            if group.is_sparse and group_id not in states:
                return
            if group.is_sparse:
                blocks[group.index] = [self._device.block_pool.blocks[states[group_id]]]
        ram, key = self._ram, self._key(tracked, end)
        if tail := ram.slots.for_tail(key, end // self._size, self._places(end), tracked.context):
            then = partial(ram.tails.stored, key, tail)
            self._transfers.store(tracked.owner(), [*map(Piece, tail, blocks)], then)
