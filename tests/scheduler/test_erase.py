"""An operator removes a tenant's or a salt's KV from a running engine."""

from functools import partial

import pytest

from vllm_kv_offload_plugin import commands
from vllm_kv_offload_plugin.cache.authors import author_of

from ..simulation import weights
from ..simulation.copies import NEVER
from ..simulation.model import Script
from ..simulation.operator import SALT, SALTED, authored, check_erased, erase, tell
from ..simulation.scripts import ask, text

MODELS = [("full",), ("window", "full"), ("mamba", "full"), ("mamba",)]
SETTINGS = {"lookup_timeout_s": 1, "tier_min_tokens": 0}


def cached_anywhere(world, script, **params):
    """On the device, in RAM or in a tier."""
    request = world.submit(f"again {len(world.requests)}", script, max_offload_tokens=0, **params)
    on_device = world.scheduler.kv_cache_manager.get_num_cached_tokens(request)
    world.drain()
    return on_device + world.hits[request]


def send(world, script, **params):
    world.submit(str(len(world.requests)), script, **params)
    world.drain()


@pytest.mark.parametrize("groups", MODELS, ids="+".join)
def test_salt_hits_nowhere_afterwards_and_others_lose_nothing(start, groups):
    world = start(*groups, tiers=[{}], settings=SETTINGS)
    salted, other = ask(41, identity=SALTED), ask(41)
    for script in (salted, other):
        send(world, script)
    records = set(world.stores[0]) - set(authored(world.stores[0], SALT))
    answer = erase(world)
    assert answer["ram_tokens"] == 40 and answer["device_blocks"] > 0
    assert set(world.stores[0]) == records
    assert (cached_anywhere(world, salted), cached_anywhere(world, other)) == (0, 40)
    assert world.serve(other, kv_load_tiers=[]) == 40


def test_erased_salt_is_stored_again_if_it_comes_back(start):
    world, script = start("full", tiers=[{}], settings=SETTINGS), ask(41, identity=SALTED)
    send(world, script)
    erase(world)
    assert [world.serve(script) for _ in range(2)] == [0, 40]
    assert authored(world.stores[0], SALT)


@pytest.mark.parametrize("steps", range(8))
def test_request_that_runs_meanwhile_leaves_nothing(start, steps):
    world = start(
        "full", tiers=[{}], settings=SETTINGS, batch_tokens=16, copy_steps=2, tier_steps=4
    )
    request = world.submit("running", ask(60, output_tokens=60, identity=SALTED))
    for _ in range(2 * steps):
        world.step()
    assert erase(world)
    world.drain()
    assert request.num_output_tokens == 60
    check_erased(world)


def test_request_that_arrives_during_the_erasure_neither_loads_nor_stores(start):
    world, script = start("full", tiers=[{}], settings=SETTINGS), ask(41, identity=SALTED)
    send(world, script)
    tell(world, commands.Erase(SALT, 3600))
    assert world.serve(script) == 0, "the tier still has it"
    erase(world)
    check_erased(world)


def test_stuck_write_is_reported_until_it_has_ended(start):
    world = start("full", tiers=[{}], settings=SETTINGS)
    world.fates["write"].append("never")
    send(world, ask(41, output_tokens=1, identity=SALTED))
    assert erase(world) is None
    world.timeline.pass_time(NEVER)
    assert erase(world)
    check_erased(world)


def test_tenants_without_salts_keep_the_text_that_they_share(start):
    world = start("full", tiers=[{}], settings=SETTINGS)
    scripts = {name: Script(text(24) + text(17, name), 1) for name in ("stays", "goes")}
    for name, script in scripts.items():
        send(world, script, tenant=name)
    assert erase(world, author_of("goes"))["ram_tokens"] == 16
    assert world.serve(scripts["goes"], tenant="goes", max_offload_tokens=0) == 24
    assert world.serve(scripts["stays"], tenant="stays", kv_load_tiers=[]) == 40
    assert world.reset(connector=True, new_weights=False)
    assert [world.serve(scripts[name], tenant=name) for name in ("goes", "stays")] == [0, 40]


def test_tenant_reads_from_a_tier_what_nobody_stored_and_not_what_another_did(start, monkeypatch):
    monkeypatch.setattr(weights, "Namespace", partial(weights.Namespace, label="model"))
    world = start("full", tiers=[{}], settings=SETTINGS)
    world.serve(ask(41, "common"))
    world.serve(ask(41, "private"), tenant="other")
    world.drain()
    assert world.reset(connector=True, new_weights=False)
    assert [world.serve(ask(41, seed), tenant="own") for seed in ("common", "private")] == [40, 0]


def test_what_is_left_to_the_device_is_not_spilled_afterwards(start):
    world = start("full", device_blocks=30, host_tokens=120, settings={"eviction_policy": "lru"})
    for seed in range(12):
        send(world, ask(41, seed, identity=SALTED * (seed > 8)))
    erase(world)
    for seed in range(20, 26):
        send(world, ask(41, seed))
        check_erased(world)


def test_retention_ends_with_the_erasure(start):
    world = start("full")
    send(world, ask(41, identity=SALTED), hints=["cpu.retain"])
    erase(world)
    assert not world.halves[0]._ram.hints.frames


@pytest.mark.parametrize("forged", [7, "", "x y", "\ud800", {"name": "salt"}, "0" * 5000])
def test_client_cannot_erase(start, forged):
    world, script = start("full"), ask(41, identity=SALTED)
    send(world, script)
    unsigned = "0" * 64 + commands.signed(commands.Erase(SALT, 0))[64:]
    for value in (forged, unsigned):
        send(world, ask(3), **{commands.PARAMETER: value})
        assert "another" in [*world.replies.values()][-1][commands.PARAMETER]["error"]
    assert world.serve(script) == 40
