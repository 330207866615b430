"""Counts the rare paths that a run reaches, so that a draw which misses one shows."""

from contextlib import ExitStack, contextmanager
from functools import wraps
from unittest.mock import patch

from vllm_kv_offload_plugin.cache.frames import FramePool
from vllm_kv_offload_plugin.cache.index import Index
from vllm_kv_offload_plugin.cache.manager import OffloadingManager
from vllm_kv_offload_plugin.cache.parking import Parking
from vllm_kv_offload_plugin.cache.ram import Ram
from vllm_kv_offload_plugin.cache.tails import Tails
from vllm_kv_offload_plugin.cache.victims import Victims
from vllm_kv_offload_plugin.scheduler import streamed_loads, streamed_stores
from vllm_kv_offload_plugin.scheduler.device_blocks import DeviceBlocks
from vllm_kv_offload_plugin.scheduler.loads import _LoadJob
from vllm_kv_offload_plugin.scheduler.lookups import Lookups
from vllm_kv_offload_plugin.scheduler.resume_points import ResumePoints
from vllm_kv_offload_plugin.scheduler.store_jobs import _StoreJob
from vllm_kv_offload_plugin.storage.format import record
from vllm_kv_offload_plugin.storage.format.pack import Pack
from vllm_kv_offload_plugin.storage.health import Health
from vllm_kv_offload_plugin.storage.records.chains import Chains
from vllm_kv_offload_plugin.tiering.backup import _Queue
from vllm_kv_offload_plugin.tiering.prefetch import Prefetches
from vllm_kv_offload_plugin.tiering.reads import Reads, _ReadJob
from vllm_kv_offload_plugin.tiering.staging import Bay
from vllm_kv_offload_plugin.tiering.write_budget import WriteBudget
from vllm_kv_offload_plugin.tiering.writes import _WriteJob
from vllm_kv_offload_plugin.vllm import compat

# Name: (class, method, whether a call with this result and these arguments counts).
_PROBES = {
    "lookup deferred": (Lookups, "answer", lambda result, *_: result is None),
    "waited for another load": (Lookups, "_follows_load", lambda result, *_: result),
    "lookup timed out": (Lookups, "_may_wait", lambda result, *_: not result),
    "load quarantined": (_LoadJob, "quarantine", lambda *_: True),
    "load left quarantine": (_LoadJob, "end_quarantine", lambda *_: True),
    "store quarantined": (_StoreJob, "quarantine", lambda *_: True),
    "store left quarantine": (_StoreJob, "end_quarantine", lambda *_: True),
    "store voided": (DeviceBlocks, "release", lambda intact, _, source: not intact),
    "store voided in part": (
        DeviceBlocks,
        "release",
        lambda intact, _, s: 0 < intact < len(s.blocks),
    ),
    "watched block moved back": (DeviceBlocks, "_free_and_intact", lambda result, *_: result),
    "pins gave way": (DeviceBlocks, "watch_all", lambda result, *_: result),
    "Mamba state stored": (ResumePoints, "_state", lambda result, *_: result),
    "Mamba state gone": (ResumePoints, "_state", lambda result, *_: not result),
    "eviction": (Index, "make_room", lambda _, index, *args: any(index.evicted_chunks)),
    "no room for a store": (OffloadingManager, "_reserve", lambda result, *_: result is None),
    "awaited run evicted": (
        Victims,
        "choose",
        lambda run, *_: run and run.waiters and not run.parked,
    ),
    "tier read verified": (_ReadJob, "finish", lambda _, job, ok: ok and job.size),
    "bad record": (record, "is_intact", lambda intact, *_: not intact),
    "tier read quarantined": (_ReadJob, "quarantine", lambda *_: True),
    "tier write quarantined": (_WriteJob, "quarantine", lambda *_: True),
    "tier paused": (Health, "allows", lambda allowed, *_: not allowed),
    "tier tried again": (Health, "allows", lambda allowed, health, _: allowed and not health.is_up),
    "prefetch waited for room": (Prefetches, "_has_room", lambda sent, *_: not sent),
    "backup waited for its stores": (_Queue, "_send", lambda sent, *_: not sent),
    "superseded point dropped": (Index, "_drop_superseded", lambda dropped, *_: dropped),
    "finished conversation evicted": (Victims, "choose", lambda run, *_: run and run.is_finished),
    "early read": (
        Prefetches,
        "_read",
        lambda _, __, p, *args: p.is_early and p.held_frames,
    ),
    "pack shared in part": (
        Chains,
        "link_at",
        lambda link, *_: link and link.end < link.chunks.stop,
    ),
    "pack damaged in part": (
        Pack,
        "intact_chunks",
        lambda n, pack, _, kv: 0 < n < sum(map(len, kv)) // pack.chunk_bytes,
    ),
    "read from the next tier": (
        Reads,
        "ended",
        lambda _, __, job, n, stuck: n and job.attempt.verified,
    ),
    "write budget spent": (WriteBudget, "reserve", lambda granted, *_: not granted),
    "streamed load": (streamed_loads._LastJob, "finish", lambda _, job, success: success),
    "streamed load failed": (
        streamed_loads._LastJob,
        "finish",
        lambda _, job, success: not success,
    ),
    "streamed piece quarantined": (streamed_loads._PieceJob, "quarantine", lambda *_: True),
    "streamed store": (streamed_stores._PieceJob, "written", lambda _, job, tier, ok, n: ok),
    "bay left quarantine": (Bay, "end_quarantine", lambda *_: True),
    "tail loaded": (Tails, "prepare_load", lambda tail, *_: tail),
    "tail not written": (Tails, "complete_store", lambda _, tails, tail, success: not success),
    "held frame freed": (FramePool, "free", lambda _, pool, frames: pool._orphaned.any()),
}
if compat.RELEASE != "0.34":  # It lets no connector order its free blocks.
    _PROBES |= {
        "spill": (Ram, "prepare_spill", lambda stores, *_: stores),
        "duplicate evicted": (
            Victims,
            "choose",
            lambda run, victims, *_: run in victims._duplicates,
        ),
        "running request's copy evicted": (Victims, "choose", lambda run, *_: run and run.users),
        "parked request lost": (Parking, "take_lost", lambda *_: True),
        "stored early on a full device": (Ram, "store_now", lambda is_news, *_: is_news),
    }
RARE_PATHS = [
    *_PROBES,
    *(
        f"abort while {s}"
        for s in ("queued", "deferred", "loading", "running", "preempted", "storing")
    ),
    *(
        f"{d} {f}"
        for d in ("load", "store", "probe", "read", "write")
        for f in ("fail", "refuse", "late", "never")
    ),
    "hit equal to the reference's",
    "new weights with a copy in flight",
    "load within its step",
    "preemption",
    "rejected draft",
    "request id reused",
    "request starved by quarantine",
    "reset raised",
    "reset with a copy in flight",
    "sleep",
    "prefix retained",
]
if compat.RELEASE != "0.34":  # It has no polling, and we refuse its models that need copies.
    RARE_PATHS += ["poll", "copy-on-write"]


def _counted(method, name, counts, reached):
    @wraps(method)
    def wrapper(*args, **options):
        result = method(*args, **options)
        reached[name] += bool(counts(result, *args))
        return result

    return wrapper


@contextmanager
def counting(reached):
    with ExitStack() as stack:
        for name, (owner, method, counts) in _PROBES.items():
            wrapper = _counted(getattr(owner, method), name, counts, reached)
            stack.enter_context(patch.object(owner, method, wrapper))
        yield
