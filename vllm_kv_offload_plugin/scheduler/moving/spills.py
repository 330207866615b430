"""Leaves finished requests to the device's cache, and copies them out before it drops them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ...cache.context import Purpose
from ...cache.groups import Kind
from ...cache.keys import Keys
from ...cache.lookup import attention_end, longest_expected, with_attention
from ...cache.ram import Ram
from ...cache.spilling import Unspilled
from ...tiering.request import Owner, Stretch
from ...vllm.model import Model
from ...vllm.protocols import Block, DeviceCache
from ..requests import Tracked
from .device_blocks import Cached, DeviceBlocks, Spared
from .stretches import Stretches
from .transfer import Then
from .transfers import Transfers

# Of each group: the one that a step reads, the one that it writes, and a checkpoint.
_STATES_IN_A_STEP = 3
_NONE_SPARED: Spared = {}


class _OnDevice(NamedTuple):
    owner: Owner
    attention: Sequence[Cached]
    """For each group of full attention."""
    others: Cached
    """The windows and states that the device keeps beside it."""
    limit: int
    """How many chunks may be stored."""


class Leaving(NamedTuple):
    """Chunks of a finished request that the device is to give up."""

    unspilled: Unspilled
    chunks: range

    def is_in(self, keys: Keys) -> bool:
        first = self.chunks.start
        return first < len(keys) and keys[first] == self.unspilled.keys[first]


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
        ram: Ram,
        transfers: Transfers,
        stretches: Stretches,
    ) -> None:
        self._pool, self._blocks, self._ram = device.block_pool, transfers.blocks, ram
        self._transfers, self._stretches = transfers, stretches
        self._layout = layout = model.layout
        self._dense = [group for group in layout.groups if not group.is_sparse]
        self.chunk_blocks = size = max(_chunk_blocks(model), 1)
        # What windows take while their tokens are computed, and a request's states, in chunks.
        windows = [g for g in layout.groups if g.is_sparse and g.kind is not Kind.MAMBA]
        self._window_share = sum(map(layout.chunk_blocks, windows)) / size
        self._state_chunks = sum(group.kind is Kind.MAMBA for group in layout.groups) / size
        self._taken_at_once = self._loads_lead = 0.0
        self._skipped_tokens = 0
        self.copying_chunks = 0
        """Those that are being spilled, and wait at the back of vLLM's queue meanwhile."""

    def _free_chunks(self) -> int:
        return self._pool.get_num_free_blocks() // self.chunk_blocks

    def note_taken(self, blocks: int) -> None:
        """A load has taken these, and waits for no spill."""
        self._taken_at_once += blocks / self.chunk_blocks

    def note_skipped(self, tokens: int) -> None:
        """A step has computed these, and was not planned."""
        self._skipped_tokens += tokens

    @property
    def has_margin(self) -> bool:
        spilling = self._ram.spilling
        return not spilling.chunks or self._free_chunks() - spilling.chunks >= spilling.margin

    def note_loaded(self, chunks: float) -> None:
        self._loads_lead = min(self._loads_lead + chunks, self._ram.spilling.device_chunks)

    @property
    def is_tight(self) -> bool:
        """Whether too little is left unspilled to make up the device's margin."""
        return self._ram.spilling.chunks < self._ram.spilling.margin

    @property
    def is_crowded(self) -> bool:
        """Whether a finished request's blocks would be computed into before they could be spilled.

        A load would wait for the spill, so it matters which of the two has lately taken more.
        """
        return self._loads_lead <= 0 and self._free_chunks() < self._ram.spilling.margin

    def must_store_now(self, tracked: Tracked, admitted: int) -> bool:
        """Whether a running request has just become one that can't be left to the device."""
        spilling = self._ram.spilling
        # A retained prefix must be in RAM, and a session's keys may change under a finished one.
        is_special = tracked.is_kept or tracked.request.resumable
        if spilling.is_on and (is_special or self.is_crowded):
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
                owner.keys, chunks, owner.context, blocks, len(others) / self.chunk_blocks
            )

    def plan_step(self, scheduled_tokens: int, unusable_chunks: float) -> None:
        spilling, computed = self._ram.spilling, scheduled_tokens / self._layout.chunk_tokens
        if not spilling.is_on:
            return
        others = computed * self._window_share + self._state_chunks * _STATES_IN_A_STEP
        earlier = self._skipped_tokens / self._layout.chunk_tokens
        spilling.note_demand(self._taken_at_once + others, computed, earlier)
        self._taken_at_once = self._skipped_tokens = 0
        self._loads_lead = max(self._loads_lead - computed - earlier, -spilling.device_chunks)
        while (oldest := spilling.oldest) and not self._is_on_device(oldest, oldest.tip.end):
            self.spill(Leaving(oldest, spilling.take_lost(oldest)))
        for dead_end in spilling.take_dead_ends():
            self.spill(Leaving(*dead_end))
        for leaving in self.take_for(unusable_chunks):
            self.spill(leaving)

    def take_for(self, chunks: float, least_free: float = 0) -> list[Leaving]:
        """What must go so that the device has its margin, and this much more."""
        spilling, free, taken = self._ram.spilling, self._free_chunks(), []
        while spilling.oldest and free >= least_free:
            if not (surplus := spilling.take_surplus(free - chunks)):
                break
            taken.append(Leaving(*surplus))
        return taken

    def _own_parts(self, leaving: Leaving) -> list[Cached]:
        chunks, attention = leaving.chunks, leaving.unspilled.blocks.attention
        sizes = map(self._layout.chunk_blocks, self._dense)
        parts = zip(attention, sizes, strict=True)
        return [cached.part(chunks.start * n, chunks.stop * n) for cached, n in parts]

    def blocks_of(self, leaving: Leaving) -> list[Block]:
        """Those that are still intact."""
        return [b for part in self._own_parts(leaving) for b in part.intact_blocks()]

    def _is_on_device(self, unspilled: Unspilled, end: int) -> bool:
        """Whether the device still has the chunk before `end`."""
        last = end * self._layout.chunk_blocks(self._dense[0]) - 1
        return bool(unspilled.blocks.attention[0].is_intact(last))

    def spill(
        self, leaving: Leaving, spared: Spared = _NONE_SPARED, then: Then | None = None
    ) -> bool:
        """Returns whether RAM has wanted any of it. Only then is `then` called."""
        (unspilled, own), layout = leaving, self._layout
        owner, attention, others, limit = unspilled.blocks

        def drop_first() -> None:
            for cached in [others] * (not unspilled.chunks) + self._own_parts(leaving):
                self._blocks.drop_first(cached)

        def copied(success: bool) -> None:
            self.copying_chunks -= copying
            drop_first()
            if then:
                then(success)

        def intact(start: int, stop: int) -> list[Stretch]:
            stretches = []
            for group, cached in zip(self._dense, attention, strict=True):
                n = layout.chunk_blocks(group)
                part = cached.part(start * n, stop * n)
                found = part.blocks[: part.intact(spared)]
                stretches.append(Stretch(group, range(start * n, start * n + len(found)), found))
            return stretches

        is_wanted = self._store(owner, own.start, min(own.stop, limit), intact, copied)
        if is_wanted:
            copying = len(self.blocks_of(leaving)) // self.chunk_blocks
            self.copying_chunks += copying
        else:
            drop_first()
        self._ram.spilling.tidy(owner.keys, own.stop)
        return is_wanted

    def bring(self, tracked: Tracked, hit: int, limit: int) -> bool:
        """Spill now what would lengthen a waiting request's `hit`. Returns whether there is any.

        On a hybrid, the device may have the attention KV and only RAM the window or state. vLLM
        resumes from neither alone.
        """
        size = self._layout.chunk_tokens
        if not (self._layout.is_hybrid and self._ram.spilling.is_on and hit + size <= limit):
            return False
        if self._ram.history.resident_end(tracked.current_keys()) <= hit // size:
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
            if not layout.is_hybrid:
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
        stretches = [
            each.part(range(each.blocks.start, stop * layout.chunk_blocks(each.group)))
            for each in stretches
        ]
        pieces = self._transfers.to_fill(owner, stretches, Purpose.SPILL)
        ram.slots.end_lease(context, Purpose.SPILL)
        if pieces:
            self._transfers.store(owner, pieces, then)
            self._transfers.unpin(context)
        return bool(pieces)
