"""Holds a waiting request back while its start would cost others more than its wait costs it.

Once the conversations in progress outgrow the cache, each start pushes out KV that is about to be
needed, and the cache empties for all of them. A start displaces the least valuable conversations
that still fit. Each of their returns then costs a prefill, which takes some share of the GPU from
every conversation in progress. A request is held while those shares add up to more than one: its
own second for each second that it waits. It is also held if it would push out what other waiting
requests are about to hit, so that those go first.

Nobody is held for much longer than it would wait without admission, when each conversation in
progress would be computed anew in its turn. A fixed time would not do: with enough conversations,
those that it lets in would take the whole GPU.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...cache.forecast.pauses import Arrival
from ...cache.ram import Ram
from ...observe import metrics
from ...observe.breakdown import RAM, Hold, Release
from ...vllm.model import Model
from ...vllm.protocols import BlockPool
from ..moving.spills import Spills
from ..observer import Observer
from ..phases import WITH_BLOCKS
from ..requests import Tracked
from ..step_times import StepTimes

_OWN_WAIT = 1.0
# Without admission, the longest waits are about one round. The released still have to be computed.
_ROUNDS_HELD = 0.75
# Prices hold for so long, or until this share of the conversations has come or gone.
_PRICED_S, _PRICED_SHARE = 0.25, 1 / 32
# Memory is left for what conversations will add, over about as long as one goes on, up to a share.
_GROWTH_S, _MOST_GROWTH = 300.0, 0.25
# Of the memory beside the running requests. vLLM may start several before any of them is counted.
_AWAITED_SHARE = 0.5
# vLLM asks about every held request in every step, so a longer queue is left to it.
_MOST_WAITING = 1024
# Of the earlier returns, in the share that the tiers have failed to bring back.
_TIER_MEMORY = 0.95


@dataclass(slots=True)
class _Ticket:
    arrived_at: float
    arrival: Arrival
    owner: tuple[str | None, int]
    """Its tenant, and vLLM's priority."""
    cached: float
    """The chunks that are kept for it while it waits."""
    held_since: float | None = None
    release: Release = Release.FITS
    cost: float = 0.0


