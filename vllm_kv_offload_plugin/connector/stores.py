"""Follows running requests, and stores each chunk once its KV is final."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..cache.context import ReqContext
from ..cache.groups import Kind, KVGroup
from ..cache.host_cache import Sighting, Slots
from ..cache.manager import OffloadingManager
from ..transfer.handler import Copy
from . import compat, metrics
from .blocks import backed_tail, block_ids
from .events import Origin
from .jobs import Job
from .messages import Report, StoreOrder
from .pins import Source
from .requests import Tracked
from .state import Shared
from .timetable import Timetable

# A store costs the scheduler much the same for one block as for many.
_ANSWER_BATCH_TOKENS = 256
# With less of the device free than this, a request may soon be preempted, and lose its batch.
_TIGHT_SHARE = 0.1
# The steps by which a store may trail its last token, with some in flight.
_TRAILING_STEPS = 4


class _Store(NamedTuple):
    context: ReqContext
    slots: Slots
    source: Source
    origin: Origin | None


class Stores:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._chunk_tokens = shared.model.layout.chunk_tokens
        groups = list(zip(shared.managers, shared.model.vllm_group_ids, strict=True))
        self._dense = [(m, group_id) for m, group_id in groups if m.group.kind is Kind.FULL]
        self._sparse = [(m, group_id) for m, group_id in groups if m.group.kind is not Kind.FULL]
        self._planned: list[_Store] = []
        self.due = Timetable(shared.model.step_tokens)

    def choose_resume_points(self, tracked: Tracked, hit_tokens: int) -> None:
        """Decide where later requests should be able to resume this one.

        This is part of the lookup, because vLLM sizes a first prefill step before it allocates.
        """
        if not self._sparse:
            return
        request, size = tracked.request, self._chunk_tokens
        sighting = self._shared.cache.preview(self._shared.keys(tracked), tracked.context)
        limit = self._limit(tracked, sighting)
        tracked.prompt_point = min(self._reusable_tokens(request) // size, limit)
        points = {tracked.prompt_point, sighting.fork, request.shared_prefix_boundary // size}
        tracked.resume_points = sorted(point for point in points if 0 < point <= limit)
        tracked.chosen_points = tuple(tracked.resume_points)
        if hit_tokens > tracked.device_tokens:
            # Without this, vLLM would not cache the window or state that is about to be loaded.
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, hit_tokens)
        self._ask_for_state(tracked, hit_tokens)

    def _limit(self, tracked: Tracked, sighting: Sighting) -> int:
        tokens = tracked.max_offload_tokens
        if self._shared.model.prompt_only:
            tokens = min(tokens, tracked.request.num_prompt_tokens)
        return min(tokens // self._chunk_tokens, sighting.admitted)

    def _reusable_tokens(self, request: Any) -> int:
        """How much of its prompt the same prompt could hit."""
        lookahead = self._shared.device.block_pool.num_hash_lookahead_tokens
        return int(request.num_prompt_tokens - max(lookahead, 1))

    def _ask_for_state(self, tracked: Tracked, computed: int) -> None:
        """Have vLLM end a prefill step at the next resume point, and keep the state there."""
        if not (unit := self._shared.model.prompt_state_tokens):
            return
        kept_anyway = self._reusable_tokens(tracked.request) // unit * unit
        for point in tracked.resume_points:
            if (tokens := point * self._chunk_tokens) > computed:
                if tokens != kept_anyway:
                    tracked.request.shared_prefix_boundary = tokens
                return

    def begin(self, tracked: Tracked, sighting: Sighting) -> None:
        """The request got its blocks."""
        tracked.stored_chunks, tracked.store_limit_chunks = 0, self._limit(tracked, sighting)
        if tracked.store_limit_chunks:
            self.due.set(tracked, self._next_due(tracked))

    def end(self, tracked: Tracked) -> None:
        """The request stores nothing more from the blocks that it has now."""
        self.due.discard(tracked)

    def _next_due(self, tracked: Tracked) -> int:
        """The tokens at which the request should store again."""
        request, size = tracked.request, self._chunk_tokens
        tokens = (tracked.stored_chunks + 1) * size
        # Windows and states can't wait: vLLM frees them as the answer grows.
        if self._sparse or tokens <= request.num_prompt_tokens:
            return tokens
        pool = self._shared.device.block_pool
        if pool.get_num_free_blocks() < _TIGHT_SHARE * pool.num_gpu_blocks:
            return tokens
        # Before the end, since an in-process engine sends a last store only with its next call.
        end = request.num_prompt_tokens + request.max_tokens
        end -= _TRAILING_STEPS * self._shared.model.step_tokens
        chunks = min((tokens - size + _ANSWER_BATCH_TOKENS) // size, end // size)
        return max(tokens, min(chunks, tracked.store_limit_chunks) * size)

    def finish(self, tracked: Tracked) -> None:
        """Store what a finished request's last steps added."""
        # Until it has run, its count of computed tokens includes those still being loaded.
        may_store = tracked.has_run and tracked in self.due
        if may_store and not self._shared.model.states_lag:
            self.advance(tracked, scheduled=0)

    def advance(self, tracked: Tracked, scheduled: int) -> None:
        """Store what is final once this step's `scheduled` tokens are computed."""
        request, size = tracked.request, self._chunk_tokens
        computed = request.num_computed_tokens
        # Prompt tokens are certain when scheduled. An answer's are not before their step's output
        # is back: drafts get rejected, and its last token never has KV.
        processed = computed - request.num_in_flight_tokens
        final = max(processed, min(computed + scheduled, request.num_prompt_tokens))
        if not scheduled:
            final = processed
        elif final < self.due[tracked]:
            return
        keys = self._shared.keys(tracked)
        start, stop = tracked.stored_chunks, min(final // size, keys.count)
        stop = min(stop, tracked.store_limit_chunks)
        if stop <= start:
            return
        tables = self._shared.device.coordinator.get_blocks(request.request_id)
        for manager, group_id in self._dense:
            per_chunk = size // manager.group.block_tokens
            blocks = range(start * per_chunk, stop * per_chunk)
            self._plan(tracked, manager, blocks.stop, tables[group_id][blocks.start : blocks.stop])
        if self._sparse:
            points = tracked.resume_points
            while points and points[0] <= stop:
                self._plan_point(tracked, tables, points.pop(0), processed, lasting=True)
            if stop > tracked.prompt_point:
                self._plan_point(tracked, tables, stop, processed, lasting=False)
            self._ask_for_state(tracked, computed + scheduled)
        tracked.stored_chunks = stop
        if stop == tracked.store_limit_chunks:
            self.end(tracked)
        else:
            self.due.set(tracked, self._next_due(tracked))

    def _plan_point(
        self,
        tracked: Tracked,
        tables: Sequence[Sequence[Any]],
        point: int,
        processed: int,
        *,
        lasting: bool,
    ) -> None:
        tokens = point * self._chunk_tokens
        for manager, group_id in self._sparse:
            group, table = manager.group, tables[group_id]
            needed = group.needed_blocks(tokens)
            if group.kind is Kind.MAMBA:
                sources = self._state(tracked, group, group_id, table, tokens, processed)
            else:
                sources = table[needed.start : needed.stop]
            self._plan(tracked, manager, needed.stop, sources, lasting=lasting)

    def _state(
        self,
        tracked: Tracked,
        group: KVGroup,
        group_id: int,
        table: Sequence[Any],
        tokens: int,
        processed: int,
    ) -> Sequence[Any]:
        """The block with the Mamba state after exactly `tokens`, if the device has one.

        A Mamba table is not positional, so only two kinds of block are trusted: those that the
        device's own prefix cache would serve, and the one that vLLM holds for an answer's end.
        """
        device, request = self._shared.device, tracked.request
        key = tracked.keys[tokens // self._chunk_tokens - 1]
        if cached := device.block_pool.get_cached_block(key, [group_id]):
            return list(cached)
        manager = device.coordinator.single_type_managers[group_id]
        if tokens > request.num_prompt_tokens and compat.holds_decode_state(
            manager, request, processed, tokens
        ):
            return table[tokens // group.block_tokens - 1 :][:1]
        return ()

    def _plan(
        self,
        tracked: Tracked,
        manager: OffloadingManager,
        stop: int,
        sources: Sequence[Any],
        *,
        lasting: bool = True,
    ) -> None:
        """`sources` are the device's blocks up to block `stop`."""
        sources = backed_tail(sources)
        first = stop - len(sources)
        context = tracked.context
        for slots in manager.prepare_store(
            tracked.keys, range(first, stop), context, lasting=lasting
        ):
            blocks = sources[slots.blocks.start - first : slots.blocks.stop - first]
            source = self._shared.pins.pin(context, blocks)
            self._planned.append(_Store(context, slots, source, self._shared.origin(tracked)))

    @property
    def has_planned(self) -> bool:
        return bool(self._planned)

    def take_orders(self) -> list[StoreOrder]:
        """All of a step's stores make one job."""
        if not self._planned:
            return []
        stores, self._planned = self._planned, []
        ids: dict[int, Any] = {}
        frames: dict[int, Any] = {}
        for _, slots, source, _ in stores:
            if slots.group in ids:
                ids[slots.group] += block_ids(source.blocks)
                frames[slots.group] += slots.frames
            else:
                ids[slots.group], frames[slots.group] = block_ids(source.blocks), slots.frames[:]
        copies = [Copy(group, ids[group], frames[group]) for group in ids]
        return [StoreOrder(self._shared.ledger.add(_StoreJob(self._shared, stores)), copies)]


class _StoreJob(Job):
    def __init__(self, shared: Shared, stores: list[_Store]) -> None:
        self._shared = shared
        self._stores = stores

    def note(self, report: Report) -> None:
        self._shared.tally.transfer(metrics.STORE, report.size, report.seconds)

    def finish(self, success: bool) -> None:
        shared = self._shared
        if not success:
            shared.tally.add(metrics.STORE_FAILURES)
        for context, slots, source, origin in self._stores:
            intact = shared.pins.release(source)
            if intact < len(slots.blocks):
                shared.tally.add(metrics.VOIDED_BLOCKS, len(slots.blocks) - intact)
            written = intact if success else 0
            shared.note_stored(origin, slots, written)
            shared.managers[slots.group].complete_store(slots, context, written=written)

    def quarantine(self) -> None:
        self._shared.quarantine(store.slots for store in self._stores)

    def end_quarantine(self) -> None:
        self._shared.end_quarantine(store.slots for store in self._stores)
