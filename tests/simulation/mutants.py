"""Takes each protection out in turn. The simulator must notice, or it proves nothing about it."""

import inspect
import textwrap
from contextlib import contextmanager
from typing import NamedTuple

from vllm_kv_offload_plugin import KVOffloadConnector
from vllm_kv_offload_plugin.cache import index, lookup
from vllm_kv_offload_plugin.cache.frames import FramePool
from vllm_kv_offload_plugin.cache.host_cache import HostCache
from vllm_kv_offload_plugin.connector.jobs import Ledger
from vllm_kv_offload_plugin.connector.loads import Loads, _LoadJob
from vllm_kv_offload_plugin.connector.pins import Pins
from vllm_kv_offload_plugin.connector.scheduler import SchedulerHalf
from vllm_kv_offload_plugin.connector.stores import Stores, _StoreJob
from vllm_kv_offload_plugin.connector.tiers.prefetch import _ReadJob
from vllm_kv_offload_plugin.connector.tiers.worker import TierWorker
from vllm_kv_offload_plugin.connector.worker import WorkerHalf
from vllm_kv_offload_plugin.storage import record

from .run import run_seed

_SEEDS_TRIED = 1500


class Mutant(NamedTuple):
    function: object
    old: str
    new: str
    first_seed: int = 0
    """Where to start looking, if few seeds notice."""


MUTANTS = {
    "pinning": Mutant(
        Pins.pin, "self._pool.touch(blocks)", "return Source(owner, blocks, self._log.now)"
    ),
    "voiding on reuse": Mutant(Pins.release, "return intact", "pass"),
    "trading pins for watches": Mutant(Pins.watch_owned, "self._watch(source)", "pass"),
    "waiting for all ranks": Mutant(
        Ledger._count,
        "entry.unreported -= 1\n    if not entry.unreported:",
        "entry.unreported -= 1\n    if entry.unreported == self._worker_count - 1:",
    ),
    "never loading the last token": Mutant(Loads._hits, "num_tokens - 1", "num_tokens"),
    "never storing the last token": Mutant(
        Stores.advance, "final = processed\n", "final = request.num_tokens\n"
    ),
    "storing only after the forward pass": Mutant(
        WorkerHalf.start_loads,
        "for job_id,",
        "WorkerHalf.start_stores(self, orders); self.start_stores = id\n    for job_id,",
    ),
    "the copy deadline": Mutant(WorkerHalf._start, "self._timeout_s", "float('inf')"),
    "the lookup deadline": Mutant(Loads._may_wait, "return now", "return True or now"),
    "quarantine of device blocks": Mutant(
        _LoadJob.quarantine,
        "self._shared.pins.quarantine(self.targets)",
        "self.targets = []",
        first_seed=116,
    ),
    "quarantine of RAM": Mutant(
        _StoreJob.quarantine,
        "self._shared.quarantine(store.slots for store in self._stores)",
        "self.end_quarantine = lambda: None",
    ),
    "discarding a failed store": Mutant(_StoreJob.finish, "intact if success else 0", "intact"),
    "reporting a failed load": Mutant(WorkerHalf._report, "is not Outcome.DONE", "is None"),
    "holding frames that are being read": Mutant(FramePool.free, "if not self._holders", "if True"),
    "sparing busy frames in a reset": Mutant(HostCache.reset, "in self.filling", "in ()"),
    "emptying RAM in a reset": Mutant(SchedulerHalf.reset, "self.shared.cache.reset()", "pass"),
    "never evicting what is in use": Mutant(index._is_candidate, " and not run.users", ""),
    "verifying records": Mutant(
        record.is_intact, "return stored_size", "return True or stored_size"
    ),
    "taking only what all ranks have read": Mutant(_ReadJob.finish, "min((d.", "max((d."),
    "a new fingerprint after a reset": Mutant(
        TierWorker.start, "orders.weights_may_differ", "False"
    ),
    "agreement of all groups": Mutant(
        lookup.longest_expected, "end == proposed", "True", first_seed=150
    ),
    "draining before sleep": Mutant(
        KVOffloadConnector.unregister_kv_caches, "self._worker.drain()", "pass", first_seed=1027
    ),
}


@contextmanager
def without(name):
    function, old, new, _ = MUTANTS[name]
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(old) == 1, f"the mutant {name!r} no longer matches the code"
    scope = dict(function.__globals__)
    exec(source.replace(old, new), scope)
    original = function.__code__
    function.__code__ = scope[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = original


def first_failure(name):
    """(seed, error), or None if the simulator does not notice."""
    first = MUTANTS[name].first_seed
    with without(name):
        for seed in range(first, first + _SEEDS_TRIED):
            try:
                run_seed(seed)
            except Exception as error:
                return seed, error
    return None


def report():
    survivors = 0
    for name in MUTANTS:
        failure = first_failure(name)
        survivors += failure is None
        verdict = f"seed {failure[0]} fails: {failure[1]!r}" if failure else "NOT NOTICED"
        print(f"without {name}: {verdict}"[:160], flush=True)
    return not survivors