class Admission:
    def __init__(
        self,
        model: Model,
        pool: BlockPool,
        ram: Ram,
        spills: Spills,
        observer: Observer,
        max_hold_s: float,
        has_tiers: bool,
    ) -> None:
        self._pool, self._ram, self._times, self._tally = pool, ram, observer.times, observer.tally
        self._max_hold_s, self._has_priorities = max_hold_s, model.has_priorities
        self._size, self._chunk_blocks = model.layout.chunk_tokens, spills.chunk_blocks
        self._spills = spills
        self._point_chunks = ram.point_chunks
        self._waiting: dict[Tracked, _Ticket] = {}
        self._started: dict[Tracked, _Ticket] = {}
        self._prefilling: set[Tracked] = set()
        self._cached_for_waiting = 0.0
        self._held = 0
        self._turns: deque[tuple[float, int]] = deque()
        self._grown = 0
        self._hits: deque[float] = deque(maxlen=32)
        self._was_idle = False
        self._prices: _Prices | None = None
        self._changes = 0
        self._awaited: float | None = None
        self._recomputed, self._from_tiers = float(not has_tiers), float(has_tiers)
        self._has_tiers = has_tiers

    def arrived(self, tracked: Tracked) -> None:
        arrival = self._ram.pauses.arrived(tracked.current_keys())
        owner = tracked.context.tenant, tracked.request.priority if self._has_priorities else 0
        self._waiting[tracked] = _Ticket(self._ram.now, arrival, owner, arrival.chunks)
        self._cached_for_waiting += arrival.chunks
        if arrival.is_follow_up:
            self._turns.append((self._ram.now, new := len(tracked.current_keys()) - arrival.known))
            self._grown += new
            self._growth()
        if arrival.chunks:
            self._changes, self._awaited = self._changes + 1, None

    def holds(self, tracked: Tracked, hit_tokens: int) -> bool:
        """Part of each lookup. A request that has run before is never held."""
        if (ticket := self._waiting.get(tracked)) is None:
            return False
        hit = hit_tokens / self._size
        if hit < ticket.cached:
            self._cached_for_waiting -= ticket.cached - hit
            ticket.cached = hit
        release = self._why_it_may_go(tracked, ticket, hit)
        if release is None and ticket.held_since is None:
            ticket.held_since = self._ram.now
            self._count_held(1)
        ticket.release = release or ticket.release
        return release is None

    def _why_it_may_go(self, tracked: Tracked, ticket: _Ticket, hit: float) -> Release | None:
        # While it waits, what it has hit takes memory too, and earns nothing.
        chunks = tracked.length / self._size - hit - ticket.cached
        if chunks < 1 or len(self._waiting) > _MOST_WAITING:
            return Release.FITS
        chunks += self._point_chunks
        capacity = self._capacity()
        unused = capacity - self._running_chunks()
        free = unused - min(self._growth(), capacity * _MOST_GROWTH) - self._cached_for_waiting
        if max(self._ram.pauses.size(self._point_chunks), self._ram.queue.chunks) + chunks <= free:
            return Release.FITS
        prices = self._current_prices()
        seconds = self._times.prefill_rate.seconds_for(self._size) or 0.0
        lost = self._recomputed / (self._recomputed + self._from_tiers)
        cost = prices.returns_lost(free, chunks) * seconds * lost
        is_costly = cost * (len(self._started) + prices.returning) > _OWN_WAIT
        certain = self._awaited_at_risk(chunks, hit, unused) * lost
        if certain > max(hit, 1):
            is_costly, cost = True, max(cost, certain / (certain + chunks))
        if not is_costly or self._is_entitled(ticket, chunks, prices):
            return Release.FITS
        ticket.cost = max(ticket.cost, cost)
        if self._ram.now - ticket.arrived_at >= self._max_hold_s:
            return Release.MAX_HOLD
        if self._ram.now - ticket.arrived_at >= _ROUNDS_HELD * prices.round_s:
            return Release.TURN
        is_idle = self._was_idle and not any(t.phase in WITH_BLOCKS for t in self._started)
        return Release.IDLE if is_idle else None

    def _capacity(self) -> float:
        spilling, in_ram = self._ram.spilling, self._ram.attention_chunks
        on_device = self._pool.num_gpu_blocks / self._chunk_blocks
        if not spilling.is_on or self._spills.is_crowded:
            return max(on_device, in_ram)
        # A load is in RAM and on the device at once.
        return on_device + in_ram - spilling.margin - max(self._hits, default=0)

    def _growth(self) -> float:
        """What the conversations in progress have lately added."""
        while self._turns and self._turns[0][0] < self._ram.now - _GROWTH_S:
            self._grown -= self._turns.popleft()[1]
        return self._grown

    def _running_chunks(self) -> float:
        """What running requests take, once their prompts are computed."""
        pool = self._pool
        in_use = (pool.num_gpu_blocks - pool.get_num_free_blocks()) / self._chunk_blocks
        requests = [tracked.request for tracked in self._prefilling]
        to_come = sum(max(r.num_prompt_tokens - r.num_computed_tokens, 0) for r in requests)
        return in_use + to_come / self._size

    def _current_prices(self) -> "_Prices":
        prices, now = self._prices, self._ram.now
        if not prices or now >= prices.made_at + _PRICED_S or self._changes > prices.most_changes:
            lengths = [tracked.length for tracked in (*self._waiting, *self._started)]
            prices = self._prices = _Prices(self._ram, self._point_chunks, self._times, lengths)
            self._changes, self._awaited = 0, None
        return prices

    def _awaited_at_risk(self, chunks: float, hit: float, unused: float) -> float:
        """What a start would push out of the other waiting requests' hits."""
        if self._awaited is None:
            self._awaited = self._ram.queue.cached_chunks()
        return min(self._awaited + chunks - unused * _AWAITED_SHARE, self._awaited - hit, chunks)

    def _is_entitled(self, ticket: _Ticket, chunks: float, prices: "_Prices") -> bool:
        """Nobody waits for less urgent work, or while its tenant has under an equal share."""
        used = prices.by_owner.copy()
        for tracked, other in self._started.items():
            used[other.owner] += tracked.length / self._size
        tenant, priority = ticket.owner
        if any(other > priority for _, other in used):
            return True
        tenants = {tenant, *(name for name, _ in used)}
        own = sum(size for (name, _), size in used.items() if name == tenant)
        return len(tenants) > 1 and own + chunks <= self._capacity() / len(tenants)

    def started(self, tracked: Tracked, hit_tokens: int) -> None:
        """The request has got blocks for the first time, and its hits have been credited."""
        ticket = self._started[tracked] = self._leave_queue(tracked)
        self._prefilling.add(tracked)
        self._hits.append(hit_tokens / self._size)
        if ticket.held_since is not None:
            seconds = self._ram.now - ticket.held_since
            tracked.breakdown.hold = Hold(seconds, ticket.cost, ticket.release)
            self._tally.observe(metrics.HOLD_SECONDS, seconds)
            self._tally.add(metrics.series(metrics.RELEASED, ticket.release))
        if self._has_tiers and ticket.arrival.is_follow_up:
            read = sum(n for tier, n in tracked.breakdown.hits.items() if tier != RAM) / self._size
            missed = max(ticket.arrival.known - 1 - hit_tokens / self._size, 0)
            if read or missed:
                self._recomputed = self._recomputed * _TIER_MEMORY + missed
                self._from_tiers = self._from_tiers * _TIER_MEMORY + read

    def _leave_queue(self, tracked: Tracked) -> _Ticket:
        ticket = self._waiting.pop(tracked)
        self._cached_for_waiting = self._cached_for_waiting - ticket.cached if self._waiting else 0
        if ticket.held_since is not None:
            self._count_held(-1)
        return ticket

    def _count_held(self, change: int) -> None:
        self._held += change
        self._tally.set(metrics.HELD_REQUESTS, self._held)

    def finished(self, tracked: Tracked) -> None:
        self._prefilling.discard(tracked)
        if tracked in self._waiting:
            self._leave_queue(tracked)
            return
        ticket, self._awaited = self._started.pop(tracked), None
        if tracked.hints.returns_in_s != math.inf:
            self._ram.pauses.answered(tracked.context, ticket.arrival, ticket.owner)
            self._changes += 1

    def plan_step(self, is_empty: bool) -> None:
        self._was_idle = is_empty
        if self._prefilling:
            self._prefilling = {t for t in self._prefilling if not t.request.num_output_tokens}


