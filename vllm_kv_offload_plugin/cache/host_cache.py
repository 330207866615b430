"""The RAM cache that all groups' managers share, and each request's lease on it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from .context import Purpose, ReqContext
from .forecast.rewrites import Rewrites
from .frames import FramePool, Frames
from .groups import Kind, KVLayout
from .keys import Keys
from .policies.base import Policy
from .prefixes.accounts import Account, Accounts
from .prefixes.index import Index, OnRemoval
from .prefixes.tree import HIT, LOOSE, Run, RunBlocks, Units
from .tails import Tails


class Sighting(NamedTuple):
    """What the cache makes of a new request, in chunks."""

    fork: int
    """Where it parts from earlier requests, or 0."""
    admitted: int
    """How far it may be stored, given the reuse filter and the size of the pool."""


@dataclass(eq=False, slots=True)
class Lease:
    """Keeps a request's path from eviction while the request runs or one of its copies does."""

    index: Index
    tip: Run
    account: Account
    purpose: Purpose
    holders: int = 1
    sighting: Sighting | None = None
    is_running: bool = False
    """Whether its request has blocks on the device."""
    leaves_to_device: bool = False
    """Whether its attention KV waits for a spill, and so evicts nothing now."""
    is_idle: bool = False
    """Whether RAM may evict its path meanwhile. Any load or store ends that."""
    stored_end: int = 0
    resume_points: set[int] = field(default_factory=set)
    """Chunk boundaries whose windows and states outlast the lease."""
    passing_windows: dict[int, range] = field(default_factory=dict)
    """For each group, its newest window or state that is not meant to last."""

    def set_idle(self, is_idle: bool) -> None:
        if is_idle != self.is_idle:
            self.is_idle = is_idle
            self.index.set_idle(self.tip, is_idle)

    def own_branch(self) -> list[Run]:
        """The end of the path that no other conversation has, and no other tenant pays for."""
        branch: list[Run] = []
        run = self.tip
        while run.parent and len(run.children) == bool(branch):
            if run.resident and run.account != self.account.number:
                break
            branch.append(run)
            run = run.parent
        return branch[::-1]

    def resident(self, group: int, blocks: range) -> list[tuple[Run, RunBlocks, int, int]]:
        """The resident parts of `blocks`, in order: (run, its blocks, start, stop on that)."""
        parts, run = [], self.tip
        while run.parent is not None:
            if run.resident:
                held = run.groups[group]
                base, size = run.start * held.units.chunk_blocks, len(held.states)
                start, stop = blocks.start - base, blocks.stop - base
                if start < size and stop > 0 and blocks:  # `min` and `max` are slow.
                    own = start if start > 0 else 0, stop if stop < size else size
                    parts.append((run, held, *own))
                if start >= 0:
                    break
            run = run.parent
        return parts[::-1]


class Use(Enum):
    FILL = auto()
    """They join the tree once they are filled."""
    READ = auto()
    """They are in the tree."""
    TRANSIT = auto()
    """They carry bytes between the device and a tier, and then go back to the pool."""
    TAIL = auto()


@dataclass(eq=False, slots=True)
class Slots:
    """Where consecutive blocks of one group lie in RAM, for as long as a copy takes.

    `frames` has the same number of frames for each of `blocks`, in order.
    """

    group: int
    blocks: range
    frames: Frames
    _use: Use
    _context: ReqContext
    _purpose: Purpose
    _lease: Lease | None


