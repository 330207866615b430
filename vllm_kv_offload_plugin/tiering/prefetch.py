"""Fills RAM from the tiers while a request queues: probe, wait for room, read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import islice

from ..cache.context import Purpose, ReqContext
from ..cache.costs import Rate, is_load_too_slow
from ..cache.lookup import Answer, longest_expected
from ..cache.ram import Ram
from ..observe.breakdown import Breakdown, Reason
from ..storage.work import Holdings, Search
from .link import TierJob, TierLink
from .reads import Fetch, Portion, Reads
from .request import TierRequest
from .tasks import Probe

# Queued requests may take this share of RAM. The rest is for those that run.
_QUEUED_SHARE = 0.5
# These bound the work of a step, however long the queue is.
_MOST_PROBES_IN_A_STEP, _MOST_READS_IN_A_STEP, _MOST_PASSED = 256, 256, 8
_MOST_EARLY_IN_A_STEP = 8
# For a prompt that is awaited, the pause before the next probe is a share of the wait so far.
_SHORTEST_PAUSE_S, _PAUSE_SHARE = 0.005, 0.25


@dataclass(eq=False, slots=True)
class _Prefetch:
    request: TierRequest
    breakdown: Breakdown
    tiers: list[TierLink]
    limit: int = 0
    """The longest hit that it may have, in chunks."""
    unanswered: set[TierLink] = field(default_factory=set)
    """The tiers whose answers to its probe it still waits for."""
    holdings: dict[TierLink, Holdings] = field(default_factory=dict)
    held_frames: int = 0
    may_be_passed_by: int = 0
    """How many more frames later requests may read while it waits for room."""
    has_fault: bool = False
    """Whether a tier has failed to say what it has."""
    in_ram: int = 0
    """Where it could resume without the tiers, when it was probed."""
    is_streamed: bool = False
    """Whether its hit is too long for RAM, and is read only once it has device blocks."""
    is_early: bool = False
    """Whether its request is only expected. Then it holds no room, and waits for none."""
    first_probed_at: float = 0.0

    @property
    def best_end(self) -> int:
        return max((held.end(self.limit) for held in self.holdings.values()), default=0)


class Prefetches:
    def __init__(
        self,
        tiers: Sequence[TierLink],
        ram: Ram,
        reads: Reads,
        prefill_rate: Rate | None,
        least_gain_tokens: int,
        may_stream: Callable[[], bool],
        await_s: float,
    ) -> None:
        """With a `prefill_rate`, a read that is clearly slower than computing is left out."""
        self._tiers = tiers
        self._ram = ram
        self._reads = reads
        self._prefill_rate = prefill_rate
        self._least_gain_tokens = least_gain_tokens
        self._may_stream = may_stream
        self._await_s = await_s
        self._layout = ram.layout
        self._all: dict[ReqContext, _Prefetch] = {}
        self._unprobed: dict[_Prefetch, None] = {}
        self._awaiting_room: dict[_Prefetch, None] = {}
        self._probed_again_at: dict[_Prefetch, float] = {}
        self._held_frames = 0
        self._probes_left = _MOST_PROBES_IN_A_STEP

    def add(self, request: TierRequest, breakdown: Breakdown) -> None:
        tiers = [tier for tier in self._tiers if request.may_load_from(tier.traits.locality)]
        if self._tiers and not tiers:
            breakdown.note(Reason.REQUEST_LIMIT, request.length)
        if tiers and request.loadable_tokens():
            prefetch = self._all[request.context] = _Prefetch(request, breakdown, tiers)
            self._unprobed[prefetch] = None

    def add_early(self, requests: Iterator[TierRequest]) -> None:
        """Probe for a few expected requests. They read only if no queued one waits for room."""
        for request in islice(requests, _MOST_EARLY_IN_A_STEP):
            self.add(request, Breakdown())
            if prefetch := self._all.get(request.context):
                prefetch.is_early = True
                self._probe(prefetch)
                if not prefetch.unanswered:
                    self.remove(request.context)

    def remove(self, context: ReqContext) -> None:
        """The request has its blocks, or has ended. Reads under way still fill RAM."""
        if prefetch := self._all.pop(context, None):
            self._settle(prefetch)
            self._held_frames -= prefetch.held_frames
            self._ram.let_go(context, Purpose.TIER_READ)

    def remove_all(self) -> list[TierRequest]:
        """Returns the requests that wait."""
        requests = [p.request for p in self._all.values() if not p.is_early]
        for context in list(self._all):
            self.remove(context)
        return requests

    def note_setbacks(self, context: ReqContext, device_tokens: int) -> None:
        """The request goes on now. Say why it gets no more from the tiers."""
        if (prefetch := self._all.get(context)) is None:
            return
        if prefetch in self._probed_again_at:
            self._note(prefetch, Reason.TOO_SLOW, prefetch.limit)
        elif prefetch in self._awaiting_room:
            self._note(prefetch, Reason.TOO_SLOW, prefetch.best_end)
        elif prefetch.unanswered and self._is_worth_a_wait(prefetch, device_tokens):
            self._note(prefetch, Reason.TOO_SLOW, prefetch.limit)
        if len({group.is_sparse for group in self._layout.groups}) > 1:
            reach = max((held.dense_end for held in prefetch.holdings.values()), default=0)
            if reach > prefetch.best_end:
                self._note(prefetch, Reason.NO_RESUME_POINT, reach)
        if prefetch.has_fault:
            self._note(prefetch, Reason.TIER_FAULT, prefetch.limit)

    def _note(self, prefetch: _Prefetch, reason: Reason, chunks: int) -> None:
        prefetch.breakdown.note(reason, chunks * self._layout.chunk_tokens)

    def is_undecided(self, context: ReqContext, device_tokens: int) -> bool:
        """Whether a tier may yet help. Once reads are sent, RAM's own answer says so."""
        prefetch = self._all.get(context)
        if prefetch is None:
            return False
        if prefetch in self._unprobed:
            if prefetch.request.length - device_tokens <= self._least_gain_tokens:
                return False
            if not self._probes_left:
                return True
            self._probes_left -= 1
            self._probe(prefetch)
        if prefetch.unanswered or prefetch in self._probed_again_at:
            return self._is_worth_a_wait(prefetch, device_tokens)
        return prefetch in self._awaiting_room

    def _is_worth_a_wait(self, prefetch: _Prefetch, device_tokens: int) -> bool:
        """A probe takes a step at least, in which a few tokens could be computed instead."""
        size = self._layout.chunk_tokens
        gain = prefetch.limit * size - max(prefetch.in_ram * size, device_tokens)
        return gain >= max(self._least_gain_tokens, 1)

    def streamable_tokens(self, context: ReqContext) -> int:
        """Where a hit ends that the tiers have and RAM could not hold, or else 0."""
        prefetch = self._all.get(context)
        if prefetch and prefetch.is_streamed and self._may_stream():
            return prefetch.best_end * self._layout.chunk_tokens
        return 0

    def to_stream(self, context: ReqContext, hit: range) -> tuple[Fetch, list[Portion] | None]:
        """The reads for these tokens. None if vLLM has shortened the hit."""
        prefetch, size = self._all[context], self._layout.chunk_tokens
        if hit.stop != prefetch.best_end * size:
            return self._fetch(prefetch), None
        portions = self._portions(prefetch, hit.start // size)
        prefetch.breakdown.reads = self._reads.sources(portions, hit)
        return self._fetch(prefetch), portions

    def plan_step(self) -> None:
        for prefetch, due in list(islice(self._probed_again_at.items(), _MOST_PROBES_IN_A_STEP)):
            if due <= self._ram.now:
                self._probe(prefetch)
        for prefetch in list(islice(self._unprobed, self._probes_left)):
            self._probe(prefetch)
        self._probes_left = _MOST_PROBES_IN_A_STEP
        if self._awaiting_room:
            self._read_what_fits()

    def _read_what_fits(self) -> None:
        """In queue order, but a read that fits may pass those that don't.

        So that a large one does not starve, it lets pass only as many frames as it needs itself.
        """
        passed: list[_Prefetch] = []
        for prefetch in list(islice(self._awaiting_room, _MOST_READS_IN_A_STEP)):
            frames = self._ram.frames_to_hold(prefetch.request.current_keys(), prefetch.best_end)
            if self._has_room(frames) and all(frames <= p.may_be_passed_by for p in passed):
                for other in passed:
                    other.may_be_passed_by -= frames
                self._read(prefetch, frames)
            elif len(passed) < _MOST_PASSED:
                passed.append(prefetch)
            else:
                return

    def _has_room(self, frames: int) -> bool:
        held = self._held_frames
        is_within_share = not held or held + frames <= self._ram.total_frames * _QUEUED_SHARE
        return is_within_share and self._ram.has_room_to_hold(frames)

    def _settle(self, prefetch: _Prefetch) -> None:
        prefetch.unanswered = set()
        self._unprobed.pop(prefetch, None)
        self._probed_again_at.pop(prefetch, None)
        self._awaiting_room.pop(prefetch, None)

    def _in_ram(self, prefetch: _Prefetch) -> tuple[int, int]:
        """In chunks: how far the request can resume, and how far its attention KV reaches."""
        request, layout, size = prefetch.request, self._layout, self._layout.chunk_tokens
        keys = request.current_keys()
        answers = self._ram.tier_answers(keys, request.context, Purpose.TIER_READ)
        dense_end = len(keys)
        for group in (group for group in layout.groups if not group.is_sparse):
            blocks = (answers[group.index] + bytes([Answer.MISS])).index(Answer.MISS)
            dense_end = min(dense_end, blocks * group.block_tokens // size)
        hit = longest_expected(layout, answers, 0, prefetch.limit * size, request.length)
        return hit // size, dense_end

    def _probe(self, prefetch: _Prefetch) -> None:
        request = prefetch.request
        if prefetch in self._unprobed:
            prefetch.first_probed_at = self._ram.now
        prefetch.holdings = {}
        keys = request.current_keys()
        loadable = min(request.loadable_tokens() // self._layout.chunk_tokens, len(keys))
        is_long = (
            loadable > self._ram.capacity_chunks and self._may_stream() and not prefetch.is_early
        )
        prefetch.limit = (
            loadable if is_long else min(loadable, self._ram.admit_read(keys, request.context))
        )
        self._settle(prefetch)
        hit, dense_end = self._in_ram(prefetch)
        prefetch.in_ram = hit
        if hit >= prefetch.limit:
            return
        if is_long:  # A stream takes nothing from RAM.
            dense_end = 0
        prefetch.unanswered = set(prefetch.tiers)
        wanted = range(hit + 1, prefetch.limit + 1)
        task = Probe(Search(len(keys), dense_end, wanted, request.length))
        for tier in prefetch.tiers:
            job = _ProbeJob(tier, self, request.context, prefetch.unanswered)
            tier.send(job, keys, request.adapter, task)

    def probed(
        self,
        context: ReqContext,
        asked: set[TierLink],
        tier: TierLink,
        holdings: Holdings | None,
        met_damage: bool,
    ) -> None:
        prefetch = self._all.get(context)
        if not prefetch or prefetch.unanswered is not asked:  # It has gone on without this answer.
            return
        asked.remove(tier)
        if holdings is not None:
            prefetch.holdings[tier] = holdings
        prefetch.has_fault |= holdings is None or met_damage
        if asked:
            # Slower tiers need not be waited for if the faster ones have everything.
            first = min(tier.traits.position for tier in asked)
            faster = [h for tier, h in prefetch.holdings.items() if tier.traits.position < first]
            if max((held.end(prefetch.limit) for held in faster), default=0) < prefetch.limit:
                return
        self._settle(prefetch)
        waited = self._ram.now - prefetch.first_probed_at
        is_short = prefetch.holdings and prefetch.best_end < prefetch.limit
        if prefetch.request.awaits_prefill and is_short and waited < self._await_s:
            pause = max(waited * _PAUSE_SHARE, _SHORTEST_PAUSE_S)
            self._probed_again_at[prefetch] = self._ram.now + pause
        elif prefetch.best_end > self._ram.capacity_chunks:
            start = prefetch.request.device_hit() // self._layout.chunk_tokens
            prefetch.is_streamed = not self._is_too_slow(
                prefetch, self._portions(prefetch, start), start
            )
        elif prefetch.best_end > self._in_ram(prefetch)[0]:
            keys = prefetch.request.current_keys()
            prefetch.may_be_passed_by = self._ram.frames_to_hold(keys, prefetch.best_end)
            self._awaiting_room[prefetch] = None
        if prefetch.is_early:
            is_alone = len(self._awaiting_room) == 1 and prefetch in self._awaiting_room
            if is_alone and self._has_room(prefetch.may_be_passed_by):
                self._read(prefetch, prefetch.may_be_passed_by)
            self.remove(context)

    def _read(self, prefetch: _Prefetch, frames: int) -> None:
        """Send the reads, unless they would gain nothing."""
        ram, request = self._ram, prefetch.request
        keys, size, end = request.current_keys(), self._layout.chunk_tokens, prefetch.best_end
        self._settle(prefetch)
        hit, dense_end = self._in_ram(prefetch)
        on_device = request.device_hit() // size
        gain = range(max(hit, on_device) * size, end * size)
        if not gain:
            return
        portions = self._portions(prefetch, max(dense_end, on_device))
        if self._is_too_slow(prefetch, portions, max(hit, on_device)):
            return
        ram.hold(keys, end, request.context, Purpose.TIER_READ)
        prefetch.held_frames = frames
        self._held_frames += frames
        prefetch.breakdown.reads = self._reads.sources(portions, gain)
        self._reads.send(request, self._fetch(prefetch), portions)

    def _portions(self, prefetch: _Prefetch, start: int) -> list[Portion]:
        holdings = [(t, prefetch.holdings[t]) for t in self._tiers if t in prefetch.holdings]
        return self._reads.divide(holdings, start, prefetch.best_end, prefetch.request.length)

    def _fetch(self, prefetch: _Prefetch) -> Fetch:
        request, end = prefetch.request, prefetch.best_end * self._layout.chunk_tokens
        return Fetch(
            request.current_keys(), request.adapter, prefetch.tiers, prefetch.breakdown, end
        )

    def _is_too_slow(self, prefetch: _Prefetch, portions: list[Portion], start: int) -> bool:
        """Whether computing from chunk `start` clearly beats these reads. If so, that is noted."""
        reads = [(portion.tier.read_rate, self._reads.frames(portion)) for portion in portions]
        tokens, rate = (prefetch.best_end - start) * self._layout.chunk_tokens, self._prefill_rate
        if rate is None or not is_load_too_slow(reads, rate, tokens, self._ram.now):
            return False
        self._note(prefetch, Reason.TOO_SLOW, prefetch.best_end)
        return True


class _ProbeJob(TierJob):
    def __init__(
        self, tier: TierLink, prefetches: Prefetches, context: ReqContext, asked: set[TierLink]
    ) -> None:
        super().__init__(tier)
        self._prefetches = prefetches
        self._context, self._asked = context, asked

    def finish(self, success: bool) -> None:
        self.tier.ended(self, success, None)
        found = [detail.holdings for detail in self.details if detail.holdings is not None]
        on_all_ranks = None
        if success and found and len(found) == len(self.details):
            on_all_ranks = reduce(Holdings.shared_with, found)
        met_damage = any(detail.progress.bad_records for detail in self.details)
        self._prefetches.probed(self._context, self._asked, self.tier, on_all_ranks, met_damage)
