"""Tiers in a dict, whose jobs run at any moment of simulated time, and go wrong."""

import threading
from concurrent.futures import Future
from typing import Any

from vllm_kv_offload_plugin import Tier, TierSettings

from .copies import NEVER
from .scenario import STEP_S, TRANSFER_TIMEOUT_S


class SimulatedSettings(TierSettings):
    world: Any
    position: int
    tokens: int = 0
    reads_parts: bool = True


class SimulatedTier(Tier):
    Settings = SimulatedSettings

    def __init__(self, settings):
        super().__init__(settings)
        self.record_tokens = settings.tokens
        self.world = settings.world
        self.store = self.world.stores[settings.position]

    def _call(self, name, count):
        self.world.tier_calls.append((name, count))
        if self.world.tier_fate == "refuse":
            raise ConnectionError("simulated")

    def contains(self, keys):
        self._call("contains", len(keys))
        if self.world.tier_fate == "fail":
            raise ConnectionResetError("simulated")
        return [key in self.store for key in keys]

    def refresh(self, records):
        self._call("refresh", len(records))
        return [record.key in self.store for record in records]

    def read(self, records):
        self._call("read", sum(record.size for record in records))
        if self.world.tier_fate == "fail":  # Part of it has arrived.
            records[0].buffers[0][:] = 0xEE
            raise ConnectionResetError("simulated")
        return [r.fill(self.store[r.key]) if r.key in self.store else None for r in records]

    def read_start(self, record, size):
        if not self.settings.reads_parts or self.world.tier_fate == "fail":
            return super().read_start(record, size)
        self._call("read", record.size)
        if value := self.store.get(record.key):
            record.fill(value[: record.size].ljust(record.size, b"?"))
        return value is not None

    def write(self, records):
        self._call("write", len(records))
        if self.world.tier_fate == "fail":  # A tier that does not publish atomically.
            self.store[records[0].key] = records[0].to_bytes()[:70]
            raise ConnectionResetError("simulated")
        self.store.update((record.key, record.to_bytes()) for record in records)
        return len(records)

    def delete(self, keys):
        for key in keys:
            self.store.pop(key, None)


def damage(rng, store):
    if len(store) < 2:
        return
    key, other = rng.sample(list(store), 2)
    value = store.pop(key)
    middle = rng.randrange(len(value) + 1)
    damaged = rng.choice(
        [
            None,
            value[:middle],
            store[other],
            value + b"x",
            value[:middle] + b"!" + value[middle + 1 :],
        ]
    )
    if damaged is not None:
        store[key] = damaged


class SimulatedThreads:
    """A job starts soon. What it asks of the tier, and its end, may come much later."""

    def __init__(self, world, lane):
        self.world, self.lane = world, lane

    def submit(self, function):
        world, future = self.world, Future()
        if not world.started:
            future.set_result(function())
            return future
        fate = world.fate(self.lane, None)
        delay = world.rng.random() * world.s.tier_steps * STEP_S
        stall = {"late": TRANSFER_TIMEOUT_S * world.rng.uniform(1.2, 3), "never": NEVER}.get(fate)
        if stall:
            world.timeline.at(delay, lambda: self._run_stalled(function, future, stall))
        else:
            world.timeline.at(delay, lambda: self._run(function, future, fate))
        return future

    def _run(self, function, future, fate=None):
        if future.set_running_or_notify_cancel():
            self.world.tier_fate = fate
            try:
                future.set_result(function())
            except OSError as error:
                future.set_exception(error)
            self.world.tier_fate = None

    def _run_stalled(self, function, future, stall):
        """Stops inside its first call to the tier, and goes on from there much later.

        The thread only holds that call's place: it and the simulation never run at once.
        """
        world = self.world
        paused, resume = threading.Event(), threading.Event()

        class Gate(list):
            def append(self, call):
                paused.set()
                resume.wait()

        def run():
            try:
                self._run(function, future)
            finally:
                paused.set()

        thread = threading.Thread(target=run, daemon=True)
        calls, world.tier_calls = world.tier_calls, Gate()
        thread.start()
        paused.wait()
        world.tier_calls = calls
        world.timeline.at(stall, lambda: (resume.set(), thread.join()))

    def close(self):
        pass
