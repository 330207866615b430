"""Replays a trace through the cache's own code, behind the device's cache and a queue."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

from ..cache.context import ReqContext
from ..cache.keys import Keys
from ..cache.parking import Parked, Parking
from ..cache.replay import Replay
from .device import Device
from .trace import Request, Trace

# vLLM's default for a server on a large GPU.
_STEP_TOKENS = 8192


def replay_hits(trace: Trace, replay: Replay, device: Device, waiting: int) -> Iterator[int]:
    """Each request's hit, on the device or in RAM. So many later ones wait while it runs."""
    arrivals = iter(trace.requests)
    queue: deque[tuple[Request, Keys, ReqContext]] = deque()
    while True:
        for request in islice(arrivals, 1 + waiting - len(queue)):
            keys = Keys.from_packed(request.blocks.tobytes(), request.blocks.itemsize)
            queue.append((request, keys, ReqContext("", prompt_tokens=request.tokens)))
            if waiting:
                replay.ram.expect(keys, len(keys), queue[-1][2])
        if not queue:
            return
        yield _serve(replay, device, *queue.popleft())


def _serve(
    replay: Replay, device: Device, request: Request, keys: Keys, context: ReqContext
) -> int:
    ram, blocks = replay.ram, request.blocks
    ram.now = request.seconds
    on_device = device.hit(blocks)
    hit = replay.hit(keys, context, on_device)
    plan = replay.plan(keys, context, hit)
    if device.size:
        _start(ram.parking, device, blocks, on_device, hit, _STEP_TOKENS // ram.layout.chunk_tokens)
        if device.size - len(blocks) < ram.parking.margin:
            ram.store_now(context, plan.admitted)
    if not ram.leave_to_device(context):
        replay.complete(replay.store(keys, context, plan), context)
    if device.size:
        _finish_prefill(replay, device, blocks)
    if ram.spills and blocks:
        ram.park(keys, min(len(blocks), device.size), context, blocks)
    replay.finish(context)
    return hit


def _start(
    parking: Parking, device: Device, blocks: Sequence[int], on_device: int, hit: int, step: int
) -> None:
    """A load takes its blocks at once. A prefill takes `step` at a time, with spills between."""
    step = max(step, 1)
    device.allocate(blocks[: hit if hit > on_device else hit + step])
    parking.note_demand(hit - on_device, 0)
    for done in range(hit, len(blocks), step):
        parking.note_demand(0, min(len(blocks) - done, step))


def _finish_prefill(replay: Replay, device: Device, blocks: Sequence[int]) -> None:
    parking = replay.ram.parking
    while (lost := parking.oldest) and not device.holds(lost.cargo[lost.tip.end - 1]):
        _spill(replay, device, lost, parking.take_lost(lost))
    while surplus := parking.take_surplus(device.size - len(blocks)):
        _spill(replay, device, *surplus)
    device.allocate(blocks)
    device.free()


def _spill(replay: Replay, device: Device, parked: Parked, own: range) -> None:
    replay.spill(parked.keys, device.hit(parked.cargo[: own.stop]), parked.context)
    device.drop_first(reversed(parked.cargo[own.start : own.stop]))
