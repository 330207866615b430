"""Replays a trace through the scheduler half, with stand-ins for vLLM and for the workers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ..cache.budget import PoolPlan, plan_pools
from ..cache.groups import Kind, KVLayout
from ..cache.sizes import KVSizes
from ..config import Settings
from ..errors import UsageError
from ..logs import logger
from ..scheduler.half import SchedulerHalf
from ..sizes import format_size
from ..spec import OffloadingSpec
from ..storage import create_tiers
from ..vllm.model import Model
from .device import Device
from .engine import Engine, Request
from .trace import Trace
from .workers import Rates, Workers

_MOST_FRAMES = 50_000_000
_DEFERRAL_S = 0.1
_DISK = {"type": "fs", "root_dir": "."}  # The workers' stand-in answers for it, and opens nothing.


class Result(NamedTuple):
    hit_blocks: int
    written_bytes: int
    """From the device."""


class Replay:
    def __init__(
        self,
        trace: Trace,
        sizes: KVSizes,
        device_blocks: int,
        waiting: int,
        step_tokens: int,
        disk_rate: float | None = None,
    ) -> None:
        """`sizes` are in chunks of the trace's blocks. A device of 0 blocks caches nothing."""
        self._trace, self._sizes, self._waiting = trace, sizes, waiting
        longest = max(len(request.blocks) for request in trace.requests) + 1
        self._has_cache = device_blocks > 0
        self._device_blocks = min(device_blocks, trace.unique_blocks + longest) or longest
        self._step_tokens = step_tokens if device_blocks else longest * trace.block_tokens
        self._model = _model_of(sizes.layout, longest * trace.block_tokens)
        self._hashes = [number.to_bytes(8) for number in range(trace.unique_blocks)]
        self._now = 0.0
        self._rates = Rates(read=disk_rate, write=disk_rate) if disk_rate else Rates()

    def run(
        self, ram_bytes: int, settings: dict[str, Any], disk_bytes: int, tick: Callable[[], object]
    ) -> Result:
        """`tick` is called for each request."""
        layout = self._model.layout
        spec = OffloadingSpec(
            Settings.model_construct(cpu_bytes_to_use=ram_bytes, **settings), layout
        )
        device = Device(layout, self._device_blocks, self._has_cache)
        workers = Workers(layout, self._plan(ram_bytes), self._rates, disk_bytes)
        tiers, self._now = create_tiers([_DISK] if disk_bytes else []), 0.0
        half = SchedulerHalf(
            spec, self._model, device, [workers.handshake], tiers, None, lambda: self._now
        )
        engine = Engine(half, device, workers, self._step_tokens)
        logger.disabled = True  # Its advice is for an engine's operator.
        try:
            self._serve(engine, workers, tick)
        finally:
            logger.disabled = False
        return Result(engine.hit_tokens // layout.chunk_tokens, workers.stored_bytes)

    def device_hits(self) -> int:
        """The blocks that hit in vLLM's own cache, with nothing behind it."""
        settings = {"eviction_policy": "lru", "spill": False, "access_mode": "read"}
        return self.run(1, settings, 0, lambda: None).hit_blocks if self._has_cache else 0

    def _serve(self, engine: Engine, workers: Workers, tick: Callable[[], object]) -> None:
        """So many later requests wait while one runs. Each takes until the next arrival."""
        requests, size = self._trace.requests, self._trace.block_tokens
        for number, (_, tokens, blocks) in enumerate(requests, 1):
            hashes = [self._hashes[block] for block in blocks[: self._device_blocks - 1]]
            # The last token is always computed, and must not cost a block that could hit.
            tokens = len(hashes) * size + max(tokens % size, 1)
            self._now = max(self._now, requests[engine.finished].seconds)
            engine.add(Request(str(number), hashes, tokens, tokens))
            while number - engine.finished > self._waiting * (number < len(requests)):
                self._now = max(self._now, requests[engine.finished].seconds)
                if not engine.step(self._now):
                    self._now = min(self._now + _DEFERRAL_S, workers.next_end)
            next_arrival = requests[min(number, len(requests) - 1)].seconds
            while number == engine.finished and engine.has_jobs:
                if not engine.step(self._now):
                    if workers.next_end > next_arrival:
                        break
                    self._now = workers.next_end
            tick()

    def _plan(self, ram_bytes: int) -> PoolPlan:
        """RAM beyond what holds the whole trace is left out."""
        layout, block_bytes = self._sizes.layout, self._sizes.block_bytes
        plan = plan_pools(1 << 62, [block_bytes], layout)
        frame_bytes = plan.frame_bytes[0] if len(block_bytes) > 1 else block_bytes[0]
        groups = zip(layout.groups, plan.block_frames, strict=True)
        chunk_frames = sum(n * layout.chunk_tokens // group.block_tokens for group, n in groups)
        frames = min(ram_bytes // frame_bytes, self._trace.unique_blocks * chunk_frames)
        if frames > _MOST_FRAMES:
            raise UsageError(
                f"{format_size(ram_bytes)} is too large to replay. Give a smaller size."
            )
        return PoolPlan(max(frames, 1), plan.block_frames, (frame_bytes,))


def _model_of(layout: KVLayout, max_tokens: int) -> Model:
    """A Mamba state becomes a window of one block: the same in RAM, and simpler on the device."""
    groups = tuple(
        replace(g, kind=Kind.SLIDING_WINDOW, span_tokens=1) if g.kind is Kind.MAMBA else g
        for g in layout.groups
    )
    return Model(
        KVLayout(groups, layout.chunk_tokens),
        vllm_group_ids=tuple(range(len(groups))),
        layer_names=(),
        event_labels=(),
        hash_tokens=layout.chunk_tokens,
        max_tokens=max_tokens,
        prompt_state_tokens=0,
        resumes_inside_blocks=False,
        has_tails=False,
        prompt_only=False,
        has_gaps=False,
        states_lag=False,
        step_tokens=1,
        has_priorities=False,
        may_load_in_step=False,
        idle_reason=None,
    )