class HostCache:
    def __init__(
        self,
        layout: KVLayout,
        block_frames: Sequence[int],
        total_frames: int,
        create_policy: Callable[[int, int], Policy],
        *,
        transit_frames: int = 0,
        store_threshold: int = 0,
        history_chunks: int = 0,
        quotas: Mapping[str, int] | None = None,
        on_removal: OnRemoval | None = None,
    ) -> None:
        self.layout = layout
        self.block_frames = block_frames
        self.units = tuple(
            Units(layout.chunk_tokens // group.block_tokens, frames)
            for group, frames in zip(layout.groups, block_frames, strict=True)
        )
        self.dense_frames = sum(
            units.chunk_blocks * units.block_frames
            for group, units in zip(layout.groups, self.units, strict=True)
            if not group.is_sparse
        )
        self._chunk_frames = sum(units.chunk_blocks * units.block_frames for units in self.units)
        self.pool = FramePool(total_frames, transit_frames)
        self.outside: set[Slots] = set()
        """Those that own their frames: while they are filled, in transit, or a tail."""
        self.tails = Tails(self.pool, self.outside)
        self.rewrites = Rewrites(layout.chunk_tokens)
        self.capacity_chunks = longest_request(layout, block_frames, self.pool.total)
        self._quotas = quotas or {}
        self.leases: dict[Hashable, Lease] = {}
        self._sighted: set[ReqContext] = set()
        self._create_policy = create_policy
        self.store_threshold = store_threshold
        self._counted_sightings = 2
        """The most that a manager has asked `seen_by` about. Higher counts need not be exact."""
        self._history_chunks = history_chunks
        self._on_removal = on_removal
        self.index = self._new_index()

    @property
    def capacity_tokens(self) -> int:
        """Of one long request or, without full attention, of the windows and states alone."""
        layout = self.layout
        chunks = self.capacity_chunks
        if not self.dense_frames:
            chunks = self.pool.total // self._chunk_frames
        return chunks * layout.chunk_tokens

    @property
    def attention_chunks(self) -> int:
        """How many chunks of full attention alone it could hold."""
        return self.pool.total // self.dense_frames if self.dense_frames else 0

    @property
    def point_chunks(self) -> float:
        """What a long request's windows and states take, in such chunks."""
        chunks = self.capacity_chunks
        return (
            self.frames_to_resume(chunks) / self.dense_frames - chunks if self.dense_frames else 0
        )

    @property
    def now(self) -> float:
        """The time in seconds. The owner keeps it current."""
        return self.index.now

    @now.setter
    def now(self, now: float) -> None:
        self.index.now = now

    def _new_index(self) -> Index:
        size = self.layout.chunk_tokens
        policy = self._create_policy(self.capacity_tokens // size, size)
        accounts = Accounts(self._quotas, self.pool.total, self._chunk_frames)
        return Index(
            self.layout,
            self.units,
            self.pool,
            policy,
            accounts,
            self._history_chunks,
            self._on_removal,
        )

    def reset(self) -> None:
        """Forget everything. Copies in flight keep their frames, and publish nothing."""
        self.index.announce_removal_of_all()
        now, self.index = self.now, self._new_index()
        self.now = now
        self.tails.drop()
        self.pool.free_all_but(slots.frames for slots in self.outside)
        self._sighted.clear()

    def is_current(self, lease: Lease) -> bool:
        return lease.index is self.index

    def lease_of(self, context: ReqContext) -> Lease | None:
        """That of a running request, unless a reset has outdated it."""
        lease = self.leases.get(context)
        return lease if lease and self.is_current(lease) else None

    def lease(
        self, keys: Keys, stop: int, context: ReqContext, purpose: Purpose = Purpose.DEVICE
    ) -> Lease:
        """The request's lease for `purpose`, made or extended to cover its first `stop` chunks."""
        holder = _holder(context, purpose)
        lease = self.leases.get(holder)
        if lease is None:
            account = self.index.accounts.of(context.tenant)
            lease = self.leases[holder] = Lease(self.index, self.index.root, account, purpose)
        if not self.is_current(lease):
            return lease
        if lease.is_idle:
            lease.set_idle(False)
        if (tip := lease.tip).end >= stop:
            return lease
        if (
            lease.sighting
            and tip.users == tip.sightings == 1
            and not (tip.children or tip.waiters or tip.unspilled)
        ):
            self.index.lengthen(tip, keys, stop)
        else:
            lease.tip = self.index.enter(tip, keys, stop, lease.is_running, context.author)
            if lease.sighting and not lease.tip.sightings:
                lease.tip.sightings, lease.tip.priority = 1, context.priority
                lease.tip.prompt_tokens = context.prompt_tokens
        if lease.sighting:
            self.index.policy.extended(lease.tip)
        return lease

    def frames_to_resume(self, chunks: int) -> int:
        return frames_to_resume(self.layout, self.block_frames, chunks)

    def appraise(self, run: Run) -> Run:
        """Set the `worth` of a run that is yet to be stored, so that a policy can weigh it.

        On a hybrid a short branch is worth less for its size than a long one, since both need
        one window or state at their end.
        """
        run.worth = self.index.worth.chunk_cost(run)
        if self.layout.is_hybrid:
            branch = run
            while (parent := branch.parent) and parent.parent and len(parent.children) == 1:
                branch = parent
            frames = self.frames_to_resume(run.end) - branch.start * self.dense_frames
            run.worth *= (run.end - branch.start) / max(frames, 1)
        return run

    def seen_by(self, requests: int, keys: Keys, context: ReqContext) -> int:
        self._counted_sightings = max(self._counted_sightings, requests)
        tip, known = self.index.find(keys)
        earlier = requests - (context not in self._sighted)
        if earlier <= 0:
            return len(keys)
        return min(known, max((r.end for r in tip.path() if r.sightings >= earlier), default=0))

    def last_seen(self, keys: Keys) -> tuple[Run, int]:
        """The last run of `keys` that an earlier request contained, and the chunks up to there."""
        last, known = self.index.find(keys)
        while last.parent is not None and not last.sightings:
            last = last.parent
        return last, min(known, last.end)

    def fork(self, keys: Keys, context: ReqContext) -> int:
        """Where a new request parts from earlier ones, or 0."""
        if context in self._sighted:
            return 0
        last, known = self.last_seen(keys)
        return known if last.goes_on_from(known) else 0

    def sight(self, keys: Keys, context: ReqContext, admitted: int) -> Sighting:
        """Lease all of `keys`, and count the request once, however often it is resumed.

        Each group's manager calls this. The one that admits least has its way.
        """
        lease = self.leases.get(context)
        if lease and not self.is_current(lease):
            return Sighting(fork=0, admitted=0)
        if lease and lease.sighting:
            if admitted < lease.sighting.admitted:
                lease.sighting = lease.sighting._replace(admitted=admitted)
            return lease.sighting
        sighting = Sighting(self.fork(keys, context), min(admitted, self.capacity_chunks))
        if self.layout.is_hybrid and context not in self._sighted:
            self.rewrites.observe(*self.last_seen(keys))
        lease = self.lease(keys, len(keys), context)
        lease.sighting, lease.is_running, path = sighting, True, lease.tip.path()
        self.index.set_running(path, True)
        if context not in self._sighted:
            self._sighted.add(context)
            self.index.policy.observe(path, context, self.now)
            for run in path:
                run.sightings += 1
                run.priority, run.is_finished = context.priority, False
                run.prompt_tokens = context.prompt_tokens
            self.index.join_runs(path, self._counted_sightings)
        return sighting

    def pause(self, context: ReqContext, purpose: Purpose = Purpose.DEVICE) -> None:
        """End a request's own hold on its lease."""
        if lease := self.leases.pop(_holder(context, purpose), None):
            if lease.is_running and self.is_current(lease):
                self.index.set_running(lease.tip.path(), False)
            lease.is_running = False
            self.release(lease)

    def finish(self, context: ReqContext) -> None:
        if (lease := self.lease_of(context)) and lease.is_running:
            lease.set_idle(False)
            self.index.policy.answered(lease.tip.path(), self.now)
        self.pause(context)
        self._sighted.discard(context)

    def release(self, lease: Lease) -> None:
        lease.holders -= 1
        if not self.is_current(lease):
            return
        if lease.holders:
            self.idle_if_unneeded(lease)
            return
        lease.set_idle(False)
        if lease.passing_windows or lease.resume_points:
            end = self.index.resumable_end(lease.tip)
            for point in lease.resume_points | {end}:
                self._keep(lease, point)
            self.index.superseded.moved_on(lease.tip, min(lease.resume_points | {end}))
        is_use = lease.purpose in (Purpose.DEVICE, Purpose.TIER_READ)
        self.index.leave(lease.tip, lease.stored_end, is_use)

    @property
    def is_full(self) -> bool:
        return self.pool.free_count < self._chunk_frames

    def idle_if_unneeded(self, lease: Lease) -> None:
        """RAM may drop what a running request has loaded, if it will be spilled again."""
        if lease.leaves_to_device and lease.is_running and lease.holders == 1:
            lease.set_idle(True)

    def _keep(self, lease: Lease, point: int) -> None:
        for group in self.layout.groups:
            if group.is_sparse:
                blocks = group.needed_blocks(point * self.layout.chunk_tokens)
                for _, held, start, stop in lease.resident(group.index, blocks):
                    for span in held.spans(LOOSE, start, stop):
                        held.mark(HIT, *span)


def _holder(context: ReqContext, purpose: Purpose) -> Hashable:
    return context if purpose is Purpose.DEVICE else (context, purpose)


def frames_to_resume(layout: KVLayout, block_frames: Sequence[int], chunks: int) -> int:
    """Frames that suffice to resume any request of up to `chunks` chunks."""
    tokens = chunks * layout.chunk_tokens
    total = 0
    for group, frames in zip(layout.groups, block_frames, strict=True):
        if group.kind is Kind.CHUNKED_LOCAL:
            blocks = -(-min(tokens, group.span_tokens) // group.block_tokens)
        else:
            blocks = len(group.needed_blocks(tokens))
        total += blocks * frames
    return total


def longest_request(layout: KVLayout, block_frames: Sequence[int], total_frames: int) -> int:
    """The most chunks of one request that the pool can make resumable."""
    low, high = 0, 1 << 32  # Without full attention, any length fits.
    while low < high:
        middle = (low + high + 1) // 2
        if frames_to_resume(layout, block_frames, middle) <= total_frames:
            low = middle
        else:
            high = middle - 1
    return low
