"""Follows running requests, and stores each chunk once its KV is final."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..cache.groups import Kind
from ..cache.host_cache import Sighting
from ..cache.keys import Keys
from ..vllm.blocks import backed_tail
from ..vllm.model import Model
from ..vllm.protocols import Block, DeviceCache
from .phases import Phase
from .requests import Tracked
from .resume_points import ResumePoints
from .spills import Spills
from .store_jobs import StoreJobs
from .timetable import Timetable

# A store costs the scheduler much the same for one block as for many.
_ANSWER_BATCH_TOKENS = 256
# With less of the device free than this, a request may soon be preempted, and lose its batch.
_TIGHT_SHARE = 0.1
# The steps by which a store may trail its last token, with some in flight.
_TRAILING_STEPS = 4


@dataclass(slots=True)
class _Progress:
    """Since the request last got device blocks. In chunks."""

    keys: Keys
    leased: int
    """How many of `keys` the cache has been shown."""
    limit: int
    stored: int = 0


class Stores:
    def __init__(
        self,
        model: Model,
        device: DeviceCache,
        points: ResumePoints,
        jobs: StoreJobs,
        spills: Spills | None,
    ) -> None:
        self._model, self._device, self._points, self._jobs = model, device, points, jobs
        self._spills = spills
        self._size = model.layout.chunk_tokens
        groups = list(zip(model.layout.groups, model.vllm_group_ids, strict=True))
        self._dense = [(group, group_id) for group, group_id in groups if not group.is_sparse]
        self._sparse = [(group, group_id) for group, group_id in groups if group.is_sparse]
        self._progress: dict[Tracked, _Progress] = {}
        self._due = Timetable(model.step_tokens)
        self._batch_tokens = _answer_batch_tokens(model)

    def limit(self, tracked: Tracked, sighting: Sighting) -> int:
        """How many of the request's chunks may be stored."""
        tokens = tracked.max_offload_tokens
        if self._model.prompt_only:
            tokens = min(tokens, tracked.request.num_prompt_tokens)
        return min(tokens // self._size, sighting.admitted)

    def begin(self, tracked: Tracked, sighting: Sighting) -> None:
        """The request got its blocks."""
        keys = tracked.current_keys()
        progress = _Progress(keys, len(keys), self.limit(tracked, sighting))
        self._progress[tracked] = progress
        if progress.limit:
            self._due.set(tracked, self._next_due(tracked, progress))

    def end(self, tracked: Tracked) -> None:
        """The request stores nothing more from the blocks that it has now."""
        self._due.discard(tracked)

    def end_all(self) -> None:
        self._due.clear()

    def finish(self, tracked: Tracked, has_blocks: bool) -> int:
        """Store what a finished request's last steps added. Returns its stored chunks."""
        # Until it has run, its count of computed tokens includes those still being loaded.
        may_store = has_blocks and tracked.phase is Phase.RUNNING and tracked in self._due
        if may_store and not self._model.states_lag:
            self._advance(tracked, scheduled=0)
        progress = self._progress.pop(tracked, None)
        if self._spills and progress and has_blocks and tracked.phase is Phase.RUNNING:
            self._spills.finished(tracked, progress.limit)
        return min(progress.stored, tracked.current_keys().count) if progress else 0

    def plan_step(self, scheduled: Mapping[str, int]) -> None:
        for tracked, tokens in self._due.reached(scheduled):
            self._advance(tracked, tokens)

    def _next_due(self, tracked: Tracked, progress: _Progress) -> int:
        """The tokens at which the request should store again."""
        request, size = tracked.request, self._size
        tokens = (progress.stored + 1) * size
        if self._batch_tokens < 2 * size or tokens <= request.num_prompt_tokens:
            return tokens
        pool = self._device.block_pool
        if pool.get_num_free_blocks() < _TIGHT_SHARE * pool.num_gpu_blocks:
            return tokens
        # Before the end, since an in-process engine sends a last store only with its next call.
        end = request.num_prompt_tokens + request.max_tokens
        end -= _TRAILING_STEPS * self._model.step_tokens
        chunks = min((tokens - size + self._batch_tokens) // size, end // size)
        return max(tokens, min(chunks, progress.limit) * size)

    def _advance(self, tracked: Tracked, scheduled: int) -> None:
        """Store what is final once this step's `scheduled` tokens are computed."""
        request, progress = tracked.request, self._progress[tracked]
        computed = request.num_computed_tokens
        # Prompt tokens are certain when scheduled. An answer's are not before their step's output
        # is back: drafts get rejected, and its last token never has KV.
        processed = computed - request.num_in_flight_tokens
        final = max(processed, min(computed + scheduled, request.num_prompt_tokens))
        if not scheduled:
            final = processed
        elif final < self._due[tracked]:
            return
        keys = tracked.current_keys()
        if keys is not progress.keys and not self._follows_new_keys(progress, keys):
            self.end(tracked)
            return
        if self._spills and self._spills.must_store_now(tracked, progress.limit):
            progress.stored = 0
        stop = min(final // self._size, keys.count, progress.limit)
        if stop <= progress.stored:
            return
        if not (self._spills and self._spills.leaves_to_device(tracked)):
            self._plan(tracked, progress.stored, stop)
        if self._sparse:
            self._points.ask_for_state(tracked, computed + scheduled)
        progress.stored = stop
        if stop == progress.limit:
            self.end(tracked)
        else:
            self._due.set(tracked, self._next_due(tracked, progress))

    def _follows_new_keys(self, progress: _Progress, keys: Keys) -> bool:
        """Not if one has changed that the cache knows, since later chunks would go below it."""
        known = max(progress.leased, progress.stored)
        is_same = keys.between(0, known) == progress.keys.between(0, known)
        progress.keys = keys
        return is_same

    def _plan(self, tracked: Tracked, start: int, stop: int) -> None:
        tables = self._device.coordinator.get_blocks(tracked.context.req_id)
        for group, group_id in self._dense:
            first, end = (chunk * self._size // group.block_tokens for chunk in (start, stop))
            sources: Sequence[Block] = tables[group_id][first:end]
            if self._model.has_gaps:
                sources = backed_tail(sources)
            self._jobs.plan(tracked, group.index, end, sources, lasting=True)
        for point, lasting in self._points.take_reached(tracked, stop) if self._sparse else ():
            for group, group_id in self._sparse:
                sources = self._points.sources(tracked, group, group_id, tables[group_id], point)
                end = point * self._size // group.block_tokens
                self._jobs.plan(tracked, group.index, end, backed_tail(sources), lasting)


def _answer_batch_tokens(model: Model) -> int:
    """How far an answer may grow between two stores.

    vLLM frees windows and states as it grows. When it ends, the first blocks of the window at its
    last chunk boundary may be gone, so the store before must have taken those.
    """
    lag = model.layout.chunk_tokens + _TRAILING_STEPS * model.step_tokens
    limits = [
        group.span_tokens - lag if group.kind is Kind.SLIDING_WINDOW else 0
        for group in model.layout.groups
        if group.is_sparse
    ]
    return min([_ANSWER_BATCH_TOKENS, *limits])
