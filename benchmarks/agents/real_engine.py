"""The loop's real engine: vLLM on a CPU, with a model of one layer and no attention.

Its workers copy for real, and our disk is a real one, but the scheduler hears of each job only when
it would have ended beside the modelled GPU.
"""

import copy
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from heapq import heappush
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group

from tests.engine.harness import engine, prompt, transfer_config
from vllm_kv_offload_plugin.connector import KVOffloadConnector
from vllm_kv_offload_plugin.jobs import JobEnd, Report
from vllm_kv_offload_plugin.messages import Orders
from vllm_kv_offload_plugin.planner.workers import Rates, Workers
from vllm_kv_offload_plugin.storage.work import TierDetail
from vllm_kv_offload_plugin.tiering.tasks import TierOrder

from .. import engines
from ..engines import ONE_LAYER_BLOCK_BYTES
from ..timed_workers import EAGER, LAZY, OURS, OurWorkers, vllm_workers
from . import gpu
from .loop import MOST_RUNNING, SCALE, Setup
from .traffic import BLOCK_TOKENS

_CONFIGS = {OURS: transfer_config, EAGER: engines.built_in, LAZY: engines.lazy}
_TOKEN_BYTES = ONE_LAYER_BLOCK_BYTES // BLOCK_TOKENS
"""What a token of the real model takes here."""
_POLL_S, _LONGEST_JOB_S = 0.0001, 120


class _RealWorkers(Workers):
    """Takes the results from the engine's own worker, and only their times from the model."""

    def __init__(self, rates: Rates) -> None:
        self._connector = connector = get_kv_transfer_group()
        super().__init__(connector._model.layout, connector.get_handshake_metadata().plan, rates)
        self._reports: dict[int, Report] = {}

    def await_all(self, orders: Orders, output: Any) -> None:
        ordered = {order.job_id for order in (*orders.loads, *orders.stores, *orders.tier_orders)}
        reports = output and output.kv_connector_worker_meta
        deadline = time.monotonic() + _LONGEST_JOB_S
        self._reports.clear()
        while True:
            for report in reports.reports if reports else ():
                assert report.end is JobEnd.DONE, report
                if report.job_id in ordered:
                    self._reports[report.job_id] = report
                else:  # A check of the weights, which takes no modelled time.
                    heappush(self._jobs, (-math.inf, report, None))
            if len(self._reports) == len(ordered):
                return
            assert time.monotonic() < deadline, "a job has not ended"
            time.sleep(_POLL_S)
            self._connector.get_transfer_results(set())
            reports = self._connector.build_connector_worker_meta()

    def _ask_disk(self, order: TierOrder) -> TierDetail:
        return self._reports[order.job_id].detail


class _Engine:
    prompt_scale = SCALE

    def __init__(self) -> None:
        self.now = 0.0
        self._numbers = count()
        self._block_of = cache(partial(prompt, engines.BLOCK_TOKENS))

    def attach(self, core: Any, setup: Setup) -> None:
        self._core, self.scheduler = core, core.engine_core.engine_core.scheduler
        self._update = self.scheduler.update_from_output
        self._real = None
        if setup.connector == OURS:
            disk = (setup.disk_rate or math.inf) * _TOKEN_BYTES
            self._real = _RealWorkers(Rates(setup.copy_rate * _TOKEN_BYTES, disk, disk))
            self.workers = OurWorkers(self._real)
        else:
            self.workers = vllm_workers(setup.connector, setup.copy_rate / BLOCK_TOKENS)

    def submit(self, blocks: Sequence[int], tokens: int, output_tokens: int) -> Any:
        name = str(next(self._numbers))
        text = [token for block in blocks for token in self._block_of(block)]
        text += prompt(tokens - len(text), f"request {name}")
        sampling = SamplingParams(
            temperature=0, max_tokens=output_tokens, ignore_eos=True, detokenize=False
        )
        self._core.add_request(name, {"prompt_token_ids": text}, sampling)
        return next(reversed(self.scheduler.requests.values()))

    def step(self, forward_s: Callable[[Any], float]) -> None:
        self.scheduler.update_from_output = partial(self._end_step, forward_s)
        self._core.step()

    def _end_step(self, forward_s: Callable[[Any], float], step: Any, output: Any) -> Any:
        orders, output = step.kv_connector_metadata, copy.copy(output)  # An empty one is shared.
        if self._real:
            self._real.await_all(orders, output.kv_connector_output)
        self.now, output.kv_connector_output = self.workers.run(orders, self.now, forward_s(step))
        return self._update(step, output)


def prepare(models: Iterable[str], folder: Path) -> None:
    """Does what all runs share, before they fork."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    engines.one_layer_model(folder)


@contextmanager
def start(setup: Setup, folder: Path) -> Iterator[_Engine]:
    settings = {"cpu_bytes_to_use": setup.ram_tokens // BLOCK_TOKENS * ONE_LAYER_BLOCK_BYTES}
    if setup.disk_rate:
        settings["secondary_tiers"] = [{"type": "fs", "root_dir": tempfile.mkdtemp(dir=folder)}]
    config = bool(setup.connector) and _CONFIGS[setup.connector](**settings | dict(setup.settings))
    device_blocks = gpu.DEVICE_TOKENS // BLOCK_TOKENS + 1  # vLLM keeps one as a placeholder.
    args = {
        "max_model_len": gpu.DEVICE_TOKENS // SCALE // 2,
        "kv_cache_memory_bytes": device_blocks * ONE_LAYER_BLOCK_BYTES,
        "max_num_batched_tokens": gpu.STEP_TOKENS // SCALE,
        "max_num_seqs": MOST_RUNNING,
        "async_scheduling": False,
    }
    modelled = _Engine()
    with (
        mock.patch.object(KVOffloadConnector, "_clock", staticmethod(lambda: modelled.now)),
        engine(folder / "one-layer", config, **args, **setup.scheduling) as running,
    ):
        engines.switch_attention_off()
        modelled.attach(running.llm.llm_engine, setup)
        yield modelled
