"""Takes each protection out in turn. The invariant that it upholds must be what notices."""

import inspect
import re
import textwrap
from contextlib import contextmanager
from typing import NamedTuple

from vllm_kv_offload_plugin import KVOffloadConnector
from vllm_kv_offload_plugin.cache import lookup
from vllm_kv_offload_plugin.cache.allocator import Allocator
from vllm_kv_offload_plugin.cache.frames import FramePool
from vllm_kv_offload_plugin.cache.host_cache import HostCache
from vllm_kv_offload_plugin.cache.prefixes import index
from vllm_kv_offload_plugin.cache.ram import Ram
from vllm_kv_offload_plugin.cache.tails import Tails
from vllm_kv_offload_plugin.jobs import JobTable
from vllm_kv_offload_plugin.scheduler.moving.backups import Backups
from vllm_kv_offload_plugin.scheduler.moving.device_blocks import Cached, DeviceBlocks
from vllm_kv_offload_plugin.scheduler.moving.stores import Stores
from vllm_kv_offload_plugin.scheduler.moving.swaps import Swaps
from vllm_kv_offload_plugin.scheduler.moving.transfers import Transfers
from vllm_kv_offload_plugin.scheduler.naming.fingerprints import Fingerprints
from vllm_kv_offload_plugin.scheduler.queue.admission import Admission
from vllm_kv_offload_plugin.scheduler.queue.lookups import Lookups
from vllm_kv_offload_plugin.scheduler.requests import Tracked
from vllm_kv_offload_plugin.storage.format import record
from vllm_kv_offload_plugin.storage.format.pack import Pack
from vllm_kv_offload_plugin.storage.records.chains import Chains
from vllm_kv_offload_plugin.tiering.reads import Fetch
from vllm_kv_offload_plugin.worker.half import WorkerHalf
from vllm_kv_offload_plugin.worker.naming import Naming
from vllm_kv_offload_plugin.worker.tiers import TierWorker

from .run import run_seed

_SEEDS_TRIED = 1500
WRONG_KV = "read wrong bytes"


class Mutant(NamedTuple):
    function: object
    old: str
    new: str
    invariant: str = WRONG_KV
    """A pattern for the message of the assertion that must fail."""
    first_seed: int = 0
    """Where to start looking, if few seeds notice."""


