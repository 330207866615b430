"""What must hold after every step, and at the end."""

import pytest
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from vllm_kv_offload_plugin.cache.host_cache import Use
from vllm_kv_offload_plugin.cache.prefixes.tree import HIT, LOOSE
from vllm_kv_offload_plugin.scheduler.phases import Phase

from ..cache.invariants import check_cache, check_idle_cache, runs_of

# Those of the scheduler half that are not by request. Stuck jobs stay in `_jobs`.
_LASTING_TABLES = {"_jobs", "_writes"}


def _workers(world):
    for rank in world.ranks:
        for connector in getattr(rank.connector, "_connectors", [rank.connector]):
            if connector._worker:
                yield connector._worker


def check_step(world):
    for half in world.halves:
        cache, settings = half._ram._cache, half._settings
        if world.rng.random() < (0.3 if cache.pool.total < 2000 else 0.05):
            check_cache(cache)
            unspilled = sum(run.length for run in runs_of(cache) if run.unspilled)
            spilling = half._ram.spilling
            assert unspilled == sum(each.chunks for each in spilling._unspilled)
            others = sum(each.other_chunks for each in spilling._unspilled)
            assert spilling.chunks == pytest.approx(unspilled + others, abs=1e-6)
        assert cache.pool.size * half._ram.frame_bytes <= settings.cpu_bytes_to_use
        is_filling = any(slots._use is not Use.TAIL for slots in cache.outside)
        assert half.is_busy or not is_filling, "a slot is being filled by no job"
        live = {i for i, r in world.scheduler.requests.items() if not r.is_finished()}
        assert half._requests.keys() == live
        pinners = {source.owner.req_id for source in half._blocks._pinned}
        assert pinners <= live, "a finished request has left a pin"
        for tracked in half._requests.values():
            breakdown = tracked.breakdown
            if breakdown.is_final:
                counts = [*breakdown.hits.values(), *breakdown.misses.values()]
                assert min(counts) > 0
                assert breakdown.device + sum(counts) == tracked.context.prompt_tokens


def check_hold(world, request):
    """Just after a deferred lookup. Returns whether admission has held the request."""
    phases = [half._requests[request.request_id].phase for half in world.halves]
    if Phase.HELD not in phases:
        return False
    if world.s.multi or world.quarantined_blocks or world._is_checking:
        return True  # It may have been deferred for another reason.
    waited = world.timeline.now - request.arrival_time
    assert waited <= world.halves[0]._settings.max_hold_s, "held past its bound"
    others = world.scheduler.requests.values()
    is_busy = any(r.status.name == "RUNNING" or r.num_computed_tokens for r in others)
    assert is_busy or not world.was_idle, "held while the engine is idle"
    return True


def _announced_by(half):
    """The chunks in RAM whose last block can be loaded, as (group, hash)."""
    told = half._ram.slots._on_stored.__self__._told
    return {
        (
            half._model.vllm_group_ids[group],
            maybe_convert_block_hash(told[group].get(key, key)[-32:]),
        )
        for run in runs_of(half._ram._cache)
        for group, held in enumerate(run.groups)
        for chunk, key in enumerate(run.keys_between(run.start, run.start + run.resident))
        if held.states[(chunk + 1) * held.units.chunk_blocks - 1] in (HIT, LOOSE)
    }


def check_drained(world):
    """Every request has ended. Only the memory of stuck copies may be held."""
    pool = world.pool
    assert not world.scheduler.requests
    assert pool.num_gpu_blocks - 1 - pool.get_num_free_blocks() == world.quarantined_blocks
    for half in world.halves:
        cache, tiers = half._ram._cache, half._waiting.tiers
        assert cache.pool._holds.sum() == half._ram.slots.withheld_frames
        assert not (half.is_busy or half._blocks._pinned_blocks or tiers.prefetches._held_frames)
        assert not (cache.leases or cache.tails._coming)
        assert all(slots._use is Use.TAIL for slots in cache.outside)
        wholes = (half, half._movers, half._waiting)
        parts = [p for whole in wholes for p in vars(whole).values() if p is not half._settings]
        parts += [
            half,
            tiers.prefetches,
            half._movers.stores._due,
            half._movers.stores._points,
            half._movers.loads.tails,
        ]
        left = [
            f"{type(part).__name__}.{name}"
            for part in parts
            for name, table in getattr(part, "__dict__", {}).items()
            if isinstance(table, dict | set) and table and name not in _LASTING_TABLES
        ]
        assert not left, f"something of a finished request is left in {left}"


def check_empty(world):
    """Every copy has ended too."""
    check_drained(world)
    assert not world.quarantined_blocks
    for half in world.halves:
        check_idle_cache(half._ram._cache)
        assert not (half._jobs._jobs or half._ram.slots.withheld_frames)
    for worker in _workers(world):
        assert not (worker._running or worker._stalled or worker._in_step or worker._reports)
        assert not worker._tiers or all(jobs.is_idle for jobs in worker._tiers._jobs)
    is_subscribed = world.scheduler.kv_event_publisher is world.subscriber
    if world.s.events and is_subscribed and len(world.halves) == 1:
        assert world.subscriber.chunks("CPU") == _announced_by(*world.halves)
    assert not world._aggregator._recv_remaining_count
