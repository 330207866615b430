"""Prompts that RAM can't hold pass through it in pieces."""

import pytest

from vllm_kv_offload_plugin.storage.format.pack import Pack

from ..simulation.copies import NEVER
from ..simulation.model import Script
from ..simulation.scripts import ask, next_turn, text
from .test_tiers import every_model, from_tiers, tier_total

LONG = ask(133)


def small_ram(start, *groups, tiers=({},), settings=(), **options):
    """It holds about a third of the prompt."""
    settings = {"lookup_timeout_s": 1, **dict(settings)}
    options = {"host_tokens": 56, "pack_chunks": 3, "tiers": list(tiers)} | options
    return start(*groups or ["full"], settings=settings, **options)


@every_model
@pytest.mark.parametrize("ranks", [{}, {"tp": 2, "equal_ranks": 2}, {"pp": 2}], ids=str)
@pytest.mark.parametrize("batch_tokens", [24, 256])
def test_all_of_it_is_stored_and_hits(start, groups, ranks, batch_tokens):
    world = small_ram(start, *groups, batch_tokens=batch_tokens, **ranks)
    world.serve(LONG)
    assert from_tiers(world, LONG) == 128


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_answer_follows_and_a_next_turn_copies_only_what_is_new(start, prefix_caching):
    world = small_ram(start, prefix_caching=prefix_caching)
    first = ask(30, output_tokens=75)
    world.serve(first)
    stored = world.moved_blocks["store"]
    assert from_tiers(world, next_turn(first, 30)) == 104
    in_ram = world.halves[0]._ram.capacity_chunks
    assert world.moved_blocks["store"] - stored <= in_ram + 4 + 3  # Four new, and a pack's rest.
    assert from_tiers(world, next_turn(first, 30)) == 128


def test_small_engine_writes_no_pack_that_is_mostly_overhead(start, mocker):
    world = small_ram(start, host_tokens=128, device_blocks=50, pack_chunks=64)
    heads = mocker.spy(Pack, "head")
    world.serve(ask(145))
    assert min(call.args[0].chunks for call in heads.call_args_list) >= 2
    assert from_tiers(world, ask(145)) == 144


def test_hit_goes_on_from_the_devices_own(start):
    world = small_ram(start)
    world.serve(LONG)
    world.serve(Script(LONG.tokens[:41], 1))
    request = world.submit("again", LONG)
    world.drain()
    assert world.hits[request] == 128 - 40


@pytest.mark.parametrize("fault", ["fail", "refuse", "late", "never"])
@pytest.mark.parametrize("job", ["read", "load"])
def test_fault_half_way_ends_in_computing(start, job, fault):
    world = small_ram(start, settings={"allow_explain": True})
    world.serve(LONG)
    world.fates[job] += [None] * 4 + [fault]
    from_tiers(world, LONG, explain=True)  # The stand-in model checks every page.
    assert (world.total("load_failures"), world.errors) == (1, [])
    assert world.total("missed_tokens/tier_fault") == 128
    world.timeline.pass_time(NEVER)
    world.step(force=True)
    assert from_tiers(world, LONG) == 128
    assert world.total("load_failures") == 1


def test_damaged_piece_comes_from_the_next_tier(start):
    world = small_ram(start, tiers=[{}, {}])
    world.serve(LONG)
    world.stores[0][list(world.stores[0])[10]] = b"damaged"
    assert from_tiers(world, LONG) == 128
    assert (tier_total(world, "bad_records"), world.total("load_failures")) == (1, 0)


def test_abort_half_way_frees_everything(start):
    world = small_ram(start)
    world.serve(LONG)
    assert world.reset(connector=True, new_weights=False)
    world.submit("gone", LONG)
    world.run_until(lambda: world.moved_blocks["load"] >= 4)
    world.abort("gone")
    world.drain()
    assert world.moved_blocks["load"] < 16
    assert world.pool.get_num_free_blocks() == world.pool.num_gpu_blocks - 1


def test_reset_half_way_through_a_store_lets_no_old_kv_follow(start):
    world = small_ram(start)
    world.submit("first", LONG)
    world.run_until(lambda: len(world.stores[0]) >= 4)
    assert world.reset(connector=True)
    assert world.serve(LONG) == 0
    assert from_tiers(world, LONG) == 128


def test_limits_and_the_reuse_filter_hold(start):
    world = small_ram(start, settings={"store_threshold": 2})
    world.serve(LONG)
    assert not world.stores[0]
    world.serve(LONG, max_offload_tokens=100)
    assert from_tiers(world, LONG, max_offload_tokens=0) == 96
    assert from_tiers(world, LONG, max_load_tokens=85) == 80


def test_several_at_once_share_the_slots_in_transit(start):
    world = small_ram(start, settings={"transfer_timeout_s": 10})
    scripts = [Script(text(130, seed), 2) for seed in range(4)]
    for _ in range(2):
        assert world.reset(connector=True, new_weights=False)
        requests = [world.submit(f"{len(world.requests)}", script) for script in scripts]
        world.drain()
    assert [world.hits[request] for request in requests] == [128] * 4