class _Prices:
    """What it costs to take memory from the paused conversations, the least valuable first."""

    def __init__(self, ram: Ram, point_chunks: float, times: StepTimes, lengths: list[int]) -> None:
        """`lengths` are the tokens of the requests that wait or run."""
        outlook = ram.pauses.outlook()
        tokens = np.append(outlook.chunks * ram.layout.chunk_tokens, lengths)
        due = tokens * np.append(outlook.chances, np.ones(len(lengths)))
        self.round_s = times.seconds_for(due.sum(), due @ tokens / due.sum() / 2) or math.inf
        """The time to compute each conversation in progress once."""
        self.made_at, self._fresh_rate = ram.now, outlook.fresh_rate
        self.most_changes = len(outlook.chunks) * _PRICED_SHARE
        sizes = outlook.chunks + point_chunks
        self._chunks = np.append(0, sizes.cumsum())
        self._returns = np.append(0, (outlook.chunks * outlook.returns_a_second).cumsum())
        self.returning = float(outlook.chances.sum())
        self.by_owner: defaultdict[Any, float] = defaultdict(float)
        for owner, size in zip(outlook.owners, (sizes * outlook.chances).tolist(), strict=True):
            if size >= 1:
                self.by_owner[owner] += size

    def returns_lost(self, free: float, chunks: float) -> float:
        """In chunks a second. Beyond `free`, it takes from those that are not even paused."""
        kept, left = np.interp([free, free - chunks], self._chunks, self._returns)
        return float(kept - left) + min(max(chunks - free, 0), chunks) * self._fresh_rate
