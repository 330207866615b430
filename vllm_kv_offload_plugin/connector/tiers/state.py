"""What the scheduler half knows of the tiers. It keeps no index of what they hold."""

from collections.abc import Sequence
from typing import Any

from ... import storage
from ...cache.costs import Rate
from ...cache.groups import Kind
from ...cache.host_cache import Slots
from ...cache.keys import Keys
from ...cache.manager import OffloadingManager
from ...storage.adapters import Adapter
from ...storage.catalog import span_chunks
from ...storage.mover import Part
from ...storage.tier import Tier
from .. import metrics
from ..jobs import Job
from ..messages import Report
from ..state import Shared
from .orders import Task, TierDetail, TierOrder


class TierState:
    def __init__(self, position: int, tier: Tier, shared: Shared) -> None:
        self.position = position
        self.label = storage.label(position, tier)
        self.reads, self.writes = tier.settings.reads, tier.settings.writes
        self.locality = tier.settings.locality
        self.is_costly = tier.record_tokens > 0
        self.announces = tier.settings.enable_kv_events
        self.is_up = True
        shared.tally.set(self.metric(metrics.TIER_UP), 1)
        self.span = span_chunks(shared.model.layout, tier.record_tokens)
        for counter in (*metrics.TIER_READ, *metrics.TIER_WRITE, *metrics.TIER_FAULTS):
            shared.tally.add(self.metric(counter), 0)  # So that its first increase shows in a rate.
        self.read_rate = Rate(memory=0.98)
        """In frames a second."""

    def metric(self, name: str) -> str:
        return metrics.series(name, self.label)


class TierBoard:
    """The tiers, and the orders for them that this step will carry."""

    def __init__(self, tiers: Sequence[Tier], shared: Shared) -> None:
        self.shared = shared
        self.tiers = [TierState(position, tier, shared) for position, tier in enumerate(tiers)]
        self.orders: list[TierOrder] = []
        groups = shared.model.layout.groups
        # Not the spec's managers: this work is no request's, and may outlast the one it is for.
        self.managers = [OffloadingManager(group, shared.cache) for group in groups]
        self.dense = [m for m in self.managers if m.group.kind is Kind.FULL]
        self.sparse = [m for m in self.managers if m.group.kind is not Kind.FULL]

    def send(self, job: "TierJob", keys: Keys, adapter: Adapter | None, task: Task) -> None:
        job_id = self.shared.ledger.add(job)
        self.orders.append(TierOrder(job_id, job.tier.position, keys, adapter, task))


class TierJob(Job):
    """Gathers the workers' details, and quarantines `slots` if one of them gets stuck."""

    def __init__(self, board: TierBoard, tier: TierState, slots: Sequence[Slots] = ()) -> None:
        self.board = board
        self.tier = tier
        self.slots = slots
        self.details: list[TierDetail] = []
        self.size = 0
        self.seconds: list[float] = []

    def note(self, report: Report) -> None:
        if report.detail is not None:
            self.details.append(report.detail)
            self.size += report.size
            self.seconds.append(report.seconds)

    def count(self, success: bool, traffic: metrics.TierTraffic | None = None) -> None:
        tally, metric = self.board.shared.tally, self.tier.metric
        if self.details:
            self.tier.is_up = all(detail.is_up for detail in self.details)
            tally.set(metric(metrics.TIER_UP), int(self.tier.is_up))
        if usage := next((d.progress.usage for d in self.details if d.progress.usage), None):
            tally.set(metric(metrics.TIER_USED_BYTES), usage[0])
            tally.set(metric(metrics.TIER_CAPACITY_BYTES), usage[1])
        if not success:
            tally.add(metric(metrics.TIER_FAILURES))
        if traffic and self.size:
            tally.add(metric(traffic.total_bytes), self.size)
            tally.add(metric(traffic.total_seconds), sum(self.seconds))

    def quarantine(self) -> None:
        self.board.shared.quarantine(self.slots)

    def end_quarantine(self) -> None:
        self.board.shared.end_quarantine(self.slots)


def part_of(slots: Slots, extent: range) -> Part:
    return Part(slots.group, slots.blocks, slots.frames, extent)


def adapter_of(request: Any) -> Adapter | None:
    lora = request.lora_request
    return Adapter(lora.lora_int_id, lora.lora_path) if lora else None
