"""Leaves finished requests to the device's cache, and copies them out before it drops them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ..cache.context import Purpose
from ..cache.groups import Kind
from ..cache.lookup import attention_end, longest_expected, with_attention
from ..cache.ram import Ram
from ..cache.spilling import Unspilled
from ..tiering.request import Owner, Stretch
from ..vllm.model import Model
from ..vllm.protocols import Block, DeviceCache
from .device_blocks import Cached, DeviceBlocks
from .requests import Tracked
from .stretches import Stretches
from .transfers import Piece, Then, Transfers

# Of each group: the one that a step reads, the one that it writes, and a checkpoint.
_STATES_IN_A_STEP = 3


class _OnDevice(NamedTuple):
    owner: Owner
    attention: Sequence[Cached]
    """For each group of full attention."""
    others: Cached
    """The windows and states that the device keeps beside it."""
    limit: int
    """How many chunks may be stored."""


def _chunk_blocks(model: Model) -> int:
    """The device's blocks with one chunk of attention KV."""
    return sum(model.layout.chunk_blocks(g) for g in model.layout.groups if not g.is_sparse)


def device_chunks(model: Model, device: DeviceCache) -> int:
    """The size of the device's own cache, or 0 if we can't leave KV to it."""
    can_spill = device.enable_caching and DeviceBlocks.can_order(device.block_pool)
    size = _chunk_blocks(model)
    return device.block_pool.num_gpu_blocks // size if can_spill and size else 0


