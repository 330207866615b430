"""vLLM's own scheduler, set up for a real model on an H100, with workers that take no time.

Each connector's scheduler half runs unchanged. Its copies move nothing, and end within their step.
"""

from tests.layouts.build import for_scheduler  # isort: skip

import copy
import tempfile
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from types import SimpleNamespace
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.sampling_params import SamplingParams
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request

from tests.layouts.cases import Recipe
from vllm_kv_offload_plugin.cache.budget import plan_pools
from vllm_kv_offload_plugin.cli.plan import DEFAULT_STEP_TOKENS
from vllm_kv_offload_plugin.planner.workers import Rates, Workers
from vllm_kv_offload_plugin.vllm.registration import register

from . import lazy

OURS, EAGER, LAZY = "KVOffloadConnector", "OffloadingConnector", "SimpleCPUOffloadConnector"
_LONGEST_REQUEST = 1 << 20
_NO_GRAMMARS = SimpleNamespace(
    accept_tokens=lambda request, tokens: True, should_advance=lambda *args, **kwargs: False
)

HashOf = Callable[[int], bytes]
"""Gives the hash of a request's first so many tokens."""

plan_of = cache(for_scheduler)


def disk(access_mode: str = "readwrite") -> dict[str, Any]:
    """Settings for a tier that the stand-in workers answer for. Its folder is never opened."""
    tier = {"type": "fs", "root_dir": tempfile.gettempdir(), "access_mode": access_mode}
    return {"secondary_tiers": [tier]}


def _eager_done(orders: Any) -> KVConnectorOutput:
    done = dict.fromkeys((*orders.load_jobs, *orders.store_jobs), 1)
    return KVConnectorOutput(
        finished_recving={job.req_id for job in orders.load_jobs.values() if not job.sync},
        kv_connector_worker_meta=OffloadingWorkerMetadata(done) if done else None,
    )


_WORKERS = {EAGER: _eager_done, LAZY: lazy.all_done}


class SchedulerOnly:
    def __init__(
        self,
        recipe: Recipe,
        connector: str,
        device_tokens: int,
        ram_tokens: int,
        max_running: int = 1,
        **settings: Any,
    ) -> None:
        """Sizes are in tokens of full attention's KV, without any window or state."""
        register()
        config, kv_config = map(copy.copy, plan_of(recipe))
        groups = kv_config.kv_cache_groups
        full = [g for g in groups if g.manager_cls is FullAttentionManager]
        token_blocks = sum(1 / group.block_size for group in full)
        page_bytes = max(group.page_size_bytes for group in groups)
        self.ram_bytes = int(ram_tokens * token_blocks) * page_bytes
        blocks = int(device_tokens * token_blocks) + 1  # vLLM keeps one as a placeholder.
        kv_config.kv_cache_tensors = copy.deepcopy(kv_config.kv_cache_tensors)
        for tensor in kv_config.kv_cache_tensors:
            tensor.size = tensor.size // kv_config.num_blocks * blocks
        kv_config.num_blocks = config.cache_config.num_gpu_blocks = blocks
        config.model_config.max_model_len = _LONGEST_REQUEST
        config.scheduler_config = _changed(
            config.scheduler_config,
            async_scheduling=False,
            max_num_seqs=max_running,
            max_num_batched_tokens=DEFAULT_STEP_TOKENS,
            max_num_scheduled_tokens=DEFAULT_STEP_TOKENS,
        )
        config.kv_transfer_config = KVTransferConfig(
            kv_connector=connector,
            kv_role="kv_both",
            kv_connector_extra_config={"cpu_bytes_to_use": self.ram_bytes} | settings,
        )
        block_size, self._hash_tokens = resolve_kv_cache_block_sizes(kv_config, config)
        self.scheduler = Scheduler(config, kv_config, _NO_GRAMMARS, block_size, self._hash_tokens)
        self.now = 0.0
        self._ids = count()
        self._done = _WORKERS.get(connector, self._ours_done)
        if connector == OURS:
            self._shake_hands([group.page_size_bytes for group in groups])

    def _shake_hands(self, block_bytes: Sequence[int]) -> None:
        connector = self.scheduler.connector
        connector._clock = lambda: self.now
        plan = plan_pools(self.ram_bytes, [block_bytes], connector._model.layout)
        self._workers = Workers(connector._model.layout, plan, Rates())
        connector.set_xfer_handshake_metadata_pp_aware({(0, 0): self._workers.handshake})

    def _ours_done(self, orders: Any) -> KVConnectorOutput:
        reports, loads = self._workers.take_ended(self._workers.start(orders, self.now))
        return KVConnectorOutput(finished_recving=set(loads), kv_connector_worker_meta=reports)

    def add(self, tokens: int, hash_of: HashOf, output_tokens: int = 1, **params: Any) -> None:
        size = self._hash_tokens

        def new_hashes(request: Request) -> list[bytes]:
            first = (len(request.block_hashes) + 1) * size
            return list(map(hash_of, range(first, request.num_tokens + 1, size)))

        sampling = SamplingParams(
            max_tokens=output_tokens,
            ignore_eos=True,
            extra_args={"kv_transfer_params": params} if params else None,
        )
        name = str(next(self._ids))
        self.scheduler.add_request(
            Request(name, array("i", [1]) * tokens, sampling, None, block_hasher=new_hashes)
        )

    def step(self) -> int:
        """Returns the tokens that hit, of the requests that it has started."""
        scheduler = self.scheduler
        step = scheduler.schedule()
        ids = list(step.num_scheduled_tokens)
        sampled = [[] if scheduler.requests[i].is_prefill_chunk else [1] for i in ids]
        output = ModelRunnerOutput(ids, sampled_token_ids=sampled)
        output.kv_connector_output = self._done(step.kv_connector_metadata)
        scheduler.update_from_output(step, output)
        return sum(new.num_computed_tokens for new in step.scheduled_new_reqs)


def _changed(config: Any, **values: Any) -> Any:
    config = copy.copy(config)
    vars(config).update(values)
    return config
