"""Collects each step's KV events, in the form that the settings ask for."""

from collections.abc import Sequence

from ..cache.groups import Kind
from ..config import Settings
from ..observe.events import Event, Events
from ..observe.routers import RouterFeed
from ..vllm.internals import ResetWatch
from ..vllm.model import Model
from ..vllm.protocols import BlockPool


class KvEvents:
    def __init__(self, model: Model, settings: Settings, pool: BlockPool) -> None:
        self.source: Events | None = None
        """None if the engine publishes none."""
        self._for_routers: tuple[RouterFeed, ResetWatch] | None = None
        if not model.event_labels:
            return
        self.source = Events(
            model.layout,
            model.event_labels,
            model.hash_tokens,
            pool.num_hash_lookahead_tokens,
            settings.self_describing_kv_events or settings.router_kv_events,
        )
        if settings.router_kv_events:
            labelled = zip(model.layout.groups, model.event_labels, strict=True)
            full = {label.vllm_id for group, label in labelled if group.kind is Kind.FULL}
            self._for_routers = RouterFeed(full), ResetWatch(pool)

    def take(self) -> Sequence[Event]:
        events = self.source.take() if self.source else []
        if self._for_routers is None:
            return events
        feed, watch = self._for_routers
        return feed.reword(events, watch.was_cleared())

    @property
    def is_busy(self) -> bool:
        return self._for_routers is not None and self._for_routers[0].is_busy
