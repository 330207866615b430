"""vLLM's `SimpleCPUOffloadConnector` without its copies, which need CUDA. Only its hits count."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import simple_cpu_offload_connector as simple
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.simple_kv_offload.metadata import INVALID_JOB_ID, SimpleCPUOffloadWorkerMetadata


def all_done(orders: Any) -> KVConnectorOutput:
    """What its workers would report, if their copies ended at once."""
    stored = {orders.store_event: 1} if orders.store_event != INVALID_JOB_ID else {}
    return KVConnectorOutput(
        finished_recving=set(orders.load_event_to_reqs.get(orders.load_event, ())),
        kv_connector_worker_meta=SimpleCPUOffloadWorkerMetadata(stored) if stored else None,
    )


class WithoutCopies(simple.SimpleCPUOffloadConnector):
    def register_kv_caches(self, kv_caches: Any) -> None:
        self.worker_handler = None
        self._unreported = KVConnectorOutput()

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._unreported = all_done(connector_metadata)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        loaded, self._unreported.finished_recving = self._unreported.finished_recving, None
        return None, loaded

    def build_connector_worker_meta(self) -> Any:
        stored = self._unreported.kv_connector_worker_meta
        self._unreported.kv_connector_worker_meta = None
        return stored
