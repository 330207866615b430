"""Calls the real scheduler half as vLLM's scheduler does, and runs one request at a time."""

from collections import deque
from dataclasses import dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any

from ..scheduler.half import SchedulerHalf
from .device import Device
from .workers import Workers

Status = Enum("Status", "WAITING RUNNING FINISHED")


@dataclass(eq=False)
class Request:
    """A plain prompt of the trace, with an answer of one token."""

    request_id: str
    block_hashes: list[bytes]
    num_prompt_tokens: int
    num_tokens: int
    status = Status.WAITING
    max_tokens = 1
    num_computed_tokens = num_in_flight_tokens = num_output_tokens = shared_prefix_boundary = 0
    kv_transfer_params = kv_hints = session_id = lora_request = cache_salt = prompt_embeds = None
    resumable = skip_reading_external_kv = False
    mm_features = all_token_ids = ()


_NOTHING_ELSE = {
    "scheduled_cached_reqs": SimpleNamespace(req_ids=[], num_computed_tokens=[]),
    "scheduled_spec_decode_tokens": {},
    "preempted_req_ids": None,
    "kv_connector_block_state": SimpleNamespace(boundary_state_offloads={}),
}


class Engine:
    def __init__(
        self, half: SchedulerHalf, device: Device, workers: Workers, step_tokens: int
    ) -> None:
        self._half, self._device, self._workers = half, device, workers
        self._step_tokens = step_tokens
        self._waiting: deque[Any] = deque()
        self._loading: dict[str, Any] = {}
        self._loaded: deque[Any] = deque()
        self._running: Any = None
        self.finished = self.hit_tokens = 0

    @property
    def has_jobs(self) -> bool:
        return self._half.is_busy

    def add(self, request: Any) -> None:
        self._waiting.append(request)
        self._half.add_request(request)

    def step(self, now: float) -> bool:
        """Returns whether it has computed anything, or a job has ended."""
        half, new = self._half, []
        if not self._running and (started := self._start()):
            self._running, started.status = started, Status.RUNNING
            self.hit_tokens += (hit := started.num_computed_tokens)
            new.append(SimpleNamespace(req_id=started.request_id, num_computed_tokens=hit))
        scheduled, tokens = {}, 0
        if request := self._running:
            start, stop = request.num_computed_tokens, self._allocate_step(request)
            self._device.cache(request, start, stop)
            scheduled[request.request_id] = tokens = stop - start
        step: Any = SimpleNamespace(
            scheduled_new_reqs=new,
            num_scheduled_tokens=scheduled,
            total_num_scheduled_tokens=tokens,
            **_NOTHING_ELSE,
        )
        self._workers.start(half.plan_step(step), now)
        if request:
            self._computed(request, tokens)
        reports, loads = self._workers.take_ended(now)
        if reports:
            half.record(reports)
        self._loaded += map(self._loading.pop, loads)
        half.end_step()
        return bool(request or reports)

    def _allocate_step(self, request: Any) -> int:
        stop: int = min(request.num_computed_tokens + self._step_tokens, request.num_tokens)
        self._device.allocate(request, stop)
        return stop

    def _computed(self, request: Any, tokens: int) -> None:
        request.num_computed_tokens += tokens
        if request.num_computed_tokens == request.num_tokens:
            request.status, self._running = Status.FINISHED, None
            self._half.finish_request(request, has_blocks=True)
            self._device.free(request)
            self.finished += 1

    def _start(self) -> Any:
        """A request that loads, or is deferred, is not running yet. So the next one is tried."""
        half, device, deferred, started = self._half, self._device, [], None
        if self._loaded:
            started = self._loaded.popleft()
            device.cache(started, 0, started.num_computed_tokens)
            half.allocated(started, device.get_blocks(started.request_id), 0)
        while self._waiting and not started:
            request = self._waiting[0]
            on_device = device.get_num_cached_tokens(request)
            to_load, is_async = half.lookup(request, on_device)
            if to_load is None:
                deferred.append(self._waiting.popleft())
                continue
            needed = sum(map(device.lacking, [request, *self._loading.values()]))
            if needed > device.block_pool.get_num_free_blocks():
                break
            self._waiting.popleft().num_computed_tokens = on_device + to_load
            if is_async:
                device.allocate(request, on_device + to_load)
                self._loading[request.request_id] = request
            else:
                self._allocate_step(started := request)
            half.allocated(request, device.get_blocks(request.request_id), to_load)
        self._waiting.extendleft(reversed(deferred))
        return started
