"""An operator's pins, and a new engine that fills its RAM from a tier."""

import pytest

from vllm_kv_offload_plugin.commands import ListPins, Pin, Unpin

from ..simulation.model import Script
from ..simulation.operator import SALTED, erase, tell
from ..simulation.scripts import ask, text

MODELS = [("full",), ("window", "full"), ("mamba", "full")]
PINNED, MINUTE_S = ask(41, "pinned", 1), 61


def engine(start, *groups, sharing=None, tiers=({},), **settings):
    """RAM holds about seven prompts of 41 tokens, and a quarter of it may be pinned."""
    settings = {"lookup_timeout_s": 1, "tier_min_tokens": 0} | settings
    options = {"host_tokens": 320, "device_blocks": 40, "tiers": list(tiers)}
    size = start(*groups, **options).halves[0]._settings.cpu_bytes_to_use
    return start(
        *groups, settings={"max_pinned_bytes": size // 4} | settings, sharing=sharing, **options
    )


def flood(world):
    for seed in range(30):
        for _ in range(2):
            world.serve(ask(41, seed))


def in_ram(world, script):
    return world.serve(script, kv_load_tiers=[], max_offload_tokens=0)


def a_minute_passes(world):
    world.timeline.pass_time(MINUTE_S)
    world.serve(ask(3))
    world.drain()


def names(world):
    return [pin["name"] for pin in tell(world, ListPins())["pins"]]


@pytest.mark.parametrize("groups", MODELS, ids="+".join)
@pytest.mark.parametrize("settings", [{}, {"store_threshold": 2}, {"tiers": ()}], ids=str)
def test_pin_gets_into_a_full_ram_and_stays_until_it_is_released(start, groups, settings):
    world = engine(start, *groups, **settings)
    flood(world)
    assert tell(world, Pin("system"), PINNED)["pins"][0]["tokens"] == 40
    flood(world)
    assert in_ram(world, PINNED) == 40
    assert tell(world, Unpin("system"))["pins"] == []
    world.drain()
    assert not world.halves[0]._ram._cache.leases


def test_pins_keep_to_their_budget(start):
    world = engine(start, "full")
    answers = [tell(world, Pin(name), ask(41, seed, 1)) for seed, name in enumerate("abac")]
    assert ["error" in answer for answer in answers] == [False, False, False, True]
    assert "max_pinned_bytes is" in answers[-1]["error"]
    assert "shorter" in tell(world, Pin("short"), ask(5, 0, 1))["error"]
    assert "no pin called 'c'" in tell(world, Unpin("c"))["error"]
    assert "Set " in tell(start("full"), Pin("a"), PINNED)["error"]


@pytest.mark.parametrize("groups", MODELS, ids="+".join)
def test_new_engine_reads_the_pins_before_any_request(start, groups):
    first = engine(start, *groups)
    tell(first, Pin("system"), PINNED)
    first.drain()
    second = engine(start, *groups, sharing=first)
    second.drain()
    second.stores[0].clear()
    flood(second)
    assert in_ram(second, PINNED) == 40


def test_preloaded_kv_is_dropped_if_the_weights_change_before_the_first_request(start):
    first = engine(start, "full")
    tell(first, Pin("system"), PINNED)
    first.drain()
    second = engine(start, "full", sharing=first)
    second.drain()
    second.weights += 2  # With no reset, only the sample shows it.
    request = second.submit("first", PINNED)
    second.drain()
    assert second.hits[request] == 0


def test_pin_is_written_again_to_a_tier_that_has_lost_it_and_survives_a_reset(start):
    world = engine(start, "full")
    tell(world, Pin("system"), PINNED)
    world.drain()
    records = set(world.stores[0])
    world.stores[0].clear()
    a_minute_passes(world)
    assert set(world.stores[0]) == records
    assert world.reset(connector=True, new_weights=False)
    a_minute_passes(world)
    assert in_ram(world, PINNED) == 40


def test_engines_of_one_tier_agree_on_their_pins(start):
    first = engine(start, "full")
    second = engine(start, "full", sharing=first)
    for world, name in ((first, "a"), (second, "b")):
        world.drain()
        tell(world, Pin(name), ask(41, name, 1))
        world.drain()
    a_minute_passes(first)
    assert names(first) == names(second) == ["a", "b"]
    tell(first, Unpin("b"))
    first.drain()
    a_minute_passes(second)
    assert names(second) == ["a"]
    assert in_ram(second, ask(41, "a")) == 40


def test_erasure_releases_the_salts_pins(start):
    world = engine(start, "full")
    tell(world, Pin("theirs"), ask(41, 0, 1, identity=SALTED))
    tell(world, Pin("ours"), PINNED)
    assert erase(world)["pins"] == 1
    assert names(world) == ["ours"]


@pytest.mark.parametrize("groups", MODELS, ids="+".join)
def test_warm_start_reads_what_was_used_most(start, groups):
    first = engine(start, *groups, warm_start=True)
    shared = [Script(text(32, "system") + text(9, seed), 1) for seed in range(4)]
    for script in (*shared[:3], ask(41, "once")):
        first.serve(script)
    a_minute_passes(first)
    second = engine(start, *groups, sharing=first, warm_start=True)
    second.drain()
    assert (in_ram(second, shared[3]), in_ram(second, ask(41, "once"))) == (32, 0)
