"""The class that vLLM loads. It passes each hook to the scheduler half or the worker half."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from .vllm import compat  # noqa: F401  First, since it checks vLLM's version.

# isort: split
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.kv_cache_interface import KVCacheConfig

from . import preflight
from .config import Settings
from .logs import logger
from .messages import NO_ORDERS, Handshake, Orders, Reports
from .scheduler.half import SchedulerHalf
from .spec import find_spec
from .storage import create_tiers
from .vllm import events, internals, setup, stats
from .vllm.groups import describe_model
from .vllm.protocols import Request, Step
from .worker.half import WorkerHalf

# The messages are plain classes, so that neither half has to import vLLM.
base.KVConnectorHandshakeMetadata.register(Handshake)
base.KVConnectorMetadata.register(Orders)
base.KVConnectorWorkerMetadata.register(Reports)


class KVOffloadConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Keeps KV that leaves the device in host RAM, and loads it back.

    Both halves are None in an engine that has nothing to offload.
    """

    _clock = staticmethod(time.monotonic)

    def __init__(
        self, vllm_config: VllmConfig, role: base.KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        is_scheduler = role is base.KVConnectorRole.SCHEDULER
        settings = Settings.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._model = describe_model(vllm_config, kv_cache_config, settings)
        self._spec = find_spec(settings)(settings, self._model.layout)
        self._tiers = create_tiers(settings.secondary_tiers)
        self._scheduler: SchedulerHalf | None = None
        self._worker: WorkerHalf | None = None
        self._handshake: Handshake | None = None
        if is_scheduler:
            setup.prepare_scheduler(vllm_config, settings, self._model, self._tiers)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> Any:
        # vLLM always asks while it reads its config, so a typo is found before the model loads.
        values = internals.settings_being_read(kv_transfer_config.kv_connector_extra_config)
        if values is not None:
            _, tiers = preflight.read_settings(values)
            if tiers:
                setup.allow_time_to_stop()
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return Settings.parse(kv_transfer_config.kv_connector_extra_config).canonical_kv

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        return False  # Every handler starts a copy after the device's work so far.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> stats.Stats:
        return stats.Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> stats.PromMetrics:
        return stats.PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def shutdown(self) -> None:
        for half in (self._scheduler, self._worker):
            if half is not None:
                half.shutdown()
        self._scheduler = self._worker = None

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, Handshake]) -> None:
        handshakes = list(filter(None, metadata.values()))
        if self._scheduler is None and handshakes:  # It comes again after each wake-up.
            self._scheduler = SchedulerHalf(
                self._spec,
                self._model,
                self._kv_cache_manager,
                handshakes,
                self._tiers,
                setup.trace_path(self._vllm_config, self._spec.settings),
                self._clock,
            )

    def on_new_request(self, request: Request) -> None:
        if self._scheduler:
            self._scheduler.add_request(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler is not None and self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if not self._scheduler:
            return 0, False
        return self._scheduler.lookup(request, num_computed_tokens)

    def get_external_cache_hit_sources(self, request: Request, num_external_tokens: int) -> Any:
        hits = self._scheduler.hits_by_tier(request) if self._scheduler else {}
        return stats.hit_sources(hits, self._tiers)

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        if self._scheduler:
            self._scheduler.allocated(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Step) -> Orders:
        return self._scheduler.plan_step(scheduler_output) if self._scheduler else NO_ORDERS

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler and (reports := connector_output.kv_connector_worker_meta):
            self._scheduler.record(reports)

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, Any]:
        if not self._scheduler:
            return False, None
        return False, self._scheduler.finish_request(request, has_blocks=any(block_ids))

    def request_finished(self, request: Request, block_ids: list[int]) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, (block_ids,))

    def take_events(self) -> Iterable[Any]:
        # The last hook of a step, after vLLM's own frees.
        ours = self._scheduler and self._scheduler.end_step()
        return events.to_vllm(ours) if ours else ()

    def get_kv_connector_stats(self) -> stats.Stats | None:
        data = self._scheduler and self._scheduler.take_metrics()
        return stats.Stats(data) if data else None

    def has_pending_block_frees(self) -> bool:
        # vLLM asks only when it is about to preempt.
        return self._scheduler is not None and self._scheduler.give_way()

    def has_pending_push_work(self) -> bool:
        return self._scheduler is not None and self._scheduler.is_busy

    def reset_cache(self) -> bool:
        if self._scheduler:
            self._scheduler.reset()
        return True

    # In each worker.

    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
        self._worker, self._handshake = setup.build_worker(
            self._vllm_config,
            self._kv_cache_config,
            kv_caches,
            self._model,
            self._spec,
            self._tiers,
            self._clock,
        )
        if self._worker and internals.outer_failure_policy(self) == "fail":
            logger.warning(
                "Inside MultiConnector, a failed KV load fails its request. Add "
                '"kv_load_failure_policy": "recompute" to the outer --kv-transfer-config.'
            )

    def get_handshake_metadata(self) -> Handshake | None:
        if self._worker:  # Only now, so that pinning does not slow the capture of CUDA graphs.
            self._worker.start_pinning()
        return self._handshake

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        # The first hook that follows vLLM's zeroing in every release: from 0.36,
        # `handle_preemptions` precedes it. Loads that start here overlap the forward pass.
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.checks.start_step()
        if self._worker and connector_metadata is not NO_ORDERS:
            self._worker.start_loads(connector_metadata)
            self._worker.start_tier_jobs(connector_metadata)

    def wait_for_save(self) -> None:
        if self._worker and self._connector_metadata is not NO_ORDERS:
            orders = self._get_connector_metadata()
            self._worker.start_stores(orders)
            if orders.only_waits:
                self._worker.linger()

    def get_transfer_results(self, finished_req_ids: set[str]) -> base.KVConnectorTransferResults:
        results = base.KVConnectorTransferResults()
        if self._worker and (loads := self._worker.take_ended_loads()):
            results.finished_recving.update(loads)
            results.failed_recving.update(i for i, success in loads.items() if not success)
        return results

    def build_connector_worker_meta(self) -> Reports | None:
        return self._worker.take_reports() if self._worker else None

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.drain()  # Sleep is about to unmap what a store may still be reading.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have started in `bind_connector_metadata`."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its whole load."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Blocks are stored whole, in `wait_for_save`."""
