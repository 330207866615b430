"""Follows running requests, and offers each chunk to RAM and the tiers once its KV is final."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...cache.context import Purpose
from ...cache.groups import Kind
from ...cache.keys import Keys
from ...cache.ram import Ram
from ...vllm.model import Model
from ...vllm.protocols import Block, DeviceCache
from ..phases import Phase
from ..requests import Tracked
from .backups import Backups
from .resume_points import ResumePoints
from .spills import Spills
from .stretches import Stretches
from .timetable import Timetable
from .transfer import Piece
from .transfers import Transfers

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
    ram_limit: int
    limit: int
    """The tiers take more than RAM holds."""
    stored: int = 0
    due_tokens: int = 0
    """With so many final, it stores again."""
    at_points: list[Block] = field(default_factory=list)
    """The device's blocks with its resume points."""


class Stores:
    def __init__(
        self,
        model: Model,
        device: DeviceCache,
        ram: Ram,
        transfers: Transfers,
        stretches: Stretches,
        spills: Spills,
        backups: Backups | None,
    ) -> None:
        self._model, self._pool, self._ram = model, device.block_pool, ram
        self._transfers, self._spills, self._backups = transfers, spills, backups
        self._stretches = stretches
        self._points = None
        if model.layout.is_hybrid:
            self._points = ResumePoints(model, device, ram, has_tiers=backups is not None)
        self._size = model.layout.chunk_tokens
        self._progress: dict[Tracked, _Progress] = {}
        self._due = Timetable(model.step_tokens)
        self.sleeps_through_step = self._due.skip_step
        self._batch_tokens = _answer_batch_tokens(model)

    def _own_limit(self, tracked: Tracked) -> int:
        """How many chunks the request lets be kept."""
        tokens = tracked.max_offload_tokens
        if self._model.prompt_only:
            tokens = min(tokens, tracked.request.num_prompt_tokens)
        return tokens // self._size

    def _limit(self, tracked: Tracked) -> int:
        admitted = self._ram.admitted(tracked.current_keys(), tracked.context)
        return int(min(self._own_limit(tracked), admitted))

    def looked_up(self, tracked: Tracked, hit: range) -> None:
        """The request may start in this step, and then loads these tokens."""
        if self._points:
            self._points.choose(tracked, self._limit(tracked), hit)

    def begin(self, tracked: Tracked) -> None:
        """The request got its blocks."""
        keys = tracked.current_keys()
        admitted = self._ram.touch(keys, tracked.context).admitted
        limit = ram_limit = min(self._own_limit(tracked), admitted)
        if self._backups and admitted == self._ram.capacity_chunks:
            limit = self._limit(tracked)
        progress = self._progress[tracked] = _Progress(keys, len(keys), ram_limit, limit)
        if limit:
            self._schedule(tracked, progress)

    def end(self, tracked: Tracked) -> None:
        """The request stores nothing more from the blocks that it has now."""
        self._due.discard(tracked)

    def end_all(self) -> None:
        self._due.clear()
        self._progress.clear()

    def finish(self, tracked: Tracked, has_blocks: bool) -> int:
        """Store what a finished request's last steps added. Returns the chunks offered to RAM."""
        # Until it has run, its count of computed tokens includes those still being loaded.
        has_blocks &= tracked.phase is Phase.RUNNING
        is_final = has_blocks and not self._model.states_lag
        if is_final and tracked in self._due:
            self._advance(tracked, scheduled=0)
        if self._points:
            self._points.forget(tracked)
        if (progress := self._progress.pop(tracked, None)) is None:
            return 0
        limit = min(progress.ram_limit, self._own_limit(tracked))
        stored = min(progress.stored, self._own_limit(tracked), tracked.current_keys().count)
        if self._backups and has_blocks:
            self._backups.add(tracked, stored, [stored], is_final)
        if has_blocks:
            self._spills.finished(tracked, limit, progress.at_points)
        return min(stored, limit)

    def plan_step(self, scheduled: Mapping[str, int]) -> None:
        for tracked, tokens in self._due.reached(scheduled):
            self._advance(tracked, tokens)

    def _schedule(self, tracked: Tracked, progress: _Progress) -> None:
        due = progress.due_tokens = self._next_due(tracked, progress)
        # An answer's token is final only in a later step than its own.
        self._due.set(tracked, due + (due > tracked.request.num_prompt_tokens))

    def _next_due(self, tracked: Tracked, progress: _Progress) -> int:
        request, size = tracked.request, self._size
        tokens = (progress.stored + 1) * size
        if self._batch_tokens < 2 * size or tokens <= request.num_prompt_tokens:
            return tokens
        pool = self._pool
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
        elif final < progress.due_tokens:
            return
        keys = tracked.current_keys()
        if keys is not progress.keys and not self._follows_new_keys(progress, keys):
            self.end(tracked)
            return
        # Its limit falls if its adapter or media turn out to be in doubt.
        progress.limit = min(progress.limit, tracked.max_offload_tokens // self._size)
        start = progress.stored
        if self._spills.must_store_now(tracked, progress.ram_limit):
            start = 0
        stop = min(final // self._size, keys.count, progress.limit)
        if stop <= start:
            return
        self._offer(tracked, progress, start, stop)
        if self._points:
            self._points.ask_for_state(tracked, computed + scheduled)
        progress.stored = stop
        if stop == progress.limit:
            self.end(tracked)
        else:
            self._schedule(tracked, progress)

    def _follows_new_keys(self, progress: _Progress, keys: Keys) -> bool:
        """Not if one has changed that the cache knows, since later chunks would go below it."""
        known = max(progress.leased, progress.stored)
        is_same = keys.between(0, known) == progress.keys.between(0, known)
        progress.keys = keys
        return is_same

    def _offer(self, tracked: Tracked, progress: _Progress, start: int, stop: int) -> None:
        owner, end, pieces = tracked.owner(), min(stop, progress.ram_limit), list[Piece]()
        to_fill = self._transfers.to_fill
        if start < end and not self._ram.spilling.leaves_to_device(tracked.context):
            pieces += to_fill(owner, self._stretches.attention(tracked, start, end), Purpose.DEVICE)
        points = self._points.take_reached(tracked, stop) if self._points else {}
        for point in filter(points.get, points):
            stretches = self._stretches.at_point(tracked, point)
            pieces += to_fill(owner, stretches, Purpose.DEVICE)
            progress.at_points += [block for own in stretches for block in own.on_device]
        if self._points and progress.stored < end and self._points.is_past_prompt(tracked, end):
            stretches = self._stretches.at_point(tracked, end)
            pieces += to_fill(owner, stretches, Purpose.DEVICE, lasting=False)
        self._transfers.store(owner, pieces)
        if self._backups:
            prompt = min(tracked.request.num_prompt_tokens // self._size, progress.limit)
            if progress.stored < prompt <= stop or stop == progress.limit:
                self._backups.add(tracked, stop, [*points, stop])
            elif points:
                self._backups.add(tracked, stop, points)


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
