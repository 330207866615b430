"""Simulated time, and a handler whose copies read and write at any moment within it."""

import heapq
from itertools import count

from vllm_kv_offload_plugin import CopyResult, OffloadingSpec, TransferHandler

from .scenario import STEP_S, TRANSFER_TIMEOUT_S

NEVER = 1e6


class Timeline:
    def __init__(self):
        self.now = 0.0
        self._events = []
        self._serial = count()

    def at(self, delay, action):
        heapq.heappush(self._events, (self.now + delay, next(self._serial), action))

    def pass_time(self, seconds):
        self.now += seconds
        while self._events and self._events[0][0] <= self.now:
            heapq.heappop(self._events)[2]()


class SimulatedSpec(OffloadingSpec):
    def create_handler(self, pages, pool):
        return SimulatedHandler(pages, pool, self.settings.spec_options["world"])


class SimulatedHandler(TransferHandler):
    def __init__(self, pages, pool, world):
        super().__init__(pages, pool)
        self.world = world
        self.rank = world.starting.rank
        self.regions = [[region.numpy() for region in group] for group in pages.regions]
        self.frames = pool.frames.numpy()
        self.results = []

    def load(self, job_id, copies):
        self._submit(job_id, copies, "load")

    def store(self, job_id, copies):
        self._submit(job_id, copies, "store")

    def load_in_step(self, copies):
        self.world.reached["load within its step"] += 1
        if self.world.fate("load", self.rank) is None:
            return super().load_in_step(copies)
        for region in self.regions[copies[0].group]:
            region[copies[0].block_ids[0]] = 0xEE
        raise RuntimeError("simulated")

    def poll(self):
        results, self.results = self.results, []
        return results

    def _submit(self, job_id, copies, direction):
        world = self.world
        blocks = [
            (group, block, list(frames[n * size : (n + 1) * size]))
            for group, block_ids, frames in copies
            for size in [self.pool.block_frames[group]]
            for n, block in enumerate(block_ids)
        ]
        if not world.started:  # The proof at start.
            for block in blocks:
                self._write(direction, *block, self._read(direction, *block))
            self.results.append(CopyResult(job_id, 0.0))
            return
        assert all(block for _, block, _ in blocks), "the null block was copied"
        fate = world.fate(direction, self.rank)
        if fate == "refuse":
            raise RuntimeError("simulated")
        rng, timeline = world.rng, world.timeline
        duration = {"late": TRANSFER_TIMEOUT_S * rng.uniform(1.2, 3), "never": NEVER}.get(
            fate, rng.random() * world.s.copy_steps * STEP_S
        )
        damaged = rng.choice(blocks) if fate == "fail" else None
        for block in blocks:
            # Even a copy that never ends does some of its work, at the worst of times.
            window = 4 * TRANSFER_TIMEOUT_S if fate == "never" else duration
            read_at, write_at = sorted((rng.random() * window, rng.random() * window))
            self._schedule(direction, block, read_at, write_at, fate, block is damaged)
        result = CopyResult(job_id, duration, "simulated" if damaged else None)
        timeline.at(duration, lambda: self.results.append(result))
        world.moved_blocks[direction] += len(blocks)

    def _schedule(self, direction, block, read_at, write_at, fate, damaged):
        in_transit = []

        def read():
            if direction == "store" and fate not in ("late", "never"):
                assert self.world.ranks[self.rank].device.mapped, "a copy read a sleeping cache"
            data = self._read(direction, *block)
            in_transit.append(~data if damaged else data)

        self.world.timeline.at(read_at, read)
        self.world.timeline.at(write_at, lambda: self._write(direction, *block, in_transit[0]))

    def _read(self, direction, group, block, frames):
        data = self.frames[frames].ravel()
        if direction == "store":
            offset = 0
            for region in self.regions[group]:
                data[offset : offset + region.shape[1]] = region[block]
                offset += region.shape[1]
        return data

    def _write(self, direction, group, block, frames, data):
        if direction == "store":
            self.frames[frames] = data.reshape(len(frames), -1)
            return
        offset = 0
        for region in self.regions[group]:
            region[block] = data[offset : offset + region.shape[1]]
            offset += region.shape[1]
