"""Fills RAM from the tiers while a request queues: probe, wait for free frames, read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import islice
from typing import NamedTuple

from ..cache.context import Purpose, ReqContext
from ..cache.forecast.costs import Rate, is_load_too_slow
from ..cache.lookup import attention_end, longest_expected
from ..cache.ram import Ram
from ..observe.breakdown import Reason
from ..storage.work import Holdings, Search
from .link import Ended, TierLink
from .reads import Fetch, divide
from .request import Owner, TierRequest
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
    tiers: list[TierLink]
    limit: int = 0
    """The longest hit that it may have, in chunks."""
    unanswered: set[TierLink] = field(default_factory=set)
    """The tiers whose answers to its probe it still waits for."""
    holdings: dict[TierLink, Holdings] = field(default_factory=dict)
    held_frames: int = 0
    may_be_passed_by: int = 0
    """How many more frames later requests may read while it waits for some."""
    has_fault: bool = False
    """Whether a tier has failed to say what it has."""
    in_ram: int = 0
    """Where it could resume without the tiers, when it was probed."""
    is_streamed: bool = False
    """Whether its hit is too long for RAM, and is read only once it has device blocks."""
    is_early: bool = False
    """Whether its request is only expected. Then it holds no frames, and waits for none."""
    first_probed_at: float = 0.0

    @property
    def best_end(self) -> int:
        return max((held.end(self.limit) for held in self.holdings.values()), default=0)


class Patience(NamedTuple):
    """What a request will wait for."""

    prefill_rate: Rate | None
    """With it, a read that is clearly slower than computing is left out."""
    least_gain_tokens: int
    await_s: float
    """For a prefill engine's writes."""


