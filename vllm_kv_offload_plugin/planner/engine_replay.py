"""Replays a trace through the cache's own code, behind the device's cache and a queue."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..cache.context import ReqContext
from ..cache.keys import Keys
from ..cache.parking import Parked
from ..cache.replay import Plan, Replay
from .device import Device
from .trace import Request, Trace


class _Arrival(NamedTuple):
    request: Request
    keys: Keys
    context: ReqContext


class _Started(NamedTuple):
    arrival: _Arrival
    hit: int
    held: int
    """How many of its blocks it has been given."""
    loaded: int
    plan: Plan


def replay_hits(
    trace: Trace, replay: Replay, device: Device, waiting: int, step_tokens: int
) -> Iterator[int]:
    """Each request's hit, on the device or in RAM. So many later ones wait while it runs."""
    engine, arrivals = _Engine(replay, device, step_tokens), iter(trace.requests)
    while True:
        for request in islice(arrivals, 1 + waiting - engine.unfinished):
            engine.add(request, is_foreseen=bool(waiting))
        if not engine.unfinished:
            return
        yield from engine.serve_one()


class _Engine:
    def __init__(self, replay: Replay, device: Device, step_tokens: int) -> None:
        self._replay, self._ram, self._device = replay, replay.ram, device
        self._step = max(step_tokens // replay.ram.layout.chunk_tokens, 1)
        self._waiting: deque[_Arrival] = deque()
        self._started: deque[_Started] = deque()

    @property
    def unfinished(self) -> int:
        return len(self._waiting) + len(self._started)

    @property
    def _loaded(self) -> int:
        return sum(started.loaded for started in self._started)

    def add(self, request: Request, is_foreseen: bool) -> None:
        keys = Keys.from_packed(request.blocks.tobytes(), request.blocks.itemsize)
        context = ReqContext("", prompt_tokens=request.tokens)
        self._waiting.append(_Arrival(request, keys, context))
        if is_foreseen:
            self._ram.expect(keys, len(keys), context)

    def serve_one(self) -> list[int]:
        """Returns the hits of the requests that start meanwhile."""
        hits = [] if self._started else self._start()
        self._run(self._started.popleft())
        return hits

    def _start(self) -> list[int]:
        """A request that loads is not running yet, so vLLM starts the next one in the same step."""
        replay, device, hits = self._replay, self._device, list[int]()
        self._ram.now = self._waiting[0].request.seconds
        wanted: list[int] = []
        while self._waiting:
            request, keys, context = self._waiting[0]
            wanted += request.blocks
            if hits and device.free_beside(wanted) < 0:
                break
            on_device = device.hit(request.blocks)
            hit = replay.hit(keys, context, on_device)
            # A load takes its blocks at once, and a prefill a step's at a time.
            held = hit if hit > on_device else hit + self._step
            plan = replay.plan(keys, context, hit)
            started = _Started(self._waiting.popleft(), hit, held, hit - on_device, plan)
            if device.size:
                device.allocate(request.blocks[:held])
            hits.append(hit)
            if hit == on_device:
                self._started.appendleft(started)
                break
            self._started.append(started)
        if device.size:
            self._ram.parking.note_demand(self._loaded, 0)
        return hits

    def _run(self, started: _Started) -> None:
        (request, keys, context), hit, held, _, plan = started
        replay, ram, device, blocks = self._replay, self._ram, self._device, request.blocks
        free = device.free_beside(blocks[held:])
        if device.size:
            for done in range(hit, len(blocks), self._step):
                ram.parking.note_demand(0, min(len(blocks) - done, self._step))
            if free < ram.parking.margin:
                ram.store_now(context, plan.admitted)
        if not ram.leave_to_device(context):
            replay.complete(replay.store(keys, context, plan), context)
        if device.size:
            self._spill_for(free + self._loaded)
            device.allocate(blocks[held:])
            device.free(blocks)
        if ram.spills and blocks:
            ram.park(keys, min(len(blocks), device.size), context, blocks)
        replay.finish(context)

    def _spill_for(self, free_blocks: int) -> None:
        parking = self._ram.parking
        while (lost := parking.oldest) and not self._device.holds(lost.cargo[lost.tip.end - 1]):
            self._spill(lost, parking.take_lost(lost))
        while surplus := parking.take_surplus(free_blocks):
            self._spill(*surplus)

    def _spill(self, parked: Parked, own: range) -> None:
        blocks: Sequence[int] = parked.cargo
        self._replay.spill(parked.keys, self._device.hit(blocks[: own.stop]), parked.context)
        self._device.drop_first(reversed(blocks[own.start : own.stop]))
