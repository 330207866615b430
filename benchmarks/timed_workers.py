"""Stand-ins for each connector's workers. They report on a copy after its modelled time."""

import math
from collections import deque
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.simple_kv_offload.metadata import INVALID_JOB_ID, SimpleCPUOffloadWorkerMetadata

from vllm_kv_offload_plugin.planner.workers import Channel, Workers

OURS, EAGER, LAZY = "KVOffloadConnector", "OffloadingConnector", "SimpleCPUOffloadConnector"


class TimedWorkers:
    """Those of an engine without a connector."""

    @property
    def next_end(self) -> float:
        """When the next job ends."""
        return math.inf

    def run(self, orders: Any, now: float, forward_s: float) -> tuple[float, Any]:
        """Returns when the step ends, and the `KVConnectorOutput` that it ends with."""
        return now + forward_s, None


class OurWorkers(TimedWorkers):
    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    @property
    def next_end(self) -> float:
        return self._workers.next_end

    def run(self, orders: Any, now: float, forward_s: float) -> tuple[float, Any]:
        end = self._workers.start(orders, now, forward_s)
        reports, loads = self._workers.take_ended(end)
        return end, KVConnectorOutput(finished_recving=set(loads), kv_connector_worker_meta=reports)


class _Copies:
    """In one direction, in the order in which they end."""

    def __init__(self, blocks_a_second: float) -> None:
        self._channel = Channel(blocks_a_second)
        self.jobs: deque[tuple[float, Any]] = deque()

    def start(self, job: Any, blocks: int, now: float) -> None:
        self.jobs.append((self._channel.carry(blocks, now), job))

    def take_ended(self, now: float) -> list[Any]:
        ended = []
        while self.jobs and self.jobs[0][0] <= now:
            ended.append(self.jobs.popleft()[1])
        return ended


class _VllmWorkers(TimedWorkers):
    def __init__(self, blocks_a_second: float) -> None:
        self._loads, self._stores = _Copies(blocks_a_second), _Copies(blocks_a_second)

    @property
    def next_end(self) -> float:
        return min((c.jobs[0][0] for c in (self._loads, self._stores) if c.jobs), default=math.inf)


class EagerWorkers(_VllmWorkers):
    def run(self, orders: Any, now: float, forward_s: float) -> tuple[float, Any]:
        if orders.jobs_to_flush:
            now = max(
                [now, *(end for end, job in self._stores.jobs if job in orders.jobs_to_flush)]
            )
        for job_id, job in orders.load_jobs.items():
            self._loads.start((job_id, job), len(job.dst_spec.block_ids), now)
        end = now + forward_s
        for job_id, job in orders.store_jobs.items():
            self._stores.start(job_id, len(job.src_spec.block_ids), end)
        loads = dict(self._loads.take_ended(end))
        done = dict.fromkeys([*loads, *self._stores.take_ended(end)], 1)
        return end, KVConnectorOutput(
            finished_recving={job.req_id for job in loads.values() if not job.sync},
            kv_connector_worker_meta=OffloadingWorkerMetadata(done) if done else None,
        )


class LazyWorkers(_VllmWorkers):
    def run(self, orders: Any, now: float, forward_s: float) -> tuple[float, Any]:
        if orders.need_flush:
            now = max([now, *(end for end, _ in (*self._loads.jobs, *self._stores.jobs))])
        if orders.load_event != INVALID_JOB_ID:
            loaders = orders.load_event_to_reqs[orders.load_event]
            self._loads.start(loaders, len(orders.load_gpu_blocks), now)
        end = now + forward_s
        if orders.store_event != INVALID_JOB_ID:
            self._stores.start(orders.store_event, len(orders.store_gpu_blocks), end)
        stored = dict.fromkeys(self._stores.take_ended(end), 1)
        return end, KVConnectorOutput(
            finished_recving={name for names in self._loads.take_ended(end) for name in names},
            kv_connector_worker_meta=SimpleCPUOffloadWorkerMetadata(stored) if stored else None,
        )


def vllm_workers(connector: str | None, blocks_a_second: float) -> TimedWorkers:
    if connector is None:
        return TimedWorkers()
    return {EAGER: EagerWorkers, LAZY: LazyWorkers}[connector](blocks_a_second)
