"""What must hold of a `HostCache` between any two calls."""

from collections import Counter

from vllm_kv_offload_plugin.cache.host_cache import Use
from vllm_kv_offload_plugin.cache.prefixes.tree import HIT, LOOSE, PENDING


def runs_of(cache):
    return cache.index.root.descendants()


def check_cache(cache):
    runs = runs_of(cache)
    pool, index = cache.pool, cache.index
    owned, pending = list(pool._free), 0
    for run in runs:
        assert 0 <= run.resident <= run.length and run.start == run.parent.end
        assert run.resident_children == sum(child.resident > 0 for child in run.children.values())
        assert run.resident == run.length or not run.resident_children
        assert run.unspilled_children == sum(
            bool(child.unspilled) for child in run.children.values()
        )
        assert run.users >= run.running >= sum(child.running for child in run.children.values())
        assert run.users >= sum(child.users for child in run.children.values())
        for held in run.groups:
            states = held.states
            assert len(states) == run.resident * held.units.chunk_blocks
            assert run.users > run.idle_users or PENDING not in states, "unowned block"
            assert run.users or LOOSE not in states, "unowned block"
            pending += states.count(PENDING)
            for state in (HIT, LOOSE):
                for span in held.spans(state, 0, len(states)):
                    owned += held.frames_of(*span)
    owned += [frame for slots in cache.outside for frame in slots.frames]
    frames = Counter()
    for slots in cache.outside:
        frames[slots._use] += len(slots.frames)
    assert frames[Use.TAIL] == cache.tails.frames
    assert frames[Use.TRANSIT] == pool.reserve - pool._kept_free <= pool.reserve
    owned += pool._orphaned.nonzero()[0].tolist()
    assert len(owned) == len(set(owned)) == pool.size, "a frame is lost, or has two owners"
    assert not (pool._holders and pool._holds[list(pool._free)].any()), "a held frame is free"
    filling = sum(len(s.blocks) for s in cache.outside if s._lease and cache.is_current(s._lease))
    assert pending == filling, "a block was evicted while it was being filled"
    for account in index.accounts.all:
        paid_for = [run for run in runs if run.account == account.number]
        assert account.used == sum(held.held_frames for run in paid_for for held in run.groups)
    borrowers = [a.number for a in index.accounts.all if a.used - a.share >= index._chunk_frames]
    assert index.accounts.borrowers == borrowers
    assert all(run.resident for run in index.superseded.points)
    assert index.leased_chunks == sum(run.resident for run in runs if run.users)
    assert index.awaited_chunks == sum(run.length for run in runs if run.waiters)
    unused = {run for run in runs if run.resident and run.users == run.idle_users}
    assert index.victims.offered <= unused, "a run in use may be evicted"
    leaves = {run for run in runs if run.unspilled and not (run.unspilled_children or run.running)}
    assert index.device_victims.offered == leaves
    if index._found:
        keys, count, found = index._found
        assert found == index.root.follow(keys, count), "an outdated answer is remembered"
    assert index.known_chunks == sum(run.length for run in runs)
    assert index.resident_chunks == sum(run.resident for run in runs)


def check_idle_cache(cache):
    """No request is left, and no copy."""
    check_cache(cache)
    assert cache.outside == {slots for tail in cache.tails.ready.values() for slots in tail}
    assert not (cache.leases or cache._sighted or cache.pool._holders)
    assert not cache.pool._holds.any()
    index = cache.index
    assert (
        index.known_chunks - index.resident_chunks <= index.history_chunks or not index._forgettable
    )
    for run in runs_of(cache):
        assert not (run.users or run.running or run.idle_users or run.waiters)


def unresumable_runs(cache):
    """Branches whose last resident chunks no request could resume from."""
    return [
        run
        for run in runs_of(cache)
        if run.resident
        and not run.resident_children
        and cache.index.resumable_end(run) < run.start + run.resident
    ]


def stored_frames(cache, group):
    return sum(run.groups[group].held_frames for run in runs_of(cache) if run.resident)
