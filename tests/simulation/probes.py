"""Counts the rare paths that a run reaches, so that a draw which misses one shows."""

from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from unittest.mock import patch

from vllm_kv_offload_plugin.cache.allocator import Allocator
from vllm_kv_offload_plugin.cache.frames import FramePool
from vllm_kv_offload_plugin.cache.manager import OffloadingManager
from vllm_kv_offload_plugin.cache.prefixes.index import Index
from vllm_kv_offload_plugin.cache.prefixes.victims import Victims
from vllm_kv_offload_plugin.cache.spilling import Spilling
from vllm_kv_offload_plugin.cache.tails import Tails
from vllm_kv_offload_plugin.observe.breakdown import Release
from vllm_kv_offload_plugin.scheduler.moving import transfers
from vllm_kv_offload_plugin.scheduler.moving.device_blocks import DeviceBlocks
from vllm_kv_offload_plugin.scheduler.moving.spills import Spills
from vllm_kv_offload_plugin.scheduler.moving.stretches import Stretches
from vllm_kv_offload_plugin.scheduler.moving.swaps import Swaps
from vllm_kv_offload_plugin.scheduler.moving.transfer import Transfer
from vllm_kv_offload_plugin.scheduler.moving.transfers import Transfers
from vllm_kv_offload_plugin.scheduler.queue.admission import Admission
from vllm_kv_offload_plugin.scheduler.queue.lookups import Lookups
from vllm_kv_offload_plugin.storage.format import record
from vllm_kv_offload_plugin.storage.format.pack import Pack
from vllm_kv_offload_plugin.storage.health import Health
from vllm_kv_offload_plugin.storage.records.chains import Chains
from vllm_kv_offload_plugin.tiering.prefetch import Prefetches
from vllm_kv_offload_plugin.tiering.reads import Fetch
from vllm_kv_offload_plugin.tiering.write_budget import WriteBudget
from vllm_kv_offload_plugin.vllm import compat


def _stuck(use, purpose):
    def counts(_, __, pieces, targets=()):
        return any((p.slots._use.name, p.slots._purpose.name) == (use, purpose) for p in pieces)

    return Transfers, "_quarantine", counts


def _streamed(is_whole):
    return Transfers, "_end", lambda _, __, t: t.fetch and t.to_device and t.is_whole == is_whole


def _released(why, _, admission, tracked, hit):
    return tracked.breakdown.hold and tracked.breakdown.hold.released is why


# Name: (class, method, whether a call with this result and these arguments counts).
_PROBES = {
    "lookup deferred": (Lookups, "_tokens", lambda result, *_: result is None),
    "waited for another load": (Lookups, "_follows_load", lambda result, *_: result),
    "lookup timed out": (Lookups, "_may_wait", lambda result, *_: not result),
    "load quarantined": _stuck("READ", "DEVICE"),
    "store quarantined": _stuck("FILL", "DEVICE"),
    "tier read quarantined": _stuck("FILL", "TIER_READ"),
    "tier write quarantined": _stuck("READ", "TIER_WRITE"),
    "streamed piece quarantined": _stuck("TRANSIT", "TIER_READ"),
    "piece on its way to a tier quarantined": _stuck("TRANSIT", "TIER_WRITE"),
    "store voided": (DeviceBlocks, "intact", lambda n, _, source, blocks: blocks and not n),
    "store voided in part": (DeviceBlocks, "intact", lambda n, _, s, blocks: 0 < n < len(blocks)),
    "watched block moved back": (DeviceBlocks, "_free_and_intact", lambda result, *_: result),
    "pins gave way": (DeviceBlocks, "watch_all", lambda result, *_: result),
    "Mamba state stored": (Stretches, "_state", lambda result, *_: result),
    "Mamba state gone": (Stretches, "_state", lambda result, *_: not result),
    "eviction": (Index, "evict", lambda _, index, *args: any(index.evicted_chunks)),
    "no frames for a store": (OffloadingManager, "_reserve", lambda result, *_: result is None),
    "awaited run evicted": (
        Victims,
        "choose",
        lambda run, *_: run and run.waiters and not run.unspilled,
    ),
    "tier read verified": (Fetch, "verified", lambda blocks, *_: blocks),
    "bad record": (record, "is_intact", lambda intact, *_: not intact),
    "tier paused": (Health, "allows", lambda allowed, *_: not allowed),
    "tier tried again": (Health, "allows", lambda allowed, health, _: allowed and not health.is_up),
    "prefetch waited for frames": (Prefetches, "_fits", lambda sent, *_: not sent),
    "write waited for its stores": (transfers, "cached_start", lambda found, *_: found is None),
    "superseded point dropped": (Index, "_drop_superseded", lambda dropped, *_: dropped),
    "dead end forgotten": (Index, "_cut_off", lambda *_: True),
    "finished conversation evicted": (Victims, "choose", lambda run, *_: run and run.is_finished),
    "early read": (Prefetches, "_read", lambda _, __, p, *args: p.is_early and p.held_frames),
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
    "read from the next tier": (Transfers, "_read", lambda _, *args: len(args) > 4),
    "write budget spent": (WriteBudget, "reserve", lambda granted, *_: not granted),
    "streamed load": _streamed(is_whole=True),
    "streamed load failed": _streamed(is_whole=False),
    "written from the device": (Transfers, "_filled", lambda _, __, t, p, n: t.writer and n),
    "tier had what RAM lacked": (Transfer, "skip_attention", lambda _, t, layout, n: n),
    "waited for slots in transit": (Allocator, "in_transit", lambda slots, *_: not slots),
    "held": (Admission, "holds", lambda is_held, *_: is_held),
    **{f"released: {why}": (Admission, "started", partial(_released, why)) for why in Release},
    "tail loaded": (Tails, "borrow", lambda tail, *_: tail),
    "tail not written": (Tails, "stored", lambda _, tails, key, tail, success: not success),
    "held frame freed": (FramePool, "free", lambda _, pool, frames: pool._orphaned.any()),
}
if compat.RELEASE != "0.34":  # It lets no connector order its free blocks.
    _PROBES |= {
        "spill": (Spills, "_store", lambda is_any, *_: is_any),
        "hybrid's spill": (
            Spills,
            "_store",
            lambda is_any, own, *_: is_any and own._layout.is_hybrid,
        ),
        "spill for a waiting request": (Spills, "bring", lambda is_any, *_: is_any),
        "hybrid's duplicate dropped": (Index, "_drop_attention", lambda *_: True),
        "load waited for a spill": (Swaps, "_begin", lambda _, __, s: s.spared and s.spills),
        "duplicate evicted": (Victims, "choose", lambda run, own, *_: own.is_duplicate(run)),
        "running request's copy evicted": (Victims, "choose", lambda run, *_: run and run.users),
        "unspilled request lost": (Spilling, "take_lost", lambda *_: True),
        "stored early on a full device": (Spilling, "store_now", lambda is_news, *_: is_news),
    }
# These must never be reached.
_FAULTS = {"unloadable hit": (Transfers, "fail_load", lambda *_: True)}
RARE_PATHS = [
    *_PROBES,
    "erasure with a write in flight",
    *(
        f"abort while {s}"
        for s in ("queued", "deferred", "held", "loading", "running", "preempted", "storing")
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
        for name, (owner, method, counts) in (_PROBES | _FAULTS).items():
            wrapper = _counted(getattr(owner, method), name, counts, reached)
            stack.enter_context(patch.object(owner, method, wrapper))
        yield
