"""vLLM's `SimpleCPUOffloadConnector` without its copies, which need CUDA. Only its hits count."""

import math
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import simple_cpu_offload_connector as simple
from vllm.v1.outputs import KVConnectorOutput

from .timed_workers import LazyWorkers


class WithoutCopies(simple.SimpleCPUOffloadConnector):
    def register_kv_caches(self, kv_caches: Any) -> None:
        self.worker_handler = None
        self._workers = LazyWorkers(math.inf)
        self._unreported = KVConnectorOutput()

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        _, self._unreported = self._workers.run(connector_metadata, 0, 0)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str] | None]:
        loaded, self._unreported.finished_recving = self._unreported.finished_recving, None
        return None, loaded

    def build_connector_worker_meta(self) -> Any:
        stored = self._unreported.kv_connector_worker_meta
        self._unreported.kv_connector_worker_meta = None
        return stored
