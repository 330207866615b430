"""Replays a trace through the cache's own code, behind the device's cache and a queue."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

from ..cache.context import ReqContext
from ..cache.keys import Keys
from ..cache.replay import Replay
from .device import Device
from .trace import Request, Trace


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
    if not device.size:
        return replay.serve(keys, context, request.seconds)
    ram.now = request.seconds
    on_device = device.hit(blocks)
    hit = replay.hit(keys, context, on_device)
    free = device.allocate(blocks)
    ram.parking.note_demand(len(blocks) - on_device)
    replay.complete(replay.start(keys, context, is_tight=free < ram.parking.margin), context)
    device.free(blocks)
    if ram.spills and blocks:
        kept = ram.park(keys, min(len(blocks), device.size), context, blocks)
        device.drop_first(reversed(blocks[kept:]))
    replay.finish(context)
    while ram.parking.is_short(device.size):
        parked, own = ram.parking.take_oldest()
        replay.spill(parked.keys, device.hit(parked.cargo[: own.stop]), parked.context)
        device.drop_first(reversed(parked.cargo[own.start : own.stop]))
    return hit
