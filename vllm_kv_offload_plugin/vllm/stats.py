"""Shows our counts in vLLM's log line and on /metrics."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import REGISTRY
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from ..observe.breakdown import RAM
from ..observe.metrics import (
    CONFIG_INFO,
    LOADING_SECONDS,
    METRICS,
    SAVED_SECONDS,
    TIER_UP,
    Metric,
    kind_of,
    series,
    series_at_start,
)
from ..storage import create_tiers, label
from ..storage.tier import Tier
from . import internals


def hit_sources(hits: Mapping[str, int], tiers: Sequence[Tier]) -> dict[CacheHitSource, int]:
    """`hits` has tokens by the label of their tier."""
    remote = {label(n, tier) for n, tier in enumerate(tiers) if tier.settings.locality == "REMOTE"}
    sources: Counter[CacheHitSource] = Counter()
    for name, tokens in hits.items():
        on_tier = CacheHitSource.EXTERNAL_UNSPECIFIED if name in remote else CacheHitSource.DISK
        sources[CacheHitSource.HOST if name == RAM else on_tier] += tokens
    return dict(sources)


@dataclass
class Stats(KVConnectorStats):
    """Maps a metric's name to a number, or to a histogram's samples."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        # A new dict, because the log line and Prometheus are handed the same one.
        merged = self.data | other.data
        for name in self.data.keys() & other.data.keys():
            if kind_of(name) != "gauge":
                merged[name] = self.data[name] + other.data[name]
        self.data = merged
        return self

    def reduce(self) -> dict[str, float]:
        summary: dict[str, float] = {}
        if saved := self.data.get(SAVED_SECONDS):
            summary["time_saved_s"] = round(saved - self.data.get(LOADING_SECONDS, 0), 3)
        for name, value in self.data.items():
            if kind_of(name) == "histogram":
                summary[f"{name}_count"] = len(value)
                name, value = f"{name}_sum", sum(value)
            if value and not name.startswith(CONFIG_INFO):
                summary[name] = round(value, 6)
        return summary


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, *args: Any) -> None:
        super().__init__(config, *args)
        self._tiers = create_tiers(
            config.kv_transfer_config.kv_connector_extra_config.get("secondary_tiers", ())
        )
        self._collectors: dict[str, Any] = {}
        self._recorders: dict[tuple[int, str], Callable[[Any], None]] = {}
        # vLLM's own connector has some of our names, and fails unless it registers them first.
        if "OffloadingConnector" not in internals.connectors_in_multi_connector():
            self._register()

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        if not self._collectors:
            self._register()
        for name, value in transfer_stats_data.items():
            if (engine_idx, name) not in self._recorders:
                self._recorders[engine_idx, name] = self._recorder(engine_idx, name)
            self._recorders[engine_idx, name](value)

    def _recorder(self, engine: int, name: str) -> Callable[[Any], None]:
        metric, *labels = name.split("/")
        try:
            child = self._collectors[metric].labels(*self.per_engine_labelvalues[engine], *labels)
        except ValueError:  # vLLM's own connector runs beside us, and has given it other labels.
            return lambda value: None

        def observe_all(samples: list[float]) -> None:
            for sample in samples:
                child.observe(sample)

        kind = kind_of(name)
        return child.inc if kind == "counter" else child.set if kind == "gauge" else observe_all

    def _register(self) -> None:
        self._collectors = {name: self._collector(name, m) for name, m in METRICS.items()}
        tiers = [label(position, tier) for position, tier in enumerate(self._tiers)]
        for engine in self.per_engine_labelvalues:
            for name in series_at_start(tiers):
                self._recorders[engine, name] = self._recorder(engine, name)
            for tier in tiers:
                self._recorders[engine, series(TIER_UP, tier)](1)

    def _collector(self, name: str, metric: Metric) -> Any:
        # Another connector in this process may have made it. Prometheus has no call to ask.
        if existing := REGISTRY._names_to_collectors.get(name):
            return existing
        labels = [*self._labelnames, *metric.labels]
        common = {"name": name, "documentation": metric.description, "labelnames": labels}
        if metric.kind == "counter":
            return self._counter_cls(**common)
        if metric.kind == "gauge":
            return self._gauge_cls(**common, multiprocess_mode="mostrecent")
        return self._histogram_cls(**common, buckets=metric.buckets)
