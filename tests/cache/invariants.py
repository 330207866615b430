"""What must hold of a `HostCache` between any two calls."""

from vllm_kv_offload_plugin.cache.tree import HIT, LOOSE, PENDING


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
        assert run.parked_children == sum(bool(child.parked) for child in run.children.values())
        assert run.users >= sum(child.users for child in run.children.values())
        for shelf in run.shelves:
            states = shelf.states
            assert len(states) == run.resident * shelf.shape.chunk_blocks
            is_owned = run.users > run.idle_users
            assert is_owned or not (PENDING in states or LOOSE in states), "unowned block"
            pending += states.count(PENDING)
            for state in (HIT, LOOSE):
                for span in shelf.spans(state, 0, len(states)):
                    owned += shelf.frames_of(*span)
    for slots in cache.filling:
        owned += slots.frames
    tails = [f for tail in (*cache.tails.ready.values(), *cache.tails.filling) for f in tail.frames]
    assert len(tails) == cache.tails.frames
    owned += tails
    owned += pool._orphaned.nonzero()[0].tolist()
    assert len(owned) == len(set(owned)) == pool.total, "a frame is lost, or has two owners"
    assert not (pool._holders and pool._holds[list(pool._free)].any()), "a held frame is free"
    filling = sum(len(s.blocks) for s in cache.filling if cache.is_current(s._lease))
    assert pending == filling, "a block was evicted while it was being filled"
    for account in index.accounts.all:
        paid_for = [run for run in runs if run.account == account.number]
        assert account.used == sum(shelf.held_frames for run in paid_for for shelf in run.shelves)
    borrowers = [a.number for a in index.accounts.all if a.used - a.share >= index._chunk_frames]
    assert index.accounts.borrowers == borrowers
    assert all(run.resident for run in index._superseded)
    assert index.leased_chunks == sum(run.resident for run in runs if run.users)
    assert index.awaited_chunks == sum(run.length for run in runs if run.waiters)
    unused = {run for run in runs if run.resident and run.users == run.idle_users}
    assert index.victims.offered <= unused, "a run in use may be evicted"
    leaves = {run for run in runs if run.parked and not (run.parked_children or run.users)}
    assert index.device_victims.offered == leaves
    assert index.known_chunks == sum(run.length for run in runs)
    assert index.resident_chunks == sum(run.resident for run in runs)


def check_idle_cache(cache):
    """No request is left, and no copy."""
    check_cache(cache)
    assert not (cache.leases or cache.filling or cache._sighted or cache.pool._holders)
    assert not cache.pool._holds.any()
    index = cache.index
    assert (
        index.known_chunks - index.resident_chunks <= index._history_chunks
        or not index._forgettable
    )
    for run in runs_of(cache):
        assert not (run.users or run.idle_users or run.waiters)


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
    return sum(run.shelves[group].held_frames for run in runs_of(cache) if run.resident)
