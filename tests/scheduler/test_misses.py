"""Each reason for a miss, caused, and seen in the request's account and in the metrics."""

from pathlib import Path

import pytest

from vllm_kv_offload_plugin.observe.breakdown import Reason
from vllm_kv_offload_plugin.observe.metrics import METRICS

from ..simulation.model import Script
from ..simulation.scenario import STEP_S
from ..simulation.scripts import ask, text

LAST = {"last_chunk": 2}


@pytest.fixture
def start(start):
    def with_explain(*groups, settings=None, **options):
        return start(*groups, settings={"allow_explain": True} | (settings or {}), **options)

    return with_explain


def account(world, script, alone=True, **params):
    before, request_id = dict(world.metrics), f"asked {len(world.requests)}"
    world.submit(request_id, script, explain=True, **params)
    world.drain()
    told = world.replies[request_id]["explain"]
    for metric in ("hit_tokens", "missed_tokens"):
        counted = {
            name.split("/")[1]: value - before.get(name, 0)
            for name, value in world.metrics.items()
            if name.startswith(f"vllm:kv_offload_{metric}/") and value != before.get(name, 0)
        }
        assert counted == told[metric] or not alone
    return told


def misses(world, script, *, empty_ram=False, **params):
    assert world.reset(connector=empty_ram, new_weights=False)
    return account(world, script, **params)["missed_tokens"]


def test_hits_on_the_device_in_ram_and_in_a_tier(start):
    world = start("full", tiers=[{}])
    world.serve(ask(50))
    assert world.reset(connector=True, new_weights=False)
    world.serve(ask(33))
    world.serve(ask(17))
    told = account(world, ask(66))
    assert told == {
        "prompt_tokens": 66,
        "device_hit_tokens": 16,
        "hit_tokens": {"0:primary": 16, "1:SimulatedTier": 16},
        "missed_tokens": {"never_seen": 16, "last_chunk": 2},
        "saved_seconds": told["saved_seconds"],
    }
    assert world.total("device_hit_tokens") == 16


def test_hit_saves_the_time_that_its_tokens_once_took(start):
    world = start("full", batch_tokens=40)
    world.serve(ask(121, output_tokens=1))
    assert world.total("saved_prefill_seconds") == 0
    assert world.reset(connector=False, new_weights=False)
    told = account(world, ask(121, output_tokens=1))
    saved, loading = world.total("saved_prefill_seconds"), world.total("loading_seconds")
    assert saved == pytest.approx(3 * STEP_S, rel=0.3), "a step's time is drawn at random"
    assert told["saved_seconds"] == pytest.approx(saved - loading, abs=1e-4)


def test_every_reason_and_metric_is_documented():
    page = (Path(__file__).parents[2] / "docs/observing.md").read_text()
    names = [*Reason, *(name.removeprefix("vllm:kv_offload_") for name in METRICS)]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_never_seen(start):
    assert misses(start("full"), ask(50)) == {"never_seen": 48} | LAST


def test_evicted(start):
    world = start("full", host_tokens=64)
    world.serve(ask(50))
    world.serve(ask(50, seed=1))
    assert world.total("cpu_chunk_evictions/false") == 4
    assert world.total("cpu_used_tokens") == world.total("cpu_capacity_tokens") == 64
    assert misses(world, ask(50)) == {"evicted": 32} | LAST


@pytest.mark.parametrize(
    ("settings", "params"), [({"store_threshold": 2}, {}), ({}, {"max_offload_tokens": 0})]
)
def test_declined(start, settings, params):
    world = start("full", settings=settings)
    world.serve(ask(50), **params)
    assert misses(world, ask(50)) == {"declined": 48} | LAST


@pytest.mark.parametrize("from_tier", [False, True])
@pytest.mark.parametrize("kind", ["window", "mamba"])
def test_no_resume_point(start, kind, from_tier):
    world = start(kind, "full", tiers=[{}] * from_tier)
    world.serve(ask(90))
    fork = Script(text(32) + text(18, seed=1), 2)
    expected = {"no_resume_point": 32, "never_seen": 16} | LAST
    assert misses(world, fork, empty_ram=from_tier) == expected


