"""vLLM's own scheduler, set up for a real model on an H100, with stand-ins for the workers.

Each connector's scheduler half runs unchanged. Its copies move nothing. Unless they are given a
rate, they end within their step.
"""

from tests.layouts.build import for_scheduler  # isort: skip

import copy
import tempfile
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import count
from types import SimpleNamespace
from typing import Any

from vllm.config import KVTransferConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from tests.layouts.cases import Recipe
from vllm_kv_offload_plugin.cache.budget import plan_pools
from vllm_kv_offload_plugin.cli.plan import DEFAULT_STEP_TOKENS
from vllm_kv_offload_plugin.planner.workers import Rates, Workers
from vllm_kv_offload_plugin.vllm.registration import register

from .timed_workers import EAGER, LAZY, OURS, OurWorkers, vllm_workers

__all__ = ["EAGER", "LAZY", "MODELS", "OURS", "SchedulerOnly", "disk", "plan_of", "prefix_hash"]

# Large blocks keep a replay short, and are no larger than a window.
MODELS = {
    "llama": Recipe("llama-3.1-8b", block_size=512),
    "qwen3.5": Recipe("qwen3.5-27b"),
    "gpt-oss": Recipe("gpt-oss-120b", block_size=128),
    "gemma": Recipe("gemma-3-27b", block_size=512),
}
_LONGEST_REQUEST = 1 << 20
_NO_GRAMMARS = SimpleNamespace(
    accept_tokens=lambda request, tokens: True, should_advance=lambda *args, **kwargs: False
)
_AT_ONCE = Rates()

HashOf = Callable[[int], bytes]
"""Gives the hash of a request's first so many tokens."""

plan_of = cache(for_scheduler)


def disk(access_mode: str = "readwrite") -> dict[str, Any]:
    """Settings for a tier that the stand-in workers answer for. Its folder is never opened."""
    tier = {"type": "fs", "root_dir": tempfile.gettempdir(), "access_mode": access_mode}
    return {"secondary_tiers": [tier]}


def prefix_hash(blocks: Sequence[int], number: int, block_tokens: int, tokens: int) -> bytes:
    """Text beyond a trace's last full block is the request's own."""
    position = (tokens - 1) // block_tokens
    return b"%16d%16d" % (blocks[position] if position < len(blocks) else -1 - number, tokens)


class SchedulerOnly:
    def __init__(
        self,
        recipe: Recipe,
        connector: str | None,
        device_tokens: int,
        ram_tokens: int,
        max_running: int = 1,
        *,
        step_tokens: int = DEFAULT_STEP_TOKENS,
        scheduling: Mapping[str, Any] = {},
        rates: Rates = _AT_ONCE,
        **settings: Any,
    ) -> None:
        """Sizes and rates are in tokens of full attention's KV, without any window or state."""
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
            max_num_batched_tokens=step_tokens,
            max_num_scheduled_tokens=step_tokens,
            **scheduling,
        )
        config.kv_transfer_config = connector and KVTransferConfig(
            kv_connector=connector,
            kv_role="kv_both",
            kv_connector_extra_config={"cpu_bytes_to_use": self.ram_bytes} | settings,
        )
        block_size, self._hash_tokens = resolve_kv_cache_block_sizes(kv_config, config)
        self.scheduler = Scheduler(config, kv_config, _NO_GRAMMARS, block_size, self._hash_tokens)
        self.now = 0.0
        self._ids = count()
        if connector == OURS:
            in_bytes = Rates(*(rate * token_blocks * page_bytes for rate in rates))
            self.workers = self._shake_hands([group.page_size_bytes for group in groups], in_bytes)
        else:
            self.workers = vllm_workers(connector, rates.copy * token_blocks)

    def _shake_hands(self, block_bytes: Sequence[int], rates: Rates) -> OurWorkers:
        connector = self.scheduler.connector
        connector._clock = lambda: self.now
        layout = connector._model.layout
        workers = Workers(layout, plan_pools(self.ram_bytes, [block_bytes], layout), rates)
        connector.set_xfer_handshake_metadata_pp_aware({(0, 0): workers.handshake})
        return OurWorkers(workers)

    def add(self, tokens: int, hash_of: HashOf, output_tokens: int = 1, **params: Any) -> Request:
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
        request = Request(name, array("i", [1]) * tokens, sampling, None, block_hasher=new_hashes)
        self.scheduler.add_request(request)
        return request

    def step(self, forward_s: Callable[[Any], float] = lambda step: 0) -> int:
        """Returns the tokens that hit, of the requests that it has started."""
        scheduler = self.scheduler
        step = scheduler.schedule()
        ids = list(step.num_scheduled_tokens)
        sampled = [[] if scheduler.requests[i].is_prefill_chunk else [1] for i in ids]
        output = ModelRunnerOutput(ids, sampled_token_ids=sampled)
        orders = step.kv_connector_metadata
        self.now, output.kv_connector_output = self.workers.run(orders, self.now, forward_s(step))
        scheduler.update_from_output(step, output)
        return sum(new.num_computed_tokens for new in step.scheduled_new_reqs)


def _changed(config: Any, **values: Any) -> Any:
    config = copy.copy(config)
    vars(config).update(values)
    return config
