"""The device and RAM as one cache, and the queue as sight of the future."""

import pytest

from vllm_kv_offload_plugin.vllm import compat

from ..simulation.scripts import ask

can_order = pytest.mark.skipif(compat.RELEASE == "0.34", reason="it can't order its free blocks")
PROMPT_BLOCKS = 4


def engine(start, *groups, ram_prompts=12, **settings):
    """The device holds 12 prompts, of which one runs at a time."""
    settings = {"eviction_policy": "lru", "cpu_bytes_to_use": ram_prompts * 4 * 64} | settings
    return start(*groups or ["full"], device_blocks=1 + 12 * 4, max_running=1, settings=settings)


def cached(world, seeds, **params):
    """Ask for each prompt in turn, and return how many of them hit on the device or in RAM."""
    hits = 0
    for seed in seeds:
        request = world.submit(f"{len(world.requests)}", ask(33, seed, 1), **params)
        on_device = world.scheduler.kv_cache_manager.get_num_cached_tokens(request)
        world.drain()
        hits += on_device + world.hits[request] == 32
    return hits


@can_order
@pytest.mark.parametrize(("spill", "hits"), [(True, 18), (False, 0)])
def test_prompts_that_fit_only_in_both_together_all_hit(start, spill, hits):
    world = engine(start, spill=spill)
    cached(world, [*range(100, 130), *range(18)])
    assert cached(world, range(18)) == hits


@can_order
def test_all_is_stored_at_once_while_ram_has_room(start):
    world = engine(start, ram_prompts=40)
    cached(world, range(30))
    assert world.reset()
    assert cached(world, range(30)) == 30


def is_stored_at_once(world, seed):
    cached(world, [seed])
    assert world.reset()
    return bool(cached(world, [seed]))


@can_order
@pytest.mark.parametrize(("devices", "is_early"), [(10, False), (33, True)])
def test_full_ram_stores_early_if_it_is_many_times_the_device(start, devices, is_early):
    world = engine(start, ram_prompts=12 * devices)
    cached(world, range(14 * devices))
    assert is_stored_at_once(world, "last") == is_early


@can_order
def test_burst_that_outruns_the_copies_loses_hits_but_holds_nobody_up(start):
    world = engine(start)
    cached(world, range(40))
    world.fates["store"] += ["late"] * 9
    for seed in range(100, 104):
        request = world.submit(str(seed), ask(150, seed, 1))
        world.step()
        assert request.is_finished()
    world.timeline.pass_time(10)
    world.step(force=True)
    assert world.total("store_voided_blocks")
    assert cached(world, range(39, 19, -1)) < 20  # The stand-in model checks every page.


@can_order
def test_loads_that_take_the_whole_device_at_once_lose_nothing_of_it(start):
    settings = {"eviction_policy": "lru", "cpu_bytes_to_use": 16 * PROMPT_BLOCKS * 64}
    world = start("full", device_blocks=1 + 12 * PROMPT_BLOCKS, settings=settings)
    cached(world, range(100, 140))
    assert cached(world, range(22)) == 0
    requests = [world.submit(f"burst {seed}", ask(33, seed, 1)) for seed in range(8)]
    world.drain()
    assert [world.hits[request] for request in requests] == [32] * 8
    assert cached(world, range(8, 22)) == 14  # The stand-in model checks every page.


@can_order
def test_device_gives_up_a_finished_conversation_before_older_ones(start):
    world = engine(start, ram_prompts=2)
    cached(world, [*range(100, 130), 0])
    cached(world, range(1, 30), finished=True)
    request = world.submit("again", ask(33, 0, 1))
    assert world.scheduler.kv_cache_manager.get_num_cached_tokens(request) == 32


@can_order
def test_ram_may_drop_what_a_running_request_has_loaded(start):
    world = engine(start)
    cached(world, range(40))
    request = world.submit("long", ask(33, 24, 90))
    world.run_until(lambda: request.num_output_tokens == 80)
    (lease,) = world.halves[0]._ram._cache.leases.values()
    assert world.hits[request] == 32
    assert not any(run.resident for run in lease.tip.path())  # A spill has taken its frames.


@can_order
def test_spill_keeps_to_the_requests_own_limit(start):
    world = engine(start)
    cached(world, range(40))
    stored = world.moved_blocks["store"]
    cached(world, range(100, 140), max_offload_tokens=8)
    assert world.moved_blocks["store"] - stored <= 12 * PROMPT_BLOCKS + 40


@pytest.mark.parametrize("groups", [("full",), ("window", "full"), ("mamba", "full")], ids=str)
@pytest.mark.parametrize("policy", ["lru", "arc", "hazard"])
def test_ram_keeps_what_the_queue_needs_the_nearest_first(start, groups, policy):
    settings = {"eviction_policy": policy, "spill": False, "max_hold_s": 0}
    world = start(*groups, max_running=1, host_tokens=140, device_blocks=40, settings=settings)
    world.serve(ask(33, "early"))
    assert world.reset()
    flood = [world.submit(str(seed), ask(33, seed, 1)) for seed in range(30)]
    again = [world.submit(f"again {s}", ask(33, s, 1)) for s in ("early", 7, *range(10, 30))]
    world.drain()
    assert not any(world.hits[request] for request in flood)
    assert [world.hits[request] for request in again[:2]] == [32, 32]


def test_aborted_request_is_no_longer_awaited(start):
    world = engine(start, ram_prompts=2, spill=False)
    cached(world, [0])
    world.submit("gone", ask(33, 0))
    world.abort("gone")
    cached(world, range(1, 20))
    assert world.serve(ask(33, 0)) == 0
