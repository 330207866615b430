"""Every metric's definition, and the tally that counts them in the scheduler."""

from collections.abc import Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

from .breakdown import RAM, Reason, Release

MetricKind = Literal["counter", "gauge", "histogram"]


class Metric(NamedTuple):
    kind: MetricKind
    description: str
    labels: tuple[str, ...]
    buckets: tuple[float, ...]


METRICS: dict[str, Metric] = {}


def _define(
    name: str,
    kind: MetricKind,
    description: str,
    buckets: tuple[float, ...] = (),
    labels: tuple[str, ...] = (),
) -> str:
    labels = ("tier",) if name.startswith("tiering_") else labels
    METRICS[f"vllm:kv_offload_{name}"] = Metric(kind, description, labels, buckets)
    return f"vllm:kv_offload_{name}"


class Direction(NamedTuple):
    total_bytes: str
    total_seconds: str
    sizes: str


def _define_direction(name: str, route: str) -> Direction:
    # The buckets are those of vLLM's own connector, so that its dashboards keep working.
    buckets = tuple(megabytes * 1e6 for megabytes in (1, 5, 10, 20, 40, 60, 80, 100, 150, 200))
    return Direction(
        _define(f"{name}_bytes", "counter", f"Bytes copied {route}, over all ranks."),
        _define(f"{name}_time", "counter", f"Seconds spent copying {route}, over all ranks."),
        _define(f"{name}_size", "histogram", f"Bytes in each copy {route}.", buckets),
    )


LOAD = _define_direction("load", "from RAM to the device")
STORE = _define_direction("store", "from the device to RAM")
LOAD_FAILURES = _define("load_failures", "counter", "Loads that failed or got stuck.")
STORE_FAILURES = _define("store_failures", "counter", "Stores that failed or got stuck.")
VOIDED_BLOCKS = _define(
    "store_voided_blocks", "counter", "Blocks not stored because the device reused them first."
)
DEFERRED_SECONDS = _define(
    "lookup_async_delay_seconds",
    "histogram",
    "How long deferred requests waited for their lookup.",
    (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10),
)
CAPACITY_BYTES = _define("cpu_capacity_bytes", "gauge", "The size of the RAM pool, over all ranks.")
USED_BYTES = _define("cpu_used_bytes", "gauge", "RAM that holds KV, or is being filled.")
CAPACITY_TOKENS = _define("cpu_capacity_tokens", "gauge", "The tokens that the RAM pool can hold.")
USED_TOKENS = _define(
    "cpu_used_tokens", "gauge", "The tokens that it holds, or is being filled with."
)
EVICTIONS = _define(
    "cpu_chunk_evictions",
    "counter",
    "Chunks evicted from RAM, by whether a second request ever contained them.",
    labels=("ever_used",),
)
CONFIG_INFO = _define(
    "config_info",
    "gauge",
    "Always 1. The labels describe the RAM pool.",
    labels=(
        "tier",
        "cpu_num_chunks",
        "cpu_blocks_per_chunk",
        "cpu_kv_cache_size_bytes",
        "cpu_kv_cache_size_tokens",
    ),
)
HIT_TOKENS = _define(
    "hit_tokens", "counter", "Prompt tokens loaded, by where they were found.", labels=("tier",)
)
DEVICE_HIT_TOKENS = _define(
    "device_hit_tokens", "counter", "Prompt tokens that vLLM's own cache had."
)
ESTIMATED_HITS = _define(
    "estimated_hit_ratio",
    "gauge",
    "The hits on the device and in RAM since the start, had there been so many times the RAM.",
    labels=("ram_factor",),
)
SAVED_SECONDS = _define(
    "saved_prefill_seconds", "counter", "What computing the loaded tokens would have taken."
)
LOADING_SECONDS = _define(
    "loading_seconds", "counter", "What their reads and copies took, on the slowest rank."
)
MISSED_TOKENS = _define(
    "missed_tokens", "counter", "Prompt tokens computed, by the reason.", labels=("reason",)
)
HELD_REQUESTS = _define("held_requests", "gauge", "Waiting requests that admission has held back.")
HOLD_SECONDS = _define(
    "hold_seconds", "histogram", "How long each was held.", (0.1, 0.5, 1, 5, 10, 30, 60, 120, 300)
)
RELEASED = _define(
    "released_requests", "counter", "Held requests, by why they went.", labels=("why",)
)
QUARANTINED_BYTES = _define(
    "cpu_quarantined_bytes", "gauge", "RAM kept out of use for copies that are stuck."
)
QUARANTINED_BLOCKS = _define(
    "device_quarantined_blocks", "gauge", "Device blocks kept out of use for loads that are stuck."
)


class TierTraffic(NamedTuple):
    total_bytes: str
    total_seconds: str


def _define_traffic(name: str, route: str) -> TierTraffic:
    return TierTraffic(
        _define(f"tiering_{name}_bytes", "counter", f"Bytes {route} the tier, over all ranks."),
        _define(
            f"tiering_{name}_time", "counter", f"Seconds in which bytes were {route} the tier."
        ),
    )


TIER_READ = _define_traffic("read", "read from")
TIER_WRITE = _define_traffic("write", "written to")
TIER_UP = _define("tiering_up", "gauge", "0 while the tier's reads or writes are paused.")
TIER_USED_BYTES = _define("tiering_used_bytes", "gauge", "What all engines have in the tier.")
TIER_CAPACITY_BYTES = _define("tiering_capacity_bytes", "gauge", "The tier's bound.")
TIER_FAILURES = _define(
    "tiering_failures", "counter", "Jobs that failed, timed out, or met a paused tier."
)
TIER_BAD_RECORDS = _define("tiering_bad_records", "counter", "Records that failed their check.")
TIER_DROPPED_STORES = _define(
    "tiering_stores_dropped", "counter", "Prompts and answers that did not reach the tier whole."
)


def series(name: str, *labels: object) -> str:
    return "/".join([name, *map(str, labels)])


def series_at_start(tiers: Sequence[str]) -> list[str]:
    """All whose labels are known. `increase` misses the first step of a series that comes later."""
    values: dict[str, Sequence[str]] = {
        "tier": tiers,
        "reason": [*Reason],
        "why": [*Release],
        "ever_used": ["false", "true"],
    }
    only_if_known = (CONFIG_INFO, ESTIMATED_HITS, TIER_USED_BYTES, TIER_CAPACITY_BYTES)
    return [series(HIT_TOKENS, RAM)] + [
        series(name, *labels)
        for name, metric in METRICS.items()
        if name not in only_if_known
        for labels in product(*(values[label] for label in metric.labels))
    ]


def kind_of(name: str) -> str:
    return METRICS[name.partition("/")[0]].kind


class Tally:
    """What has happened since vLLM last asked."""

    def __init__(self) -> None:
        self._data: dict[str, Any] = {}
        self._gauges: dict[str, float] = {}

    def add(self, counter: str, amount: float = 1) -> None:
        self._data[counter] = self._data.get(counter, 0) + amount

    def observe(self, histogram: str, value: float) -> None:
        self._data.setdefault(histogram, []).append(value)

    def set(self, gauge: str, value: float) -> None:
        if self._gauges.get(gauge) != value:
            self._data[gauge] = self._gauges[gauge] = value

    def transfer(self, direction: Direction, size: int, seconds: float) -> None:
        if size:
            self.add(direction.total_bytes, size)
            self.add(direction.total_seconds, seconds)
            self.observe(direction.sizes, size)

    def take(self) -> dict[str, Any]:
        data, self._data = self._data, {}
        return data