def test_too_slow_a_store(start):
    world = start("full")
    world.fates["store"].append("late")
    world.submit("first", ask(50))
    world.generate()
    world.pool.evict_blocks(set(range(1, world.s.device_blocks)))
    assert account(world, ask(50))["missed_tokens"] == {"too_slow": 48} | LAST


def test_too_slow_a_request_that_is_still_being_computed(start):
    world = start("full", batch_tokens=16, prefix_caching=False, settings={"lookup_timeout_s": 0})
    world.scheduler.scheduler_config.long_prefill_token_threshold = 8
    world.submit("first", ask(50))
    assert account(world, ask(50), alone=False)["missed_tokens"] == {"too_slow": 48} | LAST


def test_too_slow_a_read(start):
    world = start("full", tiers=[{}])
    world.serve(ask(50))
    world.fates["read"].append("late")
    assert misses(world, ask(50), empty_ram=True) == {"too_slow": 48} | LAST


def test_too_slow_by_choice(start):
    world = start("full", tiers=[{}])
    world.serve(ask(50))
    world.halves[0]._waiting.tiers.links[0].read_rate.add(1, 100 * STEP_S, world.timeline.now)
    assert misses(world, ask(50), empty_ram=True) == {"too_slow": 48} | LAST


@pytest.mark.parametrize("job", ["probe", "read", "load"])
def test_tier_fault(start, job):
    world = start("full", tiers=[{}])
    world.serve(ask(50))
    world.fates[job].append("fail")
    assert misses(world, ask(50), empty_ram=True) == {"tier_fault": 48} | LAST


def test_tier_fault_of_one_damaged_record(start):
    world = start("full", tiers=[{}])
    world.serve(ask(50))
    world.stores[0][list(world.stores[0])[4]] = b"damaged"
    assert misses(world, ask(50), empty_ram=True) == {"tier_fault": 16} | LAST


def test_request_limit(start):
    world = start("full", tiers=[{}])
    world.serve(ask(50))
    assert misses(world, ask(50), max_load_tokens=20) == {"request_limit": 32} | LAST
    assert misses(world, ask(50), empty_ram=True, kv_load_tiers=[]) == {"request_limit": 48} | LAST


@pytest.mark.parametrize(("allowed", "asked"), [(False, True), (True, "yes"), (True, None)])
def test_account_needs_both_the_operator_and_the_request(start, allowed, asked):
    world = start("full", settings={"allow_explain": allowed})
    world.submit("request", ask(50), explain=asked)
    world.drain()
    assert world.replies == {"request": None}


def test_two_of_ours_in_a_multi_connector_give_one_account(start):
    world = start("full", multi="first")
    world.submit("request", ask(50), explain=True)
    world.drain()
    assert world.replies["request"]["explain"]["prompt_tokens"] == 50
    assert world.serve(ask(50)) == 48
    assert [half._observer.accounting._misses.total() for half in world.halves] == [50, 50 + 2]


@pytest.mark.parametrize(
    ("distinct", "wipes", "cause"),
    [
        (99, True, "no prompt repeats"),
        (9, True, "evicted before it is asked for again"),
        (9, False, "the device's own cache holds all"),
        (1, True, None),
    ],
)
def test_one_warning_when_much_is_stored_and_nothing_read(start, logged, distinct, wipes, cause):
    world = start("full", host_tokens=64, settings={"eviction_policy": "lru"})
    for number in range(60):
        assert not wipes or world.reset()
        world.submit(str(number), ask(33, seed=number % distinct, output_tokens=1))
        world.drain()
    warnings = [line for line in logged if "has loaded nothing" in line]
    assert [cause in line for line in warnings] == [True] * bool(cause)
