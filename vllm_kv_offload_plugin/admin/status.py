"""What a server's metrics say of offloading since its start, over all its engines."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import mean

from prometheus_client.parser import text_string_to_metric_families

from ..cache.forecast.other_sizes import FACTORS
from ..errors import UsageError
from ..observe import metrics
from ..observe.advice import ADVICE, UNAVOIDABLE, why_nothing_loads
from ..observe.breakdown import RAM, Reason, Release
from .server import Server

# Of the prompt tokens. A cause below this is not worth a change.
_LEAST_GAIN = 0.02


@dataclass
class TierStatus:
    is_up: bool
    used_bytes: int | None
    capacity_bytes: int | None
    faults: int
    dropped_stores: int


@dataclass
class Status:
    prefill_seconds: float
    loading_seconds: float
    prompt_tokens: int
    hit_tokens: dict[str, int]
    """By `device`, `RAM` and each tier's label."""
    missed_tokens: dict[Reason, int]
    ram_used_bytes: int
    ram_capacity_bytes: int
    ram_tokens: int
    tiers: dict[str, TierStatus]
    held_requests: int
    released_requests: dict[str, int]
    engines: int
    hits_by_ram_factor: dict[str, float]
    """The estimated share on the device and in RAM, with so many times the RAM."""

    @property
    def advice(self) -> str:
        if paused := [name for name, tier in self.tiers.items() if not tier.is_up]:
            return f"tier {paused[0]} is paused. The server's log has the cause"
        if not self.prompt_tokens:
            return "send it some requests"
        if sum(self.hit_tokens.values()) == self.hit_tokens["device"]:
            return why_nothing_loads(self.missed_tokens, self.hit_tokens["device"])
        avoidable = {r: n for r, n in self.missed_tokens.items() if r not in UNAVOIDABLE}
        reason = max(avoidable, key=avoidable.__getitem__)
        if avoidable[reason] >= _LEAST_GAIN * self.prompt_tokens:
            return ADVICE[reason]
        released = self.released_requests
        if (released[Release.TURN] + released[Release.MAX_HOLD]) * 2 > sum(released.values()):
            return "it has more conversations than fit. Raise cpu_bytes_to_use, or add a replica"
        return "nothing. What it computes is new text, so more RAM or disk would not help"


class _Samples:
    def __init__(self, text: str) -> None:
        self._by_name: defaultdict[str, list[tuple[dict[str, str], float]]] = defaultdict(list)
        ours = (line for line in text.split("\n") if line.startswith("vllm:kv_offload_"))
        for family in text_string_to_metric_families("\n".join(ours)):
            for sample in family.samples:
                name = sample.name.removesuffix("_total")
                self._by_name[name].append((sample.labels, sample.value))

    def of(self, name: str, **labels: str) -> list[float]:
        """One for each engine."""
        return [value for own, value in self._by_name[name] if labels.items() <= own.items()]

    def total(self, name: str, **labels: str) -> int:
        return round(sum(self.of(name, **labels)))

    def tiers(self) -> list[str]:
        return sorted({labels.get("tier", "") for labels, _ in self._by_name[metrics.TIER_UP]})


def read_status(server: Server) -> Status:
    try:
        samples = _Samples(server.text("/metrics"))
        status = _status_of(samples) if samples.of(metrics.SAVED_SECONDS) else None
    except (ValueError, OverflowError):
        raise UsageError(f"{server.url}/metrics is not in Prometheus's format.") from None
    if status is None:
        raise UsageError(
            f"{server.url} has no metrics of this release of KVOffloadConnector. Check its "
            "--kv-transfer-config, and that it runs without --disable-log-stats."
        )
    return status


def _status_of(samples: _Samples) -> Status:
    total, tiers = samples.total, samples.tiers()
    hits = {"device": total(metrics.DEVICE_HIT_TOKENS), "RAM": total(metrics.HIT_TOKENS, tier=RAM)}
    hits |= {tier: total(metrics.HIT_TOKENS, tier=tier) for tier in tiers}
    misses = {reason: total(metrics.MISSED_TOKENS, reason=reason) for reason in Reason}
    return Status(
        prefill_seconds=sum(samples.of(metrics.SAVED_SECONDS)),
        loading_seconds=sum(samples.of(metrics.LOADING_SECONDS)),
        prompt_tokens=sum(hits.values()) + sum(misses.values()),
        hit_tokens=hits,
        missed_tokens=misses,
        ram_used_bytes=total(metrics.USED_BYTES),
        ram_capacity_bytes=total(metrics.CAPACITY_BYTES),
        ram_tokens=total(metrics.USED_TOKENS),
        tiers={tier: _tier_status(samples, tier) for tier in tiers},
        held_requests=total(metrics.HELD_REQUESTS),
        released_requests={why: total(metrics.RELEASED, why=why) for why in Release},
        engines=len(samples.of(metrics.SAVED_SECONDS)),
        hits_by_ram_factor={
            factor: mean(ratios)
            for factor in map("{:g}".format, FACTORS)
            if (ratios := samples.of(metrics.ESTIMATED_HITS, ram_factor=factor))
        },
    )


def _tier_status(samples: _Samples, tier: str) -> TierStatus:
    def shared(name: str) -> int | None:
        """Each engine reports the whole tier."""
        return max(map(round, samples.of(name, tier=tier)), default=None)

    faults = (metrics.TIER_FAILURES, metrics.TIER_BAD_RECORDS)
    return TierStatus(
        is_up=all(samples.of(metrics.TIER_UP, tier=tier)),
        used_bytes=shared(metrics.TIER_USED_BYTES),
        capacity_bytes=shared(metrics.TIER_CAPACITY_BYTES),
        faults=sum(samples.total(name, tier=tier) for name in faults),
        dropped_stores=samples.total(metrics.TIER_DROPPED_STORES, tier=tier),
    )