class Prefetches:
    def __init__(
        self,
        tiers: Sequence[TierLink],
        ram: Ram,
        read: Callable[[Owner, Fetch], None],
        patience: Patience,
    ) -> None:
        """`read` starts the transfers into RAM."""
        self._tiers, self._ram, self._start_read = tiers, ram, read
        self._prefill_rate, self._least_gain_tokens, self._await_s = patience
        self._layout = ram.layout
        self._all: dict[ReqContext, _Prefetch] = {}
        self._unprobed: dict[_Prefetch, None] = {}
        self._awaiting_frames: dict[_Prefetch, None] = {}
        self._probed_again_at: dict[_Prefetch, float] = {}
        self._held_frames = 0
        self._probes_left = _MOST_PROBES_IN_A_STEP

    def __contains__(self, context: ReqContext) -> bool:
        return context in self._all

    def add(self, request: TierRequest) -> None:
        tiers = [tier for tier in self._tiers if request.may_load_from(tier.traits.locality)]
        if self._tiers and not tiers:
            request.breakdown.note(Reason.REQUEST_LIMIT, request.length)
        if tiers and request.loadable_tokens():
            prefetch = self._all[request.context] = _Prefetch(request, tiers)
            self._unprobed[prefetch] = None

    def add_early(self, requests: Iterator[TierRequest]) -> None:
        """Probe for a few expected requests. They read only if no queued one waits for frames."""
        for request in islice(requests, _MOST_EARLY_IN_A_STEP):
            self.add(request)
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
            self._ram.slots.end_lease(context, Purpose.TIER_READ)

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
        elif prefetch in self._awaiting_frames:
            self._note(prefetch, Reason.TOO_SLOW, prefetch.best_end)
        elif prefetch.unanswered and self._is_worth_a_wait(prefetch, device_tokens):
            self._note(prefetch, Reason.TOO_SLOW, prefetch.limit)
        elif prefetch.unanswered or prefetch in self._unprobed:
            prefetch.request.breakdown.has_skipped_tiers = True
        if len({group.is_sparse for group in self._layout.groups}) > 1:
            reach = max((held.dense_end for held in prefetch.holdings.values()), default=0)
            if reach > prefetch.best_end:
                self._note(prefetch, Reason.NO_RESUME_POINT, reach)
        if prefetch.has_fault:
            self._note(prefetch, Reason.TIER_FAULT, prefetch.limit)

    def _note(self, prefetch: _Prefetch, reason: Reason, chunks: int) -> None:
        prefetch.request.breakdown.note(reason, chunks * self._layout.chunk_tokens)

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
        return prefetch in self._awaiting_frames

    def asks_again(self, context: ReqContext, hit_tokens: int) -> bool:
        """The tiers were not asked for what RAM had then, and a long queue may have evicted it."""
        prefetch = self._all.get(context)
        if prefetch is None or hit_tokens >= prefetch.in_ram * self._layout.chunk_tokens:
            return False
        is_served = prefetch.held_frames or prefetch.is_streamed
        if is_served or self._in_ram(prefetch)[0] >= prefetch.in_ram:
            return False
        self._probe(prefetch)
        return self.is_undecided(context, hit_tokens)

    def _is_worth_a_wait(self, prefetch: _Prefetch, device_tokens: int) -> bool:
        """A probe takes a step at least, in which a few tokens could be computed instead."""
        size = self._layout.chunk_tokens
        gain = prefetch.limit * size - max(prefetch.in_ram * size, device_tokens)
        return gain >= max(self._least_gain_tokens, 1)

    def streamable_tokens(self, context: ReqContext) -> int:
        """Where a hit ends that the tiers have and RAM could not hold, or else 0."""
        prefetch = self._all.get(context)
        if prefetch and prefetch.is_streamed:
            return prefetch.best_end * self._layout.chunk_tokens
        return 0

    def to_stream(self, context: ReqContext, hit: range) -> Fetch:
        """The reads for these tokens. There are none if vLLM has shortened the hit."""
        prefetch, size = self._all[context], self._layout.chunk_tokens
        fetch = self._fetch(prefetch, hit.start // size, hit.start // size)
        if hit.stop != fetch.gain.stop:
            return fetch._replace(stretches=())
        self._credit(fetch)
        return fetch

    def plan_step(self) -> None:
        for prefetch, due in list(islice(self._probed_again_at.items(), _MOST_PROBES_IN_A_STEP)):
            if due <= self._ram.now:
                self._probe(prefetch)
        for prefetch in list(islice(self._unprobed, self._probes_left)):
            self._probe(prefetch)
        self._probes_left = _MOST_PROBES_IN_A_STEP
        if self._awaiting_frames:
            self._read_what_fits()

    def _read_what_fits(self) -> None:
        """In queue order, but a read that fits may pass those that don't.

        So that a large one does not starve, it lets pass only as many frames as it needs itself.
        """
        passed: list[_Prefetch] = []
        for prefetch in list(islice(self._awaiting_frames, _MOST_READS_IN_A_STEP)):
            frames = self._frames_to_lease(prefetch)
            if self._fits(frames) and all(frames <= p.may_be_passed_by for p in passed):
                for other in passed:
                    other.may_be_passed_by -= frames
                self._read(prefetch, frames)
            elif len(passed) < _MOST_PASSED:
                passed.append(prefetch)
            else:
                return

    def _frames_to_lease(self, prefetch: _Prefetch) -> int:
        return self._ram.slots.frames_to_lease(prefetch.request.owner().keys, prefetch.best_end)

    def _fits(self, frames: int) -> bool:
        held = self._held_frames
        is_within_share = not held or held + frames <= self._ram.total_frames * _QUEUED_SHARE
        return is_within_share and self._ram.slots.can_lease(frames)

    def _settle(self, prefetch: _Prefetch) -> None:
        prefetch.unanswered = set()
        self._unprobed.pop(prefetch, None)
        self._probed_again_at.pop(prefetch, None)
        self._awaiting_frames.pop(prefetch, None)

    def _in_ram(self, prefetch: _Prefetch) -> tuple[int, int]:
        """In chunks: how far the request can resume, and how far its attention KV reaches."""
        request, layout, size = prefetch.request, self._layout, self._layout.chunk_tokens
        keys = request.owner().keys
        answers = self._ram.answers(keys, request.context, Purpose.TIER_READ)
        hit = longest_expected(layout, answers, 0, prefetch.limit * size, request.length)
        return hit // size, min(attention_end(layout, answers), len(keys))

    def _probe(self, prefetch: _Prefetch) -> None:
        request = prefetch.request
        if prefetch in self._unprobed:
            prefetch.first_probed_at = self._ram.now
        prefetch.holdings = {}
        ram, owner = self._ram, request.owner()
        keys, admitted = owner.keys, ram.admitted(owner.keys, owner.context, Purpose.TIER_READ)
        if prefetch.is_early or not ram.slots.transit_frames:
            admitted = min(admitted, ram.capacity_chunks)
        loadable = request.loadable_tokens() // self._layout.chunk_tokens
        prefetch.limit = int(min(loadable, len(keys), admitted))
        self._settle(prefetch)
        hit, dense_end = self._in_ram(prefetch)
        prefetch.in_ram = hit
        if hit >= prefetch.limit:
            return
        if prefetch.limit > ram.capacity_chunks:  # A stream takes nothing from RAM.
            dense_end = 0
        prefetch.unanswered = set(prefetch.tiers)
        wanted = range(hit + 1, prefetch.limit + 1)
        task = Probe(Search(len(keys), dense_end, wanted, request.length))
        for tier in prefetch.tiers:
            then = partial(self._probed, request.context, prefetch.unanswered, tier)
            tier.send(owner, task, then)

    def _probed(
        self, context: ReqContext, asked: set[TierLink], tier: TierLink, job: Ended
    ) -> None:
        prefetch = self._all.get(context)
        if not prefetch or prefetch.unanswered is not asked:  # It has gone on without this answer.
            return
        asked.remove(tier)
        found = [detail.holdings for detail in job.details if detail.holdings is not None]
        if is_answered := job.success and 0 < len(found) == len(job.details):
            prefetch.holdings[tier] = reduce(Holdings.shared_with, found)
        prefetch.has_fault |= not is_answered or any(d.progress.bad_records for d in job.details)
        if asked:
            # Slower tiers need not be waited for if the faster ones have everything.
            first = min(tier.traits.position for tier in asked)
            faster = [h for tier, h in prefetch.holdings.items() if tier.traits.position < first]
            if max((held.end(prefetch.limit) for held in faster), default=0) < prefetch.limit:
                return
        self._settle(prefetch)
        self._decide(prefetch)

    def _decide(self, prefetch: _Prefetch) -> None:
        """The tiers have said what they hold."""
        waited = self._ram.now - prefetch.first_probed_at
        is_short = prefetch.holdings and prefetch.best_end < prefetch.limit
        if prefetch.request.awaits_prefill and is_short and waited < self._await_s:
            pause = max(waited * _PAUSE_SHARE, _SHORTEST_PAUSE_S)
            self._probed_again_at[prefetch] = self._ram.now + pause
        elif prefetch.best_end > self._ram.capacity_chunks:
            start = prefetch.request.device_hit() // self._layout.chunk_tokens
            prefetch.is_streamed = not self._is_too_slow(self._fetch(prefetch, start, start))
        elif prefetch.best_end > self._in_ram(prefetch)[0]:
            prefetch.may_be_passed_by = self._frames_to_lease(prefetch)
            self._awaiting_frames[prefetch] = None
        if prefetch.is_early:
            is_alone = len(self._awaiting_frames) == 1 and prefetch in self._awaiting_frames
            if is_alone and self._fits(prefetch.may_be_passed_by):
                self._read(prefetch, prefetch.may_be_passed_by)
            self.remove(prefetch.request.context)

    def _read(self, prefetch: _Prefetch, frames: int) -> None:
        """Send the reads, unless they would gain nothing."""
        self._settle(prefetch)
        hit, dense_end = self._in_ram(prefetch)
        on_device = prefetch.request.device_hit() // self._layout.chunk_tokens
        if max(hit, on_device) >= prefetch.best_end:
            return
        fetch = self._fetch(prefetch, max(hit, on_device), max(dense_end, on_device))
        if self._is_too_slow(fetch):
            return
        owner = prefetch.request.owner()
        self._ram.slots.lease(owner.keys, prefetch.best_end, owner.context, Purpose.TIER_READ)
        prefetch.held_frames = frames
        self._held_frames += frames
        self._credit(fetch)
        self._start_read(owner, fetch)

    def _fetch(self, prefetch: _Prefetch, hit: int, dense_end: int) -> Fetch:
        """For a request that hits `hit` chunks without it, and has attention KV to `dense_end`."""
        request, end, size = prefetch.request, prefetch.best_end, self._layout.chunk_tokens
        holdings = [(t, prefetch.holdings[t]) for t in self._tiers if t in prefetch.holdings]
        chunks = range(dense_end, end)
        stretches = divide(self._ram, holdings, chunks, request.length)
        return Fetch(stretches, prefetch.tiers, request.breakdown, range(hit * size, end * size))

    def _credit(self, fetch: Fetch) -> None:
        """In advance, since another request may be reading the same."""
        for stretch in fetch.stretches:
            fetch.credit(
                self._ram, fetch.tier_at(stretch.tier), stretch.group.index, stretch.blocks
            )
        if fetch.stretches and not fetch.breakdown.reads:  # Only windows or states are lacking.
            fetch.breakdown.was_read(fetch.tier_at(stretch.tier).traits.label, fetch.gain)

    def _is_too_slow(self, fetch: Fetch) -> bool:
        """Whether computing clearly beats these reads. If so, that is noted."""
        rate, frames = self._prefill_rate, self._ram.block_frames
        reads = [
            (fetch.tier_at(each.tier).read_rate, len(each.blocks) * frames[each.group.index])
            for each in fetch.stretches
        ]
        if rate is None or not is_load_too_slow(reads, rate, len(fetch.gain), self._ram.now):
            return False
        fetch.breakdown.note(Reason.TOO_SLOW, fetch.gain.stop)
        return True
