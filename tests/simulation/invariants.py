"""What must hold after every step, and at the end."""

from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from vllm_kv_offload_plugin.cache.tree import HIT, LOOSE
from vllm_kv_offload_plugin.connector.tiers.prefetch import _ReadJob

from ..cache.invariants import check_cache, check_idle_cache, runs_of


def _workers(world):
    for rank in world.ranks:
        for connector in getattr(rank.connector, "_connectors", [rank.connector]):
            if connector._worker:
                yield connector._worker


def check_step(world):
    for half in world.halves:
        shared = half.shared
        pool = shared.cache.pool
        if pool.total < 2000 or world.rng.random() < 0.1:
            check_cache(shared.cache)
        assert pool.total * shared.frame_bytes <= shared.settings.cpu_bytes_to_use
        in_jobs = {store.slots for store in half._stores._planned}
        for entry in shared.ledger._entries.values():
            if entry.unreported:
                in_jobs.update(store.slots for store in getattr(entry.job, "_stores", ()))
                if isinstance(entry.job, _ReadJob):
                    in_jobs.update(entry.job.slots)
        assert in_jobs == shared.cache.filling, "a slot is being filled by no job"
        live = {i for i, r in world.scheduler.requests.items() if not r.is_finished()}
        assert half._requests.keys() == live
        assert {source.owner.req_id for source in shared.pins._pinned} <= live
        for tracked in half._requests.values():
            if tracked.is_counted:
                outcome = tracked.outcome
                counts = [*outcome.hits.values(), *outcome.misses.values()]
                assert min(counts) > 0
                assert outcome.device + sum(counts) == tracked.request.num_prompt_tokens


def _announced_by(half):
    """The chunks in RAM whose last block can be loaded, as (group, hash)."""
    return {
        (half.shared.model.vllm_group_ids[group], maybe_convert_block_hash(key))
        for run in runs_of(half.shared.cache)
        for group, shelf in enumerate(run.shelves)
        for chunk, key in enumerate(run.keys_between(run.start, run.start + run.resident))
        if shelf.states[(chunk + 1) * shelf.shape.chunk_blocks - 1] in (HIT, LOOSE)
    }


def check_drained(world):
    """Every request has ended. Only the memory of stuck copies may be held."""
    pool = world.pool
    assert not world.scheduler.requests
    assert pool.num_gpu_blocks - 1 - pool.get_num_free_blocks() == world.quarantined_blocks
    for half in world.halves:
        shared = half.shared
        assert shared.cache.pool._holds.sum() == shared.quarantined_frames
        assert not (
            half._requests or half._stores.due._entries or half._loads._loaders or half.is_busy
        )
        assert not (shared.pins._pinned or shared.pins._pinned_blocks or shared.pins._unmoved)
        assert not (shared.cache.leases or shared.cache.filling)
        prefetches, backups = half._tiers._prefetches, half._tiers._backups
        assert not (prefetches._all or prefetches._new or prefetches._awaiting_room)
        assert not (prefetches._held_frames or backups._prefilling)
        assert not any(queue.jobs or queue.held_frames for queue in backups._queues)


def check_empty(world):
    """Every copy has ended too."""
    check_drained(world)
    assert not world.quarantined_blocks
    for half in world.halves:
        check_idle_cache(half.shared.cache)
        assert not (half.shared.ledger._entries or half.shared.quarantined_frames)
    for worker in _workers(world):
        assert not (worker._running or worker._stalled or worker._reports)
        assert not worker._tiers or all(runner.is_idle for runner in worker._tiers._runners)
    if world.s.events and len(world.halves) == 1:
        assert world.subscriber.chunks("CPU") == _announced_by(*world.halves)
    assert not world._aggregator._recv_remaining_count