class Spills:
    def __init__(
        self,
        model: Model,
        device: DeviceCache,
        blocks: DeviceBlocks,
        ram: Ram,
        transfers: Transfers,
    ) -> None:
        self._pool, self._blocks, self._ram = device.block_pool, blocks, ram
        self._transfers, self._stretches = transfers, Stretches(model, device)
        self._layout = layout = model.layout
        self._dense = [group for group in layout.groups if not group.is_sparse]
        self._is_hybrid = len(self._dense) < len(layout.groups)
        self._chunk_blocks = size = max(_chunk_blocks(model), 1)
        # What windows take while their tokens are computed, and a request's states, in chunks.
        windows = [g for g in layout.groups if g.is_sparse and g.kind is not Kind.MAMBA]
        self._window_share = sum(map(layout.chunk_blocks, windows)) / size
        self._state_chunks = sum(group.kind is Kind.MAMBA for group in layout.groups) / size
        self._taken_at_once = 0.0
        self._loading: dict[Tracked, int] = {}

    def _free_chunks(self) -> int:
        return self._pool.get_num_free_blocks() // self._chunk_blocks

    def load_started(self, tracked: Tracked, tokens: int, blocks: int) -> None:
        self._taken_at_once += blocks / self._chunk_blocks
        self._loading[tracked] = tokens // self._layout.chunk_tokens

    def load_ended(self, tracked: Tracked) -> None:
        self._loading.pop(tracked, None)

    def must_store_now(self, tracked: Tracked, admitted: int) -> bool:
        """Whether a running request has just become one that can't be left to the device."""
        spilling = self._ram.spilling
        # A retained prefix must be in RAM, and a session's keys may change under a finished one.
        is_special = tracked.hints.retains or tracked.request.resumable
        if spilling.is_on and (is_special or self._free_chunks() < spilling.margin):
            return spilling.store_now(tracked.context, admitted)
        return False

    def finished(self, tracked: Tracked, limit: int, at_points: list[Block]) -> None:
        request, spilling = tracked.request, self._ram.spilling
        if request.resumable or not spilling.is_on:
            return
        owner, processed = (
            tracked.owner(),
            request.num_computed_tokens - request.num_in_flight_tokens,
        )
        if chunks := min(processed // self._layout.chunk_tokens, len(owner.keys)):
            stretches = self._stretches.attention(tracked, 0, chunks)
            if any(len(stretch.on_device) < len(stretch.blocks) for stretch in stretches):
                return
            held = (*at_points, *self._stretches.sparse_blocks(tracked))
            others = [*{block.block_id: block for block in held if block.block_hash}.values()]
            attention = [Cached.of(stretch.on_device) for stretch in stretches]
            blocks = _OnDevice(owner, attention, Cached.of(others), limit)
            spilling.finished(
                owner.keys, chunks, owner.context, blocks, len(others) / self._chunk_blocks
            )

    def plan_step(self, scheduled_tokens: int) -> None:
        spilling, computed = self._ram.spilling, scheduled_tokens / self._layout.chunk_tokens
        if not spilling.is_on:
            return
        others = computed * self._window_share + self._state_chunks * _STATES_IN_A_STEP
        spilling.note_demand(self._taken_at_once + others, computed)
        self._taken_at_once = 0
        while (oldest := spilling.oldest) and not self._is_on_device(oldest, oldest.tip.end):
            self._spill(oldest, spilling.take_lost(oldest))
        # What is being loaded will free frames for spills, so that much of them can wait.
        free = self._free_chunks() + sum(self._loading.values())
        while spilling.oldest and (surplus := spilling.take_surplus(free)):
            self._spill(*surplus)

    def _is_on_device(self, unspilled: Unspilled, end: int) -> bool:
        """Whether the device still has the chunk before `end`."""
        last = end * self._layout.chunk_blocks(self._dense[0]) - 1
        return bool(unspilled.blocks.attention[0].is_intact(last))

    def _spill(self, unspilled: Unspilled, own: range) -> None:
        owner, attention, others, limit = unspilled.blocks
        sizes = [self._layout.chunk_blocks(group) for group in self._dense]

        def drop_first(*_: object) -> None:
            if not unspilled.chunks:
                self._blocks.drop_first(others)
            for cached, n in zip(attention, sizes, strict=True):
                self._blocks.drop_first(cached.part(own.start * n, own.stop * n))

        def intact(start: int, stop: int) -> list[Stretch]:
            stretches = []
            for group, cached, n in zip(self._dense, attention, sizes, strict=True):
                part = cached.part(start * n, stop * n)
                found = part.blocks[: part.intact()]
                stretches.append(Stretch(group, range(start * n, start * n + len(found)), found))
            return stretches

        if self._is_on_device(unspilled, own.start + 1):
            # The copy's blocks wait at the back of vLLM's queue, and go first once it has ended.
            drop_first()
            self._store(owner, 0, min(own.stop, limit), intact, drop_first)
        self._ram.spilling.tidy(owner.keys, own.stop)

    def bring(self, tracked: Tracked, hit: int, limit: int) -> bool:
        """Spill now what would lengthen a waiting request's `hit`. Returns whether there is any.

        On a hybrid, the device may have the attention KV and only RAM the window or state. vLLM
        resumes from neither alone.
        """
        size = self._layout.chunk_tokens
        if not (self._is_hybrid and self._ram.spilling.is_on and hit + size <= limit):
            return False
        find = partial(self._stretches.cached_attention, tracked)
        stop = min(min(limit, tracked.max_offload_tokens) // size, len(tracked.current_keys()))
        return self._store(tracked.owner(), hit // size, stop, find)

    def _store(
        self,
        owner: Owner,
        hit: int,
        stop: int,
        find: Callable[[int, int], list[Stretch]],
        then: Then | None = None,
    ) -> bool:
        """What RAM lacks of the chunks from `hit` to `stop`, as far as that can be resumed."""
        ram, layout, size = self._ram, self._layout, self._layout.chunk_tokens
        keys, context, stop = owner.keys, owner.context, min(stop, self._ram.capacity_chunks)
        answers = ram.answers(keys, context, Purpose.SPILL)

        def resumable(end: int) -> int:
            if not self._is_hybrid:
                return end
            return (
                longest_expected(layout, with_attention(layout, answers, end), 0, end * size)
                // size
            )

        start = attention_end(layout, answers)
        if (stop := resumable(stop)) <= max(start, hit):
            return False
        stretches = find(start, stop)
        found = min(each.blocks.stop // layout.chunk_blocks(each.group) for each in stretches)
        if (stop := resumable(found)) <= max(start, hit):
            return False
        ram.slots.lease(keys, stop, context, Purpose.SPILL)
        pieces = [
            Piece(slots, stretch.part(slots.blocks).on_device)
            for stretch in stretches
            for blocks in [range(stretch.blocks.start, stop * layout.chunk_blocks(stretch.group))]
            for slots in ram.slots.to_fill(
                keys, stretch.group.index, blocks, context, Purpose.SPILL
            )
        ]
        ram.slots.end_lease(context, Purpose.SPILL)
        if pieces:
            self._transfers.store(owner, pieces, then)
            self._transfers.unpin(context)
        return bool(pieces)