MUTANTS = {
    "pinning": Mutant(
        DeviceBlocks.pin, "self._pool.touch(blocks)", "return Source(owner, blocks, self._log.now)"
    ),
    "voiding on reuse": Mutant(DeviceBlocks.intact, "return intact", "pass"),
    "spilling only blocks that were not handed on": Mutant(
        Cached.intact,
        "return count",
        "pass",
        first_seed=24,
    ),
    "discarding a tail that was not stored whole": Mutant(
        Tails.stored, "is_wanted and success", "is_wanted", first_seed=107
    ),
    "holding a load until its blocks are spilled": Mutant(
        Swaps.allocated, "is_held=True", "is_held=False", first_seed=157
    ),
    "the longest hold": Mutant(
        Admission._why_it_may_go,
        "return Release.MAX_HOLD",
        "pass",
        "held past its bound",
        first_seed=157,
    ),
    "releasing on an idle engine": Mutant(
        Admission._why_it_may_go,
        "if is_idle else",
        "if False else",
        "held while the engine is idle",
        first_seed=73,
    ),
    "trading pins for watches": Mutant(
        DeviceBlocks.watch_owned, "self._watch(source)", "pass", "has left a pin"
    ),
    "waiting for all ranks": Mutant(
        JobTable._count,
        "len(job.reports) == self._worker_count",
        "len(job.reports) == 1",
    ),
    "never loading the last token": Mutant(
        Tracked.loadable_tokens, "num_tokens - 1", "num_tokens", "the last token was promised"
    ),
    "never storing the last token": Mutant(
        Stores._advance, "final = processed\n", "final = request.num_tokens\n"
    ),
    "storing only after the forward pass": Mutant(
        WorkerHalf.start_loads,
        "for job_id,",
        "WorkerHalf.start_stores(self, orders); self.start_stores = id\n    for job_id,",
    ),
    "the copy deadline": Mutant(WorkerHalf._start, "self._timeout_s", "float('inf')", "hung"),
    "the lookup deadline": Mutant(
        Lookups._may_wait, "return self", "return True or self", "deferred past the deadline"
    ),
    "quarantine of device blocks": Mutant(
        Transfers._quarantine, "withhold(targets)", "withhold(())", first_seed=41
    ),
    "quarantine of RAM": Mutant(Transfers._quarantine, "for piece in pieces]", "for piece in ()]"),
    "discarding a failed store": Mutant(
        Transfers._copied_out, "intact if job.success else 0", "intact"
    ),
    "reporting a failed load": Mutant(WorkerHalf._report, "report.end is JobEnd.DONE", "True"),
    "repeating a load that failed within its step": Mutant(
        WorkerHalf._load_in_step, "TransferHandler.load_in_step(self._handler, copies)", "float"
    ),
    "holding frames that are being read": Mutant(
        FramePool.free, "if not self._holders", "if True", "a held frame is free"
    ),
    "sparing busy frames in a reset": Mutant(
        HostCache.reset, "in self.outside", "in ()", "has two owners"
    ),
    "emptying RAM in a reset": Mutant(Ram.reset, "self._cache.reset()", "pass"),
    "never evicting what is in use": Mutant(
        index._is_candidate,
        " and run.users == run.idle_users",
        "",
        "a run in use may be evicted",
        first_seed=11,
    ),
    "verifying records": Mutant(
        record.is_intact, "return stored_size", "return True or stored_size"
    ),
    "verifying packs": Mutant(
        Pack.intact_chunks, "checksum.digest() == stored(chunks)", "True", first_seed=712
    ),
    "comparing a pack's chunks with the request's": Mutant(Chains.link_at, "== own)", "!= -1)"),
    "writing only pieces that were copied whole": Mutant(
        Transfers._filled, "transfer.writer and not is_good", "False", first_seed=101
    ),
    "loading only verified pieces": Mutant(
        Transfers._filled, "&= is_good", "&= is_good or transfer.to_device", first_seed=494
    ),
    "keeping stuck slots in transit out of use": Mutant(
        Transfers._quarantine, "for piece in pieces]", "for piece in pieces if piece.slots._lease]"
    ),
    "taking only what all ranks have read": Mutant(
        Fetch.verified, "min((d.", "max((d.", first_seed=66
    ),
    "a new fingerprint after a reset": Mutant(
        TierWorker.rename, "layouts_for(fingerprints)", "first_layouts()"
    ),
    "checking the weights after a plain reset": Mutant(
        Fingerprints._notice_reset, "self._due = _Due.EVERY_BYTE", "pass"
    ),
    "checking adapters after a plain reset": Mutant(
        Fingerprints._notice_reset, "self._adapters.device_was_reset()", "pass"
    ),
    "naming a rank's KV by the weights of all ranks": Mutant(
        Naming._layouts, "for n in known)", "for n in [own])"
    ),
    "dropping an erased request's store": Mutant(
        Allocator.settle,
        "not self.erasures.covers(context)",
        "1",
        "erased KV is in RAM",
        first_seed=153,
    ),
    "waiting for an erased author's writes": Mutant(
        Backups.writes_in_flight,
        "return sum(",
        "return 0 * sum(",
        "an erased record is back",
        first_seed=994,
    ),
    "agreement of all groups": Mutant(
        lookup.longest_expected,
        "end == proposed",
        "True",
        "a promised hit could not be loaded",
        first_seed=490,
    ),
    "draining before sleep": Mutant(
        KVOffloadConnector.unregister_kv_caches,
        "self._worker.drain()",
        "pass",
        "read a sleeping cache",
        first_seed=1116,
    ),
}


@contextmanager
def without(name):
    function, old, new, *_ = MUTANTS[name]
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


def catching_seed(name):
    """The first seed in which the mutant breaks its own invariant, or None.

    Any other failure may be a side effect, or a typo in the mutant, and so does not count.
    """
    mutant = MUTANTS[name]
    with without(name):
        for seed in range(mutant.first_seed, mutant.first_seed + _SEEDS_TRIED):
            try:
                run_seed(seed)
            except Exception as error:
                if isinstance(error, AssertionError) and re.search(mutant.invariant, str(error)):
                    return seed
    return None


def report():
    survivors = 0
    for name, mutant in MUTANTS.items():
        seed = catching_seed(name)
        survivors += seed is None
        verdict = "NOT NOTICED" if seed is None else f"seed {seed} fails with {mutant.invariant!r}"
        print(f"without {name}: {verdict}", flush=True)
    return not survivors
