"""The class that vLLM loads. It passes each hook to the scheduler half or the worker half."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from . import compat  # First, since it checks vLLM's version.

# isort: split
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from ..config import Settings
from ..logs import logger
from ..spec import find_policy, find_spec
from ..storage import create_tiers, ignored_settings
from . import metrics
from .messages import NO_ORDERS, Handshake, Orders, Reports
from .model import describe_model
from .scheduler import SchedulerHalf
from .startup import open_recorder, start_worker, usable_tiers
from .worker import WorkerHalf


class KVOffloadConnector(KVConnectorBase_V1, SupportsHMA):
    """Keeps KV that leaves the device in host RAM, and loads it back.

    Both halves are None in an engine that has nothing to offload.
    """

    _clock = staticmethod(time.monotonic)

    def __init__(self, vllm_config: Any, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer_config = vllm_config.kv_transfer_config
        settings = Settings.parse(transfer_config.kv_connector_extra_config)
        self._model = describe_model(vllm_config, kv_cache_config, settings)
        self._spec = find_spec(settings)(settings, self._model.layout)
        self._tiers = usable_tiers(vllm_config, settings, logs=role is KVConnectorRole.SCHEDULER)
        self._scheduler: SchedulerHalf | None = None
        self._worker: WorkerHalf | None = None
        self._handshake: Handshake | None = None
        if role is not KVConnectorRole.SCHEDULER:
            return
        for note in ignored_settings(transfer_config.kv_connector_extra_config, self._tiers):
            logger.info("%s", note)
        if self._model.idle_reason:
            logger.warning("KV offloading is off: %s.", self._model.idle_reason)
        elif transfer_config.kv_load_failure_policy != "recompute":
            transfer_config.kv_load_failure_policy = "recompute"
            logger.info("Set kv_load_failure_policy to recompute: a failed load is only a miss.")

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        # vLLM asks while it reads its config, so a typo is found before the model has loaded.
        settings = Settings.parse(extra_config)
        find_spec(settings)
        find_policy(settings.eviction_policy, settings.cache_policy_module_path)
        create_tiers(settings.secondary_tiers)
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> metrics.Stats:
        return metrics.Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> metrics.PromMetrics:
        return metrics.PromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def shutdown(self) -> None:
        for half in (self._scheduler, self._worker):
            if half is not None:
                half.shutdown()
        self._scheduler = self._worker = None

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[Any, Handshake]) -> None:
        if self._scheduler is None and metadata:  # It comes again after each wake-up.
            self._scheduler = SchedulerHalf(
                self._spec,
                self._model,
                self._kv_cache_manager,
                [*metadata.values()],
                self._tiers,
                open_recorder(self._vllm_config, self._spec, self._clock()),
                self._clock,
            )

    def on_new_request(self, request: Any) -> None:
        if self._scheduler:
            self._scheduler.add_request(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler is not None and self._scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.lookup(request, num_computed_tokens) if self._scheduler else 0
        return tokens, bool(tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> Any:
        return self._scheduler.hit_sources(request) if self._scheduler else {}

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            self._scheduler.allocated(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.plan_step(scheduler_output) if self._scheduler else NO_ORDERS

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler and (reports := connector_output.kv_connector_worker_meta):
            self._scheduler.record(reports)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Any]:
        if not self._scheduler:
            return False, None
        return False, self._scheduler.finish_request(request, has_blocks=any(block_ids))

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        return self.request_finished_all_groups(request, (block_ids,))

    def take_events(self) -> Iterable[Any]:
        # The last hook of a step, after vLLM's own frees.
        return self._scheduler.end_step() if self._scheduler else ()

    def get_kv_connector_stats(self) -> metrics.Stats | None:
        return self._scheduler.take_stats() if self._scheduler else None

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
        if self._model.idle_reason:
            return
        self._worker, self._handshake = start_worker(
            self._vllm_config,
            self._kv_cache_config,
            self._model,
            self._spec,
            self._tiers,
            kv_caches,
            self._clock,
        )
        if compat.outer_failure_policy(self) == "fail":
            logger.warning(
                "Inside MultiConnector, a failed KV load fails its request. Add "
                '"kv_load_failure_policy": "recompute" to the outer --kv-transfer-config.'
            )

    def get_handshake_metadata(self) -> Handshake | None:
        if self._worker:  # Only now, since pinning would break the capture of CUDA graphs.
            self._worker.start_pinning()
        return self._handshake

    def handle_preemptions(self, kv_connector_metadata: Orders) -> None:
        # The first hook after vLLM's zeroing, so loads can overlap this step's forward pass.
        if self._worker and kv_connector_metadata is not NO_ORDERS:
            self._worker.start_loads(kv_connector_metadata)
            self._worker.start_tier_jobs(kv_connector_metadata)

    def wait_for_save(self) -> None:
        if self._worker and self._connector_metadata is not NO_ORDERS:
            orders = self._get_connector_metadata()
            self._worker.start_stores(orders)
            if orders.only_waits:
                self._worker.linger()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results() if self._worker else KVConnectorTransferResults()

    def build_connector_worker_meta(self) -> Reports | None:
        return self._worker.take_reports() if self._worker else None

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.drain()  # Sleep is about to unmap what a store may still be reading.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads have started in `handle_preemptions`."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its whole load."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Blocks are stored whole, in `wait_for_save`."""
